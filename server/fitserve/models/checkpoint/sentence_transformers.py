"""What a sentence-transformers checkpoint says beyond its transformer: pooling, prompts and length."""

import re

from gguf import GGUFWriter, PoolingType

from fitserve.core.errors import ModelError
from fitserve.models.checkpoint.families import Config
from fitserve.models.files import Subfolder

_CONFIG = "config_sentence_transformers.json"
_POOLINGS = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
# The names under which `encode_query` and `encode_document` look for their prompt, in order.
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


def describe_modules(label: str, folder: Subfolder, writer: GGUFWriter) -> None:
    for kind in map(_kind, folder.json("modules.json")):
        if kind not in ("Transformer", "Pooling", "Normalize", "LogitScore"):
            raise ModelError(f"{label} ends in a {kind} module, without which its vectors would be wrong.")
    if (pooling := module_config(folder, "Pooling")) is not None:
        writer.kv_data[0].pop(f"{writer.arch}.pooling_type", None)
        writer.add_pooling_type(_pooling(label, pooling))
    _describe_prompts(folder, writer)
    if length := _max_seq_length(folder):
        writer.add_uint32("fitserve.max_seq_length", length)


def module_config(folder: Subfolder, kind: str) -> Config | None:
    """None for a checkpoint without such a module."""
    for module in folder.json("modules.json"):
        if _kind(module) == kind:
            return dict(Subfolder(folder.files, f"{folder.prefix}{module['path']}/").json("config.json"))
    return None


def default_prompt(folder: Subfolder) -> str | None:
    config = folder.json(_CONFIG)
    return (config.get("prompts") or {}).get(config.get("default_prompt_name"))


def _kind(module: Config) -> str:
    return str(module["type"].rpartition(".")[2])


def _max_seq_length(folder: Subfolder) -> int | None:
    if "sentence_bert_config.json" not in folder:
        return None
    length = folder.json("sentence_bert_config.json").get("max_seq_length")
    # Without one of its own it takes the tokenizer's, where 1e30 means no limit.
    length = length or folder.json("tokenizer_config.json").get("model_max_length")
    return int(length) if length and 0 < length < 2**32 else None


def _pooling(label: str, config: Config) -> PoolingType:
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True and "mode" in key]
    modes = config.get("pooling_mode") or [re.sub(r"_tokens?$", "", flag) for flag in flags] or "mean"
    mode = modes if isinstance(modes, str) else "+".join(modes)
    if mode not in _POOLINGS:
        raise ModelError(f"{label} pools by {mode}; only {', '.join(_POOLINGS)} are served.")
    return _POOLINGS[mode]


def _describe_prompts(folder: Subfolder, writer: GGUFWriter) -> None:
    prompts = folder.json(_CONFIG).get("prompts") or {}
    for role, names in _PROMPT_NAMES.items():
        own = [prompts[name] for name in names if name in prompts]
        if prompt := next(filter(None, own or [default_prompt(folder)]), None):
            writer.add_string(f"fitserve.prompt.{role}", str(prompt))
