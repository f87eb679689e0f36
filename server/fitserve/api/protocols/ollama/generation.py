"""`/api/chat` and `/api/generate`."""

from array import array
from dataclasses import replace
from functools import partial

from starlette.responses import Response

from fitserve.api.exchange import Exchange, Shared
from fitserve.api.inputs import encode_each
from fitserve.api.protocols.completions.prompts import encode_prompt
from fitserve.api.protocols.content import text_only
from fitserve.api.protocols.ollama.reply import OllamaWriter, empty_reply
from fitserve.api.protocols.ollama.request import OllamaChat, OllamaGenerate, OllamaGeneration
from fitserve.api.protocols.status import named
from fitserve.api.wire import dump, json_response
from fitserve.chat.facade import PreparedChat
from fitserve.core.tokenizer import check_ids
from fitserve.limits.account import current_reservation

# A prompt's token in the reply's `context`: in a list, and as JSON.
_CONTEXT_BYTES = 64


async def load_or_unload(request: OllamaGeneration, shared: Shared) -> Response | None:
    """A model of any kind."""
    if not request.is_empty:
        return None
    source = shared.source
    name = named(source, request.model, "generate").name
    if request.keep_alive == 0:
        source.keep(name, None, 0)
        return json_response(dump(empty_reply(request, name, "unload")))
    with current_reservation().elsewhere():
        async with source.lease(name, None):
            if request.keep_alive is not None:
                source.keep(name, None, request.keep_alive)
    return json_response(dump(empty_reply(request, name, "load")))


async def chat(request: OllamaChat, exchange: Exchange) -> Response:
    request.keep(exchange)
    params = request.params(exchange.model)
    prompt = await exchange.prepare(request.conversation())
    return await exchange.generate([prompt], params, OllamaWriter(request, exchange), stream=request.stream)


async def generate(request: OllamaGenerate, exchange: Exchange) -> Response:
    request.keep(exchange)
    if request.images:
        raise text_only("image", "images")
    params = request.params(exchange.model)
    if request.raw or request.template or request.suffix:
        encode = partial(encode_prompt, exchange.model, suffix=request.suffix or None)
        tokens = await encode_each([request.prompt], "prompt", encode, besides=len(request.suffix))
        [prompt] = await exchange.chat.prepare_plain(tokens, request.output(), "format")
        writer = OllamaWriter(request, exchange)
    else:
        prompt = _after_context(request, exchange, await exchange.prepare(request.conversation()))
        await current_reservation().grow(_CONTEXT_BYTES * len(prompt.tokens))
        writer = OllamaWriter(request, exchange, context=array("i", prompt.tokens))
    return await exchange.generate([prompt], params, writer, stream=request.stream)


def _after_context(request: OllamaGenerate, exchange: Exchange, prompt: PreparedChat) -> PreparedChat:
    """`context` is the tokens of the turns so far, as an earlier reply gave them."""
    if not request.context:
        return prompt
    tokenizer = exchange.model.tokenizer
    check_ids(request.context, tokenizer.vocabulary_size, "context")
    tokens = array("i", request.context)
    tokens.extend(prompt.tokens[len(tokenizer.special.leading) :])
    return replace(prompt, tokens=tokens, stable_prefix=0)
