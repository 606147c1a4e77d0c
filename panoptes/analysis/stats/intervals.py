"""From a contrast to its intervals and tests, for these prompts and for prompts like these."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace
from scipy.special import fdtrc, stdtr, stdtrit

from panoptes.analysis.data.groups import Bools, Floats, Ints, summing
from panoptes.analysis.data.layout import RESPONSE, VIGNETTE, Layout
from panoptes.analysis.stats.cells import TINY, Cells
from panoptes.analysis.stats.regression import Regression
from panoptes.analysis.stats.variance import (
    FEW_EVENTS,
    BetweenEpochs,
    Estimator,
    Variance,
    between_clusters,
)

CONFIDENCE = 0.95
FEW_MISSES = 3
_MIN_DF = 3  # with fewer, the spread between vignettes says too little about other prompts

Scope = Literal["grid", "population"]


class Interval(Struct, frozen=True):
    """Each array has a row for each contrast, and a column for each outcome."""

    se: Floats
    low: Floats
    high: Floats
    df: Floats
    p: Floats
    added: Floats  # the variance that stands for events and coding errors too rare to be seen
    rare: Bools

    def where(self, keep: Bools, other: "Interval") -> "Interval":
        pairs = zip(astuple(self), astuple(other), strict=True)
        return Interval(*(np.where(keep, ours, theirs) for ours, theirs in pairs))

    def blank(self) -> "Interval":
        nan = np.full_like(self.se, np.nan)
        return Interval(nan, nan, nan, nan, nan, np.zeros_like(nan), np.zeros_like(self.rare))


class Estimates(Struct, frozen=True):
    value: Floats
    headline: Interval
    other: Interval  # for the other scope
    population: Bools  # for each contrast, whether that is the headline's scope
    unchecked: Bools  # people checked nothing on one side, so the coder's bias there is unknown


class JointTest(Struct, frozen=True):
    """An F test for each outcome that some contrasts are all 0."""

    f: Floats
    df1: int
    df2: Floats
    p: Floats


class _Side(Struct, frozen=True):
    """The cells that a contrast adds, or those that it takes away."""

    total: Floats  # of their coefficients, with its sign; 0 for a side too slight to matter
    shares: Floats  # a column for each contrast
    size: Floats  # as many responses of equal weight would tell as much
    mean: Floats


def headline_scope(layout: Layout) -> Scope:
    if layout.cluster:
        return "grid" if layout.cluster.name == RESPONSE else "population"
    return "population" if layout.samples else "grid"


def critical(df: Floats | float) -> Floats:
    """How many standard errors an interval reaches to either side."""
    distinct, places = np.unique(df, return_inverse=True)  # the quantile is slow, and df repeat
    return np.asarray(stdtrit(distinct, (1 + CONFIDENCE) / 2)[places]).reshape(np.shape(df))


class Fit:
    """A regression on some cells, ready for any contrast.

    `clusters` are the units of the population where the layout names no sample.
    """

    def __init__(self, cells: Cells, regression: Regression, clusters: Ints) -> None:
        self.cells, self.regression = cells, regression
        layout, residuals = cells.layout, regression.residuals(cells.means)
        self._grid = None if layout.cluster else BetweenEpochs(regression, cells, residuals)
        self._sampled = np.zeros(len(clusters), dtype=bool)
        for sample in layout.samples:
            self._sampled |= sample.codes >= 0
        ways = [sample.clusters(layout.vignettes) for sample in layout.samples]
        self.ways = ways or [clusters]
        self._population = between_clusters(regression, self.ways, residuals)

    def estimate(self, vectors: Floats) -> Estimates:
        """`vectors` must be estimable."""
        directions = self.regression.directions(vectors)
        influence = self.regression.influence(directions)
        value = np.round(influence.T @ self.cells.means, 12) + 0.0  # rounding error is no effect
        sides = list(self._sides(influence))
        unseen = sum(self._unseen_misses(side) for side in sides)

        def interval(estimator: Estimator) -> Interval:
            return self._interval(value, estimator.variance(directions), sides, np.asarray(unseen))

        population, unchecked = interval(self._population), np.isnan(unseen)
        if self._grid is None:
            leads = np.full(len(vectors), headline_scope(self.cells.layout) == "population")
            return Estimates(value, population, population.blank(), leads, unchecked)
        grid, leads = interval(self._grid), self._is_sampled(influence)
        enough = leads[:, None] | (population.df >= _MIN_DF)
        population = _at_least(population, grid).where(enough, grid.blank())
        headline, other = (
            population.where(leads[:, None], grid),
            grid.where(leads[:, None], population),
        )
        return Estimates(value, headline, other, leads, unchecked)

    def test(self, vectors: Floats, found: Estimates) -> JointTest:
        """Test all that is estimable among `vectors`, whose own estimates are `found`."""
        directions = self.regression.span(vectors)
        size = directions.shape[1]
        if size == 1:
            one = found.headline
            return JointTest(stdtrit(one.df[0], one.p[0] / 2) ** 2, 1, one.df[0], one.p[0])
        cells, influence = self.cells, self.regression.influence(directions)
        estimators: list[Estimator] = [self._grid] if self._grid else []
        if self._grid is None or self._is_sampled(influence).any():
            estimators.insert(0, self._population)

        # In these units a covariance matrix is that of one answer, were all answers alike.
        to_units = np.linalg.inv(np.linalg.cholesky((influence.T / cells.sizes) @ influence))
        values = (to_units @ influence.T @ cells.means).T
        own = self.regression.directions(vectors[self.regression.is_estimable(vectors)])
        noise = (self.regression.influence(own) ** 2).T @ (1 / cells.sizes)
        added = (found.headline.added / noise[:, None]).mean(axis=0)
        one_event = cells.outcomes.step**2 * noise.max() / 2

        covariances = [one for e in estimators for one in e.covariances(directions)]
        if any(sample.name == VIGNETTE for sample in cells.layout.samples):
            # A cell of an interaction may hold few of the vignettes, which agree by luck. So the
            # test must also hold with the contrasts' variances pooled.
            matrices, df = covariances[0]
            pooled = np.trace(matrices, axis1=1, axis2=2)[:, None, None] / size * np.eye(size)
            covariances.append((pooled, df))

        tests = []
        for matrices, df in covariances:
            spreads, axes = np.linalg.eigh(np.nan_to_num(to_units @ matrices @ to_units.T))
            spreads = np.maximum(spreads + added[:, None], one_event[:, None])
            df2 = df - size + 1 if df > size - 1 else np.nan
            f = ((values[:, None, :] @ axes)[:, 0] ** 2 / spreads).sum(axis=1) * df2 / (df * size)
            tests.append([f, np.full_like(f, df2), fdtrc(size, df2, f)])
        weakest = np.nan_to_num(np.array(tests)[:, 2], nan=-1).argmax(axis=0)
        f, df2s, p = np.array(tests)[weakest, :, np.arange(len(weakest))].T
        return JointTest(f, size, df2s, np.where(np.isnan(tests[0][2]), np.nan, p))

    def _is_sampled(self, influence: Floats) -> Bools:
        """A contrast within a family that samples nothing speaks of that family's grid."""
        return np.asarray((np.abs(influence[self._sampled]) > TINY).any(axis=0))

    def _sides(self, influence: Floats) -> Iterator[_Side]:
        whole = np.abs(influence).sum(axis=0)
        for sign in (1, -1):
            own = np.maximum(sign * influence, 0)
            matters = own.sum(axis=0) > whole / 4
            shares = np.where(matters, own, 1)
            shares /= shares.sum(axis=0)
            size = 1 / ((shares**2).T @ (1 / self.cells.sizes))
            total = sign * own.sum(axis=0) * matters
            yield _Side(total[:, None], shares, size[:, None], shares.T @ self.cells.means)

    def _unseen_misses(self, side: _Side) -> Floats:
        cells = self.cells
        checked, misses = side.shares.T @ cells.checked, side.shares.T @ cells.misses
        variance = unseen_misses(checked, misses, side.size, cells.outcomes.unseen)
        return np.where(side.total == 0, 0, side.total**2 * variance)

    def _interval(
        self, value: Floats, variance: Variance, sides: Sequence[_Side], unseen: Floats
    ) -> Interval:
        """A t interval. Where events are rare it is Agresti and Caffo's, which adds one success
        and one failure to each side.
        """
        outcomes = self.cells.outcomes
        rare = np.isfinite(variance.outlier) | np.zeros(value.shape, dtype=bool)
        shift, added, kept, precision = np.zeros((4, *value.shape))
        for side, events, size in self._events(variance, sides):
            minority = np.minimum(FEW_EVENTS - 0.5, side.size / 2)
            rare |= (events <= minority * (1 - minority / side.size) + TINY) & (side.total != 0)
            # How lopsided the side is, from 0 at a rate of a half to 1 where nothing varies.
            tilt = np.where(np.isfinite(variance.outlier), 1, 1 - 4 * events / side.size).clip(0, 1)
            squares = 0.5 + tilt * size / (2 * (size + 2))
            added += (side.total * outcomes.step) ** 2 * squares / (size + 2) ** 2
            shift += side.total * (1 - 2 * side.mean) / (size + 2)
            kept += side.total**2 * size / (size + 2) ** 2
            precision += side.total**2 / size

        recentred = rare & outcomes.binary
        centre = np.round(value + np.where(recentred, shift, 0), 12)
        added = np.maximum(np.where(rare, added, 0), unseen)
        se = np.sqrt(variance.value * np.where(recentred, kept / precision, 1) + added)
        se = np.where(se > 0, se, np.nan)
        df = np.where(np.isnan(se), np.nan, variance.df)
        half = critical(df) * se
        low, high = np.minimum(centre - half, value), np.maximum(centre + half, value)
        p = 2 * stdtr(df, -np.minimum(np.abs(centre), np.abs(value)) / se)
        return Interval(se, low, high, df, p, added, rare)

    def _events(
        self, variance: Variance, sides: Sequence[_Side]
    ) -> Iterator[tuple[_Side, Floats, Floats]]:
        """Each side's variation, counted in events, and how many independent answers it has."""
        step = self.cells.outcomes.step
        if variance.clusters is None:
            assert self._grid
            for side in sides:
                noise = (side.shares**2).T @ self._grid.cell_variances
                yield side, noise * side.size * (side.size - 1) / step**2, side.size
            return
        spreads = [np.maximum(s.shares.T @ self.cells.squares - s.mean**2, 0) for s in sides]
        independent = sum(s.total**2 * v / s.size for s, v in zip(sides, spreads, strict=True))
        design_effect = np.maximum(variance.value / np.maximum(independent, TINY**2), 1)
        for side, spread in zip(sides, spreads, strict=True):
            clusters = 1 / ((summing(variance.clusters) @ side.shares) ** 2).sum(axis=0)[:, None]
            # Events come as large as the few that were seen. If none was, one may fill a cluster.
            seen = np.where(np.asarray(variance.outlier) > TINY, variance.outlier, np.inf)
            size = np.where(
                np.isfinite(variance.outlier),
                np.abs(side.total) * step / seen,
                side.size / design_effect,
            )
            yield side, spread * side.size / step**2, np.clip(size, clusters, side.size)


def unseen_misses(checked: Floats, misses: Floats, size: Floats, unseen: Floats) -> Floats:
    """Where people found hardly any errors in a mean of corrected scores, the variance of one more.

    `checked` and `misses` are means over `size` responses. NaN where people checked none.
    """
    checks = np.where(checked * size > 0.25, checked * size, np.nan)
    one_more: Floats = unseen * (1 - checked).clip(0) / checks**2
    return one_more * (misses * size < FEW_MISSES)


def _at_least(population: Interval, grid: Interval) -> Interval:
    """Other prompts cannot be known better than these, though a few items may make it look so."""
    narrower = population.high - population.low < grid.high - grid.low - TINY
    known = np.isfinite(population.se)
    return replace(
        grid.where(narrower, population),
        low=np.where(known, np.fmin(population.low, grid.low), np.nan),
        high=np.where(known, np.fmax(population.high, grid.high), np.nan),
        p=np.where(known, np.fmax(population.p, grid.p), np.nan),
    )
