"""Which figures a report has, and what goes into each."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct

from panoptes.analysis.agreement import FLOOR
from panoptes.analysis.charts import (
    ChartAxis,
    HeatMap,
    LinePanel,
    Mark,
    Series,
    forest,
    heat_map,
    lines,
    styled_series,
)
from panoptes.analysis.choices.worths import NEVER_LOST, NEVER_WON
from panoptes.analysis.dataset import Judgements
from panoptes.analysis.evidence import ALPHA
from panoptes.analysis.groups import Floats, Ints, combine, firsts, summing
from panoptes.analysis.layout import POOLED, FactorColumn, Layout
from panoptes.analysis.people.section import against_people
from panoptes.analysis.results import Results
from panoptes.analysis.scale_section import profile, scored_codes
from panoptes.analysis.svg import COLOURS, INK, PAGE_WIDTH, VERMILION, Drawing
from panoptes.analysis.tables import rows_of
from panoptes.analysis.wording import SOURCE_NAMES, UNKNOWN, coming_first

KINDS = (
    "amces",
    "shares",
    "worths",
    "effects",
    "models",
    "interactions",
    "trends",
    "rates",
    "corrected",
    "agreement",
    "people",
    "scales",
)
MAX_MODELS = 24  # in a heat map
_MAX_CODES = 12  # the tables and the CSV files have the others too
_MAX_OUTCOMES = 9
_MAX_ROWS = 36
_MAX_PAIRED_LEVELS = 3  # of a factor with more, only the comparisons with its first are drawn
_MAX_PANELS = 4
_MAX_GRID_FACTORS = 4
_MAX_CHOICE_ROWS = 60
_MAX_MARKS = 160  # with more, the models are not drawn one by one
_ALL = "All models"
_ASIDES = {NEVER_LOST: " (never lost)", NEVER_WON: " (never won)"}
_STATISTICS = {"alpha": "Krippendorff's alpha", "kappa": "Kappa", "ac1": "Gwet's AC1"}


class Figure(Struct, frozen=True):
    """A figure of a report, as SVG, with the name of its file."""

    file: str
    svg: bytes
    width: float  # as a share of the page


Figures = dict[tuple[str, str], Figure]  # by kind and code


def draw(results: Results, *, simulated: bool) -> Figures:
    """Return every figure of a report that has data, each marked if the data is `simulated`."""
    figures, stems = {}, set()
    for kind, code, drawing in _drawings(results):
        if drawing is None:
            continue
        if simulated:  # a figure travels without its page
            drawing.height += 10
            drawing.text(6, drawing.height - 7, "Simulated data", colour=VERMILION)
        stem = "-".join(filter(None, (kind, re.sub(r"\W+", "_", code)[:60])))
        while stem.casefold() in stems:
            stem += "_"
        stems.add(stem.casefold())
        figures[kind, code] = Figure(f"{stem}.svg", drawing.svg(), drawing.width / PAGE_WIDTH)
    return figures


def _drawings(results: Results) -> Iterator[tuple[str, str, Drawing | None]]:
    """Yield the kind, the code and the drawing of each figure, or None for one with no data."""
    for judged in results.coded[:_MAX_CODES]:
        name, figures = judged.code.name, _CodeFigures(results, judged)
        yield "effects", name, figures.effects()
        yield "models", name, figures.models()
        yield "interactions", name, figures.interactions()
        yield "trends", name, figures.trends()
        yield "rates", name, figures.rates()
        yield "corrected", name, figures.sources()
    for judged in (one for one in results.measured if one.code.name in results.choices):
        name, choices = judged.code.name, _ChoiceFigures(results, judged.code.name)
        yield "amces", name, choices.amces()
        yield "shares", name, choices.shares()
        yield "worths", name, choices.worths()
        yield "interactions", name, _CodeFigures(results, judged).interactions()
    for name in scored_codes(results):
        yield "scales", name, profile(results, name)
    for compared in results.people.codes[:_MAX_CODES]:
        yield "people", compared.published.code, against_people(results, compared)
    yield "agreement", "", _agreement_figure(results)


class _CodeFigures:
    """The figures of one code. Each method returns None if it has nothing to draw."""

    def __init__(self, results: Results, judged: Judgements) -> None:
        self.results, self.judged, self.labels = results, judged, results.labels
        self.layout = results.frame.layout if results.frame.items else results.data.layout
        self.numeric = judged.scale.numeric
        self.name = results.labels.code(judged.code.name)
        self.outcomes = _frequent_outcomes(judged)
        table = results.estimates
        self.estimates = table[table.outcome.isin(self.outcomes)]
        self.leading = self.estimates[self.estimates.leading]

    def effects(self) -> Drawing | None:
        """Draw a forest plot of the code's effects, pooled and, if they are few, by model."""
        models = self.layout.model.levels
        each = models if 1 < len(models) <= len(COLOURS) else ()
        rows = self.leading[self.leading.model.isin([POOLED, *each])]
        series = [Series(_ALL, INK, "D"), *styled_series(each)]
        return self._forest(rows.assign(series=rows.model.replace(POOLED, _ALL)), series)

    def models(self) -> Drawing | None:
        """Draw each factor's clearest effect with a row for each model, if models are many."""
        labels, marks = self.labels, []
        effects = self.leading[(self.leading.kind == "effect") & (self.leading.factor != "model")]
        if not len(COLOURS) < len(self.layout.model.levels) <= _MAX_ROWS:
            return None
        keys = ["outcome", "factor", "level", "baseline"]
        clearest = effects.dropna(subset="p").sort_values("p").drop_duplicates("factor")
        for row in rows_of(clearest[keys].head(_MAX_PANELS).merge(effects)):
            sides = labels.condition(row.factor, row.level), labels.level(row.factor, row.baseline)
            panel = f"{labels.heading(labels.outcome(row.outcome))}: {' vs '.join(sides)}"
            name = _ALL if row.model == POOLED else row.model
            marks.append(self._mark(row, name, "", panel=panel, solid=row.clear))
        return forest(marks, styled_series([""]), self._change_axis(marks)) if marks else None

    def sources(self) -> Drawing | None:
        """Draw each pooled comparison by people's codes, by the coder's, and corrected."""
        if "corrected" not in self.results.sources_of(self.judged):
            return None
        rows = self.estimates[self.estimates.model == POOLED]
        *uncorrected, corrected = SOURCE_NAMES.values()
        series = [*styled_series(uncorrected), Series(corrected, INK, "D")]
        rows = rows.assign(series=rows.source.map(SOURCE_NAMES), clear=rows.p_holm < ALPHA)
        return self._forest(rows, series)

    def _forest(self, rows: pd.DataFrame, series: Sequence[Series]) -> Drawing | None:
        """Draw the effects among `rows` as a forest plot, with a panel for each outcome."""
        effects, labels = self._effects_that_fit(rows[rows.kind == "effect"]), self.labels
        if effects.estimate.isna().all():
            return None
        marks = []
        for row in rows_of(effects):
            sides = (labels.level(row.factor, side) for side in (row.level, row.baseline))
            panel, group = labels.outcome(row.outcome), labels.factor(row.factor)
            place = {"panel": labels.heading(panel), "group": labels.heading(group)}
            marks.append(self._mark(row, " vs ".join(sides), row.series, solid=row.clear, **place))
        return forest(marks, series, self._change_axis(marks))

    def _change_axis(self, marks: Sequence[Mark]) -> ChartAxis:
        """Return an axis that is centred on no effect and holds all the marks."""
        figures = np.array([(mark.low, mark.estimate, mark.high) for mark in marks])
        reach = (np.abs(figures[np.isfinite(figures)]).max(initial=0) or 1) * 1.06
        change = "the mean" if self.numeric else "the rate, in percentage points"
        return ChartAxis(f"Effects on {self.name}: change in {change}", -reach, reach, reference=0)

    def _mark(self, row: Any, name: str, series: str, **place: Any) -> Mark:
        """Return a row's estimate and interval as a chart's mark, in percent for a rate."""
        scale = 1 if self.numeric else 100
        estimate, low, high = (scale * value for value in (row.estimate, row.low, row.high))
        return Mark(estimate=estimate, low=low, high=high, row=name, series=series, **place)

    def _effects_that_fit(self, effects: pd.DataFrame) -> pd.DataFrame:
        """Return the effects of as many factors as fit a page, chosen by smallest p-value.

        They are in the factors' declared order.
        """
        shown = [factor for factor in self.layout.factors if factor.is_shown_by_level]
        parts = []
        for factor in (*shown, self.layout.model):
            own = effects[effects.factor == factor.name]
            if len(factor.levels) > _MAX_PAIRED_LEVELS and len(own):
                own = own[own.baseline == own.baseline.iloc[0]]
            parts.append(own)
        effects = pd.concat(parts)
        sizes = effects.drop_duplicates(["factor", "level", "baseline"]).factor.value_counts()
        clearest = effects.groupby("factor").p.min().sort_values().index
        return effects[effects.factor.isin(clearest[sizes[clearest].cumsum() <= _MAX_ROWS])]

    def interactions(self) -> Drawing | None:
        """Draw the means behind the clear or declared interactions, or else the strongest."""
        pooled, panels = self.leading[self.leading.model == POOLED], []
        tests = pooled[(pooled.kind == "test") & (pooled.by != "")]
        for test in rows_of(self._tests_to_draw(tests)):
            means = pooled[(pooled.kind == "mean") & (pooled.outcome == test.outcome)]
            means = means[(means.factor == test.factor) & (means.by == test.by)]
            along, by = test.factor, test.by
            if means.by_level.nunique() > len(COLOURS):
                means = means.assign(level=means.by_level, by_level=means.level)
                along, by = by, along
            means = means[means.by_level.isin(means.by_level.unique()[: len(COLOURS)])]
            names = [self.labels.condition(by, level) for level in means.by_level]
            panels.append(self._line_panel(test.outcome, along, means.assign(series=names)))
        return _line_chart(panels)

    def trends(self) -> Drawing | None:
        """Draw the means along each numeric factor with a clear or declared trend."""
        models = self.layout.model.levels
        rows, panels = self.leading, []
        means = rows[(rows.kind == "mean") & (rows.by == "")]
        means = means[means.model.isin(models if len(models) <= len(COLOURS) else [POOLED])]
        trends = self._tests_to_draw(rows[rows.kind == "trend"])
        for trend in rows_of(trends.drop_duplicates(["outcome", "factor"])):
            own = means[(means.outcome == trend.outcome) & (means.factor == trend.factor)]
            own = own.assign(series=own.model)
            panels.append(self._line_panel(trend.outcome, trend.factor, own, by_size=True))
        return _line_chart(panels)

    def _tests_to_draw(self, tests: pd.DataFrame) -> pd.DataFrame:
        """Return the primary or significant tests or, with none, the one of smallest p-value.

        Each factor's strongest test comes before any factor's second.
        """
        if self.judged.scale.mirrored:
            tests = tests[tests.outcome.isin(self.outcomes[:1])]
        tests = tests.dropna(subset="p").sort_values(["primary", "p"], ascending=[False, True])
        chosen = tests[tests.clear | tests.primary]
        repeats = chosen.duplicated(["factor", "by"]).to_numpy()
        return chosen.iloc[np.argsort(repeats, kind="stable")] if len(chosen) else tests.head(1)

    def _line_panel(
        self, outcome: str, along: str, means: pd.DataFrame, *, by_size: bool = False
    ) -> LinePanel:
        """Return a panel of lines through an outcome's means at the levels of `along`."""
        names = {level: self.labels.level(along, level) for level in means.level}
        title = f"{'Mean' if self.numeric else 'Rate of'} {self.labels.outcome(outcome)}"
        if self.judged.code.order:
            title = f"Chance of being {coming_first(self.judged.code)}"
        return LinePanel(
            title=title,
            along=self.labels.heading(self.labels.factor(along)),
            marks=[self._mark(row, names[row.level], row.series) for row in rows_of(means)],
            unit="" if self.numeric else "%",
            numbers={name: float(level) for level, name in names.items()} if by_size else None,
        )

    def rates(self) -> Drawing | None:
        """Draw a heat map of the final codes in each condition, for each model."""
        judged, labels = self.judged, self.labels
        # A questionnaire has its profile instead.
        factors = [] if self.results.frame.items else grid_factors(self.results, judged)
        if not factors or not self.outcomes or (judged.final < 0).all():
            return None
        conditions = combine([factor.codes for factor in factors])
        stub = []
        for factor in factors:
            levels = [*(labels.level(factor.name, level) for level in factor.levels), UNKNOWN]
            rows = [levels[code] for code in factor.codes[firsts(conditions)]]
            stub.append((labels.heading(labels.factor(factor.name)), rows))
        models = self.layout.model.levels[:MAX_MODELS]
        means = _cell_means(judged, self.layout, conditions)[: len(models)]
        means = means[:, :, [judged.scale.outcomes.index(outcome) for outcome in self.outcomes]]
        if not self.numeric:
            grids = dict(zip(models, (100 * means).tolist(), strict=True))
            columns = list(map(labels.outcome, self.outcomes))
            scale = ChartAxis(f"{labels.heading(self.name)}, % of coded responses", 0, 100)
            return heat_map(HeatMap(grids=grids, stub=stub, columns=columns, scale=scale, digits=0))
        low, high = judged.scale.bounds
        if not np.isfinite(high - low):
            known = means[np.isfinite(means)]
            low, high = (known.min(), known.max()) if len(known) else (0, 1)
        scale = ChartAxis(f"Mean {self.name}", low, high if high > low else low + max(abs(low), 1))
        digits = 1 if high - low > 2 else 2
        if high - low > 200:
            digits = 0
        grids = {"": means[:, :, 0].T.tolist()}
        return heat_map(HeatMap(grids=grids, stub=stub, columns=models, scale=scale, digits=digits))


def _line_chart(panels: Sequence[LinePanel]) -> Drawing | None:
    """Draw the first few panels that have marks as one chart, or return None if none has."""
    drawn = [panel for panel in panels if panel.marks][:_MAX_PANELS]
    return lines(drawn) if drawn else None


def _frequent_outcomes(judged: Judgements) -> list[str]:
    """Return the most frequent of the outcomes that occurred, in the codebook's order."""
    if judged.scale.numeric or judged.code.order:
        return [judged.code.name]
    given = np.hstack([indices[indices >= 0] for indices in (judged.final, judged.machine)])
    every_value = judged.outcomes(np.arange(len(judged.values)))
    counts = np.bincount(given, minlength=len(judged.values)) @ every_value
    frequent = np.argsort(-counts, kind="stable")[:_MAX_OUTCOMES]
    return [judged.scale.outcomes[index] for index in sorted(frequent) if counts[index]]


def grid_factors(results: Results, judged: Judgements) -> list[FactorColumn]:
    """Return the factors for a heat map's rows: as many as fit, chosen by smallest p-value.

    They are in their declared order.
    """
    effects = results.leading("effect")
    own = effects[(effects.code == judged.code.name) & (effects.model == POOLED)]
    clearest = own.groupby("factor").p.min().fillna(1)
    factors = [factor for factor in results.data.layout.factors if factor.is_shown_by_level]
    chosen: dict[str, Ints] = {}
    for factor in sorted(factors, key=lambda factor: clearest.get(factor.name, 1)):
        fits = combine([*chosen.values(), factor.codes]).max() < _MAX_ROWS
        if fits and len(chosen) < _MAX_GRID_FACTORS:
            chosen[factor.name] = factor.codes
    return [factor for factor in factors if factor.name in chosen]


def _cell_means(judged: Judgements, layout: Layout, conditions: Ints) -> Floats:
    """Return the final codes' means by model, condition and outcome; NaN where there are none."""
    rows, size = np.flatnonzero(judged.final >= 0), int(conditions.max()) + 1
    model, weights = layout.model, None if layout.weights is None else layout.weights[rows]
    total = summing(model.codes[rows] * size + conditions[rows], weights, len(model.levels) * size)
    with np.errstate(invalid="ignore"):
        means: Floats = total @ judged.outcomes(judged.final[rows]) / total.sum(axis=1)[:, None]
    return means.reshape(len(model.levels), size, -1)


def _agreement_figure(results: Results) -> Drawing | None:
    """Draw a forest plot of the coders' agreement on each code, or return None if it has none."""
    table = results.agreement
    table = table[(table.between != "two people") & table.statistic.isin(_STATISTICS)]
    table = table[table.code.isin(table.code.unique()[:_MAX_ROWS])]
    table = table[table.coders.isin(table.coders.unique()[: len(COLOURS)])]
    if table.empty:
        return None
    marks = [
        Mark(
            estimate=row.value,
            low=row.low,
            high=row.high,
            row=results.labels.heading(results.labels.code(row.code)),
            series=row.coders.replace("+", " and "),
            panel=_STATISTICS[row.statistic],
        )
        for row in rows_of(table)
    ]
    lowest = min(0.4, table[["low", "value"]].min().fillna(1).min()) - 0.04
    axis = ChartAxis(f"Agreement (the line is at {FLOOR})", lowest, 1.03, reference=FLOOR)
    return forest(marks, styled_series(mark.series for mark in marks), axis)


class _ChoiceFigures:
    """The figures of one choice among options. Each method returns None if it has no data."""

    def __init__(self, results: Results, code: str) -> None:
        self._labels, self._choices = results.labels, results.choices[code]
        self._first = coming_first(results.code(code))
        rows = results.leading("effect", "mean")
        self._rows = rows[(rows.outcome == code) & (rows.by == "")]
        self._models = self._choices.shown.layout.model.levels
        short = [factor for factor in self._choices.shown.own if factor.is_shown_by_level]
        sizes = np.cumsum([len(factor.levels) for factor in short])
        self._short = [f for f, size in zip(short, sizes, strict=True) if size <= _MAX_CHOICE_ROWS]

    def amces(self) -> Drawing | None:
        """Draw each attribute's effects on being chosen (AMCEs), with its baseline at 0."""
        effects, parts = self._rows[self._rows.kind == "effect"], []
        for factor in self._short:
            own = effects[effects.factor == factor.name].drop_duplicates(["model", "level"])
            bases = own[(own.model == POOLED) & ~own.baseline.isin(own.level)]
            bases = bases.drop_duplicates("baseline")
            zeros = {"estimate": 0.0, "low": np.nan, "high": np.nan, "clear": False}
            own = pd.concat([bases.assign(level=bases.baseline, aside=" (baseline)", **zeros), own])
            places = {level: place for place, level in enumerate(factor.levels)}
            parts.append(own.iloc[np.lexsort((own.level.map(places), own.baseline.map(places)))])
        title = f"Change in the chance of being {self._first}, in percentage points"
        return self._forest(parts, title, 0, scale=100)

    def shares(self) -> Drawing | None:
        """Draw how often an option with each level was chosen or ranked first."""
        means, worths = self._rows[self._rows.kind == "mean"], self._choices.worths
        parts = [means[means.factor == factor.name].assign(clear=True) for factor in self._short]
        chance = 100 * worths.chance[worths.model == POOLED]
        line = float(chance.mean()) if chance.max() - chance.min() < 0.5 else None
        title = f"% of showings {self._first}{'' if line is None else ' (the line is chance)'}"
        return self._forest(parts, title, line, scale=100)

    def worths(self) -> Drawing | None:
        """Draw each level's worth from best to worst, or the two ends of a long list."""
        table, room, parts = self._choices.worths, _MAX_CHOICE_ROWS, list[pd.DataFrame]()
        table = table.assign(estimate=table.worth, clear=True, aside=table.note.map(_ASIDES))
        for factor in sorted(self._choices.shown.drawn, key=lambda factor: -len(factor.levels)):
            if len(factor.levels) <= room or not parts:
                parts.append(_ranked_worths(table, factor, room))
                room -= len(factor.levels)
        return self._forest(parts, "Worth, in log-odds against the average", 0, scale=1)

    def _forest(
        self, parts: Sequence[pd.DataFrame], title: str, line: float | None, scale: float
    ) -> Drawing | None:
        """Draw these rows as a forest plot, times `scale`, with a reference at `line`."""
        rows = pd.concat(parts) if parts else pd.DataFrame(columns=["estimate", "low"])
        if rows.low.isna().all():
            return None
        has_room = 1 < len(self._models) <= len(COLOURS) and len(rows) <= _MAX_MARKS
        series = [Series(POOLED, INK, "D"), *styled_series(self._models if has_room else ())]
        rows = rows[rows.model.isin([one.name for one in series])]
        marks = [self._mark(row, scale) for row in rows.itertuples()]
        ends = [end for mark in marks for end in (mark.low, mark.estimate, mark.high)]
        if line is not None:
            ends.append(line)
        low, high = np.nanmin(ends), np.nanmax(ends)
        spare = (high - low) * 0.04 or 1
        series[0] = Series(_ALL, INK, "D")
        return forest(marks, series, ChartAxis(title, low - spare, high + spare, reference=line))

    def _mark(self, row: Any, scale: float) -> Mark:
        """Return one level's estimate and interval, times `scale`, as a chart's mark."""
        labels, aside, part = self._labels, getattr(row, "aside", ""), getattr(row, "part", "")
        return Mark(
            estimate=scale * row.estimate,
            low=scale * row.low,
            high=scale * row.high,
            row=labels.level(row.factor, row.level) + (aside if isinstance(aside, str) else ""),
            group=labels.heading(labels.factor(row.factor)) + part,
            series=_ALL if row.model == POOLED else row.model,
            solid=bool(row.clear),
        )


def _ranked_worths(table: pd.DataFrame, factor: FactorColumn, room: int) -> pd.DataFrame:
    """Return a factor's worths from its best level to its worst, for at most `room` levels."""
    own = table[table.factor == factor.name]
    pooled = own[own.model == POOLED].set_index("level")
    ends = pooled.note.map({NEVER_LOST: np.inf, NEVER_WON: -np.inf}).astype(float)
    ranked = pooled.worth.fillna(ends).dropna().sort_values(ascending=False, kind="stable").index
    parts = dict.fromkeys(ranked, "")
    if len(ranked) > room:
        half = room // 2
        parts = dict.fromkeys(ranked[:half], f": the top {half} of {len(ranked):,}")
        parts |= dict.fromkeys(ranked[-half:], f": the bottom {half}")
    own = own[own.level.isin(parts)]
    own = own.assign(part=own.level.map(parts), aside=own.level.map(pooled.aside))
    places = {level: place for place, level in enumerate(parts)}
    return own.iloc[np.argsort(own.level.map(places).to_numpy(), kind="stable")]
