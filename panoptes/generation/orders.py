"""Axes whose points are orders of the same options: `[orders.x]`."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import count
from pathlib import Path
from string import ascii_uppercase

from panoptes.core.errors import InputError
from panoptes.core.families import OrderSpec
from panoptes.core.identity import fingerprint
from panoptes.core.vignettes import Factor, Option
from panoptes.generation.axes import Axis, Point, Scope, Wording, names_in
from panoptes.generation.tokens import token
from panoptes.generation.values import Ordered
from panoptes.study.templates import Template
from panoptes.study.toml import place

Names = tuple[str, ...]
Orders = Callable[[str], Sequence[Names]]  # an order for each level, given the cell's table rows


def order_axis(name: str, spec: OrderSpec, path: Path, menu: Names, seed: int) -> Axis:
    where = place(path, "orders", name)
    options = _options(menu if spec.options is None else spec.options, path, name)
    labels = spec.labels or _default_labels(len(options))
    if len(set(labels)) != len(labels) or len(labels) != len(options):
        cause = f"{len(options)} options need {len(options)} different labels"
        raise InputError(cause, where=place(path, "orders", name, "labels"))
    levels, orders = _orders(spec, tuple(options), seed if spec.seed is None else spec.seed, where)

    def wording(index: int) -> Wording:
        def word(scope: Scope, rows: str) -> Ordered:
            shown = zip(labels, orders(rows)[index], strict=True)
            texts = (Option(label, key, options[key].render(scope)) for label, key in shown)
            return Ordered(levels[index], tuple(texts))

        return word

    points = [
        Point(token(name, level), {name: level}, {}, {name: wording(index)})
        for index, level in enumerate(levels)
    ]
    fields = {name: (*labels, "level")}
    factor = Factor(name, levels, "order")
    texts = list(options.values())
    return Axis(name, where, (factor,), points, fields, texts, {name: names_in(texts)})


def _options(given: Names | dict[str, str], path: Path, name: str) -> dict[str, Template]:
    """By name. In a list, a plain text is its own name, and a template is named by its place."""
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


def _default_labels(size: int) -> Names:
    if size <= len(ascii_uppercase):
        return tuple(ascii_uppercase[:size])
    return tuple(str(number + 1) for number in range(size))


def _orders(spec: OrderSpec, names: Names, seed: int, where: str) -> tuple[Names, Orders]:
    if spec.kind == "shuffled":
        wanted, possible = spec.count or 2, math.factorial(min(len(names), 10))
        if wanted > possible:
            cause = f"{len(names)} options have only {possible} orders, and count is {wanted}"
            raise InputError(cause, where=where, fix="Lower it.")
        shuffles = lru_cache(maxsize=4096)(lambda rows: _shuffles(names, wanted, seed, rows))
        return tuple(f"shuffle{number + 1}" for number in range(wanted)), shuffles
    if spec.count is not None or spec.seed is not None:
        fix = 'Remove them, or write kind = "shuffled".'
        raise InputError("only shuffles have a count and a seed", where=where, fix=fix)
    if spec.kind == "reversed":
        fixed = {"forward": names, "reversed": names[::-1]}
    else:
        fixed = {f"rotate{n}": names[n:] + names[:n] for n in range(len(names))}
    orders = list(fixed.values())
    return tuple(fixed), lambda rows: orders


def _shuffles(names: Names, wanted: int, seed: int, rows: str) -> list[Names]:
    """Different orders, sorted by hash so that no version of a random generator can alter them."""
    found: dict[Names, None] = {}
    draws = count()
    while len(found) < wanted:
        draw = next(draws)
        ranks = {name: fingerprint(seed, rows, draw, name) for name in names}
        found[tuple(sorted(names, key=ranks.__getitem__))] = None
    return list(found)
