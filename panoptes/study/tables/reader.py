"""The one table reader: CSV, TSV, a workbook or JSON Lines, as people really save them.

Every cell is text, as it was typed. Columns go by `column_key`, so capitals and stray spaces in a
header do not matter. Rows keep the numbers that a spreadsheet shows beside them."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import multimode

from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.core.spelling import clipped, did_you_mean, listed
from panoptes.study.tables.formats import JSON_LINES, Grid, Sheet, grids, json_rows
from panoptes.study.text import MB, reading

MAX_BYTES = 2_000 * MB
_MAX_TITLE_ROWS = 50
_GAP = re.compile(r"[\s_-]+")


class MissingColumnError(InputError):
    def __init__(self, column: str, where: object, fix: str) -> None:
        super().__init__(f'there is no column "{column}"', where=where, fix=fix)
        self.column = column


class Row(Struct, frozen=True, gc=False):
    number: int
    cells: dict[str, str]  # by `column_key`; it has every column of the table

    def __getitem__(self, column: str) -> str:
        return self.cells[column] if column in self.cells else self.cells[column_key(column)]


class Table(Struct, frozen=True):
    path: Path
    columns: dict[str, str]  # each `column_key`, with its header as it was typed
    rows: list[Row]

    def __contains__(self, column: str) -> bool:
        return column_key(column) in self.columns

    def where(self, row: Row, column: str | None = None) -> str:
        """The place for an error: `items.csv, row 14, context`."""
        return f"{self.path}, row {row.number}" + (f", {column}" if column else "")

    def by_id(self, column: str) -> dict[str, Row]:
        """The rows by their text in `column`, which must be there and must not repeat."""
        found: dict[str, Row] = {}
        for row in self.rows:
            if not (name := row[column].strip()):
                raise InputError(
                    "the id is empty", where=self.where(row, column), fix="Give each row an id."
                )
            if (first := found.setdefault(name, row)) is not row:
                raise InputError(
                    f'the id "{clipped(name)}" is also in row {first.number}',
                    where=self.where(row, column),
                    fix="Give each row an id of its own.",
                )
        return found


def column_key(header: str) -> str:
    """` Scenario ID` and `scenario-id` are both `scenario_id`."""
    plain = unicodedata.normalize("NFKC", header).replace("\ufeff", "").replace("\u200b", "")
    return _GAP.sub("_", plain.strip().casefold())


def read_table(
    path: Path,
    required: Sequence[str] = (),
    *,
    optional: Sequence[str] | None = None,
    sheet: str | None = None,
) -> Table:
    """Read a table that has the `required` columns, by which its header is also found.

    Rows above the header and empty rows are skipped. Of a workbook, the first sheet with the
    required columns is read, unless `sheet` names another. Given the `optional` columns, any
    others are taken to be unrelated, and their names may repeat.
    """
    wanted = list(dict.fromkeys(map(column_key, required)))
    with reading(path, MAX_BYTES):
        if path.suffix.lower() in JSON_LINES:
            return _from_json(path, wanted)
        grid, number, header = _find_header(path, wanted, sheet)
        if optional is not None:
            header = _without_repeats(header, {*wanted, *map(column_key, optional)})
        columns = _columns(header, wanted, f"{path}, row {number}")
        keys = [column_key(name) for name in header]
        return Table(path, columns, list(_rows(path, grid, number, keys, wanted)))


def _find_header(path: Path, wanted: list[str], sheet: str | None) -> tuple[Grid, int, list[str]]:
    """Of the separators, take the one under which rows fit their header; of sheets, the first."""
    best: tuple[Grid, int, list[str]] | None = None
    best_score = (-1, 0)
    for grid in grids(path, sheet):
        if not (head := list(islice(_filled(grid, strict=False), _MAX_TITLE_ROWS))):
            continue
        at = _header_index([cells for _, cells in head], wanted)
        (number, header), body = head[at], [cells for _, cells in head[at:]]
        fitting = sum(len(cells) == len(header) > 1 for cells in body)
        score = (_found(header, wanted), 0 if isinstance(grid, Sheet) else fitting)
        if score > best_score:
            best, best_score = (grid.as_typed(body), number, header), score
        if isinstance(grid, Sheet) and score[0] == len(wanted):
            break
    if best is None:
        raise InputError("the table is empty", where=path, fix="It needs a header and rows.")
    return best


def _header_index(head: list[list[str]], wanted: list[str]) -> int:
    """The first row with the most wanted names that, unlike a title, is as wide as most rows."""
    widths = [max(n for n, cell in enumerate(cells) if cell.strip()) for cells in head]
    usual = max(multimode(widths))
    return max(range(len(head)), key=lambda n: (_found(head[n], wanted), widths[n] >= usual))


def _found(cells: list[str], wanted: list[str]) -> int:
    return len({column_key(cell[:200]) for cell in cells}.intersection(wanted))


def _filled(grid: Grid, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    rows = enumerate(grid.rows(strict=strict), 1)
    return ((number, cells) for number, cells in rows if any(map(str.strip, cells)))


def _without_repeats(header: list[str], used: set[str]) -> list[str]:
    keys = [column_key(name) for name in header]
    return [
        name if key in used or key not in keys[:index] else ""
        for index, (name, key) in enumerate(zip(header, keys, strict=True))
    ]


def _columns(header: Sequence[str], wanted: list[str], where: object) -> dict[str, str]:
    columns: dict[str, str] = {}
    for name in filter(str.strip, header):
        if (key := column_key(name)) in columns:
            raise InputError(
                f'two columns are named "{clipped(name.strip())}"',
                where=where,
                fix="Rename or delete one.",
            )
        columns[key] = name.strip()
    for key in wanted:
        if key not in columns:
            others = (name for name in columns if name not in wanted)
            fix = did_you_mean(key, others) or f"The columns are: {listed(columns.values())}."
            raise MissingColumnError(key, where, fix)
    return columns


def _rows(path: Path, grid: Grid, header: int, keys: list[str], wanted: list[str]) -> Iterator[Row]:
    least = max((keys.index(key) + 1 for key in wanted), default=0)
    for number, cells in _filled(grid):
        if number <= header:
            continue
        if len(cells) < least:
            missing = next(key for key in keys[len(cells) :] if key in wanted)
            raise InputError(
                f'the row ends before the column "{missing}"',
                where=f"{path}, row {number}",
                fix="Complete or delete the row. Text with a line break needs double quotes.",
            )
        if any(map(str.strip, cells[len(keys) :])):
            raise InputError(
                f"the row has {len(cells)} cells, and the header in row {header} has {len(keys)}",
                where=f"{path}, row {number}",
                fix="Put double quotes around text that holds the separator.",
            )
        cells += [""] * (len(keys) - len(cells))
        yield Row(number, {key: cell for key, cell in zip(keys, cells, strict=False) if key})


def _from_json(path: Path, wanted: list[str]) -> Table:
    columns: dict[str, str] = {}
    layouts: dict[tuple[str, ...], list[str]] = {}
    rows = []
    for number, entry in json_rows(path):
        if (names := tuple(entry)) not in layouts:
            columns |= _columns(names, wanted, f"{path}, row {number}")
            layouts[names] = [column_key(name) for name in names]
        cells = {}
        for key, value in zip(layouts[names], entry.values(), strict=True):
            if value is None and key in wanted:
                where = f"{path}, row {number}, {key}"
                raise InputError("this is null", where=where, fix="Fill it in, or delete the row.")
            cells[key] = value or ""
        rows.append(Row(number, cells))
    if not rows:
        raise InputError("the table is empty", where=path, fix="It needs an object on each line.")
    for row in rows:
        row.cells.update(dict.fromkeys(columns.keys() - row.cells.keys(), ""))
    return Table(path, columns, rows)
