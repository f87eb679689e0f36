"""A reply that breaks its schema is no success, in any protocol."""

import json

import pytest

from tests.api.scripted import END, call_text
from tests.api.wire import ALL_GENERATING, events_of, lines_of, refusal_of

# No grammar can say that a number is no multiple.
ODD = {"type": "object", "properties": {"n": {"type": "integer", "not": {"multipleOf": 2}}}}
FORMAT = {"type": "json_schema", "schema": ODD}
FUNCTION = {"name": "pick", "parameters": ODD, "strict": True}
ANSWERS = {
    "/v1/chat/completions": {"response_format": {"type": "json_schema", "json_schema": {"schema": ODD}}},
    "/v1/completions": {"json_schema": ODD},
    "/v1/responses": {"text": {"format": FORMAT | {"name": "odd"}}},
    "/v1/messages": {"output_config": {"format": FORMAT}},
    "/api/chat": {"format": ODD},
    "/api/generate": {"format": ODD},
    "/completion": {"json_schema": ODD},
}
CALLS = {
    "/v1/chat/completions": {"tools": [{"type": "function", "function": FUNCTION}]},
    "/v1/responses": {"tools": [{"type": "function", **FUNCTION}]},
    "/v1/messages": {"tools": [{"name": "pick", "input_schema": ODD, "strict": True}]},
}
SIGNS_OF_SUCCESS = ["[DONE]", '"finish_reason":"', '.done"', "response.completed", '_stop"', '"done":true']


@pytest.mark.parametrize(
    ("path", "fields", "spell"),
    [(*each, str) for each in ANSWERS.items()]
    + [(*each, lambda text: call_text("pick", text)) for each in CALLS.items()],
)
def test_a_breach_is_an_error_streamed_or_not(http, script, path, fields, spell):
    body = ALL_GENERATING[path] | fields | {"stream": False, "max_tokens": 100}
    script.text = spell('{"n": 3}')
    assert http.post(path, json=body).status_code == 200
    script.text = spell('{"n": 4}')
    assert "fails at $.n" in json.dumps(refusal_of(http.post(path, json=body), 500))
    stream = http.post(path, json=body | {"stream": True})
    last = (lines_of if path.startswith("/api/") else events_of)(stream)[-1]
    assert "fails at $.n" in json.dumps(last.get("response", last)["error"])
    assert not [sign for sign in SIGNS_OF_SUCCESS if sign in stream.text]


@pytest.mark.parametrize("cut", [{"stop": ["3"]}, {"stop_token_ids": [END]}])
def test_an_answer_that_the_client_stops_short_is_a_400(http, script, cut):
    script.text = '{"n": 3'
    path = "/v1/chat/completions"
    assert refusal_of(http.post(path, json=ALL_GENERATING[path] | ANSWERS[path] | cut))["param"] == "stop"


def test_an_answer_that_runs_out_of_tokens_says_so(http, script):
    script.text, path = '{"n": 4}', "/v1/chat/completions"
    reply = http.post(path, json=ALL_GENERATING[path] | ANSWERS[path] | {"max_tokens": 3})
    assert reply.json()["choices"][0]["finish_reason"] == "length"
