"""Deciding what became of a task that is in neither the log, a queue nor a heartbeat.

Such a task is first revoked in Redis, so that no further call can begin under it. Then each worker
that could have claimed it has to answer for it, by a heartbeat composed after the revocation, or
by staying silent for a lease. Only then is its cell free for another task.

The run counts its looks at Redis in rounds, and a heartbeat echoes the last round that its worker
saw. That orders the two without trusting any clock, or Redis to remember anything.
"""

from collections.abc import Collection, Iterable

from msgspec import Struct

from panoptes.dispatch.celery.broker import HEARTBEAT_S, QUEUED, Heartbeat
from panoptes.dispatch.tasks import Fate, call_of, run_tag

_LONGEST_STEP_S = 0.5  # a run that was itself frozen has seen nothing in that time
_SILENT_AFTER_S = 6 * HEARTBEAT_S  # for reporting alone: the lease decides when a worker is dead


class _Lease(Struct):
    """What a run knows of one published task."""

    provider: str
    size: int  # of its message
    round: int  # in which it was published
    seen_at: float  # in a queue or a heartbeat
    is_read: bool = False  # some worker has named it
    is_urgent: bool = False  # it was withdrawn or returned, so there is nothing to wait for
    is_returned: bool = False  # its worker says that it bought nothing with it
    revoked_in: int | None = None
    claimant: str | None = None


class _KnownWorker(Struct):
    """What a run knows of one worker, from its heartbeats."""

    heard_at: float
    admitted_in: int = 0  # the last round in which it could claim our tasks
    echo: int = 0
    held: frozenset[str] = frozenset()
    has_left: bool = False


class Leases:
    """Tracks which workers hold one run's tasks, and finds the tasks that have been lost.

    A round is one poll of Redis. A lease is how long a worker or a task may go unheard of, on a
    clock that runs only while Redis and the writer both work.
    """

    def __init__(self, run_id: str, lease_s: float, *, after_crash: bool) -> None:
        self.round = 0
        self.clock = 0.0
        self._silence_s = lease_s + 2 * HEARTBEAT_S  # after which a worker counts as dead
        self._ready_at = self._silence_s if after_crash else 0.0
        self._run_id, self._lease_s = run_id, lease_s
        self._leases: dict[str, _Lease] = {}
        self._workers: dict[str, _KnownWorker] = {}

    @property
    def is_ready(self) -> bool:
        """Whether every living worker has had time to report tasks it holds from earlier runs."""
        return self.clock >= self._ready_at

    def add(self, task_id: str, provider: str, size: int) -> None:
        """Begin to track a task that is being published, whose message has `size` bytes."""
        self._leases[task_id] = _Lease(provider, size, self.round, self.clock)

    def drop(self, task_ids: Iterable[str]) -> None:
        """Stop tracking these tasks."""
        for task_id in task_ids:
            self._leases.pop(task_id, None)

    def withdraw(self, task_ids: Iterable[str]) -> None:
        """Mark these tasks to be revoked in the next round, with no wait."""
        for lease in filter(None, map(self._leases.get, task_ids)):
            lease.is_urgent = lease.is_read = True

    def queued_bytes(self, provider: str) -> int:
        """Return the size of a provider's published tasks that no worker has taken yet."""
        leases = self._leases.values()
        return sum(each.size for each in leases if each.provider == provider and not each.is_read)

    def begin_round(self, heartbeats: Iterable[Heartbeat], elapsed_s: float) -> None:
        """Advance the round and the clock, and update workers and leases from the heartbeats."""
        if self.round and elapsed_s > self._lease_s / 2:  # some may have expired unseen
            self.restart_clock()
        self.round += 1
        self.clock += min(elapsed_s, _LONGEST_STEP_S)
        for heartbeat in heartbeats:
            worker = self._workers.setdefault(heartbeat.name, _KnownWorker(self.clock))
            echo = heartbeat.rounds.get(self._run_id, 0)
            if echo > worker.echo:
                worker.echo, worker.heard_at = echo, self.clock
            if not self._is_dead(worker):
                worker.admitted_in = self.round
            if echo < worker.echo and not heartbeat.has_left:
                continue  # Redis has come back with an old one
            worker.held, worker.has_left = frozenset(heartbeat.held), heartbeat.has_left
            for lease in filter(None, map(self._leases.get, heartbeat.held)):
                lease.is_read, lease.seen_at = True, max(lease.seen_at, worker.heard_at)
            self.withdraw(heartbeat.returned)
            for lease in filter(None, map(self._leases.get, heartbeat.returned)):
                lease.is_returned = True

    def admitted(self) -> list[str]:
        """Return the names of the workers that may claim tasks in this round.

        Each may then be silent for a whole lease before it counts as dead.
        """
        return [name for name, worker in self._workers.items() if worker.admitted_in == self.round]

    def restart_clock(self) -> None:
        """Reset the timeout of every living worker and every task, after a fault on our side.

        A worker that cannot be heard, or cannot be relieved of its answers, is not dead.
        """
        if not self.is_ready:
            self._ready_at = self.clock + self._silence_s
        for worker in self._workers.values():
            if not self._is_dead(worker):
                worker.heard_at = self.clock
        for lease in self._leases.values():
            lease.seen_at = self.clock

    def unread(self) -> dict[str, str]:
        """Return the provider, by task id, of each overdue task that no worker has reported."""
        missing = self._missing().items()
        return {task_id: lease.provider for task_id, lease in missing if not lease.is_read}

    def to_revoke(self, queued: Collection[str]) -> dict[str, bool]:
        """Return, by the id of each missing task, whether to revoke it even if it is unclaimed.

        One that a slow worker has taken, and not yet reported, gets a whole lease.
        """
        for lease in filter(None, map(self._leases.get, queued)):
            lease.seen_at = self.clock
        return {
            task_id: lease.is_read or self.clock - lease.seen_at > self._lease_s
            for task_id, lease in self._missing().items()
        }

    def revoked(self, claims: dict[str, str]) -> dict[str, Fate]:
        """Note who had claimed each revoked task, and return how the unclaimed ended, by id."""
        ended: dict[str, Fate] = {}
        for task_id, claim in claims.items():
            lease = self._leases[task_id]
            if claim == QUEUED:
                ended[task_id] = "unused" if lease.is_read else "unread"
            else:
                lease.revoked_in, lease.claimant = self.round, claim or None
        self.drop(ended)
        return ended

    def settled(self, *, writer_is_idle: bool) -> dict[str, Fate]:
        """Forget the revoked tasks that no worker can still run, and return how each ended."""
        ended: dict[str, Fate] = {}
        for task_id, lease in self._leases.items():
            if lease.revoked_in is None:
                continue
            doubtful = [
                worker
                for worker in self._possible_claimants(lease)
                if task_id in worker.held or not (worker.has_left or worker.echo > lease.revoked_in)
            ]
            if not doubtful:  # a result that is not in the run's log was paid for all the same
                ended[task_id] = "unknown" if lease.claimant and not lease.is_returned else "unused"
            elif writer_is_idle and all(map(self._is_dead, doubtful)):  # it may have sent answers
                ended[task_id] = "killed" if lease.claimant else "unknown"
        self.drop(ended)
        return ended

    def elsewhere(self, runs: Collection[str]) -> frozenset[str]:
        """Return the ids of the calls that living workers hold for any of these other runs."""
        tags = tuple(map(run_tag, runs))
        return frozenset(
            call_of(task_id)
            for worker in self._workers.values()
            if not self._is_dead(worker)
            for task_id in worker.held
            if task_id.endswith(tags)
        )

    def silent(self) -> dict[str, bool]:
        """Return, by name, whether each worker that has stopped reporting holds our tasks."""
        return {
            name: not worker.held.isdisjoint(self._leases)
            for name, worker in self._workers.items()
            if self.clock - worker.heard_at > _SILENT_AFTER_S and not worker.has_left
        }

    def _possible_claimants(self, lease: _Lease) -> list[_KnownWorker]:
        """Return the workers that may have claimed a task."""
        if lease.claimant in self._workers:
            return [self._workers[lease.claimant]]
        # A list of the admitted that was delayed on its way may have let in any living worker.
        workers = self._workers.values()
        return [w for w in workers if w.admitted_in >= lease.round or not self._is_dead(w)]

    def _missing(self) -> dict[str, _Lease]:
        """Return the unrevoked tasks that are withdrawn, or lately in no queue or heartbeat."""
        since = self.clock - max(self._lease_s / 5, 3 * HEARTBEAT_S)
        return {
            task_id: lease
            for task_id, lease in self._leases.items()
            if lease.revoked_in is None and (lease.is_urgent or lease.seen_at < since)
        }

    def _is_dead(self, worker: _KnownWorker) -> bool:
        """Return whether a worker has been silent for longer than a lease."""
        return self.clock - worker.heard_at > self._silence_s
