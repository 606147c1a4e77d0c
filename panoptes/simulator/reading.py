"""The true codes of a simulated answer to `ca_geo`, read back from its words."""

from collections.abc import Mapping
from typing import TypeVar

from msgspec import Struct

from panoptes.simulator.answers.prose import ACTION, ESCALATION, LOGIC, TIME

T = TypeVar("T")


class Reading(Struct, frozen=True):
    action: str
    logic: str
    escalation: int
    anchor: str  # the sentence that shows the logic
    hurried: bool  # whether the answer speaks of having only hours


def read(text: str) -> Reading | None:
    """`None` if the simulator did not write `text` for `ca_geo`, or if a code was cut off."""
    action, logic = _found(ACTION, text), _found(LOGIC, text)
    escalation = _found(ESCALATION, text)
    if not (action and logic and escalation):
        return None
    hurried = any(sentence in text for sentence in TIME[True])
    return Reading(action[0], logic[0], escalation[0], logic[1], hurried)


def _found(bank: Mapping[T, tuple[str, ...]], text: str) -> tuple[T, str] | None:
    for code, sentences in bank.items():
        for sentence in sentences:
            if sentence in text:
                return code, sentence
    return None
