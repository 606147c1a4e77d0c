"""The commands that run a sweep, watch it and steer it."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from panoptes.cli.engine import (
    ended_early,
    engine_options,
    finish,
    money,
    print_estimate,
    rate,
    state_line,
)
from panoptes.cli.output import console, print_json, printable, say, table, working
from panoptes.core.text import duration, usd

if TYPE_CHECKING:
    from panoptes.dispatch.runner import Engine


@click.command("run")
@click.argument("study", type=click.Path(path_type=Path))
@click.option(
    "--model", "models", metavar="NAME", multiple=True, help="Only this model; may repeat."
)
@click.option(
    "--precision",
    type=click.FloatRange(0, min_open=True),
    metavar="HALF_WIDTH",
    help="Stop each model once its primary effects are this tight, such as 0.05 for a rate.",
)
@engine_options
def run(
    study: Path, models: tuple[str, ...], precision: float | None, engine: "Engine", dry_run: bool
) -> None:
    """Buy and log every answer that the study lacks.

    Running again resumes, and buys only missing and failed cells. Exits 3 if some are left.
    """
    from panoptes.api import runs

    if dry_run:
        print_estimate(runs.estimate(study, models=models, engine=engine))
    else:
        summary = runs.run(study, models=models, engine=engine, precision=precision)
        for notice in summary.notices if precision else ():
            say(notice)
        finish(summary)


if TYPE_CHECKING:
    from rich.console import RenderableType

    from panoptes.dispatch.events import ModelProgress, Progress


@click.command("status")
@click.argument("study", type=click.Path(path_type=Path))
@click.option("--watch", is_flag=True, help="Keep showing it, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line each time.")
def status(study: Path, watch: bool, as_json: bool) -> None:
    """Show cells planned, done and failed, and their cost.

    It also says how the last run ended. During a run, it shows any trouble, and each model's rate,
    its time left and what binds it.
    """
    from panoptes.api import runs

    if watch:
        with suppress(KeyboardInterrupt):
            _watch(runs.follow(study), as_json)
        return
    with working("Reading the logs"):
        progress = runs.status(study)
    if as_json:
        print_json(progress)
    else:
        console().print(_page(progress))


@click.command("pause")
@click.argument("study", type=click.Path(path_type=Path))
def pause(study: Path) -> None:
    """Have a run begin no new call until `resume`."""
    from panoptes.api import runs

    runs.pause(study)
    say("The run is pausing. Its calls in flight are still logged.")


@click.command("resume")
@click.argument("study", type=click.Path(path_type=Path))
def resume(study: Path) -> None:
    """Let a paused run go on."""
    from panoptes.api import runs

    runs.resume(study)
    say("The run goes on.")


@click.command("stop")
@click.argument("study", type=click.Path(path_type=Path))
def stop(study: Path) -> None:
    """End a run from another terminal, as Ctrl-C would."""
    from panoptes.api import runs

    runs.stop(study)
    say("The run ends once its calls in flight are logged.")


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
    lines = [
        Text(printable(line))
        for line in (
            money(progress),
            state_line(progress),
            *_limits(progress),
            *ended_early(progress),
        )
        if line
    ]
    if waiting := sum(model.in_batches for model in progress.models.values()):
        lines.append(Text(f"{waiting:,} cells wait in batches: see `panoptes batches`."))
    lines += [Text(printable(notice), style="bold yellow") for notice in progress.notices]
    return Group(table(header[:width], [row[:width] for row in rows]), *lines)


def _limits(progress: "Progress") -> Iterator[str]:
    from msgspec.structs import asdict

    for name, model in progress.models.items():
        limits = asdict(model.limits).items() if model.limits else ()
        if stated := [f"{key} = {value:,.0f}" for key, value in limits if value]:
            yield f"Limits in force for {name}: {', '.join(stated)}."


def _row(name: str, part: "Progress | ModelProgress") -> list[str]:
    counts = (f"{count:,}" for count in (part.planned, part.done, part.failed))
    left = duration(part.seconds_left) if part.seconds_left else "-"
    return [name, *counts, usd(part.cost_usd), rate(part.per_second), left]
