"""Keeps long work off the event loop, without making short work pay for a thread."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Characters to tokenize or values to write: about a millisecond's worth.
_INLINE_SIZE = 2_048


async def offload(size: int, work: Callable[[], T]) -> T:
    return work() if size <= _INLINE_SIZE else await asyncio.to_thread(work)
