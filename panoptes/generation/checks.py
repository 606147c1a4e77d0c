"""Checks before any call: a preflight of the templates, and warnings about the design."""

import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from jinja2 import nodes

from panoptes.core.calls import Level
from panoptes.core.errors import InputError
from panoptes.core.families import STANDARD_FACTORS
from panoptes.core.spelling import choose_from, clipped, counted, listed
from panoptes.core.vignettes import Vignette, spelling
from panoptes.generation.conversations.samples import sample_faults
from panoptes.generation.conversations.setup import Setup
from panoptes.generation.design import Design, cross_counts
from panoptes.generation.factors import near_repeats
from panoptes.generation.family import Family
from panoptes.generation.space import Coordinates
from panoptes.generation.templates import outer_name
from panoptes.study.folder import Study
from panoptes.study.specs.templates import Template
from panoptes.study.specs.toml import escape_warnings, place
from panoptes.study.tables.table import column_key

_ALL_UP_TO = 25_000
_SAMPLED_SETUPS = 200

_MAX_PAIRS_OF_LEVELS = 1_000_000
_MAX_SHOWN = 3
_MAX_CONFOUNDS = 10
_SINGLE_BRACES = re.compile(r"(?<!\{)\{ *(\w+)(\.\w+)? *\}(?!\})")


def preflight(design: Design) -> Iterator[int]:
    """The positions of the vignettes to render before any call, to find a template's faults."""
    for family, span in zip(design.families, design.spans(), strict=True):
        yield from (span[position] for position in _preflight_cells(family))


def _preflight_cells(family: Family) -> list[int]:
    """All cells; or of a large family the longest, one for each level, and a random spread.

    The spread almost surely holds every pair and triple of the levels of small factors.
    """
    if not len(family):
        return []
    sizes = np.zeros(len(family), dtype=np.float32)
    for axis, column in zip(family.axes, family.cells.columns, strict=True):
        sizes += np.array([point.size for point in axis.points], dtype=np.float32)[column]
    positions = [int(sizes.argmax())]
    if len(family) <= _ALL_UP_TO:
        return [*positions, *range(len(family))]
    positions += np.random.default_rng(0).integers(len(family), size=_ALL_UP_TO // 2).tolist()
    for axis, column in zip(family.axes, family.cells.columns, strict=True):
        some_cell = np.full(len(axis.points), positions[0], dtype=np.uint32)
        some_cell[column] = np.arange(len(family), dtype=np.uint32)
        positions += some_cell.tolist()
    return list(dict.fromkeys(positions))


def some_setups(design: Design, family: Family) -> Iterator[Setup]:
    """Of a family that reacts: its longest conversation's, and a spread of others."""
    positions = _preflight_cells(family)
    spread = positions[1 :: len(positions) // _SAMPLED_SETUPS + 1]
    return (design.setup(family, family.cells[at]) for at in (*positions[:1], *spread))


def conversation_warnings(design: Design) -> Iterator[str]:
    """What ended a conversation that was played with stand-in answers."""
    for family in design.reacting:
        faults = {
            reason: (setup.vignette_id, detail)
            for setup in some_setups(design, family)
            for reason, detail in sample_faults(setup)
        }
        for reason, (vignette_id, detail) in faults.items():
            yield f"{family.path}: a sample of {vignette_id} ended, as {reason}. {detail}".strip()


def design_warnings(design: Design) -> list[str]:
    """Likely mistakes in the specs. This renders nothing, so any command can afford it."""
    study = design.study
    found = [*escape_warnings(study.path, study.spec), *_fixed_seeds(study)]
    for family in design.families:
        found += family.warnings
        found += escape_warnings(family.path, family.spec)
        found += _table_warnings(family)
        found += _template_warnings(family)
        if _is_one_prompt(family):
            found.append(
                f"{family.path}: with no [factors] this has the four standard ones, and uses none, "
                f"so one prompt is asked {len(family)} times. To ask it once, end the file with "
                "an empty [factors]."
            )
        found += _exclusion_warnings(family)
    return list(dict.fromkeys(found))


def _fixed_seeds(study: Study) -> Iterator[str]:
    for name, model in study.spec.models.items() if study.spec.epochs > 1 else ():
        if isinstance(model.options.get("seed"), int | float):
            yield (
                f"{place(study.path, 'models', name, 'options', 'seed')}: with one seed, all "
                f"{study.spec.epochs:,} epochs may give the same answer, which would pass for "
                'consistency. Write seed = "epoch" for a seed that differs by epoch.'
            )


def _table_warnings(family: Family) -> Iterator[str]:
    """Of the columns that reach a prompt or an id, the cells that are not read as they look."""
    used = {*family.factors, *(name for t in family.templates for name in t.names)}
    used |= {spec.id for spec in family.spec.tables.values()}
    is_computed = False  # as in `item[form.level]`, which may be any column
    for template in family.templates:
        used |= {node.attr for node in template.tree.find_all(nodes.Getattr)}
        for node in template.tree.find_all(nodes.Getitem):
            used.add(str(getattr(node.arg, "value", "")))
            is_computed |= not isinstance(node.arg, nodes.Const | nodes.Slice)
    for axis in family.axes:
        for table in axis.tables:
            yield from table.warnings(table.columns if is_computed else set(map(column_key, used)))
        for factor in axis.factors if axis.tables else ():
            yield from (f"{axis.where}: {w}" for w in near_repeats(factor.name, factor.levels))


def _is_one_prompt(family: Family) -> bool:
    """Whether the standard factors are there only because the family names none."""
    implied = family.spec.factors is None and family.factors.keys() == STANDARD_FACTORS.keys()
    return implied and all(family.factors.keys().isdisjoint(t.names) for t in family.templates)


def _exclusion_warnings(family: Family) -> Iterator[str]:
    space = family.space
    for exclusion, matched in zip(family.exclusions, space.excluded, strict=True):
        if all(len(points) == space.sizes[axis] for axis, points in matched.items()):
            yield f"{exclusion.where}: this exclusion matches everything."
        elif all(exclusion.levels.values()) and not all(matched.values()):
            yield f"{exclusion.where}: no row has these levels, so this exclusion matches nothing."
    if not len(family):
        yield f"{family.path}: every cell is excluded, so this family asks nothing."
    elif family.sample_size and len(family) < family.sample_size:
        yield f"{family.path}, sample: there are fewer cells ({len(family):,}), so all are asked."


def _template_warnings(family: Family) -> Iterator[str]:
    for template in family.templates:
        yield from _impossible_comparisons(template, family)
        yield from _texts_taken_for_false(template, family)
        yield from _empty_cells(template, family)
        for found in _SINGLE_BRACES.finditer(template.source):
            if found[1] in family.factors and not re.search(r"replace|format", template.source):
                yield f"{template.where}: {found[0]} is not filled in. Write {{{found[0]}}}."


def _impossible_comparisons(template: Template, family: Family) -> Iterator[str]:
    for node in template.tree.find_all(nodes.Compare):
        if not (factor := family.factors.get(outer_name(node.expr, template))):
            continue
        for constant in _compared(node):
            if constant not in factor.levels:
                known = [spelling(level) for level in factor.levels]
                fix = choose_from(spelling(constant), known)
                if spelling(constant) in known:
                    fix = "Remove the quotes." if isinstance(constant, str) else "Put it in quotes."
                yield f"{template.at(node.lineno)}: {factor.name} is never {constant!r}. {fix}"


def _compared(node: nodes.Compare) -> Iterator[Level]:
    operand = node.ops[0]
    items: Sequence[nodes.Node] = [operand.expr] if operand.op in ("eq", "ne") else []
    if operand.op in ("in", "notin") and isinstance(operand.expr, nodes.List | nodes.Tuple):
        items = operand.expr.items
    return (item.value for item in items if isinstance(item, nodes.Const))


def _texts_taken_for_false(template: Template, family: Family) -> Iterator[str]:
    for test in _tests(template):
        inner = test.node if isinstance(test, nodes.Not) else test
        name = outer_name(inner, template)
        points = family.axes[family.axis_of(name)].points if name in family.factors else ()
        for level in dict.fromkeys(p.params[name] for p in points if p.values.get(name, True)):
            if isinstance(level, str) and level.lower() in ("false", "no", "0"):
                where = template.at(test.lineno)
                yield f'{where}: the text "{level}" counts as true. Write {name} != "{level}".'


def _empty_cells(template: Template, family: Family) -> Iterator[str]:
    """A column that is always printed should have text in every row."""
    for node in _always_printed(template):
        name = outer_name(node.node, template)
        if name in family.spec.tables and isinstance(node, nodes.Getattr):
            rows = (point.values[name] for point in family.axes[family.axis_of(name)].points)
            empty = [row.level for row in rows if not (row.field(node.attr) or "").strip()]
            if empty and (effect := _effect_of_empty(template, family)) is not None:
                yield (
                    f"{template.at(node.lineno)}: {name}.{node.attr} is empty in "
                    f"{counted(len(empty), 'row')} of its table: {listed(empty, 5)}.{effect}"
                )


def _effect_of_empty(template: Template, family: Family) -> str | None:
    """What to add about an empty cell; `None` if it only gives an item one option fewer."""
    outputs = [node for output in template.tree.find_all(nodes.Output) for node in output.nodes]
    for name, order in family.spec.orders.items():
        # The first two options are needed for there to be a choice.
        if template in family.axes[family.axis_of(name)].templates[2:] and len(outputs) == 1:
            printed = (outer_name(n.node, t) for t in family.templates for n in _always_printed(t))
            if name in printed:
                return (
                    f" An option that is printed by its label may be blank: print {{{{ {name} }}}}."
                )
            if order.kind == "rotated":
                return " Those items have fewer rotations, so one of them is asked again."
            return None
    return ""


def _always_printed(template: Template) -> Iterator[nodes.Getattr | nodes.Getitem]:
    """The fields that a template prints as they are, with no `if` about them."""
    kinds = nodes.Getattr, nodes.Getitem
    tested = [node for test in _tests(template) for node in (test, *test.find_all(kinds))]
    for output in template.tree.find_all(nodes.Output):
        yield from (node for node in output.nodes if isinstance(node, kinds) and node not in tested)


def _tests(template: Template) -> Iterator[nodes.Node]:
    yield from (node.test for node in template.tree.find_all(nodes.If))
    yield from (node.test for node in template.tree.find_all(nodes.CondExpr))


def measurement_warnings(design: Design) -> Iterator[str]:
    """Factors that never change the prompt, or that are confounded with another."""
    for family in filter(len, design.families):
        if not _is_one_prompt(family):
            yield from _unused_factors(family)
        confounds = list(_confounds(family))
        yield from confounds[:_MAX_CONFOUNDS]
        if more := confounds[_MAX_CONFOUNDS:]:
            yield f"{family.path}: {counted(len(more), 'more pair')} of factors are confounded."


def _unused_factors(family: Family) -> Iterator[str]:
    used = {name for template in family.templates for name in template.names}
    for number, axis in enumerate(family.axes):
        names = [factor.name for factor in axis.factors if factor.within is None]
        if len(axis.points) > 1 and (used.isdisjoint(axis.fields) or _is_unused(family, number)):
            idle = names
        elif used & axis.fields.keys() <= set(names) and not any(
            factor.kind == "table" for factor in axis.factors
        ):  # ready-made cells with no column of text, which could vary with the factors
            idle = [name for name in names if name not in used]
        else:
            idle = []
        for name in idle:
            if len(family.factors[name].levels) > 1:
                yield (
                    f"{axis.where}: {name} never changes the prompt. "
                    "Use it in a template, or remove it."
                )


def _is_unused(family: Family, axis: int) -> bool:
    """Whether a step to the axis's next point leaves every vignette's words as they were."""

    def words(cell: Coordinates) -> tuple[str | None, ...] | None:
        try:
            return _texts(family.vignette(cell))
        except InputError:  # an excluded cell need not make sense
            return None

    if not family.is_scripted:  # a sample conversation takes only one of its branches
        return False
    for position in _preflight_cells(family):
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
        if len(first.levels) * len(second.levels) > _MAX_PAIRS_OF_LEVELS:
            continue
        if one_table and "table" in (first.kind, second.kind):
            continue
        joined = any({first.name, second.name} <= set(r.levels) for r in family.exclusions)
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


def _texts(vignette: Vignette) -> tuple[str | None, ...]:
    return vignette.system, *vignette.prompts


class Repeats:
    """Finds vignettes that have the same prompts. `add` takes each in the design's order."""

    def __init__(self, design: Design) -> None:
        self.design = design
        self._hashes = array("q")
        self._reacting = {family.name for family in design.reacting}

    def __len__(self) -> int:
        return len(self._hashes)

    def add(self, vignette: Vignette) -> None:
        is_sample = vignette.family in self._reacting
        self._hashes.append(hash(vignette.vignette_id if is_sample else _texts(vignette)))

    def warnings(self) -> Iterator[str]:
        hashes = np.frombuffer(self._hashes, dtype=np.int64)
        order = hashes.argsort(kind="stable")
        again = np.flatnonzero(np.diff(hashes[order]) == 0)
        if not len(again):
            return
        earliest = again[order[again + 1].argsort()[:_MAX_SHOWN]]
        pairs = "; ".join(
            " and ".join(self.design[int(position)].vignette_id for position in order[at : at + 2])
            for at in earliest
        )
        more = f"; and {len(again) - _MAX_SHOWN:,} more" if len(again) > _MAX_SHOWN else ""
        yield f"Some cells have the same prompt, and each is paid for: {pairs}{more}."
