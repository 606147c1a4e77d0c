"""The `evals` group, and what its subcommands share."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import click

from panoptes.cli.terminal import console, warn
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


mongo_option = click.option(
    "--mongo",
    metavar="URL",
    envvar="PANOPTES_MONGO_URL",
    show_envvar=True,
    help="The index, such as mongodb://127.0.0.1:27017/panoptes.",
)


@contextmanager
def progress_bar(text: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of how much is done, and of how much. It draws a bar on a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.progress import Progress

    with Progress(console=console(stderr=True), transient=True) as bars:
        bar = bars.add_task(text, total=None)
        yield lambda done, total: bars.update(bar, completed=done, total=total)
