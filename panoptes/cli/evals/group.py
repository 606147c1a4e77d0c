"""The `evals` group, and what its subcommands share."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import click

from panoptes.cli.terminal import warn
from panoptes.core.errors import EXIT_INCOMPLETE

# Each names a module here that defines `command`.
_MODULES = {
    name: f"panoptes.cli.evals.{name.replace('-', '_')}"
    for name in (
        "ls",
        "show",
        "cost",
        "index",
        "monitor",
        "sabotage-eval",
        "leaderboard",
        "solution",
    )
}


class _Evals(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for name, module in _MODULES.items() if find_spec(module)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        found: click.Command = import_module(_MODULES[cmd_name]).command
        return found


@click.group("evals", cls=_Evals)
def command() -> None:
    """Read, index, monitor and compare Inspect's .eval archives.

    A PATH is a file, a folder or an s3:// address. These commands need the evals extra:
    pip install "panoptes-sweep[evals]".
    """


def finish_reading(unreadable: Sequence[object]) -> None:
    """Name the archives that were left out, and exit with 3 if there were any."""
    for archive in unreadable:
        warn(f"left out {archive}")
    if unreadable:
        sys.exit(EXIT_INCOMPLETE)
