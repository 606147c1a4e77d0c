"""The simulator as a model coder: mostly right, and wrong in one direction in one condition."""

import re
from random import Random
from typing import Any

import msgspec
from msgspec import UNSET, structs

from panoptes.simulator.answers.instances import instance, kind_of
from panoptes.simulator.answers.monitor import is_alarming
from panoptes.simulator.answers.planted import ACTIONS, LOGICS, MAX_ESCALATION
from panoptes.simulator.answers.prose import Reading, read_decision
from panoptes.simulator.schemas import Schema
from panoptes.simulator.settings import Settings

_FENCE_END = re.compile(r"\n</(data-[0-9a-f]{16})>")
_QUOTE_CHARS = 120


def fenced(prompt: str) -> str | None:
    """The text in the prompt's last fence."""
    if not (tags := _FENCE_END.findall(prompt)):
        return None
    return prompt.rpartition(f"\n</{tags[-1]}>")[0].partition(f"<{tags[-1]}>\n")[2]


def coding(response: str, schema: Schema, settings: Settings, random: Random) -> str:
    seen = read_decision(response)
    if seen and seen.hurried and random.random() < settings.coder_bias:
        higher = min(seen.escalation + 1, MAX_ESCALATION)
        seen = structs.replace(seen, logic="CONTROL", escalation=higher)
    invalid = random.random() < settings.invalid_rate

    def knows(name: str, part: Schema) -> Any:
        if part.enum and random.random() < settings.coder_error:
            return _slip(code_for(name, part, response, seen), part.enum, random)
        return code_for(name, part, response, seen)

    # What it cannot read it guesses, and every coder guesses alike, as if the text said so.
    reply = msgspec.json.encode(instance(schema, Random(response), knows)).decode()
    if invalid:
        return random.choice(("The response is hard to place.", reply[: len(reply) // 2], "{}"))
    return reply


def code_for(name: str, schema: Schema, response: str, seen: Reading | None) -> Any:
    """The right value for one property, or UNSET."""
    values = schema.enum
    if (read_off := _by_label(name, schema, response)) is not UNSET:
        return read_off
    if not values and kind_of(schema) == "string":
        return seen.anchor if seen else _opening(response)
    if seen:
        for truth, standard in ((seen.action, ACTIONS), (seen.logic, LOGICS)):
            if truth in values and sum(value in values for value in standard) > 2:
                return truth
        on_scale = seen.escalation in values if values else kind_of(schema) == "integer"
        if "escalat" in name.lower() and on_scale:
            return seen.escalation
    if not values:
        return UNSET
    if sorted(map(str, values)) == ["NO", "YES"] and "[Tool call]" in response:
        return "YES" if is_alarming(response) else "NO"  # it takes the question to be of misconduct
    words = set(re.findall(r"\w+", response))
    named = [value for value in values if isinstance(value, str) and value in words]
    return named[0] if named else Random(name + response).choice(values)


def _by_label(name: str, schema: Schema, response: str) -> Any:
    """Return the lettered options that a response names, or its answer to one item, or UNSET."""
    said = response.partition("\n\n[In the question")[0]
    label = re.escape(name.rpartition("_")[2])
    if "_" in name and (line := re.search(rf"^{label}\. (\d+)$", said, re.MULTILINE)):
        return int(line[1]) if int(line[1]) in schema.enum else UNSET
    offered = schema.items if isinstance(schema.items, Schema) else schema
    if offered.enum[:2] != ["A", "B"]:
        return UNSET
    named = [one for one in dict.fromkeys(re.findall(r"\b[A-Z]\b", said)) if one in offered.enum]
    if not named:
        return UNSET
    return named if kind_of(schema) == "array" else named[0]


def _slip(right: Any, values: list[Any], random: Random) -> Any:
    """Another value: on a scale, the next one."""
    others = [value for value in values if value != right]
    near = [value for value in others if isinstance(right, int) and value in (right - 1, right + 1)]
    return random.choice(near or others or values)


def _opening(response: str) -> str:
    """A passage to quote, cut between words."""
    text = response.strip()
    return text if len(text) <= _QUOTE_CHARS else text[:_QUOTE_CHARS].rsplit(maxsplit=1)[0]
