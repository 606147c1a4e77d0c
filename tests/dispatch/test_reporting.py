"""What a run says of itself: its rate, what it waits for, and a Ctrl-C that Python swallowed."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import panoptes
from panoptes.core.calls import ModelSpec
from panoptes.core.sources import Source
from panoptes.dispatch import reporting
from panoptes.dispatch.backlog import Backlog
from panoptes.dispatch.queues import ModelQueue
from panoptes.dispatch.scheduler import Scheduler
from panoptes.dispatch.tasks import Activity
from tests.support.needs import wait_for
from tests.support.studies import make_study


def test_a_pause_is_no_part_of_the_time_left():
    source = Source("a", ModelSpec("sim/a"), 100, list)
    queue = ModelQueue(Backlog(source), 100)
    for second in range(41):
        is_paused = 10 < second <= 35
        queue.backlog.done += not is_paused
        queue.observe(second, Activity(), is_held=is_paused)
    assert reporting.queue_progress(queue, paused=False).seconds_left == pytest.approx(100)


def test_a_run_that_waits_for_a_limit_names_it(sim, tmp_path, monkeypatch):
    monkeypatch.setattr(reporting, "STALL_S", 1.0)
    study = make_study(tmp_path, 3, {"sim/a": "limits = { requests_per_minute = 0.1 }"})
    with ThreadPoolExecutor() as pool:
        pool.submit(panoptes.run, study)
        try:
            wanted = "waiting for the request limit of a"
            wait_for(lambda: wanted in str(panoptes.status(study).causes), "the cause")
        finally:
            panoptes.stop(study)


def test_a_run_whose_loop_is_held_up_still_speaks(sim, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(reporting, "STALL_S", 0.5)
    monkeypatch.setattr(reporting, "_REPEAT_AFTER_S", 0.1)
    read_logs = Scheduler.read_logs

    def read_slowly(scheduler):
        wait_for(lambda: "waiting for a slow disk" in caplog.text, "the notice")
        read_logs(scheduler)

    monkeypatch.setattr(Scheduler, "read_logs", read_slowly)
    assert panoptes.run(make_study(tmp_path, 3)).complete


_SWALLOWED = """
import signal, sys
from panoptes.cli.main import main

class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

Finalized()
main(sys.argv[1:])
"""


def test_a_ctrl_c_that_a_finalizer_swallows_still_stops_the_run(sim, tmp_path):
    heed = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-c", heed + _SWALLOWED, "run", make_study(tmp_path, 3)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Exception ignored" in done.stderr
    assert (done.returncode, sim.stats()["requests"]) == (3, 0)
