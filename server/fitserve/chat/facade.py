"""What the API uses of this folder: a conversation in; tokens, constraints and readers out."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from anyio.to_thread import run_sync

from fitserve.chat.conversation import Conversation, OutputFormat
from fitserve.chat.markers import hidden_tokens
from fitserve.chat.prompt import Prompt, PromptWriter, uses_tools
from fitserve.chat.reader import ReplyReader
from fitserve.chat.reply import Reply
from fitserve.core.errors import RequestError
from fitserve.core.generation import Constraint
from fitserve.core.serving import ServedModel

if TYPE_CHECKING:
    from fitserve.chat.constraint import Compiler, GrammarConstraint

__all__ = ["Chat", "PreparedChat", "ReplyReader"]

_CACHED_GRAMMARS = 32


@dataclass(frozen=True)
class PreparedChat:
    tokens: Sequence[int]
    stable_prefix: int
    # Each choice needs its own constraint and reader. Both calls are cheap; the second takes stop strings.
    new_constraint: Callable[[], Constraint | None]
    new_reader: Callable[[Sequence[str]], ReplyReader]


class Chat:
    """Keep one for each loaded model. Building it is instant and never fails.

    The coroutines do their work on other threads, and raise `RequestError`. A cancelled caller waits for
    that work, since its lease is all that keeps the vocabulary in memory.
    """

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._writers: dict[str | None, PromptWriter] = {}
        self._grammars: OrderedDict[bytes, GrammarConstraint] = OrderedDict()
        # One at a time, so that slow grammars cannot take every thread from other requests' prompts.
        self._compiling = asyncio.Lock()

    async def prepare(self, conversation: Conversation) -> PreparedChat:
        prompt = await run_sync(self._write, conversation, self._model.card.context_length)
        reply = prompt.reply
        constraint = await self._compiled(reply, conversation.output_param) if reply.constrained else None
        drop_first_space = self._spaces_words and reply.start != "continuation" and reply.output is None
        return PreparedChat(
            prompt.tokens,
            prompt.stable_prefix,
            constraint.copy if constraint else lambda: None,
            partial(
                ReplyReader, self._model.tokenizer, self._hidden, reply, drop_first_space=drop_first_space
            ),
        )

    async def count_tokens(self, conversation: Conversation) -> int:
        """The length of the prompt, without compiling any grammar."""
        return len((await run_sync(self._write, conversation, None)).tokens)

    async def constrain(self, output: OutputFormat, param: str) -> Callable[[], Constraint]:
        """For a plain completion: a maker of one constraint for each choice."""
        return (await self._compiled(Reply(output=output), param)).copy

    def new_reader(self, stop: Sequence[str]) -> ReplyReader:
        """For a plain completion: all its events are `Text`."""
        return ReplyReader(self._model.tokenizer, self._hidden, Reply(), stop)

    def _write(self, conversation: Conversation, context_length: int | None) -> Prompt:
        card = self._model.card
        for_tools = card.tool_chat_template if uses_tools(conversation) else None
        source = self._own_template or for_tools or card.chat_template
        if source not in self._writers:
            self._writers[source] = PromptWriter(source, self._model.tokenizer)
        return self._writers[source].write(conversation, context_length)

    async def _compiled(self, reply: Reply, output_param: str) -> "GrammarConstraint":
        key = hashlib.sha256(ascii(reply).encode()).digest()
        if key not in self._grammars:
            async with self._compiling:
                if key not in self._grammars:
                    self._grammars[key] = await run_sync(lambda: self._compiler.compile(reply, output_param))
        self._grammars.move_to_end(key)
        if len(self._grammars) > _CACHED_GRAMMARS:
            self._grammars.popitem(last=False)
        return self._grammars[key]

    @cached_property
    def _compiler(self) -> "Compiler":
        # Imported here so that a server pays for llguidance only once a request needs it.
        from fitserve.chat.constraint import Compiler

        return Compiler(self._model.tokenizer, self._hidden)

    @cached_property
    def _own_template(self) -> str | None:
        path = self._model.options.chat_template
        try:
            return path.read_text(encoding="utf-8-sig") if path else None
        except (OSError, UnicodeError) as error:
            raise RequestError(f"The --chat-template file cannot be read: {error}", "messages") from None

    @cached_property
    def _hidden(self) -> frozenset[int]:
        return hidden_tokens(self._model.tokenizer)

    @cached_property
    def _spaces_words(self) -> bool:
        """SentencePiece starts every text with a space, which is no part of the answer."""
        tokenizer = self._model.tokenizer
        return tokenizer.piece(tokenizer.encode("a")[0]).startswith(b" ")
