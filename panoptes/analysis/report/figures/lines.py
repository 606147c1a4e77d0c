"""Marginal means as lines: an interaction's, which are not parallel, and a numeric factor's."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from msgspec import Struct

from panoptes.analysis.data.codes import Judgements
from panoptes.analysis.data.layout import POOLED
from panoptes.analysis.report.figures.panels import inches, label, panels, width_of
from panoptes.analysis.stats.results import Results
from panoptes.analysis.style import COLOURS, MUTED, series

_MAX_PANELS = 4
_KEY_ROW = 0.15


class _Panel(Struct, frozen=True):
    outcome: str
    factor: str
    means: pd.DataFrame  # with `level`, `estimate`, `low`, `high`, and the name of its `line`
    by_number: bool = False  # whether the levels are placed by their size


def interactions_figure(results: Results, judged: Judgements) -> Figure | None:
    """Pooled over models where those are clear or declared, and else the strongest."""
    means, found = results.leading("mean"), []
    tests = results.leading("test")
    for test in _chosen(tests[(tests.by != "") & (tests.model == POOLED)], judged).itertuples():
        own = means[(means.model == POOLED) & (means.outcome == test.outcome)]
        own = own[(own.factor == test.factor) & (own.by == test.by) & (own.source == test.source)]
        across, by = str(test.factor), str(test.by)
        if own.by_level.nunique() > len(COLOURS):
            own, across, by = own.assign(level=own.by_level, by_level=own.level), by, across
        lines = own.by_level if by == "model" else f"{label(by, 16)} = " + own.by_level
        found.append(_Panel(str(test.outcome), across, own.assign(line=lines)))
    return _figure(found, judged)


def trends_figure(results: Results, judged: Judgements) -> Figure | None:
    means, found = results.leading("mean"), []
    models = results.data.layout.model.levels
    drawn = models if len(models) <= len(COLOURS) else [POOLED]
    trends = _chosen(results.leading("trend"), judged)
    for trend in trends.drop_duplicates(["outcome", "factor"]).itertuples():
        own = means[(means.outcome == trend.outcome) & (means.factor == trend.factor)]
        own = own[(own.by == "") & own.model.isin(drawn)]
        lines = own.model.replace(POOLED, "All models")
        found.append(_Panel(str(trend.outcome), str(trend.factor), own.assign(line=lines), True))
    return _figure(found, judged)


def _chosen(tests: pd.DataFrame, judged: Judgements) -> pd.DataFrame:
    """The declared and clear tests, each factor's or pair's strongest first; else the strongest."""
    scale = judged.scale
    tests = tests[tests.outcome.isin(scale.outcomes[:1] if scale.mirrored else scale.outcomes)]
    tests = tests.dropna(subset="p").sort_values("p", kind="stable")
    tests = tests.sort_values("primary", ascending=False, kind="stable")
    chosen = tests[tests.clear | tests.primary]
    chosen = chosen.iloc[np.argsort(chosen.duplicated(["factor", "by"]).to_numpy(), kind="stable")]
    return chosen if len(chosen) else tests.head(1)


def _figure(found: Sequence[_Panel], judged: Judgements) -> Figure | None:
    if not (found := [panel for panel in found if len(panel.means)][:_MAX_PANELS]):
        return None
    key_rows = (min(max(panel.means.line.nunique() for panel in found), len(COLOURS)) + 1) // 2
    figure, grid = panels(
        len(found), min(len(found), 2), left=0.6, widest=3.6, height=1.6,
        above=0.34 + _KEY_ROW * key_rows, below=0.5, footer=0.1, gutter=0.6,
    )  # fmt: skip
    for axes, panel in zip(grid, found, strict=True):
        title = panel.outcome.removeprefix(f"{judged.code.name}=")
        title = f"Mean {title}" if judged.scale.numeric else f"Rate of {title}"
        axes.set_title(label(title, 44), y=1, pad=(0.08 + _KEY_ROW * key_rows) * 72)
        _plot(axes, panel)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        if not judged.scale.numeric:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _plot(axes: Axes, panel: _Panel) -> None:
    levels, names = list(panel.means.level.unique()), panel.means.line.unique()[: len(COLOURS)]
    places = np.array(levels, dtype=float) if panel.by_number else np.arange(len(levels))
    step = np.ptp(places) / max(len(levels), 6) / 6  # sets the lines' intervals apart
    keys = []
    for index, name in enumerate(names):
        own = panel.means[panel.means.line == name]
        x = places[pd.Index(levels).get_indexer(own.level)] + step * (index - (len(names) - 1) / 2)
        order, (colour, marker) = np.argsort(x), series(index)
        axes.vlines(x, own.low, own.high, color=colour, lw=0.8)
        keys += axes.plot(
            x[order], own.estimate.iloc[order], color=colour, marker=marker, ms=3.5, lw=1
        )
    if len(levels) <= 8 or not panel.by_number:
        most = max(int(inches(axes) / len(levels) / width_of(["N"], 7)) - 1, 4)
        axes.set_xticks(places, [label(level, most) for level in levels])
    axes.margins(x=0.04 if panel.by_number else 0.5 / len(levels))
    axes.set_xlabel(label(panel.factor, 44), color=MUTED, labelpad=3)
    axes.tick_params(labelsize=7, length=2.5, pad=2)
    axes.grid(axis="y")
    axes.legend(
        keys, [label(name, 24) for name in names], ncols=2, loc="lower left", fontsize=7,
        bbox_to_anchor=(0, 1.02), borderpad=0, borderaxespad=0, columnspacing=1.2,
        handlelength=1.4, handletextpad=0.4,
    )  # fmt: skip
