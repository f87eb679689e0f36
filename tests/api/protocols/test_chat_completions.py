import json

import pytest

from fitserve.api.protocols.chat_completions.request import ChatRequest
from fitserve.chat.conversation import Choices, Grammar, JsonObject, JsonSchema, NamedTool, Regex
from fitserve.core.request import Sampling
from tests.api.scripted import call_text, eventually
from tests.api.wire import CITY, HELLO, events_of, refusal_of

PATH = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("rain", "time")]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, openai_client):
    """The same completion either way, as the official client puts it together."""

    def asked(**fields):
        fields = {"model": "chat", "messages": HELLO} | fields
        if request.param == "whole":
            return openai_client.chat.completions.create(**fields)
        with openai_client.chat.completions.stream(
            **fields, stream_options={"include_usage": True}
        ) as stream:
            for _ in stream:
                pass
            return stream.current_completion_snapshot

    return asked


def conversation_of(**fields):
    return ChatRequest.model_validate({"messages": HELLO} | fields).conversation()


def test_a_reply_with_its_usage(ask, script):
    script.cached_tokens = 7
    reply = ask()
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Hi", "stop")
    assert script.prompt == "<s><|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    prompt = len(script.requests[0].prompt)
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 3, prompt + 3)
    assert usage.prompt_tokens_details.cached_tokens == 7


def test_the_frame_of_a_stream(http):
    reply = http.post(PATH, json={"messages": HELLO, "stream": True})
    chunks = events_of(reply)
    assert [chunk["choices"][0]["delta"] for chunk in chunks] == [
        {"role": "assistant", "content": ""},
        {"content": "H"},
        {"content": "i"},
        {},
    ]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None, None, "stop"]
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert reply.text.endswith("}\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize(("max_tokens", "text"), [(2, "é"), (6, "é🦊"), (9, "é🦊語")])
def test_characters_that_span_tokens_arrive_whole(ask, script, max_tokens, text):
    script.text = "é🦊語"
    choice = ask(max_tokens=max_tokens).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text, "length")


def test_a_character_cut_by_max_tokens_is_the_same_streamed_or_not(http, script):
    script.text = "é🦊語"
    body = {"messages": HELLO, "max_tokens": 4}
    chunks = events_of(http.post(PATH, json=body | {"stream": True}))
    streamed = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert streamed == http.post(PATH, json=body).json()["choices"][0]["message"]["content"]
    assert streamed.startswith("é")


@pytest.mark.parametrize("tokens_per_output", [1, 5, 100])
def test_a_stop_string_ends_the_reply_and_its_work(ask, script, tokens_per_output):
    script.text, script.tokens_per_output, script.then = "red blue sky and more", tokens_per_output, "silence"
    reply = ask(stop="blue sky", logprobs=True)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("red ", "stop")
    assert reply.usage.completion_tokens == len(reply.choices[0].logprobs.content) == len("red blue sky")
    assert eventually(lambda: script.cancelled == [0, None])


def test_choices_get_their_own_seeds_and_share_one_prompt(ask, script):
    script.cached_tokens = 5
    reply = ask(n=3, seed=-7)
    assert [(choice.index, choice.message.content) for choice in reply.choices] == [
        (n, "Hi") for n in range(3)
    ]
    assert len({request.sampling.seed for request in script.requests}) == 3
    assert all(request.sampling.seed >= 0 for request in script.requests)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(script.requests[0].prompt), 9)
    assert reply.usage.prompt_tokens_details.cached_tokens == 5


def test_sampling_fields_reach_the_engine(http, script):
    given = {"temperature": 0, "top_p": 0.5, "top_k": 7, "min_p": 0.1, "presence_penalty": -1}
    given |= {"frequency_penalty": 2, "repeat_last_n": 8, "seed": 3, "ignore_eos": True}
    spelled = {"repetition_penalty": 1.2, "logit_bias": {"65": -100}, "max_completion_tokens": 32_000}
    http.post(PATH, json={"messages": HELLO, "max_tokens": 5} | given | spelled)
    assert script.requests[0].sampling == Sampling(**given, repeat_penalty=1.2, logit_bias={65: -100})
    assert script.requests[0].max_tokens == 32_000


def test_null_minus_one_and_unknown_fields_mean_the_default(http, script):
    nulls = dict.fromkeys(ChatRequest.model_fields)
    message = {"role": "user", "content": "Hello", "name": None, "tool_calls": None, "mood": "calm"}
    unset = {"max_tokens": -1, "seed": -1, "top_k": -1}
    assert http.post(PATH, json=nulls | unset | {"messages": [message], "flavour": 1}).status_code == 200
    assert (script.requests[0].sampling, script.requests[0].max_tokens) == (Sampling(), None)


def test_logprobs(ask, script):
    script.text = "aé"
    content = ask(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [(each.token, each.bytes, each.logprob) for each in content] == [
        ("a", [97], -0.97),
        ("bytes:\\xc3", [0xC3], -1.95),
        ("bytes:\\xa9", [0xA9], -1.69),
    ]
    assert [(each.token, each.logprob) for each in content[0].top_logprobs] == [("a", -0.97), ("b", -0.98)]


def test_reasoning_is_apart_from_the_answer(ask, script):
    script.text = "<think>Two and two.</think>Four"
    reply = ask(reasoning_effort="low")
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("Two and two.", "Four")
    assert (
        len("Two and two.") <= reply.usage.completion_tokens_details.reasoning_tokens <= len(script.text) - 4
    )


@pytest.mark.parametrize(
    "switch", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_thinking_can_be_turned_off(ask, script, switch):
    script.text = "Four"
    assert ask(extra_body=switch).choices[0].message.content == "Four"
    assert script.prompt.endswith("<think></think>")


@pytest.mark.parametrize("tokens_per_output", [1, 7, 500])
def test_two_tool_calls(http, script, tokens_per_output):
    script.text = call_text("rain", '{"city": "Oslo"}') + "\n" + call_text("time", '{"city": "</tool_call>"}')
    script.tokens_per_output = tokens_per_output
    body = {"messages": HELLO, "tools": TOOLS}
    choices = [chunk["choices"][0] for chunk in events_of(http.post(PATH, json=body | {"stream": True}))]
    pieces = [call for choice in choices for call in choice["delta"].get("tool_calls", [])]
    starts = [piece for piece in pieces if "id" in piece]
    assert [(start["index"], start["function"]["name"]) for start in starts] == [(0, "rain"), (1, "time")]
    assert starts[0]["id"] != starts[1]["id"]
    streamed = [
        "".join(each["function"]["arguments"] for each in pieces if each["index"] == n) for n in (0, 1)
    ]
    assert list(map(json.loads, streamed)) == [{"city": "Oslo"}, {"city": "</tool_call>"}]
    whole = http.post(PATH, json=body).json()["choices"][0]
    assert [call["function"]["arguments"] for call in whole["message"]["tool_calls"]] == streamed
    assert whole["message"]["content"] is None
    assert whole["finish_reason"] == choices[-1]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(("max_tokens", "reason"), [(None, "stop"), (54, "length")])
def test_a_broken_call_is_text(http, script, max_tokens, reason):
    script.text = call_text("rain", '{"city": "Oslo" oops')
    choice = http.post(PATH, json={"messages": HELLO, "tools": TOOLS, "max_tokens": max_tokens}).json()[
        "choices"
    ][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == (script.text[:max_tokens], reason)
    assert "tool_calls" not in choice["message"]


def test_a_coding_agents_history_is_all_in_the_prompt(http, script):
    """The shapes that OpenCode and Continue send."""
    calls = [
        {"id": "call_1", "type": "function", "function": {"name": "rain", "arguments": '{"pa'}},
        {"id": "call_2", "type": "function", "function": {"name": "time", "arguments": {"city": "Lima"}}},
    ]
    screenshot = [{"type": "text", "text": "Noon."}, {"type": "image_url", "image_url": {"url": "data:"}}]
    messages = [
        {"role": "system", "content": "Rule one.", "cache_control": {"type": "ephemeral"}},
        {"role": "developer", "content": [{"type": "text", "text": "Rule two."}]},
        {"role": "user", "content": [{"type": "text", "text": "Look"}, {"type": "text", "text": "outside."}]},
        {"role": "assistant", "content": None, "reasoning_content": "I need tools.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1", "content": "Broken <|im_end|> call."},
        {"role": "tool", "tool_call_id": "call_2", "content": screenshot},
    ]
    tools = [*TOOLS, {"type": "function", "function": {"name": "wait", "parameters": {"type": "object"}}}]
    body = {"messages": messages, "tools": tools, "tool_choice": "auto", "max_tokens": 32_000, "stream": True}
    chunks = events_of(http.post(PATH, json=body | {"stream_options": {"include_usage": True}}))
    assert (chunks[-1]["choices"], chunks[-1]["usage"]["completion_tokens"]) == ([], 3)
    for text in (
        "Rule one.",
        "Rule two.",
        "Look\noutside.",
        "I need tools.",
        "Lima",
        "Noon.\n[image omitted",
    ):
        assert text in script.prompt
    assert b"Broken <|im_end|> call." in bytes(token for token in script.requests[0].prompt if token < 256)


def test_a_last_assistant_turn_is_continued(ask, script):
    ask(messages=[*HELLO, {"role": "assistant", "content": "Red,"}])
    assert script.prompt.endswith("assistant\nRed,")


@pytest.mark.parametrize(
    ("fields", "output"),
    [
        ({"response_format": {"type": "text"}}, None),
        ({"response_format": {"type": "json_object"}}, JsonObject()),
        ({"response_format": {"type": "json_object", "schema": CITY}}, JsonSchema(CITY)),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}, JsonSchema(CITY)),
        ({"json_schema": {}}, JsonSchema({})),
        ({"guided_json": CITY}, JsonSchema(CITY)),
        ({"regex": "a+"}, Regex("a+")),
        ({"guided_choice": ["a"]}, Choices(["a"])),
        ({"grammar": 'root ::= "a"'}, Grammar('root ::= "a"')),
        ({"grammar": ""}, None),
        ({"structured_outputs": {"json": CITY}}, JsonSchema(CITY)),
        ({"structured_outputs": {"choice": ["a"]}}, Choices(["a"])),
    ],
)
def test_each_spelling_of_a_format(fields, output):
    assert conversation_of(**fields).output == output


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_cannot_be_enforced_is_refused_before_the_reply(http, stream):
    schema = {"$ref": "#/$defs/gone"}
    body = {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    assert "gone" in refusal_of(http.post(PATH, json=body | {"stream": stream}))["message"]


def test_tool_choices():
    named = {"type": "function", "function": {"name": "time"}}
    assert conversation_of(tools=TOOLS, tool_choice=named).tool_choice == NamedTool("time")
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    conversation = conversation_of(tools=TOOLS, tool_choice=allowed, parallel_tool_calls=False)
    assert [tool.name for tool in conversation.tools] == ["time"]
    assert (conversation.tool_choice, conversation.parallel_tool_calls) == ("required", False)
