"""llama.cpp's quantizer in its two halves: the choice of each tensor's type, and the kernels.

`llama_model_quantize` wants a whole unquantized GGUF to read. Taken apart, it needs no such file, and a
checkpoint passes through it a few rows at a time.
"""

import os
import re
from collections import Counter
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fitserve.llama.gguf_file import StoredTensor, TensorTable
from fitserve.llama.library import bind, native, transcript
from fitserve.llama.model import load_failure

F32, F16, BF16 = 0, 1, 30
_Q8_0, _MXFP4 = 8, 39

# llama.cpp's `llama_ftype`.
FILE_TYPES = {
    "f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q8_0": 7, "q5_0": 8, "q5_1": 9, "q2_k": 10, "q3_k_s": 11,
    "q3_k_m": 12, "q3_k_l": 13, "q4_k_s": 14, "q4_k_m": 15, "q5_k_s": 16, "q5_k_m": 17, "q6_k": 18,
    "iq2_xxs": 19, "iq2_xs": 20, "q2_k_s": 21, "iq3_xs": 22, "iq3_xxs": 23, "iq1_s": 24, "iq4_nl": 25,
    "iq3_s": 26, "iq3_m": 27, "iq2_s": 28, "iq2_m": 29, "iq4_xs": 30, "iq1_m": 31, "bf16": 32, "mxfp4": 38,
}  # fmt: skip

# A dry run reports its choices only in the log: a tensor's name, and later "-> 1.5 MiB (q4_K)" if it changes.
_CHOICE = re.compile(r"\[ *\d+/ *\d+\] (\S+) +- \[[^]]*\][^[]*-> +[\d.]+ MiB \((\w+)\)")


class _TypeTraits(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_length", c_int64),
        ("interleave", c_int64),
        ("block_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


def _traits(kind: int) -> _TypeTraits:
    traits: _TypeTraits = bind("ggml_get_type_traits", POINTER(_TypeTraits), c_int)(kind).contents
    return traits


def type_name(kind: int) -> str:
    return str((_traits(kind).name or b"").decode())


def row_size(kind: int, length: int) -> int:
    return int(bind("ggml_row_size", c_size_t, c_int, c_int64)(kind, length))


def precision_of(table: TensorTable) -> str:
    """In lower case. The tensors alone do not say which mix they are."""
    weights: Counter[int] = Counter()
    for tensor in table.tensors:
        weights[tensor.type] += tensor.rows * tensor.row_length
    commonest = max(weights, key=weights.__getitem__)
    stated = next((name for name, number in FILE_TYPES.items() if number == table.file_type), None)
    # Some tools leave the file type of the file that they quantized.
    if stated in (None, "f32", "f16", "bf16") or not _traits(commonest).is_quantized:
        return type_name(commonest).lower()
    return str(stated)


def choose_types(first_shard: Path, tensors: Sequence[StoredTensor], precision: str) -> dict[str, int]:
    """The type that each tensor gets at this precision. The weights are not read, so a hole will do."""
    if precision == "f32":
        # Also the tensors that the quantizer leaves alone. Integer tables have no conversion.
        return {tensor.name: F32 if _traits(tensor.type).to_float else tensor.type for tensor in tensors}
    params = native.llama_model_quantize_default_params()
    params.ftype = FILE_TYPES[precision]
    params.dry_run = True
    with transcript() as logged:
        if native.llama_model_quantize(os.fsencode(first_shard), b"", byref(params)):
            raise load_failure(str(first_shard), logged)
    numbers = {type_name(kind): kind for kind in range(params.output_tensor_type)}
    chosen = {name: numbers[kind] for name, kind in _CHOICE.findall(" ".join(logged.lines))}
    types = {tensor.name: chosen.get(tensor.name, tensor.type) for tensor in tensors}
    if precision == "mxfp4" and _MXFP4 not in types.values():
        # llama.cpp gives MXFP4 to experts only, which would leave a dense model at Q8_0.
        types |= {name: _MXFP4 for name, kind in types.items() if kind == _Q8_0 and "blk." in name}
    return types


def quantize(rows: NDArray[np.float32], kind: int) -> NDArray[np.uint8]:
    """Other threads run meanwhile."""
    rows = np.ascontiguousarray(rows, np.float32)
    count, length = rows.shape
    data = np.empty(count * row_size(kind, length), np.uint8)
    kernel = bind(
        "ggml_quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p
    )
    kernel(kind, rows.ctypes.data, data.ctypes.data, 0, count, length, None)
    return data


def dequantize(data: NDArray[np.uint8], kind: int, row_length: int) -> NDArray[np.float32]:
    if kind == F32:
        return data.view(np.float32).reshape(-1, row_length)
    rows = np.empty((data.size // row_size(kind, row_length), row_length), np.float32)
    _traits(kind).to_float(data.ctypes.data, rows.ctypes.data, rows.size)
    return rows
