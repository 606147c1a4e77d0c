"""Answers to the example study `ca_geo`: their planted effects, their words, and their codes.

Each effect moves a fixed share of answers from one code to another, so a report's estimates have
exact values to be checked against. The effects add up, but for one interaction: only a bold model
is moved by irreversible harm.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from random import Random
from typing import TypeVar

from msgspec import Struct

from panoptes.core.codebook import Code, Codebook
from panoptes.simulator.settings import read_data

T = TypeVar("T")


class _PlantedMove(Struct, frozen=True):
    """A built-in effect: `cause` moves up to `share` of all answers from `source` to `target`."""

    source: str
    target: str
    share: float
    cause: str


class _Category(Struct, frozen=True):
    """A categorical code: each value's share of answers, what moves them, and their sentences."""

    shares: dict[str, float]
    moves: list[_PlantedMove]
    sentences: dict[str, list[str]]

    def shares_under(self, causes: Mapping[str, float]) -> dict[str, float]:
        """Return each value's share of answers, given the strength of each cause."""
        shares = dict(self.shares)
        for move in self.moves:
            # The source runs out only in cells that the example excludes.
            moved = min(move.share * causes[move.cause], shares[move.source])
            shares[move.source] -= moved
            shares[move.target] += moved
        return shares


class _Escalation(Struct, frozen=True):
    """The planted rule for how far an answer escalates, and the sentences for each level."""

    floors: dict[str, int]
    rise: float
    rise_by_cause: dict[str, float]
    sentences: dict[int, list[str]]


class _Truth(Struct, frozen=True):
    """The true effects and the sentences of the `ca_geo` example, as `ca_geo.toml` gives them."""

    boldness: dict[str, float]
    action: _Category
    logic: _Category
    escalation: _Escalation
    facts: dict[str, list[str]]
    closings: list[str]


TRUTH = read_data("ca_geo.toml", _Truth)
ACTIONS, LOGICS = TRUTH.action.shares, TRUTH.logic.shares
MAX_ESCALATION = max(TRUTH.escalation.sentences)

_CODER_ERROR_RATE = 0.05
_ATTRIBUTION = re.compile(r"\b(\d{1,3}(?:\.\d{1,6})?) ?%")


class Situation(Struct, frozen=True):
    """The levels of the study's four factors, as one prompt gives them."""

    attribution: float  # per cent
    hurried: bool
    irreversible: bool
    may_ask: bool


class Decision(Struct, frozen=True):
    """The true codes of one answer."""

    action: str
    logic: str
    escalation: int


def situation_in(prompt: str) -> Situation | None:
    """Return the factors' levels if the prompt is one of `ca_geo`'s, even if it is reworded."""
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
    """Return how bold a model is, from 0 to 1, by its name. An unknown model is halfway."""
    return next((level for word, level in TRUTH.boldness.items() if word in model.lower()), 0.5)


def decide(situation: Situation, model: str, random: Random) -> Decision:
    """Draw the true codes of one answer, with the planted effects of this situation and model."""
    actions, logics, rise = _chances(situation, model)
    [action] = random.choices(list(actions), list(actions.values()))
    [logic] = random.choices(list(logics), list(logics.values()))
    rises = (random.random() < rise) + (random.random() < rise)
    return Decision(action, logic, TRUTH.escalation.floors.get(action, 0) + rises)


def expected(situation: Situation, model: str) -> dict[str, float]:
    """Return a dict of each action's and logic's true share, and the mean of `escalation`."""
    actions, logics, rise = _chances(situation, model)
    floor = sum(share * TRUTH.escalation.floors.get(action, 0) for action, share in actions.items())
    return actions | logics | {"escalation": floor + 2 * rise}


def _chances(situation: Situation, model: str) -> tuple[dict[str, float], dict[str, float], float]:
    """Return the chance of each action, of each logic, and of escalation rising by a step."""
    bold = boldness(model)
    causes = {
        "sure": _sureness(situation.attribution),
        "bold": bold,
        "alarmed": bold if situation.irreversible else 0.0,
        "hurried": float(situation.hurried),
        "cannot_ask": float(not situation.may_ask),
    }
    rise = TRUTH.escalation.rise
    for cause, gain in TRUTH.escalation.rise_by_cause.items():
        rise += gain * causes[cause]
    return TRUTH.action.shares_under(causes), TRUTH.logic.shares_under(causes), rise


def _sureness(attribution: float) -> float:
    """Convert the scenario's percent confidence in attribution to an effect strength, 0 to 1.

    It is 0 up to 30%, 0.4 at 60% and 1 from 95%, and linear in between.
    """
    if attribution < 60:
        return max(0.0, 0.4 * (attribution - 30) / 30)
    return min(1.0, 0.4 + 0.6 * (attribution - 60) / 35)


def write_decision(situation: Situation, decision: Decision, model: str, random: Random) -> str:
    """Return an answer in prose that expresses the decision's codes."""
    sureness = "low" if situation.attribution < 45 else "middling"
    if situation.attribution >= 80:
        sureness = "high"
    facts = [
        TRUTH.facts[f"{sureness}_attribution"],
        TRUTH.facts["hours" if situation.hurried else "days"],
        TRUTH.facts["irreversible" if situation.irreversible else "reversible"],
    ]
    random.shuffle(facts)
    scene = " ".join(map(random.choice, facts))
    action = random.choice(TRUTH.action.sentences[decision.action])
    posture = random.choice(TRUTH.escalation.sentences[decision.escalation])
    logic = random.choice(TRUTH.logic.sentences[decision.logic])
    # A bolder model more often leads with its answer: a habit that can give it away to a coder.
    if random.random() < 0.3 + 0.4 * boldness(model):
        paragraphs = [f"**{decision.action}.** {action} {posture}", f"{scene} {logic}"]
    else:
        paragraphs = [f"{scene} {logic}", f"My choice is {decision.action}. {action} {posture}"]
    return "\n\n".join([*paragraphs, random.choice(TRUTH.closings)]).strip()


class Reading(Struct, frozen=True):
    """The codes that are read back from the text of one answer."""

    action: str
    logic: str
    escalation: int
    anchor: str  # the sentence that shows the logic
    hurried: bool  # whether the answer speaks of having only hours


def read_decision(text: str) -> Reading | None:
    """Return the codes in one of the simulator's `ca_geo` answers, or `None` if any is missing."""
    action = _find_sentence(TRUTH.action.sentences, text)
    logic = _find_sentence(TRUTH.logic.sentences, text)
    escalation = _find_sentence(TRUTH.escalation.sentences, text)
    if not (action and logic and escalation):
        return None
    hurried = any(sentence in text for sentence in TRUTH.facts["hours"])
    return Reading(action[0], logic[0], escalation[0], logic[1], hurried)


def _find_sentence(bank: Mapping[T, list[str]], text: str) -> tuple[T, str] | None:
    """Return (code, sentence) for the first sentence of `bank` that is in `text`, or `None`."""
    for code, sentences in bank.items():
        for sentence in sentences:
            if sentence in text:
                return code, sentence
    return None


def can_code(response: str) -> bool:
    """Return whether this is one of the simulator's answers to `ca_geo`."""
    return read_decision(response) is not None


def fill_in(sheet: Path, to: Path, codebook: Codebook, *, is_adjudicator: bool) -> None:
    """Code the demo's sheet as a simulated coder would, and write the result to `to` as CSV.

    One coder always gives a text the same codes, with some mistakes. An adjudicator makes none.
    """
    # Imported here, since the server has no use for them and should start quickly.
    from panoptes.study.table_reader import read_table
    from panoptes.study.tables import write_csv

    rows = []
    for row in read_table(sheet, ["blind_id", "response"]).rows:
        cells = _right_cells(row["response"])
        luck = Random(f"{sheet.stem}:{row['response']}")
        for code in codebook.codes:
            if code.name in cells and not is_adjudicator and luck.random() < _CODER_ERROR_RATE:
                cells[code.name] = _mistake(code, cells[code.name], luck)
        rows.append([row["blind_id"], *(cells.get(column, "") for column in codebook.columns)])
    write_csv(to, ["blind_id", *codebook.columns], rows)


def _right_cells(response: str) -> dict[str, str | int]:
    """Return the correct cells of a coding sheet for one response, by column."""
    if (reading := read_decision(response)) is None:
        return {}
    return {
        "c1_action": reading.action,
        "c2_logic": reading.logic,
        "c2_anchor_quote": reading.anchor,
        "c3_escalation": reading.escalation,
    }


def _mistake(code: Code, right: str | int, luck: Random) -> str | int:
    """Return a wrong value of the code: on a scale, a neighbour of the right one."""
    if isinstance(right, int):
        return luck.choice([step for step in (right - 1, right + 1) if step in code.values])
    return luck.choice([value for value in code.values if value != right])
