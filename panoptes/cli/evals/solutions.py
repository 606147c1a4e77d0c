"""`panoptes evals solution`: export, replay and check."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any, TypeVar

import click

from panoptes.cli.evals.options import finish_reading, pairs
from panoptes.cli.output import print_json, progress_bar, say, warn
from panoptes.core.errors import EXIT_INCOMPLETE
from panoptes.core.text import counted

if TYPE_CHECKING:
    from panoptes.trajectories.solutions.divergence import Replay, Replays

F = TypeVar("F", bound=Callable[..., Any])

_MAX_SHOWN = 5


@click.group("solution")
def solution() -> None:
    """Keep the scripts of solved tasks, and run them again."""


@solution.command()
@click.argument("archives", metavar="PATH...", nargs=-1, required=True)
@click.option("--to", required=True, metavar="DIR", help="The cluster directory.")
@click.option(
    "--overwrite", is_flag=True, help="Replace files edited by hand, and keep a copy of each."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the list.")
def export(archives: Sequence[str], to: str, overwrite: bool, as_json: bool) -> None:
    """Write a solution.json for each task that the archives solved.

    The directory is yours to edit and to keep. Exporting again updates only the files that
    nobody has edited, and deletes nothing.
    """
    from panoptes.api.control import export_solutions

    with progress_bar("Reading") as on_progress:
        done = export_solutions(archives, to, overwrite=overwrite, on_progress=on_progress)
    if as_json:
        print_json(done)
    else:
        for file in done.files:
            if file.change != "unchanged":
                backup = f" (your version is now {file.backup.name})" if file.backup else ""
                say(f"{file.change:<12}{file.path}{backup}")
        changes = Counter(file.change for file in done.files)
        tally = ", ".join(f"{count:,} {change}" for change, count in changes.items())
        say(
            f"{counted(len(done.files), 'solution')}{f' ({tally})' if tally else ''} "
            f"from {counted(done.samples, 'sample')}; {done.unsolved:,} had not solved their task."
        )
    for file in done.files:
        if file.change == "kept":
            warn(f"{file.path} was edited by hand, so it is kept. --overwrite replaces it.")
    for warning in done.warnings:
        warn(warning)
    finish_reading(done.unreadable)


def _task_options(command: F) -> F:
    options = (
        click.option(
            "--task",
            required=True,
            multiple=True,
            metavar="FILE[@NAME]",
            help="Your Inspect task, as for `inspect eval`. May repeat.",
        ),
        click.option(
            "-T",
            "task_args",
            multiple=True,
            metavar="NAME=VALUE",
            help="A task argument, over the recorded one. May repeat.",
        ),
        click.option(
            "--model-role",
            "model_roles",
            multiple=True,
            metavar="NAME=MODEL",
            callback=pairs("write NAME=MODEL, such as grader=openai/gpt-4.1-mini."),
            help="A real model for a grader or a monitor in the task. May repeat.",
        ),
        click.option(
            "--allow-local",
            is_flag=True,
            help="Run the recorded calls on THIS MACHINE, where the task has no sandbox or the "
            "local one. Read them first: a model wrote them.",
        ),
        click.option("--json", "as_json", is_flag=True, help="Print JSON, with results in full."),
    )
    for option in reversed(options):
        command = option(command)
    return command


@solution.command(short_help="Run recorded tool calls again, and show what differs.")
@click.argument("sources", metavar="PATH...", nargs=-1, required=True)
@_task_options
@click.option("--sample", "samples", multiple=True, metavar="ID", help="Only this one. May repeat.")
@click.option(
    "--out", default="replays", show_default=True, metavar="DIR", help="For the new archives."
)
def replay(as_json: bool, **options: Any) -> None:
    """Issue recorded tool calls again in your task, and show what differs.

    A PATH is a solution.json, an archive, or a folder of either. A scripted model stands in for
    the agent, and the calls run in the sandbox that the task declares.
    """
    from panoptes.api import control
    from panoptes.trajectories.store import shown

    done = _run(control.replay, options)
    if as_json:
        print_json(done)
    else:
        for one in done.replays:
            _show(one, "ERROR" if one.error else "DIVERGED" if one.divergences else "same")
        same = sum(not (one.error or one.divergences) for one in done.replays)
        say(f"{same:,} of {counted(len(done.replays), 'replay')} went as recorded.")
        for archive in dict.fromkeys(one.archive for one in done.replays if one.archive):
            say(f"Wrote {shown(str(archive))}")
    for warning in done.warnings:
        warn(warning)
    finish_reading(done.unreadable)
    if any(one.error for one in done.replays):
        sys.exit(EXIT_INCOMPLETE)


@solution.command(short_help="List the solutions that no longer solve their task.")
@click.argument("folder", metavar="DIR")
@_task_options
@click.option("--out", metavar="DIR", help="Keep the new archives here.")
def check(as_json: bool, **options: Any) -> None:
    """Replay every solution, and list those that no longer solve their task.

    Exits with 1 if one now fails, or else with 3 if one could not be decided. A solution whose
    results differ and that still solves its task passes.
    """
    from panoptes.api import control

    done = _run(control.check_solutions, options)
    verdicts = Counter(one.solves for one in done.replays)
    if as_json:
        print_json(done)
    else:
        for one in done.replays:
            if not one.solves:
                _show(one, "UNDECIDED" if one.solves is None else "FAILS")
        drifted = sum(bool(one.solves and one.divergences) for one in done.replays)
        say(
            f"Still solved: {verdicts[True]:,} of {counted(len(done.replays), 'solution')}"
            f"{f' ({drifted:,} with other results than recorded)' if drifted else ''}."
        )
    if verdicts[False] or verdicts[None]:
        sys.exit(1 if verdicts[False] else EXIT_INCOMPLETE)


def _run(function: Callable[..., "Replays"], options: dict[str, Any]) -> "Replays":
    from panoptes.api import require_evals

    require_evals()
    with progress_bar("Replaying") as on_progress, redirect_stdout(sys.stderr):  # a task may print
        from panoptes.trajectories.solutions.tasks import parse_task_args

        task_args = parse_task_args(options.pop("task_args"))
        return function(**options, task_args=task_args, on_progress=on_progress)


def _show(replay: "Replay", verdict: str) -> None:
    from panoptes.trajectories.solutions.divergence import describe

    sample = f", sample {replay.sample_id}, epoch {replay.epoch}" if replay.epoch else ""
    say(f"{verdict:<10}{replay.source}{sample}")
    calls = [found for found in replay.divergences if found.kind != "outcome"]
    lines = [line for found in calls[:_MAX_SHOWN] for line in describe(found)]
    if len(calls) > _MAX_SHOWN:
        lines.append(f"and {len(calls) - _MAX_SHOWN:,} more calls, which --json shows")
    lines += [line for found in replay.divergences[len(calls) :] for line in describe(found)]
    for line in [*lines, *filter(None, [replay.error])]:
        say(f"    {line}")
