"""What our child processes share: their environment, and messages over their stdin and stdout."""

import os
import pickle
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

# Where Linux gives huge pages on request only, glibc now asks. A step reads every weight once, and
# with small pages much of its time goes to translating addresses.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
# With a heap for each thread, what one has freed is of no use to the next, and no trim reaches its end.
_ONE_HEAP = "glibc.malloc.arena_max=1"


def computing_environment() -> dict[str, str]:
    """For the server and the probe. The user's values win: of two equal tunables, glibc takes the last."""
    tunables = ":".join(filter(None, (_HUGE_PAGES, _ONE_HEAP, os.environ.get("GLIBC_TUNABLES"))))
    # numpy's idle BLAS threads would spin on the kernels' cores.
    return {"OPENBLAS_NUM_THREADS": "1", **os.environ, "GLIBC_TUNABLES": tunables}


def small_pages_environment() -> dict[str, str]:
    """For a child of the server that reads no weights, where huge pages would only take memory."""
    return {**os.environ, "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "").replace(_HUGE_PAGES, "")}


def send(stream: IO[bytes], message: object) -> None:
    """If the other side has died, `received` is what finds out."""
    with suppress(OSError):
        stream.write(pickle.dumps(message))
        stream.flush()


def received(stream: IO[bytes]) -> Iterator[Any]:
    """Ends when the other side does."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)


def become_child() -> IO[bytes]:
    """The stream to the parent. Whatever a library prints goes to the log instead."""
    # Ctrl-C reaches every process of the terminal, and the launcher decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    stream = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return stream


def signal_name(status: int) -> str | None:
    """Of the signal that ended a child with this status, if one did."""
    return next((each.name for each in signal.Signals if each == -status), None)
