"""What the estimators work on: where each response sits in the design, and what it scored."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from scipy import sparse

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]

Source = Literal["human", "model", "corrected"]

POOLED = "all"
CONFIDENCE = 0.95
FEW_LEVELS = 12  # a factor with more is a list of items, whose levels are not shown one by one


class Factor(Struct, frozen=True):
    """`codes` holds each response's index into `levels`, or -1 where its family has none.

    A factor that describes the rows of a table, as a topic does its questions, is `within` it.
    """

    name: str
    levels: tuple[str, ...]
    codes: Ints
    within: str | None = None

    def take(self, rows: Ints) -> "Factor":
        return Factor(self.name, self.levels, self.codes[rows], self.within)


class Layout(Struct, frozen=True):
    model: Factor
    factors: tuple[Factor, ...]
    clusters: Ints

    def take(self, rows: Ints) -> "Layout":
        factors = tuple(factor.take(rows) for factor in self.factors)
        return Layout(self.model.take(rows), factors, self.clusters[rows])


class Scale(Struct, frozen=True):
    """The outcomes of one code: a 0-or-1 column for each value, or one column for a rating."""

    code: str
    outcomes: tuple[str, ...]
    bounds: tuple[int, int] = (0, 1)
    ordinal: bool = False
    mirrored: bool = False  # two exclusive values, so each outcome is 1 minus the other


class Scores(Struct, frozen=True):
    """One source's scores on one scale, for the responses at `rows` of a layout."""

    source: Source
    scale: Scale
    rows: Ints
    values: Floats  # a column per outcome
    weights: Floats
    misses: Floats | None = None  # human minus model, where people checked; NaN elsewhere

    def where(self, keep: Bools) -> "Scores":
        misses = None if self.misses is None else self.misses[keep]
        kept = self.rows[keep], self.values[keep], self.weights[keep], misses
        return Scores(self.source, self.scale, *kept)


def by_model(layout: Layout, scores: Scores) -> list[tuple[str, Scores]]:
    """All the scores, then each model's."""
    codes = layout.model.codes[scores.rows]
    each = [(layout.model.levels[code], scores.where(codes == code)) for code in np.unique(codes)]
    return [(POOLED, scores), *each]


def combine(columns: Sequence[Ints]) -> Ints:
    """Number the distinct combinations of `columns` from 0, in sorted order."""
    combined = np.zeros(len(columns[0]), dtype=np.intp)
    for column in columns:
        if combined.max(initial=0) > 1 << 31:  # the next product might not fit
            combined = np.unique(combined, return_inverse=True)[1]
        combined = combined * (column.max(initial=0) + 2) + column
    return np.unique(combined, return_inverse=True)[1]


def is_constant(column: Ints, *, within: Ints) -> bool:
    """Whether rows that agree on `within` always agree on `column`."""
    return bool(combine([within, column]).max() == combine([within]).max())


def clustered_by(factor: Factor, otherwise: Ints) -> Ints:
    """A cluster for each level. Responses that have no level keep the clusters they had."""
    return combine([factor.codes, np.where(factor.codes < 0, otherwise, 0)])


def firsts(groups: Ints) -> Ints:
    """The first row of each group."""
    return np.unique(groups, return_index=True)[1]


def summing(groups: Ints, weights: Floats | None = None, size: int = 0) -> Any:
    """The sparse matrix that sums rows by group."""
    data = np.ones(len(groups)) if weights is None else weights
    shape = (max(size, groups.max(initial=-1) + 1), len(groups))
    return sparse.csc_array((data, groups, np.arange(len(groups) + 1)), shape=shape)
