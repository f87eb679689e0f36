"""Guessing a sequence's next tokens from an earlier place where the same tokens stood."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

LONGEST_DRAFT = 31
_SHORTEST_MATCH = 2
# Matches are judged by length in powers of two: 2-3, 4-7, 8-15, 16-31 and longer.
_FIRST_ODDS = (0.3, 0.5, 0.7, 0.85, 0.9)
_LONGEST_SEARCH = 16
# How many guesses the odds remember: over all requests, and within one.
_MODEL_MEMORY, _SEQUENCE_MEMORY = 200, 24
# A request's own record outweighs the model's after this many guesses.
_TRUST_IN_MODEL = 4


class Offer(NamedTuple):
    """A draft of some length."""

    rows: int
    # That all of it is right, and the steps that it is expected to save.
    chance: float
    gain: float
    # Rows that are expected to be computed in a later step if not in this one.
    due: float = 0.0
    # The places in it whose next token the grammar forces, so that they need no logits.
    silent: range = range(0)


def _grade(matched: int) -> int:
    return min(matched.bit_length() - 2, len(_FIRST_ODDS) - 1)


class Odds:
    """How often a match of some length predicted the next token, over all of a model's requests."""

    def __init__(self) -> None:
        self.by_grade = list(_FIRST_ODDS)

    def record(self, grade: int, right: bool) -> None:
        self.by_grade[grade] += (right - self.by_grade[grade]) / _MODEL_MEMORY


class Drafter:
    """Scores its guess at every token, drafted or not, so the odds are learned at no cost."""

    def __init__(self, tokens: Sequence[int], odds: Odds) -> None:
        # One character a token, so that str.rfind does the searching and no index is needed.
        self._text = "".join(map(chr, tokens))
        self._odds = odds
        self._guesses = [0.0] * len(_FIRST_ODDS)
        self._right = [0.0] * len(_FIRST_ODDS)
        # The last `_matched` tokens also stand just before `_source`.
        self._source = self._matched = 0
        self._search()

    def extend(self, tokens: Iterable[int]) -> None:
        for token in map(chr, tokens):
            right = self._matched > 0 and self._text[self._source] == token
            if self._matched:
                self._record(_grade(self._matched), right)
            self._text += token
            if right:
                self._source += 1
                self._matched += 1
            else:
                self._search()

    def offers(self, most: int) -> Iterator[Offer]:
        """From the shortest on."""
        chance, gain = 1.0, 0.0
        for rows in range(1, most + 1) if self._matched else ():
            grade = _grade(self._matched + rows - 1)
            right = self._right[grade] + _TRUST_IN_MODEL * self._odds.by_grade[grade]
            chance *= right / (self._guesses[grade] + _TRUST_IN_MODEL)
            gain += chance
            yield Offer(rows, chance, gain)

    def draft(self, length: int) -> list[int]:
        # A match that runs into the present is a loop, and goes on as one.
        ahead = self._text[self._source : self._source + length]
        return [ord(ahead[at % len(ahead)]) for at in range(length)]

    def _record(self, grade: int, right: bool) -> None:
        self._odds.record(grade, right)
        fading = 1 - 1 / _SEQUENCE_MEMORY
        self._guesses[grade] = self._guesses[grade] * fading + 1
        self._right[grade] = self._right[grade] * fading + right

    def _search(self) -> None:
        text, end = self._text, len(self._text) - 1
        self._matched = 0
        length = _SHORTEST_MATCH
        while length <= _LONGEST_SEARCH and (at := text.rfind(text[-length:], 0, end)) >= 0:
            self._source = end = at + length
            self._matched = length
            length += 1
