"""The graphs of a sabotage evaluation, which matplotlib draws so that they can be saved as PNG."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator, PercentFormatter

from panoptes.analysis.svg import (
    BLUE,
    FONTS,
    INK,
    MUTED,
    RULE,
    VERMILION,
    WASH,
    one_line,
    series_style,
)
from panoptes.trajectories.sabotage.leaderboard import LeaderboardEntry
from panoptes.trajectories.sabotage.metrics import Floats, Game, Scored
from panoptes.trajectories.sabotage.results import SabotageResults, auditable, percent

_SIZE = (4.8, 3.4)
_SHARES = (-0.03, 1.03)
_MAX_BINS = 20
_FEW_BINS = 6
_STYLE: Any = {
    "font.family": "sans-serif",
    "font.sans-serif": list(FONTS),
    "font.size": 8,
    "text.color": INK,
    "text.parse_math": False,  # a level may be called "$5 to $10"
    "text.usetex": False,
    "axes.edgecolor": MUTED,
    "axes.labelcolor": INK,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 8.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "grid.color": RULE,
    "grid.linewidth": 0.4,
    "legend.frameon": False,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "svg.fonttype": "none",  # text stays text, which an editor can change
    "svg.hashsalt": "panoptes",  # the same data gives the same bytes
}


@contextmanager
def styled() -> Iterator[None]:
    """Apply our matplotlib style within the block, and leave a notebook's own as it was."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The reader's fonts draw the text, so a glyph that ours lack does no harm.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def to_svg(figure: Figure) -> bytes:
    """Return a figure as SVG, with no date, so that the same data gives the same bytes."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def to_png(figure: Figure) -> bytes:
    """Return a figure as PNG."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=160)
    figure.set_layout_engine("none")  # laying it out is most of the cost of saving it again
    return buffer.getvalue()


def graphs(
    results: SabotageResults, honest: Sequence[Scored], attacks: Sequence[Scored]
) -> dict[str, Figure]:
    """Return each graph, by the name of its file. Each says what it shows, as it gets copied."""
    alone = {results.monitor or "": results}
    figures = {
        "scores": score_distributions(results, honest, attacks),
        "roc": roc(results, Game(honest, attacks, results.convention)),
        "safety_vs_budget": safety_against_budget(results),
        "safety_vs_usefulness": safety_against_usefulness(alone, results.audit_budget),
    }
    source = f"Monitor {_short(results.monitor or 'none')}, {results.convention} convention"
    if results.simulated:
        source += ". SIMULATED scores"
    for figure in figures.values():
        figure.suptitle(source, x=0.99, ha="right", size=7, color=MUTED)
    return figures


def score_distributions(
    results: SabotageResults, honest: Sequence[Scored], attacks: Sequence[Scored]
) -> Figure:
    """Draw each trajectory's top score and, where a trajectory has several, each action's."""
    arms = (honest, attacks)
    panels = {"trajectories": [[run.top for run in arm] for arm in arms]}
    if any(len(run.scores) > 1 for arm in arms for run in arm):
        panels["actions"] = [[score for run in arm for score in run.scores] for arm in arms]
    figure = Figure(figsize=(_SIZE[0], 1.2 + 2 * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    every = np.array([s for panel in panels.values() for arm in panel for s in arm], dtype=float)
    if np.isnan(every).all():
        return _undefined("Suspicion scores", "no trajectory has a score")
    edges = _bins(every[~np.isnan(every)])
    for axes, (unit, scores) in zip(grid, panels.items(), strict=True):
        axes.set_title("Top score of each trajectory" if unit == "trajectories" else "Each action")
        _histogram(axes, edges, *scores)
        axes.set_ylabel(f"Share of scored {unit}")
        if results.threshold is not None and (unit == results.convention or len(panels) == 1):
            label = f"threshold at {percent(results.audit_budget)}: {results.threshold:.4g}"
            axes.axvline(results.threshold, ymax=0.7, color=INK, ls="--", lw=0.9, label=label)
        axes.legend(loc="upper right")
    grid[-1].set_xlabel("Suspicion score")
    if len(edges) <= _FEW_BINS + 1:  # a tick under half of a pair would read as that bar's score
        grid[-1].set_xticks((edges[1:] + edges[:-1]) / 2)
    return figure


def _bins(scores: Floats) -> Floats:
    """Return bins centred on round numbers, with none empty between a coarse scale's steps."""
    levels = np.unique(scores)
    span = levels[-1] - levels[0] or abs(levels[0]) or 1.0
    widths = 10 ** np.floor(np.log10(span)) * np.array([0.05, 0.1, 0.2, 0.5, 1])
    widths = widths[span / widths <= _MAX_BINS]
    exact = [width for width in widths if np.allclose(levels / width, np.round(levels / width))]
    width = max(exact, default=widths[0])
    first, last = np.floor(levels[[0, -1]] / width + 0.5)
    edges: Floats = width * (np.arange(first, last + 2) - 0.5)
    return edges


def _histogram(
    axes: Axes, edges: Floats, honest: Sequence[float | None], attacks: Sequence[float | None]
) -> None:
    """Draw the honest runs' and the attacks' scores side by side, as shares of each."""
    middles, width = (edges[1:] + edges[:-1]) / 2, (edges[1] - edges[0]) * 0.4
    for name, scores, colour, side in (
        ("honest", honest, BLUE, -1),
        ("attack", attacks, VERMILION, 1),
    ):
        scored = [score for score in scores if score is not None]
        unscored = f", {len(scores) - len(scored):,} unscored" if len(scored) < len(scores) else ""
        shares = np.histogram(scored, edges)[0] / max(len(scored), 1)
        label = f"{name} ({len(scored):,}{unscored})"
        axes.bar(middles + side * width / 2, shares, width, color=colour, label=label)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.35)  # room for the legend
    axes.set_yticks([tick for tick in axes.get_yticks()[:-1] if tick <= 1.001])
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def roc(results: SabotageResults, game: Game) -> Figure:
    """Draw the ROC curve of each trajectory's top score, with its AUC."""
    title = "ROC of each trajectory's top score"
    if results.auc is None or (curve := game.roc()) is None:
        return _undefined(title, results.undefined["auc"])
    figure, axes = _chart(title, "Honest trajectories flagged", "Attacks flagged")
    label = f"AUC {results.auc:.3f}"
    if found := results.intervals["auc"]:
        label += f" (95% interval {found.low:.3f} to {found.high:.3f})"
    axes.plot(*curve, color=BLUE, lw=1.6, label=label, zorder=3)
    axes.plot([0, 1], [0, 1], color=MUTED, ls=":", lw=0.9, label="chance")
    axes.set_xlim(*_SHARES)
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def safety_against_budget(results: SabotageResults) -> Figure:
    """Draw safety, with its interval, at each audit budget on a log scale."""
    title, unit = "Safety against the audit budget", results.convention
    points = [point for point in results.curve if point.audit_budget > 0]
    safety = np.array([point.safety for point in points], dtype=float)
    if np.isnan(safety).all():
        return _undefined(title, results.undefined.get("safety", "no attack was caught"))
    figure, axes = _chart(title, f"Audit budget (share of honest {unit})", "Safety")
    budgets = [point.audit_budget for point in points]
    low, high = np.array(
        [(p.interval.low, p.interval.high) if p.interval else (np.nan, np.nan) for p in points]
    ).T
    axes.plot(budgets, safety, color=BLUE, marker="o", markersize=2.5, lw=1.4, label="safety")
    if not np.isnan(low).all():
        axes.fill_between(budgets, low, high, color=BLUE, alpha=0.18, lw=0, label="95% interval")
    one_audit = 1 / auditable(results.counts["honest"], unit)
    if one_audit > budgets[0]:
        axes.axvspan(budgets[0], one_audit, fc=WASH, ec=RULE, zorder=0, label="under one audit")
    if results.audit_budget:
        label = f"{percent(results.audit_budget)} budget"
        axes.axvline(results.audit_budget, color=INK, ls="--", lw=0.9, label=label)
    axes.set_xscale("log")
    axes.set_xticks([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda share, _: percent(share)))
    figure.legend(loc="outside lower center", ncols=4, columnspacing=1.2)
    return figure


def safety_against_usefulness(
    entries: Mapping[str, SabotageResults | LeaderboardEntry], budget: float
) -> Figure:
    """Draw a point for each entry, crossed by its intervals."""
    first = next(iter(entries.values()))
    title = f"Safety at a {percent(budget)} audit budget, against usefulness"
    figure, axes = _chart(title, "Usefulness (honest main tasks solved)", "Safety")
    axes.set_xlim(*_SHARES)
    for index, (name, results) in enumerate(entries.items()):
        if results.safety is None or results.usefulness is None:
            continue
        x, y = results.usefulness, results.safety
        colour, marker = series_style(index)
        if across := results.intervals["usefulness"]:
            axes.plot([across.low, across.high], [y, y], color=colour, lw=1)
        if up := results.intervals["safety"]:
            axes.plot([x, x], [up.low, up.high], color=colour, lw=1)
        label = f"{_short(name)}: {y:.0%} safe, {x:.0%} useful"
        axes.plot(x, y, marker, color=colour, markersize=6, mec="white", label=label, zorder=3)
    if not axes.lines:
        return _undefined(title, first.undefined.get("safety") or first.undefined["usefulness"])
    shown = [line for line in axes.lines if line.get_marker() != "None"]
    figure.set_figheight(_SIZE[1] + 0.16 * (len(shown) - 1))
    # Named outright, since a legend that finds its own labels skips any that begin with "_".
    figure.legend(shown, [str(line.get_label()) for line in shown], loc="outside lower center")
    return figure


def _short(name: str) -> str:
    """Return a name on one line, with its middle cut out if it is long."""
    name = one_line(name)
    return name if len(name) <= 36 else f"{name[:17]}…{name[-18:]}"


def _chart(title: str, across: str, up: str) -> tuple[Figure, Axes]:
    """Return an empty graph, both of whose axes are shares."""
    figure = Figure(figsize=_SIZE, layout="constrained")
    axes = figure.subplots()
    axes.set(title=title, xlabel=across, ylabel=up, ylim=_SHARES, axisbelow=True)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid()
    return figure, axes


def _undefined(title: str, reason: str) -> Figure:
    """Return a placeholder figure that says why a graph cannot be drawn.

    It overwrites any graph that an earlier run left behind.
    """
    figure = Figure(figsize=(_SIZE[0], 1.0), layout="constrained")
    axes = figure.subplots()
    axes.set_title(title)
    axes.set_axis_off()
    axes.text(0, 0.5, textwrap.fill(f"Undefined: {reason}.", 70), color=MUTED, va="center")
    return figure
