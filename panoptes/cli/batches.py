import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from panoptes.cli.engine import Display
from panoptes.cli.output import print_json, print_table, say, warn, working
from panoptes.core.errors import EXIT_INCOMPLETE
from panoptes.core.text import usd

if TYPE_CHECKING:
    from panoptes.dispatch.backends.batch.commands import BatchStatus

_study = click.argument("study", type=click.Path(path_type=Path))


@click.group("batches")
def command() -> None:
    """List, collect or cancel the batches that `run --batch` submitted.

    STUDY may also be a monitor's work folder. None of these buys anything.
    """


@command.command("list")
@_study
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_(study: Path, as_json: bool) -> None:
    """Show every batch, and how far the open ones have got."""
    from panoptes.dispatch.backends.batch.commands import list_batches

    with working("Asking the providers"):
        batches = list_batches(study)
    if as_json:
        print_json(batches)
        return
    _show(batches, "There are no batches. `panoptes run --batch` submits them.")
    if any(batch.state in ("ended", "unconfirmed") for batch in batches):
        say(f"Run `panoptes batches collect {study}` to log what has ended.")


@command.command("collect")
@_study
@click.option("--wait", is_flag=True, help="Wait until every batch has ended.")
def collect(study: Path, wait: bool) -> None:
    """Log the results of batches that have ended. Exits 3 if some are still open."""
    from panoptes.dispatch.backends.batch.commands import collect_batches

    with Display():
        batches = collect_batches(study, wait=wait)
    _finish(batches, study)


@command.command("cancel")
@_study
@click.argument("ids", nargs=-1)
@click.option(
    "--abandon",
    is_flag=True,
    help="Give up the named batches if their provider cannot account for them. Their cells can "
    "then be bought again, and their worst case stays reserved.",
)
def cancel(study: Path, ids: tuple[str, ...], abandon: bool) -> None:
    """Cancel every open batch, or those with these IDS.

    What a batch had already answered is billed, and is logged; its other cells are to do again.
    Exits 3 if some have yet to be collected.
    """
    from panoptes.dispatch.backends.batch.commands import cancel_batches

    with Display():
        batches = cancel_batches(study, ids, abandon=abandon)
    _finish(batches, study)


def _finish(batches: Sequence["BatchStatus"], study: Path) -> None:
    _show(batches, "No batch is open.")
    if any(batch.open for batch in batches):
        say(f"Some are still open. Run `panoptes batches collect {study}` later.")
        sys.exit(EXIT_INCOMPLETE)
    if any(batch.answered < batch.requests for batch in batches):
        say("The cells that got no answer are still to do.")


def _show(batches: Sequence["BatchStatus"], if_none: str) -> None:
    if not batches:
        say(if_none)
        return
    print_table(
        ("batch", "model", "sent (UTC)", "state", "answered", "reserved"),
        [
            (
                batch.id,
                batch.name,
                f"{batch.submitted_at:%b %d %H:%M}",
                batch.state,
                f"{batch.answered:,}/{batch.requests:,}",
                usd(batch.reserved_usd) if batch.reserved_usd else "-",
            )
            for batch in batches
        ],
        left=4,
    )
    for batch in batches:
        if batch.trouble:
            warn(f"{batch.id}: {batch.trouble}")
