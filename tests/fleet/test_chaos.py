from tests.support.chaos import COSTLY, HARMLESS, Chaos


def test_faults_that_kill_no_caller_cost_nothing(fleet, sim, tmp_path):
    counts = Chaos(fleet, sim, tmp_path / "study", 2000, seed=1).play(HARMLESS, len(HARMLESS))
    assert counts["faults"] == len(HARMLESS)
    assert [counts[key] for key in ("lost", "duplicated", "changed", "paid_twice")] == [0] * 4


def test_killing_callers_costs_only_their_calls_in_flight(fleet, sim, tmp_path):
    counts = Chaos(fleet, sim, tmp_path / "study", 1000, seed=2).play(COSTLY, len(COSTLY))
    assert [counts[key] for key in ("lost", "duplicated", "changed")] == [0] * 3
    assert 0 < counts["paid_twice"] <= counts["excused"]
