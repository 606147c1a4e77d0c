"""Which cell may make its next call under a cap.

The cap is kept call by call: `Budget` reserves each call's worst case. The rules here spend what
is left well. A conversation begins only if its likely cost fits beside that of those already
begun, so that the cap seldom cuts one, and no model runs ahead of what the others can match.
"""

from collections.abc import Sequence
from itertools import accumulate, islice
from math import isfinite

from msgspec import Struct

from panoptes.core.sources import Remaining, Source
from panoptes.dispatch.budget import Budget
from panoptes.dispatch.queues import ModelQueue, OpenCell
from panoptes.study.log_index import LogIndex

_UNMEASURED_SCALE = 2.0  # a guess has each answer use half of `max_tokens`, and it may use all
_MARGIN = 2.0  # conversations that run side by side may all cost this many times the likely
# A call must fit at its worst, which has a token for each byte: four times the likely count.
_WORST_BEYOND_LIKELY = 3.0
_MEASURED_CELLS = 16  # of a source's first, read from the log when a run resumes


class _Forecast(Struct):
    """How one source's conversations compare with their guessed cost, and what is promised."""

    spent: float = 0.0  # on those that were finished
    guessed: float = 0.0  # for the same
    promised: float = 0.0  # guessed for the rest of those that are under way
    under_way: int = 0

    @property
    def scale(self) -> float:
        return self.spent / self.guessed if self.guessed else _UNMEASURED_SCALE


class Admission:
    """Decides for one run whether a cell may go on, and keeps the promises made to those that do.

    A promise is the likely cost of the rest of a conversation. It is kept in memory alone, so a
    crash forfeits none.
    """

    def __init__(self, budget: Budget, index: LogIndex, queues: Sequence[ModelQueue]) -> None:
        self._budget, self._index, self._queues = budget, index, queues
        self._forecasts: dict[ModelQueue, _Forecast] = {}

    def admit(self, cell: OpenCell, remaining: Remaining, worst: float, *, is_new: bool) -> bool:
        """Return whether a cell may make its next call, and if so promise it the rest.

        `worst` is the most that the call can cost. A cell `is_new` until this run first admits it.
        """
        self.release(cell)
        if self._budget.cap_usd is None:
            return True
        self._guess(cell, remaining)
        likely = self._likely(cell)
        if worst + likely > 0:
            if not self._budget.has_room(worst):
                return False
            if is_new and not self._may_begin(cell, remaining, worst, likely):
                return False
            promised = self._promised()
            if promised and worst + likely + promised > self._budget.free:
                return False  # the money is short, so some wait while others finish
        self.promise(cell, remaining)
        return True

    def promise(self, cell: OpenCell, remaining: Remaining) -> None:
        """Keep the likely cost of the rest of a conversation from the cells that follow it."""
        if self._budget.cap_usd is not None and self._guess(cell, remaining):
            forecast = self._forecast(cell.home)
            cell.promised = cell.guesses[-1]
            forecast.promised += cell.promised
            forecast.under_way += 1

    def release(self, cell: OpenCell) -> None:
        """Withdraw a cell's promise, if it has one."""
        if cell.promised is not None:
            forecast = self._forecast(cell.home)
            forecast.promised -= cell.promised
            forecast.under_way -= 1
            cell.promised = None

    def answered(self, cell: OpenCell, cost: float) -> None:
        """Take in what a cell's call cost."""
        if cell.guesses:
            cell.guesses.pop()
            cell.spent += cost

    def finished(self, cell: OpenCell) -> None:
        """Learn from a whole conversation what others are likely to cost."""
        self.release(cell)
        if cell.guessed and isfinite(cell.spent):
            forecast = self._forecast(cell.home)
            forecast.spent += cell.spent
            forecast.guessed += cell.guessed

    def _may_begin(self, cell: OpenCell, remaining: Remaining, worst: float, likely: float) -> bool:
        queue, promised = cell.home, self._promised()
        queue.next_usd = max(worst, likely)
        needed = worst + self._owed_to_others(queue)
        if remaining.logged:  # an earlier run began it
            return needed <= self._budget.free
        if any(other.is_held_back for other in self._queues):
            return False
        if likely and not (promised or self._forecast(queue).guessed):
            return True  # a guess can be a hundred times too high, and only a trial will tell
        needed += _MARGIN * (promised + likely) if promised else likely
        if likely:
            needed += _WORST_BEYOND_LIKELY * self._forecast(queue).scale * cell.guesses[0]
        return needed <= self._budget.free

    def _owed_to_others(self, queue: ModelQueue) -> float:
        """Return what it takes to bring the other models as far through the plan as this one."""
        source = queue.backlog.source
        if source.settle:  # there is no design to keep in balance
            return 0.0
        return sum(
            max(0, min(queue.admitted, other.backlog.source.size) - other.admitted)
            * other.usual_usd
            for other in self._queues
            if other is not queue and not other.stopped and other.backlog.source.log == source.log
        )

    def _promised(self) -> float:
        forecasts = self._forecasts.values()
        return sum(each.scale * each.promised for each in forecasts if each.under_way)

    def _likely(self, cell: OpenCell) -> float:
        return self._forecast(cell.home).scale * cell.guesses[-1] if cell.guesses else 0.0

    def _guess(self, cell: OpenCell, remaining: Remaining) -> list[float]:
        """Guess the cost of each of a conversation's calls, once for all of them."""
        if remaining.later and not cell.guesses:
            costs = [self._budget.guess(request) for request in remaining.requests()]
            cell.guesses = list(accumulate(reversed(costs)))
            cell.guessed = cell.guesses[-1]
        return cell.guesses

    def _forecast(self, queue: ModelQueue) -> _Forecast:
        if queue not in self._forecasts:
            self._forecasts[queue] = self._measure(queue.backlog.source)
        return self._forecasts[queue]

    def _measure(self, source: Source) -> _Forecast:
        """Compare the first conversations that the log has whole with their guesses."""
        forecast, log = _Forecast(), self._index.answers[source.log]
        pairs = zip(source.cells(), source.cells(), strict=True)
        for played, unplayed in islice(pairs, _MEASURED_CELLS):
            end, start = played.remaining(log), unplayed.remaining({})
            if end.call is None and start.later:
                costs = [self._index.prices.cost(log[id_]) for id_ in end.logged]
                if None not in costs:
                    forecast.spent += sum(filter(None, costs))
                    forecast.guessed += sum(map(self._budget.guess, start.requests()))
        return forecast
