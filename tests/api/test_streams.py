"""What holds for every generating protocol, from the first byte to a hang-up."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from fitserve.api.generation import replying
from fitserve.core.errors import EngineError
from tests.api.scripted import eventually
from tests.api.wire import GENERATING, HELLO, events_of, refusal_of


@contextmanager
def unread_request(http, path, body):
    payload = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(payload)}\r\n\r\n"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect((http.base_url.host, http.base_url.port))
        connection.sendall(head.encode() + payload)
        yield


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", GENERATING)
def test_a_hang_up_cancels_the_job(http, script, path, stream, queued):
    script.then = "silence"
    script.seconds_before_first = 60 * queued
    with unread_request(http, path, GENERATING[path] | {"stream": stream}):
        assert eventually(lambda: script.requests)
        assert (script.cancelled, script.leases) == ([], 1)
    assert eventually(lambda: script.cancelled == [None])


def test_a_hang_up_cancels_an_embedding(http, script):
    script.seconds_before_first = 60
    with unread_request(http, "/v1/embeddings", {"input": "x"}):
        assert eventually(lambda: script.passages)
    assert eventually(lambda: script.cancelled)


def test_a_client_that_does_not_read_holds_up_no_one_and_is_dropped(http, script, monkeypatch):
    monkeypatch.setattr(replying, "SEND_TIMEOUT_SECONDS", 0.5)
    script.text, script.tokens_per_output, script.then = "x" * 20_000, 500, "silence"
    flood = {"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 20}
    with unread_request(http, "/v1/chat/completions", flood):
        assert eventually(lambda: script.requests)
        assert http.post("/tokenize", json={"content": "ab"}).json()["count"] == 2
        assert eventually(lambda: script.cancelled and not script.leases)


@pytest.mark.parametrize("path", GENERATING)
def test_a_failure_midway_ends_the_reply_with_an_error(http, script, path):
    script.then = EngineError("The logits are not numbers.")
    assert refusal_of(http.post(path, json=GENERATING[path]), 500)["message"] == str(script.then)
    reply = http.post(path, json=GENERATING[path] | {"stream": True})
    last = events_of(reply)[-1]
    assert last.get("response", last)["error"]["message"] == str(script.then)
    assert "[DONE]" not in reply.text


def test_requests_that_outlast_the_grace_period_get_an_error(serving_with, script):
    script.then = "silence"
    with serving_with() as http, ThreadPoolExecutor() as pool:
        whole, streamed = (
            pool.submit(http.post, "/v1/chat/completions", json={"messages": HELLO, "stream": stream})
            for stream in (False, True)
        )
        assert eventually(lambda: len(script.requests) == 2)
        http.server.should_exit = True
        assert "stopped" in refusal_of(whole.result(), 503)["message"]
        assert "stopped" in events_of(streamed.result())[-1]["error"]["message"]


@pytest.mark.parametrize(
    ("path", "keep_alive"),
    [
        ("/v1/chat/completions", ": keep-alive\n\n"),
        ("/v1/completions", ": keep-alive\n\n"),
        ("/v1/messages", 'event: ping\ndata: {"type":"ping"}\n\n'),
        ("/v1/responses", "event: response.in_progress\n"),
    ],
)
def test_a_slow_prefill_gets_keep_alives_unless_they_are_off(serving_with, http, script, path, keep_alive):
    script.seconds_before_first = 0.1
    body = GENERATING[path] | {"stream": True}
    assert http.post(path, json=body).text.count(keep_alive) == (path == "/v1/responses")
    script.seconds_before_first = 60
    with serving_with(sse_keep_alive=0.01) as eager, eager.stream("POST", path, json=body) as reply:
        text = ""
        for piece in reply.iter_text():
            if (text := text + piece).count(keep_alive) > 2:
                break
        assert text.count(keep_alive) > 2
        assert eager.get("/health").json() == {"status": "ok"}
