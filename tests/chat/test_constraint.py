import asyncio
import json
import subprocess
import sys
import threading

import jsonschema
import numpy as np
import pytest

from fitserve.chat import constraint
from fitserve.chat.conversation import Choices, Conversation, Grammar, JsonObject, JsonSchema, Message, Regex
from fitserve.core.errors import EngineError, RequestError
from tests.chat.small_templates import CHATML, MAY_THINK, OPEN_THINKING, TEMPLATES
from tests.support.scripted_chat import Collected, ScriptedChat

PET = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "legs": {"type": "integer", "maximum": 8}},
    "required": ["name", "legs"],
}
REX = '{"name": "Rex", "legs": 4}'


@pytest.fixture(scope="module")
def chat():
    return ScriptedChat(CHATML)


@pytest.mark.parametrize(
    ("output", "good", "bad"),
    [
        (JsonObject(), ['{"a": [1, {"b": null}]}', "{}"], ["[]", '{"a": 1', "text"]),
        (JsonSchema(PET), [REX], ['{"name": "Rex"}', REX.replace("4", "9"), REX.replace("}", ', "x": 1}')]),
        (JsonSchema({**PET, "additionalProperties": True}), [REX.replace("}", ', "x": 1}')], ["{}"]),
        (JsonSchema({"type": "string", "maxLength": 100_000}), ['"é"'], ["1"]),
        (JsonSchema({"type": "string", "format": "colour"}), ['"red"'], ["1"]),
        (JsonSchema({"type": "string", "format": "date"}), ['"2031-02-03"'], ['"red"']),
        (JsonSchema({"const": "<|im_end|></s>"}), ['"<|im_end|></s>"'], ['""']),
        (Regex(r"^ \d{2}/\w+$"), [" 12/ab"], ["12/ab", " ١٢/ab"]),
        (Regex("a\nb|"), ["a\nb", ""], ["a"]),
        (Choices(["yes", "yes, but", 'n"ö\n', "🦊\x7f"]), ["yes", "yes, but", 'n"ö\n', "🦊\x7f"], ["yes,"]),
        (Grammar('\ufeffroot ::= "(" root ")" | "x"\r\n'), ["((x))"], ["(x"]),
        (Grammar('start: WORD ("," WORD)*\nWORD: /[a-z]+/\n%ignore " "'), ["a, bc"], ["a,"]),
    ],
)
def test_an_output_format_allows_just_its_texts(chat, output, good, bad):
    prepared = chat.prepare(output=output)
    for text in good:
        assert chat.permits(prepared, text)
        assert "</s>" in text or chat.reply(prepared, text) == Collected(text)
    for text in bad:
        assert not chat.permits(prepared, text)


@pytest.mark.parametrize(
    "schema",
    [
        PET,
        {"const": "<|im_end|></s>"},
        {"allOf": [{"properties": {"a": {"const": 1}}, "required": ["a"]}, PET]},
        {"oneOf": [{"type": "null"}, PET]},
        {**PET, "anyOf": [{"properties": {"tame": {"type": "boolean"}}, "required": ["tame"]}]},
        {
            "type": "object",
            "properties": {"format": {"enum": [1]}, "next": {"$ref": "#"}},
            "required": ["format"],
        },
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
        {"type": "array", "items": {"type": "boolean"}, "uniqueItems": False, "minItems": 2},
    ],
)
def test_random_replies_validate(chat, schema):
    prepared = chat.prepare(output=JsonSchema(schema))
    for seed in range(5):
        jsonschema.validate(json.loads(chat.random_reply(prepared, np.random.default_rng(seed)).text), schema)


@pytest.mark.parametrize(
    ("output", "words"),
    [
        (JsonSchema({"type": "array", "uniqueItems": True}), '"uniqueItems" is not supported'),
        (JsonSchema({"not": {"type": "null"}, "x-guidance": {"lenient": True}}), '"not" is not supported'),
        (JsonSchema({"oneOf": [{"type": "integer"}, {"type": "number"}]}), '"oneOf" .* use "anyOf"'),
        (JsonSchema({"$ref": "#/$defs/gone"}), r'"\$ref" .*gone'),
        (JsonSchema({"type": "string", "pattern": "(?=a)b"}), '"pattern" .*look-around'),
        (JsonSchema({"type": "integer", "minimum": 3, "maximum": 1}), "minimum"),
        (JsonSchema({"type": "str"}), "type: str"),
        (JsonSchema({"const": "\ud800"}), "cannot be enforced"),
        (JsonSchema({"properties": [], "format": []}), "properties"),
        (Regex("(a"), "unclosed group"),
        (Regex("\ud800"), "cannot be enforced"),
        (Choices([]), "empty"),
        (Grammar("start: missing"), "missing"),
        (Grammar("root ::= missing"), "missing"),
        (Grammar("start: <|no_such_token|>"), "no_such_token"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(chat, output, words):
    with pytest.raises(RequestError, match=words) as refusal:
        chat.prepare(output=output, output_param="text.format")
    assert refusal.value.param == "text.format"
    assert "\n" not in str(refusal.value)


def test_fixed_text_is_forced_in_one_run_and_the_reply_ends_itself(chat):
    state = chat.prepare(output=JsonSchema(PET)).new_constraint()
    runs = []
    for sampled in ('": "Rex"', "4", ""):
        runs.append(chat.tokenizer.decode(forced := state.forced()))
        for token in [*forced, *chat.tokenizer.encode(sampled)]:
            assert not state.finished()
            state.accept(token)
    # A run stops short of a token that the model might choose to make longer.
    assert runs == ['{"name', ', "legs": ', "}"]
    assert state.finished()


def test_a_token_outside_the_grammar_is_an_error_and_no_finish(chat):
    with pytest.raises(EngineError):
        chat.prepare(output=JsonObject()).new_constraint().accept(ord("x"))


@pytest.mark.parametrize(
    ("template", "thought", "optional"),
    [
        (OPEN_THINKING, "Not {json}.\n</think>\n\n", False),
        (MAY_THINK, "<think>Not {json}.</think>", True),
        (
            TEMPLATES["gpt-oss"],
            "<|channel|>analysis<|message|>Not {json}.<|end|><|start|>assistant<|channel|>final<|message|>",
            False,
        ),
    ],
)
def test_a_schema_starts_after_the_thinking(template, thought, optional):
    chat = ScriptedChat(template)
    prepared = chat.prepare(output=JsonSchema(PET))
    assert chat.permits(prepared, thought + REX)
    assert chat.reply(prepared, thought + REX) == Collected(REX, "Not {json}.")
    assert not chat.permits(prepared, thought + "Rex")
    assert not chat.permits(prepared, thought)
    assert chat.permits(prepared, REX) == optional


def test_a_completion_is_constrained_from_its_first_token():
    chat = ScriptedChat("{% broken")
    state = asyncio.run(chat.chat.constrain(Choices(["only"]), "choices"))()
    assert chat.tokenizer.decode(state.forced()) == "only"


def test_a_grammar_compiles_once_and_holds_up_no_other_request(monkeypatch):
    chat, compiled, go_on = ScriptedChat(CHATML).chat, [], threading.Event()
    build = constraint.reply_grammar

    def slowly(reply, param):
        compiled.append(reply)
        assert go_on.wait(30)
        return build(reply, param)

    async def scenario():
        messages = [Message("user", "Hi")]
        waiting = asyncio.gather(
            *(chat.prepare(Conversation(messages, output=JsonObject())) for _ in range(40))
        )
        while not compiled:
            await asyncio.sleep(0.01)
        await chat.prepare(Conversation(messages))
        go_on.set()
        return await waiting

    monkeypatch.setattr(constraint, "reply_grammar", slowly)
    first, second, *_ = asyncio.run(scenario())
    assert len(compiled) == 1
    first.new_constraint().accept(ord("{"))
    assert second.new_constraint().allowed()[ord("{")]


def test_llguidance_is_not_imported_until_it_is_needed():
    code = "import sys, fitserve.chat.facade; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
