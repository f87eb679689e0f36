"""Attention against float64."""

from dataclasses import dataclass

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from fitserve.llama.bindings.library import bind
from fitserve.llama.measuring.graph import Blocks
from tests.support.kernels import our_graph

HEAD_SIZES = [
    (32, 32),
    (64, 64),
    (80, 80),
    (96, 96),
    (112, 112),
    (128, 128),
    (192, 128),
    (256, 256),
    (576, 512),
]
CACHES = ["F16", "BF16", "Q8_0"]


@dataclass
class Case:
    # [slices, queries, columns], and the cell of each column.
    mask: np.ndarray
    kv_rows: np.ndarray | None = None
    cells: int = 0
    sizes: tuple[int, int] = (64, 64)
    kv_heads: int = 2
    group: int = 3
    caches: tuple[str, str] = ("F16", "F16")
    soft_cap: float = 0.0
    max_bias: float = 0.0
    has_sinks: bool = False
    has_mask: bool = True
    spread: float = 1.0
    threads: int = 2


def cache(rng, name, shape):
    kind = GGMLQuantizationType[name]
    data = quants.quantize(rng.standard_normal(shape, np.float32), kind).view(np.uint8)
    return Blocks(data, int(kind), shape), quants.dequantize(data, kind).astype(np.float64)


def slopes(heads, max_bias):
    whole = 2 ** int(np.log2(heads))
    powers = [head + 1 if head < whole else head - whole + 0.5 for head in range(heads)]
    return 2 ** (-max_bias * np.array(powers) / whole)


def reference(case, queries, keys, values, sinks):
    """By slice. `queries` is [slices, queries, heads, size], and the caches [cells, heads, size]."""
    for at, mask in enumerate(case.mask.astype(np.float64)):
        cells = np.arange(mask.shape[1]) if case.kv_rows is None else case.kv_rows[at]
        k, v = (each[cells].repeat(case.group, 1).transpose(1, 0, 2) for each in (keys, values))
        scores = queries[at].transpose(1, 0, 2) @ k.transpose(0, 2, 1) * case.sizes[0] ** -0.5
        if case.soft_cap:
            scores = case.soft_cap * np.tanh(scores / case.soft_cap)
        scores += slopes(len(scores), case.max_bias)[:, None, None] * np.where(cells < 0, -np.inf, mask)
        highest = np.maximum(scores.max(-1, keepdims=True), np.maximum(sinks[:, None, None], -1e30))
        weights = np.exp(scores - highest)
        total = weights.sum(-1, keepdims=True) + np.exp(sinks[:, None, None] - highest)
        yield (weights @ v / np.maximum(total, 1e-300)).transpose(1, 0, 2)


def check(library, rng, case):
    slices, count, columns = case.mask.shape
    heads, cells = case.kv_heads * case.group, case.cells or columns
    queries = case.spread * rng.standard_normal((slices, count, heads, case.sizes[0]), np.float32)
    (k, keys), (v, values) = (
        cache(rng, name, (cells, case.kv_heads, size))
        for name, size in zip(case.caches, case.sizes, strict=True)
    )
    sinks = rng.normal(0, 3, heads).astype(np.float32) if case.has_sinks else np.full(heads, -np.inf)
    with our_graph(library, case.threads, nodes=1) as graph:
        # Laid out as llama.cpp has them: a token's heads lie side by side.
        operands = [graph.op("permute", graph.input(each), 0, 2, 1, 3) for each in (queries, k, v)]
        operands.append(graph.input(case.mask[:, None].astype(np.float16)) if case.has_mask else None)
        if case.kv_rows is not None:
            operands.append(graph.input(case.kv_rows.astype(np.int32)))
        name = "flash_attn_ext" if case.kv_rows is None else "flash_attn_ext_rows"
        node = graph.op(name, *operands, case.sizes[0] ** -0.5, case.max_bias, case.soft_cap)
        if case.has_sinks:
            bind("ggml_flash_attn_ext_add_sinks", None, type(node), type(node))(node, graph.input(sinks))
        [found] = graph.prepared(node).results()
    expected = np.array(list(reference(case, queries.astype(np.float64), keys, values, sinks)))
    assert np.abs(found - expected).max() < 2e-5 * max(case.spread, 1)


def seeing(visible):
    return np.where(visible, 0.0, -np.inf)


def causal(count, depth, window=10**9):
    behind = depth + np.arange(count)[:, None] - np.arange(depth + count + 5)
    return seeing((behind >= 0) & (behind < window))[None]


@pytest.mark.parametrize("sizes", HEAD_SIZES)
def test_random_shapes(library, sizes):
    rng = np.random.default_rng(sizes[0])
    caches = CACHES if sizes[0] % 32 == 0 else CACHES[:2]
    for count in (1, 1, 1, 2, 3, 5, 17, 70):
        window = int(rng.choice([7, 150, 10**9]))
        case = Case(causal(count, int(rng.integers(0, 700 if count < 9 else 150)), window), sizes=sizes)
        case.kv_heads, case.group = int(rng.integers(1, 4)), int(rng.choice([1, 2, 3, 4, 5, 7]))
        case.caches, case.threads = tuple(rng.choice(caches, 2)), int(rng.integers(1, 17))
        case.soft_cap, case.has_sinks = float(rng.choice([0, 0, 3])), rng.random() < 0.4
        check(library, rng, case)


@pytest.mark.parametrize(("count", "kv_heads", "group"), [(600, 1, 1), (1, 40, 1), (2, 1, 128), (1, 5, 12)])
def test_many_queries_or_many_heads(library, count, kv_heads, group):
    case = Case(causal(count, 300), sizes=(32, 32), kv_heads=kv_heads, group=group, threads=5)
    check(library, np.random.default_rng(0), case)


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("spread", [1e-20, 300.0])
def test_extreme_scores(library, count, spread):
    check(library, np.random.default_rng(0), Case(causal(count, 400), spread=spread, has_sinks=True))


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("group", [1, 8])
def test_a_row_that_sees_nothing_is_zero(library, has_sinks, group):
    mask = causal(9, 0)
    mask[0, [0, 2, 8]] = -np.inf
    check(library, np.random.default_rng(0), Case(mask, group=group, has_sinks=has_sinks))
    check(
        library,
        np.random.default_rng(0),
        Case(np.full((1, 1, 300), -np.inf), group=group, has_sinks=has_sinks),
    )


@pytest.mark.parametrize("count", [1, 30])
def test_alibi(library, count):
    mask = causal(count, 300)
    mask -= np.abs(300 + np.arange(count)[:, None] - np.arange(mask.shape[2]))
    check(library, np.random.default_rng(0), Case(mask, max_bias=8.0, threads=4))


def test_passages_that_see_only_themselves_or_everything(library):
    rng = np.random.default_rng(0)
    passage = np.arange(7).repeat([1, 33, 2, 120, 5, 1, 17])
    check(library, rng, Case(seeing(passage[:, None] == passage)[None], group=1))
    check(library, rng, Case(np.zeros((1, 21, 77)), has_mask=False))


def scattered_sequences(rng, count):
    """Each one's cells, anywhere in the cache. All share a short start, and two parties a long one each."""
    free = iter(rng.permutation(2000).tolist())
    start, *parties = ([next(free) for _ in range(length)] for length in (70, 300, 130))
    own = [[next(free) for _ in range(rng.integers(6, 30))] for _ in range(count)]
    return [start + [*parties, []][at % 3] + cells for at, cells in enumerate(own)]


@pytest.mark.parametrize(("sequences", "count", "group"), [(2, 1, 1), (7, 1, 3), (40, 1, 4), (5, 3, 2)])
def test_sequences_with_lists_of_cells_and_shared_prefixes(library, sequences, count, group):
    rng = np.random.default_rng(sequences)
    kv_rows, mask = np.full((sequences, 512), -1), np.zeros((sequences, count, 512))
    for at, cells in enumerate(scattered_sequences(rng, sequences)):
        kv_rows[at, : len(cells)] = sorted(cells)
        for query in range(count):
            mask[at, query, np.isin(kv_rows[at], cells[len(cells) - count + query + 1 :])] = -np.inf
    check(
        library, rng, Case(mask, kv_rows, cells=2000, group=group, has_sinks=True, threads=sequences % 7 + 2)
    )


def test_runs_of_unequal_length_in_one_batch(library):
    rng = np.random.default_rng(0)
    rows = [
        np.isin(np.arange(2000), cells[: len(cells) - behind])
        for cells, count in zip(scattered_sequences(rng, 6), (1, 1, 4, 50, 1, 2), strict=True)
        for behind in reversed(range(count))
    ]
    check(library, rng, Case(seeing(np.array(rows))[None], threads=3))


def test_a_mask_of_no_pattern(library):
    rng = np.random.default_rng(0)
    mask = rng.choice([0, 0, -np.inf, -1.5], (2, 11, 203))
    check(library, rng, Case(mask, rng.integers(-1, 150, (2, 203)), cells=150))
