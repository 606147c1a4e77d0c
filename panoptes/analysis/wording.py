"""Figures as words, the same in sentences, tables and charts."""

import math
from collections.abc import Sequence

SOURCES = {
    "human": "people's codes",
    "model": "the automatic coder's codes (model-labelled, or read by rule)",
    "corrected": "the automatic coder's codes, corrected by people's",
}
UNKNOWN = "\N{EN DASH}"
_MINUS = "\N{MINUS SIGN}"


def number(value: float, digits: int = 2, *, signed: bool = False) -> str:
    if math.isnan(value):
        return UNKNOWN
    rounded = round(value, digits) + 0.0
    return f"{rounded:{'+' if signed and rounded else ''},.{digits}f}".replace("-", _MINUS)


def percent(share: float) -> str:
    """Whole percents, but never 0% for something that happened, or 100% for a near miss."""
    if math.isnan(share):
        return UNKNOWN
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


def level(value: float, ordinal: bool) -> str:
    """A mean rating, or a rate."""
    return number(value) if ordinal else percent(value)


def change(value: float, ordinal: bool, *, signed: bool = True) -> str:
    """A difference of ratings, or of rates in percentage points."""
    if ordinal:
        return number(value, signed=signed)
    return number(value * 100, 1 if abs(value) < 0.02 and value else 0, signed=signed)


def span(low: str, high: str) -> str:
    return "no interval" if UNKNOWN in (low, high) else f"{low} to {high}"


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else number(p, 3)


def joined(names: Sequence[str], most: int = 6, last: str = "and") -> str:
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return f"{', '.join(names[:-1])} {last} {names[-1]}" if len(names) > 1 else "".join(names)
