"""The guards, the log and the image's health check around the real server."""

import json
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import httpx
import pytest

from tests.support.server import running_server

KEY = "key-4f9a"
HEALTH_CHECK = Path(__file__).parents[3] / "deploy" / "healthcheck.py"


@pytest.fixture(scope="module")
def keyed(tiny_chat):
    with running_server(
        "--model", tiny_chat, "--no-calibrate", "--api-key", KEY, "--ram", "350MiB"
    ) as running:
        yield running


@pytest.mark.parametrize(("key", "status"), [(KEY, 413), ("wrong", 401)])
def test_a_client_that_sends_all_before_it_reads_still_gets_the_reason(keyed, key, status):
    with pytest.raises(HTTPError) as refusal:
        urlopen(Request(f"{keyed.url}/v1/completions", b" " * 40 * 2**20, {"x-api-key": key}))
    assert refusal.value.code == status
    assert json.load(refusal.value)["error"]["message"]


def test_a_body_that_the_memory_budget_has_no_room_for_is_refused(keyed):
    reply = httpx.post(f"{keyed.url}/v1/completions", content=b" " * 31 * 2**20, headers={"x-api-key": KEY})
    assert reply.status_code == 413
    assert "--request-ram" in reply.json()["error"]["message"]


@pytest.mark.parametrize("path", ["/page/../metrics", "/page/..%2Fmetrics", "/page/..%2F__init__.py"])
def test_the_open_folder_leads_nowhere_else(keyed, path):
    with pytest.raises(HTTPError) as refusal:
        urlopen(keyed.url + path)
    assert refusal.value.code == 404


def test_a_request_is_counted_and_logged_without_its_prompt_or_key(keyed):
    with httpx.Client(base_url=keyed.url, headers={"x-api-key": KEY}, timeout=60) as client:
        request = {"prompt": "private words", "max_tokens": 3, "ignore_eos": True}
        assert client.post("/v1/completions", json=request).status_code == 200
        assert client.post("/v1/completions", json=request | {"n": "private words"}).status_code == 400
        metrics = client.get("/metrics").text
    assert 'fitserve_http_requests_total{route="/v1/completions",status="200"} 1.0' in metrics
    assert "fitserve_time_to_first_token_seconds_count" in metrics
    assert keyed.log().count("prompt_tokens=13 cached_tokens=0 completion_tokens=3") == 1
    assert "private" not in keyed.log()
    assert KEY not in keyed.log()


def test_the_health_check_finds_the_port_and_needs_no_key(keyed):
    assert subprocess.call([sys.executable, HEALTH_CHECK, str(keyed.launcher.pid)]) == 0
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as deaf:
        assert subprocess.call([sys.executable, HEALTH_CHECK, str(deaf.pid)]) == 1
        deaf.communicate(b"\n")
