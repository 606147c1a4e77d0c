"""Orders of events that are too rare for the model to be sure of meeting, played on its fleet."""

from functools import partial

import pytest

from tests.support.model.fleet import Worker
from tests.support.model.machine import FaultyFleet


@pytest.fixture
def start():
    """Four calls on one worker, and another that is idle. `teardown` plays the sweep out."""
    machine = FaultyFleet()

    def start(latency=60, *, turns=1):
        machine.start(0, 2, turns, (latency,), None, [4])
        machine.wait(2)
        assert machine.world.bill_usd == 4
        Worker(machine.world, slots=4)
        return machine, machine.world

    yield start
    machine.teardown()


def test_a_crash_is_remembered_past_a_rerun_that_was_stopped_at_once(start):
    machine, world = start()
    world.run.kill()
    machine.wait(1)
    world.workers[0].freeze(9)
    machine.wait(5)
    machine.interrupt_the_run(then=1)
    machine.teardown()
    assert world.bill_usd == 4


def test_a_rerun_does_not_count_the_time_for_which_redis_was_full(start):
    machine, world = start()
    machine.fill_redis(21, then=6)
    world.run.kill()
    machine.wait(14)
    world.workers[0].freeze(5)
    machine.teardown()
    assert world.bill_usd == 4


def test_a_worker_is_not_blamed_for_heartbeats_that_redis_lost(start):
    machine, world = start()

    def flush():
        world.server.flush()
        world.server.set("writer", "", 3)  # the writer is quick to say that it is there

    world.workers[0].freeze(8)
    machine.wait(7.5)
    for _ in range(20):
        world.workers[0].trap("after beat", flush)
        machine.wait(0.25)
    machine.teardown()
    assert world.bill_usd == 4


def test_a_worker_is_not_blamed_for_heartbeats_that_a_frozen_run_missed(start):
    machine, world = start()
    world.workers[0].freeze(8)
    machine.wait(7.5)
    world.run.freeze(8)
    machine.wait(2)
    world.clock.after(0.3, partial(world.workers[0].freeze, 9.4))
    machine.teardown()
    assert world.bill_usd == 4


@pytest.mark.parametrize("log", ["answers", "failures"])
def test_a_conversation_goes_on_if_a_turn_is_logged_twice_between_two_reads(start, log):
    machine, world = start(8, turns=2)
    world.workers[0].freeze(16)
    machine.wait(13)
    assert world.bill_usd == 8
    world.run.trap(log, partial(world.run.freeze, 15))
    machine.teardown()
    assert world.bill_usd == 10
