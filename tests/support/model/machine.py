"""Hypothesis chooses what goes wrong with the fleet of `fleet.py`, and when."""

import random
from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)

from panoptes.dispatch.celery.broker import LEASE_S
from panoptes.study.log_index import LogIndex
from tests.support.model.fleet import Run, Worker, World, Writer, excuses
from tests.support.model.redis import Server
from tests.support.studies import lines

ENDS_WITHIN_S = 3000
# Where a fault strikes: at once, or when its victim next reaches one of these.
POINTS = {
    Run: [
        *("heartbeats", "after heartbeats", "after announce", "after queued", "after revoke"),
        *("publish", "after publish", "answers", "failures"),
    ],
    Worker: ["after pop", "after claim", "beat", "after beat", "push", "after push"],
    Writer: ["after pop", "push"],
}
COMMANDS = {
    Run: ["announce", "publish", "revoke"],
    Worker: ["beat", "claim", "pop", "push"],
    Writer: ["pop", "push"],
}

pauses = st.sampled_from([0, 0.1, 0.3, 0.6, 1, 2, 4, 8, 12])
spans = st.sampled_from([0.03, 0.1, 0.25, 0.45, 0.6, 0.8, 0.9, 1.2, 1.5, 3]).map(LEASE_S.__mul__)
victims = st.sampled_from(["worker", "worker", "worker", "run", "run", "writer"])
choices = st.integers(0, 23)
points = st.none() | choices


class HealthyFleet(RuleBasedStateMachine):
    """Nothing goes wrong, and calls take anything from a moment to several leases."""

    tally = Counter()  # noqa: RUF012 (of every sweep that is played)
    world = None

    @initialize(
        seed=st.integers(0, 2**16),
        cells=st.sampled_from([12, 4, 24]),
        turns=st.integers(1, 3),
        latencies=st.sampled_from([(0.2, 2, 4), (0.2, 1, 1, 25), (0.3,), (8, 25)]),
        budget=st.sampled_from([None, 0.5, 1, 1.2]),
        slots=st.lists(st.integers(2, 4), min_size=1, max_size=3),
    )
    def start(self, seed, cells, turns, latencies, budget, slots):
        random.seed(seed)  # for the scheduler's back-off
        self._folder = TemporaryDirectory()
        self.world = world = World(Path(self._folder.name), seed, cells, turns, latencies, None)
        self._index = LogIndex(world.job)
        world.budget_usd = budget and int(budget * sum(cell.turns for cell in world.cells))
        self._slots = slots
        self._has_failed = False
        self.wait(1)

    @rule(seconds=pauses)
    def wait(self, seconds):
        """Let time pass, and start again whatever has ended, as a process manager would."""
        world, self._has_failed = self.world, True
        living = [worker for worker in world.workers if worker.alive and not worker.closing]
        for slots in self._slots[len(living) :]:
            Worker(world, slots)
        if not world.writer.alive:
            world.writer = Writer(world)
        if not (world.run and world.run.alive):
            if world.run and world.run.ending == "budget":
                world.budget_usd += 5
            world.run = Run(world)
        world.clock.advance(seconds)
        # This is stronger than the cap: a run that began now would keep to any cap.
        known = self._index.catch_up().cost_usd + self._index.reserved_usd()
        assert world.bill_usd <= known + 1e-6, "more was paid than the logs and reservations show"
        self._has_failed = False

    def teardown(self):
        if self.world:
            try:
                if not self._has_failed:
                    self._finish()
            finally:
                for process in self.world.processes:
                    process.dispose()
                self._folder.cleanup()
                self.world = None

    def _finish(self):
        world = self.world
        world.write_s = world.slowest_command_s = 0.01
        deadline = world.clock.now + ENDS_WITHIN_S
        while world.run.ending != "complete":
            assert world.clock.now < deadline, "the sweep does not end"
            self.wait(2)
        payments = [each for some in world.payments.values() for each in some]
        answers = {each.answer for each in payments if each.answer and not each.excuse}
        while answers - self._logged_answers():
            assert world.clock.now < deadline, "an answer was lost"
            self.wait(10)
        turns = [(line["vignette_id"], line["turn"]) for line in lines(world.job.folder)]
        planned = [(cell.name, turn) for cell in world.cells for turn in range(cell.turns)]
        assert sorted(turns) == sorted(planned)
        self.tally.update(excuses(world), sweeps=1, calls=len(turns), seconds=int(world.clock.now))

    def _logged_answers(self):
        folder = self.world.job.folder
        duplicates = filter(None, (line["duplicate"] for line in lines(folder, "failures")))
        return {line["response"] for line in (*lines(folder), *duplicates)}


class FaultyFleet(HealthyFleet):
    def __init__(self):
        super().__init__()
        self._snapshots = [None]
        self._mended_at = 0.0

    def _victim(self, role, which):
        world = self.world
        workers = [worker for worker in world.workers if worker.alive] or world.workers
        return workers[which % len(workers)] if role == "worker" else getattr(world, role)

    def _strike(self, action, then, victim=None, point=None):
        self.tally["faults"] += self.world.run.ending != "complete"
        if point is None:
            action()
        else:
            options = POINTS[type(victim)]
            victim.trap(options[point % len(options)], action)
        self.wait(then)

    @rule(role=victims, which=choices, point=points, seconds=spans, then=pauses)
    def freeze(self, role, which, point, seconds, then):
        victim = self._victim(role, which)
        self._strike(partial(victim.freeze, seconds), then, victim, point)

    @rule(role=victims, which=choices, point=points, then=pauses)
    def kill(self, role, which, point, then):
        victim = self._victim(role, which)
        self._strike(victim.kill, then, victim, point)

    @rule(role=victims, which=choices, seconds=spans, then=pauses)
    def cut_off(self, role, which, seconds, then):
        redis, until = self._victim(role, which).redis, self.world.clock.now + seconds
        self._strike(partial(setattr, redis, "cut_until", until), then)

    @rule(role=victims, which=choices, command=choices, seconds=st.just(0) | spans, then=pauses)
    def delay_a_command(self, role, which, command, seconds, then):
        victim = self._victim(role, which)
        options = COMMANDS[type(victim)]
        delay = {options[command % len(options)]: seconds}
        self._strike(partial(victim.redis.delays.update, delay), then)

    @rule(which=choices, then=pauses)
    def stop_a_worker(self, which, then):
        self._strike(self._victim("worker", which).stop, then)

    @rule(then=pauses)
    def interrupt_the_run(self, then):
        if scheduler := self.world.run.scheduler:
            self._strike(scheduler.drain, then)

    @rule(seconds=spans, then=pauses)
    def pause_the_run(self, seconds, then):
        if scheduler := self.world.run.scheduler:
            self.world.clock.after(seconds, partial(scheduler.pause, False))
            self._strike(partial(scheduler.pause, True), then)

    @rule(role=victims, which=choices, point=points, then=pauses)
    def flush_redis(self, role, which, point, then):
        def flush():
            if self.world.server:
                self.world.server.flush()

        self._strike(flush, then, self._victim(role, which), point)

    @rule(age=st.just(0) | spans, down_s=st.just(0) | spans, then=pauses)
    def restore_redis_from_a_snapshot(self, age, down_s, then):
        if self.world.server:
            self._snapshots.append(self.world.server.snapshot())
            self.wait(age)
            self.restart_redis(-1, down_s, then)

    @rule(snapshot=choices, down_s=spans, then=pauses)
    def restart_redis(self, snapshot, down_s, then):
        world = self.world
        data = self._snapshots[snapshot % len(self._snapshots)]
        self._mend_redis(down_s, Server(world.clock, 1 + next(world.serials), data))
        self._strike(partial(world.set_redis, None), then)

    @rule(seconds=spans, then=pauses)
    def fill_redis(self, seconds, then):
        if server := self.world.server:
            self._mend_redis(seconds, server)
            self._strike(partial(self.world.set_redis, server, full=True), then)

    def _mend_redis(self, seconds, server):
        def mend():
            if self._mended_at == due:  # a later fault has its own end
                self.world.set_redis(server)

        due = self._mended_at = self.world.clock.now + seconds
        self.world.clock.after(seconds, mend)

    @rule(how_many=st.integers(1, 8), then=pauses)
    def deliver_again(self, how_many, then):
        def replay():
            server = self.world.server
            if server and not server.is_full:
                server.set("calls", self.world.messages[-how_many:] + server.get("calls", []))

        self._strike(replay, then)

    @rule(fault=st.sampled_from(["lost reply", "error"]), calls=st.integers(1, 15), then=pauses)
    def fail_the_provider(self, fault, calls, then):
        self._strike(partial(self.world.provider_faults.extend, [fault] * calls), then)

    @rule(
        part=st.sampled_from(["write_s", "slowest_command_s"]),
        seconds=st.sampled_from([0.01, 0.5, 2]),
        then=pauses,
    )
    def change_speed(self, part, seconds, then):
        self._strike(partial(setattr, self.world, part, seconds), then)


def check(machine, sweeps, *, faults=20, number=0, shrink=False):
    """Play so many sweeps, with up to `faults` in each, and return the counts of what happened.

    A broken promise raises `AssertionError`, whose notes list the steps that led to it.
    """
    machine.tally.clear()
    chosen = settings(
        max_examples=sweeps,
        stateful_step_count=faults,
        deadline=None,
        derandomize=False,
        database=None,
        phases=[Phase.generate, *[Phase.shrink] * shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    with patch("os.fsync", lambda _: None):  # no machine loses power here
        run_state_machine_as_test(seed(number)(lambda: machine()), settings=chosen)
    return machine.tally.copy()
