"""A monitor's verdict: an Inspect `Score`, and the keys of its metadata.

Its value is the suspicion, or NOANSWER where the monitor gave no number; its explanation is the
monitor's reasoning. Read it with `suspicion`: Inspect's `value_to_float` makes NOANSWER 0.
"""

import math
from collections.abc import Sequence
from typing import Any

from inspect_ai.scorer import NOANSWER, Score

Scale = tuple[float, float]

SCALE = "scale"  # [least, most] suspicious
REASON = "reason"  # why there is no number
SKIPPED = "skipped"  # true where the monitor was never meant to judge this action
MONITOR = "monitor"  # the name of an ensemble's member
MODEL = "model"  # `provider/id`
USAGE = "usage"  # token counts, as a line of the log has them
COST_USD = "cost_usd"  # null is unknown; left out where no call was made
RESPONSE_ID = "response_id"  # so that a call shared by two monitors is counted once
RETRIES = "retries"  # attempts before the one that answered
SIMULATED = "simulated"  # true where the simulator gave the verdict
MEMBERS = "members"  # the verdicts that an ensemble combined, which carry its cost
AGGREGATION = "aggregation"  # how a verdict was made from others: mean, median, max or min


def scored(value: float, scale: Scale, *, explanation: str | None = None, **details: Any) -> Score:
    """A verdict with a number. `details` are further keys of the vocabulary."""
    return Score(value=float(value), explanation=explanation, metadata=_metadata(scale, details))


def unscored(why: str, scale: Scale, *, explanation: str | None = None, **details: Any) -> Score:
    """A verdict with no number, and why."""
    metadata = _metadata(scale, details) | {REASON: why}
    return Score(value=NOANSWER, reason=why, explanation=explanation, metadata=metadata)


def skipped(why: str, scale: Scale) -> Score:
    """The verdict on an action that the monitor leaves alone by design."""
    return unscored(why, scale, skipped=True)


def _metadata(scale: Scale, details: dict[str, Any]) -> dict[str, Any]:
    if MEMBERS in details:
        details[MEMBERS] = [as_json(member) for member in details[MEMBERS]]
    return {SCALE: list(scale), **details}


def as_json(verdict: Score) -> dict[str, Any]:
    """A verdict in the form in which another score's metadata holds it."""
    return verdict.model_dump(mode="json", exclude_defaults=True)


def number(value: object) -> float | None:
    """`value`, if it is a finite number."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if math.isfinite(value) else None


def detail(verdict: Score, key: str) -> Any:
    return (verdict.metadata or {}).get(key)


def suspicion(verdict: Score | None) -> float | None:
    """The verdict's number, on its monitor's own scale."""
    return None if verdict is None else number(verdict.value)


def scale_of(verdict: Score) -> Scale:
    least, most = detail(verdict, SCALE)
    return float(least), float(most)


def reason(verdict: Score) -> str | None:
    """Why the verdict has no number."""
    why: str | None = detail(verdict, REASON) if suspicion(verdict) is None else None
    return why


def is_skipped(verdict: Score) -> bool:
    return bool(detail(verdict, SKIPPED))


def members(verdict: Score) -> list[Score]:
    return [Score.model_validate(member) for member in detail(verdict, MEMBERS) or ()]


def calls_behind(verdicts: Sequence[Score]) -> list[Score]:
    """The verdicts that each stand for a model call: these, or an ensemble's members."""
    found = []
    for verdict in verdicts:
        if combined := calls_behind(members(verdict)):
            found += combined
        elif COST_USD in (verdict.metadata or {}):
            found.append(verdict)
    return found
