"""What a sentence-transformers checkpoint says beyond its transformer: pooling, prompts and length."""

import re

from gguf import GGUFWriter, PoolingType

from fitserve.core.errors import ModelError
from fitserve.models.checkpoint.families import Config
from fitserve.models.files import Subfolder

_POOLINGS = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
# The names under which `encode_query` and `encode_document` look for their prompt, in order.
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


def describe_modules(label: str, folder: Subfolder, writer: GGUFWriter) -> None:
    for module in folder.json("modules.json"):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            config = Subfolder(folder.files, f"{folder.prefix}{module['path']}/").json("config.json")
            writer.kv_data[0].pop(f"{writer.arch}.pooling_type", None)
            writer.add_pooling_type(_pooling(label, config))
        elif kind not in ("Transformer", "Normalize"):
            raise ModelError(f"{label} ends in a {kind} module, without which its vectors would be wrong.")
    _describe_prompts(folder.json("config_sentence_transformers.json"), writer)
    if length := folder.json("sentence_bert_config.json").get("max_seq_length"):
        writer.add_uint32("fitserve.max_seq_length", int(length))


def _pooling(label: str, config: Config) -> PoolingType:
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True and "mode" in key]
    modes = config.get("pooling_mode") or [re.sub(r"_tokens?$", "", flag) for flag in flags] or "mean"
    mode = modes if isinstance(modes, str) else "+".join(modes)
    if mode not in _POOLINGS:
        raise ModelError(f"{label} pools by {mode}; only {', '.join(_POOLINGS)} are served.")
    return _POOLINGS[mode]


def _describe_prompts(config: Config, writer: GGUFWriter) -> None:
    prompts = config.get("prompts") or {}
    for role, names in _PROMPT_NAMES.items():
        own = [prompts[name] for name in names if name in prompts]
        if prompt := next(filter(None, own or [prompts.get(config.get("default_prompt_name"))]), None):
            writer.add_string(f"fitserve.prompt.{role}", str(prompt))
