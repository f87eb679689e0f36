"""The ways in which models spell a call's arguments."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# Where a closing tag repeats its key.
KEY = "{key}"

KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def kind_of(value: Any) -> str:
    """A value's type, as JSON Schema names it."""
    return KINDS.get(type(value), "null")


@dataclass(frozen=True)
class JsonArguments:
    comma: str = ", "
    colon: str = ": "
    # Over several lines.
    indented: bool = False
    # With escapes for all that is not ASCII.
    is_ascii: bool = False

    def spell(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False, separators=(self.comma, self.colon))


@dataclass(frozen=True)
class TaggedArguments:
    """One by one: `before_key KEY after_key VALUE after_value`. A string is bare, and other values JSON."""

    before_key: str
    after_key: str
    after_value: str
    between: str = ""
    # What stands in place of no arguments.
    empty: str = ""
    # Replaces `after_key` where the tag tells the value's type.
    after_typed_key: Mapping[str, str] = field(default_factory=dict)
    # If set, strings are in quotes, as in `city="Oslo"`. So each value shows its end and its type.
    quote: str = ""
    # Nothing is escaped between the quotes.
    is_raw: bool = False
    # The types whose values are written as Python prints them: True, None, ['a'].
    python: frozenset[str] = frozenset()
    # If set, objects are tags within tags, and a list's members have this for their key.
    item_key: str = ""
    # What may stand round a string that holds markup, as CDATA does.
    wrapper: tuple[str, str] | None = None

    def after(self, kind: str) -> str:
        return self.after_typed_key.get(kind, self.after_key)

    def end(self, key: str) -> str:
        return self.after_value.replace(KEY, key)

    def spell(self, arguments: Mapping[str, Any]) -> str:
        return self.between.join(self._tag(key, value) for key, value in arguments.items()) or self.empty

    def _tag(self, key: str, value: Any) -> str:
        if self.item_key and isinstance(value, list | dict):
            members = value.items() if isinstance(value, dict) else [(self.item_key, item) for item in value]
            text = self.between.join(self._tag(*member) for member in members)
        elif isinstance(value, str) and not self.quote:
            text = value
        elif kind_of(value) in self.python:
            text = str(value)
        else:
            text = json.dumps(value, ensure_ascii=False)
        return self.before_key + key + self.after(kind_of(value)) + text + self.end(key)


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


Arguments = JsonArguments | TaggedArguments | QuotedArguments
