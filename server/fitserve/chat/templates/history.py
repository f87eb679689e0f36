"""Turns a conversation into messages that a given template takes, and loses no text on the way."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, pairwise
from typing import Any, Generic, TypeVar

from fitserve.chat.conversation import Message, Tool, ToolCall
from fitserve.chat.formats.markers import MarkerGuard
from fitserve.chat.formats.records import Thinking, ToolSupport
from fitserve.chat.formats.schemas import members
from fitserve.chat.templates.dialect import Dialect
from fitserve.chat.templates.renderer import Turn
from fitserve.limits.offload import stop_if_abandoned

T = TypeVar("T")

# A model that was not trained on results takes one for a request to call again. Older results keep these
# words, so that each prompt starts with the one before it.
_AFTER_RESULTS = "\n\nThe tool has answered. You may now answer me in plain words."


def split_thinking(message: Message, thinking: Thinking) -> Message:
    """Some clients send a reply back with its thinking inside the text."""
    text = message.text.lstrip()
    if message.role != "assistant" or not text.startswith(thinking.opener):
        return message
    thought, closed, answer = text.removeprefix(thinking.opener).partition(thinking.closer)
    thought = thought.strip() if closed else thought.lstrip()
    return replace(message, text=answer.lstrip(), reasoning=message.reasoning or thought)


class History:
    """`support` is None for a conversation without tools, calls or results."""

    def __init__(self, dialect: Dialect, support: ToolSupport | None, guard: MarkerGuard) -> None:
        self._dialect = dialect
        self._support = support
        self._guard = guard

    def tools(self, tools: Sequence[Tool]) -> list[Any]:
        is_described = bool(self._support and self._support.needs_descriptions)
        return [self._guard.value(_definition(tool, is_described=is_described)) for tool in tools]

    def turns(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[Turn]:
        turns = [self._turn(message) for message in self._with_ids(messages)]
        if support := self._support:
            for turn, following in pairwise([*turns, {}]):
                if "is_result" in turn and "is_result" not in following:
                    turn["content"] += _AFTER_RESULTS
            if tools and not support.lists_tools:
                leading = next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
                turns.insert(leading, {"role": "system", "content": self._instructions(support, tools)})
            if not support.writes_calls_after_text:
                turns = [part for turn in turns for part in _text_then_calls(turn, support)]
            if not support.writes_parallel_calls:
                turns = list(_one_call_a_turn(turns, support))
        return self._place_system(turns)

    def _with_ids(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Gives each result its call's name, and both an id of the form that the template takes."""
        pattern = self._support.family.history_id if self._support else None
        indices = count()
        unanswered: _Unanswered[ToolCall] = _Unanswered()

        def renamed(call: ToolCall) -> ToolCall:
            if not pattern:
                return call
            index = next(indices)
            digest = hashlib.sha256(f"{index} {call.id!a}".encode()).hexdigest()[:9]
            return replace(call, id=pattern.format(name=call.name, index=index, digest=digest))

        for message in messages:
            if message.tool_calls:
                calls = list(map(renamed, message.tool_calls))
                unanswered = _Unanswered(zip((call.id for call in message.tool_calls), calls, strict=True))
                message = replace(message, tool_calls=calls)
            elif message.role == "tool" and (
                call := unanswered.take(message.tool_call_id) or unanswered.oldest()
            ):
                message = replace(message, tool_call_id=call.id, name=message.name or call.name)
            yield message

    def _turn(self, message: Message) -> Turn:
        stop_if_abandoned()
        guard, support = self._guard.text, self._support
        text = guard(message.text)
        if support and message.role == "tool" and not support.writes_results:
            return {
                "role": "user",
                "content": f"<tool_response>\n{text}\n</tool_response>",
                "is_result": True,
            }
        turn: Turn = {"role": message.role, "content": text}
        if message.name:
            turn["name"] = guard(message.name)
        if message.role == "tool":
            turn["tool_call_id"] = guard(message.tool_call_id or "")
        if message.reasoning:
            turn["reasoning_content"] = guard(message.reasoning)
            # gpt-oss's template refuses a call that comes with both text and thinking under its name for it.
            field = self._dialect.reasoning_field
            if field and not (field == "thinking" and text and message.tool_calls):
                turn[field] = turn["reasoning_content"]
        if support and message.tool_calls:
            turn.update(self._calls(support, text, message.tool_calls))
        return turn

    def _calls(self, support: ToolSupport, text: str, calls: Sequence[ToolCall]) -> Turn:
        guard = self._guard.text
        guarded = [(guard(call.id), guard(call.name), self._arguments(call.arguments)) for call in calls]
        if not support.writes_calls:
            form = support.family.calls[0]
            spelled = form.spell([(name, arguments) for _, name, arguments in guarded])
            return {"content": "\n".join(filter(None, [text, spelled]))}
        made = []
        for call_id, name, given in guarded:
            arguments = json.dumps(given, ensure_ascii=False) if support.arguments_as_text else given
            function = {"name": name, "arguments": arguments}
            made.append({"id": call_id, "type": "function", "function": function})
        return {"content": text or support.empty_content, "tool_calls": made}

    def _arguments(self, text: str) -> dict[str, Any]:
        """Templates need an object, so arguments that are none are shown inside one."""
        try:
            arguments = self._guard.value(json.loads(text.strip() or "{}", strict=False))
        except (ValueError, RecursionError):
            arguments = None
        return arguments if isinstance(arguments, dict) else {"arguments": self._guard.text(text)}

    def _instructions(self, support: ToolSupport, tools: Sequence[Tool]) -> str:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self.tools(tools))
        example = support.family.calls[0].spell([("tool_name", {"argument_name": "value"})])
        return (
            f"These tools are at your disposal, each with the JSON schema of its arguments:\n{listed}\n\n"
            f"To use one, write exactly this and wait for its result:\n{example}\n\n"
            "When no tool is needed, or you have its result, answer the user."
        )

    def _place_system(self, turns: list[Turn]) -> list[Turn]:
        """A system message that the template would drop or refuse joins the user's text at its place."""
        dialect = self._dialect
        groups: list[list[Turn]] = []
        leads, joins = True, False
        for turn in turns:
            is_system, is_result = turn["role"] == "system", turn.pop("is_result", False)
            leads = leads and is_system
            if is_system and not (self._keeps_system(turns[-1]) if leads else dialect.takes_late_system):
                turn = {**turn, "role": "user"}
            # Leading system messages always become one: many templates read only the first.
            if groups and groups[-1][0]["role"] == turn["role"] and (is_system or is_result or joins):
                groups[-1].append(turn)
            else:
                groups.append([turn])
            joins = is_system or is_result
        return list(map(_joined, groups))

    def _keeps_system(self, last: Turn) -> bool:
        dialect = self._dialect
        return dialect.renderer.takes_system and (
            last["role"] != "tool" or dialect.keeps_system_after_results
        )


def alternating(turns: Iterable[Turn]) -> list[Turn]:
    """For a template that wants the user to start, and the two sides to take turns."""
    groups: list[list[Turn]] = []
    previous: Turn = {"role": None}
    user_has_spoken = False
    for turn in turns:
        role = turn["role"]
        if role == previous["role"] != "tool" and "tool_calls" not in previous:
            groups[-1].append(turn)
        elif role == "assistant" and not user_has_spoken:
            groups += [[{"role": "user", "content": ""}], [turn]]
        elif role == "user" and previous["role"] == "tool":
            groups += [[{"role": "assistant", "content": ""}], [turn]]
        else:
            groups.append([turn])
        previous, user_has_spoken = turn, user_has_spoken or role != "system"
    return list(map(_joined, groups))


def _joined(turns: Sequence[Turn]) -> Turn:
    if len(turns) == 1:
        return turns[0]
    return {**turns[-1], "content": "\n\n".join(filter(None, (turn["content"] for turn in turns)))}


def _text_then_calls(turn: Turn, support: ToolSupport) -> list[Turn]:
    if not (turn["content"] and "tool_calls" in turn):
        return [turn]
    return [{"role": "assistant", "content": turn["content"]}, {**turn, "content": support.empty_content}]


def _one_call_a_turn(turns: Sequence[Turn], support: ToolSupport) -> Iterator[Turn]:
    """Each call of a turn is followed by its own result."""
    waiting: _Unanswered[Turn] = _Unanswered()
    for turn in turns:
        if turn["role"] != "tool":
            yield from iter(waiting.oldest, None)
            calls = turn.get("tool_calls", ())
            first = [{**turn, "tool_calls": calls[:1]}] if calls else []
            empty = {"role": "assistant", "content": support.empty_content}
            later = [{**empty, "tool_calls": [call]} for call in calls[1:]]
            waiting = _Unanswered((each["tool_calls"][0]["id"], each) for each in first + later)
            if calls:
                continue
        elif asked := waiting.take(turn["tool_call_id"]):
            yield asked
        yield turn
    yield from iter(waiting.oldest, None)


class _Unanswered(Generic[T]):
    """A turn's calls by their ids, which clients may repeat. Each operation takes constant time."""

    def __init__(self, calls: Iterable[tuple[str, T]] = ()) -> None:
        self._in_order = OrderedDict(enumerate(calls))
        self._places: dict[str | None, list[int]] = {}
        for place, (call_id, _) in reversed(self._in_order.items()):
            self._places.setdefault(call_id, []).append(place)

    def take(self, call_id: str | None) -> T | None:
        places = self._places.get(call_id)
        return self._in_order.pop(places.pop())[1] if places else None

    def oldest(self) -> T | None:
        return self.take(next(iter(self._in_order.values()))[0]) if self._in_order else None


def _definition(tool: Tool, *, is_described: bool) -> dict[str, Any]:
    parameters = dict(tool.parameters or {"type": "object"})
    parameters.setdefault("properties", {})
    if is_described:
        parameters["properties"] = {
            key: {"description": "", **node} if isinstance(node, dict) else node
            for key, node in members(parameters).items()
        }
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
