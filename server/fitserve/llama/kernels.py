"""Times ggml's own matrix kernels on a device, which says more about a model's speed than a data sheet."""

import ctypes
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint8, c_void_p
from itertools import count, takewhile

from fitserve.core.errors import AllocationError
from fitserve.core.hardware import Kernels, Rate
from fitserve.core.sizes import MIB
from fitserve.llama.devices import backend_function, backend_of
from fitserve.llama.library import bind, transcript
from fitserve.llama.quantize import F32, row_size, type_name

_SIDE = 2048
_SMALL_OPERATIONS = 256
# A graph has room for 2,048 nodes.
_MOST_MATRICES = 1024
# In every tensor type, a run of this byte is an ordinary number: no NaN, and no slow denormal.
_FILLING = 0x3C
_TRIES = 4
# A batch grows until it takes this long, so that a fast device is timed on enough work.
_BATCH_SECONDS = 0.002
_FEWEST_ROWS, _MOST_ROWS = 64, 4096
_TYPE_COUNT = 44


class _ContextParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


def time_kernels(device: int, kinds: Iterable[str], threads: int, scratch: int) -> Kernels:
    """`scratch` is the memory to stream, which should be well above the device's caches."""
    numbers = {type_name(number): number for number in range(_TYPE_COUNT)}
    rates: dict[str, Rate] = {}
    with transcript(), _backend(device, threads) as backend:
        timer = _Timer(device, backend)
        for buffer_type in _buffer_types(device):
            with _filled_buffer(buffer_type, scratch) as buffer:
                for kind in sorted(numbers.keys() & set(kinds) - rates.keys()):
                    if rate := timer.rate(numbers[kind], buffer_type, buffer, scratch):
                        rates[kind] = rate
    # A type that the device lacks, or that is newer than this list, runs no faster than the slowest.
    slowest = min(rates.values(), key=lambda rate: rate.bytes_per_s)
    return Kernels({kind: rates.get(kind, slowest) for kind in kinds}, timer.operation, timer.round_trip)


class _Timer:
    def __init__(self, device: int, backend: int) -> None:
        self._device, self._backend = device, backend
        self.round_trip = self._additions(1)
        self.operation = max(self._additions(_SMALL_OPERATIONS) - self.round_trip, 0.0) / _SMALL_OPERATIONS

    def rate(self, kind: int, buffer_type: int, buffer: int, scratch: int) -> Rate | None:
        """None if this kind of buffer cannot hold the type."""
        with _context() as context:
            matrices = [_tensor(context, kind, _SIDE)]
            stride = bind("ggml_backend_buft_get_alloc_size", c_size_t, c_void_p, c_void_p)(
                buffer_type, matrices[0]
            )
            matrices += [
                _tensor(context, kind, _SIDE) for _ in range(min(scratch // stride, _MOST_MATRICES) - 1)
            ]
            start = bind("ggml_backend_buffer_get_base", c_void_p, c_void_p)(buffer)
            for index, matrix in enumerate(matrices):
                bind("ggml_backend_tensor_alloc", c_int, c_void_p, c_void_p, c_void_p)(
                    buffer, matrix, start + index * stride
                )
            trial = _operation("ggml_mul_mat", context, matrices[0], _tensor(context, F32, 1))
            if not bind("ggml_backend_dev_supports_op", c_bool, c_void_p, c_void_p)(self._device, trial):
                return None
            streamed = len(matrices) * row_size(kind, _SIDE) * _SIDE / self._products(matrices, 1)
            rows = _FEWEST_ROWS
            while (seconds := self._products(matrices[:1], rows)) < _BATCH_SECONDS and rows < _MOST_ROWS:
                rows *= 4
        return Rate(streamed, _SIDE * _SIDE * rows / seconds)

    def _products(self, matrices: Sequence[int], rows: int) -> float:
        with _context() as context:
            tokens = _tensor(context, F32, rows)
            seconds = self._time(
                context, [_operation("ggml_mul_mat", context, each, tokens) for each in matrices]
            )
        return max(seconds - self.round_trip, seconds / 4)

    def _additions(self, length: int) -> float:
        with _context() as context:
            total = term = _tensor(context, F32, 1)
            for _ in range(length):
                total = _operation("ggml_add", context, total, term)
            return self._time(context, [total], tries=4 * _TRIES)

    def _time(self, context: int, results: Sequence[int], tries: int = _TRIES) -> float:
        """The best try, since noise only ever adds time."""
        graph = bind("ggml_new_graph", c_void_p, c_void_p)(context)
        for result in results:
            bind("ggml_build_forward_expand", None, c_void_p, c_void_p)(graph, result)
        activations = bind("ggml_backend_alloc_ctx_tensors", c_void_p, c_void_p, c_void_p)(
            context, self._backend
        )
        compute = bind("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)
        fetch = bind("ggml_backend_tensor_get", None, c_void_p, c_char_p, c_size_t, c_size_t)
        received, times = ctypes.create_string_buffer(4), []
        with _owned(activations):
            for _ in range(tries):
                started = time.perf_counter()
                compute(self._backend, graph)
                fetch(results[-1], received, 0, len(received))
                times.append(time.perf_counter() - started)
        return min(times)


def _tensor(context: int, kind: int, rows: int) -> int:
    return int(
        bind("ggml_new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)(context, kind, _SIDE, rows)
    )


def _operation(name: str, context: int, left: int, right: int) -> int:
    return int(bind(name, c_void_p, c_void_p, c_void_p, c_void_p)(context, left, right))


def _buffer_types(device: int) -> list[int]:
    """In llama.cpp's order: those that repack weights for faster kernels come first."""
    extra = backend_function(
        backend_of(device), "ggml_backend_dev_get_extra_bufts", POINTER(c_void_p), c_void_p
    )
    listed = extra(device) if extra else None
    repacking = takewhile(bool, (listed[index] for index in count())) if listed else ()
    return [*repacking, bind("ggml_backend_dev_buffer_type", c_void_p, c_void_p)(device)]


@contextmanager
def _backend(device: int, threads: int) -> Iterator[int]:
    with ExitStack() as stack:
        backend = bind("ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)(device, None)
        if not backend:
            raise AllocationError("A device that llama.cpp lists cannot be started.")
        stack.callback(bind("ggml_backend_free", None, c_void_p), backend)
        if set_threads := backend_function(
            backend_of(device), "ggml_backend_set_n_threads", None, c_void_p, c_int
        ):
            set_threads(backend, threads)
        yield backend


@contextmanager
def _context() -> Iterator[int]:
    context = bind("ggml_init", c_void_p, _ContextParams)(_ContextParams(2 * MIB, None, True))
    try:
        yield context
    finally:
        bind("ggml_free", None, c_void_p)(context)


@contextmanager
def _filled_buffer(buffer_type: int, size: int) -> Iterator[int]:
    buffer = bind("ggml_backend_buft_alloc_buffer", c_void_p, c_void_p, c_size_t)(buffer_type, size)
    with _owned(buffer):
        yield buffer


@contextmanager
def _owned(buffer: int | None) -> Iterator[None]:
    if not buffer:
        raise AllocationError("A device has too little free memory even to be timed.")
    try:
        bind("ggml_backend_buffer_clear", None, c_void_p, c_uint8)(buffer, _FILLING)
        yield
    finally:
        bind("ggml_backend_buffer_free", None, c_void_p)(buffer)
