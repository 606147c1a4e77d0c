import sys
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING

import click

from panoptes.cli.terminal import note, printable, say, working

if TYPE_CHECKING:
    from panoptes.core.records import ResponseRecord
    from panoptes.generation.browsing import Conversation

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
            _print(cell, last)
        last, count = cell, count + 1
    if last is None:
        note("Nothing matches.")
    elif not last.answers and not prompts:
        note("These prompts have no answers yet. `panoptes run --limit 5` buys a few.")
    if count == most and not limit:
        note(f"Stopped at {count}. Narrow it with --model or --where, or raise --limit.")


def _print(cell: "Conversation", last: "Conversation | None") -> None:
    from panoptes.core.answers import split_reasoning
    from panoptes.core.vignettes import spelling

    if last is None or _opening(cell) != _opening(last):
        click.secho(f"== {printable(cell.vignette_id)} ==", bold=True, fg="cyan")
        if cell.params:
            say("  ".join(f"{name}={spelling(level)}" for name, level in cell.params.items()))
        say()
        if cell.system:
            _block("System", cell.system)
        if cell.prompts[0]:
            _block("Prompt", cell.prompts[0])
    for turn, prompt in enumerate(cell.prompts):
        if turn:
            _block("Follow-up", prompt)
        if turn < len(cell.answers):
            record = cell.answers[turn]
            reasoning, answer = split_reasoning(record.response, record.stop_reason)
            if reasoning:
                _block("Reasoning, which is not coded", reasoning)
            _block(_title(cell, record, is_empty=not answer.strip()), answer, colour="green")


def _opening(cell: "Conversation") -> tuple[str | None, ...]:
    return cell.vignette_id, cell.system, cell.prompts[0]


def _title(cell: "Conversation", answer: "ResponseRecord", *, is_empty: bool) -> str:
    marks = [answer.origin] if answer.origin in ("simulated", "imported") else []
    remarks = [*marks, *(["empty"] if is_empty else [])]
    if answer.stop_reason not in ("end", "unknown"):
        remarks.append(f"stopped: {answer.stop_reason}")
    turn = f", turn {answer.turn}" if answer.turn or len(cell.answers) > 1 else ""
    return f"{cell.model}, epoch {cell.epoch}{turn}" + "".join(f" ({r})" for r in remarks)


def _block(title: str, text: str, colour: str | None = None) -> None:
    """The text is indented, so that nothing in it can pass for a heading."""
    click.secho(printable(title), bold=True, fg=colour)
    say(indent(printable(text).rstrip("\n"), "    ") + "\n")
