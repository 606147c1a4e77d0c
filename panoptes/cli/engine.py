"""What the commands that call models share: the engine's options, and the display of a run.

A run is shown three times: as an estimate before it, as progress during it, and as a summary.
"""

import logging
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import wraps
from math import inf
from typing import TYPE_CHECKING, Any, TypeVar

import click

import panoptes
from panoptes.cli.output import (
    console,
    note,
    print_table,
    printable,
    progress,
    say,
    table,
    unless_closed,
    warn,
)
from panoptes.core.errors import EXIT_INCOMPLETE, raise_swallowed_ctrl_c
from panoptes.core.text import counted, duration, usd

if TYPE_CHECKING:
    from rich.console import RenderableType

    from panoptes.dispatch.estimate import Estimate, ModelEstimate
    from panoptes.dispatch.progress import ModelProgress, Progress, Summary
    from panoptes.dispatch.tasks import ModelProblem


_Returned = TypeVar("_Returned")

PORT = click.IntRange(1, 65535)

_HIDDEN_BROKER = "PANOPTES_HIDDEN_BROKER"
_PRINT_EVERY_S = 5.0  # with no terminal
_PRINT_UNCHANGED_EVERY_S = 60.0
_FIGURE_LABELS = (
    "{} done",
    "{} cells/min",
    "{} left",
    "{} retries",
    "{} failed",
    "cost {}",
    "bound by {}",
)


def _hide_password(_context: object, _option: object, url: str | None) -> str | None:
    """Return the broker's URL, once its password is out of this process's command line.

    Any user of the machine can read a command line. So the command starts again in place, with the
    password hidden there and the whole URL in its environment.
    """
    if hidden := os.environ.pop(_HIDDEN_BROKER, None):
        return hidden
    if not url or os.name != "posix":
        return url
    from panoptes.dispatch.celery.broker import parse_address

    address = parse_address(url)
    arguments = [argument.replace(url, repr(address)) for argument in sys.orig_argv[1:]]
    if address.password and arguments != sys.orig_argv[1:]:
        raise_swallowed_ctrl_c()
        os.execve(sys.executable, [sys.executable, *arguments], os.environ | {_HIDDEN_BROKER: url})
    return url


def _parse_duration(text: str) -> float:
    """Return the seconds in a duration such as `90s` or `1h30m`."""
    if text.strip() == "0":
        return 0.0
    if not re.fullmatch(r"\s*(\d+(\.\d+)?\s*(h|min|m|s)\s*)+", text.lower()):
        raise ValueError(f'"{text}" is not a duration. Give a unit, as in 90s, 30m or 1h30m.')
    parts = re.findall(r"([\d.]+)\s*([hms])", text.lower())
    return sum(float(amount) * {"h": 3600, "m": 60, "s": 1}[unit] for amount, unit in parts)


broker_option = click.option(
    "--broker",
    metavar="URL",
    callback=_hide_password,
    envvar="PANOPTES_BROKER",
    show_envvar=True,
    required=True,
    help="The fleet's Redis: redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS.",
)
_BUYING_OPTIONS = (
    click.option("--dry-run", is_flag=True, help="Show the cost and duration, and call nothing."),
    click.option(
        "--yes",
        "-y",
        is_flag=True,
        help="Do not ask before spending, even over $100 with no budget.",
    ),
    click.option(
        "--limit", type=click.IntRange(min=1), metavar="N", help="Buy only N cells, as a pilot."
    ),
    click.option("--batch", is_flag=True, help="Use the providers' batch APIs, at half price."),
    click.option("--no-wait", is_flag=True, help="With --batch: submit, and collect another day."),
)
_FLEET_OPTIONS = (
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
        type=_parse_duration,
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


def fleet_options(function: Callable[..., _Returned]) -> Callable[..., _Returned]:
    """Add to a command the options that say where calls are made, which `take_engine` reads."""
    for option in reversed(_FLEET_OPTIONS):
        function = option(function)
    return function


def take_engine(options: dict[str, Any], **settings: Any) -> "panoptes.Engine":
    """Pop the `fleet_options` from `options`, and build an `Engine` from them and `settings`."""
    for name in ("workers", "broker", "concurrency", "patience", "metrics_port", "metrics_host"):
        settings[name] = options.pop(name)
    if not (settings["workers"] or settings.get("batch")):
        settings["broker"] = settings["broker"] or os.environ.get("PANOPTES_BROKER") or None
    port = options.pop("flower_port")
    return panoptes.Engine(flower_port=port if options.pop("flower") else None, **settings)


def engine_options(function: Callable[..., _Returned]) -> Callable[..., _Returned]:
    """Add the options of `run` to a command, whose function is given `engine` and `dry_run`.

    That engine asks before it spends, if there is someone to ask, and shows its progress.
    """

    @wraps(function)
    def with_engine(
        *, yes: bool, limit: int | None, batch: bool, no_wait: bool, **options: Any
    ) -> _Returned:
        """Call the command's function with an engine in place of the engine's options."""
        asks = not yes and sys.stdin.isatty() and sys.stderr.isatty()
        engine = take_engine(
            options,
            yes=yes,
            limit=limit,
            batch=batch,
            wait=not no_wait,
            confirm=_AskOnce() if asks else None,
            watch=_RunDisplay().show,
        )
        print_log_messages()
        return function(engine=engine, **options)

    decorated = fleet_options(with_engine)
    for option in reversed(_BUYING_OPTIONS):
        decorated = option(decorated)
    return decorated


class _AskOnce:
    """Asks whether to buy an estimate's calls, once for a command that may run several jobs."""

    def __init__(self) -> None:
        self._agreed = False

    def __call__(self, estimate: "Estimate") -> bool:
        """Return whether the calls may be bought, asking unless they are free or agreed to."""
        if estimate.worst_usd == 0 or self._agreed:
            return True
        with progress.hidden():
            print_estimate(estimate, stderr=True)
            try:
                self._agreed = click.confirm("Buy these?", err=True)
            except click.Abort:
                click.echo(err=True)
        return self._agreed


class _LogPrinter(logging.Handler):
    """Prints the library's log messages as notes and warnings."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print one log message on standard error."""
        with unless_closed(sys.stderr):
            (warn if record.levelno >= logging.WARNING else note)(record.getMessage())


def print_log_messages() -> None:
    """Print what the library logs, such as where a key came from, until this command ends."""
    logger, handler = logging.getLogger("panoptes"), _LogPrinter()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    click.get_current_context().call_on_close(lambda: logger.removeHandler(handler))


class _RunDisplay:
    """Shows a run: as bars on a terminal and as plain lines elsewhere, with each notice once."""

    def __init__(self) -> None:
        self._notices: Sequence[str] = ()
        self._printed_counts = (0, 0)
        self._printed_at = -inf

    def show(self, run: "Progress") -> None:
        """Show the run's latest figures, and any notice that is new."""
        with unless_closed(sys.stderr):
            for notice in run.notices:
                if notice not in self._notices:
                    warn(notice)
            self._notices = run.notices
            if not run.running:
                progress.stage("Finishing")
                progress.show_table(None)
                self._printed_at = -inf
            elif progress.is_active:
                progress.show_table(_bars(run))
            else:
                self._print_lines(run)

    def _print_lines(self, run: "Progress") -> None:
        """Print a line for each model, unless the last ones were printed too recently."""
        counts, now = (run.done, run.failed), time.monotonic()
        interval = _PRINT_UNCHANGED_EVERY_S if counts == self._printed_counts else _PRINT_EVERY_S
        if now - self._printed_at < interval:
            return
        self._printed_counts, self._printed_at = counts, now
        for name, model in run.models.items():
            figures = zip(_FIGURE_LABELS, _figures(model), strict=True)
            parts = [label.format(figure) for label, figure in figures if figure not in ("-", "0")]
            note(f"{name}: {', '.join(parts)}")


def _bars(run: "Progress") -> "RenderableType":
    """Return a running job's table, with a bar for each model, above its cost and its state."""
    from rich.console import Group
    from rich.progress_bar import ProgressBar

    header = ("model", "", "done", "cells/min", "left", "retries", "failed", "cost", "bound by")
    grid = table(header, (), left=2)
    grid.columns[1].ratio = 1
    grid.expand = True
    for name, model in run.models.items():
        bar = ProgressBar(model.planned, model.done, complete_style="cyan")
        grid.add_row(printable(name), bar, *_figures(model))
    return Group(grid, cost_line(run), printable(state_line(run)))


def _figures(model: "ModelProgress") -> tuple[str, ...]:
    """Return the texts of a model's row in the progress table.

    They are cells done, rate, time left, retries, failures, cost and the limit that slows it.
    """
    return (
        f"{model.done:,}/{model.planned:,}",
        *rate_and_time_left(model),
        f"{model.retries:,}",
        f"{model.failed:,}",
        usd(model.cost_usd),
        model.binds or "-",
    )


def rate_and_time_left(part: "Progress | ModelProgress") -> tuple[str, str]:
    """Return a run's or a model's cells a minute and time left, as text. Unknown ones are "-"."""
    left = duration(part.seconds_left) if part.seconds_left else "-"
    return f"{part.per_second * 60:,.0f}" if part.per_second else "-", left


def cost_line(run: "Progress") -> str:
    """Return the sentence that gives a run's cost, its budget and what is reserved."""
    text = f"Cost: {usd(run.cost_usd)}"
    if run.budget_usd is not None:
        text += f" of a budget of {usd(run.budget_usd)}"
    if run.duplicates:
        text += f", with {run.duplicates:,} paid duplicates"
    if run.reserved_usd:
        if any(model.in_batches for model in run.models.values()):
            calls = "batches and unfinished calls"
        elif run.running:
            calls = "calls in flight, and any that were lost"
        else:
            calls = "lost or unfinished calls"
        text += f". Another {usd(run.reserved_usd)} is reserved for {calls}"
    return text + "."


def state_line(run: "Progress") -> str:
    """Return the state of the run under way, or else of the last, as the Sweeps page words it."""
    from panoptes.dispatch.progress import STATES

    if run.state is None:
        return ""
    wording, which = STATES[run.state], "This run" if run.running else "The last run"
    scope = f" ({run.scope})" if run.scope else ""
    advice = "" if run.running else wording.advice  # a live run's notices give theirs
    return f"{which}{scope}: {wording.label}, {run.since}. {advice}".strip()


def ended_early_lines(run: "Progress") -> list[str]:
    """Return a sentence for each reason that ended some of a model's conversations early."""
    return [
        f"{name}: {counted(cells, 'conversation')} ended early, because {reason}."
        for name, model in run.models.items()
        for reason, cells in model.ended_early_by.items()
    ]


def print_estimate(estimate: "Estimate", *, stderr: bool = False) -> None:
    """Print what each model's remaining calls would cost and take, and what that rests on."""
    parts: list[tuple[str, Estimate | ModelEstimate]]
    parts = [*estimate.models.items(), ("total", estimate)]
    header = ("model", "to do", "done", "expected", "worst case", "at stated limits")
    rows = []
    for name, part in parts:
        costs = usd(part.expected_usd), usd(part.worst_usd)
        rows.append((name, f"{part.to_do:,}", f"{part.done:,}", *costs, duration(part.seconds)))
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


def print_summary(summary: "Summary") -> None:
    """Print what a run bought, its problems grouped by cause, and what to do next."""
    from panoptes.dispatch.progress import STATES

    print_table(
        ("model", "planned", "done", "calls bought", "failed", "cost"),
        [
            (name, *(f"{n:,}" for n in (m.planned, m.done, m.bought, m.failed)), usd(m.cost_usd))
            for name, m in summary.models.items()
        ],
    )
    scope = f" ({summary.scope})" if summary.only else ""
    say(f"{summary.done:,} of {summary.planned:,} cells are done{scope}. {cost_line(summary)}")
    for line in ended_early_lines(summary):
        say(line)
    alike: defaultdict[tuple[str, str | None], list[ModelProblem]] = defaultdict(list)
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


def exit_code_of(summary: "Summary") -> int:
    """Return 3 if the run left undone something that was asked for, and else 0."""
    return 0 if summary.ended in ("complete", "limit") else EXIT_INCOMPLETE
