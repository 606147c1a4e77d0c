"""A row for each answer to an item, also where one prompt holds a whole questionnaire."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from panoptes.analysis.dataset import UNCODED, Judgements
from panoptes.analysis.frame import Coded, Frame
from panoptes.analysis.groups import Ints
from panoptes.analysis.layout import FactorColumn, Layout, factor_of
from panoptes.core.calls import Params
from panoptes.core.codebook import Value
from panoptes.dataset.scales import items_in, merged_codes


class Itemised(Struct, frozen=True):
    """A frame in which no row is about more than one item."""

    frame: Frame
    params: Mapping[int, Params]  # the levels of each of its vignettes
    prompts: Ints  # for a row that is one item of a longer prompt, that vignette; else -1


def itemised(frame: Frame) -> Itemised:
    """Return `frame` with a further row for each item of a prompt that has several.

    The codes for the places in such a prompt (`rating_1`, `rating_2`) become one code on those
    rows, and the items' levels become factors. The rows of one prompt are one conversation.
    """
    layout, size = frame.layout, len(frame.answers)
    numbers, rows = np.unique(layout.vignettes, return_index=True)
    records = (frame.answers[row].record for row in rows.tolist())
    params = {n: record.params for n, record in zip(numbers.tolist(), records, strict=True)}
    if not (orders := {coded.code.item.order for coded in frame.codes if coded.code.item}):
        return Itemised(frame, params, np.full(size, -1))

    origins, vignettes, parts = [np.arange(size)], [layout.vignettes], defaultdict(list)
    shown = {order: {n: items_in(own, order) for n, own in params.items()} for order in orders}
    added = int(numbers[-1]) + 1
    for coded in frame.codes:
        if not (item := coded.code.item):
            continue
        new = np.full(numbers[-1] + 1, -1)
        for number in numbers.tolist():
            if levels := shown[item.order][number].get(item.label):
                new[number], params[added] = added, levels
                added += 1
        own = coded.take(new[layout.vignettes[coded.rows]] >= 0)
        start = sum(map(len, origins))
        origins.append(own.rows)
        vignettes.append(new[layout.vignettes[own.rows]])
        parts[item.code].append(replace(own, rows=start + np.arange(len(own.rows))))

    sources = np.concatenate(origins)
    drawn = [factor for one in layout.options if one.order in orders for factor in one.factors]
    taken = replace(
        layout.take(sources), options=tuple(o for o in layout.options if o.order not in orders)
    )
    taken = with_vignettes(taken, np.concatenate(vignettes))
    prompts = np.where(np.arange(len(sources)) < size, -1, layout.vignettes[sources])
    codes = {}
    for coded in frame.codes:
        name = coded.code.item.code if coded.code.item else coded.code.name
        if name not in codes:
            codes[name] = _joined(parts[name]) if coded.code.item else coded
    expanded = replace(
        frame,
        layout=_with_item_factors(taken, drawn, params),
        codes=tuple(codes.values()),
        answers=[frame.answers[row] for row in sources.tolist()],
    )
    return Itemised(expanded, params, prompts)


def with_vignettes(layout: Layout, vignettes: Ints) -> Layout:
    """Return `layout` with other vignettes. Those with a new number show no options."""

    def padded(array: Ints) -> Ints:
        more = max(vignettes.max() + 1 - len(array), 0)
        return np.concatenate([array, np.full((more, *array.shape[1:]), -1)])

    options = (replace(o, sets=padded(o.sets), profiles=padded(o.profiles)) for o in layout.options)
    return replace(layout, vignettes=vignettes, options=tuple(options))


def _with_item_factors(
    layout: Layout, drawn: Sequence[FactorColumn], params: Mapping[int, Params]
) -> Layout:
    """Return `layout` with the factors that were `drawn`, as each vignette's `params` have them."""
    each = [params.get(number, {}) for number in range(max(params) + 1)]
    factors = {factor.name: factor for factor in layout.factors}
    for one in drawn:
        factor = factor_of(one.name, (levels.get(one.name) for levels in each), one.levels)
        factor = replace(factor, kind=one.kind, within=one.within)
        factors[one.name] = factor.take(layout.vignettes)
    return replace(layout, factors=tuple(factors.values()))


def renumbered(indices: Ints, numbers: Sequence[int]) -> Ints:
    """Return judgements with each value's index replaced by its entry in `numbers`."""
    return np.where(indices < 0, indices, np.array([*numbers, 0])[np.maximum(indices, -1)])


def _joined(parts: Sequence[Coded]) -> Coded:
    """Return the codes for the places of a prompt as one. Its judgements have its own rows."""
    values: dict[Value, int] = {}
    places = [[values.setdefault(v, len(values)) for v in part.judged.values] for part in parts]
    pairs = list(zip(parts, places, strict=True))

    def person(number: int) -> Ints:
        return np.concatenate(
            [
                renumbered(part.people[number], own)
                if number < len(part.people)
                else np.full(len(part.rows), UNCODED)
                for part, own in pairs
            ]
        )

    machine = np.concatenate([renumbered(part.machine, own) for part, own in pairs])
    human = np.concatenate([renumbered(part.human, own) for part, own in pairs])
    rows, states, chances = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("rows", "states", "chances")
    )
    fullest = max((part.judged for part in parts), key=lambda judged: len(judged.code.values))
    judged = Judgements(
        code=merged_codes([fullest.code])[0],
        values=tuple(values),
        asked=np.ones(len(rows), dtype=bool),
        probabilities=chances,
        by_coder={coder: machine for part in parts for coder in part.judged.by_coder},
        final=np.where(human == UNCODED, machine, human),
        decided_by=(),
        targeted=np.zeros(len(rows), dtype=bool),
        human=human,
        machine=machine,
    )
    return replace(
        parts[0],
        judged=judged,
        rows=rows,
        states=states,
        machine=machine,
        human=human,
        people=tuple(map(person, range(max(len(part.people) for part in parts)))),
        chances=chances,
        positions=None,
    )
