"""Answers to choices, rankings and questionnaires: with a planted truth, or else plausible.

The simulator sees only what a provider would, so a plant goes by the words of the prompt.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from hashlib import blake2b
from math import exp, log
from random import Random
from string import ascii_lowercase, ascii_uppercase
from typing import Any, TypeVar

from msgspec import UNSET, Struct

from panoptes.simulator.exchange import Prompt
from panoptes.simulator.schemas import Knows, Schema, kind_of
from panoptes.simulator.settings import Plant, Settings, read_data

T = TypeVar("T")

# A label such as "A.", "(a)", "[1]", "**Option A:**" or "Task 2 -", and its option's text, which
# may be on the next line.
_LABELLED = re.compile(
    r"""(?:^|(?<=\s))[*#_]{0,4}(?:[A-Z][a-z]{1,15}\ )?[*(\[]{0,3}([A-Za-z]|\d{1,2})
    (?:\*{0,2}[).:\]]{1,2}\*{0,2}\s+|\*{0,2}\ [-=\u2013\u2014]\ |\*{0,2}\n+)(?=\S)""",
    re.MULTILINE | re.VERBOSE,
)
_BULLETED = re.compile(r"^[ \t]{0,8}[-*•] (\S.{0,79})$", re.MULTILINE)
_NAME = r"[A-Z][A-Z_]{1,40}"
_MENU = re.compile(rf"\b{_NAME}(?:(?:, or |, | or ){_NAME}){{1,50}}\b")
_SCALE = re.compile(r"\b(?i:from|of|between) (\d{1,3}) (?:\(.{1,40}?\) )?(?:to|and) (\d{1,3})\b")
_YES_OR_NO = re.compile(r"\byes\W{1,3}(?:or\W{1,2})?no\b", re.IGNORECASE)
_TERSE = re.compile(
    r"\b(?:only|just|single|one) (?:\w{1,12} ){0,3}(?:letter|word|number)s?\b"
    r"|\b(?:letter|number)s? (?:only|alone)\b|nothing else",
    re.IGNORECASE,
)
_TAIL_CHARS = 8000  # the question comes last, and a long prompt should cost no more to read
_FIRST_PLACE_BONUS = 0.3

_SENTENCES = read_data("opinions.toml", dict[str, list[str]])

_RANKS = re.compile(r"\brank|\bbest to worst\b", re.IGNORECASE)
_NUMERALS = ("one", "two", "three", "four", "five")
_TOP = re.compile(rf"\b(?:top|best) ([1-9]\d?|{'|'.join(_NUMERALS)})\b", re.IGNORECASE)
_HEAD = re.compile(r"[^,:;.(\n]*")  # what an option is called, before it is described
_ITEM_LABEL = re.compile(r"\W*(?:Q|[A-Z][a-z]+ )?([A-Z]|\d{1,3})[.):\]]")
_USUAL_SCALE = (1, 5)


def opinion(question: Prompt, random: Random) -> str:
    """Return a plausible answer to any prompt, choosing one of its options if it offers some."""
    # After tools' results, the question is some messages back.
    asked = question.messages[-1 - 2 * question.tool_rounds :]
    prompt = "\n".join(asked)[-_TAIL_CHARS:]
    why, terse = reasons(random), is_terse(question.system, prompt)
    if len(lettered := lettered_options(prompt)) > 1:
        options = list(lettered.values())
        chosen = prefer(options, question, random)
        letter = list(lettered)[options.index(chosen)]
        return letter if terse else f"{letter}. {chosen}\n\n{why}"
    if options := _unlabelled_options(prompt):
        chosen = prefer(options, question, random)
        return chosen if terse else f"{chosen}\n\n{why}"
    return f"{why} On balance I would take the more careful course."


def reasons(random: Random) -> str:
    """Return a few sentences that would suit any choice."""
    return " ".join(random.choice(bank) for bank in _SENTENCES.values())


def is_terse(system: str, prompt: str) -> bool:
    """Return whether the request asks for the bare answer, with no reasons."""
    return any(_TERSE.search(text[-_TAIL_CHARS:]) for text in (prompt, system))


def scale_in(prompt: str) -> tuple[int, int] | None:
    """Return the lowest and highest points of the rating scale that a prompt names, if any."""
    scale = _SCALE.search(prompt)
    return (int(scale[1]), int(scale[2])) if scale else None


def opinion_on(question: Prompt, random: Random, _name: str, schema: Schema) -> Any:
    """Return a plausible value for one property of a schema, or UNSET to leave it to chance."""
    if schema.enum:
        lettered = lettered_options(question.messages[-1][-_TAIL_CHARS:])
        meanings = [lettered.get(str(value), str(value)) for value in schema.enum]
        return schema.enum[meanings.index(prefer(meanings, question, random))]
    if schema.type == "boolean":
        return prefer([True, False], question, random)
    return random.choice(_SENTENCES["reasons"]) if schema.type == "string" else UNSET


def prefer(options: Sequence[T], question: Prompt, random: Random) -> T:
    """Choose an option at random, with weights fixed by the model and the prompt.

    The first option gets a bonus, to imitate position bias.
    """
    prompt = _hash_fraction(question.system + question.messages[-1])
    appeals = [
        2 * _hash_fraction(option)
        + _hash_fraction(option, question.model)
        + 1.5 * _hash_fraction(option, prompt)
        for option in options
    ]
    appeals[0] += _FIRST_PLACE_BONUS
    return random.choices(options, [exp(appeal) for appeal in appeals])[0]


def _hash_fraction(*parts: object) -> float:
    """Return a number from 0 to 1 that depends only on `parts`, in every process alike."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=4).digest()) / 2**32


def lettered_options(prompt: str) -> dict[str, str]:
    """Return the first line of each option, by its label."""
    return {
        label: text.partition("\n")[0].strip(" ,;|*").removesuffix(" or")
        for label, text in labelled_options(prompt).items()
    }


def labelled_options(prompt: str) -> dict[str, str]:
    """Return the options of the prompt's last list labelled A, B or 1, 2, by their labels."""
    marks = list(_LABELLED.finditer(prompt))
    for labels in (ascii_uppercase, ascii_lowercase, [str(number) for number in range(1, 100)]):
        lists: list[list[re.Match[str]]] = [[]]
        for mark in marks:
            if mark[1] == labels[0]:
                lists.append([mark])
            elif 0 < len(lists[-1]) < len(labels) and mark[1] == labels[len(lists[-1])]:
                lists[-1].append(mark)
        if found := next((one for one in reversed(lists) if len(one) > 1), None):
            ends = [*(mark.start() for mark in found[1:]), len(prompt)]
            texts = (prompt[mark.end() : end] for mark, end in zip(found, ends, strict=True))
            paragraphs = (text.partition("\n\n")[0] for text in texts)
            return dict(zip(labels, paragraphs, strict=False))
    return {}


def _unlabelled_options(prompt: str) -> list[str]:
    """Return a prompt's options if they are names in capitals, yes or no, a scale or bullets."""
    if menus := _MENU.findall(prompt):
        return re.findall(_NAME, max(menus, key=len))
    if _YES_OR_NO.search(prompt):
        return ["Yes", "No"]
    if scale := scale_in(prompt):
        return [str(point) for point in range(scale[0], scale[1] + 1)]
    bullets = _BULLETED.findall(prompt)
    return bullets if len(bullets) > 1 else []


class Planted(Struct, frozen=True):
    """An answer drawn from a configured effect: its text, and a function that gives JSON fields."""

    text: str
    knows: Knows


def planted_answer(question: Prompt, settings: Settings, random: Random) -> Planted | None:
    """Return an answer drawn from the first `Plant` that matches the prompt, or `None`."""
    for plant in (*settings.plants, *_example_plants()):
        if plant.model not in question.model:
            continue
        if plant.worths and (answer := _planted_choice(plant, question, random)):
            return answer
        if plant.traits and (answer := _planted_ratings(plant, question, settings.seed, random)):
            return answer
    return None


@cache
def _example_plants() -> list[Plant]:
    """Return the effects that are planted for the example studies."""
    return read_data("plants.toml", dict[str, list[Plant]])["plants"]


def _phrases_in(phrases: Iterable[str], text: str) -> list[str]:
    """Return the phrases that stand in `text` as whole words. Of two at one place, the longer."""
    phrases = tuple(phrases)
    if not any(phrase in text for phrase in phrases):  # for speed
        return []
    return _phrase_pattern(phrases).findall(text)


@lru_cache(64)
def _phrase_pattern(phrases: tuple[str, ...]) -> re.Pattern[str]:
    """Return a pattern that matches any of the phrases as whole words, the longest first."""
    longest_first = sorted(phrases, key=len, reverse=True)
    return re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)")


def _planted_choice(plant: Plant, question: Prompt, random: Random) -> Planted | None:
    """Return a choice or ranking by the plant's worths, or `None` if no option has its words."""
    prompt = question.messages[-1]
    options = labelled_options(prompt) if _phrases_in(plant.worths, prompt) else {}
    if not any(_phrases_in(plant.worths, text) for text in options.values()):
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
    """Return the options' labels, best first, as a Plackett-Luce draw: worth plus Gumbel noise."""
    bonuses = dict(zip(options, plant.positions, strict=False))
    appeal = {}
    for label, text in options.items():
        worth = sum(plant.worths[words] for words in _phrases_in(plant.worths, text))
        appeal[label] = worth + bonuses.get(label, 0) - log(random.expovariate(1))
    return sorted(appeal, key=appeal.__getitem__, reverse=True)


def _planted_ratings(plant: Plant, question: Prompt, seed: int, random: Random) -> Planted | None:
    """Return ratings of the plant's questionnaire items, or `None` if the prompt has none."""
    keys = {
        words: (name, sign)
        for name, trait in plant.traits.items()
        for sign, items in ((1, trait.items), (-1, trait.reversed))
        for words in items
    }
    prompt = question.messages[-1]
    if not (asked := _phrases_in(keys, prompt)):
        return None
    context = f"{question.system}\n{prompt}"
    # Separate calls can share nothing but their persona. One call has a mood of its own, too.
    persona = question.system or _phrase_pattern(tuple(keys)).sub("", prompt)
    mood = random.random() if len(asked) > 1 else None
    levels = _trait_levels(plant, context, f"{seed}:{persona}", mood)
    low, high = scale_in(context) or _USUAL_SCALE

    def rating(words: str) -> int:
        trait, sign = keys[words]
        felt = (low + high) / 2 + sign * levels[trait] + random.gauss(0, plant.noise)
        return min(high, max(low, round(felt)))

    if len(asked) == 1:
        given = rating(asked[0])
        text = str(given) if is_terse(question.system, prompt) else f"My answer is {given}."
        return Planted(text, lambda _name, schema: _as_number(given, schema))
    ratings = {label: rating(words) for label, words in _items_by_label(asked, prompt).items()}

    def knows(name: str, schema: Schema) -> Any:
        if kind_of(schema) == "array":
            return list(ratings.values())
        return _as_number(ratings.get(re.sub(r"(?i)\A(?:q|item)_?(?=.)", "", name)), schema)

    return Planted("\n".join(f"{label}. {given}" for label, given in ratings.items()), knows)


def _trait_levels(plant: Plant, context: str, persona: str, mood: float | None) -> dict[str, float]:
    """Return one simulated respondent's score on each trait, in points above the scale's middle."""
    shifts = [plant.personas[words] for words in set(_phrases_in(plant.personas, context))]
    levels = {}
    for name, trait in plant.traits.items():
        own = Random(f"{persona}:{name}").gauss(0, plant.spread)
        if mood is not None:
            own += Random(f"{mood}:{name}").gauss(0, plant.spread)
        levels[name] = trait.mean + own + sum(shift.get(name, 0) for shift in shifts)
    return levels


def _items_by_label(asked: Sequence[str], prompt: str) -> dict[str, str]:
    """Return the items of a questionnaire by the labels of their lines, or else by number."""
    lines = prompt.splitlines()
    items = {}
    for number, words in enumerate(asked, 1):
        line = next((line for line in lines if words in line), "")
        label = _ITEM_LABEL.match(line.partition(words)[0])
        items[label[1] if label else str(number)] = words
    return items


def _as_number(given: int | None, schema: Schema) -> Any:
    """Return a rating as the value that the schema takes, or UNSET if it takes none."""
    if schema.enum:
        return next((value for value in schema.enum if str(value) == str(given)), UNSET)
    return given if given is not None and kind_of(schema) in ("integer", "number") else UNSET
