"""Printing. Results go to standard output, progress and warnings to standard error."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

import click

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table


_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNWRAPPED = 10_000


def printable(text: str) -> str:
    """Spell out the characters with which a model's text could drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def say(text: str = "") -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def warn(text: str) -> None:
    click.secho(f"Warning: {printable(text)}", fg="yellow", err=True)


@contextmanager
def unless_closed(stream: TextIO) -> Iterator[None]:
    """Print no more to a pipe or terminal that has closed, and let the command go on."""
    try:
        yield
    except (OSError, SystemExit):  # the second is what rich makes of a broken pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    screen = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not screen.is_terminal:
        screen.width = _UNWRAPPED
    return screen


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1) -> "Table":
    """A plain table whose first `left` columns are text and whose others are figures."""
    from rich.table import Table

    grid = Table(box=None, pad_edge=False, header_style="bold")
    for index, title in enumerate(header):
        grid.add_column(
            printable(title), justify="left" if index < left else "right", overflow="fold"
        )
    for row in rows:
        grid.add_row(*(printable(str(cell)) for cell in row))
    return grid


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1) -> None:
    console().print(table(header, rows, left=left))


def print_json(value: object) -> None:
    import msgspec

    click.echo(msgspec.json.format(msgspec.json.encode(value, enc_hook=str)))


@contextmanager
def working(text: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner, on a terminal, while the block runs. Yield a function to change its text."""
    from rich.text import Text

    with console(stderr=True).status(Text(text)) as spinner:
        yield lambda step: spinner.update(Text(step))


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
