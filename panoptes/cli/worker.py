import click

from panoptes.cli.engine import broker_option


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
def command(broker: str, providers: tuple[str, ...], concurrency: int) -> None:
    """Call a provider's models for a fleet.

    A worker needs no study: only the broker, and its provider's key in the environment or
    ./.env. Ctrl-C or SIGTERM stops it once its calls in flight have landed.
    """
    from panoptes.api.fleet import serve_worker

    serve_worker(broker, providers, concurrency)
