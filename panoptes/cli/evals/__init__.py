"""`panoptes evals`."""

import click

from panoptes.cli.evals.archives import cost, index, ls, show
from panoptes.cli.evals.control import leaderboard, monitor, sabotage_eval, solution


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    "evals",
    cls=_InOrder,
    commands=[ls, show, cost, index, monitor, sabotage_eval, leaderboard, solution],
)
def command() -> None:
    """Read, index, monitor and compare Inspect's .eval archives.

    A PATH is a file, a folder or an s3:// address. These commands need the evals extra:
    pip install "panoptes-sweep[evals]".
    """
