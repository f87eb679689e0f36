"""The probe: a short-lived process for native and heavy work, which a bad file can abort without harm."""

import importlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any, NoReturn

from fitserve.core.environment import computing_environment
from fitserve.core.errors import FitserveError, ModelError
from fitserve.core.pipes import become_child, received, send, signal_name

# A task's label ("Calibrating chat") and how much of it is done, from 0 to 1.
Progress = Callable[[str, float], None]

# For a conversion to remove its half-written file.
_UNWIND_SECONDS = 2.0
# -P keeps a file in the working directory from standing in for a library.
_COMMAND = (sys.executable, "-P", "-c", "from fitserve.prepare.probe import main; main()")

_waiting: list[subprocess.Popen[bytes]] = []


class Reporter:
    """The probe's side of the pipe."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._lock = threading.Lock()

    def progress(self, label: str, done: float) -> None:
        self.send("progress", label, done)

    def doing(self, activity: str) -> None:
        """Ends the sentence "llama.cpp crashed while", should it come to that."""
        self.send("doing", activity)

    def send(self, *message: object) -> None:
        with self._lock:
            send(self._stream, message)


def start_ahead() -> None:
    """Start the next job's probe now. If no job comes, it ends with this process."""
    _waiting.append(_start())


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        _COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=computing_environment()
    )


def in_probe(job: str, arguments: tuple[object, ...], progress: Progress | None) -> Any:
    """Run a function of `prepare.jobs`. Returns once the probe has ended, and so freed all that it held."""
    probe = _waiting.pop() if _waiting else _start()
    assert probe.stdin is not None and probe.stdout is not None
    activity = "starting"
    try:
        # Pickled twice, so that reading it imports nothing on the probe's second thread.
        send(probe.stdin, pickle.dumps((job, arguments)))
        for message in received(probe.stdout):
            match message:
                case ("progress", label, done) if progress:
                    progress(label, done)
                case ("doing", now):
                    activity = now
                case ("result", result):
                    return result
                case ("error", error):
                    raise error
        raise ModelError(_cause_of_death(probe.wait(), activity))
    finally:
        with suppress(OSError):
            probe.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            probe.wait(_UNWIND_SECONDS + 1)
        probe.kill()
        probe.wait()
        probe.stdout.close()


def _cause_of_death(status: int, activity: str) -> str:
    name = signal_name(status) or f"status {status}"
    if name == "SIGKILL":
        return f"The probe was killed while {activity}, as happens when the system runs out of memory."
    if name == "SIGILL":
        return "This build of llama.cpp uses instructions that this CPU lacks. Build it on this machine."
    return f"llama.cpp crashed ({name}) while {activity}."


def main() -> NoReturn:
    reporter = Reporter(become_child())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        orders: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=_follow_the_launcher, args=(orders,), daemon=True).start()
        from fitserve.prepare import jobs

        if orders.empty():
            # Most jobs need llama.cpp, and there is time.
            importlib.import_module("fitserve.llama.header")
        job, arguments = pickle.loads(orders.get())
        reporter.send("result", getattr(jobs, job)(*arguments, reporter))
    except FitserveError as error:
        reporter.send("error", error)
    except Exception:
        reporter.send("error", RuntimeError(f"The probe failed:\n{traceback.format_exc()}"))
    finally:
        sys.stderr.flush()
        # Taking the interpreter apart would only keep the launcher waiting.
        os._exit(0)


def _follow_the_launcher(orders: SimpleQueue[bytes]) -> None:
    """Takes one order, and ends the probe when the launcher hangs up or dies."""
    for order in received(sys.stdin.buffer):
        orders.put(order)
        sys.stdin.buffer.read()
        signal.raise_signal(signal.SIGTERM)
        # Python sees the signal only between native calls.
        time.sleep(_UNWIND_SECONDS)
    os._exit(1)
