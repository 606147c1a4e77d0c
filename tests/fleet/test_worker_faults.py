"""Workers die, freeze, leave and misbehave. The simulator's own record says what was paid."""

import os
import re
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from celery import Celery

from panoptes import list_workers
from panoptes.dispatch.celery import broker
from panoptes.dispatch.celery.broker import CALL_TASK, Heartbeat, _message
from tests.support.needs import wait_for
from tests.support.rig import PASSWORD, in_flight
from tests.support.studies import UNLIMITED, assert_each_once, lines, logged, make_study


@pytest.mark.parametrize("others", ["idle", "busy"])
def test_the_cells_of_a_killed_worker_run_elsewhere(fleet, sim, tmp_path, others):
    cells = 5 if others == "idle" else 400
    study = make_study(tmp_path / "study", cells)
    sim.configure(hold=True)
    (doomed,) = fleet.workers(1, "--concurrency=5")
    run = fleet.run(study)
    in_flight(sim, 5)
    fleet.workers(1, "--concurrency=5")
    doomed.kill()
    doomed.wait()
    sim.configure(hold=False, latency=0.15)
    run.exits(0)
    assert_each_once(study, cells)
    assert sim.stats()["paid"] == cells + 5


def test_a_frozen_worker_is_replaced_and_its_late_answers_are_kept_as_duplicates(
    fleet, sim, tmp_path
):
    study = make_study(tmp_path / "study", 4)
    sim.configure(hold=True)
    (frozen,) = fleet.workers()
    fleet.writer(study)
    run = fleet.run(study)
    in_flight(sim, 4)
    frozen.send_signal(signal.SIGSTOP)
    sim.configure(hold=False)
    fleet.workers()
    run.exits(0)
    before = (study / "logs/responses.jsonl").read_bytes()

    frozen.send_signal(signal.SIGCONT)
    wait_for(lambda: len(lines(study, "failures")) == 4, "the duplicates")
    assert {line["outcome"] for line in lines(study, "failures")} == {"duplicate"}
    assert (study / "logs/responses.jsonl").read_bytes() == before
    assert sim.stats()["paid"] == 8


def test_a_freeze_shorter_than_the_lease_costs_nothing(fleet, sim, tmp_path):
    study = make_study(tmp_path / "study", 16)
    sim.configure(hold=True)
    frozen, _ = fleet.workers(2, "--concurrency=4")
    run = fleet.run(study)
    in_flight(sim, 8)
    frozen.send_signal(signal.SIGSTOP)
    sim.configure(hold=False)
    time.sleep(0.8 * broker.LEASE_S)  # the fault itself
    frozen.send_signal(signal.SIGCONT)
    run.exits(0)
    assert_each_once(study, 16)
    assert sim.stats()["paid"] == 16


def test_slow_calls_that_queue_for_a_healthy_fleet_are_paid_once(fleet, sim, tmp_path):
    os.environ["PANOPTES_LEASE_S"] = "3"
    study = make_study(tmp_path / "study", 400)
    sim.configure(latency=4, jitter=0.5)
    fleet.workers(2, "--concurrency=50")
    fleet.run(study).exits(0)
    assert_each_once(study, 400)
    assert sim.stats()["paid"] == 400


def test_a_worker_with_a_bad_key_leaves_service_and_the_good_one_finishes(fleet, sim, tmp_path):
    study = make_study(tmp_path / "study", 100)
    sim.configure(key=sim.key, hold=True)
    (bad,) = fleet.workers(env=os.environ | {"SIM_API_KEY": "a-revoked-key"})
    fleet.workers(1, "--concurrency=5")
    run = fleet.run(study)
    bad.says("not serving sim")
    run.says("has stopped serving sim")
    sim.configure(hold=False)
    run.exits(0)
    assert_each_once(study, 100)
    assert "a-revoked-key" not in bad.output + run.output


@pytest.mark.parametrize("fault", ["unknown_model", "server_error", "rate_limit"])
def test_a_worker_whose_calls_alone_fail_is_named_and_fails_no_cell(
    fleet, sim, simulator, tmp_path, fault
):
    study = make_study(tmp_path / "study", 60)
    broken = simulator(faults=[{"kind": fault}])
    sim.configure(latency=0.2)
    (bad,) = fleet.workers(env=os.environ | {"SIM_BASE_URL": f"{broken.url}/v1"})
    (good,) = fleet.workers(1, "--concurrency=4")
    wait_for(lambda: len(list_workers(fleet.url)) == 2, "their heartbeats")
    said = fleet.run(study).exits(0)
    assert re.findall(r"worker sim-(\d+)\S+ has stopped serving", said) == [str(bad.pid)]
    assert "not serving sim" in bad.output
    assert "not serving" not in good.output
    assert_each_once(study, 60)
    assert {line["outcome"] for line in lines(study, "failures")} == {"again"}


def test_cells_and_a_model_that_fail_on_every_worker_blame_none(fleet, sim, tmp_path):
    study = make_study(tmp_path / "study", 40, {"sim/a": UNLIMITED, "sim/gone": UNLIMITED})
    faults = {
        "a": {"kind": "bad_request", "marker": "Question 1"},
        "gone": {"kind": "unknown_model"},
    }
    sim.configure(models={name: {"faults": [fault]} for name, fault in faults.items()})
    workers = fleet.workers(2)
    said = fleet.run(study).exits(3)
    assert "gone (stopped)" in said
    assert "11 failed for a" in said
    assert logged(study) == 29
    assert "stopped serving" not in said
    assert not any("not serving" in worker.output for worker in workers)


@pytest.mark.parametrize("how", ["SIGHUP", "Flower"])
def test_a_worker_logs_its_calls_however_it_is_asked_to_stop(fleet, sim, tmp_path, how):
    study = make_study(tmp_path / "study", 5)
    sim.configure(hold=True)
    heed = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # the tests may be under nohup
    (worker,) = fleet.workers(preexec_fn=heed)
    run = fleet.run(study)
    in_flight(sim, 5)
    if how == "SIGHUP":
        worker.send_signal(signal.SIGHUP)
    else:
        with Celery(set_as_current=False, broker=fleet.url) as app:
            (name,) = [each.name for each in list_workers(fleet.url)]
            wait_for(lambda: app.control.ping([name]), "its control channel")
            app.control.broadcast("shutdown", destination=[name])
    worker.says("stopping once")
    sim.configure(hold=False)
    worker.exits(0)
    run.exits(0)
    assert sim.stats()["paid"] == logged(study) == 5


def test_a_run_whose_workers_all_have_bad_keys_says_so_and_ends(fleet, sim, tmp_path):
    sim.configure(key="another-key")
    fleet.workers()
    assert "on worker sim-" in fleet.run(make_study(tmp_path / "study", 100)).exits(3)


def test_a_call_that_outlasts_many_leases_is_paid_once(fleet, sim, tmp_path):
    os.environ["PANOPTES_LEASE_S"] = "5"
    study = make_study(tmp_path / "study", 8)
    sim.configure(latency=16)
    fleet.workers(2, "--concurrency=4")
    fleet.run(study).exits(0)
    assert_each_once(study, 8)
    assert sim.stats()["paid"] == 8


def test_workers_leave_and_join_in_the_middle_of_a_sweep(fleet, sim, tmp_path):
    study = make_study(tmp_path / "study", 60)
    sim.configure(hold=True)
    (first,) = fleet.workers(1, "--concurrency=10")
    run = fleet.run(study)
    in_flight(sim, 10)
    first.terminate()
    first.says("stopping once")
    first.terminate()  # process managers repeat it
    sim.configure(hold=False)
    first.exits(0)
    wait_for(lambda: logged(study) == 10, "its answers")
    run.says("panoptes worker --broker redis://:PASSWORD@127.0.0.1")
    assert PASSWORD not in run.output

    fleet.workers()
    run.exits(0)
    assert_each_once(study, 60)
    assert sim.stats()["paid"] == 60


def test_a_provider_with_no_worker_is_named_while_the_others_finish(fleet, sim, tmp_path):
    study = make_study(tmp_path / "study", 10, {"sim/a": UNLIMITED, "lab/b": UNLIMITED})
    fleet.workers()
    run = fleet.run(study)
    run.says(f"panoptes worker --broker redis://:PASSWORD@127.0.0.1:{fleet.port}/0 --provider lab")
    wait_for(lambda: logged(study) == 10, "the served model")
    sim.env("lab")
    fleet.workers(provider="lab")
    run.exits(0)
    assert_each_once(study, 20)


def test_garbage_in_a_queue_stops_nothing(fleet, sim, tmp_path):
    study = make_study(tmp_path / "study", 20)
    garbage = [
        b"\xff not JSON",
        b"[1, 2]",
        b'{"properties": {}}',
        _message("no.such.task", "1", ["a secret prompt"]),
        _message(CALL_TASK, "2", [{"not": "a task"}]),
        _message(CALL_TASK, "3", []),
        _message(CALL_TASK, "4", [1]).replace(b"x-msgspec", b"x-python-serialize"),
        _message(CALL_TASK, "5", [1]).replace(b'"body":"', b'"body":"AAAA'),
    ]
    fleet.redis.lpush(broker.call_queue("sim"), *garbage)
    (worker,) = fleet.workers()
    fleet.run(study).exits(0)
    assert_each_once(study, 20)
    assert worker.poll() is None
    assert "not a task of ours" in worker.output
    assert "Traceback" not in worker.output
    assert "secret" not in worker.output


_ANOTHER_VERSION = """
from gevent import monkey
monkey.patch_all()
from importlib.machinery import SourceFileLoader
SourceFileLoader.get_code = lambda self, name, get=SourceFileLoader.get_code: (
    compile(self.get_source(name).replace("PROTOCOL = ", "PROTOCOL = 1 + "), self.path, "exec")
    if name.endswith("celery.broker") else get(self, name)
)
from workers.__main__ import main
main()
"""


def test_a_worker_of_another_version_gets_no_cells_and_is_named_as_a_possible_cause(
    fleet, sim, tmp_path
):
    env = os.environ | {"PANOPTES_BROKER": fleet.url}
    other = fleet.spawn(
        sys.executable, "-c", _ANOTHER_VERSION, "provider", "--provider=sim", env=env
    )
    other.says("serving")
    run = fleet.run(make_study(tmp_path / "study", 5))
    run.says("no worker serves sim, or none that runs this version")
    assert sim.stats()["requests"] == 0


def test_a_task_that_no_worker_can_read_is_set_aside(fleet, sim, tmp_path):
    os.environ["PANOPTES_LEASE_S"] = "2"
    study = make_study(tmp_path / "study", 1)
    heartbeat = Heartbeat("w", frozenset(["sim"]), slots=1, held=[], returned=[], activity={})
    broker.write_heartbeat(fleet.redis, heartbeat)
    fleet.redis.persist(broker.worker_key("w"))
    run = fleet.run(study)
    while run.poll() is None:
        fleet.redis.brpop(broker.call_queue("sim"), 0.1)
    assert "workers took it 5 times and never began it" in run.exits(3)
    assert sim.stats()["paid"] == 0


_DEADLY = """
import os, signal
from panoptes.core.calls import ModelResponse

class Client:
    def __init__(self, model): ...
    def complete(self, request):
        if request.messages[0] == "Question 7.":
            os.kill(os.getpid(), signal.SIGKILL)
        return ModelResponse("fine", "end", None)
"""


def test_a_cell_that_kills_workers_is_set_aside_and_the_rest_finish(rig, tmp_path):
    plugin = tmp_path / "deadly-1.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: deadly\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[panoptes.providers]\ndeadly = deadly:Client\n")
    (tmp_path / "deadly.py").write_text(_DEADLY)
    os.environ |= {"PYTHONPATH": str(tmp_path), "PANOPTES_LEASE_S": "3"}
    study = make_study(tmp_path / "study", 12, {"deadly/a": UNLIMITED})
    output = rig.panoptes("run", study, "--workers=1").exits(3)
    assert "was set aside: 4 workers died while calling it" in output
    assert {line["params"]["n"] for line in lines(study)} == set(range(12)) - {7}
    assert [line["cause"] for line in lines(study, "failures")] == ["kills_workers"]


def test_a_worker_that_leaves_between_turns_keeps_its_lease_on_an_unconfirmed_one(
    fleet, sim, tmp_path
):
    study = make_study(tmp_path / "study", 4, family='follow_ups = ["Why {{ n }}?"]')
    sim.configure(hold=True)
    writer = fleet.writer(study)
    (leaving,) = fleet.workers()
    run = fleet.run(study)
    in_flight(sim, 4)
    fleet.workers()
    writer.send_signal(signal.SIGSTOP)
    fleet.redis.persist(fleet.redis.keys(broker.writer_key("*"))[0])  # slow, and not absent
    sim.configure(hold=False)
    leaving.terminate()
    leaving.exits(0)
    writer.send_signal(signal.SIGCONT)
    run.exits(0)
    assert_each_once(study, 8)
    assert sim.stats()["paid"] == 8


def test_a_worker_that_must_leave_while_the_writer_is_down_spools_its_answers(fleet, sim, tmp_path):
    study = make_study(tmp_path / "study", 6)
    spool = tmp_path / "its-own-disk"
    elsewhere = {"env": os.environ | {"PANOPTES_SPOOL": str(spool)}}
    sim.configure(hold=True)
    writer = fleet.writer(study)
    (worker,) = fleet.workers(**elsewhere)
    run = fleet.run(study)
    in_flight(sim, 6)
    writer.send_signal(signal.SIGSTOP)
    sim.configure(hold=False)
    worker.terminate()
    assert "6 answers are safe in" in worker.exits(0)
    assert logged(study) == 0
    fleet.redis.flushall()  # and with it the results that the writer had not read

    fleet.workers(**elsewhere)
    writer.kill()
    run.exits(0)
    assert_each_once(study, 6)
    assert sim.stats()["paid"] == 6
    wait_for(lambda: not list(Path(spool).iterdir()), "an empty spool")
