"""Safetensors checkpoints with seeded random weights, for the families whose real ones are too large.

The reference values were computed from these very weights, so a change here needs tests/reference/make.py.
"""

import json
import shutil
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np

TOKENIZERS = Path(__file__).parents[1] / "reference" / "tokenizers"
DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}

_SMALL = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "vocab_size": 640, "max_position_embeddings": 512, "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}  # fmt: skip
_LLAMA3_SCALING = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
_GRANITE = {
    "embedding_multiplier": 6.0, "attention_multiplier": 0.4, "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}  # fmt: skip

# Each one's tokenizer, and what its config adds.
KINDS = {
    "llama3": ("llama3", {"model_type": "llama", "rope_theta": 5e3, "rope_scaling": _LLAMA3_SCALING}),
    "llama2": (
        "llama2",
        {"model_type": "llama", "attention_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ),
    "mistral": ("mistral", {"model_type": "mistral", "rope_theta": 1e6, "sliding_window": 256}),
    "nemo": ("tekken", {"model_type": "mistral", "head_dim": 32, "sliding_window": None}),
    "qwen2": ("qwen", {"model_type": "qwen2", "tie_word_embeddings": True, "sliding_window": 64}),
    "qwen3": ("qwen", {"model_type": "qwen3", "head_dim": 32, "rope_parameters": _YARN}),
    "granite": ("qwen", {"model_type": "granite", **_GRANITE}),
    "granitemoe": (
        "qwen",
        {"model_type": "granitemoe", "num_local_experts": 5, "num_experts_per_tok": 2, **_GRANITE},
    ),
}


def write_checkpoint(folder, kind="llama3", *, dtype="F32", shards=1, **changes):
    """`changes` are keys of config.json."""
    tokenizer, particular = KINDS[kind]
    config = _SMALL | particular | changes
    config.setdefault("architectures", [f"{config['model_type'].title().replace('moe', 'Moe')}ForCausalLM"])
    shutil.copytree(TOKENIZERS / tokenizer, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    shapes = llama_shapes(config)
    # Unlike numpy's newer generators, this one gives the same numbers in every release.
    random = np.random.RandomState(0)

    def values(name):
        shape = shapes[name]
        if "norm" in name:
            return random.uniform(0.5, 1.5, shape)
        return random.uniform(-1, 1, shape) * (3 / shape[-1]) ** 0.5

    places = {}
    for number, names in enumerate(np.array_split(list(shapes), shards), 1):
        file = "model.safetensors" if shards == 1 else f"model-{number:05}-of-{shards:05}.safetensors"
        write_safetensors(folder / file, {name: shapes[name] for name in names.tolist()}, values, dtype)
        places |= dict.fromkeys(names.tolist(), file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def write_safetensors(path, shapes, values, dtype="F32"):
    """Asks `values` for one tensor at a time, so the file may be larger than memory."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + prod(shape) * np.dtype(DTYPES[dtype]).itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in shapes:
            file.write(np.asarray(values(name), np.float32).astype(DTYPES[dtype]).tobytes())
    return path


def llama_shapes(config):
    width, inner, words = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    layer = {f"self_attn.{name}_proj.weight": shape for name, shape in attention.items()}
    biased = "qkvo" if config.get("attention_bias") else "qkv" if config["model_type"] == "qwen2" else ""
    layer |= {f"self_attn.{name}_proj.bias": attention[name][:1] for name in biased}
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    if experts := config.get("num_local_experts"):
        layer |= {
            "block_sparse_moe.router.layer.weight": (experts, width),
            "block_sparse_moe.input_linear.weight": (experts, 2 * inner, width),
            "block_sparse_moe.output_linear.weight": (experts, width, inner),
        }
    else:
        mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        layer |= {f"mlp.{name}_proj.weight": shape for name, shape in mlp.items()}
        if config.get("mlp_bias"):
            layer |= {f"mlp.{name}_proj.bias": shape[:1] for name, shape in mlp.items()}
    layer |= {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    shapes = {"model.embed_tokens.weight": (words, width), "model.norm.weight": (width,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes if config["tie_word_embeddings"] else shapes | {"lm_head.weight": (words, width)}
