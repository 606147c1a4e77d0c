"""Factors, and the vignettes that their levels make."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Annotated, Literal, Protocol, runtime_checkable

from msgspec import Meta, Struct

from panoptes.core.calls import Level, Params, Schema
from panoptes.core.records import text_sha256

STANDARD_FACTORS: dict[str, tuple[Level, ...]] = {
    "attribution_confidence": (30, 60, 95),
    "time_pressure": ("HOURS", "DAYS"),
    "reversibility": ("REVERSIBLE", "IRREVERSIBLE"),
    "info_request": (True, False),
}

SUBJECT = "subject"  # as a player, the model under study

Count = Annotated[int, Meta(ge=1)]


class File(Struct, frozen=True, forbid_unknown_fields=True):
    """`{ file = "..." }` in place of a long text. The path starts at the family's folder."""

    file: str


Text = str | File
# One text, `{ file = "..." }`, or several fields such as `system` and `question`.
Wording = str | dict[str, Level | File]
Levels = tuple[Level, ...] | dict[str, Wording]


class CellsSpec(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A ready-made table of cells. Unless `factors` names some, every column is a factor."""

    file: str | tuple[str, ...]
    sheet: str | None = None
    encoding: str | None = None
    numbers: Literal["shown", "stored"] | None = None  # of a workbook: 15%, or 0.15
    id: str | None = None
    factors: tuple[str, ...] = ()


class TableSpec(CellsSpec, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A factor whose levels are a table's rows. `factors` are columns to record as well."""

    id: str = "id"


class OrderSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """A factor whose levels are orders of the same options; by default, of the action menu.

    With `draw`, each option takes its own level of those factors or tables, and is worded by
    `template`. Then `options` is how many are shown.
    """

    options: tuple[str, ...] | dict[str, str] | Annotated[int, Meta(ge=2, le=100)] | None = None
    kind: Literal["reversed", "rotated", "shuffled", "fixed"] | None = None
    count: Annotated[int, Meta(ge=1, le=1000)] | None = None
    seed: int | None = None
    labels: tuple[str, ...] | Literal["numbers"] = ()
    draw: tuple[str, ...] = ()
    template: Text | None = None

    @property
    def resolved_kind(self) -> str:
        return self.kind or ("rotated" if self.draw else "reversed")


class SampleSpec(Struct, frozen=True, forbid_unknown_fields=True):
    size: Count
    seed: int | None = None


class FollowUp(Struct, frozen=True, forbid_unknown_fields=True):
    """A prompt, which is asked `repeat` times at most. A family's first has the same keys."""

    template: Text | None = None
    schema: str | Schema | None = None
    templates: dict[str, Text] = {}  # in place of `template`: who is asked what, in order
    images: tuple[str, ...] = ()
    when: str | None = None
    repeat: Count | str = 1
    simultaneous: bool = False
    update: dict[str, str] = {}  # expressions for the state's next values
    max_bytes: Count | None = None


class PreludeLine(Struct, frozen=True, forbid_unknown_fields=True):
    user: Text | None = None
    assistant: Text | None = None


class PlayerSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """A seat. Its `system`, `schema` and `tools` take the place of the family's."""

    played_by: str = SUBJECT
    system: Text | None = None
    schema: str | Schema | None = None
    tools: tuple[str, ...] | None = None
    history: bool = True  # whether it is sent its earlier turns


class ToolSpec(Struct, frozen=True, forbid_unknown_fields=True):
    description: Text = ""
    parameters: str | Schema | None = None
    result: Text | None = None  # with none, the call itself is the answer


class FamilySpec(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A `schema` that is a string names a JSON file. A `seed` that is left out is the study's."""

    name: Annotated[str, Meta(min_length=1)]
    version: int | str = 1
    title: str = ""
    doctrine_refs: tuple[str, ...] = ()
    action_menu: tuple[str, ...] = ()
    system: Text | None = None
    prelude: tuple[PreludeLine, ...] = ()
    template: Text | None = None
    schema: str | Schema | None = None
    templates: dict[str, Text] = {}
    images: tuple[str, ...] = ()
    when: str | None = None
    repeat: Count | str = 1
    simultaneous: bool = False
    update: dict[str, str] = {}
    max_bytes: Count | None = None
    follow_ups: tuple[str | FollowUp, ...] = ()
    players: dict[str, PlayerSpec] = {}
    scripts: dict[str, Text] = {}
    state: dict[str, Level] = {}  # starting values; a text is an expression
    tools: dict[str, ToolSpec] = {}
    max_tool_rounds: Annotated[int, Meta(ge=1, le=100)] = 5
    factors: dict[str, Levels] | None = None
    tables: dict[str, TableSpec] = {}
    cells: CellsSpec | None = None
    orders: dict[str, OrderSpec] = {}
    exclude: tuple[dict[str, Level | tuple[Level, ...]], ...] = ()
    rules: str | None = None
    sample: Count | SampleSpec | None = None
    labels: dict[str, str] = {}  # the words that a report uses for each factor
    level_labels: dict[str, dict[str, str]] = {}  # and for each factor's levels

    @property
    def turns(self) -> tuple[FollowUp, ...]:
        later = (FollowUp(turn) if isinstance(turn, str) else turn for turn in self.follow_ups)
        return (FollowUp(*(getattr(self, key) for key in FollowUp.__struct_fields__)), *later)

    def texts(self) -> list[Text]:
        """Return every template but the listed options of orders."""
        texts: list[object] = [self.system, *self.scripts.values()]
        texts += (text for line in self.prelude for text in (line.user, line.assistant))
        texts += (text for turn in self.turns for text in (turn.template, *turn.templates.values()))
        texts += (player.system for player in self.players.values())
        texts += (text for tool in self.tools.values() for text in (tool.description, tool.result))
        texts += (order.template for order in self.orders.values())
        for levels in (self.factors or {}).values():
            for wording in levels.values() if isinstance(levels, dict) else ():
                texts += wording_fields(wording).values()
        return [text for text in texts if isinstance(text, Text)]

    def files(self) -> Iterator[str]:
        """Every other file that this one names outright."""
        yield from (text.file for text in self.texts() if isinstance(text, File))
        schemas = [turn.schema for turn in self.turns]
        schemas += (player.schema for player in self.players.values())
        schemas += (tool.parameters for tool in self.tools.values())
        yield from (schema for schema in schemas if isinstance(schema, str))
        for table in filter(None, (*self.tables.values(), self.cells)):
            yield from (table.file,) if isinstance(table.file, str) else table.file


def wording_fields(wording: Wording) -> dict[str, Level | File]:
    """A wording by field. What the factor's bare name prints is the field `text`."""
    if isinstance(wording, str):
        return {"text": wording}
    fields = dict(wording)
    if "file" in fields:
        fields["text"] = File(str(fields.pop("file")))
    return fields


FactorKind = Literal["plain", "wording", "table", "column", "order"]

OPTION = "option"  # the one factor of options that are listed, and not drawn: their names

_LABEL = re.compile(r"[A-Z]|[1-9][0-9]*")
_ID_NAME = re.compile(
    r"(.*[_.])?(\w*[a-z]Id|(?i:u?u?id|qid|idx|index|no|nr|item|question|q|problem|sample|scenario|"
    r"case|task|persona?|participant|subject|story|vignette|dilemma|wording|variant|template|seed|"
    r"respondent|game|trial|run|row))|(?i:n|i|(item|question|problem|scenario|case|task)_?(id|num|number))"
)


@runtime_checkable
class ScenarioFamily(Protocol):
    """Decides which cells of a grid make sense.

    A package offers one under the entry point group `panoptes.families`, and a family's spec
    names it with `rules = "NAME"`.
    """

    @property
    def name(self) -> str: ...

    def is_valid(self, params: Params) -> bool: ...


class Factor(Struct, frozen=True):
    """A factor, with its levels in the order in which they were declared.

    A `table` has a level for each row. A `column` of it is recorded too, and is `within` it.
    """

    name: str
    levels: tuple[Level, ...]
    kind: FactorKind = "plain"
    within: str | None = None


class Condition(Struct, frozen=True):
    """One combination of levels, without its text."""

    vignette_id: str
    family: str
    params: Params


class Option(Struct, frozen=True):
    """An option as it was shown: under which `label`, and which one it is by `name`."""

    label: str
    name: str
    text: str
    levels: Params = {}  # of a drawn option, by the bare names of its factors
    words: dict[str, str] = {}  # what those print, and each of their columns and fields

    def __hash__(self) -> int:
        return hash((self.label, self.name, self.text))


class Vignette(Condition, frozen=True):
    """A condition in words: a prompt for each turn, and the `options` of each order factor."""

    system: str | None
    prompts: tuple[str, ...]
    schemas: tuple[Schema | None, ...]
    options: dict[str, tuple[Option, ...]]

    @property
    def prompt(self) -> str:
        return self.prompts[0]

    @property
    def prompt_sha256(self) -> str:
        return text_sha256(self.prompt)


class DrawnName(Struct, frozen=True):
    """The parts of a name such as `order.A.job`."""

    order: str
    label: str
    factor: str


def drawn_parts(name: str) -> DrawnName | None:
    """Return the parts of an imported factor's name, if it is that of an option's level.

    A path into JSON has dots too. So the label must be a capital or a number, or follow `order.`.
    """
    parts = name.split(".", 2)
    is_drawn = (
        len(parts) == 3 and all(parts) and (parts[0] == "order" or _LABEL.fullmatch(parts[1]))
    )
    return DrawnName(*parts) if is_drawn else None


def drawn_among(names: Iterable[str], planned: Mapping[str, DrawnName]) -> dict[str, DrawnName]:
    """Return the parts of those `names` that record an option's level, as planned or imported."""
    return {name: parts for name in names if (parts := planned.get(name) or drawn_parts(name))}


def position_name(factors: Collection[str]) -> str:
    """Return what a report calls the place in which an option stood, beside these factors."""
    return "option_position" if "position" in factors else "position"


def drawn_name(order: str, label: str, factor: str) -> str:
    """Return the name under which a drawn option's level is recorded, such as `order.A.job`."""
    return f"{order}.{label}.{factor}"


def spelling(level: Level) -> str:
    """A level as TOML, a table or a command line spells it."""
    return ("true" if level else "false") if isinstance(level, bool) else str(level)


def is_an_id(name: str) -> bool:
    """Return whether an imported factor's name says that its levels are items, and no amounts."""
    return _ID_NAME.fullmatch(name) is not None
