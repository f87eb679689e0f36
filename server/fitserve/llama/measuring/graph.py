"""Small ggml graphs over numpy arrays, for checking and timing single operations."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import POINTER, c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from itertools import count, takewhile
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fitserve.core.errors import AllocationError, EngineError
from fitserve.core.sizes import MIB
from fitserve.llama.devices import backend_function, backend_of
from fitserve.llama.library import bind, transcript
from fitserve.llama.tensor_types import F32, dequantize, row_size, type_numbers

_NUMPY_TYPES = {"float32": "f32", "float16": "f16", "int32": "i32", "int64": "i64"}
_HOLDS_WEIGHTS = 1


class Tensor(c_void_p):
    """A `ggml_tensor`. ggml lists dimensions from the innermost, and numpy from the outermost."""

    @property
    def kind(self) -> int:
        return _TensorStart.from_address(self.value or 0).type

    @property
    def shape(self) -> tuple[int, ...]:
        """Four dimensions, in numpy's order."""
        return tuple(_TensorStart.from_address(self.value or 0).ne)[::-1]


class _TensorStart(ctypes.Structure):
    type: int
    _fields_ = (("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4))


class _ContextParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class Blocks(NamedTuple):
    """Values in one of ggml's types, with the shape of the numbers that they stand for."""

    data: NDArray[np.uint8]
    kind: int
    shape: tuple[int, ...]


class Graph:
    """It computes with the kernels that are in use when it is made."""

    def __init__(self, device: int, threads: int) -> None:
        self._device = device
        with ExitStack() as owned:
            backend = bind("ggml_backend_dev_init", c_void_p, c_void_p, c_void_p)(device, None)
            if not backend:
                raise AllocationError("A device that llama.cpp lists cannot be started.")
            owned.callback(bind("ggml_backend_free", None, c_void_p), backend)
            registration = backend_of(device)
            if set_threads := backend_function(
                registration, "ggml_backend_set_n_threads", None, c_void_p, c_int
            ):
                set_threads(backend, threads)
            self._context = bind("ggml_init", c_void_p, _ContextParams)(_ContextParams(4 * MIB, None, True))
            owned.callback(bind("ggml_free", None, c_void_p), self._context)
            self._backend, self._owned = backend, owned.pop_all()
        self.buffer_types = _buffer_types(device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._owned.close()

    def empty(self, kind: int, shape: Sequence[int]) -> Tensor:
        """Without memory, until it is placed or computed."""
        lengths = (c_int64 * len(shape))(*reversed(shape))
        new = bind("ggml_new_tensor", Tensor, c_void_p, c_int, c_int, c_void_p)
        tensor: Tensor = new(self._context, kind, len(shape), lengths)
        return tensor

    def buffer(self, buffer_type: int, size: int) -> int:
        buffer: int | None = bind("ggml_backend_buft_alloc_buffer", c_void_p, c_void_p, c_size_t)(
            buffer_type, size
        )
        if not buffer:
            raise AllocationError("A device has too little free memory even to be timed.")
        self._owned.callback(bind("ggml_backend_buffer_free", None, c_void_p), buffer)
        return buffer

    def place(self, tensor: Tensor, buffer: int, offset: int = 0) -> None:
        start = bind("ggml_backend_buffer_get_base", c_void_p, c_void_p)(buffer)
        bind("ggml_backend_tensor_alloc", c_int, c_void_p, c_void_p, c_void_p)(buffer, tensor, start + offset)

    def input(self, values: NDArray[Any] | Blocks, buffer_type: int | None = None) -> Tensor:
        """In a buffer of its own, by default a plain one."""
        if not isinstance(values, Blocks):
            kind = type_numbers()[_NUMPY_TYPES[values.dtype.name]]
            values = Blocks(np.ascontiguousarray(values).view(np.uint8), kind, values.shape)
        tensor, buffer_type = self.empty(values.kind, values.shape), buffer_type or self.buffer_types[-1]
        buffer = self.buffer(buffer_type, size_in(buffer_type, tensor))
        self.place(tensor, buffer)
        bind("ggml_backend_buffer_set_usage", None, c_void_p, c_int)(buffer, _HOLDS_WEIGHTS)
        fill = bind("ggml_backend_tensor_set", None, c_void_p, c_void_p, c_size_t, c_size_t)
        with transcript():
            fill(tensor, values.data.ctypes.data, 0, values.data.nbytes)
        return tensor

    def weights(self, values: Blocks) -> Tensor:
        """A matrix or a stack of experts, repacked as llama.cpp's loader would have it."""
        return self.input(values, self.buffer_type_for(values.kind, values.shape))

    def buffer_type_for(self, kind: int, shape: Sequence[int]) -> int | None:
        """The first in which the device can multiply by such weights. None if it cannot at all."""
        for buffer_type in self.buffer_types:
            weights = self.empty(kind, shape)
            _TensorStart.from_address(weights.value or 0).buffer = self.buffer(buffer_type, 0)
            if len(shape) == 2:
                trial = self.op("mul_mat", weights, self.empty(F32, (1, shape[-1])))
            else:
                ids = self.empty(type_numbers()["i32"], (1, 1))
                trial = self.op("mul_mat_id", weights, self.empty(F32, (1, 1, shape[-1])), ids)
            if bind("ggml_backend_dev_supports_op", c_bool, c_void_p, c_void_p)(self._device, trial):
                return buffer_type
        return None

    def op(self, name: str, *arguments: Any) -> Tensor:
        """`ggml_<name>`. A Python number is passed as a C `float` or `int`."""
        plain: dict[type, Any] = {float: c_float, int: c_int, type(None): c_void_p}
        types = [plain.get(type(each), type(each)) for each in arguments]
        result: Tensor = bind(f"ggml_{name}", Tensor, c_void_p, *types)(self._context, *arguments)
        return result

    def prepared(self, *results: Tensor) -> "Computation":
        """With memory for all that the results need, shared among the nodes as llama.cpp would share it."""
        graph = bind("ggml_new_graph", c_void_p, c_void_p)(self._context)
        for result in results:
            bind("ggml_set_output", None, c_void_p)(result)
            bind("ggml_build_forward_expand", None, c_void_p, c_void_p)(graph, result)
        allocator = bind("ggml_gallocr_new", c_void_p, c_void_p)(self.buffer_types[-1])
        self._owned.callback(bind("ggml_gallocr_free", None, c_void_p), allocator)
        with transcript():
            if not bind("ggml_gallocr_alloc_graph", c_bool, c_void_p, c_void_p)(allocator, graph):
                raise AllocationError("A device has too little free memory even to be timed.")
        return Computation(self._backend, graph, results)


class Computation:
    def __init__(self, backend: int, graph: int, results: Sequence[Tensor]) -> None:
        self._backend, self._graph, self._results = backend, graph, results
        self._compute = bind("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)
        self._fetch = bind("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)

    def run(self) -> None:
        """Returns once a result has arrived, also from another machine."""
        if status := self._compute(self._backend, self._graph):
            raise EngineError(f"ggml could not compute a graph: status {status}.")
        self._fetch(self._results[-1], ctypes.byref(c_float()), 0, 4)

    def results(self) -> list[NDArray[np.float32]]:
        self.run()
        return [self._read(result) for result in self._results]

    def _read(self, tensor: Tensor) -> NDArray[np.float32]:
        *outer, length = tensor.shape
        data = np.empty((*outer, row_size(tensor.kind, length)), np.uint8)
        self._fetch(tensor, data.ctypes.data, 0, data.nbytes)
        return dequantize(data, tensor.kind, length).reshape(tensor.shape)


def size_in(buffer_type: int, tensor: Tensor) -> int:
    return int(bind("ggml_backend_buft_get_alloc_size", c_size_t, c_void_p, c_void_p)(buffer_type, tensor))


def _buffer_types(device: int) -> list[int]:
    """In llama.cpp's order: those that repack weights for faster kernels, and then the plain one."""
    extra = backend_function(
        backend_of(device), "ggml_backend_dev_get_extra_bufts", POINTER(c_void_p), c_void_p
    )
    listed = extra(device) if extra else None
    repacking = takewhile(bool, (listed[index] for index in count())) if listed else ()
    return [*repacking, bind("ggml_backend_dev_buffer_type", c_void_p, c_void_p)(device)]
