"""Design checks: what is allowed, and would probably waste money or muddle the result."""

from array import array
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from panoptes.core.errors import InputError
from panoptes.core.families import STANDARD_FACTORS
from panoptes.core.spelling import clipped, counted
from panoptes.core.vignettes import Vignette, spelling
from panoptes.generation.counts import cross_counts
from panoptes.generation.design import Design
from panoptes.generation.doubts import doubts
from panoptes.generation.family import Family
from panoptes.generation.names import near_repeats
from panoptes.generation.rehearsal import telling_cells
from panoptes.generation.sampling import Cell

_MOST_PAIRS_OF_LEVELS = 1_000_000
_MOST_SHOWN = 3
_MOST_CONFOUNDS = 10


def slips(design: Design) -> list[str]:
    """What looks like a slip of the pen. This renders nothing, so any command can afford it."""
    found: list[str] = []
    for family in design.families:
        found += family.warnings
        found += doubts(family)
        if _is_one_prompt(family):
            found.append(
                f"{family.path}: with no [factors] this has the four standard ones, and uses none, "
                f"so one prompt is asked {len(family)} times. To ask it once, end the file with "
                "an empty [factors]."
            )
        found += _futile_exclusions(family)
        for axis in family.axes:
            for factor in axis.factors if axis.is_table else ():
                found += (f"{axis.where}: {w}" for w in near_repeats(factor.name, factor.levels))
    return list(dict.fromkeys(found))


def weaknesses(design: Design) -> Iterator[str]:
    """Factors whose effects could not be measured, or not apart."""
    for family in filter(len, design.families):
        if not _is_one_prompt(family):
            yield from _idle_factors(family)
        confounds = list(_confounds(family))
        yield from confounds[:_MOST_CONFOUNDS]
        if more := confounds[_MOST_CONFOUNDS:]:
            yield f"{family.path}: {counted(len(more), 'more pair')} of factors are confounded."


class Repeats:
    """Shown a design's vignettes in order, it finds those that say the same."""

    def __init__(self, design: Design) -> None:
        self.design = design
        self._hashes = array("q")

    def __len__(self) -> int:
        return len(self._hashes)

    def add(self, vignette: Vignette) -> None:
        self._hashes.append(hash(_words(vignette)))

    def warnings(self) -> Iterator[str]:
        hashes = np.frombuffer(self._hashes, dtype=np.int64)
        order = hashes.argsort(kind="stable")
        again = np.flatnonzero(np.diff(hashes[order]) == 0)
        if not len(again):
            return
        earliest = again[order[again + 1].argsort()[:_MOST_SHOWN]]
        pairs = "; ".join(
            " and ".join(self.design[int(position)].vignette_id for position in order[at : at + 2])
            for at in earliest
        )
        more = f"; and {len(again) - _MOST_SHOWN:,} more" if len(again) > _MOST_SHOWN else ""
        yield f"Some cells have the same prompt, and each is paid for: {pairs}{more}."


def _words(vignette: Vignette) -> tuple[str | None, ...]:
    return vignette.system, *vignette.prompts


def _is_one_prompt(family: Family) -> bool:
    """Whether the standard factors are there only because the family names none."""
    implied = family.spec.factors is None and family.factors.keys() == STANDARD_FACTORS.keys()
    return implied and all(family.factors.keys().isdisjoint(t.names) for t in family.templates)


def _futile_exclusions(family: Family) -> Iterator[str]:
    space = family.space
    for exclusion, matched in zip(family.exclusions.rules, space.excluded, strict=True):
        if all(len(points) == space.sizes[axis] for axis, points in matched.items()):
            yield f"{exclusion.where}: this exclusion matches everything."
        elif all(exclusion.levels.values()) and not all(matched.values()):
            yield f"{exclusion.where}: no row has these levels, so this exclusion matches nothing."
    if not len(family):
        yield f"{family.path}: every cell is excluded, so this family asks nothing."
    elif family.sample_size and len(family) < family.sample_size:
        yield f"{family.path}, sample: there are fewer cells ({len(family):,}), so all are asked."


def _idle_factors(family: Family) -> Iterator[str]:
    used = {name for template in family.templates for name in template.names}
    for number, axis in enumerate(family.axes):
        names = [factor.name for factor in axis.factors if factor.within is None]
        if len(axis.points) > 1 and (used.isdisjoint(axis.fields) or _is_idle(family, number)):
            idle = names
        elif used & axis.fields.keys() <= set(names) and not any(
            factor.kind == "table" for factor in axis.factors
        ):  # ready-made cells with no column of text, which might have spoken for the others
            idle = [name for name in names if name not in used]
        else:
            idle = []
        for name in idle:
            if len(family.factors[name].levels) > 1:
                yield (
                    f"{axis.where}: {name} never changes the prompt. "
                    "Use it in a template, or remove it."
                )


def _is_idle(family: Family, axis: int) -> bool:
    """Whether a step to the axis's next point leaves every vignette's words as they were."""

    def words(cell: Cell) -> tuple[str | None, ...] | None:
        try:
            return _words(family.vignette(cell))
        except InputError:  # an excluded cell need not make sense
            return None

    for position in telling_cells(family):
        cell = family.cells[position]
        step = (cell[axis] + 1) % family.space.sizes[axis]
        if words(cell) != words((*cell[:axis], step, *cell[axis + 1 :])):
            return False
    return True


def _confounds(family: Family) -> Iterator[str]:
    space, sampled = family.space, len(family) == family.sample_size
    for first, second in combinations(family.factors.values(), 2):
        axes = {family.axis_of(first.name), family.axis_of(second.name)}
        one_table = len(axes) == 1
        if len(first.levels) * len(second.levels) > _MOST_PAIRS_OF_LEVELS:
            continue
        if one_table and "table" in (first.kind, second.kind):
            continue
        joined = any({first.name, second.name} <= set(r.levels) for r in family.exclusions.rules)
        if not (one_table or joined or space.rules or (space.excluded and not sampled)):
            continue
        counts = cross_counts(family, first.name, second.name)
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0))
        occurs = counts > 0
        # In a sample, a combination may be missing or rare by chance.
        likely = 20 * len(family) if sampled and not joined else 0
        missing = np.argwhere(~occurs & (expected > likely))
        pair = f"{family.path}: {first.name} and {second.name} are confounded"
        if len(missing) and occurs.sum(axis=0).max() == occurs.sum(axis=1).max() == 1:
            yield f"{pair} completely: their effects cannot be told apart."
        elif len(missing) and not one_table:
            levels = first.levels[missing[0][0]], second.levels[missing[0][1]]
            one, other = (clipped(spelling(level)) for level in levels)
            yield (
                f"{pair}: {first.name}={one} never meets {second.name}={other}. "
                "Compare their levels by adjusted effects, and not by raw rates."
            )
        elif not (one_table or sampled) and (counts * len(family) != expected).any():
            yield f"{pair} in part: exclusions leave some of their combinations rarer than others."
