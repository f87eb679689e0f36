"""A models.yaml whose two models each fit its RAM, but not both at once."""

import json
from pathlib import Path

import fitserve
from tests.support.generated_models import tiny_model


def models_that_take_turns(folder: Path) -> Path:
    """`chat` and `embed`, of about 40 MB each."""
    pins = {"ctx_size": 512, "batch_size": 512, "ubatch_size": 512, "parallel": 2, "cache_ram": 0}
    pins["request_ram"] = "16MiB"
    models = {
        "chat": str(tiny_model(folder, layers=4, feed_forward=4096, vocabulary=16_000)),
        "embed": str(tiny_model(folder, "encoder", layers=9, feed_forward=4096)),
    }
    memories = [fitserve.plan(path, calibrate=False, **pins).memory for path in models.values()]
    own = [memory.host.total - memory.processes - memory.host.requests for memory in memories]
    ram = max(memory.host.total for memory in memories) + min(own) // 4
    config = folder / "models.yaml"
    config.write_text(json.dumps({"ram": ram, "calibrate": False, **pins, "models": models}))
    return config
