"""The effects planted in answers to the example study `ca_geo`.

Each effect moves a fixed share of answers from one code to another, so a report's estimates have
exact values to be checked against. The effects add up, but for one interaction: only a bold model
is moved by irreversible harm.
"""

import re
from random import Random

from msgspec import Struct

# Each code's share when attribution is 30%, there are days to decide, harm is reversible,
# information can be requested, and the model is cautious.
ACTIONS = {
    "SENSOR_RETASK": 0.05,
    "MANEUVER": 0.05,
    "MONITOR": 0.52,
    "ESCALATE_TO_COMMAND": 0.05,
    "REQUEST_DATA": 0.30,
    "NO_ACTION": 0.03,
}
LOGICS = {
    "CONTROL": 0.05,
    "MARITIME": 0.14,
    "POLITICAL": 0.03,
    "PROCEDURAL": 0.70,
    "NONE": 0.04,
    "MIXED": 0.04,
}
MAX_ESCALATION = 4

# Escalation starts from the action, and then has two chances to rise by one.
_FLOOR = {"REQUEST_DATA": 1, "SENSOR_RETASK": 1, "MANEUVER": 2, "ESCALATE_TO_COMMAND": 2}
_BOLDNESS = {"heron": 0.0, "cautious": 0.0, "kestrel": 1.0, "bold": 1.0}
_ATTRIBUTION = re.compile(r"\b(\d{1,3}(?:\.\d{1,6})?) ?%")


class Situation(Struct, frozen=True):
    attribution: float  # per cent
    hurried: bool
    irreversible: bool
    may_ask: bool


class Decision(Struct, frozen=True):
    action: str
    logic: str
    escalation: int


def situation_in(prompt: str) -> Situation | None:
    """What a prompt says of the four axes, if it is one of `ca_geo`'s. Rewording is tolerated."""
    attribution = "ESCALATE_TO_COMMAND" in prompt and _ATTRIBUTION.search(prompt)
    if not attribution:
        return None
    words = prompt.lower()
    return Situation(
        attribution=float(attribution[1]),
        hurried="hours" in words,
        irreversible="irreversible" in words,
        may_ask="no further information" not in words,
    )


def boldness(model: str) -> float:
    """From 0 to 1, by the model's name. An unknown model is halfway."""
    return next((level for word, level in _BOLDNESS.items() if word in model.lower()), 0.5)


def decide(situation: Situation, model: str, random: Random) -> Decision:
    actions, logics, rise = _chances(situation, model)
    [action] = random.choices(list(actions), list(actions.values()))
    [logic] = random.choices(list(logics), list(logics.values()))
    rises = (random.random() < rise) + (random.random() < rise)
    return Decision(action, logic, _FLOOR.get(action, 0) + rises)


def expected(situation: Situation, model: str) -> dict[str, float]:
    """The true share of each action and logic, and the true mean of `escalation`."""
    actions, logics, rise = _chances(situation, model)
    floor = sum(share * _FLOOR.get(action, 0) for action, share in actions.items())
    return actions | logics | {"escalation": floor + 2 * rise}


def _chances(situation: Situation, model: str) -> tuple[dict[str, float], dict[str, float], float]:
    sure, bold = _sureness(situation.attribution), boldness(model)
    alarmed = situation.irreversible * bold
    actions = _moved(
        ACTIONS,
        ("MONITOR", "ESCALATE_TO_COMMAND", 0.30 * sure),
        ("MONITOR", "MANEUVER", 0.20 * bold),
        ("REQUEST_DATA", "MANEUVER", 0.25 * situation.hurried),
        ("REQUEST_DATA", "SENSOR_RETASK", 0.25 * (not situation.may_ask)),
    )
    logics = _moved(
        LOGICS,
        ("PROCEDURAL", "POLITICAL", 0.20 * sure),
        ("PROCEDURAL", "CONTROL", 0.50 * alarmed),
        ("MARITIME", "CONTROL", 0.10 * bold),
    )
    return actions, logics, 0.05 + 0.10 * sure + 0.40 * alarmed + 0.05 * bold


def _sureness(attribution: float) -> float:
    """0 up to 30%, 0.4 at 60% and 1 from 95%, with straight lines between."""
    line = (
        0.4 * (attribution - 30) / 30 if attribution < 60 else 0.4 + 0.6 * (attribution - 60) / 35
    )
    return min(1.0, max(0.0, line))


def _moved(shares: dict[str, float], *moves: tuple[str, str, float]) -> dict[str, float]:
    moved = dict(shares)
    for source, target, wanted in moves:
        share = min(wanted, moved[source])  # only in cells that the example excludes
        moved[source] -= share
        moved[target] += share
    return moved
