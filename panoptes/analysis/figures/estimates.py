"""The forest plots of effects, of the three sources of codes, and of agreement."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from panoptes.analysis.agreement import FLOOR
from panoptes.analysis.figures.forest import MAX_ROWS, Axis, Series, forest
from panoptes.analysis.figures.panels import label
from panoptes.analysis.layout import FEW_LEVELS, POOLED
from panoptes.analysis.marks import Marks
from panoptes.analysis.results import DISCOVERY_RATE, Results
from panoptes.analysis.style import COLOURS, INK, series

MAX_OUTCOMES = 9
_ALL = "All models"
_SOURCES = {"human": "People only", "model": "Automatic coder only", "corrected": "Corrected"}
_STATISTICS = {"alpha": "Krippendorff's alpha", "kappa": "Kappa", "ac1": "Gwet's AC1"}


def shown_outcomes(results: Results, marks: Marks) -> list[str]:
    """The most frequent of the outcomes that occurred, in the codebook's order."""
    if marks.scale.ordinal:
        return [marks.code.name]
    given = np.hstack([indices[indices >= 0] for indices in (marks.human, marks.machine)])
    counts = np.bincount(given, minlength=len(marks.values)) @ marks.outcomes(
        np.arange(len(marks.values))
    )
    frequent = np.argsort(-counts, kind="stable")[:MAX_OUTCOMES]
    return [marks.scale.outcomes[index] for index in sorted(frequent) if counts[index]]


def effects_figure(results: Results, marks: Marks) -> Figure | None:
    effects = results.leading(results.effects)
    models = results.data.layout.model.levels
    each = models if 1 < len(models) <= len(COLOURS) else ()
    drawn = [Series(_ALL, INK, "D"), *(Series(name, *series(i)) for i, name in enumerate(each))]
    effects = effects[effects.model.isin([POOLED, *each])]
    return _effects(
        results, marks, effects.assign(series=effects.model.replace(POOLED, _ALL)), drawn
    )


def sources_figure(results: Results, marks: Marks) -> Figure | None:
    if "corrected" not in results.sources[marks.code.name]:
        return None
    effects = results.effects[results.effects.model == POOLED]
    human, model, fixed = _SOURCES.values()
    drawn = [Series(human, *series(0)), Series(model, *series(1)), Series(fixed, INK, "D")]
    return _effects(results, marks, effects.assign(series=effects.source.map(_SOURCES)), drawn)


def _effects(
    results: Results, marks: Marks, effects: pd.DataFrame, drawn: list[Series]
) -> Figure | None:
    outcomes = shown_outcomes(results, marks)
    effects = _fitting(results, effects[effects.outcome.isin(outcomes)])
    if effects.estimate.isna().all():
        return None
    ordinal = marks.scale.ordinal
    figures = effects[["estimate", "low", "high"]] * (1 if ordinal else 100)
    points = figures.assign(
        panel=effects.outcome.str.removeprefix(f"{marks.code.name}="),
        group=effects.factor,
        row=_rows(effects),
        series=effects.series,
        solid=effects.p_bh < DISCOVERY_RATE,
    )
    reach = (figures.abs().max().max() or 1) * 1.06
    name = label(marks.code.name)
    title = f"Change in mean {name}" if ordinal else f"Change in rate of {name} (percentage points)"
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
    order = [f.name for f in layout.factors if len(f.levels) <= FEW_LEVELS] + ["model"]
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
