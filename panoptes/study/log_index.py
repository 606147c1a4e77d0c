"""An index of the logs, which says where each answer is and what it cost.

The index of a long log is kept under `derived/`. It is used only if the log still begins with the
very bytes that it was made from, so a stale or damaged one costs time and nothing else.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain, count
from math import nan
from pathlib import Path
from typing import TypeVar, get_args
from zlib import crc32

import msgspec
import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from panoptes.core.calls import LogName
from panoptes.core.records import (
    Failure,
    Origin,
    Receipt,
    Rehearsal,
    Reservation,
    ResponseRecord,
    SpendLine,
    fingerprint,
)
from panoptes.core.sources import Job
from panoptes.providers.pricing import PriceBook
from panoptes.study.cache import ArrayCache
from panoptes.study.log_reader import ReadPosition, Tail
from panoptes.study.log_writer import decisions
from panoptes.study.logs import Logs

T = TypeVar("T")
Ids = NDArray[np.bytes_]
Rows = NDArray[np.int64]

ABSENT = -1  # the row of an id that is not in the log
ORIGINS: dict[Origin, int] = {origin: code for code, origin in enumerate(get_args(Origin))}
MIN_CACHED_BYTES = 4 << 20  # a shorter log is read in less time than its index
_MAX_RECENT = 1 << 16
_COLUMNS = ("starts", "costs", "origins", "marks", "parent_marks")
_UNLINKED = 1  # the parent's mark of a later turn that does not name its parent


def id_array(ids: Iterable[str]) -> Ids:
    """Return response ids as an array, for `AnswerIndex.find`."""
    return np.array([response_id.encode() for response_id in ids], dtype=np.bytes_)


class Tally(Struct, gc=False):
    """The totals of one model's answers: calls, tokens and known cost."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0.0


class Bill(Struct):
    """The running cost of some answers, by run and by model."""

    by_run: dict[str, float] = {}
    by_model: dict[str, Tally] = {}
    unpriced: dict[str, int] = {}  # the answers of unknown cost, by model
    highest: dict[str, float] = {}  # of the bills that a provider stated, by model

    def add(self, answer: Receipt | ResponseRecord, prices: PriceBook) -> float:
        """Count an answer, and return its cost. An unknown one is NaN."""
        tally = self.by_model.get(answer.model) or self.by_model.setdefault(answer.model, Tally())
        tally.calls += 1
        if usage := answer.usage:
            tally.input_tokens += usage.input_tokens
            tally.output_tokens += usage.output_tokens
        if answer.origin == "imported":
            return 0.0
        if (cost := prices.cost(answer)) is None:
            self.unpriced[answer.model] = self.unpriced.get(answer.model, 0) + 1
            return nan
        tally.usd += cost
        self.by_run[answer.run_id] = self.by_run.get(answer.run_id, 0.0) + cost
        if answer.billed_usd:
            self.highest[answer.model] = max(self.highest.get(answer.model, 0.0), cost)
        return cost


class _Totals(Struct):
    """The totals and read position that are cached beside an index's arrays."""

    place: ReadPosition
    stamp: tuple[int, ...]  # of the log's file, before it was read
    bill: Bill = field(default_factory=Bill)
    models: dict[str, int] = {}
    later_lines: list[int] = []
    origins_of: dict[str, set[Origin]] = {}


class AnswerIndex:
    """An index of one log of answers, with a row for each response id in order of arrival.

    A merge can leave several lines with one id. The first counts, unless `Histories` chooses
    another because a later turn follows it. A row takes about 70 bytes of memory.
    """

    def __init__(
        self, logs: Logs, log: LogName, prices: PriceBook, ending: Sequence[Rehearsal] = ()
    ) -> None:
        self.logs, self.log, self._prices = logs, log, prices
        self.tail = Tail(logs.path(log), Receipt, ending)
        self.starts = array("q")  # where the line that counts begins
        self.costs = array("d")  # NaN is unknown, and makes every sum that it joins unknown
        self.origins = array("B")  # as in `ORIGINS`
        # A turn whose parent's mark is the mark of the turn before it surely follows that turn.
        self.marks, self.parent_marks = array("I"), array("I")
        self.versions: dict[int, list[int]] = {}  # each line's start, for rows that have several
        self.models: Counter[str] = Counter()  # rows, by `provider/id`
        self.origins_of: dict[str, set[Origin]] = {}  # of those rows
        self.bill = Bill()  # of each id's first line
        self.duplicates_bill = Bill()
        self.duplicates: dict[tuple[str, datetime], float] = {}  # second payments, with their cost
        self._recent: dict[str, int] = {}
        self._sorted: tuple[Ids, Rows] = id_array(()), np.zeros(0, np.int64)

    def __len__(self) -> int:
        return len(self.starts)

    def __contains__(self, response_id: str) -> bool:
        return self.row(response_id) != ABSENT

    def __getitem__(self, response_id: str) -> ResponseRecord:
        if (row := self.row(response_id)) == ABSENT:
            raise KeyError(response_id)
        return self.record(row)

    def row(self, response_id: str) -> int:
        """Return the row of a response id, or `ABSENT`."""
        if (row := self._recent.get(response_id)) is not None:
            return row
        (ids, rows), wanted = self._sorted, response_id.encode()
        if not len(ids) or len(wanted) > ids.itemsize:
            return ABSENT
        at = int(ids.searchsorted(wanted))
        return int(rows[at]) if at < len(ids) and ids[at] == wanted else ABSENT

    def find(self, ids: Ids) -> Rows:
        """Return the row of each of many ids, or `ABSENT`."""
        self._sort_recent()
        return self._find_sorted(ids)

    def record(self, row: int) -> ResponseRecord:
        """Read from the log the answer that counts for this row."""
        return next(self.read([self.starts[row]], ResponseRecord))

    def read(self, starts: Iterable[int], kind: type[T]) -> Iterator[T]:
        """Decode the lines that begin at `starts`, as `kind` or a struct of some of its fields."""
        if not self.starts:
            return
        decode = msgspec.json.Decoder(kind).decode
        with self.tail.path.open("rb", buffering=1 << 14) as file:
            for start in starts:
                file.seek(start)
                line = file.readline()
                try:
                    yield decode(line)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    raise self.tail.damaged_at(start, error) from None

    def starts_of(self, row: int) -> list[int]:
        """Return the byte offset of each log line that has this row's response id, in order."""
        return self.versions.get(row, [self.starts[row]])

    def lines_of(self, response_id: str) -> dict[int, ResponseRecord]:
        """Return every logged record that has this id, keyed by its line's byte offset."""
        if (row := self.row(response_id)) == ABSENT:
            return {}
        starts = self.starts_of(row)
        return dict(zip(starts, self.read(starts, ResponseRecord), strict=True))

    def add_duplicate(self, answer: Receipt | ResponseRecord) -> None:
        """Count the cost of a second answer to a logged call, unless it is a copied line."""
        key, row = (answer.response_id, answer.run_at), self.row(answer.response_id)
        if key in self.duplicates or answer.origin == "imported":
            return
        if row != ABSENT and next(self.read(self.starts_of(row), Receipt)).run_at == answer.run_at:
            return
        self.duplicates[key] = self.duplicates_bill.add(answer, self._prices)

    def cost_of(self, rows: Rows) -> float:
        """Return what was paid for these rows' calls, second payments included."""
        again = np.array([self.row(response_id) for response_id, _ in self.duplicates], np.int64)
        extra = np.array(list(self.duplicates.values()))[np.isin(again, rows)]
        return float(np.frombuffer(self.costs)[rows].sum() + extra.sum())

    def catch_up(self) -> None:
        """Index the whole log, starting from the stored index where that still holds."""
        stamp, cache = _stamp(self.tail.path), None
        if not self.starts and stamp[0] >= MIN_CACHED_BYTES:
            passed_over = self.tail.set_aside, sorted(self.tail.rehearsals)
            terms = fingerprint(self._prices.terms(), passed_over, Bill.__struct_fields__)
            cache = ArrayCache(self.logs.root, self.log, terms)
        is_current = cache is not None and self._restore(cache, stamp)
        for _ in self.new_blocks():
            is_current = False
        if cache and not is_current:
            self._store(cache, stamp)

    def new_blocks(self) -> Iterator[tuple[list[Receipt], list[float]]]:
        """Index the lines added since the last call, and yield lists of (answers, costs)."""
        for receipts, starts in self.tail.blocks():
            ids = [receipt.response_id for receipt in receipts]
            if self._are_new(ids):
                yield receipts, self._add(receipts, starts)
                continue
            for receipt, start in zip(receipts, starts, strict=True):  # logs were merged
                if receipt.response_id in self:
                    self._add_later_line(receipt, start)
                else:
                    yield [receipt], self._add([receipt], [start])

    def _are_new(self, ids: list[str]) -> bool:
        """Return whether these ids all differ from each other and from those already indexed."""
        if len(set(ids)) < len(ids) or not self._recent.keys().isdisjoint(ids):
            return False
        return bool((self._find_sorted(id_array(ids)) == ABSENT).all())

    def _add(self, receipts: list[Receipt], starts: list[int]) -> list[float]:
        """Give each new answer a row, and return their costs."""
        first, costs = len(self), [self.bill.add(each, self._prices) for each in receipts]
        self.starts.fromlist(starts)  # before the ids: another thread may be looking one up
        self.costs.fromlist(costs)
        self.origins.fromlist([ORIGINS[each.origin] for each in receipts])
        self.marks.fromlist([crc32((r.sha256 or r.response_id).encode()) for r in receipts])
        self.parent_marks.fromlist([_parent_mark(each) if each.turn else 0 for each in receipts])
        self.models.update([each.model for each in receipts])
        for model, origin in {(each.model, each.origin) for each in receipts}:
            self.origins_of.setdefault(model, set()).add(origin)
        self._recent.update(zip([each.response_id for each in receipts], count(first)))
        if len(self._recent) > max(_MAX_RECENT, len(self) // 16):
            self._sort_recent()
        return costs

    def _add_later_line(self, receipt: Receipt, start: int) -> None:
        """Record a further line for an id that already has a row, as a merge of logs leaves."""
        row = self.row(receipt.response_id)
        self.versions.setdefault(row, [self.starts[row]]).append(start)
        self.add_duplicate(receipt)

    def _find_sorted(self, wanted: Ids) -> Rows:
        """Return the row of each wanted id, or `ABSENT`, looking only among the sorted ids."""
        (ids, rows), found = self._sorted, np.full(len(wanted), ABSENT, np.int64)
        if len(ids) and len(wanted):
            # Looking ids up in roughly their own order is several times faster.
            order = wanted.astype("S8").view(">u8").astype(np.uint64).argsort()
            wanted = wanted[order]
            at = np.minimum(ids.searchsorted(wanted), len(ids) - 1)
            found[order] = np.where(ids[at] == wanted, rows[at], ABSENT)
        return found

    def _sort_recent(self) -> None:
        """Move the recently added ids from their dict into the sorted array, which is smaller."""
        if not self._recent:
            return
        (ids, rows), recent = self._sorted, id_array(self._recent)
        order, new_rows = recent.argsort(), np.fromiter(self._recent.values(), np.int64)
        ids = ids.astype(np.result_type(ids, recent), copy=False)
        at = ids.searchsorted(recent[order])
        self._sorted = np.insert(ids, at, recent[order]), np.insert(rows, at, new_rows[order])
        self._recent = {}  # only now: another thread may be looking an id up

    def _store(self, cache: ArrayCache, stamp: tuple[int, ...]) -> None:
        """Write the index to the cache, with the `stamp` that the log's file had."""
        self._sort_recent()
        later = sorted(start for starts in self.versions.values() for start in starts[1:])
        totals = _Totals(
            self.tail.place, stamp, self.bill, dict(self.models), later, self.origins_of
        )
        columns = {name: np.asarray(getattr(self, name)) for name in _COLUMNS}
        ids, rows = self._sorted
        encoded = np.frombuffer(msgspec.json.encode(totals), np.uint8)
        cache.write("log", columns | {"ids": ids, "rows": rows, "totals": encoded})

    def _restore(self, cache: ArrayCache, stamp: tuple[int, ...]) -> bool:
        """Load the cached index if it fits this log, and return whether it is current."""
        if (stored := cache.read("log")) is None:
            return False
        totals = msgspec.json.decode(stored["totals"].tobytes(), type=_Totals)
        if totals.stamp != stamp and not self.tail.leads_to(totals.place):
            return False
        self.tail.place, self.bill = totals.place, totals.bill
        self.models.update(totals.models)
        self.origins_of = totals.origins_of
        for name in _COLUMNS:
            getattr(self, name).frombytes(stored.pop(name).view(np.uint8))
        self._sorted = stored["ids"], stored["rows"]
        later = totals.later_lines
        for receipt, start in zip(self.read(later, Receipt), later, strict=True):
            self._add_later_line(receipt, start)
        return totals.stamp == stamp


def _parent_mark(receipt: Receipt) -> int:
    """Return a CRC that identifies the previous turn's answer, to check that two turns link up.

    With no parent it is 0, or `_UNLINKED` for an older line that has no checksum.
    """
    if parent := receipt.parent_sha256 or receipt.parent_id:
        return crc32(parent.encode())
    return 0 if receipt.sha256 else _UNLINKED


def _stamp(path: Path) -> tuple[int, ...]:
    """Return a file's size, times and inode, some of which change whenever the file does."""
    if not path.is_file():
        return (0,)
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino, stat.st_dev


class LogIndex:
    """An index of all of a job's logs: the answers, their cost, the failures and the reservations.

    It leaves out simulated answers that no longer count, or that the job is about to discard.
    """

    def __init__(self, job: Job) -> None:
        ending = job.rehearsals
        self.logs, self.prices = Logs(job.folder), PriceBook(job.prices)
        self.answers: dict[LogName, AnswerIndex] = {
            log: AnswerIndex(self.logs, log, self.prices, ending) for log in get_args(LogName)
        }
        self.failures: dict[str, Failure] = {}  # by call: its last final one, or else its last
        self._failures = Tail(self.logs.path("failures"), Failure, ending)
        self._spend = Tail[SpendLine](self.logs.path("spend"), SpendLine)
        self._ceilings: dict[str, float] = {}
        # Two copies of a study may each have ended one rehearsal, and then been merged.
        ended = {
            (r.log, r.run_id, r.model): r
            for r in (*decisions(self.logs, "rehearsals", Rehearsal), *ending)
        }
        self._unpaid = defaultdict[str, float](float)  # what runs counted for the simulator
        for rehearsal in ended.values():
            self._unpaid[rehearsal.run_id] += rehearsal.cost_usd

    @property
    def duplicates(self) -> int:
        """The number of answers that were paid for although their call already had one."""
        return sum(len(answers.duplicates) for answers in self.answers.values())

    @property
    def cost_by_run(self) -> dict[str, float]:
        """The known cost of each run's answers in USD, by the run's id."""
        totals = defaultdict[str, float](float)
        for run_id, cost in chain.from_iterable(bill.by_run.items() for bill in self._bills):
            totals[run_id] += cost
        return totals

    @property
    def cost_usd(self) -> float | None:
        """The cost of everything ever bought here, or `None` if some of it has no price."""
        is_known = not any(bill.unpriced for bill in self._bills)
        return sum(self.cost_by_run.values(), 0.0) if is_known else None

    def highest_bill(self, model: str) -> float:
        """Return the most that a provider has said that one call to `model` cost."""
        return max(bill.highest.get(model, 0.0) for bill in self._bills)

    @property
    def _bills(self) -> Sequence[Bill]:
        """The bills of every log, for first answers and for duplicates."""
        return [bill for one in self.answers.values() for bill in (one.bill, one.duplicates_bill)]

    def reserved_usd(self, but: str | None = None) -> float:
        """Return what may have been spent beyond the logged answers, as on replies that were lost.

        This leaves out the run with the id `but`, and its batches.
        """
        for line in self._spend.read():
            if isinstance(line, Reservation):
                self._ceilings[line.run_id] = line.ceiling_usd
        spent = self.cost_by_run
        beyond = (
            ceiling - spent.get(run_id, 0.0) - self._unpaid.get(run_id, 0.0)
            for run_id, ceiling in self._ceilings.items()
            if run_id.partition(".")[0] != but
        )
        return sum((amount for amount in beyond if amount > 1e-9), 0.0)

    def catch_up(self) -> "LogIndex":
        """Index all that the logs have gained, and return this index."""
        for answers in self.answers.values():
            answers.catch_up()
        for _ in self.new_failures():
            pass
        return self

    def new_answers(self) -> Iterator[tuple[Receipt, float]]:
        """Index the answers logged since the last call, and yield each with its cost."""
        for answers in self.answers.values():
            for receipts, costs in answers.new_blocks():
                yield from zip(receipts, costs, strict=True)

    def new_failures(self) -> Iterator[Failure]:
        """Index the failures logged since the last call, and yield each."""
        for failure in self._failures.read():
            if failure.duplicate:
                self.answers[failure.log].add_duplicate(failure.duplicate)
            elif failure.is_final or not self.failures.get(failure.response_id, failure).is_final:
                self.failures[failure.response_id] = failure
            yield failure

    def answered_at(self, log: LogName, response_id: str) -> datetime | None:
        """Return when the logged answer with this id was made, if there is one."""
        answers = self.answers[log]
        return answers[response_id].run_at if response_id in answers else None
