"""Axes whose points are a table's rows: `[tables.x]` and `[cells]`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from panoptes.core.calls import Level, Params
from panoptes.core.errors import InputError, Problem
from panoptes.core.specs import CellsSpec, TableSpec
from panoptes.core.text import choose_from, clipped
from panoptes.core.vignettes import Factor, spelling
from panoptes.generation.factors import Axis, Point, Scope, WordingRenderer, id_order, token
from panoptes.generation.templates import FormattedNumber, Worded
from panoptes.study.files import lost_backslash, named_file
from panoptes.study.table_formats import JSON_LINES
from panoptes.study.table_reader import read_table
from panoptes.study.tables import Caveat, Row, Table, column_key, is_unnamed
from panoptes.study.toml import place


def table_axis(name: str, spec: TableSpec, path: Path, problems: list[Problem]) -> Axis:
    """Return the axis of `[tables.NAME]`: a level for each row, read as `NAME.column`."""
    where = place(path, "tables", name)
    tables = _read(spec, path, where, problems)
    columns = [column_key(column) for column in spec.factors]
    points = []
    for level, table, row in _identified(tables, spec.id):
        cells, caveats = _cells(table, row, spec)
        params = {name: level} | {column: _level(table, row, column) for column in columns}
        values = {name: Worded(level, level, cells)} | {
            key: _printed(params[key], cells[key]) for key in columns
        }
        size = sum(map(len, cells.values()))
        points.append(Point(token(name, level), dict(params), values, {}, size, caveats))
    factors = (
        Factor(name, _levels(points, name), "table"),
        *(Factor(column, _levels(points, column), "column", name) for column in columns),
    )
    fields = {name: (*_shared_columns(tables), "level")} | dict.fromkeys(columns, ())
    return Axis(name, where, factors, points, fields, tables=[table.path for table in tables])


def cells_axis(
    spec: CellsSpec, path: Path, declared: Mapping[str, Axis], problems: list[Problem]
) -> Axis:
    """Return the axis of a `[cells]` table, in which each row is one combination of levels.

    A template reads its columns by their bare names. A column that is also `declared` under
    `[factors]` has its types, order and wordings from there.
    """
    where = place(path, "cells")
    tables = _read(spec, path, where, problems)
    known = _shared_columns(tables)
    own_id = column_key(spec.id) if spec.id else None
    spelt = {column_key(name): name for name in declared}
    columns = [column_key(column) for column in spec.factors]
    columns = columns or [key for key in known if not is_unnamed(key)]
    columns = [key for key in known if key != own_id and (key in columns or key in spelt)]
    names = {key: spelt.get(key, key) for key in columns}
    axes = {name: declared[name] for name in names.values() if name in declared}
    lookups = {
        name: {spelling(point.params[name]): point for point in axis.points}
        for name, axis in axes.items()
    }
    if spec.id:
        rows = _identified(tables, spec.id)
    else:
        rows = (("", table, row) for table in tables for row in table.rows)
    points: dict[str, Point] = {}
    repeats = []
    for level, table, row in rows:
        point = _cell(table, row, spec, names, lookups, {own_id: level} if own_id else {})
        if (first := points.setdefault(point.token, point)) is not point:
            if first.values != point.values:
                raise InputError(
                    "an earlier row has the same levels and other text",
                    where=table.where(row),
                    fix=f"Name an `id` column under {where}, or add to its `factors`.",
                )
            repeats.append(table.where(row))
    if repeats:
        more = f" (so do {len(repeats) - 1:,} more)" if repeats[1:] else ""
        cause = f"this repeats an earlier cell{more}, and is asked once"
        problems.append(Problem("repeated-cell", repeats[0], cause, severity="warning"))
    found = list(points.values())
    factors = [Factor(own_id, _levels(found, own_id), "table")] if own_id else []
    factors += [
        axes[name].factors[0] if name in axes else Factor(name, _levels(found, name))
        for name in names.values()
    ]
    fields: dict[str, Sequence[str]] = {names.get(key, key): () for key in known}
    fields |= {name: axis.fields[name] for name, axis in axes.items()}
    templates = [template for axis in axes.values() for template in axis.templates]
    uses = {name: needs for axis in axes.values() for name, needs in axis.uses.items()}
    files = [table.path for table in tables]
    return Axis("[cells]", where, tuple(factors), found, fields, templates, uses, files)


def _cell(
    table: Table,
    row: Row,
    spec: CellsSpec,
    names: Mapping[str, str],
    lookups: Mapping[str, Mapping[str, Point]],
    own_id: Params,
) -> Point:
    """Return the axis's point for one row of a `[cells]` table."""
    cells, caveats = _cells(table, row, spec)
    values: Scope = {key: text for key, text in cells.items() if key not in names}
    size = sum(map(len, values.values()))
    params = dict(own_id)
    wordings: dict[str, WordingRenderer] = {}
    for key, name in names.items():
        level = _level(table, row, key)
        if name in lookups:
            point = _declared(level, lookups[name], table.where(row, key))
            params |= point.params
            values |= point.values
            wordings |= point.wordings
            caveats.pop(key, None)  # the spec says what its levels are
        else:
            params[name], values[name] = level, _printed(level, cells[key])
    tokens = (token(name, params[name]) for name in own_id or sorted(params, key=id_order))
    return Point("-".join(tokens), params, values, wordings, size, caveats)


def _declared(level: str, points: Mapping[str, Point], where: str) -> Point:
    """Return the point of a level that `[factors]` declares, and refuse any other."""
    # A spreadsheet saves `true` as `TRUE`.
    point = points.get(level) or (level in ("TRUE", "FALSE") and points.get(level.lower()))
    if not point:
        cause = f'"{clipped(level)}" is not a level under [factors]'
        raise InputError(cause, where=where, fix=choose_from(level, points))
    return point


def _read(spec: CellsSpec, path: Path, where: str, problems: list[Problem]) -> list[Table]:
    """Read a spec's tables, add their problems to `problems`, and refuse an empty design."""
    required = [*([spec.id] if spec.id else []), *spec.factors]
    tables = [
        read_table(
            named_file(path.parent, file),
            required,
            sheet=spec.sheet,
            encoding=spec.encoding,
            encoding_option=f'encoding = "cp1252" under {where}',
        )
        for file in spec.files
    ]
    if not any(table.rows for table in tables):
        raise InputError("the table has no rows, so the design is empty", where=where)
    for table in tables:
        problems += table.totals_problems()
    return tables


def _identified(tables: Sequence[Table], column: str) -> Iterator[tuple[str, Table, Row]]:
    """Yield each row with its id and its table, and refuse an id that is used twice."""
    earlier: dict[str, tuple[Table, Row]] = {}
    for table in tables:
        for level, row in table.by_id(column).items():
            if level in earlier:
                cause = f'the id "{clipped(level)}" is also in {Table.where(*earlier[level])}'
                fix = "Give each row an id of its own."
                raise InputError(cause, where=table.where(row, column), fix=fix)
            earlier[level] = table, row
            yield level, table, row


def _shared_columns(tables: Sequence[Table]) -> list[str]:
    """Return the columns that all the tables have."""
    return [key for key in tables[0].columns if all(key in table.columns for table in tables)]


def _cells(
    table: Table, row: Row, spec: CellsSpec
) -> tuple[dict[str, str], dict[str, tuple[str, str, Caveat]]]:
    """Return two dicts by column: a row's texts, and notes on those that may be misread.

    Each note is the cell's location, its text and a `Caveat`.
    """
    # With plain line feeds, so that ids do not depend on who saved the file.
    cells = {key: text.replace("\r\n", "\n") for key, text in row.cells.items()}
    caveats = dict(row.caveats or {})
    if table.path.suffix.lower() in JSON_LINES:
        for key, text in cells.items():
            if cause := lost_backslash(text):
                caveats[key] = Caveat("escape", cause, "Double each backslash.")
    for key, caveat in list(caveats.items()):
        if caveat.kind == "formatted" and spec.numbers == "stored":
            del caveats[key]
        elif caveat.shown:
            cells[key] = FormattedNumber(caveat.shown, cells[key])
            del caveats[key]
    return cells, {key: (table.where(row, key), cells[key], one) for key, one in caveats.items()}


def _printed(level: str, cell: str) -> str:
    """Return what a template prints for a column that is also a factor."""
    return cell if isinstance(cell, FormattedNumber) else level


def _level(table: Table, row: Row, column: str) -> str:
    """Return a row's level in a factor's column, and refuse an empty one."""
    if not (level := row[column].strip()):
        if caveat := row.caveat(column):
            raise InputError(caveat.cause, where=table.where(row, column), fix=caveat.fix)
        raise InputError(
            "a factor's level is empty",
            where=table.where(row, column),
            fix='Fill it in, with "none" if need be. Every column in `factors` needs a level.',
        )
    return level.replace("\r\n", "\n")


def _levels(points: Sequence[Point], name: str) -> tuple[Level, ...]:
    """Return the distinct levels of a factor, in the order of the rows."""
    return tuple(dict.fromkeys(point.params[name] for point in points))
