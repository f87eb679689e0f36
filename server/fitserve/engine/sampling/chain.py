"""llama.cpp's samplers, which chat front ends tune their presets for: each works on what the last left."""

import math
import random
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fitserve.core.request import LLAMA_CPP_ORDER, SamplerName, Sampling, TokenLogprobs
from fitserve.engine.sampling.weights import (
    GREEDY_BELOW,
    Places,
    Row,
    nucleus,
    place_at,
    top_places,
    weights_of,
)

# Mirostat 1 estimates Zipf's exponent from so many of the likeliest tokens.
_ZIPF_TOKENS = 100


def needs_chain(settings: Sampling) -> bool:
    return (
        settings.samplers is not None
        or settings.mirostat > 0
        or settings.typical_p < 1
        or settings.top_n_sigma > 0
        or settings.dynatemp_range > 0
        or (settings.xtc_probability > 0 and settings.xtc_threshold <= 0.5)
    )


class Chain:
    """A sampler returns the places that it keeps, or None for all, and may change the logits."""

    def __init__(self, settings: Sampling, source: random.Random) -> None:
        self._settings = settings
        self._random = source
        # Mirostat's bound on surprise, in bits.
        self._mu = 2 * settings.mirostat_tau
        self._vocabulary_size = 0
        named: dict[SamplerName, Callable[[Row], Places | None]] = {
            "top_n_sigma": self._top_n_sigma,
            "top_k": self._top_k,
            "typ_p": self._typical,
            "top_p": self._top_p,
            "min_p": self._min_p,
            "xtc": self._exclude_top_choices,
            "temperature": self._dynamic_temperature,
        }
        order = LLAMA_CPP_ORDER if settings.samplers is None else settings.samplers
        self._samplers = [named[name] for name in order]
        if settings.mirostat:
            self._samplers = [lambda logits: _heat(logits, settings.temperature), self._mirostat]

    def draw(self, logits: Row, tokens: Places, alternatives: int | None) -> tuple[int, TokenLogprobs | None]:
        """`tokens` says which token each logit is for."""
        self._vocabulary_size = max(self._vocabulary_size, int(tokens[-1]) + 1)
        if not (possible := logits > -math.inf).all():
            logits, tokens = logits[possible], tokens[possible]
        for sampler in self._samplers:
            if len(logits) > 1 and (kept := sampler(logits)) is not None:
                logits, tokens = logits[kept], tokens[kept]
        chances = _chances(logits)
        drawn = place_at(chances, self._random.random())
        self._mu -= self._settings.mirostat_eta * (-math.log2(chances[drawn]) - self._settings.mirostat_tau)
        token = int(tokens[drawn])
        if alternatives is None:
            return token, None
        top = top_places(chances, alternatives) if alternatives else ()
        others = tuple((int(tokens[place]), math.log(chances[place])) for place in top)
        return token, TokenLogprobs(token, math.log(chances[drawn]), others)

    def _top_n_sigma(self, logits: Row) -> Places | None:
        if (count := self._settings.top_n_sigma) <= 0:
            return None
        return np.flatnonzero(logits >= logits.max() - count * logits.std(dtype=np.float64))

    def _top_k(self, logits: Row) -> Places | None:
        return top_places(logits, self._settings.top_k) if 0 < self._settings.top_k < len(logits) else None

    def _typical(self, logits: Row) -> Places | None:
        """Keeps the tokens whose surprise is nearest to the expected one."""
        if (mass := self._settings.typical_p) >= 1:
            return None
        chances = _chances(logits)
        surprises = -np.log(chances)
        distances = np.abs(surprises - _dot(chances, surprises))
        # Most of the vocabulary is far off, and need not be sorted.
        for reach in (4.0, 8.0, math.inf):
            near = np.flatnonzero(distances <= reach)
            if chances[near].sum() > mass:
                break
        order = near[np.argsort(distances[near])]
        return order[: chances[order].cumsum(dtype=np.float64).searchsorted(mass, "right") + 1]

    def _top_p(self, logits: Row) -> Places | None:
        if self._settings.top_p >= 1:
            return None
        return nucleus(weights_of(logits.copy(), logits.max(), 1), self._settings.top_p, 0)

    def _min_p(self, logits: Row) -> Places | None:
        if self._settings.min_p <= 0:
            return None
        return np.flatnonzero(logits >= logits.max() + np.float32(math.log(self._settings.min_p)))

    def _exclude_top_choices(self, logits: Row) -> Places | None:
        """Of the tokens that reach the threshold, only the least likely stays."""
        threshold = self._settings.xtc_threshold
        if threshold > 0.5 or self._random.random() >= self._settings.xtc_probability:
            return None
        is_top = _chances(logits) >= threshold
        return np.flatnonzero(logits <= logits[is_top].min()) if is_top.any() else None

    def _dynamic_temperature(self, logits: Row) -> Places | None:
        """The flatter the distribution, the nearer to the top of the range."""
        temperature, spread = self._settings.temperature, self._settings.dynatemp_range
        if spread > 0:
            chances = _chances(logits)
            flatness = min(max(-_dot(chances, np.log(chances)) / math.log(len(logits)), 0), 1)
            lowest = max(temperature - spread, 0)
            temperature = (
                lowest + (temperature + spread - lowest) * flatness**self._settings.dynatemp_exponent
            )
        return _heat(logits, temperature)

    def _mirostat(self, logits: Row) -> Places:
        """Cuts the tail so that the surprise of the drawn tokens stays near its target."""
        if self._settings.mirostat == 2:
            chances = _chances(logits)
            return np.flatnonzero(chances >= min(2.0 ** -max(self._mu, 0), chances.max()))
        steps = -np.diff(logits[top_places(logits, _ZIPF_TOKENS)]).astype(np.float64)
        ranks = np.diff(np.log(np.arange(1, len(steps) + 2)))
        exponent = ranks @ steps / (ranks @ ranks)
        with np.errstate(all="ignore"):
            tail = (exponent - 1) / (1 - self._vocabulary_size ** (1 - exponent))
            count = np.nan_to_num((tail * np.exp2(self._mu)) ** (1 / exponent), nan=1)
        return top_places(logits, int(np.clip(count, 1, len(logits))))


def _heat(logits: Row, temperature: float) -> Places | None:
    if temperature < GREEDY_BELOW:
        return np.array([logits.argmax()])
    logits -= logits.max()
    logits *= np.float32(1 / temperature)
    return None


def _chances(logits: Row) -> Row:
    weights = weights_of(logits.copy(), logits.max(), 1)
    weights /= weights.sum()
    return weights


def _dot(first: Row, second: NDArray[np.floating]) -> float:
    """Not `@`, whose BLAS would start threads beside the kernels'."""
    return float((first * second).sum())
