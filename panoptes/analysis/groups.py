"""Grouping the rows of arrays. A grouping is an array that holds each row's group number."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]

TINY = 1e-9  # a smaller number is rounding error


def combine(columns: Sequence[Ints]) -> Ints:
    """Return a group number for each row, shared by the rows that agree in all `columns`.

    The numbers run from 0 with no gaps, in sorted order. No value in a column may be under -1.
    """
    combined = np.zeros(len(columns[0]), dtype=np.intp)
    for column in columns:
        if combined.max(initial=0) > 1 << 31:  # the next product might not fit
            combined = _renumbered(combined)
        combined = combined * (column.max(initial=0) + 2) + column + 1
    return _renumbered(combined)


def _renumbered(numbers: Ints) -> Ints:
    """Return each number's rank among the distinct ones. Counting is faster than hashing."""
    if numbers.max(initial=0) > 8 * len(numbers):
        return pd.factorize(numbers, sort=True)[0]
    is_used = np.zeros(numbers.max(initial=0) + 1, dtype=bool)
    is_used[numbers] = True
    return np.asarray(np.cumsum(is_used) - 1)[numbers]


def numbered(keys: Iterable[object]) -> Ints:
    """Return a group number for each key, from 0, in the order in which the keys first appear."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.intp)


def count(groups: Ints) -> int:
    """Return how many distinct groups there are."""
    return int(_renumbered(groups + 1).max(initial=-1)) + 1


def is_constant(column: Ints, *, within: Ints) -> bool:
    """Return whether rows that agree on `within` always agree on `column`."""
    return count(combine([within, column])) == count(within)


def firsts(groups: Ints) -> Ints:
    """Return the index of each group's first row. Groups are numbered from 0, with no gaps."""
    rows = np.full(groups.max(initial=-1) + 1, len(groups))
    np.minimum.at(rows, groups, np.arange(len(groups)))
    return rows


def kinds_of(groups: Ints, members: Ints) -> Ints:
    """Return a number for each group, shared by groups that have the same `members`."""
    # Different sets of random 64-bit numbers as good as never have the same sum.
    marks = np.random.default_rng(0).integers(1 << 63, size=members.max(initial=0) + 1)
    sums = np.zeros(groups.max(initial=-1) + 1, dtype=np.int64)
    np.add.at(sums, groups, marks[members])
    return pd.factorize(sums)[0]


def greatest_in_group(values: Ints, groups: Ints) -> Ints:
    """Return, for each row, the greatest of `values` in its group."""
    found = np.full(groups.max(initial=0) + 1, -1)
    np.maximum.at(found, groups, values)
    return found[groups]


def places_in_groups(sizes: Ints) -> Ints:
    """Return each row's place in its group, for consecutive groups of these `sizes`."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def summing(groups: Ints, weights: Floats | None = None, size: int = 0) -> Any:
    """Return the sparse matrix that sums weighted rows by group, into at least `size` groups."""
    data = np.ones(len(groups)) if weights is None else np.ascontiguousarray(weights)
    shape = (max(size, groups.max(initial=-1) + 1), len(groups))
    return sparse.csc_array((data, groups, np.arange(len(groups) + 1)), shape=shape)


def concatenated(tables: Iterable[pd.DataFrame], columns: Sequence[str]) -> pd.DataFrame:
    """Return these `columns` of some tables, one table below the other. There may be none."""
    filled = [table[list(columns)] for table in tables if len(table)]
    return pd.concat(filled, ignore_index=True) if filled else pd.DataFrame(columns=list(columns))


def stacked(blocks: Iterable[Mapping[str, Any]], columns: Mapping[str, type]) -> pd.DataFrame:
    """Return one table from blocks of rows, each a mapping of columns that broadcast.

    A column that a block lacks is NaN there, or 0 if it holds integers.
    """
    given = [{name: block[name] for name in columns if name in block} for block in blocks]
    shapes = [np.broadcast_shapes(*{np.shape(value) for value in one.values()}) for one in given]
    ends = np.cumsum([0, *map(math.prod, shapes)])
    table = {
        name: np.full(ends[-1], np.nan if kind in (float, object) else 0, kind)
        for name, kind in columns.items()
    }
    for block, shape, start, end in zip(given, shapes, ends, ends[1:], strict=False):
        for name, value in block.items():
            table[name][start:end].reshape(shape, order="F")[...] = value
    return pd.DataFrame(table)
