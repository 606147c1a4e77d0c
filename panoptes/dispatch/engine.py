"""One run of a job: the checks before it, its backend, its loop, and its summary."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.errors import InputError, PanoptesError, remembering_ctrl_c
from panoptes.core.secrets import refuse_hidden_tokens, refuse_tokens_on_a_fleet
from panoptes.core.sources import Job, Source
from panoptes.core.text import usd
from panoptes.dispatch.backlog import (
    Backlog,
    backlogs_of,
    mixed_rehearsals,
    set_aside,
    without_rehearsals,
)
from panoptes.dispatch.batch.journal import Journal, source_of
from panoptes.dispatch.budget import Budget, require_image_bounds, require_prices
from panoptes.dispatch.estimate import Estimate, estimate
from panoptes.dispatch.outbox import calls_in_flight, recover_earlier_answers, study_key
from panoptes.dispatch.progress import Ending, Event, Listener, Progress, Summary, summarize
from panoptes.dispatch.queues import ModelQueue
from panoptes.dispatch.reporting import Reporter, clear_record, logged_progress
from panoptes.dispatch.run import SpecWatcher, clear_command, interruptions, read_command
from panoptes.dispatch.scheduler import Scheduler
from panoptes.dispatch.tasks import DEFAULT_SLOTS, MAX_SLOTS, Backend, divide
from panoptes.providers.client import Providers, check_model, check_request
from panoptes.providers.endpoints import plugin_for
from panoptes.study.env import announce_keys, exported
from panoptes.study.log_index import LogIndex
from panoptes.study.log_writer import open_writer
from panoptes.study.logs import HeldLock, Logs, hold, recording

log = logging.getLogger("panoptes")

TICK_S = 0.05
_REPORT_EVERY_S = 0.5
_ALONE_FOR_S = 10.0  # how long an interrupted run waits for a broker or a writer that is down
MAX_UNASKED_USD = 100
_ROUGH_SAMPLE = 50  # cells of each model, enough to tell whether a run is that dear


class Engine(Struct, frozen=True, kw_only=True):
    """How calls are made. `Engine()` makes them on threads of this process, with no server.

    Attributes:
        workers: Starts a private Redis, the writer and this many Celery workers.
        broker: Uses the fleet at this Redis URL instead.
        batch: Uses the providers' batch APIs.
        wait: If false, submits the batches and returns.
        limit: Buys at most this many cells, spread over the models.
        concurrency: Calls at once for each worker, or for each provider with no fleet. By default a
            model gets its stated `limits.concurrency`, or else 200.
        flower_port: Serves Flower here while a private fleet runs.
        metrics_port: Serves Prometheus metrics here during the run.
        metrics_host: The address on which to serve them.
        confirm: Is shown the estimate before anything is bought, and may decline.
        watch: Is shown the progress twice a second, and the summary at the end.
        patience: How many seconds to wait for a provider, or a broker, that has gone down.
        yes: Goes ahead with a run that has no budget and is expected to cost over $100. Without
            this or `confirm`, such a run raises `InputError`.
    """

    workers: int | None = None
    broker: str | None = None
    batch: bool = False
    wait: bool = True
    limit: int | None = None
    concurrency: int | None = None
    flower_port: int | None = None
    metrics_port: int | None = None
    metrics_host: str = "127.0.0.1"
    confirm: Callable[[Estimate], bool] | None = None
    watch: Callable[[Progress], None] | None = None
    patience: float = 1800.0
    yes: bool = False

    def __post_init__(self) -> None:
        for name in ("workers", "limit", "concurrency"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"{name} is {value}", fix="Make it 1 or more, or leave it out.")
        if not self.patience >= 0:
            raise InputError(f"patience is {self.patience}", fix="Give it in seconds, 0 or more.")
        if bool(self.workers) + bool(self.broker) + self.batch > 1:
            fix = "Choose one of --workers, --broker and --batch."
            raise InputError("a run has one engine", fix=fix)
        if not (self.wait or self.batch):
            raise InputError("only batches can be left running", fix="Add --batch to --no-wait.")
        if self.flower_port and not self.workers:
            fix = "Add --workers N, or run `panoptes flower --broker URL` beside a running fleet."
            raise InputError("--flower needs a private fleet to watch", fix=fix)

    @property
    def is_fleet(self) -> bool:
        """Whether the calls go to workers, through a broker."""
        return bool(self.broker or self.workers)

    @property
    def _kind(self) -> str:
        """How a run's record names this engine: "batch", "fleet" or "embedded"."""
        if self.batch:
            return "batch"
        return "fleet" if self.is_fleet else "embedded"

    def estimate(self, job: Job) -> Estimate:
        """Return what `run` would buy, and its cost. This calls nothing and changes nothing."""
        job, index, backlogs = _compare_with_logs(job)
        work = [(each, cells, each.cells()) for each, cells in self._quotas(backlogs)]
        for backlog in (each for each in backlogs if each.to_do):
            _check_requests(backlog, index)
        return estimate(job, index, work, batch=self.batch)

    def agreed_to(self, job: Job) -> "Engine":
        """Ask once about the most that a run may buy, and return an engine that will not ask again.

        If `confirm` declines, that engine buys nothing.
        """
        job, index, backlogs = _compare_with_logs(job)
        is_agreed = self._is_agreed(job, index, self._quotas(backlogs))
        return replace(self, yes=True, confirm=None if is_agreed else lambda estimate: False)

    def run(self, job: Job) -> Summary:
        """Buy the job's calls that are not yet in its log, and return how the run ended."""
        with remembering_ctrl_c(), ExitStack() as stack:
            index = LogIndex(job)
            if not self.broker and any(plugin_for(each.model.provider) for each in job.sources):
                stack.enter_context(exported({} if self.workers else job.env))
            if not index.logs.folder.exists():  # bad input must not leave even an empty `logs/`
                untouched = [Backlog(source) for source in job.sources]
                self._check_before_calling(
                    job,
                    index,
                    _callable_backlogs(job, untouched, [b for b in untouched if b.to_do]),
                )
                self._refuse_unconfirmed_cost(job, index, self._quotas(untouched))
            if job.makes_folder:
                job.folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(hold(index.logs, "run"))
            clear_command(index.logs)
            clear_record(index.logs)
            recover_earlier_answers(index.logs)
            summary = self._run_locked(job, lock)
        if self.watch:
            self.watch(summary)
        return summary

    def _run_locked(self, job: Job, lock: HeldLock) -> Summary:
        """Check, confirm and run a job whose `run` lock is held, and return its summary."""
        job, index, backlogs = _compare_with_logs(job)
        quotas, before = self._quotas(backlogs), logged_progress(job, index, backlogs)
        to_collect = {source_of(batch, job) for batch in Journal(index.logs).open if self.batch}
        active = [each for each, cells in quotas if cells or each.source.name in to_collect]
        if not (active or _is_open_ended(job)):
            set_aside(index.logs, job.rehearsals)
            return summarize(before, "complete" if before.done == before.planned else "batches")
        called = _callable_backlogs(job, backlogs, active)
        self._check_before_calling(job, index, called)
        if not self.broker:
            announce_keys(job.env, [*(each.source.model.model for each in called), *job.providers])
        if not self._is_agreed(job, index, quotas):
            return summarize(before, "interrupted")
        lock.check()  # a question may have waited long for its answer
        set_aside(index.logs, job.rehearsals)
        spare = (self.limit or inf) - sum(cells for _, cells in quotas)
        queues = [ModelQueue(backlog, cells, spare) for backlog, cells in quotas]
        with ExitStack() as stack:
            listeners: list[Listener] = [self._show_progress]
            if self.metrics_port is not None:
                from panoptes.dispatch.metrics import serving

                listeners.append(stack.enter_context(serving(self.metrics_port, self.metrics_host)))
            summary = _Run(self, job, index, lock, queues, listeners).execute()
        set_aside(index.logs, mixed_rehearsals(index))
        return summary

    def _is_agreed(self, job: Job, index: LogIndex, quotas: Sequence[tuple[Backlog, int]]) -> bool:
        """Show the estimate to `confirm`, if there is one, and return whether to go ahead."""
        self._refuse_unconfirmed_cost(job, index, quotas)
        may_grow = any(source.more and source.size for source in job.sources)
        if not (self.confirm and (may_grow or any(cells for _, cells in quotas))):
            return True
        samples = [(backlog, cells, backlog.sample()) for backlog, cells in quotas]
        return self.confirm(estimate(job, index, samples, batch=self.batch))

    def _refuse_unconfirmed_cost(
        self, job: Job, index: LogIndex, quotas: Sequence[tuple[Backlog, int]]
    ) -> None:
        """Raise `InputError` for a costly run with no budget, unless someone has agreed to it."""
        if self.yes or self.confirm or job.budget_usd is not None:
            return
        samples = [(each, cells, islice(each.cells(), _ROUGH_SAMPLE)) for each, cells in quotas]
        models = estimate(job, index, samples, batch=self.batch).models.values()
        if (expected := sum(model.expected_usd or 0 for model in models)) > MAX_UNASKED_USD:
            raise InputError(
                f"this run is expected to cost {usd(expected)}, and it has no budget",
                where=job.folder,
                fix="Set a cap, or try a pilot with --limit N. To go ahead as it is, add --yes, "
                "or in Python Engine(yes=True).",
            )

    def _show_progress(self, event: Event) -> None:
        """Pass the progress of a run that is under way to `watch`."""
        if self.watch and isinstance(event, Progress) and event.running:
            self.watch(event)

    def _quotas(self, backlogs: Sequence[Backlog]) -> list[tuple[Backlog, int]]:
        """Return each backlog with how many of its cells to buy, within `limit`."""
        to_do = {backlog.source.name: backlog.to_do for backlog in backlogs}
        cells = divide(self.limit, to_do) if self.limit else to_do
        return [(backlog, cells[backlog.source.name]) for backlog in backlogs]

    def _check_before_calling(self, job: Job, index: LogIndex, backlogs: Sequence[Backlog]) -> None:
        """Raise `InputError` for a bad model, key, price or fleet, before any call is made."""
        for backlog in backlogs:
            source = backlog.source
            check_model(source.model, batch=self.batch)
            refuse_hidden_tokens(source.model)
            if self.is_fleet:
                refuse_tokens_on_a_fleet(source.model.options, source.name)
            if not self.broker:  # a fleet's keys are with its workers
                Providers(job.env).check(source.model.provider)
            _check_requests(backlog, index)
        if job.budget_usd is not None:
            require_prices([backlog.source for backlog in backlogs], index.prices)
            for backlog in backlogs:
                require_image_bounds(backlog.source, index)
        if (backlogs or job.providers) and self.is_fleet:
            from panoptes.dispatch.celery.launch import check_fleet

            check_fleet(index.logs, self.broker, self.flower_port)


EMBEDDED = Engine()


def _check_requests(backlog: Backlog, index: LogIndex) -> None:
    """Raise `InputError` if a request has an image, or for a plugin any part, it cannot send."""
    source = backlog.source
    for cell in backlog.cells() if plugin_for(source.model.provider) else source.with_images():
        for request in cell.remaining(index.answers[source.log]).requests():
            check_request(request)


def _compare_with_logs(job: Job) -> tuple[Job, LogIndex, list[Backlog]]:
    """Return the job, an index of its logs, and the backlog of each of its sources.

    The job is marked to ignore the simulated answers of models that are now real.
    """
    index = LogIndex(job).catch_up()
    if (real := without_rehearsals(job, index)).rehearsals != job.rehearsals:
        index = LogIndex(real)
    return real, index, backlogs_of(real, index)


def _is_open_ended(job: Job) -> bool:
    """Return whether a job may be given more cells while it runs."""
    return any(source.more for source in job.sources)


def _callable_backlogs(
    job: Job, backlogs: Sequence[Backlog], active: Sequence[Backlog]
) -> list[Backlog]:
    """Return the backlogs of the models that a run may call, given those that have work now."""
    names = {each.source.name for each in active}

    def may_call(source: Source) -> bool:
        if source.size:
            return source.name in names or source.more is not None
        return bool(source.model.model) and (source.is_partner or _is_open_ended(job))

    return [each for each in backlogs if may_call(each.source)]


class _Run:
    """One run in progress: it opens a backend, and steps the scheduler until it is done."""

    def __init__(
        self,
        engine: Engine,
        job: Job,
        index: LogIndex,
        lock: HeldLock,
        queues: list[ModelQueue],
        listeners: Sequence[Listener],
    ) -> None:
        self._engine, self._job, self._index = engine, job, index
        self._queues, self._listeners = queues, list(listeners)
        self._lock, self._spec = lock, SpecWatcher(job)
        self._news = job.news or threading.Event()
        self._is_settled = False
        has_sim = "sim" in (*job.providers, *(queue.model.provider for queue in queues))
        self._own_simulator = has_sim and not (engine.broker or job.env.get("SIM_BASE_URL"))

    def execute(self) -> Summary:
        """Record the run, make its calls, and return its summary."""
        engine, job, index = self._engine, self._job, self._index
        with ExitStack() as last:
            interrupted = last.enter_context(interruptions())
            run_id = last.enter_context(recording(job, engine._kind))
            locks = last.enter_context(calls_in_flight(index.logs, run_id))
            if self._own_simulator:
                self._job = last.enter_context(_with_simulator(job, index))
            self._budget = Budget(index, job.budget_usd, run_id, batch=engine.batch)
            self._reporter = Reporter(
                job, index, self._budget, self._lock, run_id, batch=engine.batch
            )
            last.callback(self._reporter.close)
            self._reporter.listeners += self._listeners
            study = study_key(index.logs)
            with self._open_backend(study, run_id, locks) as backend:
                self._reporter.scheduler = self._scheduler = Scheduler(
                    backend,
                    self._queues,
                    index,
                    self._budget,
                    study,
                    run_id,
                    self._reporter.emit,
                    engine.patience,
                    in_batches=_batched_calls(index.logs),
                    allow=job.allow,
                )
                last.callback(self._settle_budget)
                with self._aborting(), self._lock.noticing_moves():
                    self._loop(interrupted)
                if engine.is_fleet:  # now, since a private fleet's Flower ends with its backend
                    return self._summarize(interrupted=interrupted.is_set())
            return self._summarize(interrupted=interrupted.is_set())

    @contextmanager
    def _open_backend(self, study: str, run_id: str, locks: list[int]) -> Iterator[Backend]:
        """Start the fleet, the batch client or the threads, and shut them down on exit."""
        engine, env, index = self._engine, self._job.env, self._index
        slots = Counter(dict.fromkeys(self._job.providers, DEFAULT_SLOTS))
        backlogs = [queue.backlog for queue in self._queues]
        active = [queue.backlog for queue in self._queues if queue.unissued]
        called = {each.source.name for each in _callable_backlogs(self._job, backlogs, active)}
        for queue in self._queues:
            if queue.name in called:
                slots[queue.demand.provider] += queue.demand.at_most
        if engine.is_fleet:
            from panoptes.dispatch.celery.launch import PrivateFleet, open_fleet
            from panoptes.dispatch.celery.sweeps import posting

            each = engine.concurrency or min(slots.total(), MAX_SLOTS)
            which = engine.broker or PrivateFleet(engine.workers or 1, each, engine.flower_port)
            joining = open_fleet(index.logs, study, run_id, list(slots), which, env, locks)
            with joining as (joined, url), posting(url, study, self._job) as poster:
                self._reporter.listeners.append(poster)
                yield joined
            return
        with open_writer(index.logs) as writer:
            tails = {name: answers.tail for name, answers in index.answers.items()}
            writer.follow_on(tails, index.answered_at)  # a long log is read once
            if engine.batch:
                from panoptes.dispatch.batch.backend import BatchBackend

                def waits_for(provider: str) -> bool:  # our own simulator ends with the run
                    return engine.wait or (self._own_simulator and provider == "sim")

                yield BatchBackend(self._job, writer, run_id, waits_for, engine.patience)
            else:
                from panoptes.dispatch.threads import ThreadBackend, closing_threads, room_for

                threads = ThreadBackend(
                    Providers(env, self._job.on_stream),
                    writer,
                    study,
                    engine.concurrency,
                    room_for(slots),
                    self._job.news,
                )
                with closing_threads(threads):
                    yield threads

    def _loop(self, interrupted: threading.Event) -> None:
        """Step the scheduler and report progress until the run is finished or cannot go on."""
        scheduler = self._scheduler
        reported = heard = time.monotonic()
        while True:
            self._lock.check()
            now = time.monotonic()
            if is_due := now - reported > _REPORT_EVERY_S:
                self._apply_commands(interrupted)
            if interrupted.is_set() and not scheduler.draining:
                scheduler.drain()
                heard = now
            scheduler.step()
            if scheduler.status.trouble:
                raise PanoptesError(scheduler.status.trouble)
            if scheduler.finished:
                return
            patience_s = max(self._engine.patience, _ALONE_FOR_S)
            if scheduler.status.in_touch:
                heard = now
            elif scheduler.draining and now - heard > _ALONE_FOR_S:
                raise KeyboardInterrupt  # calls are still out, as after a second Ctrl-C
            elif now - heard > patience_s and scheduler.status.notices:
                cause = f"gave up {scheduler.status.notices[0]}"
                raise PanoptesError(cause, fix="Mend that, and run again.")
            if is_due:
                reported = now
                self._reporter.emit(self._reporter.progress(self._spec.notices))
            self._sleep()

    @contextmanager
    def _aborting(self) -> Iterator[None]:
        """Abort the run if the block raises, and in any case issue no more tasks after it."""
        try:
            yield
        except BaseException as error:
            self._abort(error)
            raise
        finally:
            self._scheduler.drain()

    def _abort(self, error: BaseException) -> None:
        """Say at once that the run is ending, since its own calls in flight may take long."""
        if self._engine.broker:  # it will learn no more, and can report its last figures
            self._settle_budget()
        self._reporter.abort()
        must_wait = not self._engine.broker and any(queue.in_flight for queue in self._queues)
        if must_wait and isinstance(error, PanoptesError):
            log.warning("stopping once the calls in flight have ended. %s", error)

    def _sleep(self) -> None:
        """Wait for one tick of the loop, or less if an answer comes that a caller waits for."""
        # Threads bring news of an answer that somebody waits for. A fleet's must be looked for.
        is_awaited = any(q.in_flight and q.backlog.source.settle for q in self._queues)
        self._news.wait(TICK_S / 5 if is_awaited and self._engine.is_fleet else TICK_S)
        self._news.clear()

    def _apply_commands(self, interrupted: threading.Event) -> None:
        """Act on `pause`, `resume` or `stop`, and on an edited budget or limits."""
        command = read_command(self._index.logs)
        if command == "stop":
            interrupted.set()
        self._scheduler.pause(command == "pause")
        if terms := self._spec.edited():
            self._scheduler.change(terms)

    def _settle_budget(self) -> None:
        """Lower the run's reservation on disk, once, to the most that it can have spent."""
        if not self._is_settled:
            self._is_settled = True
            with suppress(PanoptesError):  # the last reservation then stands, which is safe
                self._lock.check()
                self._scheduler.close()

    def _summarize(self, *, interrupted: bool) -> Summary:
        """Settle the budget, and report and return how the run ended."""
        self._settle_budget()
        queues, progress = self._queues, self._reporter.figures(self._budget.notices)
        problems = [problem for queue in queues for problem in queue.problems.values()]
        shortfalls = [queue.shortfall for queue in queues if queue.shortfall]
        is_done = all(queue.backlog.done == queue.backlog.source.size for queue in queues)
        is_cut_short = any(q.stopped or q.more for q in queues if not q.backlog.source.settle)
        endings: list[tuple[Ending, bool]] = [
            ("complete", is_done and not (is_cut_short or shortfalls)),
            ("batches", self._engine.batch and any(queue.in_flight for queue in queues)),
            ("interrupted", interrupted),
            ("budget", any(queue.over_budget for queue in queues)),
            ("failed", bool(problems) or any(queue.is_short for queue in queues)),
            ("imprecise", bool(shortfalls)),
            ("limit", any(queue.backlog.to_do for queue in queues)),
            ("batches", True),
        ]
        ended = next(ending for ending, holds in endings if holds)
        bought = sum(queue.bought for queue in queues)
        summary = summarize(progress, ended, bought, [*problems, *shortfalls])
        self._reporter.emit(summary)
        return summary


def _batched_calls(logs: Logs) -> Callable[[], set[str]]:
    """Return a function that gives the ids of the calls in earlier runs' open batches."""
    if not Journal(logs).open:
        return set
    return lambda: Journal(logs).held()


@contextmanager
def _with_simulator(job: Job, index: LogIndex) -> Iterator[Job]:
    """Run a simulator, and yield the job with its `sim/` models pointed at that."""
    from panoptes.simulator.server import running

    # With one seed for every run, an added epoch would repeat the answers of the first.
    with running(seed=sum(len(answers.costs) for answers in index.answers.values())) as url:
        yield replace(job, env={**job.env, "SIM_BASE_URL": f"{url}/v1"})
