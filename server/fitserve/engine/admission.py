"""The checks at the engine's door: nothing passes that llama.cpp would abort on, or that has no room."""

from collections.abc import Collection

from fitserve.core.errors import QueueFull, RequestError, Unavailable


def check_tokens(tokens: Collection[int], vocabulary_size: int, param: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocabulary_size:
            raise RequestError(
                f"`{param}` holds the token id {token}; this model's run from 0 to {vocabulary_size - 1}.",
                param,
            )


class Backlog:
    """Counts the work that is admitted and unfinished. It lives on the event loop."""

    def __init__(self, most_items: int, most_tokens: int) -> None:
        self._most_items = most_items
        self._most_tokens = most_tokens
        self._items = self._tokens = 0
        self.closed = False

    def enter(self, items: int, tokens: int) -> None:
        if self.closed:
            raise Unavailable("The model has been unloaded.")
        # An idle server takes any one call, which no retry could make smaller.
        if self._items and (
            self._items + items > self._most_items or self._tokens + tokens > self._most_tokens
        ):
            raise QueueFull(
                f"The queue is full, with {self._items} inputs of {self._tokens} tokens. Try again shortly."
            )
        self._items += items
        self._tokens += tokens

    def leave(self, items: int, tokens: int) -> None:
        self._items -= items
        self._tokens -= tokens
