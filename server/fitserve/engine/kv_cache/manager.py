"""The books of the KV pool: which slot holds which cells, and the moves that keep the runner in line."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from fitserve.core.runner import Capacity
from fitserve.engine.prefix_tree import PrefixTree
from fitserve.engine.snapshots import SnapshotCache
from fitserve.engine.step import Move, Restore, Save, Share, Snapshot, Truncate

# Fewer tokens than this are computed again rather than copied to or from RAM.
WORTH_COPYING = 32
# A snapshot holds its shared start too, so a prefix with less of its own than this wastes the cache.
_LEAST_OWN_SHARE = 1 / 16


@dataclass(frozen=True)
class Reuse:
    """How a request gets its first `length` tokens without computing them."""

    length: int = 0
    source: int | Snapshot | None = None
    checkpoint: Snapshot | None = None
    # How far the source agrees with the request. Beyond `length` only for want of a checkpoint.
    matched: int = 0


class Pool:
    """A slot is free, active (a running request's) or cached (a prefix kept for later ones)."""

    def __init__(self, capacity: Capacity, cache_bytes: int) -> None:
        self._capacity = capacity
        self._tree: PrefixTree[int] = PrefixTree()
        self._free = list(reversed(range(capacity.slots)))
        self._active: set[int] = set()
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._moves: deque[Move] = deque()
        self.snapshots = SnapshotCache(cache_bytes)

    @property
    def used_cells(self) -> int:
        return self._tree.size

    @property
    def active_cells(self) -> int:
        return self._tree.size_of(self._active)

    def take_moves(self) -> deque[Move]:
        moves, self._moves = self._moves, deque()
        return moves

    def find(self, tokens: Sequence[int]) -> Reuse:
        """The best start for a request that may reuse all these tokens."""
        if not self._capacity.causal:
            return Reuse()
        in_pool = self._reuse_from(tokens, self._tree.longest_match(tokens))
        in_ram = self._reuse_from(tokens, self.snapshots.prefixes.longest_match(tokens))
        # A prefix that is used whole needs neither rewinding nor a slot of its own.
        length, slot = self._tree.longest_prefix(tokens, self._cached)
        if slot is not None and length >= in_pool.length:
            in_pool = Reuse(length, slot, matched=in_pool.matched)
        length, snapshot = self.snapshots.prefixes.longest_prefix(tokens)
        if snapshot is not None and length >= in_ram.length:
            in_ram = Reuse(length, snapshot, matched=in_ram.matched)
        if isinstance(in_ram.source, Snapshot) and in_ram.length >= in_pool.length + WORTH_COPYING:
            room = self._capacity.cells - max(self.active_cells, self._window_cells(self._active))
            if in_ram.source.length <= room:
                return in_ram
        return in_pool

    def _reuse_from(self, tokens: Sequence[int], match: tuple[int, int | Snapshot | None]) -> Reuse:
        matched, source = match
        if self._capacity.rewind == "any":
            return Reuse(matched, source, matched=matched)
        length, checkpoint = self.snapshots.checkpoints.longest_prefix(tokens[:matched])
        return Reuse(length, source if checkpoint else None, checkpoint, matched)

    def already_active(self, reuse: Reuse) -> int:
        """How many of the reused cells a running request holds anyway."""
        if not isinstance(reuse.source, int):
            return 0
        return min(reuse.length, self._tree.shared_with(reuse.source, self._active))

    def acquire(self, reuse: Reuse) -> tuple[int, int]:
        """An active slot, and how many tokens it starts with. `reuse` must be fresh from `find`."""
        source, length = reuse.source, reuse.length
        keep = [each for each in (source, reuse.checkpoint) if isinstance(each, Snapshot)]
        if isinstance(source, Snapshot):
            slot = self._restore(source, length, keep)
        elif source is None or (slot := self._branch(source, length, keep)) < 0:
            slot, length = self._empty_slot(()), 0
        if length and reuse.checkpoint is not None:
            self.snapshots.touch(reuse.checkpoint)
            self._moves.append(Restore(slot, reuse.checkpoint))
        if length < self._tree.length(slot):
            self._truncate(slot, length)
        self._active.add(slot)
        return slot, length

    def _restore(self, snapshot: Snapshot, length: int, keep: Sequence[Snapshot]) -> int:
        self.make_room(snapshot.length, keep)
        slot = self._empty_slot(keep)
        self._tree.extend(slot, self.snapshots.prefixes.tokens(snapshot))
        self._moves.append(Restore(slot, snapshot))
        if snapshot.length - length < WORTH_COPYING:
            self.snapshots.drop(snapshot)
        else:
            self.snapshots.touch(snapshot)
        return slot

    def _branch(self, source: int, length: int, keep: Sequence[Snapshot]) -> int:
        """A slot with at least the source's first tokens, or -1 if the windows have no room for one."""
        is_cached = source in self._cached
        if not is_cached or length < self._tree.length(source):
            window = min(length, self._capacity.window)
            while not self._free or self._window_cells(self._held()) + window > self._capacity.cells:
                victim = next((slot for slot in self._cached if slot != source), None)
                if victim is None:
                    break
                self._evict(victim, keep)
            else:
                slot = self._free.pop()
                self._tree.fork(slot, source, length)
                self._moves.append(Share(source, slot, length))
                return slot
            if not is_cached:
                return -1
            self._save(source, self._tree.length(source) - length, keep)
        del self._cached[source]
        return source

    def _empty_slot(self, keep: Sequence[Snapshot]) -> int:
        if not self._free:
            self._evict(next(iter(self._cached)), keep)
        return self._free.pop()

    def extend(self, slot: int, tokens: Sequence[int]) -> None:
        self._tree.extend(slot, tokens)

    def checkpoint(self, slot: int) -> None:
        """Let later requests start from the slot's present length."""
        if self._capacity.rewind == "any":
            return
        tokens = self._tree.tokens(slot)
        if self.snapshots.checkpoints.longest_prefix(tokens)[0] < len(tokens):
            self._snapshot(slot, tokens, (), partial=True)

    def release(self, slot: int, *, keep_cells: bool) -> None:
        self._active.remove(slot)
        if keep_cells and self._capacity.causal and self._tree.length(slot):
            self._cached[slot] = None
        else:
            self._empty(slot)

    def discard_cached(self, slot: int) -> None:
        if slot in self._cached:
            del self._cached[slot]
            self._empty(slot)

    def make_room(self, cells: int, keep: Sequence[Snapshot] = ()) -> bool:
        """Evict the oldest cached prefixes until this many cells are free, or none is left."""
        while max(self._tree.size, self._window_cells(self._held())) + cells > self._capacity.cells:
            if not self._cached:
                return False
            self._evict(next(iter(self._cached)), keep)
        return True

    def _held(self) -> set[int]:
        return self._active.union(self._cached) if self._capacity.window else self._active

    def _window_cells(self, slots: set[int]) -> int:
        window = self._capacity.window
        return sum(min(self._tree.length(slot), window) for slot in slots) if window else 0

    def _evict(self, slot: int, keep: Sequence[Snapshot]) -> None:
        del self._cached[slot]
        self._save(slot, self._tree.unshared(slot), keep)
        self._empty(slot)

    def _save(self, slot: int, lost: int, keep: Sequence[Snapshot]) -> None:
        length = self._tree.length(slot)
        if lost >= max(WORTH_COPYING, length * _LEAST_OWN_SHARE):
            tokens = self._tree.tokens(slot)
            if length - self.snapshots.prefixes.longest_match(tokens)[0] >= WORTH_COPYING:
                self._snapshot(slot, tokens, keep, partial=False)

    def _snapshot(self, slot: int, tokens: list[int], keep: Sequence[Snapshot], *, partial: bool) -> None:
        snapshot = Snapshot(len(tokens), self._capacity.snapshot_bytes(len(tokens), partial=partial), partial)
        if self.snapshots.add(snapshot, tokens, keep):
            self._moves.append(Save(slot, snapshot))

    def _empty(self, slot: int) -> None:
        self._truncate(slot, 0)
        self._free.append(slot)

    def _truncate(self, slot: int, length: int) -> None:
        self._tree.truncate(slot, length)
        self._moves.append(Truncate(slot, length))
