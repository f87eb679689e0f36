"""Bounds the memory that request bodies take, each alone and all together."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fitserve.api.guards.access import Access, Refuse, route_path
from fitserve.api.guards.early import answer_early
from fitserve.api.guards.json_size import excess

# At worst, a body and its parsed form take about this many times its size.
_PARSED_GROWTH = 8
# Even the tightest plan leaves a margin for this much.
_LEAST_ROOM_BYTES = 4 * 2**20
# Bodies up to this size pass however busy the server is, so that a few uploads cannot lock chats out.
_SMALL_BYTES = 256 * 2**10


class BodyGuard:
    def __init__(self, app: ASGIApp, access: Access, refuse: Refuse) -> None:
        self._app = app
        self._max_bytes = access.max_body_bytes
        self._spare_ram = access.spare_ram
        self._refuse = refuse
        # A body counts until its reply ends, since its parsed form lives that long.
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = route_path(scope)
        declared = Headers(scope=scope).get("content-length", "")
        refusal = self._refusal(path, int(declared) if declared.isdecimal() else 0)
        chunks: list[bytes] = []
        size, unread = 0, True
        try:
            while unread and refusal is None:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return
                chunks.append(message.get("body", b""))
                unread = message.get("more_body", False)
                size += len(chunks[-1])
                self._held_bytes += len(chunks[-1])
                refusal = self._refusal(path, size)
            body = b"".join(chunks) if refusal is None else b""
            chunks.clear()
            if problem := excess(body):
                refusal = self._refuse(path, 400, problem, "request_too_complex")
            if refusal is None:
                return await self._app(scope, _replay(body, receive), send)
        finally:
            self._held_bytes -= size
        await (answer_early(refusal, receive, send) if unread else refusal(scope, receive, send))

    def _refusal(self, path: str, size: int) -> Response | None:
        if size > self._max_bytes:
            return self._too_large(path, f"{self._max_bytes:,} bytes", "a larger --max-body-size")
        if size <= _SMALL_BYTES:
            return None
        room = max(self._spare_ram() // _PARSED_GROWTH, _LEAST_ROOM_BYTES)
        if size > room:
            limit = f"the {room:,} bytes that this server's spare memory can take"
            return self._too_large(path, limit, "more memory or a smaller --ctx-size")
        if self._held_bytes > room:
            busy = self._refuse(path, 429, "Too many large requests are in progress. Retry.", "server_busy")
            busy.headers["Retry-After"] = "1"
            return busy
        return None

    def _too_large(self, path: str, limit: str, remedy: str) -> Response:
        message = f"The request body is larger than {limit}. Split the request, or serve with {remedy}."
        return self._refuse(path, 413, message, "request_too_large")


def _replay(body: bytes, receive: Receive) -> Receive:
    """The body once, then the server's own messages, so that a hang-up is still heard."""
    pending: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def replayed() -> Message:
        return pending.pop() if pending else await receive()

    return replayed
