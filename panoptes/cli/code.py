import shlex
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from panoptes.cli.engine import engine_options, finish, print_estimate
from panoptes.cli.output import note, print_json, print_table, say, warn, working
from panoptes.core.text import clipped, counted, listed, usd

if TYPE_CHECKING:
    from panoptes.coding.sending import Sheets
    from panoptes.coding.status import CoderStatus
    from panoptes.dispatch.runner import Engine

_MAX_MASKS_SHOWN = 8
_MAX_NOTES_SHOWN = 20

_study = click.argument("study", type=click.Path(path_type=Path))
_format = click.option(
    "--format",
    type=click.Choice(("xlsx", "csv", "html"), case_sensitive=False),
    default="xlsx",
    show_default=True,
    help="A workbook with dropdowns, plain CSV, or a page that works offline.",
)


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group("code", cls=_InOrder)
def command() -> None:
    """Code the answers blind, by people, models and rules."""


@command.command()
@_study
@click.option("--coders", required=True, metavar="A,B", help="Who gets a sheet.")
@click.option(
    "--sample",
    type=click.IntRange(min=1),
    metavar="N",
    help="Draw N responses, stratified by model.  [default: all]",
)
@click.option("--seed", type=int, help="Of the sample.  [default: the study's]")
@click.option(
    "--overlap",
    type=float,
    default=1.0,
    show_default=True,
    metavar="SHARE",
    help="The share, from 0 to 1, that every coder gets. The rest go to one each.",
)
@_format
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
def sheets(study: Path, coders: str, **options: Any) -> None:
    """Make a round of blind sheets, and its key.

    It asks each response for the codes that have not yet gone out as they are now defined. No
    sheet or key is ever overwritten.
    """
    from panoptes.api.coding import make_sheets

    with working("Writing sheets"):
        made = make_sheets(study, coders.split(","), **options)
    _print_sheets(study, made)


@command.command()
@_study
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--coder", required=True, metavar="NAME", help="Whose sheet this is.")
@click.option("--encoding", metavar="NAME", help="Of a file that is not UTF-8, such as cp1252.")
def load(study: Path, file: Path, coder: str, encoding: str | None) -> None:
    """Check a coded sheet, and keep it.

    FILE is xlsx, ods, CSV, TSV or JSON Lines. One with errors changes nothing. A later file adds
    to the coder's earlier ones, code by code, and all are kept. Uncoded rows are counted, and are
    not errors.
    """
    from panoptes.api.coding import load_sheet

    with working("Checking the sheet"):
        loaded = load_sheet(study, file, coder, encoding=encoding)
    say(f"{loaded.coder}, {loaded.round}: {loaded.coded:,} coded, {loaded.uncoded:,} uncoded.")
    if not loaded.is_new:
        say(f"This file was already loaded, as {loaded.kept}.")
    else:
        say(f"Kept as {loaded.kept}.")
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
    for warning in loaded.warnings:
        warn(warning)


@command.command()
@_study
@click.option("--coder", metavar="NAME", help="A [coders.NAME] of study.toml, if it has several.")
@click.option(
    "--recode",
    is_flag=True,
    help="Buy again the replies that were shown a response otherwise than it is shown now.",
)
@engine_options
def auto(study: Path, coder: str | None, recode: bool, engine: "Engine", dry_run: bool) -> None:
    """Have a model or a rule code every answer.

    A model sees what a person would. An invalid reply gets further tries, and then counts as
    uncoded. Running again resumes.
    """
    from panoptes.api.coding import code_auto, estimate_coding

    if dry_run and (estimate := estimate_coding(study, coder, recode=recode, engine=engine)):
        print_estimate(estimate)
        return
    result = code_auto(study, coder, recode=recode, engine=engine, on_warning=warn)
    status = result.status
    say(f"{status.coder} ({_kind(status)}): {status.coded:,} of {status.assigned:,} coded.")
    for cause, count in status.unreadable.items():
        say(f"  {count:,} uncoded: {cause}.")
    if status.kind == "rule" and status.unreadable:
        these = f"{_quoted(study)} --uncoded-by {_quoted(status.coder)}"
        say(f"To read them: panoptes show {these}")
        say(f"To have people code them: panoptes code sheets {these} --coders A,B")
    if result.shown_otherwise:
        these = counted(result.shown_otherwise, "response")
        say(f"It coded {these} as shown before, which still counts. --recode buys those again.")
    if result.runs:
        calls = sum(run.bought for run in result.runs)
        say(f"Calls bought: {calls:,}. The study has cost {usd(result.runs[-1].cost_usd)} in all.")
    for run in reversed(result.runs):
        if run.ended not in ("complete", "limit"):
            finish(run)
    if not result.complete:
        note(f"{status.remaining:,} to go. Run the command again to continue.")


@command.command()
@_study
@click.option(
    "--coder", default="adjudicator", show_default=True, metavar="NAME", help="Who settles them."
)
@_format
def adjudicate(study: Path, **options: Any) -> None:
    """Make a blind sheet of people's disagreements.

    It shows the values that were given, but not by whom. Load it like any other sheet: its codes
    are final.
    """
    from panoptes.api import coding

    with working("Comparing coders"):
        made = coding.adjudicate(study, **options)
    if made is None:
        say("No disagreement is open, so no sheet was made.")
    else:
        _print_sheets(study, made)


@command.command()
@_study
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(study: Path, as_json: bool) -> None:
    """Show each coder's progress, and the open disagreements."""
    from panoptes.api.coding import coding_status

    with working("Reading codes"):
        found = coding_status(study)
    for warning in found.warnings:
        warn(warning)
    if as_json:
        print_json(found)
        return
    say(f"Codebook {found.codebook_version}. Responses: {found.responses:,}.")
    if not found.coders:
        say(f"Nobody is coding yet. Start with: panoptes code sheets {_quoted(study)} --coders A,B")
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
        step = f"adjudicate {_quoted(study)}"
        if out and out[-1].assigned == found.disagreements:
            step = f"load {_quoted(study)} FILE --coder {_quoted(out[-1].coder)}"
        say(f"Open disagreements: {found.disagreements:,}. To settle them: panoptes code {step}")


def _status_row(coder: "CoderStatus") -> tuple[str, ...]:
    version = coder.codebook_version + ("" if coder.in_use else " (not used)")
    counts = (coder.assigned, coder.coded, sum(coder.unreadable.values()), coder.remaining)
    return coder.coder, _kind(coder), coder.round or "-", version, *(f"{n:,}" for n in counts)


def _kind(coder: "CoderStatus") -> str:
    kind = "model-labelled" if coder.kind == "model" else coder.kind
    return f"{kind}, simulated" if coder.simulated else kind


def _print_sheets(study: Path, made: "Sheets") -> None:
    say(f"{made.round}: {counted(made.responses, 'response')}.")
    rows = ((coder, path, f"{made.rows[coder]:,}") for coder, path in made.sheets.items())
    print_table(("Coder", "Sheet", "Rows"), rows, left=2)
    if made.masked:
        names = [f"{name} ({count:,})" for name, count in made.masked.items()]
        say(f"Masked: {listed(names, _MAX_MASKS_SHOWN)}.")
    say(f"\nSend each coder their own sheet, and never the key: {made.key}")
    coder = _quoted(next(iter(made.sheets)))
    say(f"When a sheet is back: panoptes code load {_quoted(study)} FILE --coder {coder}")
    for warning in made.warnings:
        warn(warning)


def _quoted(word: object) -> str:
    return shlex.quote(str(word))
