"""Reading `[analysis] weights`: how much each vignette counts, by a table's or import's column."""

from collections.abc import Iterable, Iterator, Sequence

from panoptes.core.calls import Params
from panoptes.core.errors import InputError, Problem
from panoptes.core.records import ResponseRecord
from panoptes.core.text import choose_from, clipped
from panoptes.core.vignettes import Condition, spelling
from panoptes.generation.design import Design
from panoptes.generation.factors import Axis
from panoptes.generation.templates import FormattedNumber, Worded
from panoptes.study.tables import column_key, read_numbers, refuse_unclear_marks
from panoptes.study.toml import place

BAD_WEIGHTS = "bad-weights"  # the problem's code

_Row = tuple[tuple[str, str], ...]  # the levels that name a table's row


def weight_factor(design: Design, names: Iterable[str]) -> str | None:
    """Return the one of `names` that holds the weights and is no real factor, or `None`."""
    declared = design.study.spec.analysis.weights or ""
    keys = {column_key(name): name for name in names}
    name = keys.get(column_key(declared)) or keys.get(column_key(declared.rpartition(".")[2]))
    owners = {factor.name for axis, _ in _columns(design) for factor in axis.factors}
    is_namesake = owners and name in design.factors and name not in owners
    return None if is_namesake else name


def is_in_a_table(design: Design) -> bool:
    """Return whether the weights are a column of one of the families' tables."""
    return any(_columns(design))


def read_weights(design: Design, vignettes: Sequence[Condition | ResponseRecord]) -> list[float]:
    """Return a weight for each vignette. A family with no weights gets the mean of the rest.

    Raises:
        InputError: If `weights` names no column, or a weight is missing, negative or no number.
    """
    study = design.study
    where, declared = place(study.path, "analysis", "weights"), study.spec.analysis.weights
    tables = [_by_row(axis, cells) for axis, cells in _columns(design)]
    names = dict.fromkeys(name for one in vignettes for name in one.params)
    if tables:
        found = [_looked_up(one.params, tables) for one in vignettes]
    elif name := weight_factor(design, names):
        texts = {
            one.vignette_id: spelling(one.params[name]) for one in vignettes if name in one.params
        }
        numbers = _numbers(list(texts.values()), [f"{where}, for {one}" for one in texts])
        by_id = dict(zip(texts, numbers, strict=True))
        found = [by_id.get(one.vignette_id) for one in vignettes]
    else:
        known = [*_known_columns(design), *(name for name in names if name not in design.factors)]
        cause = f'"{declared}" is no column of a table, and no imported factor'
        raise InputError(cause, where=where, fix=choose_from(declared or "", known))

    weighted = {one.family for one, own in zip(vignettes, found, strict=True) if own is not None}
    for one, own in zip(vignettes, found, strict=True):
        if own is None and one.family in weighted:
            fix = "Import it with its weight, or under another family."
            raise InputError(f"{one.vignette_id} has no weight", where=where, fix=fix)
    given = [own for own in found if own is not None]
    if vignettes and not any(given):
        raise InputError("no vignette has a weight above 0", where=where, fix="Give each one.")
    mean = sum(given) / max(len(given), 1)
    return [mean if own is None else own for own in found]


def weights_problem(error: InputError) -> Problem:
    """Return an error from `read_weights` as a problem that says what it means for a report."""
    fix = f"{error.fix} Until then, a report's estimates are not weighted, and none is tested."
    return Problem(BAD_WEIGHTS, error.where, error.cause, fix.strip())


def _columns(design: Design) -> Iterator[tuple[Axis, list[str]]]:
    """Yield each table that has the weights' column, with that column's cells."""
    table, _, column = map(column_key, (design.study.spec.analysis.weights or "").rpartition("."))
    for axis in (axis for family in design.families for axis in family.axes if axis.tables):
        rows = [point.values.get(axis.name) for point in axis.points]
        if isinstance(rows[0], Worded):
            cells = [row.field(column) for row in rows if isinstance(row, Worded)]
            is_named = table in ("", column_key(axis.name))
        else:
            cells = [point.values.get(column) for point in axis.points]
            is_named = table in ("", "cells", column_key(axis.factors[0].name))
        if is_named and None not in cells:
            yield (
                axis,
                [one.stored if isinstance(one, FormattedNumber) else str(one) for one in cells],
            )


def _known_columns(design: Design) -> Iterator[str]:
    """Yield the name of each table column that could hold the weights."""
    for axis in (axis for family in design.families for axis in family.axes if axis.tables):
        if axis.name in axis.fields:
            yield from (f"{axis.name}.{one}" for one in axis.fields[axis.name] if one != "level")
        else:
            yield from axis.fields


def _by_row(axis: Axis, cells: Sequence[str]) -> dict[_Row, float]:
    """Return the weight of each of a table's rows."""
    names = [f.name for f in axis.factors if f.kind == "table"] or [f.name for f in axis.factors]
    rows = [tuple((name, spelling(point.params[name])) for name in names) for point in axis.points]
    places = [f"{axis.tables[0]}, {', '.join(map(' '.join, row))}" for row in rows]
    return dict(zip(rows, _numbers(cells, places), strict=True))


def _looked_up(params: Params, tables: Sequence[dict[_Row, float]]) -> float | None:
    """Return the weight of the table row that a vignette's levels name, or `None`."""
    for weights in tables:
        row = tuple((name, spelling(params.get(name, ""))) for name, _ in next(iter(weights)))
        if row in weights:
            return weights[row]
    return None


def _numbers(texts: Sequence[str], places: Sequence[str]) -> list[float]:
    """Return the weights as numbers, and refuse one that is empty, negative or no number."""
    refuse_unclear_marks(texts, places.__getitem__)
    numbers = read_numbers(texts)
    for number, text, where in zip(numbers, texts, places, strict=True):
        if not number >= 0:
            cause = f'the weight "{clipped(text)}" is no number of 0 or more'
            fix = "Give each row a weight. One of 0 leaves it out."
            raise InputError(cause if text.strip() else "the weight is empty", where=where, fix=fix)
    return numbers
