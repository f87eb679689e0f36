"""Choosing one request's next tokens: by sampling, by checking a draft, or as its grammar forces."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fitserve.core.generation import Request, TokenLogprobs
from fitserve.core.tokenizer import SpecialTokens
from fitserve.engine.guessing import Guesser
from fitserve.engine.prefix_tree import common_length
from fitserve.engine.sampling import Distribution, Row, Sampler
from fitserve.engine.step import Picked


class Picker:
    def __init__(self, request: Request, special: SpecialTokens, guesser: Guesser | None = None) -> None:
        self._request = request
        self._guesser = guesser
        self._ends = special.end_of_generation
        banned = special.suppressed | self._ends if request.sampling.ignore_eos else special.suppressed
        self._sampler = Sampler(request.sampling, request.prompt, banned)

    def opening(self, room: int) -> Picked:
        """What the grammar forces before anything is sampled. It is computed with the prompt."""
        picked = Picked()
        if not self._request.prompt_logprobs:
            self._force(None, picked, room)
        return picked

    def pick(self, logits: Sequence[Row | None], draft: Sequence[int], room: int, picked: Picked) -> None:
        """Add up to `room` tokens. `logits` has one row more than the draft, but None for a silent one.

        Every token is sampled as it would be without a draft, from the same random numbers. A right
        guess only means that the next row is already there, so drafts cannot change the output.
        """
        constraint, alternatives = self._request.constraint, self._request.top_logprobs
        tokens = picked.tokens
        while not picked.stopped and len(tokens) < room and common_length(tokens, draft) == len(tokens):
            if (row := logits[len(tokens)]) is None:
                break
            distribution = None if alternatives is None else Distribution(row)
            token = self._sampler.sample(row, constraint.allowed() if constraint else None)
            if distribution is not None:
                picked.logprobs.append(distribution.of(token, alternatives or 0))
            self._accept(token, picked)
            self._force(token, picked, room)
        # The newest token stays uncomputed, as its logits are the next step's.
        picked.accepted = common_length(tokens[:-1], draft)

    def score(self, logits: NDArray[np.float32], tokens: Sequence[int]) -> list[TokenLogprobs]:
        alternatives = self._request.top_logprobs or 0
        return [Distribution(row).of(token, alternatives) for row, token in zip(logits, tokens, strict=False)]

    def _force(self, sampled: int | None, picked: Picked, room: int) -> None:
        constraint = self._request.constraint
        # A forced token has no row of logits to report.
        if constraint is not None and not picked.stopped and self._request.top_logprobs is None:
            forced = constraint.forced()[: room - len(picked.tokens)]
            for token in forced:
                if not picked.stopped:
                    self._accept(token, picked)
            picked.likely = [] if picked.stopped else list(constraint.likely())
            if self._guesser is not None and not picked.stopped:
                picked.guess = self._guesser.follow(sampled, forced, picked.likely)

    def _accept(self, token: int, picked: Picked) -> None:
        picked.tokens.append(token)
        self._sampler.accept(token)
        if token in self._ends:
            picked.stopped = True
        elif (constraint := self._request.constraint) is not None:
            constraint.accept(token)
            picked.stopped = constraint.finished()
