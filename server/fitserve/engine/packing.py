"""Choosing the passage that a batch takes next."""

from collections.abc import Iterable

from fitserve.core.cost import TILED_ROWS


class Unpacked:
    """The places of one call's waiting passages, by length."""

    def __init__(self, lengths: Iterable[int]) -> None:
        self._places: dict[int, list[int]] = {}
        self._count = 0
        for place, length in sorted(enumerate(lengths), key=lambda each: -each[1]):
            self._places.setdefault(length, []).append(place)
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def clear(self) -> None:
        self._places.clear()
        self._count = 0

    def take(self, used: int, size: int) -> int | None:
        """The longest that fits a batch of `size` after `used` tokens. An empty batch takes any.

        Attention computes every tile that a passage touches, so one that ends on a tile's edge, alone
        or with one more, comes first.
        """
        fitting = [length for length in self._places if used + length <= size or not used]
        if not fitting:
            return None
        # What is left of a tile is filled before another is begun.
        length = -used % TILED_ROWS
        if length not in fitting:
            length = next((each for each in fitting if self._reaches_an_edge(used, each, size)), fitting[0])
        places = self._places[length]
        if len(places) == 1:
            del self._places[length]
        self._count -= 1
        return places.pop()

    def _reaches_an_edge(self, used: int, length: int, size: int) -> bool:
        gap = -(used + length) % TILED_ROWS
        fillers = len(self._places.get(gap, ())) - (gap == length)
        return not gap or (fillers > 0 and used + length + gap <= size)
