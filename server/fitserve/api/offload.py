"""Keeps long work off the event loop, without making short work pay for a thread."""

from collections.abc import Callable
from typing import TypeVar

from anyio import to_thread

T = TypeVar("T")

# Characters to tokenize or values to write: about a millisecond's worth.
_INLINE_SIZE = 2_048


async def offload(size: int, work: Callable[[], T]) -> T:
    """After a hang-up it still waits for the thread: only the lease keeps the vocabulary in memory."""
    return work() if size <= _INLINE_SIZE else await to_thread.run_sync(work)
