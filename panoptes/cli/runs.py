"""The commands that run a sweep, watch it, steer it and look after its batches."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import click

import panoptes
from panoptes.cli.engine import (
    cost_line,
    ended_early_lines,
    engine_options,
    exit_code_of,
    print_estimate,
    print_log_messages,
    print_summary,
    rate_and_time_left,
    state_line,
)
from panoptes.cli.output import (
    CommandResult,
    command,
    console,
    print_json,
    print_table,
    printable,
    say,
    study_argument,
    table,
    unless_closed,
)
from panoptes.core.errors import EXIT_INCOMPLETE
from panoptes.core.text import counted, listed, usd

if TYPE_CHECKING:
    from rich.console import RenderableType

    from panoptes.dispatch.backlog import FailureGroup
    from panoptes.dispatch.batch.poller import BatchStatus
    from panoptes.dispatch.progress import ModelProgress, Progress

_USUAL_FIX = "Run again. If the same cells fail again, the cause is probably in their prompts."


@command(stage="Planning the calls")
@study_argument
@click.option(
    "--model", "models", metavar="NAME", multiple=True, help="Only this model. May repeat."
)
@click.option(
    "--precision",
    type=click.FloatRange(0, min_open=True),
    metavar="HALF_WIDTH",
    help="Stop each model once its primary effects are this tight, such as 0.05 for a rate.",
)
@engine_options
def run(
    study: Path,
    models: Sequence[str],
    precision: float | None,
    engine: "panoptes.Engine",
    dry_run: bool,
) -> Iterator[CommandResult]:
    """Buy and log every answer that the study lacks.

    Running again resumes, and buys only missing and failed cells. Exits 3 if some are left.
    """
    if dry_run:
        estimate = panoptes.estimate(study, models=models, engine=engine)
        yield CommandResult()
        print_estimate(estimate)
        return
    summary = panoptes.run(study, models=models, engine=engine, precision=precision)
    yield CommandResult(exit_code=exit_code_of(summary))
    with unless_closed(sys.stdout):
        if precision:
            for notice in summary.notices:
                say(notice)
        print_summary(summary)


@command(stage="Reading the logs", json="Print JSON; with --watch, a line each time.")
@study_argument
@click.option("--watch", is_flag=True, help="Keep showing it, until Ctrl-C.")
def status(study: Path, watch: bool, as_json: bool) -> Iterator[CommandResult]:
    """Show cells planned, done and failed, and their cost.

    It also says how the last run ended. During a run, it shows any trouble, and each model's rate,
    its time left and the limit that holds it back.
    """
    from panoptes.api.runs import follow_status

    updates = follow_status(study)
    if watch:
        with suppress(KeyboardInterrupt):
            first = next(updates)
            yield CommandResult()
            _watch(chain([first], updates), as_json)
        return
    found = next(updates)
    yield CommandResult(found)
    if not as_json:
        console().print(_status_page(found))


def _watch(updates: Iterable["Progress"], as_json: bool) -> None:
    """Print a new status every second: in place on a terminal, and else one after another."""
    from rich.live import Live

    screen = console()
    with Live(console=screen, auto_refresh=False) as live:
        for found in updates:
            if as_json:
                print_json(found, one_line=True)
            elif screen.is_terminal:
                live.update(_status_page(found), refresh=True)
            else:
                screen.print(_status_page(found))
            time.sleep(1)


def _status_page(found: "Progress") -> "RenderableType":
    """Return what `status` shows: a table of the models, and then the cost, state and notices."""
    from msgspec.structs import asdict
    from rich.console import Group
    from rich.text import Text

    if not found.models:
        return "This study plans no calls. `panoptes show` prints what was imported into it."
    header = ["model", "planned", "done", "failed", "cost", "cells/min", "left", "bound by"]
    rows = [[name, *_status_cells(m), m.binds or "-"] for name, m in found.models.items()]
    rows.append(["total", *_status_cells(found), ""])
    width = len(header) if found.running else header.index("cells/min")
    lines = [cost_line(found), state_line(found)]
    for name, model in found.models.items():
        limits = asdict(model.limits) if model.limits else {}
        if stated := [f"{key} = {value:,.0f}" for key, value in limits.items() if value]:
            lines.append(f"Limits in force for {name}: {', '.join(stated)}.")
    lines += ended_early_lines(found)
    if waiting := sum(model.in_batches for model in found.models.values()):
        lines.append(f"{waiting:,} cells wait in batches: see `panoptes batches`.")
    return Group(
        table(header[:width], [row[:width] for row in rows]),
        *(printable(line) for line in lines if line),
        *(Text(printable(notice), style="bold yellow") for notice in found.notices),
    )


def _status_cells(part: "Progress | ModelProgress") -> list[str]:
    """Return the cells planned, done and failed, the cost, the rate and the time left, as text."""
    counts = (f"{count:,}" for count in (part.planned, part.done, part.failed))
    return [*counts, usd(part.cost_usd), *rate_and_time_left(part)]


@command(stage="Reading the logs", json="Print JSON, which names every vignette.")
@study_argument
def failures(study: Path) -> Iterator[CommandResult]:
    """Show what failed and why, grouped, with the fix.

    A failure is left out once its cell has an answer, or the specs no longer ask for that cell.
    """
    groups = panoptes.failures(study)
    yield CommandResult(groups)
    if not groups:
        say("No cell is missing an answer because of a failure.")
        return
    for group in groups:
        _print_failure_group(group)
    again = " Running again tries only the cells that have no answer."
    are_all_imported = all(group.cause == "imported" for group in groups)
    say(f"In all, {_failed_cells_phrase(groups)}.{'' if are_all_imported else again}")


def _print_failure_group(group: "FailureGroup") -> None:
    """Print one model's failures of one cause: the error, its fix, where and when."""
    from rich.table import Table

    name = group.name if group.log == "responses" else f"{group.name} (as a coder)"
    heading = f"{name}, {group.cause}: {_failed_cells_phrase([group])}"
    console().print(printable(heading), style="bold")
    grid = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    grid.add_column(style="dim")
    grid.add_column(overflow="fold")
    grid.add_row("error", printable(group.message))
    grid.add_row("fix", printable(group.fix or _USUAL_FIX))
    grid.add_row("where", printable(listed(group.vignette_ids, 3)))
    grid.add_row("last", f"{group.last_at.astimezone():%Y-%m-%d %H:%M %Z}")
    console().print(grid)
    say()


def _failed_cells_phrase(groups: Sequence["FailureGroup"]) -> str:
    """Return the groups' totals in words, as in "3 cells failed and 1 cell due another try"."""
    totals = {
        "failed": sum(group.failed for group in groups),
        "due another try": sum(group.unfinished for group in groups),
    }
    return " and ".join(f"{counted(n, 'cell')} {state}" for state, n in totals.items() if n)


@command()
@study_argument
def pause(study: Path) -> None:
    """Have a run begin no new call until `resume`."""
    panoptes.pause(study)
    say("The run is pausing. Its calls in flight are still logged.")


@command()
@study_argument
def resume(study: Path) -> None:
    """Let a paused run go on."""
    panoptes.resume(study)
    say("The run goes on.")


@command()
@study_argument
def stop(study: Path) -> None:
    """End a run from another terminal, as Ctrl-C would."""
    panoptes.stop(study)
    say("The run ends once its calls in flight are logged.")


@command("list", stage="Asking the providers", json="Print JSON.")
@study_argument
def list_(study: Path) -> Iterator[CommandResult]:
    """Show every batch, and how far the open ones have got."""
    found = panoptes.list_batches(study)
    yield CommandResult(found, _batch_warnings(found))
    _print_batches(found, "There are no batches. `panoptes run --batch` submits them.")
    if any(batch.state in ("ended", "unconfirmed") for batch in found):
        say(f"Run `panoptes batches collect {study}` to log what has ended.")


@command(stage="Collecting the batches")
@study_argument
@click.option("--wait", is_flag=True, help="Wait until every batch has ended.")
def collect(study: Path, wait: bool) -> Iterator[CommandResult]:
    """Log the results of batches that have ended. Exits 3 if some are still open."""
    print_log_messages()
    yield from _report_collected(panoptes.collect_batches(study, wait=wait), study)


@command(stage="Cancelling the batches")
@study_argument
@click.argument("ids", nargs=-1)
@click.option(
    "--abandon",
    is_flag=True,
    help="Give up the named batches if their provider cannot account for them. Their cells can "
    "then be bought again, and their worst case stays reserved.",
)
def cancel(study: Path, ids: Sequence[str], abandon: bool) -> Iterator[CommandResult]:
    """Cancel every open batch, or those with these IDS.

    What a batch had already answered is billed, and is logged; its other cells are to do again.
    Exits 3 if some have yet to be collected.
    """
    print_log_messages()
    yield from _report_collected(panoptes.cancel_batches(study, ids, abandon=abandon), study)


@click.group(commands=[list_, collect, cancel])
def batches() -> None:
    """List, collect or cancel the batches that `run --batch` submitted.

    STUDY may also be a monitor's work folder. None of these buys anything.
    """


def _report_collected(found: Sequence["BatchStatus"], study: Path) -> Iterator[CommandResult]:
    """Yield the result of collecting or cancelling batches, and then print what is left to do."""
    some_are_open = any(batch.open for batch in found)
    yield CommandResult(
        warnings=_batch_warnings(found), exit_code=EXIT_INCOMPLETE if some_are_open else 0
    )
    _print_batches(found, "No batch is open.")
    if some_are_open:
        say(f"Some are still open. Run `panoptes batches collect {study}` later.")
    elif any(batch.answered < batch.requests for batch in found):
        say("The cells that got no answer are still to do.")


def _batch_warnings(found: Sequence["BatchStatus"]) -> list[str]:
    """Return a warning for each batch that is in trouble."""
    return [f"{batch.id}: {batch.trouble}" for batch in found if batch.trouble]


def _print_batches(found: Sequence["BatchStatus"], if_none: str) -> None:
    """Print a table of the batches, or the sentence `if_none`."""
    if not found:
        say(if_none)
        return
    rows = [
        (
            batch.id,
            batch.name,
            f"{batch.submitted_at:%b %d %H:%M}",
            batch.state,
            f"{batch.answered:,}/{batch.requests:,}",
            usd(batch.reserved_usd) if batch.reserved_usd else "-",
        )
        for batch in found
    ]
    print_table(("batch", "model", "sent (UTC)", "state", "answered", "reserved"), rows, left=4)
