"""Where each response sits in the design, and which parts of the design are a sample."""

from collections.abc import Collection, Iterable, Sequence
from typing import Literal

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from panoptes.analysis.groups import Bools, Floats, Ints, combine, count, is_constant
from panoptes.core.calls import Level
from panoptes.core.errors import InputError, Problem
from panoptes.core.text import choose_from
from panoptes.core.vignettes import FactorKind, is_an_id, spelling

POOLED = "all"  # in place of a model's name: the mean over the models
VIGNETTE = "vignette"
RESPONSE = "response"
SET = "set"  # of options, in whichever order they were shown
SPEAKER = "speaker"
VERSION = "the served version"
_UNKNOWN_UNIT = "an unknown unit"

FEW_LEVELS = 12  # a factor with more is a list, whose levels the report does not show one by one
MIN_SAMPLED = 10  # a table with this many rows is taken for a sample, unless the study says not


class FactorColumn(Struct, frozen=True):
    """A factor's level in each response.

    `codes` holds each response's index into `levels`, or -1 where its family lacks the factor.
    """

    name: str
    levels: tuple[str, ...]
    codes: Ints
    kind: FactorKind | Literal["imported"] = "plain"
    within: str | None = None  # the table whose rows it describes, as a topic does its questions
    shown: Bools | None = None  # whether the model had seen it yet; None if always
    sampled: bool = False  # its levels stand for a population
    shuffled: bool = False  # an order of options, whose levels mean another one for each item

    def take(self, rows: Ints) -> "FactorColumn":
        """Return the factor for the responses at `rows`, keeping all its levels."""
        shown = None if self.shown is None else self.shown[rows]
        return replace(self, codes=self.codes[rows], shown=shown)

    def trimmed(self) -> "FactorColumn":
        """Return the factor without the levels that no response has."""
        present = self.present
        codes = np.where(self.codes < 0, -1, np.searchsorted(present, self.codes))
        return replace(self, levels=tuple(self.levels[code] for code in present), codes=codes)

    @property
    def present(self) -> list[int]:
        """Return the indices of the levels that some response has."""
        return [int(code) for code in np.flatnonzero(np.bincount(self.codes + 1)[1:])]

    @property
    def numbers(self) -> Floats | None:
        """Return the levels as numbers, or None unless they all are."""
        if self.kind == "imported" and is_an_id(self.name):
            return None
        values = pd.to_numeric(np.array(self.levels, dtype=object), errors="coerce").astype(float)
        return values if np.isfinite(values).all() else None

    @property
    def is_shown_by_level(self) -> bool:
        """Whether the report compares its levels one by one: they are few and not sampled."""
        return len(self.levels) <= FEW_LEVELS and not (self.sampled or self.shuffled)

    @property
    def shown_codes(self) -> Ints:
        """Return `codes`, with -1 for responses given before the factor was shown."""
        return self.codes if self.shown is None else np.where(self.shown, self.codes, -1)

    def clusters(self, otherwise: Ints) -> Ints:
        """Return a cluster number for each response, shared by those with the same level.

        Responses that have no level are clustered by their number in `otherwise`.
        """
        return combine([self.codes, np.where(self.codes < 0, otherwise, 0)])


class Options(Struct, frozen=True, kw_only=True):
    """The options that one order showed in each vignette.

    Each factor has a row for every label of the first vignette, then of the second, and so on.
    """

    order: str
    labels: tuple[str, ...]
    factors: tuple[FactorColumn, ...]  # those that vary, by their bare names
    position: FactorColumn
    profiles: Ints  # a number for the option under each label of each vignette; -1 for none
    sets: Ints  # for each vignette; -1 if it showed none


class Layout(Struct, frozen=True, kw_only=True):
    """The place of each response in the design. Every array has a row for each response."""

    model: FactorColumn
    factors: tuple[FactorColumn, ...]  # those that vary
    vignettes: Ints
    turns: Ints
    conversations: Ints  # one model's epoch of one vignette, together with any copies of it
    # What was drawn from a population. None of these lies within another.
    samples: tuple[FactorColumn, ...] = ()
    cluster: FactorColumn | None = None  # a grouping that the user chose in place of the above
    versions: FactorColumn | None = None  # what served each model, if that changed for any
    fallbacks: FactorColumn | None = None  # the same, but only where another model answered
    drawn: bool = False  # the responses are a random part of a balanced design
    options: tuple[Options, ...] = ()  # of each order that draws them, by vignette number
    # Where each row is an option shown: the only factors that have effects. Its means are plain.
    compared: frozenset[str] | None = None
    weights: Floats | None = None  # how much each one's vignette counts, if the study says
    weighs_answers: bool = False  # a weight is each answer's own, as in a survey's file
    unit_problem: Problem | None = None  # why `sampled`, `cluster` or `weights` cannot be used

    def take(self, rows: Ints) -> "Layout":
        """Return the layout of the responses at `rows`, keeping every factor and level."""
        return replace(
            self,
            model=self.model.take(rows),
            factors=tuple(factor.take(rows) for factor in self.factors),
            vignettes=self.vignettes[rows],
            turns=self.turns[rows],
            conversations=self.conversations[rows],
            weights=None if self.weights is None else self.weights[rows],
            samples=tuple(sample.take(rows) for sample in self.samples),
            cluster=self.cluster and self.cluster.take(rows),
            versions=self.versions and self.versions.take(rows),
            fallbacks=self.fallbacks and self.fallbacks.take(rows),
        )

    def only(self, keep: Bools) -> "Layout":
        """Return the layout of the rows in `keep`, without unused levels or constant factors."""
        taken = self.take(np.flatnonzero(keep))
        factors = [factor.trimmed() for factor in taken.factors if len(factor.present) > 1]
        return replace(
            taken,
            model=taken.model.trimmed(),
            factors=without_lost_tables(factors),
            samples=tuple(one for one in taken.samples if len(one.present) > 1),
        )

    def factor(self, name: str) -> FactorColumn:
        """Return the factor of this name, which may be "model"."""
        return next(factor for factor in (self.model, *self.factors) if factor.name == name)

    @property
    def varying(self) -> set[str]:
        """Return the names of the factors, "model" included, that have several levels."""
        return {factor.name for factor in (self.model, *self.factors) if len(factor.levels) > 1}

    @property
    def cells(self) -> Ints:
        """Return a number for each response, shared by those that differ only in epoch."""
        return combine([self.model.codes, self.vignettes, self.turns, *self.seats])

    @property
    def sets(self) -> list[Ints]:
        """Return an array for each order with drawn options: the number of each response's set."""
        return [options.sets[self.vignettes] for options in self.options]

    @property
    def seats(self) -> list[Ints]:
        """Return a list of one array, of each response's speaker, or [] if that does not vary."""
        return [factor.codes for factor in self.factors if factor.name == SPEAKER]

    def with_epochs_as_copies(self) -> "Layout":
        """Return the layout with a model's epochs of a vignette counted as one independent unit."""
        return replace(self, conversations=combine([self.model.codes, self.vignettes]))

    def effective_size(self, units: Ints) -> float:
        """Return Kish's effective number of `units`, given the study's weights."""
        numbers = combine([units])
        sums = np.bincount(numbers, self.weights) / np.bincount(numbers)
        return float(sums.sum() ** 2 / (sums**2).sum())

    @property
    def is_balanced(self) -> bool:
        """Return whether each sampled level was put to every model, under the same conditions."""
        for sample in (factor for factor in self.factors if factor.sampled):
            others = (f.codes for f in self.factors if sample.name not in (f.name, f.within))
            conditions = combine([self.model.codes, *others])
            pairs = count(combine([sample.codes, conditions]))
            if pairs < count(sample.codes) * count(conditions):
                return False
        return True


def factor_of(
    name: str, values: Iterable[Level | None], declared: Iterable[Level] = ()
) -> FactorColumn:
    """Return a factor from each response's level, which is None where it has none.

    The `declared` levels come first, in order. Others follow by size, or else as they first appear.
    """
    spelt = [one if one is None or isinstance(one, str) else spelling(one) for one in values]
    codes, seen = pd.factorize(np.array(spelt, dtype=object))
    sizes = pd.to_numeric(seen, errors="coerce")
    others = seen if np.isnan(sizes).any() else seen[np.argsort(sizes, kind="stable")]
    present = set(seen)
    levels = [one for one in dict.fromkeys([*map(spelling, declared), *others]) if one in present]
    places = np.append(pd.Index(levels, dtype=object).get_indexer(pd.Index(seen, dtype=object)), -1)
    return FactorColumn(name, tuple(levels), places[codes])


def without_lost_tables(factors: Sequence[FactorColumn]) -> tuple[FactorColumn, ...]:
    """Return `factors`, with `within` cleared wherever it names a table that is not among them."""
    names = {factor.name for factor in factors}
    return tuple(one if one.within in names else replace(one, within=None) for one in factors)


def turn_factor(turns: Ints) -> FactorColumn:
    """Return the factor "turn", from each response's turn number."""
    numbers, codes = np.unique(turns, return_inverse=True)
    return FactorColumn("turn", tuple(map(str, numbers)), codes)


def lay_out(
    model: FactorColumn,
    factors: Sequence[FactorColumn],
    vignettes: Ints,
    epochs: Ints,
    turns: Ints,
    *,
    sampled: Collection[str] | None = None,
    drawn: Ints | None = None,
) -> Layout:
    """Return a layout of responses, deciding which factors are sampled and which are nested.

    `sampled` names the factors that are one, or "vignette"; None leaves it to their kind and size.
    `drawn` numbers the vignettes that a family drew or listed in bulk, and is -1 for the others.
    """
    varying = [
        replace(one, sampled=_looks_sampled(one) if sampled is None else one.name in sampled)
        for one in factors
        if len(one.levels) > 1
    ]
    samples = [factor for factor in varying if factor.sampled]
    if sampled is None and drawn is not None and (drawn >= 0).any():
        samples.append(FactorColumn(VIGNETTE, (), drawn))
    elif sampled and VIGNETTE in sampled:
        samples.append(FactorColumn(VIGNETTE, (), vignettes))
    tables = [factor for factor in varying if _is_like_a_table(factor)]
    return Layout(
        model=model,
        factors=tuple(replace(one, within=table_described(one, tables)) for one in varying),
        vignettes=vignettes,
        turns=turns,
        conversations=combine([model.codes, vignettes, epochs]),
        samples=outermost(samples, vignettes),
        drawn=drawn is not None and bool((drawn >= 0).any()),
    )


def _looks_sampled(factor: FactorColumn) -> bool:
    """Return whether a factor counts as a random sample by default, for its many levels.

    It must be a table's rows, or an imported factor that is not numeric.
    """
    is_list = factor.kind == "table" or (factor.kind == "imported" and factor.numbers is None)
    return is_list and len(factor.levels) >= MIN_SAMPLED


def _is_like_a_table(factor: FactorColumn) -> bool:
    """Return whether a factor's levels are like a table's rows, and so may have attributes."""
    is_long = factor.kind == "imported" and len(factor.levels) > FEW_LEVELS
    return factor.kind == "table" or factor.sampled or is_long


def table_described(factor: FactorColumn, tables: Sequence[FactorColumn]) -> str | None:
    """Return the name of the largest of `tables` that `factor` is an attribute of, or None.

    That is one with more levels than `factor`, each of which goes with just one of `factor`'s.
    """
    for table in sorted(tables, key=lambda table: -len(table.levels)):
        if len(table.levels) > len(factor.levels) and is_constant(factor.codes, within=table.codes):
            return table.name
    return None


def outermost(samples: Sequence[FactorColumn], vignettes: Ints) -> tuple[FactorColumn, ...]:
    """Return the sampled factors that are not nested in another sampled factor.

    Of questions sampled within sampled topics, the topics carry the whole error.
    """
    kept: list[FactorColumn] = []
    for sample in sorted(samples, key=lambda sample: count(sample.clusters(vignettes))):
        own = sample.clusters(vignettes)
        if not any(
            (outer.codes >= 0)[sample.codes >= 0].all()
            and is_constant(outer.clusters(vignettes), within=own)
            for outer in kept
        ):
            kept.append(sample)
    return tuple(kept)


def with_unknown_units(layout: Layout, problem: Problem) -> Layout:
    """Return `layout` as one cluster, since `problem` leaves its independent units unknown.

    An estimate that rests on a single cluster has no interval, and so no sentence a verdict.
    """
    whole = FactorColumn(_UNKNOWN_UNIT, (), np.zeros_like(layout.turns))
    return replace(layout, samples=(), cluster=whole, unit_problem=problem)


def clustered(layout: Layout, name: str) -> Layout:
    """Return `layout` with errors clustered by a factor, by vignette, by set or by response."""
    groupings = {VIGNETTE: layout.vignettes, RESPONSE: layout.conversations}
    if layout.options:
        groupings[SET] = combine(layout.sets)
    groupings |= {f.name: f.clusters(layout.vignettes) for f in layout.factors if f.name == name}
    if name not in groupings:
        raise InputError(
            f'cannot cluster by "{name}": no factor of that name varies',
            fix=choose_from(name, [*groupings, *(factor.name for factor in layout.factors)]),
        )
    return replace(layout, samples=(), cluster=FactorColumn(name, (), groupings[name]))
