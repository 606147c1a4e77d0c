"""Planted choices, rankings and ratings have the distributions that the docs give."""

import json
from collections import Counter
from math import exp
from statistics import correlation, mean

import msgspec
import pytest

from panoptes.core.errors import InputError
from panoptes.simulator.answers import compose
from panoptes.simulator.exchange import Prompt
from panoptes.simulator.schemas import Schema
from panoptes.simulator.settings import Settings, changed

FRUIT = {"worths": {"pear": 1.0, "ripe": 0.5, "ripe plum": -1.0}, "positions": [0.3]}
MENU = "A. A fig\nB. A pear,\nripe\nC. A ripe plum\n\n"
WARMTH = {
    "traits": {"warmth": {"mean": 0.5, "items": ["I wave."], "reversed": ["I hide."]}},
    "personas": {"hermit": {"warmth": -1.0}},
}


def answers(plant, prompt, count, system="", schema=None, model="m"):
    settings = changed(Settings(), {"plants": [plant]})
    question = Prompt(
        model=model,
        system=system,
        messages=(prompt,),
        max_tokens=None,
        schema=schema and msgspec.convert(schema, Schema),
    )
    return [compose(question, settings, f"{system}{prompt}{n}") for n in range(count)]


def test_rankings_follow_plackett_luce():
    counts = Counter(answers(FRUIT, f"{MENU}Rank them, with letters only.", 3000))
    a, b, c = exp(0.3), exp(1.5), exp(-1)
    assert counts["B > A > C"] / 3000 == pytest.approx(b / (a + b + c) * a / (a + c), abs=0.025)
    assert counts["A > C > B"] / 3000 == pytest.approx(a / (a + b + c) * c / (b + c), abs=0.01)


def test_the_prompt_decides_how_many_places_are_given():
    assert set(answers(FRUIT, f"{MENU}Give one letter.", 200)) == {"A", "B", "C"}
    assert {len(one) for one in answers(FRUIT, f"{MENU}Rank the top two, letters only.", 9)} == {5}
    ranking = {"type": "array", "items": {"enum": ["A", "B", "C"]}}
    schema = {"type": "object", "properties": {"order": ranking}}
    for reply in answers(FRUIT, f"{MENU}Rank them.", 9, schema=schema):
        assert sorted(json.loads(reply)["order"]) == ["A", "B", "C"]


def test_a_plant_may_be_for_one_model():
    plant, prompt = {"worths": {"fig": 50}, "model": "heron"}, f"{MENU}Give one letter."
    assert set(answers(plant, prompt, 50, model="heron")) == {"A"}
    assert set(answers(plant, prompt, 50, model="kestrel")) != {"A"}


def test_a_persona_keeps_its_trait_in_separate_calls():
    def ratings(item, who):
        prompt = f"{item} From 1 to 7, give one number."
        return [int(answers(WARMTH, prompt, 1, f"You are {who} {n}.")[0]) for n in range(300)]

    waves, hides = ratings("I wave.", "baker"), ratings("I hide.", "baker")
    assert (mean(waves), mean(hides)) == pytest.approx((4.5, 3.5), abs=0.15)
    assert correlation(waves, hides) < -0.3
    assert mean(ratings("I wave.", "hermit")) == pytest.approx(3.5, abs=0.15)


def test_one_prompt_gets_a_line_for_each_item():
    replies = answers(WARMTH, "Rate each from 1 to 7.\n\nA. I hide.\nB. I wave.", 300)
    rows = [dict(line.split(". ") for line in reply.splitlines()) for reply in replies]
    hides, waves = ([int(row[label]) for row in rows] for label in "AB")
    assert correlation(waves, hides) < -0.3


def test_the_order_of_the_items_makes_no_new_persona():
    def mean_of_waving(prompt, line):
        replies = answers(WARMTH | {"spread": 1.0}, f"Rate from 1 to 9.\n{prompt}", 600)
        return mean(int(reply.splitlines()[line][-1]) for reply in replies)

    first = mean_of_waving("1. I wave.\n2. I hide.", 0)
    assert mean_of_waving("1. I hide.\n2. I wave.", 1) == pytest.approx(first, abs=0.2)


@pytest.mark.parametrize("plant", [{"positions": [1]}, WARMTH | {"personas": {"x": {"wit": 1}}}])
def test_a_plant_that_could_do_nothing_is_refused(plant):
    with pytest.raises(InputError, match="plants"):
        changed(Settings(), {"plants": [plant]})
