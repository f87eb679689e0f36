"""One model, and the precisions at which it can be served. Everything here can be pickled."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

# A task's label, and how much of it is done, from 0 to 1.
Progress = Callable[[str, float], None]


@dataclass(frozen=True)
class Target:
    """What will compute, as far as it decides the number format."""

    gpu: bool = False
    # The CPU has bf16 instructions (AVX512-BF16, AMX or Arm's BF16).
    cpu_bf16: bool = False
    # RAM and VRAM budgets together. Larger weights are not worth a dry run.
    memory: int | None = None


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


class Source(Protocol):
    """The methods may call llama.cpp, so they belong in the probe process. They raise `ModelError`."""

    def candidates(self, target: Target) -> Iterator[Candidate]:
        """What the options allow, best first and at least one. Stop at the first that fits."""

    def alternatives(self) -> Iterator[Candidate]:
        """Every precision that `--precision` could ask for, largest first."""

    def header(self, candidate: Candidate, folder: Path) -> Path:
        """A GGUF to dry-run: the real one if it exists, else its header with a hole for the weights.

        The latter is written under `folder`, which the caller removes.
        """

    def build(self, candidate: Candidate, threads: int, progress: Progress | None = None) -> Path:
        """Download and convert what is missing. A download draws its own bar on stderr.

        Tensors pass through a few rows at a time, so this takes less memory than serving the result.
        """
