"""The Sweeps page: what it says of each run, and its place among Flower's own pages."""

import asyncio
from pathlib import Path
from typing import Literal

from flower.views import BaseHandler
from msgspec import Struct
from redis import Redis, RedisError
from tornado.template import Loader, Template
from tornado.web import authenticated

from panoptes.core.spelling import duration, usd
from panoptes.dispatch.backends.celery.broker import LEASE_S
from panoptes.dispatch.backends.celery.sweeps import Sweep, read_sweeps
from panoptes.dispatch.events import Ending, ModelProgress
from panoptes.dispatch.tasks import Binding
from workers.flower.chart import chart

_OURS = Path(__file__).with_name("templates")
_MENU = '<ul class="app-nav navbar-nav">'
_REFRESH_S = 1.0


class State(Struct, frozen=True):
    label: str
    tone: Literal["active", "success", "warning", "danger"]
    advice: str = ""
    is_live: bool = False


_ENDINGS: dict[Ending, State] = {
    "complete": State("Finished", "success"),
    "limit": State("Pilot finished", "success", "Run again without --limit for the rest."),
    "failed": State("Ended with failures", "danger", "Run again to try only what is missing."),
    "budget": State("Budget reached", "warning", "Raise it and run again to continue."),
    "interrupted": State("Stopped", "warning", "Run again to continue."),
    "batches": State("Waiting for batches", "warning", "Run again with --batch to collect them."),
}
_BINDINGS: dict[Binding, str] = {
    "requests": "Request limit",
    "tokens": "Token limit",
    "concurrency": "Concurrency limit",
    "workers": "Worker slots",
    "budget": "Budget",
    "outage": "Provider is down",
    "pause": "Pause",
}
_MAY_LAG = "Calls that were in flight may have been logged since: see panoptes status."


def state_of(sweep: Sweep) -> State:
    if sweep.ended:
        return _ENDINGS[sweep.ended]
    if sweep.aborted:
        return State("Aborted", "danger", f"The run's terminal says why. {_MAY_LAG}")
    if sweep.age_s > LEASE_S:
        heard = f"Nothing has come from this run for {duration(sweep.age_s)}."
        return State("Silent", "danger", f"{heard} It was killed, frozen or cut off. {_MAY_LAG}")
    if sweep.progress.stopping:
        return State("Stopping", "warning", "Waiting for the calls in flight.", is_live=True)
    if sweep.progress.paused:
        return State("Paused", "warning", "No new calls until panoptes resume.", is_live=True)
    return State("Running", "active", is_live=True)


def time_left(sweep: Sweep, seconds: float | None) -> str:
    return duration(seconds) if seconds and state_of(sweep).label == "Running" else "—"


def bound_by(sweep: Sweep, model: ModelProgress) -> str:
    holds = state_of(sweep).is_live or sweep.ended == model.binds
    return _BINDINGS[model.binds] if model.binds and holds else "—"


def failed(*models: ModelProgress) -> int:
    return sum(sum(model.failed_by_cause.values()) for model in models)


def percent(part: float, whole: float) -> str:
    """Rounded down, so that only the whole is 100%."""
    return f"{min(1000 * part // whole, 1000) / 10:g}%" if whole else "0%"


def per_minute(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{round(rate, 1):g}"


class Templates(Loader):
    """Flower's templates and ours, with Sweeps added to Flower's menu."""

    def __init__(self, flowers: str) -> None:
        wording = (state_of, time_left, bound_by, failed, percent, per_minute, duration, usd, chart)
        super().__init__(flowers, namespace={each.__name__: each for each in wording})

    def _create_template(self, name: str) -> Template:
        path = _OURS / name if (_OURS / name).exists() else Path(self.root, name)
        source = path.read_text(encoding="utf-8")
        if name == "navbar.html":
            source = source.replace(_MENU, _MENU + '{% include "sweeps_menu.html" %}')
        return Template(source, name=name, loader=self)


class SweepsView(BaseHandler):  # type: ignore[misc]
    """With `?next`, only the sweeps, a second from now. A background tab's timers would be slow."""

    def initialize(self, redis: Redis) -> None:
        self._redis = redis

    @authenticated
    async def get(self) -> None:
        if is_update := "next" in self.request.arguments:
            await asyncio.sleep(_REFRESH_S)
        try:
            sweeps = sorted(await asyncio.to_thread(read_sweeps, self._redis), key=_order)
        except RedisError:
            sweeps = None
            self.set_status(503)
        self.set_header("Cache-Control", "no-store")
        self.render("sweeps_list.html" if is_update else "sweeps.html", sweeps=sweeps)


def _order(sweep: Sweep) -> tuple[float, str, str]:
    """Those under way by name, so that they keep their places, and then the latest."""
    return 0 if state_of(sweep).is_live else sweep.age_s, sweep.name, sweep.log
