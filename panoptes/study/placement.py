"""Comparing a plan with the log, to find each cell's state and the rows of its answers.

The engine and the `Snapshot` both start from this, so they cannot disagree about what is bought.
"""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum
from functools import cached_property
from itertools import compress, count, islice, pairwise

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from panoptes.core.records import (
    Failure,
    ResponseRecord,
    answer_hash,
    checksum,
    fingerprint,
    model_hash,
    question_hash,
    response_id,
)
from panoptes.core.sources import BROKEN_HISTORY, Cell, Shortcuts, Source
from panoptes.study.log_index import ABSENT, AnswerIndex, LogIndex, Rows, id_array


class LoggedLine(Struct, frozen=True):
    """A line of the log, and the byte at which it begins."""

    start: int
    record: ResponseRecord


class Histories:
    """Follows the turns of one log back to the start of their conversations."""

    def __init__(self, answers: AnswerIndex) -> None:
        self._answers = answers

    def before(self, line: LoggedLine) -> list[LoggedLine]:
        """Return the turns that came before `line`, as far back as the log has them."""
        earlier: list[LoggedLine] = []
        seen = {line.start}
        while (parent := self.parent(line)) and parent.start not in seen:
            seen.add(parent.start)
            earlier.append(line := parent)
        return earlier[::-1]

    def parent(self, line: LoggedLine) -> LoggedLine | None:
        """Return the answer that `line` followed, or `None` if the log cannot say which it was."""
        child = line.record
        if not has_parent(child):
            return None
        lines = self._lines(child.parent_id) if child.parent_id else self._unnamed_parents(child)
        if child.parent_sha256:
            return next((one for one in lines if checksum(one.record) == child.parent_sha256), None)
        if child.context and child.context.parent_sha256:
            lines = [one for one in lines if answer_hash(one.record) == child.context.parent_sha256]
        # An older line has no hash of its parent, which was of its own run or else an earlier one.
        likely = (
            [one for one in lines if _run_of(one.record) == _run_of(child)]
            or [one for one in lines if one.record.run_at <= child.run_at]
            or [one for one in lines if one.start < line.start]
        )
        return likely[0] if len({answer_hash(one.record) for one in likely}) == 1 else None

    def settle(self, rows: Sequence[int]) -> list[int]:
        """Where merged logs repeat a conversation's turns, choose lines that form one history.

        `rows` are the index rows of its logged calls. Returns the rows whose earlier turns are
        missing. The latest turn takes its first line that has a whole history, and that history
        counts with it.
        """
        answers = self._answers
        if len(rows) < 2 and not any(answers.parent_marks[row] for row in rows):
            return []
        if self._is_one_chain(rows):
            return []
        chosen: dict[int, int] = {}
        broken: set[int] = set()
        for row in reversed(rows):
            if row in chosen:
                continue
            for start in answers.starts_of(row):
                if whole := self._whole_history(start, chosen, broken):
                    chosen |= whole
                    break
        for row, start in chosen.items():
            answers.starts[row] = start
        return [row for row in rows if row not in chosen]

    def _is_one_chain(self, rows: Sequence[int]) -> bool:
        """Return whether the index alone shows that each of `rows` follows an earlier one."""
        answers = self._answers
        marks = {0, *(answers.marks[row] for row in rows)}
        return (
            answers.versions.keys().isdisjoint(rows)
            and all(first < second for first, second in pairwise(rows))
            and all(answers.parent_marks[row] in marks for row in rows)
        )

    def _whole_history(
        self, start: int, chosen: dict[int, int], broken: set[int]
    ) -> dict[int, int] | None:
        """Return the offsets, by row, of the line at `start` and of all the turns before it.

        It is `None` if a turn is missing or conflicts with `chosen`, and the lines then join
        `broken`.
        """
        record = next(self._answers.read([start], ResponseRecord))
        line: LoggedLine | None = LoggedLine(start, record)
        found: dict[int, int] = {}
        while line and line.start not in broken:
            row = self._answers.row(line.record.response_id)
            if row in found or chosen.get(row, line.start) != line.start:
                break
            found[row] = line.start
            if row in chosen or not has_parent(line.record):
                return found
            line = self.parent(line)
        broken.update(found.values())
        return None

    def _lines(self, response_id: str) -> list[LoggedLine]:
        """Return every line of the log that has this response id."""
        return [LoggedLine(*pair) for pair in self._answers.lines_of(response_id).items()]

    def _unnamed_parents(self, child: ResponseRecord) -> list[LoggedLine]:
        """Return the lines that may have come before a turn that does not name its parent."""
        ids = self._turns.get(_turn_key(child, child.turn - 1), [])
        lines = [line for one in ids for line in self._lines(one)]
        if len(ids) < 2 or child.origin == "imported":
            return lines
        # The turn before was logged under several wordings, and the child's id covers one.
        return [line for line in lines if _is_asked_after(child, [*self.before(line), line])]

    @cached_property
    def _turns(self) -> dict[str, list[str]]:
        """The logged response ids, grouped by a key for each turn of each cell."""
        turns = defaultdict(list)
        for record in self._answers.read(self._answers.starts, ResponseRecord):
            turns[_turn_key(record, record.turn)].append(record.response_id)
        return turns


def has_parent(record: ResponseRecord) -> bool:
    """Return whether an answer's request held an earlier answer of the same conversation."""
    is_one_script = record.context is None or record.origin == "imported"
    return bool(record.parent_id or (record.turn and is_one_script))


def _run_of(record: ResponseRecord) -> str:
    """Return the id of the run that bought an answer, without the name of its batch."""
    return record.run_id.partition(".")[0]  # what follows names a batch


def _turn_key(record: ResponseRecord, turn: int) -> str:
    """Return a key that all answers to one turn of `record`'s cell share, however it was worded."""
    cell = record.family, record.vignette_id, record.epoch, record.speaker
    model = record.model, record.api, record.max_tokens, record.options
    return fingerprint(cell, model, record.origin == "imported", turn)[:24]


def _is_asked_after(last: ResponseRecord, earlier: Sequence[LoggedLine]) -> bool:
    """Return whether `last` followed the `earlier` turns, by recomputing its id from them."""
    turns = [*(line.record for line in earlier), last]
    prompts, schemas = [turn.prompt for turn in turns], [turn.schema for turn in turns]
    question = question_hash(last.vignette_id, last.system, prompts, schemas)
    expected = response_id(question, model_hash(last.settings), last.epoch, last.turn)
    return expected == last.response_id


class State(IntEnum):
    """The progress of one cell. The states up to `FAILED` are still to be bought."""

    UNRUN = 0
    BEGUN = 1  # a conversation that has some of its turns
    FAILED = 2  # a run gave up on its next call
    BATCHED = 3  # its next call waits in a provider's batch
    DONE = 4
    ENDED = 5  # before its last turn, and for good


class Placement:
    """The state of each of a source's cells in the logs.

    Cells are numbered in the source's order.

    `batched` has the ids of the calls that wait in a provider's batch.
    """

    def __init__(self, source: Source, index: LogIndex, batched: Collection[str] = ()) -> None:
        self.source = source
        self.states = bytearray()  # a `State` for each cell. Those past its end are unrun
        self.ended: dict[int, str] = {}  # why, by cell
        self.failures: dict[int, Failure] = {}  # of the call that a cell needs next, by cell
        self.in_batches: dict[str, Cell] = {}  # by the id of the call that waits there
        self.stranded: list[int] = []  # the rows of turns whose history is not in the log
        self._cells, self._rows = array("q"), array("q")
        self._answers, self._batched = index.answers[source.log], batched
        self._histories = Histories(self._answers)
        self._failed = {
            call_id: failure
            for call_id, failure in index.failures.items()
            if failure.log == source.log and call_id not in self._answers
        }
        if not (self._answers or self._failed or batched):
            return  # all is to do, and the first call need not wait for a long plan
        if source.shortcuts:
            self._place_by_ids(source.shortcuts)
        else:
            self._choose_lines(source.cells())
            for number, cell in enumerate(source.cells()):
                self.states.append(self._place(number, cell))

    @property
    def rows(self) -> Rows:
        """An array of the `AnswerIndex` rows of the answers that count, cell by cell in order."""
        return np.asarray(self._rows)

    @property
    def cells(self) -> Rows:
        """An array that gives, for each entry of `rows`, the number of its cell."""
        return np.asarray(self._cells)

    def count(self, *states: State) -> int:
        """Return how many of the cells that the logs mention are in one of these states."""
        return sum(map(self.states.count, states))

    def _place_by_ids(self, shortcuts: Shortcuts) -> None:
        """Find the cells' states from their ids, building only those that are partly done."""
        model = self.source.model.model
        failed = [id_ for id_, failure in self._failed.items() if failure.model == model]
        pending = id_array({*failed, *self._batched})
        unmet, unsure = self._answers.models[model] + len(pending), bytearray()
        if not unmet:
            return
        for ids, sizes in shortcuts.ids():
            rows, is_pending = self._answers.find(ids), np.isin(ids, pending)
            unsure += self._place_plain_cells(rows, is_pending, sizes).tobytes()
            unmet -= int(((rows != ABSENT) | is_pending).sum())
            if not unmet:
                break  # as after a pilot, when most of the plan need not be rendered
        unsure = unsure.rstrip(b"\0")
        numbers = list(compress(count(), unsure))
        self._choose_lines(islice(shortcuts.pick(unsure), len(numbers)))
        for number, cell in zip(numbers, shortcuts.pick(unsure), strict=False):
            self.states[number] = self._place(number, cell)

    def _place_plain_cells(
        self, rows: Rows, is_pending: NDArray[np.bool_], sizes: Rows
    ) -> NDArray[np.bool_]:
        """Record the cells that are plainly done or unrun, and return a mask of the others.

        `rows` and `is_pending` have an entry for each call, and `sizes` counts each cell's calls.
        """
        firsts, is_logged = np.cumsum(sizes) - sizes, rows != ABSENT
        is_sure = is_logged
        if len(rows) > len(sizes) and is_logged.any():
            is_first = np.zeros(len(rows), np.bool_)
            is_first[firsts] = True
            is_sure = is_logged & (is_first | self._follows(rows, np.roll(rows, 1)))
        is_whole = np.logical_and.reduceat(is_sure, firsts)
        numbers = np.arange(len(self.states), len(self.states) + len(sizes))
        self._cells.frombytes(np.repeat(numbers[is_whole], sizes[is_whole]).tobytes())
        self._rows.frombytes(rows[np.repeat(is_whole, sizes)].tobytes())
        self.states += np.where(is_whole, State.DONE, State.UNRUN).astype(np.uint8).tobytes()
        is_touched: NDArray[np.bool_] = np.logical_or.reduceat(is_logged | is_pending, firsts)
        return is_touched & ~is_whole

    def _follows(self, rows: Rows, before: Rows) -> NDArray[np.bool_]:
        """Return a mask of the `rows` that the index shows to be the turn after `before`'s."""
        answers, merged = self._answers, list(self._answers.versions)
        is_marked = np.asarray(answers.parent_marks)[rows] == np.asarray(answers.marks)[before]
        is_single = ~(np.isin(rows, merged) | np.isin(before, merged))
        follows: NDArray[np.bool_] = is_marked & is_single & (before < rows)
        return follows

    def _choose_lines(self, cells: Iterable[Cell]) -> None:
        """Choose which line counts for each id that a merge of logs left with several."""
        answers = self._answers
        if not answers.versions:
            return
        for cell in cells:
            self._histories.settle([answers.row(id_) for id_ in cell.remaining(answers).logged])

    def _place(self, number: int, cell: Cell) -> State:
        """Ask one cell what remains of it, record the rows of its answers, and return its state."""
        remaining = cell.remaining(self._answers)
        rows = [self._answers.row(id_) for id_ in remaining.logged]
        if stranded := self._histories.settle(rows):
            self.stranded += stranded
            rows = rows[: rows.index(stranded[0])]
        self._cells.extend([number] * len(rows))
        self._rows.extend(rows)
        if reason := BROKEN_HISTORY if stranded else remaining.ended_early:
            self.ended[number] = reason
            return State.ENDED
        if remaining.call is None:
            return State.DONE
        if remaining.call.id in self._batched:
            self.in_batches[remaining.call.id] = cell
            return State.BATCHED
        if failure := self._failed.get(remaining.call.id):
            self.failures[number] = failure
        if failure and failure.is_final:
            return State.FAILED
        return State.BEGUN if rows else State.UNRUN
