"""Small requests for each protocol, and readers of their streams."""

import json

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
GENERATING = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 100},
}
# With those whose streams and errors are not shaped as OpenAI's or Anthropic's.
ALL_GENERATING = GENERATING | {
    "/api/chat": {"messages": HELLO},
    "/api/generate": {"prompt": "Hello"},
    "/completion": {"prompt": "Hello"},
}


def events_of(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    lines = response.text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ") and line != "data: [DONE]"]


def lines_of(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "application/x-ndjson"
    return [json.loads(line) for line in response.text.splitlines()]


def refusal_of(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]
