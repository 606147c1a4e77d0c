"""Bringing in responses that were made elsewhere."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import structs

from panoptes.api.extras import require_evals
from panoptes.core.errors import InputError
from panoptes.core.spelling import choose_from, counted
from panoptes.generation.imports.importer import Imported as Imported
from panoptes.generation.imports.importer import Importer, is_log, log_records
from panoptes.generation.imports.rows import ROLES, Layout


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
    importer, path = Importer(Path(study), dry_run=dry_run), Path(file)
    layout = Layout(columns or {}, factors, model, family.strip() or "imported", sheet)
    is_archive = str(file).startswith("s3://") or path.is_dir() or path.suffix.lower() == ".eval"
    if not is_archive and not is_log(path):
        return importer.add_table(path, layout)
    if columns or model or sheet or layout.family != "imported":
        fix = "Leave out the options for columns, model, family and sheet."
        raise InputError("logs and archives are imported as they are", where=file, fix=fix)
    if is_archive:
        return _add_archives(importer, file, factors)
    return importer.add_records(list(log_records(path)))


def _add_archives(importer: Importer, file: str | Path, factors: Sequence[str] | None) -> Imported:
    require_evals()
    from panoptes.trajectories.importing import LeftOut, records_from

    left_out = LeftOut()
    records = list(records_from(file, factors, left_out))
    unreadable = tuple(map(str, left_out.archives))
    if not records:
        raise InputError("\n".join(unreadable) or f"{file}: there are no answers here to import")
    done = importer.add_records(records)
    warnings = done.warnings
    if failed := left_out.failed_samples:
        warnings += (f"Left out {counted(failed, 'sample')} that failed with no answer.",)
    return structs.replace(done, warnings=warnings, unreadable=unreadable)
