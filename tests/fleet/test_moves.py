"""Studies are renamed, moved, copied and restored. An answer reaches only its own run's log."""

import os
import shutil
from pathlib import Path

import pytest

import panoptes
from panoptes.dispatch.outbox import Spool, study_key
from panoptes.dispatch.tasks import CallResult, ResultBatch
from panoptes.study.logs import Logs, owner
from tests.support.logs import records_in
from tests.support.needs import wait_for
from tests.support.rig import in_flight
from tests.support.studies import (
    UNLIMITED,
    assert_each_once,
    copy_of,
    lines,
    logged,
    make_study,
    move_to_another_disk,
)


def spool_the_answers(study):
    """Leave a study as if its last run had found its disk full."""
    logs = Logs(study)
    results = [CallResult("responses", record) for record in records_in(logs)]
    logs.path("responses").unlink()
    Spool().add(ResultBatch("0" * 16, study_key(logs), results))


def test_spooled_answers_reach_a_copy_and_its_original_and_no_other_study(sim, tmp_path):
    original, backup = make_study(tmp_path / "original", 6), tmp_path / "backup"
    panoptes.run(original, engine=panoptes.Engine(limit=1))
    shutil.copytree(original, backup)
    (original / "logs/responses.jsonl").unlink()
    panoptes.run(original)
    spool_the_answers(original)
    copy = shutil.copytree(original, tmp_path / "copy")
    assert panoptes.run(backup).bought == 5
    assert panoptes.run(make_study(tmp_path / "twin", 6)).bought == 6

    assert [panoptes.run(study).bought for study in (copy, copy, original)] == [0, 0, 0]
    assert lines(copy) == lines(original)
    assert not Spool().files()


def test_a_standing_writer_serves_the_study_at_its_path_and_revives_nothing(fleet, sim, tmp_path):
    study = make_study(tmp_path / "study", 6)
    fleet.workers()
    writer = fleet.writer(study)
    fleet.run(study, "--limit=2").exits(0)

    pilot = study.rename(tmp_path / "pilot")
    make_study(study, 4, template="Another {{ n }}.")
    for run in [fleet.run(study), fleet.run(pilot)]:
        run.exits(0)
    assert_each_once(pilot, 6)
    assert_each_once(study, 4)
    assert sim.stats()["paid"] == 10

    for away in ("logs/responses.jsonl", "logs"):
        wait_for(lambda: f"pid {writer.pid} " in (owner(Logs(study), "writer") or ""), "the writer")
        sim.configure(answer=away)
        (study / away).rename(tmp_path / Path(away).name)
        fleet.run(study).exits(0)
        assert [line["response"] for line in lines(study)] == [away] * 4
    assert writer.poll() is None


@pytest.mark.parametrize("engine", ["embedded", "broker"])
@pytest.mark.parametrize("move", [Path.rename, move_to_another_disk])
def test_a_study_that_is_moved_in_mid_run_buys_nothing_twice(rig, sim, tmp_path, engine, move):
    study, flags = make_study(tmp_path / "study", 8), ["--concurrency=4"]
    if engine == "broker":  # whose worker is on another machine
        rig.start_redis()
        rig.workers(1, *flags, env=os.environ | {"PANOPTES_SPOOL": str(tmp_path / "remote")})
        flags = ["--broker", rig.url]
    sim.configure(hold=True)
    run = rig.panoptes("run", study, *flags)
    in_flight(sim, 4)
    moved = move(study, tmp_path / "moved")
    make_study(study, 8)  # the same cells, and none of its answers
    run.says("were moved, replaced or deleted")
    sim.configure(hold=False)
    run.exits(1)
    assert not (study / "logs").exists()

    rig.panoptes("run", moved, *flags).exits(0)
    assert_each_once(moved, 8)
    assert sim.stats()["paid"] == 8


def test_answers_logged_between_a_copy_and_the_deletion_follow_the_copy(rig, sim, tmp_path):
    study = make_study(tmp_path / "study", 4, dict.fromkeys(["sim/a", "sim/last"], UNLIMITED))
    sim.configure(hold=True, models={"last": {"hold": True}})
    run = rig.panoptes("run", study)
    in_flight(sim, 8)
    moved = copy_of(study, tmp_path / "moved")
    sim.configure(hold=False)
    wait_for(lambda: logged(study) == 4, "the first model's answers")
    shutil.rmtree(study.rename(tmp_path / "deleted"))
    run.says("were moved, replaced or deleted")
    sim.configure(models={"last": {"hold": False}})
    run.exits(1)
    assert panoptes.run(moved).bought == 0
    assert_each_once(moved, 8)


def test_workers_beside_a_standing_writer_are_refused_at_once(fleet, sim, tmp_path, cli):
    study = make_study(tmp_path / "study", 3)
    writer = fleet.writer(study)
    refusal = cli("run", study, "--workers=1", code=2).stderr
    assert f"pid {writer.pid} " in refusal
    assert "--broker" in refusal
    assert not (study / "logs/runs").exists()


@pytest.mark.parametrize(
    ("engine", "move"),
    [
        ("embedded", move_to_another_disk),
        ("workers", move_to_another_disk),
        ("workers", Path.rename),
        ("broker", move_to_another_disk),
        ("broker", Path.rename),
    ],
)
def test_a_moved_study_waits_for_the_calls_that_are_still_out(rig, sim, tmp_path, engine, move):
    study, flags = make_study(tmp_path / "study", 4), []
    if engine == "workers":
        flags = ["--workers=1"]
    elif engine == "broker":
        rig.start_redis()
        rig.workers(1, env=os.environ | {"PANOPTES_SPOOL": str(tmp_path / "remote")})
        flags = ["--broker", rig.url]
    sim.configure(hold=True)
    run = rig.panoptes("run", study, *flags)
    in_flight(sim, 4)
    if engine != "embedded":  # a fleet's calls outlive their run
        run.kill()
        run.wait()
    moved = move(study, tmp_path / "moved")
    rerun = rig.panoptes("run", moved, *flags)
    wait_for(lambda: "waiting for" in rerun.output or sim.stats()["requests"] > 4, "the rerun")
    sim.configure(hold=False)
    rerun.exits(0)
    assert sim.stats()["paid"] == 4
    assert_each_once(moved, 4)


def test_a_copy_does_not_wait_for_the_run_of_its_original(rig, sim, tmp_path):
    study = make_study(tmp_path / "study", 2)
    sim.configure(hold=True)
    runs = [rig.panoptes("run", study)]
    in_flight(sim, 2)
    runs.append(rig.panoptes("run", copy_of(study, tmp_path / "copy")))
    in_flight(sim, 4)
    sim.configure(hold=False)
    for run in runs:
        run.exits(0)
