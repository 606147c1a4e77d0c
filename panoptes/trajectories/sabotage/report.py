"""The files of a sabotage evaluation and a leaderboard.

The same archives always give the same bytes, so nothing is dated.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from panoptes.analysis.charts import Axis, Mark, forest, styled_series
from panoptes.analysis.svg import data_url, one_line
from panoptes.study.files import write_whole
from panoptes.trajectories.sabotage import wording
from panoptes.trajectories.sabotage.leaderboard import Leaderboard, LeaderboardEntry
from panoptes.trajectories.sabotage.metrics import Scored
from panoptes.trajectories.sabotage.results import SabotageResults, say, templates

# Lone backticks stay, for the commands in warnings; so does an underscore inside a word.
_MARKUP = re.compile(r"[\\*\[\]<>&|~#$]|`(?=`)|(?<![^\W_])_|_(?![^\W_])")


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
        f"{wording.LABELS[name]} of each {board.by}, as in the table": ranking(entries, name)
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
    jinja = templates().overlay()
    jinja.filters = {**jinja.filters, "plain": _plain}
    return jinja.get_template(template).render(wording=wording, say=say, **values).encode()


def _plain(text: str) -> str:
    """Keep a name from an archive from being read as Markdown."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        write_whole(folder / name, content)


def ranking(entries: Mapping[str, LeaderboardEntry], figure_name: str) -> bytes:
    """Return an SVG of one figure, with a row for each entry, best first."""
    scale, unit = (1, "") if figure_name == "auc" else (100, "%")
    marks = []
    for name, standing in entries.items():
        found = standing.intervals[figure_name]
        figures = getattr(standing, figure_name), found and found.low, found and found.high
        estimate, low, high = (scale * np.array(figures, dtype=float)).tolist()
        title = wording.LABELS[figure_name]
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
    axis = Axis("With 95% intervals", -0.03 * scale, 1.03 * scale, unit=unit)
    return forest(marks, styled_series([""]), axis).svg()
