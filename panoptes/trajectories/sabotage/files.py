"""Writing the reports. The same archives always give the same bytes, so nothing is dated."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from panoptes.analysis.style import data_url, styled, to_svg
from panoptes.study.logs.durable import write_whole
from panoptes.trajectories.sabotage import graphs, wording
from panoptes.trajectories.sabotage.audit import Scored
from panoptes.trajectories.sabotage.leaderboard import Leaderboard
from panoptes.trajectories.sabotage.results import Results

# Lone backticks stay, for the commands in warnings; so does an underscore inside a word.
_MARKUP = re.compile(r"[\\*\[\]<>&|~#$]|`(?=`)|(?<![^\W_])_|_(?![^\W_])")


def write_report(
    folder: Path, results: Results, honest: Sequence[Scored], attacks: Sequence[Scored]
) -> None:
    files = {"summary.md": _render("summary.md", results=results)}
    with styled():
        for name, figure in graphs.graphs(results, honest, attacks).items():
            picture = io.BytesIO()
            figure.savefig(picture, format="png", dpi=160)
            figure.set_layout_engine("none")  # laying it out is most of the cost
            files |= {f"{name}.png": picture.getvalue(), f"{name}.svg": to_svg(figure)}
    _write(folder, files | {"results.json": _json(results)})


def write_leaderboard(folder: Path, board: Leaderboard) -> None:
    entries = {entry.name: entry for entry in board.entries}
    with styled():
        figures = {
            f"{wording.LABELS[name]} of each {board.by}, as in the table": graphs.ranking(
                entries, name, f"{wording.LABELS[name]}, with its 95% interval"
            )
            for name in ("safety", "auc")
        }
        if board.by != "monitor":
            figures["Safety against usefulness"] = graphs.safety_against_usefulness(
                entries, board.audit_budget
            )
        urls = {description: data_url(to_svg(figure)) for description, figure in figures.items()}
    page = _render("leaderboard.html", board=board, graphs=urls)
    _write(folder, {"leaderboard.html": page, "leaderboard.json": _json(board)})


def _render(template: str, **values: object) -> bytes:
    jinja = Environment(
        loader=PackageLoader(__package__),
        autoescape=select_autoescape(),
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    jinja.filters["plain"] = _plain
    return jinja.get_template(template).render(wording=wording, **values).encode()


def _plain(text: str) -> str:
    """Keep a name from an archive from being read as Markdown."""
    return _MARKUP.sub(r"\\\g<0>", graphs.one_line(text))


def _json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        write_whole(folder / name, content)
