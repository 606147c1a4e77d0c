"""The valid combinations of a family's levels: the whole grid, or a balanced sample of it.

Cells are kept as a small integer array for each axis, so a million of them take a few megabytes.
"""

import math
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from importlib.metadata import entry_points
from itertools import accumulate, islice, product
from operator import mul
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from panoptes.core.calls import Level, Params
from panoptes.core.errors import InputError, Problem
from panoptes.core.specs import FamilySpec
from panoptes.core.text import choose_from, did_you_mean
from panoptes.core.vignettes import Factor, ScenarioFamily, spelling
from panoptes.generation.factors import Axis, id_order
from panoptes.study.toml import place

ENTRY_POINT_GROUP = "panoptes.families"


class Exclusion(Struct, frozen=True):
    """A rule that drops the cells in which each of these factors has one of these levels."""

    where: str
    levels: dict[str, frozenset[Level]]

    def matches(self, params: Params) -> bool:
        """Return whether the exclusion drops a cell with these levels."""
        return all(params[name] in levels for name, levels in self.levels.items())

    def limited_to(self, names: Container[str]) -> "Exclusion":
        """Return the part of this exclusion that speaks of the factors in `names`."""
        return Exclusion(self.where, {n: levels for n, levels in self.levels.items() if n in names})


def read_exclusions(
    spec: FamilySpec,
    path: Path,
    factors: Mapping[str, Factor],
    problems: list[Problem],
    only: Container[int] | None = None,
) -> list[Exclusion]:
    """Return a family's exclusions, or `only` those with some numbers."""
    rules = []
    for index, rule in enumerate(spec.exclude):
        if only is not None and index not in only:
            continue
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
            levels[name] = _levels(named, factors[name], where, problems)
        rules.append(Exclusion(place(path, "exclude", index), levels))
    return rules


def _levels(
    named: Sequence[Level], factor: Factor, where: str, problems: list[Problem]
) -> frozenset[Level]:
    """Return the levels that an exclusion names, matched by spelling: a table's 30 is text."""
    known = {spelling(level): level for level in factor.levels}
    if not named:
        cause = "the list is empty, so this exclusion matches nothing"
        problems.append(Problem("idle-exclusion", where, cause, severity="warning"))
    found = set()
    for level in named:
        if spelling(level) in known or level in factor.levels:
            found.add(known.get(spelling(level), level))
        else:
            cause = f'"{spelling(level)}" is no level, and matches nothing'
            fix = choose_from(spelling(level), known)
            problems.append(Problem("unknown-level", where, cause, fix))
    return frozenset(found)


def installed_rules(name: str, where: str) -> ScenarioFamily:
    """Return the `ScenarioFamily` that an installed package offers as `name`."""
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
Coordinates = tuple[int, ...]  # of a cell: the index of its point on each axis

_CHUNK = 1 << 14
_PATIENCE = 200_000  # tries at one draw, where it is not known that enough valid cells are left
_STRICT_TRIES = 8
_EASING_TRIES = 16


class CoordinateList:
    """A sequence of coordinates, stored as a column for each axis."""

    def __init__(self, columns: Sequence[Numbers], size: int) -> None:
        self.columns, self.size = columns, size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, position: int) -> Coordinates:
        return tuple([column.item(position) for column in self.columns])

    def __iter__(self) -> Iterator[Coordinates]:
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
            cause = f"there are {len(axes):,} factors; the limit is {MAX_AXES}"
            raise InputError(cause, where=where)
        self.axes, self.rules, self.where = axes, rules, where
        self.sizes = [len(axis.points) for axis in axes]
        self.size = math.prod(self.sizes)
        self.excluded = [self.points_matching(exclusion) for exclusion in exclusions]

    def params(self, cell: Coordinates) -> Params:
        """Return a cell's level of each factor."""
        params: Params = {}
        for axis, index in zip(self.axes, cell, strict=True):
            params |= axis.points[index].params
        return params

    def grid(self) -> CoordinateList:
        """Return every valid cell, with the last axis changing fastest."""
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
        return CoordinateList([column[valid] for column in columns], int(valid.sum()))

    def sample(self, size: int, seed: int) -> CoordinateList:
        """Return `size` valid cells, balanced over the levels, or all if there are no more."""
        if size > MAX_VIGNETTES:
            cause = f"the sample has {size:,} vignettes, and the limit is {MAX_VIGNETTES:,}"
            raise InputError(cause, where=self.where, fix="Lower `sample`.")
        constrained = self.excluded or self.rules
        needed = 100 * size if constrained else size
        countable = self.size <= min(MAX_VIGNETTES, max(10_000, needed))
        if countable and len(grid := self.grid()) <= size:
            return grid
        # In the order of the ids, so that moving a factor within its file redraws nothing.
        order = sorted(range(len(self.axes)), key=lambda axis: id_order(self.axes[axis].name))
        choices = [self._open_points(axis) for axis in range(len(self.axes))]
        is_valid: Callable[[Coordinates], bool] | None = self._is_valid if constrained else None
        patience = _PATIENCE if constrained and not countable else sys.maxsize
        drawn = _draws(choices, order, is_valid, seed, patience) if all(choices) else ()
        kind = np.min_scalar_type(max(self.sizes))
        matrix = np.fromiter(islice(drawn, size), np.dtype((kind, (len(self.axes),))))
        if 0 < len(matrix) < size:
            raise InputError(
                f"only {len(matrix):,} valid cells could be found for a sample of {size:,}",
                where=self.where,
                fix="Lower `sample`, or exclude less.",
            )
        return CoordinateList(list(matrix.T), len(matrix))

    def _column(self, axis: int) -> Numbers:
        """Return an array with the index of one axis's point for every cell of the whole grid."""
        size = self.sizes[axis]
        points = np.arange(size, dtype=np.min_scalar_type(size))
        before, after = math.prod(self.sizes[:axis]), math.prod(self.sizes[axis + 1 :])
        return np.tile(np.repeat(points, after), before)

    def points_matching(self, exclusion: Exclusion) -> dict[int, frozenset[int]]:
        """Return, by axis index, the points that an exclusion matches on the axes it names."""
        matching = {}
        for number, axis in enumerate(self.axes):
            part = exclusion.limited_to([factor.name for factor in axis.factors])
            if part.levels:
                points = enumerate(axis.points)
                matching[number] = frozenset(n for n, p in points if part.matches(p.params))
        return matching

    def _open_points(self, axis: int) -> list[int]:
        """Return the indexes of an axis's points, less those that are excluded in every cell."""
        closed = {point for rule in self.excluded if list(rule) == [axis] for point in rule[axis]}
        return [point for point in range(self.sizes[axis]) if point not in closed]

    def _is_valid(self, cell: Coordinates) -> bool:
        """Return whether a cell passes the exclusions and the installed rules."""
        matches = (all(cell[n] in points for n, points in rule.items()) for rule in self.excluded)
        return not any(matches) and self._passes_rules(cell)

    def _passes_rules(self, cell: Coordinates) -> bool:
        """Return whether the installed rules, if there are any, accept a cell."""
        if not self.rules:
            return True
        try:
            return bool(self.rules.is_valid(self.params(cell)))
        except Exception as error:
            cause = f'the rules "{self.rules.name}" fail on {self.params(cell)} ({error!r})'
            raise InputError(cause, where=self.where) from None


class _AxisCounts:
    """How often each point of one axis has been drawn."""

    def __init__(self, points: Sequence[int], random: Callable[[], float]) -> None:
        self.points, self.random = points, random
        self.counts = dict.fromkeys(points, 0)
        self.least = 0
        self.left = list(points)

    def least_drawn(self) -> int:
        """Return a random point from among those that have been drawn least."""
        left, counts = self.left, self.counts
        while True:
            if not left:
                self.least = least = min(counts.values())
                left += [point for point in self.points if counts[point] == least]
            index = int(self.random() * len(left))
            if counts[point := left[index]] == self.least:
                return point
            left[index] = left[-1]
            left.pop()

    def any(self) -> int:
        """Return a random point, however often it has been drawn."""
        return self.points[int(self.random() * len(self.points))]


def _draws(
    choices: Sequence[Sequence[int]],
    order: Sequence[int],
    is_valid: Callable[[Coordinates], bool] | None,
    seed: int,
    patience: int,
) -> Iterator[Coordinates]:
    """Yield distinct valid cells, until one draw has failed `patience` times.

    Every prefix is as even over each axis as validity allows, so a larger sample keeps the cells
    of a smaller one. Only `Random.random` is used, whose stream Python promises to keep.
    """
    random = Random(f"sample:{seed}").random
    axes = [_AxisCounts(choices[axis], random) for axis in order]
    places = [order.index(axis) for axis in range(len(order))]
    strides = list(accumulate((max(points) + 1 for points in choices), mul, initial=1))
    seen: set[int] = set()  # each cell as one number, which takes a third of the memory
    while True:
        for attempt in range(patience):
            if attempt < _STRICT_TRIES:
                picks = [axis.least_drawn() for axis in axes]
            else:  # the even choices are taken or excluded, so more and more axes draw freely
                ease = (attempt + 1 - _STRICT_TRIES) / _EASING_TRIES
                picks = [axis.any() if random() < ease else axis.least_drawn() for axis in axes]
            cell = tuple(map(picks.__getitem__, places))
            number = sum(map(mul, cell, strides))
            if number not in seen and (is_valid is None or is_valid(cell)):
                break
        else:
            return
        seen.add(number)
        for axis, point in zip(axes, picks, strict=True):
            axis.counts[point] += 1
        yield cell
