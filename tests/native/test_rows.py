"""The operations between products against float64, alone and in chains."""

from ctypes import c_size_t

import numpy as np
import pytest

from fitserve.llama.bindings.tensor_types import F16
from tests.support.kernels import our_graph


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def rms_norm(x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)


def halves(function, first, second):
    return lambda x, _: function(np.split(x, 2, -1)[first]) * np.split(x, 2, -1)[second]


# By ggml's name: its arguments after the first, where `...` is a second tensor, and what it computes.
OPERATIONS = {
    "add": ((...,), np.add),
    "mul": ((...,), np.multiply),
    "rms_norm": ((1e-5,), lambda x, _: rms_norm(x)),
    "norm": ((1e-5,), lambda x, _: rms_norm(x - x.mean(-1, keepdims=True))),
    "silu": ((), lambda x, _: silu(x)),
    "gelu": ((), lambda x, _: gelu(x)),
    "swiglu_split": ((...,), lambda x, y: silu(x) * y),
    "geglu_split": ((...,), lambda x, y: gelu(x) * y),
    "swiglu": ((), halves(silu, 0, 1)),
    "geglu_swapped": ((), halves(gelu, 1, 0)),
}


def applied(graph, name, first, second):
    return graph.op(name, first, *(second if each is ... else each for each in OPERATIONS[name][0]))


@pytest.mark.parametrize("name", OPERATIONS)
def test_one_operation(library, name):
    rng = np.random.default_rng(0)
    for shape, spread in (((1, 96), 1), ((600, 160), 30), ((13, 5, 64), 1e4), ((37, 3, 352), 1e-3)):
        x = spread * rng.standard_normal(shape, np.float32)
        y = rng.standard_normal(shape[-1:] if name in ("add", "mul") and spread > 1 else shape, np.float32)
        with our_graph(library, int(rng.integers(1, 17)), nodes=1) as graph:
            [found] = graph.prepared(applied(graph, name, graph.input(x), graph.input(y))).results()
        expected = OPERATIONS[name][1](x.astype(np.float64), y)
        assert np.allclose(found.reshape(expected.shape), expected, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_a_chain_whose_tensors_reuse_each_others_memory(library, seed):
    """Rows narrow on the way, so one token's result may lie where another's input did."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((int(rng.integers(60, 200)), 1024), np.float32)
    names = [
        each
        for _ in range(4)
        for each in (rng.choice(list(OPERATIONS)[:8]), "norm", "add", "rms_norm", "swiglu")
    ]
    with our_graph(library, int(rng.integers(1, 9)), nodes=len(names)) as graph:
        node = earlier = graph.input(x)
        expected = before = x.astype(np.float64)
        for name in names:
            node, expected = applied(graph, name, node, earlier), OPERATIONS[name][1](expected, before)
            if name == "swiglu":
                earlier, before = node, expected
        [found] = graph.prepared(node).results()
    assert np.linalg.norm(found[0, 0] - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("mode", [0, 2])
@pytest.mark.parametrize(("size", "turned"), [(64, 64), (80, 32), (256, 256)])
def test_rotary_positions(library, mode, size, turned):
    rng = np.random.default_rng(0)
    positions = rng.integers(0, 200, 41).astype(np.int32)
    inputs = [rng.standard_normal((41, heads, size), np.float32) for heads in (9, 1)]
    divisors = rng.uniform(1, 8, turned // 2).astype(np.float32)
    with our_graph(library, 3, nodes=2) as graph:
        shared = graph.input(positions), graph.input(divisors), turned, mode, 0, 5e4, 0.5, 0.0, 1.25, 0.0, 0.0
        results = graph.prepared(
            *(graph.op("rope_ext", graph.input(each), *shared) for each in inputs)
        ).results()
    angles = 0.5 * positions[:, None, None] * 5e4 ** (-np.arange(0, turned, 2) / turned) / divisors
    first = np.arange(turned // 2) * (1 if mode else 2)
    second = first + (turned // 2 if mode else 1)
    for found, x in zip(results, inputs, strict=True):
        expected = x.astype(np.float64)
        rotated = 1.25 * (expected[..., first] + 1j * expected[..., second]) * np.exp(1j * angles)
        expected[..., first], expected[..., second] = rotated.real, rotated.imag
        assert np.abs(found[0] - expected).max() < 2e-4


def test_keys_are_stored_as_halves_in_their_cells(library):
    rng = np.random.default_rng(0)
    keys, cells = rng.standard_normal((90, 192), np.float32), rng.permutation(200)[:90]
    with our_graph(library, 4, nodes=2) as graph:
        cache, fused = graph.input(np.ones((200, 96), np.float16)), graph.input(keys)
        half = graph.op("view_2d", fused, 96, 90, c_size_t(192 * 4), c_size_t(96 * 4))
        stored, cast = graph.prepared(
            graph.op("set_rows", cache, half, graph.input(cells)), graph.op("cast", fused, F16)
        ).results()
    expected = np.ones((200, 96), np.float16)
    expected[cells] = keys[:, 96:]
    assert np.array_equal(stored[0, 0], expected)
    assert np.array_equal(cast[0, 0], keys.astype(np.float16))


def test_what_we_lack_is_computed_by_llama_cpp_in_its_turn(library):
    x = np.random.default_rng(0).standard_normal((70, 128), np.float32)
    with our_graph(library, 3, nodes=2) as graph:
        odd = graph.op("silu", graph.input(x[:, :13]))
        mixed = graph.op("gelu", graph.op("tanh", graph.op("silu", graph.input(x))))
        found = graph.prepared(odd, mixed).results()
    assert np.allclose(found[0], silu(x[:, :13]), atol=1e-5)
    assert np.allclose(found[1], gelu(np.tanh(silu(x))), atol=1e-5)
