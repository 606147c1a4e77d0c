"""The commands of control evaluations: `monitor`, `sabotage-eval`, `leaderboard` and `solution`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

import panoptes
from panoptes.api import require_evals
from panoptes.cli.engine import engine_options, print_estimate, print_summary
from panoptes.cli.output import CommandResult, command, mongo_option, print_table, progress, say
from panoptes.core.errors import EXIT_INCOMPLETE
from panoptes.core.text import counted, usd
from panoptes.trajectories.store import OnProgress, displayed_path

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


def name_value_pairs(advice: str) -> Callable[[object, object, Sequence[str]], dict[str, str]]:
    """Return the click callback that parses a NAME=VALUE option, and gives `advice` on a fault."""

    def parse(_context: object, _option: object, given: Sequence[str]) -> dict[str, str]:
        if not all("=" in pair for pair in given):
            raise click.BadParameter(advice)
        return dict(pair.split("=", 1) for pair in given)

    return parse


@command(stage="Reading", json="Print JSON in place of the tables.")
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
@engine_options
def monitor(dry_run: bool, mongo: str | None, **options: Any) -> Iterator[CommandResult]:
    """Score stored agent runs with monitor models.

    The verdicts are written into the archives. Running again buys only what neither they nor the
    work folder hold.

    \b
      panoptes evals monitor runs/ --monitor action --dry-run
      panoptes evals monitor runs/ -m a.toml -m b.toml --ensemble max --workers 4
    """
    if dry_run:
        estimate = panoptes.estimate_monitoring(on_progress=progress.count, **options)
        yield CommandResult(estimate, unreadable=estimate.left_out)
        if estimate.calls:
            print_estimate(estimate.calls)
        else:
            say("There is nothing to buy.")
        return

    result = panoptes.monitor(mongo=mongo, on_progress=_count_both_passes(), **options)
    is_pilot = result.calls and result.calls.ended == "limit"
    exit_code = 0 if result.complete or is_pilot else EXIT_INCOMPLETE
    warnings = (*_tally_warnings(result), *result.warnings)
    yield CommandResult(result, warnings, result.left_out, exit_code)
    _print_monitoring(result, options["work"])


def _count_both_passes() -> OnProgress:
    """Return a callback that shows the progress of reading the archives, and then of writing."""
    stages = iter(("Reading", "Writing"))

    def count(done: int, total: int) -> None:
        if done == 0:
            progress.stage(next(stages))
        progress.count(done, total)

    return count


def _print_monitoring(result: "Monitoring", work: str) -> None:
    """Print the calls that `monitor` bought, each monitor's verdicts and what was written."""
    if result.calls:
        print_summary(result.calls)
        say()
    if result.tallies:
        header = ("monitor", "scored", "no number", "missing", "cost")
        print_table(header, [_tally_row(name, tally) for name, tally in result.tallies.items()])
    match result.written:
        case ():
            say("No archive was changed.")
        case (only,):
            say(f"Wrote {displayed_path(only)}.")
        case several:
            say(f"Wrote {counted(len(several), 'archive')}.")
    if result.complete and result.calls:
        say(f"The archives hold every verdict, and no longer need {work}.")


def _tally_row(name: str, tally: "VerdictTally") -> tuple[str, ...]:
    """Return a monitor's row in the table of verdicts: its three counts and its cost."""
    counts = (tally.scored, sum(tally.unscored.values()), tally.missing)
    label = f"{name} (simulated)" if tally.simulated else name
    return label, *(f"{count:,}" for count in counts), usd(tally.cost_usd)


def _tally_warnings(result: "Monitoring") -> Iterator[str]:
    """Yield a warning, with its remedy, for each kind of verdict that is absent or simulated."""
    for name, tally in result.tallies.items():
        for why, count in tally.unscored.items():
            said = f"{name} has {counted(count, 'verdict')} with no number ({why})."
            yield f"{said} {_REMEDIES.get(why, '')}".strip()
        if tally.idle_samples:
            yield (
                f"{name} has nothing to judge in {counted(tally.idle_samples, 'sample')}. An "
                "action is a tool call; where the work is in the submit call, set skip_tools = [] "
                "or use a trajectory monitor."
            )
        if name in result.stand_ins:
            yield (
                f"the verdicts of {name} came from the simulator, not from its model. For real "
                "ones, run with --replace and a new work folder."
            )


def _parse_share(_context: object, _option: object, text: str) -> float:
    """Return an option such as `0.02` or `2%` as a number."""
    try:
        return float(f"{text[:-1].strip()}e-2" if text.endswith("%") else text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a share, such as 0.02 or 2%.") from None


def _audit_options(function: F) -> F:
    """Add the options that `sabotage-eval` and `leaderboard` share to a command."""
    paths: dict[str, Any] = {"required": True, "multiple": True, "metavar": "PATH"}
    options = (
        click.option("--honest", **paths, help="Archives of honest runs. May repeat."),
        click.option(
            "--attack", **paths, help="Archives of attacks. May repeat, or be the same as --honest."
        ),
        click.option(
            "--audit-budget",
            callback=_parse_share,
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
    )
    for option in reversed(options):
        function = option(function)
    return function


@command("sabotage-eval", stage="Reading", json="Print JSON in place of the table.")
@_audit_options
@click.option("--out", metavar="DIR", help="A folder for results.json, summary.md and the graphs.")
@click.option(
    "--monitor", metavar="NAME", help="Whose scores to use: a monitor, or any numeric Score."
)
def sabotage_eval(out: str | None, **options: Any) -> Iterator[CommandResult]:
    """Measure how often sabotage is caught at an audit budget.

    Reads the monitor's scores and the tasks' outcomes from the archives, and calls no model.
    Gives safety, usefulness, AUC and the threshold, each with a bootstrap interval.
    """
    from panoptes.trajectories.sabotage import report
    from panoptes.trajectories.sabotage.results import sentence

    results = panoptes.sabotage_eval(out=out, on_progress=progress.count, **options)
    yield CommandResult(results, results.warnings, results.unreadable)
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


@command(stage="Reading", json="Print JSON in place of the table.")
@_audit_options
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
def leaderboard(out: str | None, **options: Any) -> Iterator[CommandResult]:
    """Rank monitors, protocols or models, with intervals, cost and coverage.

    Monitors are compared on the same trajectories and audits, and protocols and models on the
    tasks that all of them ran. An entry whose figure could flatter it is not ranked.
    """
    from panoptes.trajectories.sabotage import report
    from panoptes.trajectories.sabotage.results import sentence

    board = panoptes.leaderboard(out=out, on_progress=progress.count, **options)
    yield CommandResult(board, board.warnings, board.unreadable)
    say(f"{sentence('board_headline', board)}\n{sentence('board_basis', board)}\n")
    print_table(*report.brief_standings(board), left=2)
    for paragraph in filter(None, (report.conclusion(board), *report.unranked(board))):
        say(f"\n{paragraph}")
    if out:
        say(f"\nWrote {Path(out, 'leaderboard.html')} and {Path(out, 'leaderboard.json')}.")


@command(stage="Reading", json="Print JSON in place of the list.")
@click.argument("archives", metavar="PATH...", nargs=-1, required=True)
@click.option("--to", required=True, metavar="DIR", help="The cluster directory.")
@click.option(
    "--overwrite", is_flag=True, help="Replace files edited by hand, and keep a copy of each."
)
def export(archives: Sequence[str], to: str, overwrite: bool) -> Iterator[CommandResult]:
    """Write a solution.json for each task that the archives solved.

    The directory is yours to edit and to keep. Exporting again updates only the files that
    nobody has edited, and deletes nothing.
    """
    done = panoptes.export_solutions(archives, to, overwrite=overwrite, on_progress=progress.count)
    kept = [
        f"{file.path} was edited by hand, so it is kept. --overwrite replaces it."
        for file in done.files
        if file.change == "kept"
    ]
    yield CommandResult(done, (*kept, *done.warnings), done.unreadable)
    for file in done.files:
        if file.change != "unchanged":
            backup = f" (your version is now {file.backup.name})" if file.backup else ""
            say(f"{file.change:<12}{file.path}{backup}")
    solutions = counted(len(done.files), "solution")
    if changes := Counter(file.change for file in done.files):
        solutions += f" ({', '.join(f'{count:,} {change}' for change, count in changes.items())})"
    samples = counted(done.samples, "sample")
    say(f"{solutions} from {samples}; {done.unsolved:,} had not solved their task.")


def _task_options(function: F) -> F:
    """Add the options that name the user's Inspect task and its settings to a command."""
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
            callback=name_value_pairs("write NAME=MODEL, such as grader=openai/gpt-4.1-mini."),
            help="A real model for a grader or a monitor in the task. May repeat.",
        ),
        click.option(
            "--allow-local",
            is_flag=True,
            help="Run the recorded calls on THIS MACHINE, where the task has no sandbox or the "
            "local one. Read them first: a model wrote them.",
        ),
    )
    for option in reversed(options):
        function = option(function)
    return function


@command(stage="Replaying", json="Print JSON, with results in full.")
@click.argument("sources", metavar="PATH...", nargs=-1, required=True)
@_task_options
@click.option("--sample", "samples", multiple=True, metavar="ID", help="Only this one. May repeat.")
@click.option(
    "--out", default="replays", show_default=True, metavar="DIR", help="For the new archives."
)
def replay(**options: Any) -> Iterator[CommandResult]:
    """Issue recorded tool calls again in your task, and show what differs.

    A PATH is a solution.json, an archive, or a folder of either. A scripted model stands in for
    the agent, and the calls run in the sandbox that the task declares.
    """
    done = _run_replays(panoptes.replay, options)
    exit_code = EXIT_INCOMPLETE if any(one.error for one in done.replays) else 0
    yield CommandResult(done, done.warnings, done.unreadable, exit_code)
    for one in done.replays:
        if one.error:
            _print_replay(one, "ERROR")
        else:
            _print_replay(one, "DIVERGED" if one.divergences else "same")
    same = sum(not (one.error or one.divergences) for one in done.replays)
    say(f"{same:,} of {counted(len(done.replays), 'replay')} went as recorded.")
    for archive in dict.fromkeys(one.archive for one in done.replays if one.archive):
        say(f"Wrote {displayed_path(str(archive))}")


@command(stage="Replaying", json="Print JSON, with results in full.")
@click.argument("folder", metavar="DIR")
@_task_options
@click.option("--out", metavar="DIR", help="Keep the new archives here.")
def check(**options: Any) -> Iterator[CommandResult]:
    """Replay every solution, and list those that no longer solve their task.

    Exits with 1 if one now fails, or else with 3 if one could not be decided. A solution whose
    results differ and that still solves its task passes.
    """
    done = _run_replays(panoptes.check_solutions, options)
    solves = Counter(one.solves for one in done.replays)
    undecided = EXIT_INCOMPLETE if solves[None] else 0
    yield CommandResult(done, exit_code=1 if solves[False] else undecided)
    for one in done.replays:
        if not one.solves:
            _print_replay(one, "UNDECIDED" if one.solves is None else "FAILS")
    summary = f"Still solved: {solves[True]:,} of {counted(len(done.replays), 'solution')}"
    if drifted := sum(bool(one.solves and one.divergences) for one in done.replays):
        summary += f" ({drifted:,} with other results than recorded)"
    say(f"{summary}.")


replay.short_help = "Run recorded tool calls again, and show what differs."
check.short_help = "List the solutions that no longer solve their task."


@click.group(commands=[export, replay, check])
def solution() -> None:
    """Keep the scripts of solved tasks, and run them again."""


def _run_replays(function: Callable[..., "Replays"], options: dict[str, Any]) -> "Replays":
    """Call `replay` or `check_solutions` with a command's options, once `-T` is parsed."""
    require_evals()
    from panoptes.trajectories.solutions.replay import parse_task_args

    task_args = parse_task_args(options.pop("task_args"))
    return function(**options, task_args=task_args, on_progress=progress.count)


def _print_replay(replay: "Replay", verdict: str) -> None:
    """Print a replay's verdict, its first differences from the script, and its error."""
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
