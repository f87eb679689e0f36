"""The RAM cache: evicted prefixes, and checkpoints of models that cannot rewind."""

from collections import OrderedDict
from collections.abc import Sequence

from fitserve.engine.prefix_tree import PrefixTree
from fitserve.engine.step import Snapshot

# A snapshot's tokens are a list of Python integers in the tree.
_BYTES_PER_LISTED_TOKEN = 40


class SnapshotCache:
    """Keeps within its budget by dropping the least recently used."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._by_age: OrderedDict[Snapshot, None] = OrderedDict()
        self.prefixes: PrefixTree[Snapshot] = PrefixTree()
        self.checkpoints: PrefixTree[Snapshot] = PrefixTree()
        self.used_bytes = 0

    def add(self, snapshot: Snapshot, tokens: Sequence[int], keep: Sequence[Snapshot] = ()) -> bool:
        """False if it cannot fit beside those to keep."""
        if sum(map(_footprint, (snapshot, *keep))) > self._budget_bytes:
            return False
        for kept in keep:
            self.touch(kept)
        while self.used_bytes + _footprint(snapshot) > self._budget_bytes:
            self.drop(next(iter(self._by_age)))
        self._by_age[snapshot] = None
        self._tree(snapshot).add(snapshot, tokens)
        self.used_bytes += _footprint(snapshot)
        return True

    def touch(self, snapshot: Snapshot) -> None:
        self._by_age.move_to_end(snapshot)

    def drop(self, snapshot: Snapshot) -> None:
        del self._by_age[snapshot]
        self._tree(snapshot).truncate(snapshot, 0)
        self.used_bytes -= _footprint(snapshot)

    def discard(self, snapshot: Snapshot) -> None:
        if snapshot in self._by_age:
            self.drop(snapshot)

    def _tree(self, snapshot: Snapshot) -> PrefixTree[Snapshot]:
        return self.checkpoints if snapshot.partial else self.prefixes


def _footprint(snapshot: Snapshot) -> int:
    return snapshot.size + snapshot.length * _BYTES_PER_LISTED_TOKEN
