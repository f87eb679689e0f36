"""What the API uses of this folder: a conversation in; tokens, constraints and readers out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from fitserve.chat.conversation import Conversation, OutputFormat
from fitserve.chat.formats.markers import hidden_tokens
from fitserve.chat.formats.reply import Reply
from fitserve.chat.grammars.cache import GrammarCache
from fitserve.chat.parsing.reader import ReplyReader
from fitserve.chat.templates.prompt import Prompt, PromptWriter, uses_tools, writing_bytes
from fitserve.core.errors import RequestError
from fitserve.core.request import Constraint
from fitserve.core.serving import ServedModel
from fitserve.limits.account import current_reservation
from fitserve.limits.offload import INLINE_SIZE, offload

if TYPE_CHECKING:
    from fitserve.chat.grammars.constraint import Compiler

__all__ = ["Chat", "PreparedChat", "ReplyReader"]

# A choice's own part of a matcher, as a share of the whole.
_COPIED_SHARE = 1 / 64


@dataclass(frozen=True)
class PreparedChat:
    tokens: Sequence[int]
    stable_prefix: int
    # Each choice needs its own constraint and reader. Both calls are cheap; the second takes stop strings.
    new_constraint: Callable[[], Constraint | None]
    new_reader: Callable[[Sequence[str]], ReplyReader]
    # What each of those constraints takes.
    constraint_bytes: int = 0


class Chat:
    """Keep one for each loaded model. Building it is instant and never fails.

    The coroutines do their work on other threads, and raise `RequestError`. A cancelled caller waits for
    that work, since its lease is all that keeps the vocabulary in memory.
    """

    def __init__(self, model: ServedModel, grammars: GrammarCache | None = None) -> None:
        self._model = model
        self._writers: dict[str | None, PromptWriter] = {}
        self._grammars = grammars or GrammarCache()

    def close(self) -> None:
        self._grammars.forget(self)

    async def prepare(self, conversation: Conversation) -> PreparedChat:
        prompt = await self._written(conversation, self._model.card.context_length)
        reply = prompt.reply
        drop_first_space = self._spaces_words and reply.start != "continuation" and reply.output is None
        reader = partial(
            ReplyReader, self._model.tokenizer, self._hidden, reply, drop_first_space=drop_first_space
        )
        new_constraint, size = await self._constraints(reply, conversation.output_param)
        return PreparedChat(prompt.tokens, prompt.stable_prefix, new_constraint, reader, size)

    async def prepare_plain(
        self, prompts: Sequence[Sequence[int]], output: OutputFormat | None, param: str
    ) -> list[PreparedChat]:
        """For completions, which have no template, and whose events are all `Text`."""
        new_constraint, size = await self._constraints(Reply(output=output), param)
        reader = partial(ReplyReader, self._model.tokenizer, self._hidden, Reply())
        return [PreparedChat(tokens, 0, new_constraint, reader, size) for tokens in prompts]

    async def count_tokens(self, conversation: Conversation) -> int:
        """The length of the prompt, without compiling any grammar."""
        return len((await self._written(conversation, None)).tokens)

    async def _written(self, conversation: Conversation, context_length: int | None) -> Prompt:
        reservation = current_reservation()
        # Always on a thread, since the first call compiles the template.
        size = INLINE_SIZE + 1 + reservation.size // 2
        working = writing_bytes(conversation, reservation.size)
        await reservation.grow(working)
        prompt = await offload(size, partial(self._write, conversation, context_length))
        reservation.shrink(max(working - 4 * len(prompt.tokens), 0))
        return prompt

    async def _constraints(self, reply: Reply, param: str) -> tuple[Callable[[], Constraint | None], int]:
        if not reply.constrained:
            return lambda: None, 0
        compiled = await self._grammars.compiled(self, lambda: self._compiler, reply, param)
        return compiled.constraint.copy, int(compiled.size * _COPIED_SHARE)

    def _write(self, conversation: Conversation, context_length: int | None) -> Prompt:
        card = self._model.card
        for_tools = card.tool_chat_template if uses_tools(conversation) else None
        source = self._own_template or for_tools or card.chat_template
        if source not in self._writers:
            self._writers[source] = PromptWriter(source, self._model.tokenizer)
        return self._writers[source].write(conversation, context_length)

    @cached_property
    def _compiler(self) -> "Compiler":
        # Imported here so that a server pays for llguidance only once a request needs it.
        from fitserve.chat.grammars.constraint import Compiler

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
