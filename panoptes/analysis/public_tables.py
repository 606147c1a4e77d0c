"""The tables of a published study: only the columns that it uses, written afresh."""

import csv
import json
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.core.specs import CellsSpec, FamilySpec, TableSpec
from panoptes.dataset.reference import (
    CONTRAST,
    FIGURES,
    factor_names,
    read_reference,
    reference_table,
)
from panoptes.dataset.snapshot import Snapshot
from panoptes.study.files import named_file, read_text
from panoptes.study.folder import Study
from panoptes.study.table_formats import WORKBOOKS, is_json, text_caveat
from panoptes.study.table_reader import read_table
from panoptes.study.tables import Row, Table, column_key
from panoptes.study.templates import TEXT_FILES

_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_NAME = re.compile(r"""["']([^"']*)["']|(\w+)""")
_PATH = re.compile(r"[\w -]+(\.[\w -]+)+")  # as `persona.weight` names a column in a spec
_EXPRESSIONS = ("when", "repeat", "update", "state")
_SHOWN_NUMBER = re.compile(r"(\D*)(\d[\d,]*)(?:\.(\d+))?(\D*)")


class Sheet(Struct):
    """One table as a family reads it, with the columns that it is known to use."""

    spec: CellsSpec
    table: Table
    kept: set[str]


def used_sheets(snapshot: Snapshot) -> dict[Path, list[Sheet]]:
    """Return, by file, the tables that the families read, and the reference if it is valid."""
    study, analysis = snapshot.study, snapshot.study.spec.analysis
    found: dict[Path, dict[str | None, Sheet]] = defaultdict(dict)
    in_study = set(_names_in(tomllib.loads(read_text(study.path))))
    in_study.add(column_key(analysis.weights or ""))
    if analysis.reference:
        with suppress(InputError):
            read_reference(snapshot)  # or leaving out a misspelt column would change its meaning
            table = reference_table(snapshot)
            kept = {"outcome", *CONTRAST, *FIGURES, *factor_names(snapshot)} & table.columns.keys()
            found[table.path][None] = Sheet(CellsSpec(file=analysis.reference), table, kept)
    for path, family in study.families():
        names = in_study | _names_of(study, path, family)
        for spec in filter(None, (*family.tables.values(), family.cells)):
            required = [*filter(None, [spec.id]), *spec.factors]
            for name in (spec.file,) if isinstance(spec.file, str) else spec.file:
                file = named_file(path.parent, name)
                table = read_table(file, required, sheet=spec.sheet, encoding=spec.encoding)
                are_all_factors = not (isinstance(spec, TableSpec) or spec.factors)
                used = {*names, *map(column_key, (*required, *(family.factors or ())))}
                kept = {key for key in table.columns if are_all_factors or key in used}
                found[file].setdefault(spec.sheet, Sheet(spec, table, kept)).kept.update(kept)
    return {file: list(sheets.values()) for file, sheets in found.items()}


def _names_of(study: Study, path: Path, family: FamilySpec) -> set[str]:
    """Return every name in a family's templates and expressions, but none from their prose."""
    texts = [read_text(file) for file in study.files_of(path, family) if file.suffix in TEXT_FILES]
    return set(_names_in([tomllib.loads(read_text(path)), *texts]))


def _names_in(value: object, *, is_code: bool = False) -> Iterator[str]:
    """Yield each name that a family's templates and expressions might read as a column."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key != "file":
                yield from _names_in(item, is_code=is_code or key in _EXPRESSIONS)
    elif isinstance(value, list):
        for item in value:
            yield from _names_in(item, is_code=is_code)
    elif isinstance(value, str):
        for code in [value] if is_code else _TAG.findall(value):
            yield from (column_key(quoted or bare) for quoted, bare in _NAME.findall(code))
        if _PATH.fullmatch(value):
            yield column_key(value.partition(".")[2])


def public_name(file: Path) -> str:
    """Return a table's file name in an export, where .xls and .ods files gain ".xlsx"."""
    is_other_workbook = file.suffix.lower() in (".xls", ".ods")
    return f"{file.name}.xlsx" if is_other_workbook else file.name


def write_sheets(sheets: list[Sheet], to: Path) -> None:
    """Write the kept columns afresh, so that no title, comment, sheet or author comes along."""
    to.parent.mkdir(parents=True, exist_ok=True)
    if to.suffix.lower() in WORKBOOKS:
        _write_workbook(sheets, to)
        return
    (sheet,) = sheets
    header = {key: name for key, name in sheet.table.columns.items() if key in sheet.kept}
    rows = [[row.cells[key] for key in header] for row in sheet.table.rows]
    with to.open("w", encoding=sheet.spec.encoding or "utf-8", newline="") as file:
        if is_json(to):
            objects = (dict(zip(header.values(), cells, strict=True)) for cells in rows)
            file.writelines(json.dumps(one) + "\n" for one in objects)
            return
        has_marks = any(text_caveat(cell) for cells in rows for cell in cells)  # such as "NA"
        csv.writer(
            file,
            delimiter="\t" if to.suffix.lower() == ".tsv" else ",",
            lineterminator="\n",
            quoting=csv.QUOTE_ALL if has_marks else csv.QUOTE_MINIMAL,
        ).writerows([list(header.values()), *rows])


def _write_workbook(sheets: list[Sheet], to: Path) -> None:
    """Write a workbook with only the kept columns, and their numbers formatted as before."""
    from xlsxwriter import Workbook

    with Workbook(to) as book:
        for sheet in sorted(sheets, key=lambda sheet: sheet.spec.sheet is not None):
            page = book.add_worksheet(sheet.spec.sheet)
            kept = [key for key in sheet.table.columns if key in sheet.kept]
            for column, key in enumerate(kept):
                page.write_string(0, column, sheet.table.columns[key])
                for number, row in enumerate(sheet.table.rows, 1):
                    if look := _number_format(row, key):
                        style = book.add_format({"num_format": look})
                        page.write_number(number, column, float(row.cells[key]), style)
                    else:
                        page.write_string(number, column, _text(row, key, sheet.spec))


def _text(row: Row, key: str, spec: CellsSpec) -> str:
    """Return a cell's text as the family's templates were given it."""
    caveat = row.caveat(key)
    return caveat.shown if caveat and caveat.shown and spec.numbers != "stored" else row.cells[key]


def _number_format(row: Row, key: str) -> str | None:
    """Return a format that shows a cell's number as its workbook did, if that was a plain one."""
    caveat = row.caveat(key)
    if not (caveat and (parts := _SHOWN_NUMBER.fullmatch(caveat.shown or ""))):
        return None
    before, whole, decimals, after = parts.groups("")
    digits = "#,##0" if "," in whole else "0" * len(whole)
    digits += "." + "0" * len(decimals) if decimals else ""
    after = after.replace("%", '"%"')  # outside the quotes, where it multiplies
    return ";".join([f'"{before}"{digits}"{after}"'] * 3)
