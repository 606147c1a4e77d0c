"""What the logs say so far, and plan minus log: what each source still has to buy."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from datetime import datetime
from itertools import accumulate, chain, compress, count, islice, pairwise, repeat
from math import nan
from typing import get_args

from msgspec import Struct, field

from panoptes.core.calls import LogName
from panoptes.core.records import Failure, Receipt, Reservation, ResponseRecord, SpendLine
from panoptes.core.sources import Cell, Job, Remaining, Source
from panoptes.providers.pricing import PriceBook
from panoptes.study.logs.reader import Logs, Tail

SAMPLE = 1000


class AnswerIndex:
    """One log of answers, as sources read it. It takes about 150 bytes of memory a line."""

    def __init__(self, logs: Logs, log: LogName) -> None:
        self._logs, self._log = logs, log
        self.tail = Tail(logs.path(log), Receipt)
        self.lines: dict[str, int] = {}
        self.starts = array("q")
        self.costs = array("d")  # NaN is unknown, and makes every sum that it joins unknown
        self.simulated = bytearray()

    def __contains__(self, response_id: str) -> bool:
        return response_id in self.lines

    def __getitem__(self, response_id: str) -> ResponseRecord:
        return self.record(self.lines[response_id])

    def record(self, line: int) -> ResponseRecord:
        return self._logs.record_at(self._log, self.starts[line])


class LogIndex:
    """Which answers exist, what they cost, what failed, and what is reserved."""

    def __init__(self, job: Job) -> None:
        self.logs = Logs(job.folder)
        self.prices = PriceBook(job.prices)
        self.answers = {log: AnswerIndex(self.logs, log) for log in get_args(LogName)}
        self.cost_by_run: defaultdict[str, float] = defaultdict(float)
        self.unpriced: Counter[str] = Counter()  # answers of unknown cost, by model
        self.failures: dict[str, Failure] = {}  # by call: its last final one, or else its last
        self._duplicates: set[tuple[str, datetime]] = set()
        self.highest_bill: defaultdict[str, float] = defaultdict(float)  # as stated, by model
        self._failures = Tail(self.logs.path("failures"), Failure)
        self._spend = Tail[SpendLine](self.logs.path("spend"), SpendLine)
        self._ceilings: dict[str, float] = {}

    @property
    def duplicates(self) -> int:
        return len(self._duplicates)

    @property
    def cost_usd(self) -> float | None:
        """Of every answer ever bought here, also those that the specs no longer ask for."""
        return None if self.unpriced else sum(self.cost_by_run.values(), 0.0)

    def reserved_usd(self, but: str | None = None) -> float:
        """What may have been spent beyond the logged answers: lost replies, and calls under way.

        This leaves out the run with the id `but`, and its batches.
        """
        for line in self._spend.read():
            if isinstance(line, Reservation):
                self._ceilings[line.run_id] = line.ceiling_usd
        beyond = (
            ceiling - self.cost_by_run.get(run_id, 0.0)
            for run_id, ceiling in self._ceilings.items()
            if run_id.partition(".")[0] != but
        )
        return sum((amount for amount in beyond if amount > 1e-9), 0.0)

    def catch_up(self) -> "LogIndex":
        for _ in chain(self._new_blocks(), self.new_failures()):
            pass
        return self

    def new_answers(self) -> Iterator[tuple[Receipt, float]]:
        """Index the answers logged since the last call, and yield each with its cost."""
        for receipts, costs in self._new_blocks():
            yield from zip(receipts, costs, strict=True)

    def _new_blocks(self) -> Iterator[tuple[list[Receipt], list[float]]]:
        for answers in self.answers.values():
            for receipts, starts in answers.tail.blocks():
                ids = [receipt.response_id for receipt in receipts]
                if len(set(ids)) == len(ids) and answers.lines.keys().isdisjoint(ids):
                    yield receipts, self._add(answers, receipts, ids, starts)
                    continue
                for receipt, start in zip(receipts, starts, strict=True):  # logs were merged
                    if receipt.response_id in answers:
                        self._add_duplicate(answers, receipt)
                    else:
                        yield (
                            [receipt],
                            self._add(answers, [receipt], [receipt.response_id], [start]),
                        )

    def _add(
        self, answers: AnswerIndex, receipts: list[Receipt], ids: list[str], starts: list[int]
    ) -> list[float]:
        costs = list(map(self._charge, receipts))
        answers.starts.fromlist(starts)  # first: another thread may be in `answered_at`
        answers.lines.update(zip(ids, count(len(answers.costs))))
        answers.costs.fromlist(costs)
        answers.simulated.extend([receipt.origin == "simulated" for receipt in receipts])
        return costs

    def _add_duplicate(self, answers: AnswerIndex, answer: Receipt | ResponseRecord) -> None:
        """Another answer to a logged cell was paid for. A mere copy of a line was not."""
        id_, key = answer.response_id, (answer.response_id, answer.run_at)
        is_copy = key in self._duplicates or (id_ in answers and answers[id_].run_at == key[1])
        if not is_copy and answer.origin != "imported":
            self._duplicates.add(key)
            cost = self._charge(answer)
            if id_ in answers:
                answers.costs[answers.lines[id_]] += cost

    def new_failures(self) -> Iterator[Failure]:
        for failure in self._failures.read():
            if failure.duplicate:
                self._add_duplicate(self.answers[failure.log], failure.duplicate)
            elif failure.is_final or not self.failures.get(failure.response_id, failure).is_final:
                self.failures[failure.response_id] = failure
            yield failure

    def answered_at(self, log: LogName, response_id: str) -> datetime | None:
        line = self.answers[log].lines.get(response_id)
        return None if line is None else self.answers[log].record(line).run_at

    def _charge(self, answer: Receipt | ResponseRecord) -> float:
        if answer.origin == "imported":
            return 0.0
        if (cost := self.prices.cost(answer)) is None:
            self.unpriced[answer.model] += 1
            return nan
        self.cost_by_run[answer.run_id] += cost
        if answer.billed_usd:
            self.highest_bill[answer.model] = max(self.highest_bill[answer.model], cost)
        return cost


class Backlog(Struct):
    """One source, compared with the logs. The counts are of cells."""

    source: Source
    done: int = 0
    ended_early: Counter[str] = field(default_factory=Counter)  # of those, by reason
    failures: dict[str, Failure] = {}  # of the calls that its cells need next, by their ids
    in_batches: dict[str, Cell] = {}  # by the id of the call that waits there
    cost: float = 0.0  # NaN is unknown
    simulated: int = 0
    lines: list[int] = []  # the source's first `SAMPLE` answers in the log
    # For each cell, whether it is to buy. Those beyond the end all are.
    wanted: bytearray = field(default_factory=bytearray)

    @property
    def to_do(self) -> int:
        return self.source.size - self.done - len(self.in_batches)

    @property
    def failed_by_cause(self) -> Counter[str]:
        """The cells that some run gave up on, and that no answer has mended since."""
        return Counter(failure.cause for failure in self.failures.values() if failure.is_final)

    def cells(self) -> Iterator[Cell]:
        """The `to_do` cells, in order, even if some have been logged since the count."""
        source, wanted = self.source, chain(self.wanted, repeat(1))
        if not self.to_do:
            return iter(())
        return (
            source.shortcuts.pick(wanted) if source.shortcuts else compress(source.cells(), wanted)
        )

    def finish(self, remaining: Remaining) -> None:
        """Count a cell that has no call left."""
        self.done += 1
        if remaining.ended_early:
            self.ended_early[remaining.ended_early] += 1

    def sample(self) -> Iterator[Cell]:
        return islice(self.cells(), min(self.to_do, SAMPLE))


def backlog_of(source: Source, index: LogIndex, batched: Container[str] = ()) -> Backlog:
    """`batched` has the ids of the calls that wait in a provider's batch."""
    backlog, answers = Backlog(source), index.answers[source.log]
    if not (answers.lines or index.failures or batched):
        return backlog  # all is to do, and the first call need not wait for a long plan
    if source.shortcuts:
        begun = bytearray()
        for ids, sizes in source.shortcuts.ids():
            begun += _count_by_ids(backlog, ids, sizes, index, batched)
        begun = begun.rstrip(b"\0")
        unsure = zip(compress(count(), begun), source.shortcuts.pick(begun), strict=False)
        for position, cell in unsure:
            backlog.wanted[position] = _count_cell(backlog, cell, index, batched)[0]
    else:
        for cell in source.cells():
            wanted, logged = _count_cell(backlog, cell, index, batched)
            backlog.wanted.append(wanted)
            _add_answers(backlog, answers, [answers.lines[id_] for id_ in logged])
    return backlog


def _count_by_ids(
    backlog: Backlog, ids: list[str], sizes: list[int], index: LogIndex, batched: Container[str]
) -> bytes:
    """Count the cells that are whole or untouched. Returns a flag for each that is neither."""
    answers = index.answers[backlog.source.log]
    lines = [line for line in map(answers.lines.get, ids) if line is not None]
    _add_answers(backlog, answers, lines)
    if len(lines) == len(ids):  # as for most of a long log
        backlog.done += len(sizes)
        backlog.wanted += bytes(len(sizes))
        return bytes(len(sizes))
    flags = bytearray()
    for start, end in pairwise(accumulate(sizes, initial=0)):
        done = ids[end - 1] in answers.lines
        begun = not done and any(id_ in answers.lines or id_ in batched for id_ in ids[start:end])
        backlog.done += done
        if not (done or begun) and (failure := index.failures.get(ids[start])):
            backlog.failures[failure.response_id] = failure
        backlog.wanted.append(not done)
        flags.append(begun)
    return bytes(flags)


def _count_cell(
    backlog: Backlog, cell: Cell, index: LogIndex, batched: Container[str]
) -> tuple[bool, tuple[str, ...]]:
    """Count one cell by asking it. Returns whether it is to buy, and the ids of its answers."""
    remaining = cell.remaining(index.answers[backlog.source.log])
    if remaining.call is None:
        backlog.finish(remaining)
    elif remaining.call.id in batched:
        backlog.in_batches[remaining.call.id] = cell
    else:
        if failure := index.failures.get(remaining.call.id):
            backlog.failures[failure.response_id] = failure
        return True, remaining.logged
    return False, remaining.logged


def _add_answers(backlog: Backlog, answers: AnswerIndex, lines: list[int]) -> None:
    backlog.cost += sum(map(answers.costs.__getitem__, lines))
    backlog.simulated += sum(map(answers.simulated.__getitem__, lines))
    backlog.lines += lines[: SAMPLE - len(backlog.lines)]
