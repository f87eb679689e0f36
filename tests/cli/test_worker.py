import socket
import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest

from tests.support.kernels import best_set
from tests.support.server import SERVE, environment, free_port, running_server


@contextmanager
def running_worker(port):
    command = [*SERVE, "worker", "--port", str(port), "--threads", "1"]
    with subprocess.Popen(
        command, env=environment(), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as worker:
        try:
            announced = next(line for line in worker.stderr if "Lending" in line)
            assert f"at 127.0.0.1:{port}" in announced and f"the {best_set()} kernels" in announced
            yield worker
        finally:
            worker.kill()


def test_a_dead_worker_is_an_error_and_the_server_returns_when_it_does(tiny_chat):
    port = free_port()
    flags = ("-m", tiny_chat, "--rpc", f"127.0.0.1:{port}=1GiB", "-ngl", "all", "--no-calibrate")
    with running_worker(port) as first, running_server(*flags) as server:

        def complete():
            body = {"prompt": "abc", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
            return httpx.post(f"{server.url}/v1/completions", json=body, timeout=60)

        text = complete().json()["choices"][0]["text"]
        first.terminate()
        assert first.wait(30) == 0
        with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
            complete()
        while "Waiting for it." not in server.log() and server.launcher.poll() is None:
            time.sleep(0.05)
        refusal = complete()
        assert refusal.status_code == 503 and f"127.0.0.1:{port}" in refusal.json()["error"]["message"]
        assert server.health() == 503

        with running_worker(port):
            server.wait_until_healthy(60)
            assert complete().json()["choices"][0]["text"] == text


def test_a_worker_on_a_busy_port_says_so_in_one_line():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        command = [*SERVE, "worker", "--port", str(busy.getsockname()[1])]
        ended = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    [line] = ended.stderr.splitlines()
    assert ended.returncode == 2 and "already in use" in line
