"""A server with a tiny model for each kind of cache. Each has an adapter, a projector and a disk cache."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support.adapters import write_adapter
from tests.support.generated_models import tiny_model
from tests.support.generated_models.projectors import tiny_projector
from tests.support.server import Server, own_cache, running_server

# Small enough that requests evict and preempt each other, and that long prompts come back from the disk.
CONTEXT, PROMPT_CACHE = 512, "384KiB"


class Subject(NamedTuple):
    kind: str
    shape: dict
    projector: str = "qwen2vl_merger"
    # Small, so that prompts take several chunks. Gemma 3 reads an image at once, and needs more.
    ubatch: int = 64

    @property
    def has_heads(self) -> bool:
        """Otherwise a separate model drafts."""
        return "next_token_heads" in self.shape


SUBJECTS = {
    "dense": Subject("dense", {"layers": 2}),
    "window": Subject("sliding", {"layers": 2}, "gemma3", 256),
    "latent": Subject("latent", {"layers": 3, "next_token_heads": 1}),
    # llama.cpp cannot roll Mamba's state back, so all its drafts go back to a checkpoint.
    "recurrent": Subject("recurrent", {}),
    # These two roll short drafts back, and use a checkpoint for long ones.
    "hybrid-heads": Subject("delta", {"next_token_heads": 1}),
    "hybrid-drafted": Subject("hybrid", {"architecture": "lfm2", "layers": 2, "kv_heads": (0, 2)}),
}
EMBEDDER = "embed"
# The environment for a server that drafts wherever it can.
EAGER_DRAFTS = {"PYTHONPATH": str(Path(__file__).with_name("eager_drafts"))}
# A model whose plan is not repeatable differs by its rounding, which these keep small.
_LEAST_ROUNDING = {"cache_type_k": "f32", "cache_type_v": "f32", "flash_attn": "off"}


@contextmanager
def soak_server(folder: Path, *, is_exact: bool = True) -> Iterator[Server]:
    drafter = tiny_model(folder, layers=1, seed=1)
    models: dict[str, dict] = {EMBEDDER: {"model": str(tiny_model(folder, "encoder", layers=1))}}
    for name, subject in SUBJECTS.items():
        path = tiny_model(folder, subject.kind, **subject.shape)
        models[name] = {
            "model": str(path),
            "lora": str(write_adapter(folder / f"{name}-adapter.gguf", path)),
            "mmproj": str(tiny_projector(folder / f"{name}-projector.gguf", subject.projector)),
            "image_max_tokens": 32,
            "ctx_size": CONTEXT,
            "parallel": 8,
            "ubatch_size": subject.ubatch,
            "cache_ram": PROMPT_CACHE,
            "cache_disk": "256MiB",
            **({} if subject.has_heads else {"model_draft": str(drafter)}),
            **({} if is_exact else _LEAST_ROUNDING),
        }
    config = folder / "models.yaml"
    config.write_text(json.dumps({"models": models}))
    (folder / "cache").mkdir()
    env = own_cache(folder / "cache") | EAGER_DRAFTS
    with running_server("--config", config, "--no-calibrate", "-t", 1, "-tb", 1, env=env) as server:
        yield server
