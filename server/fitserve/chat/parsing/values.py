"""Turns the text of one argument, which may be bare or in Python's spelling, into JSON."""

import ast
import json
import re
from collections.abc import Callable

from fitserve.chat.parsing.arguments import parse_json
from fitserve.chat.parsing.cursor import Malformed

_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_WORDS = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]"}
# A string that never closes matches too, or each of its quotes would start another search to the end.
_PYTHON_PART = re.compile(r"""(["'])((?:(?!\1)[^\\]|\\.?)*+)(\1?)|True|False|None|[()]""", re.DOTALL)
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\U[0-9a-fA-F]{8}|\\[\\'"/bfnrt]""")


def typed(text: str, types: frozenset[str]) -> str:
    """JSON for a bare value: the text itself where that has an allowed type, else a string."""
    spellings: list[Callable[[str], str]] = [str.strip]
    if "string" not in types or text.strip() in ("None", "True", "False"):
        spellings.append(from_python)
    for spelling in spellings:
        try:
            value = spelling(text)
            kind = _JSON_TYPES.get(type(parse_json(value)), "number")
        except Malformed:
            continue
        if "string" not in types or (kind in types and kind != "string"):
            return value
    return json.dumps(text, ensure_ascii=False)


def from_python(text: str) -> str:
    """Templates print values as Python does, and models learn it. Parts that are JSON stay as they are."""

    def translated(part: re.Match[str]) -> str:
        if not part[1]:
            return _WORDS[part[0]]
        if not part[3]:
            raise Malformed
        return json.dumps(unescaped(part[2]), ensure_ascii=False)

    return _PYTHON_PART.sub(translated, text.strip())


def unescaped(text: str) -> str:
    """A backslash that starts no escape of Python's or JSON's stands for itself."""

    def meant(escape: re.Match[str]) -> str:
        try:
            return str(
                ast.literal_eval(f'"{escape[0]}"') if escape[0][1] in "xU'" else json.loads(f'"{escape[0]}"')
            )
        except SyntaxError:
            return escape[0]

    return _ESCAPE.sub(meant, text)


def ends_inside_string(text: str) -> bool:
    is_literal = text.lstrip().startswith(("[", "{", '"'))
    return is_literal and any(part[1] and not part[3] for part in _PYTHON_PART.finditer(text))
