"""OpenAI's `/v1/completions`."""

from functools import partial

from starlette.responses import Response

from fitserve.api.exchange import Exchange
from fitserve.api.inputs import as_list, encode_each
from fitserve.api.offload import offload
from fitserve.api.protocols.completions.prompts import encode_prompt
from fitserve.api.protocols.completions.reply import CompletionWriter, echoes_of
from fitserve.api.protocols.completions.request import CompletionRequest
from fitserve.api.routing import Post
from fitserve.chat.facade import PreparedChat


async def create(request: CompletionRequest, exchange: Exchange) -> Response:
    model = exchange.model
    order = request.order(model)
    output, param = request.output()
    given = as_list(request.prompt)
    encode = partial(encode_prompt, model, request)
    tokens = await encode_each(given, "prompt", encode, besides=len(request.suffix or ""))
    request.check_size(tokens)
    new_constraint = await exchange.chat.constrain(output, param) if output else lambda: None
    echoes = (
        await offload(sum(map(len, tokens)), partial(echoes_of, model, given, tokens)) if request.echo else []
    )
    prompts = [PreparedChat(each, 0, new_constraint, exchange.chat.new_reader) for each in tokens]
    return await exchange.generate(
        prompts, order, CompletionWriter(request, model, echoes), stream=request.stream
    )


ROUTES = (Post("/v1/completions", "Continue a text, as OpenAI's", "generate", CompletionRequest, create),)
