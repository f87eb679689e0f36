import pytest

from fitserve.api.protocols.messages.request import MessagesRequest
from fitserve.chat.conversation import JsonSchema, NamedTool
from tests.api.scripted import call_text
from tests.api.wire import CITY, HELLO, events_of, refusal_of

PATH = "/v1/messages"
TOOLS = [{"name": "rain", "description": "Whether it rains.", "input_schema": CITY}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, anthropic_client):
    def asked(**fields):
        fields = {"model": "chat", "messages": HELLO, "max_tokens": 500} | fields
        if request.param == "whole":
            return anthropic_client.messages.create(**fields)
        with anthropic_client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return asked


def conversation_of(**fields):
    return MessagesRequest.model_validate({"messages": HELLO} | fields).conversation()


def test_a_reply_counts_cached_input_apart(ask, anthropic_client, script):
    script.cached_tokens = 7
    message = ask(system="Be brief.")
    assert ([block.text for block in message.content], message.stop_reason) == (["Hi"], "end_turn")
    counted = anthropic_client.messages.count_tokens(model="chat", messages=HELLO, system="Be brief.")
    assert counted.input_tokens == len(script.requests[0].prompt)
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (counted.input_tokens - 7, 7)
    assert usage.output_tokens == 3


@pytest.mark.parametrize(
    ("fields", "text", "reason", "stop"),
    [
        ({"stop_sequences": ["green", "blue sky"]}, "red ", "stop_sequence", "blue sky"),
        ({"max_tokens": 3}, "red", "max_tokens", None),
    ],
)
def test_why_it_ended(ask, script, fields, text, reason, stop):
    script.text = "red blue sky"
    message = ask(**fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, stop)


def test_thinking_text_and_calls_are_blocks_in_order(ask, script):
    calls = call_text("rain", '{"city": "Oslo"}') + call_text("rain", '{"city": 1234567890123456789}')
    script.text = f"<think>Hm.</think>Looking.{calls}"
    message = ask(tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
    thinking, text, first, second = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Hm.", "Looking.", "tool_use")
    assert (first.name, first.input, second.input) == (
        "rain",
        {"city": "Oslo"},
        {"city": 1234567890123456789},
    )
    assert first.id != second.id


def test_a_call_that_is_cut_off_ends_as_text(ask, script):
    script.text = call_text("rain", '{"city": "Oslo"}')
    message = ask(tools=TOOLS, max_tokens=54)
    assert (message.content[-1].text, message.stop_reason) == (script.text[:54], "max_tokens")


def test_the_order_of_events(http):
    reply = http.post(PATH, json={"messages": HELLO, "stream": True})
    kinds = [event["type"] for event in events_of(reply)]
    blocks = ["content_block_start", "content_block_delta", "content_block_delta", "content_block_stop"]
    assert kinds == ["message_start", *blocks, "message_delta", "message_stop"]
    assert [line[7:] for line in reply.text.split("\n") if line.startswith("event: ")] == kinds


def claude_code_request(fingerprint):
    cached = {"cache_control": {"type": "ephemeral"}}
    call = {"type": "tool_use", "id": "toolu_1", "name": "rain", "input": {"city": "Oslo"}}
    result = [
        {"type": "text", "text": "No such city."},
        IMAGE,
        {"type": "tool_reference", "tool_name": "rain"},
    ]
    return {
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={fingerprint};"},
            {"type": "text", "text": "You are a coding agent.", **cached},
        ],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Is it raining?", **cached}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Ask the tool.", "signature": ""},
                    {"type": "redacted_thinking", "data": "AAAA"},
                    call,
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "toolu_1", "content": result, "is_error": True},
                    {
                        "type": "document",
                        "source": {"type": "text", "media_type": "text/plain", "data": "A map."},
                    },
                ],
            },
            {"role": "system", "content": "A late rule."},
        ],
        "tools": [*TOOLS, {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}],
        "metadata": {"user_id": fingerprint},
        "max_tokens": 32_000,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "stream": True,
    }


def test_claude_codes_request(http, script, caplog):
    for fingerprint in ("1f2e3", "9a8b7"):
        assert events_of(http.post(f"{PATH}?beta=true", json=claude_code_request(fingerprint)))
    assert script.requests[0].prompt == script.requests[1].prompt
    for text in ("system\nYou are a coding agent.", "Ask the tool.", "Oslo", "A map.", "A late rule."):
        assert text in script.prompt
    assert "Error: No such city.\n[image omitted" in script.prompt
    assert "web_search" not in script.prompt
    assert "web_search_20250305" in caplog.text


def test_choices_formats_and_thinking():
    conversation = conversation_of(tool_choice={"type": "any", "disable_parallel_tool_use": True})
    assert (conversation.tool_choice, conversation.parallel_tool_calls) == ("required", False)
    assert conversation_of(tool_choice={"type": "tool", "name": "rain"}).tool_choice == NamedTool("rain")
    schema = {"type": "json_schema", "schema": CITY}
    assert conversation_of(output_config={"format": schema}).output == JsonSchema(CITY)
    assert conversation_of(output_format=schema).output == JsonSchema(CITY)
    assert conversation_of().reasoning_effort == "none"
    assert (
        conversation_of(thinking={"type": "adaptive"}, output_config={"effort": "low"}).reasoning_effort
        == "low"
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0] is of type 'image'"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "tool_use_id"),
        ({"tools": [{"input_schema": CITY}]}, "tools[0] needs a name"),
        ({"mcp_servers": [{"name": "x"}]}, "mcp_servers is not supported"),
    ],
)
def test_refusals_have_anthropics_shape(http, fields, cause):
    reply = http.post(PATH, json={"messages": HELLO} | fields)
    assert (reply.json()["type"], refusal_of(reply)["type"]) == ("error", "invalid_request_error")
    assert cause in refusal_of(reply)["message"]
