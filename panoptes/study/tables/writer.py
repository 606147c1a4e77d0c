"""Writing CSV that a spreadsheet opens as text, and never runs."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from panoptes.study.logs.durable import replacing

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def inert(text: str) -> str:
    """`text`, behind an apostrophe if a spreadsheet would take it for a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def write_csv(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], *, bom: bool = False
) -> None:
    """Write a table whole. `None` and NaN are empty cells; booleans are `true` and `false`.

    Excel needs the `bom` to read UTF-8, while some programs take it for part of the header.
    """
    encoding = "utf-8-sig" if bom else "utf-8"
    with replacing(path) as scratch, scratch.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(inert, header))
        writer.writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, str):
        return inert(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    return None if isinstance(value, float) and value != value else value
