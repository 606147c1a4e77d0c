from collections import Counter

from panoptes import code_auto, init
from panoptes.dispatch.engine import Engine
from tests.support.studies import lines


def test_the_two_turn_example_runs_on_the_fleet_with_a_line_for_each_turn(fleet, sim, tmp_path):
    init(study := tmp_path / "study", "two_turn")
    sim.configure(answer_chars=None, faults=[{"kind": "server_error", "rate": 0.1}])
    fleet.workers(2)
    fleet.run(study).exits(0)
    logged = lines(study)
    assert len({line["vignette_id"] for line in logged}) == 8
    cells = Counter((line["model"], line["vignette_id"], line["epoch"]) for line in logged)
    assert set(cells.values()) == {2}
    assert Counter(line["turn"] for line in logged) == {0: len(cells), 1: len(cells)}
    assert sim.stats()["paid"] == len(logged)


def test_a_model_coder_runs_on_the_fleet(fleet, sim, tmp_path):
    init(study := tmp_path / "study")
    sim.configure(answer_chars=None)
    fleet.workers()
    fleet.run(study, "--limit=12").exits(0)
    assert code_auto(study, engine=Engine(broker=fleet.url)).status.coded == 12
    assert (len(lines(study)), len(lines(study, "coders"))) == (12, 12)
