"""Prometheus metrics and the request log."""

import prometheus_client as prometheus
from fastapi import FastAPI
from starlette.responses import PlainTextResponse

from fitserve.api.metrics.engine import EngineCollector
from fitserve.api.metrics.meter import Instruments, current_meter
from fitserve.api.metrics.observer import Observer
from fitserve.core.serving import ModelSource
from fitserve.limits.account import Account

__all__ = ["current_meter", "install_metrics"]


def install_metrics(app: FastAPI, source: ModelSource, account: Account, *, json_log: bool = False) -> None:
    """Call it after the other middleware is added, so that it sees their refusals too."""
    registry = prometheus.CollectorRegistry()
    registry.register(EngineCollector(source))
    for name, description, read in (
        ("request_memory_bytes", "Memory that requests have reserved", lambda: account.reserved),
        ("request_memory_limit_bytes", "The most that they may reserve", lambda: account.limit),
        ("requests_waiting_for_memory", "Requests that wait for a reservation", lambda: account.waiting),
    ):
        prometheus.Gauge(f"fitserve_{name}", description, registry=registry).set_function(read)
    prometheus.ProcessCollector(registry=registry)
    app.add_middleware(Observer, Instruments(registry), json_log)

    @app.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)
    async def metrics() -> PlainTextResponse:
        return PlainTextResponse(
            prometheus.generate_latest(registry), media_type=prometheus.CONTENT_TYPE_PLAIN_0_0_4
        )
