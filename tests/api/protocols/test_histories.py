"""One history gives one prompt, whichever protocol brings it and in whatever order its results arrived."""

import json

import pytest

from fitserve.api.protocols.chat_completions.request import ChatRequest

ASKED = {"role": "user", "content": "Which is warmer?"}
CITIES = {"c0": "Oslo", "c1": "Rome"}
RESULTS = {"c0": "It is 3 degrees.", "c1": "It is 25 degrees."}


def chat_completions(order):
    functions = {id_: {"name": f"in_{city}", "arguments": "{}"} for id_, city in CITIES.items()}
    calls = [{"id": id_, "type": "function", "function": function} for id_, function in functions.items()]
    results = [{"role": "tool", "tool_call_id": id_, "content": RESULTS[id_]} for id_ in order]
    return "/v1/chat/completions", {"messages": [ASKED, {"role": "assistant", "tool_calls": calls}, *results]}


def responses(order):
    calls = [
        {"type": "function_call", "call_id": id_, "name": f"in_{city}", "arguments": "{}"}
        for id_, city in CITIES.items()
    ]
    results = [{"type": "function_call_output", "call_id": id_, "output": RESULTS[id_]} for id_ in order]
    return "/v1/responses", {"input": [ASKED, *calls, *results]}


def messages(order):
    calls = [
        {"type": "tool_use", "id": id_, "name": f"in_{city}", "input": {}} for id_, city in CITIES.items()
    ]
    results = [{"type": "tool_result", "tool_use_id": id_, "content": RESULTS[id_]} for id_ in order]
    turns = [ASKED, {"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    return "/v1/messages", {"messages": turns, "thinking": {"type": "adaptive"}}


def ollama(order):
    calls = [{"function": {"name": f"in_{city}", "arguments": {}}} for city in CITIES.values()]
    results = [{"role": "tool", "tool_name": f"in_{CITIES[id_]}", "content": RESULTS[id_]} for id_ in order]
    return "/api/chat", {"messages": [ASKED, {"role": "assistant", "tool_calls": calls}, *results]}


@pytest.fixture
def prompt_for(http, script):
    def ask(path, body):
        response = http.post(path, json=body)
        assert response.status_code == 200, response.text
        return script.prompt

    return ask


def is_in_order(prompt, *texts):
    places = [prompt.index(text) for text in texts]
    return places == sorted(places)


@pytest.mark.parametrize("protocol", [chat_completions, responses, messages, ollama])
def test_results_stand_in_the_order_of_their_calls(prompt_for, protocol):
    prompt = prompt_for(*protocol(["c1", "c0"]))
    assert is_in_order(prompt, "in_Oslo", "in_Rome", *RESULTS.values())
    assert prompt == prompt_for(*chat_completions(["c0", "c1"]))


def test_what_anthropics_own_tools_found_reaches_the_model(prompt_for):
    page = {"type": "web_search_result", "title": "Oslo today", "encrypted_content": "SEALED"}
    blocks = [
        {"type": "text", "text": "Let me look."},
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "Oslo weather"}},
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": [page]},
        {"type": "mcp_tool_use", "id": "m1", "name": "degrees", "server_name": "met", "input": {}},
        {"type": "mcp_tool_result", "tool_use_id": "m1", "content": [{"type": "text", "text": "It is 3."}]},
        {"type": "text", "text": "It is cold."},
    ]
    tool = {"name": "rain", "input_schema": {"type": "object"}, "input_examples": [{"city": "Bergen"}]}
    prompt = prompt_for(
        "/v1/messages",
        {"messages": [ASKED, {"role": "assistant", "content": blocks}, ASKED], "tools": [tool]},
    )
    assert is_in_order(
        prompt, "Bergen", "Let me look.", "Oslo weather", "Oslo today", "degrees", "It is 3.", "It is cold."
    )
    assert "SEALED" not in prompt


def test_what_openais_own_tools_found_reaches_the_model(prompt_for):
    items = [
        {
            "type": "mcp_call",
            "id": "m1",
            "name": "degrees",
            "arguments": json.dumps({"city": "Oslo"}),
            "output": "It is 3.",
        },
        {
            "type": "file_search_call",
            "id": "f1",
            "queries": ["Rome"],
            "results": [{"filename": "a.txt", "text": "Hot."}],
        },
        {"type": "image_generation_call", "id": "i1", "result": "QkFTRTY0"},
        {"role": "assistant", "content": "The south."},
    ]
    prompt = prompt_for("/v1/responses", {"input": [ASKED, *items, ASKED]})
    assert is_in_order(prompt, "Oslo", "It is 3.", "Rome", "Hot.", "[image omitted]", "The south.")
    assert "QkFTRTY0" not in prompt


@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        ({"content": "", "refusal": "No."}, ""),
        ({"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "No."}]}, "Hm."),
        ({"content": [{"type": "thinking", "thinking": [{"text": "Hm."}]}, {"text": "No."}]}, "Hm."),
        ({"content": [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "No."}]}, "Hm."),
    ],
)
def test_a_replys_text_and_reasoning_are_read_wherever_a_client_keeps_them(fields, reasoning):
    request = ChatRequest.model_validate({"messages": [ASKED, {"role": "assistant", **fields}, ASKED]})
    reply = request.conversation().messages[1]
    assert (reply.text, reply.reasoning) == ("No.", reasoning)


def test_the_description_of_a_response_format_reaches_the_model(prompt_for, script):
    script.text = "3"
    named = {"name": "n", "description": "In Celsius.", "schema": {"type": "integer"}}
    chat = {"messages": [ASKED], "response_format": {"type": "json_schema", "json_schema": named}}
    assert "In Celsius." in prompt_for("/v1/chat/completions", chat)
    text = {"format": {"type": "json_schema", **named}}
    assert "In Celsius." in prompt_for("/v1/responses", {"input": [ASKED], "text": text})
