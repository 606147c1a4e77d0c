"""The one account of a study: its planned cells, the answers that count, and their codes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from panoptes.coding.codebook import load_codebook
from panoptes.coding.codes import CodeTable
from panoptes.coding.model_coder import CoderLine
from panoptes.coding.rendering import Renderer
from panoptes.coding.rule_coder import TurnRules
from panoptes.core.calls import ModelSpec, Params, Price
from panoptes.core.codebook import Codebook, Coding
from panoptes.core.errors import InputError
from panoptes.core.records import Answer, Receipt, Rehearsal, ResponseRecord
from panoptes.core.sources import Job, Log, Remaining, Source
from panoptes.core.vignettes import Condition
from panoptes.dataset.answers import (
    AnswerReader,
    Gap,
    ModelCells,
    Superseded,
    imported_gaps,
    superseded_answers,
)
from panoptes.dataset.scales import Questionnaire, read_questionnaire
from panoptes.generation.design import Design, load_design
from panoptes.generation.family import Family
from panoptes.generation.plan import Plan
from panoptes.generation.stops import planned_epochs
from panoptes.study.folder import Study, open_study
from panoptes.study.log_index import ORIGINS, AnswerIndex, id_array
from panoptes.study.log_index import LogIndex as LogIndex
from panoptes.study.placement import Placement


class Snapshot:
    """A study as its specs and logs stand. A command loads one, and asks it everything.

    Each part is worked out when it is first asked for. Only `answers` and the codes hold the
    answers' texts, so counting and streaming take little memory however long the log is.

    `epochs` says how many each model has, by default as the specs and any early stop say.
    """

    def __init__(self, study: Study, epochs: Mapping[str, int] | None = None) -> None:
        self.study, self._epochs = study, epochs

    def refreshed(self, epochs: Mapping[str, int] | None = None) -> "Snapshot":
        """Return a snapshot of the same specs, with what the logs have gained since this one."""
        fresh = Snapshot(self.study, epochs)
        fresh.design, fresh.plan, fresh.index = self.design, self.plan, self.index.catch_up()
        return fresh

    def without(self, rehearsals: tuple[Rehearsal, ...]) -> "Snapshot":
        """Return a snapshot that ignores the simulated answers which `rehearsals` set aside."""
        if not rehearsals:
            return self
        study, other = self.study, Snapshot(self.study, self._epochs)
        job = Job(study.root, (), {}, prices=study.prices, rehearsals=rehearsals)
        other.design, other.plan, other.index = self.design, self.plan, LogIndex(job).catch_up()
        return other

    @cached_property
    def design(self) -> Design:
        """The study's vignettes."""
        return self._designs[0]

    @property
    def sent_as_stored(self) -> set[str]:
        """The names of the families that print a workbook's numbers raw, and not as formatted.

        They do so only because the log has answers to prompts with the raw numbers.
        """
        return self._designs[1]

    @cached_property
    def _designs(self) -> tuple[Design, set[str]]:
        """The pair of `design` and `sent_as_stored`, which are worked out together."""
        design, kept = load_design(self.study, TurnRules(self.study)), {}
        for family in design.families:
            if family.shows_formats and len(family) and self.index.answers["responses"]:
                stored = family.as_stored(self.study.spec.seed)
                if self._rows(design, stored) - self._rows(design, family):
                    kept[family.name] = stored
        families = [kept.get(family.name, family) for family in design.families]
        return design.with_families(families), set(kept)

    def _rows(self, design: Design, family: Family) -> set[int]:
        """Return the numbers of the log's rows that answer this family's prompts."""
        plan, spec = Plan(design.with_families([family]), is_cached=False), self.study.spec
        placed = (Placement(plan.source(name, spec.epochs), self.index) for name in spec.models)
        return {row for placement in placed for row in placement.rows.tolist()}

    @cached_property
    def codebook(self) -> Codebook:
        """The study's codebook. Raises `InputError` if it names none."""
        return load_codebook(self.study, self.logged_levels())

    @cached_property
    def questionnaire(self) -> Questionnaire:
        """The study's items and scales, and whatever keeps them from being scored."""
        codes = self.codebook.codes if self.study.spec.codebook else ()
        return read_questionnaire(self.design, codes, self._conditions())

    def _conditions(self) -> Iterator[Condition | ResponseRecord]:
        """Yield each vignette once: the planned ones, and those that only an import has."""
        known: dict[str, Condition | ResponseRecord]
        known = {one.vignette_id: one for one in self.design.conditions()}
        if not known or ORIGINS["imported"] in self.log.origins:
            for answer in self.answers:
                known.setdefault(answer.record.vignette_id, answer.record)
            for failure in self.index.failures.values():
                if failure.cause == "imported" and (lost := failure.labels):
                    known.setdefault(
                        lost.vignette_id, Condition(lost.vignette_id, lost.family, lost.params)
                    )
        yield from known.values()

    def logged_levels(self) -> Iterator[Params]:
        """Yield the factors' levels of each logged answer, whether or not it counts."""
        log = self.index.answers["responses"]
        yield from (line.params for line in log.read(log.starts, _Levels))

    @cached_property
    def index(self) -> LogIndex:
        """The index of the study's logs: their ids, costs and failures."""
        return index_logs(self.study.root, self.study.prices)

    @cached_property
    def log(self) -> AnswerIndex:
        """Every logged answer by its id, whether or not the specs still ask for it."""
        _ = self.cells  # placing them chooses among the lines that have one id
        return self.index.answers["responses"]

    @cached_property
    def plan(self) -> Plan | None:
        """The plan of the study's cells, or `None` if it has no vignettes."""
        return Plan(self.design) if len(self.design) else None

    @cached_property
    def epochs(self) -> Mapping[str, int]:
        """The planned epochs, by the model's name."""
        return planned_epochs(self.study) if self._epochs is None else self._epochs

    @cached_property
    def sources(self) -> tuple[Source, ...]:
        """A `Source` of planned cells for each model. A gateway's has the calls that it relayed."""
        if self.study.is_gateway:
            return tuple(self._relayed())
        if self.plan is None:
            return ()
        return tuple(self.plan.source(name, epochs) for name, epochs in self.epochs.items())

    @cached_property
    def cells(self) -> dict[str, ModelCells]:
        """The state of every planned cell, by the model's name."""
        if self.plan is None:
            return {}
        return {s.name: ModelCells(self.plan, Placement(s, self.index)) for s in self.sources}

    @cached_property
    def answers(self) -> list[Answer]:
        """The answers that count, a turn each, in the log's order.

        These are the answers that the specs still ask for, and the imported ones. A study with
        no families has nothing to match, so there every logged answer counts.
        """
        return self._reader.all()

    def stream(self) -> Iterator[Answer]:
        """Yield the answers that count, without keeping them in memory."""
        return self._reader.stream()

    @property
    def has_answers(self) -> bool:
        """Whether any logged answer counts."""
        return next(self.stream(), None) is not None

    def require_answers(self, turn: int | None = None) -> list[Answer]:
        """Return `answers`, or raise `InputError` if there are none, or none from `turn`."""
        where = self.study.root
        if not self.answers and self.log:
            fix = "Undo the edit to use them again, or get new ones with `panoptes run`."
            raise InputError("no logged answer matches the specs", where=where, fix=fix)
        if not self.answers:
            fix = "Get some with `panoptes run` or `panoptes import`."
            raise InputError("there are no answers yet", where=where, fix=fix)
        turns = sorted({answer.record.turn for answer in self.answers})
        if turn is not None and turn not in turns:
            fix = f"Turns count from 0, and this study has: {', '.join(map(str, turns))}."
            raise InputError(f"no answer is from turn {turn}", where=where, fix=fix)
        return self.answers

    def name_of(self, response_id: str) -> str | None:
        """Return the model whose cell a logged call belongs to, or `None` if it does not count.

        The call may also be a partner's, or a step with tools on the way to an answer.
        """
        return self._reader.name_of(self.log.row(response_id))

    def history(self, response_id: str) -> list[ResponseRecord]:
        """Return the calls that a model had answered in its conversation before a logged one.

        An `Answer` has the same by turns, as its `history`.
        """
        return self._reader.history(self.log.row(response_id))

    def records(self) -> Iterator[ResponseRecord]:
        """Yield one line for each logged call, in the log's order, whether or not it counts."""
        return self.log.read(self.log.starts, ResponseRecord)

    def costs(self, response_ids: Iterable[str]) -> NDArray[np.float64]:
        """Return what each of some logged calls cost. NaN is unknown, and an import cost 0."""
        return np.asarray(self.log.costs)[self.log.find(id_array(response_ids))]

    def holds(self, record: ResponseRecord) -> bool:
        """Return whether the log has this very line, even if another with its id counts."""
        return record in self.log.lines_of(record.response_id).values()

    def gaps(self, turn: int | None = None) -> list[Gap]:
        """Return the `Gap`s of the cells that lack any answer, or else the answer to `turn`."""
        planned = (gap for cells in self.cells.values() for gap in cells.gaps(self.log, turn))
        return [*planned, *imported_gaps(self.index.failures.values(), self.records(), turn)]

    @cached_property
    def stranded(self) -> list[int]:
        """The log's rows whose turn follows an answer that the log lacks. They do not count."""
        return [row for cells in self.cells.values() for row in cells.placement.stranded]

    @cached_property
    def superseded(self) -> tuple[Superseded, ...]:
        """A count of the logged answers that no longer count, for each cause."""
        rows = np.flatnonzero(~self._reader.counts).tolist()
        return superseded_answers(self.design, self.log, rows, self.epochs, self.stranded)

    @cached_property
    def renderer(self) -> Renderer:
        """The renderer that writes out an answer as its coders see it."""
        return Renderer(self.design, self.stream)

    @cached_property
    def code_table(self) -> CodeTable:
        """Every coder's work. Raises `InputError` if the study names no codebook."""
        return CodeTable(self.study, self.codebook, self.renderer, self._coder_lines)

    def codes(self, answer: Answer) -> list[Coding]:
        """Return every coder's judgements of one answer, with only the codes that count."""
        return [] if self.study.spec.codebook is None else self.code_table.of(answer)

    @cached_property
    def codings(self) -> list[Coding]:
        """Every coder's judgements of all the answers that count."""
        return [coding for answer in self.answers for coding in self.codes(answer)]

    def _coder_lines(self) -> Iterator[CoderLine]:
        """Yield each line of the model coders' log."""
        coders = self.index.answers["coders"]
        return coders.read(coders.starts, CoderLine)

    @cached_property
    def _reader(self) -> AnswerReader:
        """The reader that decides which logged lines count."""
        return AnswerReader(self.log, self.cells, counts_all=not self.study.spec.families)

    def _relayed(self) -> Iterator[Source]:
        """Yield a source for each model of a gateway, with the calls that it relayed."""
        log, calls = self.index.answers["gateway"], defaultdict[str, list[_Relayed]](list)
        for receipt in log.read(log.starts, Receipt):
            calls[receipt.model].append(_Relayed(receipt.response_id))
        names = {model.model: name for name, model in self.study.spec.models.items()}
        for model, own in calls.items():
            yield Source(names.get(model, model), ModelSpec(model), len(own), own.__iter__, log.log)


class _Levels(Struct, frozen=True, gc=False):
    """The part of a log's line that has its levels."""

    v: int
    params: Params = {}


class _Relayed(Struct, frozen=True):
    """A call in a gateway's log, as a cell that is done."""

    call_id: str

    def remaining(self, log: Log) -> Remaining:
        """Return that this call is logged, and that nothing is left to buy."""
        return Remaining((self.call_id,))


def index_logs(folder: Path, prices: dict[str, Price]) -> LogIndex:
    """Return the index of a folder's logs. A monitor's work folder has these and no specs."""
    return LogIndex(Job(folder, (), {}, prices=prices)).catch_up()


def load_snapshot(folder: str | Path) -> Snapshot:
    """Open the study in `folder`. Its logs are read when something first needs them."""
    return Snapshot(open_study(folder))
