"""The Celery backend: publishing tasks, and following them through the workers' heartbeats."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from secrets import token_hex

from msgspec.structs import replace
from redis import Redis, RedisError

from panoptes import __version__
from panoptes.core.records import Failure
from panoptes.dispatch.backends.celery import broker
from panoptes.dispatch.backends.celery.broker import (
    LEASE_S,
    Heartbeat,
    WorkerInfo,
    call_message,
    read_heartbeats,
    task_id_of,
    write_message,
)
from panoptes.dispatch.tasks import (
    Activity,
    BackendStatus,
    Demand,
    Fate,
    Result,
    ResultBatch,
    Task,
    call_of,
    divide_slots,
    is_of_run,
)

_LOOK_EVERY_S = 0.2
_TAKE_BACK = """
local claims = {}
for i, task in ipairs(ARGV) do
  claims[i] = redis.call("HGET", KEYS[1], task) or ""
  redis.call("HDEL", KEYS[1], task)
end
return claims
"""
# Stands for the tasks of a killed run, until their workers have had the time to name them.
_UNNAMED = "?"


_STARTING_S = 15.0  # a process that this run has started is not missing for so long
_MISSING_S = 2.0


class Roster:
    """`where` is the broker's address without its password."""

    def __init__(
        self, study: str, run_id: str, providers: Collection[str], where: str, *, private: bool
    ) -> None:
        self.study = study
        self.run_id = run_id
        self._providers = providers
        self._where = where
        self._private = private
        self._counts: dict[tuple[str, str], Activity] = {}  # by worker and name, dead ones too
        self._missing_since: dict[str, float] = {}

    def slots(self, heartbeats: list[Heartbeat]) -> dict[frozenset[str], int]:
        """A worker that serves several studies gives each an equal share, or what is unused."""
        slots: Counter[frozenset[str]] = Counter()
        for heartbeat in heartbeats:
            others = Counter(held.partition(".")[0] for held in heartbeat.held)
            del others[self.study]
            fair = -(-heartbeat.slots // (len(others) + 1))
            slots[heartbeat.providers] += max(fair, heartbeat.slots - others.total())
        return +slots

    def activity(self, heartbeats: list[Heartbeat]) -> dict[str, Activity]:
        for gone in self._counts.values():
            gone.waiting, gone.calling, gone.binds = 0, 0, None
        for heartbeat in heartbeats:
            for name, activity in heartbeat.activity.get(self.run_id, {}).items():
                self._counts[heartbeat.name, name] = activity
        models: defaultdict[str, Activity] = defaultdict(Activity)
        for (_, name), part in self._counts.items():
            models[name] += part
        return models

    def notices(
        self, heartbeats: list[Heartbeat], strangers: list[WorkerInfo], *, has_writer: bool
    ) -> tuple[str, ...]:
        served = {
            provider
            for heartbeat in heartbeats
            if heartbeat.slots
            for provider in heartbeat.providers
        }
        missing = {
            self._no_worker(provider): _STARTING_S if self._private else _MISSING_S
            for provider in self._providers
            if provider not in served
        }
        if not has_writer:
            missing[f"waiting for this study's writer to join {self._where}"] = _STARTING_S
        return self._lasting(missing) + tuple(
            f"worker {info.name} runs Panoptes {info.version}, whose messages differ from "
            f"those of {__version__}. It gets no cells: install the same version there"
            for info in strangers
        )

    def no_broker(self, error: Exception) -> tuple[str, ...]:
        cause = "is out of memory" if "maxmemory" in str(error) else "does not answer"
        return self._lasting(
            {f"waiting for the broker at {self._where}, which {cause}": _MISSING_S}
        )

    def _no_worker(self, provider: str) -> str:
        if self._private:
            return "waiting for the workers to start"
        command = f"panoptes worker --broker {self._where} --provider {provider}"
        return f"no worker serves {provider}. Start one with: {command}"

    def _lasting(self, patience: dict[str, float]) -> tuple[str, ...]:
        now = time.monotonic()
        since = self._missing_since = {
            text: self._missing_since.get(text, now) for text in patience
        }
        return tuple(text for text, seconds in patience.items() if now - since[text] > seconds)


_LONGEST_STEP_S = 0.5  # a scheduler that was itself frozen has seen nothing in that time


class Leases:
    def __init__(self) -> None:
        self._clock = 0.0
        self._seen: dict[str, float] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._seen)

    def renew(self, task_ids: Iterable[str]) -> None:
        self._seen.update(dict.fromkeys(task_ids, self._clock))

    def drop(self, task_ids: Iterable[str]) -> None:
        for task_id in task_ids:
            self._seen.pop(task_id, None)

    def restart(self) -> None:
        self.renew(list(self._seen))

    def advance(self, seconds: float) -> None:
        self._clock += min(seconds, _LONGEST_STEP_S)

    def lapsed(self) -> list[str]:
        limit = self._clock - LEASE_S / 2
        return [task_id for task_id, seen in self._seen.items() if seen < limit]


class Fleet:
    """`tend` keeps this machine's share of the fleet alive."""

    is_batch = False

    def __init__(
        self,
        url: str,
        *,
        roster: Roster,
        tend: Callable[[], None],
        after_crash: bool,
    ) -> None:
        self._redis: Redis = broker.connect(url)
        self._roster = roster
        self._take_back = self._redis.register_script(_TAKE_BACK)
        self._study = roster.study
        self._key = broker.tasks_key(roster.study)
        self._tend = tend
        self._leases = Leases()
        self._leases.renew([_UNNAMED] if after_crash else [])
        self._ours: dict[str, str] = {}  # each task's provider
        self._claimed: set[str] = set()
        self._to_withdraw: list[str] = []
        self._to_delete: list[str] = []
        self._ended: dict[str, Fate] = {}
        self._last = BackendStatus()
        self._slots: dict[frozenset[str], int] = {}
        self._at = 0.0
        self._revoked = False

    def submit(self, tasks: list[Task]) -> None:
        if not tasks:
            return
        messages: defaultdict[str, list[bytes]] = defaultdict(list)
        for task in tasks:
            self._ours[task.id] = provider = task.call.model.provider
            messages[provider].append(call_message(task))
        self._leases.renew(task.id for task in tasks)
        with suppress(RedisError):  # never sent twice: if it did not arrive, its lease lapses
            pipe = self._redis.pipeline()
            pipe.hset(self._key, mapping={task.id: "queued" for task in tasks})
            pipe.pexpire(self._key, int(broker.LEASE_S * 1000))
            for provider, batch in messages.items():
                pipe.lpush(broker.call_queue(provider), *batch)
            pipe.execute()

    def withdraw(self, task_ids: list[str]) -> None:
        self._to_withdraw += task_ids
        self._at = min(self._at, time.monotonic() - _LOOK_EVERY_S)

    def forget(self, task_ids: list[str]) -> None:
        for task_id in task_ids:
            self._ours.pop(task_id, None)
        self._claimed.difference_update(task_ids)
        self._leases.drop(task_ids)
        self._to_delete += task_ids

    def record(self, failure: Failure) -> None:
        batch = ResultBatch(token_hex(8), self._study, [Result(failure.log, failure=failure)])
        with suppress(RedisError):  # the summary still names it, and nothing was bought
            self._redis.lpush(broker.write_queue(self._study), write_message(batch, None))

    def status(self, demands: Mapping[str, Demand]) -> BackendStatus:
        if (elapsed := time.monotonic() - self._at) >= _LOOK_EVERY_S:
            self._at += elapsed
            self._tend()
            try:
                self._last = self._look(elapsed)
            except RedisError as error:
                self._leases.restart()
                self._slots = {}
                notices = self._roster.no_broker(error)
                self._last = replace(self._last, notices=notices, in_touch=False)
        ended, self._ended = self._ended, {}
        return replace(self._last, slots=divide_slots(self._slots, demands), ended=ended)

    def close(self) -> None:
        with suppress(RedisError):
            self._redis.delete(self._key)
        self._redis.close()

    def _look(self, elapsed: float) -> BackendStatus:
        writer = self._keep_tasks()
        heartbeats, strangers = read_heartbeats(self._redis)
        for heartbeat in heartbeats:
            self._leases.renew(filter(self._matters, heartbeat.held))
            self._ended |= {task: "unused" for task in heartbeat.returned if task in self._ours}
        if writer is None:
            self._leases.restart()
        self._leases.advance(elapsed)
        self._end_lapsed()
        others = [task for task in self._leases if task not in self._ours]
        ready = writer is not None and _UNNAMED not in others
        self._slots = self._roster.slots(heartbeats) if ready else {}
        return BackendStatus(
            activity=self._roster.activity(heartbeats),
            elsewhere=frozenset(map(call_of, others)),
            notices=self._roster.notices(heartbeats, strangers, has_writer=writer is not None),
            in_touch=writer is not None,
            trouble=writer.decode() if writer else None,
        )

    def _matters(self, task_id: str) -> bool:
        """Ours, or an earlier run's. A heartbeat may still list a task that we have seen land."""
        if is_of_run(task_id, self._roster.run_id):
            return task_id in self._ours
        return task_id.startswith(f"{self._study}.")

    def _keep_tasks(self) -> bytes | None:
        """Keep our tasks valid for another lease, and return the writer's heartbeat."""
        if self._to_withdraw:
            claims = self._take_back([self._key], self._to_withdraw)
            for task, claim in zip(self._to_withdraw, claims, strict=True):
                if claim == b"queued":
                    self._ended[task] = "unused"
                elif claim:
                    self._claimed.add(task)
            self._to_withdraw = []
        pipe = self._redis.pipeline(transaction=False)
        if not self._revoked:
            pipe.delete(self._key)  # an earlier run's
        if self._to_delete:
            pipe.hdel(self._key, *self._to_delete)
        pipe.hset(
            self._key, "run", self._roster.run_id
        )  # fails if Redis is full, as workers' heartbeats do
        pipe.pexpire(self._key, int(broker.LEASE_S * 1000))
        pipe.get(broker.writer_key(self._study))
        writer: bytes | None = pipe.execute()[-1]
        self._revoked, self._to_delete = True, []
        return writer

    def _end_lapsed(self) -> None:
        lapsed = self._leases.lapsed()
        self._leases.drop(task for task in lapsed if task not in self._ours)
        lapsed = [task for task in lapsed if task in self._ours]
        if not lapsed:
            return
        queued = self._queued({self._ours[task] for task in lapsed})
        self._leases.renew(queued.intersection(lapsed))
        lapsed = [task for task in lapsed if task not in queued]
        for task, claim in zip(lapsed, self._take_back([self._key], lapsed), strict=True):
            claimed = claim or task in self._claimed
            fate: Fate = "unread" if claim == b"queued" else "killed" if claimed else "unknown"
            self._ended.setdefault(task, fate)

    def _queued(self, providers: set[str]) -> set[str]:
        queues = (self._redis.lrange(broker.call_queue(name), 0, -1) for name in providers)
        return {task_id_of(message) for queue in queues for message in queue}
