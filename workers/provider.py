"""A provider worker: it calls models on greenlets, and sends the answers to their writers."""

import gc
import logging
import os
import socket
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from math import inf
from secrets import token_hex
from threading import Event, Lock, Thread
from typing import Any

from gevent import get_hub, joinall, spawn
from gevent.threadpool import ThreadPool
from msgspec import Struct
from msgspec.structs import replace
from redis import RedisError

from panoptes.core.errors import EXIT_INCOMPLETE
from panoptes.core.records import Failure
from panoptes.dispatch.celery import broker
from panoptes.dispatch.celery.broker import (
    CALL_TASK,
    Heartbeat,
    Uploader,
    connect,
    redacted_url,
    write_message,
)
from panoptes.dispatch.celery.stores import RedisStore, WorkerImages
from panoptes.dispatch.executor import Executor
from panoptes.dispatch.outbox import SPOOL_AFTER_S, Outbox
from panoptes.dispatch.retries import FAILING_AT, MAX_IF_BILLED
from panoptes.dispatch.tasks import Activity, Destination, ModelKey, ModelProblem, ResultBatch, Task
from panoptes.dispatch.tuning import room_for_connections
from panoptes.providers.client import Providers
from workers.app import (
    add_task,
    consume,
    leave,
    make_app,
    mark_healthy,
    stop_requests,
    watch_lifeline,
)
from workers.celery_internals import (
    announce_revoked,
    flush_events,
    reserved_task_ids,
    set_queues,
    stop_consuming,
)

log = logging.getLogger("panoptes")

_RETURNS_REPEATED_S = 5.0  # in case a run misses some heartbeats
_HUNG_AFTER_LEASES = 12  # with its event loop stuck for so long, a worker lets its leases lapse
_FIRST_BREAK_S, _LONGEST_BREAK_S = 5.0, 60.0
_OF_THE_PROMPT = ("too_long", "bad_generation")  # causes that no other worker could mend


class _ModelHistory(Struct):
    """How this worker's calls to one model have gone."""

    has_answered: bool = False
    doubted_at: float | None = None  # its first failure that no later call has made good
    failed: set[str] = set()  # the calls that have failed since its last answer
    mended_before: int = 0  # how many of its failures the others had mended before those
    break_s: float = _FIRST_BREAK_S
    is_at_fault: bool = False  # another worker has had an answer to one of those calls


class _Break(Struct):
    """A time for which the worker takes no task for a provider. One trial call follows it."""

    model: ModelKey
    problem: ModelProblem  # `stopped` if the provider refuses the worker outright
    until: float
    trial: str | None = None


class WorkerHealth:
    """Decides which providers a worker serves, by telling its own faults from the model's.

    A worker with a wrong address, a broken proxy or an old SDK sees the same errors as one whose
    model is down. So its failure counts only once no other worker might do better. Until then the
    cell is tried again at no cost to it, and a worker that keeps failing leaves the tasks to the
    others. It is named once one of them has had an answer to a call that it failed.

    `read_peers` returns the other workers' heartbeats.
    """

    def __init__(self, name: str, read_peers: Callable[[], list[Heartbeat]]) -> None:
        self.name = name
        self.mended: Counter[str] = Counter()  # answers to calls that others failed, by worker
        self._read_peers = read_peers
        self._histories: defaultdict[ModelKey, _ModelHistory] = defaultdict(_ModelHistory)
        self._breaks: dict[str, _Break] = {}  # by provider

    @property
    def failing(self) -> frozenset[ModelKey]:
        """The models for which this worker's last few calls have all failed."""
        histories = self._histories.copy().items()
        return frozenset(key for key, history in histories if len(history.failed) >= FAILING_AT)

    @property
    def troubles(self) -> dict[str, ModelProblem]:
        """Why the worker has stopped serving each provider, where the fault is its own."""
        histories = self._histories.copy()
        return {
            provider: each.problem
            for provider, each in self._breaks.copy().items()
            if each.problem.stopped or histories.get(each.model, _ModelHistory()).is_at_fault
        }

    def wants_tasks(self, provider: str) -> bool:
        """Return whether the worker should read a provider's queue, or is on a break from it."""
        break_ = self._breaks.get(provider)
        return break_ is None or time.monotonic() >= break_.until

    def may_call(self, task: Task) -> bool:
        """Return whether a task may be called: always, or after a break as its one trial call."""
        provider = task.call.model.provider
        if (break_ := self._breaks.get(provider)) is None:
            return True
        if self.wants_tasks(provider):
            break_.trial, break_.until = task.id, time.monotonic() + _LONGEST_BREAK_S
        return break_.trial == task.id

    def answered(self, task: Task, sent_at: float) -> None:
        """Note an answer, which clears the model's failures and may end a break."""
        model, provider = (task.run_id, task.name), task.call.model.provider
        self.mended.update(worker for worker in task.failed_on if worker != self.name)
        doubted_at = self._histories[model].doubted_at
        is_older = doubted_at is not None and sent_at < doubted_at  # so it says nothing of now
        self._histories[model] = _ModelHistory(True, doubted_at if is_older else None)
        self._end_trial(task)
        break_ = self._breaks.get(provider)
        if break_ and break_.model == model and not break_.problem.stopped:
            self._breaks.pop(provider, None)

    def has_better_peer(self, task: Task) -> bool:
        """Return whether another worker, which has not failed this task, can reach its model."""
        peers = self._read_peers()
        healthy = _healthy_peers(peers, task.call.model.provider, (task.run_id, task.name))
        return any(
            not peer.activity.get(task.run_id, {}).get(task.name, Activity()).failing
            for peer in peers
            if peer.name in healthy - task.failed_on
        )

    def judge(self, task: Task, failure: Failure) -> Failure:
        """Return a failure unchanged, or marked for a retry if this worker may be its cause.

        After several failures, the worker takes a break from the provider.
        """
        model, provider = (task.run_id, task.name), task.call.model.provider
        own = replace(failure, outcome="again", worker=self.name)
        problem = ModelProblem(task.name, failure.cause, 0, failure.message, failure.fix)
        if failure.outcome == "provider_stopped":
            until = time.monotonic() + _LONGEST_BREAK_S
            self._breaks[provider] = _Break(model, replace(problem, stopped=True), until)
            return own
        peers = self._read_peers()
        history = self._histories[model]
        is_confirmed = task.failed_on and history.has_answered and history.doubted_at is None
        if is_confirmed or failure.cause in _OF_THE_PROMPT:
            self._end_trial(task)
            return failure
        self._note_failure(history, task, peers)
        healthy = _healthy_peers(peers, provider, model)
        if len(history.failed) >= FAILING_AT and (healthy or history.is_at_fault):
            self._take_break(task, history, problem)
        else:
            self._end_trial(task)
        is_too_dear = failure.maybe_billed and task.failures >= MAX_IF_BILLED
        may_do_better = history.is_at_fault or healthy.difference(task.failed_on)
        return own if may_do_better and not is_too_dear else failure

    def review(self) -> None:
        """Decide, for each provider that this worker has paused, whether the fault is its own.

        It is if other workers got answers to calls that it failed. If they fail too, the pause
        ends.
        """
        for provider, break_ in self._breaks.copy().items():
            if break_.problem.stopped or self._histories[break_.model].is_at_fault:
                continue
            peers, history = self._read_peers(), self._histories[break_.model]
            if history.failed and self._failures_answered_by(peers) > history.mended_before:
                history.is_at_fault = True
            elif not _healthy_peers(peers, provider, break_.model):
                self._breaks.pop(provider, None)  # they fail too, so the scheduler must hear of it

    def reset(self, runs: Collection[str]) -> None:
        """End every break, and forget the models of all runs but these."""
        self._breaks.clear()
        for model in [model for model in self._histories.copy() if model[0] not in runs]:
            self._histories.pop(model, None)

    def _note_failure(self, history: _ModelHistory, task: Task, peers: list[Heartbeat]) -> None:
        """Add a failed call to this worker's history with its model."""
        if not history.failed:
            history.mended_before = self._failures_answered_by(peers)
        if history.doubted_at is None:
            history.doubted_at = time.monotonic()
        history.failed.add(task.call.id)

    def _take_break(self, task: Task, history: _ModelHistory, problem: ModelProblem) -> None:
        """Stop taking a provider's tasks for a while, and for twice as long next time."""
        provider = task.call.model.provider
        if (break_ := self._breaks.get(provider)) is None or break_.trial == task.id:
            until = time.monotonic() + history.break_s
            self._breaks[provider] = _Break((task.run_id, task.name), problem, until)
            history.break_s = min(2 * history.break_s, _LONGEST_BREAK_S)

    def _end_trial(self, task: Task) -> None:
        """Go back to work after a trial call that showed no fault of this worker's."""
        provider = task.call.model.provider
        if (break_ := self._breaks.get(provider)) and break_.trial == task.id:
            self._breaks.pop(provider, None)

    def _failures_answered_by(self, peers: list[Heartbeat]) -> int:
        """Return how many of this worker's failed calls succeeded on other workers."""
        return sum(peer.mended.get(self.name, 0) for peer in peers)


def _healthy_peers(peers: list[Heartbeat], provider: str, model: ModelKey) -> set[str]:
    """Return the names of the other workers that serve a model, and are not failing at it."""
    return {
        peer.name
        for peer in peers
        if peer.slots and provider in peer.providers
        if provider not in peer.troubles and model not in peer.failing
    }


class ResultSender:
    """Carries a worker's batches of results to the writers that may take them."""

    def __init__(self, url: str, worker: str) -> None:
        self.live_runs: frozenset[str] = frozenset()
        self._worker = worker
        self._redis = connect(url)
        self._uploader = Uploader(url, self._redis.ping)
        self._writers: dict[str, frozenset[str]] = {}
        self._read_at = -inf

    def route(self, to: Destination) -> str | None:
        """Return the key of a study whose writer is alive and may take a batch, if there is one.

        A run under way gets its own results. Those of an ended run may follow a moved study.
        """
        with suppress(RedisError):
            if to.runs <= self.live_runs and to.study not in to.logged_by:
                return to.study if self._redis.exists(broker.writer_key(to.study)) else None
            if time.monotonic() > self._read_at + broker.HEARTBEAT_S:
                self._writers, self._read_at = broker.read_writers(self._redis), time.monotonic()
            studies = [study for study, runs in self._writers.items() if to.includes(study, runs)]
            return to.study if to.study in studies else min(studies, default=None)
        return None

    def post(self, batch: ResultBatch, study: str, is_resend: bool) -> bool:
        """Queue a batch for a study's writer, and return whether it went."""
        queue = broker.write_queue(study)
        with suppress(RedisError):
            if not (is_resend and self._redis.llen(queue)):  # copies would slow a slow writer
                message = write_message(batch, self._worker)
                return bool(self._uploader.send(lambda redis: redis.lpush(queue, message)))
        return False


class ProviderWorker:
    """One worker process, which takes some providers' tasks from Redis and makes the calls."""

    def __init__(
        self, url: str, providers: list[str], concurrency: int, env: Mapping[str, str]
    ) -> None:
        self._url = url
        self._providers = providers
        self._concurrency = max(1, min(concurrency, room_for_connections() // len(providers)))
        if self._concurrency < concurrency:
            log.warning("the limit on open files allows only %d calls at once", self._concurrency)
        self._name = f"{'+'.join(providers)}-{os.getpid()}-{token_hex(2)}@{socket.gethostname()}"
        self._redis = connect(url)
        self._clients = Providers(env)
        self._store = RedisStore(self._redis, self._name)
        self._courier = ResultSender(url, self._name)
        self._outbox = Outbox(self._courier.post, self._courier.route)
        self._spooled: frozenset[Destination] = frozenset()
        self._health = WorkerHealth(self._name, self._read_peers)
        self._peers: list[Heartbeat] = []
        self._peers_read_at, self._reading_peers = -inf, Lock()
        images = WorkerImages(self._redis)
        self._executor = Executor(
            self._clients, self._store, self._outbox, self._on_release, images.read, self._health
        )
        self._returned: deque[tuple[float, str]] = deque()
        self._reserved: list[str] = []
        self._served = providers  # those whose queues it reads now
        self._announced: set[str] = set()  # the providers that its log says it is not serving
        self._ticked_at = time.monotonic()
        self._is_leaving = False

    def serve(self, *, events: bool, lifeline: bool) -> None:
        """Take and run tasks until told to stop, finish the calls in flight, and exit."""
        stop, hurry = stop_requests()
        if lifeline:
            watch_lifeline(stop)
        for provider in self._providers:
            self._clients.warm_up(provider)
        # Celery's control channel dies with its connection, loudly, and is then started anew.
        get_hub().NOT_ERROR += (RedisError,)
        app = make_app(self._url)
        app.conf.broker_transport_options["slots"] = self._concurrency
        add_task(app, CALL_TASK, Task, self._executor.work)
        queues = list(map(broker.call_queue, self._providers))
        celery = consume(
            app,
            self._name,
            queues,
            pool="gevent",
            concurrency=self._concurrency,
            task_events=events,
        )
        gc.freeze()  # what is loaded by now lives for ever, and need not be scanned
        self._spooled = frozenset(self._outbox.adopt_spool())  # for the first heartbeat
        # On a thread of the system's own: a busy or starved event loop is not a dead worker.
        heartbeats = ThreadPool(1).spawn(self._send_heartbeats)
        for duty in (
            self._keep_house,
            self._take_confirmations,
            partial(_keep_flushing_events, celery),
        ):
            Thread(target=duty, daemon=True).start()
        log.info("serving %s from %s", ", ".join(self._providers), redacted_url(self._url))
        while celery.thread.is_alive() and not stop.wait(0.1):
            self._update_queues(celery)
        self._finish(hurry)
        self._reserved, self._is_leaving = [], True
        joinall([heartbeats, spawn(flush_events, celery)], 2)  # no longer: Redis may be gone
        if hurry.is_set():
            leave(EXIT_INCOMPLETE)
        leave(0 if stop.is_set() else 1)

    def _finish(self, hurry: Event) -> None:
        """Begin no call, and see the answers to those under way into a log or the spool."""
        self._executor.closing = True
        stop_consuming()
        if self._executor.busy:
            log.info("stopping once the calls in flight have ended")
        while self._executor.busy and not hurry.wait(0.05):
            pass
        self._outbox.close(0 if hurry.is_set() else SPOOL_AFTER_S)

    def _update_queues(self, celery: Any) -> None:
        """Read only the queues of the providers that it serves now, and log any change."""
        served = list(filter(self._health.wants_tasks, self._providers))
        if served != self._served:
            self._served = served
            set_queues(celery, map(broker.call_queue, served))
        troubles = self._health.troubles
        for provider in troubles.keys() - self._announced:
            trouble = troubles[provider]
            log.error("not serving %s: %s. %s", provider, trouble.message, trouble.fix or "")
        for provider in self._announced - troubles.keys():
            log.info("trying %s again", provider)
        self._announced = set(troubles)

    def _read_peers(self) -> list[Heartbeat]:
        """Return the other workers' heartbeats, which are read again only when they may be new."""
        with self._reading_peers:
            if time.monotonic() > self._peers_read_at + broker.HEARTBEAT_S / 2:
                with suppress(RedisError):
                    heartbeats = broker.read_heartbeats(self._redis)
                    self._peers = [each for each in heartbeats if each.name != self._name]
                self._peers_read_at = time.monotonic()
        return self._peers

    def _on_release(self, task_id: str, returned: bool) -> None:
        """Note a task that was given up with no result, for the next heartbeats and for Flower."""
        if returned:
            self._returned.append((time.monotonic(), task_id))
            announce_revoked(task_id)

    def _take_confirmations(self) -> None:
        """Pass the writers' confirmations of logged batches to the outbox, for ever."""
        while True:
            try:
                if popped := self._redis.blpop([broker.confirmations_key(self._name)], 1):
                    self._outbox.confirm(os.fsdecode(popped[1]))
            except RedisError:
                time.sleep(broker.HEARTBEAT_S)

    def _keep_house(self) -> None:
        """Twice a second, renew slots, review breaks and pick up spooled results."""
        while True:
            self._ticked_at = now = time.monotonic()
            self._reserved = [] if self._executor.closing else reserved_task_ids()
            while self._returned and now - self._returned[0][0] > _RETURNS_REPEATED_S:
                self._returned.popleft()
            with suppress(RedisError, OSError):
                self._store.renew_slots()
                self._health.review()
                if not self._executor.closing:
                    self._spooled = frozenset(self._outbox.adopt_spool())
            time.sleep(broker.HEARTBEAT_S)

    def _send_heartbeats(self) -> None:
        """Post a heartbeat twice a second until the worker leaves, unless it is hung."""
        redis, known = connect(self._url), set[str]()
        while True:
            is_last = self._is_leaving
            if time.monotonic() - self._ticked_at < _HUNG_AFTER_LEASES * broker.LEASE_S:
                with suppress(RedisError, OSError):
                    rounds = {run.run_id: run.round for run in broker.read_runs(redis)}
                    self._courier.live_runs = frozenset(rounds)
                    if not known.issuperset(rounds):  # a new run may follow a top-up of credit
                        known.update(rounds)
                        self._health.reset(rounds)
                    broker.write_heartbeat(redis, self._heartbeat(rounds, has_left=is_last))
                    mark_healthy()
            if is_last:
                return
            until = time.monotonic() + broker.HEARTBEAT_S
            while time.monotonic() < until and not self._is_leaving:
                time.sleep(0.1)

    def _heartbeat(self, rounds: dict[str, int], *, has_left: bool) -> Heartbeat:
        """Return the worker's heartbeat: its slots, the tasks that it holds and its troubles.

        This runs beside the greenlets, so it reads only copies of what they change.
        """
        activity: defaultdict[str, dict[str, Activity]] = defaultdict(dict)
        for (run_id, name), now in self._executor.activity().items():
            activity[run_id][name] = now
        return Heartbeat(
            name=self._name,
            providers=frozenset(self._providers),
            slots=0 if self._executor.closing else self._concurrency,
            held=list({*self._executor.held.copy(), *self._reserved}),
            returned=[task_id for _, task_id in self._returned.copy()],
            activity=activity,
            rounds=rounds,
            troubles=self._health.troubles,
            failing=self._health.failing,
            mended=dict(self._health.mended),
            spooled=self._spooled,
            warning=self._outbox.warning,
            has_left=has_left,
        )


def _keep_flushing_events(celery: Any) -> None:
    """Send the worker's buffered task events to Flower twice a second, for ever."""
    while True:
        time.sleep(broker.HEARTBEAT_S)
        flush_events(celery)
