"""Whether other programs took cores that a timing needed."""

import os
import time

import psutil

# In cores. An idle desktop stays below it.
_TOLERATED = 0.3
# Of psutil's CPU times. `steal` is what a hypervisor gave to other guests.
_BUSY = ("user", "system", "nice", "steal")


class Contention:
    """Watches, from the moment it is made, the CPUs that this process may run on."""

    def __init__(self, threads: int) -> None:
        everything = range(psutil.cpu_count() or threads)
        self._cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(everything)
        self._spare_cores = max(len(self._cpus) - threads, 0)
        self._started = time.monotonic()
        self._others_at_start = self._seconds_of_others()

    def is_high(self) -> bool:
        # The system counts in ticks, so a short watch would read too high.
        seconds = max(time.monotonic() - self._started, 0.5)
        return (self._seconds_of_others() - self._others_at_start) / seconds > self._spare_cores + _TOLERATED

    def _seconds_of_others(self) -> float:
        ours = (times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in self._cpus)
        busy: float = sum(getattr(times, kind, 0.0) for times in ours for kind in _BUSY)
        return busy - time.process_time()
