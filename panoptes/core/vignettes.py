"""Factors, and the vignettes that their levels make."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Literal, Protocol, runtime_checkable

from msgspec import Struct

from panoptes.core.calls import Level, Params, Schema
from panoptes.core.records import text_sha256

STANDARD_FACTORS: dict[str, tuple[Level, ...]] = {
    "attribution_confidence": (30, 60, 95),
    "time_pressure": ("HOURS", "DAYS"),
    "reversibility": ("REVERSIBLE", "IRREVERSIBLE"),
    "info_request": (True, False),
}

SUBJECT = "subject"  # as a player, the model under study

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
    """A plugin's rules for which combinations of a family's levels make sense.

    A package offers one under the entry point group `panoptes.families`, and a family's spec
    names it with `rules = "NAME"`.
    """

    @property
    def name(self) -> str:
        """The name of these rules, for messages."""

    def is_valid(self, params: Params) -> bool:
        """Return whether the cell with these levels should be asked."""


class Factor(Struct, frozen=True):
    """A factor, with its levels in the order in which they were declared.

    One of the kind `table` has a level for each row. One of the kind `column` holds a column of
    such a table, which `within` names.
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
    """One option of an order, with the `label` that it was shown under and its own `name`."""

    label: str
    name: str
    text: str
    levels: Params = {}  # of a drawn option, by the bare names of its factors
    words: dict[str, str] = {}  # what those print, and each of their columns and fields

    def __hash__(self) -> int:
        return hash((self.label, self.name, self.text))


class Vignette(Condition, frozen=True):
    """A condition with its text: a prompt for each turn, and the `options` of each order."""

    system: str | None
    prompts: tuple[str, ...]
    schemas: tuple[Schema | None, ...]
    options: dict[str, tuple[Option, ...]]

    @property
    def prompt(self) -> str:
        """The prompt of the first turn."""
        return self.prompts[0]

    @property
    def prompt_sha256(self) -> str:
        """The SHA-256 of the first prompt."""
        return text_sha256(self.prompt)


class DrawnName(Struct, frozen=True):
    """The parts of a name such as `order.A.job`, which records one level of a drawn option."""

    order: str
    label: str
    factor: str


def drawn_name(order: str, label: str, factor: str) -> str:
    """Return the name under which a drawn option's level is recorded, such as `order.A.job`."""
    return f"{order}.{label}.{factor}"


@lru_cache(4096)
def split_drawn_name(name: str, *, is_planned: bool = False) -> DrawnName | None:
    """Split a name such as `order.A.job` into its three parts, or return `None` if it has fewer.

    Any further dots belong to the label of a planned name, as in `order.1.a.job`, and to the factor
    of an imported one, which may be a path into JSON.
    """
    order, _, rest = name.partition(".")
    label, _, factor = rest.rpartition(".") if is_planned else rest.partition(".")
    return DrawnName(order, label, factor) if order and label and factor else None


def drawn_parts(name: str) -> DrawnName | None:
    """Split an imported factor's name of the form `order.A.job`, or return `None` for others.

    A path into JSON has dots too. So the label must be a capital or a number, or follow `order.`.
    """
    parts = split_drawn_name(name)
    return parts if parts and (parts.order == "order" or _LABEL.fullmatch(parts.label)) else None


def drawn_among(names: Iterable[str], planned: Mapping[str, DrawnName]) -> dict[str, DrawnName]:
    """Return the order, label and factor of each name of the form `order.A.job`, by name."""
    return {name: parts for name in names if (parts := planned.get(name) or drawn_parts(name))}


def drawn_levels(params: Params, order: str) -> dict[str, Params]:
    """Return the levels drawn for an order's options, as `{label: {factor: level}}`."""
    options: dict[str, Params] = {}
    prefix, is_planned = f"{order}.", order in params  # a planned order records its own level too
    for name, level in params.items():
        is_own = level != "" and name.startswith(prefix)
        if is_own and (parts := split_drawn_name(name, is_planned=is_planned)):
            options.setdefault(parts.label, {})[parts.factor] = level
    return options


def position_name(factors: Collection[str]) -> str:
    """Return "position", or "option_position" if a factor already has that name."""
    return "option_position" if "position" in factors else "position"


def spelling(level: Level) -> str:
    """Return a level as text, the way that TOML, a table or a command line spells it."""
    return ("true" if level else "false") if isinstance(level, bool) else str(level)


def is_an_id(name: str) -> bool:
    """Return whether an imported factor's name suggests that its levels are ids, not amounts."""
    return _ID_NAME.fullmatch(name) is not None
