"""Anthropic's `/v1/messages`."""

from starlette.responses import Response

from fitserve.api.exchange import Exchange
from fitserve.api.generation.run import Order
from fitserve.api.protocols.messages.reply import MessageWriter
from fitserve.api.protocols.messages.request import MessagesRequest
from fitserve.api.routing import Post
from fitserve.api.wire import dump, json_response


async def create(request: MessagesRequest, exchange: Exchange) -> Response:
    order = Order(request.sampling(exchange.model), request.max_tokens, request.stop_sequences)
    prompt = await exchange.chat.prepare(request.conversation())
    return await exchange.generate([prompt], order, MessageWriter(exchange.model.name), stream=request.stream)


async def count_tokens(request: MessagesRequest, exchange: Exchange) -> Response:
    return json_response(dump({"input_tokens": await exchange.chat.count_tokens(request.conversation())}))


ROUTES = (
    Post("/v1/messages", "Chat, as Anthropic's", "generate", MessagesRequest, create),
    Post("/v1/messages/count_tokens", "The length of that prompt", "generate", MessagesRequest, count_tokens),
)
