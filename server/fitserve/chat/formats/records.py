"""How a model spells its thinking and its tool calls.

These records drive the parser, the grammar, the recognition of a template, and the calls that we
write into a prompt ourselves. The parser overlooks whitespace between their parts; the grammar
forces it as written.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# Where a model makes up a call's id. We never use what it writes there.
ID = "{id}"


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    # What must follow the closer, and what must lead an answer.
    resume: str = ""
    answer: str = ""
    # Framing that is left out of the answer: from each key up to its value, or the key alone.
    framing: Mapping[str, str] = field(default_factory=dict)
    # Whether it can open after the answer has begun, where most models only quote the marker.
    reopens: bool = False
    # Reasoning efforts that the model does not know, and the nearest that it does.
    efforts: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class JsonArguments:
    def spell(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument between tags. A string is written bare, and other values as JSON."""

    before_key: str
    after_key: str
    after_value: str
    # Replaces `after_key` before a value that is not a string.
    after_json_key: str | None = None

    def head(self, key: str, *, is_string: bool) -> str:
        return (
            self.before_key + key + (self.after_key if is_string else self.after_json_key or self.after_key)
        )

    @property
    def closer(self) -> str:
        return self.after_value.strip()

    def spell(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            self.head(key, is_string=isinstance(value, str))
            + (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            + self.after_value
            for key, value in arguments.items()
        )


@dataclass(frozen=True)
class QuotedArguments:
    """JSON, but keys are bare and sorted, and a string stands unescaped between two `quote`s."""

    quote: str

    def spell(self, value: Any) -> str:
        if isinstance(value, str):
            return self.quote + value + self.quote
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{key}:{self.spell(value[key])}" for key in sorted(value)) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self.spell, value)) + "]"
        return json.dumps(value)


@dataclass(frozen=True)
class CallFormat:
    """`opener lead CALL (separator CALL)* closer`, where CALL is `NAME after_name ARGUMENTS tail`."""

    # Tells that a call has begun. Without one, the reply itself is the call's JSON object.
    opener: str
    lead: str = ""
    # Where a call is a JSON object: its text up to the name. Its closing brace precedes `tail`.
    envelope: str = ""
    after_name: str = ""
    arguments: JsonArguments | TaggedArguments | QuotedArguments = JsonArguments()
    tail: str = ""
    # None: one call at a time.
    separator: str | None = None
    closer: str = ""
    # Where models vary what follows the name: the parser skips to this end of `after_name`.
    arguments_after: str = ""
    id_pattern: str = "[0-9]{1,3}"
    # The opener is common in text, so it counts only before any answer.
    only_first: bool = False

    @property
    def trigger(self) -> str:
        return self.opener or "{"

    @property
    def after_arguments(self) -> str:
        return ("}" if self.envelope else "") + self.tail

    def spell(self, name: str, arguments: Mapping[str, Any], call_id: str = "0") -> str:
        head = self.opener + self.lead + self.envelope.replace(ID, call_id)
        call = name + self.after_name.replace(ID, call_id) + self.arguments.spell(arguments)
        return head + call + self.after_arguments + self.closer


@dataclass(frozen=True)
class Family:
    name: str
    # The first is the one that we force and write.
    calls: tuple[CallFormat, ...]
    # Common mistakes, which are read as calls in a reply that has no grammar.
    slips: tuple[CallFormat, ...] = ()
    # The only ids that its templates take, from `name`, `index` and a nine-character `digest`.
    history_id: str | None = None


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template does by itself. We write the rest into the messages' text."""

    family: Family
    lists_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    writes_parallel_calls: bool = False
    arguments_as_text: bool = False
    # The content of a turn that holds only calls. Some templates fail on None, others write a turn for "".
    empty_content: str | None = ""
