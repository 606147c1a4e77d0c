import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from panoptes.cli.progress import duration, money, rate
from panoptes.cli.terminal import console, print_json, printable, table, working
from panoptes.core.spelling import usd

if TYPE_CHECKING:
    from rich.console import RenderableType

    from panoptes.dispatch.events import ModelProgress, Progress


@click.command("status")
@click.argument("study", type=click.Path(path_type=Path))
@click.option("--watch", is_flag=True, help="Keep showing it, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line each time.")
def command(study: Path, watch: bool, as_json: bool) -> None:
    """Show cells planned, done and failed, and their cost.

    During a run, this also shows each model's rate, the time left, and what binds it: requests,
    tokens, concurrency, workers or the budget.
    """
    from panoptes.api.sweeps import follow, status

    if watch:
        with suppress(KeyboardInterrupt):
            _watch(follow(study), as_json)
        return
    with working("Reading the logs"):
        progress = status(study)
    if as_json:
        print_json(progress)
    else:
        console().print(_page(progress))


def _watch(updates: Iterator["Progress"], as_json: bool) -> None:
    import msgspec
    from rich.live import Live

    screen = console()
    with Live(console=screen, auto_refresh=False) as live:
        for progress in updates:
            if as_json:
                click.echo(msgspec.json.encode(progress))
            elif screen.is_terminal:
                live.update(_page(progress), refresh=True)
            else:
                screen.print(_page(progress))
            time.sleep(1)


def _page(progress: "Progress") -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    if not progress.models:
        return Text("This study plans no calls. `panoptes show` prints what was imported into it.")
    header = ["model", "planned", "done", "failed", "cost", "rate", "left", "bound by"]
    rows = [[*_row(name, model), model.binds or "-"] for name, model in progress.models.items()]
    rows.append([*_row("total", progress), ""])
    width = len(header) if progress.running else header.index("rate")
    lines = [Text(money(progress))]
    if waiting := sum(model.in_batches for model in progress.models.values()):
        lines.append(Text(f"{waiting:,} cells wait in batches: see `panoptes batches`."))
    lines += [Text(printable(notice), style="bold yellow") for notice in progress.notices]
    return Group(table(header[:width], [row[:width] for row in rows]), *lines)


def _row(name: str, part: "Progress | ModelProgress") -> list[str]:
    counts = (f"{count:,}" for count in (part.planned, part.done, part.failed))
    left = duration(part.seconds_left) if part.seconds_left else "-"
    return [name, *counts, usd(part.cost_usd), rate(part.per_second), left]
