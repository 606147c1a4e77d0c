"""Codes a study's answers blind: by people's sheets, by models and by rules."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from panoptes.coding.codebook import AMBIGUOUS_TURN, turn_ambiguity
from panoptes.coding.imported import known_coders
from panoptes.coding.model_coder import declared_coder, self_coding_warnings
from panoptes.coding.returns import Loaded, load_returned_sheet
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
from panoptes.core.errors import InputError, Problem, RefusedError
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
    """The result of `code_auto`: the coder's progress, and the runs that bought its codes."""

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
    """Start a round of coding: write a blind sheet for each coder, and the round's key.

    Each response is sent with the codes that have not yet gone out as they are now defined.

    Args:
        study: The study's folder.
        coders: The names of those who get a sheet.
        sample: How many responses to draw, stratified by model. By default, all are sent.
        seed: The sample's seed. By default, the study's.
        overlap: The share of the responses that goes to every coder. The rest go to one each.
        format: `xlsx` for a workbook with dropdowns, `csv`, or `html` for a page that works
            offline.
        show: With `prompt`, coders also see the question, and so the condition.
        turn: Sends only the answers to this turn, counting from 0.
        recode: An earlier round, whose responses are sent again.
        model_labelled: Whether a model will fill in the sheets, so that they are not people's.
        simulated: Whether simulated people will fill them in.
        uncoded_by: A rule coder. Only the codes that it could not read are asked for.

    Returns:
        The paths of the sheets and the key, with their counts and any warnings.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> panoptes.make_sheets("study", ["ann", "bo"], sample=10).rows
        {'ann': 10, 'bo': 10}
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
    """Write a blind sheet of people's open disagreements, whose codes will be final.

    Args:
        study: The study's folder.
        coder: Who settles them. Give the same name to `load_sheet`.
        format: `xlsx` for a workbook with dropdowns, `csv`, or `html` for a page that works
            offline.

    Returns:
        The sheet and its key, or None if no disagreement is open.

    Examples:
        >>> import pandas, panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> sheets = panoptes.make_sheets("study", ["ann", "bo"], sample=4, format="csv").sheets
        >>> for coder, choice in {"ann": "rule", "bo": "exception"}.items():
        ...     coded = pandas.read_csv(sheets[coder]).assign(choice=choice)
        ...     coded.to_csv("coded.csv", index=False)
        ...     loaded = panoptes.load_sheet("study", "coded.csv", coder)
        >>> panoptes.adjudicate("study").rows
        {'adjudicator': 4}
    """
    _check_choice("format", format, get_args(SheetFormat))
    snapshot = load_snapshot(study)
    with changing_rounds(snapshot.study):
        return send_disputes(snapshot.code_table, snapshot.answers, coder, format)


def load_sheet(
    study: str | Path, file: str | Path, coder: str, *, encoding: str | None = None
) -> Loaded:
    """Check a sheet that a coder sent back, and add it to their earlier ones, code by code.

    A file with errors changes nothing: `InputError` lists them all.

    Args:
        study: The study's folder.
        file: The coded sheet, as xlsx, ods, CSV, TSV or JSON Lines.
        coder: Whose sheet it is.
        encoding: The file's encoding, if it is not UTF-8.

    Returns:
        How many rows are coded and uncoded, where the file was kept, and any warnings.

    Examples:
        >>> import pandas, panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> sheet = panoptes.make_sheets("study", ["ann"], format="csv").sheets["ann"]
        >>> pandas.read_csv(sheet).assign(choice="rule").to_csv("ann.csv", index=False)
        >>> panoptes.load_sheet("study", "ann.csv", "ann").coded
        20
    """
    snapshot = load_snapshot(study)
    opened, codebook = snapshot.study, snapshot.codebook
    with changing_rounds(opened):
        rounds = checked_rounds(opened, codebook)
        return load_returned_sheet(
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
    """Have a model or a rule code every answer. Running again resumes.

    A model's invalid reply gets further tries, and then counts as uncoded.

    Args:
        study: The study's folder.
        coder: A coder of `study.toml`. It may be left out if there is only one.
        recode: Whether to buy new codes for responses that are now shown to the model differently.
        engine: How the calls are made. By default, on threads of this process.
        on_warning: Is told each of the result's warnings, before anything is bought.

    Returns:
        How many answers the coder has coded, and the summary of any run that it took.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> panoptes.code_auto("study", "letter").status.assigned
        20
    """
    snapshot, name = _open_for_coder(study, coder)
    opened, table, answers = snapshot.study, snapshot.code_table, snapshot.answers
    warnings = self_coding_warnings(opened, answers, [name])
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
    """Work out what `code_auto` would buy, leaving out further tries. This calls nothing.

    Args:
        study: The study's folder.
        coder: A coder of `study.toml`. It may be left out if there is only one.
        recode: Whether to buy new codes for responses that are now shown to the model differently.
        engine: The engine that `code_auto` would use.

    Returns:
        The calls and their cost, or None for a rule coder, which is free.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> panoptes.estimate_coding("study", "judge").to_do
        20
    """
    snapshot, name = _open_for_coder(study, coder)
    if not snapshot.study.spec.coders[name].model:
        return None
    return engine.estimate(_coder_job(snapshot, name, recode=recode))


def coding_status(study: str | Path) -> CodingStatus:
    """Find how far each coder has got.

    Args:
        study: The study's folder.

    Returns:
        Each coder's progress in each round, and how many disagreements are open.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> [coder.coder for coder in panoptes.coding_status("study").coders]
        ['letter']
    """
    snapshot = load_snapshot(study)
    return study_status(snapshot.code_table, snapshot.answers)


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    """Raise `InputError` unless the argument called `name` has one of the allowed values."""
    if value not in choices:
        raise InputError(f'{name} cannot be "{value}"', fix=choose_from(value, choices))


def _coder_job(snapshot: Snapshot, name: str, *, recode: bool) -> Job:
    """Return the job that buys a model coder's missing replies.

    A reply that the simulator gave in place of the real model counts as missing.
    """
    no_calls = snapshot.code_table.model_coder(name).source([])
    job = without_rehearsals(snapshot.study.job((no_calls,)), snapshot.index)
    coder = snapshot.without(job.rehearsals).code_table.model_coder(name)
    return replace(job, sources=(coder.source(snapshot.answers, recode=recode),))


def _open_for_coder(study: str | Path, coder: str | None) -> tuple[Snapshot, str]:
    """Return the study and its model or rule coder's name, or refuse if it cannot code yet."""
    snapshot = load_snapshot(study)
    name = declared_coder(snapshot.study, coder)
    turn = snapshot.study.spec.coders[name].turn
    _require_codable(snapshot, turn)
    snapshot.require_answers(turn)
    return snapshot, name


def _require_codable(snapshot: Snapshot, turn: int | None) -> None:
    """Refuse to code a study that has errors, or a turn whose question varies by conversation."""
    require(snapshot, "code")
    if AMBIGUOUS_TURN not in snapshot.study.spec.allow and (
        how := turn_ambiguity(snapshot.design, turn)
    ):
        fix = "Leave the turn out, and limit the codes with `follow_up` in the codebook."
        raise RefusedError([Problem(AMBIGUOUS_TURN, str(snapshot.study.root), how, fix)])
