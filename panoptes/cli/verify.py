import sys
from pathlib import Path

import click

from panoptes.cli.output import progress_bar, say

_SHOWN = 50


@click.command("verify")
@click.argument("study", type=click.Path(path_type=Path))
@click.option("--archives", metavar="DIR_OR_S3", help="Where it was sealed, if not derived/evals.")
@click.option("--set-aside", is_flag=True, help="Go on without the logs' bad lines.")
def command(study: Path, archives: str | None, set_aside: bool) -> None:
    """Check a study's logs, hashes, keys and archives against each other.

    Exits 1 if anything is wrong. Cells that are still to do are no fault.
    """
    from panoptes.api.studies import verify

    with progress_bar("Checking") as on_progress:
        found = verify(study, archives=archives, set_aside=set_aside, on_progress=on_progress)
    for line in (*found.notes[:_SHOWN], *found.problems[:_SHOWN]):
        say(line)
    if len(found.problems) > _SHOWN:
        say(f"... and {len(found.problems) - _SHOWN:,} more.")
    if found.bad_lines:
        say(
            f"Restore the log from a copy, or run `panoptes verify {study} --set-aside` to go on "
            "without these lines; the next run buys their cells again."
        )
    else:
        counts = {
            "Answers in the log": found.answers,
            "Of those, no longer asked for by the specs": found.outdated or None,
            "Cells still to do": found.missing or None,
        }
        for label, count in counts.items():
            if count is not None:
                say(f"{label}: {count:,}")
        if not found.problems:
            say("Nothing is wrong.")
    if found.problems:
        sys.exit(1)
