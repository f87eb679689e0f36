"""What a template can do, found by rendering small conversations and looking for their parts."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from fitserve.chat.formats.families import FAMILIES, GRANITE, HERMES, THINK, THINK_THEN_RESPOND, THINKING
from fitserve.chat.formats.records import ID, CallFormat, Family, ToolSupport
from fitserve.chat.templates.jinja import Template, TemplateRefusal

Turn = dict[str, Any]

_RULES = {"role": "system", "content": "probe-rules"}
_LATE_RULES = {"role": "system", "content": "probe-late"}
_QUESTION = {"role": "user", "content": "probe-question"}
_ANSWER = {"role": "assistant", "content": "probe-answer"}
_NAME, _KEY, _VALUE, _RESULT = "probe_tool", "probe_key", "probe-value", "probe-result"
_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "probe-description",
        "parameters": {
            "type": "object",
            "properties": {_KEY: {"type": "string", "description": "A key."}},
            "required": [_KEY],
        },
    },
}


class Dialect:
    def __init__(self, template: Template) -> None:
        self.template = template
        source = template.source
        found = next((t for t in THINKING if t.opener in source), THINK if THINK.closer in source else None)
        self.thinks = found is not None
        # Fine-tunes often think under a template that never mentions it.
        self.thinking = found or THINK
        if found is THINK and all(marker in source for marker in THINK_THEN_RESPOND.framing):
            self.thinking = THINK_THEN_RESPOND
        # transformers passes None for no tools, but a template made only for tools loops over them.
        self._no_tools: Mapping[str, Any] = {"tools": None}
        if not self._probe([_QUESTION]):
            self._no_tools = {}

    def render(self, turns: Sequence[Turn], tools: Sequence[Any], variables: Mapping[str, Any]) -> str:
        given = {"tools": tools} if tools else self._no_tools
        return self.template.render({"messages": turns, "add_generation_prompt": True, **given, **variables})

    def invitation(self, variables: Mapping[str, Any]) -> str:
        """What follows a user's turn to invite the reply."""
        return self._find_invitation(variables) if variables else self._usual_invitation

    @cached_property
    def _usual_invitation(self) -> str:
        return self._find_invitation({})

    def _find_invitation(self, variables: Mapping[str, Any]) -> str:
        invited = self._probe([_QUESTION], (), variables)
        plain = self._probe([_QUESTION], (), {**variables, "add_generation_prompt": False})
        shared = next(
            (at for at, (a, b) in enumerate(zip(invited, plain, strict=False)) if a != b), len(plain)
        )
        return invited[shared:]

    def renders_plain_chat(self, variables: Mapping[str, Any]) -> bool:
        return bool(self._probe([_QUESTION], (), variables))

    @cached_property
    def needs_reasoning(self) -> bool:
        """Whether each of the assistant's turns must have the field, if only empty."""
        return not self._probe([_QUESTION, _ANSWER, _QUESTION])

    @cached_property
    def takes_system(self) -> bool:
        return _RULES["content"] in self._probe([_RULES, _QUESTION])

    @cached_property
    def takes_late_system(self) -> bool:
        prompt = self._probe([_RULES, _QUESTION, _ANSWER, _LATE_RULES, _QUESTION])
        return _RULES["content"] in prompt and _LATE_RULES["content"] in prompt

    @cached_property
    def keeps_system_after_results(self) -> bool:
        """Some templates write the system message only into a final turn of the user's."""
        return _RULES["content"] in self._probe([_RULES, _QUESTION, _ANSWER])

    @cached_property
    def tools(self) -> ToolSupport:
        lists_tools = "probe-description" in self._probe([_QUESTION], [_TOOL])
        for as_text in (False, True):
            if family := self._recognise(as_text):
                return self._support(family, lists_tools, as_text)
        if lists_tools and GRANITE.calls[0].opener in self.template.source:
            return ToolSupport(GRANITE, lists_tools=True, writes_results=True)
        return ToolSupport(HERMES)

    def _recognise(self, as_text: bool) -> Family | None:
        by_id = {family.history_id: family for family in FAMILIES}
        prompts = {key: self._probe(_exchange(family, as_text), [_TOOL]) for key, family in by_id.items()}
        # Families that differ only in whitespace need the exact pass; a template's own whitespace, the other.
        for exact in (True, False):
            for family in FAMILIES:
                if any(_is_written(form, prompts[family.history_id], exact) for form in family.calls):
                    return family
        return None

    def _support(self, family: Family, lists_tools: bool, as_text: bool) -> ToolSupport:
        single = self._probe(_exchange(family, as_text), [_TOOL])
        without_content = self._probe(_exchange(family, as_text, content=None), [_TOOL])
        return ToolSupport(
            family,
            lists_tools=lists_tools,
            writes_calls=True,
            writes_results=_RESULT in single,
            writes_parallel_calls=self._probe(_exchange(family, as_text, calls=2), [_TOOL]).count(_VALUE)
            == 2,
            arguments_as_text=as_text,
            empty_content=None if _VALUE in without_content and len(without_content) < len(single) else "",
        )

    def _probe(
        self, turns: Sequence[Turn], tools: Sequence[Any] = (), variables: Mapping[str, Any] | None = None
    ) -> str:
        try:
            return self.render(turns, tools, variables or {})
        except TemplateRefusal:
            return ""


def _exchange(family: Family, as_text: bool, calls: int = 1, content: str | None = "") -> list[Turn]:
    ids = [
        (family.history_id or "{digest}").format(name=_NAME, index=n, digest=f"probeid0{n}")
        for n in range(calls)
    ]
    function = {"name": _NAME, "arguments": json.dumps({_KEY: _VALUE}) if as_text else {_KEY: _VALUE}}
    made = [{"id": call_id, "type": "function", "function": function} for call_id in ids]
    results = [
        {"role": "tool", "tool_call_id": call_id, "name": _NAME, "content": _RESULT} for call_id in ids
    ]
    return [_QUESTION, {"role": "assistant", "content": content, "tool_calls": made}, *results]


def _is_written(form: CallFormat, prompt: str, exact: bool) -> bool:
    if form.arguments_after and not exact:
        form = replace(form, after_name=ID + form.arguments_after)
    head = form.spell(_NAME, {_KEY: _VALUE}, ID).partition(_VALUE)[0] + _VALUE
    if not exact:
        head, prompt = "".join(head.split()), "".join(prompt.split())
    return re.search(".{0,64}".join(map(re.escape, head.split(ID))), prompt) is not None
