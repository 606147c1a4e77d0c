"""The logged lines that count, read as answers: each under its model's name, after its history."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from datetime import date
from functools import cache, cached_property, lru_cache
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import Params
from panoptes.core.records import Answer, Failure, ResponseRecord, fingerprint, model_hash
from panoptes.core.text import counted, listed
from panoptes.core.vignettes import SUBJECT, Condition
from panoptes.generation.conversation import ConversationCell, merge_tool_rounds
from panoptes.generation.design import Design
from panoptes.generation.plan import Plan, Stretch
from panoptes.study.log_index import ABSENT, ORIGINS, AnswerIndex, Rows
from panoptes.study.placement import Histories, LoggedLine, Placement, State, has_parent

_MAX_LISTED = 500_000  # pairs of a model and a vignette; past that, unrun cells have no condition

_UNPLANNED = -1  # in place of a model's number, for a row that is in no planned cell
_KEPT_WHILE_STREAMING = 20_000

Cause = Literal["reworded", "vignette", "settings", "model", "epochs", "history", "simulated"]

_CAUSES: dict[Cause, str] = {
    "reworded": "to prompts that were later reworded",
    "vignette": "to vignettes that were later removed or renamed",
    "settings": "under settings that were later changed",
    "model": "from a model that was later removed",
    "epochs": "from epochs beyond the present number",
    "history": "that follow another answer than the one that counts",
    "simulated": "from the simulator, which are never pooled with real ones",
}


class Gap(Struct, frozen=True, gc=False):
    """Planned cells of one model and vignette that have no answer to `turn`."""

    model: str
    condition: Condition
    turn: int | None
    failed: int = 0  # a run gave up on them
    unrun: int = 0  # also conversations that were begun, and that a later run will finish
    ended: int = 0  # before their last turn, and for good
    reason: str = ""  # why they ended
    epoch: int | None = None  # of a single cell that was tried
    is_imported: bool = False  # an import lacked the answer, so no run can buy it


class ModelCells:
    """The state of each planned cell of one model, in the order in which they are bought."""

    def __init__(self, plan: Plan, placement: Placement) -> None:
        self.plan, self.placement = plan, placement
        self.name, self.model = placement.source.name, placement.source.model
        self.epochs = placement.source.size // len(plan.design)
        self.states = np.frombuffer(placement.states, np.uint8)  # those past its end are unrun

    @property
    def missing(self) -> int:
        """How many of the model's cells a run could still buy."""
        return self.placement.source.size - self.placement.count(State.DONE, State.ENDED)

    @cached_property
    def order(self) -> Stretch:
        """Two arrays, in the order of `states`: each cell's epoch and its vignette's position."""
        stretches, size = [], 0
        for stretch in self.plan.shuffle.stretches(self.epochs):
            stretches.append(stretch)
            if (size := size + len(stretch.epochs)) >= len(self.states):
                break
        return Stretch(
            np.concatenate([stretch.epochs for stretch in stretches])[: len(self.states)],
            np.concatenate([stretch.positions for stretch in stretches])[: len(self.states)],
        )

    def conversations(self, log: AnswerIndex) -> dict[int, ConversationCell]:
        """Return the begun conversations whose turns depend on answers, by the cell's index.

        Each is replayed as far as the log goes.
        """
        design, found = self.plan.design, {}
        if not design.reacting:
            return {}
        for number in np.unique(self.placement.cells).tolist():
            position, epoch = int(self.order.positions[number]), int(self.order.epochs[number])
            if not design.locate(position)[0].is_scripted:
                found[number] = self.plan.conversation(self.model, epoch, position)
        counted = _CountedOnly(log, set(self.placement.stranded))
        return {number: cell.advance(counted) for number, cell in found.items()}

    def gaps(self, log: AnswerIndex, turn: int | None) -> Iterator[Gap]:
        """Yield a `Gap` for cells that lack the answer to `turn`, or with no `turn`, any answer."""
        design, positions = self.plan.design, self.order.positions
        is_tried = self.states != State.UNRUN
        yield from self._tried_gaps(log, turn)
        unrun = self.epochs - np.bincount(positions[is_tried], minlength=len(design))
        is_listed = len(design) * len(design.study.spec.models) <= _MAX_LISTED
        for family, span in zip(design.families, design.spans(), strict=True):
            last, own = len(family.outline.steps) - 1, unrun[span.start : span.stop]
            if family.is_scripted and last < (turn or 0):
                continue
            due = 0 if not family.is_scripted else last if turn is None else turn
            if is_listed:
                for within in np.flatnonzero(own).tolist():
                    condition = design.condition(span[within])
                    yield Gap(self.name, condition, due, unrun=int(own[within]))
            elif own.any():
                yield Gap(self.name, Condition("", family.name, {}), None, unrun=int(own.sum()))

    def _tried_gaps(self, log: AnswerIndex, turn: int | None) -> Iterator[Gap]:
        """Yield a gap for each cell that was begun or failed, and lacks the answer to `turn`."""
        placed, design = self.placement, self.plan.design
        is_short = (self.states != State.UNRUN) & (self.states != State.DONE)
        answered = Counter(placed.cells[is_short[placed.cells]].tolist())
        counted = _CountedOnly(log, set(placed.stranded))
        for number in np.flatnonzero(is_short).tolist():
            position, epoch = int(self.order.positions[number]), int(self.order.epochs[number])
            family, state = design.locate(position)[0], self.states[number]
            if family.is_scripted:
                due = answered[number] if turn is None else turn
                if not answered[number] <= due < len(family.outline.steps):
                    continue
            else:
                cell = self.plan.conversation(self.model, epoch, position).advance(counted)
                due = cell.call.labels.turn if cell.call else len({m.turn for m in cell.moves})
            yield Gap(
                self.name,
                design.condition(position),
                due,
                failed=int(state == State.FAILED),
                unrun=int(state not in (State.FAILED, State.ENDED)),
                ended=int(state == State.ENDED),
                reason=placed.ended.get(number, ""),
                epoch=epoch,
            )


def failed_imports(failures: Iterable[Failure], records: Iterable[ResponseRecord]) -> list[Failure]:
    """Return the imported calls that failed, unless a later import has brought their answers."""
    if not (imported := [failure for failure in failures if failure.labels]):
        return []
    answered = {
        record.extra.get("slot")
        or slot_of(record.model, record.vignette_id, record.epoch, record.turn)
        for record in records
        if record.origin == "imported"
    }
    return [failure for failure in imported if failure.cell_id not in answered]


def imported_gaps(
    failures: Iterable[Failure], records: Iterable[ResponseRecord], turn: int | None
) -> Iterator[Gap]:
    """Yield a gap for each of the `failed_imports` that lacks an answer to `turn`."""
    for failure in failed_imports(failures, records):
        if (about := failure.labels) and (turn is None or about.turn <= turn):
            condition = Condition(about.vignette_id, about.family, about.params)
            due = about.turn if turn is None else turn
            yield Gap(failure.model, condition, due, failed=1, epoch=about.epoch, is_imported=True)


def slot_of(model: str, vignette_id: str, epoch: int, turn: int) -> str:
    """Return a hash that links an imported answer to an earlier failed attempt at it."""
    return fingerprint(model, vignette_id, epoch, turn)[:32]


class _CountedOnly(Struct, frozen=True):
    """A view of a log that hides the answers whose earlier turns are missing from it."""

    log: AnswerIndex
    stranded: set[int]

    def __contains__(self, response_id: str) -> bool:
        return response_id in self.log and self.log.row(response_id) not in self.stranded

    def __getitem__(self, response_id: str) -> ResponseRecord:
        return self.log[response_id]


class AnswerReader:
    """Turns a log's lines into the answers that count, each under its model's name.

    A line counts if it is in one of the planned `cells`, or was imported, or `counts_all` is set.
    Once a real answer counts, whether bought or imported, none of the simulator's does.
    """

    def __init__(
        self, log: AnswerIndex, cells: Mapping[str, ModelCells], *, counts_all: bool
    ) -> None:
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
        """Return every answer that counts, in the log's order."""
        built: dict[int, Answer] = {}
        return list(self._answers(built))

    def stream(self) -> Iterator[Answer]:
        """Yield every answer that counts, keeping only a bounded number in memory."""
        built: dict[int, Answer] = {}
        for answer in self._answers(built):
            yield answer
            if len(built) > _KEPT_WHILE_STREAMING:
                built.clear()  # a later turn then reads its history again

    def history(self, row: int) -> list[ResponseRecord]:
        """Return the records that came before a row in its conversation."""
        line = LoggedLine(self._log.starts[row], self._log.record(row))
        return [earlier.record for earlier in self._histories.before(line)]

    def name_of(self, row: int) -> str | None:
        """Return the name of the model whose answer is in a row, or `None` if it does not count."""
        if row == ABSENT or not self.counts[row]:
            return None
        if (owner := int(self._owners[row])) != _UNPLANNED:
            return self._cells[owner].name
        return self._unplanned_name(self._log.record(row))

    def _simulated_beside_real(self) -> list[int]:
        """Return the log's rows of simulated answers if any real answer counts, or else none."""
        origins = np.array(self._log.origins)
        is_simulated = origins == ORIGINS["simulated"]
        is_real = np.isin(origins, [ORIGINS["live"], ORIGINS["batch"]])
        has_imports = _has_real_imports(self._log)
        if not (is_simulated.any() and (has_imports or is_real.any())):
            return []
        is_answer = self.counts.copy()
        is_answer[[row for row, answer in self._played.items() if answer is None]] = False
        has_real = has_imports or (is_answer & is_real).any()
        return np.flatnonzero(is_answer & is_simulated).tolist() if has_real else []

    def _answers(self, built: MutableMapping[int, Answer]) -> Iterator[Answer]:
        """Yield the answers that count, and keep each in `built` for its later turns."""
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
        """Return a record as an `Answer`, under its model's name and the specs' present levels."""
        if (owner := self._owners.item(row)) == _UNPLANNED:
            return Answer(self._unplanned_name(record), record, previous=previous)
        # The specs may have renamed a level since, with no change to the words or the id.
        params = self._params(self._positions.item(row))
        named = record if record.params == params else replace(record, params=params)
        return Answer(self._cells[owner].name, named, previous=previous)

    def _parent(self, row: int, record: ResponseRecord) -> int:
        """Return the row of the answer before this one in its conversation, or `ABSENT`."""
        if not has_parent(record):
            return ABSENT
        if self._owners.item(row) != _UNPLANNED:
            return int(self._turns_before.item(row))
        parent = self._histories.parent(LoggedLine(self._log.starts[row], record))
        found = self._log.row(parent.record.response_id) if parent else ABSENT
        return found if parent and self._log.starts[found] == parent.start else ABSENT

    def _params_at(self, position: int) -> Params:
        """Return the levels of the vignette at `position` in the design."""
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
        """The `Answer` of each log row that is in a conversation whose turns depend on answers.

        A call to a model that is not under study, and a step with tools on the way to an answer,
        have `None`: they are no answer of their own.
        """
        played: dict[int, Answer | None] = {}
        for own in self._cells:
            for cell in own.conversations(self._log).values():
                played |= dict.fromkeys(self._log.row(r.response_id) for r in cell.records)
                for answer in _answers_of(own.name, cell):
                    played[self._log.row(answer.record.response_id)] = answer
        return played

    def _unplanned_name(self, record: ResponseRecord) -> str:
        """Return the model's name for a record that is in no planned cell."""
        if record.origin == "imported":
            return record.model
        return self._subjects[record.model][_settings(record)]

    @cached_property
    def _subjects(self) -> dict[str, dict[str, str]]:
        """The name to report each logged model under, by its id and then its settings' hash.

        Further settings of one model get " (2)" and so on, so that their answers are not pooled.
        """
        names: dict[str, dict[str, str]] = defaultdict(dict)
        for record in self._log.read(self._log.starts, ResponseRecord):
            if record.origin != "imported":
                known = names[record.model]
                suffix = f" ({len(known) + 1})" if known else ""
                known.setdefault(_settings(record), record.model + suffix)
        return names


def _has_real_imports(log: AnswerIndex) -> bool:
    """Return whether the log has imported answers of any model but the simulator's own."""
    models = (model for model, origins in log.origins_of.items() if "imported" in origins)
    return any(not model.startswith("sim/") for model in models)


def _settings(record: ResponseRecord) -> str:
    """Return the hash of the model's settings under which a record was made."""
    return model_hash(record.settings)


def _answers_of(name: str, cell: ConversationCell) -> Iterator[Answer]:
    """Yield an `Answer` for each turn of the model under study, in any seat that it played."""
    moves, by_id = tuple(cell.moves), dict[str | None, Answer]()
    for move in moves:
        if move.played_by == SUBJECT:
            record = replace(merge_tool_rounds(move.records), params=cell.setup.params)
            previous = by_id.get(move.records[0].parent_id)
            by_id[record.response_id] = Answer(name, record, move, moves, previous)
            yield by_id[record.response_id]


class Superseded(Struct, frozen=True):
    """A count of the logged answers that no longer count, for one `cause`."""

    cause: Cause
    answers: int
    models: tuple[str, ...]  # as `provider/id`
    first: date
    last: date

    def __str__(self) -> str:
        dates = f"{self.first}" if self.first == self.last else f"{self.first} to {self.last}"
        return f"{self.answers:,} {_CAUSES[self.cause]} ({listed(self.models, 4)}; {dates})"


def superseded_answers(
    design: Design,
    log: AnswerIndex,
    rows: Sequence[int],
    epochs: Mapping[str, int],
    stranded: Collection[int],
) -> tuple[Superseded, ...]:
    """Return a `Superseded` count for each reason why the log's `rows` no longer count.

    `epochs` has the number planned for each model.
    """
    spec, find, histories = design.study.spec, cache(design.find), Histories(log)
    specs = spec.models | spec.partners
    models = {model.model for model in specs.values()}
    planned = {model_hash(model): epochs.get(name, spec.epochs) for name, model in specs.items()}
    lacking = set(stranded)
    has_real_answers = _has_real_imports(log) or any(
        not each.isdisjoint(("live", "batch")) for each in log.origins_of.values()
    )

    def cause_of(row: int, record: ResponseRecord) -> Cause:
        if record.origin == "simulated" and has_real_answers:
            return "simulated"
        if record.model not in models:
            return "model"
        if (asked := model_hash(record.settings)) not in planned:
            return "settings"
        if not find(record.vignette_id):
            return "vignette"
        if record.epoch >= planned[asked]:
            return "epochs"
        if row in lacking or (log.versions and follows_another(row, record)):
            return "history"
        return "reworded"

    def follows_another(row: int, record: ResponseRecord) -> bool:
        earlier = histories.before(LoggedLine(log.starts[row], record))
        return any(log.starts[log.row(one.record.response_id)] != one.start for one in earlier)

    found: dict[Cause, Counter[tuple[str, date]]] = defaultdict(Counter)
    records = log.read((log.starts[row] for row in rows), ResponseRecord)
    for row, record in zip(rows, records, strict=True):
        found[cause_of(row, record)][record.model, record.run_at.date()] += 1
    return tuple(_summed(cause, found[cause]) for cause in _CAUSES if cause in found)


def _summed(cause: Cause, counts: Counter[tuple[str, date]]) -> Superseded:
    """Return one cause's total, models and dates, from its counts by model and day."""
    models, days = zip(*counts, strict=True)
    return Superseded(cause, counts.total(), tuple(sorted(set(models))), min(days), max(days))


def disclosure(groups: tuple[Superseded, ...]) -> str:
    """Return the sentence on unused answers that `status` and the report's methods print."""
    total = counted(sum(group.answers for group in groups), "earlier answer")
    return f"The log also holds {total}, which no estimate uses: {'; '.join(map(str, groups))}."
