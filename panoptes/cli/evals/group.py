"""The `evals` group, and what its subcommands share."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module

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
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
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


def spelled_scores(scores: Mapping[str, float | str]) -> str:
    return " ".join(
        f"{name}={value if isinstance(value, str) else format(value, 'g')}"
        for name, value in scores.items()
    )


def pairs(advice: str) -> Callable[[click.Context, click.Parameter, Sequence[str]], dict[str, str]]:
    """The callback of a NAME=VALUE option that may repeat."""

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
