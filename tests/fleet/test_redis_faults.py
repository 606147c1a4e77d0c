"""Redis is disposable: whatever happens to it, no call is made twice."""

import time

import pytest

from panoptes.api.runs import status
from panoptes.dispatch.celery.broker import call_queue
from tests.support.needs import free_port, wait_for
from tests.support.rig import in_flight
from tests.support.studies import PRICED, UNLIMITED, assert_each_once, logged, make_study

CELLS = 300


def flushed(fleet, run, study):
    fleet.redis.flushall()


def restarted_empty(fleet, run, study):
    fleet.kill_redis()
    fleet.start_redis()


def down_for_a_minute(fleet, run, study):
    fleet.kill_redis()
    run.says("waiting for the broker")
    time.sleep(60)  # the fault itself, and not a wait for something
    fleet.start_redis()


def dropping_connections(fleet, run, study):
    while logged(study) < CELLS / 3 and run.poll() is None:
        fleet.redis.client_kill_filter(_type="normal", skipme=True)
        time.sleep(0.1)


def out_of_memory(fleet, run, study):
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
    fault(fleet, run, study)
    assert logged(study) < CELLS
    sim.configure(latency=0.05)
    run.exits(0)
    assert_each_once(study, CELLS)
    assert sim.stats()["paid"] == CELLS
    assert [worker.poll() for worker in workers] == [None, None]
    assert not any("Traceback" in worker.output for worker in workers), workers[0].output


def test_a_redis_restored_from_a_snapshot_brings_no_finished_task_back(fleet, sim, tmp_path):
    study = make_study(tmp_path / "study", 100)
    sim.configure(hold=True)
    fleet.workers(1, "--concurrency=20")
    run = fleet.run(study)
    in_flight(sim, 20)
    wait_for(lambda: fleet.redis.llen(call_queue("sim")), "queued tasks")
    fleet.redis.save()
    sim.configure(hold=False, latency=0.5)
    wait_for(lambda: logged(study) >= 40, "those tasks to be finished")
    fleet.kill_redis()
    fleet.start_redis()
    assert "DB loaded from disk" in fleet.server.output
    run.exits(0)
    assert_each_once(study, 100)
    assert sim.stats()["paid"] == 100


def test_calls_that_a_full_redis_never_took_reserve_nothing(fleet, sim, tmp_path):
    study = make_study(tmp_path / "study", 50, {"sim/a": f"{UNLIMITED}\n{PRICED}"})
    fleet.workers()
    fleet.writer(study)
    fleet.redis.config_set("maxmemory", 1)
    output = fleet.run(study, "--patience=1s").exits(1)
    assert "Redis" in output
    assert "out of memory" in output
    assert (status(study).reserved_usd, sim.stats()["requests"]) == (0, 0)


def test_a_redis_cluster_is_named_with_the_way_out(rig, cli):
    rig.start_redis("--cluster-enabled", "yes", "--cluster-port", free_port())
    error = cli("worker", "--broker", rig.url, "--provider", "sim", code=2).stderr
    assert "Redis Cluster" in error
    assert "Use a single Redis" in error
