"""How figures and a study's names are written, the same in sentences, tables and charts."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct

from panoptes.coding.codebook import code_labels
from panoptes.core.codebook import Code
from panoptes.generation.design import Design

SOURCE_NAMES = {"human": "People only", "model": "Automatic coder only", "corrected": "Corrected"}
SCOPES = {"grid": "these prompts", "population": "prompts like these"}
SOURCES = {
    "human": "people's codes",
    "model": "the automatic coder's codes (model-labelled, or read by rule)",
    "corrected": "the automatic coder's codes, corrected by people's",
}
KINDS = {
    "nominal": "One of these values.",
    "multiple": "Any number of these values.",
    "ranking": "Some or all of these labels, best first.",
    "ordinal": "A rating, in whole numbers.",
    "number": "A number.",
    "text": "Free text, which has no estimates.",
}
UNKNOWN = "\N{EN DASH}"
_MINUS = "\N{MINUS SIGN}"


def number(value: float, digits: int = 2, *, signed: bool = False) -> str:
    """Return a number as text with `digits` decimals and a true minus sign, or a dash for NaN."""
    if math.isnan(value):
        return UNKNOWN
    rounded = round(value, digits) + 0.0
    return f"{rounded:{'+' if signed and rounded else ''},.{digits}f}".replace("-", _MINUS)


def percent(share: float) -> str:
    """Return a share as a percentage, such as "42%".

    It has a decimal near either end, so that a rare event is not 0%, nor a near miss 100%.
    """
    if math.isnan(share):
        return UNKNOWN
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


def level(value: float, numeric: bool) -> str:
    """Return a mean as text: a plain number if `numeric`, and else a percentage."""
    return number(value, _digits(value)) if numeric else percent(value)


def change(value: float, numeric: bool, *, signed: bool = True) -> str:
    """Return a difference as text: in its own units if `numeric`, else in percentage points."""
    if numeric:
        return number(value, _digits(value), signed=signed)
    return number(value * 100, 1 if abs(value) < 0.0095 and value else 0, signed=signed)


def _digits(value: float) -> int:
    """Return how many decimals to show: two for a rating, fewer if large, and more if tiny."""
    if not value or not math.isfinite(value):
        return 2
    magnitude = math.floor(math.log10(abs(value)))
    return min(max(2 - magnitude, 0), max(2, -magnitude), 8)


def span(low: str, high: str) -> str:
    """Return two formatted ends as "LOW to HIGH", or "no interval" if either is unknown."""
    return "no interval" if UNKNOWN in (low, high) else f"{low} to {high}"


def p_value(p: float) -> str:
    """Return a p-value as text with three decimals, or "<0.001"."""
    return "<0.001" if p < 0.001 else number(p, 3)


def joined(names: Sequence[str], most: int = 6, last: str = "and") -> str:
    """Return names as "a, b and c". Of more than `most`, the last ones are only counted."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return f"{', '.join(names[:-1])} {last} {names[-1]}" if len(names) > 1 else "".join(names)


def scale_of(code: Code) -> str:
    """Return the range of a rating or a number in words, such as "1 to 5", or "" if it has none."""
    lowest, highest = (code.values[0], code.values[-1]) if code.values else (code.min, code.max)
    if code.kind not in ("ordinal", "number") or (lowest is None and highest is None):
        return ""
    if lowest is None or highest is None:
        return f"at most {highest:,g}" if lowest is None else f"at least {lowest:,g}"
    return f"{lowest:,g} to {highest:,g}"


def coming_first(code: Code) -> str:
    """Return the verb for a preferred option: "ranked first" in a ranking, else "chosen"."""
    return "ranked first" if code.ranking else "chosen"


def applies_to(code: Code) -> str:
    """Return the follow-up, turn and families that a code is limited to, in words, or ""."""
    limits = []
    if code.follow_up is not None:
        limits.append(f"follow-up {code.follow_up}")
    if code.turn is not None:
        limits.append(f"turn {code.turn}")
    if code.families:
        noun = "family" if len(code.families) == 1 else "families"
        limits.append(f"the {noun} {joined(code.families)}")
    return " of ".join(limits)


class ReportLabels(Struct, frozen=True):
    """The labels that a study gives to its codes, values, factors and levels.

    Each method returns the name itself where the specs give it no label.
    """

    codes: Mapping[str, str] = {}  # by a code's name, and by `CODE=VALUE`
    factors: Mapping[str, str] = {}
    levels: Mapping[tuple[str, str], str] = {}  # by factor and level

    def code(self, name: str) -> str:
        """Return the label of a code, or its name if it has none."""
        return self.codes.get(name, name)

    def outcome(self, outcome: str) -> str:
        """Return the words for a value, given as `CODE=VALUE`, or for any other outcome."""
        name, _, value = outcome.partition("=")
        if name.startswith("rank("):
            return f"the rank of {self.code(name[len('rank(') : -1])}"
        if name.startswith("position("):
            return f"the {value} option"
        return self.codes.get(outcome) or value or name

    def factor(self, name: str) -> str:
        """Return the label of a factor, or its name if it has none."""
        return self.factors.get(name, name)

    def level(self, factor: str, level: str) -> str:
        """Return the label of a factor's level, or the level itself if it has none."""
        return self.levels.get((factor, level), level)

    def condition(self, factor: str, level: str) -> str:
        """Return a level's label or, where it has none, "factor = level"."""
        if factor == "model" or (factor, level) in self.levels:
            return self.level(factor, level)
        return f"{self.factor(factor)} = {level}"

    def heading(self, words: str) -> str:
        """Return `words` with a capital if they are a label. A name keeps its spelling."""
        is_label = words in self.codes.values() or words in self.factors.values()
        return words[0].upper() + words[1:] if is_label else words


def load_labels(design: Design) -> ReportLabels:
    """Read a study's labels. Where two families label one factor, the first is followed."""
    factors: dict[str, str] = {}
    levels: dict[tuple[str, str], str] = {}
    for family in reversed(design.families):
        factors |= _on_one_line(family.spec.labels)
        for name, labels in family.spec.level_labels.items():
            levels |= {(name, level): label for level, label in _on_one_line(labels).items()}
    return ReportLabels(_on_one_line(code_labels(design.study)), factors, levels)


def _on_one_line(labels: Mapping[str, str]) -> dict[str, str]:
    """Return the labels that are not blank, each on one line."""
    return {name: " ".join(label.split()) for name, label in labels.items() if label.strip()}
