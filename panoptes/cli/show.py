import sys
from itertools import cycle, zip_longest
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING

import click

from panoptes.cli.output import note, printable, say, working

if TYPE_CHECKING:
    from panoptes.core.records import ResponseRecord
    from panoptes.generation.preview import Conversation

_ON_A_TERMINAL = 20


@click.command("show")
@click.argument("study", type=click.Path(path_type=Path))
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
    help=f"Show N cells at most.  [default: {_ON_A_TERMINAL} on a terminal, else all]",
)
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each cell.")
def command(
    study: Path,
    models: tuple[str, ...],
    filters: tuple[str, ...],
    uncoded_by: str | None,
    prompts: bool,
    limit: int | None,
    as_json: bool,
) -> None:
    """Print a study's prompts and answers.

    Before there are answers, it prints the prompts. --model and --where may repeat: a cell is shown
    if it has one of the given levels of each factor. People who will code the answers should not
    see this, since it names the models.
    """
    import msgspec

    from panoptes.api.studies import show

    where: dict[str, list[str]] = {}
    for item in filters:
        name, sign, level = item.partition("=")
        if not sign:
            raise click.BadParameter(f'"{item}" is not FACTOR=LEVEL.', param_hint="--where")
        where.setdefault(name.strip(), []).append(level.strip())
    most = limit or (_ON_A_TERMINAL if sys.stdout.isatty() else None)
    with working("Reading the study"):
        cells = show(
            study,
            models=models,
            where=where,
            answers=not prompts,
            limit=most,
            uncoded_by=uncoded_by,
        )
    last, count = None, 0
    for cell in cells:
        if as_json:
            click.echo(msgspec.json.encode(cell))
        else:
            print_conversation(cell, last)
        last, count = cell, count + 1
    if last is None:
        note("Nothing matches.")
    elif not last.answers and not prompts:
        note("These prompts have no answers yet. `panoptes run --limit 5` buys a few.")
    if count == most and not limit:
        note(f"Stopped at {count}. Narrow it with --model or --where, or raise --limit.")


def print_conversation(cell: "Conversation", last: "Conversation | None" = None) -> None:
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
            _block("System", cell.system)
        if cell.prompts[0]:
            _block("Prompt", cell.prompts[0])
    for turn, prompt in enumerate(cell.prompts):
        if turn:
            _block("Follow-up", prompt)
        if turn < len(cell.answers):
            _print_answer(cell.answers[turn], cell.model or "", len(cell.answers) > 1)


def _print_moves(cell: "Conversation") -> None:
    from panoptes.core.vignettes import SUBJECT

    told: set[str | None] = set()
    for move, following in zip_longest(cell.moves, cell.moves[1:]):
        to, seat = (f" to {move.speaker}", f" as {move.speaker}") if move.speaker else ("", "")
        if not move.records:
            _block(f"{move.played_by}{seat}, turn {move.turn} (a script)", move.text, "yellow")
        for record in move.records:
            context = record.context
            if move.speaker not in told:
                told.add(move.speaker)
                if record.system:
                    _block(f"System{to}", record.system)
                for who, line in zip(
                    cycle(("user", "assistant")), context.prelude if context else ()
                ):
                    _block(f"Prelude, {who}", line)
            for result in context.tool_results if context else ():
                _block("Tool result", result.text)
            if record.prompt:
                images = "".join(f"[Image {digest[:12]}]\n" for digest in record.images)
                _block(f"Prompt{to}", images + record.prompt)
            name = (cell.model or "A stand-in") if move.played_by == SUBJECT else move.played_by
            _print_answer(record, name + seat, has_turns=True)
        if move.state and (following is None or following.turn != move.turn):
            _block("State", "  ".join(f"{name}={value}" for name, value in move.state.items()))


def _print_answer(record: "ResponseRecord", name: str, has_turns: bool) -> None:
    from panoptes.core.answers import split_reasoning, with_tool_calls

    reasoning, answer = split_reasoning(record.response, record.stop_reason)
    if reasoning:
        _block("Reasoning, which is not coded", reasoning)
    answer = with_tool_calls(answer, record.tool_calls)
    remarks: list[str] = [record.origin] if record.origin in ("simulated", "imported") else []
    remarks += ["empty"] * (not answer.strip())
    if record.stop_reason not in ("end", "unknown", "tool_use"):
        remarks.append(f"stopped: {record.stop_reason}")
    turn = f", turn {record.turn}" if record.turn or has_turns else ""
    title = f"{name}, epoch {record.epoch}{turn}" + "".join(f" ({each})" for each in remarks)
    _block(title if record.run_id else name + turn, answer, colour="green")


def _opening(cell: "Conversation") -> tuple[str | None, ...]:
    return cell.vignette_id, cell.system, cell.prompts[0]


def _block(title: str, text: str, colour: str | None = None) -> None:
    """The text is indented, so that nothing in it can pass for a heading."""
    click.secho(printable(title), bold=True, fg=colour)
    say(indent(printable(text).rstrip("\n"), "    ") + "\n")
