"""Replies as they stand on the wire, against each publisher's own types in Pydantic's strict mode."""

import json

import anthropic.types
import ollama
import openai.types
import openresponses_types.types as open_responses
import pytest
from pydantic import BaseModel, TypeAdapter

from tests.api.scripted import call_text
from tests.api.wire import CITY, GENERATING, HELLO, events_of, lines_of

FUNCTION = {"name": "rain", "description": "Rain?", "parameters": CITY}
WRAPPED = {"tools": [{"type": "function", "function": FUNCTION}]}
REPLIES = {
    "text": "Hi",
    "reasoning": "<think>Hm.</think>Four",
    "calls": "On it." + call_text("rain", '{"city": "Oslo"}') + call_text("rain", '{"city": "Lima"}'),
    "cut": "x" * 300,
}


@pytest.fixture(params=REPLIES, autouse=True)
def _reply(request, script):
    script.text = REPLIES[request.param]


def check(kind, *values):
    adapter = TypeAdapter(kind)
    assert values
    for value in values:
        adapter.validate_json(json.dumps(value), strict=True)


def whole_and_events(http, path, **fields):
    body = GENERATING[path] | fields
    return http.post(path, json=body).json(), events_of(http.post(path, json=body | {"stream": True}))


def test_chat_completions(http):
    fields = {
        "max_tokens": 200,
        "logprobs": True,
        "top_logprobs": 2,
        "stream_options": {"include_usage": True},
    }
    whole, events = whole_and_events(http, "/v1/chat/completions", **fields, **WRAPPED)
    check(openai.types.chat.ChatCompletion, whole)
    check(openai.types.chat.ChatCompletionChunk, *events)


def test_completions(http):
    whole, events = whole_and_events(http, "/v1/completions", logprobs=2)
    # OpenAI's type has no room for the null `finish_reason` of its own earlier chunks.
    check(openai.types.Completion, whole, events[-1])


def test_responses(http):
    fields = {"max_output_tokens": 200, "top_logprobs": 1, "tools": [{"type": "function", **FUNCTION}]}
    whole, events = whole_and_events(http, "/v1/responses", **fields)
    check(openai.types.responses.Response, whole, http.get(f"/v1/responses/{whole['id']}").json())
    check(openai.types.responses.ResponseStreamEvent, *events)
    check(open_responses.ResponseResource, whole)
    assert (whole["completed_at"] is None) == (whole["status"] == "incomplete")
    kinds = {
        next(iter(kind.model_fields["type"].annotation)).value: kind
        for name, kind in vars(open_responses).items()
        if name.endswith("StreamingEvent") and issubclass(kind, BaseModel)
    }
    for event in events:
        # The two publishers name these events differently, and clients follow OpenAI.
        name = event["type"].replace("reasoning_text", "reasoning")
        check(kinds[name], event | {"type": name})


def test_messages(http):
    fields = {
        "max_tokens": 200,
        "thinking": {"type": "adaptive"},
        "tools": [{"name": "rain", "input_schema": CITY}],
    }
    whole, events = whole_and_events(http, "/v1/messages", **fields)
    check(anthropic.types.Message, whole)
    check(anthropic.types.RawMessageStreamEvent, *events)


@pytest.mark.parametrize(
    ("path", "kind"), [("/api/chat", ollama.ChatResponse), ("/api/generate", ollama.GenerateResponse)]
)
def test_ollama(http, path, kind):
    body = {
        "messages": HELLO,
        "prompt": "Hello",
        "options": {"num_predict": 200},
        "logprobs": True,
        **WRAPPED,
    }
    check(kind, http.post(path, json=body | {"stream": False}).json(), *lines_of(http.post(path, json=body)))


@pytest.mark.parametrize("_reply", ["text"], indirect=True)
@pytest.mark.parametrize(
    ("path", "body", "kind"),
    [
        ("/v1/embeddings", {"input": ["a", "b"]}, openai.types.CreateEmbeddingResponse),
        ("/v1/models/chat", None, openai.types.Model),
        ("/v1/responses/input_tokens", {"input": "a"}, openai.types.responses.InputTokenCountResponse),
        ("/v1/messages/count_tokens", {"messages": HELLO}, anthropic.types.MessageTokensCount),
        ("/v1/messages", {}, anthropic.types.ErrorResponse),
        ("/api/embed", {"input": ["a", "b"]}, ollama.EmbedResponse),
        ("/api/embeddings", {"prompt": "a"}, ollama.EmbeddingsResponse),
        ("/api/show", {"model": "chat"}, ollama.ShowResponse),
        ("/api/tags", None, ollama.ListResponse),
        ("/api/ps", None, ollama.ProcessResponse),
    ],
)
def test_the_other_routes(http, path, body, kind):
    reply = http.get(path) if body is None else http.post(path, json=body)
    assert reply.is_success == (body != {})
    check(kind, reply.json())
