"""Prompts and passages as clients send them: one or several, as text or as token ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar, cast

from pydantic import Field

from fitserve.api.limits import MAX_INPUT_TOKENS, MAX_INPUTS
from fitserve.api.offload import offload
from fitserve.api.wire import Items, TokenIds
from fitserve.core.errors import RequestError
from fitserve.core.serving import ServedModel
from fitserve.core.tokenizer import Tokenizer

T = TypeVar("T")
Input = str | list[int]
Several = Annotated[Items[T], Field(min_length=1, max_length=MAX_INPUTS)]
Inputs = str | Several[str] | Annotated[TokenIds, Field(min_length=1)] | Several[TokenIds]

# Text up to this length is always counted exactly.
_FIRST_SLICE = 2**17


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    # False for a text so far past the context that only its start was read.
    whole: bool = True


def as_list(inputs: Inputs) -> Sequence[Input]:
    alone = isinstance(inputs, str) or isinstance(inputs[0], int)
    return cast(Sequence[Input], [inputs] if alone else inputs)


def encode_text(model: ServedModel, text: str, *, add_special: bool, parse_markers: bool) -> Encoded:
    """Stops early on a text that cannot fit, so that refusing megabytes is quick."""
    length = _FIRST_SLICE
    while True:
        tokens = model.tokenizer.encode(text[:length], add_special=add_special, parse_markers=parse_markers)
        # The margin covers a slice that ends inside a word.
        if length >= len(text) or len(tokens) > model.card.context_length + 1_024:
            return Encoded(tokens, whole=length >= len(text))
        length *= 4


async def encode_each(
    inputs: Sequence[Input], field: str, encode: Callable[[Input, str], list[int]], besides: int = 0
) -> list[list[int]]:
    """`encode` gets an input and its name for errors. It may read `besides` more characters for each."""

    def work() -> list[list[int]]:
        encoded = []
        total = 0
        for index, item in enumerate(inputs):
            encoded.append(encode(item, f"{field}[{index}]"))
            total += len(encoded[-1])
            if total > MAX_INPUT_TOKENS:
                raise RequestError(f"{field} has more than {MAX_INPUT_TOKENS:,} tokens. Split it.", field)
        return encoded

    return await offload(sum(len(item) + besides for item in inputs), work)


def check_ids(tokenizer: Tokenizer, ids: Sequence[int], param: str) -> None:
    if (highest := max(ids, default=0)) >= tokenizer.vocabulary_size:
        last = tokenizer.vocabulary_size - 1
        raise RequestError(f"{param} has the token id {highest}, but this model's ids end at {last}.", param)


def too_long(model: ServedModel, encoded: Encoded, param: str, remedy: str) -> RequestError:
    """Starts as `ContextOverflow` does, for the clients that match its wording."""
    count = f"{'' if encoded.whole else 'over '}{len(encoded.tokens)}"
    return RequestError(
        f"This model's maximum context length is {model.card.context_length} tokens. "
        f"However, {param} has {count} tokens. {remedy}",
        param,
        "context_length_exceeded",
    )
