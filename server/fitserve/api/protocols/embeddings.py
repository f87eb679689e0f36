"""OpenAI's `/v1/embeddings`."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, PositiveInt
from starlette.responses import Response

from fitserve.api.exchange import Exchange
from fitserve.api.inputs import Input, Inputs, as_list, encode_each, encode_text, too_long
from fitserve.api.limits import MAX_EMBEDDING_NUMBERS, MAX_INPUTS
from fitserve.api.metrics import current_meter
from fitserve.api.protocol import Post, WireProtocol
from fitserve.api.wire import ModelRequest, Neutral, dump, json_response
from fitserve.core.errors import RequestError
from fitserve.core.serving import ModelCard, Passage, ServedModel, pooled
from fitserve.core.tokenizer import SpecialTokens, check_ids
from fitserve.limits.account import current_reservation
from fitserve.limits.encoding import Encoded
from fitserve.limits.offload import offload, stop_if_abandoned

TRUNCATE_REMEDY = 'Shorten it, send "truncate": true, or serve with --truncate.'
# Writing a number costs about this much less than tokenizing a character.
_NUMBERS_PER_CHARACTER = 8
# A number as text, in a buffer that grows by an eighth at a time.
_WRITTEN_BYTES = {"float": 28, "base64": 8}


def _as_text(entry: Any) -> Any:
    """llama-server also takes a text inside an object."""
    match entry:
        case {"prompt_string": str(text)} if not entry.get("multimodal_data"):
            return text
        case {"content": list(parts)} if all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
        ):
            return "".join(part["text"] for part in parts)
    return entry


def _as_texts(given: Any) -> Any:
    return (
        list(map(_as_text, given))
        if isinstance(given, list) and len(given) <= MAX_INPUTS
        else _as_text(given)
    )


Embeddable = Annotated[Inputs, BeforeValidator(_as_texts)]


class EmbeddingRequest(ModelRequest):
    refused: ClassVar[Neutral] = {
        "embd_normalize": (2,),
        "normalize": (True,),
        "prompt_name": (),
        "truncate_prompt_tokens": (),
    }

    input: Embeddable
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    pooling: Literal["none", "mean", "cls", "last"] | None = Field(
        None,
        description="`none` gives one vector for each token, not normalised. The default is the model's.",
    )
    truncate: bool | None = Field(None, description="Cut inputs that are too long instead of refusing them.")
    input_type: str | None = Field(None, description="`query` or `document` adds the model's prefix for it.")


@dataclass(frozen=True)
class Embedded:
    request: EmbeddingRequest
    results: Sequence[NDArray[np.float32]]
    tokens: int

    async def joined(
        self, before: bytes, each: Callable[[int], bytes], after_each: bytes, after: bytes
    ) -> Response:
        """The reply, with the JSON that a protocol puts round the vectors."""

        def write() -> bytes:
            # Vector by vector, since a number takes eight times the memory in a Python list.
            reply = io.BytesIO()
            reply.write(before)
            for index, result in enumerate(self.results):
                stop_if_abandoned()
                reply.writelines([b"," * bool(index), each(index)])
                reply.writelines(_embedding(self.request, result))
                reply.write(after_each)
            reply.write(after)
            return reply.getvalue()

        numbers = sum(result.size for result in self.results)
        return json_response(await offload(numbers // _NUMBERS_PER_CHARACTER, write))


async def create(request: EmbeddingRequest, exchange: Exchange) -> Response:
    embedded = await embed(request, exchange)
    usage = dump({"prompt_tokens": embedded.tokens, "total_tokens": embedded.tokens})
    return await embedded.joined(
        b'{"object":"list","data":[',
        lambda index: b'{"object":"embedding","index":%d,"embedding":' % index,
        b"}",
        b'],"model":%b,"usage":%b}' % (dump(exchange.model.name), usage),
    )


async def embed(request: EmbeddingRequest, exchange: Exchange) -> Embedded:
    model = exchange.model
    assert model.embedder is not None
    width = model.card.embedding_width
    if request.dimensions and request.dimensions > width:
        raise RequestError(f"dimensions is {request.dimensions}, but this model has {width}.", "dimensions")
    truncate = model.options.truncate if request.truncate is None else request.truncate
    prefix = _prefix(model.card, request.input_type)
    encode = partial(_encode, model, truncate, prefix)
    inputs = await encode_each(as_list(request.input), "input", encode, besides=len(prefix))
    tokens = sum(map(len, inputs))
    numbers = width * (tokens if request.pooling else len(inputs))
    if numbers > MAX_EMBEDDING_NUMBERS:
        message = f"input makes {numbers:,} numbers, and the limit is {MAX_EMBEDDING_NUMBERS:,}. Split it."
        raise RequestError(message, "input")
    written = (request.dimensions or width) * (tokens if request.pooling == "none" else len(inputs))
    await current_reservation().settle(4 * numbers + _WRITTEN_BYTES[request.encoding_format] * written)
    current_meter().admitted(model.name, tokens)
    results = await model.embedder.embed([Passage(each) for each in inputs], per_token=bool(request.pooling))
    return Embedded(request, results, tokens)


def _prefix(card: ModelCard, input_type: str | None) -> str:
    """The names are Voyage's, Cohere's and NVIDIA's. Their other kinds have no prefix."""
    kind = (input_type or "").lower().removeprefix("search_")
    return {
        "query": card.query_prefix,
        "document": card.document_prefix,
        "passage": card.document_prefix,
    }.get(kind, "")


def _encode(model: ServedModel, truncate: bool, prefix: str, item: Input, param: str) -> list[int]:
    if isinstance(item, str):
        encoded = encode_text(model, prefix + item, add_special=True, parse_markers=False)
    elif _has_own_frame(item, model.tokenizer.special):
        check_ids(item, model.tokenizer.vocabulary_size, param)
        encoded = Encoded.of(item)
    else:
        raise RequestError(
            f"{param} holds token ids without this model's start and end tokens, so they are probably "
            "another tokenizer's. Send text; in LangChain, set check_embedding_ctx_length=False.",
            param,
        )
    if not encoded.tokens:
        raise RequestError(f"{param} is empty.", param)
    most = model.card.context_length
    if truncate:
        most = min(most, model.card.truncation_length or most)
    if len(encoded.tokens) <= most:
        return encoded.tokens
    if not truncate:
        raise too_long(model, encoded, param, TRUNCATE_REMEDY)
    trailing = model.tokenizer.special.trailing
    return [*encoded.tokens[: most - len(trailing)], *trailing]


def _has_own_frame(ids: list[int], special: SpecialTokens) -> bool:
    leading, trailing = list(special.leading), list(special.trailing)
    if leading or trailing:
        return ids[: len(leading)] == leading and ids[len(ids) - len(trailing) :] == trailing
    return ids[:1] == [special.bos] or ids[-1:] == [special.eos]


def _embedding(request: EmbeddingRequest, result: NDArray[np.float32]) -> Iterator[bytes]:
    result = result[..., : request.dimensions]
    if request.pooling == "none":
        for place, row in enumerate(result):
            yield (b"," if place else b"[") + _encoded(row, request.encoding_format)
        yield b"]"
    else:
        vector = pooled(result, request.pooling) if request.pooling else result
        yield _encoded(vector / (np.linalg.norm(vector) or 1.0), request.encoding_format)


def _encoded(vector: NDArray[np.floating], encoding_format: str) -> bytes:
    if encoding_format == "base64":
        return b'"%b"' % base64.b64encode(vector.astype("<f4").tobytes())
    return dump(vector.tolist())


ROUTE = Post("/v1/embeddings", "Embeddings, as OpenAI's", "embed", EmbeddingRequest, create)
PROTOCOL = WireProtocol([ROUTE])
