"""The first half of llama.cpp's quantizer: the choice of each tensor's type. `tensor_types` has the second.

`llama_model_quantize` wants a whole unquantized GGUF to read. Taken apart, it needs no such file, and a
checkpoint passes through it a few rows at a time.
"""

import os
import re
from collections import Counter
from collections.abc import Sequence
from ctypes import byref
from pathlib import Path

from fitserve.llama.gguf_file import StoredTensor, TensorTable
from fitserve.llama.library import native, transcript
from fitserve.llama.model import load_failure
from fitserve.llama.tensor_types import F32, traits, type_name, type_numbers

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


def precision_of(table: TensorTable) -> str:
    """In lower case. The tensors alone do not say which mix they are."""
    weights: Counter[int] = Counter()
    for tensor in table.tensors:
        weights[tensor.type] += tensor.rows * tensor.row_length
    commonest = max(weights, key=weights.__getitem__)
    stated = next((name for name, number in FILE_TYPES.items() if number == table.file_type), None)
    # Some tools leave the file type of the file that they quantized.
    if stated in (None, "f32", "f16", "bf16") or not traits(commonest).is_quantized:
        return type_name(commonest).lower()
    return str(stated)


def choose_types(first_shard: Path, tensors: Sequence[StoredTensor], precision: str) -> dict[str, int]:
    """The type that each tensor gets at this precision. The weights are not read, so a hole will do."""
    if precision == "f32":
        # Also the tensors that the quantizer leaves alone. Integer tables have no conversion.
        return {tensor.name: F32 if traits(tensor.type).to_float else tensor.type for tensor in tensors}
    params = native.llama_model_quantize_default_params()
    params.ftype = FILE_TYPES[precision]
    params.dry_run = True
    with transcript() as logged:
        if native.llama_model_quantize(os.fsencode(first_shard), b"", byref(params)):
            raise load_failure(str(first_shard), logged)
    chosen = {name: type_numbers()[kind] for name, kind in _CHOICE.findall(" ".join(logged.lines))}
    types = {tensor.name: chosen.get(tensor.name, tensor.type) for tensor in tensors}
    if precision == "mxfp4" and _MXFP4 not in types.values():
        # llama.cpp gives MXFP4 to experts only, which would leave a dense model at Q8_0.
        types |= {name: _MXFP4 for name, kind in types.items() if kind == _Q8_0 and "blk." in name}
    return types
