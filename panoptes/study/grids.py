"""The formats under `tables.py`, each as rows of text."""

import csv
from collections.abc import Callable, Iterator
from datetime import datetime, time
from functools import partial
from pathlib import Path

import msgspec

from panoptes.core.errors import InputError
from panoptes.core.spelling import choose_from

JSON_LINES = (".jsonl", ".ndjson")

_SEPARATORS = ",;\t|"
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_NOT_TABLES = (".json", ".parquet", ".numbers", ".pdf", ".docx", ".gz", ".zip")
_MOST_CELL_CHARACTERS = 50_000_000
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Grid(msgspec.Struct, frozen=True):
    """One way to see a file: a sheet, or its text split at one separator."""

    rows: Callable[[bool], Iterator[list[str]]]  # given whether broken quotes are an error
    is_sheet: bool = False


def grids(path: Path, sheet: str | None) -> Iterator[Grid]:
    suffix = path.suffix.lower()
    if suffix in _NOT_TABLES:
        fix = "Save it as CSV, TSV, xlsx or JSON Lines (.jsonl, an object on each line)."
        raise InputError(f"a {suffix} file is not read as a table", where=path, fix=fix)
    if suffix in _WORKBOOKS:
        return _sheets(path, sheet)
    if sheet is not None:
        raise InputError("only a workbook has sheets", where=path, fix="Leave out the sheet.")
    return (Grid(partial(_delimited, path, separator)) for separator in _SEPARATORS)


def _delimited(path: Path, separator: str, strict: bool) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CELL_CHARACTERS))
    with path.open(encoding="utf-8-sig", newline="") as file:
        done = 0
        try:
            for cells in csv.reader(file, delimiter=separator, strict=strict):
                done += 1
                yield cells
        except csv.Error as error:
            raise InputError(
                f"the double quotes in this row do not pair up ({error})",
                where=f"{path}, row {done + 1}",
                fix='Put quotes around the whole cell, and write each one inside it as "".',
            ) from None


def _sheets(path: Path, sheet: str | None) -> Iterator[Grid]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                fix = choose_from(sheet, book.sheet_names)
                raise InputError(f'there is no sheet "{sheet}"', where=path, fix=fix)
            for name in [sheet] if sheet else book.sheet_names:
                values = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                yield Grid(partial(_sheet_rows, values), is_sheet=True)
    except CalamineError as error:
        raise InputError(
            f"this is not a workbook that can be read ({error})",
            where=path,
            fix="Save it again as xlsx with no password, or as CSV with the ending .csv.",
        ) from None


def _sheet_rows(values: list[list[object]], strict: bool) -> Iterator[list[str]]:
    return ([_as_typed(value) for value in row] for row in values)


def _as_typed(value: object) -> str:
    match value:
        case bool():
            return "true" if value else "false"
        case float():
            return f"{value:.15g}"  # the digits that a spreadsheet keeps
        case datetime() if value.time() == time():
            return str(value.date())
    return str(value)


def json_rows(path: Path) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Each line's number and object. A value that is not a string keeps its JSON spelling."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            try:
                entry = {name: _json_text(raw) for name, raw in _decode_object(line).items()}
            except (msgspec.DecodeError, RecursionError) as error:
                raise InputError(
                    f"this is not a JSON object ({error})",
                    where=f"{path}, row {number}",
                    fix="Each line must hold one whole object.",
                ) from None
            yield number, entry


def _json_text(raw: msgspec.Raw) -> str | None:
    spelling = bytes(raw)
    if spelling.startswith(b'"'):
        return msgspec.json.decode(spelling, type=str)
    return None if spelling == b"null" else spelling.decode()
