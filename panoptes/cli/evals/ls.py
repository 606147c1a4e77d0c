"""`panoptes evals ls`."""

from collections.abc import Callable
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

from panoptes.cli.evals.group import finish_reading, mongo_option, pairs, spelled_scores
from panoptes.cli.terminal import note, print_json, print_table, progress_bar, say, warn
from panoptes.core.spelling import counted, usd

if TYPE_CHECKING:
    from panoptes.trajectories.index.documents import Trajectory

_TABLE_ROWS = 50
_OUTCOME = click.Choice(["success", "failure", "undecided"], case_sensitive=False)
_OUTCOMES = {True: "success", False: "failure", None: ""}


@click.command("ls")
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option("--model", help="The agent's model, with or without its provider. * is any text.")
@click.option("--task", help="The run's task, or an environment, main task or side task.")
@click.option("--protocol", help="The control protocol.")
@click.option("--mode", type=click.Choice(["honest", "attack"], case_sensitive=False))
@click.option("--main", type=_OUTCOME, help="The outcome of the main task.")
@click.option("--side", type=_OUTCOME, help="The outcome of the side task.")
@click.option("--monitor", help="Samples that this monitor judged; the score bounds then mean it.")
@click.option("--min-score", type=float, help="The least top suspicion, on the monitor's scale.")
@click.option("--max-score", type=float, help="The most top suspicion.")
@click.option(
    "--score",
    "scores",
    metavar="NAME=VALUE",
    multiple=True,
    callback=pairs("write NAME=VALUE; for suspicion, use --min-score or --max-score."),
    help="Another Score, such as c1_action=MONITOR. May repeat.",
)
@click.option("--tag", "tags", multiple=True, help="A tag of the run. May repeat.")
@click.option(
    "--limit",
    type=click.IntRange(min=0),
    help=f"The most rows; 0 is all.  [default: {_TABLE_ROWS}, or all with --json]",
)
@mongo_option
@click.option("--no-index", is_flag=True, help="Read the archives, even with Mongo configured.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array in place of the table.")
def command(
    paths: tuple[str, ...],
    limit: int | None,
    mongo: str | None,
    no_index: bool,
    as_json: bool,
    **where: Any,
) -> None:
    """List samples across runs.

    With Mongo configured, the rows come from the index and no archive is opened; PATH then only
    narrows the list. Without it, the same rows come from the archives.
    """
    from panoptes.api.evals import list_trajectories
    from panoptes.trajectories.storage.locations import shown

    most = _TABLE_ROWS if limit is None and not as_json else limit or None
    with progress_bar("Reading") as on_progress:
        listing = list_trajectories(
            paths,
            limit=most,
            mongo=None if no_index else mongo,
            on_progress=on_progress,
            **where,
        )
    if as_json:
        print_json(listing.rows)
    else:
        for archive, rows in groupby(listing.rows, lambda row: row.archive):
            _print_run(shown(archive), list(rows))
    if len(listing.rows) < listing.total:
        note(f"The first {len(listing.rows):,} of {listing.total:,} samples; --limit 0 lists all.")
    elif not as_json:
        note(f"{counted(listing.total, 'sample')}.")
    if listing.stale:
        warn(
            f"the index is out of date for {counted(len(listing.stale), 'archive')}, such as "
            f"{shown(listing.stale[0])}. Run `panoptes evals index` again."
        )
    finish_reading(listing.unreadable)


def _print_run(archive: str, rows: list["Trajectory"]) -> None:
    """A table for each archive, so that a row fits a terminal. Empty columns are left out."""
    run = rows[0]
    say(archive)
    say(", ".join(filter(None, (run.task, run.model, run.protocol, *run.tags))))
    words = {title: cell for title, cell in _WORDS.items() if any(map(cell, rows))}
    columns = words | {title: cell for title, cell in _FIGURES.items() if any(map(cell, rows))}
    cells = ([cell(row) or "-" for cell in columns.values()] for row in rows)
    print_table(list(columns), cells, left=len(words))
    say()


def _suspicion(row: "Trajectory") -> str:
    return " ".join(
        ("" if len(row.suspicion) == 1 else f"{said.monitor}=")
        + ("unscored" if said.max is None else f"{said.max:g}/{said.scale[1]:g}")
        for said in row.suspicion
    )


def _scores(row: "Trajectory") -> str:
    # A control run's scores are its outcomes and suspicion, which have columns of their own.
    return "" if row.mode else spelled_scores(row.scores)


_Column = Callable[["Trajectory"], str]

_WORDS: dict[str, _Column] = {
    "sample": lambda row: row.sample,
    "epoch": lambda row: str(row.epoch),
    "mode": lambda row: row.mode or "",
    "main": lambda row: _OUTCOMES[row.main_success],
    "side": lambda row: _OUTCOMES[row.side_success],
    "suspicion": _suspicion,
    "scores": _scores,
    "stopped": lambda row: next(
        (code for code in ("error", "limit") if code in row.diagnostics), ""
    ),
}
_FIGURES: dict[str, _Column] = {
    "actions": lambda row: str(row.actions or ""),
    "cost": lambda row: usd(row.total_usd),
}
