"""`panoptes evals leaderboard`."""

from pathlib import Path
from typing import Any

import click

from panoptes.cli.evals.group import finish_reading
from panoptes.cli.evals.sabotage_eval import audit_options
from panoptes.cli.terminal import print_json, print_table, progress_bar, say, warn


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
def command(out: str | None, as_json: bool, **options: Any) -> None:
    """Rank monitors, protocols or models, with intervals, cost and coverage.

    Monitors are compared on the trajectories that all of them saw, and protocols and models on
    the tasks that all of them ran. It is computed from the archives each time.
    """
    from panoptes.api.sabotage import leaderboard
    from panoptes.trajectories.sabotage import wording

    with progress_bar("Reading") as on_progress:
        board = leaderboard(out=out, on_progress=on_progress, **options)
    if as_json:
        print_json(board)
    else:
        say(f"{wording.board_headline(board)}\n{wording.board_basis(board)}\n")
        print_table(*wording.brief_standings(board), left=2)
        if close := wording.close_calls(board):
            say(f"\n{close}")
        if out:
            say(f"\nWrote {Path(out, 'leaderboard.html')} and {Path(out, 'leaderboard.json')}.")
    for warning in board.warnings:
        warn(warning)
    finish_reading(board.unreadable)
