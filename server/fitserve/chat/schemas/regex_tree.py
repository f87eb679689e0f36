"""A `pattern` as a tree, and back as text that llguidance reads."""

import importlib
import re
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

Ranges = tuple[tuple[int, int], ...]

_CLASSES: dict[str, Ranges] = {
    "DIGIT": ((48, 57),),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "SPACE": (
        *((9, 13), (32, 32), (0x2000, 0x200A), (0x2028, 0x2029)),
        *((code, code) for code in (0xA0, 0x1680, 0x202F, 0x205F, 0x3000, 0xFEFF)),
    ),
}
_LINE_BREAKS: Ranges = ((10, 10), (13, 13), (0x2028, 0x2029))
_SURROGATES = (0xD800, 0xDFFF)


class Mark(Enum):
    START = "^"
    END = "$"
    # What depends on earlier text: a look-behind, a word boundary or a back-reference.
    BEHIND = ""


# Nodes are compared by identity, since the automaton hashes them at every step.
@dataclass(frozen=True, eq=False)
class Characters:
    ranges: Ranges
    negated: bool = False

    def __contains__(self, code: int) -> bool:
        return any(low <= code <= high for low, high in self.ranges) != self.negated


@dataclass(frozen=True, eq=False)
class Either:
    options: tuple["Tree", ...]


@dataclass(frozen=True, eq=False)
class Ahead:
    body: "Tree"
    negated: bool


@dataclass(frozen=True)
class Repeat:
    body: "Tree"
    least: int
    most: int | None


Tree = tuple[Characters | Either | Ahead | Repeat | Mark, ...]

ANY_TEXT = Repeat((Characters((), negated=True),), 0, None)


def in_python(pattern: str) -> str:
    """JavaScript's named groups and its class of all characters, as `re` spells them."""
    spellings = {"(?<": "(?P<", "[^]": r"[\s\S]"}
    return re.sub(r"\\.|\(\?<(?![=!])|\[\^\]", lambda found: spellings.get(found[0], found[0]), pattern)


def parsed(pattern: str) -> Tree | None:
    # Python's own parser, which has no public name and no types.
    parser = importlib.import_module("re._parser")
    try:
        with warnings.catch_warnings(action="ignore"):
            return _tree(parser.parse(in_python(pattern)), parser.MAXREPEAT)
    except (re.error, OverflowError):
        return None


def _tree(items: Any, endless: int) -> Tree:
    tree: Tree = ()
    for operation, value in items:
        match name := str(operation):
            case "LITERAL" | "NOT_LITERAL":
                tree += (Characters(((value, value),), name == "NOT_LITERAL"),)
            case "ANY":
                tree += (Characters(_LINE_BREAKS, negated=True),)
            case "IN":
                ranges = tuple(each for member in value for each in _ranges(*member))
                tree += (Characters(ranges, str(value[0][0]) == "NEGATE"),)
            case "BRANCH":
                tree += (Either(tuple(_tree(option, endless) for option in value[1])),)
            case "SUBPATTERN":
                tree += _tree(value[3], endless)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, body = value
                tree += (Repeat(_tree(body, endless), least, None if most == endless else most),)
            case "ASSERT" | "ASSERT_NOT" if value[0] > 0:
                tree += (Ahead(_tree(value[1], endless), name == "ASSERT_NOT"),)
            case "AT" if "BOUNDARY" not in str(value):
                tree += (Mark.START if "BEGINNING" in str(value) else Mark.END,)
            case "ASSERT" | "ASSERT_NOT" | "AT":
                tree += (Mark.BEHIND,)
            case _:
                tree += (Mark.BEHIND, ANY_TEXT)
    return tree


def _ranges(kind: Any, value: Any) -> Ranges:
    match str(kind):
        case "LITERAL":
            return ((value, value),)
        case "RANGE":
            return (value,)
        case "CATEGORY":
            ranges = _CLASSES[str(value).rpartition("_")[2]]
            return _complement(ranges) if "_NOT_" in str(value) else ranges
    return ()


def _complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (sys.maxunicode + 1,) * 2]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


def spelled(tree: Tree) -> str:
    """Without its look-arounds, so it may match more."""
    text = ""
    for node in tree:
        match node:
            case Characters():
                text += _spelled_characters(node)
            case Either(options):
                text += f"(?:{'|'.join(map(spelled, options))})"
            case Repeat(body, least, most):
                is_atom = len(body) == 1 and isinstance(body[0], Characters | Either)
                counts = {(0, None): "*", (0, 1): "?"}.get((least, most), f"{{{least},{most or ''}}}")
                text += "" if most == 0 else (spelled(body) if is_atom else f"(?:{spelled(body)})") + counts
            case Mark():
                text += node.value
    return text


def _spelled_characters(node: Characters) -> str:
    # Rust has no surrogates. Going through the complement also joins neighbouring ranges.
    ranges = _complement([*_complement(node.ranges), _SURROGATES])
    if not ranges:
        return r"[\s\S]" if node.negated else r"[^\s\S]"
    text = "".join("-".join(map(_spelled_code, dict.fromkeys(ends))) for ends in ranges)
    return text if text.isalnum() and len(text) == 1 and not node.negated else f"[{'^' * node.negated}{text}]"


def _spelled_code(code: int) -> str:
    if code < 128:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02x}"
    return f"\\U{code:08x}"
