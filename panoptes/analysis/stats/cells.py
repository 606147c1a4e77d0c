"""Scores summed up by cell: one model's answers to one turn of one vignette.

Every estimate is a weighted sum of cell means, so nothing after this looks at single responses.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from panoptes.analysis.data.codes import Scores
from panoptes.analysis.data.groups import Bools, Floats, Ints, combine, count, firsts, summing
from panoptes.analysis.data.layout import POOLED, Layout
from panoptes.analysis.stats.correction import Corrected

TINY = 1e-9
_LABELS = ["source", "outcome", "code", "mirrored", "repeat", "rank"]


class Outcomes(Struct, frozen=True, kw_only=True):
    """What the columns of some scores are. Each field has an entry for each column."""

    labels: pd.DataFrame  # `rank` is the place of their scores among all, to sort the results by
    lowest: Floats
    highest: Floats
    binary: Bools  # plain zeros and ones
    step: Floats  # the size of one event: the least by which two answers differ
    unseen: Floats  # as in `Corrected`; 0 for other sources


class Deviations(Struct, frozen=True):
    """How epochs stray from their cell's mean: the squares of `values` sum to its variance.

    The turns of a conversation stray together. Where there is only one, a cell has a single row.
    """

    cells: Ints
    conversations: Ints | None
    values: Floats


class Cells(Struct, frozen=True, kw_only=True):
    """The arrays have a row for each cell, and from `means` on a column for each outcome."""

    outcomes: Outcomes
    layout: Layout
    weights: Floats
    counts: Ints
    sizes: Floats  # as many responses of equal weight would tell as much
    means: Floats
    squares: Floats  # the mean of the squared scores
    checked: Floats  # the share that people checked; 1 unless the scores are corrected
    misses: Floats  # the mean square of the automatic coder's misses
    deviations: Deviations

    def where(self, keep: Bools) -> "Cells":
        if keep.all():
            return self
        rows, old = np.flatnonzero(keep), self.deviations
        own = keep[old.cells]
        conversations = None if old.conversations is None else combine([old.conversations[own]])
        arrays = ("weights", "counts", "sizes", "means", "squares", "checked", "misses")
        return replace(
            self,
            layout=self.layout.take(rows),
            deviations=Deviations(
                (np.cumsum(keep) - 1)[old.cells[own]], conversations, old.values[own]
            ),
            **{name: getattr(self, name)[rows] for name in arrays},
        )

    def by_model(self) -> Iterator[tuple[str, "Cells"]]:
        """All the cells, then each model's."""
        model = self.layout.model
        yield POOLED, self
        yield from ((model.levels[code], self.where(model.codes == code)) for code in model.present)


def summarise(layout: Layout, all_scores: Sequence[Scores]) -> Iterator[Cells]:
    """Scores of the same responses share one `Cells`, and so the work on its design."""
    alike: dict[int, dict[int, Scores]] = defaultdict(dict)
    for rank, scores in enumerate(all_scores):
        alike[hash((scores.rows.tobytes(), scores.weights.tobytes()))][rank] = scores
    everywhere = layout.cells
    if layout.cluster:
        everywhere = combine([layout.cluster.codes, everywhere])
    return (_cells(layout, everywhere, ranked) for ranked in alike.values())


def _cells(layout: Layout, everywhere: Ints, ranked: dict[int, Scores]) -> Cells:
    first = next(iter(ranked.values()))
    cells = combine([everywhere[first.rows]])
    places = first.rows[firsts(cells)]
    counts, totals = np.bincount(cells), np.bincount(cells, first.weights).astype(float)
    shares = first.weights / totals[cells]
    average = summing(cells, shares)
    values = np.hstack([scores.values for scores in ranked.values()])
    means = average @ values

    # A response pulls its cell's mean toward itself, and HC2 makes up for that.
    pulls = np.where(counts[cells] > 1, shares / np.sqrt(np.maximum(1 - shares, TINY)), 0)
    strays = (values - means[cells]) * pulls[:, None]
    conversations = layout.conversations[first.rows]
    if count(conversations) < len(conversations):
        deviations = Deviations(cells, combine([conversations]), strays)
    else:
        deviations = Deviations(np.arange(len(counts)), None, np.sqrt(summing(cells) @ strays**2))

    checked, misses = np.ones_like(means), np.zeros_like(means)
    outcomes = _outcomes(ranked)
    for rank, scores in ranked.items():
        if isinstance(scores, Corrected):
            own = outcomes.labels["rank"].to_numpy() == rank
            checked[:, own] = (np.bincount(cells, scores.checked) / counts)[:, None]
            misses[:, own] = average @ scores.misses**2

    taken = layout.take(places)
    asked = np.bincount(everywhere)[everywhere[places]]
    return Cells(
        outcomes=outcomes,
        layout=taken,
        weights=totals if layout.cluster else _equal_weights(taken, counts / totals, asked),
        counts=counts,
        sizes=1 / np.bincount(cells, shares**2),
        means=means,
        squares=average @ values**2,
        checked=checked,
        misses=misses,
        deviations=deviations,
    )


def _equal_weights(layout: Layout, chances: Floats, responses: Ints) -> Floats:
    """Vignettes count equally, and so do models, however many answers each has.

    Where only a sample was coded, a cell also stands for those that the sample missed.
    """
    weights = 1 / (1 - (1 - np.minimum(chances, 1)) ** responses)
    weights /= np.bincount(layout.model.codes, weights)[layout.model.codes]
    scaled: Floats = weights / weights.mean()
    return scaled


def _outcomes(ranked: dict[int, Scores]) -> Outcomes:
    labels, figures = [], []
    for rank, scores in ranked.items():
        scale, is_corrected = scores.scale, isinstance(scores, Corrected)
        for column, outcome in enumerate(scale.outcomes):
            repeat = scale.mirrored and column > 0
            labels.append((scores.source, outcome, scale.code, scale.mirrored, repeat, rank))
            step = _step(scores.values[:, column], scale.bounds) if scale.numeric else 1
            unseen = scores.unseen[column] if isinstance(scores, Corrected) else 0
            figures.append((*scale.bounds, not (scale.numeric or is_corrected), step, unseen))
    lowest, highest, binary, steps, unseens = np.array(figures, dtype=float).T
    return Outcomes(
        labels=pd.DataFrame(labels, columns=_LABELS),
        lowest=lowest,
        highest=highest,
        binary=binary > 0,
        step=steps,
        unseen=unseens,
    )


def _step(values: Floats, bounds: tuple[float, float]) -> float:
    """If all answers agree, the next could lie anywhere on the scale: NaN if that has no end."""
    gaps = np.diff(np.unique(values))
    gaps = gaps[gaps > TINY * np.abs(values).max()]
    if len(gaps):
        return float(gaps.min())
    reach = max(values[0] - bounds[0], bounds[1] - values[0])
    return float(reach) if np.isfinite(reach) else np.nan
