import sys
from pathlib import Path

import click

from panoptes.cli.terminal import print_table, say, warn, working
from panoptes.core.errors import EXIT_INCOMPLETE
from panoptes.core.spelling import counted


@click.command("import")
@click.argument("study", type=click.Path(path_type=Path))
@click.argument("file")
@click.option(
    "--factors",
    metavar="A,B",
    help="The columns that are factors; NAME=COLUMN renames one.  [default: all the others]",
)
@click.option("--response-column", metavar="HEADER", help="The column with the responses.")
@click.option("--model-column", metavar="HEADER", help="The column with the models' names.")
@click.option("--prompt-column", metavar="HEADER", help="The column with the prompts.")
@click.option("--epoch-column", metavar="HEADER", help="The column that numbers repeats.")
@click.option("--model", metavar="NAME", help="The model, for a table that has no such column.")
@click.option(
    "--family", metavar="NAME", default="imported", show_default=True, help="Names this set."
)
@click.option("--sheet", metavar="NAME", help="The workbook's sheet to read.")
@click.option("--dry-run", is_flag=True, help="Say what would be added, and change nothing.")
def command(
    study: Path,
    file: str,
    factors: str | None,
    model: str | None,
    family: str,
    sheet: str | None,
    dry_run: bool,
    **headers: str | None,
) -> None:
    """Add responses made elsewhere to a study, making it if need be.

    FILE is a table (CSV, TSV, xlsx or JSONL) with the columns model and response, optionally prompt
    and epoch, and the factors. Rows that repeat a cell become its epochs. FILE may also be another
    study's log, or .eval archives: a file, a folder or an s3:// address.

    Importing twice adds nothing, and a bad file changes nothing.
    """
    from panoptes.api.imports import import_responses

    with working("Importing"):
        done = import_responses(
            study,
            file,
            factors=None if factors is None else [f for f in factors.split(",") if f.strip()],
            columns={key.removesuffix("_column"): name for key, name in headers.items() if name},
            model=model,
            family=family,
            sheet=sheet,
            dry_run=dry_run,
        )
    known = f"; {done.already_there:,} already there" if done.already_there else ""
    say(f"{'Would import' if dry_run else 'Imported'} {counted(done.added, 'answer')}{known}.")
    for header, counts in (
        (("Model", "Answers"), done.models),
        (("Factor", "Levels"), done.factors),
    ):
        if counts:
            say()
            print_table(header, ((name, f"{count:,}") for name, count in counts.items()))
    for warning in done.warnings:
        warn(warning)
    for archive in done.unreadable:
        warn(f"left out {archive}")
    if done.unreadable:
        sys.exit(EXIT_INCOMPLETE)
