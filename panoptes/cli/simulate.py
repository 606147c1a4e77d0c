"""`panoptes simulate`"""

import json
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from panoptes.cli.output import note, say
from panoptes.core.text import usd

# These are text even when they look like a number.
_TEXTS = ("answer", "code", "key", "marker", "message", "model", "model_version", "pool")


def _value(text: str) -> Any:
    """JSON, or else the text itself."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def _pairs(texts: Sequence[str]) -> dict[str, Any]:
    for text in texts:
        if "=" not in text:
            raise click.BadParameter(f'"{text}" is not of the form NAME=VALUE.')
    pairs = (text.split("=", 1) for text in texts)
    named = {name.strip().replace("-", "_"): text for name, text in pairs}
    return {name: text if name in _TEXTS else _value(text) for name, text in named.items()}


def _faults(_ctx: click.Context, _param: click.Parameter, texts: tuple[str, ...]) -> Any:
    parts = (text.split(",") for text in texts)
    return [{"kind": kind} | _pairs(conditions) for kind, *conditions in parts] or None


def _price(_ctx: click.Context, _param: click.Parameter, rates: tuple[float, float] | None) -> Any:
    return rates and {"input": rates[0], "output": rates[1]}


@click.command("simulate")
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
    callback=_price,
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
    callback=_faults,
    help="Inject a fault, such as overloaded,rate=0.05 or drop,count=3. May repeat.",
)
@click.option("--batch-delay", type=float, metavar="SECONDS", help="How long a batch takes.")
@click.option(
    "--set",
    "others",
    multiple=True,
    metavar="NAME=VALUE",
    callback=lambda _ctx, _param, texts: _pairs(texts),
    help="Any other setting, with its value in JSON. May repeat.",
)
@click.option(
    "--settings",
    "file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A TOML file of settings, with [models.NAME] tables for single models. Flags win.",
)
def command(file: Path | None, others: dict[str, Any], **flags: Any) -> None:
    """Serve a stand-in provider that costs nothing.

    It speaks Anthropic Messages, OpenAI Chat and OpenAI Responses, and both batch APIs, under
    any model name. It prints its address, and serves until it is interrupted.
    """
    from panoptes.api.servers import simulate
    from panoptes.study.toml import read_toml

    settings = read_toml(file, dict[str, Any]) if file else {}
    settings |= others | {name: value for name, value in flags.items() if value is not None}
    with simulate(**settings) as simulator:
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
