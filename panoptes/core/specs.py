"""The contents of `study.toml` and of a family's file, as structs."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from panoptes.core.calls import Level, Limits, ModelSpec, Schema
from panoptes.core.vignettes import SUBJECT

# study.toml

Show = Literal["response", "prompt"]


class Rule(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A rule that reads one code from an answer, or from a `field` of the JSON object in it.

    A `pattern` finds the value; without one, the text is read as a multiple-choice answer. Of
    several matches, `pick` says which counts. With `order`, what is read names an option, and
    stands for the one shown there. `map` then turns that into a value of the code. `otherwise` is
    the value of a complete answer that the pattern does not match.

    For a code that has an `order` of its own, `mention` names a field of the options, and reads the
    order in which the answer first has each option's words for it.

    A rule with `logprob` reads no text: it gives the chance of that option `among` the others.
    With `tool`, it reads the answer's tool calls: a `field` of the arguments, or else YES or NO for
    whether that tool was called. `tool = true` stands for any, and with no `field` reads its name.
    """

    pattern: str | None = None
    field: str | None = None
    order: str | None = None
    map: dict[str, str | int | float] = {}
    pick: Literal["first", "last"] | None = None
    otherwise: str | int | float | None = None
    logprob: str | None = None
    among: tuple[str, ...] = ()
    tool: str | bool = False
    mention: str | None = None


class CoderSpec(ModelSpec, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A model coder, which has a `model`, or a rule coder, which has `rules` by code."""

    model: str = ""
    rules: dict[str, Rule] = field(default_factory=dict)
    instructions: str = ""  # for this model coder alone, and no part of the codebook
    show: Show = "response"
    turn: Annotated[int, Meta(ge=0)] | None = None
    tries: Annotated[int, Meta(ge=1, le=10)] = 3
    structured: bool = True  # false for a server that refuses a JSON schema

    def __post_init__(self) -> None:
        if bool(self.model) == bool(self.rules):
            raise ValueError("a coder needs either `model` or `rules`, and not both")
        if self.rules and self.instructions:
            raise ValueError("`instructions` are for a model, and this coder has `rules`")

    def as_model(self) -> ModelSpec:
        """Return a model coder's settings as a plain `ModelSpec`."""
        return ModelSpec(**{name: getattr(self, name) for name in ModelSpec.__struct_fields__})


SPEC_FORMAT = 1  # of every TOML file, which may state its own as `format`
REFERENCE = "reference"  # as a primary's `effect`: whether a model differs from people


class Primary(Struct, frozen=True, forbid_unknown_fields=True):
    """A planned main test: the effect on an outcome of a factor, or of a pair as `tone:model`.

    An effect that is shown to lie within `margin`, in the outcome's units, is treated as no effect.
    """

    outcome: str
    effect: str
    margin: Annotated[float, Meta(gt=0)] | None = None

    @property
    def code(self) -> str:
        """The name of the outcome's code, as the codebook has it."""
        return self.outcome.partition("=")[0].partition(":")[0]

    @property
    def factors(self) -> tuple[str, str]:
        """The tested factors' names as a pair, whose second is "" unless it is an interaction."""
        first, _, second = self.effect.partition(":")
        return first.strip(), second.strip()


class ScalesSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """The names of the factors that give a questionnaire's items, and group them into scales."""

    items: str
    by: str | None = None  # None for a questionnaire of one scale


class AnalysisSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[analysis]` table, which holds the primary tests and says how errors are estimated.

    `sampled` names the factors whose levels stand for a population. `None` leaves it to a rule.
    """

    cluster: str | None = None
    sampled: tuple[str, ...] | None = None
    primary: tuple[Primary, ...] = ()
    scales: ScalesSpec | None = None
    reference: str | None = None  # a file of people's rates or effects
    weights: str | None = None  # a table's column, as `persona.weight`, or an imported factor

    def __post_init__(self) -> None:
        if self.cluster is not None and self.sampled is not None:
            raise ValueError("`cluster` and `sampled` both say where errors come from: keep one")

    def is_comparison(self, primary: Primary) -> bool:
        """Return whether a test is of the models against people, and not of a factor."""
        return primary.effect == REFERENCE and self.reference is not None

    @property
    def primary_effects(self) -> tuple[Primary, ...]:
        """The primary tests of factors, without the comparisons with people."""
        return tuple(one for one in self.primary if not self.is_comparison(one))


class StudySpec(Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of `study.toml`."""

    families: tuple[str, ...] = ()
    codebook: str | None = None
    epochs: Annotated[int, Meta(ge=1, le=1_000_000)] = 1
    seed: int = 0
    budget_usd: Annotated[float, Meta(ge=0)] | None = None
    models: dict[str, ModelSpec] = {}
    partners: dict[str, ModelSpec] = {}  # models that play in games, and are not under study
    coders: dict[str, CoderSpec] = {}
    pools: dict[str, Limits] = {}
    allow: tuple[str, ...] = ()  # the codes of refusals that the author has ruled on
    analysis: AnalysisSpec = AnalysisSpec()


# A family's file

Count = Annotated[int, Meta(ge=1)]


class File(Struct, frozen=True, forbid_unknown_fields=True):
    """A file that is named in place of a long text. Its path starts at the family's folder."""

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

    @property
    def files(self) -> tuple[str, ...]:
        """The table's files, whether `file` names one or several."""
        return (self.file,) if isinstance(self.file, str) else self.file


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
        """The stated `kind`, or else "rotated" for drawn options and "reversed" for listed ones."""
        return self.kind or ("rotated" if self.draw else "reversed")


class SampleSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """The size and seed of a balanced sample of a family's cells."""

    size: Count
    seed: int | None = None


class FollowUp(Struct, frozen=True, forbid_unknown_fields=True):
    """One prompt of a conversation, which is asked up to `repeat` times.

    A family's first prompt has the same keys.
    """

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
    """One line of a fixed exchange that is sent before the first prompt."""

    user: Text | None = None
    assistant: Text | None = None


class PlayerSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """One seat in a game. Its `system`, `schema` and `tools` take the place of the family's."""

    played_by: str = SUBJECT
    system: Text | None = None
    schema: str | Schema | None = None
    tools: tuple[str, ...] | None = None
    history: bool = True  # whether it is sent its earlier turns


class ToolSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """A tool that the model may call, with the template of its result."""

    description: Text = ""
    parameters: str | Schema | None = None
    result: Text | None = None  # with none, the call itself is the answer


class FamilySpec(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The contents of a family's file: its factors, and the templates of its prompts.

    A `schema` that is a string names a JSON file. A `seed` that is left out is the study's.
    """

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
        """The first prompt and each follow-up, all in the form of a `FollowUp`."""
        later = (FollowUp(turn) if isinstance(turn, str) else turn for turn in self.follow_ups)
        return (FollowUp(*(getattr(self, key) for key in FollowUp.__struct_fields__)), *later)

    def texts(self) -> list[Text]:
        """Return a list of the family's templates, leaving out the options that orders list."""
        texts: list[object] = [self.system, *self.scripts.values()]
        texts += (text for line in self.prelude for text in (line.user, line.assistant))
        texts += (text for turn in self.turns for text in (turn.template, *turn.templates.values()))
        texts += (player.system for player in self.players.values())
        texts += (text for tool in self.tools.values() for text in (tool.description, tool.result))
        texts += (order.template for order in self.orders.values())
        for levels in (self.factors or {}).values():
            if isinstance(levels, dict):
                for wording in levels.values():
                    texts += wording_fields(wording).values()
        return [text for text in texts if isinstance(text, Text)]

    def files(self) -> Iterator[str]:
        """Yield the name of each template, schema and table file that the family refers to."""
        yield from (text.file for text in self.texts() if isinstance(text, File))
        schemas = [turn.schema for turn in self.turns]
        schemas += (player.schema for player in self.players.values())
        schemas += (tool.parameters for tool in self.tools.values())
        yield from (schema for schema in schemas if isinstance(schema, str))
        for table in filter(None, (*self.tables.values(), self.cells)):
            yield from table.files


def wording_fields(wording: Wording) -> dict[str, Level | File]:
    """Return a level's wording as a dict of fields, where a plain string becomes `text`.

    In a template, the factor's name alone prints that field.
    """
    if isinstance(wording, str):
        return {"text": wording}
    fields = dict(wording)
    if "file" in fields:
        fields["text"] = File(str(fields.pop("file")))
    return fields
