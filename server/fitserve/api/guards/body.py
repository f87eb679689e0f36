"""Bounds the memory that request bodies take, each alone and all together."""

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fitserve.api.guards.access import Refuse, route_path
from fitserve.api.guards.json_size import excess

_LEAST_SHARED_BYTES = 64 * 2**20


class BodyGuard:
    def __init__(self, app: ASGIApp, max_bytes: int, refuse: Refuse) -> None:
        self._app = app
        self._max_bytes = max_bytes
        self._refuse = refuse
        # A body counts until its reply ends, since its parsed form lives that long.
        self._free_bytes = max(2 * max_bytes, _LEAST_SHARED_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, path = Request(scope, receive), route_path(scope)
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > self._max_bytes:
            return await self._too_large(path)(scope, receive, send)
        chunks: list[bytes] = []
        size = 0
        try:
            async for chunk in request.stream():
                size += len(chunk)
                self._free_bytes -= len(chunk)
                if size > self._max_bytes:
                    return await self._too_large(path)(scope, receive, send)
                if chunk and self._free_bytes < 0:
                    return await self._busy(path)(scope, receive, send)
                chunks.append(chunk)
            body = b"".join(chunks)
            chunks.clear()
            if problem := excess(body):
                return await self._refuse(path, 400, problem, "request_too_complex")(scope, receive, send)
            await self._app(scope, _replay(body, receive), send)
        except ClientDisconnect:
            pass
        finally:
            self._free_bytes += size

    def _too_large(self, path: str) -> Response:
        message = (
            f"The request body is larger than {self._max_bytes:,} bytes. "
            "Split the request, or serve with a larger --max-body-size."
        )
        return self._refuse(path, 413, message, "request_too_large")

    def _busy(self, path: str) -> Response:
        response = self._refuse(path, 429, "Too many large requests are in progress. Retry.", "server_busy")
        response.headers["Retry-After"] = "1"
        return response


def _replay(body: bytes, receive: Receive) -> Receive:
    """The body once, then the server's own messages, so that a hang-up is still heard."""
    pending: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def replayed() -> Message:
        return pending.pop() if pending else await receive()

    return replayed
