"""OpenAI's `/v1/responses`, without stored state."""

from starlette.responses import Response

from fitserve.api.errors import Failure
from fitserve.api.exchange import Exchange
from fitserve.api.protocol import Post, WireProtocol
from fitserve.api.protocols.responses.reply import ResponseWriter
from fitserve.api.protocols.responses.request import ResponsesRequest
from fitserve.api.wire import dump, json_response
from fitserve.core.errors import ContextOverflow


async def create(request: ResponsesRequest, exchange: Exchange) -> Response:
    params = request.params(exchange.model)
    toolbox = request.toolbox()
    prompt = await exchange.chat.prepare(request.conversation(toolbox))
    writer = ResponseWriter(request.echoed(params.sampling), exchange.model, toolbox)
    return await exchange.generate([prompt], params, writer, stream=request.stream)


async def count_tokens(request: ResponsesRequest, exchange: Exchange) -> Response:
    count = await exchange.chat.count_tokens(request.conversation(request.toolbox()))
    return json_response(dump({"object": "response.input_tokens", "input_tokens": count}))


def _too_long(error: ContextOverflow) -> Failure:
    return Failure(400, f"Your input exceeds the context window of this model. {error}", error.code, "input")


_ROUTES = (
    Post("/v1/responses", "Responses, as OpenAI's but stateless", "generate", ResponsesRequest, create),
    Post(
        "/v1/responses/input_tokens", "The length of that prompt", "generate", ResponsesRequest, count_tokens
    ),
)
PROTOCOL = WireProtocol(_ROUTES, "/v1/responses", overflow=_too_long)
