"""Checking the names in a family: of its factors, and in every branch of its templates."""

import re
from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from jinja2 import nodes

from panoptes.core.errors import InputError
from panoptes.core.spelling import choose_from, clipped
from panoptes.core.vignettes import Factor, spelling
from panoptes.generation.axes import Axis
from panoptes.study.tables import column_key
from panoptes.study.templates import Template

# Columns of the manifest and of reports.
RESERVED = frozenset(
    ("vignette", "vignette_id", "family", "model", "epoch", "turn", "response_id", "prompt_sha256")
)
_JINJA_WORDS = frozenset(("true", "false", "none", "True", "False", "None", "self", "not"))


def check_factor_name(name: str, where: object) -> None:
    if name.casefold() in RESERVED or name in _JINJA_WORDS:
        raise InputError(
            f'"{name}" is taken, and cannot name a factor', where=where, fix="Rename it."
        )


def defined_names(axes: Sequence[Axis]) -> dict[str, Sequence[str]]:
    """Each name that the axes give to templates, with its fields."""
    owners: dict[str, Axis] = {}
    for axis in axes:
        for factor in axis.factors:
            check_factor_name(factor.name, axis.where)
            if not factor.name.isidentifier():
                raise InputError(
                    f'a template cannot spell the factor "{clipped(factor.name)}"',
                    where=axis.where,
                    fix="Name it with letters, digits and _, starting with a letter.",
                )
        for name in axis.fields:
            if (first := owners.setdefault(name, axis)) is not axis:
                cause = f'"{name}" is also defined at {first.where}'
                raise InputError(cause, where=axis.where, fix="Rename one.")
    return {name: axis.fields[name] for name, axis in owners.items()}


def wording_order(axes: Sequence[Axis]) -> list[tuple[int, str]]:
    """The names that may need wording, with their axes, each after the names that it uses."""
    owners = {name: number for number, axis in enumerate(axes) for name in axis.fields}
    needs = {name: uses for axis in axes for name, uses in axis.uses.items()}
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        circle = error.args[1][::-1]
        raise InputError(
            f"a wording uses itself ({' uses '.join(circle)})",
            where=axes[owners[circle[0]]].where,
            fix="Write the text out in one of them.",
        ) from None
    return [(owners[name], name) for name in order if name in needs]


def check_template(template: Template, fields: Mapping[str, Sequence[str]]) -> None:
    """Refuse an unknown name, or an unknown column or field of one."""
    template.check_names(fields)
    methods = {id(call.node) for call in template.tree.find_all(nodes.Call)}
    for node in template.tree.find_all((nodes.Getattr, nodes.Getitem)):
        assert isinstance(node, nodes.Getattr | nodes.Getitem)
        name = _outer_name(node.node, template)
        field = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", None)
        if name and isinstance(field, str) and id(node) not in methods:
            known = fields.get(name, ())
            if known and field not in known and column_key(field) not in known:
                raise InputError(
                    f'"{name}" has no "{field}"',
                    where=template.at(node.lineno),
                    fix=choose_from(field, known),
                )


def doubts(template: Template, factors: Mapping[str, Factor]) -> Iterator[str]:
    """Warnings about what is valid Jinja and is seldom meant."""
    for node in template.tree.find_all(nodes.Compare):
        factor = factors.get(_outer_name(node.expr, template) or "")
        for constant in _compared(node) if factor else ():
            if factor and constant not in factor.levels:
                known = [spelling(level) for level in factor.levels]
                fix = choose_from(spelling(constant), known)
                if spelling(constant) in known:
                    fix = "Remove the quotes." if isinstance(constant, str) else "Put it in quotes."
                yield f"{template.at(node.lineno)}: {factor.name} is never {constant!r}. {fix}"
    for test in template.tree.find_all(nodes.If):
        inner = test.test.node if isinstance(test.test, nodes.Not) else test.test
        factor = factors.get(_outer_name(inner, template) or "")
        for level in factor.levels if factor and factor.kind != "wording" else ():
            if factor and isinstance(level, str) and level.lower() in ("false", "no", "0"):
                yield (
                    f'{template.at(test.lineno)}: the text "{level}" counts as true. '
                    f'Write {factor.name} != "{level}".'
                )
    for found in re.finditer(r"(?<!\{)\{ *(\w+)(\.\w+)? *\}(?!\})", template.source):
        if found[1] in factors:
            yield f"{template.where}: {found[0]} is not filled in. Write {{{found[0]}}}."


def _outer_name(node: nodes.Node, template: Template) -> str | None:
    """The name that `node` is, unless the template gives that name a meaning of its own."""
    if not isinstance(node, nodes.Name) or node.name not in template.names:
        return None
    return None if node.name in template.assigned else node.name


def _compared(node: nodes.Compare) -> Iterator[str | int | float]:
    operand = node.ops[0]
    items: Sequence[nodes.Node] = [operand.expr] if operand.op in ("eq", "ne") else []
    if operand.op in ("in", "notin") and isinstance(operand.expr, nodes.List | nodes.Tuple):
        items = operand.expr.items
    return (item.value for item in items if isinstance(item, nodes.Const))
