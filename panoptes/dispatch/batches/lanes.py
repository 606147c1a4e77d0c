"""One lane during a batch run: what it may still ask for, and what has gone wrong."""

from collections.abc import Container
from math import inf

from panoptes.core.calls import Call, Lane
from panoptes.dispatch.batches.collecting import Harvest
from panoptes.dispatch.progress import Problem
from panoptes.providers.errors import CallError

MAX_FRUITLESS = 4  # submissions in a row that came to nothing

_NO_BATCH_API = "If this server has no batch API, run the model without --batch."


class BatchLane:
    """`quota` is how many cells it may begin, besides those that are `held` in earlier batches."""

    def __init__(self, lane: Lane, quota: float, held: Container[str]) -> None:
        self.lane = lane
        self.bought = 0
        self.stopped = False
        self.failed: set[str] = set()  # response ids that this run will not ask for again
        self.problems: dict[str, Problem] = {}
        self.most_requests = inf  # in a batch. These two shrink when the provider has no room
        self.most_open = inf
        self._quota = quota
        self._held = held
        self._begun: set[str] = set()
        self._fruitless = 0
        self._largest_refused = 0

    def may_ask(self, call: Call) -> bool:
        return len(self._begun) < self._quota or call.id in self._begun or call.id in self._held

    def asked(self, call: Call) -> None:
        if self._quota < inf and call.id not in self._held:
            self._begun.add(call.id)

    def harvested(self, harvest: Harvest) -> None:
        self.bought += harvest.answered
        self.failed |= harvest.failed
        self._fruitless = 0
        for cause, error in harvest.errors.items():
            stops = error.action.startswith("stop") or cause == "cancelled"
            self.note(error, harvest.counts[cause], stops=stops)

    def refused(self, error: CallError, requests: int, others_open: int) -> None:
        """A batch came to nothing, and its cells are due again."""
        if error.cause == "queue_full" and others_open:
            self.most_open = others_open
            self._largest_refused = max(self._largest_refused, requests)
        elif error.cause in ("queue_full", "batch_too_large") and requests > 1:
            self.most_requests = min(self.most_requests, max(self._largest_refused, requests) // 2)
            self._largest_refused = 0
        else:
            self._fruitless += 1
            if error.cause == "not_found":
                error.fix = _NO_BATCH_API
            if error.action not in ("retry", "slow_down") or self._fruitless >= MAX_FRUITLESS:
                self.note(error, 0, stops=True)

    def note(self, error: CallError, cells: int, *, stops: bool = False) -> None:
        self.stopped |= stops
        if earlier := self.problems.get(error.cause):
            cells += earlier.cells
        self.problems[error.cause] = Problem(
            self.lane.name, error.cause, cells, str(error), error.fix, stopped=stops
        )
