"""A study can be moved between any two steps of a run, so these tests try every such place."""

import io
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from threading import RLock
from traceback import walk_stack

import pytest

import panoptes
from panoptes.study.logs import MovedError
from tests.support.needs import wait_for
from tests.support.rig import in_flight
from tests.support.studies import (
    PRICED,
    UNLIMITED,
    assert_each_once,
    copy_of,
    logged,
    make_study,
    move_to_another_disk,
)

pytestmark = pytest.mark.slow

SOURCE = Path(panoptes.__file__).parent
ENGINE = str(SOURCE / "dispatch")


class Mover:
    """Moves a study just before the engine touches it from a place that has not been tried."""

    def __init__(self, monkeypatch):
        self._tried, self._lock, self._study = set(), RLock(), None
        for module, name in [(os, "stat"), (os, "mkdir"), (os, "open"), (io, "open")]:
            monkeypatch.setattr(module, name, self._watched(getattr(module, name)))

    def arm(self, study, move, *, inside=None):
        """Call `move` once. With `inside`, only in a function of that name."""
        self._study, self._move, self._inside = study, move, inside

    def disarm(self):
        """Return whether the study was moved."""
        was_moved, self._study = self._study is None, None
        return was_moved

    def _watched(self, function):
        def watched(path, *args, **options):
            with self._lock:
                if self._study and str(path).startswith(str(self._study)):
                    self._move_if_new([frame for frame, _ in walk_stack(sys._getframe())])
                return function(path, *args, **options)

        return watched

    def _move_if_new(self, stack):
        ours = [frame for frame in stack if frame.f_code.co_filename.startswith(str(SOURCE))]
        place = tuple((frame.f_code, frame.f_lineno) for frame in ours[:3])
        is_engine = any(frame.f_code.co_filename.startswith(ENGINE) for frame in ours)
        is_inside = self._inside in (None, *(frame.f_code.co_name for frame in ours))
        if is_engine and is_inside and place not in self._tried:
            self._tried.add(place)
            self._study = None
            self.was_locking = any("filelock" in frame.f_code.co_filename for frame in stack)
            self._move()


@pytest.mark.parametrize(("move", "batch"), [(move_to_another_disk, False), (Path.rename, True)])
def test_a_move_at_any_step_is_named_revives_nothing_and_buys_nothing_twice(
    sim, tmp_path, monkeypatch, move, batch
):
    mover, engine = Mover(monkeypatch), panoptes.Engine(batch=batch, concurrency=2)
    for n in count():
        study, moved = tmp_path / f"{n}-study", tmp_path / f"{n}-moved"
        make_study(study, 4, {"sim/a": f"{UNLIMITED}\n{PRICED}"}, template=f"{n}: {{{{ n }}}}?")
        mover.arm(study, lambda study=study, moved=moved: move(study, moved))
        with suppress(MovedError):
            panoptes.run(study, engine=engine)
        if not mover.disarm():
            break
        if mover.was_locking:  # filelock makes the folders above its file
            assert {path.suffix for path in study.rglob("*")} <= {"", ".lock"}
        else:
            assert not study.exists()
        panoptes.run(moved, engine=engine)
        assert_each_once(moved, 4)
        assert sim.stats()["paid"] == 4 * (n + 1)
    assert n > 50


@pytest.fixture
def half_answered(sim, tmp_path):
    """A run with four answers logged and four calls held, and a copy from before the answers."""
    study = make_study(tmp_path / "study", 4, dict.fromkeys(["sim/a", "sim/last"], UNLIMITED))
    sim.configure(hold=True, models={"last": {"hold": True}})
    with ThreadPoolExecutor() as pool:
        run = pool.submit(panoptes.run, study)
        try:
            in_flight(sim, 8)
            copy = copy_of(study, tmp_path / "copy")
            sim.configure(hold=False)
            wait_for(lambda: logged(study) == 4, "the first model's answers")
            yield study, copy, run
        finally:
            sim.configure(hold=False, models={"last": {"hold": False}})


def test_a_move_in_the_middle_of_a_step_is_named_while_calls_are_still_out(
    half_answered, tmp_path, monkeypatch, caplog
):
    study, _, run = half_answered
    Mover(monkeypatch).arm(study, lambda: study.rename(tmp_path / "moved"), inside="read_logs")
    wait_for(lambda: "stopping once" in caplog.text, "the warning")
    assert "were moved, replaced or deleted" in caplog.text
    assert not run.done()


def test_answers_follow_the_copy_if_the_run_ends_before_the_deletion_does(
    half_answered, sim, caplog
):
    study, copy, run = half_answered
    wait_for(lambda: panoptes.status(study).models["a"].bought == 4, "the run to read its log")
    (study / "logs/responses.jsonl").unlink()  # and the lock is yet to go
    wait_for(lambda: "stopping once" in caplog.text, "the warning")
    sim.configure(models={"last": {"hold": False}})
    assert isinstance(run.exception(), MovedError)
    shutil.rmtree(study)
    assert panoptes.run(copy).bought == 0
    assert_each_once(copy, 8)
