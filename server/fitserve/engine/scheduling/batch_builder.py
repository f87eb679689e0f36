"""What goes into a step, and in how many batches."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from fitserve.core.runner import Capacity
from fitserve.engine.costs import Costs, Shape
from fitserve.engine.gap import Gap
from fitserve.engine.prefill import Prefiller
from fitserve.engine.sequence import Sequence
from fitserve.engine.speculation import Speculator
from fitserve.engine.step import Chunk, shape_of

# A stream with more tokens to catch up on than this, as after a pause, takes its turn with the prompts.
_LONGEST_DECODE = 32
# A split reads the weights twice and its cost is an estimate, so it must promise this much more speed.
_SPLIT_MARGIN = 1.05

_rows = attrgetter("rows")


class Shaper:
    def __init__(self, capacity: Capacity, costs: Costs, gap_seconds: float | None = None) -> None:
        self._capacity = capacity
        self._costs = costs
        self._speculator = Speculator(capacity, costs)
        self.gap = Gap(gap_seconds, is_pinned=True) if gap_seconds else Gap()
        self._prefiller = Prefiller(capacity, costs, self.gap)

    def chunks(self, sequences: list[Sequence], with_drafts: bool, share: Gap | None = None) -> list[Chunk]:
        longest = min(_LONGEST_DECODE, self._capacity.rows)
        streams = [
            Chunk.of(each, each.pending) for each in sequences if each.reported and each.pending <= longest
        ]
        prompts = [each for each in sequences if not each.reported or each.pending > longest]
        if with_drafts and streams:
            self._speculator.add_likely(streams)
            self._speculator.add_drafts(streams)
        prefill = self._prefiller.chunks(prompts, streams, share) if prompts else []
        if with_drafts:
            self._speculator.add_likely(prefill)
        return streams + prefill

    def batches(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        """Runs of equal length go together. Batches are then joined wherever one is cheaper than two."""
        if len(chunks) < 2:
            return [chunks] if chunks else []
        seconds = self._costs.seconds
        batches: list[list[Chunk]] = []
        shapes: list[Shape] = []
        for group, shape in self._equal_runs(chunks):
            both = shapes[-1].join(shape) if shapes else None
            if (
                both
                and self._fits(both)
                and seconds(both) < _SPLIT_MARGIN * (seconds(shapes[-1]) + seconds(shape))
            ):
                batches[-1] += group
                shapes[-1] = both
            else:
                batches.append(group)
                shapes.append(shape)
        return batches

    def seconds(self, batch: list[Chunk]) -> float:
        return self._costs.seconds(shape_of(batch))

    def observe(self, batch: list[Chunk], seconds: float) -> None:
        self._costs.observe(shape_of(batch), seconds)

    def _equal_runs(self, chunks: list[Chunk]) -> Iterator[tuple[list[Chunk], Shape]]:
        for _, equal in groupby(sorted(chunks, key=_rows), _rows):
            group: list[Chunk] = []
            shape = Shape()
            for chunk in equal:
                grown = shape.join(chunk.shape)
                if not self._fits(grown):
                    yield group, shape
                    group, grown = [], chunk.shape
                group.append(chunk)
                shape = grown
            yield group, shape

    def _fits(self, shape: Shape) -> bool:
        return shape.rows <= self._capacity.rows and shape.outputs <= self._capacity.outputs
