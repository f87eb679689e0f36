"""A cost model from a few timings. The planner's estimate stands in for those that there was no time for."""

from collections.abc import Mapping
from dataclasses import replace

from fitserve.core.cost import TILED_ROWS, StepCost, tiled_rows

_LEAST_OF_ESTIMATE = 0.2


def fit_cost(
    shallow: Mapping[tuple[int, int], float], deep: Mapping[int, float], depth: int, estimate: StepCost
) -> StepCost:
    """From the seconds of fresh runs by (rows, outputs), and of runs without outputs at a depth by rows."""
    output = _output_seconds(shallow, estimate)
    bare = {
        rows: max(seconds - outputs * output, seconds / 4) for (rows, outputs), seconds in shallow.items()
    }
    # More rows are seldom quicker, so a timing above a larger batch's was most likely disturbed.
    bare = {rows: min(bare[more] for more in bare if more >= rows) if rows > 1 else bare[1] for rows in bare}
    cost = _with_attention(StepCost(_extended(bare, estimate), output), deep, depth, estimate)
    # Each fresh run included a little attention of its own.
    bare = {rows: max(2 * each - cost.prefill_seconds(rows, 0), each / 2) for rows, each in bare.items()}
    return replace(cost, by_rows=_extended(bare, estimate))


def _output_seconds(shallow: Mapping[tuple[int, int], float], estimate: StepCost) -> float:
    """The output layer's share follows from its size. A difference of two timings would be mostly noise."""
    rows, outputs = max(shallow)
    estimated = estimate.rows_seconds(rows) + outputs * estimate.output_seconds
    return min(estimate.output_seconds * shallow[rows, outputs] / estimated, shallow[1, 1] / 2)


def _extended(timed: Mapping[int, float], estimate: StepCost) -> tuple[tuple[int, float], ...]:
    """A slow model is timed on small batches only, which hide how cheap a row of a large one is."""
    most, cheapest_row = max(timed), min(seconds / rows for rows, seconds in timed.items())
    larger = {
        rows: timed[most] + min(seconds - estimate.rows_seconds(most), (rows - most) * cheapest_row)
        for rows, seconds in estimate.by_rows
        if rows > most
    }
    return tuple(sorted({**timed, **larger}.items()))


def _with_attention(cost: StepCost, deep: Mapping[int, float], depth: int, estimate: StepCost) -> StepCost:
    for rows, seconds in sorted(deep.items()):
        # The difference may drown in noise, and the engine can correct a cost by any factor, but not from 0.
        least = _LEAST_OF_ESTIMATE * rows * estimate.pair_seconds(rows)
        per_cell = max((seconds - cost.rows_seconds(rows)) / depth, least)
        if rows >= TILED_ROWS:
            cost = replace(cost, prefill_pair_seconds=per_cell / tiled_rows(rows))
        else:
            # Until a tile is timed: even the shortest is no slower than single rows.
            tiled = min(estimate.prefill_pair_seconds, per_cell / rows * TILED_ROWS / tiled_rows(TILED_ROWS))
            cost = replace(cost, decode_pair_seconds=per_cell / rows, prefill_pair_seconds=tiled)
    return cost
