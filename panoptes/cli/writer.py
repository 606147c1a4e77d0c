from pathlib import Path

import click

from panoptes.cli.engine import broker_option


@click.command("writer")
@click.argument("study", type=click.Path(path_type=Path))
@broker_option
def command(study: Path, broker: str) -> None:
    """Append a fleet's answers to a study's log.

    A study has one writer. `run --broker` starts it by itself unless one is running.
    """
    from panoptes.api.fleet import serve_writer

    serve_writer(study, broker)
