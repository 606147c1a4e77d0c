"""Tables in memory, the numbers in their cells, and writing a table as CSV."""

import csv
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.errors import InputError, Problem
from panoptes.core.text import clipped, counted
from panoptes.study.files import replacing

_GAP = re.compile(r"[\s_-]+")
_UNNAMED = re.compile(r"unnamed:_\d+(\.\d+)?|\.\.\.\d+")


@lru_cache(10_000)
def column_key(header: str) -> str:
    """Return a header's normal form: ` Scenario ID` and `scenario-id` both give `scenario_id`."""
    plain = unicodedata.normalize("NFKC", header).replace("\ufeff", "").replace("\u200b", "")
    return _GAP.sub("_", plain.strip().casefold())


def is_unnamed(key: str) -> bool:
    """Return whether pandas or readr made up this header, as they do for a saved row index."""
    return bool(_UNNAMED.fullmatch(key))


class Caveat(Struct, frozen=True):
    """A reason why a cell's text may not be what its author sees or means."""

    kind: Literal["missing", "maybe_missing", "error", "formatted", "escape", "object"]
    cause: str
    fix: str
    shown: str | None = None  # what a workbook shows for it, where that is plain


class Row(Struct, frozen=True, gc=False):
    """One row of a table, with the number that a spreadsheet shows beside it."""

    number: int
    cells: dict[str, str]  # by `column_key`; it has every column of the table
    caveats: dict[str, Caveat] | None = None

    def __getitem__(self, column: str) -> str:
        return self.cells[column] if column in self.cells else self.cells[column_key(column)]

    def caveat(self, key: str) -> Caveat | None:
        """Return the caveat of the cell in this column, if it has one."""
        return self.caveats.get(key) if self.caveats else None


class Table(Struct, frozen=True):
    """A table that has been read, with every cell as text."""

    path: Path
    columns: dict[str, str]  # each `column_key`, with its header as it was typed
    rows: list[Row]
    totals: tuple[int, ...] = ()  # the numbers of the rows of totals that were left out
    # The cells that a workbook merges into a row above, by row number and column. They are empty.
    merged: dict[tuple[int, str], Row] = {}

    def __contains__(self, column: str) -> bool:
        return column_key(column) in self.columns

    def where(self, row: Row, column: str | None = None) -> str:
        """Return a cell's place for an error message, such as `items.csv, row 14, context`."""
        place = f"{self.path}, row {row.number}" + (f", {column}" if column else "")
        if column and (top := self.merged.get((row.number, column_key(column)))):
            return f"{place} (merged into row {top.number}, which alone has the text: unmerge it)"
        return place

    def unmerged(self) -> "Table":
        """Return the table with each merged cell's text in every row that it spans."""
        rows = {row.number: replace(row, cells=dict(row.cells)) for row in self.rows}
        for (number, key), top in self.merged.items():
            if number in rows:
                rows[number].cells[key] = top.cells[key]
        return replace(self, rows=list(rows.values()), merged={})

    def by_id(self, column: str) -> dict[str, Row]:
        """Return the rows by their text in `column`.

        Raises `InputError` if one is empty or repeats.
        """
        found: dict[str, Row] = {}
        for row in self.rows:
            if not (name := row[column].strip()):
                where = self.where(row, column)
                raise InputError("the id is empty", where=where, fix="Give each row an id.")
            if (first := found.setdefault(name, row)) is not row:
                raise InputError(
                    f'the id "{clipped(name)}" is also in row {first.number}',
                    where=self.where(row, column),
                    fix="Give each row an id of its own.",
                )
        return found

    def totals_problems(self) -> Iterator[Problem]:
        """Yield a warning for each row of totals that was left out."""
        cause = "this looks like a row of totals, and is left out"
        fix = "Delete it; or, if it is data, move it up."
        for number in self.totals:
            yield Problem("totals", f"{self.path}, row {number}", cause, fix, "warning")

    def warnings(self, keys: Collection[str], rows: Iterable[Row] | None = None) -> Iterator[str]:
        """Yield a warning for each row of totals, and for each kind of caveat in these columns."""
        yield from map(str, self.totals_problems())
        found: dict[tuple[str, str], list[tuple[Row, Caveat]]] = {}
        for row in self.rows if rows is None else rows:
            for key, caveat in (row.caveats or {}).items():
                if key in keys and caveat.kind != "object":
                    found.setdefault((key, caveat.kind), []).append((row, caveat))
        for (key, _), ((row, caveat), *others) in found.items():
            more = f" (likewise in {counted(len(others), 'more row')})" if others else ""
            yield f"{self.where(row, key)}: {caveat.cause}{more}. {caveat.fix}"


_GROUPED = {  # a number whose thousands this mark may separate
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"),
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"),
}
_TWO_MARKS = re.compile(r"[.,].*[.,]")
_SIGN_OF_THOUSANDS = {  # a larger whole number, or the other mark before decimals
    ",": re.compile(r"[+-]?([1-9]\d+|\d*\.\d+)"),
    ".": re.compile(r"[+-]?([1-9]\d+|\d*,\d+)"),
}
_SMALL = re.compile(r"[+-]?\d(\.\d+)?")
_PERCENT = re.compile(r"(%|pp)$")
_TIDIED = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "'": None, "*": None})


def read_numbers(
    texts: Iterable[str], *, groups: bool = True, is_count: bool = False
) -> list[float]:
    """Return the number in each cell of one column, or NaN where it holds none.

    A percentage becomes a share. A point or a comma is a decimal one, unless another cell shows
    that it separates thousands, as `1,250.5` does. With `groups`, commas also do so wherever the
    whole column can be read that way, and in a column of counts wherever a cell can.
    """
    return list(map(_number, _without_thousands(texts, groups, is_count)))


def refuse_unclear_marks(
    texts: Sequence[str],
    where: Callable[[int], object],
    *,
    groups: bool = True,
    is_count: bool = False,
) -> None:
    """Raise `InputError` if `read_numbers` may take thousands for decimals, as in 500 and 1.250.

    That is so if three digits follow every point, and the column holds counts, or larger whole
    numbers, or decimal commas; and likewise for commas. `where` gives a cell's place by its index.
    """
    cells = _without_thousands(texts, groups, is_count)
    for mark, grouped in _GROUPED.items():
        marked = [cell for cell in cells if mark in cell.strip(".")]
        is_suspect = is_count or any(map(_SIGN_OF_THOUSANDS[mark].fullmatch, cells))
        if marked and is_suspect and all(map(grouped.fullmatch, marked)):
            cell = marked[0]
            raise InputError(
                f'"{cell}" may mean {cell.replace(mark, "")}, or {_number(cell):g}',
                where=where(cells.index(cell)),
                fix=f"Write thousands with no mark, or a decimal with one more digit: {cell}0.",
            )


def _without_thousands(texts: Iterable[str], groups: bool, is_count: bool) -> list[str]:
    """Return one column's cells without spaces, stars, or the marks that separate thousands."""
    cells = ["".join(text.split()).translate(_TIDIED) for text in texts]
    with_commas = [cell for cell in cells if "," in cell]
    groups &= all(map(_GROUPED[","].fullmatch, with_commas))
    groups &= not any(map(_SMALL.fullmatch, cells))
    for mark, grouped in _GROUPED.items():
        may_be = {cell for cell in cells if grouped.fullmatch(_PERCENT.sub("", cell))}
        if (mark == "," and (groups or is_count)) or any(map(_TWO_MARKS.search, may_be)):
            return [cell.replace(mark, "") if cell in may_be else cell for cell in cells]
    return cells


def is_percentage(text: str) -> bool:
    """Return whether a cell says that it is in percent, or in percentage points."""
    return _PERCENT.search(text.strip(" *")) is not None


def _number(cell: str) -> float:
    """Return the number in a cell that does not separate thousands, or NaN."""
    try:
        value = float(_PERCENT.sub("", cell).replace(",", "."))
    except ValueError:
        return math.nan
    if not math.isfinite(value):
        return math.nan
    return value / 100 if is_percentage(cell) else value


_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def inert(text: str) -> str:
    """Return `text`, behind an apostrophe if a spreadsheet would run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text) else text


def write_csv(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], *, bom: bool = False
) -> None:
    """Write a CSV file atomically.

    `None` and NaN are empty, and booleans are `true` and `false`.

    Excel needs the `bom` to read UTF-8, while some programs take it for part of the header.
    """
    encoding = "utf-8-sig" if bom else "utf-8"
    with replacing(path) as scratch, scratch.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(inert, header))
        writer.writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    """Return a value in the form in which it is written to a CSV file."""
    if isinstance(value, str):
        return inert(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    return None if isinstance(value, float) and value != value else value
