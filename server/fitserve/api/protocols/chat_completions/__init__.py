"""OpenAI's `/v1/chat/completions`."""

from starlette.responses import Response

from fitserve.api.exchange import Exchange
from fitserve.api.protocol import Post, WireProtocol
from fitserve.api.protocols.chat_completions.reply import ChatWriter
from fitserve.api.protocols.chat_completions.request import ChatRequest


async def create(request: ChatRequest, exchange: Exchange) -> Response:
    params = request.params(exchange.model)
    prompt = await exchange.chat.prepare(request.conversation())
    return await exchange.generate(
        [prompt], params, ChatWriter(request, exchange.model), stream=request.stream
    )


PROTOCOL = WireProtocol([Post("/v1/chat/completions", "Chat, as OpenAI's", "generate", ChatRequest, create)])
