"""Which charts a report has, and what goes into each."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from msgspec import Struct

from panoptes.analysis.data.codes import Judgements, uncodable_outcome
from panoptes.analysis.data.layout import POOLED
from panoptes.analysis.report.figures.forest import MAX_ROWS, Axis, Series, forest
from panoptes.analysis.report.figures.heat import heat_figure
from panoptes.analysis.report.figures.lines import interactions_figure, trends_figure
from panoptes.analysis.report.figures.panels import label
from panoptes.analysis.report.wording import SOURCE_NAMES
from panoptes.analysis.stats.agreement import FLOOR
from panoptes.analysis.stats.results import Results
from panoptes.analysis.style import COLOURS, INK, PAGE_WIDTH, VERMILION, series, styled, to_svg

KINDS = ("effects", "interactions", "trends", "rates", "corrected", "agreement")
MAX_DRAWN = 12  # codes; the tables and the CSV files have the others too
MAX_OUTCOMES = 9
_ALL = "All models"
_STATISTICS = {"alpha": "Krippendorff's alpha", "kappa": "Kappa", "ac1": "Gwet's AC1"}


class Chart(Struct, frozen=True):
    file: str
    svg: bytes
    width: float  # as a share of the page


Charts = dict[tuple[str, str], Chart]  # by kind and code


def draw(results: Results, *, simulated: bool) -> Charts:
    charts, stems = {}, set()
    with styled():
        for kind, code, figure in _figures(results):
            if figure is None:
                continue
            if simulated:  # a figure travels without its page
                figure.text(0.01, 0.08 / figure.get_figheight(), "Simulated data", color=VERMILION)
            stem = "-".join(filter(None, (kind, re.sub(r"\W+", "_", code)[:60])))
            while stem.casefold() in stems:
                stem += "_"
            stems.add(stem.casefold())
            width = figure.get_figwidth() / PAGE_WIDTH
            charts[kind, code] = Chart(f"{stem}.svg", to_svg(figure), width)
    return charts


def _figures(results: Results) -> Iterator[tuple[str, str, Figure | None]]:
    for judged in results.coded[:MAX_DRAWN]:
        name = judged.code.name
        yield "effects", name, effects_figure(results, judged)
        yield "interactions", name, interactions_figure(results, judged)
        yield "trends", name, trends_figure(results, judged)
        yield "rates", name, heat_figure(results, judged, shown_outcomes(judged))
        yield "corrected", name, sources_figure(results, judged)
    yield "agreement", "", agreement_figure(results)


def shown_outcomes(judged: Judgements) -> list[str]:
    """The most frequent of the outcomes that occurred, in the codebook's order."""
    if judged.scale.numeric:
        return [judged.code.name]
    given = np.hstack([indices[indices >= 0] for indices in (judged.final, judged.machine)])
    counts = np.bincount(given, minlength=len(judged.values)) @ judged.outcomes(
        np.arange(len(judged.values))
    )
    frequent = np.argsort(-counts, kind="stable")[:MAX_OUTCOMES]
    return [judged.scale.outcomes[index] for index in sorted(frequent) if counts[index]]


def effects_figure(results: Results, judged: Judgements) -> Figure | None:
    effects = results.leading("effect")
    models = results.data.layout.model.levels
    each = models if 1 < len(models) <= len(COLOURS) else ()
    drawn = [Series(_ALL, INK, "D"), *(Series(name, *series(i)) for i, name in enumerate(each))]
    effects = effects[effects.model.isin([POOLED, *each])]
    return _effects(
        results, judged, effects.assign(series=effects.model.replace(POOLED, _ALL)), drawn
    )


def sources_figure(results: Results, judged: Judgements) -> Figure | None:
    if "corrected" not in results.sources_of(judged):
        return None
    effects = results.estimates
    effects = effects[(effects.kind == "effect") & (effects.model == POOLED)]
    human, model, fixed = SOURCE_NAMES.values()
    drawn = [Series(human, *series(0)), Series(model, *series(1)), Series(fixed, INK, "D")]
    return _effects(results, judged, effects.assign(series=effects.source.map(SOURCE_NAMES)), drawn)


def _effects(
    results: Results, judged: Judgements, effects: pd.DataFrame, drawn: list[Series]
) -> Figure | None:
    # A share and a mean have different units, so they cannot have one axis.
    uncodable = [] if judged.scale.numeric else [uncodable_outcome(judged.code.name)]
    outcomes = [*shown_outcomes(judged), *uncodable]
    effects = _fitting(results, effects[effects.outcome.isin(outcomes)])
    if effects.estimate.isna().all():
        return None
    numeric = judged.scale.numeric
    figures = effects[["estimate", "low", "high"]] * (1 if numeric else 100)
    points = figures.assign(
        panel=effects.outcome.str.removeprefix(f"{judged.code.name}="),
        group=effects.factor,
        row=_rows(effects),
        series=effects.series,
        solid=effects.clear,
    )
    reach = (figures.abs().max().max() or 1) * 1.06
    name = label(judged.code.name)
    title = f"Change in mean {name}" if numeric else f"Change in rate of {name} (percentage points)"
    present = [one for one in drawn if one.name in set(points.series)]
    return forest(points, present, Axis(title, (-reach, reach), 0))


def _rows(effects: pd.DataFrame) -> list[str]:
    """A row's name. Padding keeps apart two that are cut to the same text."""
    pairs = list(zip(effects.level, effects.baseline, strict=True))
    names: dict[tuple[str, str], str] = {}
    for pair in dict.fromkeys(pairs):
        name = " vs ".join(label(side, 18) for side in pair)
        while name in names.values():
            name += " "
        names[pair] = name
    return [names[pair] for pair in pairs]


def _fitting(results: Results, effects: pd.DataFrame) -> pd.DataFrame:
    """The factors that fit a page, the clearest first to be chosen, in their declared order."""
    layout = results.data.layout
    order = [f.name for f in layout.factors if f.is_shown_by_level] + ["model"]
    if len(layout.model.levels) > 4:
        effects = effects[
            (effects.factor != "model") | (effects.baseline == layout.model.levels[0])
        ]
    effects = effects[effects.factor.isin(order)]
    sizes = effects.drop_duplicates(["factor", "level", "baseline"]).factor.value_counts()
    clearest = effects.groupby("factor").p.min().sort_values().index
    kept = clearest[sizes[clearest].cumsum() <= MAX_ROWS]
    effects = effects[effects.factor.isin(kept)]
    return effects.sort_values("factor", key=lambda names: names.map(order.index), kind="stable")


def agreement_figure(results: Results) -> Figure | None:
    table = results.agreement
    table = table[(table.between != "two people") & table.statistic.isin(_STATISTICS)]
    table = table[table.code.isin(table.code.unique()[:MAX_ROWS])]
    table = table[table.coders.isin(table.coders.unique()[: len(COLOURS)])]
    if table.empty:
        return None
    points = table[["low", "high"]].assign(
        estimate=table.value,
        panel=table.statistic.map(_STATISTICS),
        group="",
        row=table.code,
        series=table.coders.str.replace("+", " and "),
        solid=True,
    )
    drawn = [Series(name, *series(index)) for index, name in enumerate(points.series.unique())]
    lowest = min(0.4, points[["low", "estimate"]].min().fillna(1).min()) - 0.04
    return forest(points, drawn, Axis(f"Agreement (the line is at {FLOOR})", (lowest, 1.03), FLOOR))
