"""Cohere's `/v1/rerank`."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, Field, PositiveInt
from starlette.responses import Response

from fitserve.api.exchange import Exchange
from fitserve.api.inputs import Input, Several, encode_each, encode_text, too_long
from fitserve.api.metrics import current_meter
from fitserve.api.protocol import Post, WireProtocol
from fitserve.api.protocols.embeddings import TRUNCATE_REMEDY
from fitserve.api.wire import Json, ModelRequest, Neutral, Wire, dump, json_response, new_id
from fitserve.core.serving import Passage, ServedModel
from fitserve.limits.account import current_reservation
from fitserve.limits.encoding import Encoded
from fitserve.limits.offload import offload

_RESULT_BYTES = 500


class Document(Wire):
    text: str


class RerankRequest(ModelRequest):
    refused: ClassVar[Neutral] = {
        "max_chunks_per_doc": (1,),
        "rank_fields": ([], ["text"]),
        "truncate_prompt_tokens": (),
    }

    query: str
    documents: Several[str | Document] = Field(validation_alias=AliasChoices("documents", "texts"))
    top_n: PositiveInt | None = None
    return_documents: bool = Field(False, validation_alias=AliasChoices("return_documents", "return_text"))
    max_tokens_per_doc: PositiveInt | None = None
    truncate: bool | None = Field(
        None, description="Cut documents that are too long instead of refusing them."
    )
    texts: Any = Field(
        None, description="In place of `documents`, asks for a reply as Hugging Face's TEI gives it."
    )


@dataclass(frozen=True)
class _Frame:
    """What stands round each document: the query and the model's separators."""

    before: list[int]
    after: list[int]
    # A template's space before the document belongs to the document's first token.
    lead: str = ""


async def create(request: RerankRequest, exchange: Exchange) -> Response:
    model = exchange.model
    assert model.embedder is not None
    frame = await offload(len(request.query), partial(_frame, model, request.query))
    texts = [document if isinstance(document, str) else document.text for document in request.documents]
    framing = len(frame.before) + len(frame.after)
    pairs = await encode_each(texts, "documents", partial(_pair, model, request, frame), besides=framing)
    # The reply repeats at most what the request held.
    reservation = current_reservation()
    await reservation.settle(reservation.size if request.return_documents else _RESULT_BYTES * len(pairs))
    tokens = sum(map(len, pairs))
    current_meter().admitted(model.name, tokens)
    second_segment = len(frame.before) if model.card.rerank_template is None else None
    outputs = await model.embedder.embed([Passage(pair, second_segment) for pair in pairs])
    results: list[Json] = [
        {"index": index, "relevance_score": _score(output)}
        | ({"document": {"text": texts[index]}} if request.return_documents else {})
        for index, output in enumerate(outputs)
    ]
    results.sort(key=lambda result: -result["relevance_score"])
    if request.texts is not None:
        ranks = [
            {"index": each["index"], "score": each["relevance_score"], **each.get("document", {})}
            for each in results
        ]
        return json_response(dump(ranks[: request.top_n]))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    reply = {
        "id": new_id("rerank-"),
        "model": model.name,
        "results": results[: request.top_n],
        "usage": usage,
    }
    return json_response(dump(reply))


def _frame(model: ServedModel, query: str) -> _Frame:
    if model.card.rerank_template is not None:
        before, _, after = model.card.rerank_template.partition("{document}")
        lead = " " if before.endswith(" ") else ""
        frame = _Frame(_filled(model, before.removesuffix(" "), query), _filled(model, after, query), lead)
    else:
        special = model.tokenizer.special
        end = list(special.trailing)
        # RoBERTa's family closes the query and opens the document with one </s> each.
        between = end * 2 if [model.tokenizer.piece(token) for token in end] == [b"</s>"] else end
        frame = _Frame([*special.leading, *_plain(model, query).tokens, *between], end)
    if len(tokens := frame.before + frame.after) >= model.card.context_length:
        counted = Encoded(tokens, max(len(tokens), _plain(model, query).count), is_exact=False)
        raise too_long(model, counted, "query", "It leaves no room for a document.")
    return frame


def _filled(model: ServedModel, template: str, query: str) -> list[int]:
    """The template's markers are tokens, and the query's stay text."""
    tokens = []
    # A question mark and the line's end are one token in Qwen's vocabulary.
    for part in re.split(r"( ?\{query\}\n*)", template):
        is_query = "{query}" in part
        tokens += (
            _plain(model, part.replace("{query}", query)).tokens if is_query else model.tokenizer.encode(part)
        )
    return tokens


def _plain(model: ServedModel, text: str) -> Encoded:
    return encode_text(model, text, add_special=False, parse_markers=False)


def _pair(model: ServedModel, request: RerankRequest, frame: _Frame, text: Input, param: str) -> list[int]:
    document = _plain(model, f"{frame.lead}{text}")
    tokens = document.tokens[: request.max_tokens_per_doc]
    room = model.card.context_length - len(frame.before) - len(frame.after)
    if len(tokens) > room and not (model.options.truncate if request.truncate is None else request.truncate):
        length = min(document.count, request.max_tokens_per_doc or document.count)
        pair = Encoded(tokens, len(frame.before) + length + len(frame.after), document.is_exact)
        raise too_long(model, pair, param, f"That counts the query too. {TRUNCATE_REMEDY}")
    return frame.before + tokens[:room] + frame.after


def _score(output: NDArray[np.float32]) -> float:
    classes = output.astype(np.float64).ravel()
    # One class is a logit; of two, the second means relevant. This is a sigmoid that cannot overflow.
    logit = classes[-1] - classes[0] if len(classes) > 1 else classes[0]
    return float(np.exp(-np.logaddexp(0.0, -logit)))


_ROUTES = (
    Post(
        "/v1/rerank",
        "Rank documents by relevance, as Cohere's",
        "rerank",
        RerankRequest,
        create,
        ["/rerank", "/reranking", "/v1/reranking"],
    ),
    Post("/v2/rerank", "The same, where Cohere's newer clients look for it", "rerank", RerankRequest, create),
)
PROTOCOL = WireProtocol(_ROUTES)
