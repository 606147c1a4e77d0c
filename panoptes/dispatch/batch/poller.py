"""Following open batches to their end, for a run and for the `batches` commands."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from panoptes.core.calls import ModelResponse
from panoptes.core.errors import InputError
from panoptes.core.records import BatchOutcome, Failure, Outcome, ResponseRecord
from panoptes.core.text import choose_from
from panoptes.dispatch.batch.journal import Journal, JournaledBatch, Order
from panoptes.dispatch.executor import failure_of, record_of
from panoptes.providers.batches import BatchClient, BatchState, Result
from panoptes.providers.client import Providers
from panoptes.providers.errors import CallError
from panoptes.providers.pricing import PriceBook
from panoptes.study.env import environment
from panoptes.study.folder import logs_of
from panoptes.study.log_writer import LogWriter, open_writer
from panoptes.study.logs import Logs, hold, owner

log = logging.getLogger("panoptes")

# A provider may still be creating a batch whose sender has just died.
GRACE_S = 10.0
_GRACE_PER_REQUEST_S = 0.005
_LONG_AGO = timedelta(hours=1)

MAX_ERRORS = 6  # in a row, after which only a run that waits for the batch tries again
FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 60.0
PATIENCE_S = 1800.0  # with a provider that is down, for one who waits to collect
_CANCELLING_S = 10.0  # a provider may take minutes, which is left to `collect`

_AT_ONCE = 2000
_OUTCOMES: dict[str, Outcome] = {
    "stop_model": "model_stopped",
    "stop_provider": "provider_stopped",
}


class Collected(Struct):
    """The counts and the cost of a batch whose results have been logged."""

    answered: int = 0
    cancelled: int = 0
    spent_usd: float = 0.0  # a bill that we cannot see counts at its worst case


class BatchOutage(Struct):
    """Consecutive temporary failures of a batch API: their count, start and latest error."""

    error: CallError  # the latest
    count: int = 1
    since: float = field(default_factory=time.monotonic)

    def outlasts(self, patience_s: float) -> bool:
        """Return whether it has gone on for too many tries and too long to be waited out."""
        return self.count >= MAX_ERRORS and time.monotonic() - self.since >= patience_s


def outage_after(outage: BatchOutage | None, error: CallError) -> BatchOutage:
    """Return the outage that `error` begins or continues."""
    return BatchOutage(error, outage.count + 1, outage.since) if outage else BatchOutage(error)


class Poller:
    """Asks providers about open batches, and logs the results of those that have ended."""

    def __init__(self, providers: Providers, journal: Journal, writer: LogWriter) -> None:
        self.providers = providers
        self.journal = journal
        self.writer = writer
        self.stuck: dict[str, CallError] = {}  # by token; they stay open
        self.outages: dict[str, BatchOutage] = {}  # by token, while looks at a batch fail
        self._missed_at: dict[str, float] = {}
        self._clients: dict[str, BatchClient] = {}

    @property
    def open(self) -> list[JournaledBatch]:
        """The open batches, but for those that this command has given up asking about."""
        return [batch for batch in self.journal.open if batch.intent.token not in self.stuck]

    def needs_another_look(self, batch: JournaledBatch) -> bool:
        """Return whether a batch's last poll failed, or left open whether it was received."""
        return batch.intent.token in self._missed_at or batch.intent.token in self.outages

    def poll(self, batch: JournaledBatch, patience_s: float = 0.0) -> Collected | CallError | None:
        """Ask about a batch once. If it has ended, close it and return its counts or error.

        Otherwise return `None`. A batch whose provider has been down for `patience_s` is left for
        another time.
        """
        try:
            news = self._poll_once(batch)
        except InputError as error:
            not_set_up = CallError("stop_model", "not_set_up", str(error))
            return self._on_poll_error(batch, not_set_up, patience_s)
        except CallError as error:
            return self._on_poll_error(batch, error, patience_s)
        self.outages.pop(batch.intent.token, None)
        return news

    def close_refused(self, batch: JournaledBatch, error: CallError) -> CallError:
        """Close a batch that the provider would not take, and so cannot bill."""
        if error.action.startswith("stop") or error.action == "fail_cell":
            self.writer.append_failures([_failure(batch, self.journal.orders(batch)[0], error)])
        self.journal.close(batch, "refused")
        return error

    def _poll_once(self, batch: JournaledBatch) -> Collected | CallError | None:
        """Ask about a batch, and collect it if it has ended. Raise if the provider fails."""
        intent = batch.intent
        if intent.token not in self._clients:
            self._clients[intent.token] = self.providers.batch_client(intent.model)
        client = self._clients[intent.token]
        if batch.id is None and self._was_never_received(batch, client):
            self.journal.close(batch, "unsent")
            return CallError("retry", "not_submitted", "the provider never received the batch")
        if batch.id is None or not (state := client.poll(batch.id)).ended:
            return None
        if state.failure and not state.answered:
            return self.close_refused(batch, state.failure)
        collected = collect(batch, state, client, self.journal, self.writer)
        counts = f"{collected.answered:,} of {intent.requests:,} answered"
        log.info("%s: collected %s, %s", intent.name, batch.id, counts)
        return collected

    def _was_never_received(self, batch: JournaledBatch, client: BatchClient) -> bool:
        """Search the provider for a batch of unknown id, and return whether it is surely absent.

        If it is there, its id goes in the journal.
        """
        intent = batch.intent
        if self.providers.endpoint(intent.model.provider).origin != intent.server:
            raise CallError("stop_model", "not_found", f"the batch went to {intent.server}")
        known = {other.id for other in self.journal.batches.values() if other.id}
        looked_at = time.monotonic()
        if found := client.find(intent.token, intent.requests, intent.after, known):
            self._missed_at.pop(intent.token, None)
            if found.certain:
                self.journal.submitted(batch, found.batch_id)
            return False
        if intent.token not in self._missed_at:
            log.info("%s: checking whether an interrupted batch reached the provider", intent.name)
        waited = looked_at - self._missed_at.setdefault(intent.token, looked_at)
        is_old = datetime.now(UTC) - intent.at > _LONG_AGO
        return is_old or waited >= GRACE_S + _GRACE_PER_REQUEST_S * intent.requests

    def _on_poll_error(
        self, batch: JournaledBatch, error: CallError, patience_s: float
    ) -> CallError | None:
        """Count a failed poll, and stop asking about the batch if the error will not pass.

        A batch whose simulator has gone is closed, and the reason is returned.
        """
        intent = batch.intent
        if intent.model.provider == "sim" and error.cause in ("not_found", "not_set_up"):
            self.journal.close(batch, "unsent")  # a simulator's batches end with it
            return CallError("retry", "not_submitted", "the simulator that had the batch is gone")
        outage = self.outages[intent.token] = outage_after(self.outages.get(intent.token), error)
        if error.action not in ("retry", "slow_down") or outage.outlasts(patience_s):
            if error.cause == "not_found":
                error.fix = (
                    "Use the address and key that submitted it. If it is gone for good, run "
                    f"`panoptes batches cancel {self.journal.logs.root} {batch.label} --abandon`."
                )
            self.stuck[intent.token] = error
        return None


def poll_intervals() -> Iterator[float]:
    """Yield growing waits between polls: a simulated batch ends at once, a real one in hours."""
    pause = FIRST_PAUSE_S
    while True:
        yield pause
        pause = min(pause * 1.5, _LONGEST_PAUSE_S)


def collect(
    batch: JournaledBatch,
    state: BatchState,
    client: BatchClient,
    journal: Journal,
    writer: LogWriter,
) -> Collected:
    """Log an ended batch's results, close it, and return its counts.

    A `CallError` leaves it open, to try again.
    """
    intent, orders = batch.intent, journal.orders(batch)
    prices = PriceBook({intent.model.model: intent.model.price} if intent.model.price else {})
    collected = Collected()
    results = _one_result_each(client.results(state, intent.token), len(orders))
    while True:
        records: list[ResponseRecord] = []
        failures: list[Failure] = []
        try:
            for position, outcome in islice(results, _AT_ONCE):
                order = orders[position]
                if isinstance(outcome, ModelResponse):
                    records.append(_record(batch, order, outcome))
                    cost = prices.cost(records[-1])
                else:
                    failures.append(_failure(batch, order, outcome))
                    collected.cancelled += outcome.cause == "cancelled"
                    cost = None if outcome.maybe_billed else 0.0
                collected.spent_usd += order.worst_usd if cost is None else cost
        finally:  # what came before a download broke is kept
            writer.append(intent.log, records)
            writer.append_failures(failures)
        if not (records or failures):
            break
        collected.answered += len(records)
    ending: BatchOutcome = "cancelled" if collected.cancelled else "collected"
    journal.close(batch, ending, collected.answered, collected.spent_usd)
    return collected


def _failure(batch: JournaledBatch, order: Order, error: CallError) -> Failure:
    """Return the `Failure` to log for a batch's request, identical each time it is built."""
    intent = batch.intent
    outcome = "again" if error.cause == "cancelled" else _OUTCOMES.get(error.action, "failed")
    failure = failure_of(order.call, error, outcome, intent.run_id)
    return replace(failure, failure_id=f"{intent.token}-{order.response_id}", run_at=intent.at)


def _record(batch: JournaledBatch, order: Order, answer: ModelResponse) -> ResponseRecord:
    """Return the record to log for a batch's answer, identical each time it is built."""
    record = record_of(order.call, answer, batch.intent.run_id, batch_id=batch.id)
    # The writer knows an answer that it is handed again by its time, so that must not be "now".
    return replace(record, run_at=batch.intent.at)


def _one_result_each(results: Iterator[Result], size: int) -> Iterator[Result]:
    """Yield one result for each of `size` requests: no repeat, and an error for one missing."""
    missing = set(range(size))
    for position, outcome in results:
        if position in missing:
            missing.remove(position)
            yield position, outcome
    for position in sorted(missing):
        yield position, CallError("retry", "no_result", "the batch ended with no word of this cell")


BatchStage = Literal[
    "unconfirmed", "running", "ended", "collected", "cancelled", "refused", "unsent", "abandoned"
]


class BatchStatus(Struct, frozen=True, kw_only=True):
    """One batch, as `panoptes batches` shows it.

    `id` is the provider's or, while that is not known, our own token.
    """

    id: str
    name: str
    model: str
    submitted_at: datetime
    state: BatchStage
    requests: int
    answered: int = 0
    reserved_usd: float = 0.0
    trouble: str | None = None  # why the provider could not be asked about it

    @property
    def open(self) -> bool:
        """Whether the batch has yet to be collected or otherwise closed."""
        return self.state in ("unconfirmed", "running", "ended")


def list_batches(folder: str | Path) -> list[BatchStatus]:
    """List a study's batches, asking the providers about the open ones.

    Args:
        folder: The study's folder, or a monitor's work folder.

    Returns:
        The state of each batch, oldest first.

    Examples:
        >>> import os, panoptes
        >>> files = panoptes.init("study", "table")
        >>> with panoptes.simulate() as simulator:
        ...     os.environ["SIM_BASE_URL"] = simulator.url + "/v1"
        ...     summary = panoptes.run("study", engine=panoptes.Engine(batch=True, wait=False))
        ...     batches = panoptes.list_batches("study")
        >>> del os.environ["SIM_BASE_URL"]
        >>> sum(batch.requests for batch in batches)
        288
    """
    providers = _providers(logs := logs_of(folder))
    return [_current_status(providers, batch) for batch in Journal(logs).batches.values()]


def collect_batches(folder: str | Path, *, wait: bool = False) -> list[BatchStatus]:
    """Log the results of the open batches that have ended. This buys nothing.

    Args:
        folder: The study's folder, or a monitor's work folder.
        wait: Waits until every open batch has ended.

    Returns:
        The batches that were open, as they are now.

    Examples:
        >>> import os, panoptes
        >>> files = panoptes.init("study", "table")
        >>> with panoptes.simulate() as simulator:
        ...     os.environ["SIM_BASE_URL"] = simulator.url + "/v1"
        ...     summary = panoptes.run("study", engine=panoptes.Engine(batch=True, wait=False))
        ...     batches = panoptes.collect_batches("study", wait=True)
        >>> del os.environ["SIM_BASE_URL"]
        >>> panoptes.status("study").done
        288
    """
    with _polling(logs_of(folder)) as poller:
        return _poll_while(poller, poller.open, lambda: wait, PATIENCE_S if wait else 0.0)


def cancel_batches(
    folder: str | Path, ids: Collection[str] = (), *, abandon: bool = False
) -> list[BatchStatus]:
    """Cancel open batches, and log what they had answered by then.

    Args:
        folder: The study's folder, or a monitor's work folder.
        ids: The batches to cancel. By default, all the open ones.
        abandon: Gives up the named batches if their provider cannot account for them. Their cells
            can then be bought again, and their worst case stays reserved.

    Returns:
        The state of each of those batches.

    Examples:
        >>> import os, panoptes
        >>> files = panoptes.init("study", "table")
        >>> with panoptes.simulate(batch_delay=600) as simulator:
        ...     os.environ["SIM_BASE_URL"] = simulator.url + "/v1"
        ...     summary = panoptes.run("study", engine=panoptes.Engine(batch=True, wait=False))
        ...     batches = panoptes.cancel_batches("study")
        >>> del os.environ["SIM_BASE_URL"]
        >>> panoptes.status("study").done
        0
    """
    logs, ids = logs_of(folder), [ids] if isinstance(ids, str) else ids
    if abandon and not ids:
        fix = "Name each batch to abandon: its cells may then be paid for twice."
        raise InputError("no batch is named", where=folder, fix=fix)
    if owner(logs, "run") and not abandon:  # that run collects them, or the next one
        return [_cancel(_providers(logs), batch) for batch in _batches_named(Journal(logs), ids)]
    with _polling(logs) as poller:
        batches = _batches_named(poller.journal, ids)
        _poll_while(poller, batches, lambda: False)  # finds lost ids, and spares what has ended
        troubles = [_cancel(poller.providers, batch).trouble for batch in batches]
        deadline = time.monotonic() + _CANCELLING_S
        cancelled = [batch for batch, trouble in zip(batches, troubles, strict=True) if not trouble]
        _poll_while(poller, cancelled, lambda: time.monotonic() < deadline)
        for batch in batches:
            if abandon and not batch.closed and (batch.id is None or _why_stuck(poller, batch)):
                poller.journal.close(batch, "abandoned", spent_usd=batch.intent.worst_usd)
        return [
            _status(batch, _why_stuck(poller, batch) or trouble)
            for batch, trouble in zip(batches, troubles, strict=True)
        ]


def _providers(logs: Logs) -> Providers:
    """Return the providers' clients, with the keys and addresses of a study's environment."""
    return Providers(environment(logs.root))


@contextmanager
def _polling(logs: Logs) -> Iterator[Poller]:
    """Take a study's locks, and yield a poller that may log its batches' results."""
    with hold(logs, "run"), open_writer(logs) as writer:
        yield Poller(_providers(logs), Journal(logs), writer)


def _poll_while(
    poller: Poller,
    batches: Sequence[JournaledBatch],
    patient: Callable[[], bool],
    patience_s: float = 0.0,
) -> list[BatchStatus]:
    """Poll batches until they close or `patient()` is false, and return their statuses."""

    def left() -> list[JournaledBatch]:
        return [batch for batch in batches if not (batch.closed or _why_stuck(poller, batch))]

    for seconds in poll_intervals():
        for batch in left():
            poller.poll(batch, patience_s)
        if not any(patient() or poller.needs_another_look(batch) for batch in left()):
            break
        time.sleep(seconds)
    return [_status(batch, _why_stuck(poller, batch)) for batch in batches]


def _batches_named(journal: Journal, ids: Collection[str]) -> list[JournaledBatch]:
    """Return the batches with these ids, or all open ones. Raise for an unknown id."""
    known = {name: b for b in journal.batches.values() for name in (b.label, b.intent.token)}
    for name in ids:
        if name not in known:
            labels = [batch.label for batch in journal.open]
            fix = choose_from(name, labels) if labels else "None is open."
            raise InputError(f'there is no batch "{name}"', where=journal.logs.root, fix=fix)
    return [known[name] for name in dict.fromkeys(ids)] or journal.open


def _cancel(providers: Providers, batch: JournaledBatch) -> BatchStatus:
    """Ask the provider to cancel a batch that is still running, and return its status."""
    if batch.closed:
        return _status(batch)
    if batch.id is None:
        return _status(batch, "it cannot be told from the account's other batches until it ends")
    try:
        client = providers.batch_client(batch.intent.model)
        if client.poll(batch.id).ended:
            return replace(_status(batch), state="ended")
        client.cancel(batch.id)
    except (CallError, InputError) as error:
        return _status(batch, _message_with_fix(error))
    return _status(batch)


def _current_status(providers: Providers, batch: JournaledBatch) -> BatchStatus:
    """Return a batch's status, asking its provider if it is still open."""
    if batch.closed or batch.id is None:
        return _status(batch)
    try:
        now = providers.batch_client(batch.intent.model).poll(batch.id)
    except (CallError, InputError) as error:
        return _status(batch, _message_with_fix(error))
    return replace(_status(batch), state="ended" if now.ended else "running", answered=now.answered)


def _status(batch: JournaledBatch, trouble: str | None = None) -> BatchStatus:
    """Return a batch's status without asking its provider. `trouble` says why asking failed."""
    intent, closed = batch.intent, batch.closed
    open_state: BatchStage = "running" if batch.id else "unconfirmed"
    is_reserved = not closed or closed.outcome == "abandoned"
    return BatchStatus(
        id=batch.label,
        name=intent.name,
        model=intent.model.model,
        submitted_at=intent.at,
        state=closed.outcome if closed else open_state,
        requests=intent.requests,
        answered=closed.answered if closed else 0,
        reserved_usd=intent.worst_usd if is_reserved else 0.0,
        trouble=None if closed else trouble,
    )


def _why_stuck(poller: Poller, batch: JournaledBatch) -> str | None:
    """Return the error for which the poller stopped asking about a batch, if it has."""
    error = poller.stuck.get(batch.intent.token)
    return _message_with_fix(error) if error else None


def _message_with_fix(error: CallError | InputError) -> str:
    """Return an error's message, followed by its fix if it has one."""
    fix = getattr(error, "fix", None)
    return f"{str(error).rstrip('.')}. {fix}" if fix else str(error)
