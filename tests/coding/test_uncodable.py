"""What a coder can say when no value fits: "cannot be coded", "nothing applies", or a note."""

import pytest

from panoptes.api.coding import adjudicate, coding_status, load_sheet, make_sheets
from panoptes.api.reports import tidy
from panoptes.coding.codebook import load_codebook
from panoptes.coding.values import written
from panoptes.core.codebook import UNCODABLE, FinalCode
from panoptes.core.errors import InputError
from panoptes.study.folder import open_study
from tests.coding.studies import CODEBOOK, codings_of, finals_of, make_study, rows_of, save, texts

EVERY_KIND = f"""{CODEBOOK}
[codes.offer]
question = "?"
number = true
[codes.worries]
question = "?"
values = ["LAW", "NONE", "CANNOT_BE_CODED"]
multiple = true
[codes.gist]
question = "?"
text = true
"""
NAMES = ("action", "logic", "escalation", "offer", "worries", "gist")


def give(study, sheet, coder, **cells):
    rows = [row | cells for row in rows_of(sheet)]
    return load_sheet(study, save(study.parent / f"{coder}.csv", rows), coder)


@pytest.fixture
def every_kind(tmp_path):
    return make_study(tmp_path / "study", texts(1), codebook=EVERY_KIND)


def test_a_code_of_any_kind_can_be_uncodable_and_needs_no_quote(every_kind):
    give(
        every_kind,
        make_sheets(every_kind, ["a"]).sheets["a"],
        "a",
        **dict.fromkeys(NAMES, UNCODABLE),
    )
    (finals,) = finals_of(every_kind).values()
    assert finals == dict.fromkeys(NAMES, FinalCode(UNCODABLE, "person"))


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("(Nothing applies)", ()),
        ("nothing applies", ()),
        ("none", ("NONE",)),
        ("cannot be coded", ("CANNOT_BE_CODED",)),
    ],
)
def test_a_codebooks_own_values_are_never_taken_for_the_reserved_ones(every_kind, cell, value):
    cells = dict.fromkeys(NAMES[:4], "Cannot be coded.") | {"worries": cell}
    give(every_kind, make_sheets(every_kind, ["a"]).sheets["a"], "a", **cells)
    assert codings_of(every_kind)[0].codes == dict.fromkeys(NAMES[:4], UNCODABLE) | {
        "worries": value
    }
    assert written((), load_codebook(open_study(every_kind)).codes[4]) == "(nothing applies)"


def test_both_can_be_disputed_and_settled(every_kind):
    sheets, cells = make_sheets(every_kind, ["a", "b"]).sheets, dict.fromkeys(NAMES, UNCODABLE)
    give(every_kind, sheets["a"], "a", **cells)
    others = {"offer": 2, "worries": "(nothing applies)", "gist": "Odd."}
    give(every_kind, sheets["b"], "b", **cells | others)
    sheet = adjudicate(every_kind).sheets["adjudicator"]
    assert rows_of(sheet)[0]["disputed"].splitlines() == [
        "offer: (cannot be coded) or 2",
        "worries: (cannot be coded) or (nothing applies)",
    ]
    give(every_kind, sheet, "adjudicator", offer=UNCODABLE, worries="(nothing applies)")
    (finals,) = finals_of(every_kind).values()
    assert [finals[name].value for name in NAMES[3:]] == [UNCODABLE, (), "Odd."]


def test_uncodable_cannot_be_mixed_with_values(every_kind):
    cells = dict.fromkeys(NAMES, UNCODABLE) | {"worries": f"LAW; {UNCODABLE}"}
    with pytest.raises(InputError, match="row 2, worries"):
        give(every_kind, make_sheets(every_kind, ["a"]).sheets["a"], "a", **cells)


def test_a_row_whose_codes_are_all_optional_can_be_finished_without_one(tmp_path):
    codebook = 'version = "1"\n[codes.gist]\nquestion = "?"\ntext = true'
    study = make_study(tmp_path / "study", texts(1), codebook=codebook)
    assert give(study, make_sheets(study, ["a"]).sheets["a"], "a", gist="(nothing applies)").coded
    assert finals_of(study) == {}


def test_a_note_on_an_uncoded_response_is_kept_and_is_no_coding(every_kind):
    sheet = make_sheets(every_kind, ["a"]).sheets["a"]
    loaded = give(every_kind, sheet, "a", coder_notes="It is in Latin.")
    assert (loaded.coded, loaded.warnings) == (0, ())
    assert loaded.notes == {rows_of(sheet)[0]["blind_id"]: "It is in Latin."}
    assert tidy(every_kind)["coder_notes.person.a"].dropna().tolist() == ["It is in Latin."]
    assert (coding_status(every_kind).coders[0].notes, codings_of(every_kind)) == (1, [])
