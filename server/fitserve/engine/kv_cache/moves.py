"""What the runner must do to its KV cache before a step, so that it holds what the manager has booked."""

from typing import NamedTuple

from fitserve.engine.kv_cache.snapshots import Snapshot


class Share(NamedTuple):
    source: int
    target: int
    length: int


class Truncate(NamedTuple):
    slot: int
    length: int


class Reserve(NamedTuple):
    """Have this many bytes of the slot's coming snapshot ready in RAM."""

    slot: int
    size: int


class Save(NamedTuple):
    slot: int
    snapshot: Snapshot


class Restore(NamedTuple):
    slot: int
    snapshot: Snapshot


Move = Share | Truncate | Reserve | Save | Restore
