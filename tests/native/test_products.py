"""Matrix products against float64. The weights' values come from the `gguf` package, not from ggml."""

from ctypes import c_char_p, c_int64, c_size_t

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from fitserve.llama.bindings.ggml import ggml
from fitserve.llama.bindings.library import bind
from fitserve.llama.measuring.graph import Blocks, Tensor
from tests.support.kernels import our_graph

FLOATS = ["F32", "F16", "BF16"]
# Where a block holds scales as halves.
HALVES = {
    "Q8_0": [0], "Q4_0": [0], "Q5_0": [0], "IQ4_NL": [0], "IQ4_XS": [0],
    "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "MXFP4": [], "NVFP4": [],
    "Q4_1": [0, 2], "Q5_1": [0, 2], "Q2_0": [0], "Q2_K": [80, 82], "Q3_K": [108],
    "IQ3_S": [0], "IQ3_XXS": [0], "IQ2_S": [0], "IQ2_XS": [0], "IQ2_XXS": [0], "IQ1_S": [0], "IQ1_M": [],
}  # fmt: skip
# The `gguf` package lacks this type.
Q2_0 = 42
TYPES = [*FLOATS, *HALVES]
TOKENS = [1, 2, 3, 4, 5, 6, 7, 9, 13, 18, 19, 31, 97, 600]


def kind_of(name):
    return Q2_0 if name == "Q2_0" else GGMLQuantizationType[name]


def block_of(name):
    """Its weights and its bytes."""
    return (64, 18) if name == "Q2_0" else GGML_QUANT_SIZES[kind_of(name)]


def values_of(data, kind):
    if kind != Q2_0:
        return quants.dequantize(data, kind).astype(np.float64)
    blocks = data.reshape(-1, 18)
    codes = blocks[:, 2:, None] >> np.array([0, 2, 4, 6]) & 3
    scales = blocks[:, :2].copy().view(np.float16)
    return ((codes.reshape(-1, 64) - 1.0) * scales).reshape(*data.shape[:-1], -1)


def random_weights(rng, name, shape, filling=None):
    """Random bytes reach codes that a quantizer never writes. Returns the blocks and their values."""
    kind = kind_of(name)
    if name in FLOATS:
        data = quants.quantize(rng.standard_normal(shape, np.float32), kind).view(np.uint8)
    else:
        length, size = block_of(name)
        data = rng.integers(0, 256, (np.prod(shape) // length, size), np.uint8)
        if filling is not None:
            data[:] = filling
        for at in HALVES[name]:
            data[:, at : at + 2] = rng.uniform(-0.1, 0.1, (len(data), 1)).astype(np.float16).view(np.uint8)
        if name == "MXFP4":
            data[:, 0] = rng.choice([0, 1, 2, 120, 125, 127, 131], len(data))
        if name == "IQ1_M":
            # The top bits of its scale's exponent.
            data[:, 55] = data[:, 55] & 0x9F | 0x20
        data = data.reshape(*shape[:-1], -1)
    return Blocks(data, int(kind), shape), values_of(data, kind)


def random_columns(rng, name):
    length = block_of(name)[0]
    return length * int(rng.integers(1, 1300 // length + 1))


def on_the_grid(rng, shape):
    """Activations that every rounding keeps exactly, with a scale of their own for each 32."""
    groups = rng.choice([-1.0, 0.0, 1.0], (np.prod(shape) // 32, 32))
    return (groups * rng.lognormal(0, 2, (len(groups), 1))).reshape(shape).astype(np.float32)


def rounding_error(rounded, limit, other):
    """Of the products, if each 32 of `rounded` become integers up to `limit`."""
    steps = np.abs(rounded).reshape(*rounded.shape[:-1], -1, 32).max(-1).repeat(32, -1) / limit
    # Four standard deviations would do for random errors; six never trip.
    return 6 * np.sqrt(steps**2 / 12 @ (other**2).T)


def as_shorts(name, columns=32):
    return name in ("F16", "BF16") and columns % 32 == 0


def product(library, threads, blocks, tokens, ids=None, *, repacked=True):
    with our_graph(library, threads, nodes=1) as graph:
        operands = [graph.weights(blocks) if repacked else graph.input(blocks), graph.input(tokens)]
        if ids is None:
            return graph.prepared(graph.op("mul_mat", *operands)).results()[0]
        return graph.prepared(graph.op("mul_mat_id", *operands, graph.input(ids))).results()[0]


def assert_same_bits(found, expected):
    assert np.array_equal(found.view(np.uint32).ravel(), expected.view(np.uint32).ravel())


def assert_product(found, weights, tokens, rounded, shorts=False):
    """Within float32's sums and, if activations are `rounded` to such a limit, half a step for each."""
    tokens = tokens.astype(np.float64)
    # A minimum is summed apart from the codes, so the largest weight bounds what cancels.
    allowed = 2e-6 * np.abs(tokens).sum(-1, keepdims=True) * np.abs(weights).max(-1) + 1e-30
    if rounded:
        allowed = allowed + rounding_error(tokens, rounded, weights)
    if shorts:
        rows = tokens.reshape(-1, tokens.shape[-1])
        # A group's largest weight becomes 2,048 or more.
        both = rounding_error(rows, 16383, weights) + rounding_error(weights, 2048, rows).T
        allowed = allowed + both.reshape(allowed.shape)
    expected = tokens @ weights.T
    assert (np.abs(found.reshape(expected.shape) - expected) <= allowed).all()


@pytest.mark.parametrize("name", TYPES)
def test_products_of_random_shapes(multiplier, name):
    rng = np.random.default_rng(TYPES.index(name))
    for count in TOKENS:
        shape = (int(rng.integers(32, 50 if count > 100 else 150)), random_columns(rng, name))
        blocks, weights = random_weights(rng, name, shape)
        rounded = name not in FLOATS and count % 3 == 0 and (95 if name.startswith("IQ2") else 127)
        exact = name not in FLOATS and not rounded
        tokens = (
            on_the_grid(rng, (count, shape[1]))
            if exact
            else rng.standard_normal((count, shape[1]), np.float32)
        )
        found = product(multiplier, int(rng.integers(1, 17)), blocks, tokens)
        assert_product(found, weights, tokens, rounded, as_shorts(name, shape[1]))


@pytest.mark.parametrize("name", TYPES)
def test_a_token_alone_gives_the_bits_that_it_gives_in_any_batch(multiplier, name):
    rng = np.random.default_rng(TYPES.index(name))
    # A gate, an adapter's matrices, a ragged matrix, and one whose panels are read several at a time.
    shapes = [(1, 768), (8, random_columns(rng, name)), (45, random_columns(rng, name)), (800, 256)]
    for shape in shapes + [(70, 8), (33, 1056)] * (name in FLOATS):
        blocks, _ = random_weights(rng, name, shape)
        tokens = rng.standard_normal((40 if shape[0] > 100 else 210, shape[1]), np.float32)
        whole = product(multiplier, int(rng.integers(1, 17)), blocks, tokens)[0, 0]
        for count in (1, 1, 2, 3, 4, 5, 7, 19, 33):
            some = rng.permutation(len(tokens))[:count]
            threads = int(rng.integers(1, 17)) if rng.random() < 0.3 else 1
            found = product(multiplier, threads, blocks, tokens[some], repacked=rng.random() < 0.7)
            assert_same_bits(found, whole[some])


@pytest.mark.parametrize("name", TYPES)
def test_an_expert_gives_the_bits_that_it_gives_as_a_matrix_of_its_own(multiplier, name):
    rng = np.random.default_rng(TYPES.index(name))
    blocks, _ = random_weights(rng, name, (4, 70, 256))
    tokens = rng.standard_normal((60, 1, 256), np.float32)
    ids = rng.choice(4, (60, 2), p=[0.85, 0.1, 0.03, 0.02]).astype(np.int32)
    matrices = [Blocks(data, blocks.kind, blocks.shape[1:]) for data in blocks.data]
    apart = np.array([product(multiplier, 1, each, tokens[:, 0])[0, 0] for each in matrices])
    for count, repacked in ((1, True), (1, False), (3, True), (60, True), (60, False)):
        threads = int(rng.integers(1, 17))
        found = product(multiplier, threads, blocks, tokens[:count], ids[:count], repacked=repacked)
        assert_same_bits(found, apart[ids[:count], np.arange(count)[:, None]])


@pytest.mark.parametrize("name", ["F32", "F16", "Q8_0", "Q4_K"])
@pytest.mark.parametrize("stack", [(1, 3), (2, 1), (2, 6)], ids=str)
def test_each_head_meets_its_own_matrix_of_a_stack(multiplier, name, stack):
    """As in latent attention, whose heads are a permuted view of the activations."""
    rng = np.random.default_rng(0)
    blocks, weights = random_weights(rng, name, (*stack, 37, 256))
    tokens = on_the_grid(rng, (2, 21, 6, 256))
    results = []
    for count, threads in ((21, 5), (1, 2)):
        with our_graph(multiplier, threads, nodes=1) as graph:
            matrices = graph.input(blocks, graph.buffer_type_for(blocks.kind, (37, 256)))
            heads = graph.op("permute", graph.input(tokens[:, :count]), 0, 2, 1, 3)
            results += graph.prepared(graph.op("mul_mat", matrices, heads)).results()
    assert_same_bits(results[1], results[0][:, :, :1].copy())
    for outer, head in np.ndindex(2, 6):
        matrix = weights[outer * stack[0] // 2, head * stack[1] // 6]
        assert_product(results[0][outer, head], matrix, tokens[outer, :, head], False, as_shorts(name))


@pytest.mark.parametrize("name", ["F16", "BF16"])
def test_halves_give_the_same_bits_after_they_get_their_layout_back(multiplier, name):
    rng = np.random.default_rng(0)
    blocks, _ = random_weights(rng, name, (70, 96))
    with our_graph(multiplier, 2, nodes=2) as graph:
        matrix, tokens = graph.weights(blocks), graph.input(rng.standard_normal((2, 96), np.float32))
        [before] = graph.prepared(graph.op("mul_mat", matrix, tokens)).results()
        view = graph.op("reshape_2d", matrix, c_int64(96), c_int64(70))
        [after] = graph.prepared(graph.op("mul_mat", view, tokens)).results()
    assert_same_bits(after, before)


def test_a_slice_of_a_weight_is_ours_and_a_product_of_activations_is_not(multiplier):
    rng = np.random.default_rng(0)
    blocks, weights = random_weights(rng, "F32", (40, 100))
    tokens = rng.standard_normal((2, 60), np.float32)
    with our_graph(multiplier, 2, nodes=1) as graph:
        part = graph.op(
            "view_2d", graph.weights(blocks), c_int64(60), c_int64(39), c_size_t(400), c_size_t(560)
        )
        first = graph.op("mul_mat", part, graph.input(tokens))
        found, _ = graph.prepared(first, graph.op("mul_mat", first, first)).results()
    assert_product(found, weights[1:, 40:], tokens, rounded=False)


@pytest.mark.parametrize("name", ["F16", "BF16"])
def test_halves_are_multiplied_as_shorts_without_overflow_and_a_nan_shows(multiplier, name):
    rng, kind = np.random.default_rng(0), GGMLQuantizationType[name]
    values = rng.standard_normal((45, 608), np.float32)
    values[:4] = np.array([[3], [-3], [0], [1e-6]])
    values[4, 70] = np.nan
    data = quants.quantize(values, kind)
    tokens = rng.standard_normal((40, 608), np.float32)
    tokens[:3] = np.array([[1], [-1e20], [0]])
    with our_graph(multiplier, 3, nodes=1) as graph:
        matrix = graph.weights(Blocks(data.view(np.uint8), int(kind), values.shape))
        found = graph.prepared(graph.op("mul_mat", matrix, graph.input(tokens))).results()[0][0, 0]
    assert np.isnan(found[:, 4]).all()
    weights = np.delete(quants.dequantize(data, kind).astype(np.float64), 4, 0)
    assert_product(np.delete(found, 4, 1), weights, tokens, rounded=False, shorts=True)


@pytest.mark.parametrize("name", HALVES)
def test_the_largest_codes_times_the_largest_activations_do_not_overflow(multiplier, name):
    rng = np.random.default_rng(0)
    signs = np.array([[1], [-1], [1e20], [1e-20], [0]], np.float32).repeat(256, 1)
    for filling in (0x00, 0x77, 0x7F, 0x80, 0xFF):
        blocks, weights = random_weights(rng, name, (32, 256), filling)
        for tokens in (signs[:2], signs):
            assert_product(product(multiplier, 1, blocks, tokens), weights, tokens, rounded=False)


@pytest.mark.parametrize("name", [name for name in HALVES if name.startswith(("IQ1", "IQ2", "IQ3"))])
def test_no_entry_of_a_code_book_is_misread_or_overflows(multiplier, name):
    """Each entry is drawn about eight times or more. A token has one row's signs, so that all adds up."""
    blocks, weights = random_weights(np.random.default_rng(0), name, (512, 256))
    tokens = np.sign(weights).astype(np.float32)
    assert_product(product(multiplier, 1, blocks, tokens), weights, tokens, rounded=False)


@pytest.mark.parametrize("name", ["F16", "Q8_0", "Q4_K"])
def test_a_nan_shows_in_its_own_token_alone(multiplier, name):
    blocks, _ = random_weights(np.random.default_rng(0), name, (32, 256))
    tokens = np.ones((3, 256), np.float32)
    tokens[1, 40] = np.nan
    with our_graph(multiplier, 2, nodes=1) as graph:
        [found] = graph.prepared(graph.op("mul_mat", graph.weights(blocks), graph.input(tokens))).results()
    assert np.isnan(found[0, 0]).mean(axis=1).tolist() == [0, 1, 0]


@pytest.mark.parametrize("name", TYPES)
def test_each_token_meets_the_experts_that_it_chose(multiplier, name):
    rng = np.random.default_rng(TYPES.index(name))
    for count, has_own_inputs in ((1, False), (2, True), (19, False), (150, True)):
        experts, used, rows = int(rng.integers(3, 9)), int(rng.integers(1, 4)), int(rng.integers(32, 70))
        blocks, weights = random_weights(rng, name, (experts, rows, 256))
        # Uneven, so that one expert gets more than a batch and another may get nothing.
        ids = np.minimum(rng.geometric(0.6, (count, used)) - 1, experts - 1).astype(np.int32)
        ids[count // 2, 0] = -1 if count > 1 else ids[0, 0]
        tokens = on_the_grid(rng, (count, used if has_own_inputs else 1, 256))
        found = product(multiplier, int(rng.integers(1, 17)), blocks, tokens, ids)[0]
        inputs = np.broadcast_to(tokens, (count, used, 256))
        assert not found[ids == -1].any()
        for expert in range(experts):
            shorts = as_shorts(name) and (ids == expert).any()
            assert_product(found[ids == expert], weights[expert], inputs[ids == expert], False, shorts)


def test_products_of_one_input_are_computed_together(multiplier):
    rng = np.random.default_rng(0)
    names = ["Q4_K", "Q4_K", "Q6_K", "F16", "F32"]
    matrices = [random_weights(rng, name, (33 + 7 * at, 512)) for at, name in enumerate(names)]
    tokens = on_the_grid(rng, (2, 105, 512))
    with our_graph(multiplier, 3, nodes=5) as graph:
        shared = graph.input(tokens)
        results = graph.prepared(
            *(graph.op("mul_mat", graph.weights(each), shared) for each, _ in matrices)
        ).results()
    for name, found, (_, weights) in zip(names, results, matrices, strict=True):
        assert_product(found, weights, tokens, rounded=False, shorts=as_shorts(name))


@pytest.mark.parametrize("name", TYPES)
def test_repacked_embeddings_lose_nothing(multiplier, name):
    rng = np.random.default_rng(2)
    blocks, weights = random_weights(rng, name, (77, 512))
    ids = rng.permutation(77).astype(np.int32)
    # Rows of plain floats are ours to copy as well.
    with our_graph(multiplier, 4, nodes=2 if name == "F32" else 1) as graph:
        table = graph.empty(blocks.kind, blocks.shape)
        bind("ggml_set_name", None, Tensor, c_char_p)(table, b"token_embd.weight")
        graph.place(table, graph.buffer(graph.buffer_type_for(blocks.kind, blocks.shape), blocks.data.nbytes))
        ggml.backend_tensor_set(table, blocks.data.ctypes.data, 0, blocks.data.nbytes)
        [looked_up] = graph.prepared(graph.op("get_rows", table, graph.input(ids))).results()
        # llama.cpp reads this view itself, so the matrix gets its own layout back.
        view = graph.op("reshape_2d", table, 512, 77)
        [restored] = graph.prepared(graph.op("get_rows", view, graph.input(ids))).results()
    assert np.array_equal(looked_up, restored)
    assert np.allclose(restored[0, 0], weights[ids], rtol=1e-5, atol=1e-6)
