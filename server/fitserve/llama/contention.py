"""Whether other programs took cores that a timing needed."""

import time

import psutil

# In cores. An idle desktop stays below it.
_TOLERATED = 0.3


class Contention:
    """Watches from the moment it is made."""

    def __init__(self, threads: int) -> None:
        self._spare_cores = max((psutil.cpu_count() or threads) - threads, 0)
        self._started = time.monotonic()
        self._others_at_start = _seconds_of_others()

    def is_high(self) -> bool:
        # The system counts in ticks, so a short watch would read too high.
        seconds = max(time.monotonic() - self._started, 0.5)
        return (_seconds_of_others() - self._others_at_start) / seconds > self._spare_cores + _TOLERATED


def _seconds_of_others() -> float:
    times = psutil.cpu_times()
    return times.user + times.system + getattr(times, "nice", 0.0) - time.process_time()
