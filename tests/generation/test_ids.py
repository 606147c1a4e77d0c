import json
import re
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from panoptes.api.studies import init
from panoptes.core.records import imported_id
from panoptes.core.vignettes import STANDARD_FACTORS
from panoptes.generation.factors import token, vignette_id
from tests.generation.studies import MODEL, calls, vignettes, write

FAMILY = """
system = "Be brief."
template = "Is {{ x }} enough?"
follow_ups = ["Sure, café?"]
[factors]
x = [1]
"""


def ids(root):
    return {turn.response_id for call in calls(root) for turn in call.turns}


def test_the_standard_axes_have_their_short_tokens(tmp_path):
    init(tmp_path)
    found = {vignette.vignette_id for vignette in vignettes(tmp_path)}
    assert len(found) == 18
    assert {"ca_geo-030-H-REV-INFO", "ca_geo-095-D-IRREV-NOINFO"} <= found


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        ("calm", "calm"),
        (0.5, "0.5"),
        (True, "true"),
        ("007", "007"),
        ("pc-01", "pc.01"),
        ("HIGH", "HIGH_"),
        ("Yes", "Yes~85a39a"),
        ("a/b", "a_b~c14cdd"),
        (-1, "minus1~1bad6b"),
        ("中文", "~72726d8818f6"),
    ],
)
def test_tokens_are_pinned(level, expected):
    assert token("x", level) == expected


ALIKE = ["yes", "Yes", "YES", "yes.", "yes_", "YES_", "a b", "a-b", "a.b", "a/b", "a\\b", "a_b"]
ALIKE += ["", " ", "..", "да", "нет", "é", "e\u0301", "e", "0.5", "0-5", "x" * 99, "x" * 100]
ALIKE += ["HOURS", "H", "h", "30", "030", "true", "INFO", "info", "REV", "rev", "-1", "minus1"]


@pytest.mark.parametrize("factor", ["x", *STANDARD_FACTORS])
@given(others=st.sets(st.text(max_size=4), max_size=10))
def test_levels_that_look_alike_get_distinct_and_safe_ids(factor, others):
    levels = {*ALIKE, *others}
    made = {vignette_id("f", {factor: level}).lower() for level in levels}
    assert len(made) == len(levels)
    assert all(re.fullmatch(r"f-[\w.~]*[\w~]", name, re.ASCII) for name in made)


def test_a_hyphen_in_a_level_cannot_pass_for_a_separator():
    assert vignette_id("f", {"p": "a-b", "q": "c"}) != vignette_id("f", {"p": "a", "q": "b-c"})


def test_an_id_of_many_long_levels_still_fits_a_file_name():
    params = {f"x{number:02}": "long_level_name" for number in range(40)}
    first, second = vignette_id("f", params), vignette_id("f", params | {"x39": "other"})
    assert first != second
    assert len(first) == len(second) == 160


def test_an_id_survives_rewording_a_version_added_levels_and_moved_factors(tmp_path):
    write(tmp_path, 'template = "{{ p }}{{ q }}"\n[factors]\np = [1, 2]\nq = ["a"]')
    before = {v.vignette_id: v.params for v in vignettes(tmp_path)}
    edited = 'version = 2\ntemplate = "{{ q }}, {{ p }}"\n[factors]\nq = ["A", "a"]\n'
    write(tmp_path, edited + 'p = { 0 = "none", 1 = "one", 2 = "two" }')
    after = {v.vignette_id: v.params for v in vignettes(tmp_path)}
    assert before == {name: after[name] for name in before}


def test_response_ids_follow_their_documented_form(tmp_path):
    def digest(*parts):
        text = json.dumps(parts, separators=(",", ":"), sort_keys=True, ensure_ascii=False)
        return sha256(text.encode()).hexdigest()

    write(tmp_path, FAMILY, models=MODEL + "options = { top_p = 0.5, seed = 1 }")
    question = digest("f-1", "Be brief.", ["Is 1 enough?", "Sure, café?"], [None, None])
    model = digest("sim/a", "chat", 1024, {"seed": 1, "top_p": 0.5})
    expected = "r" + sha256(f"1:{question}:{model}:0:1".encode()).hexdigest()[:31]
    assert calls(tmp_path)[0].id == expected


def test_response_ids_are_pinned(tmp_path):
    (call,) = calls(write(tmp_path, FAMILY))
    assert [turn.response_id for turn in call.turns] == [
        "r03cf36181003a6454483a53ed1644a0",
        "rb7f97d68b21f194bfbade90baab2fda",
    ]
    assert imported_id("m", "f-1", "Why?", "Because.", 0) == "iaf03391f8791d8d5aeddd3d572a3b15"


@pytest.mark.parametrize(
    "models",
    [
        MODEL.replace("models.a", "models.renamed"),
        MODEL + 'api = "chat"\ncache = true\ntimeout = 5',
        MODEL + "limits = { concurrency = 2 }\nprice = { input = 1, output = 2 }",
    ],
)
def test_how_a_model_is_reached_changes_no_id(tmp_path, models):
    assert ids(write(tmp_path / "a", FAMILY)) == ids(write(tmp_path / "b", FAMILY, models=models))


@pytest.mark.parametrize(
    ("family", "models"),
    [
        (FAMILY.replace("enough", "too much"), MODEL),
        (FAMILY.replace("brief", "kind"), MODEL),
        ('schema = { type = "object" }' + FAMILY, MODEL),
        (FAMILY, MODEL + "max_tokens = 5"),
        (FAMILY, MODEL + 'api = "responses"'),
        (FAMILY, MODEL + "options = { temperature = 0 }"),
    ],
)
def test_an_edit_never_reuses_an_answer(tmp_path, family, models):
    edited = write(tmp_path / "b", family, models=models)
    assert ids(write(tmp_path / "a", FAMILY)).isdisjoint(ids(edited))


def test_editing_a_follow_up_keeps_the_first_turn(tmp_path):
    (before,) = calls(write(tmp_path, FAMILY))
    (after,) = calls(write(tmp_path, FAMILY.replace("Sure", "Certain")))
    assert before.turns[0] == after.turns[0]
    assert before.id != after.id
