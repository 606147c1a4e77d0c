"""Heat maps of a code over the grid of conditions, with a panel for each model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from panoptes.analysis.data.codes import Judgements
from panoptes.analysis.data.groups import Floats, Ints, combine, firsts, summing
from panoptes.analysis.data.layout import POOLED, Factor
from panoptes.analysis.report.figures.panels import MARGIN, inches, label, panels, width_of
from panoptes.analysis.stats.results import Results
from panoptes.analysis.style import HEAT, INK, MUTED, PAGE_WIDTH, RULE

MAX_MODELS = 12
_MAX_ROWS = 36
_MAX_FACTORS = 4
_ROW = 0.165
_CELL = 0.2  # the narrowest that holds three digits
_SMALL = 7


def grid_factors(results: Results, judged: Judgements) -> list[Factor]:
    """The factors whose combinations fit a page, the clearest first to be chosen."""
    effects = results.leading("effect")
    own = effects[(effects.code == judged.code.name) & (effects.model == POOLED)]
    clearest = own.groupby("factor").p.min().fillna(1)
    factors = [f for f in results.data.layout.factors if f.is_shown_by_level]
    chosen: dict[str, Ints] = {}
    for factor in sorted(factors, key=lambda factor: clearest.get(factor.name, 1)):
        fits = combine([*chosen.values(), factor.codes]).max() < _MAX_ROWS
        if fits and len(chosen) < _MAX_FACTORS:
            chosen[factor.name] = factor.codes
    return [factor for factor in factors if factor.name in chosen]


def heat_figure(results: Results, judged: Judgements, outcomes: Sequence[str]) -> Figure | None:
    model, scale = results.data.layout.model, judged.scale
    factors = grid_factors(results, judged)
    if not factors or not outcomes or (judged.final < 0).all():
        return None
    conditions = combine([factor.codes for factor in factors])
    names = [label(name, 24) for name in model.levels[:MAX_MODELS]]
    means = _means(judged, model, conditions)[: len(names)]
    means = means[:, :, [scale.outcomes.index(outcome) for outcome in outcomes]]
    if scale.numeric:
        maps, titles, columns = means.transpose(2, 1, 0), [""], names
    else:
        values = [label(outcome.removeprefix(f"{scale.code}="), 24) for outcome in outcomes]
        maps, titles, columns = means * 100, list(model.levels[:MAX_MODELS]), values

    stub = _stub(factors, firsts(conditions))
    edges = MARGIN + np.cumsum(
        [0, *(width_of([*name.split("\n"), *texts], _SMALL) + 0.1 for name, texts in stub)]
    )
    room = (PAGE_WIDTH - edges[-1]) // (len(columns) * _CELL + 0.16)
    across = int(np.ceil(len(maps) / np.ceil(len(maps) / max(room, 1))))
    longest = width_of(columns, _SMALL)
    level = (longest + 0.1) * len(columns) + 0.16 < (PAGE_WIDTH - edges[-1]) / across
    figure, grid = panels(
        len(maps), across, left=edges[-1], widest=len(columns) * max(longest + 0.1, 0.9),
        height=_ROW * maps.shape[1], above=0.34, below=0.22 if level else 0.72 * longest + 0.16,
        footer=0.32,
    )  # fmt: skip
    bounds = scale.bounds if scale.numeric else (0, 100)
    if not np.isfinite(bounds).all():
        bounds = np.nanmin(means), np.nanmax(means) + (np.nanmin(means) == np.nanmax(means))
    for index, (axes, title, cells) in enumerate(zip(grid, titles, maps, strict=True)):
        axes.set_title(label(title, int(inches(axes) * 14)), y=1, pad=4)
        _paint(axes, cells, bounds, digits=(1 if np.ptp(bounds) > 2 else 2) * scale.numeric)
        _name_columns(axes, columns, level=level)
        if index % across == 0:
            _name_rows(axes, stub, edges)
    name = label(scale.code)
    _key(figure, bounds, f"Mean {name}" if scale.numeric else f"{name}, % of coded responses")
    return figure


def _means(judged: Judgements, model: Factor, conditions: Ints) -> Floats:
    """By model, condition and outcome. NaN where nothing is coded."""
    rows, size = np.flatnonzero(judged.final >= 0), int(conditions.max()) + 1
    total = summing(model.codes[rows] * size + conditions[rows], size=len(model.levels) * size)
    with np.errstate(invalid="ignore"):
        means: Floats = total @ judged.outcomes(judged.final[rows]) / total.sum(axis=1)[:, None]
    return means.reshape(len(model.levels), size, -1)


def _stub(factors: Sequence[Factor], rows: Ints) -> list[tuple[str, list[str]]]:
    """Each factor's name and its column of levels, blank where a row repeats the one above."""
    stub = []
    changed = np.zeros(len(rows), dtype=bool)
    for factor in factors:
        codes = factor.codes[rows]
        changed |= np.diff(codes, prepend=-2) != 0
        levels = [*(label(level, 16) for level in factor.levels), "\N{EN DASH}"]
        texts = [levels[code] if new else "" for code, new in zip(codes, changed, strict=True)]
        stub.append((_folded(label(factor.name, 24)), texts))
    return stub


def _folded(name: str) -> str:
    """On two lines, broken after the underscore or space nearest to the middle."""
    breaks = [at + 1 for at, character in enumerate(name[:-1]) if character in "_ "]
    at = min(breaks, key=lambda at: abs(2 * at - len(name)), default=0)
    return f"{name[:at]}\n{name[at:]}" if at else name


def _paint(axes: Axes, cells: Floats, bounds: tuple[float, float], digits: int) -> None:
    shades = (cells - bounds[0]) / (bounds[1] - bounds[0])
    axes.pcolormesh(shades, cmap=HEAT, vmin=0, vmax=1, edgecolors="white", linewidth=0.5)
    axes.set(xlim=(0, cells.shape[1]), ylim=(len(cells), 0))
    axes.set_axis_off()
    for (row, column), value in np.ndenumerate(cells):
        if value or digits:  # a grid of zeros hides the few numbers that matter
            text = "\N{EN DASH}" if np.isnan(value) else f"{value:.{digits}f}"
            colour = "white" if shades[row, column] > 0.58 else INK
            axes.text(column + 0.5, row + 0.72, text, ha="center", size=6.5, color=colour)


def _name_columns(axes: Axes, names: Sequence[str], *, level: bool) -> None:
    slant: Any = {"ha": "center"} if level else {"ha": "right", "rotation": 45}
    y = axes.get_ylim()[0] + 0.3
    for column, name in enumerate(names):
        axes.text(column + 0.5, y, name, size=_SMALL, va="top", rotation_mode="anchor", **slant)


def _name_rows(axes: Axes, stub: Sequence[tuple[str, list[str]]], edges: Floats) -> None:
    per_inch = axes.get_xlim()[1] / inches(axes)
    starts = (edges - edges[-1]) * per_inch
    for start, (name, texts) in zip(starts, stub, strict=False):
        axes.text(start, -0.2, name, size=_SMALL, color=MUTED, va="bottom", linespacing=1.25)
        for row, text in enumerate(texts):
            if text:
                axes.text(start, row + 0.72, text, size=_SMALL)
    breaks = [row for row, text in enumerate(stub[0][1]) if text]
    axes.hlines(breaks, starts[0], -0.04 * per_inch, color=RULE, lw=0.5, clip_on=False)


def _key(figure: Figure, bounds: tuple[float, float], title: str) -> None:
    width, height = figure.get_size_inches()
    bar = figure.add_axes((1 - 1.25 / width, 0.2 / height, 1.05 / width, 0.07 / height))
    bar.pcolormesh(np.linspace(*bounds, 21), [0, 1], [np.linspace(0.025, 0.975, 20)], cmap=HEAT)
    bar.set(yticks=[], xticks=np.linspace(*bounds, 3), frame_on=False)
    bar.tick_params(labelsize=_SMALL, length=2, pad=1.5)
    figure.text(1 - 1.35 / width, 0.2 / height, title, ha="right", size=7.5)
