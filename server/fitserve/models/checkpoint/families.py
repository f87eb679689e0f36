"""What sets each family of checkpoints apart. A new family is a new record in `FAMILIES`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gguf import MODEL_ARCH, GGUFWriter, PoolingType

from fitserve.core.errors import ModelError
from fitserve.models.checkpoint.rotary import describe_rotary, frequency_divisors
from fitserve.models.checkpoint.tensors import ComputedVector, ExpertHalves, ImportedTensor, Tensors

Config = Mapping[str, Any]
CONVERTER = "If llama.cpp runs it, serve a GGUF of it: one from the hub, or from its convert_hf_to_gguf.py."


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    architecture: MODEL_ARCH
    # A tensor that every checkpoint has. What precedes it in its name, such as `bert.`, precedes the others.
    anchor: str
    # The prefix under which the gguf package knows these tensors.
    known_prefix: str = ""
    # Buffers, copies, and heads for other tasks.
    ignored: str
    # Names that the gguf package maps otherwise, or not at all. `{}` stands for a layer's number.
    renamed: Mapping[str, str] = field(default_factory=dict)
    # Config values that llama.cpp has no other way to compute.
    requires: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # Where the language model is one part of the checkpoint.
    text_config: Callable[[Config], Config] = lambda config: config
    describe: Callable[[Config, Tensors, GGUFWriter], None]
    adjust: Callable[[Config, Tensors], None]


def _change(tensors: Tensors, pattern: str, **changes: Any) -> None:
    for name, tensor in tensors.items():
        if isinstance(tensor, ImportedTensor) and re.search(pattern, name):
            tensors[name] = replace(tensor, **changes)


def _head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _describe_decoder(config: Config, tensors: Tensors, writer: GGUFWriter) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    context = describe_rotary(config, writer)
    # llama.cpp runs these families without a window, which is the same until a text outgrows it.
    if config.get("sliding_window") and config.get("use_sliding_window", config["model_type"] == "mistral"):
        context = min(context, config["sliding_window"])
    writer.add_context_length(context)
    if "output.weight" not in tensors and not config.get("tie_word_embeddings"):
        # Without a head it cannot generate. Embedding models are saved so.
        writer.add_pooling_type(PoolingType.LAST)


def _adjust_decoder(config: Config, tensors: Tensors) -> None:
    if config.get("tie_word_embeddings"):
        tensors.pop("output.weight", None)


def _adjust_llama(config: Config, tensors: Tensors) -> None:
    _adjust_decoder(config, tensors)
    _change(tensors, r"\.attn_[qk]\.", interleaved_head_size=_head_size(config))
    if (divisors := frequency_divisors(config, _head_size(config))) is not None:
        tensors["rope_freqs.weight"] = ComputedVector(divisors)


def _describe_granite(config: Config, tensors: Tensors, writer: GGUFWriter) -> None:
    _describe_decoder(config, tensors, writer)
    writer.add_embedding_scale(float(config.get("embedding_multiplier", 1)))
    writer.add_attention_scale(float(config.get("attention_multiplier", 1)))
    writer.add_residual_scale(float(config.get("residual_multiplier", 1)))
    writer.add_logit_scale(float(config.get("logits_scaling", 1)))


def _describe_granite_moe(config: Config, tensors: Tensors, writer: GGUFWriter) -> None:
    _describe_granite(config, tensors, writer)
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])


def _adjust_granite_moe(config: Config, tensors: Tensors) -> None:
    _adjust_llama(config, tensors)
    for name in [name for name in tensors if ".ffn_gate_up_exps." in name]:
        fused = tensors.pop(name)
        assert isinstance(fused, ImportedTensor)
        for half, projection in enumerate(("gate", "up")):
            tensors[name.replace("gate_up", projection)] = ExpertHalves(fused.stored, half)


def _inner_llama(config: Config) -> Config:
    """Such a config leaves out what equals transformers' defaults."""
    defaults = {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }
    outer = {key: config[key] for key in ("tie_word_embeddings", "dtype", "torch_dtype") if key in config}
    inner = {"model_type": "llama", **defaults, **config["text_config"], **outer}
    if inner["model_type"] != "llama":
        raise ModelError(f"This model's language part is a {inner['model_type']!r}, not a Llama. {CONVERTER}")
    return inner


def _describe_gpt2(config: Config, tensors: Tensors, writer: GGUFWriter) -> None:
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(tensors["position_embd.weight"].shape[0])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config.get("layer_norm_epsilon", 1e-5))


def _adjust_gpt2(config: Config, tensors: Tensors) -> None:
    _adjust_decoder({"tie_word_embeddings": True, **config}, tensors)
    _change(tensors, r"\.(attn_qkv|attn_output|ffn_up|ffn_down)\.weight", transposed=True)


def _describe_bert(config: Config, tensors: Tensors, writer: GGUFWriter) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(tensors["position_embd.weight"].shape[0])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_token_type_count(tensors["token_types.weight"].shape[0])
    writer.add_pooling_type(PoolingType.RANK if "cls.output.weight" in tensors else PoolingType.MEAN)


def _adjust_bert(config: Config, tensors: Tensors) -> None:
    """A cross-encoder keeps its head: llama.cpp applies `cls`, tanh and `cls.output` to the first token."""
    if "ForSequenceClassification" not in str(config.get("architectures")):
        for name in [name for name in tensors if name.startswith("cls.")]:
            del tensors[name]
    elif (labels := tensors["cls.output.weight"].shape[0]) != 1:
        raise ModelError(
            f"This BERT classifies into {labels} labels. Only a reranker, with one score, is served."
        )


def _describe_t5(config: Config, tensors: Tensors, writer: GGUFWriter) -> None:
    """From the shapes, because a lone encoder file has no config."""
    buckets, heads = tensors["enc.blk.0.attn_rel_b.weight"].shape
    inner_width, width = tensors["enc.blk.0.attn_q.weight"].shape
    gated = "enc.blk.0.ffn_gate.weight" in tensors
    if (activation := config.get("feed_forward_proj")) not in (None, "gated-gelu" if gated else "relu"):
        raise ModelError(f"llama.cpp cannot run a T5 whose feed_forward_proj is {activation!r}.")
    writer.add_block_count(_count_blocks(tensors, "enc"))
    writer.add_context_length(config.get("n_positions", 512))
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(tensors["enc.blk.0.ffn_up.weight"].shape[0])
    writer.add_head_count(heads)
    writer.add_key_length(inner_width // heads)
    writer.add_value_length(inner_width // heads)
    writer.add_layer_norm_rms_eps(config.get("layer_norm_epsilon", 1e-6))
    writer.add_relative_attn_buckets_count(buckets)
    if decoder_blocks := _count_blocks(tensors, "dec"):
        writer.add_decoder_block_count(decoder_blocks)
        writer.add_decoder_start_token_id(config.get("decoder_start_token_id") or 0)


def _count_blocks(tensors: Tensors, stack: str) -> int:
    return len({name.split(".")[2] for name in tensors if name.startswith(f"{stack}.blk.")})


def _adjust_t5(config: Config, tensors: Tensors) -> None:
    # T5 v1.0 scales the decoder's output before its tied head. llama.cpp does not, so the last norm does.
    tied = config.get("tie_word_embeddings", True) if config else "enc.blk.0.ffn_gate.weight" not in tensors
    if config.get("scale_decoder_outputs", tied):
        _change(tensors, r"^dec\.output_norm\.", scale=tensors["token_embd.weight"].shape[1] ** -0.5)


_LLAMA = ModelFamily(
    architecture=MODEL_ARCH.LLAMA,
    anchor="embed_tokens.weight",
    known_prefix="model.",
    ignored=r"rotary_emb\.inv_freq",
    requires={"hidden_act": ("silu",), "is_causal": (True,)},
    describe=_describe_decoder,
    adjust=_adjust_llama,
)
# Its projector is imported apart.
_IDEFICS3 = replace(
    _LLAMA, ignored=rf"{_LLAMA.ignored}|(^|\.)(vision_model|connector)\.", text_config=_inner_llama
)
T5 = ModelFamily(
    architecture=MODEL_ARCH.T5,
    anchor="encoder.block.0.layer.0.SelfAttention.q.weight",
    ignored=r"decoder\.embed_tokens|EncDecAttention\.relative_attention_bias|^(scaled_fp8|spiece_model)$",
    renamed={"encoder.embed_tokens": "token_embd"},
    requires={"relative_attention_max_distance": (128,)},
    describe=_describe_t5,
    adjust=_adjust_t5,
)
T5_ENCODER = replace(T5, architecture=MODEL_ARCH.T5ENCODER, ignored=rf"{T5.ignored}|^decoder\.|^lm_head\.")

# By the config's `model_type`.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": replace(_LLAMA, architecture=MODEL_ARCH.QWEN2, adjust=_adjust_decoder),
    "qwen3": replace(
        _LLAMA, architecture=MODEL_ARCH.QWEN3, renamed={"score": "cls.output"}, adjust=_adjust_decoder
    ),
    "granite": replace(_LLAMA, architecture=MODEL_ARCH.GRANITE, describe=_describe_granite),
    "granitemoe": replace(
        _LLAMA,
        architecture=MODEL_ARCH.GRANITE_MOE,
        renamed={"layers.{}.block_sparse_moe.input_linear": "blk.{}.ffn_gate_up_exps"},
        describe=_describe_granite_moe,
        adjust=_adjust_granite_moe,
    ),
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "gpt2": ModelFamily(
        architecture=MODEL_ARCH.GPT2,
        anchor="wte.weight",
        known_prefix="transformer.",
        ignored=r"\.attn\.(masked_)?bias$",
        requires={
            "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
        },
        describe=_describe_gpt2,
        adjust=_adjust_gpt2,
    ),
    "bert": ModelFamily(
        architecture=MODEL_ARCH.BERT,
        anchor="embeddings.word_embeddings.weight",
        ignored=r"(position|token_type)_ids$|^(cls|qa_outputs)\.",
        renamed={"pooler.dense": "cls", "classifier": "cls.output"},
        requires={"hidden_act": ("gelu", "gelu_new"), "position_embedding_type": ("absolute",)},
        describe=_describe_bert,
        adjust=_adjust_bert,
    ),
    "t5": T5,
}
