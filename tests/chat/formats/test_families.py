"""Every format: derived from its template, parsed, and enforced."""

import json

import jsonschema
import numpy as np
import pytest

from fitserve.chat.conversation import JsonSchema, Message, NamedTool, Tool, ToolCall
from fitserve.chat.templates.dialect import dialect_of
from fitserve.core.errors import RequestError
from tests.chat.small_templates import CLOCK, TEMPLATES, TOOLS, WEATHER
from tests.support.scripted_chat import MARKER, ScriptedChat, SmallTokenizer

ONE_CALL_ONLY = ("llama-3", "gpt-oss")
# One family for each way to spell arguments.
SPELLINGS = ("hermes", "qwen-xml", "deepseek-v4", "gemma-4")

ORDER = {
    "type": "object",
    "$defs": {"part": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}},
    "properties": {
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "day": {"type": "string", "format": "date"},
        "gift": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string", "minLength": 2}, {"type": "null"}]},
        "parts": {"type": "array", "items": {"$ref": "#/$defs/part"}},
        "remark": {"type": "string", "minLength": 1, "maxLength": 5000},
        "size": {"enum": ["1", "12", "null"]},
        "text": {"type": "string"},
    },
    "required": ["code", "note", "parts", "size"],
}
AWKWARD = {
    "code": "AB",
    "day": "2031-02-03",
    "gift": False,
    "note": None,
    "parts": [{"n": 1234567890123456789}],
    "size": "null",
    "text": '\n é🦊語 "a" \\n {b} </tool_call> </parameter> [ARGS] <tool_call|> c\n',
}


def written(chat, *calls):
    """The reply that the template writes for these calls."""
    made = [ToolCall(f"call_{n}", name, json.dumps(arguments)) for n, (name, arguments) in enumerate(calls)]
    messages = Message("user", "Hi"), Message("assistant", tool_calls=made)
    prompt = chat.prompt(*messages, tools=TOOLS, add_generation_prompt=False)
    return prompt.removesuffix("<|assistant|>").removesuffix("<|over|>").partition("<|assistant|>")[2]


def parsed(reply):
    return [(name, json.loads(arguments)) for name, arguments in reply.calls]


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_template_tells_its_format(family):
    support = dialect_of(TEMPLATES[family]).tools
    assert support.writes_calls
    assert support.writes_parallel_calls == (family not in ONE_CALL_ONLY)


@pytest.mark.parametrize("family", TEMPLATES)
def test_calls_that_a_template_writes_parse_back(family):
    chat = ScriptedChat(TEMPLATES[family])
    calls = [("order", AWKWARD), ("clock", {})][: 1 if family in ONE_CALL_ONLY else 2]
    reply = chat.reply(chat.prepare(tools=[Tool("order", parameters=ORDER), CLOCK]), written(chat, *calls))
    assert parsed(reply) == calls
    assert (reply.text, reply.reasoning) == ("", "")


@pytest.mark.parametrize("family", TEMPLATES)
def test_the_grammar_takes_the_templates_own_spelling_and_no_invalid_call(family):
    chat = ScriptedChat(TEMPLATES[family])
    calls = [("weather", {"city": "Oslo", "days": 2}), ("clock", {})][: 1 if family in ONE_CALL_ONLY else 2]
    strict = [Tool("weather", parameters=WEATHER.parameters, strict=True), CLOCK]
    required, automatic = chat.prepare(tools=TOOLS, tool_choice="required"), chat.prepare(tools=strict)
    for prepared in (required, automatic):
        assert chat.permits(prepared, written(chat, *calls))
        assert not chat.permits(prepared, written(chat, ("weather", {"days": 2})))
        assert not chat.permits(prepared, written(chat, ("weather", {"city": "Oslo", "days": 0})))
    unknown = written(chat, ("unknown", {}))
    assert not chat.permits(required, unknown)
    # Where only a tool's name tells a call, this is text.
    assert not (chat.permits(automatic, unknown) and chat.reply(automatic, unknown).calls)
    assert chat.permits(automatic, "No need, 1 < 2 {really}.")
    assert not chat.permits(required, "No need.")


@pytest.mark.parametrize("family", TEMPLATES)
def test_random_replies_under_a_strict_tool_are_valid_calls(family):
    # A random reply closes a value only if the closing tag is one token.
    closers = [f"</{key}>" for key in ORDER["properties"]]
    chat = ScriptedChat(TEMPLATES[family], SmallTokenizer(MARKER.findall(TEMPLATES[family]), words=closers))
    prepared = chat.prepare(
        tools=[Tool("order", parameters=ORDER, strict=True)], tool_choice=NamedTool("order")
    )
    replies = list(
        filter(None, (chat.random_reply(prepared, np.random.default_rng(n), 1500) for n in range(6)))
    )
    assert len(replies) >= 3
    for reply in replies:
        [(name, arguments)] = parsed(reply)
        assert (name, reply.text) == ("order", "")
        jsonschema.validate(arguments, ORDER)


@pytest.mark.parametrize("family", ["hermes", "llama-3", "qwen-xml", "gpt-oss"])
def test_with_tools_and_a_schema_the_model_may_call_or_answer(family):
    chat = ScriptedChat(TEMPLATES[family])
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    prepared = chat.prepare(tools=TOOLS, output=JsonSchema(schema))
    call = written(chat, ("weather", {"city": "Oslo"}))
    lead = "<|channel|>final<|message|>" if family == "gpt-oss" else ""
    assert chat.permits(prepared, call)
    assert parsed(chat.reply(prepared, call)) == [("weather", {"city": "Oslo"})]
    for answer in ('{"name": "<tool_call>"}', '{"name": "weather"}'):
        assert chat.permits(prepared, lead + answer)
        assert chat.reply(prepared, lead + answer).text == answer
    assert not chat.permits(prepared, lead + "Sunny")


@pytest.mark.parametrize("family", SPELLINGS)
def test_unusual_tools_are_accepted(family):
    chat = ScriptedChat(TEMPLATES[family])
    long_text = {"type": "object", "properties": {"text": {"type": "string", "maxLength": 100_000}}}
    tools = [Tool("a", parameters={"type": "object"}, strict=True), Tool("a.b/c", "", long_text, strict=True)]
    prepared = chat.prepare(tools=tools, tool_choice="required")
    calls = [("a", {}), ("a.b/c", {"text": "Hello"})]
    assert chat.permits(prepared, written(chat, *calls))
    assert parsed(chat.reply(prepared, written(chat, *calls))) == calls


@pytest.mark.parametrize("family", SPELLINGS)
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(family):
    chat = ScriptedChat(TEMPLATES[family])
    schema = {"type": "object", "properties": {"ids": {"type": "array", "maxItems": "few"}}}
    with pytest.raises(RequestError, match=r"'pick'.*maxItems") as refusal:
        chat.prepare(tools=[Tool("pick", parameters=schema, strict=True)])
    assert refusal.value.param == "tools"
    with pytest.raises(RequestError, match='"type" must be "object"'):
        chat.prepare(tools=[Tool("pick", parameters={"type": "array"}, strict=True)])
    prepared = chat.prepare(tools=[Tool("pick", parameters=schema)], tool_choice="required")
    assert chat.permits(prepared, written(chat, ("pick", {"ids": [1]})))
    assert not chat.permits(prepared, written(chat, ("pick", {"ids": 1})))


@pytest.mark.parametrize("family", SPELLINGS)
def test_a_loose_tool_with_a_faulty_schema_can_still_be_required(family):
    chat = ScriptedChat(TEMPLATES[family])
    schema = {"type": "object", "properties": {"path": {"type": "str"}}}
    prepared = chat.prepare(tools=[Tool("open", parameters=schema)], tool_choice="required")
    reply = chat.random_reply(prepared, np.random.default_rng(0))
    assert {name for name, _ in parsed(reply)} == {"open"}


@pytest.mark.parametrize(
    "family", [*SPELLINGS, "python", "llama-3", "gpt-oss", "indented after a word", "compact and named twice"]
)
def test_with_tool_choice_none_no_call_can_begin(family):
    chat = ScriptedChat(TEMPLATES[family])
    prepared = chat.prepare(tools=TOOLS, tool_choice="none")
    assert not chat.permits(prepared, written(chat, ("weather", {"city": "Oslo"})))
    assert chat.permits(prepared, 'The weather: 1 < 2, {"name": "Ada"}. Action: none')


@pytest.mark.parametrize("family", ["python", "typed tags"])
def test_the_grammar_spells_true_and_null_as_the_template_does(family):
    chat = ScriptedChat(TEMPLATES[family])
    flag = {"type": "boolean"}
    properties = {"a": flag, "b": {"type": ["boolean", "null"]}, "c": {"type": "array", "items": flag}}
    prepared = chat.prepare(
        tools=[Tool("set", parameters={"properties": properties})], tool_choice="required"
    )
    call = ("set", {"a": True, "b": None, "c": [False]})
    assert chat.permits(prepared, written(chat, call))
    assert parsed(chat.reply(prepared, written(chat, call))) == [call]
    assert not chat.permits(prepared, written(chat, ("set", {"a": None})))


def test_without_parallel_calls_there_is_one():
    chat = ScriptedChat(TEMPLATES["hermes"])
    two = written(chat, ("clock", {}), ("weather", {"city": "Oslo"}))
    assert not chat.permits(chat.prepare(tools=TOOLS, tool_choice="required", parallel_tool_calls=False), two)
    reply = chat.reply(chat.prepare(tools=TOOLS, parallel_tool_calls=False), two)
    assert (parsed(reply), reply.text) == ([("clock", {})], "")


def test_a_free_choice_among_loose_tools_needs_no_grammar():
    assert ScriptedChat(TEMPLATES["hermes"]).prepare(tools=TOOLS).new_constraint() is None


@pytest.mark.parametrize("family", SPELLINGS)
@pytest.mark.parametrize(("bound", "expected"), [({"minLength": 3}, [3, 4]), ({"maxLength": 3}, [0, 2, 3])])
def test_the_length_of_a_bare_string_is_enforced(family, bound, expected):
    chat = ScriptedChat(TEMPLATES[family])
    schema = {"properties": {"text": {"type": "string", **bound}}}
    prepared = chat.prepare(tools=[Tool("say", parameters=schema)], tool_choice="required")
    calls = {n: written(chat, ("say", {"text": "é" * n})) for n in (0, 2, 3, 4)}
    assert [n for n, call in calls.items() if chat.permits(prepared, call)] == expected
