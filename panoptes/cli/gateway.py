"""`panoptes gateway`."""

import logging
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from panoptes.cli.engine import FLEET_OPTIONS, PORT, money, with_options
from panoptes.cli.output import note, say
from panoptes.core.text import counted

if TYPE_CHECKING:
    from panoptes.dispatch.events import Progress


@click.command("gateway")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.argument("program", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--budget",
    type=click.FloatRange(min=0),
    metavar="USD",
    help="A hard cap on all that DIR has bought.",
)
@click.option("--port", type=PORT, metavar="N", help="On loopback. By default, any free one.")
@click.option(
    "--name",
    default="",
    metavar="NAME",
    help="Start fresh draws, and replay only those of this name.",
)
@click.option(
    "--keep",
    multiple=True,
    metavar="VARIABLE",
    help="Let COMMAND have this key or address as it is. May repeat.",
)
@with_options(FLEET_OPTIONS)
def command(
    folder: Path,
    program: tuple[str, ...],
    budget: float | None,
    port: int | None,
    name: str,
    keep: tuple[str, ...],
    flower: bool,
    **options: Any,
) -> None:
    """Give another program's calls a cap, shared limits and resume.

    Serves the Messages, Chat and Responses APIs, runs COMMAND with its providers' addresses and
    keys pointed there, and exits with COMMAND's code. Run again, it replays what DIR has logged.
    With no COMMAND, it prints those variables and serves until Ctrl-C.
    """
    from panoptes.api.gateway import serve_gateway
    from panoptes.dispatch.runner import Engine

    def show(variables: Mapping[str, str]) -> None:
        if not program:
            say("\n".join(f"export {key}={shlex.quote(value)}" for key, value in variables.items()))
            sys.stdout.flush()
            note("The gateway is ready. Ctrl-C stops it.")

    options["flower_port"] = options["flower_port"] if flower else None
    if not options["workers"]:
        options["broker"] = options["broker"] or os.environ.get("PANOPTES_BROKER") or None
    logging.getLogger("panoptes").setLevel(logging.INFO)
    logging.getLogger("panoptes").addHandler(logging.StreamHandler())
    engine = Engine(**options, watch=_Notices())
    served = serve_gateway(
        folder,
        program,
        budget_usd=budget,
        port=port or 0,
        name=name,
        keep=keep,
        engine=engine,
        on_ready=show,
    )
    summary = served.summary
    calls = f"{counted(summary.bought, 'call')} bought, {served.replayed:,} replayed"
    note(f"Gateway: {calls}. {money(summary)}")
    for problem in summary.problems:
        note(f"{problem.name}, {problem.cause}: {problem.message}")
    if served.over_budget:
        note("The budget was reached. Raise it and run again: what was bought is replayed.")
    sys.exit(served.exit_code)


class _Notices:
    """The terminal is the command's, so there are no bars: only each notice, once."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, progress: "Progress") -> None:
        for notice in progress.notices:
            if notice not in self._said and not progress.stopping:
                self._said.add(notice)
                note(f"Gateway: {notice}")
