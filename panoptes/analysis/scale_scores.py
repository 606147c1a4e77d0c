"""A questionnaire's scales as outcomes.

Each answer to an item first gets a row, also where one prompt holds a whole questionnaire.

A respondent is one model, epoch and level of each factor that does not describe the items. Its
answers keep a row each, so each is corrected, or bounded, like any other answer. The layout makes
them one unit, and the estimators average a unit's rows as they do copies. That mean is the score.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from itertools import count as numbers_from

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from panoptes.analysis.dataset import UNCODED, Dataset, Judgements
from panoptes.analysis.frame import AnswerState, Coded, Frame, ScaleItems, frame_of
from panoptes.analysis.groups import Bools, Ints, combine, firsts, is_constant, kinds_of
from panoptes.analysis.layout import (
    RESPONSE,
    SPEAKER,
    VIGNETTE,
    FactorColumn,
    Layout,
    factor_of,
    without_lost_tables,
)
from panoptes.core.calls import Params
from panoptes.core.codebook import Code, Value
from panoptes.core.records import Answer
from panoptes.dataset.scales import Questionnaire, item_of, items_in, merged_codes, scored_code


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
    orders = {coded.code.item.order for coded in frame.codes if coded.code.item}
    if not orders:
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
            codes[name] = _merged_places(parts[name]) if coded.code.item else coded
    expanded = replace(
        frame,
        layout=_with_item_factors(taken, drawn, params),
        codes=tuple(codes.values()),
        answers=[frame.answers[row] for row in sources.tolist()],
    )
    return Itemised(expanded, params, prompts)


def with_vignettes(layout: Layout, vignettes: Ints) -> Layout:
    """Return `layout` with new vignette numbers for its rows. Added vignettes show no options."""

    def padded(array: Ints) -> Ints:
        """Return a per-vignette array, extended with -1 to cover the added vignettes."""
        more = max(vignettes.max() + 1 - len(array), 0)
        return np.concatenate([array, np.full((more, *array.shape[1:]), -1)])

    options = (replace(o, sets=padded(o.sets), profiles=padded(o.profiles)) for o in layout.options)
    return replace(layout, vignettes=vignettes, options=tuple(options))


def _with_item_factors(
    layout: Layout, drawn: Sequence[FactorColumn], params: Mapping[int, Params]
) -> Layout:
    """Return `layout` with the `drawn` factors set to the levels in each vignette's `params`."""
    each = [params.get(number, {}) for number in range(max(params) + 1)]
    factors = {factor.name: factor for factor in layout.factors}
    for one in drawn:
        factor = factor_of(one.name, (levels.get(one.name) for levels in each), one.levels)
        factor = replace(factor, kind=one.kind, within=one.within)
        factors[one.name] = factor.take(layout.vignettes)
    return replace(layout, factors=tuple(factors.values()))


def renumbered(indices: Ints, numbers: Sequence[int]) -> Ints:
    """Return value indices mapped through `numbers`. Negative ones, for no value, are kept."""
    return np.where(indices < 0, indices, np.array([*numbers, 0])[np.maximum(indices, -1)])


def _merged_places(parts: Sequence[Coded]) -> Coded:
    """Return one code made of the codes for each place in a prompt: `rating_1`, `rating_2`..."""
    values: dict[Value, int] = {}
    places = [[values.setdefault(v, len(values)) for v in part.judged.values] for part in parts]
    pairs = list(zip(parts, places, strict=True))

    def codes_of_person(number: int) -> Ints:
        """Return the values that one human coder gave, over all the parts."""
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
        people=tuple(map(codes_of_person, range(max(len(part.people) for part in parts)))),
        chances=chances,
        positions=None,
    )


def outcome_frame(data: Dataset) -> Frame:
    """Return the frame that findings are about, in which scale scores replace single items."""
    return scored_frame(frame_of(data), data.snapshot.questionnaire)


def scored_frame(frame: Frame, questionnaire: Questionnaire) -> Frame:
    """Return `frame` with a code for each scale's score in place of its items, if it has any."""
    has_items = questionnaire.spec or any(coded.code.item for coded in frame.codes)
    if not (has_items or questionnaire.withheld):
        return frame
    items = itemised(frame)
    frame = items.frame
    codes = tuple(one for one in frame.codes if one.code.name not in questionnaire.withheld)
    if not (questionnaire.spec and codes):
        return replace(frame, codes=codes, items=frame)
    scorer = _Scorer(items, questionnaire)
    scores = tuple(score for coded in codes for score in scorer.split(coded))
    return replace(frame, layout=scorer.layout, codes=scores, items=frame)


def planned_respondents(
    layout: Layout, questionnaire: Questionnaire, answers: Sequence[Answer]
) -> Layout:
    """Return the layout of planned answers, with all the items of one respondent in one cell."""
    if not questionnaire.spec:
        return layout
    found = (item_of(questionnaire.spec, answer.record.params) for answer in answers)
    items = pd.factorize(np.fromiter(found, object))[0]
    # A prompt that holds every item is one respondent's already.
    return without_items(layout, questionnaire.describing, items) if items.max() >= 0 else layout


def with_fixed_items(layout: Layout, describing: Collection[str]) -> Layout:
    """Return `layout` with the factors `describing` a questionnaire's items fixed, not sampled."""
    cluster = layout.cluster
    return replace(
        layout,
        factors=tuple(
            replace(one, sampled=False) if one.name in describing else one for one in layout.factors
        ),
        samples=tuple(one for one in layout.samples if one.name not in describing),
        cluster=None if cluster and cluster.name in describing else cluster,
    )


def without_items(
    layout: Layout,
    describing: Collection[str],
    items: Ints,
    prompts: Ints | None = None,
    apart: Sequence[Ints] = (),
) -> Layout:
    """Return a layout in which vignettes that differ only in their questionnaire item are one.

    `describing` names the factors that describe the items. `items` has each row's item, or -1 for a
    row to leave as it is. `prompts` has, for a row that is one of several items in a prompt, that
    prompt, and else -1. Rows that differ in any array of `apart` stay different vignettes.
    """
    layout, has_item = with_fixed_items(layout, describing), items >= 0
    masked = [
        replace(one, codes=np.where(has_item, -1, one.codes)).trimmed()
        if one.name in describing
        else one
        for one in layout.factors
    ]
    factors = [one for one in masked if len(one.levels) > 1]
    others = [one.codes for one in factors if one.name not in ("turn", SPEAKER)]
    places = has_item.astype(np.intp) if prompts is None else prompts
    conditions = combine([places, *others, *apart])
    vignettes = np.where(has_item, layout.vignettes.max() + 1 + conditions, layout.vignettes)

    def regrouped(sample: FactorColumn) -> FactorColumn:
        """Return a sample of vignettes as one of conditions, unless it sampled the items."""
        if sample.name != VIGNETTE:
            return sample
        are_items = has_item.any() and is_constant(sample.codes[has_item], within=items[has_item])
        codes = -1 if are_items else sample.codes.max() + 1 + conditions
        return replace(sample, codes=np.where(has_item & (sample.codes >= 0), codes, sample.codes))

    cluster = layout.cluster
    if cluster and cluster.name == VIGNETTE:
        cluster = replace(cluster, codes=vignettes)
    return replace(
        with_vignettes(layout, vignettes),
        factors=without_lost_tables(factors),
        samples=tuple(one for one in map(regrouped, layout.samples) if (one.codes >= 0).any()),
        cluster=cluster,
    )


class _Scorer:
    """Turns a questionnaire's item-by-item codes into a code for each scale, by respondent."""

    def __init__(self, items: Itemised, questionnaire: Questionnaire) -> None:
        """Find each row's scale, item and respondent, and lay out one unit for each respondent."""
        assert questionnaire.spec
        self._items, self._scales = items, questionnaire.scales
        layout = self._by_item = items.frame.layout
        places = {
            (scale, item): (number, column)
            for number, (scale, own) in enumerate(self._scales.items())
            for column, item in enumerate(own)
        }
        # For each vignette: its scale, its item's place in that, and whether it has an item.
        found = np.full((max(items.params) + 1, 3), -1)
        for vignette, params in items.params.items():
            if item := item_of(questionnaire.spec, params):
                found[vignette] = *places.get(item, (-1, -1)), 0
        self._scale, self._column, marks = found[layout.vignettes].T
        self._has_item = marks == 0
        numbered = np.where(self._has_item, combine([self._scale, self._column]), -1)
        apart = [self._levels_outside_layout(questionnaire.describing)]
        merged = without_items(layout, questionnaire.describing, numbered, items.prompts, apart)
        epochs = self._respondent_epochs(combine([merged.model.codes, merged.vignettes]))
        self._respondents = combine([merged.cells, epochs])
        self.layout = self._by_respondent(merged, epochs)

    def _levels_outside_layout(self, describing: Collection[str]) -> Ints:
        """Return a number for each row's levels that are no factor's, such as a survey weight."""
        known = {*describing, *(factor.name for factor in self._by_item.factors)}
        numbers, seen = np.zeros(max(self._items.params) + 1, np.intp), dict[object, int]()
        for vignette, params in self._items.params.items():
            others = frozenset(level for level in params.items() if level[0] not in known)
            numbers[vignette] = seen.setdefault(others, len(seen))
        return numbers[self._by_item.vignettes]

    def _respondent_epochs(self, conditions: Ints) -> Ints:
        """Return each row's epoch, which with its condition tells which respondent it belongs to.

        A failed call gets an epoch in which its item has no answer.
        """
        records = [answer.record for answer in self._items.frame.answers]
        epochs = np.array([record.epoch for record in records])
        is_blank = np.array([not record.response_id for record in records])
        cells = combine([self._by_item.model.codes, self._by_item.vignettes])
        seen, taken = defaultdict(set), defaultdict(set)
        for row in np.flatnonzero(np.isin(conditions, conditions[is_blank]) & ~is_blank):
            seen[conditions[row]].add(epochs[row])
            taken[cells[row]].add(epochs[row])
        free: dict[int, Iterator[int]] = {}
        # Keyed by the failed call's epoch, so that the turns of one conversation stay together.
        given: dict[tuple[int, int], int] = {}
        unused = int(epochs.max()) + 1
        for row in np.flatnonzero(is_blank):
            cell = cells[row]
            if cell not in free:
                free[cell] = chain(
                    sorted(seen[conditions[row]] - taken[cell]), numbers_from(unused)
                )
            if (key := (cell, epochs[row])) not in given:
                given[key] = next(free[cell])
            epochs[row] = given[key]
        return epochs

    def _by_respondent(self, layout: Layout, epochs: Ints) -> Layout:
        """Return `layout` with each respondent as one independent unit, with one model version."""
        has_item, calls = self._has_item, combine([layout.conversations])
        sittings = calls.max() + 1 + combine([layout.model.codes, layout.vignettes, epochs])
        # Respondents who share a call, as copies at temperature 0 do, are not independent.
        size = sittings.max() + 1
        links = coo_array((has_item[has_item], (calls[has_item], sittings[has_item])), (size, size))
        units = combine([connected_components(links, directed=False)[1][calls].astype(np.intp)])
        cluster = layout.cluster
        if cluster and cluster.name == RESPONSE:
            cluster = replace(cluster, codes=units)
        layout = replace(layout, conversations=units, cluster=cluster)
        if not layout.versions:
            return layout
        # A respondent whom two versions served is compared only with others of the same two.
        respondents = combine([self._respondents, np.where(has_item, -1, calls)])
        pairs = firsts(combine([respondents, layout.versions.codes]))
        mixes = kinds_of(respondents[pairs], layout.versions.codes[pairs])[respondents]
        names = tuple(layout.versions.levels[code] for code in layout.versions.codes[firsts(mixes)])
        versions, fallbacks = replace(layout.versions, levels=names, codes=mixes), None
        if layout.fallbacks:
            fell_back = np.bincount(respondents, layout.fallbacks.codes >= 0)[respondents] > 0
            fallbacks = replace(versions, codes=np.where(fell_back, mixes, -1))
        return replace(layout, versions=versions, fallbacks=fallbacks)

    def split(self, coded: Coded) -> Iterator[Coded]:
        """Yield a `Coded` for each scale of a code, then one for its answers that have no item."""
        if coded.code.order:  # a choice among drawn options has an analysis of its own
            yield coded
            return
        turned = self._reversed_rows(coded.code)
        keyed = _reverse_keyed(coded, turned[coded.rows]) if coded.code.reverse else coded
        for number, scale in enumerate(self._scales):
            own = keyed.take(self._scale[coded.rows] == number)
            if (own.final != UNCODED).any():
                yield self._scale_code(own, scale, turned)
        others = coded.take(~self._has_item[coded.rows])
        if (others.final != UNCODED).any():
            yield others

    def _reversed_rows(self, code: Code) -> Bools:
        """Return whether each row's item is reverse-keyed for `code`."""
        params = self._items.params
        reversed_ones = [number for number, levels in params.items() if code.is_reversed(levels)]
        return np.isin(self._by_item.vignettes, reversed_ones)

    def _scale_code(self, coded: Coded, scale: str, turned: Bools) -> Coded:
        """Return one scale's code, with an unknown answer for each item that a respondent lacks."""
        names, size = self._scales[scale], len(coded.rows)
        respondents = combine([self._respondents[coded.rows]])
        columns, first = self._column[coded.rows], firsts(respondents)
        is_lacking = np.ones((len(first), len(names)), dtype=bool)
        is_lacking[respondents, columns] = False
        who, which = np.nonzero(is_lacking)
        whole = coded.take(np.concatenate([np.arange(size), first[who]]))
        is_added = np.arange(len(whole.rows)) >= size

        def unknown(indices: Ints) -> Ints:
            """Return `indices` with the added rows marked as uncoded."""
            return np.where(is_added, UNCODED, indices)

        items = ScaleItems(
            names=names,
            columns=np.concatenate([columns, which]),
            respondents=np.concatenate([respondents, who]),
            reversed=turned[whole.rows] & ~is_added,
            together=is_constant(self._sittings(coded.rows), within=respondents),
        )
        return replace(
            whole,
            judged=replace(coded.judged, code=scored_code(coded.code, scale)),
            states=np.where(is_added, AnswerState.FAILED, whole.states),
            machine=unknown(whole.machine),
            human=unknown(whole.human),
            people=tuple(map(unknown, whole.people)),
            chances=np.where(is_added, 0, whole.chances),
            items=items,
        )

    def _sittings(self, rows: Ints) -> Ints:
        """Return a number for each row, shared by the answers from one call or one imported row.

        A failed call takes the number of its respondent's other answers.
        """
        records = [self._items.frame.answers[row].record for row in rows.tolist()]
        calls = self._by_item.conversations[rows].tolist()
        keys = (
            f"{record.run_id} {record.extra['row']}" if "row" in record.extra else call
            for record, call in zip(records, calls, strict=True)
        )
        sittings = pd.Series(pd.factorize(np.fromiter(keys, object))[0])
        known = sittings.where(np.array([bool(record.response_id) for record in records]))
        theirs = known.groupby(self._respondents[rows]).transform("first")
        return np.asarray(known.fillna(theirs).fillna(-1), dtype=np.intp)


def _reverse_keyed(coded: Coded, is_reversed: Bools) -> Coded:
    """Return a code in which each answer to a reversed item counts as min + max - answer."""
    ends = sum(coded.judged.scale.bounds)
    values = {value: index for index, value in enumerate(coded.judged.values)}
    given = np.array(coded.judged.values).tolist()
    mirrored = [values.setdefault(round(ends - value, 12), len(values)) for value in given]

    def keyed(indices: Ints) -> Ints:
        """Return value indices with those of reversed items mirrored."""
        return np.where(is_reversed, renumbered(indices, mirrored), indices)

    if positions := coded.positions:
        places = np.where(is_reversed[:, None], positions.places[:, ::-1], positions.places)
        positions = replace(positions, places=places)
    return replace(
        coded,
        judged=replace(coded.judged, values=tuple(values)),
        machine=keyed(coded.machine),
        human=keyed(coded.human),
        people=tuple(map(keyed, coded.people)),
        positions=positions,
    )
