"""`panoptes evals monitor`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import click

from panoptes.cli.engine import engine_options, print_estimate, print_summary
from panoptes.cli.evals.options import finish_reading, mongo_option
from panoptes.cli.output import print_json, print_table, progress_bar, say, warn
from panoptes.core.errors import EXIT_INCOMPLETE
from panoptes.core.text import counted, usd

if TYPE_CHECKING:
    from panoptes.api.control import Monitoring
    from panoptes.trajectories.results import VerdictTally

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
