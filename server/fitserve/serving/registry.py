"""Lends models to requests, and keeps as many of them loaded as fit together."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from fitserve.core.errors import FitserveError, ModelNotFound, Unavailable
from fitserve.core.options import ModelOptions
from fitserve.core.plan import Plan, Task, request_memory
from fitserve.core.serving import EngineStats, Health, ModelDescription, ModelStatus, ServedModel, find_name

log = logging.getLogger(__name__)

# Long enough to carry a request over the restart of a small model.
START_WAIT_SECONDS = 10.0
# How long a request waits for others to finish with the models that must make way for its own.
ROOM_WAIT_SECONDS = 300.0


@dataclass(frozen=True)
class Resident:
    """A model in memory."""

    model: ServedModel
    # Smaller than the one asked for, if that one's memory had gone.
    plan: Plan
    stats: Callable[[], EngineStats]
    unload: Callable[[], Awaitable[None]]


@dataclass(eq=False)
class _Slot:
    name: str
    plan: Plan
    options: ModelOptions
    resident: Resident | None = None
    leases: int = 0
    last_used: float = 0.0
    # Chosen to make way. New requests wait, or a busy model would keep the other out for ever.
    leaving: bool = False
    waiters: list[asyncio.Future[None]] = field(default_factory=list)
    # A client's `keep_alive`, which goes before the model's `idle_unload`.
    kept_seconds: float | None = None
    idle_timer: asyncio.TimerHandle | None = None

    def idle_seconds(self) -> float:
        """How long it stays loaded without a request."""
        choices = self.kept_seconds, self.options.idle_unload, math.inf
        return next(seconds for seconds in choices if seconds is not None)

    def idle_seconds_left(self) -> float:
        return self.idle_seconds() - (0 if self.leases else time.monotonic() - self.last_used)

    def status(self) -> ModelStatus:
        if self.resident is None:
            return ModelStatus(self.name, self.plan, None)
        end = time.time() + self.idle_seconds_left()
        return ModelStatus(self.name, self.plan, self.resident.stats(), end if end < math.inf else None)

    def is_wanted(self) -> bool:
        return not all(waiter.done() for waiter in self.waiters)


class ModelRegistry:
    """The server's `ModelSource`. It lives on the event loop, and one model loads or unloads at a time."""

    def __init__(
        self,
        load: Callable[[str, Plan], Awaitable[Resident]],
        fit_together: Callable[[Sequence[Plan]], bool],
        is_stuck: Callable[[], bool],
        plan_if_replaced: Callable[[str, Plan], Awaitable[Plan | None]],
        describe: Callable[[ModelStatus, ModelOptions], Awaitable[ModelDescription]],
    ) -> None:
        self._describe = describe
        self._plan_if_replaced = plan_if_replaced
        self._request_memory = 0
        self._load = load
        self._fit_together = fit_together
        self._is_stuck = is_stuck
        self._slots: dict[str, _Slot] = {}
        self._started = asyncio.Event()
        self._stopping = False
        self._turn = asyncio.Lock()
        self._demand_changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        # Why the start is held up, if it is. Requests are then refused at once.
        self.obstacle: str | None = None
        # Called as a request begins to use a model.
        self.on_request: Callable[[], None] = lambda: None

    def assign(self, plans: Mapping[str, Plan], options: Mapping[str, ModelOptions]) -> None:
        self.obstacle = None
        self._slots = {name: _Slot(name, plan, options[name]) for name, plan in plans.items()}
        self._request_memory = request_memory(plans.values())

    def revise(self, name: str, change: Callable[[Plan], Plan]) -> None:
        """For a change that leaves the plan's memory as it is."""
        self._slots[name].plan = change(self._slots[name].plan)

    async def preload(self) -> None:
        """Load, in order, the models that fit beside those before them."""
        async with self._turn:
            for slot in self._slots.values():
                if slot.resident is None and self._fits(slot, self._loaded()):
                    await self._bring_in(slot)
                    self._watch_idleness(slot)

    def accept_requests(self) -> None:
        """A model that is not loaded by now loads when it is asked for."""
        self._started.set()

    def refuse_new_requests(self) -> None:
        self._stopping = True

    async def unload_all(self) -> None:
        async with self._turn:
            for slot in self._loaded():
                await self._unload(slot)

    @asynccontextmanager
    async def lease(self, name: str | None, task: Task | None) -> AsyncIterator[ServedModel]:
        if not self._started.is_set():
            await self._wait_for_start()
        if self._stopping:
            raise Unavailable("The server is stopping.")
        self.on_request()
        slot = self._find(name, task)
        await self._acquire(slot)
        try:
            assert slot.resident is not None
            yield slot.resident.model
        finally:
            self._release(slot)

    def keep(self, name: str | None, task: Task | None, seconds: float | None) -> None:
        slot = self._find(name, task)
        if slot.resident is not None:
            slot.kept_seconds, slot.last_used = seconds, time.monotonic()
            self._watch_idleness(slot)

    async def describe(self, name: str | None) -> ModelDescription:
        if not self._slots:
            await self._wait_for_start()
        slot = self._find(name, None)
        return await self._describe(slot.status(), slot.options)

    def statuses(self) -> Sequence[ModelStatus]:
        return [slot.status() for slot in self._slots.values()]

    def health(self) -> Health:
        if self._stopping:
            return "stopping"
        if not self._started.is_set():
            return "loading"
        return "stuck" if self._is_stuck() else "ok"

    def request_memory(self) -> int:
        return self._request_memory

    async def _wait_for_start(self) -> None:
        if self.obstacle is None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._started.wait(), START_WAIT_SECONDS)
        if not self._started.is_set():
            raise Unavailable(self.obstacle or "The model is still loading. Try again shortly.")

    def _find(self, name: str | None, task: Task | None) -> _Slot:
        slots = list(self._slots.values())
        if not slots:
            raise Unavailable(self.obstacle or "The model is still loading. Try again shortly.")
        if not name or len(slots) == 1:
            return next((slot for slot in slots if slot.plan.task == task), slots[0])
        if (found := find_name(name, self._slots)) is None:
            raise ModelNotFound(name, self._slots)
        return self._slots[found]

    async def _acquire(self, slot: _Slot) -> None:
        if slot.resident is not None and not slot.leaving:
            slot.leases += 1
            return
        waiter = asyncio.get_running_loop().create_future()
        slot.waiters.append(waiter)
        if len(slot.waiters) == 1:
            # A task of its own, so that a client that hangs up cannot leave a load half done.
            self._spawn(self._admit(slot))
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and waiter.exception() is None:
                self._release(slot)
            self._demand_changed.set()
            raise

    def _release(self, slot: _Slot) -> None:
        slot.leases -= 1
        slot.last_used = time.monotonic()
        self._demand_changed.set()
        self._watch_idleness(slot)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _watch_idleness(self, slot: _Slot) -> None:
        if slot.idle_timer is not None:
            slot.idle_timer.cancel()
        if slot.resident is not None and not slot.leases and (left := slot.idle_seconds_left()) < math.inf:
            loop = asyncio.get_running_loop()
            slot.idle_timer = loop.call_later(left, lambda: self._spawn(self._unload_if_idle(slot)))

    async def _unload_if_idle(self, slot: _Slot) -> None:
        async with self._turn:
            if slot.resident is None or slot.leases or slot.is_wanted() or slot.idle_seconds_left() > 0:
                self._watch_idleness(slot)
                return
            await self._unload(slot)
            log.info("Unloaded %s, which was idle.", slot.name)

    async def _admit(self, slot: _Slot) -> None:
        """Load a model and lease it to all who wait for it, before the next load can unload it again."""
        async with self._turn:
            problem = None
            try:
                if slot.resident is None and await self._prepare(slot):
                    await self._bring_in(slot)
                    log.info("Loaded %s on demand.", slot.name)
            except Exception as error:
                problem = f"The model {slot.name!r} cannot be loaded now: {error}"
                log.error("%s", problem, exc_info=not isinstance(error, FitserveError))
            waiters, slot.waiters = slot.waiters, []
            for waiter in waiters:
                if waiter.done():
                    continue
                if problem is None:
                    slot.leases += 1
                    waiter.set_result(None)
                else:
                    waiter.set_exception(Unavailable(problem))
            self._watch_idleness(slot)

    async def _prepare(self, slot: _Slot) -> bool:
        """Room is made before any planning too, since the probe needs memory and measures what is free."""
        if not await self._make_room(slot):
            return False
        if (plan := await self._plan_if_replaced(slot.name, slot.plan)) is None:
            return True
        self._set_plan(slot, plan)
        return await self._make_room(slot)

    def _set_plan(self, slot: _Slot, plan: Plan) -> None:
        slot.plan = plan
        self._request_memory = request_memory([each.plan for each in self._slots.values()])

    async def _make_room(self, slot: _Slot) -> bool:
        """False, with nothing unloaded, if all who wanted the model hang up first."""
        leaving = self._choose_leaving(slot)
        for other in leaving:
            other.leaving = True
        try:
            async with asyncio.timeout(ROOM_WAIT_SECONDS):
                while slot.is_wanted() and any(other.leases for other in leaving):
                    self._demand_changed.clear()
                    await self._demand_changed.wait()
        except TimeoutError:
            busy = ", ".join(other.name for other in leaving if other.leases)
            raise Unavailable(f"its memory is in use by {busy}.") from None
        else:
            if not slot.is_wanted():
                return False
            for other in leaving:
                await self._unload(other)
                log.info("Unloaded %s to make room for %s.", other.name, slot.name)
            return True
        finally:
            for other in leaving:
                other.leaving = False

    def _choose_leaving(self, slot: _Slot) -> list[_Slot]:
        """Busy models have the first claim to stay, then the most recently used."""
        staying: list[_Slot] = []
        leaving: list[_Slot] = []
        for other in sorted(self._loaded(), key=lambda each: (each.leases > 0, each.last_used), reverse=True):
            (staying if self._fits(slot, [*staying, other]) else leaving).append(other)
        return leaving

    def _fits(self, slot: _Slot, others: Sequence[_Slot]) -> bool:
        return not others or self._fit_together([slot.plan, *(other.plan for other in others)])

    def _loaded(self) -> list[_Slot]:
        return [slot for slot in self._slots.values() if slot.resident is not None]

    async def _bring_in(self, slot: _Slot) -> None:
        slot.resident = await self._load(slot.name, slot.plan)
        slot.last_used = time.monotonic()
        self._set_plan(slot, slot.resident.plan)

    async def _unload(self, slot: _Slot) -> None:
        resident, slot.resident, slot.kept_seconds = slot.resident, None, None
        assert resident is not None
        await resident.unload()
