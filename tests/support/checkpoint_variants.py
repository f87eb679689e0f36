"""Tiny checkpoints and adapters that each differ from a plain one in one option.

The reference values were computed from these very files, so a change needs tests/reference/make_variants.py.
"""

import json
import string

import numpy as np

from tests.support.adapters import decoder_modules, write_peft
from tests.support.checkpoints import write_checkpoint, write_safetensors
from tests.support.vision_checkpoint import write_vision_checkpoint

TOKENS = [(37 * place + 11) % 600 for place in range(40)]
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

# A kind of `write_checkpoint`, and what changes in its config.json once the weights are written.
DECODERS = {
    "tied, with another head": ("llama3", {"tie_word_embeddings": True}),
    "tied experts, with another head": ("granitemoe", {"tie_word_embeddings": True}),
    "rms_norm_eps": ("llama3", {"rms_norm_eps": 0.01}),
    "swish": ("llama3", {"hidden_act": "swish"}),
    "pretraining_tp": ("llama3", {"pretraining_tp": 2}),
    "theta beside rope_parameters": (
        "qwen3",
        {"rope_theta": 50.0, "rope_parameters": {"rope_type": "default"}},
    ),
    "dynamic": ("llama3", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
    "yarn": ("llama3", {"rope_scaling": _YARN}),
    "attention_factor": ("llama3", {"rope_scaling": _YARN | {"attention_factor": 1.6}}),
    "yarn's length at the top": ("llama3", {"rope_scaling": _YARN, "original_max_position_embeddings": 128}),
    "llama3's length by default": ("llama3", {"rope_scaling": _LLAMA3}),
    "a window in use": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
    "num_experts_per_tok": ("granitemoe", {"num_experts_per_tok": 3}),
    "attention_multiplier": ("granite", {"attention_multiplier": 1.0}),
    "mlp_bias": ("llama3", {}),
}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def update_json(path, changes):
    write_json(path, (json.loads(path.read_bytes()) if path.exists() else {}) | changes)


def write_decoder(folder, name):
    kind, changes = DECODERS[name]
    write_checkpoint(folder, kind, **{"mlp_bias": True} if name == "mlp_bias" else {})
    update_json(folder / "config.json", changes)
    return folder


def write_bert(folder, architecture="BertModel", labels=1):
    """It keeps case, and has a token for each letter."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *string.ascii_letters]
    words += [f"##{letter}" for letter in string.ascii_letters]
    width, inner, positions = 32, 64, 64
    config = {
        "model_type": "bert", "architectures": [architecture], "hidden_size": width,
        "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": positions,
        "intermediate_size": inner, "vocab_size": len(words),
    }  # fmt: skip
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer", "do_lower_case": False})
    (folder / "vocab.txt").write_text("\n".join(words) + "\n")
    layer = {
        f"attention.{name}": (width, width)
        for name in ("self.query", "self.key", "self.value", "output.dense")
    }
    layer |= {"intermediate.dense": (inner, width), "output.dense": (width, inner)}
    layer |= {"attention.output.LayerNorm": (width,), "output.LayerNorm": (width,)}
    biased = {f"bert.encoder.layer.{at}.{name}": shape for at in range(2) for name, shape in layer.items()}
    biased |= {"bert.embeddings.LayerNorm": (width,), "bert.pooler.dense": (width, width)}
    if "Classification" in architecture:
        biased["classifier"] = (labels, width)
        config["num_labels"] = labels
    tables = {"word": len(words), "position": positions, "token_type": 2}
    shapes = {f"bert.embeddings.{name}_embeddings.weight": (rows, width) for name, rows in tables.items()}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.RandomState(2)

    def values(name):
        if "LayerNorm.weight" in name:
            return random.uniform(0.5, 1.5, shapes[name])
        return random.uniform(-1, 1, shapes[name]) * (
            0.02 if "bias" in name else (3 / shapes[name][-1]) ** 0.5
        )

    write_json(folder / "config.json", config)
    write_safetensors(folder / "model.safetensors", shapes, values)
    return folder


def with_modules(folder, kinds=("Pooling", "Normalize"), *, pooling=(), **files):
    """`files` are `model`, `transformer` and `tokenizer`, each with keys of that config."""
    paths = ["", *(f"{place}_{kind}" for place, kind in enumerate(kinds, 1))]
    modules = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for place, (path, kind) in enumerate(zip(paths, ["Transformer", *kinds], strict=True))
    ]
    write_json(folder / "modules.json", modules)
    if "Pooling" in kinds:
        width = json.loads((folder / "config.json").read_bytes())["hidden_size"]
        write_json(
            folder / paths[1 + kinds.index("Pooling")] / "config.json",
            {"word_embedding_dimension": width, **dict(pooling)},
        )
    names = {
        "model": "config_sentence_transformers.json",
        "transformer": "sentence_bert_config.json",
        "older_transformer": "sentence_roberta_config.json",
        "tokenizer": "tokenizer_config.json",
    }
    for role, content in files.items():
        update_json(folder / names[role], content)
    return folder


# The last is longer than the BERT can read.
TEXTS = ["Red Fox", "The Quick brown fox jumps over the dog", "Sphinx of black quartz, judge my vow. " * 4]
_PROMPTS = {"prompts": {"query": "Ask: ", "document": "Text: ", "sts": "Same as "}}
_DEFAULT = _PROMPTS | {"default_prompt_name": "sts"}
_LAST = {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}

# The arguments of `with_modules`.
EMBEDDERS = {
    "plain": {},
    "max_seq_length": {"transformer": {"max_seq_length": 16}},
    "older_file": {"older_transformer": {"max_seq_length": 12}},
    "model_max_length": {"tokenizer": {"model_max_length": 20}},
    "do_lower_case": {"transformer": {"do_lower_case": True}, "model": _DEFAULT},
    "prompts": {"model": _PROMPTS},
    "default_prompt_name": {"model": {"prompts": {"sts": "Same as "}, "default_prompt_name": "sts"}},
    "marker_in_prompt": {"model": {"prompts": {"sts": "Is [MASK] a [SEP] b "}, "default_prompt_name": "sts"}},
    "include_prompt": {"model": _DEFAULT, "pooling": {"include_prompt": False}},
    "cls_after_prompt": {"model": _DEFAULT, "pooling": {"pooling_mode": "cls", "include_prompt": False}},
    "lasttoken": {"pooling": _LAST},
    "mean_sqrt_len": {"pooling": {"pooling_mode_mean_sqrt_len_tokens": True}},
    "truncate_dim": {"model": {"truncate_dim": 8}, "kinds": ["Pooling"]},
    "dot": {"model": {"similarity_fn_name": "dot"}, "kinds": ["Pooling"]},
    "unused_head": {},
    "decoder": {"model": _DEFAULT, "pooling": _LAST, "transformer": {"max_seq_length": 24}},
}
_CROSS_ENCODER = {"model_type": "CrossEncoder"}
RERANKERS = {
    "ranks_plain": None,
    "ranks_max_seq_length": {"model": _CROSS_ENCODER, "transformer": {"max_seq_length": 24}},
    "ranks_default_prompt": {"model": _CROSS_ENCODER | _DEFAULT},
}


def write_embedder(folder, name):
    if name == "decoder":
        write_checkpoint(folder, "qwen3")
    else:
        write_bert(folder, "BertForTokenClassification" if name == "unused_head" else "BertModel", 3)
    return with_modules(folder, **EMBEDDERS[name])


def write_reranker(folder, name):
    write_bert(folder, "BertForSequenceClassification")
    if files := RERANKERS[name]:
        with_modules(folder, [], **files)
        update_json(folder / "sentence_bert_config.json", {"transformer_task": "sequence-classification"})
    return folder


_MODULES = decoder_modules(2, 64, 96, 64, 32)
_ATTENTION = {name: shape for name, shape in _MODULES.items() if "attn" in name}
_SECOND = {name: shape for name, shape in _ATTENTION.items() if ".1." in name}
_TEXT_MODEL = {name.replace("model.", "model.text_model."): shape for name, shape in _MODULES.items()}
_NAMES = ["q_proj", "k_proj", "v_proj", "o_proj"]
# The base's kind, the modules, and keys of adapter_config.json.
ADAPTERS = {
    "granite": ("granite", _MODULES, {}),
    "granitemoe": ("granitemoe", _ATTENTION, {}),
    "text_model": ("vision", _TEXT_MODEL, {}),
    "a pattern": ("llama3", _ATTENTION, {"target_modules": r".*\.[qkvo]_proj"}),
    "layers_to_transform": ("llama3", _SECOND, {"target_modules": _NAMES, "layers_to_transform": [1]}),
    "exclude_modules": ("llama3", _SECOND, {"target_modules": _NAMES, "exclude_modules": r".*\.0\..*"}),
    "bias, where the base has none": ("llama3", _MODULES, {"bias": "lora_only"}),
    "gaussian": ("llama3", _MODULES, {"init_lora_weights": "gaussian", "lora_dropout": 0.5}),
}  # fmt: skip


def write_adapted(folder, name):
    """The base's folder, and the adapter's."""
    kind, modules, config = ADAPTERS[name]
    base = (
        write_vision_checkpoint(folder / "base")
        if kind == "vision"
        else write_checkpoint(folder / "base", kind)
    )
    return base, write_peft(folder / "adapter", modules, **config)
