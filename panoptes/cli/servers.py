"""The commands of servers: the gateway, a fleet's roles and the simulator."""

import json
import logging
import shlex
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import panoptes
from panoptes.cli.engine import (
    PORT,
    broker_option,
    cost_line,
    fleet_options,
    print_log_messages,
    take_engine,
)
from panoptes.cli.output import CommandResult, command, note, print_table, say, study_argument
from panoptes.core.text import counted, usd

if TYPE_CHECKING:
    from panoptes.dispatch.progress import Progress

# The simulator's settings that are text even when they look like a number.
_TEXT_SETTINGS = ("answer", "code", "key", "marker", "message", "model", "model_version", "pool")


@command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.argument("program", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--budget",
    "budget_usd",
    type=click.FloatRange(min=0),
    metavar="USD",
    help="A hard cap on all that DIR has bought.",
)
@click.option("--port", type=PORT, metavar="N", help="The loopback port.  [default: any free one]")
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
@fleet_options
def gateway(
    folder: Path, program: Sequence[str], port: int | None, **options: Any
) -> Iterator[CommandResult]:
    """Give another program's calls a cap, shared limits and resume.

    Serves the Messages, Chat and Responses APIs, runs COMMAND with its providers' addresses and
    keys pointed there, and exits with COMMAND's code. Run again, it replays what DIR has logged.
    With no COMMAND, it prints those variables and serves until Ctrl-C.
    """
    printed: set[str] = set()

    def print_notices(run: "Progress") -> None:
        """Print each of the run's notices once, and no bars: the terminal is the program's."""
        for notice in run.notices:
            if notice not in printed and not run.stopping:
                printed.add(notice)
                note(f"Gateway: {notice}")

    def print_variables(variables: Mapping[str, str]) -> None:
        """Print the variables that point a client at the gateway, unless it runs the client."""
        if not program:
            say("\n".join(f"export {key}={shlex.quote(value)}" for key, value in variables.items()))
            sys.stdout.flush()
            note("The gateway is ready. Ctrl-C stops it.")

    logging.getLogger("panoptes").setLevel(logging.INFO)
    logging.getLogger("panoptes").addHandler(logging.StreamHandler())
    engine = take_engine(options, watch=print_notices)
    served = panoptes.serve_gateway(
        folder, program, port=port or 0, engine=engine, on_ready=print_variables, **options
    )
    yield CommandResult(exit_code=served.exit_code)
    calls = f"{counted(served.summary.bought, 'call')} bought, {served.replayed:,} replayed"
    note(f"Gateway: {calls}. {cost_line(served.summary)}")
    for problem in served.summary.problems:
        note(f"{problem.name}, {problem.cause}: {problem.message}")
    if served.over_budget:
        note("The budget was reached. Raise it and run again: what was bought is replayed.")


@command()
@broker_option
@click.option(
    "--provider",
    "providers",
    metavar="NAME",
    multiple=True,
    required=True,
    help="A provider whose models to call. May repeat.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, 10_000),
    metavar="N",
    default=200,
    show_default=True,
    help="Calls at once.",
)
def worker(broker: str, providers: Sequence[str], concurrency: int) -> None:
    """Call a provider's models for a fleet.

    A worker needs no study: only the broker, and its provider's key in the environment or
    ./.env. Ctrl-C or SIGTERM stops it once its calls in flight have landed.
    """
    print_log_messages()
    panoptes.serve_worker(broker, providers, concurrency)


@command(stage="Asking the broker", json="Print JSON.")
@broker_option
def workers(broker: str) -> Iterator[CommandResult]:
    """List a fleet's workers, their load and any trouble.

    Of a worker's slots, some are calling a model, and some are waiting for a rate limit.
    """
    found = panoptes.list_workers(broker)
    yield CommandResult(found)
    if not found:
        say("This fleet has no workers that run this version of Panoptes.")
        say("Start one with `panoptes worker --provider NAME`.")
        return
    rows = []
    for each in found:
        counts = (f"{count:,}" for count in (each.calling, each.waiting, each.slots))
        rows.append((each.name, ", ".join(each.providers), each.state, *counts))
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


@command()
@study_argument
@broker_option
def writer(study: Path, broker: str) -> None:
    """Append a fleet's answers to a study's log.

    A study has one writer. `run --broker` starts it by itself unless one is running.
    """
    panoptes.serve_writer(study, broker)


@command()
@broker_option
@click.option("--host", metavar="HOST", default="127.0.0.1", show_default=True)
@click.option("--port", type=PORT, metavar="PORT", default=5555, show_default=True)
def flower(broker: str, host: str, port: int) -> None:
    """Watch a fleet's sweeps, workers and tasks in a browser.

    On any host but loopback, PANOPTES_FLOWER_LOGIN must hold USER:PASSWORD.
    """
    panoptes.serve_flower(broker, host, port)


def _parse_settings(pairs: Sequence[str]) -> dict[str, Any]:
    """Return the simulator's settings in `NAME=VALUE` texts. A value is JSON, or else text."""
    settings: dict[str, Any] = {}
    for pair in pairs:
        name, sign, text = pair.partition("=")
        if not sign:
            raise click.BadParameter(f'"{pair}" is not of the form NAME=VALUE.')
        name = name.strip().replace("-", "_")
        settings[name] = text
        if name not in _TEXT_SETTINGS:
            with suppress(ValueError):
                settings[name] = json.loads(text)
    return settings


def _parse_faults(texts: Sequence[str]) -> list[dict[str, Any]] | None:
    """Return the simulator's faults in `KIND,NAME=VALUE` texts, or None if there are none."""
    parts = (text.split(",") for text in texts)
    return [{"kind": kind} | _parse_settings(conditions) for kind, *conditions in parts] or None


@command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8400,
    show_default=True,
    help="0 takes any free port.",
)
@click.option("--key", help="Refuse calls without this API key.")
@click.option("--seed", type=int, help="The seed of answers, jitter and faults.")
@click.option("--latency", type=float, metavar="SECONDS", help="How long a call takes.")
@click.option("--jitter", type=float, metavar="SHARE", help="Vary the latency by this, 0 to 1.")
@click.option("--answer-chars", type=int, help="Answer with filler of this length.")
@click.option(
    "--price",
    type=(float, float),
    metavar="IN OUT",
    help="USD per million tokens, for its own bill.",
)
@click.option(
    "--requests-per-minute", type=float, metavar="N", help="A limit on each model's calls."
)
@click.option("--input-tokens-per-minute", type=float, metavar="N", help="A limit on input.")
@click.option("--output-tokens-per-minute", type=float, metavar="N", help="A limit on output.")
@click.option("--tokens-per-minute", type=float, metavar="N", help="A limit on both together.")
@click.option("--concurrency", type=int, metavar="N", help="A limit on calls in flight.")
@click.option("--burst", type=float, metavar="SECONDS", help="How much of a limit can go at once.")
@click.option("--pool", metavar="NAME", help="Let all models share one set of limits.")
@click.option("--limit-headers/--no-limit-headers", default=None, help="State limits in replies.")
@click.option("--retry-after/--no-retry-after", default=None, help="Say how long to wait on a 429.")
@click.option(
    "--fault",
    "faults",
    multiple=True,
    metavar="KIND[,NAME=VALUE...]",
    callback=lambda _context, _option, texts: _parse_faults(texts),
    help="Inject a fault, such as overloaded,rate=0.05 or drop,count=3. May repeat.",
)
@click.option("--batch-delay", type=float, metavar="SECONDS", help="How long a batch takes.")
@click.option(
    "--set",
    "others",
    multiple=True,
    metavar="NAME=VALUE",
    callback=lambda _context, _option, texts: _parse_settings(texts),
    help="Any other setting, with its value in JSON. May repeat.",
)
@click.option(
    "--settings",
    "file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A TOML file of settings, with [models.NAME] tables for single models. Flags win.",
)
def simulate(
    file: Path | None, price: tuple[float, float] | None, others: dict[str, Any], **flags: Any
) -> None:
    """Serve a stand-in provider that costs nothing.

    It speaks Anthropic Messages, OpenAI Chat and OpenAI Responses, and both batch APIs, under
    any model name. It prints its address, and serves until it is interrupted.
    """
    from panoptes.study.toml import read_toml

    if price:
        flags["price"] = {"input": price[0], "output": price[1]}
    settings = read_toml(file, dict[str, Any]) if file else {}
    settings |= others | {name: value for name, value in flags.items() if value is not None}
    with panoptes.simulate(**settings) as simulator:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            say(simulator.url)
            note(f"Simulating. For sim/ models, set SIM_BASE_URL={simulator.url}/v1. Ctrl-C stops.")
            while True:
                time.sleep(3600)
        stats = simulator.stats()
    note(
        f"{stats['requests']:,} requests, {stats['refused']:,} refused, {stats['paid']:,} answered,"
        f" for a simulated bill of {usd(stats['bill_usd'])}."
    )
