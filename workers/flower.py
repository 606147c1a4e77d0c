"""Flower, with a Sweeps page and with task counts that follow the logs.

Workers say when a task begins, and the writer says how it ended.
"""

import asyncio
import logging
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import ceil, floor, log10
from pathlib import Path
from threading import Thread
from typing import Any

from flower import urls
from flower.app import Flower
from flower.command import apply_env_options, extract_settings, setup_logging
from flower.events import EventsState
from flower.views import BaseHandler
from msgspec import Struct
from redis import Redis, RedisError
from tornado.options import options
from tornado.template import Loader, Template
from tornado.web import authenticated
from tornado.web import url as route

from panoptes.core.errors import PanoptesError
from panoptes.core.text import duration, usd
from panoptes.dispatch.celery.broker import connect
from panoptes.dispatch.celery.launch import flower_login
from panoptes.dispatch.celery.sweeps import Sweep, ThroughputSample, read_sweeps
from panoptes.dispatch.progress import BINDINGS, STATES, ModelProgress, Progress, State, Wording
from workers.app import leave, make_app
from workers.writer import OutcomeReader, TaskOutcome

_RATE_OVER_CALLS = 30  # a rate over fewer is mostly noise
_MIN_WINDOW, _MAX_WINDOW = 4, 20  # in samples
_FAR_ABOVE = 10  # a limit so many times the peak would flatten the line, and is not drawn
_OURS = Path(__file__).with_name("templates")
_MENU = '<ul class="app-nav navbar-nav">'
_REFRESH_S = 1.0


_TONES: dict[State | None, str] = {
    "running": "active",
    "complete": "success",
    "limit": "success",
    "trouble": "danger",
    "failed": "danger",
    "aborted": "danger",
    "silent": "danger",
}


def wording(progress: Progress) -> Wording:
    """Return the label and the advice that the Sweeps page shows for a run's state."""
    words = STATES[progress.state or "running"]
    advice = words.advice.replace("`", "")
    if progress.state in ("aborted", "silent"):
        advice += " Calls that were in flight may have been logged since: see panoptes status."
    return Wording(words.label, advice)


def title(sweep: Sweep, sweeps: list[Sweep]) -> str:
    """Return the name of a sweep's folder, with its parent's if another folder has that name."""
    places = {other.place for other in sweeps if other.name == sweep.name}
    return "/".join(sweep.place.split("/")[-2:]) if len(places) > 1 else sweep.name


def rank(sweep: Sweep, sweeps: list[Sweep]) -> int:
    """Return a sweep's place on the page: those under way come first, and then the latest."""
    ages = [-1 if each.progress.running else each.progress.state_s for each in (sweep, *sweeps)]
    return sum(age < ages[0] for age in ages)


def tone(progress: Progress) -> str:
    """Return the CSS class that colours a run's state, such as "success" or "danger"."""
    return _TONES.get(progress.state, "warning")


def time_left(seconds: float | None) -> str:
    """Return a duration in words, or a dash if it is unknown."""
    return duration(seconds) if seconds else "—"


def bound_by(model: ModelProgress) -> str:
    """Return in words what limits a model's rate, or a dash if nothing does."""
    return capitalized(BINDINGS[model.binds]) if model.binds else "—"


def capitalized(text: str) -> str:
    """Return a text with its first letter in upper case, and the rest unchanged."""
    return text[:1].upper() + text[1:]


def percent(part: float, whole: float) -> str:
    """Return a share as a percentage, rounded down so that only the whole is 100%."""
    return f"{min(1000 * part // whole, 1000) / 10:g}%" if whole else "0%"


def per_minute(rate: float) -> str:
    """Return a rate as text: a whole number from 10 up, and with one decimal below that."""
    return f"{rate:,.0f}" if rate >= 10 else f"{round(rate, 1):g}"


class Templates(Loader):
    """Flower's templates and ours, with Sweeps added to Flower's menu."""

    def __init__(self, flowers: str) -> None:
        of_a_sweep = (title, rank, wording, tone, time_left, bound_by, chart)
        of_a_value = (capitalized, percent, per_minute, duration, usd)
        super().__init__(flowers, namespace={f.__name__: f for f in (*of_a_sweep, *of_a_value)})

    def _create_template(self, name: str) -> Template:
        """Load a template, ours before Flower's, and add the Sweeps link to the navigation bar."""
        path = _OURS / name if (_OURS / name).exists() else Path(self.root, name)
        source = path.read_text(encoding="utf-8")
        if name == "navbar.html":
            source = source.replace(_MENU, _MENU + '{% include "sweeps_menu.html" %}')
        return Template(source, name=name, loader=self)


class SweepsView(BaseHandler):  # type: ignore[misc]
    """Serves the Sweeps page, or with `?next` only its list, a second from now.

    The server does the waiting, since a background tab's timers would be slow.
    """

    def initialize(self, redis: Redis) -> None:
        """Keep the Redis client that Tornado passes to each request's handler."""
        self._redis = redis

    @authenticated
    async def get(self) -> None:
        """Render the runs that are posted in Redis, with status 503 if it does not answer."""
        if is_update := "next" in self.request.arguments:
            await asyncio.sleep(_REFRESH_S)
        try:
            sweeps = await asyncio.to_thread(read_sweeps, self._redis)
            # The style puts them in order. An element that moved would lose its selected text.
            sweeps.sort(key=lambda sweep: (sweep.name, sweep.place, sweep.progress.log))
        except RedisError:
            sweeps = None
            self.set_status(503)
        self.set_header("Cache-Control", "no-store")
        self.render("sweeps_list.html" if is_update else "sweeps.html", sweeps=sweeps)


class Chart(Struct, frozen=True):
    """A model's throughput against its limit, as the points of a 100 by 100 drawing."""

    top: float  # calls a minute
    line: str
    limit_line: str
    rate: float  # the latest
    limit: float | None


def rates(samples: Sequence[ThroughputSample]) -> list[float]:
    """Return, for each point of a chart, the calls a minute over the few points before it."""
    window = ceil(_RATE_OVER_CALLS * len(samples) / max(samples[-1].calls, 1))
    window = min(max(window, _MIN_WINDOW), _MAX_WINDOW)
    earlier = (samples[max(number - window, 0)] for number in range(len(samples)))
    return [
        60 * (sample.calls - before.calls) / max(sample.at_s - before.at_s, 1)
        for before, sample in zip(earlier, samples, strict=True)
    ]


def chart(samples: Sequence[ThroughputSample]) -> Chart:
    """Return a `Chart` of a model's calls a minute, and of its limit, over time."""
    answered = list(zip((sample.at_s for sample in samples), rates(samples), strict=True))
    peak = max(rate for _, rate in answered)
    limits = [(s.at_s, s.limit) for s in samples if s.limit and s.limit <= _FAR_ABOVE * peak]
    top = _round_up(1.05 * max([peak, 1, *(limit for _, limit in limits)]))
    start_s = samples[0].at_s
    span_s = max(samples[-1].at_s - start_s, 1)

    def drawn(points: Iterable[tuple[float, float]]) -> str:
        return " ".join(
            f"{100 * (at_s - start_s) / span_s:.1f},{100 - 100 * rate / top:.1f}"
            for at_s, rate in points
        )

    return Chart(top, drawn(answered), drawn(limits), answered[-1][1], samples[-1].limit)


def _round_up(value: float) -> float:
    """Return the next round number at or above `value`, for the top of an axis."""
    unit = 10.0 ** floor(log10(value))
    return next(step * unit for step in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if step * unit >= value)


def serve_flower(url: str, host: str, port: int) -> None:
    """Run Flower with the Sweeps page until it is interrupted, and then exit the process."""
    apply_env_options()
    options.address, options.port = host, port
    if login := flower_login(host, os.environ):
        options.basic_auth = [login]
        # Flower would serve this page to anyone.
        urls.handlers[:] = [each for each in urls.handlers if "/metrics" not in str(each)]
    redis = connect(url)
    urls.handlers.insert(0, route("/sweeps", SweepsView, {"redis": redis}, name="sweeps"))
    extract_settings()
    setup_logging()
    templates = Templates(urls.settings["template_path"])
    flower = Flower(capp=make_app(url), options=options, template_loader=templates, **urls.settings)
    follow_outcomes(flower, redis)  # first: a private run begins as soon as the port is open
    flower.start_http_server()
    logging.getLogger("panoptes").info("Flower is at http://%s:%d/sweeps", host, port)
    # Workers send no task events until they are asked, and Flower first asks after 5 s.
    flower.io_loop.add_callback(flower.events.on_enable_events)
    with suppress(KeyboardInterrupt):
        flower.start()
    leave(os.EX_OK)


class TaskState(EventsState):  # type: ignore[misc]
    """Flower's record of tasks, changed to ignore repeated events for the same step of a task."""

    def event(self, event: dict[str, Any]) -> None:
        """Apply a Celery event, unless it repeats a step that its task has been through."""
        group, _, step = event["type"].partition("-")
        if group != "task" or not getattr(self.tasks.get(event["uuid"]), step, None):
            super().event(event)

    def ended(self, outcomes: list[TaskOutcome], clock: int) -> None:
        """Record each logged outcome as its task's events: received, started and ended.

        The worker's own events may come later, or never: it sends none until it is asked.
        """
        for outcome in outcomes:
            began = outcome.at - (outcome.runtime or 0)
            task = {"uuid": outcome.task_id, "hostname": outcome.worker, "clock": clock}
            task["local_received"] = None  # which would pass for a sign of the worker's life
            self.event(task | {"type": "task-received", "timestamp": began, "name": outcome.model})
            self.event(task | {"type": "task-started", "timestamp": began})
            ending = {"timestamp": outcome.at, "runtime": outcome.runtime}
            self.event(task | ending | {"type": f"task-{outcome.state}"} | _cause(outcome))


def _cause(outcome: TaskOutcome) -> dict[str, str]:
    """Return the event's fields that show why a task failed, if it did."""
    # The list of tasks has a column for the result, and none for the exception.
    return {"exception": outcome.cause, "result": outcome.cause} if outcome.cause else {}


def follow_outcomes(flower: Flower, redis: Redis) -> None:
    """Start a thread that feeds the writers' outcomes of tasks into Flower's counts."""
    state = flower.events.state = TaskState(
        max_workers_in_memory=flower.options.max_workers,
        max_tasks_in_memory=flower.options.max_tasks,
    )
    try:
        reader = OutcomeReader(redis)
    except RedisError as error:
        raise PanoptesError(f"cannot use the broker ({error})") from None

    def follow() -> None:
        while True:
            try:
                outcomes = list(reader.read())
            except RedisError:
                time.sleep(1)
            else:
                flower.io_loop.add_callback(state.ended, outcomes, flower.capp.clock.forward())

    Thread(target=follow, name="outcomes", daemon=True).start()
