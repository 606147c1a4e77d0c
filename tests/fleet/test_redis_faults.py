"""Redis is disposable: whatever happens to it, no call is made twice."""

import time

import pytest

from tests.support.needs import wait_for
from tests.support.studies import assert_each_once, logged, make_study

CELLS = 300


def flushed(fleet, run):
    fleet.redis.flushall()


def restarted_empty(fleet, run):
    fleet.kill_redis()
    fleet.start_redis()


def down_for_a_minute(fleet, run):
    fleet.kill_redis()
    run.says("waiting for the broker")
    time.sleep(60)  # the fault itself, and not a wait for something
    fleet.start_redis()


def dropping_connections(fleet, run):
    for _ in range(25):
        fleet.redis.client_kill_filter(_type="normal", skipme=True)
        time.sleep(0.1)


def out_of_memory(fleet, run):
    fleet.redis.config_set("maxmemory", 1)
    run.says("is out of memory")
    fleet.redis.config_set("maxmemory", 0)


@pytest.mark.parametrize(
    "fault",
    [flushed, restarted_empty, down_for_a_minute, dropping_connections, out_of_memory],
)
def test_the_sweep_recovers_by_itself_with_no_second_calls(fleet, sim, tmp_path, fault):
    study = make_study(tmp_path / "study", CELLS)
    sim.configure(latency=0.4, jitter=0.5)
    workers = fleet.workers(2, "--concurrency=10")
    run = fleet.run(study)
    wait_for(lambda: logged(study) >= 20, "the first answers")
    fault(fleet, run)
    assert logged(study) < CELLS
    sim.configure(latency=0.05)
    run.exits(0)
    assert_each_once(study, CELLS)
    assert sim.stats()["paid"] == CELLS
    assert [worker.poll() for worker in workers] == [None, None]
    assert not any("Traceback" in worker.output for worker in workers), workers[0].output
