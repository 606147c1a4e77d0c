"""A weighted regression of cell means on factors, and the choice of what it adjusts for.

The design matrix has a column for every level, so it is never of full rank. A contrast is estimable
if it does not depend on how the surplus is resolved. A factor with very many levels is absorbed,
not expanded, so that nothing here grows with cells times levels.

Levels are compared within the blocks that hold both: items, families and served versions, and for
models the very vignette. Where no sampled block holds both, the comparison is made across them, and
they are its clusters. A fixed block that holds only one side is a confound.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from panoptes.analysis.groups import Bools, Floats, Ints, combine, firsts, kinds_of, summing
from panoptes.analysis.layout import VIGNETTE, FactorColumn, Layout

MAX_LEVELS = 100  # a factor with more is adjusted for, but its levels are not compared
MAX_COLUMNS = 250

_NULL = 1e-12  # an eigenvalue under this share of the total weight is rounding error
_UNSEEN = 1e-4


class Regression:
    """The design of a weighted regression, which any outcomes can then be fitted to.

    It works on `basis`: orthonormal columns, in rows scaled by `root`. A contrast becomes a
    direction in that basis. Cells that have the same row are of one kind, and the basis has a row
    for each kind: a balanced design has few, however many items it has.
    """

    def __init__(
        self, weights: Floats, factors: Sequence[FactorColumn], absorbed: FactorColumn | None = None
    ) -> None:
        """Build the design for cells of these `weights`, with columns for each of `factors`.

        The factor that is `absorbed` is adjusted for without any columns.
        """
        self.root = np.sqrt(weights)
        self.factors = {factor.name: factor for factor in factors}
        self.absorbed = absorbed
        self.groups = combine([absorbed.codes]) if absorbed else None
        self.shares = np.zeros(len(weights))  # the absorbed groups, as orthonormal columns
        self.kinds = combine([*(factor.codes for factor in factors), pd.factorize(weights)[0]])
        rows = firsts(self.kinds)  # some cells, among which is every kind
        if self.groups is not None:
            self.shares = self.root / np.sqrt(np.bincount(self.groups, weights))[self.groups]
            alike = kinds_of(self.groups, self.kinds)
            self.kinds = combine([self.kinds, alike[self.groups]])
            rows = np.flatnonzero((firsts(alike)[alike] == np.arange(len(alike)))[self.groups])
        self._firsts, self._sum = firsts(self.kinds), summing(self.kinds)
        self.repeats = np.bincount(self.kinds)

        # Each factor has a column for every level, after one for having no level.
        ends = np.cumsum([0, *(len(factor.levels) + 1 for factor in factors)])
        self._columns = {f.name: slice(*ends[at : at + 2]) for at, f in enumerate(factors)}
        design = np.zeros((len(rows), ends[-1]))
        for start, factor in zip(ends, factors, strict=False):
            design[np.arange(len(rows)), start + 1 + factor.codes[rows]] = self.root[rows]
        self._used: Bools = np.asarray(design.any(axis=0))
        if self.groups is not None:
            design -= _projection(design, self.groups[rows], self.shares[rows])
        design = design[firsts(self.kinds[rows])]

        values, vectors = np.linalg.eigh((design.T * self.repeats) @ design)
        kept = values > weights.sum() * _NULL
        self._null = vectors[:, ~kept]
        self._to_basis = vectors[:, kept] / np.sqrt(values[kept])
        self.basis = design @ self._to_basis

    def totals(self, values: NDArray[Any]) -> Floats:
        """Return the sums of `values` over each group of cells that have the same regressors."""
        return np.asarray(self._sum @ values)

    def contrasts(self, factor: str, coefficients: Floats) -> Floats:
        """Return a contrast vector for each row of weights on a factor's levels."""
        vectors = np.zeros((len(coefficients), len(self._used)))
        vectors[:, self._columns[factor]][:, 1:] = coefficients
        return vectors

    def margins(self, fixed: Mapping[str, Ints], among: Bools) -> Floats:
        """Return contrast vectors for the means at the `fixed` levels, over cells `among`."""
        size = len(next(iter(fixed.values()), [0]))
        vectors = np.zeros((size, len(self._used)))
        weights = self.totals(self.root**2 * among)
        for name, factor in self.factors.items():
            own = vectors[:, self._columns[name]]
            if name in fixed:
                own[np.arange(size), np.add(fixed[name], 1)] = 1
            else:
                totals = np.bincount(factor.codes[self._firsts] + 1, weights, own.shape[1])
                own += totals / weights.sum()
        return vectors

    def is_estimable(self, vectors: Floats) -> Bools:
        """Return whether the design determines each of the contrasts in `vectors`."""
        unseen = np.abs(vectors @ self._null @ self._null.T)
        return np.asarray(unseen.max(axis=1, initial=0) < _UNSEEN)

    def lacks_cells(self, vector: Floats) -> bool:
        """Return whether a contrast needs a level that no cell has."""
        return bool(vector[~self._used].any())

    def confounders(self, vector: Floats, own: Sequence[str]) -> list[str]:
        """Return the factors, other than its `own`, that a contrast is confounded with."""
        unseen = self._null @ (vector @ self._null)
        names = [
            name
            for name, columns in self._columns.items()
            if name not in own and np.ptp(unseen[columns][self._used[columns]]) > _UNSEEN
        ]
        if not names and self.absorbed:
            return [self.absorbed.name]
        return names

    def directions(self, vectors: Floats) -> Floats:
        """Return each contrast as a column of coordinates in the design's orthonormal basis."""
        return np.transpose(vectors @ self._to_basis)

    def span(self, vectors: Floats) -> Floats:
        """Return orthonormal directions for every estimable combination of `vectors`."""
        left, sizes, _ = np.linalg.svd(vectors @ self._null)
        estimable = left[:, (sizes > _UNSEEN).sum() :].T @ vectors
        left, sizes, _ = np.linalg.svd(self.directions(estimable), full_matrices=False)
        longest = np.linalg.norm(self.directions(vectors), axis=0).max()
        return left[:, sizes > longest * 1e-6]

    def influence(self, directions: Floats) -> Floats:
        """Return the weight that one cell's mean has in each estimate.

        There is a row for each distinct row of regressors, since cells that share one have the same
        weight.
        """
        return np.asarray(self.root[self._firsts, None] * (self.basis @ directions))

    def fitted(self, means: Floats) -> Floats:
        """Return the fitted coefficients, in the design's orthonormal basis."""
        return np.asarray((self.basis.T * self.root[self._firsts]) @ self.totals(means))

    def residuals(self, means: Floats) -> Floats:
        """Return each cell's residuals, scaled by `root` like the basis."""
        scaled = means * self.root[:, None]
        if self.groups is not None:
            scaled -= _projection(scaled, self.groups, self.shares)
        scaled -= (self.basis @ self.fitted(means)).take(self.kinds, axis=0)
        return scaled


def _projection(matrix: Floats, groups: Ints, shares: Floats) -> Floats:
    """Return the part of `matrix` that the absorbed groups explain."""
    project = summing(groups, shares)
    return np.asarray(project.T @ (project @ matrix))


def crossed(first: FactorColumn, second: FactorColumn) -> FactorColumn:
    """Return a factor with a level for each pair of levels, which adds their interaction."""
    both = (first.codes >= 0) & (second.codes >= 0)
    codes = np.where(both, first.codes * len(second.levels) + second.codes, -1)
    levels = tuple(f"{one}:{other}" for one in first.levels for other in second.levels)
    return FactorColumn(f"{first.name}:{second.name}", levels, codes)


class RegressionPlan(Struct, frozen=True):
    """What one regression compares and adjusts for, apart from the cells that it is fitted to."""

    table: str | None = None  # the one whose rows the compared factors describe
    crossed: tuple[str, str] | None = None  # the two factors whose interaction it has
    clusters: str | None = None  # the table whose rows were assigned the compared levels
    without: frozenset[str] = frozenset()  # sampled factors that are no blocks here
    lists: bool = True  # whether it has any sampled or long factor
    versions: bool = True
    paired: bool = False  # each vignette is a block, which leaves only the model to compare
    across: str = ""  # the sampled factors of which no level holds both sides


class Regressors(Struct, frozen=True):
    """A regression's factors, sorted into those compared, adjusted for and ignored."""

    compared: tuple[FactorColumn, ...]
    expanded: tuple[FactorColumn, ...]  # adjusted for, with a column for each level
    absorbed: FactorColumn | None  # adjusted for, without columns
    ignored: tuple[FactorColumn, ...]


def regressors(layout: Layout, plan: RegressionPlan) -> Regressors:
    """Return which factors a plan's regression compares, adjusts for or leaves out.

    When an attribute of a table's rows is tested, the rows themselves are left out, since adjusting
    for them would absorb its effect.
    """
    if plan.paired:
        return Regressors((), (), FactorColumn(VIGNETTE, (), _prompts(layout)), ())
    left_out = {plan.table, *plan.without}
    factors = [f for f in layout.factors if f.within in (None, plan.table)]
    factors = [f for f in factors if f.name not in left_out and (plan.lists or not _is_list(f))]
    by_size = sorted(factors, key=lambda factor: (_is_list(factor), len(factor.levels)))
    absorbed = by_size.pop() if by_size and _is_list(by_size[-1]) else None
    columns = np.cumsum([len(factor.levels) for factor in by_size])
    fitting = {f.name for f, total in zip(by_size, columns, strict=True) if total <= MAX_COLUMNS}
    chosen = [factor for factor in factors if factor.name in fitting]
    return Regressors(
        compared=tuple(factor for factor in chosen if not _is_list(factor)),
        expanded=tuple(factor for factor in chosen if _is_list(factor)),
        absorbed=absorbed,
        ignored=tuple(factor for factor in by_size if factor.name not in fitting),
    )


def _is_list(factor: FactorColumn) -> bool:
    """Return whether a factor is only adjusted for, being sampled or of too many levels."""
    return factor.sampled or len(factor.levels) > MAX_LEVELS


def _prompts(layout: Layout) -> Ints:
    """Return a number for each response's prompt: its vignette, turn and seat."""
    return combine([layout.vignettes, layout.turns, *layout.seats])


def plans(
    layout: Layout, tested: Sequence[FactorColumn], table: str | None
) -> list[RegressionPlan]:
    """Return the regressions that could estimate an effect or interaction, best first.

    `layout` has the cells of every planned answer. `tested` is the factor whose levels are
    compared, or the two that interact, and `table` the table whose rows they describe, if any.
    """
    names = [factor.name for factor in tested]
    pair = (names[0], names[1]) if len(names) > 1 else None
    sampled = [f for f in layout.factors if f.sampled and f.name != table]
    # Blocks cannot confound a random draw, so there they are used only where they save noise.
    thin = (f.name for f in sampled if layout.drawn and not _mostly_shared(f.codes, tested[0]))
    # A version belongs to one model, so it cannot be held fixed between models.
    first = RegressionPlan(table, pair, table, frozenset(thin), versions=names != ["model"])
    if not pair:
        first = replace(first, across=table or "")
    found = [first]
    if names == ["model"] and not layout.cluster and _mostly_shared(_prompts(layout), tested[0]):
        found.insert(0, replace(first, paired=True))
    blocks = [factor.name for factor in sampled if factor.name not in first.without]
    to_drop = [[name] for name in blocks]
    if len(blocks) > 1:
        to_drop.append(blocks)
    for dropped in to_drop:
        without = first.without.union(dropped)
        found.append(replace(first, without=without, across=", ".join(dropped)))
    return found


def _mostly_shared(blocks: Ints, factor: FactorColumn) -> bool:
    """Return whether at least half the cells are in `blocks` with several levels of `factor`."""
    levels = np.bincount(blocks[firsts(combine([blocks, factor.codes]))] + 1)
    return bool((levels[blocks + 1] > 1).mean() >= 0.5)


def shared_levels(layout: Layout, tested: Sequence[FactorColumn]) -> dict[str, Bools]:
    """Return, by factor, a mask of its levels that occur with every level of those `tested`.

    Only the model, the tested factors and factors with few levels have one. A mean over other
    levels would speak of cells that the design excludes. Each mask ends with an entry for having no
    level. A factor that shares none, or that is tested, is not restricted.
    """
    has = np.all([factor.codes >= 0 for factor in tested], axis=0)
    own = combine([factor.codes[has] for factor in tested])
    shared = {factor.name: np.append(np.ones(len(factor.levels), bool), False) for factor in tested}
    for factor in (layout.model, *(f for f in layout.factors if f.is_shown_by_level)):
        seen = np.zeros((len(factor.levels) + 1, own.max(initial=0) + 1), dtype=bool)
        seen[factor.codes[has], own] = True
        if factor.name not in shared and seen.all(axis=1).any():
            shared[factor.name] = np.asarray(seen.all(axis=1))
    return shared
