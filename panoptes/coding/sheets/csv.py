"""A sheet as CSV."""

from collections.abc import Sequence
from pathlib import Path

from panoptes.coding.rounds import Round
from panoptes.coding.sheets.rows import BlankSheetRow, shown_cell, shown_columns
from panoptes.study.spreadsheet import write_csv


def write_sheet_csv(path: Path, round_: Round, rows: Sequence[BlankSheetRow]) -> None:
    shown, codebook = shown_columns(round_), round_.codebook
    header = [*shown, *codebook.columns, "codebook_version", "coder_notes"]
    blanks = [*[""] * len(codebook.columns), codebook.version, ""]
    lines = ([*(shown_cell(row, column) for column in shown), *blanks] for row in rows)
    write_csv(path, header, lines, bom=True)
