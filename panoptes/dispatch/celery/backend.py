"""The Celery backend: publishing tasks, and following them through the workers' heartbeats."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from secrets import token_hex

from msgspec.structs import replace
from redis import RedisError, ResponseError

from panoptes import __version__
from panoptes.core.records import Failure
from panoptes.dispatch.celery import broker
from panoptes.dispatch.celery.broker import Heartbeat, RunInfo
from panoptes.dispatch.celery.leases import Leases
from panoptes.dispatch.celery.stores import SharedImages, TaskStore
from panoptes.dispatch.retries import FAILING_AT
from panoptes.dispatch.tasks import (
    Activity,
    BackendStatus,
    CallResult,
    Demand,
    Fate,
    ModelProblem,
    ResultBatch,
    Task,
    divide,
    divide_slots,
)

_LOOK_EVERY_S = 0.2
MAX_QUEUED_BYTES = 2_000_000  # in one provider's queue, so that long prompts do not fill Redis
_UPLOAD_BYTES = 128_000  # in one command, so that calls begin while a slow link carries the rest
_IMAGES_TO_QUEUE = 32  # how many times those bytes the images of its unfinished tasks may have
_STARTING_S = 15.0  # a process that this run has started is not missing for so long
_MISSING_S = 2.0
_VERDICT_S = 4 * broker.HEARTBEAT_S  # for the workers to agree that one of them is at fault
_WORKERS_KEEP = "Until then the workers keep what was paid for, in their spools or else in memory."


class FleetBackend:
    """The backend that has a fleet's workers make the calls.

    Args:
        where: The broker's address, without its password.
        supervise: Keeps this machine's share of the fleet alive.
        private: Whether the run started the workers itself.
        after_crash: Wait until every living worker has had the time to name earlier tasks.
        earlier_runs: The ids of the other runs that were made with the study's logs.
        owner: How the study's lock names this run.
    """

    is_batch = False

    def __init__(
        self,
        store: TaskStore,
        study: str,
        run_id: str,
        where: str,
        *,
        read_image: Callable[[str], bytes],
        supervise: Callable[[], None],
        private: bool,
        after_crash: bool,
        earlier_runs: frozenset[str],
        owner: str = "",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store, self._study, self._run_id, self._where = store, study, run_id, where
        self._supervise, self._private, self._clock = supervise, private, clock
        self._earlier_runs, self._owner = earlier_runs, owner
        self._ended_runs = earlier_runs  # in a copy, one of them may still be under way
        self._leases = Leases(run_id, broker.LEASE_S, after_crash=after_crash)
        self._images = SharedImages(store, read_image)
        self._unsent: defaultdict[str, deque[Task]] = defaultdict(deque)  # by provider
        self._max_queued = float(MAX_QUEUED_BYTES)
        self._refusal: RedisError | None = None  # of the last tasks that were published
        self._done: list[str] = []
        self._ended: dict[str, Fate] = {}
        self._slots: dict[frozenset[str], int] = {}
        self._activity: dict[tuple[str, str], Activity] = {}  # by worker and model, dead ones too
        self._missing_since: dict[str, float] = {}
        self._excused: Counter[str] = Counter()  # failures that did not count, by worker
        self._named: set[str] = set()  # the workers whose trouble has been reported
        self._last = BackendStatus()
        self._looked_at = clock() - 1
        self._heard_at = clock()

    @property
    def earlier_tasks_are_over(self) -> bool:
        """Whether it is known that no worker still holds a task of an earlier run."""
        return self._leases.is_ready and not self._leases.elsewhere(self._ended_runs)

    def submit(self, tasks: list[Task]) -> None:
        """Publish tasks to the workers' queues. Those that do not fit yet wait for a later call."""
        for task in tasks:
            self._unsent[task.call.model.provider].append(task)
            self._excused.update(task.failed_on)
        look_at, providers = self._clock() + _LOOK_EVERY_S, list(self._unsent)
        while providers and self._clock() < look_at:
            providers = [provider for provider in providers if self._publish(provider)]

    def withdraw(self, task_ids: list[str]) -> None:
        """Drop these tasks if they are unsent, and otherwise revoke them at the next poll."""
        withdrawn = set(task_ids)
        for provider, unsent in self._unsent.items():
            self._ended |= {task.id: "unused" for task in unsent if task.id in withdrawn}
            self._unsent[provider] = deque(task for task in unsent if task.id not in withdrawn)
        self._leases.withdraw(task_ids)
        self._looked_at = min(self._looked_at, self._clock() - _LOOK_EVERY_S)

    def forget(self, task_ids: list[str]) -> None:
        """Stop tracking tasks that the scheduler has finished with, and free their images."""
        self._leases.drop(task_ids)
        self._images.release(task_ids)
        self._done += task_ids
        if done := set(task_ids):  # a late answer can finish a task that was never sent
            for provider, unsent in self._unsent.items():
                self._unsent[provider] = deque(task for task in unsent if task.id not in done)

    def record(self, failure: Failure) -> None:
        """Send the study's writer a failure that the scheduler has decided on."""
        batch = ResultBatch(token_hex(8), self._study, [CallResult(failure.log, failure=failure)])
        with suppress(RedisError):  # the summary still names it, and nothing was bought
            self._store.send_to_writer(broker.write_message(batch, None))

    def status(self, demands: Mapping[str, Demand]) -> BackendStatus:
        """Return the fleet's slots, activity, ended tasks and trouble, reading Redis if due."""
        if self._clock() - self._looked_at >= _LOOK_EVERY_S:
            self._looked_at = self._clock()
            self._supervise()
            try:
                self._last = self._run_round(demands)
            except RedisError as error:
                self._lose_touch()
                notices = self._overdue({self._no_broker_notice(error): _MISSING_S})
                self._last = replace(
                    self._last,
                    notices=notices,
                    causes=notices,
                    waiting_for="the broker",
                    in_touch=False,
                )
        ended, self._ended = self._ended, {}
        return replace(self._last, slots=divide_slots(self._slots, demands), ended=ended)

    def late_notices(self) -> list[str]:
        """Return a message for each worker that kept failing and reports its own fault.

        It waits briefly for those reports, since a short run would otherwise end too soon to hear
        of them.
        """
        suspects = {name for name, count in self._excused.items() if count >= FAILING_AT}
        notices: list[str] = []
        deadline = self._clock() + _VERDICT_S
        with suppress(RedisError):
            while (unnamed := suspects - self._named) and self._clock() < deadline:
                time.sleep(_LOOK_EVERY_S)
                heartbeats = [each for each in self._store.heartbeats() if each.name in unnamed]
                found = self._out_of_service(heartbeats, self._unsent)
                notices += [f"{text}: {why.message}" for text, why in found]
        return notices

    def _publish(self, provider: str) -> bool:
        """Publish some of a provider's unsent tasks, and return whether any went."""
        if not ((unsent := self._unsent[provider]) and self._slots):
            return False
        queued = self._leases.queued_bytes(provider)
        upload_to = queued + self._images.bytes + _UPLOAD_BYTES
        messages: list[tuple[str, bytes]] = []
        while unsent and (queued < self._max_queued or not queued):
            if queued + self._images.bytes >= upload_to:
                break
            if not self._images.admit(unsent[0], _IMAGES_TO_QUEUE * self._max_queued):
                break
            task = unsent.popleft()
            messages.append((task.id, broker.call_message(task)))
            self._leases.add(task.id, provider, len(messages[-1][1]))
            queued += len(messages[-1][1])
        try:
            self._images.share()
            if not messages or self._store.publish(provider, messages):
                if messages:
                    self._refusal = None
                return bool(messages)
        except ResponseError as error:  # such as out of memory: Redis has queued none of them
            self._refusal, self._max_queued = error, self._max_queued / 2
        except RedisError:  # they may have arrived, so they are never sent again
            messages = []
        self._leases.drop(task_id for task_id, _ in messages)
        self._ended |= {task_id: "unused" for task_id, _ in messages}
        self._lose_touch()
        return False

    def _lose_touch(self) -> None:
        """After a Redis error, stop accepting tasks, reset timeouts and give back unsent tasks."""
        self._slots = {}
        self._leases.restart_clock()
        self._ended |= {task.id: "unused" for unsent in self._unsent.values() for task in unsent}
        self._unsent = defaultdict(deque)

    def _run_round(self, demands: Mapping[str, Demand]) -> BackendStatus:
        """Read the heartbeats, renew this run's tasks in Redis, and return the fleet's status."""
        leases, wanted = self._leases, Counter[str]()
        for demand in demands.values():
            wanted[demand.provider] += demand.slots
        heartbeats = self._store.heartbeats()
        leases.begin_round(heartbeats, self._clock() - self._heard_at)
        self._heard_at = self._clock()
        run = RunInfo(self._study, self._run_id, leases.round, dict(+wanted), self._owner)
        found = self._store.announce(run, leases.admitted(), self._done)
        self._done = []
        self._images.share()
        if found.writer is None or found.has_forgotten:
            leases.restart_clock()
        self._revoke_missing()
        self._ended |= leases.settled(writer_is_idle=found.writer_is_idle)
        self._ended_runs = self._earlier_runs - {other.run_id for other in found.runs}
        spooling = [each for each in heartbeats if self._has_earlier_answers(each)]
        ready = found.writer is not None and leases.is_ready and not spooling
        self._slots = _our_slots(heartbeats, run, found.runs) if ready else {}
        self._max_queued = min(1.1 * self._max_queued + 1000, MAX_QUEUED_BYTES)
        silent = leases.silent()
        heard = [each for each in heartbeats if each.name not in silent]
        causes = self._trouble_notices(heard, run, has_writer=found.writer is not None)
        causes += [_silence_notice(name) for name, has_tasks in silent.items() if has_tasks]
        out_of_service = self._out_of_service(heard, run.demands)
        return BackendStatus(
            activity=self._sum_activity(heard),
            elsewhere=leases.elsewhere(self._ended_runs),
            stopped=self._unservable(heartbeats, demands),
            notices=(*causes, *(f"{text}: {why.message}" for text, why in out_of_service)),
            causes=(*causes, *(f"{text} ({why.cause})" for text, why in out_of_service)),
            waiting_for=self._waiting_for(spooling, has_writer=found.writer is not None),
            in_touch=found.writer is not None and self._refusal is None,
            trouble=f"{found.writer} {_WORKERS_KEEP}" if found.writer else None,
        )

    def _waiting_for(self, spooling: list[Heartbeat], *, has_writer: bool) -> str | None:
        """Return in words what must happen before tasks can be published, if anything."""
        if not has_writer:
            return "the study's writer"
        if spooling:
            return f"worker {spooling[0].name} to deliver an earlier run's answers"
        return None if self._leases.is_ready else "the workers to name an earlier run's calls"

    def _has_earlier_answers(self, worker: Heartbeat) -> bool:
        """Return whether a worker is about to deliver an earlier run's answers from its spool."""
        return bool(worker.slots) and any(
            to.includes(self._study, self._ended_runs) for to in worker.spooled
        )

    def _revoke_missing(self) -> None:
        """Revoke the tasks that are withdrawn, or are in no queue and no worker's heartbeat."""
        unread = self._leases.unread()
        queued = self._store.queued(set(unread.values())) if unread else set()
        if missing := self._leases.to_revoke(queued):
            self._ended |= self._leases.revoked(self._store.revoke(missing))

    def _sum_activity(self, heartbeats: list[Heartbeat]) -> dict[str, Activity]:
        """Return each model's activity summed over the workers, including dead ones' retries."""
        for key, last in self._activity.items():  # all that holds of a worker that has gone
            self._activity[key] = Activity(
                retries=last.retries, refused=last.refused, limits=last.limits
            )
        for heartbeat in heartbeats:
            for name, activity in heartbeat.activity.get(self._run_id, {}).items():
                self._activity[heartbeat.name, name] = activity
        models: defaultdict[str, Activity] = defaultdict(Activity)
        for (_, name), part in self._activity.items():
            models[name] += part
        return models

    def _unservable(
        self, heartbeats: list[Heartbeat], demands: Mapping[str, Demand]
    ) -> tuple[ModelProblem, ...]:
        """Return a problem for each model whose provider has refused all of its workers."""
        problems = []
        for name, demand in demands.items():
            workers = [each for each in heartbeats if demand.provider in each.providers]
            refusals = [
                replace(trouble, name=name, message=f"{trouble.message} (on worker {each.name})")
                for each in workers
                if self._run_id in each.rounds
                if (trouble := each.troubles.get(demand.provider)) and trouble.stopped
            ]
            if demand.slots and workers and len(refusals) == len(workers):
                problems.append(refusals[0])
        return tuple(problems)

    def _trouble_notices(
        self, heartbeats: list[Heartbeat], run: RunInfo, *, has_writer: bool
    ) -> list[str]:
        """Return a notice for each missing worker, writer or broker, and workers' warnings."""
        served = {provider for each in heartbeats if each.slots for provider in each.providers}
        missing = {
            self._no_worker_notice(provider): _STARTING_S if self._private else _MISSING_S
            for provider in run.demands
            if provider not in served
        }
        if not has_writer:
            other = "" if self._private else ". Does `panoptes writer` use another broker?"
            missing[f"waiting for this study's writer to join {self._where}{other}"] = _STARTING_S
        if self._refusal:
            missing[self._no_broker_notice(self._refusal)] = _MISSING_S
        warnings = (f"worker {each.name}: {each.warning}" for each in heartbeats if each.warning)
        return [*self._overdue(missing), *warnings]

    def _out_of_service(
        self, heartbeats: list[Heartbeat], providers: Container[str]
    ) -> list[tuple[str, ModelProblem]]:
        """Return a (message, problem) pair each time a worker has dropped one of `providers`."""
        found = []
        for worker in heartbeats:
            for provider, trouble in worker.troubles.items():
                if provider in providers and self._run_id in worker.rounds:
                    self._named.add(worker.name)
                    found.append((f"worker {worker.name} has stopped serving {provider}", trouble))
        return found

    def _no_broker_notice(self, error: RedisError) -> str:
        """Return the notice that Redis is out of memory or does not answer."""
        cause = "is out of memory" if "maxmemory" in str(error) else "does not answer"
        return f"waiting for the broker: Redis at {self._where} {cause}"

    def _no_worker_notice(self, provider: str) -> str:
        """Return the notice that no worker of this version serves a provider, with the fix."""
        if self._private:
            return "waiting for the workers to start"
        command = f"panoptes worker --broker {self._where} --provider {provider}"
        return (
            f"no worker serves {provider}, or none that runs this version of Panoptes "
            f"({__version__}). Start one with: {command}"
        )

    def _overdue(self, patience: dict[str, float]) -> tuple[str, ...]:
        """Return the messages in `patience` that have applied for over their number of seconds."""
        now = self._clock()
        since = self._missing_since = {
            text: self._missing_since.get(text, now) for text in patience
        }
        return tuple(text for text, seconds in patience.items() if now - since[text] > seconds)


def _silence_notice(worker: str) -> str:
    """Return the notice that a worker which holds tasks has stopped sending heartbeats."""
    return (
        f"worker {worker} has gone silent. Unless it is back within its lease of "
        f"{broker.LEASE_S:g} s, its calls are made again"
    )


def _our_slots(
    heartbeats: list[Heartbeat], ours: RunInfo, others: list[RunInfo]
) -> dict[frozenset[str], int]:
    """Return how many calls at once this run may give the workers, by their set of providers.

    Each study gets an equal share, and what the others do not need.
    """
    slots: Counter[frozenset[str]] = Counter()
    for heartbeat in heartbeats:
        slots[heartbeat.providers.difference(heartbeat.troubles)] += heartbeat.slots
    shares = {}
    for providers, count in (+slots).items():
        wanted = {
            run.study: sum(run.demands.get(provider, 0) for provider in providers)
            for run in (ours, *others)
        }
        taken = divide(count, wanted)
        shares[providers] = count - sum(taken.values()) + taken[ours.study]
    return shares
