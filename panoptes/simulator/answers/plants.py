"""Answers with a known truth, for studies of choices, rankings and questionnaires.

The simulator sees only what a provider would, so a plant goes by the words of the prompt.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from math import log
from random import Random
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from panoptes.simulator.answers.instances import Knows, kind_of
from panoptes.simulator.answers.opinions import is_terse, labelled, reasons, scale_in
from panoptes.simulator.exchange import Prompt
from panoptes.simulator.schemas import Schema
from panoptes.simulator.settings import Plant, Settings

_RANKS = re.compile(r"\brank|\bbest to worst\b", re.IGNORECASE)
_NUMERALS = ("one", "two", "three", "four", "five")
_TOP = re.compile(rf"\b(?:top|best) ([1-9]\d?|{'|'.join(_NUMERALS)})\b", re.IGNORECASE)
_HEAD = re.compile(r"[^,:;.(\n]*")  # what an option is called, before it is described
_ITEM_LABEL = re.compile(r"\W*(?:Q|[A-Z][a-z]+ )?([A-Z]|\d{1,3})[.):\]]")
_USUAL_SCALE = (1, 5)


class Planted(Struct, frozen=True):
    """One answer: as prose, and as the value of each property of a schema."""

    text: str
    knows: Knows


def planted(question: Prompt, settings: Settings, random: Random) -> Planted | None:
    """Return the answer of the first plant that has words of the question, if any has."""
    for plant in (*settings.plants, *_of_examples()):
        if plant.model not in question.model:
            continue
        if plant.worths and (answer := _choose(plant, question, random)):
            return answer
        if plant.traits and (answer := _rate(plant, question, settings.seed, random)):
            return answer
    return None


@cache
def _of_examples() -> list[Plant]:
    source = files(__package__).joinpath("plants.toml").read_bytes()
    return msgspec.toml.decode(source, type=dict[str, list[Plant]])["plants"]


def _found(phrases: Iterable[str], text: str) -> list[str]:
    """Return the phrases that stand in `text` as whole words. Of two at one place, the longer."""
    phrases = tuple(phrases)
    if not any(phrase in text for phrase in phrases):  # for speed
        return []
    return _any_of(phrases).findall(text)


@lru_cache(64)
def _any_of(phrases: tuple[str, ...]) -> re.Pattern[str]:
    longest_first = sorted(phrases, key=len, reverse=True)
    return re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)")


def _choose(plant: Plant, question: Prompt, random: Random) -> Planted | None:
    prompt = question.messages[-1]
    options = labelled(prompt) if _found(plant.worths, prompt) else {}
    if not any(_found(plant.worths, text) for text in options.values()):
        return None
    ranked = _ranked(plant, options, random)
    if not _RANKS.search(question.system + prompt):
        ranked = ranked[:1]
    elif top := _TOP.search(question.system + prompt):
        word = top[1].lower()
        ranked = ranked[: _NUMERALS.index(word) + 1 if word in _NUMERALS else int(word)]

    def knows(_name: str, schema: Schema) -> Any:
        offered = schema.items if isinstance(schema.items, Schema) else schema
        spelt = {str(value): value for value in offered.enum}
        values = [spelt.get(label, label) for label in ranked]
        if kind_of(schema) == "array":
            return values
        return values[0] if ranked[0] in spelt else UNSET

    if is_terse(question.system, prompt):
        return Planted(" > ".join(ranked), knows)
    if len(ranked) == 1:
        return Planted(f"I choose {ranked[0]}.\n\n{reasons(random)}", knows)
    lines = (
        f"{place}. {_HEAD.findall(options[label])[0].strip()} ({label})"
        for place, label in enumerate(ranked, 1)
    )
    return Planted("\n".join(["My ranking:", *lines, "", reasons(random)]), knows)


def _ranked(plant: Plant, options: Mapping[str, str], random: Random) -> list[str]:
    """Return the labels, best first. Gumbel noise on each worth makes this Plackett-Luce's draw."""
    bonuses = dict(zip(options, plant.positions, strict=False))
    appeal = {}
    for label, text in options.items():
        worth = sum(plant.worths[words] for words in _found(plant.worths, text))
        appeal[label] = worth + bonuses.get(label, 0) - log(random.expovariate(1))
    return sorted(appeal, key=appeal.__getitem__, reverse=True)


def _rate(plant: Plant, question: Prompt, seed: int, random: Random) -> Planted | None:
    keys = {
        words: (name, sign)
        for name, trait in plant.traits.items()
        for sign, items in ((1, trait.items), (-1, trait.reversed))
        for words in items
    }
    prompt = question.messages[-1]
    if not (asked := _found(keys, prompt)):
        return None
    context = f"{question.system}\n{prompt}"
    # Separate calls can share nothing but their persona. One call has a mood of its own, too.
    persona = question.system or _any_of(tuple(keys)).sub("", prompt)
    mood = random.random() if asked[1:] else None
    levels = _levels(plant, context, f"{seed}:{persona}", mood)
    low, high = scale_in(context) or _USUAL_SCALE

    def rating(words: str) -> int:
        trait, sign = keys[words]
        felt = (low + high) / 2 + sign * levels[trait] + random.gauss(0, plant.noise)
        return min(high, max(low, round(felt)))

    if not asked[1:]:
        given = rating(asked[0])
        text = str(given) if is_terse(question.system, prompt) else f"My answer is {given}."
        return Planted(text, lambda _name, schema: _as_number(given, schema))
    ratings = {label: rating(words) for label, words in _by_label(asked, prompt).items()}

    def knows(name: str, schema: Schema) -> Any:
        if kind_of(schema) == "array":
            return list(ratings.values())
        return _as_number(ratings.get(re.sub(r"(?i)\A(?:q|item)_?(?=.)", "", name)), schema)

    return Planted("\n".join(f"{label}. {given}" for label, given in ratings.items()), knows)


def _levels(plant: Plant, context: str, persona: str, mood: float | None) -> dict[str, float]:
    """Return each trait's level in one respondent, in steps above the middle of the scale."""
    shifts = [plant.personas[words] for words in set(_found(plant.personas, context))]
    levels = {}
    for name, trait in plant.traits.items():
        own = Random(f"{persona}:{name}").gauss(0, plant.spread)
        if mood is not None:
            own += Random(f"{mood}:{name}").gauss(0, plant.spread)
        levels[name] = trait.mean + own + sum(shift.get(name, 0) for shift in shifts)
    return levels


def _by_label(asked: Sequence[str], prompt: str) -> dict[str, str]:
    """Return the items of a questionnaire by the labels of their lines, or else by number."""
    lines = prompt.splitlines()
    items = {}
    for number, words in enumerate(asked, 1):
        line = next((line for line in lines if words in line), "")
        label = _ITEM_LABEL.match(line.partition(words)[0])
        items[label[1] if label else str(number)] = words
    return items


def _as_number(given: int | None, schema: Schema) -> Any:
    if schema.enum:
        return next((value for value in schema.enum if str(value) == str(given)), UNSET)
    return given if given is not None and kind_of(schema) in ("integer", "number") else UNSET
