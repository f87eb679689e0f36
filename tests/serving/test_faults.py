"""Models that share a server, and parts of it that stand still or change under it."""

import json
import shutil
import threading
import time

import httpx

from tests.support.crowd import post, watching
from tests.support.generated_models import tiny_model
from tests.support.server import running_server
from tests.support.turn_taking import models_that_take_turns
from tests.support.workers import running_worker

COMPLETIONS = "/v1/completions"


def counted(server, name, model):
    lines = httpx.get(f"{server.url}/metrics").text.splitlines()
    return next(
        float(line.split()[1]) for line in lines if line.startswith(f'fitserve_{name}{{model="{model}"')
    )


def test_another_models_prompt_is_read_in_chunks_while_a_stream_runs(tmp_path):
    (tmp_path / "b").mkdir()
    streams = tiny_model(tmp_path, context=32_768)
    reads = tiny_model(tmp_path / "b", context=4096, layers=8, feed_forward=4096)
    flags = ("-m", streams, "-m", reads, "-a", "streams", "-a", "reads", "--no-calibrate", "-t", 1)
    with running_server(*flags, "--target-gap-ms", 2, "--no-speculate") as server:

        def steps_to_read(token):
            before = counted(server, "steps_total", "reads")
            assert (
                post(server, COMPLETIONS, {"model": "reads", "prompt": [token] * 800, "max_tokens": 1}).status
                == 200
            )
            return counted(server, "steps_total", "reads") - before

        alone = steps_to_read(97)
        request = {
            "model": "streams",
            "prompt": "a",
            "max_tokens": 30_000,
            "ignore_eos": True,
            "stream": True,
        }
        with httpx.stream("POST", server.url + COMPLETIONS, json=request) as stream:
            lines = stream.iter_lines()
            next(lines)
            assert steps_to_read(98) > 5 * alone


def test_a_suspended_server_process_is_replaced(tiny_chat):
    with running_server("-m", tiny_chat, "--no-calibrate") as server:
        # Until it has answered one ping, it has the longer patience of a start.
        time.sleep(1.5)
        process = server.server_process()
        process.suspend()
        process.wait(60)
        server.wait_until_healthy(60)
        assert post(server, COMPLETIONS, {"prompt": "a"}).status == 200
        assert "did not respond for 15 s. Restarting." in server.log()


def test_a_replaced_file_is_planned_again_before_it_loads(tmp_path):
    config = models_that_take_turns(tmp_path)
    with running_server("--config", config) as server:
        before = httpx.get(f"{server.url}/plan?model=embed").json()
        (tmp_path / "new").mkdir()
        shutil.move(tiny_model(tmp_path / "new", "encoder", layers=11, feed_forward=4096), before["path"])
        assert post(server, "/v1/embeddings", {"model": "embed", "input": "a"}).status == 200
        after = httpx.get(f"{server.url}/plan?model=embed").json()
        assert after["memory"]["host"]["weights"] > 1.15 * before["memory"]["host"]["weights"]
        assert "The file of embed has changed" in server.log()


def test_a_load_from_a_suspended_worker_fails_in_time_while_others_serve(tmp_path):
    (tmp_path / "remote").mkdir()
    large = {"layers": 4, "feed_forward": 4096}
    models = {
        "local": {"model": str(tiny_model(tmp_path)), "gpu_layers": 0},
        **{
            name: {"model": str(tiny_model(tmp_path / "remote", **large)), "gpu_layers": "all"}
            for name in "ab"
        },
    }
    config = tmp_path / "models.yaml"
    config.write_text(json.dumps({"calibrate": False, "ctx_size": 256, "parallel": 1, "models": models}))
    with (
        running_worker() as worker,
        running_server("--config", config, "--rpc", f"{worker.endpoint}=64MiB") as server,
    ):
        assert [counted(server, "model_loaded", name) for name in ("local", "a", "b")] == [1, 1, 0]
        answers = []
        loading = threading.Thread(
            target=lambda: answers.append(post(server, COMPLETIONS, {"model": "b", "prompt": "a"}))
        )
        worker.suspend()
        with watching(server) as watch:
            loading.start()
            while loading.is_alive():
                assert post(server, COMPLETIONS, {"model": "local", "prompt": "a"}).status == 200
                loading.join(1)
        assert (answers[0].status, "RPC worker does not answer" in answers[0].text) == (503, True)
        assert not watch.was_replaced
        worker.resume()
        assert post(server, COMPLETIONS, {"model": "b", "prompt": "a"}).status == 200
