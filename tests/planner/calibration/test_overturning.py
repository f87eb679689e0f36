import json
import os

import httpx

from tests.support.server import running_server


def test_real_steps_overturn_a_stored_thread_count_for_good(tiny_chat, tmp_path):
    environment = {"FITSERVE_CACHE_DIR": str(tmp_path)}
    with running_server("-m", tiny_chat, env=environment) as server:
        plan = httpx.get(f"{server.url}/plan").json()
    guessed = (plan["guessed_threads"] or [plan["n_threads"]])[0]
    [path] = tmp_path.glob("planning/*/calibration/*.json")
    stored = json.loads(path.read_text())
    # Far more threads than cores are slower on any machine.
    absurd = min(16 * os.cpu_count(), 512)
    stored["fact"] |= {"n_threads": absurd, "disturbed": False}
    path.write_text(json.dumps(stored))

    with running_server("-m", tiny_chat, "--no-speculate", env=environment) as server:
        assert httpx.get(f"{server.url}/plan").json()["n_threads"] == absurd
        request = {"prompt": "abc", "max_tokens": 150, "ignore_eos": True}
        httpx.post(f"{server.url}/v1/completions", json=request, timeout=120).raise_for_status()
        assert httpx.get(f"{server.url}/plan").json()["n_threads"] == guessed
    with running_server("-m", tiny_chat, env=environment) as server:
        plan = httpx.get(f"{server.url}/plan").json()
    assert plan["n_threads"] == guessed and "Real steps" in plan["reasons"]["n_threads"]
