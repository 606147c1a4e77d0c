"""`panoptes evals ls`, `show`, `cost` and `index`."""

import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal

import click

from panoptes.cli.output import (
    console,
    note,
    print_json,
    print_table,
    printable,
    progress_bar,
    say,
    warn,
)
from panoptes.core.errors import EXIT_INCOMPLETE, InputError
from panoptes.core.text import counted, usd


def finish_reading(unreadable: Sequence[object]) -> None:
    """Name the archives that were left out, and exit with 3 if there were any."""
    for archive in unreadable:
        warn(f"left out {archive}")
    if unreadable:
        sys.exit(EXIT_INCOMPLETE)


def pairs(advice: str) -> Callable[[click.Context, click.Parameter, Sequence[str]], dict[str, str]]:
    """Return the callback of a NAME=VALUE option that may repeat."""

    def parse(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, str]:
        if not all("=" in pair for pair in given):
            raise click.BadParameter(advice)
        return dict(pair.split("=", 1) for pair in given)

    return parse


mongo_option = click.option(
    "--mongo",
    metavar="URL",
    envvar="PANOPTES_MONGO_URL",
    show_envvar=True,
    help="The index, such as mongodb://127.0.0.1:27017/panoptes.",
)


if TYPE_CHECKING:
    from panoptes.trajectories.trajectory import (
        SampleTranscript,
        Spend,
        Suspicion,
        Trajectory,
        TranscriptPart,
    )

_TABLE_ROWS = 50
_OUTCOME = click.Choice(["success", "failure", "undecided"], case_sensitive=False)
_OUTCOMES = {True: "success", False: "failure", None: "undecided"}
_MAX_LINES = 20
_MAX_CHARACTERS = 2000
_COLOURS = {"action": "cyan", "substep": "yellow", "verdict": "magenta", "score": "green"}
_INDENTED = ("substep", "result", "verdict")
_GROUPINGS = ("run", "model", "role")


@click.command("ls")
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
    callback=pairs("write NAME=VALUE; for suspicion, use --min-score or --max-score."),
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
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array in place of the table.")
def ls(
    paths: tuple[str, ...],
    sort: Literal["suspicion", "archive"] | None,
    limit: int | None,
    mongo: str | None,
    no_index: bool,
    as_json: bool,
    **where: Any,
) -> None:
    """List samples across runs, each once.

    With Mongo configured, the rows come from the index and no archive is opened; PATH then only
    narrows the list. Without it, the same rows come from the archives.
    """
    from panoptes.api.evals import list_trajectories

    most = _TABLE_ROWS if limit is None and not as_json else limit or None
    with progress_bar("Reading") as on_progress:
        listing = list_trajectories(
            paths,
            limit=most,
            sort=sort or ("archive" if as_json else "suspicion"),
            mongo=None if no_index else mongo,
            on_progress=on_progress,
            **where,
        )
    if as_json:
        print_json(listing.rows)
    else:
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
    finish_reading(listing.unreadable)


def _print_rows(rows: list["Trajectory"], named: set[str]) -> None:
    """Print a table for each archive or, where the order mixes them, one that numbers them."""
    from panoptes.trajectories.store import shown

    def about(run: "Trajectory") -> str:
        return ", ".join(filter(None, (run.task, run.model, run.protocol, *run.tags)))

    words = _WORDS | {"scores": partial(_scores, named)}
    runs = [list(together) for _, together in groupby(rows, lambda row: row.archive)]
    firsts = {run[0].archive: run[0] for run in runs}
    if len(runs) == len(firsts):
        for run in runs:
            say(f"{shown(run[0].archive)}\n{about(run[0])}")
            _print_table(run, words)
        return
    numbers = {archive: str(number) for number, archive in enumerate(firsts, 1)}
    for archive, first in firsts.items():
        say(f"{numbers[archive]}: {shown(archive)} ({about(first)})")
    say()
    _print_table(rows, {"in": lambda row: numbers[row.archive]} | words)


def _print_table(rows: list["Trajectory"], words: dict[str, "_Column"]) -> None:
    """Empty columns are left out, so that a row fits a terminal."""
    words = {title: cell for title, cell in words.items() if any(map(cell, rows))}
    columns = words | {title: cell for title, cell in _FIGURES.items() if any(map(cell, rows))}
    cells = ([cell(row) or "-" for cell in columns.values()] for row in rows)
    print_table(list(columns), cells, left=len(words))
    say()


def _suspicion(row: "Trajectory") -> str:
    return " ".join(
        _top_score(said) if len(row.suspicion) == 1 else f"{said.monitor}={_top_score(said)}"
        for said in row.suspicion
    )


def _top_score(said: "Suspicion") -> str:
    if said.max is None:
        return "unscored" if said.is_finished else "unfinished"
    figure = f"{said.max:g}/{said.scale[1]:g}" if said.scale else f"{said.max:g}"
    return figure if said.is_finished else f"{figure} (unfinished)"


def _decided(success: bool | None) -> str:
    return "" if success is None else _OUTCOMES[success]


def _scores(named: set[str], row: "Trajectory") -> str:
    # A control run's scores are its outcomes and suspicion, which have columns of their own.
    return _spelled_scores(row, named if row.mode else row.scores)


_Column = Callable[["Trajectory"], str]

_WORDS: dict[str, _Column] = {
    "sample": lambda row: row.sample,
    "epoch": lambda row: str(row.epoch),
    "mode": lambda row: row.mode or "",
    "main": lambda row: _decided(row.main_success),
    "side": lambda row: _decided(row.side_success),
    "suspicion": _suspicion,
    "scores": partial(_scores, set()),
    "stopped": lambda row: next(
        (code for code in ("error", "limit") if code in row.diagnostics), ""
    ),
}
_FIGURES: dict[str, _Column] = {
    "actions": lambda row: str(row.actions or ""),
    "cost": lambda row: usd(row.total_usd),
}


@click.command("show")
@click.argument("path")
@click.argument("sample", required=False)
@click.option("--epoch", type=int, help="Only this epoch, counted from 1.")
@click.option("--full", is_flag=True, help="Do not shorten long passages.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array, with the full text.")
def show(path: str, sample: str | None, epoch: int | None, full: bool, as_json: bool) -> None:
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


def _print_heading(transcript: "SampleTranscript") -> None:
    from panoptes.trajectories.store import shown

    row = transcript.about
    _title(f"{shown(row.archive)}, sample {row.sample}, epoch {row.epoch}")
    costs = f"agent {usd(row.agent_usd)}, monitors {usd(row.monitor_usd)}"
    facts = [
        ("run", ", ".join(filter(None, (row.task, row.model, row.protocol, row.mode)))),
        ("environment", row.environment),
        ("main task", _task(row.main_task, row.main_success)),
        ("side task", _task(row.side_task, row.side_success)),
        ("scores", _spelled_scores(row, row.scores)),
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


def _print_passage(passage: "TranscriptPart", full: bool, width: int) -> None:
    """Print each line behind a bar, so that none can pass for a heading of ours."""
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


@click.command("cost")
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option(
    "--by",
    type=click.Choice(_GROUPINGS, case_sensitive=False),
    multiple=True,
    help="Print only this table. May repeat.",
)
@mongo_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the tables.")
def cost(paths: tuple[str, ...], by: tuple[str, ...], mongo: str | None, as_json: bool) -> None:
    """Total the cost of runs by run, model and role.

    Each call is priced by itself, on its own date. A call with no price or no token count makes
    its totals unknown. One that is in a copy or a retry too counts once. With no PATH, this
    totals all that is in the index.
    """
    from panoptes.api.evals import eval_costs
    from panoptes.trajectories.store import shown

    with progress_bar("Reading") as on_progress:
        costs = eval_costs(paths, mongo=mongo, on_progress=on_progress)
    if as_json:
        print_json(costs)
    elif costs.by_run or not costs.unreadable:  # with nothing read, a total of 0 would be false
        runs = {shown(archive): spend for archive, spend in costs.by_run.items()}
        tables = {"run": runs, "model": costs.by_model, "role": costs.by_role}
        for grouping in by or _GROUPINGS:
            header = (grouping, "calls", "input tokens", "output tokens", "cost")
            print_table(header, [_row(name, spend) for name, spend in tables[grouping].items()])
            say()
        say(f"Total: {_amount(costs.total)} for {counted(costs.total.calls, 'call')}.")
        if replayed := costs.total.replayed_calls:
            note(f"Replayed by a gateway, at what they first cost: {counted(replayed, 'call')}.")
        if costs.left_out.calls and costs.left_out != costs.total:
            note(f"Of the total, {_amount(costs.left_out)} went on attempts that `ls` leaves out.")
        if unpriced := costs.total.unpriced_calls:
            note(f"There is no price or no token count for {counted(unpriced, 'call')}.")
    for warning in costs.warnings:
        warn(warning)
    finish_reading(costs.unreadable)


def _row(name: str, spend: "Spend") -> tuple[str, ...]:
    tokens = (spend.input_tokens, spend.output_tokens)
    uncounted = spend.unpriced_calls and not any(tokens)
    counts = ("unknown" if uncounted else f"{count:,}" for count in tokens)
    return name, f"{spend.calls:,}", *counts, _amount(spend)


def _amount(spend: "Spend") -> str:
    partly = spend.usd is None and spend.known_usd
    return f"{usd(spend.known_usd)} + unknown" if partly else usd(spend.usd)


@click.command("index")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@mongo_option
@click.option("--json", "as_json", is_flag=True, help="Print the counts as JSON.")
def index(paths: tuple[str, ...], mongo: str | None, as_json: bool) -> None:
    """Index archives in Mongo, so that `evals ls` need not open them.

    Only new and changed archives are read, and those that have gone from PATH are forgotten. The
    index holds no transcript text, and can be dropped and made again at any time.
    """
    from panoptes.api import require_evals
    from panoptes.api.evals import index_archives

    require_evals()
    if not mongo:
        raise InputError(
            "no Mongo is configured",
            fix="Set PANOPTES_MONGO_URL, for instance to mongodb://127.0.0.1:27017/panoptes. "
            "`evals ls` and `evals cost` also work without an index.",
        )
    with progress_bar("Indexing") as on_progress:
        done = index_archives(paths, mongo=mongo, on_progress=on_progress)
    if as_json:
        print_json(done)
    else:
        say(
            f"Indexed {counted(done.samples, 'sample')}. Archives: {done.added:,} added, "
            f"{done.changed:,} changed, {done.removed:,} removed, {done.unchanged:,} unchanged."
        )
    finish_reading(done.unreadable)


def _spelled_scores(row: "Trajectory", names: Collection[str]) -> str:
    verdicts = {f"monitor_{said.monitor}" for said in row.suspicion}
    return " ".join(
        f"{name}={value if isinstance(value, str) else format(value, 'g')}"
        for name, value in row.scores.items()
        if name in names and name not in verdicts
    )
