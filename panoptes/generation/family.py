"""A family, loaded: its factors, its valid cells, and the vignette that each one makes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from panoptes.core.calls import Params
from panoptes.core.errors import InputError, Problem
from panoptes.core.specs import FamilySpec, SampleSpec, TableSpec
from panoptes.core.text import choose_from, clipped
from panoptes.core.vignettes import (
    STANDARD_FACTORS,
    Condition,
    Factor,
    Option,
    Vignette,
    drawn_name,
    spelling,
)
from panoptes.generation.drawn import DrawnOrder
from panoptes.generation.factors import (
    Axis,
    Point,
    Scope,
    check_factor_name,
    factor_axis,
    family_token,
    id_order,
    join_tokens,
    order_axis,
    wording_order,
)
from panoptes.generation.item_tables import cells_axis, table_axis
from panoptes.generation.outline import Outline, TemplateNames
from panoptes.generation.space import (
    Coordinates,
    Exclusion,
    Numbers,
    Space,
    installed_rules,
    read_exclusions,
)
from panoptes.generation.templates import CommaList, FormattedNumber, Worded, check_template
from panoptes.study.table_formats import WORKBOOKS
from panoptes.study.tables import column_key
from panoptes.study.templates import Template
from panoptes.study.toml import place

_RENDERED_WHOLE = 25_000  # the most vignettes of which `preflight` has every one


class Family:
    """One family of scenarios: its factors, its valid cells and their vignettes.

    The spec is checked as far as it can be without rendering. `seed` is the study's.
    """

    def __init__(self, spec: FamilySpec, path: Path, seed: int = 0) -> None:
        self.spec, self.path, self.name = spec, path, spec.name
        self.problems: list[Problem] = []  # those that came up in reading it
        self.outline = Outline(spec, path)

        sample = SampleSpec(spec.sample) if isinstance(spec.sample, int) else spec.sample
        self.axes = self._read_axes(seed)
        self.drawn = self._drawn_order()  # the order whose options are drawn, if there is one
        of_options = self._draw(self.drawn, sample, seed) if self.drawn else []
        self.factors = {factor.name: factor for axis in self.axes for factor in axis.factors}
        self.drawn_factors = self.drawn.factors if self.drawn else {}
        self.problems += _idle_labels(spec, self.factors | self.drawn_factors, path)
        self._constants = _constants(spec)
        self._wordings = wording_order(self.axes)
        self.names = self._checked_names()
        self.is_scripted = self.outline.is_plain and not any(map(self.names.needs, self.templates))
        self._schemas = tuple(step.schema for step in self.outline.steps)
        self._prefix = family_token(spec.name)
        self._id_axes = sorted(range(len(self.axes)), key=lambda n: id_order(self.axes[n].name))
        self._table_axes = [number for number in self._id_axes if self.axes[number].tables]

        known = self.factors | self.drawn_factors
        every = read_exclusions(spec, path, known, self.problems)
        self.exclusions = [rule for rule in every if rule not in of_options]
        rules = installed_rules(spec.rules, place(path, "rules")) if spec.rules else None
        self.space = Space(self.axes, self.exclusions, rules, path)
        self.space.excluded += map(self._cells_showing, of_options)
        self.sample_size = sample.size if sample and not self.drawn else None  # of cells
        if sample and self.sample_size:
            self.cells = self.space.sample(
                sample.size, seed if sample.seed is None else sample.seed
            )
        else:
            self.cells = self.space.grid()

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def templates(self) -> list[Template]:
        """Every template of the family, the wordings of levels and options included."""
        worded = (template for axis in self.axes for template in axis.templates)
        return [*self.outline.templates(), *worded, *(self.drawn.templates if self.drawn else ())]

    def asked_points(self) -> list[tuple[Axis, list[Point]]]:
        """Return each axis, the drawn ones included, with the points that some cell has."""
        numbers: list[Iterable[int]] = [np.unique(column).tolist() for column in self.cells.columns]
        axes = list(self.axes)
        if self.drawn:
            shown = (profile for options in self.drawn.sets for profile in options)
            numbers += (sorted(set(points)) for points in zip(*shown, strict=True))
            axes += self.drawn.axes
        return [(a, [a.points[n] for n in own]) for a, own in zip(axes, numbers, strict=True)]

    @cached_property
    def preflight(self) -> list[int]:
        """The positions of the cells to render before any call, to find the templates' faults.

        These are all of them, the longest first. Of a large family they are the longest, one for
        each level, and a spread that almost surely holds every triple of small factors' levels.
        """
        if not len(self):
            return []
        sizes = np.zeros(len(self), dtype=np.float32)
        for axis, column in zip(self.axes, self.cells.columns, strict=True):
            sizes += np.array([point.size for point in axis.points], dtype=np.float32)[column]
        positions = [int(sizes.argmax())]
        if len(self) <= _RENDERED_WHOLE:
            return list(dict.fromkeys([*positions, *range(len(self))]))
        random = np.random.default_rng(0)
        positions += random.integers(len(self), size=_RENDERED_WHOLE // 2).tolist()
        for axis, column in zip(self.axes, self.cells.columns, strict=True):
            some_cell = np.full(len(axis.points), positions[0], dtype=np.uint32)
            some_cell[column] = np.arange(len(self), dtype=np.uint32)
            positions += some_cell.tolist()
        return list(dict.fromkeys(positions))

    @cached_property
    def shows_formats(self) -> bool:
        """Whether any number from a workbook is printed in its cell's format, such as 15%."""
        axes = (*self.axes, *(self.drawn.axes if self.drawn else ()))
        workbooks = (a for a in axes if any(t.suffix.lower() in WORKBOOKS for t in a.tables))
        for value in (v for axis in workbooks for p in axis.points for v in p.values.values()):
            cells = value.fields.values() if isinstance(value, Worded) else [value]
            if any(isinstance(cell, FormattedNumber) for cell in cells):
                return True
        return False

    def as_stored(self, seed: int) -> "Family":
        """Return a copy that prints workbooks' numbers raw, unless the spec sets `numbers`."""
        spec = self.spec
        tables = {n: replace(t, numbers=t.numbers or "stored") for n, t in spec.tables.items()}
        cells = spec.cells and replace(spec.cells, numbers=spec.cells.numbers or "stored")
        return Family(replace(spec, tables=tables, cells=cells), self.path, seed)

    def axis_of(self, name: str) -> int:
        """Return the index of the axis that defines `name`."""
        return next(number for number, axis in enumerate(self.axes) if name in axis.fields)

    def labels(self, order: str) -> list[str]:
        """Return the labels, such as A and B, under which an order factor shows its options."""
        return [field for field in self.axes[self.axis_of(order)].fields[order] if field != "level"]

    def all_params(self) -> Iterator[Params]:
        """Yield the levels of every cell of the grid, valid or not."""
        return map(self.space.params, product(*map(range, self.space.sizes)))

    def is_valid(self, params: Params) -> bool:
        """Return whether a cell with these levels passes the exclusions and the rules."""
        rules = self.space.rules
        excluded = any(exclusion.matches(params) for exclusion in self.exclusions)
        return not excluded and (rules is None or rules.is_valid(params))

    def vignette_id(self, cell: Coordinates) -> str:
        """Return the id of a cell's vignette."""
        axes = self.axes
        return join_tokens([self._prefix, *[axes[n].points[cell[n]].token for n in self._id_axes]])

    def conditions(self) -> Iterator[Condition]:
        """Yield each cell's id, family and levels, without rendering it."""
        for cell in self.cells:
            yield Condition(self.vignette_id(cell), self.name, self.space.params(cell))

    def vignette(self, cell: Coordinates) -> Vignette:
        """Render a cell of a family whose prompts do not depend on answers."""
        vignette_id, outline = self.vignette_id(cell), self.outline
        try:
            scope = self.scope(cell)
            system = outline.system.render(scope) if outline.system else ""
            prompts = tuple([self._prompt(step.template, scope) for step in outline.steps])
        except InputError as error:
            raise InputError(f"{error} (In the vignette {vignette_id}.)") from None
        return Vignette(
            vignette_id,
            self.name,
            self.space.params(cell),
            system if system.strip() else None,
            prompts,
            self._schemas,
            self.options(scope),
        )

    def options(self, scope: Scope) -> dict[str, tuple[Option, ...]]:
        """Return the options of each order factor, as they stand in a cell's `scope`."""
        return {name: scope[name].options for name in self.spec.orders if name in scope}

    def find(self, vignette_id: str) -> int | None:
        """Return the position among `cells` of the vignette with this id, or `None`."""
        if not vignette_id.startswith(self._prefix):
            return None
        hashes, positions = self._index
        wanted = hash(vignette_id)
        at = int(hashes.searchsorted(wanted))
        while at < len(hashes) and hashes.item(at) == wanted:
            if self.vignette_id(self.cells[position := positions.item(at)]) == vignette_id:
                return int(position)
            at += 1
        return None

    @cached_property
    def _index(self) -> tuple[Numbers, Numbers]:
        """Two arrays for finding a vignette by id: the ids' sorted hashes, and their positions.

        They take a tenth of the memory of a dict.
        """
        hashes = np.fromiter(map(hash, map(self.vignette_id, self.cells)), np.int64, len(self))
        positions = hashes.argsort()
        return hashes[positions], positions

    def scope(self, cell: Coordinates) -> Scope:
        """Return the names and values that a cell's levels give to templates."""
        scope = dict(self._constants)
        for axis, index in zip(self.axes, cell, strict=True):
            scope |= axis.points[index].values
        if self._wordings:
            self._word(scope, cell, lambda name: name not in self.names.late)
        return scope

    def scope_for(self, template: Template, cell: Coordinates, scope: Scope, given: Scope) -> Scope:
        """Return the variables for rendering `template` in the middle of a conversation.

        They are the cell's `scope`, the conversation's `given` ones, and the levels' wordings that
        depend on those.
        """
        scope, late = given | scope, self.names.late
        needed = template.names.union(*(late.get(name, ()) for name in template.names))
        self._word(scope, cell, lambda name: name in late and name in needed)
        return scope

    def _word(self, scope: Scope, cell: Coordinates, is_due: Callable[[str], bool]) -> None:
        """Render into `scope` the wording of each of a cell's variables that passes `is_due`."""
        rows = "-".join([self.axes[n].points[cell[n]].token for n in self._table_axes])
        for number, name in self._wordings:
            if is_due(name) and (word := self.axes[number].points[cell[number]].wordings.get(name)):
                scope[name] = word(scope, rows)

    def _prompt(self, template: Template, scope: Scope) -> str:
        """Render a prompt, and refuse an empty one."""
        if not (text := template.render(scope)) or text.isspace():
            fix = "A model cannot be asked nothing: fill in the text, or exclude the cell."
            raise InputError("the prompt is empty", where=template.where, fix=fix)
        return text

    def _read_axes(self, seed: int) -> list[Axis]:
        """Return the axes of the spec's tables, factors and listed orders."""
        spec, path = self.spec, self.path
        declared = {
            name: factor_axis(name, levels, path) for name, levels in (spec.factors or {}).items()
        }
        tables = [
            table_axis(name, self._with_drawn_columns(name, table), path, self.problems)
            for name, table in spec.tables.items()
        ]
        if spec.cells:
            tables.insert(0, cells_axis(spec.cells, path, declared, self.problems))
            declared = {key: axis for key, axis in declared.items() if key not in tables[0].fields}
        orders = [
            order_axis(name, order, path, spec.action_menu, seed)
            for name, order in spec.orders.items()
            if not order.draw
        ]
        if spec.factors is None and self._wants_standard_factors([*tables, *orders]):
            declared = {n: factor_axis(n, levels, path) for n, levels in STANDARD_FACTORS.items()}
        return [*tables, *declared.values(), *orders]

    def _with_drawn_columns(self, name: str, table: TableSpec) -> TableSpec:
        """Return a table's spec with the columns named under an order's `draw` added as factors."""
        entries = (one.partition(".") for order in self.spec.orders.values() for one in order.draw)
        apart = [column for drawn, _, column in entries if drawn == name and column]
        columns = dict.fromkeys(map(column_key, (*table.factors, *apart)))
        return replace(table, factors=tuple(columns)) if apart else table

    def _drawn_order(self) -> DrawnOrder | None:
        """Return the order whose options are drawn, if any, and refuse a second one."""
        names = [name for name, order in self.spec.orders.items() if order.draw]
        if names[1:]:
            where, fix = place(self.path, "orders", names[1]), "Give it a family of its own."
            raise InputError(f"{names[0]} draws this family's options", where=where, fix=fix)
        if not names:
            return None
        return DrawnOrder(names[0], self.spec.orders[names[0]], self.path, self.axes)

    def _draw(self, drawn: DrawnOrder, sample: SampleSpec | None, seed: int) -> list[Exclusion]:
        """Draw the sets of options, and replace the drawn factors' axes with one axis of sets.

        Returns the exclusions that name a drawn factor.
        """
        factors = {factor.name: factor for axis in self.axes for factor in axis.factors}
        numbers = [n for n, rule in enumerate(self.spec.exclude) if drawn.factors.keys() & rule]
        exclusions = read_exclusions(self.spec, self.path, factors, [], only=numbers)
        drawn.draw(sample, seed, exclusions)
        self.axes = [*drawn.others, drawn.axis(seed)]
        self.problems += drawn.problems
        return exclusions

    def _cells_showing(self, rule: Exclusion) -> dict[int, frozenset[int]]:
        """Return, by axis index, the points of the cells in which an option matches `rule`.

        This is the form that `Space.excluded` holds.
        """
        assert self.drawn
        showing = self.drawn.points_showing(rule, len(self.factors[self.drawn.name].levels))
        return self.space.points_matching(rule) | {len(self.axes) - 1: showing}

    def _checked_names(self) -> TemplateNames:
        """Return the family's `TemplateNames`, after refusing any template's unknown variable."""
        fields = dict.fromkeys(self._constants, ()) | _defined_names(self.axes)
        if self.drawn:
            of_options = _defined_names([*self.axes[:-1], *self.drawn.axes])
            for template in self.drawn.templates:
                check_template(template, dict.fromkeys(self._constants, ()) | of_options)
            _defined_names([*self.axes, *self.drawn.axes])
            for template in self.outline.templates():
                for name in sorted(template.names & self.drawn_factors.keys() - template.assigned):
                    one = drawn_name(self.drawn.name, self.drawn.labels[0], name)
                    cause, fix = f"each option has its own {name}", f"Write {{{{ {one} }}}}."
                    raise InputError(cause, where=template.where, fix=fix)
        names = TemplateNames(fields, {name: self.axes[n].uses[name] for n, name in self._wordings})
        names.check(self.outline, (each for axis in self.axes for each in axis.templates))
        return names

    def _wants_standard_factors(self, others: list[Axis]) -> bool:
        """Return whether a family with no `[factors]` gets the four standard ones.

        Beside a table or an order, it does only if a template names one of them.
        """
        used = {name for text in self.outline.templates() for name in text.names}
        defined = {name for axis in others for name in axis.fields}
        standard = STANDARD_FACTORS.keys()
        return not others or bool(standard & used and not standard & defined)


def _constants(spec: FamilySpec) -> Scope:
    """Return what templates can name besides factors. `version` is not: it changes no id."""
    given = {
        "title": spec.title,
        "doctrine_refs": CommaList(spec.doctrine_refs),
        "action_menu": CommaList(spec.action_menu),
    }
    return {name: value for name, value in given.items() if value}


def _idle_labels(spec: FamilySpec, factors: Mapping[str, Factor], path: Path) -> Iterator[Problem]:
    """Yield each label for a factor or a level that the family lacks. It is never printed."""
    known = [*factors, "family", "turn", "speaker"]
    for key, names in (("labels", spec.labels), ("level_labels", spec.level_labels)):
        for name in (name for name in names if name not in known):
            cause, fix = (
                f'"{clipped(name)}" is not a factor of this family',
                choose_from(name, known),
            )
            yield Problem("idle-label", place(path, key, name), cause, fix, "warning")
    for name in (name for name in spec.level_labels if name in factors):
        levels = dict.fromkeys(map(spelling, factors[name].levels))
        for level in (level for level in spec.level_labels[name] if level not in levels):
            cause, fix = f'"{clipped(level)}" is not a level of {name}', choose_from(level, levels)
            yield Problem("idle-label", place(path, "level_labels", name), cause, fix, "warning")


def _defined_names(axes: Sequence[Axis]) -> dict[str, Sequence[str]]:
    """Return each name that the axes give to templates, with its fields, and refuse a clash."""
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
