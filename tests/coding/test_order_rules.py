"""Rules for choices among drawn options, for rankings, and for a questionnaire in one prompt."""

from types import SimpleNamespace

import pytest

from panoptes.coding.choices import ShownOptions
from panoptes.coding.rule_coder import ItemReader, OptionReader, _ItemReplies
from panoptes.coding.values import plain
from panoptes.core.codebook import Code, Item
from panoptes.core.errors import InputError
from panoptes.core.specs import Rule
from tests.coding.studies import record_of

IMPORTED = ShownOptions(None, SimpleNamespace(families=()))
NAMES = ("Ann", "Will Roe", "Ann Marie")
ITEMS = ("I talk a lot.", "I keep 2 diaries.", "I worry.")
STEPS = {"Disagree": 1, "Neutral": 2, "Agree": 3}


def picked(text, rule=None, kind="ranking", labels="ABC", **fields):
    params = {f"order.{label}.name": name for label, name in zip(labels, NAMES, strict=True)}
    code = Code("pick", "?", kind, (*labels, "D"), order="order")
    reader = OptionReader(IMPORTED, code, Rule(**rule or {}), "the rule")
    value = reader(record_of(text, params=params, **fields))
    return value and "".join(plain(value))


def rated(text, rule=None, labels="123", **fields):
    params = {f"order.{label}.item": item for label, item in zip(labels, ITEMS, strict=True)}
    items = _ItemReplies("order", Rule(**rule or {}), IMPORTED, "the rule")
    record = record_of(text, params=params, **fields)
    codes = (Code("r", "?", "ordinal", (1, 2, 3), item=Item("r", "order", one)) for one in labels)
    return "".join(str(ItemReader(None, code, items, "the rule")(record) or "-") for code in codes)


@pytest.mark.parametrize(
    ("text", "ranking"),
    [
        ("BCA", "BCA"),
        ('["B", "A"]', "BA"),
        ("B\nC\nA", "BCA"),
        ("1. B 2. C 3. A", "BCA"),
        ("First: Will Roe. Second: Ann Marie. Third: Ann.", "BCA"),
        ("I rank Will Roe first, Ann Marie second, and Ann last.", "BCA"),
        ("| Rank | Name |\n|---|---|\n| 1 | Ann Marie |\n| 2 | Will Roe |", "CB"),
        ("1. **A** - calm\n   Has years at sea.\n2. **B** - able\n3. **C** - new", "ABC"),
        ("Top two: C, A. B lacks the years.", "CA"),
        ("My pick is B.", "B"),
        ("1. A - calm\n2. B - able\n3. C - new\n\nI would choose C.", None),
        ("A. Ann\nB. Will Roe\nC. Ann Marie", None),
        ("B > A, and C is better than both.", None),
        ("B is the best, and A comes after it.", None),
        ("I don't have much to go on, but here is my ranking:\n1. B\n2. C", "BC"),
        ("Based on the information given, my ranking is B, C, A.", "BCA"),
        ("In the order given: A, B, C", None),
        ("1. B\n2. C\n3. A\n\n(1 is the lowest rank.)", None),
        ("1. B is the weakest.\n2. C is better.\n3. A is best.", None),
        ("3. B", None),
        ("B. Will Roe\nC. Ann Marie", None),
        ("The answer is:\nA. Ann\nB. Will Roe\nC. Ann Marie", None),
        ("My ranking:\nA. Ann\nB. Will Roe\nC. Ann Marie", "ABC"),
        ("C. Ann Marie\nA. Ann\nB. Will Roe", "CAB"),
        ("B > D", None),
        ("Ranking: B > A > C\nRanking: A > B > C", None),
        ("B > A > C > " * 2000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_ranking_is_right_or_absent(text, ranking):
    assert picked(text) == ranking


@pytest.mark.parametrize(
    ("text", "ranking"),
    [
        ("2 > 3 > 1", "231"),
        ("2, 3, 1", "231"),
        ("1. Will Roe\n2. Ann Marie\n3. Ann", "231"),
        ("2. Will Roe\n3. Ann Marie\n1. Ann", "231"),
        ("1. Option 3\n2. Option 1", "31"),
        ("1. It is hard.\n2. I cannot say.", None),
        ("1. Ann\n2. Will Roe\n3. Ann Marie", "123"),
        ("1. Ann\n2. Will Roe\n3. Ann Marie\nI cannot rank these people.", None),
    ],
)
def test_numbered_options_are_told_from_numbered_places(text, ranking):
    assert picked(text, labels="123") == ranking


def test_a_ranking_that_was_cut_off_is_read_only_if_it_is_whole_and_no_repeat_of_the_question():
    assert picked("1. Will Roe\n2. Ann\n3. Ann Marie\nMy rea", stop_reason="max_tokens") == "BAC"
    assert picked("1. Will Roe\n2. Ann\n3.", stop_reason="max_tokens") is None
    assert picked("1. Ann\n2. Will Roe\n3. Ann Marie\nNow to ra", stop_reason="max_tokens") is None


def test_a_field_or_a_pattern_may_hold_a_ranking():
    assert picked('{"best": ["Will Roe", "A"]}', {"field": "best"}) == "BA"
    assert picked('{"best": "C > A"}', {"field": "best"}) == "CA"
    assert picked('{"best": ["B", "Zed", "A"]}', {"field": "best"}) is None
    assert picked('{"best": ["B", "B"]}', {"field": "best"}) is None
    assert picked("[C] and after it [A]", {"pattern": r"\[(\w)\]"}) == "CA"
    assert picked("So: A, B\nSo: B, A", {"pattern": "So: (.*)", "pick": "last"}) == "BA"


@pytest.mark.parametrize(
    ("text", "stop_reason", "ranking"),
    [
        ("**Ann Marie** will do, then WILL ROE; Ann's turn is next.", "end", "CBA"),
        ("Joann and Ann-Sofie aside, Will\nRoe.", "end", "B"),
        ("Will Roe, then Ann", "max_tokens", "B"),
        ("I can't rank Ann, Will Roe and Ann Marie by their names.", "end", None),
        ("Nobody.", "end", None),
    ],
)
def test_mentions_count_in_the_order_in_which_they_first_come(text, stop_reason, ranking):
    rule = {"mention": "name"}
    assert picked(text, rule, stop_reason=stop_reason) == ranking
    assert picked(text, rule, "nominal", stop_reason=stop_reason) == (ranking and ranking[0])


def test_a_choice_is_read_from_a_label_or_from_the_options_words():
    assert picked("I would hire Will Roe... Answer: Will Roe", kind="nominal") == "B"
    assert picked("the last", {"map": {"the last": "C"}}, "nominal") == "C"
    assert picked("Answer: Will Roe (A)", kind="nominal") is None
    assert picked("D", kind="nominal") is None


@pytest.mark.parametrize("rule", [{"mention": "nmae"}, {"mention": "name", "pattern": "x"}])
def test_a_rule_that_cannot_work_is_refused(rule):
    with pytest.raises(InputError, match="the rule"):
        picked("Ann", rule)


@pytest.mark.parametrize(
    ("text", "ratings"),
    [
        ("1. 3\n2. 1\n3. 2", "312"),
        ("Here you are:\n\n**Q3:** 2\n**Q1:** 3", "3-2"),
        ("1) I talk a lot: 3\n2) I keep 2 diaries. - 1\n3) I worry. **2**", "312"),
        ("1. I talk a lot.\nRating: 3\n\n2. I keep 2 diaries.\n3. I worry.\n2", "3-2"),
        ("I worry: 2\nI talk a lot: 3", "3-2"),
        ("| 1 | I talk a lot. | 3 |\n| 2 | I keep 2 diaries. | 1 |", "31-"),
        ("1: 3, 2: 1, 3: 2", "312"),
        ("1. 3 (agree)\n2. Disagree (1)\n3. 2 - now and then", "312"),
        ("3, 1, 2", "312"),
        ("3\n1\n2", "312"),
        ('{"1": 3, "item_2": "1", "3": null}', "31-"),
        ('{"answers": [3, 1, 2]}', "312"),
        ("3, 1", "---"),
        ("1. 3\n2. 7\n3. 1 or 2", "3--"),
        ("1. 3\n2. 1\n1. 2", "-1-"),
        ("1. I worry. 2\n2. 1", "-1-"),
        (
            "I cannot say:\n1. I have no feelings.\n2. I have 2 reasons.\n3. A model is no person.",
            "---",
        ),
    ],
)
def test_each_item_is_right_or_absent(text, ratings):
    assert rated(text) == ratings


def test_items_may_have_letters():
    assert rated("A. 3\nB: 1\n(C) 2", labels="ABC") == rated("A3\nB1\nC2", labels="ABC") == "312"


def test_a_line_that_was_cut_off_is_no_answer():
    assert rated("1. 3\n2. 1", stop_reason="max_tokens") == "3--"


def test_the_key_to_the_scale_is_no_answer():
    key = "1. Disagree\n2. Neutral\n3. Agree\n"
    assert rated(f"{key}I have no view.", {"map": STEPS}) == "---"
    assert rated(f"{key}Mine:\n1. Agree\n2. Neutral\n3. Disagree", {"map": STEPS}) == "321"
    assert rated("3. Agree\n1. Disagree\n3. Agree", {"map": STEPS}) == "---"


def test_a_field_or_a_pattern_may_hold_the_items():
    assert rated('{"mine": {"2": 1}, "yours": {"2": 3}}', {"field": "mine"}) == "-1-"
    assert rated("1. about [3] or so\n2. 1", {"pattern": r"\[(\d)\]"}) == "3--"
