"""Runs a protocol's handler as a route: parses its body, lends it a model and notices a hang-up."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated, Any

import anyio
from fastapi import Depends, FastAPI
from starlette.requests import Request
from starlette.responses import Response

from fitserve.api.errors import STOPPED
from fitserve.api.exchange import Shared, open_exchange
from fitserve.api.generation.replying import Framing
from fitserve.api.metrics.observer import HUNG_UP
from fitserve.api.protocol import Post
from fitserve.api.wire import parse_body
from fitserve.core.errors import Unavailable
from fitserve.limits.account import current_reservation
from fitserve.limits.offload import offload

# Making this many bytes of parsed objects takes as long as tokenizing a character.
_PARSED_PER_CHARACTER = 64


async def _held_until_sent() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as held:
        yield held


def add_post(app: FastAPI, post: Post[Any], framing: Framing, shared: Shared) -> None:
    async def endpoint(
        request: Request, held: Annotated[AsyncExitStack, Depends(_held_until_sent)]
    ) -> Response:
        raw = await request.body()

        async def answer() -> Response:
            body = await offload(
                current_reservation().size // _PARSED_PER_CHARACTER, partial(parse_body, post.body, raw)
            )
            return await post.handler(body, await open_exchange(shared, body.model, post.task, framing, held))

        return await _until_hang_up(request, answer)

    app.add_api_route(post.path, endpoint, methods=["POST"], summary=post.summary, name="post")


async def _until_hang_up(request: Request, answer: Callable[[], Awaitable[Response]]) -> Response:
    """Once a stream has been returned, it listens for the hang-up itself."""
    scope = anyio.CancelScope()
    watcher = asyncio.create_task(_cancel_on_hang_up(request, scope))
    try:
        with scope:
            return await answer()
    except asyncio.CancelledError:
        raise Unavailable(STOPPED) from None
    finally:
        watcher.cancel()
    return Response(status_code=HUNG_UP)


async def _cancel_on_hang_up(request: Request, scope: anyio.CancelScope) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
