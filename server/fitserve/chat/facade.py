"""What the API uses of this folder: a conversation in; tokens, constraints and parsers out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from fitserve.chat.conversation import Conversation, OutputFormat
from fitserve.chat.events import Event
from fitserve.core.generation import Constraint
from fitserve.core.serving import ServedModel


class ReplyParser(Protocol):
    def feed(self, text: str) -> list[Event]:
        """Take the next piece of the reply, cut anywhere."""

    def finish(self) -> list[Event]:
        """Give up what was held back. Call once, however the reply ended."""


@dataclass(frozen=True)
class PreparedChat:
    """The caller turns tokens into text: drop `hidden`, decode the pieces, cut at stop strings, parse."""

    tokens: Sequence[int]
    stable_prefix: int
    # End-of-generation tokens, and the control tokens that the reply format does not read.
    hidden: frozenset[int]
    # Each choice needs its own constraint and parser. Both calls are cheap.
    new_constraint: Callable[[], Constraint | None]
    new_parser: Callable[[], ReplyParser]


class Chat:
    """Keep one for each loaded model. Building it is instant and never fails.

    The methods do their work on other threads, and raise `RequestError`.
    """

    def __init__(self, model: ServedModel) -> None:
        self._model = model

    async def prepare(self, conversation: Conversation) -> PreparedChat:
        raise NotImplementedError

    async def count_tokens(self, conversation: Conversation) -> int:
        """The length of the prompt, without compiling any grammar."""
        raise NotImplementedError

    async def constrain(self, output: OutputFormat, param: str) -> Callable[[], Constraint]:
        """For a plain completion: a maker of one constraint for each choice."""
        raise NotImplementedError
