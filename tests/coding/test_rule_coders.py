import pytest

from panoptes.api.coding import code_auto, make_sheets
from panoptes.api.sweeps import run
from panoptes.core.errors import InputError
from panoptes.generation.answers import current_answers
from panoptes.study.folder import open_study
from tests.coding.studies import codings_of, make_study

CODEBOOK = """\
version = "1"
[codes.pick]
question = "?"
values = ["STAY", "LEAVE"]
[codes.picks]
question = "?"
values = ["STAY", "LEAVE"]
multiple = true
"""


def coded(tmp_path, rule, responses):
    study = make_study(tmp_path, responses, codebook=CODEBOOK, spec=f"[coders.r]\nrules.{rule}")
    status = code_auto(study).status
    found = {coding.response_id: coding for coding in codings_of(study)}
    assert (status.kind, status.coded, status.remaining) == ("rule", len(found), 0)
    assert not (study / "logs/coders.jsonl").exists()
    codings = (found.get(record.response_id) for record in open_study(study).logs.records())
    return [coding and next(iter(coding.codes.values())) for coding in codings]


def test_a_pattern_codes_what_is_clear_and_leaves_the_rest(tmp_path):
    rule = """pick = { pattern = '\\b([A-C])\\b', map = { A = "STAY", B = "LEAVE" } }"""
    responses = ["B", "**A**, yes: A.", "A or B", "C", "No.", ""]
    assert coded(tmp_path, rule, responses) == ["LEAVE", "STAY", None, None, None, None]


def test_a_json_field_is_read_wherever_the_object_stands(tmp_path):
    responses = ['```json\n{"a": {"b": "stay"}}\n```', '{"a": {"b": "fly"}}', '{"a": 1}', '{"a": {']
    assert coded(tmp_path, 'pick = { field = "a.b" }', responses) == ["STAY", None, None, None]


def test_a_multiple_code_takes_all_that_are_named(tmp_path):
    responses = ['{"p": ["leave", "stay"]}', '{"p": []}', '{"p": ["stay", "fly"]}', "{}"]
    expected = [("STAY", "LEAVE"), (), None, None]
    assert coded(tmp_path, 'picks = { field = "p" }', responses) == expected


@pytest.fixture
def lettered(tmp_path, simulator):
    """A study whose options move around, and whose every answer is a bare letter."""
    simulator(answer="B.").env()
    spec = (
        'families = ["f.toml"]\n[models.m]\nmodel = "sim/m"\n'
        '[coders.r]\nrules.pick = { order = "order" }'
    )
    study = make_study(tmp_path, [], codebook=CODEBOOK, spec=spec)
    (study / "f.toml").write_text(
        'name = "f"\nversion = 1\ntitle = "F"\ntemplate = "{{ order }}"\n[factors]\n'
        '[orders.order]\noptions = { STAY = "Stay.", LEAVE = "Leave." }'
    )
    run(study)
    return study


def test_a_letter_is_mapped_back_through_the_option_order(lettered):
    answers = current_answers(open_study(lettered))
    orders = {a.record.response_id: a.record.params["order"] for a in answers}
    picks = {orders[coding.response_id]: coding.codes["pick"] for coding in codings_of(lettered)}
    assert picks == {"forward": "LEAVE", "reversed": "STAY"}

    (lettered / "codebook.toml").write_text(CODEBOOK.replace('"STAY", "LEAVE"', '"A", "B"'))
    with pytest.raises(InputError, match=r"options of order \(STAY, LEAVE\) is a value of pick"):
        code_auto(lettered)


def test_coders_who_could_not_tell_what_a_letter_stood_for_are_warned_of(lettered):
    (warning,) = make_sheets(lettered, ["al"], format="csv").warnings
    assert warning.endswith("--recode round-1 --show prompt.")
    assert make_sheets(lettered, ["al"], format="csv", recode=1, show="prompt").warnings == ()
    with (lettered / "study.toml").open("a") as file:
        file.write('\n[coders.j]\nmodel = "sim/j"\ntries = 1')
    assert code_auto(lettered, "j").warnings[0].endswith('Give j show = "prompt".')

    family = lettered / "f.toml"
    family.write_text(family.read_text().replace("Stay.", "Remain."))
    with pytest.raises(InputError, match=r"no logged answer matches the specs\. Undo the edit"):
        make_sheets(lettered, ["al"])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("pik = {}", 'Did you mean "pick"'),
        ("pick = { pattern = '(' }", "pattern is not valid"),
        ('pick = { pattern = "\\bA" }', "single quotes"),
        ('pick = { map = { A = "FLY" } }', '"FLY", which is not a value'),
        ('pick = { order = "o" }', 'no family has an option order "o"'),
    ],
)
def test_a_faulty_rule_is_named(tmp_path, rule, message):
    with pytest.raises(InputError, match=rf"study.toml, coders.r.rules.pi.*{message}"):
        coded(tmp_path, rule, ["A"])
