"""Imported and downloaded models through the real `serve` command."""

import signal
import time

import httpx
import numpy as np
import pytest

from tests.reference import FOLDER, reference
from tests.support import real_models
from tests.support.checkpoints import write_checkpoint
from tests.support.generated_models import TINY, write_model
from tests.support.raw_outputs import relative_error
from tests.support.server import running_server


def post(server, path, **body):
    return httpx.post(f"{server.url}/v1/{path}", json=body, timeout=120).raise_for_status().json()


def test_flan_t5_completes_and_gives_its_encoder_states():
    expected, states = reference("flan-t5-small"), np.load(FOLDER / "flan-t5-small-states.npy")
    with running_server("--model", real_models.FLAN_T5, "--no-calibrate", timeout=900) as server:
        completion = post(server, "completions", prompt=expected["prompt"], temperature=0, max_tokens=32)
        [each] = post(server, "embeddings", input=expected["prompt"], pooling="none")["data"]
        [mean] = post(server, "embeddings", input=expected["prompt"])["data"]
    assert completion["choices"][0]["text"].strip() == expected["greedy_text"]
    assert relative_error(each["embedding"], states) < 1e-3
    assert relative_error(mean["embedding"], states.mean(0) / np.linalg.norm(states.mean(0))) < 1e-3


def test_a_repository_is_served_again_without_the_hub(hub):
    for precision in ("q8_0", "q4_0"):
        write_model(hub.repository("org/tiny") / f"tiny-{precision}.gguf", TINY["dense"], precision)
    for _ in range(2):
        with running_server("--model", "org/tiny", "--no-calibrate") as server:
            reply = post(server, "completions", prompt="a", max_tokens=2, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 2
        assert hub.downloads == ["tiny-q8_0.gguf"]
        hub.stop()


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_stopping_serve_during_an_import_leaves_nothing_half_made(tmp_path, cache, sent):
    # Large enough that quantizing it takes seconds.
    folder = write_checkpoint(tmp_path / "m", dtype="BF16", hidden_size=1024, intermediate_size=4096)
    with running_server("--model", folder, "--precision", "q4_k_m", wait=False) as server:
        while not any(cache.rglob("*.gguf.*.partial")):
            assert server.launcher.poll() is None and not any(cache.rglob("*.gguf")), server.log()
            time.sleep(0.01)
        server.launcher.send_signal(sent)
        server.launcher.wait(30)
        assert "Traceback" not in server.log()
    assert not any(cache.rglob("*.gguf*"))
