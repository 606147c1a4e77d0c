"""What `study.toml` says."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from panoptes.core.calls import Limits, ModelSpec

Show = Literal["response", "prompt"]


class Rule(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How to read one code off an answer, or off a `field` of the JSON object in it.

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
        return ModelSpec(**{name: getattr(self, name) for name in ModelSpec.__struct_fields__})


SPEC_FORMAT = 1  # of every TOML file, which may state its own as `format`
REFERENCE = "reference"  # as a primary's `effect`: whether a model differs from people


class Primary(Struct, frozen=True, forbid_unknown_fields=True):
    """A test that the study was made for: of a factor, or of an interaction as `tone:model`.

    An effect that is shown to lie within `margin`, in the outcome's units, is as good as none.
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
        """The second is "" unless the effect is an interaction."""
        first, _, second = self.effect.partition(":")
        return first.strip(), second.strip()


class ScalesSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """The factor whose levels are a questionnaire's `items`, and the one that groups them."""

    items: str
    by: str | None = None  # None for a questionnaire of one scale


class AnalysisSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """`sampled` names the factors whose levels stand for a population; None leaves it to a rule."""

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
        """The primary tests that are of factors."""
        return tuple(one for one in self.primary if not self.is_comparison(one))


class StudySpec(Struct, frozen=True, forbid_unknown_fields=True):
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
