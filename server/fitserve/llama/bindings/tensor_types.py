"""ggml's tensor types: their names and sizes, and converting numbers to and from them."""

import functools
from ctypes import CFUNCTYPE, POINTER, Structure, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np
from numpy.typing import NDArray

from fitserve.llama.library import bind, native

F32, F16, BF16 = 0, 1, 30


class _TypeTraits(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_length", c_int64),
        ("interleave", c_int64),
        ("block_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


def traits(kind: int) -> _TypeTraits:
    found: _TypeTraits = bind("ggml_get_type_traits", POINTER(_TypeTraits), c_int)(kind).contents
    return found


def type_name(kind: int) -> str:
    return str((traits(kind).name or b"").decode())


def row_size(kind: int, length: int) -> int:
    return int(bind("ggml_row_size", c_size_t, c_int, c_int64)(kind, length))


@functools.cache
def type_numbers() -> dict[str, int]:
    # The quantizer's default for "no type" is the number of types.
    count = native.llama_model_quantize_default_params().output_tensor_type
    return {type_name(kind): kind for kind in range(count)}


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
    traits(kind).to_float(data.ctypes.data, rows.ctypes.data, rows.size)
    return rows
