"""The writer worker: the one process that appends to a study's logs.

It serves whichever study lies at its path. When that folder is moved or replaced it lets go, and it
stands by for as long as a run has a writer of its own.

It also tells Flower how each task ended. A worker cannot: it may die before its answer is logged,
or after and before it has told anyone. Outcomes go through a Redis stream, where a busy Flower
finds all that it has yet to read.
"""

import logging
import os
import socket
import time
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event, Lock
from typing import Any, Literal

import msgspec
from msgspec import Struct
from redis import Redis, RedisError

from panoptes.core.errors import PanoptesError
from panoptes.dispatch.celery import broker
from panoptes.dispatch.celery.broker import (
    PROTOCOL,
    WRITE_TASK,
    RunInfo,
    WriteRequest,
    connect,
    redacted_url,
)
from panoptes.dispatch.outbox import Spool, deliver, deliver_spool, spool_deleted, study_key
from panoptes.dispatch.tasks import ResultBatch, run_tag
from panoptes.study.log_writer import LogWriter, open_writer
from panoptes.study.logs import LockedError, Logs, MovedError, has_orphans, owner, run_ids
from workers.app import (
    add_task,
    consume,
    leave,
    make_app,
    mark_healthy,
    stop_requests,
    watch_lifeline,
)
from workers.celery_internals import set_queues

log = logging.getLogger("panoptes")

_TROUBLE_LASTS_S = 6  # longer than the wait between a worker's resends
_STREAM = f"panoptes:{PROTOCOL}:outcomes"
_READER = f"panoptes:{PROTOCOL}:flower"  # with no Flower, nothing is kept
_READER_LASTS_S = 600
_MAX_BATCHES = 5000
_POST = """
local left_ms = redis.call("PTTL", KEYS[2])
if left_ms > 0 then
  redis.call("XADD", KEYS[1], "MAXLEN", "~", ARGV[1], "*", "outcomes", ARGV[2])
  redis.call("PEXPIRE", KEYS[1], left_ms)
end
"""

TaskEnding = Literal["succeeded", "failed", "retried", "revoked"]  # as Celery's events name them


class TaskOutcome(Struct, frozen=True, array_like=True):
    """How one task ended, as the writer tells Flower."""

    task_id: str
    worker: str
    model: str
    state: TaskEnding
    at: float
    runtime: float | None = None
    cause: str | None = None  # never the provider's message, which may quote the prompt


def outcomes_of(batch: ResultBatch, duplicates: Container[str], writer: str) -> list[TaskOutcome]:
    """Return how each task in a logged batch ended, for Flower.

    A failure that the scheduler decided on has no worker, and counts under the name `writer`.
    """
    outcomes = []
    for result in batch.entries:
        worker = result.worker or writer
        if record := result.record:
            is_second = record.response_id in duplicates
            outcome = TaskOutcome(
                result.task_id or record.response_id,
                worker,
                record.model,
                "revoked" if is_second else "succeeded",
                record.run_at.timestamp(),
                record.latency_s,
                "paid_twice" if is_second else None,
            )
            outcomes.append(outcome)
        elif failure := result.failure:
            outcome = TaskOutcome(
                failure.ticket or failure.failure_id,
                worker,
                failure.model,
                "failed" if failure.is_final else "retried",
                failure.run_at.timestamp(),
                cause=failure.cause + (f" (HTTP {failure.status})" if failure.status else ""),
            )
            outcomes.append(outcome)
    return outcomes


def post_outcomes(redis: Redis, outcomes: list[TaskOutcome]) -> None:
    """Add tasks' outcomes to the Redis stream that Flower reads, if a Flower is running."""
    redis.eval(_POST, 2, _STREAM, _READER, _MAX_BATCHES, msgspec.json.encode(outcomes))


class OutcomeReader:
    """Gives the outcomes that were posted since it was made. Both methods raise `RedisError`."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        newest: Any = redis.xrevrange(_STREAM, count=1)
        self._position = newest[0][0] if newest else b"0"
        redis.set(_READER, "", ex=_READER_LASTS_S)

    def read(self) -> Iterator[TaskOutcome]:
        """Yield the outcomes posted since the last call, waiting up to a second for some."""
        self._redis.set(_READER, "", ex=_READER_LASTS_S)
        streams: Any = self._redis.xread({_STREAM: self._position}, count=100, block=1000)
        for _, entries in streams or []:
            for position, fields in entries:
                self._position = position
                yield from msgspec.json.decode(fields[b"outcomes"], type=list[TaskOutcome])


class WriterWorker:
    """The process that takes a study's results from Redis, and appends them to its logs.

    With a `lifeline`, it belongs to the run that started it, and ends soon after that.
    """

    def __init__(self, url: str, folder: Path, *, lifeline: bool) -> None:
        self._url, self._logs, self._lifeline = url, Logs(folder), lifeline
        self._name = f"writer-{os.getpid()}@{socket.gethostname()}"
        self._redis = connect(url)
        self._spool = Spool()
        self._celery: Any = None  # started with the first queue
        self._writing = Lock()
        self._opened = ExitStack()
        self._writer: LogWriter | None = None  # None while it stands by
        self._study: str | None = None  # the key whose queue it reads
        self._runs: frozenset[str] = frozenset()
        self._trouble = ""
        self._trouble_at = 0.0

    def serve(self) -> None:
        """Log results until signalled, or until its run's last answer is in, and then exit."""
        signalled, _ = stop_requests()
        orphaned = Event()
        if self._lifeline:
            watch_lifeline(orphaned)
        self._start()
        while self._is_celery_alive and not signalled.is_set():
            with self._writing_alone():
                self._follow_study()
            self._send_heartbeat()
            if orphaned.wait(broker.HEARTBEAT_S):
                if not self._more_is_coming():
                    break
                time.sleep(0.1)
        with self._writing_alone():
            if self._writer:
                self._follow_study()
        with self._writing:
            self._stop_listening()
            leave(0 if self._is_celery_alive else 1)

    @property
    def _is_celery_alive(self) -> bool:
        """Whether Celery's thread is running, or has yet to be started."""
        return self._celery is None or self._celery.thread.is_alive()

    def _start(self) -> None:
        """Lock the logs for writing, or stand by if a run that did not start us is using them.

        If another writer has the lock, raise `LockedError`, or exit if a run started this one.
        """
        if self._lifeline:
            try:
                self._open()
            except LockedError:  # a standing writer came first
                leave(0)
        elif owner(self._logs, "run") or has_orphans(self._logs):
            log.info("standing by to write %s, where a run is under way", self._logs.folder)
        else:
            self._open()

    def _open(self) -> None:
        """Take the writer's lock on the logs, and read which runs they have."""
        self._writer = self._opened.enter_context(open_writer(self._logs))
        self._runs = run_ids(self._logs)

    def _follow_study(self) -> None:
        """Lock the logs if possible, listen for the study's results, and log spooled ones."""
        running = owner(self._logs, "run")
        run = self._find_run(running) if running else None
        # A run with no fleet, or with another, brings its own writer.
        may_open = not self._lifeline and (run or not running)
        if not self._writer and may_open and self._logs.folder.is_dir():
            with suppress(LockedError):
                self._open()
        if not self._writer:
            return
        self._refresh_runs(self._writer)
        self._writer.restore()
        if not (running or self._lifeline):
            self._writer.let_go()
        # The run's key, since in a container this process would work out another.
        study = run.study if run else self._study or study_key(self._logs)
        if study != self._study:
            self._writer.logged("responses")  # a long log is read before any answer waits for it
            self._listen(study)
        deliver_spool(self._writer, study, self._spool, self._deliver)

    def _find_run(self, owner: str) -> RunInfo | None:
        """Return the run that holds the study's lock, if it uses this broker."""
        with suppress(RedisError):
            for run in broker.read_runs(self._redis):
                if run.owner == owner and run.run_id in run_ids(self._logs):
                    return run
        return None

    def _refresh_runs(self, writer: LogWriter) -> None:
        """Read again which runs the logs have. Raise `MovedError` if the folder has gone."""
        before, self._runs = self._runs, run_ids(self._logs)
        writer.check_place()
        if self._runs != before:  # another run has begun, or an older copy has been restored
            writer.let_go()

    def _listen(self, study: str) -> None:
        """Take results from this study's queue and no other, starting Celery if need be."""
        self._stop_listening()
        self._study = study
        if self._celery:
            set_queues(self._celery, [broker.write_queue(study)])
        else:
            app = make_app(self._url)
            # With no events, so that Flower counts one task for each cell.
            add_task(app, WRITE_TASK, WriteRequest, self._write, send_events=False)
            queues = [broker.write_queue(study)]
            self._celery = consume(app, self._name, queues, pool="solo", use_eventloop=False)
        log.info("writing %s from %s", self._logs.folder, redacted_url(self._url))

    def _stop_listening(self) -> None:
        """Stop taking results, and remove this writer's announcement from Redis."""
        if self._study:
            set_queues(self._celery, [])
            with suppress(RedisError):
                self._redis.delete(
                    broker.writer_key(self._study), broker.writer_runs_key(self._study)
                )
        self._study = None

    def _write(self, request: WriteRequest) -> None:
        """Log a batch and confirm it. One that is not for these logs stays with its worker."""
        batch, worker = request.batch, request.reply_to
        with self._writing_alone():
            if not self._writer:
                return
            self._refresh_runs(self._writer)
            if not batch.runs <= self._runs:
                return
            self._deliver(self._writer, batch)
            if worker:
                key = broker.confirmations_key(worker)
                with suppress(RedisError):  # the worker then sends the batch again
                    pipe = self._redis.pipeline(transaction=False)
                    pipe.rpush(key, batch.id)
                    pipe.expire(key, 60)
                    pipe.execute()

    def _deliver(self, writer: LogWriter, batch: ResultBatch) -> None:
        """Append a batch to the logs, and tell Flower how its tasks ended."""
        duplicates = deliver(writer, batch)
        with suppress(RedisError):
            post_outcomes(self._redis, outcomes_of(batch, duplicates, self._name))

    @contextmanager
    def _writing_alone(self) -> Iterator[None]:
        """Hold the lock for writing, and catch errors to report to the scheduler.

        If the study has been moved, the writer closes its logs.
        """
        with self._writing:
            try:
                yield
            except MovedError:
                log.info("%s was moved or replaced, so this writer lets it go", self._logs.folder)
                if self._writer and self._study:
                    spool_deleted(self._writer, self._study)
                self._stop_listening()
                self._opened.close()
                self._writer, self._trouble = None, ""
            except (PanoptesError, OSError) as error:
                if str(error) != self._trouble:
                    log.error("%s", error)
                self._trouble, self._trouble_at = str(error), time.monotonic()

    def _send_heartbeat(self) -> None:
        """Tell Redis that this writer is alive, and of any recent failure to write."""
        if time.monotonic() > self._trouble_at + _TROUBLE_LASTS_S:
            self._trouble = ""
        with suppress(RedisError, OSError):
            if study := self._study:
                broker.announce_writer(self._redis, study, self._runs, self._trouble)
            else:
                self._redis.ping()
            mark_healthy()

    def _more_is_coming(self) -> bool:
        """Return whether workers hold tasks of the run that started this writer, or may yet."""
        if self._trouble or not self._study:
            return False
        with suppress(RedisError):
            heartbeats, tags = broker.read_heartbeats(self._redis), tuple(map(run_tag, self._runs))
            held = (task for heartbeat in heartbeats for task in heartbeat.held)
            if any(task.startswith(self._study) and task.endswith(tags) for task in held):
                return True
            # A heartbeat lags behind its worker's claims, and a killed run's tasks last a lease.
            valid = self._redis.exists(broker.tasks_key(self._study))
            return bool(valid) and any(heartbeat.slots for heartbeat in heartbeats)
        return False
