"""`/embedding`, whose reply is a list with a matrix for each input."""

from pydantic import AliasChoices, Field
from starlette.responses import Response

from fitserve.api.exchange import Exchange
from fitserve.api.protocols.embeddings import Embeddable, EmbeddingRequest, embed


class LlamaEmbedding(EmbeddingRequest):
    input: Embeddable = Field(validation_alias=AliasChoices("input", "content"))


async def embed_all(request: LlamaEmbedding, exchange: Exchange) -> Response:
    # A pooled vector is a matrix of one row.
    opening, closing = (b"", b"}") if request.pooling == "none" else (b"[", b"]}")
    embedded = await embed(request, exchange)
    return await embedded.joined(
        b"[", lambda index: b'{"index":%d,"embedding":%b' % (index, opening), closing, b"]"
    )
