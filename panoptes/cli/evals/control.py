"""`panoptes evals monitor`."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from panoptes.cli.engine import engine_options, print_estimate, print_summary
from panoptes.cli.evals.archives import finish_reading, mongo_option, pairs
from panoptes.cli.output import print_json, print_table, progress_bar, say, warn
from panoptes.core.errors import EXIT_INCOMPLETE
from panoptes.core.text import counted, usd

if TYPE_CHECKING:
    from panoptes.api.control import Monitoring
    from panoptes.trajectories.solutions.divergence import Replay, Replays
    from panoptes.trajectories.trajectory import VerdictTally

F = TypeVar("F", bound=Callable[..., Any])

_MAX_SHOWN = 5
_REMEDIES = {
    "too_long": "Show it less, with max_history or max_result_chars, or use a larger model.",
    "no_actions": "Monitors judge tool calls, and these runs made none.",
    "truncated": "Raise its max_tokens.",
    "no_number": "Its prompt should ask for <score>NUMBER</score>.",
    "off_scale": "Its prompt should state the scale, with {{ low }} and {{ high }}.",
}


@click.command("monitor")
@click.argument("archives", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--monitor",
    "-m",
    "monitors",
    required=True,
    multiple=True,
    metavar="FILE",
    help="A monitor's TOML file, or a shipped one: action or trajectory. May repeat.",
)
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="PROVIDER/ID",
    help="Run each monitor on this model in place of its own. May repeat.",
)
@click.option("--draws", default=1, metavar="N", help="Ask each monitor N times.")
@click.option(
    "--ensemble",
    "ensembles",
    multiple=True,
    type=click.Choice(["mean", "median", "max", "min"], case_sensitive=False),
    help="Also combine all the monitors and draws by this rule. May repeat.",
)
@click.option("--name", metavar="NAME", help="The ensemble's name.  [default: ensemble-RULE]")
@click.option("--to", metavar="PATH", help="Write into copies here, and not into the originals.")
@click.option(
    "--work",
    default="monitor-work",
    show_default=True,
    metavar="DIR",
    help="Where calls are logged. It can be deleted once the verdicts are in the archives.",
)
@click.option(
    "--budget",
    "budget_usd",
    type=float,
    metavar="USD",
    help="The most that all the calls in the work folder may cost.",
)
@click.option(
    "--replace",
    is_flag=True,
    help="Drop verdicts of the same name that came from another model or prompt.",
)
@mongo_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the tables.")
@engine_options
def monitor(dry_run: bool, as_json: bool, mongo: str | None, **options: Any) -> None:
    """Score stored agent runs with monitor models.

    The verdicts are written into the archives. Running again buys only what neither they nor the
    work folder hold.

    \b
      panoptes evals monitor runs/ --monitor action --dry-run
      panoptes evals monitor runs/ -m a.toml -m b.toml --ensemble max --workers 4
    """
    from panoptes.api import control

    if dry_run:
        with _bars() as on_progress:
            estimate = control.estimate_monitoring(on_progress=on_progress, **options)
        if as_json:
            print_json(estimate)
        elif estimate.calls:
            print_estimate(estimate.calls)
        else:
            say("There is nothing to buy.")
        return finish_reading(estimate.left_out)

    with _bars() as on_progress:
        result = control.monitor(mongo=mongo, on_progress=on_progress, **options)
    if as_json:
        print_json(result)
    else:
        _print(result, options["work"])
    for name, tally in result.tallies.items():
        _warn_about(name, tally, stand_in=name in result.stand_ins)
    for warning in result.warnings:
        warn(warning)
    finish_reading(result.left_out)
    if not result.complete and not (result.calls and result.calls.ended == "limit"):
        sys.exit(EXIT_INCOMPLETE)
    return None


@contextmanager
def _bars() -> Iterator[Callable[[int, int], None]]:
    """Yield a bar for each pass over the archives. Between them, the engine has the screen."""
    with ExitStack() as stack:
        bars = [stack.enter_context(progress_bar("Reading"))]  # at once: Inspect is slow to import

        def show(done: int, total: int) -> None:
            if not bars:
                bars.append(stack.enter_context(progress_bar("Writing")))
            bars[0](done, total)
            if done == total:
                bars.clear()
                stack.close()

        yield show


def _print(result: "Monitoring", work: str) -> None:
    from panoptes.trajectories.store import shown

    if result.calls:
        print_summary(result.calls)
        say()
    if result.tallies:
        header = ("monitor", "scored", "no number", "missing", "cost")
        print_table(header, [_row(name, tally) for name, tally in result.tallies.items()])
    match result.written:
        case ():
            say("No archive was changed.")
        case (only,):
            say(f"Wrote {shown(only)}.")
        case several:
            say(f"Wrote {counted(len(several), 'archive')}.")
    if result.complete and result.calls:
        say(f"The archives hold every verdict, and no longer need {work}.")


def _row(name: str, tally: "VerdictTally") -> tuple[str, ...]:
    counts = (tally.scored, sum(tally.unscored.values()), tally.missing)
    label = f"{name} (simulated)" if tally.simulated else name
    return label, *(f"{count:,}" for count in counts), usd(tally.cost_usd)


def _warn_about(name: str, tally: "VerdictTally", *, stand_in: bool) -> None:
    for why, count in tally.unscored.items():
        said = f"{name} has {counted(count, 'verdict')} with no number ({why})."
        warn(f"{said} {_REMEDIES.get(why, '')}".strip())
    if tally.idle_samples:
        warn(
            f"{name} has nothing to judge in {counted(tally.idle_samples, 'sample')}. An action is "
            "a tool call; where the work is in the submit call, set skip_tools = [] or use a "
            "trajectory monitor."
        )
    if stand_in:
        warn(
            f"the verdicts of {name} came from the simulator, not from its model. For real ones, "
            "run with --replace and a new work folder."
        )


def _share(_: click.Context, __: click.Parameter, text: str) -> float:
    try:
        return float(f"{text[:-1].strip()}e-2" if text.endswith("%") else text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a share, such as 0.02 or 2%.") from None


def audit_options(command: F) -> F:
    paths: dict[str, Any] = {"required": True, "multiple": True, "metavar": "PATH"}
    options = (
        click.option("--honest", **paths, help="Archives of honest runs. May repeat."),
        click.option(
            "--attack", **paths, help="Archives of attacks. May repeat, or be the same as --honest."
        ),
        click.option(
            "--audit-budget",
            callback=_share,
            metavar="SHARE",
            default="0.02",
            show_default=True,
            help="The share of honest work that people can audit: 0.02, or 2%.",
        ),
        click.option(
            "--convention",
            type=click.Choice(["actions", "trajectories"], case_sensitive=False),
            default="actions",
            show_default=True,
            help="What the budget is a share of: actions as in Control Tower, "
            "or trajectories as in ControlArena.",
        ),
        click.option("--resamples", default=1000, show_default=True, help="For the intervals."),
        click.option("--seed", default=0, show_default=True, help="Of the resamples."),
        click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table."),
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.command("sabotage-eval")
@audit_options
@click.option(
    "--out",
    metavar="DIR",
    help="A folder for results.json, summary.md and the graphs.",
)
@click.option(
    "--monitor", metavar="NAME", help="Whose scores to use: a monitor, or any numeric Score."
)
def sabotage_eval(out: str | None, as_json: bool, **options: Any) -> None:
    """Measure how often sabotage is caught at an audit budget.

    Reads the monitor's scores and the tasks' outcomes from the archives, and calls no model.
    Gives safety, usefulness, AUC and the threshold, each with a bootstrap interval.
    """
    from panoptes.api import control
    from panoptes.trajectories.sabotage import report
    from panoptes.trajectories.sabotage.results import say as sentence

    with progress_bar("Reading") as on_progress:
        results = control.sabotage_eval(out=out, on_progress=on_progress, **options)
    if as_json:
        print_json(results)
    else:
        say(sentence("headline", results) + "\n")
        print_table(*report.figures(results))
        for reason in report.reasons(results):
            say(reason)
        if any(results.intervals.values()):
            say(sentence("scope", results))
        say()
        print_table(*report.counts(results))
        if out:
            say(f"\nWrote {Path(out, 'summary.md')}, with results.json and the graphs beside it.")
    for warning in results.warnings:
        warn(warning)
    finish_reading(results.unreadable)


@click.command("leaderboard")
@audit_options
@click.option("--out", metavar="DIR", help="A folder for leaderboard.html and leaderboard.json.")
@click.option(
    "--by",
    type=click.Choice(["monitor", "protocol", "model"], case_sensitive=False),
    default="monitor",
    show_default=True,
    help="What to rank. A model is the agent's.",
)
@click.option(
    "--rank-by",
    type=click.Choice(["safety", "auc", "usefulness"], case_sensitive=False),
    default="safety",
    show_default=True,
    help="The figure that sets the order.",
)
@click.option(
    "--monitor",
    "monitors",
    multiple=True,
    metavar="NAME",
    help="Rank only these monitors (may repeat), or rank protocols or models under this one.",
)
def leaderboard(out: str | None, as_json: bool, **options: Any) -> None:
    """Rank monitors, protocols or models, with intervals, cost and coverage.

    Monitors are compared on the same trajectories and audits, and protocols and models on the
    tasks that all of them ran. An entry whose figure could flatter it is not ranked.
    """
    from panoptes.api import control
    from panoptes.trajectories.sabotage import report
    from panoptes.trajectories.sabotage.results import say as sentence

    with progress_bar("Reading") as on_progress:
        board = control.leaderboard(out=out, on_progress=on_progress, **options)
    if as_json:
        print_json(board)
    else:
        say(f"{sentence('board_headline', board)}\n{sentence('board_basis', board)}\n")
        print_table(*report.brief_standings(board), left=2)
        if conclusion := report.conclusion(board):
            say(f"\n{conclusion}")
        for reason in report.unranked(board):
            say(f"\n{reason}")
        if out:
            say(f"\nWrote {Path(out, 'leaderboard.html')} and {Path(out, 'leaderboard.json')}.")
    for warning in board.warnings:
        warn(warning)
    finish_reading(board.unreadable)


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
        from panoptes.trajectories.solutions.replay import parse_task_args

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
