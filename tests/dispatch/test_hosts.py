"""Shared machines set low limits, pipes close, and other programs replace files."""

import os
import resource
import subprocess
import sys

import pytest

from tests.support.needs import wait_for
from tests.support.rig import in_flight
from tests.support.studies import UNLIMITED, assert_each_once, logged, make_study


@pytest.mark.parametrize(
    ("limit", "value"),
    [(resource.RLIMIT_NOFILE, 128), (resource.RLIMIT_AS, 1_500_000_000)],
    ids=["descriptors", "address space"],
)
def test_a_low_limit_slows_a_run_and_loses_nothing(rig, sim, tmp_path, limit, value):
    study = make_study(tmp_path / "study", 250, {"sim/a": UNLIMITED, "sim/b": UNLIMITED})
    sim.configure(latency=1)
    run = rig.panoptes("run", study, preexec_fn=lambda: resource.setrlimit(limit, (value, value)))
    run.exits(0)
    assert_each_once(study, 500)
    assert sim.stats()["requests"] == 500


def test_a_run_goes_on_when_nobody_reads_its_output(sim, tmp_path):
    study = make_study(tmp_path, 50)
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "panoptes", "run", study]
    assert subprocess.call(command, stdout=writing, stderr=writing) == 0
    os.close(writing)
    assert_each_once(study, 50)


@pytest.mark.parametrize("flags", [[], ["--workers=1"]], ids=["embedded", "fleet"])
def test_answers_survive_a_log_that_is_replaced_by_an_older_copy(rig, sim, tmp_path, flags):
    study = make_study(tmp_path / "study", 200)
    log = study / "logs/responses.jsonl"
    sim.configure(latency=0.3)
    run = rig.panoptes("run", study, "--concurrency=5", *flags)
    wait_for(lambda: logged(study) >= 10, "some answers")
    sim.configure(hold=True)
    in_flight(sim, 5)
    (study / "copy").write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:5]))
    (study / "copy").replace(log)
    sim.configure(hold=False, latency=0)
    wait_for(lambda: run.poll() is not None, "the run to end")
    assert "Traceback" not in run.output

    rig.panoptes("run", study).exits(0)
    assert_each_once(study, 200)
    assert sim.stats()["paid"] == 200
