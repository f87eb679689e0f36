"""Recurrent layers against float64, in the graphs that llama.cpp builds round its cache of states."""

from ctypes import c_int64, c_size_t
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest

from tests.support.kernels import our_graph

CELLS = 7


def view(graph, tensor, shape, strides, offset=0):
    """In ggml's order and in floats. `strides` are those of the outer dimensions."""
    sizes = [c_size_t(4 * each) for each in (*strides, offset)]
    return graph.op(f"view_{len(shape)}d", tensor, *map(c_int64, shape), *sizes)


def shaped(graph, tensor, *shape):
    return graph.op(f"reshape_{len(shape)}d", tensor, *map(c_int64, shape))


@dataclass
class Batch:
    """The cells from `head` on take the states in the rows `ids`: first the batch's, then idle ones."""

    head: int
    ids: np.ndarray
    sequences: int
    # A plane of the cache for each token that can be taken back, and one for the latest states.
    planes: int

    @property
    def idle(self):
        return len(self.ids) - self.sequences

    def idle_store(self, graph, cache, gathered, size, skipped=0):
        if not self.idle:
            return []
        moved = view(graph, gathered, (size, self.idle), [size], (self.sequences - skipped) * size)
        cells = view(graph, cache, (size, self.idle), [size], (self.head + self.sequences) * size)
        return [graph.op("cpy", moved, cells)]

    def cache_after(self, cache, states):
        """`states` has the batch's states after each token."""
        after = cache.astype(np.float64)
        after[self.head : self.head + len(self.ids)] = cache[self.ids]
        for plane, each in enumerate(states[::-1][: self.planes]):
            after[plane * CELLS + self.head :][: self.sequences] = each.reshape(self.sequences, -1)
        return after


def random_batch(rng):
    """States stay, change places, are shared, come from outside the batch, or come from a snapshot."""
    sequences, idle, planes = (int(rng.integers(*bounds)) for bounds in ((1, 5), (0, 3), (1, 4)))
    head = int(rng.integers(CELLS - sequences - idle + 1))
    cells = head + np.arange(sequences + idle)
    ids = [cells, rng.permutation(cells), rng.integers(CELLS, size=len(cells))][rng.integers(3)]
    return Batch(
        head, (ids + CELLS * rng.integers(planes, size=len(ids))).astype(np.int32), sequences, planes
    )


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


class Recurrence:
    """Inputs are [sequences, tokens, ...]. A state is too long for a copy of it to be ours by itself."""

    size: int

    def result_nodes(self, graph, node, cache, batch, tokens):
        count, snapshots = batch.sequences, min(tokens, batch.planes)
        outputs, shape = count * tokens * self.size // self.width, (self.size, count, snapshots)
        states = view(graph, node, shape, [self.size, self.size * count], outputs)
        cells = view(graph, cache, shape, [self.size, self.size * CELLS], batch.head * self.size)
        rows = view(graph, node, (outputs // count // tokens, count * tokens), [self.size // self.width])
        return graph.op("cpy", states, cells), graph.op("cont", rows)


class DeltaRule(Recurrence):
    def __init__(self, rng, gates):
        self.width, self.heads = [(128, 2), (48, 8), (16, 66)][rng.integers(3)]
        self.size, self.gates = self.heads * self.width**2, self.width if gates == "channel" else 1

    def inputs(self, rng, *batch):
        queries, keys = normal(rng, 2, *batch, self.heads // 2, self.width) / np.float32(self.width**0.5)
        gates = -(normal(rng, *batch, self.heads, self.gates) ** 4) / 4
        betas = rng.random((*batch, self.heads, 1), np.float32)
        return queries, keys, normal(rng, *batch, self.heads, self.width), gates, betas

    def step(self, state, query, key, value, gate, beta):
        query, key = np.tile(query, (1, 2, 1)), np.tile(key, (1, 2, 1))
        state = state.reshape(-1, self.heads, self.width, self.width) * np.exp(gate)[:, :, None]
        state += (beta * (value - np.einsum("shrc,shc->shr", state, key)))[..., None] * key[:, :, None]
        return state, np.einsum("shrc,shc->shr", state, query) / self.width**0.5

    def nodes(self, graph, cache, batch, inputs):
        gathered = graph.op("get_rows", cache, graph.input(batch.ids))
        states = view(graph, gathered, (self.size, batch.sequences), [self.size])
        states = shaped(graph, states, self.width, self.width, self.heads, batch.sequences)
        node = graph.op("gated_delta_net", *map(graph.input, inputs), states, c_int64(batch.planes))
        results = self.result_nodes(graph, node, cache, batch, inputs[0].shape[1])
        return [*batch.idle_store(graph, cache, gathered, self.size), *results]

    def node_count(self, batch):
        return 4 + bool(batch.idle)


class Mamba2(Recurrence):
    def __init__(self, rng):
        self.width, self.rows, self.heads = [(128, 48, 4), (16, 64, 18)][rng.integers(2)]
        self.size, self.rates = self.heads * self.rows * self.width, -rng.random((self.heads, 1), np.float32)

    def inputs(self, rng, *batch):
        keys, queries = normal(rng, 2, *batch, 2, self.width) / np.float32(self.width**0.5)
        return normal(rng, *batch, self.heads, self.rows), 2 * normal(rng, *batch, self.heads), keys, queries

    def step(self, state, value, time_step, key, query):
        key, query = (np.repeat(each, self.heads // 2, 1) for each in (key, query))
        step = np.logaddexp(0, time_step)[..., None]
        state = state.reshape(-1, self.heads, self.rows, self.width) * np.exp(step * self.rates)[..., None]
        state += (step * value)[..., None] * key[:, :, None]
        return state, np.einsum("shrc,shc->shr", state, query)

    def nodes(self, graph, cache, batch, inputs):
        values, steps, keys, queries = map(graph.input, inputs)
        table = shaped(graph, cache, self.width, self.rows, self.heads, CELLS * batch.planes)
        ids = graph.input(batch.ids)
        operands = (
            values,
            steps,
            graph.input(self.rates),
            keys,
            queries,
            view(graph, ids, [batch.sequences], []),
        )
        node = graph.op("ssm_scan", table, *operands, c_int64(batch.planes))
        store, outputs = self.result_nodes(graph, node, cache, batch, inputs[0].shape[1])
        gathered = graph.op("get_rows", cache, view(graph, ids, [len(batch.ids) - 1], [], 1))
        # The outputs are listed twice, so that the scan comes before the gather.
        return [outputs, *batch.idle_store(graph, cache, gathered, self.size, skipped=1), store, outputs]

    def node_count(self, batch):
        return 3 + 2 * bool(batch.idle)


class Convolution:
    def __init__(self, rng):
        self.channels, self.kept = [(1104, 3), (48, 2)][rng.integers(2)]
        self.size, self.weights = self.channels * self.kept, normal(rng, self.channels, self.kept + 1)

    def inputs(self, rng, *batch):
        return [normal(rng, *batch, self.channels)]

    def step(self, state, fresh):
        window = np.concatenate([state.reshape(-1, self.channels, self.kept), fresh[..., None]], -1)
        return window[..., 1:], (window * self.weights).sum(-1)

    def window(self, graph, past, fresh):
        past = shaped(graph, past, self.kept, self.channels, len(fresh))
        return graph.op("concat", past, graph.op("transpose", graph.input(fresh)), 0)

    def nodes(self, graph, cache, batch, inputs):
        count, tokens, size = batch.sequences, inputs[0].shape[1], self.size
        gathered = graph.op("get_rows", cache, graph.input(batch.ids))
        window = self.window(graph, view(graph, gathered, (size, count), [size]), inputs[0])
        strides, ends = [self.kept + tokens, (self.kept + tokens) * self.channels], min(tokens, batch.planes)
        if batch.planes == 1:
            end = view(graph, window, (self.kept, self.channels, count), strides, tokens)
            store = graph.op("cpy", end, view(graph, cache, (size, count), [size], batch.head * size))
        else:
            read = view(
                graph, window, (self.kept, ends, self.channels, count), [1, *strides], tokens - ends + 1
            )
            shape = self.kept, batch.planes, self.channels, count
            cells = view(graph, cache, shape, [CELLS * size, self.kept, size], batch.head * size)
            store = graph.op("set_rows", cells, read, graph.input(np.arange(ends, dtype=np.int32)[::-1]))
        outputs = graph.op("ssm_conv", window, graph.input(self.weights))
        return [*batch.idle_store(graph, cache, gathered, size), store, outputs]

    def node_count(self, batch):
        return 4 + bool(batch.idle)


LAYERS = {
    "delta rule, a gate for each head": lambda rng: DeltaRule(rng, "head"),
    "delta rule, a gate for each channel": lambda rng: DeltaRule(rng, "channel"),
    "mamba-2": Mamba2,
    "convolution": Convolution,
}


def computed(library, rng, layer, cache, batch, inputs):
    """The outputs as [sequences, tokens, values], and the cache afterwards."""
    with our_graph(library, int(rng.integers(1, 17)), layer.node_count(batch)) as graph:
        states = graph.input(cache)
        *_, outputs, after = graph.prepared(*layer.nodes(graph, states, batch, inputs), states).results()
    return outputs.reshape(*inputs[0].shape[:2], -1), after[0, 0]


def expected_of(layer, cache, batch, inputs):
    states, outputs = [cache[batch.ids[: batch.sequences]].astype(np.float64)], []
    for token in range(inputs[0].shape[1]):
        state, output = layer.step(states[-1], *(each[:, token].astype(np.float64) for each in inputs))
        states.append(state)
        outputs.append(output.reshape(batch.sequences, -1))
    return np.stack(outputs, 1), batch.cache_after(cache, states[1:])


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_and_the_whole_cache(library, name):
    rng = np.random.default_rng(0)
    for _ in range(16):
        layer, batch = LAYERS[name](rng), random_batch(rng)
        cache = normal(rng, CELLS * batch.planes, layer.size)
        inputs = layer.inputs(rng, batch.sequences, int(rng.choice([1, 1, 2, 3, 11])))
        found = computed(library, rng, layer, cache, batch, inputs)
        for ours, expected in zip(found, expected_of(layer, cache, batch, inputs), strict=True):
            assert np.abs(ours - expected).max() < 1e-5


@pytest.mark.parametrize("name", LAYERS)
def test_a_sequence_alone_in_chunks_gets_the_same_bits(library, name):
    """Each chunk runs two tokens too far, which the next takes back, as with a draft that is refused."""
    rng = np.random.default_rng(1)
    for _ in range(3):
        layer, batch = LAYERS[name](rng), random_batch(rng)
        cache, inputs = normal(rng, CELLS * batch.planes, layer.size), layer.inputs(rng, batch.sequences, 40)
        together, after = computed(library, rng, layer, cache, batch, inputs)
        own, source = np.tile(cache[batch.ids[0]], (3 * CELLS, 1)), 0
        cuts = [0, *sorted(rng.choice(np.arange(1, 38), 3, replace=False)), 39, 40]
        for start, end in pairwise(cuts):
            back = min(2, 40 - end)
            chunk = [each[:1, start : end + back] for each in inputs]
            alone, own = computed(library, rng, layer, own, Batch(0, np.int32([source]), 1, 3), chunk)
            assert np.array_equal(alone[0], together[0, start : end + back])
            source = back * CELLS
        assert np.array_equal(own[0], after[batch.head])


def test_states_that_the_caller_reads_stay_where_llama_cpp_puts_them(library):
    rng = np.random.default_rng(2)
    layer, batch = DeltaRule(rng, "head"), Batch(0, np.int32([0, 1]), 2, 1)
    cache, inputs = normal(rng, CELLS, layer.size), layer.inputs(rng, 2, 5)
    outputs, after = computed(library, rng, layer, cache, batch, inputs)
    with our_graph(library, 3, nodes=1) as graph:
        states = graph.input(cache[:2].reshape(2, layer.heads, layer.width, layer.width))
        [found] = graph.prepared(
            graph.op("gated_delta_net", *map(graph.input, inputs), states, c_int64(1))
        ).results()
    assert np.array_equal(found.ravel(), np.concatenate([outputs.ravel(), after[:2].ravel()]))


def test_a_window_that_the_caller_reads_keeps_its_layout(library):
    rng = np.random.default_rng(2)
    layer, batch = Convolution(rng), Batch(0, np.int32([0, 1]), 2, 1)
    cache, [fresh] = normal(rng, CELLS, layer.size), layer.inputs(rng, 2, 5)
    outputs, _ = computed(library, rng, layer, cache, batch, [fresh])
    with our_graph(library, 3, nodes=1) as graph:
        window = layer.window(graph, graph.input(cache[:2]), fresh)
        joined, found = graph.prepared(
            window, graph.op("ssm_conv", window, graph.input(layer.weights))
        ).results()
    assert np.array_equal(joined[0, ..., layer.kept :], fresh.swapaxes(1, 2))
    assert np.array_equal(found[0], outputs)
