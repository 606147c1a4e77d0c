"""Whether a model gives the same answer when asked again, or when asked another way."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from panoptes.analysis.dataset import Dataset
from panoptes.analysis.layout import Floats, Ints, Scale, Scores, combine, firsts
from panoptes.analysis.marks import Marks
from panoptes.analysis.means import bounded, group_means
from panoptes.coding.values import written

EPOCH = "epoch"
_SUMMARY = ["code", "model", "varied", "kind", "changed", "low", "high", "pairs"]
_BY_VIGNETTE = ["code", "model", "vignette_id", "turn", "n", "modal", "modal_share", "agreement"]


def by_vignette(data: Dataset) -> pd.DataFrame:
    """For each model and vignette with several coded epochs: how far those agree."""
    rows = [row for marks in data.measured for row in _vignettes(data, marks)]
    return pd.DataFrame(rows, columns=_BY_VIGNETTE)


def _vignettes(data: Dataset, marks: Marks) -> Iterator[tuple[object, ...]]:
    rows = np.flatnonzero(marks.final >= 0)
    cells, values = combine([data.cells[rows]]), marks.final[rows]
    pairs, alike = _pairs(cells, values)
    kinds = combine([cells, values])
    votes = np.bincount(kinds)[kinds]
    order = np.lexsort((values, -votes, cells))
    winners = order[firsts(cells[order])]
    sizes = np.bincount(cells)
    for cell in np.flatnonzero(pairs):
        winner = winners[cell]
        answer = data.answers[rows[winner]]
        place = marks.code.name, answer.name, answer.record.vignette_id, answer.record.turn
        modal = written(marks.values[values[winner]]), votes[winner] / sizes[cell]
        yield *place, sizes[cell], *modal, alike[cell] / pairs[cell]


def sensitivity(data: Dataset) -> pd.DataFrame:
    """How often two responses get different codes when one thing alone differs between them.

    That is a factor, or the epoch, which is the yardstick for the factors.
    """
    factors = data.layout.factors
    varied = [(EPOCH, EPOCH, data.cells, np.arange(len(data.cells)))]
    for factor in factors:
        others = [f.codes for f in factors if f is not factor and f.within != factor.name]
        sets = combine([data.layout.model.codes, *others])
        varied.append((factor.name, data.kinds[factor.name], sets, factor.codes))
    rows = []
    for marks in data.measured:
        for name, kind, sets, levels in varied:
            coded = np.flatnonzero((marks.final >= 0) & (levels >= 0))
            rows += _changes(data, marks, coded, sets, levels, (name, kind))
    return pd.DataFrame(rows, columns=_SUMMARY)


def _changes(
    data: Dataset, marks: Marks, rows: Ints, sets: Ints, varied: Ints, label: tuple[str, str]
) -> list[tuple[object, ...]]:
    """Over the pairs of `rows` that share a set and differ in `varied`."""
    sets, values = combine([sets[rows]]), marks.final[rows]
    parts = combine([sets, varied[rows]])
    pairs, alike = (
        whole - np.bincount(sets[firsts(parts)], within)
        for whole, within in zip(_pairs(sets, values), _pairs(parts, values), strict=True)
    )
    kept = pairs > 0
    if not kept.any():
        return []
    places = rows[firsts(sets)][kept]
    changed = 1 - alike[kept, None] / pairs[kept, None]
    scores = Scores("model", Scale("", ("",), ordinal=True), places, changed, np.ones(len(places)))
    present, models = np.unique(data.layout.model.codes[places], return_inverse=True)
    share, _, low, high = bounded(group_means(scores, models, data.layout.clusters[places]), scores)
    figures = zip(*np.hstack([share, low, high]).T, np.bincount(models, pairs[kept]), strict=True)
    return [
        (marks.code.name, data.layout.model.levels[code], *label, *interval, int(count))
        for code, (*interval, count) in zip(present, figures, strict=True)
    ]


def _pairs(sets: Ints, values: Ints) -> tuple[Floats, Floats]:
    """For each set: its pairs of responses, and those of them that have the same value."""
    sizes = np.bincount(sets)
    kinds = combine([sets, values])
    return sizes * (sizes - 1) / 2, np.bincount(sets, np.bincount(kinds)[kinds] - 1) / 2
