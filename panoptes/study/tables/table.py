"""A table that has been read: rows of text by column, and the caveats of their cells."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.core.spelling import clipped, counted
from panoptes.study.tables.formats import Caveat

_GAP = re.compile(r"[\s_-]+")
_UNNAMED = re.compile(r"unnamed:_\d+(\.\d+)?|\.\.\.\d+")


@lru_cache(10_000)
def column_key(header: str) -> str:
    """` Scenario ID` and `scenario-id` are both `scenario_id`."""
    plain = unicodedata.normalize("NFKC", header).replace("\ufeff", "").replace("\u200b", "")
    return _GAP.sub("_", plain.strip().casefold())


def is_unnamed(key: str) -> bool:
    """Whether pandas or readr made up this header, as they do for a saved row index."""
    return bool(_UNNAMED.fullmatch(key))


class Row(Struct, frozen=True, gc=False):
    number: int
    cells: dict[str, str]  # by `column_key`; it has every column of the table
    caveats: dict[str, Caveat] | None = None

    def __getitem__(self, column: str) -> str:
        return self.cells[column] if column in self.cells else self.cells[column_key(column)]

    def caveat(self, key: str) -> Caveat | None:
        return self.caveats.get(key) if self.caveats else None


class Table(Struct, frozen=True):
    path: Path
    columns: dict[str, str]  # each `column_key`, with its header as it was typed
    rows: list[Row]
    totals: tuple[int, ...] = ()  # the numbers of the rows of totals that were left out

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

    def warnings(self, keys: Collection[str], rows: Iterable[Row] | None = None) -> Iterator[str]:
        """One for each row of totals, and for each kind of caveat in each of these columns."""
        for number in self.totals:
            yield (
                f"{self.path}, row {number}: this looks like a row of totals, and is left out. "
                "Delete it; or, if it is data, move it up."
            )
        found: dict[tuple[str, str], list[tuple[Row, Caveat]]] = {}
        for row in self.rows if rows is None else rows:
            for key, caveat in (row.caveats or {}).items():
                if key in keys and caveat.kind != "object":
                    found.setdefault((key, caveat.kind), []).append((row, caveat))
        for (key, _), ((row, caveat), *others) in found.items():
            more = f" (likewise in {counted(len(others), 'more row')})" if others else ""
            yield f"{self.where(row, key)}: {caveat.cause}{more}. {caveat.fix}"
