"""The one engine. Sweeps, model coders and monitors all hand it a `Job`."""

import logging
import os
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from panoptes.core.calls import Job, Lane
from panoptes.core.errors import InputError
from panoptes.core.models import ModelSpec
from panoptes.dispatch.backlog import Backlog, count
from panoptes.dispatch.batches.journal import held_cells, lanes_with_batches
from panoptes.dispatch.books import Books
from panoptes.dispatch.delivery import deliver_spool, study_key
from panoptes.dispatch.estimate import Estimate, estimate
from panoptes.dispatch.feeder import Feeder
from panoptes.dispatch.lanes import LaneRun
from panoptes.dispatch.ledger import Ledger, demand_prices
from panoptes.dispatch.progress import Progress, Summary, summarize
from panoptes.dispatch.session import Session, interruptions
from panoptes.dispatch.shares import MAX_SLOTS, divide, slots_for
from panoptes.dispatch.status import standing
from panoptes.dispatch.tickets import Crew
from panoptes.providers.batches import check_batches
from panoptes.providers.endpoints import check_environment
from panoptes.providers.options import check_options
from panoptes.study.logs.locks import has_orphans, hold, owner
from panoptes.study.logs.reader import Logs
from panoptes.study.logs.runs import recording, run_records
from panoptes.study.logs.writer import open_writer

if TYPE_CHECKING:
    from panoptes.dispatch.metrics import Metrics

log = logging.getLogger("panoptes")

# Each lane that has something to buy, with how many cells this run is to buy of it.
Work = list[tuple[Backlog, int]]


class Engine(Struct, frozen=True, kw_only=True):
    """How calls are made. `Engine()` makes them on threads of this process, with no server.

    workers: start a private Redis, the writer and this many Celery workers.
    broker: use the fleet at this Redis URL instead.
    batch: use the providers' batch APIs; with `wait=False`, submit and leave.
    limit: buy at most this many cells, spread over the models.
    concurrency: calls at once per worker, or per provider with no fleet. By default a model
        gets its stated `limits.concurrency`, or else 200.
    flower_port: serve Flower here while a private fleet runs.
    metrics_port, metrics_host: serve Prometheus metrics here during the run.
    confirm: shown the estimate before anything is bought; it may decline.
    watch: shown the progress twice a second, and the summary at the end.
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

    def __post_init__(self) -> None:
        for name in ("workers", "limit", "concurrency"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"{name} is {value}", fix="Make it 1 or more, or leave it out.")
        if bool(self.workers) + bool(self.broker) + self.batch > 1:
            fix = "Choose one of --workers, --broker and --batch."
            raise InputError("a run has one engine", fix=fix)
        if not (self.wait or self.batch):
            raise InputError("only batches can be left running", fix="Add --batch to --no-wait.")
        if self.flower_port and not self.workers:
            fix = "Add --workers N, or run `panoptes flower --broker URL` beside a running fleet."
            raise InputError("--flower needs a private fleet to watch", fix=fix)

    def estimate(self, job: Job) -> Estimate:
        """What `run` would buy. This calls nothing and changes nothing."""
        books = Books(job).catch_up()
        held = held_cells(job)
        backlogs = [count(lane, books, held) for lane in job.lanes]
        work = [(each, cells, each.calls()) for each, cells in self._share(backlogs)]
        return estimate(job, books, work, batch=self.batch)

    def run(self, job: Job) -> Summary:
        """Buy the job's calls that are not yet in its log."""
        books = Books(job)
        if not books.logs.folder.exists():  # bad input must not leave even an empty `logs/`
            self._check(job, books, [lane.name for lane in job.lanes if lane.size])
        with hold(books.logs, "run"):
            _land_last_run(books.logs)
            summary = self._run(job, books.catch_up())
        if self.watch:
            self.watch(summary)
        return summary

    def _run(self, job: Job, books: Books) -> Summary:
        held = held_cells(job)
        backlogs = [count(lane, books, held) for lane in job.lanes]
        work = self._share(backlogs)
        before = standing(job, books, backlogs)
        buying = [backlog.lane.name for backlog, cells in work if cells]
        collecting = lanes_with_batches(job) if self.batch else set()
        if not (buying or collecting):
            return summarize(before, "complete" if before.done == before.planned else "batches")
        self._check(job, books, [*buying, *collecting])
        samples = [(backlog, cells, backlog.first) for backlog, cells in work]
        confirm = self.confirm if buying else None
        if confirm and not confirm(estimate(job, books, samples, batch=self.batch)):
            return summarize(before, "interrupted")
        active = [lane for lane in job.lanes if lane.name in (*buying, *collecting)]
        with (
            _simulator_for([] if self.broker else active, books) as own,
            self._metrics() as metrics,
        ):
            if self.batch:
                return self._batches(job, books, work, metrics, own_simulator=own)
            lanes = [LaneRun(backlog, backlog.calls(), cells) for backlog, cells in work]
            return self._feed(job, books, lanes, metrics)

    def _batches(
        self, job: Job, books: Books, work: Work, metrics: "Metrics | None", *, own_simulator: bool
    ) -> Summary:
        from panoptes.dispatch.batches.run import run_in_batches

        def waits_for(model: ModelSpec) -> bool:
            return self.wait or (own_simulator and model.provider == "sim")  # it ends with the run

        quotas = {backlog.lane.name: cells for backlog, cells in work} if self.limit else None
        return run_in_batches(job, books, quotas, waits_for, partial(self._show, metrics))

    def _show(self, metrics: "Metrics | None", progress: Progress) -> None:
        if metrics:
            metrics.update(progress)
        if self.watch:
            self.watch(progress)

    def _feed(
        self, job: Job, books: Books, lanes: Sequence[LaneRun], metrics: "Metrics | None"
    ) -> Summary:
        after_crash = any(not run.ended_at for run in run_records(books.logs)[-1:])
        name = "fleet" if self.broker or self.workers else "embedded"
        with interruptions() as interrupted, recording(job, name) as run_id, ExitStack() as last:
            ledger = Ledger(books, job.budget_usd, run_id)
            with self._crew(books, run_id, lanes, after_crash) as (crew, study):
                on_answer = metrics.answered if metrics else None
                feeder = Feeder(crew, lanes, books, ledger, study, run_id, on_answer)
                session = Session(job, feeder, books, ledger)
                last.callback(session.close)
                session.feed(interrupted, partial(self._show, metrics))
        return session.summary(interrupted=interrupted.is_set())

    def _share(self, backlogs: Sequence[Backlog]) -> Work:
        to_do = {backlog.lane.name: backlog.to_do for backlog in backlogs}
        cells = divide(self.limit, to_do) if self.limit else to_do
        return [(backlog, cells[backlog.lane.name]) for backlog in backlogs]

    def _check(self, job: Job, books: Books, names: Container[str]) -> None:
        """Refuse, before any call, what would fail at the first."""
        lanes = [lane for lane in job.lanes if lane.name in names]
        for lane in lanes:
            check_options(lane.model)
            if self.batch:
                check_batches(lane.model)
            if not self.broker:  # a fleet's keys are with its workers
                check_environment(lane.model.provider)
        if job.budget_usd is not None:
            demand_prices(lanes, books.prices)
        if lanes and (self.broker or self.workers):
            from panoptes.dispatch.fleet.launch import check_fleet

            check_fleet(self.broker, self.flower_port)

    @contextmanager
    def _crew(
        self, books: Books, run_id: str, lanes: Sequence[LaneRun], after_crash: bool
    ) -> Iterator[tuple[Crew, str]]:
        logs = books.logs
        slots = slots_for([lane.model for lane in lanes if lane.unissued])
        if self.broker or self.workers:
            from panoptes.dispatch.fleet.launch import Private, fleet

            each = self.concurrency or min(sum(slots.values()), MAX_SLOTS)
            which = self.broker or Private(self.workers or 1, each, self.flower_port)
            if self.flower_port:
                log.info("Flower is at http://127.0.0.1:%d until the run ends", self.flower_port)
            with fleet(logs, run_id, list(slots), which, after_crash=after_crash) as joined:
                yield joined
        else:
            from panoptes.dispatch.embedded import threads

            slots = {name: self.concurrency or min(n, MAX_SLOTS) for name, n in slots.items()}
            study = study_key(logs)
            with open_writer(logs) as writer, threads(writer, study, slots) as crew:
                tails = {name: shelf.tail for name, shelf in books.shelves.items()}
                writer.follow_on(tails, books.answered_at)  # a long log is read once
                yield crew, study

    @contextmanager
    def _metrics(self) -> Iterator["Metrics | None"]:
        if self.metrics_port is None:
            yield None
            return
        from panoptes.dispatch.metrics import serving

        with serving(self.metrics_port, self.metrics_host) as metrics:
            yield metrics


def _land_last_run(logs: Logs) -> None:
    """Get every answer that an earlier run paid for into the log, before counting what is left."""
    if has_orphans(logs):
        log.info("waiting for the workers of the last run to log their calls in flight")
    while has_orphans(logs):
        time.sleep(0.1)
    if not owner(logs, "writer"):
        with open_writer(logs) as writer:
            deliver_spool(writer, study_key(logs))


@contextmanager
def _simulator_for(lanes: Sequence[Lane], books: Books) -> Iterator[bool]:
    """`sim/` models get a simulator of their own, unless SIM_BASE_URL names one."""
    if os.environ.get("SIM_BASE_URL") or all(lane.model.provider != "sim" for lane in lanes):
        yield False
        return
    from panoptes.simulator.server import running

    # With one seed for every run, an added epoch would repeat the answers of the first.
    with running(seed=sum(len(shelf.costs) for shelf in books.shelves.values())) as url:
        os.environ["SIM_BASE_URL"] = f"{url}/v1"
        try:
            yield True
        finally:
            del os.environ["SIM_BASE_URL"]
