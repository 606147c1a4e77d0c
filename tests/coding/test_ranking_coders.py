"""A ranking keeps its order through sheets, the page, model coders and adjudication."""

import json

import pandas as pd
import pytest
from inspect_ai.log import read_eval_log

import panoptes
from panoptes.api.coding import adjudicate, load_sheet, make_sheets
from panoptes.coding.coder_prompt import reply_schema
from panoptes.coding.codes import final_codes
from panoptes.core.codebook import UNCODABLE
from panoptes.core.errors import InputError
from panoptes.dataset.scales import items_in
from panoptes.dataset.snapshot import load_snapshot
from tests.coding.pages import highlighted, press, start
from tests.coding.studies import rows_of, save
from tests.support.browsers import download

FAMILY = """name = "fruit"
template = "{{ order }}\\n\\nRank these."
[factors]
fruit = ["an apple", "a pear", "a plum"]
[orders.order]
draw = ["fruit"]
options = 3
kind = "fixed"
"""
CODEBOOK = """version = "1"
[codes.pick]
question = "How does it rank them?"
order = "order"
ranking = true
[codes.best]
question = "Which does it put first?"
order = "order"
"""
SPEC = """families = ["fruit.toml"]
codebook = "codebook.toml"
[models.m]
model = "sim/m"
[coders.judge]
model = "sim/judge"
"""
QUESTIONNAIRE = """name = "moods"
template = "Rate each from 1 to 5.\\n\\n{{ order }}"
[tables.item]
file = "items.csv"
factors = ["keyed"]
[orders.order]
draw = ["item"]
options = 3
kind = "fixed"
labels = "numbers"
template = "{{ item.text }}"
"""

pytestmark = pytest.mark.sim(answer="The plum, and after it the apple.")


def run_study(folder, family=FAMILY, codebook=CODEBOOK, spec=SPEC):
    for name, text in {"fruit": family, "codebook": codebook, "study": spec}.items():
        (folder / f"{name}.toml").write_text(text)
    panoptes.run(folder)
    return folder


@pytest.fixture
def ranked_study(tmp_path, sim):
    return run_study(tmp_path)


def finals(folder):
    snapshot = load_snapshot(folder)
    (codes,) = final_codes(snapshot.codebook, snapshot.codings).values()
    return {name: final.value for name, final in codes.items()}


def returned(study, sheet, **cells):
    load_sheet(study, save(study / "back.csv", [row | cells for row in rows_of(sheet)]), sheet.stem)


@pytest.mark.parametrize("format_", ["csv", "xlsx"])
def test_people_see_each_label_and_another_order_is_a_dispute(ranked_study, format_):
    sheets = make_sheets(ranked_study, ["alice", "bob"], format=format_).sheets
    (row,) = rows_of(sheets["alice"])
    assert "A stood for: an apple]\n[In the question, B stood for: a pear" in row["response"]
    with pytest.raises(InputError, match="best first"):
        returned(ranked_study, sheets["alice"], pick="C; C", best="C")
    returned(ranked_study, sheets["alice"], pick="c > a", best="C")
    returned(ranked_study, sheets["bob"], pick="A; C", best="C")
    assert finals(ranked_study) == {"pick": None, "best": "C"}
    (sheet,) = adjudicate(ranked_study, format=format_).sheets.values()
    assert "C; A" in rows_of(sheet)[0]["disputed"]
    returned(ranked_study, sheet, pick="C, A")
    assert finals(ranked_study) == {"pick": ("C", "A"), "best": "C"}


def test_the_page_takes_a_ranking_in_the_order_of_choosing(ranked_study, open_in_tab, tmp_path):
    page = start(open_in_tab, make_sheets(ranked_study, ["alice"], format="html").sheets["alice"])
    press(page, "2 3 1")
    assert highlighted(page) == "best"  # a whole ranking moves on
    press(page, "3 ArrowUp ArrowUp 2")
    assert (highlighted(page), page.text_content(".places").split()[2::2]) == ("pick", ["C", "A"])
    load_sheet(ranked_study, download(page, tmp_path), "alice")
    assert finals(ranked_study) == {"pick": ("C", "A"), "best": "C"}


@pytest.mark.parametrize(
    ("reply", "codes"),
    [
        ({"pick": ["C", "A"], "best": "C"}, {"pick": ("C", "A"), "best": "C"}),
        ({"pick": [], "best": None}, {"pick": UNCODABLE, "best": UNCODABLE}),
    ],
)
def test_a_model_coder_gives_a_ranking_or_says_that_there_is_none(ranked_study, sim, reply, codes):
    sim.configure(answer=json.dumps(reply), record=True)
    panoptes.code_auto(ranked_study)
    assert finals(ranked_study) == codes
    assert "C stood for: a plum" in str(sim.recorded())
    ranking = reply_schema(load_snapshot(ranked_study).codebook)["properties"]["pick"]
    assert ranking == {"type": "array", "items": {"type": "string", "enum": ["A", "B", "C"]}}


def test_a_questionnaire_has_a_code_for_each_item(tmp_path, sim):
    (tmp_path / "items.csv").write_text("id,text,keyed\nz,I wave.,+\ny,I hide.,-\nx,I sing.,+\n")
    codebook = 'version = "1"\n[codes.rating]\nquestion = "?"\nrange = [1, 5]\neach = "order"\n'
    sim.configure(answer="1. 5\n2. Pass.\n3. 4")
    run_study(tmp_path, QUESTIONNAIRE, codebook, SPEC + "[coders.rule]\nrules.rating = {}")
    assert finals(tmp_path) == {"rating_1": 5, "rating_3": 4}
    sim.configure(answer='{"rating_1": 1, "rating_2": null, "rating_3": 4}')
    panoptes.code_auto(tmp_path, coder="judge")
    assert finals(tmp_path) == {"rating_1": 5, "rating_2": UNCODABLE, "rating_3": 4}
    snapshot = load_snapshot(tmp_path)
    item = snapshot.codebook.codes[1].item
    levels = items_in(snapshot.answers[0].record.params, item.order)[item.label]
    assert levels == {"order": "fixed", "item": "y", "keyed": "-"}


def test_agreement_is_on_whole_rankings_and_on_first_places(tmp_path, sim):
    study = run_study(tmp_path, spec="epochs = 2\n" + SPEC)
    sheets = make_sheets(study, ["alice", "bob"], format="csv").sheets
    returned(study, sheets["alice"], pick="C; A; B", best="C")
    returned(study, sheets["bob"], pick="C; B; A", best="C")
    panoptes.report(study)
    confusion = pd.read_csv(next(study.rglob("confusion.csv"))).set_index("code")
    assert list(confusion.loc["pick", ["value_a", "value_b"]]) == ["C; A; B", "C; B; A"]
    assert list(confusion.loc["pick (first place)", ["value_a", "value_b"]]) == ["C", "C"]
    panoptes.seal(study)
    (sample, *_) = read_eval_log(next(study.rglob("*.eval"))).samples
    given = [one["value"] for one in sample.scores["pick"].metadata["coders"]]
    assert sorted(given) == [["C", "A", "B"], ["C", "B", "A"]]
