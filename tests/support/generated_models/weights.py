"""Which type each tensor takes at a precision, and random bytes that are valid in that type."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
from gguf import GGML_QUANT_SIZES, LlamaFileType, quants
from gguf import GGMLQuantizationType as Type

from fitserve.llama.bindings.ggml import ggml
from tests.support.generated_models.shapes import Shape
from tests.support.generated_models.tensors import Tensor

PRECISIONS = {
    "f32": (LlamaFileType.ALL_F32, Type.F32),
    "f16": (LlamaFileType.MOSTLY_F16, Type.F16),
    "bf16": (LlamaFileType.MOSTLY_BF16, Type.BF16),
    "q8_0": (LlamaFileType.MOSTLY_Q8_0, Type.Q8_0),
    "q4_0": (LlamaFileType.MOSTLY_Q4_0, Type.Q4_0),
    "q4_k_m": (LlamaFileType.MOSTLY_Q4_K_M, Type.Q4_K),
}
# For rows that are not a whole number of blocks.
_FALLBACKS = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}
_QUANT_BITS = {Type.Q4_0: 4, Type.Q4_K: 4, Type.Q5_0: 5, Type.Q6_K: 6, Type.Q8_0: 8}
# A large tensor repeats this many blocks. A prime above every vocabulary's size keeps its rows distinct.
_FRESH_BLOCKS = 262_147
_POOL_VALUES = 2**17


@dataclass(frozen=True)
class TypeMix:
    """The types of a file whose quantizer chose them tensor by tensor."""

    file_type: LlamaFileType
    gate_and_up: Type
    down: Type
    rest: Type

    def type_of(self, tensor: Tensor, shape: Shape) -> Type:
        suffix = "_exps" if shape.experts else ""
        role = tensor.name.split(".")[-2]
        if role in (f"ffn_gate{suffix}", f"ffn_up{suffix}"):
            return self.gate_and_up
        return self.down if role == f"ffn_down{suffix}" else self.rest


def file_type(precision: str | TypeMix) -> LlamaFileType:
    return precision.file_type if isinstance(precision, TypeMix) else PRECISIONS[precision][0]


def tensor_type(tensor: Tensor, shape: Shape, precision: str | TypeMix) -> Type:
    """Follows the quantizer's mix, so that a file has the size and speed of a published one."""
    if not tensor.quantizable:
        return Type.F32
    if isinstance(precision, TypeMix):
        return precision.type_of(tensor, shape)
    chosen = PRECISIONS[precision][1]
    head = "token_embd.weight" if shape.tied_output else "output.weight"
    if (chosen == Type.Q4_K and _is_sensitive(tensor, shape)) or (
        chosen in (Type.Q4_K, Type.Q4_0) and tensor.name == head
    ):
        chosen = Type.Q6_K
    while tensor.dimensions[0] % GGML_QUANT_SIZES[chosen][0]:
        chosen = _FALLBACKS.get(chosen, Type.F16)
    return chosen


def _is_sensitive(tensor: Tensor, shape: Shape) -> bool:
    """The values and down projections of the outer eighths of the layers, and of every third between."""
    if tensor.layer is None or not (".attn_v." in tensor.name or ".ffn_down" in tensor.name):
        return False
    first, last = shape.layers // 8, 7 * shape.layers // 8
    return not first <= tensor.layer < last or (tensor.layer - first) % 3 == 2


def byte_size(tensor: Tensor, kind: Type) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    return prod(tensor.dimensions) // block_values * block_bytes


def random_data(tensor: Tensor, kind: Type, rng: np.random.Generator, pooled: bool) -> Iterator[memoryview]:
    """With `pooled`, the blocks are drawn from a few that ggml quantized, which works for every type."""
    size = byte_size(tensor, kind)
    blocks = min(size // GGML_QUANT_SIZES[kind][1], _FRESH_BLOCKS)
    if pooled and GGML_QUANT_SIZES[kind][0] > 1:
        pool = _quantized_pool(kind, tensor.spread)
        fresh = pool[rng.integers(len(pool), size=blocks)]
    elif kind in _QUANT_BITS:
        fresh = _random_blocks(kind, blocks, tensor.spread, rng)
    else:
        fresh = quants.quantize(tensor.mean + tensor.spread * rng.standard_normal(blocks, np.float32), kind)
    data = memoryview(fresh).cast("B")
    for start in range(0, size, len(data)):
        yield data[: size - start]


@functools.cache
def _quantized_pool(kind: Type, spread: float) -> np.ndarray:
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    count = _POOL_VALUES // block_values
    half = np.random.default_rng(0).normal(0, spread, (count // 2, block_values)).astype(np.float32)
    # Each block with its negative: a mean other than 0 would add the same vector to every token's output.
    values, blocks = np.concatenate([half, -half]), np.empty((count, block_bytes), np.uint8)
    importance = np.ones(block_values, np.float32)
    ggml.quantize_chunk(
        kind, values.ctypes.data, blocks.ctypes.data, 0, count, block_values, importance.ctypes.data
    )
    return blocks


def _random_blocks(kind: Type, count: int, spread: float, rng: np.random.Generator) -> np.ndarray:
    """Any bits are valid quants, so only the scales need setting: far quicker than quantizing."""
    size = count * GGML_QUANT_SIZES[kind][1]
    blocks = rng.bit_generator.random_raw(size // 8 + 1).view(np.uint8)[:size].reshape(count, -1)
    halves = blocks.view(np.float16)
    # Quants lean half a step below 0. With one sign for all steps, that lean would drown the input.
    step = rng.choice((-1.0, 1.0), count) * spread * 12**0.5 / 2 ** _QUANT_BITS[kind]
    if kind == Type.Q4_K:
        halves[:, 0], halves[:, 1] = step, 7.5 * step
        # Six-bit scales and minimums, all 1.
        blocks[:, 4:16] = [0x01] * 8 + [0x11] * 4
    elif kind == Type.Q6_K:
        blocks[:, -18:-2] = 1
        halves[:, -1] = step
    else:
        halves[:, 0] = step
    return blocks
