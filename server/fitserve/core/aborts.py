"""Lets a job outlive an abort of llama.cpp: the launcher starts the probe again, and says what ended it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Watch:
    # The attempts that ended the earlier probes of this job.
    aborted: Collection[str] = ()
    # Tells the launcher which attempt is under way, if any.
    announce: Callable[[str | None], None] = lambda _: None
    attempt: str | None = None


# An abort ends the whole process, so there is one for the process.
watch = Watch()


@contextmanager
def attempting(attempt: str | None) -> Iterator[None]:
    """None leaves the blame with the attempt that this one is part of."""
    outer, watch.attempt = watch.attempt, attempt or watch.attempt
    watch.announce(watch.attempt)
    try:
        yield
    finally:
        watch.attempt = outer
        watch.announce(outer)
