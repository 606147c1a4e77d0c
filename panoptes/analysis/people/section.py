"""The report's section on people: a chart of the models' figures against theirs, and tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from panoptes.analysis.charts import ChartAxis, Dot, diagonal, styled_series
from panoptes.analysis.people.comparison import CodeComparison
from panoptes.analysis.people.distances import CORRELATION, GAP
from panoptes.analysis.people.verdicts import amount, describe
from panoptes.analysis.results import Results
from panoptes.analysis.svg import COLOURS, Drawing
from panoptes.analysis.tables import MAX_ROWS, PageTable, Row, Text
from panoptes.analysis.wording import UNKNOWN, change, level, number, span

MAX_PANELS = 12
_NAMES = {
    "total_variation": "Total variation, points",
    "jensen_shannon": "Jensen-Shannon",
    "wasserstein": "Wasserstein, steps",
    "mean_absolute_gap": "Mean gap",
    CORRELATION: "Correlation",
}


def _records(table: pd.DataFrame) -> Iterator[Any]:
    """Return a table's rows as named tuples, typed so that any column can be read."""
    return iter(table.itertuples())


def against_people(results: Results, compared: CodeComparison) -> Drawing | None:
    """Return a chart of each model's figures against people's, or None if there are none."""
    published, labels, points = compared.published, results.labels, compared.points
    points = points[points.model.isin(points.model.unique()[:MAX_PANELS])]
    if points.empty:
        return None
    scale, kinds = 1 if published.numeric else 100, _kinds(results, points)
    dots = [
        Dot(
            across=(scale * row.people, scale * row.people_low, scale * row.people_high),
            up=(scale * row.estimate, scale * row.low, scale * row.high),
            panel=row.model,
            series=kind,
        )
        for row, kind in zip(_records(points), kinds, strict=True)
    ]
    figures = np.array([(*dot.across, *dot.up) for dot in dots])
    low, high = np.nanmin(figures), np.nanmax(figures)
    spare = (high - low) * 0.05 or 1
    code, outcomes = labels.code(published.code), points.outcome.unique()
    what = f"{code}, mean" if published.numeric else f"{code}, %"
    if len(outcomes) == 1 and "=" in outcomes[0]:
        what = f"{code}, % {labels.outcome(outcomes[0])}"
    if published.is_effects:
        what = f"effects on {code}" + ("" if published.numeric else ", points")
    axis = ChartAxis(what, low - spare, high + spare, reference=0 if published.is_effects else None)
    whole = compared.distances[(compared.distances.factor == "")]
    notes = {
        row.model: f"r = {number(row.estimate)}"
        for row in _records(whole[whole.measure == CORRELATION].dropna(subset="estimate"))
    }
    return diagonal(dots, styled_series(kinds), axis, ("People", "Model"), notes)


def _kinds(results: Results, points: pd.DataFrame) -> list[str]:
    """Return the name of each point's series in the chart, or all "" if there is just one.

    Points are split by their effect's factor, their outcome or a factor's level: by the first of
    these that gives several series, but not too many to tell apart.
    """
    labels, cells = results.labels, [dict(cell) for cell in points.levels]
    ways = [list(map(labels.factor, points.factor)), list(map(labels.outcome, points.outcome))]
    layout = results.frame.by_item.layout
    for factor in (one for one in layout.factors if one.within and one.name not in cells[0]):
        rows = layout.factor(factor.within or "")  # as a scale describes its items
        pairs = np.unique([rows.codes, factor.codes], axis=1).T.tolist()
        described = {rows.levels[a]: factor.levels[b] for a, b in pairs if min(a, b) >= 0}
        for cell in (cell for cell in cells if cell.get(rows.name) in described):
            cell[factor.name] = described[cell[rows.name]]
    groups = [
        [labels.condition(name, cell[name]) if name in cell else "all" for cell in cells]
        for name in dict.fromkeys(name for cell in cells for name in cell)
    ]
    ways += groups
    return next((one for one in ways if 1 < len(set(one)) <= len(COLOURS) + 1), [""] * len(cells))


def distances_table(results: Results, compared: CodeComparison, *, by_level: bool) -> PageTable:
    """Return the page's table of each model's distances from people, overall or `by_level`."""
    table, labels = compared.distances, results.labels
    table = table[(table.factor != "") == by_level]
    measures = [name for name in _NAMES if name in set(table.measure)]
    found: dict[tuple[str, str], dict[str, Text]] = {}
    for row in _records(table):
        low, high, floor, estimate = (
            amount(compared, row.measure, one)
            for one in (row.low, row.high, row.floor, row.estimate)
        )
        cells = labels.condition(row.factor, row.level) if row.level else labels.factor(row.factor)
        aside = (
            f"{span(low, high)}; {'if equal' if row.measure == CORRELATION else 'floor'} {floor}"
        )
        found.setdefault((row.model, cells or "All"), {})[row.measure] = Text(estimate, aside)
    rows: list[Row] = [
        (*names, *(own.get(measure, UNKNOWN) for measure in measures))
        for names, own in found.items()
    ]
    names = dict(_NAMES)
    if not compared.published.numeric:
        names[GAP.name] = "Mean gap, points"
    return PageTable(("Model", "Cells", *(names[one] for one in measures)), rows[:MAX_ROWS], 2)


def points_table(results: Results, compared: CodeComparison) -> PageTable:
    """Return the page's table of each model's figures beside people's, the farthest first."""
    published, labels, points = compared.published, results.labels, compared.points
    show = change if published.is_effects else level

    def text(estimate: float, low: float, high: float, show: Any = show) -> Text:
        """Return a table cell with an estimate and its interval."""
        ends = span(show(low, published.numeric), show(high, published.numeric))
        return Text(show(estimate, published.numeric), "" if low == high else ends)

    rows: list[Row] = []
    for row in _records(points.iloc[np.argsort(-points.gap.abs().to_numpy(float))[:MAX_ROWS]]):
        where = describe(row.levels, (row.factor, row.level, row.baseline), labels)
        cells: list[str | Text] = [
            Text(where, labels.outcome(row.outcome) if "=" in row.outcome else ""),
            row.model,
            text(row.people, row.people_low, row.people_high),
            text(row.estimate, row.low, row.high),
            text(row.gap, row.gap_low, row.gap_high, change),
        ]
        if published.is_effects:
            cells += [row.sign or UNKNOWN, row.size or UNKNOWN]
        rows.append(cells)
    header = ["Model", "People", "The model", "Gap"]
    header = ["Effect", *header, "Sign", "Size"] if published.is_effects else ["Cell", *header]
    return PageTable(header, rows, 2)
