"""`study-0.2` was written by that release, on the simulator. It has to open in every later one."""

import sys

import pytest

import panoptes

STORED = "study-0.2"


@pytest.mark.parametrize(("name", "cells"), [("game", 2), ("gauge", 8)])
def test_it_verifies_and_resumes_with_no_calls(stored, sim, name, cells):
    assert panoptes.verify(stored / name).problems == ()
    summary = panoptes.run(stored / name)
    assert (summary.done, summary.planned, summary.bought) == (cells, cells, 0)
    assert sim.stats()["requests"] == 0


def test_a_games_archives_restore_its_moves_and_scores(stored):
    (stored / "game/logs/responses.jsonl").unlink()
    panoptes.import_responses(stored / "game", stored / "game/archives")
    assert panoptes.tidy(stored / "game")["state.points"].tolist() == [10, 15, 20, 8, 18, 23]


def test_the_freeze_the_stop_and_the_coded_sheet_reach_the_report(stored):
    page = panoptes.report(stored / "gauge").page.read_text(encoding="utf-8")
    assert "kestrel stopped after 2 of at most 9 epochs" in page
    assert panoptes.freeze(stored / "gauge", precision=0.8).changes == ()
    coded = panoptes.tidy(stored / "gauge")["decision.model.simulated"].dropna()
    assert coded.tolist() == ["(cannot be coded)"] * 4


def test_imported_codes_are_read(stored):
    assert panoptes.tidy(stored / "rated").offer.tolist() == [5, 2.5]


def test_a_gateway_replays_its_calls(stored):
    served = panoptes.serve_gateway(stored / "calls", [sys.executable, stored / "calls/ask.txt"])
    assert (served.exit_code, served.replayed, served.summary.bought) == (0, 2, 0)
