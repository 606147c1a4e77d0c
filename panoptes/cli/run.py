from pathlib import Path
from typing import TYPE_CHECKING

import click

from panoptes.cli.engine import engine_options, finish, print_estimate

if TYPE_CHECKING:
    from panoptes.dispatch.runner import Engine


@click.command("run")
@click.argument("study", type=click.Path(path_type=Path))
@click.option(
    "--model", "models", metavar="NAME", multiple=True, help="Only this model; may repeat."
)
@engine_options
def command(study: Path, models: tuple[str, ...], engine: "Engine", dry_run: bool) -> None:
    """Buy and log every answer that the study lacks.

    Running again resumes, and buys only missing and failed cells. Exits 3 if some are left.
    """
    from panoptes.api import sweeps

    if dry_run:
        print_estimate(sweeps.estimate(study, models=models, engine=engine))
    else:
        finish(sweeps.run(study, models=models, engine=engine))
