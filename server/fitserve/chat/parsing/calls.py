"""Reads one tool call: its name, then its arguments."""

import re
from collections.abc import Callable

from fitserve.chat.formats.records import CallFormat, QuotedArguments, TaggedArguments
from fitserve.chat.formats.reply import NAME_END, Reply
from fitserve.chat.formats.schemas import Parameters
from fitserve.chat.parsing.arguments import parse_json, read_json, read_quoted, read_tagged
from fitserve.chat.parsing.cursor import Cursor, Malformed, Markers, Reading, Sink

# Models mix these up, whichever their template shows.
_NAME_KEYS = ("name", "tool_name", "function")
_ARGUMENT_KEYS = ("arguments", "parameters")


class CallReader:
    """Tells `on_name` and `on_arguments` what it reads. Raises `Malformed`, also after it has told them."""

    def __init__(
        self,
        cursor: Cursor,
        form: CallFormat,
        reply: Reply,
        on_name: Callable[[str], None],
        on_arguments: Sink,
    ) -> None:
        self._cursor = cursor
        self._form = form
        self._reply = reply
        self._on_name = on_name
        self._on_arguments = on_arguments
        self._arguments: list[str] = []

    def read(self) -> Reading[None]:
        yield from self._read_envelope() if self._form.envelope else self._read_headed()
        if not isinstance(parse_json("".join(self._arguments)), dict):
            raise Malformed

    def _add(self, text: str) -> None:
        self._arguments.append(text)
        self._on_arguments(text)

    def _read_headed(self) -> Reading[None]:
        cursor, form = self._cursor, self._form
        yield from cursor.next_visible()
        name = yield from cursor.word(re.compile(f"[{NAME_END}{re.escape(form.after_name[:1])}]"))
        if not name:
            raise Malformed
        if form.arguments_after:
            yield from cursor.until(Markers([form.arguments_after]), len)
        yield from cursor.expect(form.arguments_after or form.after_name)
        self._on_name(name)
        match form.arguments:
            case TaggedArguments() as syntax:
                yield from read_tagged(cursor, syntax, form.tail, self._parameters(name), self._add)
            case QuotedArguments() as syntax:
                yield from read_quoted(cursor, syntax, self._add)
            case _:
                yield from read_json(cursor, self._add)

    def _parameters(self, name: str) -> Parameters:
        tool = next((tool for tool in self._reply.tools if tool.name == name), None)
        if tool is None:
            return Parameters(None, enforced=False)
        return Parameters(tool.parameters, enforced=self._reply.enforces(tool))

    def _read_envelope(self) -> Reading[None]:
        """Keys come in any order. Arguments stream if the name came first."""
        cursor = self._cursor
        is_bare = not self._form.opener
        name: str | None = None
        held: str | None = None
        yield from cursor.expect("{")
        while True:
            key = parse_json((yield from self._value()))
            yield from cursor.expect(":")
            if key in _ARGUMENT_KEYS and not self._arguments:
                if name and (yield from cursor.next_visible()) == "{":
                    self._on_name(name)
                    yield from read_json(cursor, self._add)
                else:
                    held = yield from self._value()
            elif key in _NAME_KEYS and name is None:
                name = self._checked_name(parse_json((yield from self._value())))
            elif is_bare and key not in ("type", "id"):
                # An answer in JSON should not wait for its end.
                raise Malformed
            else:
                parse_json((yield from self._value()))
            if not (yield from cursor.accept(",")):
                break
        yield from cursor.expect("}")
        if not self._arguments:
            if name is None or (is_bare and held is None):
                raise Malformed
            self._on_name(name)
            self._add(_as_object(held or "null"))

    def _checked_name(self, name: object) -> str:
        """Without a marker, only a tool's name tells a call from an answer in JSON."""
        known = any(tool.name == name for tool in self._reply.tools)
        if not isinstance(name, str) or not name or not (known or self._form.opener):
            raise Malformed
        return name

    def _value(self) -> Reading[str]:
        parts: list[str] = []
        yield from read_json(self._cursor, parts.append)
        return "".join(parts)


def _as_object(text: str) -> str:
    """Models also write null for no arguments, or put the object inside a string as the API does."""
    value = parse_json(text)
    if isinstance(value, str):
        return value or "{}"
    return "{}" if value is None else text
