"""What a user may ask of one model or of the machine. None leaves the choice to the planner."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ByteSize, ConfigDict, NonNegativeInt, PositiveInt

from fitserve.core.plan import KvType, Pooling, SplitMode

Precision = Literal["auto", "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "mxfp4"]


class ModelOptions(BaseModel):
    """One entry of models.yaml; each field is also a flag."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str
    precision: Precision = "auto"
    tokenizer: str | None = None
    ctx_size: PositiveInt | None = None
    gpu_layers: NonNegativeInt | Literal["auto", "all"] = "auto"
    threads: PositiveInt | None = None
    threads_batch: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    ubatch_size: PositiveInt | None = None
    parallel: PositiveInt | None = None
    cont_batching: bool = True
    cpu_moe: bool = False
    n_cpu_moe: NonNegativeInt | None = None
    tensor_split: tuple[float, ...] | None = None
    split_mode: SplitMode | None = None
    flash_attn: Literal["on", "off", "auto"] = "auto"
    cache_type_k: KvType | None = None
    cache_type_v: KvType | None = None
    cache_ram: ByteSize | None = None
    page_from_disk: bool = False
    pooling: Pooling | None = None
    truncate: bool = False
    chat_template: Path | None = None
    speculate: bool = True
    target_gap_ms: PositiveInt | None = None


class RpcWorker(BaseModel):
    model_config = ConfigDict(frozen=True)

    endpoint: str
    budget: ByteSize | None = None


class MachineOptions(BaseModel):
    """Shared by all the models of one server."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    ram: ByteSize | None = None
    vram: tuple[ByteSize, ...] | None = None
    rpc: tuple[RpcWorker, ...] = ()
    calibrate: bool = True
