"""Simulated coders, who fill in a sheet of the demo from its text alone, with some mistakes."""

from pathlib import Path
from random import Random

from panoptes.core.codebook import Code, Codebook
from panoptes.simulator.answers.prose import read_decision
from panoptes.study.table_reader import read_table
from panoptes.study.tables import write_csv

_ERROR_RATE = 0.05


def can_code(response: str) -> bool:
    """Whether this is one of the simulator's answers to `ca_geo`."""
    return read_decision(response) is not None


def fill_in(sheet: Path, to: Path, codebook: Codebook, *, is_adjudicator: bool) -> None:
    """One coder always gives a text the same codes. An adjudicator makes no mistakes."""
    rows = []
    for row in read_table(sheet, ["blind_id", "response"]).rows:
        cells = _right_cells(row["response"])
        luck = Random(f"{sheet.stem}:{row['response']}")
        for code in codebook.codes:
            if code.name in cells and not is_adjudicator and luck.random() < _ERROR_RATE:
                cells[code.name] = _mistake(code, cells[code.name], luck)
        rows.append([row["blind_id"], *(cells.get(column, "") for column in codebook.columns)])
    write_csv(to, ["blind_id", *codebook.columns], rows)


def _right_cells(response: str) -> dict[str, str | int]:
    if (reading := read_decision(response)) is None:
        return {}
    return {
        "c1_action": reading.action,
        "c2_logic": reading.logic,
        "c2_anchor_quote": reading.anchor,
        "c3_escalation": reading.escalation,
    }


def _mistake(code: Code, right: str | int, luck: Random) -> str | int:
    if isinstance(right, int):
        return luck.choice([step for step in (right - 1, right + 1) if step in code.values])
    return luck.choice([value for value in code.values if value != right])
