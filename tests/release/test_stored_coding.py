"""A conversation and its codes from 0.2, which read $17,200 as 17 and showed a <thought>."""

import pytest

import panoptes
from tests.coding.studies import rows_of
from tests.support.studies import stored_study

JUDGED = '{"offer": 17200, "tone": "SOFT", "tone_quote": "I offer"}'


@pytest.fixture
def study(tmp_path):
    return stored_study("haggle-0.2", tmp_path)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_no_turn_is_bought_again_and_the_codes_are_read_rightly(study, simulator):
    simulator().env()
    assert panoptes.run(study).bought == 0
    assert panoptes.tidy(study)["offer.rule.read"].tolist() == [17_200] * 4
    assert panoptes.verify(study).problems == ()


def test_a_conversation_that_was_only_begun_goes_on_from_the_right_reading(study, simulator):
    simulator().env()
    log = study / "logs/responses.jsonl"
    log.write_text("".join(one for one in log.read_text().splitlines(True) if '"turn":0' in one))
    assert [panoptes.run(study).bought for _ in range(2)] == [2, 0]
    assert log.read_text().count("You said: As Claude, I offer $17,200. Is 17200 your") == 2


def test_replies_still_count_and_are_bought_again_only_on_request(study, simulator):
    simulator(answer=JUDGED).env()
    kept = panoptes.code_auto(study, "judge")
    assert (kept.runs, kept.status.coded, kept.shown_otherwise) == ((), 4, 4)
    assert set(panoptes.tidy(study)["tone.model.judge"]) == {"FIRM"}

    again = panoptes.code_auto(study, "judge", recode=True)
    assert (again.runs[0].bought, again.shown_otherwise) == (4, 0)
    assert set(panoptes.tidy(study)["tone.model.judge"]) == {"SOFT"}
    assert panoptes.code_auto(study, "judge", recode=True).runs == ()


def test_codes_outlast_a_new_version_that_adds_a_code(study):
    edit(study / "codebook.toml", '"1"', '"2"\n[codes.gist]\nquestion = "Gist?"\ntext = true')
    table = panoptes.tidy(study)
    assert table["tone.person.ann"].tolist() == ["SOFT"] * 4
    assert table["tone.model.judge"].tolist() == ["FIRM"] * 4
    sheet = panoptes.make_sheets(study, ["ann"], format="csv").sheets["ann"]
    assert [("gist" in row, "tone" in row) for row in rows_of(sheet)] == [(True, False)] * 4


def test_codes_do_not_pass_to_another_text_under_the_same_id(study):
    edit(study / "haggle.toml", "[[follow_ups]]\ntemplate", "#")
    edit(study / "logs/responses.jsonl", "I offer $17,200.", "I walk away.")
    assert "tone.person.ann" not in (table := panoptes.tidy(study))
    assert table["tone"].isna().all()
    assert "is not the text that was read" in panoptes.coding_status(study).warnings[0]
