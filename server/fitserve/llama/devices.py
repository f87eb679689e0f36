"""The devices that this build of llama.cpp can compute on."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from fitserve.core.hardware import DeviceKind, FoundDevice
from fitserve.llama.library import bind, start

_CPU, _GPU, _INTEGRATED_GPU = range(3)


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("free", c_size_t),
        ("total", c_size_t),
        ("type", c_int),
        ("bus_id", c_char_p),
        ("capabilities", ctypes.c_bool * 16),
    )


class _Feature(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


def cpu_device() -> int:
    start()
    return int(bind("ggml_backend_dev_by_type", c_void_p, c_int)(_CPU))


def local_gpus() -> dict[str, int]:
    """Handles by name. A card that two backends see counts once; an integrated one only if it is alone."""
    start()
    count = bind("ggml_backend_dev_count", c_size_t)()
    handles = [bind("ggml_backend_dev_get", c_void_p, c_size_t)(index) for index in range(count)]
    for wanted in (_GPU, _INTEGRATED_GPU):
        cards: dict[bytes, tuple[str, int]] = {}
        for handle in handles:
            if bind("ggml_backend_dev_type", c_int, c_void_p)(handle) == wanted:
                card = _properties(handle)
                cards.setdefault(card.bus_id or card.name, (card.name.decode(), handle))
        if cards:
            return dict(cards.values())
    return {}


def describe(name: str, handle: int, kind: DeviceKind | None = None) -> FoundDevice:
    card = _properties(handle)
    description = card.description.decode(errors="replace").strip()
    # Metal reports Apple's chips as separate GPUs.
    shared = card.type == _INTEGRATED_GPU or description.startswith("Apple ")
    return FoundDevice(name, description, kind or ("shared" if shared else "gpu"), card.free, card.total)


def cpu_features() -> tuple[str, ...]:
    """The instruction sets that the kernels in use were built for."""
    features = backend_function(
        backend_of(cpu_device()), "ggml_backend_get_features", POINTER(_Feature), c_void_p
    )
    listed, names = features(backend_of(cpu_device())), list[str]()
    while name := listed[len(names)].name:
        names.append(os.fsdecode(name))
    return tuple(names)


def backend_of(device: int) -> int:
    return int(bind("ggml_backend_dev_backend_reg", c_void_p, c_void_p)(device))


def backend_function(backend: int, name: str, result: Any, *arguments: Any) -> Any:
    """None if the backend lacks it. A backend that is a module exports its functions only this way."""
    address = bind("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)(backend, name.encode())
    return ctypes.CFUNCTYPE(result, *arguments)(address) if address else None


def _properties(handle: int) -> _Properties:
    properties = _Properties()
    bind("ggml_backend_dev_get_props", None, c_void_p, POINTER(_Properties))(handle, properties)
    return properties
