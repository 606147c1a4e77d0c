import pytest

from panoptes.api.coding import code_auto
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


def test_a_letter_is_mapped_back_through_the_option_order(tmp_path, simulator):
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
    orders = {
        a.record.response_id: a.record.params["order"] for a in current_answers(open_study(study))
    }
    picks = {orders[coding.response_id]: coding.codes["pick"] for coding in codings_of(study)}
    assert picks == {"forward": "LEAVE", "reversed": "STAY"}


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
