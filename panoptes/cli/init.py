import shlex
from pathlib import Path

import click

from panoptes.cli.output import say

_EXAMPLES = (
    "ca_geo",
    "table",
    "two_turn",
    "sycophancy",
    "game",
    "image_and_tool",
    "conjoint",
    "ranking",
    "questionnaire",
    "control",
)


@click.command("init")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--example",
    type=click.Choice(_EXAMPLES),
    default="ca_geo",
    show_default=True,
    help="The example to start from.",
)
def command(folder: Path, example: str) -> None:
    """Make a study to edit, from an example that runs with no key.

    \b
    ca_geo          four factors, an exclusion and a codebook
    table           a table of items x question forms x option orders
    two_turn        a 2x2x2 study with a follow-up and structured answers
    sycophancy      a challenge that depends on the first answer
    game            a repeated prisoner's dilemma against scripted opponents
    image_and_tool  a chart to read, and a tool to check it with
    conjoint        a choice between two profiles with drawn attributes
    ranking         an audit of rankings, with names from three groups
    control         an agent task to monitor (needs the evals extra)
    """
    from panoptes.api.studies import init

    for file in init(folder, example):
        say(str(file))
    where = shlex.quote(str(folder))
    say("\nNext:")
    if example == "control":
        say(f"  cd {where} && python run.py")
    else:
        say(f"  panoptes generate {where}   # check the design")
        say(f"  panoptes run {where}        # ask the models")
