"""Simulated coders, who fill in a sheet from its text alone and make some mistakes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from random import Random

from panoptes.core.codebook import Code, Codebook
from panoptes.study.tables.reader import read_table
from panoptes.study.tables.writer import write_csv

Truth = Callable[[str], Mapping[str, str | int] | None]  # a text's right cells, by column


def fill_in(sheet: Path, to: Path, codebook: Codebook, truth: Truth, error_rate: float) -> None:
    """A text always gets the same codes from one coder. One with no known truth stays uncoded."""
    rows = []
    for row in read_table(sheet, ["blind_id", "response"]).rows:
        cells = dict(truth(row["response"]) or {})
        luck = Random(f"{sheet.stem}:{row['response']}")
        for code in codebook.codes:
            if code.name in cells and luck.random() < error_rate:
                cells[code.name] = _slip(code, cells[code.name], luck)
        rows.append([row["blind_id"], *(cells.get(column, "") for column in codebook.columns)])
    write_csv(to, ["blind_id", *codebook.columns], rows)


def _slip(code: Code, right: str | int, luck: Random) -> str | int:
    if isinstance(right, int):
        return luck.choice([step for step in (right - 1, right + 1) if step in code.values])
    return luck.choice([value for value in code.values if value != right])
