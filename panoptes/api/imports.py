"""Bringing in responses that were made elsewhere."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct

from panoptes.api.extras import require_evals
from panoptes.core.calls import Level
from panoptes.core.errors import InputError
from panoptes.core.records import ResponseRecord
from panoptes.core.specs import StudySpec
from panoptes.core.spelling import choose_from, counted
from panoptes.generation.answers import Matcher
from panoptes.generation.design import Design, load_design
from panoptes.generation.family import near_repeats
from panoptes.generation.imports.merging import is_log, log_records, new_records, not_logged
from panoptes.generation.imports.rows import ROLES, Layout, read_entries
from panoptes.study.examples import start_empty_study
from panoptes.study.folder import SPEC_NAME, Study, open_study
from panoptes.study.logs.writer import open_writer

_CHUNK = 10_000


class Imported(Struct, frozen=True):
    """`models` and `factors` describe what was added: answers by model, and levels by factor.

    `unreadable` names the archives of a folder that had to be left out.
    """

    added: int
    already_there: int
    models: dict[str, int]
    factors: dict[str, int]
    warnings: tuple[str, ...]
    unreadable: tuple[str, ...]


class _Source(Struct, frozen=True):
    """A file that has been read. What is new in it can be told only once the log is locked."""

    size: int
    find_new: Callable[[], list[ResponseRecord]]
    failed: int = 0
    unreadable: tuple[str, ...] = ()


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
) -> Imported:
    """Add the responses in `file` to a study's log, making the study if there is none.

    `file` is a table (CSV, TSV, xlsx or JSONL) with the columns `model`, `response` and optionally
    `prompt` and `epoch`. `columns` gives their headers where those differ, as in
    `{"response": "completion"}`, and `model` stands in for a missing column. `factors` are columns,
    or `name=column`; by default, all the others. Rows that repeat a cell become its epochs.

    `file` may also be another study's log, or `.eval` archives: a file, a folder or `s3://...`.

    Importing twice adds nothing, and a bad file changes nothing.
    """
    for role in columns or ():
        if role not in ROLES:
            raise InputError(f'"{role}" is no column of an import', fix=choose_from(role, ROLES))
    if isinstance(factors, str):
        factors = factors.split(",")
    opened = _open_or_imagine(Path(study))
    design = load_design(opened)
    layout = Layout(columns or {}, factors, model, family.strip() or "imported", sheet)
    source = _read(file, layout, opened, design)
    if dry_run:
        records = source.find_new()
    else:
        if not opened.path.exists():
            source.find_new()  # a fault in the file must leave no study behind
            start_empty_study(opened.root)
        with open_writer(opened.logs) as writer:
            records = source.find_new()
            for start in range(0, len(records), _CHUNK):
                writer.append("responses", records[start : start + _CHUNK])
    return _summary(records, source, Matcher(opened, design))


def _open_or_imagine(root: Path) -> Study:
    if (root / SPEC_NAME).exists() or (root.name == SPEC_NAME and root.is_file()):
        return open_study(root)
    if any(path.is_file() for path in (root, *root.parents)):
        fix = "The study's folder comes first: panoptes import STUDY FILE."
        raise InputError("this is a file, or inside one", where=root, fix=fix)
    return Study(root, StudySpec())


def _read(file: str | Path, layout: Layout, study: Study, design: Design) -> _Source:
    path = Path(file)
    is_archive = str(file).startswith("s3://") or path.is_dir() or path.suffix.lower() == ".eval"
    if not is_archive and not is_log(path):
        entries = read_entries(path, layout, design.factors)
        return _Source(
            len(entries), lambda: new_records(entries, study.logs.records(), layout.family, path)
        )
    if layout.columns or layout.model or layout.sheet or layout.family != "imported":
        fix = "Leave out the options for columns, model, family and sheet."
        raise InputError("logs and archives are imported as they are", where=file, fix=fix)
    if is_archive:
        return _read_archives(file, layout.factors, study)
    records = list(log_records(path))
    return _Source(len(records), partial(not_logged, records, study.logs))


def _read_archives(file: str | Path, factors: Sequence[str] | None, study: Study) -> _Source:
    require_evals()
    from panoptes.trajectories.importing import LeftOut, records_from

    left_out = LeftOut()
    records = list(records_from(file, factors, left_out))
    unreadable = tuple(map(str, left_out.archives))
    if not records:
        raise InputError("\n".join(unreadable) or f"{file}: there are no answers here to import")
    find_new = partial(not_logged, records, study.logs)
    return _Source(len(records), find_new, left_out.failed_samples, unreadable)


def _summary(records: Sequence[ResponseRecord], source: _Source, match: Matcher) -> Imported:
    models: dict[str, int] = {}
    levels: dict[str, dict[Level, None]] = {}
    for record in records:
        models[record.model] = models.get(record.model, 0) + 1
        for name, level in record.params.items():
            levels.setdefault(name, {})[level] = None
    factors = {name: len(found) for name, found in levels.items()}
    warnings = list(_warnings(records, match))
    warnings += near_repeats("model", models)
    for name, found in levels.items():
        warnings += near_repeats(name, found)
    if source.failed:
        warnings.append(f"Left out {counted(source.failed, 'sample')} that failed with no answer.")
    known = source.size - len(records)
    return Imported(len(records), known, models, factors, tuple(warnings), source.unreadable)


def _warnings(records: Sequence[ResponseRecord], match: Matcher) -> Iterator[str]:
    if empty := sum(r.stop_reason == "unknown" and not r.response.strip() for r in records):
        yield (
            f"Empty responses count as empty answers, and there are {empty:,}. "
            "Rows that stand for failed calls do not belong in an import."
        )
    if unmatched := sum(match(record) is None for record in records):
        yield (
            f"The study's specs do not ask for {counted(unmatched, 'answer')}, which will stay out "
            "of sheets and reports. To use them all, import into a new folder."
        )
    prompts = {(r.model, r.vignette_id, r.turn, r.prompt_sha256) for r in records}
    if len(prompts) > len({cell[:3] for cell in prompts}):
        yield "Some answers with the same levels had different prompts. Is a factor missing?"
