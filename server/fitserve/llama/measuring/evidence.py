"""When timings are reason enough to leave the planner's guess."""

from collections.abc import Hashable
from statistics import median
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
# Each candidate's seconds, round by round.
Samples = dict[Key, list[float]]

LEAST_SAMPLES = 3
MARGIN = 1.07


def typical(seconds: list[float]) -> float:
    return median(seconds) if len(seconds) > 2 else min(seconds)


def winner(guess: Key, samples: Samples[Key]) -> Key:
    """A rival's usual time must beat the guess's very best, since a disturbance only ever adds time."""
    heard = {key: median(each) for key, each in samples.items() if len(each) >= LEAST_SAMPLES}
    if guess not in heard:
        return guess
    rival = min(heard, key=heard.__getitem__)
    return rival if heard[rival] * MARGIN < min(samples[guess]) else guess
