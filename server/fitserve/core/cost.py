"""Seconds for a step of a given shape at a given depth."""

from bisect import bisect_left
from dataclasses import dataclass

# From this many rows on, llama.cpp's attention on the CPU works in tiles, at another speed.
TILED_ROWS = 64


def tiled_rows(rows: int) -> int:
    """The rows that attention pays for: whole tiles, and about one more for sharing them among threads."""
    return (-(-rows // TILED_ROWS) + 1) * TILED_ROWS


@dataclass(frozen=True)
class StepCost:
    """The planner estimates one from bandwidth; calibration measures one; the engine refines it."""

    # (rows, seconds) at depth 0 without logits, by ascending rows from 1. Kernels make this far from linear.
    by_rows: tuple[tuple[int, float], ...]
    # Per row that yields logits.
    output_seconds: float = 0.0
    # Per (row, earlier token) pair: in a run of a few rows, and in a very long one.
    decode_pair_seconds: float = 0.0
    prefill_pair_seconds: float = 0.0

    def rows_seconds(self, rows: int) -> float:
        at = bisect_left(self.by_rows, (rows, 0.0))
        if at == len(self.by_rows):
            most_rows, seconds = self.by_rows[-1]
            return seconds * rows / most_rows
        above, above_seconds = self.by_rows[at]
        below, below_seconds = self.by_rows[at - 1] if at else (0, 0.0)
        return below_seconds + (above_seconds - below_seconds) * (rows - below) / (above - below)

    def pair_seconds(self, rows: int) -> float:
        """For a run of this many rows."""
        if rows < TILED_ROWS:
            return self.decode_pair_seconds
        return self.prefill_pair_seconds * tiled_rows(rows) / rows

    def best_pack(self) -> int:
        """How many tokens of short passages an encoder reads fastest in one batch."""
        return min((rows for rows, _ in self.by_rows), key=lambda rows: self.prefill_seconds(rows, 0) / rows)

    def decode_seconds(self, streams: int, depth: int) -> float:
        """One token for each of `streams` sequences."""
        return self.rows_seconds(streams) + streams * (self.output_seconds + depth * self.decode_pair_seconds)

    def prefill_seconds(self, rows: int, depth: int) -> float:
        return self.rows_seconds(rows) + rows * (depth + rows / 2) * self.pair_seconds(rows)
