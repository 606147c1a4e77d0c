"""Small studies, made as a user would: by import, sheets and load, or else written to the log."""

import csv
import itertools
from datetime import UTC, datetime

import pandas as pd
from msgspec import structs

from panoptes.api.coding import load_sheet, make_sheets
from panoptes.api.reports import tidy
from panoptes.api.studies import import_responses, init
from panoptes.core.calls import Usage
from panoptes.core.records import Failure, ResponseRecord
from panoptes.generation.plan import plan
from panoptes.study.files import append_lines
from panoptes.study.folder import open_study

NOW = datetime(2026, 3, 1, tzinfo=UTC)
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


def by(root, rule, name="choice"):
    """A coder who applies `rule` to each row of the tidy table."""
    rows = tidy(root).set_index("response_id")
    return lambda response: {name: rule(rows.loc[response])}


def yes_if(root, condition):
    return by(root, lambda row: "YES" if condition(row) else "NO")


def table_of(made, name):
    return pd.read_csv(made.page.with_name(f"{name}.csv"), keep_default_na=False, na_values=[""])


def logged(root, change=lambda name, call, turn: {}):
    """Answer the study's plan. `change` gives an answer's fields, or None for a failure."""
    study = open_study(root)
    records, failures = [], []
    for source in plan(study):
        for call in source.cells():
            common = {"vignette_id": call.vignette_id, "model": call.model.model}
            common |= {"run_id": "run", "run_at": NOW}
            for at, turn in enumerate(call.turns):
                common["response_id"] = turn.response_id
                if (fields := change(source.name, call, at)) is None:
                    why = {"outcome": "failed", "cause": "server", "message": "500"}
                    failures.append(Failure(failure_id=call.id, cell_id=call.id, **why, **common))
                    break
                record = ResponseRecord(
                    **common, family=call.family, epoch=call.epoch, turn=at, params=call.params,
                    prompt=turn.prompt, prompt_sha256="", response="Yes.", stop_reason="end",
                    origin="live", usage=Usage(10, 20),
                )  # fmt: skip
                records.append(structs.replace(record, **fields))
    study.logs.folder.mkdir(exist_ok=True)
    append_lines(study.logs.path("responses"), records)
    append_lines(study.logs.path("failures"), failures)
    return root


def example(tmp_path, name="ca_geo"):
    init(tmp_path / "study", name)
    return tmp_path / "study"
