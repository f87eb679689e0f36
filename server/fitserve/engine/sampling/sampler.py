"""From a row of logits to a token, in a few passes over the vocabulary and without sorting it."""

import math
import random
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fitserve.core.errors import EngineError
from fitserve.core.request import Sampling, TokenLogprobs

Row = NDArray[np.float32]

_BLOCK = 256
# Below this, dividing by the temperature overflows float32.
_GREEDY_BELOW = 1e-5
# Weights under e**-80 would be denormal numbers, which are slow.
_LOWEST_EXPONENT = -80.0
# What all unlikely tokens together are offered at, where the likeliest weighs 1.
_TAIL_WEIGHT = 0.5
_NOT_A_NUMBER = "The model's logits are not numbers. The file may be damaged, or its precision too low."


class Sampler:
    """Applies bias, penalties, the mask, temperature, top-k, top-p and min-p, in that order."""

    def __init__(self, settings: Sampling, prompt: Sequence[int], banned: Collection[int]) -> None:
        self._settings = settings
        self._random = random.Random(settings.seed)
        self._banned = banned
        self._counts: Counter[int] = Counter()
        self._recent = list(prompt) if settings.repeat_penalty != 1 else []

    @cached_property
    def _bias(self) -> tuple[NDArray[np.intp], Row]:
        """Made at the first token, so that thousands of waiting choices cost no time."""
        bias = {**self._settings.logit_bias, **dict.fromkeys(self._banned, -math.inf)}
        return np.fromiter(bias, np.intp, len(bias)), np.fromiter(bias.values(), np.float32, len(bias))

    def accept(self, token: int) -> None:
        if self._settings.presence_penalty or self._settings.frequency_penalty:
            self._counts[token] += 1
        if self._settings.repeat_penalty != 1:
            self._recent.append(token)

    def sample(self, logits: Row, allowed: NDArray[np.bool_] | None = None) -> int:
        """Overwrites `logits`."""
        self._adjust(logits)
        tokens = None
        if allowed is not None:
            tokens = np.flatnonzero(allowed[: len(logits)])
            logits = logits[tokens]
        best = int(logits.argmax()) if len(logits) else None
        if best is None or logits[best] == -math.inf:
            raise EngineError("No token is left that the grammar, the logit bias and ignore_eos allow.")
        if not math.isfinite(logits[best]):
            raise EngineError(_NOT_A_NUMBER)
        if self._settings.temperature >= _GREEDY_BELOW and self._settings.top_k != 1:
            best = self._draw(logits, logits[best])
        return best if tokens is None else int(tokens[best])

    def _adjust(self, logits: Row) -> None:
        settings = self._settings
        biased, bias = self._bias
        if len(biased):
            logits[biased] += bias
        if self._recent and settings.repeat_last_n:
            recent = self._recent[-settings.repeat_last_n :] if settings.repeat_last_n > 0 else self._recent
            seen = np.array(recent)
            values = logits[seen]
            logits[seen] = np.where(
                values > 0, values / settings.repeat_penalty, values * settings.repeat_penalty
            )
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32, len(self._counts))
            seen = np.fromiter(self._counts, np.intp, len(self._counts))
            logits[seen] -= settings.presence_penalty + settings.frequency_penalty * counts

    def _draw(self, logits: Row, highest: np.float32) -> int:
        settings = self._settings
        places = top_places(logits, settings.top_k) if 0 < settings.top_k < len(logits) else None
        cuts_tail = settings.top_p < 1 or settings.min_p > 0
        if places is None and not cuts_tail:
            return self._draw_from_all(logits, highest)
        weights = _weights(logits if places is None else logits[places], highest, settings.temperature)
        if cuts_tail:
            kept = _nucleus(weights, settings.top_p, settings.min_p)
            places, weights = kept if places is None else places[kept], weights[kept]
        drawn = _place_at(weights, self._random.random())
        return drawn if places is None else int(places[drawn])

    def _draw_from_all(self, logits: Row, highest: np.float32) -> int:
        """By rejection, which is exact and weighs only the likely tokens.

        The others are offered at a weight that none of them exceeds, and taken in proportion to their own.
        """
        temperature, uniform = self._settings.temperature, self._random.random
        ceiling = _TAIL_WEIGHT / len(logits)
        floor = np.float32(highest + temperature * math.log(ceiling))
        likely = np.flatnonzero(logits >= floor)
        weights = _weights(logits[likely], highest, temperature)
        share = 1 / (1 + _TAIL_WEIGHT / float(weights.sum()))
        while (fraction := uniform()) >= share:
            token = int(uniform() * len(logits))
            logit = logits[token]
            if logit < floor and uniform() * ceiling < math.exp(float(logit - highest) / temperature):
                return token
        return int(likely[_place_at(weights, fraction / share)])


def _weights(logits: Row, highest: np.float32, temperature: float) -> Row:
    """In place. The likeliest token weighs 1."""
    logits -= highest
    logits *= np.float32(1 / temperature)
    np.maximum(logits, _LOWEST_EXPONENT, out=logits)
    return np.exp(logits, out=logits)


def _nucleus(weights: Row, top_p: float, min_p: float) -> NDArray[np.intp]:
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


def _place_at(weights: Row, fraction: float) -> int:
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


def top_places(logits: Row, count: int) -> NDArray[np.intp]:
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


class Distribution:
    """The model's own logprobs for one row, kept apart from what sampling does to it."""

    def __init__(self, logits: Row) -> None:
        highest = logits.max()
        if not math.isfinite(highest):
            raise EngineError(_NOT_A_NUMBER)
        self._logprobs = logits - np.float32(highest + math.log(_weights(logits.copy(), highest, 1).sum()))

    def of(self, token: int, alternatives: int) -> TokenLogprobs:
        top = top_places(self._logprobs, alternatives).tolist() if alternatives else []
        return TokenLogprobs(
            token, float(self._logprobs[token]), tuple((each, float(self._logprobs[each])) for each in top)
        )
