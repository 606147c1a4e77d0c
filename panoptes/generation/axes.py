"""Axes: the things that a family crosses. Each point of one sets some factors, and words them.

A factor in `[factors]` is an axis of its own. A table's row, or a ready-made cell, sets several
factors at once.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from panoptes.core.calls import Level, Params
from panoptes.core.errors import InputError
from panoptes.core.families import File, Levels, wording_fields
from panoptes.core.spelling import clipped
from panoptes.core.vignettes import Factor, spelling
from panoptes.generation.sources import load_template
from panoptes.generation.tokens import token
from panoptes.generation.values import Worded
from panoptes.study.templates import Template
from panoptes.study.toml import place

Scope = dict[str, Any]  # what a template can name
# Words a point, given the scope so far and the tokens of the cell's table rows.
Wording = Callable[[Scope, str], Any]


class Point(Struct, frozen=True, gc=False):
    token: str
    params: Params
    values: Scope  # those that are the same in every cell
    wordings: Mapping[str, Wording] = {}  # those that depend on other axes
    size: int = 0  # of its text, to tell which cell may be the largest


class Axis(Struct, frozen=True):
    name: str
    where: str
    factors: tuple[Factor, ...]
    points: Sequence[Point]
    fields: Mapping[str, Sequence[str]]  # each name that it defines, with that value's fields
    templates: Sequence[Template] = ()
    uses: Mapping[str, frozenset[str]] = {}  # each name that is worded, with the names it needs
    is_table: bool = False


def factor_axis(name: str, levels: Levels, path: Path) -> Axis:
    where = place(path, "factors", name)
    if not levels:
        raise InputError("this factor has no levels", where=where, fix="List at least one.")
    if isinstance(levels, dict):
        return _worded_axis(name, levels, path)
    seen: set[str] = set()
    for level in levels:
        # As numbers, 1, 1.0 and true are one level too, to pandas and to a template.
        forms = {spelling(level), str(level if isinstance(level, str) else (level + 0.0,))}
        if seen & forms:
            cause = f'the level "{clipped(spelling(level))}" is listed twice'
            raise InputError(cause, where=where, fix="Remove one.")
        seen |= forms
    points = [
        Point(token(name, level), {name: level}, {name: level}, size=len(spelling(level)))
        for level in levels
    ]
    return Axis(name, where, (Factor(name, levels),), points, {name: ()})


def _worded_axis(name: str, wordings: Mapping[str, Any], path: Path) -> Axis:
    levels = _typed(wordings)
    points, templates = [], []
    known: dict[str, object] = {}
    for level, (key, wording) in zip(levels, wordings.items(), strict=True):
        parts = {
            field: _part(value, path, "factors", name, key, *(() if field == "text" else (field,)))
            for field, value in wording_fields(wording).items()
        }
        texts = [part for part in parts.values() if isinstance(part, Template)]
        templates += texts
        known |= parts
        word = _wording(level, parts)
        values, later = ({}, {name: word}) if names_in(texts) else ({name: word({}, "")}, {})
        size = sum(len(text.source) for text in texts)
        points.append(Point(token(name, level), {name: level}, values, later, size))
    factor = Factor(name, levels, "wording")
    uses = {name: names_in(templates)} if names_in(templates) else {}
    fields = {name: (*known, "level")}
    return Axis(name, place(path, "factors", name), (factor,), points, fields, templates, uses)


def _typed(keys: Collection[str]) -> tuple[Level, ...]:
    """TOML's keys are text, yet wording the levels `[30, 60]` or `[true, false]` must keep them."""
    if set(keys) <= {"true", "false"}:
        return tuple(key == "true" for key in keys)
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", key) for key in keys):
        return tuple(map(int, keys))
    return tuple(keys)


def _part(value: Level | File, path: Path, *keys: str) -> Level | Template:
    return load_template(value, path, *keys) if isinstance(value, str | File) else value


def names_in(templates: Iterable[Template]) -> frozenset[str]:
    return frozenset(name for template in templates for name in template.names)


def _wording(level: Level, parts: Mapping[str, Level | Template]) -> Wording:
    def word(scope: Scope, rows: str) -> Worded:
        fields = {
            field: part.render(scope) if isinstance(part, Template) else part
            for field, part in parts.items()
        }
        return Worded(spelling(fields.get("text", level)), level, fields)

    return word
