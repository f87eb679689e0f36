"""Turns logits into weights and picks among them, without sorting the vocabulary."""

import numpy as np
from numpy.typing import NDArray

Row = NDArray[np.float32]
Places = NDArray[np.intp]

_BLOCK = 256
# Below this, dividing by the temperature overflows float32.
GREEDY_BELOW = 1e-5
# Weights under e**-80 would be denormal numbers, which are slow.
_LOWEST_EXPONENT = -80.0


def weights_of(logits: Row, highest: np.float32, temperature: float) -> Row:
    """In place. The likeliest token weighs 1."""
    logits -= highest
    logits *= np.float32(1 / temperature)
    np.maximum(logits, _LOWEST_EXPONENT, out=logits)
    return np.exp(logits, out=logits)


def nucleus(weights: Row, top_p: float, min_p: float) -> Places:
    if top_p >= 1:
        return np.flatnonzero(weights >= min_p)
    wanted = top_p * float(weights.sum())
    # The nucleus is nearly always among the few heavy tokens, so only those are sorted.
    for floor in (1e-2, 1e-4, 1e-6, 0.0):
        places = np.flatnonzero(weights >= max(floor, min_p))
        heavy = weights[places]
        if floor <= min_p or heavy.sum() >= wanted:
            break
    order = np.argsort(-heavy)
    return places[order[: np.searchsorted(heavy[order].cumsum(dtype=np.float64), wanted) + 1]]


def place_at(weights: Row, fraction: float) -> int:
    """Where the running sum passes this fraction of the total: first by block, then within it."""
    start = 0
    if len(weights) > 4 * _BLOCK:
        sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        running = sums.cumsum(dtype=np.float64)
        target = fraction * running[-1]
        block = int(running.searchsorted(target, "right"))
        fraction = min(1 - (running[block] - target) / sums[block], 1 - 1e-9)
        start = block * _BLOCK
        weights = weights[start : start + _BLOCK]
    running = weights.cumsum(dtype=np.float64)
    return start + int(running.searchsorted(max(fraction, 1e-12) * running[-1], "right"))


def top_places(logits: Row, count: int) -> Places:
    """The places of the highest logits, highest first."""
    if count * _BLOCK >= len(logits):
        places = np.arange(len(logits))
    else:
        # At least `count` logits reach the count-th highest of the blocks' maxima.
        maxima = np.maximum.reduceat(logits, np.arange(0, len(logits), _BLOCK))
        places = np.flatnonzero(logits >= np.partition(maxima, -count)[-count])
    if count < len(places):
        places = places[np.argpartition(logits[places], -count)[-count:]]
    return places[np.argsort(-logits[places], kind="stable")]
