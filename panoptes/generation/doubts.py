"""Warnings about templates that are valid Jinja, and are seldom what was meant."""

import re
from collections.abc import Iterator, Sequence

from jinja2 import nodes

from panoptes.core.calls import Level
from panoptes.core.spelling import choose_from, counted, listed
from panoptes.core.vignettes import spelling
from panoptes.generation.family import Family
from panoptes.generation.names import outer_name
from panoptes.study.templates import Template

_SINGLE_BRACES = re.compile(r"(?<!\{)\{ *(\w+)(\.\w+)? *\}(?!\})")


def doubts(family: Family) -> Iterator[str]:
    for template in family.templates:
        yield from _hopeless_comparisons(template, family)
        yield from _texts_taken_for_false(template, family)
        yield from _empty_cells(template, family)
        for found in _SINGLE_BRACES.finditer(template.source):
            if found[1] in family.factors and not re.search(r"replace|format", template.source):
                yield f"{template.where}: {found[0]} is not filled in. Write {{{found[0]}}}."


def _hopeless_comparisons(template: Template, family: Family) -> Iterator[str]:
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
    """A column that is printed as it is, with no `if` about it, should have text in every row."""
    tested = [node for test in _tests(template) for node in (test, *test.find_all(nodes.Getattr))]
    printed = (node for output in template.tree.find_all(nodes.Output) for node in output.nodes)
    for node in printed:
        if not isinstance(node, nodes.Getattr) or node in tested:
            continue
        name = outer_name(node.node, template)
        if name in family.spec.tables:
            rows = (point.values[name] for point in family.axes[family.axis_of(name)].points)
            if empty := [row.level for row in rows if not (row.field(node.attr) or "").strip()]:
                yield (
                    f"{template.at(node.lineno)}: {name}.{node.attr} is empty in "
                    f"{counted(len(empty), 'row')} of its table: {listed(empty, 5)}."
                )


def _tests(template: Template) -> Iterator[nodes.Node]:
    yield from (node.test for node in template.tree.find_all(nodes.If))
    yield from (node.test for node in template.tree.find_all(nodes.CondExpr))
