"""One real server, with adapters as the names of models."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.support.adapters import decoder_modules, write_adapter, write_peft
from tests.support.server import own_cache, running_server

MODELS = """
models:
  base: {{model: {model}, ctx_size: 512}}
  first: {{model: base, lora: first.gguf}}
  both: {{model: first, lora: "second.gguf:0.5"}}
"""


@pytest.mark.filterwarnings("ignore:deprecated")
def test_adapters_share_their_base_and_come_and_go_with_the_file(tmp_path, tiny_chat):
    for seed, name in enumerate(("first", "second")):
        write_adapter(tmp_path / f"{name}.gguf", tiny_chat, seed=seed)
    write_peft(tmp_path / "peft", decoder_modules(4, 128, 128, 128, 64))
    write_peft(tmp_path / "foreign", decoder_modules(4, 64, 128, 128, 64))
    path, models = tmp_path / "models.yaml", MODELS.format(model=tiny_chat)
    path.write_text(models)
    with (
        running_server(
            "--config", path, "--no-calibrate", "-t", 1, "--api-key", "k", env=own_cache(tmp_path)
        ) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="k", max_retries=0) as client,
        httpx.Client(base_url=server.url, headers={"x-api-key": "k"}) as http,
    ):

        def complete(model, **more):
            asked = {"prompt": "Once upon a time", "max_tokens": 24, "temperature": 0, "logprobs": 0}
            return client.completions.create(model=model, **asked, extra_body={"ignore_eos": True} | more)

        def logprobs(model, **more):
            return complete(model, **more).choices[0].logprobs.token_logprobs

        def save(text, awaited):
            start, deadline = len(server.log()), time.monotonic() + 60
            path.write_text(text)
            while awaited not in server.log()[start:]:
                assert time.monotonic() < deadline, server.log()
                time.sleep(0.05)

        names = [each.id for each in client.models.list()]
        assert names == ["base", "first", "both"]
        alone = {name: logprobs(name) for name in names}
        assert len({values[0] for values in alone.values()}) == 3
        with ThreadPoolExecutor(9) as pool:
            for name, values in zip(names * 3, pool.map(logprobs, names * 3), strict=True):
                assert values == alone[name]

        listed = http.get("/lora-adapters", params={"model": "both"}).json()
        assert [(each["id"], each["scale"]) for each in listed] == [(0, 1), (1, 0.5)]
        assert http.get("/lora-adapters").json() == []
        assert httpx.get(f"{server.url}/lora-adapters").status_code == 401
        assert logprobs("both", lora=[{"id": 0, "scale": 1}]) == alone["first"]
        assert logprobs("first", lora=[{"id": 0, "scale": 0}]) == alone["base"]
        with pytest.raises(openai.BadRequestError, match="has no adapter 1"):
            complete("first", lora=[{"id": 1, "scale": 1}])
        [memory] = http.get("/stats").json()["memory"]
        assert (
            memory["total"] == http.get("/plan", params={"model": "both"}).json()["memory"]["host"]["total"]
        )

        save(models + "  other: {model: base, lora: foreign}\n", "is for another base than")
        save(models.replace("both", "new").replace("second.gguf", "peft"), "removed both; added new")
        assert logprobs("new")[0] not in [values[0] for values in alone.values()]
        with pytest.raises(openai.NotFoundError):
            complete("both")
        # Weights that had been loaded again would have an empty cache.
        assert complete("base").usage.prompt_tokens_details.cached_tokens > 0
