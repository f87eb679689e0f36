"""What the API is handed: loaded models, and the source that lends them."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from fitserve.core.options import ModelOptions
from fitserve.core.plan import Plan, Pooling, Task
from fitserve.core.request import Output, Request, Sampling
from fitserve.core.tokenizer import Tokenizer

Health = Literal["ok", "loading", "stuck", "stopping"]


class Job(Protocol):
    """Submitted requests. Iteration ends after the final output of each."""

    def __aiter__(self) -> AsyncIterator[Output]: ...

    def cancel(self, index: int | None = None) -> None:
        """Stop one request or all within a step. Harmless once they have finished."""


class Generator(Protocol):
    def submit(self, requests: Sequence[Request]) -> Job:
        """Admit all or none, from the event loop.

        Raises `RequestError` (an empty prompt, an id out of range), `ContextOverflow` or `Unavailable`.
        """


@dataclass(frozen=True, slots=True)
class Passage:
    """One input to an encoder, with its start and end tokens."""

    tokens: Sequence[int]
    # For a reranker: where the document starts, after the query and its separator.
    second_segment: int | None = None


def pooled(vectors: NDArray[np.float32], pooling: Pooling) -> NDArray[np.float32]:
    """One vector for a passage, from those of its tokens. It is a copy."""
    return np.array(vectors.mean(axis=0) if pooling == "mean" else vectors[0 if pooling == "cls" else -1])


class Embedder(Protocol):
    async def embed(
        self, passages: Sequence[Passage], *, per_token: bool = False
    ) -> list[NDArray[np.float32]]:
        """One raw result per passage, in order. Cancelling the call drops its waiting work.

        A result is the pooled vector, a (tokens, width) matrix with `per_token`, or a reranker's
        class logits. Raises `RequestError`, `Unavailable`, or `EngineError` for a result with NaN.
        """


@dataclass(frozen=True)
class ModelCard:
    """What a loaded GGUF says about how to talk to it."""

    # The most tokens that one request may hold, as served.
    context_length: int
    embedding_width: int = 0
    chat_template: str | None = None
    tool_chat_template: str | None = None
    # With {query} and {document}, for rerankers that read a prompt instead of a pair.
    rerank_template: str | None = None
    sampling: Sampling = field(default_factory=Sampling)


@dataclass(frozen=True)
class ServedModel:
    """Has a generator if its task is `generate`, else an embedder."""

    name: str
    task: Task
    card: ModelCard
    options: ModelOptions
    tokenizer: Tokenizer
    generator: Generator | None = None
    embedder: Embedder | None = None


@dataclass
class EngineStats:
    running: int = 0
    waiting: int = 0
    kv_used_tokens: int = 0
    kv_cached_tokens: int = 0
    kv_capacity_tokens: int = 0
    prompt_cache_bytes: int = 0
    # The rest count up from the model's load.
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_draft_tokens: int = 0
    pauses: int = 0
    steps: int = 0
    step_seconds: float = 0.0
    native_seconds: float = 0.0


@dataclass(frozen=True)
class ModelStatus:
    name: str
    plan: Plan
    # None while the model is not loaded.
    stats: EngineStats | None


class ModelSource(Protocol):
    def lease(self, name: str | None, task: Task | None) -> AbstractAsyncContextManager[ServedModel]:
        """Lend a model, loading it if needed; it stays loaded until the context exits.

        Without a name, the first model that does `task`. The caller checks the lent model's task.
        Raises `ModelNotFound` or `Unavailable`.
        """

    def statuses(self) -> Sequence[ModelStatus]: ...

    def health(self) -> Health: ...

    def request_memory(self) -> int:
        """The bytes that all requests together may hold. 0 until the models are planned."""
