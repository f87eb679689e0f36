"""Rotary positions and their scaling, as transformers 4 and 5 write them in a config."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from fitserve.core.errors import ModelError

# llama.cpp derives YaRN's attention factor itself.
_UNSUPPORTED_YARN = ("attention_factor", "mscale", "mscale_all_dim")


def _parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base = (config.get("rope_parameters") or config).get("rope_theta", 10_000)
    return {"rope_theta": base, "rope_type": given.get("type", "default"), **given}


def describe_rotary(config: Mapping[str, Any], writer: GGUFWriter) -> int:
    """Returns the length that the model can be served at."""
    rope, context = _parameters(config), config["max_position_embeddings"]
    kind = rope["rope_type"]
    writer.add_rope_freq_base(rope["rope_theta"])
    if kind == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif kind == "yarn" and not any(map(rope.get, _UNSUPPORTED_YARN)):
        original = rope.get("original_max_position_embeddings") or context
        writer.add_rope_scaling_type(RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(original)
        writer.add_rope_scaling_yarn_beta_fast(rope.get("beta_fast") or 32)
        writer.add_rope_scaling_yarn_beta_slow(rope.get("beta_slow") or 1)
        context = max(context, original * rope["factor"])
    # Dynamic scaling starts only past the trained length, and Llama 3's is a tensor.
    elif kind not in ("default", "dynamic") and not (kind == "llama3" and writer.arch == "llama"):
        raise ModelError(f"The checkpoint's rotary scaling ({kind}) cannot be imported.")
    return int(context)


def frequency_divisors(config: Mapping[str, Any], head_size: int) -> NDArray[np.float32] | None:
    """Llama 3.1 slows its low frequencies by `factor`, keeps its high ones, and blends those between."""
    rope = _parameters(config)
    if rope["rope_type"] != "llama3":
        return None
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)
