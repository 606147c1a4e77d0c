"""Starts a study, shows its prompts and answers, imports answers into it, and verifies it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from panoptes.api import require_evals
from panoptes.coding.codebook import load_codebook
from panoptes.coding.imported import check_imported_codes, store_imported_codes
from panoptes.coding.returns import problems as coding_problems
from panoptes.coding.rule_coder import RuleCoder
from panoptes.core.calls import Level, Params
from panoptes.core.errors import InputError
from panoptes.core.text import choose_from, counted
from panoptes.core.vignettes import Vignette, spelling
from panoptes.dataset.checks import require
from panoptes.dataset.imports.columns import BATCH_FIELDS, ROLES, TableLayout
from panoptes.dataset.imports.formats import first_object, is_batch_line, log_records
from panoptes.dataset.imports.importer import Imported as Imported
from panoptes.dataset.imports.importer import Importer
from panoptes.dataset.show import conversations
from panoptes.dataset.snapshot import Snapshot, load_snapshot
from panoptes.generation.design import Generated, generate_design, require_vignettes
from panoptes.generation.preview import Conversation
from panoptes.study.audit import BadLine, bad_lines, changed_files, lines_at, missing_images
from panoptes.study.files import is_torn
from panoptes.study.folder import Study, copy_example
from panoptes.study.logs import hold, owner
from panoptes.study.table_formats import json_files
from panoptes.study.tables import column_key
from panoptes.trajectories.s3 import settings_from
from panoptes.trajectories.store import OnProgress, holds_archives, list_archives, quietly


def init(folder: str | Path, example: str = "ca_geo") -> tuple[Path, ...]:
    """Copy an example study into a folder, to edit. No file is ever overwritten.

    Args:
        folder: Where to put the study. It is made if it is absent.
        example: `ca_geo`, `table`, `two_turn`, `sycophancy`, `game`, `image_and_tool`, `conjoint`,
            `ranking`, `questionnaire` or `control`.

    Returns:
        The files that were written.

    Examples:
        >>> import panoptes
        >>> "study.toml" in [file.name for file in panoptes.init("study", "table")]
        True
    """
    return tuple(copy_example(example, Path(folder)))


def generate(
    study: str | Path, *, on_progress: Callable[[int, int], None] | None = None
) -> Generated:
    """Check a study's design, and write `derived/manifest.csv` and `derived/prompts/`.

    A design that `run` would refuse raises `InputError`. Past 100,000 vignettes there are no
    prompt files.

    Args:
        study: The study's folder.
        on_progress: Is told how many vignettes are done, and their total.

    Returns:
        The design's counts and warnings, and the paths that were written.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> made = panoptes.generate("study")
        >>> made.vignettes, made.models, made.epochs
        (48, 2, 3)
    """
    snapshot = load_snapshot(study)
    require_vignettes(snapshot.study, snapshot.design)
    return generate_design(snapshot.design, require(snapshot, "generate"), on_progress)


def vignettes(study: str | Path) -> Iterator[Vignette]:
    """Render a study's vignettes one at a time, and write nothing.

    Args:
        study: The study's folder.

    Returns:
        Every vignette of the design, after exclusions and sampling.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> next(panoptes.vignettes("study")).family
        'dilemmas'
    """
    return load_snapshot(study).design.vignettes()


def all_params(study: str | Path) -> Iterator[Params]:
    """List the factors' levels in every cell of each family's grid.

    Args:
        study: The study's folder.

    Returns:
        The levels of each cell, before exclusions and sampling.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> sorted(next(panoptes.all_params("study")))
        ['form', 'item', 'order', 'stakes']
    """
    families = load_snapshot(study).design.families
    return (params for family in families for params in family.all_params())


def show(
    study: str | Path,
    *,
    models: Sequence[str] = (),
    where: Mapping[str, Level | Collection[Level]] | None = None,
    answers: bool = True,
    limit: int | None = None,
    uncoded_by: str | None = None,
) -> Iterator[Conversation]:
    """Read a study's current conversations, with their answers.

    Args:
        study: The study's folder.
        models: Keeps only these models' conversations.
        where: Keeps those with a level, or one of several, of each factor that it names. It may
            also name `family`, `vignette` and `epoch`.
        answers: If false, or before the study has answers, gives the design's prompts alone.
        limit: The most conversations to give.
        uncoded_by: Keeps those with an answer that this rule coder could not read.

    Returns:
        The conversations, in order of vignette, model and epoch.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> [cell.model for cell in panoptes.show("study", models=["heron"], limit=2)]
        ['heron', 'heron']
    """
    snapshot = load_snapshot(study)
    wanted = {name: _spellings(levels) for name, levels in (where or {}).items()}
    if models:
        wanted["model"] = _spellings(models)
    if uncoded_by is None:
        return conversations(snapshot, wanted, limit, answers=answers)
    if not answers:
        raise InputError("a rule reads answers, and not prompts", fix="Leave out --prompts.")
    rules = RuleCoder(snapshot.renderer.options, uncoded_by, snapshot.codebook)
    return conversations(
        snapshot, wanted, limit, having=lambda answer: bool(rules.uncoded([answer]))
    )


def _spellings(levels: Level | Collection[Level]) -> list[str]:
    """Return a list of the levels as text, given either one level or several."""
    return [spelling(levels)] if isinstance(levels, Level) else list(map(spelling, levels))


def import_responses(
    study: str | Path,
    file: str | Path,
    *,
    factors: Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    model: str | None = None,
    family: str = "imported",
    sheet: str | None = None,
    dry_run: bool = False,
    codes: Mapping[str, str] | None = None,
    coder: str | None = None,
    encoding: str | None = None,
    all_new: bool = False,
    skip_known: bool = False,
    empty: Literal["failed", "answer"] | None = None,
    numbers: Sequence[str] = (),
    model_labelled: bool = False,
    options: Sequence[str] = (),
    set_size: int | None = None,
    items: str | Path | Sequence[str] = (),
) -> Imported:
    r"""Add the responses in a file to a study's log, making the study if there is none.

    Importing twice adds nothing, and a bad file changes nothing. Where a file could be read in two
    ways, this raises `InputError`, which names the argument for each.

    Args:
        study: The study's folder.
        file: A table (CSV, TSV, xlsx, JSON, JSON Lines or a folder of JSON files) with the columns
            `model`, `response` and optionally `prompt` and `epoch`. It may also be OpenAI's or
            Anthropic's batch output, another study's log, or `.eval` archives: a file, a folder or
            `s3://...`.
        factors: The columns that are factors, each as `column` or `name=column`. By default, all
            the others.
        columns: Headers that differ from the usual ones, as in `{"response": "reply.text"}`.
            `{"messages": "chat"}` names a column of whole conversations.
        model: The model, for a table that has no such column.
        family: The name of this set of answers.
        sheet: The workbook's sheet to read.
        dry_run: Whether only to say what would be added.
        codes: The column of each code that `coder` has already assigned.
        coder: Who assigned those codes.
        encoding: The file's encoding, if it is not UTF-8.
        all_new: Whether rows with the same words as an earlier file's are new answers.
        skip_known: Whether such rows are copies.
        empty: Whether an empty response stands for a failed call, or is an answer.
        numbers: Factors whose many whole numbers are amounts, and not the ids of items.
        model_labelled: Whether the `codes` were made by a model or a script.
        options: The columns that describe an option, in a table with a row for each one shown.
            `{"set": "task"}` among `columns` says which rows make one set, and `"position"` in
            which order they were shown.
        set_size: How many consecutive rows make one set.
        items: For a table with a row for each respondent and a column for each item: those columns,
            of which `"A1:A5"` is a run; or the path of a table of the items, which may give each
            one's scale, key and text.

    Returns:
        How many answers were added or already there, by model, with the factors and any warnings.

    Examples:
        >>> import pathlib, panoptes
        >>> rows = ["model,tone,response", "gpt,warm,Yes.", "gpt,cold,No."]
        >>> size = pathlib.Path("old.csv").write_text("\n".join(rows))
        >>> panoptes.import_responses("study", "old.csv").added
        2
    """
    for role in columns or ():
        if role not in ROLES:
            raise InputError(f'"{role}" is no column of an import', fix=choose_from(role, ROLES))
    if bool(codes) != bool(coder) or (model_labelled and not codes):
        fix = "Give both, as in --codes stance=label --coder kim."
        raise InputError("codes that come with the answers need a coder's name", fix=fix)
    overlap = _overlap_choice(all_new, skip_known)
    if empty not in (None, "failed", "answer"):
        raise InputError(f'empty is "{empty}"', fix='Give "failed" or "answer".')
    if set_size is not None and set_size < 2:
        raise InputError(f"a set of {set_size} is no choice", fix="Give --set-size 2 or more.")
    if items and (options or set_size or {"response", "messages"} & {*(columns or ())}):
        fix = "Leave out the options that name other columns of responses."
        raise InputError("with --items, the items' columns hold the answers", fix=fix)
    importer, path = Importer(Path(study)), Path(file)
    scales = importer.snapshot.study.spec.analysis.scales
    known = load_codebook(importer.snapshot.study).codes if codes else ()
    layout = TableLayout(
        columns=columns or {},
        factors=None if factors is None else _split_names(factors),
        numbers=[column_key(name) for name in _split_names(numbers)],
        codes=codes or {},
        model=model,
        family=family.strip() or "imported",
        empty=empty,
        sheet=sheet,
        encoding=encoding,
        options=_split_names(options),
        set_size=set_size,
        items=items,
        item_factor=scales.items if scales else "item",
        choices=[code for code in known if code.order and code.name in (codes or ())],
    )
    is_archive = _is_archive(file)
    first = {} if is_archive else first_object(path, encoding)
    is_log = {"v", "response_id", "origin"} <= first.keys()
    if not (is_archive or is_log):
        names_a_path = layout.columns.get("response", "response").lower() not in BATCH_FIELDS
        layout = structs.replace(layout, is_batch=is_batch_line(first) and not names_a_path)
        importer.read_table(path, layout, overlap)
        if coder:
            return _commit_with_codes(importer, coder, model_labelled, dry_run)
        return importer.commit(dry_run=dry_run)
    for_tables = columns, model, sheet, codes, encoding, all_new, skip_known, empty, numbers
    if any(for_tables) or options or set_size or items or layout.family != "imported":
        fix = "Leave out the options, which are for tables."
        raise InputError("logs and archives are imported as they are", where=file, fix=fix)
    if is_archive:
        with settings_from(Path(study)):
            return _import_archives(importer, file, layout.factors, dry_run)
    images = (one.read_bytes() for one in path.with_name("images").glob("*") if one.is_file())
    importer.read_records(list(log_records(path)), images)
    return importer.commit(dry_run=dry_run)


def _overlap_choice(all_new: bool, skip_known: bool) -> Literal["new", "known"] | None:
    """Return "new" for `--all-new`, "known" for `--skip-known`, or None for neither.

    This says how to treat rows that repeat an earlier file's.
    """
    if all_new and skip_known:
        raise InputError("a row is either new or known", fix="Give --all-new or --skip-known.")
    if all_new:
        return "new"
    return "known" if skip_known else None


def _split_names(given: Sequence[str]) -> list[str]:
    """Return the names in a list or in comma-separated text, leaving out blank ones."""
    return list(filter(str.strip, given.split(",") if isinstance(given, str) else given))


def _is_archive(file: str | Path) -> bool:
    """Return whether a path names `.eval` archives, as against a table or plain JSON replies."""
    if not Path(file).is_dir():
        return holds_archives(file)
    if (Path(file) / "study.toml").exists():
        fix = f"Name its log: {Path(file, 'logs', 'responses.jsonl')}."
        raise InputError("this is a study", where=file, fix=fix)
    if list_archives(file, missing_ok=True):
        return True
    if not json_files(Path(file)):
        fix = "Import a table, such as a .csv or a .jsonl, by its own name."
        raise InputError("this folder has no .eval archives or .json replies", where=file, fix=fix)
    return False


def _commit_with_codes(
    importer: Importer, coder: str, model_labelled: bool, dry_run: bool
) -> Imported:
    """Add the imported answers to the log, and store the codes that came with them."""
    study, given = importer.snapshot.study, importer.pending.codes
    rows = [(where, record.response_id, cells) for where, record, cells in given]
    arriving = (record.params for _, record, _ in given)
    codebook = load_codebook(study, chain(importer.snapshot.logged_levels(), arriving))
    checked = check_imported_codes(study, codebook, coder, rows, model_labelled=model_labelled)
    done = importer.commit(dry_run=dry_run)
    if not dry_run:
        store_imported_codes(study, codebook, checked)
    coded = sum(any(map(str.strip, cells.values())) for *_, cells in given)
    return structs.replace(done, coded=coded)


def _import_archives(
    importer: Importer, file: str | Path, factors: Sequence[str] | None, dry_run: bool
) -> Imported:
    """Add the answers and transcripts in `.eval` archives to the importer's study."""
    require_evals()
    from panoptes.trajectories.importing import Archives

    found = Archives(file, factors)
    unreadable = tuple(map(str, found.unreadable))
    if not (found.records or found.transcripts):
        raise InputError("\n".join(unreadable) or f"{file}: there are no answers here to import")
    importer.pending.warnings += found.warnings
    importer.read_records(found.records, found.images)
    importer.read_samples(found.transcripts, found.invalid)
    return structs.replace(importer.commit(dry_run=dry_run), unreadable=unreadable)


class Verified(Struct, frozen=True, kw_only=True):
    """The problems that `verify` found, and its counts, which stay 0 while a log has bad lines."""

    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # worth knowing, and no fault
    bad_lines: int = 0
    answers: int = 0
    outdated: int = 0  # logged answers that the specs no longer ask for
    missing: int = 0  # planned cells that have no answer yet


def verify(
    study: str | Path,
    *,
    archives: str | Path | None = None,
    set_aside: bool = False,
    on_progress: OnProgress = quietly,
) -> Verified:
    """Check every line, hash, key, coded sheet and sealed archive of a study.

    Args:
        study: The study's folder.
        archives: Where the study was sealed, if not in its `derived/evals`.
        set_aside: Whether to copy bad lines to `logs/set-aside/` and pass over them from then on,
            so that the next run buys their cells again.
        on_progress: Is told how many archives have been compared with the log, and their total.

    Returns:
        The problems that were found, and counts of the answers.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> found = panoptes.verify("study")
        >>> found.problems, found.answers
        ((), 20)
    """
    snapshot = load_snapshot(study)
    logs = snapshot.study.logs
    notes = list(_set_bad_lines_aside(snapshot.study)) if set_aside else []
    if bad := [str(line) for line in _bad_lines(snapshot)]:
        problems = (*changed_files(snapshot.study.root), *bad)
        return Verified(problems=problems, notes=tuple(notes), bad_lines=len(bad))
    if is_torn(logs.path("responses")) and not owner(logs, "writer"):
        notes.append("The log ends in a line that a crash cut short. The next run sets it aside.")
    if duplicates := snapshot.index.duplicates:
        twice = counted(duplicates, "answer")
        notes.append(
            f"{twice} went to cells that had one already. The first in the log counts, "
            "unless a later turn follows another."
        )
    return Verified(
        problems=(
            *changed_files(snapshot.study.root),
            *missing_images(logs),
            *coding_problems(
                snapshot.study, snapshot.log, snapshot.renderer, lambda: snapshot.codebook
            ),
            *_archive_problems(snapshot, archives, on_progress),
        ),
        notes=tuple(notes),
        answers=len(snapshot.log),
        outdated=sum(group.answers for group in snapshot.superseded),
        missing=sum(cells.missing for cells in snapshot.cells.values()),
    )


def _bad_lines(snapshot: Snapshot) -> list[BadLine]:
    """Return the logs' damaged lines or, if none, the lines that follow a missing answer."""
    logs = snapshot.study.logs
    if damaged := list(bad_lines(logs)):
        return damaged
    starts = (start for row in snapshot.stranded for start in snapshot.log.starts_of(row))
    return list(lines_at(logs, set(starts), "it follows an answer that is not in the log"))


def _set_bad_lines_aside(study: Study) -> Iterator[str]:
    """Mark the logs' bad lines to be skipped from now on, and yield a note about each."""
    with hold(study.logs, "run"), hold(study.logs, "writer"):
        while bad := _bad_lines(Snapshot(study)):  # a line's later turns go with it
            for line in bad:
                line.set_aside()
                yield f"Set aside {line}"


def _archive_problems(
    snapshot: Snapshot, archives: str | Path | None, on_progress: OnProgress
) -> Iterator[str]:
    """Yield each way in which the study's sealed archives, if any, differ from its log."""
    if archives or (snapshot.study.derived / "evals").exists():
        require_evals()
        from panoptes.trajectories.seal import archive_problems

        yield from archive_problems(snapshot, archives, on_progress)
