"""`panoptes evals sabotage-eval` and `leaderboard`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from panoptes.cli.evals.options import finish_reading
from panoptes.cli.output import print_json, print_table, progress_bar, say, warn

F = TypeVar("F", bound=Callable[..., Any])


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
    from panoptes.trajectories.sabotage import wording
    from panoptes.trajectories.sabotage.results import say as sentence

    with progress_bar("Reading") as on_progress:
        results = control.sabotage_eval(out=out, on_progress=on_progress, **options)
    if as_json:
        print_json(results)
    else:
        say(sentence("headline", results) + "\n")
        print_table(*wording.figures(results))
        for reason in wording.reasons(results):
            say(reason)
        if any(results.intervals.values()):
            say(sentence("scope", results))
        say()
        print_table(*wording.counts(results))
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
    from panoptes.trajectories.sabotage import wording
    from panoptes.trajectories.sabotage.results import say as sentence

    with progress_bar("Reading") as on_progress:
        board = control.leaderboard(out=out, on_progress=on_progress, **options)
    if as_json:
        print_json(board)
    else:
        say(f"{sentence('board_headline', board)}\n{sentence('board_basis', board)}\n")
        print_table(*wording.brief_standings(board), left=2)
        if conclusion := wording.conclusion(board):
            say(f"\n{conclusion}")
        for reason in wording.unranked(board):
            say(f"\n{reason}")
        if out:
            say(f"\nWrote {Path(out, 'leaderboard.html')} and {Path(out, 'leaderboard.json')}.")
    for warning in board.warnings:
        warn(warning)
    finish_reading(board.unreadable)
