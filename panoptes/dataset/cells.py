"""One model's planned cells: which vignette each is, and which of them have no whole answer."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from msgspec import Struct

from panoptes.core.records import Failure, ResponseRecord, fingerprint
from panoptes.core.vignettes import Condition
from panoptes.generation.conversation import Match
from panoptes.generation.plan import Plan, Stretch
from panoptes.study.log_index import AnswerIndex
from panoptes.study.placement import Placement, State

_MAX_LISTED = 500_000  # pairs of a model and a vignette; past that, unrun cells have no condition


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


class Cells:
    """A row for each planned cell of one model, in the order in which they are bought."""

    def __init__(self, plan: Plan, placement: Placement) -> None:
        self.plan, self.placement = plan, placement
        self.name, self.model = placement.source.name, placement.source.model
        self.epochs = placement.source.size // len(plan.design)
        self.states = np.frombuffer(placement.states, np.uint8)  # those past its end are unrun

    @property
    def missing(self) -> int:
        """How many of them a run could still buy."""
        return self.placement.source.size - self.placement.count(State.DONE, State.ENDED)

    @cached_property
    def order(self) -> Stretch:
        """The epoch and the vignette of each of `states`."""
        stretches, size = [], 0
        for stretch in self.plan.shuffle.stretches(self.epochs):
            stretches.append(stretch)
            if (size := size + len(stretch.epochs)) >= len(self.states):
                break
        return Stretch(
            np.concatenate([stretch.epochs for stretch in stretches])[: len(self.states)],
            np.concatenate([stretch.positions for stretch in stretches])[: len(self.states)],
        )

    def matches(self, log: AnswerIndex) -> dict[int, Match]:
        """Return, by its number, each cell that has answers and is more than scripted text."""
        design, found = self.plan.design, {}
        for number in np.unique(self.placement.cells).tolist() if design.reacting else ():
            position, epoch = int(self.order.positions[number]), int(self.order.epochs[number])
            if not design.locate(position)[0].is_scripted:
                found[number] = self.plan.match(self.model, epoch, position)
        counted = _CountedOnly(log, set(self.placement.stranded))
        return {number: match.advance(counted) for number, match in found.items()}

    def gaps(self, log: AnswerIndex, turn: int | None) -> Iterator[Gap]:
        """Yield the cells that lack the answer to `turn`, or with no `turn` that are not whole."""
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
                match = self.plan.match(self.model, epoch, position).advance(counted)
                due = match.call.labels.turn if match.call else len({m.turn for m in match.moves})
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
            yield Gap(failure.model, condition, due, failed=1, epoch=about.epoch)


def slot_of(model: str, vignette_id: str, epoch: int, turn: int) -> str:
    """Return the name that an imported answer shares with a failed attempt at it."""
    return fingerprint(model, vignette_id, epoch, turn)[:32]


class _CountedOnly(Struct, frozen=True):
    """A log without the turns whose history it lacks."""

    log: AnswerIndex
    stranded: set[int]

    def __contains__(self, response_id: str) -> bool:
        return response_id in self.log and self.log.row(response_id) not in self.stranded

    def __getitem__(self, response_id: str) -> ResponseRecord:
        return self.log[response_id]
