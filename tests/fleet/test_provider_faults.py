"""One provider fails or stalls on a fleet, and the other does not notice."""

import pytest

from tests.support.needs import wait_for
from tests.support.studies import UNLIMITED, assert_each_once, lines, logged, make_study

CELLS = 40


@pytest.fixture
def lab(simulator):
    started = simulator(answer_chars=200)
    started.env("lab")
    return started


@pytest.fixture
def lab_study(fleet, sim, lab, tmp_path):
    fleet.workers(1, "--provider=lab", "--concurrency=8")
    return make_study(tmp_path / "study", CELLS, {"lab/a": UNLIMITED, "sim/b": UNLIMITED})


@pytest.mark.parametrize("fault", ["no_credit", "server_error"])
def test_a_failing_provider_stops_alone_and_a_rerun_buys_only_its_cells(
    fleet, sim, lab, lab_study, fault
):
    lab.configure(faults=[{"kind": fault}])
    assert "a (stopped)" in fleet.run(lab_study).exits(3)
    assert [line["model"] for line in lines(lab_study)] == ["sim/b"] * CELLS

    lab.configure(faults=[])
    fleet.run(lab_study).exits(0)
    assert_each_once(lab_study, 2 * CELLS)
    assert (lab.stats()["paid"], sim.stats()["paid"]) == (CELLS, CELLS)


def test_a_stalled_provider_holds_up_no_other_on_the_same_worker(fleet, lab, lab_study):
    lab.configure(hold=True)
    run = fleet.run(lab_study)
    wait_for(lambda: logged(lab_study) == CELLS and lab.stats()["in_flight"], "the other provider")
    lab.configure(hold=False)
    run.exits(0)
    assert_each_once(lab_study, 2 * CELLS)
    assert lab.stats()["paid"] == CELLS
