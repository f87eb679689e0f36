"""Signals, crashes and slow clients, with the real command."""

import json
import os
import signal
import socket
import time
from contextlib import contextmanager

import httpx
import psutil
import pytest

from tests.support.generated_models import tiny_model
from tests.support.server import running_server

# Longer than any test waits.
ENDLESS = 30_000


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    model = tiny_model(tmp_path_factory.mktemp("recovery"), context=32_768)
    return "-m", model, "--no-calibrate", "--no-speculate", "-c", 32_768, "-t", 1, "-tb", 1


def request(tokens, **fields):
    return {"prompt": "a", "max_tokens": tokens, "logit_bias": {ord("x"): 100}, **fields}


def complete(server):
    return httpx.post(f"{server.url}/v1/completions", json=request(3), timeout=60).json()["choices"][0][
        "text"
    ]


@contextmanager
def begun_stream(server, tokens):
    """The events after the first."""
    with httpx.stream(
        "POST", f"{server.url}/v1/completions", json=request(tokens, stream=True), timeout=60
    ) as reply:
        events = (line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data: "))
        next(events)
        yield events


def has_ended(process):
    """An orphan stays a zombie where nothing reaps it, as in a container."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_crash_is_an_error_for_those_in_flight_and_the_next_request_is_served(flags):
    with running_server(*flags) as server:
        with begun_stream(server, ENDLESS) as events, pytest.raises(httpx.TransportError) as raised:
            process = server.server_process()
            process.send_signal(signal.SIGSEGV)
            list(events)
        assert not isinstance(raised.value, httpx.TimeoutException)
        process.wait(30)
        server.wait_until_healthy()
        assert complete(server) == "xxx"
        assert "was ended by SIGSEGV. Restarting." in server.log()

        # A killed launcher leaves no orphan.
        launcher, *children = server.processes()
        launcher.kill()
        deadline = time.monotonic() + 30
        while not all(map(has_ended, children)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert children and all(map(has_ended, children))


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_all_its_processes_lets_a_stream_finish(flags, stop):
    with running_server(*flags) as server:
        with begun_stream(server, 600) as events:
            for process in server.processes():
                os.kill(process.pid, stop)
            *_, last, done = events
        assert (json.loads(last)["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert server.launcher.wait(30) == 0
        assert "Traceback" not in server.log() and "Restarting" not in server.log()


def test_a_stream_that_outlasts_the_grace_period_ends_with_an_error(flags):
    with running_server(*flags, "--shutdown-grace", 0.2, "--log-format", "json") as server:
        with begun_stream(server, ENDLESS) as events:
            server.launcher.terminate()
            last = [event for event in events if event != "[DONE]"][-1]
        assert json.loads(last)["error"]["message"]
        assert server.launcher.wait(30) == 0
        log = [json.loads(line) for line in server.log().splitlines()]
        assert [line["plan"]["n_ctx"] for line in log if "plan" in line] == [32_768]
        assert "Traceback" not in server.log()


def test_a_client_that_does_not_read_holds_up_no_one(flags):
    with running_server(*flags, "--shutdown-grace", 0) as server, socket.socket() as idle:
        idle.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        idle.connect(("127.0.0.1", server.port))
        body = json.dumps(request(ENDLESS, stream=True, logprobs=5, n=4))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        idle.sendall(f"{head}\r\n\r\n{body}".encode())
        assert idle.recv(12) == b"HTTP/1.1 200"
        assert [complete(server) for _ in range(20)] == ["xxx"] * 20

        server.launcher.terminate()
        assert server.launcher.wait(30) == 0
