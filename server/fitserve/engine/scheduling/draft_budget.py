"""Which drafts are worth their rows."""

from collections.abc import Iterator

from fitserve.core.runner import Capacity
from fitserve.engine.costs import Costs, Shape
from fitserve.engine.drafting import LONGEST_DRAFT, Drafter, Offer
from fitserve.engine.guessing import Guess
from fitserve.engine.step import Chunk, shape_of

# A draft must promise this much more speed, as both its odds and its cost are estimates.
_MARGIN = 1.05


class Speculator:
    def __init__(self, capacity: Capacity, costs: Costs) -> None:
        self._capacity = capacity
        self._costs = costs

    def add_likely(self, chunks: list[Chunk]) -> None:
        """Nearly always right, and it follows forced tokens, whose batch one more row hardly slows."""
        for chunk in chunks:
            if chunk.sequence.likely and chunk.rows == chunk.sequence.pending:
                chunk.add_draft(chunk.sequence.likely[: self._room(chunk)])

    def add_drafts(self, streams: list[Chunk]) -> None:
        """Each stream in turn takes the draft that gives the step the most tokens a second, or none."""
        seconds = self._costs.seconds
        total = shape_of(streams)
        expected = float(len(streams))
        for chunk in streams:
            best, plain, to_beat = None, 0.0, 0.0
            for source, offer in self._offers(chunk, total):
                plain = plain or seconds(total)
                to_beat = to_beat or _MARGIN ** (1 / len(streams)) * expected / plain
                rows = offer.rows
                grown = Shape(
                    total.rows + rows,
                    total.outputs + rows - len(offer.silent),
                    total.pairs + rows * (chunk.start + chunk.rows + rows / 2),
                    total.cells + rows,
                    chunk.rows + rows if len(streams) == 1 else 0,
                )
                price = (seconds(grown) - plain) * (1 - offer.due / rows)
                if (speed := (expected + offer.gain) / (plain + price)) > to_beat:
                    to_beat, best = speed, (source, offer, grown)
            if best is not None:
                source, offer, total = best
                expected += offer.gain
                chunk.add_draft(source.draft(offer.rows), offer.silent)

    def _offers(self, chunk: Chunk, step: Shape) -> Iterator[tuple[Drafter | Guess, Offer]]:
        # A row costs at least its share of a full batch, so an unlikely token cannot repay it.
        hopeless = min(0.1 + step.rows / 40, 0.5)
        for source in (chunk.sequence.guess, chunk.sequence.drafter):
            if source is None or chunk.drafted:
                continue
            for offer in source.offers(self._room(chunk)):
                if offer.chance < hopeless:
                    break
                yield source, offer

    def _room(self, chunk: Chunk) -> int:
        left = chunk.sequence.limit - len(chunk.sequence.tokens) - 1
        capacity = self._capacity
        return max(min(LONGEST_DRAFT, left, capacity.rows - chunk.rows, capacity.outputs - 1), 0)
