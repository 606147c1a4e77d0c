"""Finds prompts that would not be sent as their author meant them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, islice

import numpy as np
from jinja2 import nodes
from msgspec import Struct

from panoptes.core.calls import Level
from panoptes.core.codebook import NOTHING_APPLIES, UNCODABLE
from panoptes.core.errors import Problem
from panoptes.core.text import choose_from, clipped, counted, listed, lookalikes
from panoptes.core.vignettes import Option, spelling
from panoptes.generation.design import Design
from panoptes.generation.factors import Axis, Point
from panoptes.generation.family import Family
from panoptes.generation.preview import VARIANTS, sample_faults
from panoptes.generation.templates import Worded, outer_name
from panoptes.study.tables import Caveat, column_key
from panoptes.study.templates import Template
from panoptes.study.toml import lost_backslashes

_MAX_SAMPLED_TURNS = 1500  # played with stand-in answers, for each family
_FALSE_TEXTS = ("false", "no", "0", "0.0")
_CELL_CODES = {
    "missing": "missing-value",
    "maybe_missing": "missing-value",
    "error": "cell-error",
    "formatted": "cell-format",
    "escape": "lost-backslash",
}
_IN_BRACES = re.compile(r"\{\{? *(\w+)(\.\w+)? *\}\}?")
_DOUBLED_UNIT = re.compile(r"([$€£¥]) ?\1 ?\d[\d.,]*|\d[\d.,]* ?([%$€£¥]) ?\2")
_PICK_A_FORM = 'Write numbers = "stored" under the table to send its values as they are stored.'


class _Use(Struct, frozen=True):
    """A place where a template reads one of the family's names, or a `field` of it.

    The field is "*" where the template works out which one to read.
    """

    template: Template
    node: nodes.Node
    name: str
    field: str | None
    ancestors: tuple[nodes.Node, ...]  # from the innermost

    @property
    def spelt(self) -> str:
        """The name as a template writes it, such as `item.text`."""
        return f"{self.name}.{self.field}" if self.field else self.name

    @property
    def where(self) -> str:
        """The file and line of this use."""
        return self.template.at(self.node.lineno)

    @property
    def is_number(self) -> bool:
        """Whether the template turns it into a number at once."""
        return _is_filter(self.ancestors[0], "int", "float")

    @property
    def is_printed(self) -> bool:
        """Whether its text is printed in the prompt, with no `default` filter for empty text."""
        for node in self.ancestors:
            if not isinstance(node, nodes.Filter) or _is_filter(node, "default", "d", "length"):
                return isinstance(node, nodes.Output)
        return False

    @property
    def is_condition(self) -> bool:
        """Whether the template asks if it is true."""
        inner = self.node
        for node in self.ancestors:
            if not isinstance(node, nodes.Not | nodes.And | nodes.Or):
                return isinstance(node, nodes.If | nodes.CondExpr) and node.test is inner
            inner = node
        return False

    @property
    def is_tested(self) -> bool:
        """Whether it stands anywhere in the test of an `if`."""
        inners = (self.node, *self.ancestors)
        return any(
            isinstance(node, nodes.If | nodes.CondExpr) and node.test is inner
            for inner, node in zip(inners, self.ancestors, strict=False)
        )

    def compared_with(self) -> list[Level]:
        """Return the constants that it is tested for being equal to."""
        parent = self.ancestors[0]
        if isinstance(parent, nodes.Operand):  # it stands on the right
            left = getattr(self.ancestors[1], "expr", None)
            others = [left] if parent.op in ("eq", "ne") else []
        elif isinstance(parent, nodes.Compare):
            right = parent.ops[0]
            others = [right.expr] if right.op in ("eq", "ne") else []
            if right.op in ("in", "notin") and isinstance(right.expr, nodes.List | nodes.Tuple):
                others = list(right.expr.items)
        else:
            others = []
        return [other.value for other in others if isinstance(other, nodes.Const)]

    def value_in(self, point: Point) -> object:
        """Return the variable's value at one point of its axis, or `None` if that is not fixed."""
        value = point.values.get(self.name)
        if self.field is None:
            return value
        if self.field == "level":
            return point.params.get(self.name)
        return value.field(self.field) if isinstance(value, Worded) else None

    def reads(self, axis: Axis, column: str) -> bool:
        """Return whether this use reads a given column of the table behind `axis`."""
        if self.name not in axis.fields:
            return False
        return self.field == "*" or column == column_key(self.field or self.name)


def _is_filter(node: nodes.Node, *names: str) -> bool:
    """Return whether `node` is a Jinja filter with one of these names."""
    return isinstance(node, nodes.Filter) and node.name in names


def _uses(
    template: Template, node: nodes.Node, ancestors: tuple[nodes.Node, ...] = ()
) -> Iterator[_Use]:
    """Yield each place under `node` where a template reads a name that it was given."""
    if isinstance(node, nodes.Getattr | nodes.Getitem) and (
        name := outer_name(node.node, template)
    ):
        field = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", "*")
        if isinstance(ancestors[0], nodes.Call) and ancestors[0].node is node:
            field = None  # a method, such as upper
        yield _Use(template, node, name, None if field is None else str(field), ancestors)
        children: Iterable[nodes.Node] = [node.arg] if isinstance(node, nodes.Getitem) else []
    elif name := outer_name(node, template):
        yield _Use(template, node, name, None, ancestors)
        children = []
    else:
        children = node.iter_child_nodes()
    for child in children:
        yield from _uses(template, child, (node, *ancestors))


def prompt_problems(design: Design, family: Family) -> Iterator[Problem]:
    """Yield what is wrong with the words of a family's prompts. Only some are rendered."""
    asked = family.asked_points()
    defined = {name for axis, _ in asked for name in axis.fields}
    uses = [use for t in family.templates for use in _uses(t, t.tree) if use.name in defined]
    yield from lost_backslashes(family.path, family.spec)
    for axis, points in asked:
        own = [use for use in uses if use.name in axis.fields]
        yield from _odd_cells(axis, points, own)
        yield from _empty_cells(family, axis, points, uses)
        for use in own:
            yield from _impossible_comparisons(design, axis, use)
            yield from _texts_taken_for_true(points, use)
    yield from _tables_against_themselves(family)
    yield from _rendered_problems(design, family, defined)
    if not family.is_scripted:
        yield from _impossible_codes(design, family)
        yield from _broken_turns(design, family)


def _odd_cells(axis: Axis, points: Sequence[Point], uses: Sequence[_Use]) -> Iterator[Problem]:
    """Yield problems for suspect spreadsheet cells, such as `#REF!`, used in prompts or levels.

    There is one problem for each column and kind of fault.
    """
    levels = {column_key(factor.name) for factor in axis.factors if factor.kind != "table"}
    spared = {text for use in uses for text in use.compared_with()}  # the template looks for these
    found: dict[tuple[str, str], list[tuple[str, Caveat]]] = defaultdict(list)
    for point in points:
        for column, (where, text, caveat) in point.caveats.items():
            reading = [use for use in uses if use.reads(axis, column)]
            if caveat.kind == "formatted":
                matters = any(not use.is_number for use in reading)
            else:
                is_spared = caveat.kind != "error" and text in spared
                matters = bool(reading or column in levels) and not is_spared
            if matters and caveat.kind in _CELL_CODES:
                found[column, caveat.kind].append((where, caveat))
    for (_, kind), ((where, caveat), *others) in found.items():
        more = f" (likewise in {counted(len(others), 'more row')})" if others else ""
        fix = f"{caveat.fix} {_PICK_A_FORM}" if kind == "formatted" else caveat.fix
        yield Problem(_CELL_CODES[kind], where, caveat.cause + more, fix)


def _empty_cells(
    family: Family, axis: Axis, points: Sequence[Point], uses: Sequence[_Use]
) -> Iterator[Problem]:
    """Yield a problem for each column that is empty in some row, and printed without an `if`."""
    if not axis.tables:
        return
    tested = {use.spelt for use in uses if use.is_tested}
    for use in uses:
        if use.name not in axis.fields or not use.is_printed or use.spelt in tested:
            continue
        values = ((point, use.value_in(point)) for point in points)
        empty = [
            str(next(iter(point.params.values()), point.token))
            for point, value in values
            if isinstance(value, str) and not value.strip() and not _has_error(point)
        ]
        if not empty:
            continue
        cause = f"{use.spelt} is empty in {counted(len(empty), 'row')} of its table: "
        cause += listed(empty, 5)
        order = _order_of_spare_option(family, use)
        if order is None:
            fix = f"Fill it in, or print it under {{% if {use.spelt} %}}."
            yield Problem("empty-cell", use.where, cause, fix)
        elif any(one.name == order and one.field and one.is_printed for one in uses):
            fix = f"An option that is printed by its label may be blank: print {{{{ {order} }}}}."
            yield Problem("empty-cell", use.where, cause, fix)
        elif family.spec.orders[order].resolved_kind == "rotated":
            fix = "Those items have fewer rotations, so one of them is asked again."
            yield Problem("fewer-options", use.where, cause, fix, "warning")


def _has_error(point: Point) -> bool:
    """Return whether a row has a cell with a spreadsheet's error, such as `#REF!`."""
    return any(caveat.kind == "error" for _, _, caveat in point.caveats.values())


def _order_of_spare_option(family: Family, use: _Use) -> str | None:
    """Return the name of the order whose third or later option is just `use`, or `None`.

    Such an option may be empty, since two are enough for a choice.
    """
    outputs = [node for output in use.template.tree.find_all(nodes.Output) for node in output.nodes]
    for name in family.spec.orders:
        # The first two options are needed for there to be a choice.
        if use.template in family.axes[family.axis_of(name)].templates[2:] and len(outputs) == 1:
            return name
    return None


def _impossible_comparisons(design: Design, axis: Axis, use: _Use) -> Iterator[Problem]:
    """Yield a problem if a template compares a factor with a level that it never has."""
    if not (constants := use.compared_with()):
        return
    factor = (
        (design.factors | design.drawn_factors).get(use.name)
        if use.field in (None, "level")
        else None
    )
    values = factor.levels if factor else [use.value_in(point) for point in axis.points]
    possible = dict.fromkeys(value for value in values if isinstance(value, Level))
    known = dict.fromkeys(map(spelling, possible))
    for constant in constants:
        if constant in possible or any(value == constant for value in possible):
            continue
        if (spelt := spelling(constant)) in known:
            fix = "Remove the quotes." if isinstance(constant, str) else "Put it in quotes."
        elif factor or any(lookalikes([spelt, other]) for other in known if spelt):
            fix = choose_from(spelt, known)
        else:
            continue  # a column need not have every value that a template is ready for
        yield Problem("unknown-level", use.where, f"{use.spelt} is never {constant!r}", fix)


def _impossible_codes(design: Design, family: Family) -> Iterator[Problem]:
    """Yield a problem where a template compares an answer's code with a value that it lacks."""
    for template in filter(family.names.reacts, family.templates):
        for test in template.tree.find_all(nodes.Compare):
            match test.expr:
                case nodes.Getattr(node=nodes.Getattr(attr="codes"), attr=name):
                    use = _Use(template, test.expr, name, None, (test,))
                case _:
                    continue
            named = (code for code in design.resources.rules.codes() if code.name == name)
            values = [value for code in named if not code.ranking for value in code.values]
            for constant in use.compared_with():
                if values and constant not in (*values, UNCODABLE, NOTHING_APPLIES):
                    fix = choose_from(spelling(constant), list(map(str, values)))
                    yield Problem("unknown-level", use.where, f"{name} is never {constant!r}", fix)


def _texts_taken_for_true(points: Sequence[Point], use: _Use) -> Iterator[Problem]:
    """Yield a problem if an `if` tests a text such as "no", which Jinja counts as true."""
    if not use.is_condition:
        return
    for point in points:
        value = use.value_in(point)
        text = value.level if isinstance(value, Worded) else value
        if value and isinstance(text, str) and text.strip().lower() in _FALSE_TEXTS:
            cause, fix = f'the text "{text}" counts as true', f'Write {use.spelt} != "{text}".'
            yield Problem("text-as-true", use.where, cause, fix)
            return


def _tables_against_themselves(family: Family) -> Iterator[Problem]:
    """Yield each table that is crossed with itself, where a row also meets itself."""
    crossed = [
        (name, table) for name, table in family.spec.tables.items() if name in family.factors
    ]
    for (first, one), (second, other) in combinations(crossed, 2):
        if (one.file, one.sheet, one.id) == (other.file, other.sheet, other.id):
            rows = [family.cells.columns[family.axis_of(name)] for name in (first, second)]
            if len(same := np.flatnonzero(rows[0] == rows[1])):
                example = family.vignette_id(family.cells[int(same[0])])
                yield Problem(
                    "same-option",
                    family.axes[family.axis_of(second)].where,
                    f"{first} and {second} are the same row in "
                    f"{counted(len(same), 'vignette')}, such as {example}",
                    "Draw the pairs from one table, with `draw` in an order.",
                )


class _Rendered(Struct, frozen=True):
    """The texts and options of one rendered vignette."""

    vignette_id: str
    texts: Sequence[str]
    options: dict[str, tuple[Option, ...]]


def _rendered(design: Design, family: Family) -> Iterator[_Rendered]:
    """Yield the texts of enough vignettes to meet every level and every row."""
    if family.is_scripted:
        for v in (family.vignette(family.cells[position]) for position in family.preflight):
            yield _Rendered(v.vignette_id, (v.system or "", *v.prompts), v.options)
        return
    late = (template for template in family.templates if family.names.reacts(template))
    fixed = [data.data for template in late for data in template.tree.find_all(nodes.TemplateData)]
    for setup in design.some_setups(family):
        texts = [prompt.text or "" for turn in setup.turns[:50] for prompt in turn.prompts]
        for seat in setup.seats.values():
            texts += (seat.system or "", *seat.prelude)
        yield _Rendered(setup.vignette_id, [*texts, *fixed], setup.options)
    if not family.spec.orders:
        return
    for position in family.preflight:
        cell = family.cells[position]
        yield _Rendered(family.vignette_id(cell), (), family.options(family.scope(cell)))


def _rendered_problems(design: Design, family: Family, defined: set[str]) -> Iterator[Problem]:
    """Yield the faults that show once rendered: unfilled names, doubled units, twin options."""
    found: dict[tuple[str, str], Problem] = {}
    sources = "\n".join(template.source for template in family.templates)
    for vignette in _rendered(design, family):
        where = f"{family.path}, in the vignette {vignette.vignette_id}"
        for text in vignette.texts:
            for name in _IN_BRACES.finditer(text):
                # A table's text may well be code that has `{item}` in it.
                is_ours = name[2] or name[1] not in family.spec.tables or name[0] in sources
                if name[1] in defined and is_ours:
                    found.setdefault(("name", name[0]), _unfilled(name, where, sources))
            if family.shows_formats and (unit := _DOUBLED_UNIT.search(text)):
                cause = f'the workbook and the template each add a unit, which gives "{unit[0]}"'
                fix = f"Take it out of the template. Or: {_PICK_A_FORM}"
                found.setdefault(("unit", ""), Problem("cell-format", where, cause, fix))
        for order, options in vignette.options.items():
            if twice := _repeated(option.text.strip() for option in options):
                cause = f'two options of {order} are both "{clipped(twice)}"'
                fix = "Reword one, or leave the vignette out with [[exclude]]."
                found.setdefault(("option", order), Problem("same-option", where, cause, fix))
    yield from found.values()


def _unfilled(name: re.Match[str], where: str, sources: str) -> Problem:
    """Return the problem of a name that reached a prompt still in its braces."""
    fix = f"Write {{{{ {name[1]}{name[2] or ''} }}}}."
    if name[0] not in sources:
        fix = f'A cell is no template: print it with | replace("{name[0]}", {name[1]}).'
    return Problem("unfilled-name", where, f"{name[0]} is not filled in", fix)


def _repeated(texts: Iterable[str]) -> str | None:
    """Return the first text that occurs twice, or `None`."""
    seen = set()
    for text in texts:
        if text in seen:
            return text
        seen.add(text)
    return None


def _broken_turns(design: Design, family: Family) -> Iterator[Problem]:
    """Yield what ended a conversation that was played with stand-in answers."""
    setups = list(design.some_setups(family))
    turns = VARIANTS * max((len(setup.turns) for setup in setups), default=1)
    step = -(-len(setups) * turns // _MAX_SAMPLED_TURNS) or 1
    faults = {
        reason: (setup.vignette_id, detail)
        for setup in islice(setups, 0, None, step)
        for reason, detail in sample_faults(setup)
    }
    for reason, (vignette_id, detail) in faults.items():
        cause = f"a sample of {vignette_id} ended, as {reason}"
        yield Problem("broken-turn", str(family.path), cause, detail)
