"""What the `evals` subcommands share."""

import sys
from collections.abc import Callable, Sequence

import click

from panoptes.cli.output import warn
from panoptes.core.errors import EXIT_INCOMPLETE


def finish_reading(unreadable: Sequence[object]) -> None:
    """Name the archives that were left out, and exit with 3 if there were any."""
    for archive in unreadable:
        warn(f"left out {archive}")
    if unreadable:
        sys.exit(EXIT_INCOMPLETE)


def pairs(advice: str) -> Callable[[click.Context, click.Parameter, Sequence[str]], dict[str, str]]:
    """Return the callback of a NAME=VALUE option that may repeat."""

    def parse(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, str]:
        if not all("=" in pair for pair in given):
            raise click.BadParameter(advice)
        return dict(pair.split("=", 1) for pair in given)

    return parse


mongo_option = click.option(
    "--mongo",
    metavar="URL",
    envvar="PANOPTES_MONGO_URL",
    show_envvar=True,
    help="The index, such as mongodb://127.0.0.1:27017/panoptes.",
)
