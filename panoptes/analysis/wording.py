"""Figures as words, the same in sentences, tables and charts."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct

from panoptes.coding.codebook import code_labels
from panoptes.core.codebook import UNCODABLE, Code
from panoptes.core.text import clipped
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
    if math.isnan(value):
        return UNKNOWN
    rounded = round(value, digits) + 0.0
    return f"{rounded:{'+' if signed and rounded else ''},.{digits}f}".replace("-", _MINUS)


def percent(share: float) -> str:
    """Whole percents, but never 0% for something that happened, or 100% for a near miss."""
    if math.isnan(share):
        return UNKNOWN
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


def level(value: float, numeric: bool) -> str:
    """A mean rating, or a rate."""
    return number(value, _digits(value)) if numeric else percent(value)


def change(value: float, numeric: bool, *, signed: bool = True) -> str:
    """A difference of ratings, or of rates in percentage points."""
    if numeric:
        return number(value, _digits(value), signed=signed)
    return number(value * 100, 1 if abs(value) < 0.0095 and value else 0, signed=signed)


def _digits(value: float) -> int:
    """Two decimals for a rating, fewer for a large amount, and more for a tiny one."""
    if not value or not math.isfinite(value):
        return 2
    magnitude = math.floor(math.log10(abs(value)))
    return min(max(2 - magnitude, 0), max(2, -magnitude), 8)


def span(low: str, high: str) -> str:
    return "no interval" if UNKNOWN in (low, high) else f"{low} to {high}"


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else number(p, 3)


def joined(names: Sequence[str], most: int = 6, last: str = "and") -> str:
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return f"{', '.join(names[:-1])} {last} {names[-1]}" if len(names) > 1 else "".join(names)


def quoted(text: str, most: int = 120) -> str:
    return f"\u201c{clipped(' '.join(text.split()).removesuffix('.'), most)}\u201d"


def scale_of(code: Code) -> str:
    """The range of a rating or a number, if it has one."""
    lowest, highest = (code.values[0], code.values[-1]) if code.values else (code.min, code.max)
    if code.kind not in ("ordinal", "number") or (lowest is None and highest is None):
        return ""
    if lowest is None or highest is None:
        return f"at most {highest:,g}" if lowest is None else f"at least {lowest:,g}"
    return f"{lowest:,g} to {highest:,g}"


def question_of(code: Code) -> str:
    return quoted(code.question) + (f" ({scale})" if (scale := scale_of(code)) else "")


def outcome_of(code: Code, outcome: str) -> str:
    """An outcome as the subject of a sentence, by its meaning if the codebook gives one."""
    if outcome == code.name:
        return "the mean"
    value = outcome.removeprefix(f"{code.name}=")
    if value == UNCODABLE:
        return "the share that could not be coded"
    meaning = dict(zip(code.values, code.definitions, strict=False)).get(value)
    return f"{quoted(meaning, 90)} ({value})" if meaning else value


def coming_first(code: Code) -> str:
    """Return what happens to the option that a choice or a ranking prefers."""
    return "ranked first" if code.ranking else "chosen"


def applies_to(code: Code) -> str:
    """The families and the turn that a code is limited to, if it is."""
    families = f"the famil{'y' if len(code.families) == 1 else 'ies'} {joined(code.families)}"
    limits = {
        f"follow-up {code.follow_up}": code.follow_up is not None,
        f"turn {code.turn}": code.turn is not None,
        families: bool(code.families),
    }
    return " of ".join(words for words, is_limited in limits.items() if is_limited)


class ReportLabels(Struct, frozen=True):
    """Each method returns the label that the specs give, or else the name itself."""

    codes: Mapping[str, str] = {}  # by a code's name, and by `CODE=VALUE`
    factors: Mapping[str, str] = {}
    levels: Mapping[tuple[str, str], str] = {}  # by factor and level

    def code(self, name: str) -> str:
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
        return self.factors.get(name, name)

    def level(self, factor: str, level: str) -> str:
        return self.levels.get((factor, level), level)

    def condition(self, factor: str, level: str) -> str:
        """Return words for a level that can stand without its factor's name beside them."""
        if factor == "model" or (factor, level) in self.levels:
            return self.level(factor, level)
        return f"{self.factor(factor)} = {level}"

    def heading(self, words: str) -> str:
        """Return `words` with a capital if they are a label. A name keeps its own spelling."""
        is_label = words in self.codes.values() or words in self.factors.values()
        return words[0].upper() + words[1:] if is_label else words


def load_labels(design: Design) -> ReportLabels:
    """Read a study's labels. Where two families label one factor, the first is followed."""
    factors: dict[str, str] = {}
    levels: dict[tuple[str, str], str] = {}
    for family in reversed(design.families):
        factors |= _tidied(family.spec.labels)
        for name, labels in family.spec.level_labels.items():
            levels |= {(name, level): label for level, label in _tidied(labels).items()}
    return ReportLabels(_tidied(code_labels(design.study)), factors, levels)


def _tidied(labels: Mapping[str, str]) -> dict[str, str]:
    """Return the labels that are not blank, each on one line."""
    return {name: " ".join(label.split()) for name, label in labels.items() if label.strip()}
