"""A study's current answers and codes, read once and laid out for analysis."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
from msgspec import Struct

from panoptes.analysis.conditions import clusters_of, factor_of, factors_of, nested
from panoptes.analysis.layout import POOLED, Factor, Floats, Ints, Layout, combine
from panoptes.analysis.marks import Marks, all_marks
from panoptes.coding.codebook import load_codebook
from panoptes.coding.codings import all_codings, human_probabilities
from panoptes.coding.stimuli import of_turn
from panoptes.core.codebook import Codebook, Coding
from panoptes.core.errors import InputError
from panoptes.core.records import Answer
from panoptes.generation.answers import current_answers, require_answers
from panoptes.generation.conversations import Conversation
from panoptes.generation.design import Design, load_design
from panoptes.generation.plan import plan
from panoptes.study.folder import Study


class Dataset(Struct, frozen=True, kw_only=True):
    """Every array has a row for each of `answers`; those of `attempted` go on to the failures."""

    study: Study
    design: Design
    turn: int | None
    cluster: str
    answers: Sequence[Answer]
    layout: Layout  # of the factors that vary
    kinds: dict[str, str]  # each factor's, such as "order" or "wording"
    vignettes: Ints
    cells: Ints  # the responses of one cell differ only in their epoch
    attempted: tuple[Factor, ...]  # the model, then the factors
    unanswered: dict[str, int]  # by model: planned cells that failed or have not been run
    codebook: Codebook | None
    codings: Sequence[Coding]
    codes: tuple[Marks, ...]
    probabilities: Floats  # that people coded the response

    @property
    def measured(self) -> list[Marks]:
        """The codes that have outcomes, which free text has not."""
        return [marks for marks in self.codes if marks.code.kind != "text"]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Loading makes millions of objects and no cycles. Searching them for some is slow."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def load_dataset(study: Study, *, turn: int | None = None, cluster: str | None = None) -> Dataset:
    """With no `turn`, every turn is a response, and where there are several `turn` is a factor."""
    design = load_design(study)
    everything = list(current_answers(study, design))
    require_answers(study, everything, turn)
    _check_names(study, everything)
    model = factor_of("model", (answer.name for answer in everything), study.spec.models)
    answers = _in_order(of_turn(everything, turn), model.levels)
    records = [answer.record for answer in answers]
    rows = {record.response_id: row for row, record in enumerate(records)}

    unanswered = _unanswered(study, design, everything, turn)
    failed = list(_failed(study, design, everything, turn))
    names = [answer.name for answer in answers] + [name for name, _, _ in failed]
    params = [record.params for record in records] + [call.params for _, call, _ in failed]
    families = [record.family for record in records] + [call.family for _, call, _ in failed]
    turns = [record.turn for record in records] + [at for _, _, at in failed]
    attempted = (
        factor_of("model", names, [*study.spec.models, *model.levels]),
        *factors_of(params, design.factors),
        factor_of("family", families, (family.name for family in design.families)),
        factor_of("turn", turns),
    )
    model, *factors = (_of_answers(factor, len(answers)) for factor in attempted)
    varying = nested([factor for factor in factors if len(factor.levels) > 1], design.factors)
    vignettes = factor_of("", (record.vignette_id for record in records)).codes
    chosen = cluster or study.spec.analysis.cluster
    conversations = combine([model.codes, vignettes, np.array([r.epoch for r in records])])
    where = None if cluster else study.path
    clusters = clusters_of(chosen, varying, vignettes, conversations, where)

    codebook = load_codebook(study) if study.spec.codebook else None
    every_coding = list(all_codings(study, everything))
    codings = [coding for coding in every_coding if coding.response_id in rows]
    chances = human_probabilities(study, everything, every_coding) if codebook else {}
    return Dataset(
        study=study,
        design=design,
        turn=turn,
        cluster=chosen,
        answers=answers,
        layout=Layout(model, tuple(varying), clusters),
        kinds={f.name: "plain" for f in varying} | {n: f.kind for n, f in design.factors.items()},
        vignettes=vignettes,
        cells=combine([model.codes, vignettes, factors[-1].codes]),
        attempted=(attempted[0], *(factor for factor in attempted[1:] if len(factor.levels) > 1)),
        unanswered=unanswered,
        codebook=codebook,
        codings=codings,
        codes=all_marks(codebook, codings, rows) if codebook else (),
        probabilities=np.array([chances.get(response_id, 0.0) for response_id in rows]),
    )


def _check_names(study: Study, answers: Sequence[Answer]) -> None:
    if any(answer.name == POOLED for answer in answers):
        cause = f'an imported model is called "{POOLED}", which in a report means every model'
        raise InputError(cause, where=study.root, fix="Import it under another name.")


def _in_order(answers: Sequence[Answer], models: Sequence[str]) -> list[Answer]:
    """The log is in the order in which answers happened to arrive. Imports keep their file's."""
    ranks = {name: rank for rank, name in enumerate(models)}

    def key(answer: Answer) -> tuple[int, bool, str, int, int]:
        record = answer.record
        if record.origin == "imported":
            return ranks[answer.name], True, "", 0, 0
        return ranks[answer.name], False, record.vignette_id, record.epoch, record.turn

    return sorted(answers, key=key)


def _of_answers(factor: Factor, size: int) -> Factor:
    """Without the failures, or the levels that only they have."""
    present, codes = np.unique(np.append(factor.codes[:size], -1), return_inverse=True)
    return Factor(factor.name, tuple(factor.levels[code] for code in present[1:]), codes[:-1] - 1)


def _unanswered(
    study: Study, design: Design, answers: Sequence[Answer], turn: int | None
) -> dict[str, int]:
    last = {family.name: len(family.prompts) - 1 for family in design.families}
    wanted = {name: at if turn is None else turn for name, at in last.items() if at >= (turn or 0)}
    planned = sum(len(f) for f in design.families if f.name in wanted) * study.spec.epochs
    done = Counter(
        answer.name
        for answer in answers
        if answer.record.origin != "imported"
        and answer.record.turn == wanted.get(answer.record.family)
    )
    return {name: planned - done[name] for name in study.spec.models if planned > done[name]}


def _failed(
    study: Study, design: Design, answers: Sequence[Answer], turn: int | None
) -> Iterator[tuple[str, Conversation, int]]:
    """The model's name, the call and the turn of each planned cell that a run gave up on."""
    answered = {answer.record.response_id for answer in answers}
    given_up = {
        failure.cell_id
        for failure in study.logs.failures()
        if failure.log == "responses" and failure.outcome not in ("again", "duplicate")
    }
    if not (given_up := given_up - answered) or not study.spec.models:
        return
    for lane in plan(study, design):
        for call in cast("Iterator[Conversation]", lane.cells()):
            if call.id in given_up:
                lost = [at for at, one in enumerate(call.turns) if one.response_id not in answered]
                if turn is None or turn in lost:
                    yield lane.name, call, lost[0] if turn is None else turn
