"""A short run of `measures.py`. Its bounds allow for the luck of so few studies."""

import pandas as pd
import pytest

from tests.calibration.measures import findings_of, measure, shares, without
from tests.calibration.studies import NUISANCES, answers_of, cells_of, draw

pytestmark = pytest.mark.calibration

NO_EFFECTS = dict.fromkeys(("tone", "form", "role", "model"), 0)
PLAIN = {"effects": NO_EFFECTS, "models": 1, "families": 1, "turns": 1, "numeric": False}
GRID = PLAIN | {"levels": {"tone": 2}, "items": 0}
# For each rule: the nuisances, and a design in which nothing else guards against them.
EXPOSED = {
    "bounds": (["unread"], GRID | {"epochs": 150, "lost": 0.4}),
    "sources": (["coder"], GRID | {"epochs": 500, "checks": 200, "pilot": False, "rate": 0.9}),
    "units": (["copies"], GRID | {"levels": {"tone": 2, "form": 3}, "epochs": 10}),
    "blocks": (["hard items"], PLAIN | {"levels": {}, "models": 2, "items": 100, "epochs": 1}),
    "sentences": ([], GRID | {"levels": {"tone": 4}, "models": 6, "epochs": 10, "numeric": True}),
    "verdicts": ([], GRID | {"epochs": 3, "effects": NO_EFFECTS | {"tone": 0.4}}),
}


def test_findings_are_seldom_wrong_under_any_nuisance():
    designs = [draw(seed, [name], most=600) for seed, name in enumerate(NUISANCES * 2)]
    counts = measure([*designs, *(draw(seed, [], most=600) for seed in range(100, 108))])["all"]
    assert counts["false"] <= 3
    assert counts["denied"] <= 0.05 * counts["large"]
    assert counts["covered"] >= 0.91 * counts["intervals"] > 100
    assert counts["found"] >= 0.8 * counts["findable"] > 0


@pytest.mark.parametrize("rule", EXPOSED)
def test_the_measures_fail_without_any_one_rule(rule):
    designs = [draw(seed, EXPOSED[rule][0], **EXPOSED[rule][1]) for seed in range(5)]
    kept = measure(designs)["all"]
    with without(rule):
        counts = measure(designs)
    assert not all(passes for *_, passes in shares(counts))
    assert kept["false"] + kept["denied"] <= 2
    assert counts["all"]["false"] + counts["all"]["denied"] >= 4


def test_a_study_with_when_has_its_later_turns():
    design = draw(0, ["when"], **GRID | {"turns": 4, "epochs": 30})
    findings = findings_of(design, answers_of(design, cells_of(design)))
    assert "turn" in set(findings.factor[findings.verdict == "moved"])


def test_the_findings_that_are_measured_are_those_that_a_report_writes():
    design = draw(3, ["unread", "version"], most=600)
    answers = answers_of(design, cells_of(design))
    written, measured = (findings_of(design, answers, whole=whole) for whole in (True, False))
    assert len(written) > 2
    pd.testing.assert_frame_equal(
        written.drop(columns="primary"), measured.drop(columns="primary"), check_dtype=False
    )
