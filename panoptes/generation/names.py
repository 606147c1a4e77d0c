"""Checking the names in a family: of its factors, and in every branch of its templates."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from jinja2 import nodes

from panoptes.core.calls import Level
from panoptes.core.errors import InputError
from panoptes.core.spelling import choose_from, clipped, lookalikes
from panoptes.core.vignettes import spelling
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


def near_repeats(name: str, levels: Iterable[Level]) -> Iterator[str]:
    """A warning for levels that came from a table, where `Low` beside `low` is usually a slip."""
    if pair := lookalikes(map(spelling, levels)):
        first, second = map(clipped, pair)
        yield f'{name} has both "{first}" and "{second}", which count as different.'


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
        name = outer_name(node.node, template)
        field = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", None)
        if name and isinstance(field, str) and id(node) not in methods:
            known = fields.get(name, ())
            if known and field not in known and column_key(field) not in known:
                raise InputError(
                    f'"{name}" has no "{field}"',
                    where=template.at(node.lineno),
                    fix=choose_from(field, known),
                )


def outer_name(node: nodes.Node, template: Template) -> str:
    """The name that `node` is, unless the template gives that name a meaning of its own."""
    name = node.name if isinstance(node, nodes.Name) else ""
    return name if name in template.names and name not in template.assigned else ""
