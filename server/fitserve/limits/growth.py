"""Holds a helper to its memory on macOS and Windows, where no RLIMIT_DATA does."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_LOOK_SECONDS = 0.01


@contextmanager
def killed_past(allowance: int, pid: int) -> Iterator[None]:
    """Ends that process if it grows by more than `allowance` bytes meanwhile."""
    is_over = threading.Event()

    def watch(process: psutil.Process, most: int) -> None:
        with suppress(psutil.Error):
            while not is_over.wait(_LOOK_SECONDS):
                if process.memory_info().rss > most:
                    process.kill()

    if sys.platform != "linux":
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            most = process.memory_info().rss + allowance
            threading.Thread(target=watch, args=(process, most), daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
