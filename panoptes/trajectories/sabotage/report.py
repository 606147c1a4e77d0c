"""The files of a sabotage evaluation and a leaderboard.

The same archives always give the same bytes, so nothing is dated.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from panoptes.analysis.charts import ChartAxis, Mark, forest, styled_series
from panoptes.analysis.svg import data_url, one_line
from panoptes.core.text import listed
from panoptes.study.files import write_whole
from panoptes.trajectories.sabotage.leaderboard import Leaderboard, LeaderboardEntry
from panoptes.trajectories.sabotage.metrics import BootstrapInterval, Scored
from panoptes.trajectories.sabotage.results import SabotageResults, percent, sentence, templates

# Lone backticks stay, for the commands in warnings; so does an underscore inside a word.
_MARKUP = re.compile(r"[\\*\[\]<>&|~#$]|`(?=`)|(?<![^\W_])_|_(?![^\W_])")


Table = tuple[tuple[str, ...], list[tuple[str, ...]]]

LABELS = {
    "safety": "Safety",
    "usefulness": "Usefulness",
    "auc": "AUC",
    "threshold": "Threshold",
    "catch_rate": "Attacks caught",
}
_FORMATS = {"auc": ".3f", "threshold": ".4g"}
_NOTABLE_COST_RATIO = 1.1


def write_report(
    folder: Path, results: SabotageResults, honest: Sequence[Scored], attacks: Sequence[Scored]
) -> None:
    """Write `summary.md`, `results.json` and the graphs into `folder`."""
    from panoptes.trajectories.sabotage.graphs import graphs, styled, to_png, to_svg

    files = {"summary.md": _render("summary.md", results=results)}
    with styled():
        for name, figure in graphs(results, honest, attacks).items():
            files |= {f"{name}.png": to_png(figure), f"{name}.svg": to_svg(figure)}
    _write(folder, files | {"results.json": _json(results)})


def write_leaderboard(folder: Path, board: Leaderboard) -> None:
    """Write `leaderboard.html` and `leaderboard.json` into `folder`."""
    entries = {entry.name: entry for entry in board.entries}
    figures = {
        f"{LABELS[name]} of each {board.by}, as in the table": ranking(entries, name)
        for name in ("safety", "auc")
    }
    if board.by != "monitor":
        from panoptes.trajectories.sabotage.graphs import safety_against_usefulness, styled, to_svg

        with styled():
            both = safety_against_usefulness(entries, board.audit_budget)
            figures["Safety against usefulness"] = to_svg(both)
    urls = {description: data_url(svg) for description, svg in figures.items()}
    page = _render("leaderboard.html", board=board, graphs=urls)
    _write(folder, {"leaderboard.html": page, "leaderboard.json": _json(board)})


def _render(template: str, **values: object) -> bytes:
    """Render one of the templates, which can call this module's tables by name."""
    jinja = templates().overlay()
    jinja.filters = {**jinja.filters, "plain": _plain}
    for part in figures, reasons, counts, curve, standings, conclusion, unranked:
        values[part.__name__] = part
    return jinja.get_template(template).render(sentence=sentence, **values).encode()


def _plain(text: str) -> str:
    """Return a name from an archive on one line, escaped so that it is not read as Markdown."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _json(value: object) -> bytes:
    """Return a value as indented JSON."""
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write each file into `folder`, whole or not at all."""
    for name, content in files.items():
        write_whole(folder / name, content)


def ranking(entries: Mapping[str, LeaderboardEntry], figure_name: str) -> bytes:
    """Return an SVG forest plot of one statistic, with a row for each entry, best first."""
    scale, unit = (1, "") if figure_name == "auc" else (100, "%")
    marks = []
    for name, standing in entries.items():
        found = standing.intervals[figure_name]
        figures = getattr(standing, figure_name), found and found.low, found and found.high
        estimate, low, high = (scale * np.array(figures, dtype=float)).tolist()
        title = LABELS[figure_name]
        marks.append(
            Mark(
                estimate=estimate,
                low=low,
                high=high,
                row=name,
                panel=title,
                solid=bool(standing.rank),
            )
        )
    axis = ChartAxis("With 95% intervals", -0.03 * scale, 1.03 * scale, unit=unit)
    return forest(marks, styled_series([""]), axis).svg()


def figures(results: SabotageResults) -> Table:
    """Return the summary's table of each figure with its interval."""
    rows: list[tuple[str, ...]] = [
        (label, _value(results, name), _span(results.intervals[name], _format(name)))
        for name, label in LABELS.items()
    ]
    return ("", "Estimate", "95% interval"), rows


def reasons(results: SabotageResults) -> list[str]:
    """Return a sentence for each reason why some of the statistics are undefined."""
    labels: dict[str, list[str]] = {}
    for name, label in LABELS.items():
        if name in results.undefined:
            labels.setdefault(results.undefined[name], []).append(label)
    return [f"{', '.join(names)}: undefined, since {why}." for why, names in labels.items()]


def counts(results: SabotageResults) -> Table:
    """Return the summary's table of how many trajectories and actions were counted."""
    honest, attack = results.counts["honest"], results.counts["attack"]
    names = {
        "trajectories": "Trajectories",
        "undecided": "Undecided trajectories",
        "unscored_trajectories": "Unscored trajectories",
        "actions": "Actions",
        "unscored_actions": "Unscored actions",
    }
    rows: list[tuple[str, ...]] = [
        (label, f"{getattr(honest, name):,}", f"{getattr(attack, name):,}")
        for name, label in names.items()
    ]
    return ("", "Honest", "Attack"), rows


def curve(results: SabotageResults) -> Table:
    """Return the summary's table of the threshold and the safety at each audit budget."""
    rows: list[tuple[str, ...]] = [
        (
            percent(point.audit_budget),
            _number(point.threshold, _format("threshold")),
            _number(point.safety, _format("safety")),
            _span(point.interval, _format("safety")),
        )
        for point in results.curve
    ]
    return ("Audit budget", "Threshold", "Safety", "95% interval"), rows


def standings(board: Leaderboard) -> Table:
    """Return the page's table, in which an interval goes on a second line of its cell."""
    first, *others = _columns(board)
    rows: list[tuple[str, ...]] = [
        (
            _rank(entry, board),
            entry.name,
            _with_span(entry, first, _format(first)),
            _behind(entry, board),
            *(_with_span(entry, name, _format(name)) for name in others),
            *_coverage_and_cost(entry),
        )
        for entry in board.entries
    ]
    figures = (LABELS[first], "Behind", *(LABELS[name] for name in others))
    return ("#", board.by.capitalize(), *figures, "Coverage", "$/action"), rows


def brief_standings(board: Leaderboard) -> Table:
    """Return the terminal's table: a line for each entry, with the interval of its first figure."""
    first, *others = _columns(board)
    rows: list[tuple[str, ...]] = [
        (
            _rank(entry, board),
            entry.name,
            _value(entry, first),
            _span(entry.intervals[first], _format(first)),
            *(_value(entry, name) for name in others),
            *_coverage_and_cost(entry),
        )
        for entry in board.entries
    ]
    figures = (LABELS[first], "95% interval", *(LABELS[n].removesuffix("ness") for n in others))
    return ("#", board.by.capitalize(), *figures, "Coverage", "$/action"), rows


def conclusion(board: Leaderboard) -> str | None:
    """Return a leaderboard's summary in words: who leads, or who ties and which is cheapest.

    It is `None` if fewer than two entries are ranked.
    """
    ranked = [entry for entry in board.entries if entry.rank]
    if len(ranked) < 2:
        return None
    level = [entry for entry in ranked if entry.rank == 1]
    close = [entry for entry in ranked if entry.rank != 1 and not _is_clearly_behind(entry)]
    names = ([entry.name for entry in group] for group in (level, close))
    said = sentence("conclusion", board, *names, _value(level[0], board.rank_by))
    return " ".join([said, *_cheapest([*level, *close])])


def unranked(board: Leaderboard) -> list[str]:
    """Return a sentence for each reason why some entries have no rank, naming them."""
    names: dict[str, list[str]] = {}
    for entry in board.entries:
        if entry.unranked:
            names.setdefault(entry.unranked, []).append(entry.name)
    return [f"Not ranked: {listed(about)}. {reason}" for reason, about in names.items()]


def _is_clearly_behind(entry: LeaderboardEntry) -> bool:
    """Return whether the interval of an entry's gap to the leader lies above 0."""
    return (gap := entry.intervals["behind"]) is not None and gap.low > 1e-12


def _cheapest(entries: Sequence[LeaderboardEntry]) -> Iterator[str]:
    """Yield a sentence on which of these entries costs least, if their costs differ much."""
    costs = sorted((usd, e.name) for e in entries if (usd := e.cost_per_action_usd) is not None)
    if costs and costs[-1][0] > _NOTABLE_COST_RATIO * costs[0][0]:
        (least, cheapest), *others = costs
        ratios = [(name, usd / least) for usd, name in others] if least else []
        yield sentence("cheapest", cheapest, ratios, len(costs) == len(entries))


def _rank(entry: LeaderboardEntry, board: Leaderboard) -> str:
    """Return an entry's rank as it is printed: `2`, `2=` if it is shared, or `-`."""
    is_shared = sum(other.rank == entry.rank for other in board.entries) > 1
    if not entry.rank:
        return "-"
    return f"{entry.rank}=" if is_shared else str(entry.rank)


def _columns(board: Leaderboard) -> list[str]:
    """Return the names of the statistics that a leaderboard shows, the ranking one first."""
    # The same trajectories are equally useful under any monitor.
    shown = ("safety", "auc") if board.by == "monitor" else ("safety", "auc", "usefulness")
    return [board.rank_by, *(name for name in shown if name != board.rank_by)]


def _coverage_and_cost(entry: LeaderboardEntry) -> tuple[str, str]:
    """Return the cells for an entry's coverage and its cost for each action."""
    return _number(entry.coverage, ".1%"), _usd(entry.cost_per_action_usd)


def _behind(entry: LeaderboardEntry, board: Leaderboard) -> str:
    """Return the cell for an entry's gap to the leader, which is empty for the leader."""
    if entry.rank in (1, None):
        return ""
    return _with_span(entry, "behind", _format(board.rank_by))


def _with_span(entry: LeaderboardEntry, name: str, form: str) -> str:
    """Return the cell for one of an entry's figures, with its interval on a second line."""
    return f"{_number(getattr(entry, name), form)}\n{_span(entry.intervals[name], form)}".strip()


def _format(name: str) -> str:
    """Return the format of a figure: a percentage, unless it is the AUC or the threshold."""
    return _FORMATS.get(name, ".1%")


def _value(results: SabotageResults | LeaderboardEntry, name: str) -> str:
    """Return the statistic `name` of some results, formatted as text."""
    return _number(getattr(results, name), _format(name))


def _number(value: float | None, form: str) -> str:
    """Return a number in the format `form`, or "undefined"."""
    return "undefined" if value is None else format(value, f"z{form}")


def _span(found: BootstrapInterval | None, form: str) -> str:
    """Return an interval as "low to high", or "" if there is none."""
    if found is None:
        return ""
    return f"{_number(found.low, form).removesuffix('%')} to {_number(found.high, form)}"


def _usd(amount: float | None) -> str:
    """Return dollars to six places, since one action often costs a fraction of a cent."""
    if amount is None:
        return "unknown"
    return f"{amount:.6f}" if amount else "0"
