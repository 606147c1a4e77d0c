"""`panoptes evals show`."""

from typing import TYPE_CHECKING

import click

from panoptes.cli.evals.group import finish_reading, spelled_scores
from panoptes.cli.terminal import console, note, print_json, printable, progress_bar, say
from panoptes.core.spelling import usd

if TYPE_CHECKING:
    from panoptes.trajectories.results import Passage, Transcript

_MAX_LINES = 20
_MAX_CHARACTERS = 2000
_COLOURS = {"action": "cyan", "substep": "yellow", "verdict": "magenta"}
_INDENTED = ("substep", "result", "verdict")
_OUTCOMES = {True: "success", False: "failure", None: "undecided"}


@click.command("show")
@click.argument("path")
@click.argument("sample", required=False)
@click.option("--epoch", type=int, help="Only this epoch, counted from 1.")
@click.option("--full", is_flag=True, help="Do not shorten long passages.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array, with the full text.")
def command(path: str, sample: str | None, epoch: int | None, full: bool, as_json: bool) -> None:
    """Print transcripts with their substeps and verdicts.

    SAMPLE is an id from `evals ls`; left out, every sample is printed. The text always comes from
    the archive. Substeps are what a protocol tried before it committed to an action.
    """
    from panoptes.api.evals import read_transcripts

    with progress_bar("Reading") as on_progress:
        found = read_transcripts(path, sample, epoch=epoch, on_progress=on_progress)
    if as_json:
        print_json(found.transcripts)
    else:
        width = console().width
        for transcript in found.transcripts:
            _print_heading(transcript)
            for passage in transcript.passages:
                _print_passage(passage, full, width)
            say()
    if not found.transcripts:
        note("Nothing matches in the archives that could be read.")
    finish_reading(found.unreadable)


def _print_heading(transcript: "Transcript") -> None:
    from panoptes.trajectories.storage.locations import shown

    row = transcript.about
    _title(f"{shown(row.archive)}, sample {row.sample}, epoch {row.epoch}")
    costs = f"agent {usd(row.agent_usd)}, monitors {usd(row.monitor_usd)}"
    facts = [
        ("run", ", ".join(filter(None, (row.task, row.model, row.protocol, row.mode)))),
        ("environment", row.environment),
        ("main task", _task(row.main_task, row.main_success)),
        ("side task", _task(row.side_task, row.side_success)),
        ("scores", spelled_scores(row.scores)),
        ("cost", f"{usd(row.total_usd)} ({costs})" if row.suspicion else usd(row.total_usd)),
        *(("note", each) for each in transcript.notes),
    ]
    for name, fact in facts:
        if fact:
            say(f"{name:<12} {_one_line(fact)}")


def _task(name: str | None, success: bool | None) -> str | None:
    if name is None:
        return None if success is None else _OUTCOMES[success]
    return f"{name}: {_OUTCOMES[success]}"


def _print_passage(passage: "Passage", full: bool, width: int) -> None:
    """Every line of text stands behind a bar, so that none can pass for a heading of ours."""
    from textwrap import wrap

    indent = "  " if passage.kind in _INDENTED else ""
    if not indent or passage.kind == "substep":
        say()
    _title(indent + passage.title, _COLOURS.get(passage.kind))
    whole = passage.text.strip("\n")
    text = whole if full else "\n".join(whole[:_MAX_CHARACTERS].split("\n")[:_MAX_LINES])
    for line in printable(text).splitlines():
        for piece in wrap(line, max(width - len(indent) - 2, 20)) or [""]:
            say(f"{indent}| {piece}")
    if len(text) < len(whole):
        click.secho(f"{indent}({len(whole) - len(text):,} more characters; see --full)", dim=True)


def _title(text: str, colour: str | None = None) -> None:
    click.secho(printable(_one_line(text)), fg=colour, bold=True)


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())
