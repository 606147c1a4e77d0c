"""Blind coding: sheets out and back, model and rule coders, adjudication, and progress."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from panoptes.coding.codebook import AMBIGUOUS_TURN, ambiguity
from panoptes.coding.imported import known_coders
from panoptes.coding.model_coder import declared_coder, own_answers
from panoptes.coding.returns import Loaded, receive
from panoptes.coding.rounds import (
    Round,
    SheetFormat,
    changing_rounds,
    checked_rounds,
    coder_names,
    find_round,
    next_number,
)
from panoptes.coding.sending import Sheets, send_disputes, send_round
from panoptes.coding.status import CoderStatus, CodingStatus, automatic_status, study_status
from panoptes.core.errors import InputError
from panoptes.core.problems import Problem, RefusedError
from panoptes.core.sources import Job
from panoptes.core.specs import Show
from panoptes.core.text import choose_from
from panoptes.dataset.checks import require
from panoptes.dataset.snapshot import Snapshot, load_snapshot
from panoptes.dispatch.backlog import without_rehearsals
from panoptes.dispatch.engine import EMBEDDED, Engine
from panoptes.dispatch.estimate import Estimate
from panoptes.dispatch.progress import Summary


class AutoCoding(Struct, frozen=True, kw_only=True):
    """Where a model or rule coder stands, and the engine's `runs` that took it there."""

    status: CoderStatus
    runs: tuple[Summary, ...] = ()
    warnings: tuple[str, ...] = ()
    shown_otherwise: int = 0  # the responses whose codes `recode` would buy again

    @property
    def complete(self) -> bool:
        """Whether running again would add nothing. Unreadable answers stay uncoded."""
        return self.status.remaining == 0


def make_sheets(
    study: str | Path,
    coders: Sequence[str],
    *,
    sample: int | None = None,
    seed: int | None = None,
    overlap: float = 1.0,
    format: SheetFormat = "xlsx",
    show: Show = "response",
    turn: int | None = None,
    recode: str | int | None = None,
    model_labelled: bool = False,
    simulated: bool = False,
    uncoded_by: str | None = None,
) -> Sheets:
    """Start a round: a blind sheet for each of `coders`, and a key.

    It asks each response for the codes that have not gone out as they are now defined, or repeats
    the round `recode`. A `sample` of those is stratified by model. The share `overlap` goes
    to every coder, and the rest to one each. `show="prompt"` adds the question. `turn` counts
    from 0. Say so if the sheets will be `model_labelled`, or filled in by `simulated` people.
    `uncoded_by` names a rule coder, and asks only for the codes that it could not read.
    """
    _check_choice("format", format, get_args(SheetFormat))
    _check_choice("show", show, get_args(Show))
    if sample is not None and sample < 1:
        raise InputError(f"a sample of {sample} is empty", fix="Sample 1 or more.")
    if not 0 <= overlap <= 1:
        raise InputError(f"the overlap is {overlap:g}", fix="Give a share, from 0 to 1.")
    snapshot = load_snapshot(study)
    opened, codebook, answers = snapshot.study, snapshot.codebook, snapshot.require_answers(turn)
    with changing_rounds(opened):
        _require_codable(snapshot, turn)
        rounds = snapshot.code_table.rounds
        names = coders.split(",") if isinstance(coders, str) else coders
        source = None if recode is None else find_round(rounds, recode)
        round_ = Round(
            number=next_number(opened),
            kind="model" if model_labelled else "person",
            created_at=datetime.now(UTC),
            coders=coder_names(opened, known_coders(opened, rounds), names),
            format=format,
            show=show,
            turn=turn,
            sample=sample,
            seed=opened.spec.seed if seed is None else seed,
            overlap=overlap,
            recodes=source.number if source else None,
            uncoded_by=uncoded_by or (source.uncoded_by if source else None),
            simulated=simulated,
            codebook=codebook,
        )
        made = send_round(snapshot.code_table, round_, answers)
    if sample and round_.is_random_sample and not source and opened.spec.analysis.primary:
        from panoptes.analysis.planning.sample_size import small_sample_warnings

        return replace(made, warnings=(*made.warnings, *small_sample_warnings(snapshot, sample)))
    return made


def adjudicate(
    study: str | Path,
    *,
    coder: str = "adjudicator",
    format: SheetFormat = "xlsx",
) -> Sheets | None:
    """Make a blind sheet of people's open disagreements, or return None if there are none.

    Load it with `load_sheet`, as `coder`. Its codes are final.
    """
    _check_choice("format", format, get_args(SheetFormat))
    snapshot = load_snapshot(study)
    with changing_rounds(snapshot.study):
        return send_disputes(snapshot.code_table, snapshot.answers, coder, format)


def load_sheet(
    study: str | Path, file: str | Path, coder: str, *, encoding: str | None = None
) -> Loaded:
    """Check a file that `coder` sent back, and add it to their earlier ones, code by code.

    A file with errors changes nothing: `InputError` lists them all. `encoding` is for text that
    is not UTF-8.
    """
    snapshot = load_snapshot(study)
    opened, codebook = snapshot.study, snapshot.codebook
    with changing_rounds(opened):
        rounds = checked_rounds(opened, codebook)
        return receive(
            opened, snapshot.log, snapshot.renderer, codebook, rounds, Path(file), coder, encoding
        )


def code_auto(
    study: str | Path,
    coder: str | None = None,
    *,
    recode: bool = False,
    engine: Engine = EMBEDDED,
    on_warning: Callable[[str], None] = lambda warning: None,
) -> AutoCoding:
    """Have a model or rule coder of `study.toml` code every answer. Running again resumes.

    `coder` may be left out if there is only one. A model's invalid reply gets further tries, and
    then counts as uncoded. `recode` buys again the replies that were shown a response otherwise
    than it is shown now. `on_warning` hears the result's warnings before anything is bought.
    """
    snapshot, name = _automatic(study, coder)
    opened, table, answers = snapshot.study, snapshot.code_table, snapshot.answers
    warnings = own_answers(opened, answers, [name])
    for warning in warnings:
        on_warning(warning)
    runs: tuple[Summary, ...] = ()
    shown_otherwise = 0
    if opened.spec.coders[name].model:
        job = _coder_job(snapshot, name, recode=recode)
        if job.sources[0].size or job.rehearsals:
            runs = (engine.run(job),)
            table = load_snapshot(study).code_table
        shown_otherwise = sum(map(table.model_coder(name).saw_otherwise, answers))
    status = automatic_status(table, name, answers)
    return AutoCoding(
        status=status, runs=runs, warnings=tuple(warnings), shown_otherwise=shown_otherwise
    )


def estimate_coding(
    study: str | Path,
    coder: str | None = None,
    *,
    recode: bool = False,
    engine: Engine = EMBEDDED,
) -> Estimate | None:
    """What `code_auto` would buy, short of further tries. None for a rule coder, which is free."""
    snapshot, name = _automatic(study, coder)
    if not snapshot.study.spec.coders[name].model:
        return None
    return engine.estimate(_coder_job(snapshot, name, recode=recode))


def coding_status(study: str | Path) -> CodingStatus:
    """Each coder's progress, in each round, and how many disagreements are open."""
    snapshot = load_snapshot(study)
    return study_status(snapshot.code_table, snapshot.answers)


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f'{name} cannot be "{value}"', fix=choose_from(value, choices))


def _coder_job(snapshot: Snapshot, name: str, *, recode: bool) -> Job:
    """Return the job of a model coder's missing replies. One that was only rehearsed is missing."""
    no_calls = snapshot.code_table.model_coder(name).source([])
    job = without_rehearsals(snapshot.study.job((no_calls,)), snapshot.index)
    coder = snapshot.without(job.rehearsals).code_table.model_coder(name)
    return replace(job, sources=(coder.source(snapshot.answers, recode=recode),))


def _automatic(study: str | Path, coder: str | None) -> tuple[Snapshot, str]:
    snapshot = load_snapshot(study)
    name = declared_coder(snapshot.study, coder)
    turn = snapshot.study.spec.coders[name].turn
    _require_codable(snapshot, turn)
    snapshot.require_answers(turn)
    return snapshot, name


def _require_codable(snapshot: Snapshot, turn: int | None) -> None:
    """Refuse a study with errors, and a turn that means different questions."""
    require(snapshot, "code")
    if AMBIGUOUS_TURN not in snapshot.study.spec.allow and (
        how := ambiguity(snapshot.design, turn)
    ):
        fix = "Leave the turn out, and limit the codes with `follow_up` in the codebook."
        raise RefusedError([Problem(AMBIGUOUS_TURN, str(snapshot.study.root), how, fix)])
