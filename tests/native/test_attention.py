"""Attention against float64, and each query against itself alone."""

from dataclasses import dataclass, replace
from itertools import pairwise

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
CACHES = ["F16", "BF16", "Q8_0", "Q4_0"]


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
    # By cell: its position, and its x, y and token. None is a graph without a cache.
    positions: tuple[np.ndarray, np.ndarray] | None = None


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


def attend(library, case, queries, k, v, sinks):
    with our_graph(library, case.threads, nodes=1) as graph:
        inputs = [graph.input(each) for each in (queries, k, v)]
        # Laid out as llama.cpp has them: a token's heads lie side by side.
        operands = [graph.op("permute", each, 0, 2, 1, 3) for each in inputs]
        operands.append(graph.input(case.mask[:, None].astype(np.float16)) if case.has_mask else None)
        if case.kv_rows is not None:
            operands.append(graph.input(case.kv_rows.astype(np.int32)))
        name = "flash_attn_ext" if case.kv_rows is None else "flash_attn_ext_rows"
        node = graph.op(name, *operands, case.sizes[0] ** -0.5, case.max_bias, case.soft_cap)
        if case.has_sinks:
            bind("ggml_flash_attn_ext_add_sinks", None, type(node), type(node))(node, graph.input(sinks))
        layers = [(inputs[1].value, *(each.ctypes.data for each in case.positions))] if case.positions else []
        with library.knowing_positions(layers):
            return graph.prepared(node).results()[0]


def check(library, rng, case):
    slices, count, columns = case.mask.shape
    heads, cells = case.kv_heads * case.group, case.cells or columns
    queries = case.spread * rng.standard_normal((slices, count, heads, case.sizes[0]), np.float32)
    (k, keys), (v, values) = (
        cache(rng, name, (cells, case.kv_heads, size))
        for name, size in zip(case.caches, case.sizes, strict=True)
    )
    sinks = rng.normal(0, 3, heads).astype(np.float32) if case.has_sinks else np.full(heads, -np.inf)
    found = attend(library, case, queries, k, v, sinks)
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


class Tokens:
    """Sequences that start alike, and then part. Any of their queries can be computed in any batch."""

    def __init__(self, rng, case, window, has_image):
        self.rng, self.case, self.window = rng, case, window
        shared = int(rng.choice([0, 40, 300]))
        ends = shared + np.cumsum([0, *rng.integers(1, 200, 4)])
        self.sequences = [np.r_[:shared, start:end] for start, end in pairwise(ends)]
        self.positions, self.places = np.zeros(ends[-1], np.int32), np.zeros((ends[-1], 3), np.int32)
        for tokens in self.sequences:
            index = np.arange(len(tokens))
            # An image's 150 tokens share position 20.
            in_image = (index - 20).clip(0, 149) * has_image
            self.positions[tokens] = index - in_image
            self.places[tokens, :2] = np.transpose([in_image % 15, in_image // 15])
        heads = case.kv_heads * case.group
        self.queries = case.spread * rng.standard_normal((ends[-1], heads, case.sizes[0]), np.float32)
        self.caches = [
            cache(rng, name, (ends[-1], case.kv_heads, size))[0]
            for name, size in zip(case.caches, case.sizes, strict=True)
        ]
        self.sinks = rng.normal(0, 3, heads).astype(np.float32)

    def computed(self, library, runs, threads, *, as_slices=False):
        """Each run is a sequence and a range in it. The cells lie anywhere, and somewhere else each time."""
        stored = self.rng.permutation(len(self.positions))
        cell_of = np.argsort(stored)
        asked = [(self.sequences[sequence], at) for sequence, places in runs for at in places]
        mask = np.full((len(asked), len(stored)), -np.inf)
        for row, (tokens, at) in zip(mask, asked, strict=True):
            seen = tokens[max(at + 1 - self.window, 0) : at + 1]
            distances = self.positions[seen] - self.positions[tokens[at]]
            row[cell_of[seen]] = distances if self.case.max_bias else 0
        slices = len(runs) if as_slices else 1
        case = replace(self.case, mask=mask.reshape(slices, -1, len(stored)), threads=threads)
        case.positions = self.positions[stored], self.places[stored]
        case.kv_rows = np.tile(np.arange(len(stored)), (slices, 1)) if as_slices else None
        queries = self.queries[[tokens[at] for tokens, at in asked]]
        k, v = (each._replace(data=each.data[stored]) for each in self.caches)
        found = attend(library, case, queries.reshape(slices, -1, *queries.shape[1:]), k, v, self.sinks)
        return found.reshape(len(asked), -1)


@pytest.mark.parametrize("seed", range(16))
def test_a_query_has_the_same_bits_alone_and_in_any_batch(library, seed):
    rng = np.random.default_rng(seed)
    case = Case(None, sizes=[(32, 32), (64, 64), (80, 80), (192, 128)][seed % 4])
    case.kv_heads, case.group = int(rng.integers(1, 4)), int(rng.choice([1, 2, 3, 4, 8, 20]))
    case.caches = tuple(rng.choice(CACHES if case.sizes[0] % 32 == 0 else CACHES[:2], 2))
    case.soft_cap, case.has_sinks = float(rng.choice([0, 0, 3])), rng.random() < 0.4
    case.max_bias, case.spread = 8.0 * (seed % 7 == 6), float(rng.choice([1, 1, 60]))
    window = [10**9, 10**9, 150, 10**9, 7][seed % 5]
    tokens = Tokens(rng, case, window, has_image=seed % 5 == 1)
    ends = [len(each) for each in tokens.sequences]

    for most, as_slices in ((1, True), (1, False), (4, False), (120, False)):
        counts = np.minimum(rng.integers(1, most + 1, len(ends)), ends)
        runs = [
            (at, range(end - count, end)) for at, (end, count) in enumerate(zip(ends, counts, strict=True))
        ]
        together = tokens.computed(library, runs, int(rng.integers(1, 17)), as_slices=as_slices)
        for (sequence, places), rows in zip(runs, np.split(together, np.cumsum(counts)[:-1]), strict=True):
            at = int(rng.integers(len(places)))
            [alone] = tokens.computed(library, [(sequence, [places[at]])], int(rng.choice([1, 1, 5])))
            assert alone.any() and np.array_equal(alone, rows[at])


@pytest.mark.parametrize("reach", [10**9, 64])
def test_a_passage_has_the_same_bits_alone_and_packed_with_others(library, reach):
    rng = np.random.default_rng(0)
    passage = np.arange(5).repeat([33, 1, 300, 2, 140])
    index = np.arange(len(passage))
    mask = seeing((passage[:, None] == passage) & (abs(index[:, None] - index) <= reach))
    queries = rng.standard_normal((1, len(passage), 2, 32), np.float32)
    k, v = rng.standard_normal((2, len(passage), 2, 32)).astype(np.float16)
    packed = attend(library, Case(mask[None], sizes=(32, 32), threads=7), queries, k, v, None)
    for own in (passage == each for each in range(5)):
        case = Case(mask[own][:, own][None], sizes=(32, 32), threads=1)
        assert np.array_equal(attend(library, case, queries[:, own], k[own], v[own], None), packed[:, own])
