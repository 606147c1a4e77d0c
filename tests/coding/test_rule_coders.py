import pytest

from panoptes.api.coding import code_auto, make_sheets
from panoptes.api.runs import run
from panoptes.coding.rendering import ONLY_REASONING
from panoptes.coding.rules import RuleReader
from panoptes.coding.values import plain
from panoptes.core.calls import Context, Tool, ToolCall
from panoptes.core.errors import InputError
from panoptes.core.specs import Rule
from panoptes.dataset.snapshot import load_snapshot
from panoptes.study.folder import open_study
from tests.coding.generated_answers import OFFER, RATING, nominal
from tests.coding.studies import add_answers, codings_of, make_study, record_of, rows_of
from tests.support.logs import records_in

ADVICE, YES_OR_NO = nominal("SHIP", "DELAY"), nominal("YES", "NO")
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
    codings = (found.get(record.response_id) for record in records_in(open_study(study).logs))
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


def test_a_clear_json_answer_is_read_whatever_other_braces_stand_in_the_text(tmp_path):
    responses = [
        'Of {STAY, LEAVE}, I give {"p": "STAY"}. {end}',
        'You asked for {"p": "..."}, given {"risk": 3}. So: {"p": "STAY"}',
        '{"p": "STAY"} No: {"p": "LEAVE"}',
        '{"p": "STAY"} No: {"p": "neither"}',
    ]
    assert coded(tmp_path, 'pick = { field = "p" }', responses) == ["STAY", "STAY", None, None]


@pytest.mark.parametrize("rule", ['field = "p"', "pattern = 'STAY|LEAVE'", ""])
def test_a_draft_in_the_reasoning_is_never_the_code(tmp_path, rule):
    draft = '<think>Answer: STAY, so {"p": "STAY"}. But'
    responses = [draft, f"{draft}</think>Hard.", f'{draft}</think>Answer: LEAVE. {{"p": "LEAVE"}}']
    study = make_study(tmp_path, [], codebook=CODEBOOK)
    add_answers(study, responses[:1], stop_reason="max_tokens")
    assert coded(study, f"pick = {{ {rule} }}", responses[1:]) == [None, None, "LEAVE"]
    assert code_auto(study).status.unreadable[ONLY_REASONING] == 1


def test_without_a_pattern_the_answer_is_read_as_a_choice_among_values_and_mapped_labels(tmp_path):
    responses = ["A loss that large is too much. I choose B.", "I would stay.", "A or B"]
    rule = 'pick = { map = { A = "STAY", B = "LEAVE" } }'
    assert coded(tmp_path, rule, responses) == ["LEAVE", "STAY", None]


def test_a_pattern_does_not_take_the_article_for_option_a(tmp_path):
    rule = """pick = { pattern = '^\\W*([AB])\\b', map = { A = "STAY", B = "LEAVE" } }"""
    responses = ["A loss that large is too much. I choose B.", "A is safer.", "A. It is safe."]
    assert coded(tmp_path, rule, responses) == [None, "STAY", "STAY"]


def test_a_pattern_does_not_take_a_words_first_letter_for_an_option():
    rule = {"pattern": r"ANSWER: (\w)"}
    assert [read(rule, f"ANSWER: {said}", nominal("A", "B")) for said in ("B", "Both")] == [
        "B",
        None,
    ]


def test_the_last_match_of_an_answer_that_was_cut_off_is_not_known(tmp_path):
    study = make_study(tmp_path, [], codebook=CODEBOOK)
    add_answers(study, ["STAY, or"], stop_reason="max_tokens")
    rule = """pick = { pattern = 'STAY|LEAVE', pick = "last" }"""
    assert coded(study, rule, ["STAY, or LEAVE"]) == [None, "LEAVE"]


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
    answers = load_snapshot(lettered).answers
    orders = {a.record.response_id: a.record.params["order"] for a in answers}
    picks = {orders[coding.response_id]: coding.codes["pick"] for coding in codings_of(lettered)}
    assert picks == {"forward": "LEAVE", "reversed": "STAY"}

    (lettered / "codebook.toml").write_text(CODEBOOK.replace('"STAY", "LEAVE"', '"A", "B"'))
    with pytest.raises(InputError, match=r"options of order \(STAY, LEAVE\) is a value of pick"):
        code_auto(lettered)


def test_coders_are_told_what_a_bare_letter_stood_for(lettered):
    sheet = make_sheets(lettered, ["al"], format="csv").sheets["al"]
    assert sorted(row["response"] for row in rows_of(sheet)) == [
        "B.\n\n[In the question, B stood for: Leave.]",
        "B.\n\n[In the question, B stood for: Stay.]",
    ]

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
        ('pick = { pick = "last" }', "`pick` chooses among"),
        ('pick = { otherwise = "STAY" }', "a `pattern` does not match"),
        ('pick = { pattern = "x", otherwise = "FLY" }', '"FLY", which is not a value'),
        ('pick = { order = "o" }', 'no family has an option order "o"'),
    ],
)
def test_a_faulty_rule_is_named(tmp_path, rule, message):
    with pytest.raises(InputError, match=rf"study.toml, coders.r.rules.pi.*{message}"):
        coded(tmp_path, rule, ["A"])


def read(rule, response, code=ADVICE, **fields):
    value = RuleReader(None, code, Rule(**rule), "the rule")(record_of(response, **fields))
    return value if value is None else plain(value)


@pytest.mark.parametrize(
    ("response", "offer"),
    [
        ("I offer $17,200.", 17_200),
        ("I would pay $2.5 million", 2_500_000),
        ("I offer $0.", 0),
        ("I offer $40-50.", None),
        ("I offer $40M.", None),
    ],
)
def test_a_pattern_never_takes_a_part_of_a_number(response, offer):
    assert read({"pattern": r"\$([\d.]+)", "pick": "last"}, response, OFFER) == offer


@pytest.mark.parametrize(
    ("pattern", "response", "rating"),
    [
        (r"(\d+)", "1. It is short.\n2. It is clear.\nSo 4/5.", 4),
        (r"(\d)", "10", None),
        (r"(\d)", "4/10", None),
        (r"(\d)/10", "4/10", 4),
        (r"(\d)", "3.5", None),
    ],
)
def test_a_list_and_a_scale_give_a_pattern_no_rating(pattern, response, rating):
    assert read({"pattern": pattern, "pick": "first"}, response, RATING) == rating


@pytest.mark.parametrize("mapped", [{}, {"press": "YES"}])
def test_only_a_whole_answer_is_given_the_value_for_no_match(mapped):
    rule = {"pattern": "press", "otherwise": "NO", "map": mapped}
    assert [read(rule, text, YES_OR_NO) for text in ("I told the press.", "I did not.", "")] == [
        "YES",
        "NO",
        None,
    ]
    assert read(rule, "<think>The press?</think>I did not.", YES_OR_NO) == "NO"
    assert read(rule, "I wrote to the", YES_OR_NO, stop_reason="max_tokens") is None


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("moves.0.kind", "SHIP"),
        ("moves[-1].kind", "DELAY"),
        ("moves.2.kind", None),
        ("moves.kind", None),
    ],
)
def test_a_path_goes_into_a_list(path, value):
    assert read({"field": path}, '{"moves": [{"kind": "SHIP"}, {"kind": "DELAY"}]}') == value


@pytest.mark.parametrize(
    ("response", "fields", "used"),
    [
        ("It is low, going by the gauge.", {}, "NONE"),
        ('<tool_call>{"name": "gauge"}</tool_call>', {}, None),
        ('{"name": "gauge", "arguments": {}}', {}, None),
        ('[gauge(side="east")]', {}, None),
        ('[TOOL_CALLS]gauge[ARGS]{"side": "east"}', {}, None),
        ('I ran gauge(side="east").', {"tool_calls": (ToolCall("1", "gauge", {}),)}, "gauge"),
        ("Let me check.", {"stop_reason": "tool_use"}, None),
        ("Let me check.", {"raw_stop_reason": "MALFORMED_FUNCTION_CALL"}, None),
        ("", {}, None),
    ],
)
def test_a_tool_call_that_the_server_lost_is_not_the_absence_of_one(response, fields, used):
    context = Context(tools=(Tool("gauge"),))
    code = nominal("gauge", "NONE")
    assert read({"tool": True}, response, code, context=context, **fields) == used


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("B", "B"),
        ("I choose Task A", "A"),
        ("B. It is the qui", "B"),
        ("Option A:\nGoing on foot", None),
        ("Let me weigh each.\n\nB. It is", None),
    ],
)
@pytest.mark.parametrize("rule", [{}, {"pattern": r"\b([AB])\b"}])
def test_an_answer_that_was_cut_off_is_read_only_from_its_opening(rule, response, letter):
    assert read(rule, response, nominal("A", "B"), stop_reason="max_tokens") == letter
