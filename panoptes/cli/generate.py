from pathlib import Path
from typing import TYPE_CHECKING

import click

from panoptes.cli.output import print_json, print_table, progress_bar, say, warn
from panoptes.cli.show import print_conversation
from panoptes.core.text import clipped, counted

if TYPE_CHECKING:
    from panoptes.core.calls import Level
    from panoptes.generation.design import FamilyCounts, Generated

_MAX_LEVELS_SHOWN = 8
_MAX_MOVES_SHOWN = 4


@click.command("generate")
@click.argument("study", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print the counts and warnings as JSON.")
def command(study: Path, as_json: bool) -> None:
    """Check a study's design, and write its manifest and prompts.

    Calls no model. Warns of factors that change nothing, repeated prompts, idle exclusions and
    confounded factors. The files, under derived/, are for you to read: `run` does not need them.
    """
    from panoptes.api.studies import generate

    with progress_bar("Rendering") as on_progress:
        made = generate(study, on_progress=on_progress)
    if as_json:
        _print_json(made)
    else:
        _print(made)
    for warning in made.warnings:
        warn(warning)


def _print_json(made: "Generated") -> None:
    from msgspec import structs

    from panoptes.core.vignettes import spelling

    def spelt(family: "FamilyCounts") -> dict[str, object]:
        return structs.asdict(family) | {
            key: {
                name: {spelling(level): count for level, count in counts.items()}
                for name, counts in getattr(family, key).items()
            }
            for key in ("levels", "drawn")
        }

    print_json(structs.asdict(made) | {"families": [spelt(family) for family in made.families]})


def _print(made: "Generated") -> None:
    from msgspec.structs import replace

    for family in made.families:
        say(f"{family.name}: {family.title}" if family.title else family.name)
        size = counted(family.vignettes, "vignette")
        if family.sets:
            size += f", of {counted(family.sets, 'set')} of options"
        elif family.sampled:
            size += f", sampled from a grid of {family.grid:,}"
        elif family.vignettes < family.grid:
            size += (
                f", from a grid of {family.grid:,} less {family.grid - family.vignettes:,} excluded"
            )
        each = f"up to {family.turns} calls" if family.sample else f"{family.turns} turns"
        say(size + (f"; {each} each" if family.turns > 1 else "") + "\n")
        if family.sample:
            say("A sample conversation, with stand-in answers:\n")
            print_conversation(replace(family.sample, moves=family.sample.moves[:_MAX_MOVES_SHOWN]))
            if len(family.sample.moves) > _MAX_MOVES_SHOWN:
                say("`panoptes show --prompts` has the rest.\n")
        if family.levels:
            print_table(("Factor", "Level", "Vignettes"), _rows(family.levels), left=2)
            say()
        if family.drawn:
            print_table(("Drawn factor", "Level", "Options"), _rows(family.drawn), left=2)
            say()
    sizes = {"vignette": made.vignettes, "model": made.models, "epoch": made.epochs}
    cells = made.vignettes * made.models * made.epochs
    bound = "at most " * any(family.sample for family in made.families)
    total = counted(cells, "cell") + (
        f", {bound}{made.calls:,} calls" if made.calls > cells else ""
    )
    say(" x ".join(counted(size, noun) for noun, size in sizes.items()) + f" = {total}")
    say(f"Manifest: {made.manifest}")
    say(f"Prompts:  {made.prompts or 'too many for files; read them with `panoptes show`'}")


def _rows(levels: "dict[str, dict[Level, int]]") -> list[tuple[str, str, str]]:
    from panoptes.core.vignettes import spelling

    rows = []
    for name, counts in levels.items():
        if len(counts) > _MAX_LEVELS_SHOWN:
            least, most = min(counts.values()), max(counts.values())
            each = f"{least:,} each" if least == most else f"{least:,} to {most:,} each"
            rows.append((name, f"({len(counts):,} levels)", each))
        else:
            rows += [
                ("" if index else name, clipped(" ".join(spelling(level).split()), 40), f"{n:,}")
                for index, (level, n) in enumerate(counts.items())
            ]
    return rows
