"""Giving the codes that name an order its labels, from the families or from imported factors."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from panoptes.coding.values import RANK_SEPARATOR, fold
from panoptes.core.calls import Params
from panoptes.core.codebook import Code, Codebook, Item
from panoptes.core.errors import InputError
from panoptes.core.text import choose_from
from panoptes.generation.factors import order_labels
from panoptes.study.folder import Study

# The labels of each order, by its name and then by its family's. Imports are the family "".
_Labels = dict[str, dict[str, Sequence[str]]]


def with_order_labels(
    codebook: Codebook, path: Path, study: Study, logged: Iterable[Params] | None
) -> Codebook:
    """Return a codebook in which `order` has given a code its values, and `each` many codes."""
    if not (orders := {order for code in codebook.codes if (order := code.any_order)}):
        return codebook
    labels = _declared_labels(study)
    if logged is not None and orders - labels.keys():
        labels = _imported_labels(logged) | labels
    codes: list[Code] = []
    for code in codebook.codes:
        order = code.any_order
        where = f"{path}, codes.{code.name}.{'each' if code.item else 'order'}"
        if order is None or (order not in labels and logged is None):
            codes.append(code)
        elif code.item:
            codes += _for_each_item(code, code.item, _labels_of(code, order, labels, where))
        else:
            codes.append(_with_labels(code, _labels_of(code, order, labels, where), where))
    return replace(codebook, codes=tuple(codes))


def _declared_labels(study: Study) -> _Labels:
    labels: _Labels = {}
    for path, family in study.families():
        for name, order in family.orders.items():
            options = order.options or (2 if order.draw else family.action_menu)
            size = options if isinstance(options, int) else len(options)
            labels.setdefault(name, {})[family.name] = order_labels(order, size, path, name)
    return labels


def _imported_labels(logged: Iterable[Params]) -> _Labels:
    found: dict[str, dict[str, None]] = {}
    for name in {name: None for params in logged for name in params}:
        if len(parts := name.split(".", 2)) == 3:
            found.setdefault(parts[0], {})[parts[1]] = None
    return {order: {"": _in_sequence(list(labels))} for order, labels in found.items()}


def _in_sequence(labels: list[str]) -> list[str]:
    """Return letters or numbers from first to last. Other labels stay as the table had them."""
    if all(label.isdecimal() or len(label) == 1 for label in labels):
        return sorted(labels, key=lambda label: (len(label), label))
    return labels


def _labels_of(code: Code, order: str, labels: _Labels, where: str) -> dict[str, tuple[str, ...]]:
    """Return each label of a code's order, with the families that show it, unless all do."""
    if order not in labels:
        fix = f"Declare [orders.{order}], or import factors such as {order}.A.NAME."
        cause = f'no family or import has the order "{order}"'
        raise InputError(cause, where=where, fix=choose_from(order, labels) if labels else fix)
    asked = {name: own for name, own in labels[order].items() if name in code.families}
    asked = asked or labels[order]
    found = {}
    for label in (label for own in asked.values() for label in own):
        showing = tuple(name for name, own in asked.items() if label in own)
        found[label] = showing if len(showing) < len(asked) else ()
    if len(set(map(fold, found))) < len(found):
        cause = f"two of the labels {', '.join(found)} would be read as one"
        raise InputError(cause, where=where, fix="Case and spacing are ignored. Rename one.")
    return found


def _with_labels(code: Code, labels: Collection[str], where: str) -> Code:
    if code.ranking and (split := [label for label in labels if RANK_SEPARATOR.search(label)]):
        cause = f'the label "{split[0]}" holds a mark that separates the places of a ranking'
        raise InputError(cause, where=where, fix="Rename it.")
    return replace(code, values=tuple(labels), definitions=("",) * len(labels))


def _for_each_item(code: Code, item: Item, labels: Mapping[str, tuple[str, ...]]) -> Iterator[Code]:
    """Yield a code for each place in a questionnaire, so that each is coded and settled alone."""
    for label, families in labels.items():
        ending = re.sub(r"[^\w-]+", "_", label).strip("_")
        yield replace(
            code,
            name=f"{code.name}_{ending}",
            question=f"Item {label}: {code.question}",
            anchor=code.anchor and f"{code.anchor}_{ending}",
            families=families or code.families,
            item=replace(item, label=label),
        )
