"""Forest plots: a panel for each outcome, a row for each comparison, and a mark for each series."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from msgspec import Struct

from panoptes.analysis.report.figures.panels import MARGIN, inches, label, panels, width_of
from panoptes.analysis.style import MUTED, PAGE_WIDTH, WASH

MAX_ROWS = 36
_HEADING = 0.19
_WIDEST = 3.8
_LONGEST_ROW = 40


class Series(Struct, frozen=True):
    name: str
    colour: str
    marker: str


class Axis(Struct, frozen=True):
    title: str
    limits: tuple[float, float]
    reference: float | None  # where to draw a line, such as at no effect


class _Rows(Struct, frozen=True):
    """Positions in inches from the top of a panel."""

    headings: dict[str, float]
    bands: dict[tuple[str, str], tuple[float, float]]
    marks: dict[tuple[str, str, str], float]
    height: float


def forest(points: pd.DataFrame, series: Sequence[Series], axis: Axis, columns: int = 3) -> Figure:
    """`points` has `panel`, `group`, `row`, `series`, `estimate`, `low`, `high` and `solid`."""
    titles = list(points.panel.unique())
    columns = 2 if len(titles) == 4 and columns == 3 else min(columns, len(titles))
    rows = _rows(points, series)
    left = MARGIN + max(
        width_of((label(row, _LONGEST_ROW) for _, row in rows.bands), 7.5) + 0.2,
        width_of(map(label, rows.headings), 7.5, "bold") + 0.08,
    )
    room = min(PAGE_WIDTH - left, _WIDEST * columns)
    widths = [width_of([label(one.name)]) + 0.42 for one in series]
    across = len(series) if sum(widths) < room else max(1, int(room / max(widths)))
    header = 0.08 + 0.17 * -(-len(series) // across) if len(series) > 1 else 0
    figure, grid = panels(
        len(titles), columns, left=left, widest=_WIDEST, height=rows.height, above=0.26,
        below=0.28, header=header, footer=0.2,
    )  # fmt: skip
    for index, (title, axes) in enumerate(zip(titles, grid, strict=True)):
        _frame(axes, label(title, 78 // columns), rows, axis, bins=4 if columns > 2 else 7)
        _plot(axes, points[points.panel == title], rows, series)
        if index % columns == 0:
            _name_rows(axes, rows, left)
    centre = (1 + left / figure.get_figwidth()) / 2
    figure.text(centre, 0.08 / figure.get_figheight(), axis.title, ha="center")
    if header:
        keys = [Line2D([], [], color=s.colour, marker=s.marker, ms=3.8, lw=0.9) for s in series]
        figure.legend(
            keys, [label(one.name) for one in series], ncols=across, loc="upper left",
            bbox_to_anchor=(left / figure.get_figwidth(), 1), borderpad=0, columnspacing=1.4,
            handlelength=1.6, handletextpad=0.5,
        )  # fmt: skip
    return figure


def _rows(points: pd.DataFrame, series: Sequence[Series]) -> _Rows:
    headings: dict[str, float] = {}
    bands, marks, top = {}, {}, 0.0
    for key, own in points.groupby(["group", "row"], sort=False).series:
        group, row = map(str, key)
        if group not in headings:
            headings[group], top = top + _HEADING * 0.58, top + _HEADING * bool(group)
        names = [one.name for one in series if one.name in set(own)]
        height = 0.1 + 0.062 * len(names)
        bands[group, row] = top, top + height
        for index, name in enumerate(names):
            marks[group, row, name] = top + 0.05 + 0.062 * (index + 0.5)
        top += height
    return _Rows(headings, bands, marks, top + 0.03)


def _frame(axes: Axes, title: str, rows: _Rows, axis: Axis, bins: int) -> None:
    axes.set(xlim=axis.limits, ylim=(rows.height, 0), yticks=[])
    axes.set_title(title, y=1, pad=4)
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(bins, steps=[1, 2, 2.5, 5, 10]))
    axes.tick_params(labelsize=7, length=2.5, pad=2)
    tops, bottoms = np.array(list(rows.bands.values())).T
    xs = np.tile([*axis.limits, *axis.limits[::-1]], (len(tops), 1))
    ys = np.column_stack([tops, tops, bottoms, bottoms]) + np.array([1, 1, -1, -1]) * 0.012
    axes.add_collection(PolyCollection(list(np.dstack([xs, ys])), facecolors=WASH, zorder=0), False)
    if axis.reference is not None:
        axes.axvline(axis.reference, color=MUTED, linewidth=0.6, zorder=1)


def _plot(axes: Axes, points: pd.DataFrame, rows: _Rows, series: Sequence[Series]) -> None:
    for one in series:
        own = points[points.series == one.name]
        keys = zip(own.group, own.row, own.series, strict=True)
        y = np.array([rows.marks[key] for key in keys])
        x, solid = own.estimate.to_numpy(float), own.solid.to_numpy(bool)
        ends = np.column_stack([own.low, own.high, np.full(len(y), np.nan)])
        axes.plot(ends.ravel(), y.repeat(3), color=one.colour, lw=0.9, solid_capstyle="butt")
        for chosen, face in ((solid, one.colour), (~solid, "white")):
            if chosen.any():
                style: Any = {"marker": one.marker, "ms": 3.5, "mew": 0.7, "mfc": face}
                axes.plot(x[chosen], y[chosen], ls="", color=one.colour, zorder=3, **style)
    estimated = points.groupby(["group", "row"], sort=False).estimate.count()
    for group, row in estimated.index[estimated == 0]:
        axes.text(
            0.03, sum(rows.bands[group, row]) / 2, "undefined", va="center", size=7,
            style="italic", color=MUTED, transform=axes.get_yaxis_transform(),
        )  # fmt: skip


def _name_rows(axes: Axes, rows: _Rows, left: float) -> None:
    inch = 1 / inches(axes)
    names = [(MARGIN, y, label(group), "bold") for group, y in rows.headings.items()]
    for (_, row), ends in rows.bands.items():
        names.append((MARGIN + 0.1, sum(ends) / 2, label(row, _LONGEST_ROW), "normal"))
    for indent, y, text, weight in names:
        axes.text(
            (indent - left) * inch, y, text, transform=axes.get_yaxis_transform(),
            va="center", size=7.5, weight=weight,
        )  # fmt: skip
