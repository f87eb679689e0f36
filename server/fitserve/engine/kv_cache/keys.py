"""Requests share cells only within one cache scope, and only if they have the same adapters."""

import hashlib

from fitserve.core.request import Request


def keyed(tokens: list[int], request: Request) -> list[int]:
    """A sequence's first tokens as the caches know them. Prefixes that differ at the start share nothing."""
    parts: list[object] = [(adapter.fingerprint, scale) for adapter, scale in request.adapters]
    if request.cache_scope.id:
        parts.append(request.cache_scope.id)
    if not parts or not tokens:
        return tokens
    named = ascii([int(tokens[0]), *parts])
    return [-int.from_bytes(hashlib.sha256(named.encode()).digest()[:16], "little"), *tokens[1:]]
