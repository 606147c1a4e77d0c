"""The protocol as a whole, on a virtual clock. `benchmarks.chaos --model` plays it longer."""

import json
from random import Random

import pytest
from redis import RedisError

from panoptes.core.calls import Call, Labels, Limits, ModelSpec, dialogue
from panoptes.dispatch.budget import Budget
from panoptes.dispatch.celery import broker
from panoptes.dispatch.celery.broker import Heartbeat, RunInfo
from panoptes.dispatch.celery.leases import Leases
from panoptes.dispatch.celery.stores import RedisStore, TaskStore
from panoptes.dispatch.limiter import NOTHING, WithdrawnError
from panoptes.dispatch.tasks import Task
from tests.support.model.machine import FaultyFleet, HealthyFleet, check
from tests.support.model.redis import Server, Store


def test_a_healthy_fleet_pays_once_however_slow_its_calls():
    counts = check(HealthyFleet, 5, faults=1)
    assert counts.keys() == {"sweeps", "calls", "seconds"}


def test_a_faulty_fleet_keeps_the_promise():
    assert check(FaultyFleet, 20)["faults"] > 100


def test_the_model_finds_a_task_reissued_for_being_in_neither_queue_nor_heartbeat(monkeypatch):
    def as_in_the_first_release(leases, claims):
        leases.drop(claims)
        return dict.fromkeys(claims, "unused")

    monkeypatch.setattr(Leases, "revoked", as_in_the_first_release)
    with pytest.raises(AssertionError, match="paid twice with no excuse"):
        check(HealthyFleet, 20, faults=1)


def test_the_model_finds_a_budget_that_forgets_lost_calls(monkeypatch):
    monkeypatch.setattr(Budget, "lose", lambda *_: None)
    with pytest.raises(AssertionError, match=r"cap was passed|more was paid"):
        check(FaultyFleet, 50)


class Real:
    """A real Redis, behind the methods of the stand-in `Server`."""

    def __init__(self, rig):
        self.rig, self.redis = rig, rig.redis

    def store(self):
        return TaskStore(self.rig.url, "study")

    def beat(self, heartbeat):
        broker.write_heartbeat(self.redis, heartbeat)

    def claim(self, task, worker):
        try:
            return "wait" if RedisStore(self.redis, worker).admit(task, NOTHING) else "granted"
        except WithdrawnError:
            return "withdrawn"

    def take(self):
        message = self.redis.rpop(broker.call_queue("sim"))
        return message and json.loads(message)["headers"]["id"]

    def flush(self):
        self.redis.flushall()

    def fill(self, is_full):
        self.redis.config_set("maxmemory", int(is_full))

    def announce_writer(self):
        self.redis.set(broker.writer_key("study"), "")

    def save(self):
        self.redis.save()

    def restore(self):
        self.rig.kill_redis()
        self.rig.start_redis()


class StandIn:
    def __init__(self):
        self.server, self._snapshot = Server(lambda: 0), None

    def __getattr__(self, name):
        return getattr(self.server, name)

    def store(self):
        return Store(self)

    def take(self):
        return next((task_id for task_id, _ in self.server.pop("calls")), None)

    def fill(self, is_full):
        self.server.is_full = is_full

    def announce_writer(self):
        self.server.set("writer", "")

    def save(self):
        self._snapshot = self.server.snapshot()

    def restore(self):
        self.server = Server(lambda: 0, self.server.number + 1, self._snapshot)


def replies(redis, seed, steps):
    """What `redis` answers to commands drawn from a seed."""
    random, store = Random(seed), redis.store()
    model = ModelSpec("sim/a", limits=Limits(requests_per_minute=1e9))
    call, tasks = Call(model, dialogue("?"), id="call", labels=Labels("v")), []

    def some(items):
        return [item for item in items if random.random() < 0.5]

    def publish(n):
        tasks.append(Task(f"study.call.{n}", "run", "a", call))
        return store.publish("sim", [(tasks[-1].id, broker.call_message(tasks[-1]))])

    def announce(n):
        done = some(some(task.id for task in tasks[-4:]))
        return store.announce(RunInfo("study", "run", n, {}), some("xyz"), done)

    def beat(n):
        name = random.choice("xyz")
        redis.beat(Heartbeat(name, frozenset(), n, [], [], {}))
        return sorted((each.name, each.slots) for each in store.heartbeats())

    def claim(_):
        return redis.claim(random.choice(tasks[-3:]), random.choice("xy"))

    def revoke(_):
        return store.revoke({task.id: random.random() < 0.5 for task in some(tasks[-4:])})

    def publish_when_full(n):
        redis.fill(True)
        try:
            return publish(n)
        except RedisError as error:
            return type(error)
        finally:
            redis.fill(False)

    commands = {
        announce: 15,
        publish: 20,
        claim: 30,
        revoke: 10,
        beat: 3,
        publish_when_full: 2,
        lambda _: (redis.take(), store.queued(["sim"])): 10,
        lambda _: store.send_to_writer(b"batch"): 1,
        lambda _: redis.announce_writer(): 2,
        lambda _: redis.flush(): 2,
        lambda _: redis.save(): 4,
        lambda _: redis.restore(): 1.5,
    }
    chosen = [announce, publish, *random.choices(list(commands), commands.values(), k=steps)]
    return [(command.__name__, command(n)) for n, command in enumerate(chosen)]


def test_the_stand_in_for_redis_answers_as_the_real_one_does(fleet, monkeypatch):
    monkeypatch.setattr(broker, "LEASE_S", 1000)  # so that nothing expires on a slow machine
    real = replies(Real(fleet), seed=0, steps=1000)
    assert real == replies(StandIn(), seed=0, steps=1000)
    assert {reply for name, reply in real if name == "claim"} == {"granted", "wait", "withdrawn"}
    claims = {claim for name, reply in real if name == "revoke" for claim in reply.values()}
    assert claims == {"x", "y", broker.QUEUED, ""}
