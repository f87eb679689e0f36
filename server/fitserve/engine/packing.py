"""Packs passages of different lengths into an encoder's batch."""

from collections.abc import Iterable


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
        """The longest that fits a batch of `size` after `used` tokens. An empty batch takes any."""
        length = next((length for length in self._places if used + length <= size or not used), None)
        if length is None:
            return None
        places = self._places[length]
        if len(places) == 1:
            del self._places[length]
        self._count -= 1
        return places.pop()
