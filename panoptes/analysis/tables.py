"""The page's tables, as text. The CSV files have the same figures in full."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import astuple

from panoptes.analysis.choices.worths import WITHOUT_POSITION
from panoptes.analysis.dataset import Judgements, uncodable_outcome
from panoptes.analysis.diagnostics import EPOCH, KINDS
from panoptes.analysis.effects import Kind
from panoptes.analysis.intervals import headline_scope
from panoptes.analysis.layout import FEW_LEVELS, POOLED
from panoptes.analysis.results import Results
from panoptes.analysis.tidy import Cost
from panoptes.analysis.trust import corrected_effects
from panoptes.analysis.wording import (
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
from panoptes.core.text import usd

MAX_ROWS = 300
_MAX_WORTHS = 600
_MAX_EFFECTS = 40  # for each code, besides those that a finding quotes
_MAX_INTERACTIONS = 15
_MAX_CORRECTIONS = 10
_MAX_MATRICES = 36
_MISSING = {"unrun": "Never run", "ended": "Ended early"}
_STATISTICS = {"alpha": "Alpha", "kappa": "Kappa", "ac1": "AC1", "percent": "Agreed"}


class Text(Struct, frozen=True):
    """One cell of a table on the page, with any small print and emphasis."""

    text: str
    aside: str = ""  # in smaller type, such as an interval
    style: str = ""  # "flag" or "strong"


Row = Sequence[str | Text]


class PageTable(Struct, frozen=True):
    """A table on the page. Its first `left` columns name a row, and the others are figures."""

    header: Sequence[str]
    rows: Sequence[Row]
    left: int = 1


class ConfusionMatrix(Struct, frozen=True):
    """How often one coder gave each value of a code where another gave each."""

    code: str
    down: str
    across: str
    labels: list[str]
    counts: list[list[int]]
    largest: int


def rows_of(table: pd.DataFrame) -> Iterator[Any]:
    """Return a table's rows as named tuples, typed so that any column can be read."""
    return iter(table.itertuples())


def _estimates_of(results: Results, judged: Judgements, *kinds: Kind) -> pd.DataFrame:
    """Return one code's estimates of these kinds, from the source that its verdicts rest on."""
    rows = results.leading(*kinds)
    rows = rows[rows.code == judged.code.name]
    return rows[rows.model == POOLED] if len(results.data.layout.model.levels) == 1 else rows


def _code_heading(results: Results, code: str) -> str:
    """Return a code's label as a table shows it, with a capital."""
    return results.labels.heading(results.labels.code(code))


def _outcome_heading(results: Results, outcome: str) -> str:
    """Return an outcome's label as a table shows it, with a capital."""
    return results.labels.heading(results.labels.outcome(outcome))


def _comparison_text(results: Results, factor: str, level: str, baseline: str) -> Text:
    """Return a cell with a factor's label, and "level vs baseline" in small print."""
    labels = results.labels
    sides = (labels.level(factor, side) for side in (level, baseline))
    return Text(labels.heading(labels.factor(factor)), " vs ".join(sides))


def _change_text(results: Results, row: Any, *, strong: bool = False) -> Text:
    """Return a cell with a row's effect, and its interval in small print."""
    ends = (change(x, results.is_numeric(row.outcome)) for x in (row.estimate, row.low, row.high))
    return Text(next(ends), span(*ends), "strong" if strong else "")


def _clearest_rows(
    results: Results, rows: pd.DataFrame, keys: Sequence[str], most: int
) -> pd.DataFrame:
    """Return the rows that findings quote, and up to `most` with the smallest p-values.

    The rows of primary tests come first.
    """
    quoted = {tuple(getattr(finding, key) for key in keys) for finding in results.told}
    rows = rows.sort_values(["primary", "p"], ascending=[False, True], kind="stable")
    is_quoted = pd.MultiIndex.from_frame(rows[list(keys)]).isin(quoted)
    distinct = rows[~rows.repeat]
    # Twenty models make 190 pairs, which would crowd out every factor.
    spread = distinct.groupby("factor", sort=False).head(most // 3)
    return rows[is_quoted | rows.index.isin(spread.index[:most])]


def _level_text(results: Results, row: Any) -> Text:
    """Return a cell with a row's rate or mean, and its interval in small print."""
    ends = (level(x, results.is_numeric(row.outcome)) for x in (row.estimate, row.low, row.high))
    return Text(next(ends), span(*ends))


def effects_table(results: Results, judged: Judgements) -> PageTable:
    """Return the table of a code's clearest effects and trends."""
    own = _estimates_of(results, judged, "effect", "trend").dropna(subset="estimate")
    own = _clearest_rows(
        results, own, ("model", "outcome", "factor", "level", "baseline"), _MAX_EFFECTS
    )
    has_other = own.other_se.notna().any()
    rows: list[Row] = []
    for row in rows_of(own):
        compared = _comparison_text(results, row.factor, row.level, row.baseline)
        marks = {"(trend)": row.kind == "trend", "(primary)": row.primary, "*": row.note}
        aside = " ".join([compared.aside, *(mark for mark, applies in marks.items() if applies)])
        cells: list[str | Text] = [
            _outcome_heading(results, row.outcome),
            Text(compared.text, aside),
            row.model,
        ]
        cells.append(_change_text(results, row, strong=row.clear))
        if has_other:
            ends = (
                change(x, results.is_numeric(row.outcome)) for x in (row.other_low, row.other_high)
            )
            cells.append(Text("", span(*ends)))
        rows.append([*cells, p_value(row.p), p_value(row.p_holm)])
    header = [
        "Outcome",
        "Comparison",
        "Model",
        "Effect" if judged.scale.numeric else "Effect, points",
    ]
    if has_other:
        is_population = headline_scope(results.data.layout) == "population"
        header.append(f"For {SCOPES['grid' if is_population else 'population']}")
    return PageTable([*header, "p", "Adjusted p"], rows, 3)


def interactions_table(results: Results, judged: Judgements) -> PageTable:
    """Return the table of a code's clearest interactions: each one's test and clearest gap."""
    keys = ["model", "outcome", "factor", "by"]
    tests = _estimates_of(results, judged, "test").dropna(subset="p")
    tests = _clearest_rows(results, tests[tests.by != ""], keys, _MAX_INTERACTIONS)
    gaps = _estimates_of(results, judged, "interaction").sort_values("p", kind="stable")
    gaps = gaps.drop_duplicates(keys).merge(tests[keys])
    clearest = {tuple(getattr(gap, key) for key in keys): gap for gap in rows_of(gaps)}
    rows: list[Row] = []
    for test in rows_of(tests):
        if gap := clearest.get(tuple(getattr(test, key) for key in keys)):
            freedom = f"df {test.df1:.0f}, {test.df:.0f}"
            rows.append(
                (
                    _outcome_heading(results, test.outcome),
                    _comparison_text(results, gap.factor, gap.level, gap.baseline),
                    _comparison_text(results, gap.by, gap.by_level, gap.by_baseline),
                    test.model,
                    _change_text(results, gap, strong=test.clear),
                    Text(number(test.f), freedom),
                    *map(p_value, (test.p, test.p_holm)),
                )
            )
    gap_name = "Gap" if judged.scale.numeric else "Gap, points"
    return PageTable(
        ("Outcome", "Effect of", "By", "Model", gap_name, "F", "p", "Adjusted p"), rows, 4
    )


def corrections_table(results: Results) -> PageTable:
    """Return the table of the pooled effects that people's codes changed most."""
    rows = [
        (
            _outcome_heading(results, row.outcome),
            _comparison_text(results, row.factor, row.level, row.baseline),
            change(row.raw, results.is_numeric(row.outcome)),
            _change_text(results, row),
        )
        for row in rows_of(corrected_effects(results).head(_MAX_CORRECTIONS))
    ]
    return PageTable(
        ("Outcome", "Comparison", SOURCE_NAMES["model"], SOURCE_NAMES["corrected"]), rows, 2
    )


def means_table(results: Results, judged: Judgements) -> PageTable:
    """Return the table of a code's marginal means, with the models side by side if they fit."""
    layout, means = results.data.layout, _estimates_of(results, judged, "mean")
    short = [factor.name for factor in layout.factors if factor.is_shown_by_level]
    means = means[(means.by == "") & means.factor.isin(short)]
    models = [POOLED, *(layout.model.levels if 1 < len(layout.model.levels) <= 3 else ())]
    found: dict[tuple[str, str], dict[str, Text]] = defaultdict(dict)
    for row in rows_of(means[means.model.isin(models)]):
        names = (
            _outcome_heading(results, row.outcome),
            results.labels.condition(row.factor, row.level),
        )
        found[names][row.model] = _level_text(results, row)
    order = list(dict.fromkeys(value for value, _ in found))
    rows = [
        (*names, *(found[names].get(model, UNKNOWN) for model in models))
        for names in sorted(found, key=lambda names: order.index(names[0]))
    ]
    return PageTable(("Outcome", "Condition", "All models", *models[1:]), rows[:MAX_ROWS], 2)


def lists_table(results: Results, judged: Judgements) -> PageTable:
    """Return the table of a code's lowest, median and highest rate over each many-level factor."""
    lists = [factor.name for factor in results.data.layout.factors if not factor.is_shown_by_level]
    rates = results.rates.dropna(subset="estimate")
    # People check too few answers to correct each level.
    rates = rates[
        (rates.model == POOLED) & rates.factor.isin(lists) & (rates.source != "corrected")
    ]
    rates = rates[rates.outcome.isin(judged.scale.outcomes)]
    rows: list[Row] = []
    for _, own in rates.groupby(["outcome", "factor", "source"], sort=False):
        first, ends = own.iloc[0], own.estimate.quantile([0, 0.5, 1])
        names = _outcome_heading(results, first.outcome), results.labels.factor(first.factor)
        figures = (level(end, judged.scale.numeric) for end in ends)
        rows.append((*names, SOURCE_NAMES[first.source], f"{len(own):,}", *figures))
    header = "Outcome", "Factor", "Codes", "Levels", "Lowest", "Median", "Highest"
    return PageTable(header, rows[:MAX_ROWS], 3)


def rates_table(results: Results, judged: Judgements) -> PageTable:
    """Return the table of each model's overall rates, with the sources of codes side by side."""
    rates, name = results.rates, judged.code.name
    own = rates[(rates.code == name) & (rates.factor == "")]
    found = {
        (row.outcome, row.model, row.source): _level_text(results, row) for row in rows_of(own)
    }
    sources = [source for source in SOURCE_NAMES if source in set(own.source)]
    models = results.data.layout.model.levels
    rows = [
        (
            _outcome_heading(results, outcome),
            model,
            *(found.get((outcome, model, source), UNKNOWN) for source in sources),
        )
        for outcome in (*judged.scale.outcomes, uncodable_outcome(name))
        if outcome in results.sources
        for model in ((POOLED, *models) if len(models) > 1 else models)
    ]
    return PageTable(
        ("Outcome", "Model", *map(SOURCE_NAMES.__getitem__, sources)), rows[:MAX_ROWS], 2
    )


def agreement_table(results: Results) -> PageTable:
    """Return the table of agreement coefficients for each code and set of coders."""

    def cell(row: Any) -> Text:
        if pd.isna(row.value):
            return Text("undefined")
        show = percent if row.statistic == "percent" else number
        return Text(
            show(row.value), span(show(row.low), show(row.high)), "flag" if row.note else ""
        )

    rows = []
    for (code, coders), own in results.agreement.groupby(["code", "coders"], sort=False):
        found = {row.statistic: cell(row) for row in rows_of(own)}
        names = (
            _code_heading(results, str(code)),
            str(coders).replace("+", ", "),
            f"{own.n.max():,}",
        )
        rows.append((*names, *(found.get(statistic, UNKNOWN) for statistic in _STATISTICS)))
    return PageTable(("Code", "Coders", "n", *_STATISTICS.values()), rows[:MAX_ROWS], 2)


def confusion_matrices(results: Results) -> list[ConfusionMatrix]:
    """Return a confusion matrix for each pair of coders on each small code, up to a limit."""
    order = {
        judged.code.name: list(map(str, judged.code.values)) for judged in results.data.measured
    }
    found = []
    for key, own in results.confusion.groupby(["code", "coder_a", "coder_b"], sort=False):
        code, down, across = map(str, key)
        counts = {(row.value_a, row.value_b): int(row.n) for row in rows_of(own)}
        used = {value for pair in counts for value in pair}
        places = {value: place for place, value in enumerate(order.get(code, ()))}
        labels = sorted(used, key=lambda value: (places.get(value, len(places)), value))
        if len(labels) <= FEW_LEVELS:
            grid = [[counts.get((a, b), 0) for b in labels] for a in labels]
            found.append(
                ConfusionMatrix(
                    _code_heading(results, code), down, across, labels, grid, max(counts.values())
                )
            )
    return found[:_MAX_MATRICES]


def sensitivity_table(results: Results) -> PageTable:
    """Return the table of how often a code changed when one thing alone was varied."""
    table, labels = results.sensitivity, results.labels
    columns = table.drop_duplicates("varied").sort_values(
        "kind", key=lambda kind: ~kind.isin([EPOCH, "order", "wording"]), kind="stable"
    )[:6]
    rows = []
    for (code, model), own in table.groupby(["code", "model"], sort=False):
        cells = {
            row.varied: Text(percent(row.changed), span(percent(row.low), percent(row.high)))
            for row in rows_of(own)
        }
        names = _code_heading(results, str(code)), str(model)
        rows.append((*names, *(cells.get(one, UNKNOWN) for one in columns.varied)))
    header = [
        "Asked again" if varied == EPOCH else labels.heading(labels.factor(varied))
        for varied in columns.varied
    ]
    return PageTable(("Code", "Model", *header), rows[:MAX_ROWS], 2)


def inconsistent_table(results: Results) -> PageTable:
    """Return the table of the vignettes whose codes differed most between epochs."""
    table = results.consistency
    worst = table[table.agreement < 1].sort_values("agreement", kind="stable").head(15)
    rows = [
        (
            row.vignette_id,
            row.model,
            _code_heading(results, row.code),
            results.labels.outcome(f"{row.code}={row.modal}"),
            f"{row.modal_share * row.n:.0f} of {row.n}",
        )
        for row in rows_of(worst)
    ]
    return PageTable(("Vignette", "Model", "Code", "Most frequent value", "Epochs"), rows, 4)


def missing_table(results: Results, *, by_condition: bool) -> PageTable:
    """Return the table that counts missing and uncoded answers, by model or by condition too."""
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
            *([results.labels.condition(row.factor, row.level)] if by_condition else []),
            f"{row.responses:,}",
            *(
                Text(f"{n:,}", style="strong" if n else "")
                for n in (getattr(row, k) for k in KINDS)
            ),
        )
        for row in rows_of(table.head(MAX_ROWS))
    ]
    names = ("Model", "Condition") if by_condition else ("Model",)
    return PageTable(
        (*names, "Responses", *(_MISSING.get(kind, kind.capitalize()) for kind in KINDS)),
        rows,
        len(names),
    )


def cost_table(results: Results) -> PageTable:
    """Return the table of calls, tokens and dollars for each model and coder, with a total."""

    def row(cost: Cost) -> Row:
        tokens = (f"{n:,}" if n else UNKNOWN for n in (cost.input_tokens, cost.output_tokens))
        rest = f"and {cost.unpriced:,} of unknown price" if cost.unpriced else ""
        amount = Text("unknown") if cost.unpriced == cost.calls else Text(usd(cost.usd), rest)
        return [cost.name, cost.role, f"{cost.calls:,}", *tokens, amount]

    costs = results.costs
    sums = (sum(column) for column in zip(*(astuple(cost)[2:] for cost in costs), strict=True))
    total = [Cost("Total", "", *sums)] if len(costs) > 1 else []
    header = ("Model", "Role", "Calls", "Input tokens", "Output tokens", "Cost")
    return PageTable(header, [row(cost) for cost in (*costs, *total)], 2)


def worths_table(results: Results, code: str) -> PageTable:
    """Return the table of a choice's pooled worths and first places, each factor's best first."""
    labels, choices = results.labels, results.choices[code]
    worths = choices.worths[choices.worths.model == POOLED]
    means = results.leading("mean")
    means = means[(means.outcome == code) & (means.model == POOLED) & (means.by == "")]
    ends = means.set_index(["factor", "level"])[["low", "high"]].add_prefix("share_")
    is_ranking = results.code(code).ranking
    rows: list[Row] = []
    for name, own in worths.join(ends, on=["factor", "level"]).groupby("factor", sort=False):
        if name != choices.shown.position.name:
            own = own.sort_values(["worth", "first_share"], ascending=False, kind="stable")
        for row in rows_of(own):
            interval = span(number(row.low), number(row.high))
            cause = row.note.rpartition(": ")[2].removeprefix(WITHOUT_POSITION)
            shares = span(percent(row.share_low), percent(row.share_high))
            cells: list[str | Text] = [
                labels.heading(labels.factor(row.factor)),
                labels.level(row.factor, row.level),
                Text(number(row.worth), interval if row.se > 0 else cause),
                f"{row.shown:,}",
                Text(percent(row.first_share), shares),
                percent(row.chance),
                number(row.ratio_to_best),
            ]
            rows.append([*cells, number(row.mean_rank)] if is_ranking else cells)
    first = "Ranked first" if is_ranking else "Chosen"
    header = ["Factor", "Level", "Worth", "Shown", first, "Chance", "Ratio to the best"]
    return PageTable([*header, "Mean rank"] if is_ranking else header, rows[:_MAX_WORTHS], 2)
