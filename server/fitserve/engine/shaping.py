"""What goes into a step: how much prefill, how long a draft, and in how many batches."""

from collections.abc import Iterator
from itertools import groupby

from fitserve.core.cost import TILED_ROWS
from fitserve.core.runner import Capacity
from fitserve.engine.costs import Costs, Shape, joined
from fitserve.engine.drafting import Drafter, Offer
from fitserve.engine.guessing import Guess
from fitserve.engine.sequence import Sequence
from fitserve.engine.step import Chunk

DEFAULT_GAP_SECONDS = 0.2
# With no stream to disturb, a step may take this long. Arrivals and hang-ups wait for its end.
_UNWATCHED_SECONDS = 2.0
# Where the time allowed would slow prefill to less than this share of its best speed, it gets more.
_LEAST_SPEED_BESIDE_STREAMS, _LEAST_SPEED_ALONE = 0.15, 0.9
_PREFILL_ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)
# Matrix kernels take this many rows at once, and those left over cost nearly a step each.
_ROW_BLOCK = 4
# A stream with more tokens to catch up on than this, as after a pause, takes its turn with the prompts.
_LONGEST_DECODE = 32
_SHORT_PROMPT = 256
_LONGEST_DRAFT = 31
# A draft must promise this much more speed, as both its odds and its cost are estimates.
_DRAFT_MARGIN = 1.05
# So must a split, which reads the weights twice.
_SPLIT_MARGIN = 1.05


class Shaper:
    def __init__(self, capacity: Capacity, costs: Costs, gap_seconds: float | None = None) -> None:
        self._capacity = capacity
        self._costs = costs
        self._gap_seconds = gap_seconds or DEFAULT_GAP_SECONDS
        # A target that the user set holds even where it makes prefill crawl.
        self._gap_is_pinned = gap_seconds is not None
        self._oldest_goes_first = False

    def chunks(self, sequences: list[Sequence], with_drafts: bool) -> list[Chunk]:
        longest = min(_LONGEST_DECODE, self._capacity.rows)
        streams = [
            _chunk(each, each.pending) for each in sequences if each.reported and each.pending <= longest
        ]
        prompts = [each for each in sequences if not each.reported or each.pending > longest]
        if with_drafts and streams:
            self._add_likely(streams)
            self._add_drafts(streams)
        prefill = self._prefill(prompts, streams) if prompts else []
        if with_drafts:
            self._add_likely(prefill)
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
        # On some kernels two or three rows take longer together than apart. More are never split: a
        # wrong estimate of a batch that is then never run could not be corrected.
        return [
            part
            for batch, shape in zip(batches, shapes, strict=True)
            for part in ([[chunk] for chunk in batch] if self._cheaper_apart(batch, shape) else [batch])
        ]

    def seconds(self, batch: list[Chunk]) -> float:
        return self._costs.seconds(joined(map(_shape, batch)))

    def observe(self, batch: list[Chunk], seconds: float) -> None:
        self._costs.observe(joined(map(_shape, batch)), seconds)

    def _equal_runs(self, chunks: list[Chunk]) -> Iterator[tuple[list[Chunk], Shape]]:
        for _, equal in groupby(sorted(chunks, key=_rows), _rows):
            group: list[Chunk] = []
            shape = Shape()
            for chunk in equal:
                grown = shape.join(_shape(chunk))
                if not self._fits(grown):
                    yield group, shape
                    group, grown = [], _shape(chunk)
                group.append(chunk)
                shape = grown
            yield group, shape

    def _fits(self, shape: Shape) -> bool:
        return shape.rows <= self._capacity.rows and shape.outputs <= self._capacity.outputs

    def _cheaper_apart(self, batch: list[Chunk], shape: Shape) -> bool:
        if not 1 < len(batch) < _ROW_BLOCK:
            return False
        apart = sum(self._costs.seconds(_shape(chunk)) for chunk in batch)
        return _SPLIT_MARGIN * apart < self._costs.seconds(shape)

    def _add_likely(self, chunks: list[Chunk]) -> None:
        """Nearly always right, and it follows forced tokens, whose batch one more row hardly slows."""
        for chunk in chunks:
            if chunk.sequence.likely and len(chunk.tokens) == chunk.sequence.pending:
                _append_draft(chunk, chunk.sequence.likely[: self._draft_room(chunk)])

    def _draft_room(self, chunk: Chunk) -> int:
        left = chunk.sequence.limit - len(chunk.sequence.tokens) - 1
        capacity = self._capacity
        return max(min(_LONGEST_DRAFT, left, capacity.rows - len(chunk.tokens), capacity.outputs - 1), 0)

    def _add_drafts(self, streams: list[Chunk]) -> None:
        """Each stream in turn takes the draft that gives the step the most tokens a second, or none."""
        seconds = self._costs.seconds
        total = joined(map(_shape, streams))
        expected = float(len(streams))
        for chunk in streams:
            best, plain, to_beat = None, 0.0, 0.0
            for source, offer in self._offers(chunk, self._hopeless(total)):
                plain = plain or seconds(total)
                to_beat = to_beat or _DRAFT_MARGIN ** (1 / len(streams)) * expected / plain
                known, rows = len(chunk.tokens), offer.rows
                grown = Shape(
                    total.rows + rows,
                    total.outputs + rows - len(offer.silent),
                    total.pairs + rows * (chunk.start + known + rows / 2),
                    total.cells + rows,
                    known + rows if len(streams) == 1 else 0,
                )
                price = (seconds(grown) - plain) * (1 - offer.due / rows)
                if (speed := (expected + offer.gain) / (plain + price)) > to_beat:
                    to_beat, best = speed, (source, offer, grown)
            if best is not None:
                source, offer, total = best
                expected += offer.gain
                _append_draft(chunk, source.draft(offer.rows), offer.silent)

    def _offers(self, chunk: Chunk, hopeless: float) -> Iterator[tuple[Drafter | Guess, Offer]]:
        for source in (chunk.sequence.guess, chunk.sequence.drafter):
            if source is None or chunk.drafted:
                continue
            for offer in source.offers(self._draft_room(chunk)):
                # A row costs at least its share of a full batch, so an unlikely token cannot repay it.
                if offer.chance < hopeless:
                    break
                yield source, offer

    def _hopeless(self, step: Shape) -> float:
        return min(0.1 + step.rows / 40, 0.5)

    def _prefill(self, prompts: list[Sequence], streams: list[Chunk]) -> list[Chunk]:
        """Short prompts go first, but on every other step the oldest does, so that none starves."""
        prompts.sort(key=lambda sequence: sequence.pending)
        self._oldest_goes_first = not self._oldest_goes_first
        if self._oldest_goes_first:
            oldest = min(prompts, key=lambda sequence: sequence.arrival)
            prompts.remove(oldest)
            prompts.insert(0, oldest)
        wanted = [(sequence, self._longest_run(sequence)) for sequence in prompts]
        most = min(sum(rows for _, rows in wanted), self._capacity.rows)
        if streams and not self._is_one_burst(prompts, streams):
            decoding = self.seconds(streams)
            allowed = max(self._gap_seconds - decoding, decoding)
            least_speed = 0.0 if self._gap_is_pinned else _LEAST_SPEED_BESIDE_STREAMS
        else:
            decoding, allowed, least_speed = 0.0, _UNWATCHED_SECONDS, _LEAST_SPEED_ALONE
        options = []
        for rows in (*(rows for rows in _PREFILL_ROWS if rows < most), most):
            runs = _fill(wanted, rows)
            seconds = self._prefill_seconds([(length, each.computed) for each, length in runs])
            options.append((rows / (self._typical_seconds(runs) + decoding), seconds, rows))
        needed = least_speed * max(options)[0]
        quickest = min((option for option in options if option[0] >= needed), key=lambda option: option[1])
        # The largest, even if it looks slower: a wrong estimate of a size that never runs stays wrong.
        rows = max(rows for _, seconds, rows in options if seconds <= max(allowed, quickest[1]))
        if 2 * _ROW_BLOCK <= rows < min(most, TILED_ROWS):
            rows -= (rows + sum(map(_rows, streams))) % _ROW_BLOCK
        return [_chunk(sequence, length) for sequence, length in _fill(wanted, rows)]

    def _is_one_burst(self, prompts: list[Sequence], streams: list[Chunk]) -> bool:
        """Short prompts that came before any stream began are read at full speed, to start together."""
        began = min(chunk.sequence.began for chunk in streams)
        together = all(each.arrival < began and _is_short(each) for each in prompts)
        return together and not self._gap_is_pinned

    def _typical_seconds(self, runs: list[tuple[Sequence, int]]) -> float:
        """Halfway through what one batch could hold: a small chunk only puts off attention's work."""
        return self._prefill_seconds(
            [
                (rows, each.computed + (min(each.pending, self._capacity.rows) - rows) // 2)
                for each, rows in runs
            ]
        )

    def _prefill_seconds(self, runs: list[tuple[int, int]]) -> float:
        """Each run is its rows and its depth."""
        shapes = [Shape.of_run(rows, depth, 0) for rows, depth in runs]
        return min(self._costs.seconds(joined(shapes)), sum(map(self._costs.seconds, shapes)))

    def _longest_run(self, sequence: Sequence) -> int:
        end = min((at for at in sequence.halts if at > sequence.computed), default=len(sequence.tokens))
        rows = end - sequence.computed
        return min(rows, self._capacity.outputs) if sequence.unscored else rows


def _is_short(sequence: Sequence) -> bool:
    """By all that it has to compute, or the end of a long prompt would pass."""
    return len(sequence.tokens) - (sequence.cached_tokens or 0) <= _SHORT_PROMPT


def _fill(wanted: list[tuple[Sequence, int]], rows: int) -> list[tuple[Sequence, int]]:
    runs = []
    for sequence, length in wanted:
        if rows > 0:
            runs.append((sequence, min(length, rows)))
            rows -= length
    return runs


def _chunk(sequence: Sequence, rows: int) -> Chunk:
    assert sequence.slot is not None
    start = sequence.computed
    # Each row gives the next token's logprob, so the rows before the first unscored one are of no use.
    scored = min(max(len(sequence.prompt_logprobs) - start, 0), rows)
    outputs = rows - scored if sequence.unscored else int(rows == sequence.pending)
    return Chunk(
        sequence, sequence.slot, start, sequence.tokens[start : start + rows], outputs, sequence.prompt_length
    )


def _append_draft(chunk: Chunk, draft: list[int], silent: range = range(0)) -> None:
    known = len(chunk.tokens)
    chunk.tokens += draft
    chunk.drafted = len(draft)
    chunk.outputs += len(draft) - len(silent)
    chunk.silent = range(known + silent.start, known + silent.stop)


def _rows(chunk: Chunk) -> int:
    return len(chunk.tokens)


def _shape(chunk: Chunk) -> Shape:
    return Shape.of_run(len(chunk.tokens), chunk.start, chunk.outputs)
