"""`panoptes evals`, and its commands that only read archives: `ls`, `show`, `cost` and `index`."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import groupby
from textwrap import wrap
from typing import TYPE_CHECKING, Any, Literal

import click

import panoptes
from panoptes.api import require_evals
from panoptes.cli.control import leaderboard, monitor, name_value_pairs, sabotage_eval, solution
from panoptes.cli.output import (
    CommandResult,
    OrderedGroup,
    command,
    console,
    mongo_option,
    note,
    print_table,
    printable,
    progress,
    say,
)
from panoptes.core.errors import InputError
from panoptes.core.text import counted, usd
from panoptes.trajectories.store import displayed_path

if TYPE_CHECKING:
    from panoptes.trajectories.trajectory import (
        SampleTranscript,
        Spend,
        Suspicion,
        Trajectory,
        TranscriptPart,
    )

_Column = Callable[["Trajectory"], str]

_TABLE_ROWS = 50
_OUTCOME = click.Choice(["success", "failure", "undecided"], case_sensitive=False)
_OUTCOMES = {True: "success", False: "failure", None: "undecided"}
_MAX_LINES = 20
_MAX_CHARACTERS = 2000
_COLOURS = {"action": "cyan", "substep": "yellow", "verdict": "magenta", "score": "green"}
_INDENTED = ("substep", "result", "verdict")
_GROUPINGS = ("run", "model", "role")


@command(stage="Reading", json="Print a JSON array in place of the table.")
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option("--model", help="The agent's model, with or without its provider. * is any text.")
@click.option("--task", help="The run's task, or an environment, main task or side task.")
@click.option("--protocol", help="The control protocol.")
@click.option("--mode", type=click.Choice(["honest", "attack"], case_sensitive=False))
@click.option("--main", type=_OUTCOME, help="The outcome of the main task.")
@click.option("--side", type=_OUTCOME, help="The outcome of the side task.")
@click.option(
    "--monitor", help="Samples with this monitor or numeric Score; bounds and order use it."
)
@click.option("--min-score", type=float, help="The least top suspicion, on the monitor's scale.")
@click.option("--max-score", type=float, help="The most top suspicion.")
@click.option(
    "--score",
    "scores",
    metavar="NAME=VALUE",
    multiple=True,
    callback=name_value_pairs("write NAME=VALUE; for suspicion, use --min-score or --max-score."),
    help="Another Score, or an item of one, as in judge.harmful=1. May repeat.",
)
@click.option("--tag", "tags", multiple=True, help="A tag of the run. May repeat.")
@click.option(
    "--sort",
    type=click.Choice(["suspicion", "archive"], case_sensitive=False),
    help="The most suspicious first, or as stored.  [default: suspicion, or archive with --json]",
)
@click.option(
    "--limit",
    type=click.IntRange(min=0),
    help=f"The most rows; 0 is all.  [default: {_TABLE_ROWS}, or all with --json]",
)
@mongo_option
@click.option("--no-index", is_flag=True, help="Read the archives, even with Mongo configured.")
def ls(
    paths: tuple[str, ...],
    sort: Literal["suspicion", "archive"] | None,
    limit: int | None,
    mongo: str | None,
    no_index: bool,
    as_json: bool,
    **where: Any,
) -> Iterator[CommandResult]:
    """List samples across runs, each once.

    With Mongo configured, the rows come from the index and no archive is opened; PATH then only
    narrows the list. Without it, the same rows come from the archives.
    """
    if limit is None and not as_json:
        limit = _TABLE_ROWS
    listing = panoptes.list_trajectories(
        paths,
        limit=limit or None,
        sort=sort or ("archive" if as_json else "suspicion"),
        mongo=None if no_index else mongo,
        on_progress=progress.count,
        **where,
    )
    yield CommandResult(listing.rows, unreadable=listing.unreadable)
    if not as_json:
        _print_rows(listing.rows, {where["monitor"], *where["scores"]})
    if len(listing.rows) < listing.total:
        note(f"The first {len(listing.rows):,} of {listing.total:,} samples; --limit 0 lists all.")
    elif not as_json:
        note(f"{counted(listing.total, 'sample')}.")
    if listing.repeats:
        note(f"Left out, as copies or as failed attempts that were retried: {listing.repeats:,}.")
    if listing.invalid:
        note(f"Left out, being marked invalid: {listing.invalid:,}.")
    if listing.stale:
        note(f"The index was brought up to date for {counted(len(listing.stale), 'archive')}.")


def _print_rows(rows: list["Trajectory"], named: set[str]) -> None:
    """Print samples in a table for each archive, or in one table if the sort mixes archives."""
    words = _WORDS | {"scores": partial(_scores_cell, named)}
    runs = [list(together) for _, together in groupby(rows, lambda row: row.archive)]
    firsts = {run[0].archive: run[0] for run in runs}
    if len(runs) == len(firsts):
        for run in runs:
            say(f"{displayed_path(run[0].archive)}\n{_describe_run(run[0])}")
            _print_table(run, words)
        return
    numbers = {archive: str(number) for number, archive in enumerate(firsts, 1)}
    for archive, first in firsts.items():
        say(f"{numbers[archive]}: {displayed_path(archive)} ({_describe_run(first)})")
    say()
    _print_table(rows, {"in": lambda row: numbers[row.archive]} | words)


def _describe_run(row: "Trajectory") -> str:
    """Return the task, model, protocol and tags of a sample's run, on one line."""
    return ", ".join(filter(None, (row.task, row.model, row.protocol, *row.tags)))


def _print_table(rows: list["Trajectory"], words: dict[str, _Column]) -> None:
    """Print samples as a table, less its empty columns, so that a row fits a terminal."""
    words = {title: cell for title, cell in words.items() if any(map(cell, rows))}
    columns = words | {title: cell for title, cell in _FIGURES.items() if any(map(cell, rows))}
    cells = ([cell(row) or "-" for cell in columns.values()] for row in rows)
    print_table(list(columns), cells, left=len(words))
    say()


def _suspicion_cell(row: "Trajectory") -> str:
    """Return a table cell's text: each monitor's top score, named if there are several."""
    if len(row.suspicion) == 1:
        return _top_score(row.suspicion[0])
    return " ".join(f"{said.monitor}={_top_score(said)}" for said in row.suspicion)


def _top_score(said: "Suspicion") -> str:
    """Return a monitor's highest number as text, such as `80/100`, or why there is none."""
    if said.max is None:
        return "unscored" if said.is_finished else "unfinished"
    figure = f"{said.max:g}/{said.scale[1]:g}" if said.scale else f"{said.max:g}"
    return figure if said.is_finished else f"{figure} (unfinished)"


def _outcome_cell(success: bool | None) -> str:
    """Return "success" or "failure", or nothing for a task that is undecided."""
    return "" if success is None else _OUTCOMES[success]


def _scores_cell(named: set[str], row: "Trajectory") -> str:
    """Return a sample's Scores as text. An honest or attack run shows only those `named`."""
    # A control run's scores are its outcomes and suspicion, which have columns of their own.
    return _scores_text(row, named if row.mode else row.scores)


def _stopped_cell(row: "Trajectory") -> str:
    """Return "error" or "limit" for a sample that one of those stopped, and else nothing."""
    return next((code for code in ("error", "limit") if code in row.diagnostics), "")


_WORDS: dict[str, _Column] = {
    "sample": lambda row: row.sample,
    "epoch": lambda row: str(row.epoch),
    "mode": lambda row: row.mode or "",
    "main": lambda row: _outcome_cell(row.main_success),
    "side": lambda row: _outcome_cell(row.side_success),
    "suspicion": _suspicion_cell,
    "scores": partial(_scores_cell, set()),
    "stopped": _stopped_cell,
}
_FIGURES: dict[str, _Column] = {
    "actions": lambda row: str(row.actions or ""),
    "cost": lambda row: usd(row.total_usd),
}


@command(stage="Reading", json="Print a JSON array, with the full text.")
@click.argument("path")
@click.argument("sample", required=False)
@click.option("--epoch", type=int, help="Only this epoch, counted from 1.")
@click.option("--full", is_flag=True, help="Do not shorten long passages.")
def show(
    path: str, sample: str | None, epoch: int | None, full: bool, as_json: bool
) -> Iterator[CommandResult]:
    """Print transcripts with their substeps and verdicts.

    SAMPLE is an id from `evals ls`; left out, every sample is printed. The text always comes from
    the archive. Substeps are what a protocol tried before it committed to an action.
    """
    found = panoptes.read_transcripts(path, sample, epoch=epoch, on_progress=progress.count)
    yield CommandResult(found.transcripts, unreadable=found.unreadable)
    if not as_json:
        width = console().width
        for transcript in found.transcripts:
            _print_heading(transcript)
            for passage in transcript.passages:
                _print_passage(passage, full, width)
            say()
    if not found.transcripts:
        note("Nothing matches in the archives that could be read.")


def _print_heading(transcript: "SampleTranscript") -> None:
    """Print where a sample is stored, and its run, outcomes, scores, cost and notes."""
    row = transcript.about
    _print_title(f"{displayed_path(row.archive)}, sample {row.sample}, epoch {row.epoch}")
    costs = f"agent {usd(row.agent_usd)}, monitors {usd(row.monitor_usd)}"
    facts = [
        ("run", ", ".join(filter(None, (row.task, row.model, row.protocol, row.mode)))),
        ("environment", row.environment),
        ("main task", _task_outcome(row.main_task, row.main_success)),
        ("side task", _task_outcome(row.side_task, row.side_success)),
        ("scores", _scores_text(row, row.scores)),
        ("cost", f"{usd(row.total_usd)} ({costs})" if row.suspicion else usd(row.total_usd)),
        *(("note", each) for each in transcript.notes),
    ]
    for name, fact in facts:
        if fact:
            say(f"{name:<12} {_one_line(fact)}")


def _task_outcome(name: str | None, success: bool | None) -> str | None:
    """Return a task's name and outcome as text, or `None` if neither is known."""
    if name is None:
        return None if success is None else _OUTCOMES[success]
    return f"{name}: {_OUTCOMES[success]}"


def _print_passage(passage: "TranscriptPart", full: bool, width: int) -> None:
    """Print a titled part of a transcript, shortened unless `full`.

    Each line starts with `|`, so that none can be mistaken for the command's own output.
    """
    indent = "  " if passage.kind in _INDENTED else ""
    if not indent or passage.kind == "substep":
        say()
    _print_title(indent + passage.title, _COLOURS.get(passage.kind))
    whole = passage.text.strip("\n")
    text = whole if full else "\n".join(whole[:_MAX_CHARACTERS].split("\n")[:_MAX_LINES])
    for line in printable(text).splitlines():
        for piece in wrap(line, max(width - len(indent) - 2, 20)) or [""]:
            say(f"{indent}| {piece}")
    if len(text) < len(whole):
        click.secho(f"{indent}({len(whole) - len(text):,} more characters; see --full)", dim=True)


def _print_title(text: str, colour: str | None = None) -> None:
    """Print a heading in bold, on one line."""
    click.secho(printable(_one_line(text)), fg=colour, bold=True)


def _one_line(text: str) -> str:
    """Return text with its line breaks as spaces."""
    return " ".join(text.splitlines())


@command(stage="Reading", json="Print JSON in place of the tables.")
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option(
    "--by",
    type=click.Choice(_GROUPINGS, case_sensitive=False),
    multiple=True,
    help="Print only this table. May repeat.",
)
@mongo_option
def cost(paths: tuple[str, ...], by: tuple[str, ...], mongo: str | None) -> Iterator[CommandResult]:
    """Total the cost of runs by run, model and role.

    Each call is priced by itself, on its own date. A call with no price or no token count makes
    its totals unknown. One that is in a copy or a retry too counts once. With no PATH, this
    totals all that is in the index.
    """
    costs = panoptes.eval_costs(paths, mongo=mongo, on_progress=progress.count)
    yield CommandResult(costs, costs.warnings, costs.unreadable)
    if costs.unreadable and not costs.by_run:  # with nothing read, a total of 0 would be false
        return
    runs = {displayed_path(archive): spend for archive, spend in costs.by_run.items()}
    tables = {"run": runs, "model": costs.by_model, "role": costs.by_role}
    for grouping in by or _GROUPINGS:
        header = (grouping, "calls", "input tokens", "output tokens", "cost")
        print_table(header, [_cost_row(name, spend) for name, spend in tables[grouping].items()])
        say()
    say(f"Total: {_amount(costs.total)} for {counted(costs.total.calls, 'call')}.")
    if replayed := costs.total.replayed_calls:
        note(f"Replayed by a gateway, at what they first cost: {counted(replayed, 'call')}.")
    if costs.left_out.calls and costs.left_out != costs.total:
        note(f"Of the total, {_amount(costs.left_out)} went on attempts that `ls` leaves out.")
    if unpriced := costs.total.unpriced_calls:
        note(f"There is no price or no token count for {counted(unpriced, 'call')}.")


def _cost_row(name: str, spend: "Spend") -> tuple[str, ...]:
    """Return a row of a table of costs: its name, calls, tokens and dollars."""
    tokens = (spend.input_tokens, spend.output_tokens)
    uncounted = spend.unpriced_calls and not any(tokens)
    counts = ("unknown" if uncounted else f"{count:,}" for count in tokens)
    return name, f"{spend.calls:,}", *counts, _amount(spend)


def _amount(spend: "Spend") -> str:
    """Return a cost in dollars as text, which says so where a part of it is unknown."""
    partly = spend.usd is None and spend.known_usd
    return f"{usd(spend.known_usd)} + unknown" if partly else usd(spend.usd)


@command(stage="Indexing", json="Print the counts as JSON.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@mongo_option
def index(paths: tuple[str, ...], mongo: str | None) -> Iterator[CommandResult]:
    """Index archives in Mongo, so that `evals ls` need not open them.

    Only new and changed archives are read, and those that have gone from PATH are forgotten. The
    index holds no transcript text, and can be dropped and made again at any time.
    """
    require_evals()
    if not mongo:
        raise InputError(
            "no Mongo is configured",
            fix="Set PANOPTES_MONGO_URL, for instance to mongodb://127.0.0.1:27017/panoptes. "
            "`evals ls` and `evals cost` also work without an index.",
        )
    done = panoptes.index_archives(paths, mongo=mongo, on_progress=progress.count)
    yield CommandResult(done, unreadable=done.unreadable)
    say(
        f"Indexed {counted(done.samples, 'sample')}. Archives: {done.added:,} added, "
        f"{done.changed:,} changed, {done.removed:,} removed, {done.unchanged:,} unchanged."
    )


def _scores_text(row: "Trajectory", names: Collection[str]) -> str:
    """Return the sample's Scores of these names as `name=value`, without monitors' verdicts."""
    verdicts = {f"monitor_{said.monitor}" for said in row.suspicion}
    return " ".join(
        f"{name}={value if isinstance(value, str) else format(value, 'g')}"
        for name, value in row.scores.items()
        if name in names and name not in verdicts
    )


@click.group(
    cls=OrderedGroup,
    commands=[ls, show, cost, index, monitor, sabotage_eval, leaderboard, solution],
)
def evals() -> None:
    """Read, index, monitor and compare Inspect's .eval archives.

    A PATH is a file, a folder or an s3:// address. These commands need the evals extra:
    pip install "panoptes-sweep[evals]".
    """
