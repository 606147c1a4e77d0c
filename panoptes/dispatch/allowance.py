"""Whether the budget allows one more cell."""

from collections.abc import Sequence
from math import inf, isfinite

from panoptes.dispatch.lanes import LaneRun
from panoptes.dispatch.ledger import Ledger


class Allowance:
    def __init__(self, ledger: Ledger, lanes: Sequence[LaneRun]) -> None:
        self._ledger = ledger
        self._lanes = lanes
        self._worst: dict[str, float] = {}

    def allows(self, lane: LaneRun, worst: float, *, alone: bool) -> bool:
        """`alone` says that no other ticket is out."""
        free = self._ledger.free
        self._worst[lane.name] = worst
        if free == inf or worst == 0:
            return True
        # A crash forfeits what is out, so that is never more than half of what is left.
        if not alone and self._ledger.outstanding + 2 * worst > free:
            return False
        return worst + self._owed_to_others(lane) <= free

    def _owed_to_others(self, lane: LaneRun) -> float:
        """What it takes to bring every slower lane as far along as this one."""
        along = lane.passed / lane.backlog.lane.size
        return sum(
            max(0, int(along * other.backlog.lane.size) - other.passed) * self._usual(other)
            for other in self._lanes
            if other is not lane
        )

    def _usual(self, lane: LaneRun) -> float:
        done, cost = lane.backlog.done, lane.backlog.cost
        return cost / done if done and isfinite(cost) else self._worst.get(lane.name, 0.0)
