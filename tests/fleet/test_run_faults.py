"""The run and the writer are killed, interrupted and starved of disk, on every engine."""

import os
import signal
import subprocess
from functools import partial

import pytest

from panoptes.api.runs import status
from tests.support.needs import missing, wait_for
from tests.support.rig import alive, in_flight
from tests.support.studies import PRICED, UNLIMITED, assert_each_once, lines, logged, make_study

ENGINES = {"embedded": ["--concurrency=8"], "private": ["--workers=1", "--concurrency=8"]}


@pytest.fixture(params=["embedded", "private", "broker"])
def start_run(request, rig, sim):
    """Starts a run with eight calls at once."""
    if request.param == "broker":
        rig.start_redis()
        rig.workers(1, "--concurrency=8")
        return rig.run
    return lambda study: rig.panoptes("run", study, *ENGINES[request.param])


def test_an_interrupted_run_begins_no_call_and_logs_those_in_flight(start_run, sim, tmp_path):
    study = make_study(tmp_path / "study", 40)
    sim.configure(hold=True)
    run = start_run(study)
    in_flight(sim, 8)
    children = run.descendants()
    os.killpg(run.pid, signal.SIGINT)  # as a terminal does
    run.says("Ctrl-C again")
    sim.configure(hold=False)
    assert "Run again to continue" in run.exits(3)
    assert logged(study) == sim.stats()["paid"] == 8
    assert not any(map(alive, children))

    start_run(study).exits(0)
    assert_each_once(study, 40)
    assert sim.stats()["paid"] == 40


def test_a_repeated_sigterm_loses_no_call_in_flight(rig, sim, tmp_path):
    study = make_study(tmp_path / "study", 40)
    sim.configure(hold=True)
    run = rig.panoptes("run", study, *ENGINES["embedded"])
    in_flight(sim, 8)
    run.terminate()
    run.says("stopping")
    run.terminate()
    sim.configure(hold=False)
    run.exits(3)
    assert logged(study) == sim.stats()["paid"] == 8


@pytest.mark.parametrize("engine", ENGINES)
def test_a_second_interruption_leaves_at_once(rig, sim, tmp_path, engine):
    study = make_study(tmp_path / "study", 40)
    sim.configure(hold=True)
    run = rig.panoptes("run", study, *ENGINES[engine])
    in_flight(sim, 8)
    children = run.descendants()
    run.terminate()
    run.says("Ctrl-C again")
    run.send_signal(signal.SIGINT)
    run.exits(3)
    assert logged(study) == 0

    sim.configure(hold=False)
    wait_for(lambda: not any(map(alive, children)), "the fleet to end")
    assert logged(study) == (8 if engine == "private" else 0)  # workers land their calls alone


def test_closing_the_terminal_loses_no_call_in_flight(rig, sim, tmp_path):
    study = make_study(tmp_path / "study", 40)
    sim.configure(hold=True)
    heed = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # the tests may be under nohup
    run = rig.panoptes("run", study, *ENGINES["embedded"], preexec_fn=heed)
    in_flight(sim, 8)
    run.send_signal(signal.SIGHUP)
    run.says("stopping")
    sim.configure(hold=False)
    run.exits(3)
    assert logged(study) == sim.stats()["paid"] == 8


def test_after_kill_9_of_the_run_a_rerun_finishes(start_run, sim, tmp_path):
    study = make_study(tmp_path / "study", 40)
    sim.configure(hold=True)
    run = start_run(study)
    in_flight(sim, 8)
    children = run.descendants()
    run.kill()
    run.wait()
    rerun = start_run(study)
    if children:
        rerun.says("waiting for the workers of the last run")
    sim.configure(hold=False)
    rerun.exits(0)
    assert_each_once(study, 40)
    assert sim.stats()["paid"] == (40 if children else 48)  # the embedded engine's calls die too
    assert not any(map(alive, children))


def test_an_embedded_rerun_waits_for_what_a_shared_fleet_has_in_flight(fleet, sim, tmp_path):
    study = make_study(tmp_path / "study", 40)
    sim.configure(hold=True)
    fleet.workers(1, "--concurrency=8")
    run = fleet.run(study)
    in_flight(sim, 8)
    run.kill()
    run.wait()
    rerun = fleet.panoptes("run", study)
    rerun.says("waiting for the workers of the last run")
    sim.configure(hold=False)
    rerun.exits(0)
    assert_each_once(study, 40)
    assert sim.stats()["paid"] == 40


def test_no_orphan_goes_on_spending(rig, sim, tmp_path):
    study = make_study(tmp_path / "study", 40)
    sim.configure(hold=True)
    run = rig.panoptes("run", study, *ENGINES["private"])
    in_flight(sim, 8)
    children = run.descendants()
    run.kill()
    fleet_log = study / "derived/fleet.log"
    wait_for(lambda: "stopping once" in fleet_log.read_text(), "the worker to notice")
    sim.configure(hold=False)
    wait_for(lambda: not any(map(alive, children)), "the orphans to end")
    assert logged(study) == sim.stats()["paid"] == 8


def test_after_kill_9_of_everything_no_lock_is_left_and_the_budget_remembers(rig, sim, tmp_path):
    study = make_study(tmp_path / "study", 40, {"sim/a": f"{UNLIMITED}\n{PRICED}"})
    sim.configure(hold=True)
    run = rig.panoptes("run", study, *ENGINES["private"])
    in_flight(sim, 8)
    for process in [run, *(children := run.descendants())]:
        process.send_signal(signal.SIGSTOP)
    for process in [run, *children]:
        process.kill()
    sim.configure(hold=False)
    assert "is reserved for lost" in rig.panoptes("run", study, *ENGINES["private"]).exits(0)
    assert_each_once(study, 40)
    assert sim.stats()["paid"] == 48


def test_a_writer_killed_in_the_middle_of_a_line_is_replaced(fleet, sim, tmp_path):
    study = make_study(tmp_path / "study", 200)
    sim.configure(latency=0.2)
    writer = fleet.writer(study)
    fleet.workers(1, "--concurrency=10")
    run = fleet.run(study)
    wait_for(lambda: logged(study) >= 20, "the first answers")
    writer.send_signal(signal.SIGSTOP)
    log, torn = study / "logs/responses.jsonl", b'{"v":1,"response_id":"r0","respo'
    before = log.read_bytes()
    with log.open("ab") as file:
        file.write(torn)
    writer.kill()
    run.exits(0)
    assert_each_once(study, 200)
    assert sim.stats()["paid"] == 200
    assert log.read_bytes().startswith(before)
    assert [path.read_bytes() for path in (study / "logs/set-aside").iterdir()] == [torn]


def test_a_private_fleet_restarts_its_redis_and_its_writer(rig, sim, tmp_path):
    study = make_study(tmp_path / "study", 200)
    sim.configure(latency=0.2)
    run = rig.panoptes("run", study, *ENGINES["private"])
    wait_for(lambda: logged(study) >= 16, "the first answers")
    (redis,) = [child for child in run.descendants() if child.name().endswith("-server")]
    assert all(link.laddr.ip == "127.0.0.1" for link in redis.net_connections())
    assert not any("redis://" in " ".join(child.cmdline()) for child in run.descendants())
    for victim in [redis, *run.descendants("workers writer")]:
        victim.kill()
    sim.configure(latency=0.02)
    run.exits(0)
    assert_each_once(study, 200)
    assert sim.stats()["paid"] == 200


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        missing("a full disk is a small tmpfs, which only root can mount")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_stops_the_calls_and_drops_nothing(small_disk, start_run, sim):
    study = make_study(small_disk / "study", 400)
    sim.configure(answer_chars=2000)
    output = start_run(study).exits(1)
    assert "responses.jsonl: cannot write (No space left on device)" in output
    assert logged(study) < sim.stats()["paid"] < 400

    subprocess.run(["mount", "-o", "remount,size=16m", small_disk], check=True)
    start_run(study).exits(0)
    assert_each_once(study, 400)
    assert sim.stats()["paid"] == 400


def test_a_private_fleet_that_can_write_nowhere_says_so_and_loses_nothing(rig, sim, tmp_path):
    study = make_study(tmp_path / "study", 8)
    (obstacle := tmp_path / "disk").touch()
    os.environ["PANOPTES_SPOOL"] = str(obstacle / "spool")
    sim.configure(hold=True)
    run = rig.panoptes("run", study, *ENGINES["private"])
    in_flight(sim, 8)
    (study / "logs/responses.jsonl").mkdir()
    sim.configure(hold=False)
    run.says("Paid answers are held in memory")
    obstacle.unlink()
    run.exits(1)
    (study / "logs/responses.jsonl").rmdir()
    rig.panoptes("run", study).exits(0)
    assert sim.stats()["paid"] == logged(study) == 8


def test_a_second_run_and_a_second_writer_are_refused_by_name(fleet, sim, tmp_path, cli):
    study = make_study(tmp_path / "study", 3)
    writer = fleet.writer(study)
    assert f"pid {writer.pid} " in cli("writer", study, "--broker", fleet.url, code=2).stderr
    assert f"pid {writer.pid} " in cli("run", study, code=2).stderr
    run = fleet.run(study)
    run.says("no worker serves sim")
    assert f"pid {run.pid} " in cli("run", study, "--broker", fleet.url, code=2).stderr
    assert sim.stats()["paid"] == 0


def test_two_copies_of_a_study_on_one_fleet_each_get_their_own_answers(fleet, sim, tmp_path):
    first, second = make_study(tmp_path / "first", 60), tmp_path / "second"
    fleet.workers(1, "--concurrency=10")
    fleet.run(first, "--limit=1").exits(0)
    subprocess.run(["cp", "-a", first, second], check=True)
    sim.configure(latency=0.2)
    for run in [fleet.run(first), fleet.run(second)]:
        run.exits(0)
    for study in (first, second):
        assert_each_once(study, 60)
        assert not lines(study, "failures")
    bought = [{line["request_id"] for line in lines(study)[1:]} for study in (first, second)]
    assert not bought[0] & bought[1]
    assert sim.stats()["paid"] == 119


def test_a_run_that_waits_behind_another_study_can_be_stopped(fleet, sim, tmp_path):
    slow = {"sim/a": "limits = { requests_per_minute = 1 }"}
    ahead, behind = make_study(tmp_path / "ahead", 20, slow), make_study(tmp_path / "b", 3, slow)
    fleet.workers()
    fleet.run(ahead)
    wait_for(lambda: logged(ahead), "the first answer")
    run = fleet.run(behind)
    wait_for(lambda: status(behind).models["a"].binds == "requests", "its limit to show")
    run.terminate()
    run.exits(3)
