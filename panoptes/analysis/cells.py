"""Scores summed up by cell: one model's answers to one turn of one vignette.

Every estimate is a weighted sum of cell means, so nothing after this looks at single responses.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from panoptes.analysis.correction import Scores, known_scores
from panoptes.analysis.groups import TINY, Bools, Floats, Ints, combine, count, firsts, summing
from panoptes.analysis.layout import POOLED, Layout


class Outcomes(Struct, frozen=True, kw_only=True):
    """What each column of a `CellMeans` measures: its outcome, source of codes, model and range."""

    source: np.ndarray
    model: np.ndarray
    outcome: np.ndarray
    code: np.ndarray
    mirrored: Bools
    repeat: Bools  # it is 1 minus the column before it
    rank: Ints  # the place of its scores among all, to sort the results by
    owner: Ints  # the place of its scores in the last axis of `CellMeans.checks`
    lowest: Floats
    highest: Floats
    binary: Bools  # plain zeros and ones
    unbounded: Bools  # an unknown answer could be any number
    step: Floats  # the size of one event: the least by which two answers differ
    unseen: Floats  # as in `Checks`; 0 where no sample corrects the scores

    @property
    def labels(self) -> dict[str, np.ndarray]:
        """Return the arrays that identify each row of results, such as its model, by name."""
        names = "source", "model", "outcome", "code", "mirrored", "repeat", "rank"
        return {name: getattr(self, name) for name in names}


class Deviations(Struct, frozen=True):
    """How far each epoch lies from its cell's mean, scaled for estimating that mean's variance.

    A cell's squared deviations sum to the variance of its mean. The turns of a conversation are
    correlated, so they are kept by conversation. Where conversations have one turn, a cell has a
    single row.
    """

    cells: Ints
    conversations: Ints | None
    values: Floats


class CellMeans(Struct, frozen=True, kw_only=True, dict=True):
    """The mean and spread of some scores in each cell.

    The arrays have a row for each cell, and from `means` on a column for each outcome.
    """

    outcomes: Outcomes
    layout: Layout
    weights: Floats
    answers: Ints
    counts: Ints  # of independent answers, among which copies count once
    sizes: Floats  # as many independent answers of equal weight would tell as much
    means: Floats
    squares: Floats  # the mean of the squared scores
    deviations: Deviations
    # Where people checked a sample, the means of `Checks.misses` and of `Checks.design`. The
    # latter has a last axis with an entry for each set of scores.
    misses: Floats | None = None
    checks: Floats | None = None
    # The cells of all planned answers, with the unknown ones at their lowest and at their highest.
    filled: "tuple[CellMeans, CellMeans] | None" = None

    @property
    def planned(self) -> "CellMeans":
        """Return the cells of every planned answer, whether its code is known or not."""
        return self.filled[0] if self.filled else self

    def where(self, keep: Bools) -> "CellMeans":
        """Return only the cells where `keep` is true. The imputed cells in `filled` all stay."""
        if keep.all():
            return self
        rows, old = _rows_or_slice(keep), self.deviations
        own = _rows_or_slice(keep[old.cells])
        conversations = None if old.conversations is None else combine([old.conversations[own]])
        arrays = ("weights", "answers", "counts", "sizes", "means", "squares", "misses", "checks")
        return replace(
            self,
            layout=self.layout.take(np.flatnonzero(keep)),
            deviations=Deviations(
                (np.cumsum(keep) - 1)[old.cells[own]], conversations, old.values[own]
            ),
            **{name: a[rows] for name in arrays if (a := getattr(self, name)) is not None},
        )

    def select(self, chosen: Callable[[Layout], Bools]) -> "CellMeans":
        """Return only the cells for which `chosen(layout)` is true, filtering `filled` too."""
        kept = self.where(chosen(self.layout))
        if self.filled is None:
            return kept
        low, high = self.filled
        if (keep := chosen(low.layout)).all():
            return self
        return replace(kept, filled=(low.where(keep), high.where(keep)))

    def without_fallbacks(self) -> "CellMeans":
        """Return the cells without the answers that another model gave in their model's place."""
        if not self.layout.fallbacks:
            return self
        return self.select(lambda layout: (layout.fallbacks or layout.model).codes < 0)

    def with_layout(self, change: Callable[[Layout], Layout]) -> "CellMeans":
        """Return the cells with `change` applied to their layout and to those in `filled`."""
        filled = None
        if self.filled:
            filled = self.filled[0].with_layout(change), self.filled[1].with_layout(change)
        return replace(self, layout=change(self.layout), filled=filled)

    @cached_property
    def by_model(self) -> list["CellMeans"]:
        """Return each model's cells. Models with the same design are joined, as further columns."""
        model = self.layout.model
        alike = defaultdict(list)
        for code in model.present:
            own = self.select(lambda layout: layout.model.codes == code)  # noqa: B023
            names = np.full_like(own.outcomes.model, model.levels[code])
            own = replace(own, outcomes=replace(own.outcomes, model=names))
            alike[_design_key(own), _design_key(own.planned)].append(own)
        return list(map(_side_by_side, alike.values()))

    def conversations(self, shares: Floats) -> Floats:
        """Return the effective number of conversations in means weighted by `shares`.

        `shares` has a row for each cell, and a column for each mean.
        """
        rows, conversations = self.deviations.cells, self.deviations.conversations
        assert conversations is not None
        own = summing(conversations, 1 / self.counts[rows]) @ shares[rows]
        return np.asarray(1 / (own**2).sum(axis=0))


def _rows_or_slice(keep: Bools) -> Ints | slice:
    """Return the rows that `keep` marks, as a slice if they are adjacent, to save a copy."""
    rows = np.flatnonzero(keep)
    is_run = len(rows) and rows[-1] - rows[0] + 1 == len(rows)
    return slice(rows[0], rows[-1] + 1) if is_run else rows


def sorted_results(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table of results sorted by its `rank` column and then model, without that column."""
    order = np.lexsort((pd.factorize(table.model)[0], table["rank"]))
    return table.drop(columns="rank").take(order).reset_index(drop=True)


def _design_key(cells: CellMeans) -> tuple[bytes, ...]:
    """Return a key that is equal for two models' cells if one regression fits both."""
    layout, deviations = cells.layout, cells.deviations
    arrays = [layout.vignettes, layout.turns, cells.weights, cells.answers, cells.sizes]
    arrays += [factor.codes for factor in layout.factors]
    arrays += [combine([one.codes]) for one in (layout.cluster, layout.versions) if one]
    if deviations.conversations is not None:
        arrays += [deviations.cells, deviations.conversations]
    return tuple(array.tobytes() for array in arrays)


def _side_by_side(parts: Sequence[CellMeans], checks: dict[str, Floats] | None = None) -> CellMeans:
    """Return several models' cells, which have one design, as one with all their columns."""
    first = parts[0]
    if len(parts) == 1:
        return first

    def joined(owners: Sequence[Any], *names: str) -> dict[str, Any]:
        """Return the arrays of these `names`, each joined across `owners` along its last axis."""
        present = (name for name in names if getattr(owners[0], name) is not None)
        return {n: np.concatenate([getattr(one, n) for one in owners], axis=-1) for n in present}

    outcomes = joined([part.outcomes for part in parts], *Outcomes.__struct_fields__)
    owners = first.outcomes.owner
    outcomes["owner"] = (owners + np.arange(len(parts))[:, None] * (owners.max() + 1)).ravel()
    checks = checks or joined(parts, "misses", "checks")
    # Where no answer is wholly unknown, the filled cells have the very same checks.
    same = checks if all(p.planned.answers.sum() == p.answers.sum() for p in parts) else None
    fills = zip(*(part.filled for part in parts if part.filled), strict=True)
    return replace(
        first,
        outcomes=Outcomes(**outcomes),
        deviations=replace(first.deviations, **joined([p.deviations for p in parts], "values")),
        filled=tuple(_side_by_side(ends, same) for ends in fills) or None,
        **joined(parts, "means", "squares"),
        **checks,
    )


def summarise_by_cell(layout: Layout, all_scores: Sequence[Scores]) -> Iterator[CellMeans]:
    """Yield a `CellMeans` for each group of `all_scores` that cover the same responses."""
    alike: dict[tuple[object, ...], dict[int, Scores]] = defaultdict(dict)
    for rank, scores in enumerate(all_scores):
        arrays = scores.rows, scores.weights, scores.known
        alike[scores.exact, *(hash(array.tobytes()) for array in arrays)][rank] = scores
    return (_summary(layout, ranked) for ranked in alike.values())


def _summary(layout: Layout, ranked: dict[int, Scores]) -> CellMeans:
    """Return one `CellMeans` with the columns of several `Scores` of the same responses.

    The keys of `ranked` give the order in which their results are later sorted.
    """
    group = list(ranked.values())
    first, outcomes = group[0], _outcomes(ranked)
    if first.exact:
        layout = layout.with_epochs_as_copies()
    is_sample = bool((first.weights != 1).any())
    layout = replace(layout, drawn=layout.drawn or (is_sample and layout.is_balanced))
    readable = _Grouping(layout, outcomes, group, first.known)
    cells = readable.cells(np.hstack([scores.values for scores in group]))
    if all(scores.ends is None for scores in group):
        return cells
    everything = np.ones(len(first.rows), dtype=bool)
    planned = readable if first.known.all() else _Grouping(layout, outcomes, group, everything)
    ends = zip(*(scores.ends or (scores.values, scores.values) for scores in group), strict=True)
    low, high = (planned.cells(np.hstack(end)) for end in ends)
    return replace(cells, filled=(low, high))


class _Grouping:
    """Sums scores of the same responses by cell, after averaging the copies of each answer."""

    def __init__(
        self, layout: Layout, outcomes: Outcomes, group: Sequence[Scores], kept: Bools
    ) -> None:
        """Work out the cell and the weight of each response of `group` that `kept` marks."""
        self._kept = slice(None) if kept.all() else kept
        rows, weights = group[0].rows[kept], group[0].weights[kept]
        everywhere = layout.cells
        splits = [one.codes for one in (layout.cluster, layout.versions) if one]
        split = combine([*splits, everywhere])
        cells = combine([split[rows]])
        places = rows[firsts(cells)]
        answers, totals = np.bincount(cells), np.bincount(cells, weights).astype(float)
        self._average = summing(cells, weights / totals[cells])

        # From here on a row is one independent answer: the mean of its copies, if it has any.
        units = combine([cells, layout.conversations[rows]])
        self._copies = None
        if units.max() + 1 < len(units):
            sums = np.bincount(units, weights).astype(float)
            self._copies = summing(units, weights / sums[units])
            cells, rows, weights = cells[firsts(units)], rows[firsts(units)], sums
        counts, shares = np.bincount(cells), weights / totals[cells]
        # A response pulls its cell's mean toward itself, and HC2 makes up for that.
        self._pulls = np.where(counts[cells] > 1, shares / np.sqrt(np.maximum(1 - shares, TINY)), 0)
        conversations = combine([layout.conversations[rows]])
        self._cells = cells
        self._conversations = conversations if count(conversations) < len(rows) else None

        # A cell that was split by version or cluster has its part of its vignette's weight.
        taken = layout.take(places)
        asked = np.bincount(split)[split[places]]
        parts = asked / np.bincount(everywhere)[everywhere[places]]
        even = totals if layout.cluster else _equal_weights(taken, answers / totals, asked, parts)
        if taken.weights is not None:
            even = _with_study_weights(taken, even, asked / parts)
        self._shared: dict[str, Any] = {
            "outcomes": outcomes,
            "layout": taken,
            "weights": even,
            "answers": answers,
            "counts": counts,
            "sizes": 1 / np.bincount(cells, shares**2),
            **self._checks(group),
        }

    def _checks(self, group: Sequence[Scores]) -> dict[str, Floats]:
        """Return the `misses` and `checks` arrays of a `CellMeans`, by name.

        They are the cell means of the arrays in `Checks`. The result is {} if no scores were
        corrected by a sample that people coded.
        """
        if all(scores.checks is None for scores in group):
            return {}
        size = len(group[0].rows)
        misses = [s.checks.misses if s.checks else np.zeros_like(s.values) for s in group]
        designs = [s.checks.design if s.checks else np.zeros((size, 4)) for s in group]
        return {
            "misses": self._average @ np.hstack(misses)[self._kept],
            "checks": np.stack([self._average @ one[self._kept] for one in designs], axis=-1),
        }

    def cells(self, scores: Floats) -> CellMeans:
        """Return the cell means of `scores`, which has a row for each response, kept or not."""
        values = scores[self._kept]
        means = self._average @ values
        squares = means**2 if len(means) == len(values) else self._average @ values**2
        each = np.arange(len(means))
        if self._conversations is None and not self._pulls.any():
            deviations = Deviations(each, None, np.broadcast_to(0.0, means.shape))
        else:
            values = values if self._copies is None else self._copies @ values
            strays = (values - means[self._cells]) * self._pulls[:, None]
            if self._conversations is None:
                deviations = Deviations(each, None, np.sqrt(summing(self._cells) @ strays**2))
            else:
                deviations = Deviations(self._cells, self._conversations, strays)
        return CellMeans(means=means, squares=squares, deviations=deviations, **self._shared)


def _equal_weights(layout: Layout, chances: Floats, responses: Ints, parts: Floats) -> Floats:
    """Return a weight for each cell, so that vignettes count equally, and models too.

    Where only a sample was coded, a cell also stands for those that the sample missed. Where
    several versions answered a vignette, each cell has its part of the weight.
    """
    weights = parts / (1 - (1 - np.minimum(chances, 1)) ** responses)
    weights /= np.bincount(layout.model.codes, weights)[layout.model.codes]
    scaled: Floats = weights / weights.mean()
    return scaled


def _with_study_weights(layout: Layout, even: Floats, responses: Ints | Floats) -> Floats:
    """Return the cells' `even` weights times the study's own. Each model keeps its total."""
    assert layout.weights is not None
    weights, models = even * layout.weights, combine([layout.model.codes])
    if layout.weighs_answers and not layout.cluster:
        weights = weights * responses
    return np.asarray(weights * (np.bincount(models, even) / np.bincount(models, weights))[models])


def _outcomes(ranked: dict[int, Scores]) -> Outcomes:
    """Return a description of each column of some scores, which are keyed by their sort order."""
    columns = []
    for owner, (rank, scores) in enumerate(ranked.items()):
        scale = scores.scale
        is_share = not scale.numeric and scale.bounds == (0, 1)
        for place, outcome in enumerate(scale.outcomes):
            step = 1.0
            if scale.numeric:
                known = known_scores(scores.values[:, place], scores.respondents)
                step = _event_size(known, scale.bounds)
            columns.append(
                {
                    "source": scores.source,
                    "model": POOLED,
                    "outcome": outcome,
                    "code": scale.code,
                    "mirrored": scale.mirrored,
                    "repeat": scale.mirrored and place > 0,
                    "rank": rank,
                    "owner": owner,
                    "lowest": float(scale.bounds[0]),
                    "highest": float(scale.bounds[1]),
                    "binary": is_share and not scores.checks and scores.respondents is None,
                    "unbounded": scores.unbounded,
                    "step": step,
                    "unseen": scores.checks.unseen[place] if scores.checks else 0.0,
                }
            )
    arrays: dict[str, Any] = {
        name: np.array([one[name] for one in columns], object if isinstance(first, str) else None)
        for name, first in columns[0].items()
    }
    return Outcomes(**arrays)


def _event_size(values: Floats, bounds: tuple[float, float]) -> float:
    """Return the smallest gap between two distinct `values`, such as 1 for a yes-or-no outcome.

    If all are equal, the next could lie anywhere on the scale. The result is then the distance to
    the farther of `bounds`, or NaN if that is infinite.
    """
    gaps = np.diff(np.unique(values))
    gaps = gaps[gaps > TINY * np.abs(values).max()]
    if len(gaps):
        return float(gaps.min())
    reach = max(values[0] - bounds[0], bounds[1] - values[0])
    return float(reach) if np.isfinite(reach) else np.nan
