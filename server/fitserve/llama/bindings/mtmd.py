"""mtmd, llama.cpp's library for pictures, which a binding may have been built without."""

import ctypes
import functools
import importlib
from typing import Any

from fitserve.core.errors import NoMtmd
from fitserve.llama.bindings.library import start

_LACKING = (
    "llama-cpp-python was built without mtmd, its library for pictures. Build it again with "
    "`pip install --force-reinstall --no-cache-dir --no-deps llama-cpp-python==0.3.38`, and without "
    "-DLLAVA_BUILD=OFF in CMAKE_ARGS; in a checkout, `make` does that."
)


@functools.cache
def mtmd() -> Any:
    """The binding's module. Raises `NoMtmd`."""
    callback = start()
    try:
        module: Any = importlib.import_module("llama_cpp.mtmd_cpp")
    except (OSError, RuntimeError, AttributeError):
        raise NoMtmd(_LACKING) from None
    module.mtmd_log_set(callback, None)
    return module


def mtmd_address(name: bytes) -> int | None:
    function = getattr(mtmd()._libmtmd, name.decode(), None)
    return ctypes.cast(function, ctypes.c_void_p).value if function else None
