"""Where the server's parts are built and joined."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from fitserve.core.calibration import ThreadSetting
from fitserve.core.errors import AllocationError
from fitserve.core.plan import Plan, fit_together
from fitserve.engine.hosting import host
from fitserve.engine.thread import EngineThread
from fitserve.launch.overturning import overturn
from fitserve.llama.loading import load
from fitserve.prepare import plan_models, replan_models
from fitserve.registry import ModelRegistry, Resident
from fitserve.settings import Settings, with_keys_from_file

if TYPE_CHECKING:
    from fastapi import FastAPI

log = logging.getLogger(__name__)

# Smaller plans to try after an allocation has failed.
REPLANS = 3


class Service:
    """The registry, and the one engine thread behind its models."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Made at the first load, since it belongs to the event loop.
        self._engine: EngineThread | None = None
        self.registry = ModelRegistry(self._load_or_shrink, fit_together, self._is_stuck)

    def application(self, *, loads_models: bool = False) -> FastAPI:
        """With `loads_models`, its lifespan loads and unloads them."""
        # Half of the server's start-up, so it is imported while the models load.
        from fitserve.api import build_application

        lifespan = self._lifespan if loads_models else None
        return build_application(self.registry, self._settings.server, lifespan=lifespan)

    @asynccontextmanager
    async def _lifespan(self, _app: FastAPI) -> AsyncIterator[None]:
        try:
            await self.registry.preload()
            yield
        finally:
            await self.registry.unload_all()
            engine, self._engine = self._engine, None
            if engine is not None:
                engine.stop()

    def _is_stuck(self) -> bool:
        return self._engine is not None and self._engine.is_stuck()

    async def _load_or_shrink(self, name: str, plan: Plan) -> Resident:
        for _ in range(REPLANS):
            try:
                return await self._load(name, plan)
            except AllocationError as error:
                log.warning("Planning %s again with less memory. %s", name, error)
            plan = await asyncio.to_thread(self._smaller_plan, name, plan)
            log.warning("%s", " ".join([f"New plan for {name}.", *plan.notes]))
        return await self._load(name, plan)

    def _smaller_plan(self, name: str, failed: Plan) -> Plan:
        alone = {name: self._settings.models[name]}
        return replan_models(alone, self._settings.machine, {name: failed}, failed=name)[name]

    async def _load(self, name: str, plan: Plan) -> Resident:
        engine = self._engine = self._engine or EngineThread()
        options = self._settings.models[name]
        # A worker's socket takes one thread at a time. Any other load leaves the engine free for its models.
        run = engine.call if plan.rpc else asyncio.to_thread

        def overturned(setting: ThreadSetting) -> None:
            log.info("Real steps of %s overturned the calibrated %s.", name, setting)
            engine.reply(partial(self.registry.revise, name, partial(overturn, setting=setting)))

        hosted = await host(engine, name, await run(partial(load, plan, overturned)), plan, options)
        return Resident(hosted.model, plan, hosted.stats, hosted.unload)


def embedded_application(settings: Settings) -> FastAPI:
    """For another program's ASGI server. Without its lifespan, as in a mount, models load on demand."""
    service = Service(replace(settings, server=with_keys_from_file(settings.server)))
    service.registry.assign(plan_models(settings.models, settings.machine, build=True))
    service.registry.accept_requests()
    return service.application(loads_models=True)
