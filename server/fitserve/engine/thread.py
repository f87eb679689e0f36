"""The one thread that computes. It gives every model an equal share of time, a step at a time."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar

Result = TypeVar("Result")


class Worker(Protocol):
    @property
    def has_work(self) -> bool: ...

    @property
    def patience_seconds(self) -> float:
        """How long one step may take before the engine counts as stuck."""

    def step(self) -> None:
        """Reports its own failures to the requests that they concern."""


class EngineThread:
    """Made on the event loop. Everything reaches the thread as a message, between two steps."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._seconds_used: dict[Worker, float] = {}
        self._stuck_after = float("inf")
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def post(self, message: Callable[[], object]) -> None:
        self._inbox.put(message)

    async def call(self, function: Callable[[], Result]) -> Result:
        future: Future[Result] = Future()
        # Once posted it runs, even if the caller is cancelled.
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self.post(run)
        return await asyncio.wrap_future(future)

    def reply(self, message: Callable[[], object]) -> None:
        """From the engine thread to the event loop, unless that has closed."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(message)

    def add(self, worker: Worker) -> None:
        self.post(lambda: self._seconds_used.update({worker: 0.0}))

    def remove(self, worker: Worker) -> None:
        self.post(lambda: self._seconds_used.pop(worker))

    def is_stuck(self) -> bool:
        return not self._thread.is_alive() or time.monotonic() > self._stuck_after

    def stop(self) -> None:
        """Waits for the current step."""
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            if not self._inbox.empty() or not self._step():
                message = self._inbox.get()
                if message is None:
                    return
                message()

    def _step(self) -> bool:
        used = self._seconds_used
        worker = min((worker for worker in used if worker.has_work), key=used.__getitem__, default=None)
        if worker is None:
            return False
        # A model saves up no time while it is idle.
        for other in used:
            used[other] = max(used[other], used[worker])
        started = time.monotonic()
        self._stuck_after = started + worker.patience_seconds
        worker.step()
        self._stuck_after = float("inf")
        used[worker] += time.monotonic() - started
        return True
