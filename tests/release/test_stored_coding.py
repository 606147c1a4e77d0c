"""A conversation and its codes from 0.2, which read $17,200 as 17 and showed a <thought>."""

import panoptes
from tests.coding.studies import rows_of

JUDGED = '{"offer": 17200, "tone": "SOFT", "tone_quote": "I offer"}'


STORED = "haggle-0.2"


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_no_turn_is_bought_again_and_the_codes_are_read_rightly(stored, simulator):
    simulator().env()
    assert panoptes.run(stored).bought == 0
    assert panoptes.tidy(stored)["offer.rule.read"].tolist() == [17_200] * 4
    assert panoptes.verify(stored).problems == ()


def test_a_conversation_that_was_only_begun_goes_on_from_the_right_reading(stored, simulator):
    simulator().env()
    log = stored / "logs/responses.jsonl"
    log.write_text("".join(one for one in log.read_text().splitlines(True) if '"turn":0' in one))
    assert [panoptes.run(stored).bought for _ in range(2)] == [2, 0]
    assert log.read_text().count("You said: As Claude, I offer $17,200. Is 17200 your") == 2


def test_replies_still_count_and_are_bought_again_only_on_request(stored, simulator):
    simulator(answer=JUDGED).env()
    kept = panoptes.code_auto(stored, "judge")
    assert (kept.runs, kept.status.coded, kept.shown_otherwise) == ((), 4, 4)
    assert set(panoptes.tidy(stored)["tone.model.judge"]) == {"FIRM"}

    again = panoptes.code_auto(stored, "judge", recode=True)
    assert (again.runs[0].bought, again.shown_otherwise) == (4, 0)
    assert set(panoptes.tidy(stored)["tone.model.judge"]) == {"SOFT"}
    assert panoptes.code_auto(stored, "judge", recode=True).runs == ()


def test_codes_outlast_a_new_version_that_adds_a_code(stored):
    edit(stored / "codebook.toml", '"1"', '"2"\n[codes.gist]\nquestion = "Gist?"\ntext = true')
    table = panoptes.tidy(stored)
    assert table["tone.person.ann"].tolist() == ["SOFT"] * 4
    assert table["tone.model.judge"].tolist() == ["FIRM"] * 4
    sheet = panoptes.make_sheets(stored, ["ann"], format="csv").sheets["ann"]
    assert [("gist" in row, "tone" in row) for row in rows_of(sheet)] == [(True, False)] * 4


def test_codes_do_not_pass_to_another_text_under_the_same_id(stored):
    edit(stored / "haggle.toml", "[[follow_ups]]\ntemplate", "#")
    edit(stored / "logs/responses.jsonl", "I offer $17,200.", "I walk away.")
    assert "tone.person.ann" not in (table := panoptes.tidy(stored))
    assert table["tone"].isna().all()
    assert "is not the text that was read" in panoptes.coding_status(stored).warnings[0]
