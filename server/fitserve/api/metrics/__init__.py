"""Prometheus metrics and the request log."""

from fastapi import FastAPI
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Gauge,
    ProcessCollector,
    generate_latest,
)
from starlette.responses import PlainTextResponse

from fitserve.api.metrics.engine import EngineCollector
from fitserve.api.metrics.meter import Instruments, current_meter
from fitserve.api.metrics.observer import Observer
from fitserve.core.serving import ModelSource
from fitserve.limits.account import Account

__all__ = ["current_meter", "install_metrics"]


def install_metrics(app: FastAPI, source: ModelSource, account: Account, *, json_log: bool = False) -> None:
    """Call it after the other middleware is added, so that it sees their refusals too."""
    registry = CollectorRegistry()
    registry.register(EngineCollector(source))
    for name, description, read in (
        ("request_memory_bytes", "Memory that requests have reserved", lambda: account.reserved),
        ("request_memory_limit_bytes", "The most that they may reserve", lambda: account.limit),
        ("requests_waiting_for_memory", "Requests that wait for a reservation", lambda: account.waiting),
    ):
        Gauge(f"fitserve_{name}", description, registry=registry).set_function(read)
    ProcessCollector(registry=registry)
    app.add_middleware(Observer, Instruments(registry), json_log)

    @app.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)
    async def metrics() -> PlainTextResponse:
        return PlainTextResponse(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
