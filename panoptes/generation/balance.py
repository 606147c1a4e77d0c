"""Finds factors whose effects a design could not measure."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from jinja2 import nodes

from panoptes.core.errors import InputError, Problem
from panoptes.core.text import clipped, counted, lookalikes
from panoptes.core.vignettes import STANDARD_FACTORS, Factor, spelling
from panoptes.generation.design import Design, cross_counts
from panoptes.generation.factors import Axis
from panoptes.generation.family import Family
from panoptes.generation.space import Coordinates

_MAX_PAIRED_LEVELS = 30  # of a factor with more, it is only asked whether any two differ
_MAX_PAIRS_OF_LEVELS = 1_000_000
_MAX_CONFOUNDS = 10
_USE_IT = "Use it in a template, or remove it."


def factor_problems(design: Design, family: Family) -> Iterator[Problem]:
    """Yield what is wrong with a family's factors, levels and exclusions."""
    yield from family.problems
    yield from _exclusion_problems(family)
    if not len(family):
        return
    if _is_one_prompt(family):
        yield Problem(
            "unused-factor",
            str(family.path),
            "with no [factors] this has the four standard ones, and uses none, "
            f"so one prompt is asked {len(family)} times",
            "To ask it once, end the file with an empty [factors].",
        )
        return
    for number, axis in enumerate(family.axes):
        yield from _idle_levels(design, family, number)
        yield from _unused_columns(family, axis)
        yield from _lookalike_levels(axis)
    yield from _idle_drawn_factors(family)
    confounds = sorted(_confounds(family), key=lambda problem: problem.severity)
    yield from confounds[:_MAX_CONFOUNDS]
    if more := confounds[_MAX_CONFOUNDS:]:
        cause = f"{counted(len(more), 'more pair')} of factors are confounded"
        yield Problem("unbalanced", str(family.path), cause, severity="warning")


def _is_one_prompt(family: Family) -> bool:
    """Return whether a family got the standard factors by default and uses none of them."""
    implied = family.spec.factors is None and family.factors.keys() == STANDARD_FACTORS.keys()
    return implied and all(family.factors.keys().isdisjoint(t.names) for t in family.templates)


def _exclusion_problems(family: Family) -> Iterator[Problem]:
    """Yield a warning for each exclusion that drops everything or nothing."""

    def idle(where: object, cause: str) -> Problem:
        return Problem("idle-exclusion", str(where), cause, severity="warning")

    space = family.space
    for exclusion, matched in zip(family.exclusions, space.excluded, strict=False):
        if all(len(points) == space.sizes[axis] for axis, points in matched.items()):
            yield idle(exclusion.where, "this exclusion matches everything")
        elif all(exclusion.levels.values()) and not all(matched.values()):
            yield idle(
                exclusion.where, "no row has these levels, so this exclusion matches nothing"
            )
    if not len(family):
        yield idle(family.path, "every cell is excluded, so this family asks nothing")
    elif family.sample_size and len(family) < family.sample_size:
        cause = f"there are fewer cells ({len(family):,}), so all are asked"
        yield Problem("whole-grid", f"{family.path}, sample", cause, severity="warning")


def _idle_levels(design: Design, family: Family, number: int) -> Iterator[Problem]:
    """Yield a problem if the levels of an axis, or two of them, always give the same requests."""
    axis, asked = family.axes[number], np.unique(family.cells.columns[number]).tolist()
    is_drawn = family.drawn is not None and axis.name == family.drawn.name
    is_paired = len(asked) <= _MAX_PAIRED_LEVELS and not (axis.tables or is_drawn)
    pairs = [*combinations(asked, 2)] if is_paired else [(asked[0], other) for other in asked[1:]]
    alike = _alike(design, family, number, pairs, all_or_none=not is_paired)
    name = axis.factors[0].name if axis.factors else axis.name
    if alike and (len(alike) == len(pairs) or not is_paired):
        is_implied = family.spec.factors is None and name in STANDARD_FACTORS
        fix = "List the factors that you want under [factors]." if is_implied else _USE_IT
        yield Problem("unused-factor", axis.where, f"{name} never changes the prompt", fix)
    elif alike:
        first, second = (clipped(spelling(axis.points[n].params[name])) for n in min(alike))
        cause = f'"{first}" and "{second}" always give the same prompt'
        yield Problem("twin-levels", axis.where, cause, "Make them differ, or remove one.")


def _idle_drawn_factors(family: Family) -> Iterator[Problem]:
    """Yield each drawn factor that no template reads, by its own name or as `order.A.job`."""
    if not family.drawn:
        return
    fields = (node.attr for t in family.templates for node in t.tree.find_all(nodes.Getattr))
    used = {*fields, *(name for template in family.templates for name in template.names)}
    for axis in family.drawn.axes:
        yield from _lookalike_levels(axis)
        if used.isdisjoint(axis.fields):
            yield Problem("unused-factor", axis.where, f"no option shows {axis.name}", _USE_IT)


def _alike(
    design: Design,
    family: Family,
    axis: int,
    pairs: Sequence[tuple[int, int]],
    *,
    all_or_none: bool,
) -> set[tuple[int, int]]:
    """Return the pairs of an axis's points that give the same requests, all else equal."""
    late = (t for t in family.templates if family.names.reacts(t))
    needed = {name for template in late for name in template.names}
    needed.update(*(uses for one in family.axes for uses in one.uses.values() if needed))
    if not needed.isdisjoint(family.axes[axis].fields):
        return set()  # what it does to a turn that reacts is not known beforehand
    undecided, alike, tried = dict.fromkeys(pairs), set(), set()
    for position in family.preflight:
        cell = family.cells[position]
        if not undecided or (rest := (cell[:axis], cell[axis + 1 :])) in tried:
            continue
        tried.add(rest)
        requests = _Requests(design, family, *rest)
        for pair in list(undecided):
            if not (requests.is_asked(pair[0]) and requests.is_asked(pair[1])):
                continue
            if requests[pair[0]] == requests[pair[1]]:
                alike.add(pair)
            elif all_or_none:
                return set()
            else:
                del undecided[pair]
    return alike & undecided.keys()


class _Requests(dict[int, object]):
    """The requests at each point of one axis, with the other axes fixed, made on demand."""

    def __init__(self, design: Design, family: Family, *rest: Coordinates) -> None:
        self._design, self._family, (self._before, self._after) = design, family, rest

    def is_asked(self, point: int) -> bool:
        """Return whether the cell with this point is valid, and not excluded."""
        family = self._family
        return family.is_valid(family.space.params((*self._before, point, *self._after)))

    def __missing__(self, point: int) -> object:
        family, cell = self._family, (*self._before, point, *self._after)
        try:
            if family.is_scripted:
                vignette = family.vignette(cell)
                self[point] = vignette.system, vignette.prompts
            else:
                setup = self._design.setup(family, cell)
                self[point] = setup.seats, setup.turns, setup.state
        except InputError:  # a cell that the sample left out need not make sense
            self[point] = object()
        return self[point]


def _unused_columns(family: Family, axis: Axis) -> Iterator[Problem]:
    """Yield a problem for each factor of a `[cells]` table that never changes the prompt.

    A column that only describes its rows is exempt: no two rows differ in it alone.
    """
    used = {name for template in family.templates for name in template.names}
    names = [factor.name for factor in axis.factors if factor.kind not in ("table", "column")]
    shown = [name for name in axis.fields if name in used]
    if not (axis.tables and shown):
        return
    for name in (name for name in names if name not in used):
        levels: dict[object, object] = {}
        for point in axis.points:
            others = [point.params[other] for other in names if other != name]
            words = [point.values.get(field, point.params.get(field)) for field in shown]
            if levels.setdefault((*others, *words), point.params[name]) != point.params[name]:
                cause = f"{name} never changes the prompt"
                yield Problem("unused-factor", axis.where, cause, _USE_IT)
                break


def _lookalike_levels(axis: Axis) -> Iterator[Problem]:
    """Yield each column of levels that has `Low` beside `low`, which is usually a typing error."""
    if not axis.tables:
        return
    for factor in axis.factors:
        if factor.kind != "table" and (pair := lookalikes(map(spelling, factor.levels))):
            first, second = map(clipped, pair)
            cause = f'{factor.name} has both "{first}" and "{second}", which count as different'
            yield Problem("lookalike-levels", axis.where, cause, "Spell them alike.")


def _confounds(family: Family) -> Iterator[Problem]:
    """Yield a problem for each pair of factors that a table or an exclusion confounds."""
    space, sampled = family.space, len(family) == family.sample_size
    for first, second in combinations(family.factors.values(), 2):
        one_table = family.axis_of(first.name) == family.axis_of(second.name)
        if len(first.levels) * len(second.levels) > _MAX_PAIRS_OF_LEVELS:
            continue
        if one_table and "table" in (first.kind, second.kind):
            continue
        joined = any({first.name, second.name} <= set(r.levels) for r in family.exclusions)
        is_suspect = one_table or joined or space.rules or (space.excluded and not sampled)
        if is_suspect and (found := _confound(family, first, second, by_chance=not joined)):
            yield found


def _confound(family: Family, first: Factor, second: Factor, *, by_chance: bool) -> Problem | None:
    """Return the problem with how two factors are crossed, or `None` if they are balanced.

    `by_chance` says that a sample may lack some of their combinations for no reason.
    """
    one_table = family.axis_of(first.name) == family.axis_of(second.name)
    sampled, where = len(family) == family.sample_size, str(family.path)
    counts = cross_counts(family, first.name, second.name)
    expected, occurs = np.outer(counts.sum(axis=1), counts.sum(axis=0)), counts > 0
    likely = 20 * len(family) if sampled and by_chance else 0
    missing = np.argwhere(~occurs & (expected > likely))
    pair = f"{first.name} and {second.name} are confounded"
    if len(missing) and occurs.sum(axis=0).max() == occurs.sum(axis=1).max() == 1:
        cause = f"{pair} completely: their effects cannot be told apart"
        if one_table:  # two descriptions of the same rows
            return Problem("unbalanced", where, cause, severity="warning")
        return Problem("confounded", where, cause, "Make them one factor, or exclude fewer cells.")
    if len(missing) and not one_table:
        levels = first.levels[missing[0][0]], second.levels[missing[0][1]]
        one, other = (clipped(spelling(level)) for level in levels)
        cause = f"{pair}: {first.name}={one} never meets {second.name}={other}"
        fix = "Compare their levels by adjusted effects, and not by raw rates."
        return Problem("unbalanced", where, cause, fix, "warning")
    if not (one_table or sampled) and (counts * len(family) != expected).any():
        cause = f"{pair} in part: exclusions leave some of their combinations rarer than others"
        return Problem("unbalanced", where, cause, severity="warning")
    return None
