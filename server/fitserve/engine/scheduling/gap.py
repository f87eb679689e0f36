"""How long running streams may wait for their next token."""

from typing import NamedTuple


class Gap(NamedTuple):
    seconds: float = 0.15
    # Set by --target-gap-ms, so it holds even where it makes prefill crawl.
    is_pinned: bool = False
