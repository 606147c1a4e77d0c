"""What every command shares: the `command` decorator, printing, and the display of progress.

Results go to standard output. Progress, notes and warnings go to standard error.
"""

import inspect
import os
import re
import shutil
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

import click

from panoptes.core.errors import EXIT_INCOMPLETE

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.live import Live
    from rich.table import Table

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNWRAPPED_WIDTH = 10_000
_QUIET_FOR_S = 1.0  # a command that ends sooner shows no progress
_REDRAW_EVERY_S = 0.2

study_argument = click.argument("study", type=click.Path(path_type=Path))
mongo_option = click.option(
    "--mongo",
    metavar="URL",
    envvar="PANOPTES_MONGO_URL",
    show_envvar=True,
    help="The index, such as mongodb://127.0.0.1:27017/panoptes.",
)


class CommandResult(NamedTuple):
    """What a command yields when its work is done, before it prints its text."""

    data: object = None  # what `--json` prints
    warnings: Sequence[str] = ()
    unreadable: Sequence[object] = ()  # archives that were left out, which make the exit code 3
    exit_code: int = 0


def command(
    name: str | None = None, *, stage: str = "", json: str = ""
) -> Callable[[Callable[..., Iterator[CommandResult] | None]], click.Command]:
    """Return a decorator that makes a click command, with its progress, `--json` and exit code.

    The function does its work, yields one `CommandResult`, and then prints its text. Progress is
    shown until the yield. Under `--json` the result's data is printed and the function is not
    resumed, unless it has an `as_json` parameter and so decides for itself. The warnings come last.
    A function that has no result need not yield.

    `stage` is what the display of progress says at first, and `json` is the help of that flag.
    Without one, the command has no display, or no such flag.
    """

    def decorate(function: Callable[..., Iterator[CommandResult] | None]) -> click.Command:
        takes_flag = "as_json" in inspect.signature(function).parameters

        @wraps(function)
        def run(*, as_json: bool = False, **arguments: Any) -> None:
            """Call the command's function, print its result and its warnings, and exit."""
            if takes_flag:
                arguments["as_json"] = as_json
            with progress.showing(stage):
                steps = function(**arguments) or iter(())
                result = next(steps, CommandResult())
            if as_json and result.data is not None:
                print_json(result.data)
            if takes_flag or not as_json:
                next(steps, None)
            for warning in result.warnings:
                warn(warning)
            for archive in result.unreadable:
                warn(f"left out {archive}")
            if exit_code := EXIT_INCOMPLETE if result.unreadable else result.exit_code:
                sys.exit(exit_code)

        made = click.command(name)(run)
        if json:
            made.params.append(click.Option(["--json", "as_json"], is_flag=True, help=json))
        return made

    return decorate


class OrderedGroup(click.Group):
    """A group whose `--help` lists its commands in the order that they were given."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the commands' names, unsorted."""
        return list(self.commands)


class ProgressDisplay:
    """Shows on a terminal what a command is doing, and erases that when the work is done.

    It draws the stage and the elapsed time, with a bar if the count is known. While the engine
    runs, its table takes that line's place. Nothing is drawn unless standard error is a terminal.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._live: Live | None = None
        self._stage = ""
        self._count: tuple[int, int] | None = None
        self._table: RenderableType | None = None

    @property
    def is_active(self) -> bool:
        """Whether a command's progress is being shown on a terminal."""
        return self._live is not None

    @contextmanager
    def showing(self, stage: str) -> Iterator[None]:
        """Show progress while the block runs, starting at `stage`. An empty stage shows nothing."""
        if not stage or not sys.stderr.isatty():
            yield
            return
        from rich.live import Live

        self._live = Live(
            console=console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
        )
        self.stage(stage)
        ended = threading.Event()
        threading.Thread(target=self._redraw_until, args=(ended,), daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            with self.hidden():
                self._live = self._table = None

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Erase the display, and draw nothing while the block runs, as when it asks a question."""
        with self._lock:
            if self._live:
                with unless_closed(sys.stderr):
                    self._live.stop()
            yield

    def stage(self, text: str) -> None:
        """Name the stage that the command has reached, and forget the last stage's count."""
        self._stage, self._count = text, None

    def count(self, done: int, total: int) -> None:
        """Record how many of the stage's items are done, which is drawn as a bar."""
        self._count = done, total

    def show_table(self, grid: "RenderableType | None") -> None:
        """Draw `grid` in place of the stage's line, or with None, go back to that line."""
        with self._lock:
            self._table = grid
            if grid is not None:
                self._draw(grid)

    def print_above(self, text: str, colour: str | None = None) -> None:
        """Print a line on standard error that stays, above the display if that is drawn."""
        with self._lock:
            if self._live and self._live.is_started:
                self._live.console.print(text, style=colour, soft_wrap=True)
            else:
                click.secho(text, fg=colour, err=True)

    def _redraw_until(self, ended: threading.Event) -> None:
        """Keep the stage's line up to date, once the command has taken a noticeable time."""
        started_at = time.monotonic()
        ended.wait(_QUIET_FOR_S)
        while not ended.is_set():
            with self._lock, unless_closed(sys.stderr):
                if self._table is None:
                    self._draw(self._line(int(time.monotonic() - started_at)))
            ended.wait(_REDRAW_EVERY_S)

    def _line(self, seconds: int) -> "RenderableType":
        """Return the line with the stage, its bar if it has a count, and the elapsed time."""
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        cells: list[RenderableType] = [printable(self._stage)]
        if count := self._count:
            done, total = count
            bar = ProgressBar(total, done, width=30, complete_style="cyan")
            cells += [bar, f"{done:,}/{total:,}"]
        line = Table.grid(padding=(0, 2))
        line.add_row(*cells, f"{seconds // 60}:{seconds % 60:02}")
        return line

    def _draw(self, renderable: "RenderableType") -> None:
        """Replace what the display shows, starting it if need be."""
        if self._live:
            self._live.start()
            self._live.update(renderable, refresh=True)


progress = ProgressDisplay()


def printable(text: str) -> str:
    """Return `text` with the characters that could drive a terminal written as escapes."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def say(text: str = "") -> None:
    """Print a line of a command's result, on standard output."""
    click.echo(printable(text))


def say_wrapped(text: str, bullet: str = "") -> None:
    """Print a paragraph on standard output, wrapped to the terminal's width if there is one."""
    width = min(shutil.get_terminal_size().columns, 100) if sys.stdout.isatty() else sys.maxsize
    say(textwrap.fill(text, width, initial_indent=bullet, subsequent_indent=" " * len(bullet)))


def note(text: str) -> None:
    """Print a remark that is no part of the result, on standard error."""
    progress.print_above(printable(text))


def warn(text: str) -> None:
    """Print a warning, on standard error."""
    progress.print_above(f"Warning: {printable(text)}", "yellow")


@contextmanager
def unless_closed(stream: TextIO) -> Iterator[None]:
    """Ignore a broken pipe in the `with` block, and discard later output to `stream`."""
    try:
        yield
    except (OSError, SystemExit):  # the second is what rich makes of a broken pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def console(*, stderr: bool = False) -> "Console":
    """Return a rich console that reads no markup, and wraps lines only on a terminal."""
    from rich.console import Console

    screen = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not screen.is_terminal:
        screen.width = _UNWRAPPED_WIDTH
    return screen


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1) -> "Table":
    """Return a plain table whose first `left` columns are text and whose others are figures."""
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
    """Print a table whose first `left` columns are text and whose others are figures."""
    console().print(table(header, rows, left=left))


def print_json(value: object, *, one_line: bool = False) -> None:
    """Print `value` as JSON on standard output, indented or on one line."""
    import msgspec

    encoded = msgspec.json.encode(value, enc_hook=str)
    click.echo(encoded if one_line else msgspec.json.format(encoded))


@contextmanager
def progress_bar(text: str) -> Iterator[Callable[[int, int], None]]:
    """Show progress while the block runs, and yield the function that counts it."""
    with progress.showing(text):
        yield progress.count
