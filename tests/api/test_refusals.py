import codecs
import json
import re

import pytest

from fitserve.api import limits
from fitserve.core.errors import EngineError, QueueFull, Unavailable
from tests.api.scripted import eventually
from tests.api.wire import ALL_GENERATING, GENERATING, HELLO, refusal_of

CHAT = "/v1/chat/completions"


def user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"messages": None}, "messages", "is required"),
        ({"messages": []}, "messages", "at least 1 item"),
        ({"messages": "Hello"}, "messages", "should be a valid list"),
        ({"messages": ["Hello"]}, "messages[0]", "should be an object"),
        ({"messages": [*HELLO, {"content": "x"}]}, "messages[1].role", "is required"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role", "'assistant'"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "is required"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content", "string or a valid list"),
        (user({"type": "text"}), "messages[0].content[0]", "needs a text"),
        (user({"type": "text", "text": 5}), "messages[0].content[0].text", "valid string"),
        (user({"type": "image_url", "image_url": {"url": "x"}}), "messages[0].content[0]", "text only"),
        ({"temperature": -1}, "temperature", "greater than or equal to 0"),
        ({"temperature": "warm"}, "temperature", "valid number"),
        ({"max_tokens": -3}, "max_tokens", "greater than"),
        ({"max_tokens": 1.5}, "max_tokens", "valid integer"),
        ({"n": 0}, "n", "greater than"),
        ({"stop": ["a", 5]}, "stop[1]", "valid string"),
        ({"logit_bias": {"5": "high"}}, "logit_bias.5", "valid number"),
        ({"logit_bias": {"99999": 1}}, "logit_bias", "99999"),
        ({"top_logprobs": 2}, "top_logprobs", '"logprobs": true'),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name", "is required"),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "tools[0].type", "'function'"),
        ({"tool_choice": "always"}, "tool_choice", "'required'"),
        ({"tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name", "is required"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice.function", "is required"),
        ({"tool_choice": {"type": "hosted"}}, "tool_choice", "'hosted'"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "no schema"),
        ({"regex": "a", "grammar": "start: /a/"}, "grammar", "regex and grammar"),
        ({"tfs_z": 0.9}, "tfs_z", "not supported"),
        ({"modalities": ["text", "audio"]}, "modalities", "not supported"),
        ({"functions": [{"name": "f"}]}, "functions", "not supported"),
        ({"web_search_options": {}}, "web_search_options", "not supported"),
        ({"messages": HELLO * (limits.MAX_MESSAGES + 1)}, "messages", str(limits.MAX_MESSAGES)),
        ({"tools": [{"function": {"name": "f"}}] * (limits.MAX_TOOLS + 1)}, "tools", str(limits.MAX_TOOLS)),
        ({"stop": ["a"] * (limits.MAX_STOPS + 1)}, "stop", str(limits.MAX_STOPS)),
        ({"stop": "a" * (limits.MAX_STOP_LENGTH + 1)}, "stop", str(limits.MAX_STOP_LENGTH)),
        ({"n": limits.MAX_CHOICES + 1}, "n", str(limits.MAX_CHOICES)),
        ({"json_schema": {"title": "x" * limits.MAX_SCHEMA_BYTES}}, "json_schema", "the limit is 524,288"),
    ],
)
def test_a_mistake_is_a_400_that_names_the_field_and_the_cause(http, script, fields, param, cause):
    error = refusal_of(http.post(CHAT, json={"messages": HELLO} | fields))
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert param in error["message"]
    assert cause in error["message"]
    assert not script.requests


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "is empty"),
        (b"{'messages': []}", "line 1 column 2"),
        (b'{"temperature": NaN}', "not valid"),
        (b'{"messages": "\xff"}', "UTF-8"),
        (b"[]", "The request body should be an object"),
        (b'{"messages": [{"role": "user", "content": ""}], "top_p": 1e999}', "top_p"),
        (b"[" * 200 + b"]" * 200, "nested"),
    ],
)
def test_a_body_that_is_not_a_json_object_is_refused(http, body, cause):
    assert cause in refusal_of(http.post(CHAT, content=body))["message"]


@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "text/plain"])
@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
def test_json_is_read_whatever_it_is_called(http, content_type, start):
    headers = {"content-type": content_type} if content_type else {}
    reply = http.post(CHAT, content=start + json.dumps({"messages": HELLO}).encode(), headers=headers)
    assert reply.json()["choices"][0]["message"]["content"] == "Hi"


def test_unsupported_fields_pass_at_values_that_change_nothing(http):
    neutral = {"tfs_z": 1.0, "top_a": 0, "modalities": ["text"], "functions": [], "audio": None}
    assert http.post(CHAT, json={"messages": HELLO} | neutral).status_code == 200


@pytest.mark.parametrize(("method", "path", "status"), [("POST", "/v1/chat", 404), ("GET", CHAT, 405)])
def test_a_wrong_route_lists_the_right_ones(http, method, path, status):
    message = refusal_of(http.request(method, path), status)["message"]
    assert f"POST {CHAT}" in message
    assert "GET /v1/models" in message


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize(
    ("refusal", "status"),
    [(QueueFull("Full."), 429), (Unavailable("Gone."), 503), (EngineError("NaN."), 500)],
)
def test_a_refusal_has_a_real_status_also_when_streaming(http, script, path, stream, refusal, status):
    script.refusal = refusal
    reply = http.post(path, json=GENERATING[path] | {"stream": stream})
    assert refusal_of(reply, status)["message"] == str(refusal)
    assert ("retry-after" in reply.headers) == (status != 500)
    assert (reply.json().get("type") == "error") == (path == "/v1/messages")


def test_a_bug_is_a_500_that_gives_nothing_away(serving_with, script):
    script.refusal = ZeroDivisionError("secret")
    with serving_with() as http:
        error = refusal_of(http.post(CHAT, json={"messages": HELLO}), 500)
    assert error["type"] == "server_error"
    assert "secret" not in error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "wording"),
    [
        (CHAT, "This model's maximum context length is 4096 tokens"),
        ("/v1/completions", "This model's maximum context length is 4096 tokens"),
        ("/v1/responses", "exceeds the context window"),
        ("/v1/messages", "prompt is too long: 50"),
    ],
)
def test_an_overflow_gives_both_counts_in_the_protocols_own_words(http, path, wording, stream):
    body = json.loads(json.dumps(GENERATING[path]).replace("Hello", "x" * 5000))
    error = refusal_of(http.post(path, json=body | {"stream": stream}))
    assert wording in error["message"]
    assert "4096" in error["message"]
    assert " 50" in error["message"]
    assert error.get("code") == (None if path == "/v1/messages" else "context_length_exceeded")


@pytest.mark.parametrize("path", ALL_GENERATING)
@pytest.mark.parametrize(
    ("model", "limit", "advice"),
    [("chat", 4096, "larger --ctx-size"), ("org/coder", 512, "not trained on longer")],
)
def test_an_overflow_advises_a_larger_context_only_where_the_model_has_one(
    http, caplog, path, model, limit, advice
):
    body = json.loads(json.dumps(ALL_GENERATING[path]).replace("Hello", "x" * 5000))
    with caplog.at_level("INFO", "fitserve.requests"):
        message = str(refusal_of(http.post(path, json=body | {"model": model})))
        assert eventually(lambda: re.search(rf"prompt_tokens=50\d\d context_length={limit}", caplog.text))
    assert advice in message
    assert ("--ctx-size" in message) == (model == "chat")


@pytest.mark.parametrize(
    ("path", "body", "needed"),
    [
        ("/v1/embeddings", {"model": "chat", "input": "x"}, "an embedding model"),
        ("/v1/rerank", {"model": "embed", "query": "x", "documents": ["y"]}, "scoring head"),
        (CHAT, {"model": "embed", "messages": HELLO}, "a chat or completion model"),
    ],
)
def test_the_wrong_kind_of_model_is_told_which_kind_to_use(http, path, body, needed):
    assert needed in refusal_of(http.post(path, json=body))["message"]


@pytest.mark.parametrize("path", GENERATING)
def test_an_unknown_model_is_a_404(http, path):
    assert "chat" in refusal_of(http.post(path, json=GENERATING[path] | {"model": "gpt"}), 404)["message"]
