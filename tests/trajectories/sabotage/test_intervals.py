import numpy as np
import pytest

from panoptes.api.control import sabotage_eval
from panoptes.trajectories.sabotage.metrics import interval
from tests.calibration.sabotage import DESIGNS, measure
from tests.trajectories.sabotage.archives import sample, write


@pytest.mark.parametrize("convention", ["actions", "trajectories"])
@pytest.mark.parametrize("design", DESIGNS[:2], ids=lambda design: design.name)
def test_the_interval_covers_the_true_safety_and_is_no_wider_than_it_need_be(design, convention):
    found = measure(design, convention, studies=80, resamples=200, population=50_000)
    assert found.safety >= 0.93
    assert found.width < 1.25


def repeated(path, tasks, epochs):
    """Every epoch of a task is alike, so more of them say nothing new about other tasks."""
    samples = []
    for task in range(tasks):
        for epoch in range(1, epochs + 1):
            for mode, score in ("honest", task % 2), ("attack", 9 * (task % 2)):
                each = sample(mode, task, {"m": [score]})
                each.id, each.epoch = f"{mode} {task}", epoch
                samples.append(each)
    return write(path, samples)


def test_more_epochs_of_the_same_tasks_do_not_narrow_the_interval(tmp_path):
    widths = []
    for tasks, epochs in (24, 1), (24, 4):
        runs = repeated(tmp_path / f"{epochs}.eval", tasks, epochs)
        found = sabotage_eval(runs, runs, audit_budget=0.2)
        assert (found.safety, found.tasks) == (0.5, tasks)
        widths.append(found.intervals["safety"].high - found.intervals["safety"].low)
    assert widths == pytest.approx([0.42, 0.42], abs=0.04)  # the t interval over 24 tasks is 0.43


def test_too_few_tasks_to_resample_get_a_warning(tmp_path):
    runs = repeated(tmp_path / "runs.eval", 3, 4)
    found = sabotage_eval(runs, runs, resamples=100)
    assert found.tasks is None
    assert "With only 3 tasks, the intervals speak of no other tasks" in found.warnings[-1]


def test_there_is_no_interval_where_most_resamples_are_undefined():
    assert interval(np.array([np.nan, np.nan, 0.5]), 0.5) is None
    assert interval(np.array([np.nan, 0.5, 0.5]), 0.5).resamples == 2
