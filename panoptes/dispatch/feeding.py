"""The scheduler of a run whose cells arrive as it goes, as a gateway's do."""

from math import inf
from typing import Any

from msgspec.structs import replace

from panoptes.core.records import Failure
from panoptes.core.sources import Cell, Feed, Refusal, Remaining, Source
from panoptes.core.spelling import usd
from panoptes.dispatch.log_index import Backlog
from panoptes.dispatch.queues import ModelQueue, OpenCell
from panoptes.dispatch.scheduler import Scheduler
from panoptes.dispatch.tasks import Task


class FedScheduler(Scheduler):
    """Somebody waits for each cell. So none is left for another run: it is settled, or refused."""

    max_in_a_row = inf  # its cells have nothing in common

    def __init__(self, feed: Feed, *args: Any) -> None:
        super().__init__(*args)
        self._feed = feed

    @property
    def finished(self) -> bool:
        return self.draining and super().finished

    def step(self) -> None:
        for source, cell in self._feed.take():
            self._admit(source, cell)
        if not self._feed.is_open:
            self.drain()
        super().step()
        for queue in self.queues:
            if self.draining:
                self._refuse_waiting(queue, Refusal("stopping", "the run is ending"))
            elif queue.stopped:
                problem = next(p for p in queue.problems.values() if p.stopped)
                message = " ".join(filter(None, (problem.message, problem.fix)))
                self._refuse_waiting(queue, Refusal(problem.cause, message))

    def _admit(self, source: Source, cell: Cell) -> None:
        answers = self._index.answers[source.log]
        if (remaining := cell.remaining(answers)).call is None:
            self._feed.settle(cell, answers[remaining.logged[-1]], was_logged=True)
            return
        if source.name not in self._by_name:
            self._by_name[source.name] = ModelQueue(Backlog(source), 0)
            self.queues.append(self._by_name[source.name])
        queue = self._by_name[source.name]
        if queue.stopped and not queue.in_flight:  # a key or a credit may have been mended
            queue.resume()
        queue.backlog.source = replace(source, size=queue.backlog.source.size + 1)
        queue.put_back(OpenCell(cell, queue))

    def _refuse_waiting(self, queue: ModelQueue, refusal: Refusal) -> None:
        for cell in queue.take_waiting():
            self._reserve(cell, 0)
            self._feed.settle(cell.cell, refusal)

    def _take_up(self, queue: ModelQueue, cell: OpenCell, now: float, tasks: list[Task]) -> bool:
        if super()._take_up(queue, cell, now, tasks):
            return True
        budget = self._budget
        worst, left = (
            sum(budget.worst_cases(self._remaining(cell))),
            budget.free + budget.outstanding,
        )
        if worst <= left:  # it will fit, if the calls in flight cost less than they might
            return False
        queue.take(cell)
        message = (
            f"the budget of {usd(budget.cap_usd)} is reached: "
            f"{usd(max(left, 0))} is left, and this call may cost {usd(worst)}"
        )
        self._feed.settle(cell.cell, Refusal("budget", message))
        return True

    def _owed_to_others(self, queue: ModelQueue) -> float:
        return 0.0  # there is no design to keep in balance

    def _done(self, queue: ModelQueue, cell: OpenCell, remaining: Remaining) -> None:
        answers = self._index.answers[queue.backlog.source.log]
        self._feed.settle(cell.cell, answers[remaining.logged[-1]])
        super()._done(queue, cell, remaining)

    def _give_up(self, queue: ModelQueue, cell: OpenCell, failure: Failure) -> None:
        super()._give_up(queue, cell, failure)
        self._feed.settle(cell.cell, failure)
