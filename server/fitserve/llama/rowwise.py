"""Switching a context's CPU between its two sets of matrix kernels.

llama.cpp gives any batch of two or more rows to kernels that work in blocks. They read weights from several
places at once, which can stall on memory, so a few rows may be far quicker on the kernels of a single one.
"""

from collections.abc import Callable
from ctypes import c_bool, c_void_p
from functools import partial
from typing import Any

from fitserve.llama.devices import backend_function, backend_of, cpu_device
from fitserve.llama.library import bind

# The C interface has no way to a context's backends. Windows builds do not export this C++ method.
_BACKEND_OF_DEVICE = "_ZNK13llama_context16backend_from_devEP19ggml_backend_device"


def rowwise_switch(context: Any) -> Callable[[bool], None] | None:
    """None if this build has no such switch. It lasts as long as the context."""
    try:
        backend = bind(_BACKEND_OF_DEVICE, c_void_p, c_void_p, c_void_p)(context, cpu_device())
    except AttributeError:
        return None
    switch = backend_function(
        backend_of(cpu_device()), "ggml_backend_cpu_set_use_ref", None, c_void_p, c_bool
    )
    return partial(switch, backend) if switch and backend else None
