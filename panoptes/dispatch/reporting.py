"""Composing a run's `Progress`, with what it waits for, and keeping it where `status` looks."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import log2
from pathlib import Path
from threading import Event as Flag
from threading import Lock, Thread

import msgspec
from msgspec.structs import astuple, replace

from panoptes.core.calls import Limits
from panoptes.core.errors import PanoptesError
from panoptes.core.sources import Job
from panoptes.core.text import duration
from panoptes.dispatch.backlog import Backlog, backlogs_of
from panoptes.dispatch.budget import Budget
from panoptes.dispatch.progress import (
    BINDINGS,
    Event,
    Listener,
    ModelProgress,
    Progress,
    State,
    aged,
    backlog_progress,
    concluded,
    total_progress,
)
from panoptes.dispatch.queues import ModelQueue
from panoptes.dispatch.scheduler import Scheduler
from panoptes.dispatch.tasks import STALL_S, BackendStatus, Binding
from panoptes.study.log_index import LogIndex
from panoptes.study.logs import HeldLock, Logs, owner, run_ids

log = logging.getLogger("panoptes")

_REPEAT_AFTER_S = 3.0  # while the run's loop is held up, so that it does not pass for dead
_FAILING = "calls to {} are failing ({}), and are being retried"
_PAUSED = "paused: no new calls until `panoptes resume`"
_STOPPING = "stopping: no new calls; waiting for those in flight. Ctrl-C again leaves at once"
_OF_THE_RUN = (
    "running",
    "paused",
    "stopping",
    "state",
    "state_s",
    "causes",
    "run_id",
    "log",
    "only",
)


class Reporter:
    """Composes one run's `Progress`, and hands it to the `listeners` and to `status`.

    While the run's loop is blocked, a background thread repeats the last progress.
    """

    def __init__(
        self, job: Job, index: LogIndex, budget: Budget, lock: HeldLock, run_id: str, *, batch: bool
    ) -> None:
        self.listeners: list[Listener] = []
        self.scheduler: Scheduler | None = None  # once the backend has started
        self._job, self._index, self._budget, self._lock = job, index, budget, lock
        self._run_id, self._batch = run_id, batch
        self._state: State = "running"
        self._counts = (0, 0)
        self._latest: Progress | None = None
        self._state_at = self._moved_at = self._reported_at = time.monotonic()
        self._emitting, self._closed = Lock(), Flag()
        Thread(target=self._repeat_while_held_up, name="reporter", daemon=True).start()

    def emit(self, event: Event) -> None:
        """Pass an event to the listeners, and save it for `status` if it is progress."""
        with self._emitting:
            if isinstance(event, Progress):
                self._latest, self._reported_at = event, time.monotonic()
            self._tell_listeners(event)

    def progress(self, notices: Sequence[str] = ()) -> Progress:
        """Return the live run's figures, state and notices, with these `notices` added."""
        assert self.scheduler
        scheduler, now = self.scheduler, time.monotonic()
        troubles = [cause for queue in scheduler.queues for cause in _troubles(queue)]
        troubles = [*scheduler.status.causes, *troubles]
        stall = self._stall_notices(scheduler, now)
        state: State = "running"
        if scheduler.draining:
            state = "stopping"
        elif scheduler.paused:
            state = "paused"
        elif troubles:
            state = "trouble"
        elif stall:
            state = "waiting"
        if state != self._state:
            self._state, self._state_at = state, now
        of_models = [each for q in scheduler.queues for each in _notices(q, scheduler.patience_s)]
        notices = [*scheduler.status.notices, *of_models, *self._budget.notices, *notices, *stall]
        if scheduler.paused:
            notices.append(_PAUSED)
        if scheduler.draining:
            notices.append(_STOPPING)
        return replace(
            self.figures(notices, paused=scheduler.paused),
            running=True,
            paused=scheduler.paused,
            stopping=scheduler.draining,
            state=state,
            state_s=now - self._state_at,
            causes=tuple(troubles or stall),
        )

    def figures(self, notices: Sequence[str] = (), *, paused: bool = False) -> Progress:
        """Return the run's counts, costs and rates, with no word of its state."""
        assert self.scheduler
        status, index = self.scheduler.status, self._index
        models = {
            queue.name: self._model_progress(queue, status, paused=paused)
            for queue in self.scheduler.queues
            if queue.backlog.source.size
        }
        if self._job.planned:
            planned = self._job.planned().items()
            models = {
                name: replace(models[name], planned=n) for name, n in planned if name in models
            }
        progress = total_progress(models, index, self._budget.cap_usd, notices)
        return replace(progress, run_id=self._run_id, log=self._job.log, only=self._job.only)

    def abort(self) -> None:
        """Tell the listeners that the run was aborted, with its last known figures."""
        if self.scheduler:
            with suppress(PanoptesError, OSError):  # such as the error that ends it
                self._latest = self.figures()
        if self._latest:
            self.emit(concluded(self._latest, "aborted"))

    def close(self) -> None:
        """Stop the thread that repeats the run's progress."""
        self._closed.set()

    def _model_progress(
        self, queue: ModelQueue, status: BackendStatus, *, paused: bool
    ) -> ModelProgress:
        """Return a model's progress, adjusted for batches and for a fleet that is in trouble."""
        row = queue_progress(queue, paused=paused)
        if self._batch:
            return replace(row, in_batches=row.in_flight, in_flight=0)
        is_unserved = status.causes and not (queue.activity.calling or queue.activity.waiting)
        if row.binds in (None, "workers") and is_unserved and queue.has_work:
            return replace(row, binds="fleet", seconds_left=None)
        return row

    def _stall_notices(self, scheduler: Scheduler, now: float) -> list[str]:
        """Return a notice of what the run waits for, if it has made no progress for a while."""
        queues = scheduler.queues
        counts = sum(q.bought + q.backlog.done for q in queues), sum(q.failed for q in queues)
        is_idle = scheduler.paused or not any(map(_is_awaited, queues))
        if counts != self._counts or is_idle:
            self._counts, self._moved_at = counts, now
        if now - self._moved_at < STALL_S:
            return []
        waits = [
            self._awaited_by(queue, scheduler.status) for queue in queues if _is_awaited(queue)
        ]
        return [_stall_notice(now - self._moved_at, list(dict.fromkeys(waits)))]

    def _awaited_by(self, queue: ModelQueue, status: BackendStatus) -> str:
        """Return in words what a stalled model is waiting for, such as a limit or a worker."""
        name, provider, activity = queue.name, queue.model.provider, queue.activity
        waits: list[tuple[object, str]] = [
            (not queue.has_work, f"the choice of which cells of {name} to buy next"),
            (self._batch, f"{provider} to finish the batches of {name}"),
            (status.waiting_for, status.waiting_for or ""),
            (queue.is_down or queue.is_failing, f"{name} to stop failing"),
            (activity.calling, f"{provider} to answer the calls in flight to {name}"),
            (activity.waiting, f"the {BINDINGS[activity.binds or 'requests']} of {name}"),
            (activity.unlogged, f"the writer to log the answers of {name}"),
            (activity.resting, f"the time to call {name} again"),
            (queue.in_flight, f"a worker to take up the tasks of {name}"),
            (queue.over_budget, "the calls in flight to leave room in the budget"),
            (not status.slots.get(name), f"a worker with a free slot for {provider}"),
            (status.elsewhere, "workers to finish an earlier run's calls"),
            (True, f"the time to call {name} again"),
        ]
        return next(wait for holds, wait in waits if holds)

    def _repeat_while_held_up(self) -> None:
        """Keep sending the last progress while the run's loop is blocked, so it seems alive."""
        said: str | None = None
        while not self._closed.wait(_REPEAT_AFTER_S):
            silent_s, latest = time.monotonic() - self._reported_at, self._latest
            notice = (
                _stall_notice(silent_s, [self._likely_holdup()]) if silent_s > STALL_S else None
            )
            if notice and notice != said:
                log.warning("%s", notice)
            said = notice
            with self._emitting:
                is_overdue = latest is self._latest and silent_s > _REPEAT_AFTER_S
                if latest and latest.running and is_overdue:
                    again = replace(latest, state_s=latest.state_s + silent_s)
                    if notice:
                        again = replace(again, state="waiting", causes=(notice,))
                    self._tell_listeners(again)

    def _likely_holdup(self) -> str:
        """Return in words what is most likely blocking a run's loop that has stopped reporting."""
        if not self.scheduler:
            return "its workers to start"
        if self.scheduler.draining:
            return "the calls in flight to end, and their answers to reach a disk"
        return "the provider's batch API" if self._batch else "a slow disk, link or template"

    def _tell_listeners(self, event: Event) -> None:
        """Call each listener with an event, having saved it for `status` if it is progress."""
        if isinstance(event, Progress):
            with suppress(PanoptesError, OSError):  # nothing depends on the file
                self._lock.check()
                _write_record(self._index.logs, event)
        for listener in self.listeners:
            listener(event)


def queue_progress(queue: ModelQueue, *, paused: bool) -> ModelProgress:
    """Return one model's counts and rate during a run, and what is holding it back."""
    left = queue.in_flight + queue.unissued + queue.away
    rate = 0.0 if paused or queue.is_down or queue.is_failing else queue.per_second
    return replace(
        backlog_progress(queue.backlog),
        in_flight=queue.in_flight + queue.away,
        bought=queue.bought,
        retries=queue.activity.retries + queue.again,
        refused=queue.activity.refused,
        per_second=rate if left else 0.0,
        limits=_lower_limits(queue.model.limits, queue.activity.limits or Limits()),
        stopped_by=next((each.cause for each in queue.problems.values() if each.stopped), None),
        seconds_left=left / rate if rate else None,
        binds=_bottleneck(queue, paused=paused) if left or queue.over_budget else None,
    )


def _bottleneck(queue: ModelQueue, *, paused: bool) -> Binding | None:
    """Return what keeps a model from going faster, if anything is known to."""
    if queue.over_budget:
        return "budget"
    if paused:
        return "pause"
    if queue.is_down:
        return "outage"
    if queue.is_failing:
        return "errors"
    return queue.activity.binds or ("workers" if queue.no_slot else None)


def _lower_limits(stated: Limits, learnt: Limits) -> Limits:
    """Return, for each limit, the lower of the spec's figure and the provider's."""
    pairs = zip(astuple(stated), astuple(learnt), strict=True)
    return Limits(*(min(filter(None, pair), default=None) for pair in pairs))


def _notices(queue: ModelQueue, patience_s: float) -> Iterator[str]:
    """Yield a sentence for the terminal if a model is stopped, down or failing."""
    for problem in queue.problems.values():
        if problem.stopped:
            yield f"stopped {queue.name}: {problem.message}"
    if queue.is_down and queue.outage.failure:
        down = f"{queue.name} is down ({queue.outage.failure.cause})"
        if queue.bought:
            yield f"{down}. Trying one call at a time, for up to {duration(patience_s)}"
        else:
            yield f"{down}, and has not answered yet"
    elif queue.is_failing:
        yield _FAILING.format(queue.name, queue.activity.failing)


def _troubles(queue: ModelQueue) -> Iterator[str]:
    """Yield what is wrong with a model, in words that quote no provider and so no prompt."""
    for problem in queue.problems.values():
        if problem.stopped:
            yield f"{queue.name} has been stopped ({problem.cause})"
    if queue.is_down and queue.outage.failure:
        yield f"{queue.name} is down ({queue.outage.failure.cause})"
    elif queue.is_failing:
        yield _FAILING.format(queue.name, queue.activity.failing)


def _is_awaited(queue: ModelQueue) -> bool:
    """Return whether a queue has work or expects more. An idle gateway's queue does not count."""
    return queue.has_work or (queue.wants_more and not queue.backlog.source.settle)


def _stall_notice(seconds: float, waits: list[str]) -> str:
    """Return "no progress for ...: waiting for ...", whose text changes as the wait doubles."""
    rounded = STALL_S * 2 ** int(log2(seconds / STALL_S))
    return f"no progress for {duration(rounded)}: waiting for {' and for '.join(waits[:3])}"


def _record_path(logs: Logs) -> Path:
    """Return the file in which a run keeps its progress for `status`."""
    return logs.root / "derived" / "live.json"


def _write_record(logs: Logs, record: Progress) -> None:
    """Save a run's progress where `status` reads it, in one atomic step."""
    path = _record_path(logs)
    path.parent.mkdir(exist_ok=True)
    if not (ignore := path.with_name(".gitignore")).exists():  # or colleagues' would conflict
        ignore.write_bytes(b"# This copy's last run.\nlive.*\nfleet.log\n")
    path.with_suffix(".new").write_bytes(msgspec.json.encode(record))
    path.with_suffix(".new").replace(path)


def clear_record(logs: Logs) -> None:
    """Delete the last run's saved progress, as another run begins."""
    with suppress(OSError):
        _record_path(logs).unlink()


def read_record(logs: Logs) -> Progress | None:
    """Return the saved progress of the run under way in these logs, or else of the last."""
    with suppress(OSError, msgspec.DecodeError):
        path, is_held = _record_path(logs), owner(logs, "run")
        record = msgspec.json.decode(path.read_bytes(), type=Progress)
        if record.run_id in run_ids(logs):
            if record.running and not is_held:
                record = concluded(record, "silent")
            return aged(record, time.time() - path.stat().st_mtime)
    return None


def status_of(job: Job, index: LogIndex) -> Progress:
    """Return a job's progress. This takes no lock, and is safe while a run appends."""
    run = read_record(index.logs)
    return logged_progress(job, index, backlogs_of(job, index), run)


def logged_progress(
    job: Job, index: LogIndex, backlogs: Sequence[Backlog], run: Progress | None = None
) -> Progress:
    """Return a job's progress from its logs, with the state and rates of `run` if given."""
    models = {
        each.source.name: backlog_progress(each) for each in backlogs if not each.source.is_partner
    }
    if run is None:
        return total_progress(models, index, job.budget_usd)
    if run.running and run.log == job.log:
        models |= dict(_with_live_figures(models, run))
    budget_usd = run.budget_usd if run.running else job.budget_usd
    progress = total_progress(models, index, budget_usd, run.notices if run.running else ())
    return replace(progress, **{field: getattr(run, field) for field in _OF_THE_RUN})


def _with_live_figures(
    models: dict[str, ModelProgress], run: Progress
) -> Iterator[tuple[str, ModelProgress]]:
    """Yield each model's logged counts, with the rates and calls in flight of a live run."""
    fields = ModelProgress.__struct_fields__
    of_a_run = fields[fields.index("in_flight") :]
    for name, live in run.models.items():
        if (logged := models.get(name)) and logged.model == live.model:
            yield name, replace(logged, **{field: getattr(live, field) for field in of_a_run})
