"""The commands that start a study, check its design, show it, import into it and verify it."""

import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, cycle, islice, zip_longest
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Any

import click

import panoptes
from panoptes.cli.output import (
    CommandResult,
    command,
    note,
    print_json,
    print_table,
    printable,
    progress,
    say,
    study_argument,
)
from panoptes.core.text import clipped, counted
from panoptes.study import EXAMPLES

if TYPE_CHECKING:
    from panoptes.core.calls import Level
    from panoptes.core.records import ResponseRecord
    from panoptes.generation.design import FamilyCounts, Generated
    from panoptes.generation.preview import Conversation

_MAX_LEVELS_SHOWN = 8
_MAX_MOVES_SHOWN = 4
_MAX_PROBLEMS_SHOWN = 50
_CELLS_ON_A_TERMINAL = 20


@command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--example",
    type=click.Choice(list(EXAMPLES)),
    default="ca_geo",
    show_default=True,
    help="The example to start from.",
)
def init(folder: Path, example: str) -> None:
    """Make a study to edit, from an example that runs with no key."""
    for file in panoptes.init(folder, example):
        say(str(file))
    where = shlex.quote(str(folder))
    say("\nNext:")
    if example == "control":
        say(f"  cd {where} && python run.py")
    else:
        say(f"  panoptes generate {where}   # check the design")
        say(f"  panoptes run {where}        # ask the models")


# To click, "\b" means that the lines which follow are not to be wrapped.
init.epilog = "\b\nExamples:" + "".join(f"\n  {name:16}{what}" for name, what in EXAMPLES.items())


@command(stage="Rendering", json="Print the counts and warnings as JSON.")
@study_argument
def generate(study: Path) -> Iterator[CommandResult]:
    """Check a study's design, and write its manifest and prompts.

    Calls no model. Warns of factors that change nothing, repeated prompts, idle exclusions and
    confounded factors. The files, under derived/, are for you to read: `run` does not need them.
    """
    made = panoptes.generate(study, on_progress=progress.count)
    yield CommandResult(_with_levels_as_text(made), made.warnings)
    for family in made.families:
        _print_family(family)
    sizes = {"vignette": made.vignettes, "model": made.models, "epoch": made.epochs}
    cells = made.vignettes * made.models * made.epochs
    total = counted(cells, "cell")
    if made.calls > cells:
        bound = "at most " if any(family.sample for family in made.families) else ""
        total += f", {bound}{made.calls:,} calls"
    say(" x ".join(counted(size, noun) for noun, size in sizes.items()) + f" = {total}")
    say(f"Manifest: {made.manifest}")
    say(f"Prompts:  {made.prompts or 'too many for files; read them with `panoptes show`'}")


def _with_levels_as_text(made: "Generated") -> dict[str, object]:
    """Return `made` as a dict for JSON, in which a level that is a key has to be text."""
    from msgspec.structs import asdict

    from panoptes.core.vignettes import spelling

    families = [asdict(family) for family in made.families]
    for family in families:
        for key in ("levels", "drawn"):
            family[key] = {
                factor: {spelling(level): count for level, count in counts.items()}
                for factor, counts in family[key].items()
            }
    return asdict(made) | {"families": families}


def _print_family(family: "FamilyCounts") -> None:
    """Print a family's size, its sample conversation if it has one, and its levels' counts."""
    from msgspec.structs import replace

    say(f"{family.name}: {family.title}" if family.title else family.name)
    size = counted(family.vignettes, "vignette")
    if family.sets:
        size += f", of {counted(family.sets, 'set')} of options"
    elif family.sampled:
        size += f", sampled from a grid of {family.grid:,}"
    elif family.vignettes < family.grid:
        size += f", from a grid of {family.grid:,} less {family.grid - family.vignettes:,} excluded"
    if family.turns > 1:
        length = f"up to {family.turns} calls" if family.sample else f"{family.turns} turns"
        size += f"; {length} each"
    say(size + "\n")
    if family.sample:
        say("A sample conversation, with stand-in answers:\n")
        _print_conversation(replace(family.sample, moves=family.sample.moves[:_MAX_MOVES_SHOWN]))
        if len(family.sample.moves) > _MAX_MOVES_SHOWN:
            say("`panoptes show --prompts` has the rest.\n")
    _print_levels(("Factor", "Level", "Vignettes"), family.levels)
    _print_levels(("Drawn factor", "Level", "Options"), family.drawn)


def _print_levels(header: Sequence[str], factors: Mapping[str, Mapping["Level", int]]) -> None:
    """Print a table of each level's count. A factor with many levels gets one row."""
    from panoptes.core.vignettes import spelling

    rows = []
    for name, counts in factors.items():
        if len(counts) > _MAX_LEVELS_SHOWN:
            least, most = min(counts.values()), max(counts.values())
            each = f"{least:,} each" if least == most else f"{least:,} to {most:,} each"
            rows.append((name, f"({len(counts):,} levels)", each))
        else:
            rows += [
                ("" if index else name, clipped(" ".join(spelling(level).split()), 40), f"{n:,}")
                for index, (level, n) in enumerate(counts.items())
            ]
    if factors:
        print_table(header, rows, left=2)
        say()


@command(stage="Reading the study", json="Print a line of JSON for each cell.")
@study_argument
@click.option("--model", "models", metavar="NAME", multiple=True, help="Only this model's answers.")
@click.option(
    "--where",
    "--factor",
    "filters",
    metavar="FACTOR=LEVEL",
    multiple=True,
    help="Only this level. FACTOR may also be family, vignette or epoch.",
)
@click.option(
    "--uncoded-by", metavar="RULE_CODER", help="Only answers that this rule coder could not read."
)
@click.option("--prompts", is_flag=True, help="Show the design's prompts, without answers.")
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"Show N cells at most.  [default: {_CELLS_ON_A_TERMINAL} on a terminal, else all]",
)
def show(
    filters: Sequence[str], prompts: bool, limit: int | None, as_json: bool, **options: Any
) -> Iterator[CommandResult]:
    """Print a study's prompts and answers.

    Before there are answers, it prints the prompts. --model and --where may repeat: a cell is shown
    if it has one of the given levels of each factor. People who will code the answers should not
    see this, since it names the models.
    """
    where: dict[str, list[str]] = {}
    for item in filters:
        name, sign, level = item.partition("=")
        if not sign:
            raise click.BadParameter(f'"{item}" is not FACTOR=LEVEL.', param_hint="--where")
        where.setdefault(name.strip(), []).append(level.strip())
    most = limit or (_CELLS_ON_A_TERMINAL if sys.stdout.isatty() else None)
    cells = panoptes.show(where=where, answers=not prompts, limit=most, **options)
    first = list(islice(cells, 1))  # in a large design, the first match can be far in
    yield CommandResult()
    last, count = None, 0
    for cell in chain(first, cells):
        if as_json:
            print_json(cell, one_line=True)
        else:
            _print_conversation(cell, last)
        last, count = cell, count + 1
    if last is None:
        note("Nothing matches.")
    elif not last.answers and not prompts:
        note("These prompts have no answers yet. `panoptes run --limit 5` buys a few.")
    if count == most and not limit:
        note(f"Stopped at {count}. Narrow it with --model or --where, or raise --limit.")


def _print_conversation(cell: "Conversation", last: "Conversation | None" = None) -> None:
    """Print a cell's prompts and answers, without its opening if `last` had the same one."""
    from panoptes.core.vignettes import spelling

    if last is None or cell.moves or _opening(cell) != _opening(last):
        click.secho(f"== {printable(cell.vignette_id)} ==", bold=True, fg="cyan")
        if cell.params:
            say("  ".join(f"{name}={spelling(level)}" for name, level in cell.params.items()))
        say()
        if cell.moves:
            _print_moves(cell)
            return
        if cell.system:
            _print_block("System", cell.system)
        if cell.prompts[0]:
            _print_block("Prompt", cell.prompts[0])
    for turn, prompt in enumerate(cell.prompts):
        if turn:
            _print_block("Follow-up", prompt)
        if turn < len(cell.answers):
            _print_answer(cell.answers[turn], cell.model or "", has_turns=len(cell.answers) > 1)


def _opening(cell: "Conversation") -> tuple[str | None, ...]:
    """Return a cell's vignette id, system prompt and first prompt."""
    return cell.vignette_id, cell.system, cell.prompts[0]


def _print_moves(cell: "Conversation") -> None:
    """Print a scripted conversation move by move, with its state after each turn."""
    from panoptes.core.vignettes import SUBJECT

    have_spoken: set[str | None] = set()
    for move, following in zip_longest(cell.moves, cell.moves[1:]):
        to, seat = (f" to {move.speaker}", f" as {move.speaker}") if move.speaker else ("", "")
        name = (cell.model or "A stand-in") if move.played_by == SUBJECT else move.played_by
        if not move.records:
            title = f"{move.played_by}{seat}, turn {move.turn} (a script)"
            _print_block(title, move.text, "yellow")
        for record in move.records:
            _print_request(record, to, is_first=move.speaker not in have_spoken)
            _print_answer(record, name + seat, has_turns=True)
            have_spoken.add(move.speaker)
        if move.state and (following is None or following.turn != move.turn):
            _print_block("State", "  ".join(f"{key}={value}" for key, value in move.state.items()))


def _print_request(record: "ResponseRecord", to: str, *, is_first: bool) -> None:
    """Print the prompt and tool results that a call sent to the model.

    A first call also shows the system prompt and the prelude of scripted messages.
    """
    if is_first and record.system:
        _print_block(f"System{to}", record.system)
    if record.context:
        if is_first:
            for who, line in zip(cycle(("user", "assistant")), record.context.prelude):
                _print_block(f"Prelude, {who}", line)
        for result in record.context.tool_results:
            _print_block("Tool result", result.text)
    if record.prompt:
        images = "".join(f"[Image {digest[:12]}]\n" for digest in record.images)
        _print_block(f"Prompt{to}", images + record.prompt)


def _print_answer(record: "ResponseRecord", name: str, *, has_turns: bool) -> None:
    """Print an answer and any reasoning, under a title that says who gave it and how it ended."""
    from panoptes.core.answers import split_reasoning, with_tool_calls

    reasoning, answer = split_reasoning(record.response, record.stop_reason)
    if reasoning:
        _print_block("Reasoning, which is not coded", reasoning)
    answer = with_tool_calls(answer, record.tool_calls)
    turn = f", turn {record.turn}" if record.turn or has_turns else ""
    title = f"{name}, epoch {record.epoch}{turn}"
    if record.origin in ("simulated", "imported"):
        title += f" ({record.origin})"
    if not answer.strip():
        title += " (empty)"
    if record.stop_reason not in ("end", "unknown", "tool_use"):
        title += f" (stopped: {record.stop_reason})"
    _print_block(title if record.run_id else name + turn, answer, "green")


def _print_block(title: str, text: str, colour: str | None = None) -> None:
    """Print a title and its text, indented so that nothing in the text can pass for a title."""
    click.secho(printable(title), bold=True, fg=colour)
    say(indent(printable(text).rstrip("\n"), "    ") + "\n")


@command("import", stage="Importing")
@study_argument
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
    "--family",
    metavar="NAME",
    default="imported",
    show_default=True,
    help="The name for this set of answers.",
)
@click.option("--sheet", metavar="NAME", help="The workbook's sheet to read.")
@click.option("--encoding", metavar="NAME", help="The file's encoding if not UTF-8, as in cp1252.")
@click.option(
    "--codes",
    metavar="CODE=COLUMN",
    multiple=True,
    help="A column that holds one of the codebook's codes. May repeat.",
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
def import_(codes: Sequence[str], **options: Any) -> Iterator[CommandResult]:
    """Add responses made elsewhere to a study, making it if need be.

    FILE is a table (CSV, TSV, xlsx, JSON, JSONL or a folder of JSON files) with the columns model
    and response, optionally prompt and epoch, and the factors. Rows that repeat a cell become its
    epochs. A HEADER may be a dotted path into JSON, as in reply.choices.0.text. FILE may also be
    OpenAI's or Anthropic's batch output, another study's log, or .eval archives: a file, a folder
    or an s3:// address.

    Importing twice adds nothing, and a bad file changes nothing.
    """
    headers = {key: options.pop(key) for key in list(options) if key.endswith("_column")}
    columns = {key.removesuffix("_column"): name for key, name in headers.items() if name}
    done = panoptes.import_responses(columns=columns, codes=_parse_code_columns(codes), **options)
    yield CommandResult(warnings=done.warnings, unreadable=done.unreadable)
    verb = "Would import" if options["dry_run"] else "Imported"
    known = f"; {done.already_there:,} already there" if done.already_there else ""
    say(f"{verb} {counted(done.added, 'answer')}{known}.")
    if done.failed:
        say(f"{counted(done.failed, 'answer')} had failed or been skipped, and will be missing.")
    if options["coder"]:
        say(f"{counted(done.coded, 'answer')} came with {options['coder']}'s codes.")
    tables = {("Model", "Answers"): done.models, ("Factor", "Levels"): done.factors}
    for header, counts in tables.items():
        if counts:
            say()
            print_table(header, ((name, f"{count:,}") for name, count in counts.items()))


def _parse_code_columns(given: Sequence[str]) -> dict[str, str]:
    """Return each code's column, from lists of `CODE=COLUMN`. A bare `CODE` names its column."""
    columns: dict[str, str] = {}
    for item in filter(str.strip, ",".join(given).split(",")):
        code, _, column = map(str.strip, item.partition("="))
        if code in columns:
            cause = f"{code} is named twice. Import the file once for each coder."
            raise click.BadParameter(cause, param_hint="--codes")
        columns[code] = column or code
    return columns


@command(stage="Checking")
@study_argument
@click.option("--archives", metavar="DIR_OR_S3", help="Where it was sealed, if not derived/evals.")
@click.option("--set-aside", is_flag=True, help="Go on without the logs' bad lines.")
def verify(study: Path, **options: Any) -> Iterator[CommandResult]:
    """Check a study's logs, hashes, keys and archives against each other.

    Exits 1 if anything is wrong. Cells that are still to do are no fault.
    """
    found = panoptes.verify(study, on_progress=progress.count, **options)
    yield CommandResult(exit_code=1 if found.problems else 0)
    for line in (*found.notes[:_MAX_PROBLEMS_SHOWN], *found.problems[:_MAX_PROBLEMS_SHOWN]):
        say(line)
    if len(found.problems) > _MAX_PROBLEMS_SHOWN:
        say(f"... and {len(found.problems) - _MAX_PROBLEMS_SHOWN:,} more.")
    if found.bad_lines:
        say(
            f"Restore the log from a copy, or run `panoptes verify {study} --set-aside` to go on "
            "without these lines; the next run buys their cells again."
        )
        return
    say(f"Answers in the log: {found.answers:,}")
    if found.outdated:
        say(f"Of those, no longer asked for by the specs: {found.outdated:,}")
    if found.missing:
        say(f"Cells still to do: {found.missing:,}")
    if not found.problems:
        say("Nothing is wrong.")
