"""One model, and the precisions at which it can be served. Everything here can be pickled."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class Target:
    """What will compute, as far as it decides the number format."""

    gpu: bool = False
    # The CPU has bf16 instructions (AVX512-BF16, AMX or Arm's BF16).
    cpu_bf16: bool = False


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


class Source(Protocol):
    """The methods may call llama.cpp, so they belong in the probe process. They raise `ModelError`."""

    def candidates(self, target: Target) -> Iterator[Candidate]:
        """What the options allow, best first and at least one. Stop at the first that fits."""

    def alternatives(self) -> Iterator[Candidate]:
        """Every precision that `--precision` could ask for, largest first."""

    def header(self, candidate: Candidate) -> Path:
        """A GGUF to dry-run: the real one if it exists, else its header with a hole for the weights."""

    def build(self, candidate: Candidate, threads: int) -> Path:
        """Download and convert what is missing, with progress bars on stderr.

        Tensors pass through a few rows at a time, so this takes less memory than serving the result.
        """
