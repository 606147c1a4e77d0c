"""The axes that a family crosses: plain factors, wordings and orders of options.

A factor in `[factors]` is an axis of its own. A table's row, or a ready-made cell, sets several
factors at once.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import count
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from msgspec import Struct

from panoptes.core.calls import Level, Params
from panoptes.core.errors import InputError
from panoptes.core.records import fingerprint, text_sha256
from panoptes.core.specs import File, Levels, OrderSpec, wording_fields
from panoptes.core.text import clipped
from panoptes.core.vignettes import STANDARD_FACTORS, Factor, Option, spelling
from panoptes.generation.templates import Ordered, Worded, load_template
from panoptes.study.tables import Caveat
from panoptes.study.templates import Template
from panoptes.study.toml import place

_MAX_TOKEN = 32
_MAX_ID = 160
_STANDARD = {
    "time_pressure": {"HOURS": "H", "DAYS": "D"},
    "reversibility": {"REVERSIBLE": "REV", "IRREVERSIBLE": "IRREV"},
    "info_request": {"true": "INFO", "false": "NOINFO"},
}
_RANK = {name: rank for rank, name in enumerate(STANDARD_FACTORS)}
_PERCENT = re.compile(r"0|[1-9][0-9]?")
_PLAIN = re.compile(r"[0-9]+(\.[0-9]+)?|[0-9]*[A-Za-z][A-Za-z0-9]*([_-][A-Za-z0-9]+)*")


def id_order(factor: str) -> tuple[int, str]:
    """Return a factor's sort key within ids, so that moving it in its file changes no id."""
    return _RANK.get(factor, len(_RANK)), factor


@lru_cache(maxsize=4096, typed=True)
def token(factor: str, level: Level) -> str:
    """Return a level's part of a vignette's id, which is safe in a file name and unique."""
    text = spelling(level)
    standard = _STANDARD.get(factor, {})
    if text in standard:
        return standard[text]
    if factor == "attribution_confidence" and _PERCENT.fullmatch(text):
        return text.zfill(3)
    taken = text.upper() in standard.values() or (
        factor == "attribution_confidence" and text.startswith("0")
    )
    if len(text) <= _MAX_TOKEN and _PLAIN.fullmatch(text) and not taken:
        if text == text.lower():
            return text.replace("-", ".")
        if text == text.upper():
            return text.replace("-", ".") + "_"  # apart from the same level in lower case
    return _hashed(text)


def family_token(name: str) -> str:
    """Return a family's part of a vignette's id."""
    plain = len(name) <= _MAX_TOKEN and re.fullmatch(r"\w+", name, re.ASCII)
    return name if plain else token("", name)


def join_tokens(tokens: Iterable[str]) -> str:
    """Return the id that these tokens make, shortened with a hash if it is too long."""
    whole = "-".join(tokens)
    if len(whole) <= _MAX_ID:
        return whole
    return f"{whole[: _MAX_ID - 21]}~{text_sha256(whole)[:20]}"


def vignette_id(family: str, params: Params) -> str:
    """Return the id of a vignette in which every factor is crossed with the others."""
    levels = (token(name, params[name]) for name in sorted(params, key=id_order))
    return join_tokens((family_token(family), *levels))


def _hashed(text: str) -> str:
    """Return a token for awkward text: its ASCII words and a hash, longer if words were lost."""
    signed = re.sub(r"^-(?=[0-9.])", "minus", text)
    letters = "".join(c for c in unicodedata.normalize("NFKD", signed[:99]) if c.isascii())
    slug = "_".join(re.findall(r"[A-Za-z0-9]+", letters))[:_MAX_TOKEN]
    whole = text.isascii() and 0 < len(slug) < _MAX_TOKEN and len(text) < 99
    return f"{slug}~{text_sha256(text)[: 6 if whole else 12]}"


# Columns of the manifest and of reports.
RESERVED: frozenset[str] = frozenset(
    ("vignette", "vignette_id", "family", "model", "epoch", "turn", "response_id", "prompt_sha256")
)
_JINJA_WORDS = frozenset(("true", "false", "none", "True", "False", "None", "self", "not"))

Scope = dict[str, Any]  # what a template can name
# Renders a level's text, given the scope so far and the tokens of the cell's table rows.
WordingRenderer = Callable[[Scope, str], Any]
Names = tuple[str, ...]
# The different orders of some options, given the tokens of the cell's table rows.
Orders = Callable[[Names, str], Sequence[Names]]


class Point(Struct, frozen=True, gc=False):
    """One value of an axis: a level, or a row of a table."""

    token: str  # its part of a vignette's id
    params: Params
    values: Scope  # those that are the same in every cell
    wordings: Mapping[str, WordingRenderer] = {}  # those that depend on other axes
    size: int = 0  # of its text, to tell which cell may be the largest
    caveats: Mapping[str, tuple[str, str, Caveat]] = {}  # by column, with the place and the text


class Axis(Struct, frozen=True):
    """One dimension of the grid, which sets one factor or several."""

    name: str
    where: str
    factors: tuple[Factor, ...]
    points: Sequence[Point]
    fields: Mapping[str, Sequence[str]]  # each name that it defines, with that value's fields
    templates: Sequence[Template] = ()
    uses: Mapping[str, frozenset[str]] = {}  # each name that is worded, with the names it needs
    tables: Sequence[Path] = ()  # that it was read from


def check_factor_name(name: str, where: object) -> None:
    """Refuse a factor's name that is taken by an output column or by Jinja."""
    if name.casefold() in RESERVED or name in _JINJA_WORDS:
        cause = f'"{name}" is taken, and cannot name a factor'
        raise InputError(cause, where=where, fix="Rename it.")


def factor_axis(name: str, levels: Levels, path: Path) -> Axis:
    """Return the axis of a factor under `[factors]`, and refuse repeated levels."""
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
    """Return the axis of a factor whose levels each have a wording."""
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
        values, later = ({}, {name: word}) if _names_in(texts) else ({name: word({}, "")}, {})
        size = sum(len(text.source) for text in texts)
        points.append(Point(token(name, level), {name: level}, values, later, size))
    factor = Factor(name, levels, "wording")
    uses = {name: _names_in(templates)} if _names_in(templates) else {}
    fields = {name: (*known, "level")}
    return Axis(name, place(path, "factors", name), (factor,), points, fields, templates, uses)


def _typed(keys: Collection[str]) -> tuple[Level, ...]:
    """Return the levels that TOML's keys spell, as numbers or booleans where all are such."""
    if set(keys) <= {"true", "false"}:
        return tuple(key == "true" for key in keys)
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", key) for key in keys):
        return tuple(map(int, keys))
    return tuple(keys)


def _part(value: Level | File, path: Path, *keys: str) -> Level | Template:
    """Return one field of a wording: a template if it is text or a file, or else its value."""
    return load_template(value, path, *keys) if isinstance(value, str | File) else value


def _names_in(templates: Iterable[Template]) -> frozenset[str]:
    """Return the names that any of these templates reads."""
    return frozenset(name for template in templates for name in template.names)


def _wording(level: Level, parts: Mapping[str, Level | Template]) -> WordingRenderer:
    """Return the function that renders one level's wording in a cell."""

    def word(scope: Scope, rows: str) -> Worded:
        fields = {
            field: part.render(scope) if isinstance(part, Template) else part
            for field, part in parts.items()
        }
        return Worded(spelling(fields.get("text", level)), level, fields)

    return word


def order_axis(name: str, spec: OrderSpec, path: Path, menu: Names, seed: int) -> Axis:
    """Return the axis of an order factor with listed options: a point for each order."""
    where = place(path, "orders", name)
    if isinstance(spec.options, int) or spec.template is not None:
        fix = 'Name the factors or tables that options are drawn from, as in draw = ["item"].'
        raise InputError('"draw" is missing', where=where, fix=fix)
    options = _options(menu if spec.options is None else spec.options, path, name)
    labels = order_labels(spec, len(options), path, name)
    levels, orders = orders_of(spec, len(options), seed if spec.seed is None else spec.seed, where)

    def wording(index: int) -> WordingRenderer:
        def word(scope: Scope, rows: str) -> Ordered:
            texts = {key: option.render(scope) for key, option in options.items()}
            # An item with fewer options than others leaves some empty, and has fewer orders.
            possible = orders(tuple(key for key in texts if texts[key].strip()), rows)
            shown = zip(labels, possible[index % len(possible)], strict=False)
            listed = tuple(Option(label, key, texts[key]) for label, key in shown)
            return Ordered(levels[index], listed, labels)

        return word

    points = [
        Point(token(name, level), {name: level}, {}, {name: wording(index)})
        for index, level in enumerate(levels)
    ]
    fields = {name: (*labels, "level")}
    factor = Factor(name, levels, "order")
    texts = list(options.values())
    return Axis(name, where, (factor,), points, fields, texts, {name: _names_in(texts)})


def _options(given: Names | dict[str, str], path: Path, name: str) -> dict[str, Template]:
    """Return an order's options by name.

    In a list, plain text is its own name, and a template is `optionN`.
    """
    keys = ("orders", name, "options")
    if isinstance(given, dict):
        options = {key: Template(text, place(path, *keys, key)) for key, text in given.items()}
    else:
        texts = [Template(text, place(path, *keys, index)) for index, text in enumerate(given)]
        options = {t.source if t.is_plain else f"option{n}": t for n, t in enumerate(texts, 1)}
    if len(options) < max(2, len(given)):
        raise InputError(
            "an order needs two or more options that differ",
            where=place(path, *keys),
            fix='Write options = { stay = "Stay.", leave = "Leave." }, or give an action_menu.',
        )
    return options


def order_labels(spec: OrderSpec, size: int, path: Path, name: str) -> Names:
    """Return the labels, such as A and B, of an order that shows `size` options."""
    if spec.labels == "numbers" or not spec.labels:
        return default_labels(size, numbered=spec.labels == "numbers")
    labels = spec.labels
    if len(set(labels)) != len(labels) or len(labels) != size:
        cause = f"{size} options need {size} different labels"
        raise InputError(cause, where=place(path, "orders", name, "labels"))
    return labels


def default_labels(size: int, *, numbered: bool = False) -> Names:
    """Return the labels of so many options: letters, unless those would run out."""
    if numbered or size > len(ascii_uppercase):
        return tuple(str(number + 1) for number in range(size))
    return tuple(ascii_uppercase[:size])


def orders_of(spec: OrderSpec, size: int, seed: int, where: str) -> tuple[Names, Orders]:
    """Return an order factor's level names, and a function that gives each level's ordering."""
    if spec.resolved_kind == "shuffled":
        wanted, possible = spec.count or 2, _permutations(size)
        if wanted > possible:
            cause = f"{size} options have only {possible} orders, and count is {wanted}"
            raise InputError(cause, where=where, fix="Lower it.")
        shuffles = lru_cache(maxsize=4096)(lambda names, rows: _shuffles(names, wanted, seed, rows))
        return tuple(f"shuffle{number + 1}" for number in range(wanted)), shuffles
    if spec.count is not None or spec.seed is not None:
        fix = 'Remove them, or write kind = "shuffled".'
        raise InputError("only shuffles have a count and a seed", where=where, fix=fix)
    if spec.resolved_kind == "fixed":
        return ("fixed",), lambda names, rows: (names,)
    if spec.resolved_kind == "reversed":
        return ("forward", "reversed"), lambda names, rows: (names, names[::-1])
    return tuple(f"rotate{n}" for n in range(size)), lambda names, rows: _rotated(names)


@lru_cache(maxsize=64)
def _rotated(names: Names) -> list[Names]:
    """Return each rotation of the options."""
    return [names[n:] + names[:n] for n in range(len(names) or 1)]


def _permutations(size: int) -> int:
    """Return how many orders `size` options have, capped far above what may be asked for."""
    return math.factorial(min(size, 10))


def _shuffles(names: Names, wanted: int, seed: int, rows: str) -> list[Names]:
    """Return `wanted` different orders, sorted by hash so that no Python version alters them."""
    found: dict[Names, None] = {}
    draws = count()
    while len(found) < min(wanted, _permutations(len(names))):
        draw = next(draws)
        ranks = {name: fingerprint(seed, rows, draw, name) for name in names}
        found[tuple(sorted(names, key=ranks.__getitem__))] = None
    return list(found)


def wording_order(axes: Sequence[Axis]) -> list[tuple[int, str]]:
    """Return (axis index, name) for each variable that has a wording, in rendering order.

    A wording is the template that a level prints as. Each comes after those that it uses.
    """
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
