"""The commands that start the roles of a fleet, and list its workers."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from panoptes.cli.engine import PORT, Display, broker_option
from panoptes.cli.output import print_json, print_table, say
from panoptes.core.text import counted

if TYPE_CHECKING:
    from panoptes.api.servers import WorkerStatus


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
    from panoptes.api.servers import serve_worker

    with Display():  # which says where each key came from
        serve_worker(broker, providers, concurrency)


@click.command("workers")
@broker_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def workers(broker: str, as_json: bool) -> None:
    """List a fleet's workers, their load and any trouble.

    Of a worker's slots, some are calling a model, and some are waiting for a rate limit.
    """
    from panoptes.api.servers import list_workers

    found = list_workers(broker)
    if as_json:
        print_json(found)
    elif found:
        _print_workers(found)
    else:
        say("This fleet has no workers that run this version of Panoptes.")
        say("Start one with `panoptes worker --provider NAME`.")


def _print_workers(found: list["WorkerStatus"]) -> None:
    rows = [
        (
            w.name,
            ", ".join(w.providers),
            w.state,
            f"{w.calling:,}",
            f"{w.waiting:,}",
            f"{w.slots:,}",
        )
        for w in found
    ]
    print_table(("worker", "providers", "state", "calling", "waiting", "slots"), rows, left=3)
    calling = sum(each.calling for each in found)
    say(f"{counted(len(found), 'worker')}, with {counted(calling, 'call')} in flight.")
    for each in found:
        if each.warning:
            say(f"\n{each.name}: {each.warning}")
        for trouble in each.troubles:
            say(f"\n{trouble.cause}: {each.name} does not serve {trouble.provider}")
            for line in filter(None, (trouble.message, trouble.fix)):
                say(f"  {line}")


@click.command("writer")
@click.argument("study", type=click.Path(path_type=Path))
@broker_option
def writer(study: Path, broker: str) -> None:
    """Append a fleet's answers to a study's log.

    A study has one writer. `run --broker` starts it by itself unless one is running.
    """
    from panoptes.api.servers import serve_writer

    serve_writer(study, broker)


@click.command("flower")
@broker_option
@click.option("--host", metavar="HOST", default="127.0.0.1", show_default=True)
@click.option("--port", type=PORT, metavar="PORT", default=5555, show_default=True)
def flower(broker: str, host: str, port: int) -> None:
    """Watch a fleet's sweeps, workers and tasks in a browser.

    On any host but loopback, PANOPTES_FLOWER_LOGIN must hold USER:PASSWORD.
    """
    from panoptes.api.servers import serve_flower

    serve_flower(broker, host, port)
