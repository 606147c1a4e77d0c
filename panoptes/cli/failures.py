"""The command that says what failed, and why."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from panoptes.cli.output import console, print_json, printable, say, working
from panoptes.core.text import counted, listed

if TYPE_CHECKING:
    from rich.table import Table

    from panoptes.dispatch.failures import FailureGroup

_USUAL_FIX = "Run again. If the same cells fail again, the cause is probably in their prompts."


@click.command("failures")
@click.argument("study", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON, which names every vignette.")
def failures(study: Path, as_json: bool) -> None:
    """Show what failed and why, grouped, with the fix.

    A failure is left out once its cell has an answer, or the specs no longer ask for that cell.
    """
    from panoptes.api import runs

    with working("Reading the logs"):
        groups = runs.failures(study)
    if as_json:
        print_json(groups)
        return
    for group in groups:
        name = group.name if group.log == "responses" else f"{group.name} (as a coder)"
        heading = f"{name}, {group.cause}: {_cells(group.failed, group.unfinished)}"
        console().print(printable(heading), style="bold")
        console().print(_details(group))
        say()
    if groups:
        cells = _cells(sum(each.failed for each in groups), sum(each.unfinished for each in groups))
        again = " Running again tries only the cells that have no answer."
        say(f"In all, {cells}.{'' if all(one.cause == 'imported' for one in groups) else again}")
    else:
        say("No cell is missing an answer because of a failure.")


def _cells(failed: int, unfinished: int) -> str:
    parts = [f"{counted(failed, 'cell')} failed"] * bool(failed)
    parts += [f"{counted(unfinished, 'cell')} due another try"] * bool(unfinished)
    return " and ".join(parts)


def _details(group: "FailureGroup") -> "Table":
    from rich.table import Table

    grid = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    grid.add_column(style="dim")
    grid.add_column(overflow="fold")
    grid.add_row("error", printable(group.message))
    grid.add_row("fix", printable(group.fix or _USUAL_FIX))
    grid.add_row("where", printable(listed(group.vignette_ids, 3)))
    grid.add_row("last", f"{group.last_at.astimezone():%Y-%m-%d %H:%M %Z}")
    return grid
