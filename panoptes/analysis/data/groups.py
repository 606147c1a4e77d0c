"""Grouping the rows of arrays. A grouping is an array that holds each row's group number."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]


def combine(columns: Sequence[Ints]) -> Ints:
    """Number the distinct combinations of `columns` from 0, in sorted order."""
    combined = np.zeros(len(columns[0]), dtype=np.intp)
    for column in columns:
        if combined.max(initial=0) > 1 << 31:  # the next product might not fit
            combined = pd.factorize(combined, sort=True)[0]
        combined = combined * (column.max(initial=0) + 2) + column
    return pd.factorize(combined, sort=True)[0]


def count(groups: Ints) -> int:
    """How many distinct groups there are."""
    return len(pd.unique(groups))


def is_constant(column: Ints, *, within: Ints) -> bool:
    """Whether rows that agree on `within` always agree on `column`."""
    return count(combine([within, column])) == count(within)


def firsts(groups: Ints) -> Ints:
    """The first row of each group. Groups are numbered from 0, with no gaps."""
    rows = np.full(groups.max(initial=-1) + 1, len(groups))
    np.minimum.at(rows, groups, np.arange(len(groups)))
    return rows


def summing(groups: Ints, weights: Floats | None = None, size: int = 0) -> Any:
    """The sparse matrix that sums rows by group, into at least `size` groups."""
    data = np.ones(len(groups)) if weights is None else np.ascontiguousarray(weights)
    shape = (max(size, groups.max(initial=-1) + 1), len(groups))
    return sparse.csc_array((data, groups, np.arange(len(groups) + 1)), shape=shape)


def stacked(blocks: Iterable[Mapping[str, Any]], columns: Mapping[str, type]) -> pd.DataFrame:
    """A table from blocks of rows, whose values broadcast. A column that a block lacks is NaN."""
    parts: dict[str, list[Any]] = {name: [np.empty(0, kind)] for name, kind in columns.items()}
    for block in blocks:
        given: list[Any] = [np.asarray(block.get(n, np.nan), kind) for n, kind in columns.items()]
        for name, array in zip(columns, np.broadcast_arrays(*given), strict=True):
            parts[name].append(array.ravel("F"))
    return pd.DataFrame({name: np.concatenate(arrays) for name, arrays in parts.items()})
