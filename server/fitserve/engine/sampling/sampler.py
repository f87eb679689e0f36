"""From a row of logits to a token, in a few passes over the vocabulary and without sorting it."""

import math
import random
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fitserve.core.errors import EngineError
from fitserve.core.request import Sampling, TokenLogprobs
from fitserve.engine.sampling.chain import Chain, needs_chain
from fitserve.engine.sampling.dry import DryPenalty
from fitserve.engine.sampling.weights import GREEDY_BELOW, Row, nucleus, place_at, top_places, weights_of

# What all unlikely tokens together are offered at, where the likeliest weighs 1.
_TAIL_WEIGHT = 0.5
_NOT_A_NUMBER = "The model's logits are not numbers. The file may be damaged, or its precision too low."


class Sampler:
    """Applies bias, penalties and the mask. Then temperature, top-k, top-p and min-p, or else a `Chain`."""

    def __init__(
        self,
        settings: Sampling,
        prompt: Sequence[int],
        banned: Collection[int],
        ends: Collection[int] = (),
        piece: Callable[[int], bytes] = lambda token: b"",
    ) -> None:
        self._settings = settings
        self._random = random.Random(settings.seed)
        self._banned = banned
        self._ends = list(ends) if settings.min_tokens else []
        self._generated = 0
        self._counts: Counter[int] = Counter()
        self._recent = list(prompt) if settings.repeat_penalty != 1 else []
        self._dry = DryPenalty(settings, prompt, piece) if DryPenalty.is_on(settings) else None
        self._chain = Chain(settings, self._random) if needs_chain(settings) else None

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
        if self._dry:
            self._dry.accept(token)
        self._generated += 1

    def bias(self, logits: Row) -> None:
        """Add `logit_bias` and the bans. A draft model's row may lack the last tokens."""
        biased, bias = self._bias
        if len(biased):
            within = biased < len(logits)
            logits[biased[within]] += bias[within]

    def sample(self, logits: Row, allowed: NDArray[np.bool_] | None = None) -> int:
        """Overwrites `logits`."""
        return self.sample_with_chances(logits, allowed, None)[0]

    def sample_with_chances(
        self, logits: Row, allowed: NDArray[np.bool_] | None, alternatives: int | None
    ) -> tuple[int, TokenLogprobs | None]:
        """With `alternatives`, a chain also tells the logprobs that it has drawn by."""
        self._adjust(logits)
        if self._generated < self._settings.min_tokens:
            self._forbid_ending(logits, allowed)
        tokens = None
        if allowed is not None:
            tokens = np.flatnonzero(allowed[: len(logits)])
            logits = logits[tokens]
        best = int(logits.argmax()) if len(logits) else None
        if best is None or logits[best] == -math.inf:
            raise EngineError("No token is left that the grammar, the logit bias and ignore_eos allow.")
        if not math.isfinite(logits[best]):
            raise EngineError(_NOT_A_NUMBER)
        if self._chain:
            return self._chain.draw(
                logits, np.arange(len(logits)) if tokens is None else tokens, alternatives
            )
        if self._settings.temperature >= GREEDY_BELOW and self._settings.top_k != 1:
            best = self._draw(logits, logits[best])
        return best if tokens is None else int(tokens[best]), None

    def _forbid_ending(self, logits: Row, allowed: NDArray[np.bool_] | None) -> None:
        """Unless a grammar leaves nothing else."""
        if allowed is None or np.count_nonzero(allowed) > np.count_nonzero(allowed[self._ends]):
            logits[self._ends] = -math.inf

    def _adjust(self, logits: Row) -> None:
        settings = self._settings
        self.bias(logits)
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
        if self._dry:
            self._dry.apply(logits)

    def _draw(self, logits: Row, highest: np.float32) -> int:
        settings = self._settings
        places = top_places(logits, settings.top_k) if 0 < settings.top_k < len(logits) else None
        cuts_tail = settings.top_p < 1 or settings.min_p > 0
        if places is None and not cuts_tail:
            return self._draw_from_all(logits, highest)
        weights = weights_of(logits if places is None else logits[places], highest, settings.temperature)
        if cuts_tail:
            kept = nucleus(weights, settings.top_p, settings.min_p)
            places, weights = kept if places is None else places[kept], weights[kept]
        drawn = place_at(weights, self._random.random())
        return drawn if places is None else int(places[drawn])

    def _draw_from_all(self, logits: Row, highest: np.float32) -> int:
        """By rejection, which is exact and weighs only the likely tokens.

        The others are offered at a weight that none of them exceeds, and taken in proportion to their own.
        """
        temperature, uniform = self._settings.temperature, self._random.random
        ceiling = _TAIL_WEIGHT / len(logits)
        floor = np.float32(highest + temperature * math.log(ceiling))
        likely = np.flatnonzero(logits >= floor)
        weights = weights_of(logits[likely], highest, temperature)
        share = 1 / (1 + _TAIL_WEIGHT / float(weights.sum()))
        while (fraction := uniform()) >= share:
            token = int(uniform() * len(logits))
            logit = logits[token]
            if logit < floor and uniform() * ceiling < math.exp(float(logit - highest) / temperature):
                return token
        return int(likely[place_at(weights, fraction / share)])


class Distribution:
    """The model's own logprobs for one row, kept apart from what sampling does to it."""

    def __init__(self, logits: Row) -> None:
        highest = logits.max()
        if not math.isfinite(highest):
            raise EngineError(_NOT_A_NUMBER)
        self._logprobs = logits - np.float32(highest + math.log(weights_of(logits.copy(), highest, 1).sum()))

    def of(self, token: int, alternatives: int) -> TokenLogprobs:
        top = top_places(self._logprobs, alternatives).tolist() if alternatives else []
        return TokenLogprobs(
            token, float(self._logprobs[token]), tuple((each, float(self._logprobs[each])) for each in top)
        )
