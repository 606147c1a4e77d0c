"""What the logs say so far: which answers exist, what they cost, and what failed."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from itertools import count
from math import nan
from typing import get_args

from panoptes.core.calls import Call, Job, LogName
from panoptes.core.records import Failure, Receipt, ResponseRecord
from panoptes.providers.pricing import PriceBook
from panoptes.study.logs.reader import Logs, Tail


class Shelf:
    """One log of answers, at about 150 bytes of memory a line."""

    def __init__(self, logs: Logs, log: LogName) -> None:
        self.tail = Tail(logs.path(log), Receipt)
        self.index: dict[str, int] = {}
        self.starts = array("q")
        self.costs = array("d")  # NaN is unknown, and makes every sum that it joins unknown
        self.simulated = bytearray()


class Books:
    def __init__(self, job: Job) -> None:
        self.logs = Logs(job.folder)
        self.prices = PriceBook(job.prices)
        self.shelves = {log: Shelf(self.logs, log) for log in get_args(LogName)}
        self.cost_by_run: defaultdict[str, float] = defaultdict(float)
        self.unpriced: Counter[str] = Counter()  # answers of unknown cost, by model
        self.failed: set[str] = set()  # cells that some run gave up on
        self.duplicates = 0
        self._failures = Tail(self.logs.path("failures"), Failure)

    @property
    def cost_usd(self) -> float | None:
        """Of every answer ever bought here, also those that the specs no longer ask for."""
        return None if self.unpriced else sum(self.cost_by_run.values(), 0.0)

    def catch_up(self) -> "Books":
        for _ in self._new_blocks():
            pass
        for _ in self.new_failures():
            pass
        return self

    def new_answers(self) -> Iterator[tuple[Receipt, float]]:
        """Enter the answers logged since the last call, and yield each with its cost."""
        for receipts, costs in self._new_blocks():
            yield from zip(receipts, costs, strict=True)

    def _new_blocks(self) -> Iterator[tuple[list[Receipt], list[float]]]:
        for shelf in self.shelves.values():
            for receipts, starts in shelf.tail.blocks():
                costs = list(map(self._charge, receipts))
                ids = [receipt.response_id for receipt in receipts]
                shelf.starts.fromlist(starts)  # first: another thread may be in `answered_at`
                shelf.index.update(zip(ids, count(len(shelf.costs))))
                shelf.costs.fromlist(costs)
                shelf.simulated.extend([receipt.origin == "simulated" for receipt in receipts])
                yield receipts, costs

    def new_failures(self) -> Iterator[tuple[Failure, float]]:
        """The same for failures, of which only a duplicate has a cost."""
        for failure in self._failures.read():
            cost = 0.0
            if failure.duplicate:
                self.duplicates += 1
                cost = self._charge(failure.duplicate)
                shelf = self.shelves[failure.log]
                if (line := shelf.index.get(failure.response_id)) is not None:
                    shelf.costs[line] += cost
            elif failure.outcome != "again":
                self.failed.add(failure.cell_id)
            yield failure, cost

    def has(self, call: Call) -> bool:
        return call.id in self.shelves[call.log].index

    def answers(self, call: Call) -> tuple[str, ...]:
        """The logged answers to the first turns of `call`."""
        shelf, texts = self.shelves[call.log], []
        for turn in call.turns:
            if (line := shelf.index.get(turn.response_id)) is None:
                break
            texts.append(self.logs.record_at(call.log, shelf.starts[line]).response)
        return tuple(texts)

    def answered_at(self, log: LogName, response_id: str) -> datetime | None:
        shelf = self.shelves[log]
        line = shelf.index.get(response_id)
        return None if line is None else self.logs.record_at(log, shelf.starts[line]).run_at

    def forget(self, call: Call) -> None:
        """Drop the ids of a cell that this run has finished, so that memory stays flat."""
        for turn in call.turns:
            self.shelves[call.log].index.pop(turn.response_id, None)

    def _charge(self, answer: Receipt | ResponseRecord) -> float:
        if answer.origin == "imported":
            return 0.0
        if (cost := self.prices.cost(answer)) is None:
            self.unpriced[answer.model] += 1
            return nan
        self.cost_by_run[answer.run_id] += cost
        return cost
