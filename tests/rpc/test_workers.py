"""`serve --rpc` with real workers, as a user runs them."""

import subprocess
import time
from dataclasses import replace

import httpx
import pytest

from tests.support.generated_models import TINY, write_model
from tests.support.server import SERVE, environment, free_port, running_server
from tests.support.workers import running_worker

MIB = 2**20
SMALL = ("--no-calibrate", "--ctx-size", 1024, "--parallel", 2, "--threads", 1, "--threads-batch", 1)
GREEDY = {
    "prompt": "The quick brown fox",
    "max_tokens": 12,
    "temperature": 0,
    "ignore_eos": True,
    "logprobs": 1,
}


def complete(server, **fields):
    return httpx.post(f"{server.url}/v1/completions", json=GREEDY | fields, timeout=60)


def greedy_choice(server):
    return complete(server).raise_for_status().json()["choices"][0]


def refusal(*arguments):
    ended = subprocess.run(
        [*SERVE, *map(str, arguments), "--port", "0"],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert ended.returncode != 0
    return ended.stderr.strip()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_two_workers_serve_a_model_that_no_one_budget_holds(tmp_path):
    shape = replace(TINY["dense"], layers=12, width=1024, feed_forward=2048, heads=8, head_size=128)
    path = write_model(tmp_path / "large.gguf", shape)
    ram, budgets = 300 * MIB, (300 * MIB, 200 * MIB)
    assert path.stat().st_size > max(ram, *budgets)
    with running_server("--model", path, *SMALL) as alone:
        expected = greedy_choice(alone)

    with running_worker() as first, running_worker() as second:
        workers = (first, second)
        idle = [worker.resident_bytes() for worker in workers]
        rpc = ",".join(f"{worker.endpoint}={budget}" for worker, budget in zip(workers, budgets, strict=True))
        with running_server("--model", path, "--ram", ram, "--rpc", rpc, *SMALL) as server:
            choice = greedy_choice(server)
            shares = httpx.get(f"{server.url}/plan").json()["memory"]["devices"]
            held = [worker.resident_bytes() - before for worker, before in zip(workers, idle, strict=True)]
            assert server.resident_bytes() <= ram

    assert choice["text"] == expected["text"]
    assert len(set(choice["text"])) > 3
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(
        expected["logprobs"]["token_logprobs"], abs=1e-2
    )
    for share, size, budget in zip(shares, held, budgets, strict=True):
        assert share["weights"] > budget / 2
        # Compute buffers become resident only as they are touched.
        assert share["weights"] + share["kv_cache"] <= size <= share["total"] <= budget


def test_a_missing_worker_is_one_line(tiny_chat):
    endpoint = f"127.0.0.1:{free_port()}"
    (line,) = refusal("--model", tiny_chat, "--rpc", endpoint).splitlines()
    assert endpoint in line and "serve worker" in line


def test_a_busy_worker_is_one_line_and_its_own_server_goes_on(tiny_chat):
    with running_worker() as worker:
        arguments = ("--model", tiny_chat, "--rpc", worker.endpoint, *SMALL)
        with running_server(*arguments) as server:
            (line,) = refusal(*arguments).splitlines()
            assert complete(server).status_code == 200
    assert worker.endpoint in line and "busy" in line


def test_a_dead_worker_gives_errors_and_the_server_returns_with_it(tiny_chat):
    with (
        running_worker() as worker,
        running_server("--model", tiny_chat, "--rpc", worker.endpoint, *SMALL) as server,
    ):
        before = greedy_choice(server)["text"]
        worker.process.kill()
        worker.process.wait()
        # llama.cpp aborts the server process, so the request that finds out may just lose its connection.
        with pytest.raises(httpx.HTTPError):
            complete(server).raise_for_status()

        wait_for(lambda: worker.endpoint in complete(server).text)
        assert complete(server).status_code == server.health() == 503

        with running_worker(worker.port):
            server.wait_until_healthy(60)
            assert greedy_choice(server)["text"] == before
