"""The cells of a family, as numbers: which point of each axis every cell is at.

Cells are kept as a small integer array for each axis, so a million of them take a few megabytes.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from panoptes.core.calls import Params
from panoptes.core.errors import InputError
from panoptes.core.vignettes import ScenarioFamily
from panoptes.generation.axes import Axis
from panoptes.generation.exclusions import Exclusion
from panoptes.generation.sampling import Cell, draws
from panoptes.generation.tokens import id_order

MOST_VIGNETTES = 10_000_000
MOST_AXES = 200
Numbers = NDArray[np.integer[Any]]

_CHUNK = 1 << 14
_PATIENCE = 200_000  # tries at one draw, where it is not known that enough valid cells are left


class Cells:
    def __init__(self, columns: Sequence[Numbers], size: int) -> None:
        self.columns = columns
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, position: int) -> Cell:
        return tuple([column.item(position) for column in self.columns])

    def __iter__(self) -> Iterator[Cell]:
        if not self.columns:
            yield from [()] * self.size
        for start in range(0, self.size, _CHUNK):
            chunk = (column[start : start + _CHUNK].tolist() for column in self.columns)
            yield from zip(*chunk, strict=True)


class Space:
    """Every combination of the axes' points, and the rules that say which are valid."""

    def __init__(
        self,
        axes: Sequence[Axis],
        exclusions: Sequence[Exclusion],
        rules: ScenarioFamily | None,
        where: object,
    ) -> None:
        if len(axes) > MOST_AXES:
            raise InputError(
                f"there are {len(axes):,} factors; the limit is {MOST_AXES}", where=where
            )
        self.axes, self.rules, self.where = axes, rules, where
        self.sizes = [len(axis.points) for axis in axes]
        self.size = math.prod(self.sizes)
        self.excluded = [self._points_matching(exclusion) for exclusion in exclusions]

    def params(self, cell: Cell) -> Params:
        params: Params = {}
        for axis, index in zip(self.axes, cell, strict=True):
            params |= axis.points[index].params
        return params

    def grid(self) -> Cells:
        """Every valid cell, with the last axis changing fastest."""
        if self.size > MOST_VIGNETTES:
            shape = " x ".join(f"{size:,}" for size in self.sizes)
            raise InputError(
                f"the design has {self.size:,} vignettes ({shape}), "
                f"and the limit is {MOST_VIGNETTES:,}",
                where=self.where,
                fix="Draw a balanced sample with `sample = 5000` at the top of the file, "
                "or drop some levels.",
            )
        columns = [self._column(axis) for axis in range(len(self.axes))]
        valid = np.ones(self.size, dtype=bool)
        for rule in self.excluded:
            matched = np.ones(self.size, dtype=bool)
            for axis, points in rule.items():
                matched &= np.array([n in points for n in range(self.sizes[axis])])[columns[axis]]
            valid &= ~matched
        if self.rules:
            cells = zip(product(*map(range, self.sizes)), valid.tobytes(), strict=True)
            valid = np.fromiter((ok and self._passes_rules(cell) for cell, ok in cells), bool)
        return Cells([column[valid] for column in columns], int(valid.sum()))

    def sample(self, size: int, seed: int) -> Cells:
        """The first `size` draws, or the whole grid if it has no more than that."""
        if size > MOST_VIGNETTES:
            cause = f"the sample has {size:,} vignettes, and the limit is {MOST_VIGNETTES:,}"
            raise InputError(cause, where=self.where, fix="Lower `sample`.")
        constrained = self.excluded or self.rules
        countable = self.size <= min(
            MOST_VIGNETTES, max(10_000, 100 * size if constrained else size)
        )
        if countable and len(grid := self.grid()) <= size:
            return grid
        # In the order of the ids, so that moving a factor within its file redraws nothing.
        order = sorted(range(len(self.axes)), key=lambda axis: id_order(self.axes[axis].name))
        choices = [self._open_points(axis) for axis in range(len(self.axes))]
        is_valid: Callable[[Cell], bool] | None = self._is_valid if constrained else None
        patience = _PATIENCE if constrained and not countable else sys.maxsize
        drawn = islice(draws(choices, order, is_valid, seed, patience), size if all(choices) else 0)
        kind = np.min_scalar_type(max(self.sizes))
        matrix = np.fromiter(drawn, np.dtype((kind, (len(self.axes),))))
        if 0 < len(matrix) < size:
            raise InputError(
                f"only {len(matrix):,} valid cells could be found for a sample of {size:,}",
                where=self.where,
                fix="Lower `sample`, or exclude less.",
            )
        return Cells(list(matrix.T), len(matrix))

    def _column(self, axis: int) -> Numbers:
        size = self.sizes[axis]
        points = np.arange(size, dtype=np.min_scalar_type(size))
        before, after = math.prod(self.sizes[:axis]), math.prod(self.sizes[axis + 1 :])
        return np.tile(np.repeat(points, after), before)

    def _points_matching(self, exclusion: Exclusion) -> dict[int, frozenset[int]]:
        """For each axis that the exclusion speaks of, the points that it matches."""
        matching = {}
        for number, axis in enumerate(self.axes):
            names = [factor.name for factor in axis.factors if factor.name in exclusion.levels]
            if names:
                part = Exclusion(exclusion.where, {name: exclusion.levels[name] for name in names})
                points = enumerate(axis.points)
                matching[number] = frozenset(n for n, p in points if part.matches(p.params))
        return matching

    def _open_points(self, axis: int) -> list[int]:
        """Those that are not excluded outright, which a balanced sample would wait for."""
        closed = {point for rule in self.excluded if list(rule) == [axis] for point in rule[axis]}
        return [point for point in range(self.sizes[axis]) if point not in closed]

    def _is_valid(self, cell: Cell) -> bool:
        for rule in self.excluded:
            if all(cell[axis] in points for axis, points in rule.items()):
                return False
        return self._passes_rules(cell)

    def _passes_rules(self, cell: Cell) -> bool:
        if not self.rules:
            return True
        try:
            return bool(self.rules.is_valid(self.params(cell)))
        except Exception as error:
            cause = f'the rules "{self.rules.name}" fail on {self.params(cell)} ({error!r})'
            raise InputError(cause, where=self.where) from None
