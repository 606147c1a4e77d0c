"""Each scale's score as an outcome.

A respondent is one model, epoch and level of each factor that does not describe the items. Its
answers keep a row each, so each is corrected, or bounded, like any other answer. The layout makes
them one unit, and the estimators average a unit's rows as they do copies. That mean is the score.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from itertools import count as numbers_from

import numpy as np
import pandas as pd
from msgspec.structs import replace
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from panoptes.analysis.dataset import UNCODED, Dataset
from panoptes.analysis.frame import AnswerState, Coded, Frame, Items, frame_of
from panoptes.analysis.groups import Bools, Ints, combine, firsts, is_constant, kinds_of
from panoptes.analysis.layout import RESPONSE, SPEAKER, VIGNETTE, FactorColumn, Layout
from panoptes.analysis.scales.items import Itemised, itemised, renumbered, with_vignettes
from panoptes.core.codebook import Code
from panoptes.core.records import Answer
from panoptes.dataset.scales import Questionnaire, item_of, scored_code


def outcome_frame(data: Dataset) -> Frame:
    """Return the frame that findings are about. With scales, each code is split among them."""
    return scored_frame(frame_of(data), data.snapshot.questionnaire)


def scored_frame(frame: Frame, questionnaire: Questionnaire) -> Frame:
    """Return `frame` with its scores in place of its items, if it has any."""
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
    """Return the layout of a plan's answers, with a cell for each respondent's condition."""
    if not questionnaire.spec:
        return layout
    found = (item_of(questionnaire.spec, answer.record.params) for answer in answers)
    items = pd.factorize(np.fromiter(found, object))[0]
    # A prompt that holds every item is one respondent's already.
    return without_items(layout, questionnaire.describing, items) if items.max() >= 0 else layout


def with_fixed_items(layout: Layout, describing: Collection[str]) -> Layout:
    """Return a layout in which nothing that describes a questionnaire's items is a sample."""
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
    layout: Layout, describing: Collection[str], items: Ints, prompts: Ints | None = None
) -> Layout:
    """Return a layout in which vignettes that differ only in their item are one.

    Args:
        layout: With a row for each answer.
        describing: The factors that describe the items.
        items: The item of each row, or -1. Rows with none stay as they are.
        prompts: For a row that is one of several items in a prompt, that prompt; else -1.
    """
    layout, has_item = with_fixed_items(layout, describing), items >= 0
    masked = [
        replace(one, codes=np.where(has_item, -1, one.codes)).trimmed()
        if one.name in describing
        else one
        for one in layout.factors
    ]
    factors = [one for one in masked if len(one.levels) > 1]
    names = {one.name for one in factors}
    others = [one.codes for one in factors if one.name not in ("turn", SPEAKER)]
    conditions = combine([has_item * 1 if prompts is None else prompts, *others])
    vignettes = np.where(has_item, layout.vignettes.max() + 1 + conditions, layout.vignettes)

    def regrouped(sample: FactorColumn) -> FactorColumn:
        """A sample of vignettes becomes one of conditions, unless it was one of the items."""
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
        factors=tuple(one if one.within in names else replace(one, within=None) for one in factors),
        samples=tuple(one for one in map(regrouped, layout.samples) if (one.codes >= 0).any()),
        cluster=cluster,
    )


class _Scorer:
    """Lays out the respondents of a frame of items, and splits its codes among the scales."""

    def __init__(self, items: Itemised, questionnaire: Questionnaire) -> None:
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
        merged = without_items(layout, questionnaire.describing, numbered, items.prompts)
        epochs = self._epochs(combine([merged.model.codes, merged.vignettes]))
        self._respondents = combine([merged.cells, epochs])
        self.layout = self._by_respondent(merged, epochs)

    def _epochs(self, conditions: Ints) -> Ints:
        """Return each row's epoch. A failed call gets one in which its item has no answer."""
        records = [answer.record for answer in self._items.frame.answers]
        epochs = np.array([record.epoch for record in records])
        is_blank = np.array([not record.response_id for record in records])
        cells = combine([self._by_item.model.codes, self._by_item.vignettes])
        seen, taken = defaultdict(set), defaultdict(set)
        for row in np.flatnonzero(np.isin(conditions, conditions[is_blank]) & ~is_blank):
            seen[conditions[row]].add(epochs[row])
            taken[cells[row]].add(epochs[row])
        free: dict[int, Iterator[int]] = {}
        given: dict[
            tuple[int, int], int
        ] = {}  # so that the turns of one conversation stay together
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
        """Return `layout` with each respondent as one unit, which one version served."""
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
        """Yield a code's score on each scale, and then the code itself where there is no item."""
        if coded.code.order:  # a choice among drawn options has an analysis of its own
            yield coded
            return
        turned = self._reversed_rows(coded.code)
        keyed = _keyed(coded, turned[coded.rows]) if coded.code.reverse else coded
        for number, scale in enumerate(self._scales):
            own = keyed.take(self._scale[coded.rows] == number)
            if (own.final != UNCODED).any():
                yield self._completed(own, scale, turned)
        if ((others := coded.take(~self._has_item[coded.rows])).final != UNCODED).any():
            yield others

    def _reversed_rows(self, code: Code) -> Bools:
        params = self._items.params
        reversed_ones = [number for number, levels in params.items() if code.is_reversed(levels)]
        return np.isin(self._by_item.vignettes, reversed_ones)

    def _completed(self, coded: Coded, scale: str, turned: Bools) -> Coded:
        """Return a scale's code, with an unknown answer for each item that a respondent lacks."""
        names, size = self._scales[scale], len(coded.rows)
        respondents = combine([self._respondents[coded.rows]])
        columns, first = self._column[coded.rows], firsts(respondents)
        is_lacking = np.ones((len(first), len(names)), dtype=bool)
        is_lacking[respondents, columns] = False
        who, which = np.nonzero(is_lacking)
        whole = coded.take(np.concatenate([np.arange(size), first[who]]))
        is_added = np.arange(len(whole.rows)) >= size

        def unknown(indices: Ints) -> Ints:
            return np.where(is_added, UNCODED, indices)

        items = Items(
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
        """Number the rows by their call, or by their row in an imported table.

        A failed call has no such row, and goes with its respondent's other answers.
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


def _keyed(coded: Coded, is_reversed: Bools) -> Coded:
    """Return a code in which each answer to a reversed item counts as min + max - answer."""
    ends = sum(coded.judged.scale.bounds)
    values = {value: index for index, value in enumerate(coded.judged.values)}
    given = np.array(coded.judged.values).tolist()
    mirrored = [values.setdefault(round(ends - value, 12), len(values)) for value in given]

    def keyed(indices: Ints) -> Ints:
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
