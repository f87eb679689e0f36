"""How a model spells its thinking and its tool calls.

These records drive the parser, the grammar, and the calls that we write into a prompt ourselves. The
parser overlooks whitespace between their parts; the grammar forces it as written.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fitserve.chat.formats.spellings import Arguments, JsonArguments

NAME = "{name}"
# Where a model makes up a call's id, or counts its calls. We never use what it writes there.
ID = "{id}"
PLACEHOLDER = re.compile(r"(\{name\}|\{id\})")
# What a marker looks like. Only a vocabulary can tell whether it is one token.
MARKER = re.compile(r"<[^<>\[\]\s]+>|\[/?[A-Z_]{3,}\]")


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    # The whitespace before the opener.
    indent: str = ""
    # What must follow the closer, what must lead an answer, and what leads text before a call instead.
    resume: str = ""
    answer: str = ""
    remark: str = ""
    # Framing that is left out of the answer: from each key up to its value, or the key alone.
    framing: Mapping[str, str] = field(default_factory=dict)
    # Other openers that a reply may start with, and their closers.
    others: Mapping[str, str] = field(default_factory=dict)
    # Whether it can open after the answer has begun, where most models only quote the marker.
    reopens: bool = False
    # Whether a model that does not think says so with the closer alone.
    closes_unopened: bool = False
    # Reasoning efforts that the model does not know, and the nearest that it does.
    efforts: Mapping[str, str] = field(default_factory=dict)

    @property
    def blocks(self) -> dict[str, str]:
        return {self.opener: self.closer, **self.others}

    @property
    def skipped(self) -> dict[str, str]:
        """As `framing`, with the headers of messages."""
        headers = (self.resume, self.answer, self.remark, self.closer if self.resume else "")
        return {header.lstrip(): "" for header in headers if header.strip()} | dict(self.framing)


@dataclass(frozen=True)
class CallFormat:
    """`opener lead CALL (separator CALL)* closer`, where CALL is `head ARGUMENTS foot tail`."""

    # Tells that a call has begun. Without one, the reply starts with the call's head.
    opener: str
    lead: str = ""
    # Only these two hold `NAME` and `ID`.
    head: str = NAME
    foot: str = ""
    arguments: Arguments = field(default_factory=JsonArguments)
    tail: str = ""
    # None: one call at a time.
    separator: str | None = None
    closer: str = ""
    # Where a template writes the closer only after several calls.
    may_omit_closer: bool = False
    # Where `head ARGUMENTS foot` is a JSON object: its keys for the name and for the arguments.
    keys: tuple[str, str] | None = None
    # Where models vary what follows the name: the parser skips to this end of `head`.
    arguments_after: str = ""
    id_pattern: str = "[0-9]{1,3}"
    # It counts only before any answer.
    only_first: bool = False
    # Otherwise an answer may hold the opener too, and only a tool's name tells a call.
    is_marked: bool = True
    # The whitespace before the opener, in a reply that is only calls.
    indent: str = ""

    @property
    def is_told_by_name(self) -> bool:
        return not self.is_marked and not self.keys

    def beginning(self, name: str) -> str:
        """Just enough to tell a call of this tool from any other text."""
        before, _, after = (self.opener + self.lead + self.head).partition(NAME)
        return (before + name + after[:1].strip("{")).partition(ID)[0]

    def triggers(self, names: Iterable[str]) -> list[str]:
        """Where a parser starts to read a call of one of these tools."""
        return list(map(self.beginning, names)) if self.is_told_by_name else [self.opener or "{"]

    def spell(self, calls: Sequence[tuple[str, Mapping[str, Any]]], call_id: str = "0") -> str:
        """Each call is a name and its arguments."""

        def one(name: str, arguments: Mapping[str, Any]) -> str:
            head, foot = (part.replace(ID, call_id).replace(NAME, name) for part in (self.head, self.foot))
            return head + self.arguments.spell(arguments) + foot + self.tail

        start = self.opener + self.lead
        separator = f"{self.closer}\n{start}" if self.separator is None else self.separator
        return start + separator.join(one(*call) for call in calls) + self.closer

    def stopping_at(self, end: str) -> "CallFormat":
        """For a model whose reply ends at this marker, which a template writes like any other."""
        if end in self.tail:
            return replace(self, tail=self.tail.partition(end)[0].rstrip(), separator=None, closer="")
        separator = None if end in (self.separator or "") else self.separator
        return replace(self, separator=separator, closer=self.closer.partition(end)[0].rstrip())


@dataclass(frozen=True)
class Family:
    name: str
    # The first is the one that we write. A required call has that form, or one that only starts a reply.
    calls: tuple[CallFormat, ...]
    # Common mistakes, which are read as calls in a reply that has no grammar.
    slips: tuple[CallFormat, ...] = ()
    # The only ids that its templates take, from `name`, `index`, `place` in its turn and a `digest`.
    history_id: str | None = None


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template does by itself. We write the rest into the messages' text."""

    family: Family
    lists_tools: bool = False
    # Some templates fail on an argument that has none.
    needs_descriptions: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    # Also of a call that the history lacks.
    writes_lone_results: bool = False
    writes_parallel_calls: bool = False
    # Some templates take a turn with any text for an answer, and leave its calls out.
    writes_calls_after_text: bool = True
    # gpt-oss's takes a call's text for its reasoning, and fails if it has both.
    refuses_text_with_reasoning: bool = False
    arguments_as_text: bool = False
    # The content of a turn that holds only calls. Some templates fail on None, others write a turn for "".
    empty_content: str | None = ""
