"""llama.cpp computes a batch with one mix of adapters, so requests with different ones take turns."""

from collections import OrderedDict

from fitserve.core.adapters import Mix
from fitserve.engine.scheduling.gap import Gap
from fitserve.engine.scheduling.sequence import Sequence


class AdapterTurns:
    """Each mix gets the same time, by deficit round robin.

    A change of adapters makes llama.cpp build its graphs again. So a turn lasts for several steps where
    those are short, but a whole round no longer than the streams' gap.
    """

    def __init__(self, gap: Gap) -> None:
        self._gap = gap
        # The seconds that each has left of its turn, or owes. The first has the turn.
        self._credit: OrderedDict[Mix, float] = OrderedDict()

    def choose(self, running: list[Sequence], others_gap: Gap | None) -> tuple[list[Sequence], Gap | None]:
        """The sequences of the next step, and the time that all others' streams leave for it."""
        groups: dict[Mix, list[Sequence]] = {}
        for sequence in running:
            groups.setdefault(sequence.request.adapters, []).append(sequence)
        credit = self._credit
        if len(groups) < 2:
            credit.clear()
            return running, others_gap
        turn = self._gap._replace(seconds=self._gap.seconds / len(groups))
        for mix in credit.keys() - groups.keys():
            del credit[mix]
        for mix in groups:
            credit.setdefault(mix, turn.seconds)
        while credit[mix := next(iter(credit))] <= 0:
            credit[mix] += turn.seconds
            credit.move_to_end(mix)
        keeps_waiting = any(each.reported.tokens and each.request.adapters != mix for each in running)
        return groups[mix], min(filter(None, (others_gap, turn))) if keeps_waiting else others_gap

    def charge(self, mix: Mix, seconds: float) -> None:
        if mix in self._credit:
            self._credit[mix] -= seconds
