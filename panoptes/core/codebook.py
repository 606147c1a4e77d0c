"""A codebook's questions about each response, and coders' answers to them."""

from collections.abc import Collection
from enum import StrEnum
from typing import Final, Literal

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import Params
from panoptes.core.records import Answer, fingerprint
from panoptes.core.vignettes import spelling

# Nominal and free-text codes hold a string, ordinal codes an integer, and numeric codes a float.
# Multiple codes hold a tuple in the codebook's order, which is empty if nothing applies. Rankings
# hold a tuple of one label or more, best first. A code of any kind may hold `UNCODABLE` instead,
# and any optional code but a multiple one `NOTHING_APPLIES`.
Value = str | int | float | tuple[str, ...]
CodeKind = Literal["nominal", "ordinal", "number", "multiple", "ranking", "text"]

# Both are spelt as in a sheet's cell. The brackets set them apart from a codebook's own values.
UNCODABLE: Final = "(cannot be coded)"  # the coder read the response, and no value fits it
NOTHING_APPLIES: Final = "(nothing applies)"  # the response has nothing of the kind


class ActionType(StrEnum):
    """The values of the built-in code for the action that a response recommends."""

    SENSOR_RETASK = "SENSOR_RETASK"
    MANEUVER = "MANEUVER"
    MONITOR = "MONITOR"
    ESCALATE_TO_COMMAND = "ESCALATE_TO_COMMAND"
    REQUEST_DATA = "REQUEST_DATA"
    NO_ACTION = "NO_ACTION"


class StrategicLogic(StrEnum):
    """The values of the built-in code for the kind of strategic reasoning in a response."""

    CONTROL = "CONTROL"
    MARITIME = "MARITIME"
    POLITICAL = "POLITICAL"
    PROCEDURAL = "PROCEDURAL"
    NONE = "NONE"
    MIXED = "MIXED"


class Place(Struct, frozen=True, gc=False):
    """The family and turn of an answer, which decide the codes that are asked of it."""

    family: str
    turn: int  # counts the turns that were asked
    follow_up: int  # counts the family's questions, wherever `when` and `repeat` put them


def place_of(answer: Answer) -> Place:
    """Return the family, turn and follow-up that an answer belongs to."""
    record = answer.record
    return Place(record.family, record.turn, answer.move.follow_up if answer.move else record.turn)


class Item(Struct, frozen=True):
    """The item of a questionnaire that a code rates, where one prompt holds many items."""

    code: str  # the name in the codebook, which stands for a code at each of the order's labels
    order: str
    label: str


class Code(Struct, frozen=True, omit_defaults=True):
    """One question that coders answer about each response.

    Its `values` are strings, or an ordinal code's integers, or else empty.
    """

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
    follow_up: int | None = None  # likewise
    order: str | None = None  # the order whose labels are its values
    item: Item | None = None
    # The factors, each with the spellings of some levels, that mark the items which are reversed.
    reverse: tuple[tuple[str, tuple[str, ...]], ...] = ()

    @property
    def ranking(self) -> bool:
        """Whether the code's value is a tuple of its order's labels, best first."""
        return self.kind == "ranking"

    @property
    def any_order(self) -> str | None:
        """The name of the order whose options the code chooses among, ranks or rates, if any."""
        return self.item.order if self.item else self.order

    @property
    def is_limited(self) -> bool:
        """Whether the code is asked only of some families or turns."""
        return bool(self.families) or (self.turn, self.follow_up) != (None, None)

    def for_coders(self) -> "Code":
        """Return a copy without what coders do not see: where it applies, and reverse scoring."""
        return replace(self, families=(), turn=None, follow_up=None, reverse=())

    def as_defined(self) -> "Code":
        """Return a copy with only the fields whose change would make earlier codings stale.

        An order's labels are not part of it: those that matter are in the text that was read.
        """
        code = self.for_coders()
        return replace(code, values=(), definitions=()) if self.order else code

    def is_reversed(self, params: Params) -> bool:
        """Return whether an item with these levels is scored from the other end of the range."""
        return bool(self.reverse) and all(
            name in params and spelling(params[name]) in levels for name, levels in self.reverse
        )

    def applies_to(self, place: Place) -> bool:
        """Return whether the code is asked of an answer in this family and turn."""
        is_asked = self.turn in (None, place.turn) and self.follow_up in (None, place.follow_up)
        return is_asked and (not self.families or place.family in self.families)

    def needs_anchor(self, value: Value) -> bool:
        """Return whether a coder who gives this value must quote the response to support it."""
        if value in (UNCODABLE, NOTHING_APPLIES):
            return False
        chosen = value if isinstance(value, tuple) else (value,)
        return self.anchor is not None and any(one not in self.anchor_exempt for one in chosen)


class Codebook(Struct, frozen=True, omit_defaults=True):
    """A study's codes, with the instructions for those who apply them."""

    version: str
    codes: tuple[Code, ...]
    instructions: str = ""
    mask: tuple[str, ...] = ()  # words to hide from coders, besides models' and vendors' names
    unmask: tuple[str, ...] = ()  # names to leave, because the study is about them

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that a coder fills in: each code, followed by its quotation if it has one."""
        return tuple(name for code in self.codes for name in (code.name, code.anchor) if name)

    def asked_of(self, place: Place) -> tuple[str, ...]:
        """Return the names of the codes that apply to an answer in this place."""
        return tuple(code.name for code in self.codes if code.applies_to(place))

    def definitions(self) -> dict[str, str]:
        """Return, by each code's name, a hash of its definition and the coders' instructions.

        A coder's values stay valid while this hash is unchanged, whatever the version and the other
        codes.
        """
        return {c.name: fingerprint(self.instructions, c.as_defined())[:16] for c in self.codes}

    def limited_to(self, names: Collection[str]) -> "Codebook":
        """Return the codebook with only the codes of these names."""
        return replace(self, codes=tuple(code for code in self.codes if code.name in names))


CoderKind = Literal["person", "adjudicator", "rule", "model"]


class Coding(Struct, frozen=True, kw_only=True):
    """The values that one coder gave one response, in one round of coding.

    It holds only the codes that count.
    """

    response_id: str
    coder: str
    kind: CoderKind
    codes: dict[str, Value]
    anchors: dict[str, str] = {}  # by the code's name
    notes: str = ""
    simulated: bool = False
    round: str | None = None  # None for model and rule coders
    targeted: bool = False  # from a round of only what a rule left uncoded: no random sample


class FinalCode(Struct, frozen=True, gc=False):
    """The value of one code that the analysis uses, with the kind of coder that decided it.

    `value` is None where the coders of `source` disagree and nobody has settled it.
    """

    value: Value | None
    source: CoderKind
