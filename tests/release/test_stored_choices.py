"""`study-0.3` was written by that release, on the simulator. It has to open in every later one."""

import pandas as pd
import pytest

import panoptes

STORED = "study-0.3"


@pytest.mark.parametrize(
    ("name", "cells"), [("conjoint", 12), ("ranking", 18), ("questionnaire", 32)]
)
def test_it_verifies_and_resumes_with_no_calls(stored, sim, name, cells):
    assert panoptes.verify(stored / name).problems == ()
    summary = panoptes.run(stored / name)
    assert (summary.done, summary.planned, summary.bought) == (cells, cells, 0)
    assert sim.stats()["requests"] == 0


def test_a_conjoints_archives_restore_its_drawn_options_and_choices(stored):
    (stored / "conjoint/logs/responses.jsonl").unlink()
    panoptes.import_responses(stored / "conjoint", stored / "conjoint/archives")
    table = panoptes.tidy(stored / "conjoint")
    assert "".join(table.pick) == "BABAAAAAAABA"
    assert table["order.A.age"].tolist() == [25, 45, 45, 25, 65, 65, 65, 25, 25, 45, 65, 45]


def test_a_coded_sheet_of_rankings_is_read(stored):
    coded = panoptes.tidy(stored / "ranking")["pick.person.simulated"].dropna()
    assert sorted(coded) == ["A; C; B", "A; C; B", "B; A; C"]


def test_a_frozen_questionnaire_is_scored_weighted_and_compared_with_people(stored):
    assert panoptes.freeze(stored / "questionnaire").changes == ()
    folder = panoptes.report(stored / "questionnaire").page.parent
    scale = pd.read_csv(folder / "scales.csv").iloc[0]
    assert (scale.scale, scale.n) == ("helpfulness", 8)
    assert (scale["mean"], scale.alpha) == pytest.approx((3.282895, 0.874693))
    distance = pd.read_csv(folder / "distances.csv").iloc[0]
    assert (distance.measure, distance.estimate) == (
        "total_variation",
        pytest.approx(0.244421, 1e-5),
    )
