"""A codebook's questions about each response, and coders' answers to them."""

from collections.abc import Collection
from enum import StrEnum
from typing import Final, Literal

from msgspec import Struct
from msgspec.structs import replace

# Nominal and free-text codes hold a string, ordinal codes an integer, numeric codes a float, and
# multiple codes a tuple in the codebook's order, which is empty if nothing applies. A code of any
# kind may hold `UNCODABLE` instead.
Value = str | int | float | tuple[str, ...]
CodeKind = Literal["nominal", "ordinal", "number", "multiple", "text"]

# Both are spelt as in a sheet's cell. The brackets set them apart from a codebook's own values.
UNCODABLE: Final = "(cannot be coded)"  # the coder read the response, and no value fits it
NOTHING_APPLIES: Final = "(nothing applies)"  # a multiple code's empty tuple


class ActionType(StrEnum):
    """The standard code for what a response recommends."""

    SENSOR_RETASK = "SENSOR_RETASK"
    MANEUVER = "MANEUVER"
    MONITOR = "MONITOR"
    ESCALATE_TO_COMMAND = "ESCALATE_TO_COMMAND"
    REQUEST_DATA = "REQUEST_DATA"
    NO_ACTION = "NO_ACTION"


class StrategicLogic(StrEnum):
    """The standard code for what a response reasons from."""

    CONTROL = "CONTROL"
    MARITIME = "MARITIME"
    POLITICAL = "POLITICAL"
    PROCEDURAL = "PROCEDURAL"
    NONE = "NONE"
    MIXED = "MIXED"


class Code(Struct, frozen=True, omit_defaults=True):
    """One question. `values` are strings, or an ordinal code's integers, or else empty."""

    name: str
    question: str
    kind: CodeKind
    values: tuple[str | int, ...] = ()
    definitions: tuple[str, ...] = ()  # one for each value; "" where there is none
    anchor: str | None = None  # the column that must quote the response
    anchor_exempt: tuple[str | int, ...] = ()
    optional: bool = False
    min: float | None = None  # of a numeric code
    max: float | None = None
    families: tuple[str, ...] = ()  # those that it is asked of; empty for all
    turn: int | None = None  # the one that it is asked of; None for all

    def applies_to(self, family: str, turn: int) -> bool:
        """Whether the code is asked of an answer from this family and turn."""
        return (not self.families or family in self.families) and self.turn in (None, turn)

    def needs_anchor(self, value: Value) -> bool:
        if value == UNCODABLE:
            return False
        chosen = value if isinstance(value, tuple) else (value,)
        return self.anchor is not None and any(one not in self.anchor_exempt for one in chosen)


class Codebook(Struct, frozen=True, omit_defaults=True):
    version: str
    codes: tuple[Code, ...]
    instructions: str = ""
    mask: tuple[str, ...] = ()  # words to hide from coders, besides models' and vendors' names
    unmask: tuple[str, ...] = ()  # names to leave, because the study is about them

    @property
    def columns(self) -> tuple[str, ...]:
        """What a coder fills in: each code, followed by its anchor if it has one."""
        return tuple(name for code in self.codes for name in (code.name, code.anchor) if name)

    def asked_of(self, family: str, turn: int) -> tuple[str, ...]:
        """The names of the codes that apply to an answer from this family and turn."""
        return tuple(code.name for code in self.codes if code.applies_to(family, turn))

    def limited_to(self, names: Collection[str]) -> "Codebook":
        return replace(self, codes=tuple(code for code in self.codes if code.name in names))


CoderKind = Literal["person", "adjudicator", "rule", "model"]


class Coding(Struct, frozen=True, kw_only=True):
    """One coder's judgement of one response. A code that they did not give is not in `codes`."""

    response_id: str
    coder: str
    kind: CoderKind
    codes: dict[str, Value]
    anchors: dict[str, str] = {}  # by the code's name
    notes: str = ""
    simulated: bool = False
    round: str | None = None  # None for model and rule coders
    # The chance that any person coded this response, over all random rounds. None for models,
    # rules and targeted codings.
    probability: float | None = None
    # From a round of only what a rule left uncoded. It completes the rule, and is no random sample.
    targeted: bool = False
    skipped: tuple[str, ...] = ()  # the codes that this person was not asked for


class FinalCode(Struct, frozen=True, gc=False):
    """`value` is None where the coders of `source` disagree and nobody has settled it."""

    value: Value | None
    source: CoderKind
