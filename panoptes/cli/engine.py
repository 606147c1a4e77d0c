"""The options that every command that calls models shares."""

import logging
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce, wraps
from math import inf
from typing import TYPE_CHECKING, Any

import click

from panoptes.cli.output import (
    console,
    note,
    print_table,
    printable,
    say,
    table,
    unless_closed,
    warn,
)
from panoptes.core.errors import EXIT_INCOMPLETE, raise_swallowed_ctrl_c
from panoptes.core.text import counted, duration, usd

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

    from panoptes.dispatch.estimate import Estimate, ModelEstimate
    from panoptes.dispatch.events import ModelProgress, Progress, Summary
    from panoptes.dispatch.tasks import Problem


# JOINED Showing a job: its estimate, its progress while it runs, and its summary.


_PLAIN_EVERY_S = 5.0
_STILL_EVERY_S = 60.0
_PLAIN = ("{} done", "{}", "{} left", "{} retries", "{} failed", "cost {}", "bound by {}")


def rate(per_second: float | None) -> str:
    if not per_second:
        return "-"
    return f"{per_second:,.0f}/s" if per_second >= 10 else f"{per_second * 60:,.0f}/min"


def money(progress: "Progress") -> str:
    text = f"Cost: {usd(progress.cost_usd)}"
    if progress.budget_usd is not None:
        text += f" of a budget of {usd(progress.budget_usd)}"
    if progress.duplicates:
        text += f", with {progress.duplicates:,} paid duplicates"
    if progress.reserved_usd:
        batched = any(model.in_batches for model in progress.models.values())
        calls = "batches and unfinished calls" if batched else "lost or unfinished calls"
        if progress.running and not batched:
            calls = "calls in flight, and any that were lost"
        text += f". Another {usd(progress.reserved_usd)} is reserved for {calls}"
    return text + "."


def ended_early(progress: "Progress") -> list[str]:
    return [
        f"{name}: {counted(cells, 'conversation')} ended early, because {reason}."
        for name, model in progress.models.items()
        for reason, cells in model.ended_early_by.items()
    ]


def print_estimate(estimate: "Estimate", *, stderr: bool = False) -> None:
    header = ("model", "to do", "done", "expected", "worst case", "at stated limits")
    rows = [_estimated(*each) for each in estimate.models.items()]
    rows.append(_estimated("total", estimate))
    console(stderr=stderr).print(table(header, rows))
    tell = note if stderr else say
    if guessed := [name for name, m in estimate.models.items() if m.to_do and not m.measured]:
        tell(
            f"For {', '.join(guessed)}, an answer is taken to use half of max_tokens. "
            "A pilot (--limit N) measures it."
        )
    if unpriced := [name for name, m in estimate.models.items() if m.expected_usd is None]:
        tell(
            f"No price is known for {', '.join(unpriced)}. To see costs, give each "
            "`price = { input = ..., output = ... }`, in USD per million tokens."
        )
    if estimate.budget_usd is not None:
        left = estimate.budget_usd - (estimate.spent_usd or 0) - estimate.reserved_usd
        short = ", so the run will stop early" if left < (estimate.expected_usd or 0) else ""
        tell(f"{usd(max(left, 0))} of the budget of {usd(estimate.budget_usd)} is left{short}.")


def _estimated(name: str, part: "Estimate | ModelEstimate") -> tuple[str, ...]:
    costs = usd(part.expected_usd), usd(part.worst_usd)
    return name, f"{part.to_do:,}", f"{part.done:,}", *costs, duration(part.seconds)


def state_line(progress: "Progress") -> str:
    """Return the state of the run under way, or else of the last, as the Sweeps page words it."""
    from panoptes.dispatch.events import STATES

    if progress.state is None:
        return ""
    wording, run = STATES[progress.state], "This run" if progress.running else "The last run"
    scope = f" ({progress.scope})" if progress.scope else ""
    advice = "" if progress.running else wording.advice  # a live run's notices give theirs
    return f"{run}{scope}: {wording.label}, {progress.since}. {advice}".strip()


def print_summary(summary: "Summary") -> None:
    from panoptes.dispatch.events import STATES

    print_table(
        ("model", "planned", "done", "calls bought", "failed", "cost"),
        [
            (name, *(f"{n:,}" for n in (m.planned, m.done, m.bought, m.failed)), usd(m.cost_usd))
            for name, m in summary.models.items()
        ],
    )
    scope = f" ({summary.scope})" if summary.only else ""
    say(f"{summary.done:,} of {summary.planned:,} cells are done{scope}. {money(summary)}")
    for line in ended_early(summary):
        say(line)
    alike: defaultdict[tuple[str, str | None], list[Problem]] = defaultdict(list)
    for problem in summary.problems:
        alike[problem.cause, problem.fix].append(problem)
    for (cause, fix), problems in alike.items():
        names = ", ".join(p.name + (" (stopped)" if p.stopped else "") for p in problems)
        cells = sum(problem.cells for problem in problems)
        failed = f"{cells:,} failed for " if cells else ""
        say(f"\n{cause}: {failed}{names}\n  {problems[0].message}")
        if fix:
            say(f"  {fix}")
    if (wording := STATES[summary.ended]).advice:
        step = f"{wording.label}. {wording.advice}"
        say(f"\n{step}" if alike else step)


def bars(progress: "Progress") -> "RenderableType":
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    header = ("model", "", "done", "rate", "left", "retries", "failed", "cost", "bound by")
    grid = table(header, (), left=2)
    grid.columns[1].ratio = 1
    grid.expand = True
    for name, model in progress.models.items():
        bar = ProgressBar(model.planned, model.done, complete_style="cyan")
        grid.add_row(printable(name), bar, *_figures(model))
    return Group(grid, Text(money(progress)), Text(printable(state_line(progress))))


def _figures(model: "ModelProgress") -> tuple[str, ...]:
    return (
        f"{model.done:,}/{model.planned:,}",
        rate(model.per_second),
        duration(model.seconds_left) if model.seconds_left else "-",
        f"{model.retries:,}",
        f"{model.failed:,}",
        usd(model.cost_usd),
        model.binds or "-",
    )


class Display(logging.Handler):
    """Live bars on a terminal and plain lines elsewhere, with each notice once as it arises."""

    def __init__(self) -> None:
        super().__init__()
        self._console = console(stderr=True)
        self._live: Live | None = None
        self._notices: tuple[str, ...] = ()
        self._printed = (0, 0)
        self._printed_at = -inf

    def __enter__(self) -> "Display":
        logging.getLogger("panoptes").setLevel(logging.INFO)
        logging.getLogger("panoptes").addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("panoptes").removeHandler(self)
        self._stop()

    def emit(self, record: logging.LogRecord) -> None:
        with unless_closed(sys.stderr):
            self._tell(record.getMessage(), warning=record.levelno >= logging.WARNING)

    def show(self, progress: "Progress") -> None:
        with unless_closed(sys.stderr):
            self._show(progress)

    def _show(self, progress: "Progress") -> None:
        if not progress.running:
            self._stop()
            self._printed_at = -inf
        for notice in progress.notices:
            if notice not in self._notices:
                self._tell(notice, warning=True)
        self._notices = progress.notices
        if progress.running and self._console.is_terminal:
            self._draw(progress)
        elif progress.running:
            self._print(progress)

    def _print(self, progress: "Progress") -> None:
        moved = self._printed != (progress.done, progress.failed)
        if time.monotonic() - self._printed_at < (_PLAIN_EVERY_S if moved else _STILL_EVERY_S):
            return
        self._printed, self._printed_at = (progress.done, progress.failed), time.monotonic()
        for name, model in progress.models.items():
            figures = zip(_PLAIN, _figures(model), strict=True)
            note(f"{name}: " + ", ".join(f.format(x) for f, x in figures if x not in ("-", "0")))

    def _tell(self, text: str, *, warning: bool) -> None:
        if self._live:
            line = printable(f"Warning: {text}" if warning else text)
            self._console.print(line, style="yellow" if warning else None, soft_wrap=True)
        else:
            (warn if warning else note)(text)

    def _draw(self, progress: "Progress") -> None:
        from rich.live import Live

        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        self._live.update(bars(progress), refresh=True)

    def _stop(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None


__all__ = [
    "FLEET_OPTIONS",
    "PORT",
    "broker_option",
    "engine_options",
    "finish",
    "print_estimate",
    "with_options",
]

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_COUNT = click.IntRange(min=1)
PORT = click.IntRange(1, 65535)

_HIDDEN_BROKER = "PANOPTES_HIDDEN_BROKER"


def _hide_password(_context: object, _option: object, url: str | None) -> str | None:
    """Return the broker's URL, once its password is out of this process's command line.

    Any user of the machine can read a command line. So the command starts again in place, with the
    password hidden there and the whole URL in its environment.
    """
    if hidden := os.environ.pop(_HIDDEN_BROKER, None):
        return hidden
    if not url or os.name != "posix":
        return url
    from panoptes.dispatch.backends.celery.connection import parse_address

    address = parse_address(url)
    arguments = [argument.replace(url, repr(address)) for argument in sys.orig_argv[1:]]
    if address.password and arguments != sys.orig_argv[1:]:
        raise_swallowed_ctrl_c()
        os.execve(sys.executable, [sys.executable, *arguments], os.environ | {_HIDDEN_BROKER: url})
    return url


broker_option = click.option(
    "--broker",
    metavar="URL",
    callback=_hide_password,
    envvar="PANOPTES_BROKER",
    show_envvar=True,
    required=True,
    help="The fleet's Redis: redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS.",
)


def _seconds(text: str) -> float:
    if text.strip() == "0":
        return 0.0
    if not re.fullmatch(r"\s*(\d+(\.\d+)?\s*(h|min|m|s)\s*)+", text.lower()):
        raise ValueError(f'"{text}" is not a duration. Give a unit, as in 90s, 30m or 1h30m.')
    parts = re.findall(r"([\d.]+)\s*([hms])", text.lower())
    return sum(float(amount) * {"h": 3600, "m": 60, "s": 1}[unit] for amount, unit in parts)


_SWEEP_OPTIONS = (
    click.option("--dry-run", is_flag=True, help="Show the cost and duration, and call nothing."),
    click.option(
        "--yes",
        "-y",
        is_flag=True,
        help="Do not ask before spending, even over $100 with no budget.",
    ),
    click.option("--limit", type=_COUNT, metavar="N", help="Buy only N cells, as a pilot."),
    click.option("--batch", is_flag=True, help="Use the providers' batch APIs, at half price."),
    click.option("--no-wait", is_flag=True, help="With --batch: submit, and collect another day."),
)
FLEET_OPTIONS = (
    click.option(
        "--workers",
        type=click.IntRange(1, 256),
        metavar="N",
        help="Start a private Redis, the writer and N workers here.",
    ),
    click.option(
        "--broker",
        metavar="URL",
        callback=_hide_password,
        help="Use the running fleet at this Redis.  [env var: PANOPTES_BROKER]",
    ),
    click.option(
        "--concurrency",
        type=click.IntRange(1, 10_000),
        metavar="N",
        help="Calls at once per worker, or per provider with no fleet.  "
        "[default: each model's stated concurrency, or 200]",
    ),
    click.option(
        "--patience",
        type=_seconds,
        metavar="DURATION",
        default="30m",
        show_default=True,
        help="How long to wait for a provider that has gone down, as in 90s, 30m or 2h.",
    ),
    click.option("--flower", is_flag=True, help="With --workers: serve Flower on loopback."),
    click.option("--flower-port", type=PORT, metavar="PORT", default=5555, show_default=True),
    click.option("--metrics-port", type=PORT, metavar="PORT", help="Serve Prometheus metrics."),
    click.option("--metrics-host", metavar="HOST", default="127.0.0.1", show_default=True),
)


def with_options(options: Sequence[Decorator]) -> Decorator:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


def engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` an `engine` that asks and shows its progress, and `dry_run`."""

    @wraps(command)
    def with_engine(
        *args: Any,
        yes: bool,
        workers: int | None,
        broker: str | None,
        batch: bool,
        no_wait: bool,
        flower: bool,
        flower_port: int,
        **others: Any,
    ) -> None:
        from panoptes.dispatch.runner import Engine

        passed = ("limit", "concurrency", "patience", "metrics_port", "metrics_host")
        asks = not yes and sys.stdin.isatty() and sys.stderr.isatty()
        if not (workers or batch):
            broker = broker or os.environ.get("PANOPTES_BROKER") or None
        with Display() as display:
            engine = Engine(
                workers=workers,
                broker=broker,
                batch=batch,
                wait=not no_wait,
                flower_port=flower_port if flower else None,
                confirm=_Question() if asks else None,
                yes=yes,
                watch=display.show,
                **{name: others.pop(name) for name in passed},
            )
            command(*args, engine=engine, **others)

    return with_options((*_SWEEP_OPTIONS, *FLEET_OPTIONS))(with_engine)


def finish(summary: "Summary") -> None:
    """Print how a run ended, and exit 3 if something that was asked for is still to do."""
    with unless_closed(sys.stdout):
        print_summary(summary)
    if summary.ended not in ("complete", "limit"):
        sys.exit(EXIT_INCOMPLETE)


class _Question:
    """Asks once for a command, which may run several jobs."""

    def __init__(self) -> None:
        self._agreed = False

    def __call__(self, estimate: "Estimate") -> bool:
        if estimate.worst_usd == 0 or self._agreed:
            return True
        print_estimate(estimate, stderr=True)
        try:
            self._agreed = click.confirm("Buy these?", err=True)
        except click.Abort:
            click.echo(err=True)
        return self._agreed
