"""The commands that end in a document: demo, power, freeze, report, export and seal."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import panoptes
from panoptes.cli.output import (
    CommandResult,
    command,
    mongo_option,
    note,
    print_table,
    progress,
    say,
    say_wrapped,
    study_argument,
    warn,
)
from panoptes.core.errors import EXIT_INCOMPLETE
from panoptes.core.text import counted, usd
from panoptes.dispatch.tuning import keep_freed_memory

_POSITIVE = click.FloatRange(0, min_open=True)


@command(stage="Running the demo")
@click.argument("folder", metavar="[DIR]", type=click.Path(path_type=Path), default="demo")
def demo(folder: Path) -> Iterator[CommandResult]:
    """Run the whole pipeline on an example study and the simulator.

    It needs no key and no server, and ends in a report. DIR is ./demo by default.
    """
    made = panoptes.demo(folder, on_progress=note)
    yield CommandResult()
    say("\nWhat the report found in these simulated answers, for example:")
    for finding in [finding for finding in made.findings if " moved " in finding][:2]:
        say_wrapped(finding, "- ")
    say(f"\nOpen it in a browser: {made.page.resolve().as_uri()}")
    say("`panoptes init DIR` starts a study of your own.")


@command(stage="Reading the design and the pilot", json="Print JSON.")
@study_argument
@click.option(
    "--effect",
    type=_POSITIVE,
    metavar="SIZE",
    required=True,
    help="The effect to find, in the outcome's units: 0.1 is ten points of a rate.",
)
def power(study: Path, effect: float) -> Iterator[CommandResult]:
    """Say how many epochs or items it takes to find an effect.

    Calls no model. The tests are the study's primary ones, or else each factor's. Coded answers in
    the log serve as a pilot.
    """
    found = panoptes.power(study, effect)
    yield CommandResult(found)
    for test in found.tests:
        basis = "by the pilot" if test.from_pilot else "by assumption"
        say(f"An effect of {effect:g} from {test.effect} on {test.outcome or 'a rate'}, {basis}:")
        rows = []
        for name, plan in (
            ("as planned", test.planned),
            ("fewest epochs", test.by_epochs),
            ("fewest items", test.by_items),
        ):
            if plan:
                counts = (f"{count:,}" for count in (plan.epochs, *plan.items.values(), plan.cells))
                rows.append((name, *counts, usd(plan.usd), f"{plan.power:.0%}"))
        print_table(("", "epochs", *test.planned.items, "cells", "cost", "power"), rows)
        if test.by_epochs is None:
            items = "Only more items can." if test.by_items else "Nor can more items: see below."
            say(f"More epochs cannot take the power past {test.ceiling:.0%}. {items}")
        say()
    say(f"Power is the chance of p < {found.alpha:.2g}, and the target is {found.target:.0%}.")
    for remark in found.notes:
        say_wrapped(remark)


@command(stage="Reading the design")
@study_argument
@click.option(
    "--precision",
    type=_POSITIVE,
    metavar="HALF_WIDTH",
    help="Declare that the run will stop at this precision.",
)
def freeze(study: Path, precision: float | None) -> Iterator[CommandResult]:
    """Record the plan before the data, and write a preregistration.

    The report's methods then list every deviation from it.
    """
    frozen = panoptes.freeze(study, precision=precision)
    yield CommandResult()
    say(f"Frozen on {frozen.at:%Y-%m-%d}, with {counted(frozen.answers, 'answer')} in the log.")
    for change in frozen.changes:
        say_wrapped(f"Since the first freeze, {change}.", "- ")
    say("A date from this machine proves nothing to others, and a registry's does.")
    say(f"The text to register is in {frozen.preregistration}.")


@command(stage="Opening the study")
@study_argument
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
def report(study: Path, **options: Any) -> Iterator[CommandResult]:
    """Report what moved each model, and how far to trust the coding.

    Prints the findings, and writes index.html (one file, which works offline), its figures as
    SVG, and tidy.csv, rates.csv, effects.csv, interactions.csv and agreement.csv, among other
    tables. It calls no model. A partial or uncoded study gets the parts that exist.
    """
    keep_freed_memory()
    made = panoptes.report(study, on_progress=progress.stage, **options)
    yield CommandResult(warnings=made.warnings)
    if made.simulated:
        warn(f"simulated data. {made.simulated}")
    for finding in made.findings:
        say_wrapped(finding, "- ")
    if made.scope:
        say_wrapped(made.scope, "- ")
    say(f"Report: {made.page}")


@command(stage="Reading the study")
@study_argument
@click.option(
    "--to",
    type=click.Path(path_type=Path),
    metavar="FILE.zip",
    required=True,
    help="The file to write.",
)
@click.option("--unblind", is_flag=True, help="Export although a coder's sheet is still out.")
def export(study: Path, to: Path, unblind: bool) -> Iterator[CommandResult]:
    """Write a replication package, with checksums and no secrets.

    It holds the specs, answers, codes, report, a data dictionary and an R script. People who coded
    get pseudonyms, and tables keep only the columns that the study uses.
    """
    made = panoptes.export(study, to, unblind=unblind, on_progress=progress.stage)
    yield CommandResult()
    say(f"{made.path}: {counted(made.responses, 'response')}, in {counted(made.files, 'file')}.")
    say(f"Its SHA-256 is {made.sha256}.")
    if made.pseudonyms:
        names = (f"{name} is {pseudonym}" for name, pseudonym in made.pseudonyms.items())
        say(f"In it, {', '.join(names)}.")


@command(stage="Sealing")
@click.argument("study")
@click.option("--to", metavar="DIR_OR_S3", help="Where to write.  [default: STUDY/derived/evals]")
@mongo_option
def seal(study: str, to: str | None, mongo: str | None) -> Iterator[CommandResult]:
    """Write a study's answers and codes as Inspect .eval archives.

    They open in `inspect view`, and `panoptes import` restores a lost log from them. Sealing again
    writes only the archives that have changed.
    """
    from panoptes.trajectories.store import displayed_path

    sealed = panoptes.seal(study, to, mongo=mongo, on_progress=progress.count)
    counts = f"{counted(len(sealed.written), 'archive')} written, {sealed.unchanged:,} unchanged"
    if not sealed.left_alone:
        yield CommandResult(warnings=sealed.warnings)
        folder = displayed_path(sealed.folder)
        say(f"Sealed {counted(sealed.answers, 'answer')} in {folder}: {counts}.")
        return
    warnings = (
        *sealed.warnings,
        *(f"left alone {archive}" for archive in sealed.left_alone),
        "to replace an archive all the same, move it away and seal again.",
    )
    yield CommandResult(warnings=warnings, exit_code=EXIT_INCOMPLETE)
    say(f"{displayed_path(sealed.folder)}: {counts}, {len(sealed.left_alone):,} left alone.")
