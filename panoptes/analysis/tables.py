"""The page's tables, as text. The CSV files have the same figures in full."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import astuple

from panoptes.analysis.consistency import EPOCH
from panoptes.analysis.costs import Cost
from panoptes.analysis.layout import FEW_LEVELS, POOLED
from panoptes.analysis.marks import Marks
from panoptes.analysis.missing import KINDS
from panoptes.analysis.results import DISCOVERY_RATE, Results
from panoptes.analysis.wording import (
    UNKNOWN,
    change,
    level,
    number,
    p_value,
    percent,
    span,
)
from panoptes.core.spelling import usd

MAX_ROWS = 300
_MAX_MATRICES = 36
_SOURCES = {"human": "People only", "model": "Automatic coder only", "corrected": "Corrected"}
_STATISTICS = {"alpha": "Alpha", "kappa": "Kappa", "ac1": "AC1", "percent": "Agreed"}


class Cell(Struct, frozen=True):
    text: str
    aside: str = ""  # in smaller type, such as an interval
    style: str = ""  # "flag" or "strong"


Rows = Sequence[Sequence[str | Cell]]


class Table(Struct, frozen=True):
    """The first `left` columns name a row, and the others are figures."""

    header: Sequence[str]
    rows: Rows
    left: int = 1


class Matrix(Struct, frozen=True):
    code: str
    down: str
    across: str
    labels: list[str]
    counts: list[list[int]]
    largest: int


def _records(table: pd.DataFrame) -> Iterator[Any]:
    return iter(table.itertuples())


def effects_table(results: Results, marks: Marks) -> Table:
    effects, ordinal = results.leading(results.effects), marks.scale.ordinal
    own = effects[effects.code == marks.code.name].sort_values("p", kind="stable")
    if len(results.data.layout.model.levels) == 1:
        own = own[own.model == POOLED]
    rows = [
        (
            row.outcome.removeprefix(f"{marks.code.name}="),
            Cell(row.factor, f"{row.level} vs {row.baseline}"),
            row.model,
            Cell(
                change(row.estimate, ordinal),
                span(change(row.low, ordinal), change(row.high, ordinal)) + "*" * bool(row.note),
                "strong" if row.p_bh < DISCOVERY_RATE else "",
            ),
            *map(p_value, (row.p, row.p_bh, row.p_holm)),
        )
        for row in _records(own.dropna(subset="estimate").head(MAX_ROWS // 3))
    ]
    size = "Effect" if ordinal else "Effect, points"
    return Table(("Outcome", "Comparison", "Model", size, "p", "BH p", "Holm p"), rows, 3)


def rates_table(results: Results, marks: Marks) -> Table:
    """Each model's overall rates, with the sources of codes side by side."""
    rates, ordinal = results.rates, marks.scale.ordinal
    own = rates[(rates.code == marks.code.name) & (rates.factor == "")]
    cells = {
        (row.outcome, row.model, row.source): Cell(
            level(row.estimate, ordinal), span(level(row.low, ordinal), level(row.high, ordinal))
        )
        for row in _records(own)
    }
    sources = [source for source in _SOURCES if source in results.sources[marks.code.name]]
    models = results.data.layout.model.levels
    rows = [
        (
            outcome.removeprefix(f"{marks.code.name}="),
            model,
            *(cells.get((outcome, model, source), UNKNOWN) for source in sources),
        )
        for outcome in marks.scale.outcomes
        for model in ((POOLED, *models) if len(models) > 1 else models)
    ]
    return Table(("Outcome", "Model", *map(_SOURCES.__getitem__, sources)), rows[:MAX_ROWS], 2)


def agreement_table(results: Results) -> Table:
    def cell(row: Any) -> Cell:
        if pd.isna(row.value):
            return Cell("undefined")
        show = percent if row.statistic == "percent" else number
        return Cell(
            show(row.value), span(show(row.low), show(row.high)), "flag" if row.note else ""
        )

    rows: Rows = [
        (str(code), str(coders).replace("+", ", "), f"{own.n.max():,}", *map(cell, _records(own)))
        for (code, coders), own in results.agreement.groupby(["code", "coders"], sort=False)
    ]
    return Table(("Code", "Coders", "n", *_STATISTICS.values()), rows[:MAX_ROWS], 2)


def matrices(results: Results) -> list[Matrix]:
    order = {marks.code.name: list(map(str, marks.code.values)) for marks in results.data.measured}
    found = []
    for key, own in results.confusion.groupby(["code", "coder_a", "coder_b"], sort=False):
        code, down, across = map(str, key)
        counts = {(row.value_a, row.value_b): int(row.n) for row in _records(own)}
        used = {value for pair in counts for value in pair}
        labels = [value for value in order.get(code, ("no", "yes")) if value in used]
        if len(labels) <= FEW_LEVELS:
            grid = [[counts.get((a, b), 0) for b in labels] for a in labels]
            found.append(Matrix(code, down, across, labels, grid, max(counts.values())))
    return found[:_MAX_MATRICES]


def sensitivity_table(results: Results) -> Table:
    table = results.sensitivity
    kinds = {"order": " (option order)", "wording": " (wording)"}
    columns = table.drop_duplicates("varied").sort_values(
        "kind", key=lambda kind: ~kind.isin([EPOCH, *kinds]), kind="stable"
    )[:6]
    rows = []
    for (code, model), own in table.groupby(["code", "model"], sort=False):
        cells = {
            row.varied: Cell(percent(row.changed), span(percent(row.low), percent(row.high)))
            for row in _records(own)
        }
        rows.append((str(code), str(model), *(cells.get(one, UNKNOWN) for one in columns.varied)))
    header = [
        "Asked again" if row.kind == EPOCH else row.varied + kinds.get(row.kind, "")
        for row in _records(columns)
    ]
    return Table(("Code", "Model", *header), rows[:MAX_ROWS], 2)


def unsteady_table(results: Results) -> Table:
    table = results.consistency
    worst = table[table.agreement < 1].sort_values("agreement", kind="stable").head(15)
    rows = [
        (
            row.vignette_id,
            row.model,
            row.code,
            row.modal,
            f"{row.modal_share * row.n:.0f} of {row.n}",
        )
        for row in _records(worst)
    ]
    return Table(("Vignette", "Model", "Code", "Most frequent value", "Epochs"), rows, 4)


def missing_table(results: Results, *, by_condition: bool) -> Table:
    table = results.missing
    table = table[(table.factor != "") == by_condition]
    if by_condition:
        few = table.groupby("factor")["level"].transform("nunique") <= FEW_LEVELS
        table = table[few & (table.model != POOLED)]
    elif len(table) == 2:
        table = table[1:]
    rows = [
        (
            row.model,
            *([f"{row.factor} = {row.level}"] if by_condition else []),
            f"{row.responses:,}",
            *(
                Cell(f"{n:,}", style="strong" if n else "")
                for n in (getattr(row, k) for k in KINDS)
            ),
        )
        for row in _records(table.head(MAX_ROWS))
    ]
    names = ("Model", "Condition") if by_condition else ("Model",)
    return Table((*names, "Responses", *map(str.capitalize, KINDS)), rows, len(names))


def cost_table(results: Results) -> Table:
    def row(cost: Cost) -> Sequence[str | Cell]:
        tokens = (f"{n:,}" if n else UNKNOWN for n in (cost.input_tokens, cost.output_tokens))
        rest = f"and {cost.unpriced:,} of unknown price" if cost.unpriced else ""
        amount = Cell("unknown") if cost.unpriced == cost.calls else Cell(usd(cost.usd), rest)
        return [cost.name, cost.role, f"{cost.calls:,}", *tokens, amount]

    costs = results.costs
    sums = (sum(column) for column in zip(*(astuple(cost)[2:] for cost in costs), strict=True))
    total = [Cost("Total", "", *sums)] if len(costs) > 1 else []
    header = ("Model", "Role", "Calls", "Input tokens", "Output tokens", "Cost")
    return Table(header, [row(cost) for cost in (*costs, *total)], 2)
