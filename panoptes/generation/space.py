"""The cells of a family, as a point on each axis, less those that its rules exclude.

Cells are kept as a small integer array for each axis, so a million of them take a few megabytes.
"""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import entry_points
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from panoptes.core.calls import Level, Params
from panoptes.core.errors import InputError
from panoptes.core.families import FamilySpec
from panoptes.core.spelling import choose_from, did_you_mean
from panoptes.core.vignettes import Factor, ScenarioFamily, spelling
from panoptes.generation.factors import Axis
from panoptes.generation.ids import id_order
from panoptes.generation.sampling import Cell, draws
from panoptes.study.specs.toml import place

ENTRY_POINT_GROUP = "panoptes.families"


class Exclusion(Struct, frozen=True):
    """Drops the cells in which each of these factors has one of these levels."""

    where: str
    levels: dict[str, frozenset[Level]]

    def matches(self, params: Params) -> bool:
        return all(params[name] in levels for name, levels in self.levels.items())


class Exclusions(Struct, frozen=True):
    """A spec's `[[exclude]]` tables, as a `ScenarioFamily`."""

    name: str
    rules: tuple[Exclusion, ...]

    def is_valid(self, params: Params) -> bool:
        return not any(rule.matches(params) for rule in self.rules)


def read_exclusions(
    spec: FamilySpec, path: Path, factors: Mapping[str, Factor], warnings: list[str]
) -> Exclusions:
    rules = []
    for index, rule in enumerate(spec.exclude):
        levels = {}
        for name, given in rule.items():
            where = place(path, "exclude", index, name)
            if name not in factors:
                at_top = name in FamilySpec.__struct_fields__
                fix = "It belongs at the top of the file, above the first [table]."
                cause = f'there is no factor "{name}"'
                raise InputError(
                    cause, where=where, fix=fix if at_top else choose_from(name, factors)
                )
            named = given if isinstance(given, tuple) else (given,)
            levels[name] = _levels(named, factors[name], where, warnings)
        rules.append(Exclusion(place(path, "exclude", index), levels))
    return Exclusions(spec.name, tuple(rules))


def _levels(
    named: Sequence[Level], factor: Factor, where: str, warnings: list[str]
) -> frozenset[Level]:
    """By spelling, since a table's 30 is text and a wording's key is too."""
    known = {spelling(level): level for level in factor.levels}
    if not named:
        warnings.append(f"{where}: the list is empty, so this exclusion matches nothing.")
    found = set()
    for level in named:
        if spelling(level) in known or level in factor.levels:
            found.add(known.get(spelling(level), level))
        else:
            hint = did_you_mean(spelling(level), known) or "Check its spelling."
            warnings.append(
                f'{where}: "{spelling(level)}" is no level, and matches nothing. {hint}'
            )
    return frozenset(found)


def installed_rules(name: str, where: str) -> ScenarioFamily:
    """The `ScenarioFamily`, or an instance of the class, that a package offers as `name`."""
    offered = entry_points(group=ENTRY_POINT_GROUP)
    if name not in offered.names:
        raise InputError(
            f'no installed package offers the rules "{name}"',
            where=where,
            fix=did_you_mean(name, offered.names)
            or f"Install the package that has them under the entry point {ENTRY_POINT_GROUP}.",
        )
    try:
        loaded = offered[name].load()
        rules = loaded() if isinstance(loaded, type) else loaded
    except Exception as error:
        raise InputError(f'the rules "{name}" cannot be loaded ({error!r})', where=where) from None
    if not isinstance(rules, ScenarioFamily):
        fix = "They need a `name` and a method `is_valid(params)`."
        raise InputError(f'the rules "{name}" are no ScenarioFamily', where=where, fix=fix)
    return rules


MAX_VIGNETTES = 10_000_000
MAX_AXES = 200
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
        if len(axes) > MAX_AXES:
            raise InputError(
                f"there are {len(axes):,} factors; the limit is {MAX_AXES}", where=where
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
        if self.size > MAX_VIGNETTES:
            shape = " x ".join(f"{size:,}" for size in self.sizes)
            raise InputError(
                f"the design has {self.size:,} vignettes ({shape}), "
                f"and the limit is {MAX_VIGNETTES:,}",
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
        if size > MAX_VIGNETTES:
            cause = f"the sample has {size:,} vignettes, and the limit is {MAX_VIGNETTES:,}"
            raise InputError(cause, where=self.where, fix="Lower `sample`.")
        constrained = self.excluded or self.rules
        countable = self.size <= min(
            MAX_VIGNETTES, max(10_000, 100 * size if constrained else size)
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
