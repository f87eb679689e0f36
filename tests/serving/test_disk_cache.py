"""One real server, which is killed."""

import time

import httpx

from tests.support.server import own_cache, running_server


def test_an_opening_outlives_a_crash(tmp_path, tiny_chat):
    flags = "-m", tiny_chat, "--cache-disk", "64MiB", "--no-calibrate", "-t", 1
    with running_server(*flags, env=own_cache(tmp_path)) as server:

        def ask(question, **more):
            messages = [
                {"role": "system", "content": "Be brief. " * 60},
                {"role": "user", "content": question},
            ]
            body = {"messages": messages, "max_tokens": 1, "temperature": 0, "logprobs": True} | more
            reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60).json()
            [first] = reply["choices"][0]["logprobs"]["content"]
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"], first["logprob"]

        assert httpx.get(f"{server.url}/plan").json()["cache_disk"] == 2**26
        ask("Who?")
        deadline = time.monotonic() + 30
        while len([path for path in (tmp_path / "prompts").iterdir() if not path.suffix]) < 9:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        server.kill_server_process()
        server.wait_until_healthy()
        (cached, logprob), (_, cold) = ask("Why?"), ask("Why?", cache_prompt=False)
        assert cached and logprob == cold
        metrics = httpx.get(f"{server.url}/metrics").text
        assert f'fitserve_disk_cache_read_tokens_total{{model="{tiny_chat.stem}"}} {cached}' in metrics
