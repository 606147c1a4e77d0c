"""What is missing, by model and condition: cells with no answer, and answers with no code."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from msgspec import Struct

from panoptes.analysis.data.codes import DECLINED, UNCODED, UNRESOLVED, Judgements
from panoptes.analysis.data.conditions import factors_of
from panoptes.analysis.data.groups import Ints, firsts, summing
from panoptes.analysis.data.layout import POOLED, Factor, factor_of
from panoptes.core.records import Answer, Failure, ResponseRecord
from panoptes.core.vignettes import Condition
from panoptes.generation.answers import logged_matches
from panoptes.generation.conversations.scripted import EMPTY_ANSWER, Conversation, ends_conversation
from panoptes.generation.design import Design
from panoptes.generation.plan import plan
from panoptes.generation.stops import planned_epochs
from panoptes.study.folder import Study

KINDS = ("failed", "refused", "truncated", "uncoded", "unresolved", "unrun", "ended", "uncodable")
UNANSWERED = ("failed", "unrun", "ended")
_MAX_LEVELS = 100
_MAX_LISTED = 500_000  # pairs of a model and a vignette; past that, unrun cells have no condition


class Gap(Struct, frozen=True, gc=False):
    """Planned cells of one model and vignette that have no answer."""

    model: str
    condition: Condition
    turn: int | None
    failed: int = 0  # a run gave up on them
    unrun: int = 0
    ended: int = 0  # before their last turn
    reason: str = EMPTY_ANSWER  # why they ended


def find_gaps(
    study: Study, design: Design, answers: Sequence[Answer], turn: int | None
) -> list[Gap]:
    last = {f.name: len(f.outline.steps) - 1 for f in design.families if f.is_scripted}
    wanted = {name: at if turn is None else turn for name, at in last.items() if at >= (turn or 0)}
    bought = [a for a in answers if a.record.origin != "imported" and a.record.family in wanted]
    given_up = [f for f in study.logs.failures() if f.log == "responses" and f.is_final]
    gaps = [*_failed(design, answers, given_up, turn), *_ended(bought, wanted)]
    gaps += _of_matches(design, given_up)
    settled = Counter((gap.model, gap.condition.vignette_id) for gap in gaps)
    settled.update(
        (a.name, a.record.vignette_id) for a in bought if a.record.turn == wanted[a.record.family]
    )
    gaps = [gap for gap in gaps if gap.failed or gap.unrun or gap.ended]
    wanted |= {family.name: 0 for family in design.reacting}
    epochs, totals = planned_epochs(study), Counter[str]()
    for (model, _), cells in settled.items():
        totals[model] += cells
    planned = sum(len(family) for family in design.families if family.name in wanted)
    short = {
        model: lack for model in epochs if (lack := planned * epochs[model] - totals[model]) > 0
    }
    if len(short) * len(design) > _MAX_LISTED:
        nowhere = Condition("", design.families[0].name, {})
        return gaps + [Gap(model, nowhere, None, unrun=lack) for model, lack in short.items()]
    return gaps + [
        Gap(model, condition, wanted[condition.family], unrun=unrun)
        for family in design.families
        if short and family.name in wanted
        for condition in family.conditions()
        for model in short
        if (unrun := epochs[model] - settled[model, condition.vignette_id]) > 0
    ]


def _ended(answers: Sequence[Answer], wanted: Mapping[str, int]) -> Iterator[Gap]:
    """`wanted` gives each family's turn whose answer completes a cell."""
    records = ((answer.name, answer.record) for answer in answers)
    ends = {
        (name, record.vignette_id, record.epoch): record
        for name, record in records
        if record.turn < wanted[record.family] and ends_conversation(record)
    }
    for answer in answers if ends else ():  # 0.1 went on after an empty answer
        key = answer.name, answer.record.vignette_id, answer.record.epoch
        if key in ends and answer.record.turn > ends[key].turn:
            del ends[key]
    for (name, *_), record in ends.items():
        condition = Condition(record.vignette_id, record.family, record.params)
        yield Gap(name, condition, wanted[record.family], ended=1)


def _of_matches(design: Design, given_up: Sequence[Failure]) -> Iterator[Gap]:
    """One for each match that was tried. It has no count if the match is whole."""
    failed, epochs = {failure.response_id for failure in given_up}, planned_epochs(design.study)
    for name, match in logged_matches(design, {failure.vignette_id for failure in given_up}):
        if match.epoch >= epochs[name]:
            continue
        setup, call = match.setup, match.call
        yield Gap(
            name,
            Condition(setup.vignette_id, setup.family.name, setup.params),
            call.labels.turn if call else None,
            failed=bool(call and call.id in failed),
            unrun=bool(call and call.id not in failed),
            ended=bool(match.ended_early),
            reason=match.ended_early or "",
        )


def _failed(
    design: Design, answers: Sequence[Answer], given_up: Sequence[Failure], turn: int | None
) -> Iterator[Gap]:
    answered = {answer.record.response_id for answer in answers}
    cells = {failure.cell_id for failure in given_up} - answered
    for source in plan(design.study, design) if cells and design.study.spec.models else ():
        for call in source.cells():
            if isinstance(call, Conversation) and call.id in cells:
                lost = [at for at, one in enumerate(call.turns) if one.response_id not in answered]
                if turn is None or turn in lost:
                    condition = Condition(call.vignette_id, call.family, call.params)
                    yield Gap(source.name, condition, lost[0] if turn is None else turn, failed=1)


def missing(
    study: Study,
    design: Design,
    answers: Sequence[Answer],
    gaps: Sequence[Gap],
    codes: Sequence[Judgements],
) -> pd.DataFrame:
    """Counts for each model and level. Unanswered cells are beside the `responses`."""
    records = [answer.record for answer in answers]
    places: list[Condition | ResponseRecord] = [*records, *(gap.condition for gap in gaps)]
    vignettes = factor_of("", (one.vignette_id for one in places)).codes
    names = [*(answer.name for answer in answers), *(gap.model for gap in gaps)]
    model = factor_of("model", names, study.spec.models)
    factors = [
        f.take(vignettes) for f in factors_of(design, [places[r] for r in firsts(vignettes)])
    ]
    factors.append(factor_of("turn", [*(one.turn for one in records), *(gap.turn for gap in gaps)]))
    listed = [factor for factor in factors if 1 < len(factor.levels) <= _MAX_LEVELS]

    counts = _counts(answers, gaps, codes)
    whole = Factor("", ("",), np.zeros_like(model.codes))
    scopes = [(POOLED, whole.codes == 0)]
    scopes += [(name, model.codes == code) for code, name in enumerate(model.levels)]
    rows = [
        (name, factor.name, level, *totals)
        for name, scope in scopes
        for factor in (whole, *listed)
        for summed in [summing(factor.codes + 1, scope * 1.0, len(factor.levels) + 1) @ counts]
        for level, totals in zip(factor.levels, summed[1:].astype(int), strict=True)
    ]
    return pd.DataFrame(rows, columns=["model", "factor", "level", "responses", *KINDS])


def _counts(answers: Sequence[Answer], gaps: Sequence[Gap], codes: Sequence[Judgements]) -> Ints:
    """A row for each answer and then each gap; a column for responses and then each of `KINDS`."""
    stops = np.array([answer.record.stop_reason for answer in answers], dtype=object)
    uncoded, unresolved, uncodable = np.zeros((3, len(stops)), dtype=bool)
    uncoded |= not codes
    for judged in codes:
        uncoded |= (judged.final == UNCODED) & judged.asked & (not judged.code.optional)
        unresolved |= judged.final == UNRESOLVED
        uncodable |= judged.final == DECLINED
    of_answers = {
        "responses": 1,
        "refused": (stops == "refusal") | (stops == "blocked"),
        "truncated": stops == "max_tokens",
        "uncoded": uncoded,
        "unresolved": unresolved,
        "uncodable": uncodable,
    }
    counts = np.zeros((len(answers) + len(gaps), 1 + len(KINDS)), dtype=np.intp)
    for column, kind in enumerate(("responses", *KINDS)):
        if kind in of_answers:
            counts[: len(answers), column] = of_answers[kind]
        else:
            counts[len(answers) :, column] = [getattr(gap, kind) for gap in gaps]
    return counts
