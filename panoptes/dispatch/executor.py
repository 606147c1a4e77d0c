"""Running a task: wait for the limits, call, retry, and hand the result to the outbox.

The embedded engine does this on threads, and a worker on greenlets.
"""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from secrets import token_hex
from typing import Literal, Protocol

from msgspec import Struct
from msgspec.structs import asdict, replace

from panoptes.core.calls import Call, Image, Limits, ModelResponse, ModelSpec
from panoptes.core.errors import InputError
from panoptes.core.records import (
    Failure,
    Origin,
    Outcome,
    ResponseRecord,
    text_sha256,
    with_checksum,
)
from panoptes.core.secrets import hide_call, hide_echoes
from panoptes.dispatch.limiter import POLL_S, Limiter, LimiterStore, Wait, WithdrawnError
from panoptes.dispatch.outbox import Outbox
from panoptes.dispatch.retries import FAILING_AT, Retries, cut_prompt_error, outcome_of
from panoptes.dispatch.tasks import Activity, Binding, CallResult, ModelKey, Task
from panoptes.providers.client import Complete, Providers, client_fault
from panoptes.providers.errors import CallError
from panoptes.providers.pricing import estimate_tokens

_BINDS_FOR_S = 1.5
_HAND_OVER_AT = 6  # failed attempts in a row
_FAILING_FOR_S = 10.0  # after the last of several failed attempts
_MODELS_REMEMBERED = 200  # a worker outlives many runs
_TASKS_REMEMBERED = 10_000  # a finished task's claim is in our name for up to a lease more


class Worker(Protocol):
    """The interface by which an executor on a fleet decides to leave a task to other workers."""

    name: str

    def may_call(self, task: Task) -> bool:
        """Return whether this worker is taking calls for the task's provider now."""

    def answered(self, task: Task, sent_at: float) -> None:
        """Note that a call sent at `sent_at` was answered, which shows that the worker works."""

    def has_better_peer(self, task: Task) -> bool:
        """Return whether another worker is likely to do better with this task."""

    def judge(self, task: Task, failure: Failure) -> Failure:
        """Return a failure unchanged, or marked for a retry if this worker may be its cause."""


class _HeldTask(Struct):
    """A task that this executor has, and how far it has got."""

    task: Task
    state: Literal["waiting", "calling", "resting", "sent"] = "waiting"
    attempts: int = 0


class _RetryCounts(Struct):
    """One executor's counts of retries and errors for one model of one run."""

    retries: int = 0
    refused: int = 0
    binds: Binding | None = None
    at: float = 0.0
    limits: Limits | None = None
    has_answered: bool = False
    stopped_until: float = 0.0  # by when the scheduler will have heard that the model must stop
    errors: int = 0  # attempts since the last answer that failed, and were worth another
    cause: str = ""  # of the latest of those
    erred_at: float = 0.0

    def note_error(self, error: CallError) -> None:
        """Count a failed attempt towards the model's 429s and its errors in a row."""
        self.refused += error.action == "slow_down"
        if error.action in ("retry", "slow_down"):
            self.errors, self.cause, self.erred_at = self.errors + 1, error.cause, time.monotonic()

    def activity(self, now: float) -> Activity:
        """Return the counts as an `Activity`, leaving out a limit or an error that is stale."""
        is_failing = self.errors >= FAILING_AT and now - self.erred_at < _FAILING_FOR_S
        return Activity(
            retries=self.retries,
            refused=self.refused,
            binds=self.binds if now - self.at < _BINDS_FOR_S else None,
            limits=self.limits,
            failing=self.cause if is_failing else None,
        )


class Executor:
    """Holds each task from `work` until its result is confirmed, or the task is returned.

    Args:
        on_release: Hears each task's id, and whether it was returned with no result.
        read_image: Returns a whole image, for a task and a SHA-256.
        worker: This process's part in a fleet, where a failure may be its own and not the run's.
    """

    def __init__(
        self,
        providers: Providers,
        store: LimiterStore,
        outbox: Outbox,
        on_release: Callable[[str, bool], None],
        read_image: Callable[[Task, str], Image],
        worker: Worker | None = None,
    ) -> None:
        self.held: dict[str, _HeldTask] = {}
        self.closing = False
        self._providers = providers
        self._store = store
        self._outbox = outbox
        self._on_release = on_release
        self._read_image = read_image
        self._worker = worker
        self._limiter = Limiter(store)
        self._tallies: defaultdict[ModelKey, _RetryCounts] = defaultdict(_RetryCounts)
        self._reached: set[str] = set()
        self._spent: OrderedDict[str, None] = OrderedDict()

    def work(self, task: Task) -> CallResult | None:
        """Make a task's call, send its answer or failure to the log, and return that result.

        A task that was withdrawn, or that has been seen before, returns `None`.
        """
        held = _HeldTask(task, attempts=task.attempts)
        if task.id in self._spent or self.held.setdefault(task.id, held) is not held:
            return None  # the same message twice
        try:
            result = self._call(held)
        except WithdrawnError:
            self._release(task.id, returned=True)
            return None
        except BaseException as error:  # our own fault, or a task that was killed from Flower
            cause = f"the call ended with {type(error).__name__}"
            lost = CallError("retry", "aborted", cause, maybe_billed=held.state == "calling")
            result = self._failure_result(held, lost)
        result = replace(
            result, task_id=task.id, worker=self._worker.name if self._worker else None
        )
        self._outbox.send(task.study, result, lambda: self._release(task.id, returned=False))
        held.state = "sent"
        return result

    @property
    def busy(self) -> bool:
        """Whether any task has yet to get its result."""
        return any(held.state != "sent" for held in self.held.copy().values())

    def activity(self) -> dict[ModelKey, Activity]:
        """Return counts of the calls waiting, under way and not yet logged, by run and model."""
        for key in list(self._tallies)[:-_MODELS_REMEMBERED]:
            del self._tallies[key]
        now = time.monotonic()
        models: defaultdict[ModelKey, Activity] = defaultdict(Activity)
        for key, tally in self._tallies.copy().items():
            models[key] = tally.activity(now)
        for held in self.held.copy().values():
            activity = models[held.task.run_id, held.task.name]
            activity.waiting += held.state == "waiting"
            activity.calling += held.state == "calling"
            activity.resting += held.state == "resting"
            activity.unlogged += held.state == "sent"
        return models

    def _release(self, task_id: str, *, returned: bool) -> None:
        """Let go of a task, and remember its id so that a repeated message is ignored."""
        self._on_release(task_id, returned)
        self._spent[task_id] = None
        if len(self._spent) > _TASKS_REMEMBERED:
            self._spent.popitem(last=False)
        del self.held[task_id]

    def _call(self, held: _HeldTask) -> CallResult:
        """Make a task's call, with retries, and return its answer or its failure."""
        task, call = held.task, held.task.call
        try:
            with self._providers.first_writes.in_turn(call):
                response, latency_s = self._attempt_until_answered(held)
        except CallError as error:
            return self._failure_result(held, error)
        return CallResult(
            call.log, record_of(call, response, task.run_id, latency_s, held.attempts)
        )

    def _attempt_until_answered(self, held: _HeldTask) -> tuple[ModelResponse, float]:
        """Return a task's response and latency, or raise the `CallError` that ends its retries."""
        retries, size = Retries(probe=held.task.probe), estimate_tokens(held.task.call)
        while True:
            try:
                return self._attempt(held, size)
            except CallError as error:
                if not retries.allows_another(error) or self._should_hand_over(held.task):
                    raise
                self._back_off(held, retries.wait_s(error))

    def _should_hand_over(self, task: Task) -> bool:
        """Return whether to leave a task to the other workers, since this one alone gets nowhere.

        Its retries would otherwise slow them all, as each 429 pauses the pool that they share.
        """
        if not self._worker or self._tallies[task.run_id, task.name].errors < _HAND_OVER_AT:
            return False
        calling = self.activity()[task.run_id, task.name].calling
        return calling <= 1 and self._worker.has_better_peer(task)  # the one has just failed

    def _failure_result(self, held: _HeldTask, error: CallError) -> CallResult:
        """Return the failure to log for a task's last error, with what becomes of its cell."""
        task, provider = held.task, held.task.call.model.provider
        outcome = outcome_of(error, task.failures, reached=provider in self._reached)
        tally = self._tallies[task.run_id, task.name]
        if error.cause == "refused_option" and tally.has_answered:
            outcome = "failed"  # other cells' answers show that the model can go on
        failure = failure_of(task.call, error, outcome, task.run_id, held.attempts, task.id)
        if self._worker:
            failure = self._worker.judge(task, failure)
        if failure.outcome == "model_stopped":
            tally.stopped_until = time.monotonic() + _BINDS_FOR_S
        return CallResult(task.call.log, failure=failure)

    def _attempt(self, held: _HeldTask, size: int) -> tuple[ModelResponse, float]:
        """Wait for the rate limits, call the model once, and return its response and latency."""
        task, model = held.task, held.task.call.model
        held.state = "waiting"
        self._note_wait(task, None)
        complete = self._client(model)  # before the claim, as the first one imports an SDK
        request = task.call.as_sent(partial(self._read_image, task))
        charge = self._limiter.wait_turn(task, size, partial(self._note_wait, task))
        held.state = "calling"
        held.attempts += 1
        started = time.monotonic()
        try:
            response = complete(request)
        except CallError as error:
            self._limiter.failed(task, charge, error)
            self._tallies[task.run_id, task.name].note_error(error)
            raise
        latency_s = round(time.monotonic() - started, 4)
        self._reached.add(model.provider)
        tally = self._tallies[task.run_id, task.name]
        tally.limits, tally.has_answered, tally.errors = response.limits, True, 0
        if self._worker:
            self._worker.answered(task, started)
        self._limiter.answered(task, size, charge, response, started)
        if not task.trusts_server and (cut := cut_prompt_error(task.call, response.usage)):
            raise cut
        return response, latency_s

    def _client(self, model: ModelSpec) -> Complete:
        """Return the function that calls a model, or raise a `CallError` that stops the model."""
        try:
            return self._providers.client(model)
        except InputError as error:
            raise CallError("stop_model", "not_set_up", str(error)) from None
        except Exception as error:
            raise CallError("stop_model", "client_fault", client_fault(model, error)) from None

    def _note_wait(self, task: Task, wait: Wait | None) -> None:
        """Note which limit a task waits for. Raise `WithdrawnError` if it may no longer call."""
        tally = self._tallies[task.run_id, task.name]
        is_stopped = time.monotonic() < tally.stopped_until
        if self.closing or is_stopped or (self._worker and not self._worker.may_call(task)):
            raise WithdrawnError
        if wait:
            tally.binds, tally.at = wait.binds, time.monotonic()

    def _back_off(self, held: _HeldTask, seconds: float) -> None:
        """Sleep between a task's attempts, and stop early if it is withdrawn or we are closing."""
        held.state = "resting"
        self._tallies[held.task.run_id, held.task.name].retries += 1
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and not self.closing:
            self._store.check(held.task)
            time.sleep(min(left, POLL_S))


def failure_of(
    call: Call,
    error: CallError,
    outcome: Outcome,
    run_id: str,
    attempts: int = 1,
    task_id: str | None = None,
) -> Failure:
    """Return the line of `failures.jsonl` for a call that brought no answer."""
    failure = Failure(
        failure_id=token_hex(8),
        response_id=call.id,
        cell_id=call.cell_id,
        log=call.log,
        vignette_id=call.labels.vignette_id,
        model=call.model.model,
        outcome=outcome,
        cause=error.cause,
        message=str(error).encode(errors="replace").decode(),
        fix=error.fix,
        status=error.status,
        maybe_billed=error.maybe_billed,
        reply=error.reply,
        attempts=attempts,
        run_id=run_id,
        ticket=task_id,
        run_at=datetime.now(UTC),
    )
    return hide_echoes(failure, hide_call(call)[1])


def record_of(
    call: Call,
    response: ModelResponse,
    run_id: str,
    latency_s: float | None = None,
    attempts: int = 1,
    batch_id: str | None = None,
) -> ResponseRecord:
    """Return the line of the log for an answered call, with secrets hidden and a checksum."""
    call, tokens = hide_call(call)
    model = call.model
    origin: Origin = "batch" if batch_id else "live"
    if response.simulated:
        origin = "simulated"
    record = ResponseRecord(
        response_id=call.id,
        **asdict(call.labels),
        model=model.model,
        system=call.system,
        prompt=call.prompt,
        prompt_sha256=text_sha256(call.prompt),
        response=response.text,
        tool_calls=response.tool_calls,
        reasoning=response.reasoning,
        reasoning_blocks=response.reasoning_blocks,
        stop_reason=response.stop_reason,
        raw_stop_reason=response.raw_stop_reason,
        usage=response.usage,
        api=model.resolved_api,
        max_tokens=model.max_tokens,
        options=model.options,
        schema=call.schema,
        origin=origin,
        model_version=response.model_version,
        host=response.host,
        service_tier=response.service_tier,
        request_id=response.request_id,
        reply_id=response.reply_id,
        stand_in=response.stand_in,
        batch_id=batch_id,
        run_id=run_id,
        run_at=datetime.now(UTC),
        latency_s=latency_s,
        billed_usd=response.billed_usd,
        charges=response.charges,
        attempts=attempts,
        extra=response.extra,
    )
    return with_checksum(hide_echoes(record, tokens))
