"""What the planner asks of a model's source, and what it is offered."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# A task's label, and how much of it is done, from 0 to 1.
Progress = Callable[[str, float], None]


@dataclass(frozen=True)
class Target:
    """What will compute, as far as it decides the number format."""

    gpu: bool = False
    # The CPU has AVX512-BF16, the only bf16 instructions of x86 and Arm that ggml uses.
    cpu_bf16: bool = False
    # RAM and VRAM budgets together. Larger weights are not worth a dry run.
    memory: int | None = None
    # Every GPU multiplies bf16 about as fast as f16.
    gpu_bf16: bool = True
    # fitserve's CPU kernels, not llama.cpp's, multiply f16 weights.
    own_kernels: bool = True

    @property
    def runs_bf16(self) -> bool:
        return self.gpu_bf16 if self.gpu else self.cpu_bf16


@dataclass(frozen=True)
class Candidate:
    # Lower case: a value of --precision, or the quantization of an existing file, such as `iq4_xs`.
    precision: str
    # Bytes of the GGUF.
    size: int
    # One sentence for the plan, true if the candidates before this one did not fit.
    reason: str
    # The GGUF, or its first shard, if nothing is left to download or convert.
    path: Path | None = None
    # Changes with the files that it is made from, so what is known of it can be cached before it is built.
    fingerprint: str = ""
