"""The page's tables, as text. The CSV files have the same figures in full."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import astuple

from panoptes.analysis.data.codes import Judgements, uncodable_outcome
from panoptes.analysis.data.layout import FEW_LEVELS, POOLED
from panoptes.analysis.data.missing import KINDS
from panoptes.analysis.data.tidy import Cost
from panoptes.analysis.report.wording import (
    SCOPES,
    SOURCE_NAMES,
    UNKNOWN,
    change,
    level,
    number,
    p_value,
    percent,
    span,
)
from panoptes.analysis.stats.consistency import EPOCH
from panoptes.analysis.stats.effects import Kind
from panoptes.analysis.stats.intervals import headline_scope
from panoptes.analysis.stats.results import Results
from panoptes.core.spelling import usd

MAX_ROWS = 300
_MAX_MATRICES = 36
_MISSING = {"unrun": "Never run", "ended": "Ended early"}
_STATISTICS = {"alpha": "Alpha", "kappa": "Kappa", "ac1": "AC1", "percent": "Agreed"}


class Text(Struct, frozen=True):
    """What one place of a table holds."""

    text: str
    aside: str = ""  # in smaller type, such as an interval
    style: str = ""  # "flag" or "strong"


Rows = Sequence[Sequence[str | Text]]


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


def _leading(results: Results, judged: Judgements, *kinds: Kind) -> pd.DataFrame:
    rows = results.leading(*kinds)
    rows = rows[rows.code == judged.code.name]
    return rows[rows.model == POOLED] if len(results.data.layout.model.levels) == 1 else rows


def _value(row: Any) -> str:
    return str(row.outcome).removeprefix(f"{row.code}=")


def _level(results: Results, row: Any) -> Text:
    ends = (level(x, results.is_numeric(row.outcome)) for x in (row.estimate, row.low, row.high))
    return Text(next(ends), span(*ends))


def effects_table(results: Results, judged: Judgements) -> Table:
    """The comparisons that were counted, the declared ones and then the clearest first."""
    own = _leading(results, judged, "effect", "trend").dropna(subset="estimate")
    own = own[own.p_bh.notna() | own.se.isna()].sort_values("p", kind="stable")
    own = own.sort_values("primary", ascending=False, kind="stable").head(MAX_ROWS // 3)
    has_other = own.other_se.notna().any()
    rows: list[Sequence[str | Text]] = []
    for row in _records(own):
        figures = row.estimate, row.low, row.high, row.other_low, row.other_high
        size, *ends = (change(x, results.is_numeric(row.outcome)) for x in figures)
        compared = f"trend, {row.baseline} to {row.level}"
        compared = compared if row.kind == "trend" else f"{row.level} vs {row.baseline}"
        rows.append(
            (
                _value(row),
                Text(row.factor, compared + " (primary)" * row.primary),
                row.model,
                Text(size, span(*ends[:2]) + "*" * bool(row.note), "strong" * row.clear),
                *[Text("", span(*ends[2:]))] * int(has_other),
                *map(p_value, (row.p, row.p_bh, row.p_holm)),
            )
        )
    size = "Effect" if judged.scale.numeric else "Effect, points"
    other = SCOPES["grid" if headline_scope(results.data.layout) == "population" else "population"]
    header = size, *[f"For {other}"] * int(has_other), "p", "BH p", "Holm p"
    return Table(("Outcome", "Comparison", "Model", *header), rows, 3)


def interactions_table(results: Results, judged: Judgements) -> Table:
    tests = _leading(results, judged, "test").dropna(subset="p_bh")
    tests = tests[~(tests.mirrored & (tests.outcome != judged.scale.outcomes[0]))]
    rows = [
        (
            _value(row),
            f"{row.factor} \N{MULTIPLICATION SIGN} {row.by}{' (primary)' * row.primary}",
            row.model,
            Text(number(row.f), f"df {row.df1:.0f}, {row.df:.0f}", "strong" * row.clear),
            *map(p_value, (row.p, row.p_bh, row.p_holm)),
        )
        for row in _records(tests.sort_values("p", kind="stable").head(MAX_ROWS // 10))
    ]
    return Table(("Outcome", "Interaction", "Model", "F", "p", "BH p", "Holm p"), rows, 3)


def means_table(results: Results, judged: Judgements) -> Table:
    """The marginal means, with the models side by side where they fit."""
    layout, means = results.data.layout, _leading(results, judged, "mean")
    short = [factor.name for factor in layout.factors if factor.is_shown_by_level]
    means = means[(means.by == "") & means.factor.isin(short)]
    models = [POOLED, *(layout.model.levels if 1 < len(layout.model.levels) <= 3 else ())]
    found: dict[tuple[str, str], dict[str, Text]] = defaultdict(dict)
    for row in _records(means[means.model.isin(models)]):
        found[_value(row), f"{row.factor} = {row.level}"][row.model] = _level(results, row)
    order = list(dict.fromkeys(value for value, _ in found))
    rows = [
        (*names, *(found[names].get(model, UNKNOWN) for model in models))
        for names in sorted(found, key=lambda names: order.index(names[0]))
    ]
    return Table(("Outcome", "Condition", "All models", *models[1:]), rows[:MAX_ROWS], 2)


def rates_table(results: Results, judged: Judgements) -> Table:
    """Each model's overall rates, with the sources of codes side by side."""
    rates, name = results.rates, judged.code.name
    own = rates[(rates.code == name) & (rates.factor == "")]
    found = {(row.outcome, row.model, row.source): _level(results, row) for row in _records(own)}
    sources = [source for source in SOURCE_NAMES if source in set(own.source)]
    models = results.data.layout.model.levels
    rows = [
        (
            outcome.removeprefix(f"{name}="),
            model,
            *(found.get((outcome, model, source), UNKNOWN) for source in sources),
        )
        for outcome in (*judged.scale.outcomes, uncodable_outcome(name))
        if outcome in results.sources
        for model in ((POOLED, *models) if len(models) > 1 else models)
    ]
    return Table(("Outcome", "Model", *map(SOURCE_NAMES.__getitem__, sources)), rows[:MAX_ROWS], 2)


def agreement_table(results: Results) -> Table:
    def cell(row: Any) -> Text:
        if pd.isna(row.value):
            return Text("undefined")
        show = percent if row.statistic == "percent" else number
        return Text(
            show(row.value), span(show(row.low), show(row.high)), "flag" if row.note else ""
        )

    rows = []
    for (code, coders), own in results.agreement.groupby(["code", "coders"], sort=False):
        found = {row.statistic: cell(row) for row in _records(own)}
        names = str(code), str(coders).replace("+", ", "), f"{own.n.max():,}"
        rows.append((*names, *(found.get(statistic, UNKNOWN) for statistic in _STATISTICS)))
    return Table(("Code", "Coders", "n", *_STATISTICS.values()), rows[:MAX_ROWS], 2)


def matrices(results: Results) -> list[Matrix]:
    order = {
        judged.code.name: list(map(str, judged.code.values)) for judged in results.data.measured
    }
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
            row.varied: Text(percent(row.changed), span(percent(row.low), percent(row.high)))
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
                Text(f"{n:,}", style="strong" if n else "")
                for n in (getattr(row, k) for k in KINDS)
            ),
        )
        for row in _records(table.head(MAX_ROWS))
    ]
    names = ("Model", "Condition") if by_condition else ("Model",)
    return Table(
        (*names, "Responses", *(_MISSING.get(kind, kind.capitalize()) for kind in KINDS)),
        rows,
        len(names),
    )


def cost_table(results: Results) -> Table:
    def row(cost: Cost) -> Sequence[str | Text]:
        tokens = (f"{n:,}" if n else UNKNOWN for n in (cost.input_tokens, cost.output_tokens))
        rest = f"and {cost.unpriced:,} of unknown price" if cost.unpriced else ""
        amount = Text("unknown") if cost.unpriced == cost.calls else Text(usd(cost.usd), rest)
        return [cost.name, cost.role, f"{cost.calls:,}", *tokens, amount]

    costs = results.costs
    sums = (sum(column) for column in zip(*(astuple(cost)[2:] for cost in costs), strict=True))
    total = [Cost("Total", "", *sums)] if len(costs) > 1 else []
    header = ("Model", "Role", "Calls", "Input tokens", "Output tokens", "Cost")
    return Table(header, [row(cost) for cost in (*costs, *total)], 2)
