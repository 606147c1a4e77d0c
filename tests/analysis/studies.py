"""Small studies, made as a user would: by import, sheets and load."""

import csv
import itertools

import pandas as pd

from panoptes.api.coding import load_sheet, make_sheets
from panoptes.api.imports import import_responses

YES_OR_NO = 'version = "1"\ncodes.choice = { question = "Which?", values = ["YES", "NO"] }\n'


def crossed(**levels):
    """A row for each combination, each with a response of its own."""
    table = pd.DataFrame(itertools.product(*levels.values()), columns=list(levels))
    return table.assign(response=[f"Answer number {n}." for n in range(len(table))])


def imported(root, table, codebook=YES_OR_NO, settings="", **options):
    root.mkdir(exist_ok=True)
    if codebook:
        (root / "codebook.toml").write_text(codebook, encoding="utf-8")
        settings = f'codebook = "codebook.toml"\n{settings}'
    (root / "study.toml").write_text(settings, encoding="utf-8")
    table.to_csv(root / "responses.csv", index=False)
    factors = [name for name in table if name not in ("model", "epoch", "response")]
    import_responses(root, root / "responses.csv", **{"factors": factors} | options)
    return root


def fill(root, sheets, coders):
    """Each of `coders` maps a response's id to its cells, or to None to leave it uncoded."""
    ids = {row["blind_id"]: row["response_id"] for row in read(sheets.key)}
    for name, coder in coders.items():
        rows = [row | (coder(ids[row["blind_id"]]) or {}) for row in read(sheets.sheets[name])]
        pd.DataFrame(rows).to_csv(root / "filled.csv", index=False)
        load_sheet(root, root / "filled.csv", name)


def code(root, coders, **options):
    fill(root, make_sheets(root, list(coders), format="csv", **options), coders)


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
