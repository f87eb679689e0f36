"""The operations between products against float64, alone and in chains."""

from ctypes import c_int, c_int64, c_size_t
from functools import partial, reduce

import numpy as np
import pytest

from fitserve.llama.bindings.tensor_types import F16
from tests.support.kernels import our_graph


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def soft_max(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def swiglu_oai(gate, up):
    capped = np.minimum(gate, 7)
    return capped * sigmoid(1.702 * capped) * (np.clip(up, -7, 7) + 1)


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
    "swiglu_oai": ((..., 1.702, 7.0), swiglu_oai),
    "div": ((...,), np.divide),
    "scale_bias": ((0.25, 1e-4), lambda x, _: x / 4 + 1e-4),
    "clamp": ((-0.5, 2.0), lambda x, _: np.clip(x, -0.5, 2)),
    "sigmoid": ((), lambda x, _: sigmoid(x)),
    "tanh": ((), lambda x, _: np.tanh(x)),
    "softplus": ((), lambda x, _: np.logaddexp(0, x)),
    "soft_max": ((), lambda x, _: soft_max(x)),
    "cont": ((), lambda x, _: x),
}


def applied(graph, name, first, second):
    return graph.op(name, first, *(second if each is ... else each for each in OPERATIONS[name][0]))


def computed(library, rng, name, x, y):
    with our_graph(library, int(rng.integers(1, 17)), nodes=1) as graph:
        return graph.prepared(applied(graph, name, graph.input(x), graph.input(y))).results()[0]


@pytest.mark.parametrize("name", OPERATIONS)
def test_one_operation(library, name):
    rng = np.random.default_rng(0)
    # A shape, the spread of its values, and the shape of a second operand that is repeated.
    for shape, spread, repeated in (
        ((1, 96), 1, (1, 96)),
        ((600, 160), 30, (160,)),
        ((13, 5, 64), 1e4, (5, 64)),
        ((37, 3, 352), 1e-3, (37, 3, 1)),
        ((3, 20, 7, 22), 3, (3, 1, 7, 22)),
        ((2, 1, 5, 2), 3, (1,)),
    ):
        x = spread * rng.standard_normal(shape, np.float32)
        y = 4 * rng.standard_normal(repeated if name in ("add", "mul", "div") else shape, np.float32)
        expected = OPERATIONS[name][1](x.astype(np.float64), y.astype(np.float64))
        found = computed(library, rng, name, x, y).reshape(expected.shape)
        assert np.allclose(found, expected, rtol=3e-5, atol=2e-6)
        row = tuple(rng.integers(shape[:-1]))
        alone = computed(library, rng, name, x[row], np.broadcast_to(y, shape)[row])
        assert np.array_equal(alone.ravel(), found[row])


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

    def through(step, value):
        earlier = value
        for name in names:
            value = step(name, value, earlier)
            if name == "swiglu":
                earlier = value
        return value

    def chained(rows):
        with our_graph(library, int(rng.integers(1, 17)), nodes=len(names)) as graph:
            return graph.prepared(through(partial(applied, graph), graph.input(rows))).results()[0][0, 0]

    found = chained(x)
    expected = through(lambda name, *operands: OPERATIONS[name][1](*operands), x.astype(np.float64))
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)
    assert np.array_equal(chained(x[7:8]), found[7:8])


@pytest.mark.parametrize(("experts", "used"), [(4, 2), (36, 5), (256, 8)])
def test_routing_and_the_weighted_sum_of_experts(library, experts, used):
    """The nodes that llama.cpp builds. Logits are coarse, so that many tie, and the earlier expert wins."""
    rng = np.random.default_rng(experts)
    logits = np.round(4 * rng.standard_normal((150, experts), np.float32)) / 2
    outputs = rng.standard_normal((150, used, 200), np.float32)
    biases = rng.standard_normal((experts, 200), np.float32)

    def mixed(rows):
        tokens = len(logits[rows])
        with our_graph(library, int(rng.integers(1, 17)), nodes=7 + used) as graph:
            shares = graph.op("soft_max", graph.input(logits[rows]))
            ids = graph.op("argsort_top_k", shares, used)
            weights = graph.op("get_rows", graph.op("reshape_3d", shares, *lengths(1, experts, tokens)), ids)
            weights = graph.op("reshape_2d", weights, *lengths(used, tokens))
            weights = graph.op("div", weights, graph.op("clamp", graph.op("sum_rows", weights), 1e-4, 9.0))
            biased = graph.op("add_id", graph.input(outputs[rows]), graph.input(biases), ids)
            terms = graph.op("mul", biased, graph.op("reshape_3d", weights, *lengths(1, used, tokens)))
            views = [
                graph.op("view_2d", terms, *lengths(200, tokens), c_size_t(800 * used), c_size_t(800 * place))
                for place in range(used)
            ]
            return graph.prepared(reduce(partial(graph.op, "add"), views)).results()[0][0, 0]

    chosen = np.argsort(-logits, kind="stable")[:, :used]
    shares = soft_max(np.take_along_axis(logits.astype(np.float64), chosen, -1))
    found = mixed(slice(None))
    assert np.allclose(found, (shares[..., None] * (outputs + biases[chosen])).sum(1), atol=1e-5)
    for rows in (slice(9, 10), slice(40, 56)):
        assert np.array_equal(mixed(rows), found[rows])


def test_ranks_are_a_permutation_whatever_the_values(library):
    """A product would read out of bounds, or leave a result unwritten, for an id that is no expert's."""
    values = np.array([0, np.nan, -np.inf, -0.0, 3, -np.nan, np.inf, -2, 0, np.nan, 3] * 3, np.float32)
    with our_graph(library, 2, nodes=2) as graph:
        places = graph.input(np.arange(33, dtype=np.float32)[:, None])
        ranked = graph.op("get_rows", places, graph.op("argsort", graph.input(values), 1))
        order = graph.prepared(ranked).results()[0].ravel().astype(int)
    assert sorted(order) == list(range(33))
    numbers = [place for place in order if not np.isnan(values[place])]
    assert numbers == sorted(numbers, key=lambda place: (-values[place], place))


def lengths(*counts):
    return [c_int64(count) for count in counts]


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


def yarn(angles):
    """Scaled 4 times from a context of 64, for 32 pairs with a base of 10,000."""
    fast, slow = (64 * np.log(64 / (turns * 2 * np.pi)) / (2 * np.log(1e4)) for turns in (4, 1))
    kept = 1 - np.clip((np.arange(32) - np.floor(fast)) / (np.ceil(slow) - np.floor(fast)), 0, 1)
    return (1 + 0.1 * np.log(4)) * np.exp(1j * angles * (kept + (1 - kept) / 4))


@pytest.mark.parametrize(
    ("mode", "sections", "axes"),
    [
        (8, (8, 11, 11, 2), [0] * 8 + [1] * 11 + [2] * 11 + [3] * 2),
        (40, (12, 10, 10, 0), [0, 1, 2] * 10 + [0, 3]),
    ],
    ids=["in sections", "in turn"],
)
def test_multimodal_positions_with_yarn(library, mode, sections, axes):
    rng = np.random.default_rng(0)
    positions = rng.integers(0, 200, (4, 41)).astype(np.int32)
    x = rng.standard_normal((41, 3, 96), np.float32)

    def rotated(rows):
        with our_graph(library, int(rng.integers(1, 17)), nodes=1) as graph:
            inputs = graph.input(x[rows]), graph.input(positions[:, rows].ravel()), None
            scaling = 64, 1e4, 0.25, 1.0, 1.0, 4.0, 1.0
            node = graph.op("rope_multi", *inputs, 64, (c_int * 4)(*sections), mode, *scaling)
            return graph.prepared(node).results()[0][0]

    turns = yarn(positions[axes].T * 1e4 ** (-np.arange(32) / 32))[:, None]
    pairs, found = (x[..., :32] + 1j * x[..., 32:64]) * turns, rotated(slice(None))
    assert np.abs(found - np.concatenate([pairs.real, pairs.imag, x[..., 64:]], -1)).max() < 3e-4
    assert np.array_equal(rotated(slice(5, 6)), found[5:6])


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
        mixed = graph.op("gelu", graph.op("sin", graph.op("silu", graph.input(x))))
        [found] = graph.prepared(mixed).results()
    assert np.allclose(found, gelu(np.sin(silu(x))), atol=1e-5)
