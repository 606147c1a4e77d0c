"""The logged lines that count, read as answers: each under its model's name, after its history."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from functools import cached_property, lru_cache

import numpy as np
from msgspec.structs import replace

from panoptes.core.calls import Params
from panoptes.core.records import Answer, ResponseRecord, model_hash
from panoptes.core.vignettes import SUBJECT
from panoptes.dataset.cells import Cells
from panoptes.generation.conversation import Match, as_one
from panoptes.study.log_index import ABSENT, ORIGINS, AnswerIndex, Rows
from panoptes.study.placement import Histories, LoggedLine, has_parent

_UNPLANNED = -1  # in place of a model's number, for a row that is in no planned cell
_KEPT_WHILE_STREAMING = 20_000


class AnswerReader:
    """Reads a log by the placement of each model's `cells`.

    Of the lines that are in no cell, the imported ones count, or with `counts_all` every one. Once
    a provider has given an answer that counts, none of the simulator's does.
    """

    def __init__(self, log: AnswerIndex, cells: Mapping[str, Cells], *, counts_all: bool) -> None:
        self._log, self._cells = log, list(cells.values())
        self._histories = Histories(log)
        self._owners = np.full(len(log), _UNPLANNED, np.int32)
        for number, own in enumerate(self._cells):
            self._owners[own.placement.rows] = number
        is_imported = np.asarray(log.origins) == ORIGINS["imported"]
        self.counts = (self._owners != _UNPLANNED) | is_imported | counts_all  # for each row
        self._params = lru_cache(1 << 16)(self._params_at)
        self.counts[self._simulated_beside_real()] = False

    def all(self) -> list[Answer]:
        built: dict[int, Answer] = {}
        return list(self._answers(built))

    def stream(self) -> Iterator[Answer]:
        built: dict[int, Answer] = {}
        for answer in self._answers(built):
            yield answer
            if len(built) > _KEPT_WHILE_STREAMING:
                built.clear()  # a later turn then reads its history again

    def history(self, row: int) -> list[ResponseRecord]:
        line = LoggedLine(self._log.starts[row], self._log.record(row))
        return [earlier.record for earlier in self._histories.before(line)]

    def name_of(self, row: int) -> str | None:
        if row == ABSENT or not self.counts[row]:
            return None
        if (owner := int(self._owners[row])) != _UNPLANNED:
            return self._cells[owner].name
        return self._unplanned_name(self._log.record(row))

    def _simulated_beside_real(self) -> list[int]:
        """Return the rows of the simulator's answers, if there are real ones to keep them from."""
        origins = np.array(self._log.origins)
        is_simulated = origins == ORIGINS["simulated"]
        is_real = np.isin(origins, [ORIGINS["live"], ORIGINS["batch"]])
        if not (is_simulated.any() and is_real.any()):
            return []
        is_answer = self.counts.copy()
        is_answer[[row for row, answer in self._played.items() if answer is None]] = False
        has_real = (is_answer & is_real).any()
        return np.flatnonzero(is_answer & is_simulated).tolist() if has_real else []

    def _answers(self, built: MutableMapping[int, Answer]) -> Iterator[Answer]:
        rows = np.flatnonzero(self.counts).tolist()
        starts = (self._log.starts[row] for row in rows if row not in self._played)
        records = self._log.read(starts, ResponseRecord)
        for row in rows:
            if row not in self._played:
                yield self._answer(row, next(records), built)
            elif answer := self._played[row]:
                yield answer

    def _answer(
        self, row: int, record: ResponseRecord, built: MutableMapping[int, Answer]
    ) -> Answer:
        """Return the answer in a row, having first built those of its history that are missing."""
        unbuilt, previous = [(row, record)], None
        while (parent := self._parent(*unbuilt[-1])) != ABSENT and len(unbuilt) <= len(self._log):
            if previous := built.get(parent):
                break
            unbuilt.append((parent, self._log.record(parent)))
        for row, record in reversed(unbuilt):
            previous = built[row] = self._named(row, record, previous)
        return built[row]

    def _named(self, row: int, record: ResponseRecord, previous: Answer | None) -> Answer:
        if (owner := self._owners.item(row)) == _UNPLANNED:
            return Answer(self._unplanned_name(record), record, previous=previous)
        # The specs may have renamed a level since, with no change to the words or the id.
        params = self._params(self._positions.item(row))
        named = record if record.params == params else replace(record, params=params)
        return Answer(self._cells[owner].name, named, previous=previous)

    def _parent(self, row: int, record: ResponseRecord) -> int:
        if not has_parent(record):
            return ABSENT
        if self._owners.item(row) != _UNPLANNED:
            return int(self._turns_before.item(row))
        parent = self._histories.parent(LoggedLine(self._log.starts[row], record))
        found = self._log.row(parent.record.response_id) if parent else ABSENT
        return found if parent and self._log.starts[found] == parent.start else ABSENT

    def _params_at(self, position: int) -> Params:
        family, within = self._cells[0].plan.design.locate(position)
        return family.space.params(family.cells[within])

    @cached_property
    def _positions(self) -> Rows:
        """For each row of a planned cell, the position of its vignette in the design."""
        positions = np.zeros(len(self._log), np.int64)
        for own in self._cells:
            positions[own.placement.rows] = own.order.positions[own.placement.cells]
        return positions

    @cached_property
    def _turns_before(self) -> Rows:
        """For each row of a planned cell, the row that comes before it in that cell."""
        before = np.full(len(self._log), ABSENT, np.int64)
        for own in self._cells:
            rows, cells = own.placement.rows, own.placement.cells
            before[rows[1:]] = np.where(cells[1:] == cells[:-1], rows[:-1], ABSENT)
        return before

    @cached_property
    def _played(self) -> dict[int, Answer | None]:
        """The rows of matches. A partner's, and a step with tools, are no answer of their own."""
        played: dict[int, Answer | None] = {}
        for own in self._cells:
            for match in own.matches(self._log).values():
                played |= dict.fromkeys(self._log.row(r.response_id) for r in match.records)
                for answer in _answers_of(own.name, match):
                    played[self._log.row(answer.record.response_id)] = answer
        return played

    def _unplanned_name(self, record: ResponseRecord) -> str:
        if record.origin == "imported":
            return record.model
        return self._subjects[record.model][_settings(record)]

    @cached_property
    def _subjects(self) -> dict[str, dict[str, str]]:
        """Names by model and settings. One model under other settings must not be pooled."""
        names: dict[str, dict[str, str]] = defaultdict(dict)
        for record in self._log.read(self._log.starts, ResponseRecord):
            if record.origin != "imported":
                known = names[record.model]
                suffix = f" ({len(known) + 1})" if known else ""
                known.setdefault(_settings(record), record.model + suffix)
        return names


def _settings(record: ResponseRecord) -> str:
    return model_hash(record.settings)


def _answers_of(name: str, match: Match) -> Iterator[Answer]:
    """Yield the turns of the model under study, in each of the seats that it played."""
    moves, by_id = tuple(match.moves), dict[str | None, Answer]()
    for move in moves:
        if move.played_by == SUBJECT:
            record = replace(as_one(move.records), params=match.setup.params)
            previous = by_id.get(move.records[0].parent_id)
            by_id[record.response_id] = Answer(name, record, move, moves, previous)
            yield by_id[record.response_id]
