"""The batch backend. Each batch is in the journal, with its reservation, before it is sent."""

import logging
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import islice
from math import inf
from secrets import token_hex

from msgspec import Struct, field
from msgspec.structs import replace

from panoptes.core.records import BatchIntent, Failure
from panoptes.core.secrets import hide_call, hide_model
from panoptes.core.sources import Job
from panoptes.core.text import counted, duration
from panoptes.dispatch.batch.journal import Journal, JournaledBatch, Order, source_of
from panoptes.dispatch.batch.poller import (
    BatchOutage,
    Collected,
    Poller,
    outage_after,
    poll_intervals,
)
from panoptes.dispatch.executor import failure_of
from panoptes.dispatch.retries import LONGEST_HINT_S, outcome_of
from panoptes.dispatch.tasks import BackendStatus, Demand, Fate, ModelProblem, Task
from panoptes.providers.batches import BatchClient
from panoptes.providers.client import Providers
from panoptes.providers.errors import CallError
from panoptes.study.log_writer import LogWriter
from panoptes.study.logs import ImageStore

log = logging.getLogger("panoptes")

MAX_BYTES = 64_000_000  # a batch is built in memory, and sent again whole if the upload fails
_SAY_WAITING_AFTER_S = 1.0


class _Builder(Struct):
    """A batch that is being filled."""

    client: BatchClient
    images: ImageStore
    token: str = field(default_factory=lambda: token_hex(8))
    lines: list[bytes] = []
    tasks: list[Task] = []
    size: int = 0

    def add(self, task: Task, max_requests: float) -> bool:
        """Add a task's request to the batch if it fits, and return whether it did.

        The first always fits: the provider can refuse it.
        """
        call = task.call.as_sent(self.images.read)
        line = self.client.line(self.token, len(self.lines), call)
        too_many = len(self.lines) >= min(max_requests, self.client.max_requests)
        too_big = self.size + len(line) + 1 > min(MAX_BYTES, self.client.max_bytes)
        if self.lines and (too_many or too_big):
            return False
        self.lines.append(line)
        self.tasks.append(task)
        self.size += len(line) + 1
        return True


class _Capacity(Struct):
    """The size and number of batches that a provider accepts for a model, learnt from refusals."""

    max_requests: float = inf  # in a batch
    max_open: float = inf
    largest_refused: int = 0
    outage: BatchOutage | None = None  # of the submissions that came to nothing
    resume_at: float = 0.0

    def shrink(self, error: CallError, requests: int, others_open: int, patience_s: float) -> bool:
        """Lower the limits after a refused batch, and return whether to send another."""
        if error.cause == "queue_full" and others_open:
            self.max_open = others_open
            self.largest_refused = max(self.largest_refused, requests)
        elif error.cause in ("queue_full", "batch_too_large") and requests > 1:
            self.max_requests = min(self.max_requests, max(self.largest_refused, requests) // 2)
            self.largest_refused = 0
        else:
            self.outage = outage_after(self.outage, error)
            return error.action in ("retry", "slow_down") and not self.outage.outlasts(patience_s)
        return True


class BatchBackend:
    """A backend that buys through the providers' batch APIs.

    `waits_for` says whether the run stays until a provider's batches have ended. If it does, it
    also waits for `patience_s` while that provider is down.
    """

    is_batch = True

    def __init__(
        self,
        job: Job,
        writer: LogWriter,
        run_id: str,
        waits_for: Callable[[str], bool],
        patience_s: float,
    ) -> None:
        self._job, self._run_id, self._waits_for = job, run_id, waits_for
        self._patience_s = patience_s
        self._poller = Poller(Providers(job.env), Journal(writer.logs), writer)
        self._sources = {source.name: source for source in job.sources}
        self._images = ImageStore(writer.logs)
        self._builders: dict[str, _Builder] = {}
        self._capacities: defaultdict[str, _Capacity] = defaultdict(_Capacity)
        self._sent: dict[str, list[str]] = {}  # each open batch's task ids, by its token
        self._ended: dict[str, Fate] = {}
        self._stopped: dict[str, ModelProblem] = {}
        self._pauses, self._poll_at = poll_intervals(), 0.0
        self._said_waiting = False

    def submit(self, tasks: list[Task]) -> None:
        """Add tasks to their models' batches. With no tasks, send the batches as they are."""
        for task in tasks:
            self._add_to_batch(task)
        if not tasks:
            for name in list(self._builders):
                self._send(name)

    def withdraw(self, task_ids: list[str]) -> None:
        """Drop the unsent batches of these tasks. One that has been sent goes on."""
        withdrawn = set(task_ids)
        for name, builder in list(self._builders.items()):
            if builder.tasks and builder.tasks[0].id in withdrawn:
                self._return_unused([task.id for task in self._builders.pop(name).tasks])

    def forget(self, task_ids: list[str]) -> None:
        """Do nothing, since a batch's tasks are forgotten together when it closes."""

    def record(self, failure: Failure) -> None:
        """Append a failure to the log."""
        self._poller.writer.append_failures([failure])

    def status(self, demands: Mapping[str, Demand]) -> BackendStatus:
        """Poll the open batches if it is time, and return what has ended and who has room."""
        if time.monotonic() >= self._poll_at:
            self._poll()
        awaited = any(
            self._waits_for(batch.intent.model.provider) or self._poller.needs_another_look(batch)
            for batch, _ in self._open_batches()
        )
        resting = any(
            capacity.resume_at > time.monotonic() for capacity in self._capacities.values()
        )
        ended, self._ended = self._ended, {}
        outages = tuple(self._outage_notices())
        return BackendStatus(
            slots={name: sys.maxsize for name in demands if self._has_room(name)},
            ended=ended,
            stopped=tuple(self._stopped.values()),
            notices=outages,
            causes=outages,
            wait=awaited or resting or bool(self._builders),
        )

    def _outage_notices(self) -> Iterator[str]:
        """Yield a sentence for each model whose batch API is down and is being waited for."""
        outages = {
            name: capacity.outage for name, capacity in self._capacities.items() if capacity.outage
        }
        for batch, name in self._open_batches():
            if outage := self._poller.outages.get(batch.intent.token):
                outages[name] = outage
        for name, outage in outages.items():
            patience_s = self._patience_for(name)
            if patience_s and outage.outlasts(0) and name not in self._stopped:
                cause, patience = outage.error.cause, duration(patience_s)
                yield f"{name} is down ({cause}). Waiting for it, for up to {patience}"

    def _patience_for(self, name: str) -> float:
        """Return how many seconds to wait for a model's batch API while it is down.

        A provider that has never taken a batch may have no such API, and gets none.
        """
        provider, batches = self._sources[name].model.provider, self._poller.journal.batches
        has_taken = any(b.id and b.intent.model.provider == provider for b in batches.values())
        return self._patience_s if has_taken and self._waits_for(provider) else 0.0

    def _poll(self) -> None:
        """Ask about each open batch, collect those that have ended, and time the next poll."""
        for batch, name in self._open_batches():
            token, provider = batch.intent.token, batch.intent.model.provider
            is_ours = batch.intent.run_id.startswith(self._run_id)
            if batch.id and is_ours and not self._waits_for(provider):
                continue  # it is for another day
            if token not in self._sent:  # an earlier run's, whose tasks are known by their calls
                self._sent[token] = [f".{id_}." for id_ in self._poller.journal.held([batch])]
            news = self._poller.poll(batch, self._patience_for(name))
            if token in self._poller.stuck:
                self._stop(name, self._poller.stuck[token])
            elif isinstance(news, Collected):
                self._capacities[name].outage = None
                if news.cancelled:
                    error = CallError("stop_model", "cancelled", "its batch was cancelled")
                    self._stop(name, error, news.cancelled)
            elif news:
                self._on_refusal(name, news, batch.intent.requests)
            if batch.closed:
                self._return_unused(self._sent.pop(token))
                self._pauses = poll_intervals()
        pause_s = next(self._pauses)
        self._poll_at = time.monotonic() + pause_s
        if pause_s > _SAY_WAITING_AFTER_S and self._open_batches() and not self._said_waiting:
            self._said_waiting = True
            log.info("waiting for batches, which can take a day. Ctrl-C leaves them running")

    def _add_to_batch(self, task: Task) -> None:
        """Put a task in its model's batch, sending a full one first, or else return it unused."""
        name = task.name
        try:
            while self._has_room(name):
                if name not in self._builders:
                    client = self._poller.providers.batch_client(task.call.model)
                    self._builders[name] = _Builder(client, self._images)
                if self._builders[name].add(task, self._capacities[name].max_requests):
                    return
                self._send(name)
        except CallError as error:
            self.record(failure_of(task.call, error, outcome_of(error), self._run_id))
        self._return_unused([task.id])

    def _send(self, name: str) -> None:
        """Record a model's unsent batch in the journal, and then submit it to the provider."""
        builder, journal = self._builders.pop(name), self._poller.journal
        if not (tasks := builder.tasks):
            return
        orders = [
            Order(response_id=t.call.id, worst_usd=t.worst_usd, call=hide_call(t.call)[0])
            for t in tasks
        ]
        self._sent[builder.token] = [task.id for task in tasks]
        batch = None
        try:
            batch = journal.intend(self._intent(name, builder), orders)
            journal.submitted(batch, builder.client.submit(builder.token, builder.lines))
        except CallError as error:
            if error.maybe_billed and batch:
                return  # it stays open, and is looked for
            if error.cause == "not_found":
                error.fix = "If this server has no batch API, run the model without --batch."
            if batch:
                self._poller.close_refused(batch, error)
            self._on_refusal(name, error, len(tasks))
            self._return_unused(self._sent.pop(builder.token))
        else:
            log.info("%s: submitted %s, %s", name, batch.id, counted(len(tasks), "request"))
        finally:
            self._pauses, self._poll_at = poll_intervals(), 0.0

    def _intent(self, name: str, builder: _Builder) -> BatchIntent:
        """Return the `BatchIntent` to write to `spend.jsonl` before a batch is submitted."""
        model = hide_model(self._sources[name].model)
        return BatchIntent(
            token=builder.token,
            run_id=f"{self._run_id}.{builder.token}",
            at=datetime.now(UTC),
            name=name,
            model=replace(model, price=self._job.prices.get(model.model, model.price)),
            log=self._sources[name].log,
            requests=len(builder.lines),
            worst_usd=sum(task.worst_usd for task in builder.tasks),
            server=self._poller.providers.endpoint(model.provider).origin,
            after=builder.client.newest(),
        )

    def _on_refusal(self, name: str, error: CallError, requests: int) -> None:
        """After a refused batch, pause its model and send smaller ones, or else stop it."""
        capacity = self._capacities[name]
        if not capacity.shrink(error, requests, self._open_count(name), self._patience_for(name)):
            self._stop(name, error)
            return
        tries = capacity.outage.count if capacity.outage else 0
        pause_s = error.wait_s or next(islice(poll_intervals(), tries, None))
        capacity.resume_at = time.monotonic() + min(pause_s, LONGEST_HINT_S)

    def _stop(self, name: str, error: CallError, cells: int = 0) -> None:
        """Have the scheduler stop a model because of `error`."""
        self._stopped.setdefault(
            name, ModelProblem(name, error.cause, cells, str(error), error.fix)
        )

    def _return_unused(self, task_ids: list[str]) -> None:
        """Mark these tasks as ended with no unlogged cost, for the next status to report."""
        self._ended.update(dict.fromkeys(task_ids, "unused"))

    def _has_room(self, name: str) -> bool:
        """Return whether a model may begin or fill another batch now."""
        capacity = self._capacities[name]
        if name in self._stopped or time.monotonic() < capacity.resume_at:
            return False
        return capacity.max_open == inf or self._open_count(name) < capacity.max_open

    def _open_count(self, name: str) -> int:
        """Return how many batches a model has open."""
        return sum(other == name for _, other in self._open_batches())

    def _open_batches(self) -> list[tuple[JournaledBatch, str]]:
        """Return the open batches that this job looks after, each with its source's name."""
        return [(each, name) for each in self._poller.open if (name := source_of(each, self._job))]
