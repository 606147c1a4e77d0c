"""`panoptes seal`."""

import sys

import click

from panoptes.cli.evals.options import mongo_option
from panoptes.cli.output import progress_bar, say, warn
from panoptes.core.errors import EXIT_INCOMPLETE
from panoptes.core.text import counted


@click.command("seal")
@click.argument("study")
@click.option("--to", metavar="DIR_OR_S3", help="Where to write.  [default: STUDY/derived/evals]")
@mongo_option
def command(study: str, to: str | None, mongo: str | None) -> None:
    """Write a study's answers and codes as Inspect .eval archives.

    They open in `inspect view`, and `panoptes import` restores a lost log from them. Sealing again
    writes only the archives that have changed.
    """
    from panoptes.api.evals import seal
    from panoptes.trajectories.store import shown

    with progress_bar("Sealing") as on_progress:
        sealed = seal(study, to, mongo=mongo, on_progress=on_progress)
    for warning in sealed.warnings:
        warn(warning)
    counts = f"{counted(len(sealed.written), 'archive')} written, {sealed.unchanged:,} unchanged"
    if not sealed.left_alone:
        say(f"Sealed {counted(sealed.answers, 'answer')} in {shown(sealed.folder)}: {counts}.")
        return
    say(f"{shown(sealed.folder)}: {counts}, {len(sealed.left_alone):,} left alone.")
    for archive in sealed.left_alone:
        warn(f"left alone {archive}")
    warn("to replace an archive all the same, move it away and seal again.")
    sys.exit(EXIT_INCOMPLETE)
