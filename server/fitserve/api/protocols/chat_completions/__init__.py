"""OpenAI's `/v1/chat/completions`."""

from starlette.responses import Response

from fitserve.api.exchange import Exchange
from fitserve.api.protocol import Post, WireProtocol
from fitserve.api.protocols.chat_completions.reply import ChatWriter
from fitserve.api.protocols.chat_completions.request import ChatRequest
from fitserve.api.wire import dump, json_response


async def create(request: ChatRequest, exchange: Exchange) -> Response:
    params = request.params(exchange.model)
    prompt = await exchange.prepare(request.conversation(exchange.sees))
    return await exchange.generate(
        [prompt], params, ChatWriter(request, exchange.model), stream=request.stream
    )


async def count_tokens(request: ChatRequest, exchange: Exchange) -> Response:
    count = len(await exchange.prompt_tokens(request.conversation(exchange.sees)))
    return json_response(dump({"object": "response.input_tokens", "input_tokens": count}))


_ROUTES = (
    Post("/v1/chat/completions", "Chat, as OpenAI's", "generate", ChatRequest, create, ["/chat/completions"]),
    Post(
        "/v1/chat/completions/input_tokens",
        "The length of that prompt",
        "generate",
        ChatRequest,
        count_tokens,
        ["/chat/completions/input_tokens"],
    ),
)
PROTOCOL = WireProtocol(_ROUTES)
