"""Importing a questionnaire that has a row for each respondent, and a column for each item."""

import json

import pandas as pd
import pytest

from panoptes.api.reports import report, tidy
from panoptes.api.studies import import_responses
from panoptes.core.errors import InputError
from tests.analysis.studies import table_of
from tests.support.needs import reference_data

CODEBOOK = """
version = "1"
[codes.rating]
question = "Which rating?"
range = [1, 6]
reverse = { reversed = true }
"""
STUDY = """
codebook = "codebook.toml"
coders.rule.rules.rating = {}
analysis.scales = { items = "item", by = "scale" }
"""
ANSWERS = "tone,Q1,Q2,Q3\nkind,1,6,2\nkind,,5,3\nkind,4.0,NA,4\nkind,5,2,5\nkind,6,1,5\n"
ITEMS = "id,scale,reversed,text\nQ1,joy,false,I sing.\nQ2,joy,true,I sulk.\nQ3,joy,false,I hum.\n"


def wide(root, answers=ANSWERS, items=ITEMS):
    files = {"codebook.toml": CODEBOOK, "study.toml": STUDY, "a.csv": answers, "items.csv": items}
    for name, text in files.items():
        (root / name).write_text(text, encoding="utf-8")
    return root


def test_a_skipped_item_leaves_each_respondents_answers_together(tmp_path):
    root = wide(tmp_path)
    done = import_responses(root, root / "a.csv", model="m", items=root / "items.csv")
    assert (done.added, done.failed) == (13, 2)
    again = import_responses(root, root / "a.csv", model="m", items=str(root / "items.csv"))
    assert (again.added, again.failed) == (0, 0)
    made = report(root)
    scores = table_of(made, "items").groupby("respondent").score.first().dropna()
    assert sorted(scores) == pytest.approx([4 / 3, 5, 17 / 3])
    [row] = table_of(made, "scales").itertuples()
    assert row.n == 3
    assert row.alpha > 0.9  # a row is one sitting, though only the epoch tells rows apart


def test_skipped_items_are_not_told_as_lost_rows_or_as_a_sweep_to_continue(tmp_path):
    root = wide(tmp_path, ANSWERS.replace(",,5,3", ",,,3"))
    done = import_responses(root, root / "a.csv", model="m", items=root / "items.csv")
    assert done.warnings == (
        "Items were skipped in 2 rows (rows 3, 4). Only those items count as missing.",
    )
    assert list(report(root).warnings) == [
        "The imports lack 3 answers: 3 of m. They count as missing."
    ]


@pytest.mark.parametrize("items", ["Q1:Q3", "q1, Q2:q3", ["Q1", "Q2", "Q3"]])
def test_items_can_be_listed_by_their_headers(tmp_path, items):
    root = wide(tmp_path)
    codes = {"codes": {"rating": "rating"}, "coder": "kim"}
    import_responses(root, root / "a.csv", model="m", items=items, **codes)
    found = tidy(root).groupby("item")["rating.person.kim"].sum()
    assert found.to_dict() == {"Q1": 16, "Q2": 14, "Q3": 19}


@pytest.mark.parametrize(
    ("items", "table", "words"),
    [
        ("Q1:Q4", ITEMS, 'no column "Q4"'),
        ("items.csv", ITEMS + "Q9,joy,false,I nap.\n", "has no column for Q9"),
        ("items.csv", ITEMS.replace("Q3,joy", "Q3,"), '"scale" is sometimes empty'),
        ("items.csv", ITEMS.replace("scale", "tone"), "both a column of the answers"),
        ((), ITEMS, "give --items"),
    ],
)
def test_a_fault_in_the_items_is_named(tmp_path, monkeypatch, items, table, words):
    monkeypatch.chdir(wide(tmp_path, items=table))
    with pytest.raises(InputError, match=words):
        import_responses(".", "a.csv", model="m", items=items)
    assert not (tmp_path / "logs").exists()


def test_the_five_alphas_of_the_bfi_are_those_of_psych(tmp_path):
    """The data are Revelle, Wilt and Rosenthal's (2010), from the R package psych."""
    folder, root = reference_data("choices"), wide(tmp_path)
    import_responses(root, folder / "bfi.csv", model="people", items=folder / "bfi_items.csv")
    found = table_of(report(root), "scales").set_index("scale")
    expected = pd.DataFrame(json.loads((folder / "expected.json").read_text())["bfi"]["scales"]).T
    names = {"n": "complete", "alpha_low": "feldt_low", "alpha_high": "feldt_high"}
    for column in ("n", "mean", "sd", "alpha", "alpha_low", "alpha_high"):
        theirs = expected[names.get(column, column)].to_dict()
        assert found[column].to_dict() == pytest.approx(theirs, abs=1e-7)
    assert found.note.isna().all()


def test_weighted_respondents_stay_apart_without_a_factor_that_names_them(tmp_path):
    answers = "weight,Q1,Q2,Q3\n1,1,6,1\n2,3,4,3\n2,5,2,5\n3,6,1,6\n4,2,,2\n"
    root = wide(tmp_path, answers)
    (root / "study.toml").write_text(f'{STUDY}analysis.weights = "weight"\n')
    import_responses(root, root / "a.csv", model="m", items=root / "items.csv", factors=["weight"])
    [row] = table_of(report(root), "scales").itertuples()
    assert row.n == 4  # the last skipped an item
    assert row.mean == pytest.approx((1 * 1 + 2 * 3 + 2 * 5 + 3 * 6) / 8)


def test_an_effect_on_a_score_is_weighted_without_a_factor_that_names_respondents(tmp_path):
    rows = [("kind", 1, 1), ("kind", 3, 5), ("rude", 1, 4), ("rude", 1, 2), ("rude", 2, 1)]
    lines = "".join(f"{tone},{weight},{n},{7 - n},{n}\n" for tone, weight, n in rows)
    root = wide(tmp_path, f"tone,weight,Q1,Q2,Q3\n{lines}")
    (root / "study.toml").write_text(f'{STUDY}analysis.weights = "weight"\n')
    factors = ["tone", "weight"]
    import_responses(root, root / "a.csv", model="m", items=root / "items.csv", factors=factors)
    effects = table_of(report(root), "effects").query("outcome == 'rating:joy' and model == 'all'")
    assert effects.estimate.item() == pytest.approx((4 + 2 + 2) / 4 - (1 + 15) / 4)


def test_a_second_header_is_not_taken_for_a_respondent(tmp_path):
    root = wide(tmp_path, ANSWERS.replace("Q3\n", "Q3\nTone,I sing.,I sulk.,I hum.\n"))
    with pytest.raises(InputError, match="row 2: this looks like a second header"):
        import_responses(root, root / "a.csv", model="m", items=root / "items.csv")


@pytest.mark.parametrize("stray", ["R", "yes"])
def test_a_stray_key_withholds_the_score_rather_than_leave_an_item_unreversed(tmp_path, stray):
    answers = "Q1,Q2,Q3,Q4\n1,6,2,5\n5,2,5,1\n"
    root = wide(tmp_path, answers, f"{ITEMS}Q4,joy,{stray},I mope.\n")
    import_responses(root, root / "a.csv", model="m", items=root / "items.csv")
    made = report(root)
    assert table_of(made, "scales").empty
    assert any("one may mean reversed" in warning for warning in made.warnings)
