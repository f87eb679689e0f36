"""The grammar of one tool's arguments, in each spelling."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fitserve.chat.formats.records import CallFormat, QuotedArguments, TaggedArguments
from fitserve.chat.formats.schemas import Parameters, Schema, assertions, choices, members, required
from fitserve.chat.grammars.lark import ANY_TEXT, Lark, either, literal, with_layout

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_DEEPEST_QUOTED = 6


class Unenforceable(Exception):
    """The message says why, in the schema's own keywords."""


class ArgumentGrammar:
    """With `lenient`, keywords that cannot be enforced are left out."""

    def __init__(self, lark: Lark, parameters: Parameters, *, lenient: bool) -> None:
        self._lark = lark
        self._parameters = parameters
        self._lenient = lenient

    def build(self, form: CallFormat) -> str:
        top = self._parameters.resolved(self._parameters.root)
        if "object" not in str(top.get("type", "object")) and not self._lenient:
            raise Unenforceable('its "type" must be "object"')
        match form.arguments:
            case TaggedArguments() as syntax:
                return self._tagged(top, syntax)
            case QuotedArguments() as syntax:
                return self._quoted({**top, "type": "object"}, syntax, _DEEPEST_QUOTED)
            case _:
                root = self._parameters.root
                return self._lark.json(self._layout(root if "$ref" in root else {**root, "type": "object"}))

    def _tagged(self, top: Schema, syntax: TaggedArguments) -> str:
        if not self._lenient and (beyond := assertions(top) - _OBJECT_KEYWORDS):
            raise Unenforceable(
                f"this model writes arguments one by one, which rules out {json.dumps(min(beyond))}"
            )
        needed = required(top)
        parts = []
        for key in dict.fromkeys([*members(top), *needed]):
            if members(top).get(key) is not False:
                head, value = self._tagged_value(key, syntax)
                parts.append(
                    f"({literal(syntax.before_key + key + head)} {value}){'' if key in needed else '?'}"
                )
        if not parts and top.get("additionalProperties") is not False:
            head, value = self._tagged_value("", syntax)
            parts.append(f"({literal(syntax.before_key)} /[A-Za-z0-9_]+/ {literal(head)} {value})*")
        return " ".join(parts)

    def _tagged_value(self, key: str, syntax: TaggedArguments) -> tuple[str, str]:
        node = self._parameters.schema(key)
        forms = self._parameters.bare_forms(node)
        if forms is None:
            return (
                syntax.after_json_key or syntax.after_key,
                f"{self._json(node)} {literal(syntax.after_value)}",
            )
        end = syntax.after_value.rstrip()
        bare = self._lark.shortest(either(_bare(form, end) for form in forms))
        return syntax.after_key, f"{bare} {literal(syntax.after_value.removeprefix(end))}"

    def _quoted(self, node: Any, syntax: QuotedArguments, depth: int) -> str:
        """The native spelling where the schema is plain. Elsewhere JSON, which the parser reads too."""
        lark, node = self._lark, self._parameters.resolved(node)
        found, quote = assertions(node), literal(syntax.quote)
        if found and (forms := self._parameters.bare_forms(node)):
            strings = either(_bare(form, syntax.quote) for form in forms if form.get("type") != "null")
            null = ['"null"' for form in forms if form.get("type") == "null"]
            return either([lark.shortest(f"{quote} {strings}"), *null])
        if (
            depth
            and found == {"type", "items"}
            and node["type"] == "array"
            and isinstance(node["items"], Mapping)
        ):
            item = lark.rule(self._quoted(node["items"], syntax, depth - 1))
            return f'"[" ({item} ("," {item})*)? "]"'
        if depth and found <= _OBJECT_KEYWORDS and _has_plain_keys(node):
            keys = sorted(members(node))
            values = (self._quoted(members(node)[key], syntax, depth - 1) for key in keys)
            parts = [
                lark.rule(f"{literal(key + ':')} {value}") for key, value in zip(keys, values, strict=True)
            ]
            return f'"{{" {_comma_list(parts, [key in required(node) for key in keys])} "}}"'
        return self._json(node)

    def _json(self, node: Any) -> str:
        """References in a part still point into the whole schema, so that comes along."""
        node = node if isinstance(node, Mapping) else {"allOf": [node]}
        if "$ref" in json.dumps(node):
            root = {key: value for key, value in self._parameters.root.items() if key not in ("$id", "id")}
            node = _rebased({**node, "$defs": {"root": root}})
        return self._lark.json(self._layout(node))

    def _layout(self, schema: Schema) -> Schema:
        return with_layout(schema, lenient=self._lenient)


def _bare(form: Schema, end: str) -> str:
    """A terminal for an unescaped value and its end, of which only the shortest match may be taken."""
    if form.get("type") == "null":
        return literal("null" + end)
    if listed := choices(form):
        return either(literal(choice + end) for choice in listed)
    # The parser ends a value at the closing marker, with or without the whitespace before it.
    ends = either(map(literal, dict.fromkeys([end, end.strip()])))
    value = f"/(?s:.{{0,{form.get('maxLength', '')}}})/ {ends}"
    if shortest := form.get("minLength"):
        return f"({value}) & ~(/(?s:.{{0,{shortest - 1}}})/ {ends} {ANY_TEXT})"
    return value


def _has_plain_keys(node: Any) -> bool:
    properties = members(node)
    return (
        bool(properties)
        and node.get("type") == "object"
        and all(key in properties for key in required(node))
        and all(
            key.replace("-", "_").isidentifier() and value is not False for key, value in properties.items()
        )
    )


def _comma_list(parts: Sequence[str], needed: Sequence[bool]) -> str:
    """Each optional part may be missing, so any part up to the first needed one can lead."""
    later = [f'("," {part}){"" if is_needed else "?"}' for part, is_needed in zip(parts, needed, strict=True)]
    leaders = range(needed.index(True) + 1 if any(needed) else len(parts))
    lists = either(" ".join([parts[first], *later[first + 1 :]]) for first in leaders)
    return lists if any(needed) else lists + "?"


def _rebased(value: Any) -> Any:
    if isinstance(value, list):
        return [_rebased(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    reference = str(value.get("$ref"))
    moved = {"$ref": "#/$defs/root" + reference[1:]} if reference.startswith("#") else {}
    return {key: _rebased(item) for key, item in value.items()} | moved
