import pytest

from panoptes.api.reports import report
from tests.analysis.studies import code, crossed, imported, yes_if
from tests.support.browsers import chromium_only


@pytest.mark.parametrize(
    ("unsteady", "sentence"),
    [
        (
            {"m": 1, "n": 0},
            "Asking again seldom changed the answer. Between two answers to one prompt, choice "
            "differed 7% of the time for m and 0% of the time for n.",
        ),
        (
            {"m": 1, "n": 2},
            "Asking again sometimes changed choice for n. Between two answers to one prompt, "
            "choice differed 14% of the time for n.",
        ),
        (
            {"m": 7, "n": 1},
            "Asking again often changed choice for m. Between two answers to one prompt, "
            "choice differed 50% of the time for m.",
        ),
    ],
)
def test_how_often_asking_again_changed_the_answer_is_true_of_each_model_named(
    tmp_path, unsteady, sentence
):
    study = imported(tmp_path, crossed(model="mn", item=range(14), epoch=range(2)))
    code(study, {"ann": yes_if(study, lambda r: r.epoch and int(r["item"]) < unsteady[r.model])})
    assert sentence in report(study).findings


@chromium_only
def test_unread_answers_and_an_unchecked_rule_are_on_the_first_screen(tmp_path, open_in_tab):
    table = crossed(model="m", tone="ab", epoch=range(20))
    table["response"] = ["Hmm." if n < 3 else "YES" if n % 2 else "NO" for n in table.epoch]
    made = report(imported(tmp_path, table, settings="coders.read.rules.choice = {}"))
    limits = open_in_tab(made.page).locator("aside .limit").all_inner_texts()
    assert "6 of 40 planned answers lack a code for choice." in limits
    assert "No person has checked the automatic codes." in limits


@pytest.mark.parametrize(("size", "lead"), [(10, "on too few responses to be sure"), (400, "well")])
def test_agreement_is_called_good_only_on_enough_responses(tmp_path, size, lead):
    study = imported(tmp_path, crossed(model="m", item=range(size)))
    ann = yes_if(study, lambda r: int(r["item"]) % 2)
    bob = yes_if(study, lambda r: int(r["item"]) % 2 or int(r["item"]) == 0)
    code(study, {"ann": ann, "bob": bob})
    (said,) = (one for one in report(study).findings if "Krippendorff" in one)
    assert lead in said


@pytest.mark.parametrize(("marked", "lead"), [(0.3, "hints at the model"), (1, "gives the model")])
def test_a_small_leak_of_style_is_not_called_a_large_one(tmp_path, marked, lead):
    table = crossed(model="mn", item=range(300))
    is_marked = (table.model == "m") & (table.item % 10 < 10 * marked)
    table["response"] = ["YES, certainly." if own else "YES, I think." for own in is_marked]
    made = report(imported(tmp_path, table, settings="coders.read.rules.choice = {}"))
    assert any(said.startswith(f"Style {lead}") for said in made.findings)


@pytest.mark.parametrize(
    ("yeses", "words"),
    [(510, "50% with letter and 51% without letter (+1 point,"), (520, "(+2 points,")],
)
def test_one_point_is_singular_and_a_level_named_with_reads_as_english(tmp_path, yeses, words):
    table = crossed(model="m", letter=["with", "without"], epoch=range(1000))
    is_yes = table.epoch < table.letter.map({"with": 500, "without": yeses})
    table["response"] = is_yes.map({True: "YES", False: "NO"})
    made = report(imported(tmp_path, table, settings="coders.read.rules.choice = {}"))
    assert words in made.findings[0]
