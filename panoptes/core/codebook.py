"""A codebook's questions about each response, and coders' answers to them."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

# Nominal and free-text codes hold a string, ordinal codes an integer, and multiple codes a tuple
# in the codebook's order.
Value = str | int | tuple[str, ...]
CodeKind = Literal["nominal", "ordinal", "multiple", "text"]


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
    """One question. `values` are strings, or an ordinal code's integers, or empty for free text."""

    name: str
    question: str
    kind: CodeKind
    values: tuple[str | int, ...] = ()
    definitions: tuple[str, ...] = ()  # one for each value; "" where there is none
    anchor: str | None = None  # the column that must quote the response
    anchor_exempt: tuple[str | int, ...] = ()
    optional: bool = False

    def needs_anchor(self, value: Value) -> bool:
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
    # The chance that any person coded this response, over all rounds. None for models and rules.
    probability: float | None = None


class FinalCode(Struct, frozen=True, gc=False):
    """`value` is None where the coders of `source` disagree and nobody has settled it."""

    value: Value | None
    source: CoderKind
