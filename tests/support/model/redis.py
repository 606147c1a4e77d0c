"""A stand-in for Redis, and for the commands of `TaskStore` and of a worker.

`test_protocol.py` checks it against the real ones, on a real Redis.
"""

from copy import copy
from functools import partial
from math import inf

from redis import ConnectionError, OutOfMemoryError, ResponseError, TimeoutError

from panoptes.dispatch.celery.broker import LEASE_S, QUEUED
from panoptes.dispatch.celery.stores import RoundReply

TIMEOUT_S = 3.0


class Server:
    """One life of a Redis, with one study and one provider."""

    def __init__(self, clock, number=0, snapshot=None):
        self.clock, self.number = clock, number
        self.is_full = False
        self._keys, self._expiry = _copied(snapshot) if snapshot else ({}, {})
        self._free = f"queued {number}"

    def snapshot(self):
        return _copied((self._keys, self._expiry))

    def flush(self):
        self._keys, self._expiry = {}, {}

    def get(self, key, default=None):
        if self._expiry.get(key, inf) <= self.clock():
            self.delete(key)
        return self._keys.get(key, default)

    def set(self, key, value, seconds=None):
        self._check_memory()
        self._keys[key] = value
        if seconds:
            self._expiry[key] = self.clock() + seconds

    def delete(self, key):
        self._keys.pop(key, None)
        self._expiry.pop(key, None)

    def push(self, key, item):
        self.set(key, [*self.get(key, []), item])

    def pop(self, key, most=1):
        items = self.get(key, [])
        self._keys[key] = items[most:]
        return items[:most]

    def beat(self, heartbeat):
        self.set(("worker", heartbeat.name), heartbeat, LEASE_S / 2)

    def heartbeats(self):
        keys = [key for key in self._keys if key[0] == "worker"]
        return list(filter(None, map(self.get, keys)))

    def announce(self, run, admitted, done, last_round):
        has_forgotten = self.get("tasks", {}).get("round") != last_round
        if not last_round:
            self.delete("tasks")
        tasks = self.get("tasks", {})
        for task_id in done:
            tasks.pop(task_id, None)
        self._check_memory()
        tasks["round"], tasks["admitted", run.run_id] = f"{run.run_id}:{run.round}", admitted
        self.set("tasks", tasks, LEASE_S)
        self.set("run", run, LEASE_S)
        return RoundReply(self.get("writer"), not self.get("writes"), [], has_forgotten)

    def publish(self, round_, messages):
        tasks = self.get("tasks", {})
        if tasks.get("round") != round_:
            return False
        for task_id, message in messages:
            self.push("calls", (task_id, message))
            tasks[task_id] = self._free
        return True

    def queued(self):
        return {task_id for task_id, _ in self.get("calls", [])}

    def revoke(self, flags):
        tasks, claims = self.get("tasks", {}), {}
        for task_id, even_if_free in flags.items():
            claim = tasks.get(task_id, "")
            if claim != self._free or even_if_free:
                tasks.pop(task_id, None)
                is_stale = claim.startswith("queued ")
                claims[task_id] = QUEUED if claim == self._free else "" if is_stale else claim
        return claims

    def claim(self, task, worker):
        tasks = self.get("tasks", {})
        if tasks.get(task.id) != worker:
            if tasks.get(task.id) != self._free:
                return "withdrawn"
            if worker not in tasks.get(("admitted", task.run_id), ()):
                return "wait"
        self._check_memory()
        tasks[task.id] = worker
        return "granted"

    def _check_memory(self):
        if self.is_full:
            raise OutOfMemoryError("command not allowed when used memory > 'maxmemory'")


def _copied(snapshot):
    keys, expiry = snapshot
    return {key: copy(value) for key, value in keys.items()}, dict(expiry)


class Connection:
    """A process's way to `network.server`, which is `None` while Redis is down.

    Each command is two points at which the process can be trapped: `NAME` and `after NAME`.
    """

    def __init__(self, network, process):
        self._network, self._process = network, process
        self.cut_until = 0.0
        self.delays = {}  # by command: the next one times out, and arrives after so many seconds

    def __getattr__(self, command):
        return partial(self._send, command)

    def _send(self, command, *args):
        network, process = self._network, self._process
        process.reach(command)
        process.sleep(network.lag())
        server = network.server
        if server is None or process.clock.now < self.cut_until:
            raise ConnectionError
        execute = partial(getattr(server, command), *args)
        if command in self.delays:
            process.clock.after(self.delays.pop(command), partial(_unanswered, execute))
            process.sleep(TIMEOUT_S)
            raise TimeoutError
        reply = execute()
        process.reach(f"after {command}")
        return reply


def _unanswered(execute):
    try:
        execute()
    except ResponseError:
        return


class Store:
    """In place of `TaskStore`. `redis` is a `Connection` or a `Server`."""

    def __init__(self, redis):
        self._redis = redis
        self._round = ""

    def heartbeats(self):
        return self._redis.heartbeats()

    def announce(self, run, admitted, done):
        found = self._redis.announce(run, tuple(admitted), tuple(done), self._round)
        self._round = f"{run.run_id}:{run.round}"
        return found

    def publish(self, provider, messages):
        return self._redis.publish(self._round, tuple(messages))

    def queued(self, providers):
        return self._redis.queued()

    def revoke(self, tasks):
        return self._redis.revoke(dict(tasks))

    def send_to_writer(self, message):
        self._redis.push("writes", message)

    def close(self):
        self._redis.delete("tasks")
        self._redis.delete("run")
