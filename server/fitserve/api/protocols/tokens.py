"""A model's tokenizer, with llama-server's field names and vLLM's."""

from typing import Annotated

from fastapi import FastAPI
from pydantic import AliasChoices, Field
from starlette.responses import Response

from fitserve.api.exchange import Exchange
from fitserve.api.inputs import check_ids
from fitserve.api.limits import MAX_INPUT_TOKENS, MAX_TOKENIZE_LENGTH
from fitserve.api.offload import offload
from fitserve.api.routing import Post
from fitserve.api.wire import Json, ModelRequest, TokenIds, dump, json_response
from fitserve.core.serving import ModelSource
from fitserve.core.tokenizer import Tokenizer


class TokenizeRequest(ModelRequest):
    content: str = Field(max_length=MAX_TOKENIZE_LENGTH, validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(False, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Annotated[TokenIds, Field(max_length=MAX_INPUT_TOKENS)]


async def tokenize(request: TokenizeRequest, exchange: Exchange) -> Response:
    tokenizer = exchange.model.tokenizer

    def work() -> bytes:
        ids = tokenizer.encode(
            request.content, add_special=request.add_special, parse_markers=request.parse_special
        )
        pieces = {token: _with_piece(tokenizer, token) for token in set(ids)} if request.with_pieces else {}
        tokens = [pieces.get(token, token) for token in ids]
        return dump(
            {"tokens": tokens, "count": len(ids), "max_model_len": exchange.model.card.context_length}
        )

    return json_response(await offload(len(request.content), work))


def _with_piece(tokenizer: Tokenizer, token: int) -> Json:
    piece = tokenizer.piece(token)
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(piece)}


async def detokenize(request: DetokenizeRequest, exchange: Exchange) -> Response:
    tokenizer = exchange.model.tokenizer
    check_ids(tokenizer, request.tokens, "tokens")
    text = await offload(len(request.tokens), lambda: tokenizer.decode(request.tokens))
    return json_response(dump({"content": text, "prompt": text}))


def install_tokenizer_info(app: FastAPI, source: ModelSource) -> None:
    """With this route, lm-evaluation-harness uses our tokenizer instead of downloading one."""

    @app.get("/tokenizer_info", summary="A model's start and end tokens; the first model's by default")
    async def tokenizer_info(model: str | None = None) -> Response:
        async with source.lease(model, None) as served:
            special = served.tokenizer.special
            ends = {"bos_token": special.bos, "eos_token": special.eos}
            info = {
                name: None if token is None else served.tokenizer.decode([token])
                for name, token in ends.items()
            }
        return json_response(dump(info))


ROUTES = (
    Post("/tokenize", "Text to token ids", None, TokenizeRequest, tokenize),
    Post("/detokenize", "Token ids to text", None, DetokenizeRequest, detokenize),
)
