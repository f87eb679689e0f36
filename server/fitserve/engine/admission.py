"""The checks at the engine's door: nothing passes that llama.cpp would abort on."""

from collections.abc import Collection

from fitserve.core.errors import RequestError


def check_tokens(tokens: Collection[int], vocabulary_size: int, param: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocabulary_size:
            raise RequestError(
                f"`{param}` holds the token id {token}; this model's run from 0 to {vocabulary_size - 1}.",
                param,
            )
