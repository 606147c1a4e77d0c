"""`panoptes report`."""

import shutil
import sys
import textwrap
from pathlib import Path

import click

from panoptes.cli.output import say, warn, working
from panoptes.dispatch.tuning import keep_freed_memory


@click.command("report")
@click.argument("study", type=click.Path(path_type=Path))
@click.option(
    "--turn",
    type=click.IntRange(min=0),
    metavar="N",
    help="Report on this turn only, counting from 0. By default, turn is a factor.",
)
@click.option(
    "--cluster",
    metavar="FACTOR",
    help="Cluster errors by this factor, vignette or response. By default, they follow the design.",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="Write here instead of to STUDY/derived/report.",
)
def command(study: Path, turn: int | None, cluster: str | None, out: Path | None) -> None:
    """Report what moved each model, and how far to trust the coding.

    Prints the findings, and writes index.html (one file, which works offline), its figures as
    SVG, and tidy.csv, rates.csv, effects.csv, interactions.csv and agreement.csv, among other
    tables. It calls no model. A partial or uncoded study gets the parts that exist.
    """
    from panoptes.api.reports import report

    keep_freed_memory()
    with working("Opening the study") as on_progress:
        made = report(study, turn=turn, cluster=cluster, out=out, on_progress=on_progress)
    if made.simulated:
        warn(f"simulated data. {made.simulated}")
    for finding in made.findings:
        say_wrapped(finding, "- ")
    if made.scope:
        say_wrapped(made.scope, "- ")
    for warning in made.warnings:
        warn(warning)
    say(f"Report: {made.page}")


def say_wrapped(text: str, bullet: str = "") -> None:
    width = min(shutil.get_terminal_size().columns, 100) if sys.stdout.isatty() else sys.maxsize
    say(textwrap.fill(text, width, initial_indent=bullet, subsequent_indent=" " * len(bullet)))
