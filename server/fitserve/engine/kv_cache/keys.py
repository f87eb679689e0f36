"""Cells that were computed with other adapters hold other values, so they go under other keys."""

import hashlib

from fitserve.core.adapters import Mix


def keyed(tokens: list[int], mix: Mix) -> list[int]:
    """A sequence's first tokens as the caches know them. Prefixes that differ at the start share nothing."""
    if not mix or not tokens:
        return tokens
    named = ascii([int(tokens[0]), *((adapter.fingerprint, scale) for adapter, scale in mix)])
    return [-int.from_bytes(hashlib.sha256(named.encode()).digest()[:16], "little"), *tokens[1:]]
