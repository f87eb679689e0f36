"""API keys."""

import hashlib
import hmac
from collections.abc import Iterator, Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from fitserve.api.guards.access import Refuse, route_path
from fitserve.api.guards.early import answer_early

_HOW = "Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."


class KeyGuard:
    def __init__(self, app: ASGIApp, keys: Sequence[str], refuse: Refuse) -> None:
        self._app = app
        self._digests = [_digest(key.encode()) for key in keys]
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _is_public(path := route_path(scope)):
            return await self._app(scope, receive, send)
        offered = [_digest(key) for key in _offered_keys(scope) if key]
        if sum(hmac.compare_digest(one, known) for one in offered for known in self._digests):
            return await self._app(scope, receive, send)
        problem = "The API key is not one of this server's." if offered else "This server needs an API key."
        response = self._refuse(path, 401, f"{problem} {_HOW}", "invalid_api_key")
        response.headers["WWW-Authenticate"] = "Bearer"
        await answer_early(response, receive, send)


def _is_public(path: str) -> bool:
    return path in ("/", "/health") or path.startswith("/page/")


def _digest(key: bytes) -> bytes:
    # Digests are all of one length, so comparing them does not give away the key's.
    return hashlib.sha256(key).digest()


def _offered_keys(scope: Scope) -> Iterator[bytes]:
    """Either header will do: some clients fill the one they do not use with a placeholder."""
    for name, value in scope["headers"]:
        if name == b"x-api-key":
            yield value.strip()
        elif name == b"authorization" and value[:7].lower() == b"bearer ":
            yield value[7:].strip()
