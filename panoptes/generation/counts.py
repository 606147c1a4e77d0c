"""How a family's vignettes fall over its factors' levels."""

import numpy as np

from panoptes.core.calls import Level
from panoptes.generation.family import Family
from panoptes.generation.space import Numbers


def level_numbers(family: Family, name: str) -> Numbers:
    """For each cell, the place of its level among the factor's."""
    axis = family.axis_of(name)
    numbers = {level: number for number, level in enumerate(family.factors[name].levels)}
    by_point = [numbers[point.params[name]] for point in family.axes[axis].points]
    return np.array(by_point, dtype=np.min_scalar_type(len(numbers)))[family.cells.columns[axis]]


def level_counts(family: Family, name: str) -> dict[Level, int]:
    levels = family.factors[name].levels
    counts = np.bincount(level_numbers(family, name), minlength=len(levels))
    return dict(zip(levels, counts.tolist(), strict=True))


def cross_counts(family: Family, first: str, second: str) -> Numbers:
    """Vignettes by the levels of two factors, in rows and columns."""
    rows, columns = len(family.factors[first].levels), len(family.factors[second].levels)
    pairs = level_numbers(family, first).astype(np.int64) * columns + level_numbers(family, second)
    return np.bincount(pairs, minlength=rows * columns).reshape(rows, columns)
