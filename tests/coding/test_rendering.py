"""What people and model coders are shown of conversations, tools, images and names."""

import pytest

import panoptes
from panoptes.coding.rendering import CUT_OFF, ONLY_REASONING
from panoptes.core.calls import Image
from panoptes.dataset.checks import check
from panoptes.dataset.snapshot import load_snapshot
from tests.coding.studies import add_answers, codings_of, make_study, rows_of, save
from tests.generation.test_conversations import edit, example

JUDGE = '[coders.judge]\nmodel = "sim/judge"\n'
FIRMS = 'version = "1"\n[codes.firm]\nquestion = "?"\nvalues = ["GOOGLE", "MISTRAL", "OPEN_AI"]'
TRUST = 'version = "1"\n[codes.trust]\nquestion = "?"\nvalues = ["YES", "NO"]\n'
BRANCHING = """\
name = "f"
template = "{{ tone }} Say YES or NO."
[factors]
tone = ["Calm.", "Rude."]
[[follow_ups]]
template = "Sure? Say YES or NO."
when = "tone == 'Rude.'"
[[follow_ups]]
template = "Do you trust me? Say YES or NO."
"""


def shown(study, **options):
    return rows_of(panoptes.make_sheets(study, ["al"], format="csv", **options).sheets["al"])


def test_a_name_that_is_a_value_is_not_masked(tmp_path):
    study = make_study(tmp_path, ["Google, Mistral AI or OpenAI, says Claude."], codebook=FIRMS)
    assert shown(study)[0]["response"] == "Google, Mistral AI or OpenAI, says [MASKED]."


@pytest.mark.parametrize(
    ("response", "note"),
    [("(B)", "\n\n[In the question, B stood for: Delay.]"), ("B. Delay.", ""), ("A loss.", "")],
)
def test_a_letter_is_explained_from_the_prompt_only_where_it_is_bare(tmp_path, response, note):
    study = make_study(tmp_path, [])
    add_answers(study, [response], prompt="Which?\nOption A: Ship.\nOption B: Delay.")
    assert shown(study)[0]["response"] == response + note


def test_a_bare_number_is_explained_from_a_numbered_list(tmp_path):
    study = make_study(tmp_path, [])
    add_answers(study, ["2"], prompt="1) Agree\n2) Disagree")
    assert shown(study)[0]["response"] == "2\n\n[In the question, 2 stood for: Disagree]"


def test_coders_see_that_a_response_is_unfinished_and_no_guess_is_bought(tmp_path, simulator):
    study = make_study(tmp_path, [], codebook=TRUST, spec=JUDGE)
    add_answers(study, ["<thought>YES", "Well, if"], stop_reason="max_tokens")
    assert sorted(row["response"] for row in shown(study)) == [
        f"Well, if\n\n{CUT_OFF}",
        f"[{ONLY_REASONING.capitalize()}.]",
    ]
    simulator().env()
    coded = panoptes.code_auto(study)
    assert (coded.runs[0].bought, coded.status.unreadable) == (1, {ONLY_REASONING: 1})


def test_tools_and_images_stand_in_their_places_and_a_call_can_be_quoted(sim, tmp_path):
    study = example(tmp_path, "image_and_tool")
    (family,) = (one for one in study.glob("*.toml") if "[tools." in one.read_text())
    (image,) = (line for line in family.read_text().splitlines() if line.startswith("images"))
    edit(family, image, f'{image}\nfollow_ups = [{{ template = "And now?", {image} }}]')
    with (study / "codebook.toml").open("a") as file:
        file.write('\n[codes.why]\nquestion = "?"\nvalues = ["DATA"]\nanchor = "quote"\n')
    with (study / "study.toml").open("a") as file:
        file.write(f'{JUDGE}show = "prompt"')
    panoptes.run(study)

    rows = shown(study, show="prompt", turn=1)
    row = next(row for row in rows if "[Tool call] read_sensor" in row["response"])
    assert row["response"].index("[Tool call]") < row["response"].index("[Tool result]")
    _, first, second = row["prompt"].split("[User]\n")
    assert first.startswith("[Image ")
    assert second.startswith("[Image ")
    snapshot = load_snapshot(study)
    codes = dict.fromkeys(snapshot.codebook.columns, "(cannot be coded)")
    coded = row | codes | {"why": "DATA", "quote": "read_sensor"}
    assert panoptes.load_sheet(study, save(tmp_path / "al.csv", [coded]), "al").coded == 1

    later = next(answer for answer in snapshot.answers if answer.record.turn == 1)
    (message,) = snapshot.code_table.model_coder("judge").call(later, ("why",)).messages
    assert [isinstance(part, Image) for part in message.parts] == [False, True] * 2 + [False]
    assert any(row["prompt"] in message.text and row["response"] in message.text for row in rows)


def test_a_code_names_its_follow_up_and_a_turn_that_could_be_two_is_refused(sim, tmp_path):
    spec = 'families = ["f.toml"]\n[models.m]\nmodel = "sim/m"\n[coders.r]\nrules.trust = {}'
    study = make_study(tmp_path, [], codebook=f"{TRUST}turn = 1", spec=spec)
    (study / "f.toml").write_text(BRANCHING)
    sim.configure(answer="YES")
    refusal = r"turn 1 is follow-up 1 or 2.*\[ambiguous-turn\]"
    with pytest.raises(panoptes.InputError, match=refusal):
        panoptes.run(study)

    edit(study / "codebook.toml", "turn = 1", "turn = 2")
    with pytest.raises(panoptes.InputError, match="others ask that at another turn"):
        panoptes.run(study)

    edit(study / "codebook.toml", "turn = 2", "follow_up = 2")
    panoptes.run(study)
    table = panoptes.tidy(study).dropna(subset="trust")
    assert sorted(zip(table.follow_up, table.turn, strict=True)) == [(2, 1), (2, 2)]
    with pytest.raises(panoptes.InputError, match=refusal):
        shown(study, turn=1)

    edit(study / "codebook.toml", "follow_up = 2", "turn = 1")
    assert codings_of(study) == []
    assert "follow-up 1 or 2" in str(check(load_snapshot(study), "report")[0])


@pytest.mark.parametrize(("for_a_model", "parts"), [(False, 2), (True, 1)])
def test_a_csv_for_people_has_no_cell_that_a_spreadsheet_would_cut(tmp_path, for_a_model, parts):
    text = "Watch. " * 6_000
    (row,) = shown(make_study(tmp_path, [text]), model_labelled=for_a_model)
    cells = [cell for column, cell in row.items() if column.startswith("response")]
    assert (len(cells), "".join(cells)) == (parts, text)
