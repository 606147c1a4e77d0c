"""The file formats that hold a table, each read as rows of text."""

import csv
import json
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from pathlib import Path

from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.core.spelling import choose_from

JSON_LINES = (".jsonl", ".ndjson")

_SEPARATORS = ",;\t|"
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_NOT_TABLES = (".json", ".parquet", ".numbers", ".pdf", ".docx", ".gz", ".zip")
_MAX_CELL_CHARACTERS = 50_000_000
_decode_as_typed = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None
).decode


class Delimited(Struct, frozen=True):
    """A text file, split at one separator."""

    path: Path
    separator: str
    spaced: bool = False

    def rows(self, *, strict: bool) -> Iterator[list[str]]:
        """Under the wrong separator quotes look broken, so only a `strict` read refuses that."""
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(
                file, delimiter=self.separator, skipinitialspace=self.spaced, strict=strict
            )
            number = 1
            try:
                for cells in reader:
                    yield cells
                    number += 1
            except csv.Error as error:
                if strict:
                    raise InputError(
                        f"the double quotes in this row do not pair up ({error})",
                        where=f"{self.path}, row {number}",
                        fix='Put quotes around the whole cell, and write each one inside it as "".',
                    ) from None

    def as_typed(self, rows: list[list[str]]) -> "Delimited":
        """A table typed by hand may have a space after each separator, in all its `rows`."""
        after = [*rows[0][1:], *(cell for cells in rows for cell in cells[1:2])]
        spaced = bool(after) and all(cell.startswith(" ") for cell in after)
        return Delimited(self.path, self.separator, spaced)


class Sheet(Struct, frozen=True):
    values: Sequence[Sequence[object]]

    def rows(self, *, strict: bool) -> Iterator[list[str]]:
        return ([_as_text(value) for value in row] for row in self.values)

    def as_typed(self, rows: list[list[str]]) -> "Sheet":
        return self


Grid = Delimited | Sheet


def grids(path: Path, sheet: str | None) -> Iterator[Grid]:
    suffix = path.suffix.lower()
    if suffix in _NOT_TABLES:
        fix = "Save it as CSV, TSV, xlsx or JSON Lines (.jsonl, an object on each line)."
        raise InputError(f"a {suffix} file is not read as a table", where=path, fix=fix)
    if suffix in _WORKBOOKS:
        return _sheets(path, sheet)
    if sheet is not None:
        raise InputError("only a workbook has sheets", where=path, fix="Leave out the sheet.")
    return (Delimited(path, separator) for separator in _SEPARATORS)


def _sheets(path: Path, sheet: str | None) -> Iterator[Grid]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                fix = choose_from(sheet, book.sheet_names)
                raise InputError(f'there is no sheet "{sheet}"', where=path, fix=fix)
            for name in [sheet] if sheet else book.sheet_names:
                yield Sheet(book.get_sheet_by_name(name).to_python(skip_empty_area=False))
    except CalamineError as error:
        raise InputError(
            f"this is not a workbook that can be read ({error})",
            where=path,
            fix="Save it again as xlsx with no password, or as CSV with the ending .csv.",
        ) from None


def _as_text(value: object) -> str:
    match value:
        case bool():
            return "true" if value else "false"
        case float():
            return f"{value:.15g}"  # the digits that a spreadsheet keeps
        case datetime() if value.time() == time():
            return str(value.date())
    return str(value)


def json_rows(path: Path) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Each line's number and object. Numbers keep their spelling, and `NaN` is a missing value."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            try:
                entry = _json_row(line)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"this is not a JSON object ({getattr(error, 'msg', error)})",
                    where=f"{path}, row {number}",
                    fix="Each line must hold one whole object.",
                ) from None
            yield number, entry


def _json_row(line: str) -> dict[str, str | None]:
    if not isinstance(entry := _decode_as_typed(line), dict):
        raise ValueError("it is a list or a lone value")
    nested = [name for name, value in entry.items() if not isinstance(value, str | None)]
    values = json.loads(line) if nested else {}
    entry |= {name: json.dumps(values[name], ensure_ascii=False) for name in nested}
    for name, text in entry.items():
        f"{name}{text}".encode()  # JSON can spell half of a character, which no log can hold
    return entry
