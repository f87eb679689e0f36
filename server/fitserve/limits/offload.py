"""Keeps long work off the event loop, a few pieces at a time, and ends it when its client has gone."""

import asyncio
import heapq
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import TypeVar

from anyio import from_thread, to_thread
from anyio.lowlevel import RunVar

T = TypeVar("T")

# Sizes are characters to tokenize or values to write. This is about a millisecond's worth.
INLINE_SIZE = 2_048
_SIZE_PER_SECOND = 1e6
_LIGHT_SIZE = 2**18


class Lane:
    """One piece of work at a time. A small one passes a large one that has not waited for long."""

    def __init__(self) -> None:
        self._is_busy = False
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._numbers = count()

    @asynccontextmanager
    async def turn(self, expected_seconds: float) -> AsyncIterator[None]:
        if self._is_busy:
            await self._wait(time.monotonic() + 100 * expected_seconds)
        self._is_busy = True
        try:
            yield
        finally:
            self._pass_on()

    async def _wait(self, rank: float) -> None:
        called = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (rank, next(self._numbers), called))
        try:
            await called
        except asyncio.CancelledError:
            if not called.cancelled():
                self._pass_on()
            raise

    def _pass_on(self) -> None:
        while self._waiting:
            if not (called := heapq.heappop(self._waiting)[-1]).cancelled():
                return called.set_result(None)
        self._is_busy = False


_LANES: RunVar[dict[str, Lane]] = RunVar("lanes")


def lane(name: str) -> Lane:
    """The running event loop's lane of this name."""
    if (lanes := _LANES.get(None)) is None:
        _LANES.set(lanes := {})
    return lanes.get(name) or lanes.setdefault(name, Lane())


async def offload(size: int, work: Callable[[], T]) -> T:
    """After a hang-up it still waits for the thread: only the lease keeps the vocabulary in memory.

    There are two threads, for light and for heavy work. Each further one would take the GIL from the
    event loop and the engine, and finish nothing sooner.
    """
    if size <= INLINE_SIZE:
        return work()
    async with lane("light" if size <= _LIGHT_SIZE else "heavy").turn(size / _SIZE_PER_SECOND):
        return await to_thread.run_sync(work)


def stop_if_abandoned() -> None:
    """For the loops of offloaded work. Raises the cancellation of a request whose client has gone."""
    # Work that is short runs on no worker thread.
    with suppress(RuntimeError):
        from_thread.check_cancelled()
