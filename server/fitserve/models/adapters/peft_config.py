"""What adapter_config.json says about the arithmetic of an adapter."""

import math
import re
from collections.abc import Mapping
from typing import Any

from fitserve.core.errors import ModelError
from fitserve.llama.adapter_header import ACTIVATED

MERGE = "Merge it into its base model."
# With any of these, the result is not the base's product plus that of the two matrices.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal matrices",
    "arrow_config": "Arrow's routing",
    "layer_replication": "repeated layers",
    "target_parameters": "target_parameters",
}
# These take the adapter's first values out of the base's weights.
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class PeftConfig:
    """Raises `ModelError` for what llama.cpp would compute otherwise than PEFT."""

    def __init__(self, label: str, config: Mapping[str, Any]) -> None:
        if (kind := config.get("peft_type", "LORA")) != "LORA":
            raise ModelError(f"The adapter {label} is of the kind {kind}, and only LoRA is served. {MERGE}")
        if config.get("alora_invocation_tokens"):
            raise ModelError(f"The adapter {label} {ACTIVATED}.")
        for key, variant in _VARIANTS.items():
            if config.get(key):
                raise ModelError(f"The adapter {label} uses {variant}, which llama.cpp lacks. {MERGE}")
        if str(start := config.get("init_lora_weights")).startswith(_CHANGE_THE_BASE):
            raise ModelError(f"The adapter {label} was trained on a base that {start} had changed. {MERGE}")
        self.alpha = float(config["lora_alpha"])
        self._alphas = {key: float(alpha) for key, alpha in (config.get("alpha_pattern") or {}).items()}
        self._is_stabilized = bool(config.get("use_rslora"))

    def scale(self, module: str, rank: int) -> float:
        """A key of `alpha_pattern` is a regular expression for the end of a module's name."""
        own = (alpha for key, alpha in self._alphas.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(own, self.alpha) / (math.sqrt(rank) if self._is_stabilized else rank)
