"""`panoptes code`: sheets out and back, model and rule coders, adjudication and progress."""

import shlex
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import panoptes
from panoptes.cli.engine import engine_options, exit_code_of, print_estimate, print_summary
from panoptes.cli.output import (
    CommandResult,
    OrderedGroup,
    command,
    note,
    print_table,
    say,
    study_argument,
    unless_closed,
    warn,
)
from panoptes.core.text import clipped, counted, listed, usd

if TYPE_CHECKING:
    from panoptes.coding.sending import Sheets
    from panoptes.coding.status import CoderStatus


_MAX_MASKS_SHOWN = 8
_MAX_NOTES_SHOWN = 20

_format_option = click.option(
    "--format",
    type=click.Choice(("xlsx", "csv", "html"), case_sensitive=False),
    default="xlsx",
    show_default=True,
    help="A workbook with dropdowns, plain CSV, or a page that works offline.",
)


@command(stage="Writing sheets")
@study_argument
@click.option("--coders", required=True, metavar="A,B", help="Who gets a sheet.")
@click.option(
    "--sample",
    type=click.IntRange(min=1),
    metavar="N",
    help="Draw N responses, stratified by model.  [default: all]",
)
@click.option("--seed", type=int, help="The sample's seed.  [default: the study's]")
@click.option(
    "--overlap",
    type=float,
    default=1.0,
    show_default=True,
    metavar="SHARE",
    help="The share, from 0 to 1, that every coder gets. The rest go to one each.",
)
@_format_option
@click.option(
    "--show",
    type=click.Choice(("response", "prompt")),
    default="response",
    show_default=True,
    help="With `prompt`, coders also see the question, and so the condition.",
)
@click.option(
    "--turn",
    type=click.IntRange(min=0),
    metavar="N",
    help="Only the answers to this turn; the first is 0.  [default: every turn]",
)
@click.option(
    "--recode",
    metavar="ROUND",
    help="Send an earlier round's responses again: under a new codebook, or to other coders.",
)
@click.option(
    "--uncoded-by",
    metavar="RULE_CODER",
    help="Only what this rule coder could not read. People's codes then complete its own.",
)
@click.option(
    "--model-labelled",
    is_flag=True,
    help="A model will fill these in, elsewhere: do not count their codes as people's.",
)
def sheets(study: Path, **options: Any) -> Iterator[CommandResult]:
    """Make a round of blind sheets, and its key.

    It asks each response for the codes that have not yet gone out as they are now defined. No
    sheet or key is ever overwritten.
    """
    made = panoptes.make_sheets(study, **options)
    yield CommandResult(warnings=made.warnings)
    _print_sheets(study, made)


@command(stage="Checking the sheet")
@study_argument
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--coder", required=True, metavar="NAME", help="Whose sheet this is.")
@click.option("--encoding", metavar="NAME", help="The file's encoding if not UTF-8, as in cp1252.")
def load(study: Path, **options: Any) -> Iterator[CommandResult]:
    """Check a coded sheet, and keep it.

    FILE is xlsx, ods, CSV, TSV or JSON Lines. One with errors changes nothing. A later file adds
    to the coder's earlier ones, code by code, and all are kept. Uncoded rows are counted, and are
    not errors.
    """
    loaded = panoptes.load_sheet(study, **options)
    yield CommandResult(warnings=loaded.warnings)
    say(f"{loaded.coder}, {loaded.round}: {loaded.coded:,} coded, {loaded.uncoded:,} uncoded.")
    if loaded.is_new:
        say(f"Kept as {loaded.kept}.")
    else:
        say(f"This file was already loaded, as {loaded.kept}.")
    if loaded.from_earlier:
        say(f"Earlier files give {loaded.from_earlier:,} of the coded rows.")
    if loaded.changed:
        say(f"It changes {counted(loaded.changed, 'code')} of an earlier file.")
    if loaded.notes:
        say(f"Notes on {counted(len(loaded.notes), 'uncoded response')}:")
    for blind_id, text in islice(loaded.notes.items(), _MAX_NOTES_SHOWN):
        say(f"  {blind_id}: {clipped(' '.join(text.split()), 200)}")
    if len(loaded.notes) > _MAX_NOTES_SHOWN:
        say("  The rest are in that file.")


@command(stage="Coding")
@study_argument
@click.option("--coder", metavar="NAME", help="A [coders.NAME] of study.toml, if it has several.")
@click.option(
    "--recode",
    is_flag=True,
    help="Buy new codes for the responses that are now shown to the model differently.",
)
@engine_options
def auto(study: Path, dry_run: bool, **options: Any) -> Iterator[CommandResult]:
    """Have a model or a rule code every answer.

    A model sees what a person would. An invalid reply gets further tries, and then counts as
    uncoded. Running again resumes.
    """
    if dry_run and (estimate := panoptes.estimate_coding(study, **options)):
        yield CommandResult()
        print_estimate(estimate)
        return
    result = panoptes.code_auto(study, on_warning=warn, **options)
    coder, run = result.status, result.runs[-1] if result.runs else None
    exit_code = exit_code_of(run) if run else 0
    yield CommandResult(exit_code=exit_code)
    say(f"{coder.coder} ({_kind_label(coder)}): {coder.coded:,} of {coder.assigned:,} coded.")
    for cause, count in coder.unreadable.items():
        say(f"  {count:,} uncoded: {cause}.")
    if coder.kind == "rule" and coder.unreadable:
        these = shlex.join([str(study), "--uncoded-by", coder.coder])
        say(f"To read them: panoptes show {these}")
        say(f"To have people code them: panoptes code sheets {these} --coders A,B")
    if result.shown_otherwise:
        these = counted(result.shown_otherwise, "response")
        say(f"It coded {these} as shown before, which still counts. --recode buys those again.")
    if run:
        say(f"Calls bought: {run.bought:,}. The study has cost {usd(run.cost_usd)} in all.")
    if run and exit_code:
        with unless_closed(sys.stdout):
            print_summary(run)
    elif not result.complete:
        note(f"{coder.remaining:,} to go. Run the command again to continue.")


@command(stage="Comparing coders")
@study_argument
@click.option(
    "--coder", default="adjudicator", show_default=True, metavar="NAME", help="Who settles them."
)
@_format_option
def adjudicate(study: Path, **options: Any) -> Iterator[CommandResult]:
    """Make a blind sheet of people's disagreements.

    It shows the values that were given, but not by whom. Load it like any other sheet: its codes
    are final.
    """
    made = panoptes.adjudicate(study, **options)
    yield CommandResult(warnings=made.warnings if made else ())
    if made:
        _print_sheets(study, made)
    else:
        say("No disagreement is open, so no sheet was made.")


@command(stage="Reading codes", json="Print JSON.")
@study_argument
def status(study: Path) -> Iterator[CommandResult]:
    """Show each coder's progress, and the open disagreements."""
    found = panoptes.coding_status(study)
    yield CommandResult(found, found.warnings)
    folder = shlex.quote(str(study))
    say(f"Codebook {found.codebook_version}. Responses: {found.responses:,}.")
    if not found.coders:
        say(f"Nobody is coding yet. Start with: panoptes code sheets {folder} --coders A,B")
        return
    header = ("Coder", "Kind", "Round", "Codebook", "Assigned", "Coded", "Unreadable", "To do")
    print_table(header, map(_status_row, found.coders), left=4)
    for coder in found.coders:
        sheet = f"{coder.coder}, {coder.round}"
        if coder.uncoded_by:
            say(f"{sheet}: only what {coder.uncoded_by} could not read.")
        if coder.notes:
            say(f"{sheet}: notes on {counted(coder.notes, 'uncoded response')}.")
    if found.disagreements:
        out = [c for c in found.coders if c.kind == "adjudicator" and c.in_use and not c.coded]
        step = f"adjudicate {folder}"
        if out and out[-1].assigned == found.disagreements:
            step = f"load {folder} FILE --coder {shlex.quote(out[-1].coder)}"
        say(f"Open disagreements: {found.disagreements:,}. To settle them: panoptes code {step}")


@click.group(cls=OrderedGroup, commands=[sheets, load, auto, adjudicate, status])
def code() -> None:
    """Code the answers blind, by people, models and rules."""


def _status_row(coder: "CoderStatus") -> tuple[str, ...]:
    """Return a coder's row in the table of `code status`."""
    version = coder.codebook_version + ("" if coder.in_use else " (not used)")
    counts = (coder.assigned, coder.coded, sum(coder.unreadable.values()), coder.remaining)
    return coder.coder, _kind_label(coder), coder.round or "-", version, *(f"{n:,}" for n in counts)


def _kind_label(coder: "CoderStatus") -> str:
    """Return the words for a coder's kind, such as "model-labelled" or "person, simulated"."""
    kind = "model-labelled" if coder.kind == "model" else coder.kind
    return f"{kind}, simulated" if coder.simulated else kind


def _print_sheets(study: Path, made: "Sheets") -> None:
    """Print where a new round's sheets and key are, and how to load a sheet that comes back."""
    say(f"{made.round}: {counted(made.responses, 'response')}.")
    rows = ((coder, path, f"{made.rows[coder]:,}") for coder, path in made.sheets.items())
    print_table(("Coder", "Sheet", "Rows"), rows, left=2)
    if made.masked:
        names = [f"{name} ({count:,})" for name, count in made.masked.items()]
        say(f"Masked: {listed(names, _MAX_MASKS_SHOWN)}.")
    say(f"\nSend each coder their own sheet, and never the key: {made.key}")
    arguments = shlex.join([str(study), "FILE", "--coder", next(iter(made.sheets))])
    say(f"When a sheet is back: panoptes code load {arguments}")
