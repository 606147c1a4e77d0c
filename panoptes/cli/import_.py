import sys
from pathlib import Path
from typing import Any

import click

from panoptes.cli.output import print_table, say, warn, working
from panoptes.core.errors import EXIT_INCOMPLETE
from panoptes.core.text import counted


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
@click.option("--messages-column", metavar="HEADER", help="The column with whole conversations.")
@click.option("--system-column", metavar="HEADER", help="The column with the system prompts.")
@click.option("--error-column", metavar="HEADER", help="The column that says why a call failed.")
@click.option(
    "--options",
    metavar="A,B",
    default="",
    help="With a row for each option shown: the columns that describe one.",
)
@click.option("--set-column", metavar="HEADER", help="The column that says which set a row is in.")
@click.option("--set-size", type=int, metavar="N", help="Each N consecutive rows are one set.")
@click.option("--position-column", metavar="HEADER", help="The column with the order shown.")
@click.option("--model", metavar="NAME", help="The model, for a table that has no such column.")
@click.option(
    "--family", metavar="NAME", default="imported", show_default=True, help="Names this set."
)
@click.option("--sheet", metavar="NAME", help="The workbook's sheet to read.")
@click.option("--encoding", metavar="NAME", help="Of a file that is not UTF-8, such as cp1252.")
@click.option(
    "--codes",
    metavar="CODE=COLUMN",
    multiple=True,
    help="A column that holds one of the codebook's codes. May be repeated.",
)
@click.option("--coder", metavar="NAME", help="Who assigned those codes.")
@click.option("--model-labelled", is_flag=True, help="A model or a script made those codes.")
@click.option(
    "--empty",
    type=click.Choice(["failed", "answer"]),
    help="What an empty response is: a failed call, which counts as missing, or an answer.",
)
@click.option(
    "--numbers", metavar="A,B", default="", help="Factors whose numbers are amounts, and not ids."
)
@click.option(
    "--items",
    metavar="A1:A5|FILE",
    default="",
    help="The columns of a questionnaire with a row for each respondent, or a table of them.",
)
@click.option("--all-new", is_flag=True, help="Rows with an earlier file's words are new answers.")
@click.option("--skip-known", is_flag=True, help="Rows with an earlier file's words are copies.")
@click.option("--dry-run", is_flag=True, help="Say what would be added, and change nothing.")
def command(
    study: Path, file: str, codes: tuple[str, ...], coder: str | None, **given: Any
) -> None:
    """Add responses made elsewhere to a study, making it if need be.

    FILE is a table (CSV, TSV, xlsx, JSON, JSONL or a folder of JSON files) with the columns model
    and response, optionally prompt and epoch, and the factors. Rows that repeat a cell become its
    epochs. A HEADER may be a dotted path into JSON, as in reply.choices.0.text. FILE may also be
    OpenAI's or Anthropic's batch output, another study's log, or .eval archives: a file, a folder
    or an s3:// address.

    Importing twice adds nothing, and a bad file changes nothing.
    """
    from panoptes.api.studies import import_responses

    headers = {key: given.pop(key) for key in list(given) if key.endswith("_column")}
    columns = {key.removesuffix("_column"): name for key, name in headers.items() if name}
    with working("Importing"):
        done = import_responses(
            study, file, columns=columns, codes=_code_columns(codes), coder=coder, **given
        )
    verb = "Would import" if given["dry_run"] else "Imported"
    known = f"; {done.already_there:,} already there" if done.already_there else ""
    say(f"{verb} {counted(done.added, 'answer')}{known}.")
    if done.failed:
        say(f"{counted(done.failed, 'call')} had failed, and will count as missing.")
    if coder:
        say(f"{counted(done.coded, 'answer')} came with {coder}'s codes.")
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


def _code_columns(given: tuple[str, ...]) -> dict[str, str]:
    """Each is `CODE=COLUMN`, or `CODE` where the column has the code's name; or a list of those."""
    columns: dict[str, str] = {}
    for item in filter(str.strip, ",".join(given).split(",")):
        code, _, column = map(str.strip, item.partition("="))
        if code in columns:
            cause = f"{code} is named twice. Import the file once for each coder."
            raise click.BadParameter(cause, param_hint="--codes")
        columns[code] = column or code
    return columns
