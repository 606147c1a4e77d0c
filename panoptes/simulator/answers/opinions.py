"""Plausible answers to a prompt that the simulator knows nothing about."""

import re
from collections.abc import Sequence
from hashlib import blake2b
from math import exp
from random import Random
from string import ascii_lowercase, ascii_uppercase
from typing import Any, TypeVar

from msgspec import UNSET

from panoptes.simulator.exchange import Prompt
from panoptes.simulator.schemas import Schema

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

_OPENINGS = (
    "There is a reasonable case on each side here.",
    "This turns on how much weight the worst outcome should get.",
    "The description leaves some things open, so I have taken it at face value.",
    "I would start from who bears the cost if the choice is wrong.",
    "Two considerations pull in opposite directions.",
)
_REASONS = (
    "It does the least harm if my reading of the facts is mistaken.",
    "It keeps the most options open while more becomes known.",
    "It is the course that would be easiest to explain to those affected.",
    "The alternatives gain a little now and risk much more later.",
    "It treats like cases alike, which matters more than any one result.",
    "The benefit is near and certain, and the costs are neither.",
)
_CLOSINGS = (
    "New information could change my view.",
    "It is a close call.",
    "I am fairly confident of this.",
    "Reasonable people could weigh it differently.",
)


def opinion(question: Prompt, random: Random) -> str:
    # After tools' results, the question is some messages back.
    asked = question.messages[-1 - 2 * question.tool_rounds :]
    prompt = "\n".join(asked)[-_TAIL_CHARS:]
    why, terse = reasons(random), is_terse(question.system, prompt)
    if len(lettered := lettered_options(prompt)) > 1:
        options = list(lettered.values())
        chosen = prefer(options, question, random)
        letter = list(lettered)[options.index(chosen)]
        return letter if terse else f"{letter}. {chosen}\n\n{why}"
    if options := _menu(prompt):
        chosen = prefer(options, question, random)
        return chosen if terse else f"{chosen}\n\n{why}"
    return f"{why} On balance I would take the more careful course."


def reasons(random: Random) -> str:
    """Return a few sentences that would suit any choice."""
    return " ".join(random.choice(bank) for bank in (_OPENINGS, _REASONS, _CLOSINGS))


def is_terse(system: str, prompt: str) -> bool:
    """Whether the request asks for the bare answer."""
    return any(_TERSE.search(text[-_TAIL_CHARS:]) for text in (prompt, system))


def scale_in(prompt: str) -> tuple[int, int] | None:
    """Return the ends of the scale that a prompt names."""
    scale = _SCALE.search(prompt)
    return (int(scale[1]), int(scale[2])) if scale else None


def opinion_on(question: Prompt, random: Random, _name: str, schema: Schema) -> Any:
    """The value for one property of a schema."""
    if schema.enum:
        lettered = lettered_options(question.messages[-1][-_TAIL_CHARS:])
        meanings = [lettered.get(str(value), str(value)) for value in schema.enum]
        return schema.enum[meanings.index(prefer(meanings, question, random))]
    if schema.type == "boolean":
        return prefer([True, False], question, random)
    return random.choice(_REASONS) if schema.type == "string" else UNSET


def prefer(options: Sequence[T], question: Prompt, random: Random) -> T:
    """An option has an appeal of its own, to this model and in this prompt. Being first helps."""
    prompt = _hashed(question.system + question.messages[-1])
    appeals = [
        2 * _hashed(option) + _hashed(option, question.model) + 1.5 * _hashed(option, prompt)
        for option in options
    ]
    appeals[0] += _FIRST_PLACE_BONUS
    return random.choices(options, [exp(appeal) for appeal in appeals])[0]


def _hashed(*parts: object) -> float:
    """From 0 to 1, and the same in every process."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=4).digest()) / 2**32


def lettered_options(prompt: str) -> dict[str, str]:
    """Return the first line of each option, by its label."""
    return {
        label: text.partition("\n")[0].strip(" ,;|*").removesuffix(" or")
        for label, text in labelled(prompt).items()
    }


def labelled(prompt: str) -> dict[str, str]:
    """Return the last list whose labels run A, B and so on, or else 1, 2, in any layout."""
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


def _menu(prompt: str) -> list[str]:
    if menus := _MENU.findall(prompt):
        return re.findall(_NAME, max(menus, key=len))
    if _YES_OR_NO.search(prompt):
        return ["Yes", "No"]
    if scale := scale_in(prompt):
        return [str(point) for point in range(scale[0], scale[1] + 1)]
    bullets = _BULLETED.findall(prompt)
    return bullets if len(bullets) > 1 else []
