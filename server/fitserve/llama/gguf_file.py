"""A GGUF's table of tensors, read and rewritten by ggml."""

import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_int,
    c_int64,
    c_size_t,
    c_uint32,
    c_void_p,
    create_string_buffer,
    pointer,
)
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from fitserve.core.errors import ModelError
from fitserve.llama.library import bind, transcript

ALIGNMENT = 32

_STRING, _ARRAY = 8, 9
_NUMBERS: dict[int, Any] = {
    0: ctypes.c_uint8, 1: ctypes.c_int8, 2: ctypes.c_uint16, 3: ctypes.c_int16, 4: c_uint32,
    5: ctypes.c_int32, 6: ctypes.c_float, 7: c_bool, 10: ctypes.c_uint64, 11: c_int64, 12: ctypes.c_double,
}  # fmt: skip
# Longer arrays belong to the vocabulary.
_LONGEST_LIST = 1024
_QUANTIZATION_VERSION = 2
# These describe the source's files, not its model.
_LAYOUT_KEYS = (b"split.no", b"split.count", b"split.tensors.count", b"general.alignment")


@dataclass(frozen=True)
class StoredTensor:
    name: str
    # ggml's number for it.
    type: int
    row_length: int
    rows: int
    path: Path
    offset: int
    size: int


@dataclass(frozen=True)
class TensorTable:
    architecture: str | None
    # llama.cpp's number for the mix of tensor types.
    file_type: int | None
    header_size: int
    tensors: tuple[StoredTensor, ...]
    # An array of text, or a long one, stands as a range of its length.
    metadata: dict[str, Any]


class _OpenParams(Structure):
    _fields_ = (("no_alloc", c_bool), ("tensors", POINTER(c_void_p)))


def read_table(shards: Sequence[Path]) -> TensorTable:
    """The files need hold no more than their headers."""
    tables = [_read_shard(path) for path in shards]
    first = tables[0]
    tensors = tuple(tensor for table in tables for tensor in table.tensors)
    return TensorTable(first.architecture, first.file_type, first.header_size, tensors, first.metadata)


def retyped_header(shards: Sequence[Path], types: Mapping[str, int], file_type: int) -> bytes:
    """The header of one GGUF with the same metadata and tensors, in the same order but other types."""
    with ExitStack() as stack:
        opened = [stack.enter_context(_opened(path)) for path in shards]
        header = bind("gguf_init_empty", c_void_p)()
        stack.callback(bind("gguf_free", None, c_void_p), header)
        bind("gguf_set_kv", None, c_void_p, c_void_p)(header, opened[0][0])
        for key in _LAYOUT_KEYS:
            bind("gguf_remove_key", c_int64, c_void_p, c_char_p)(header, key)
        set_number = bind("gguf_set_val_u32", None, c_void_p, c_char_p, c_uint32)
        set_number(header, b"general.file_type", file_type)
        set_number(header, b"general.quantization_version", _QUANTIZATION_VERSION)
        for handle, tensors in opened:
            for name in _names(handle):
                tensor = bind("ggml_get_tensor", c_void_p, c_void_p, c_char_p)(tensors, name)
                bind("gguf_add_tensor", None, c_void_p, c_void_p)(header, tensor)
                bind("gguf_set_tensor_type", None, c_void_p, c_char_p, c_int)(
                    header, name, types[name.decode()]
                )
        data = create_string_buffer(bind("gguf_get_meta_size", c_size_t, c_void_p)(header))
        bind("gguf_get_meta_data", None, c_void_p, c_void_p)(header, data)
        return data.raw


@contextmanager
def _opened(path: Path) -> Iterator[tuple[int, c_void_p]]:
    tensors = c_void_p()
    with transcript() as logged:
        open_file = bind("gguf_init_from_file", c_void_p, c_char_p, _OpenParams)
        handle = open_file(os.fsencode(path), _OpenParams(True, pointer(tensors)))
    if not handle:
        cause = logged.errors[0].partition(": ")[2] if logged.errors else "no reason given"
        raise ModelError(f"{path.name} is truncated or damaged ({cause}). Download it again.")
    try:
        yield handle, tensors
    finally:
        bind("gguf_free", None, c_void_p)(handle)
        bind("ggml_free", None, c_void_p)(tensors)


def _read_shard(path: Path) -> TensorTable:
    with _opened(path) as (handle, _):
        start = bind("gguf_get_data_offset", c_size_t, c_void_p)(handle)
        tensors = []
        for index, name in enumerate(_names(handle)):
            row_length, *outer = _entry(handle, "tensor_ne", POINTER(c_int64), index)[:4]
            kind = _entry(handle, "tensor_type", c_int, index)
            offset = start + _entry(handle, "tensor_offset", c_size_t, index)
            size = _entry(handle, "tensor_size", c_size_t, index)
            label = name.decode(errors="replace")
            tensors.append(StoredTensor(label, kind, row_length, prod(outer), path, offset, size))
        count = bind("gguf_get_n_kv", c_int64, c_void_p)(handle)
        keys = [_entry(handle, "key", c_char_p, index).decode(errors="replace") for index in range(count)]
        metadata = {key: _value(handle, index) for index, key in enumerate(keys)}
    architecture, file_type = metadata.get("general.architecture"), metadata.get("general.file_type")
    return TensorTable(architecture, file_type, start, tuple(tensors), metadata)


def _names(handle: int) -> list[bytes]:
    count = bind("gguf_get_n_tensors", c_int64, c_void_p)(handle)
    return [_entry(handle, "tensor_name", c_char_p, index) for index in range(count)]


def _entry(handle: int, field: str, result: Any, index: int) -> Any:
    return bind(f"gguf_get_{field}", result, c_void_p, c_int64)(handle, index)


def _value(handle: int, index: int) -> Any:
    kind = _entry(handle, "kv_type", c_int, index)
    if kind == _STRING:
        return _entry(handle, "val_str", c_char_p, index).decode(errors="replace")
    if kind != _ARRAY:
        return _entry(handle, "val_data", POINTER(_NUMBERS[kind]), index)[0]
    kind, length = _entry(handle, "arr_type", c_int, index), _entry(handle, "arr_n", c_size_t, index)
    if kind not in _NUMBERS or not 0 < length <= _LONGEST_LIST:
        return range(length)
    return _entry(handle, "arr_data", POINTER(_NUMBERS[kind]), index)[:length]
