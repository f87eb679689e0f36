"""Reads a call's arguments in each spelling, and passes them on as pieces of JSON."""

import ast
import json
import re
from collections.abc import Callable
from typing import Any

from fitserve.chat.formats.records import QuotedArguments, TaggedArguments
from fitserve.chat.formats.schemas import Parameters
from fitserve.chat.parsing.cursor import Cursor, Malformed, Markers, Reading, Sink

_STRING_BREAK = re.compile(r'["\\\x00-\x1f]')
_STRUCTURE = re.compile(r"[^-+.,:0-9Eaeflnrstu \t\r\n]")
_SCALAR_END = re.compile(r"[\s,\]}]")
_BARE_KEY_END = re.compile(r"[:{}\n]")
_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


def parse_json(text: str) -> Any:
    """Numbers come back as 0: only their text is passed on, and that may be longer than Python converts."""

    def refuse(_: str) -> None:
        raise Malformed

    try:
        return json.loads(text, parse_int=lambda _: 0, parse_constant=refuse)
    except (ValueError, RecursionError):
        raise Malformed from None


def read_json(cursor: Cursor, sink: Sink) -> Reading[None]:
    """One value. This only finds its end; whoever has all its pieces checks them."""
    character = yield from cursor.next_visible()
    if character not in ('"', "{", "["):
        sink((yield from cursor.word(_SCALAR_END)))
        return
    depth = 0
    while True:
        if character == '"':
            yield from _read_string(cursor, sink)
        elif character in "{[]}":
            depth += 1 if character in "{[" else -1
            sink(cursor.take(1))
        else:
            raise Malformed
        if depth == 0:
            return
        character = yield from cursor.through(_STRUCTURE, sink)


def _read_string(cursor: Cursor, sink: Sink) -> Reading[None]:
    sink(cursor.take(1))
    while (character := (yield from cursor.through(_STRING_BREAK, sink))) != '"':
        if character == "\\":
            yield from cursor.character(1)
            sink(cursor.take(2))
        else:
            # Models write real line breaks into strings.
            sink(_escaped(cursor.take(1)))
    sink(cursor.take(1))


def read_quoted(cursor: Cursor, syntax: QuotedArguments, sink: Sink) -> Reading[None]:
    quote = Markers([syntax.quote])
    open_brackets: list[str] = []
    is_key = False
    while True:
        character = yield from cursor.next_visible()
        if (yield from cursor.marker(quote)):
            cursor.take(len(syntax.quote))
            sink('"')
            if not (yield from cursor.until(quote, lambda text: sink(_escaped(text)))):
                raise Malformed
            cursor.take(len(syntax.quote))
            sink('"')
        elif character == '"':
            yield from _read_string(cursor, sink)
        elif character in ("{", "[", "]", "}", ",", ":"):
            sink(cursor.take(1))
            if character in "{[":
                open_brackets.append(character)
            elif character in "]}":
                del open_brackets[-1:]
        elif is_key:
            sink(json.dumps((yield from cursor.word(_BARE_KEY_END)).strip(), ensure_ascii=False))
        else:
            scalar = yield from cursor.word(_SCALAR_END)
            sink("null" if scalar == "None" else scalar)
        if not open_brackets:
            return
        is_key = character in ("{", ",") and open_brackets[-1] == "{"


def read_tagged(
    cursor: Cursor, syntax: TaggedArguments, tail: str, parameters: Parameters, sink: Sink
) -> Reading[None]:
    """Up to `tail`. Bare values carry no type, so the tool's schema gives it."""
    key_end = re.compile(re.escape(syntax.after_key[0]))
    sink("{")
    comma = ""
    while (yield from cursor.accept(syntax.before_key)):
        key = (yield from cursor.word(key_end)).strip()
        marked_json = syntax.after_json_key is not None and (yield from cursor.accept(syntax.after_json_key))
        if not marked_json:
            yield from cursor.expect(syntax.after_key)
        if syntax.after_key.endswith("\n") and (yield from cursor.character()) == "\n":
            cursor.take(1)
        sink(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
        comma = ", "
        types = parameters.types(key)
        is_json = marked_json or parameters.is_json(key)
        if types == {"string"} and not is_json:
            sink('"')
            yield from _read_bare(cursor, syntax, tail, lambda text: sink(_escaped(text)))
            sink('"')
        else:
            types = types - {"string"} if is_json else types
            parts: list[str] = []
            while True:
                closer = yield from _read_bare(cursor, syntax, tail, parts.append)
                if "string" in types or not _ends_inside_string("".join(parts) + closer):
                    break
                parts.append(closer)
            sink(_typed("".join(parts), types))
    # The first tag of the tail is enough to know that no argument is missing.
    if (yield from cursor.find(tail.split()[0])) is None:
        raise Malformed
    sink("}")


def _read_bare(cursor: Cursor, syntax: TaggedArguments, tail: str, sink: Sink) -> Reading[str]:
    """Returns the closing tag. It counts only before another argument or the tail: values can hold one."""
    closers = Markers([syntax.closer, syntax.after_value.rstrip()])
    while closer := (yield from cursor.until(closers, sink)):
        for follower in (syntax.before_key, tail.split()[0]):
            if (yield from cursor.find(follower, len(closer))) is not None:
                return cursor.take(len(closer))
        sink(cursor.take(len(closer)))
    raise Malformed


def _ends_inside_string(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError) as error:
        return str(error).startswith("Unterminated string")
    return False


def _typed(text: str, types: frozenset[str]) -> str:
    """JSON for a bare value: the text itself where that has an allowed type, else a string."""
    spellings: list[Callable[[str], str]] = [str.strip]
    if "string" not in types or text.strip() in ("None", "True", "False"):
        spellings.append(_from_python)
    for spelling in spellings:
        try:
            value = spelling(text)
            kind = _JSON_TYPES.get(type(parse_json(value)), "number")
        except Malformed:
            continue
        if "string" not in types or (kind in types and kind != "string"):
            return value
    return json.dumps(text, ensure_ascii=False)


def _from_python(text: str) -> str:
    """Templates print True and None as Python does, and models learn it."""
    try:
        return json.dumps(ast.literal_eval(text.strip()), ensure_ascii=False)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise Malformed from None


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
