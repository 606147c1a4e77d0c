"""The commands that size a study, freeze its plan and package its evidence."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from panoptes.cli.output import print_json, print_table, say, working
from panoptes.cli.report import say_wrapped
from panoptes.core.text import counted, usd

if TYPE_CHECKING:
    from panoptes.analysis.planning.sample_size import SampleSize

_POSITIVE = click.FloatRange(0, min_open=True)


@click.command("power")
@click.argument("study", type=click.Path(path_type=Path))
@click.option(
    "--effect",
    type=_POSITIVE,
    metavar="SIZE",
    required=True,
    help="In the outcome's units: 0.1 is ten points of a rate.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def power(study: Path, effect: float, as_json: bool) -> None:
    """Say how many epochs or items it takes to find an effect.

    Calls no model. The tests are the study's primary ones, or else each factor's. Coded answers in
    the log serve as a pilot.
    """
    from panoptes.api import reports

    with working("Reading the design and the pilot"):
        found = reports.power(study, effect)
    if as_json:
        print_json(found)
        return
    for test in found.tests:
        basis = "by the pilot" if test.from_pilot else "by assumption"
        say(f"An effect of {effect:g} from {test.effect} on {test.outcome or 'a rate'}, {basis}:")
        plans = {
            "as planned": test.planned,
            "fewest epochs": test.by_epochs,
            "fewest items": test.by_items,
        }
        header = ("", "epochs", *test.planned.items, "cells", "cost", "power")
        print_table(header, [_row(name, plan) for name, plan in plans.items() if plan])
        if test.by_epochs is None:
            say(f"More epochs cannot take the power past {test.ceiling:.0%}. Only more items can.")
        say()
    say(f"Power is the chance of p < {found.alpha:.2g}, and the target is {found.target:.0%}.")
    for note in found.notes:
        say_wrapped(note)


def _row(name: str, plan: "SampleSize") -> tuple[str, ...]:
    counts = (f"{count:,}" for count in (plan.epochs, *plan.items.values(), plan.cells))
    return name, *counts, usd(plan.usd), f"{plan.power:.0%}"


@click.command("freeze")
@click.argument("study", type=click.Path(path_type=Path))
@click.option(
    "--precision", type=_POSITIVE, metavar="HALF_WIDTH", help="Declare that the run stops at this."
)
def freeze(study: Path, precision: float | None) -> None:
    """Record the plan before the data, and write a preregistration.

    The report's methods then list every deviation from it.
    """
    from panoptes.api import reports

    with working("Reading the design"):
        frozen = reports.freeze(study, precision=precision)
    say(f"Frozen on {frozen.at:%Y-%m-%d}, with {counted(frozen.answers, 'answer')} in the log.")
    for change in frozen.changes:
        say_wrapped(f"Since the first freeze, {change}.", "- ")
    say("A date from this machine proves nothing to others, and a registry's does.")
    say(f"The text to register is in {frozen.preregistration}.")


@click.command("export")
@click.argument("study", type=click.Path(path_type=Path))
@click.option("--to", type=click.Path(path_type=Path), metavar="FILE.zip", required=True)
@click.option("--unblind", is_flag=True, help="Export although a coder's sheet is still out.")
def export(study: Path, to: Path, unblind: bool) -> None:
    """Write a replication package, with checksums and no secrets.

    It holds the specs, answers, codes, report, a data dictionary and an R script. People who coded
    get pseudonyms, and tables keep only the columns that the study uses.
    """
    from panoptes.api import reports

    with working("Reading the study") as on_progress:
        made = reports.export(study, to, unblind=unblind, on_progress=on_progress)
    say(f"{made.path}: {counted(made.responses, 'response')}, in {counted(made.files, 'file')}.")
    say(f"Its SHA-256 is {made.sha256}.")
    if made.pseudonyms:
        names = (f"{name} is {pseudonym}" for name, pseudonym in made.pseudonyms.items())
        say(f"In it, {', '.join(names)}.")
