"""The commands that start the roles of a fleet."""

from pathlib import Path

import click

from panoptes.cli.engine import PORT, broker_option


@click.command("worker")
@broker_option
@click.option(
    "--provider", "providers", metavar="NAME", multiple=True, required=True, help="May repeat."
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, 10_000),
    metavar="N",
    default=200,
    show_default=True,
    help="Calls at once.",
)
def worker(broker: str, providers: tuple[str, ...], concurrency: int) -> None:
    """Call a provider's models for a fleet.

    A worker needs no study: only the broker, and its provider's key in the environment or
    ./.env. Ctrl-C or SIGTERM stops it once its calls in flight have landed.
    """
    from panoptes.api.fleet import serve_worker

    serve_worker(broker, providers, concurrency)


@click.command("writer")
@click.argument("study", type=click.Path(path_type=Path))
@broker_option
def writer(study: Path, broker: str) -> None:
    """Append a fleet's answers to a study's log.

    A study has one writer. `run --broker` starts it by itself unless one is running.
    """
    from panoptes.api.fleet import serve_writer

    serve_writer(study, broker)


@click.command("flower")
@broker_option
@click.option("--host", metavar="HOST", default="127.0.0.1", show_default=True)
@click.option("--port", type=PORT, metavar="PORT", default=5555, show_default=True)
def flower(broker: str, host: str, port: int) -> None:
    """Watch a fleet's workers and tasks in a browser.

    On any host but loopback, PANOPTES_FLOWER_LOGIN must hold USER:PASSWORD.
    """
    from panoptes.api.fleet import serve_flower

    serve_flower(broker, host, port)
