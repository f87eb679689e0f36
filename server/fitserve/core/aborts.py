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


# An abort ends the whole process, so there is one for the process.
watch = Watch()


@contextmanager
def attempting(attempt: str | None) -> Iterator[None]:
    watch.announce(attempt)
    try:
        yield
    finally:
        watch.announce(None)
