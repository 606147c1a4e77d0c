"""Confidence intervals and tests, for the study's own prompts or for their population."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace
from scipy.special import beta, fdtrc, stdtr, stdtrit

from panoptes.analysis.cells import CellMeans, Outcomes
from panoptes.analysis.groups import TINY, Bools, Floats, Ints, combine, is_constant
from panoptes.analysis.layout import RESPONSE, VIGNETTE, Layout
from panoptes.analysis.regression import Regression, RegressionPlan, crossed, regressors
from panoptes.analysis.variance import (
    FEW_EVENTS,
    BetweenClusters,
    BetweenEpochs,
    Estimator,
    Filling,
    Variance,
    between_clusters,
    by_sign,
    fillings,
)

CONFIDENCE = 0.95
FEW_MISSES = 3
_STEPS = 4
_MIN_DF = 3  # with fewer, the spread between vignettes says too little about other prompts

Scope = Literal["grid", "population"]


class Interval(Struct, frozen=True):
    """The 95% intervals and tests of some contrasts, by contrast (rows) and outcome."""

    se: Floats
    low: Floats
    high: Floats
    df: Floats
    p: Floats
    added: Floats  # the variance that stands for events and coding errors too rare to be seen
    rare: Bools

    def where(self, keep: Bools, other: "Interval") -> "Interval":
        """Return these intervals where `keep` is true, and the `other` ones elsewhere."""
        pairs = zip(astuple(self), astuple(other), strict=True)
        return Interval(*(np.where(keep, ours, theirs) for ours, theirs in pairs))

    def blank(self) -> "Interval":
        """Return intervals of the same shape that are all unknown."""
        nan = np.full_like(self.se, np.nan)
        return Interval(nan, nan, nan, nan, nan, np.zeros_like(nan), np.zeros_like(self.rare))


class Estimates(Struct, frozen=True):
    """Some contrasts' estimates, with intervals for these prompts and for a population of them.

    `least` and `greatest` are the estimates' bounds, and differ only where some answers are
    unknown.
    """

    least: Floats
    greatest: Floats
    headline: Interval
    other: Interval  # for the other scope
    population: Bools  # for each contrast, whether that is the headline's scope


class JointTest(Struct, frozen=True):
    """An F test for each outcome that some contrasts are all 0."""

    f: Floats
    df1: int
    df2: Floats
    p: Floats


class _Side(Struct, frozen=True):
    """A summary of the cells with positive weight in each contrast, or of those with negative."""

    sign: int
    total: Floats  # of their coefficients, with its sign; 0 for a side too slight to matter
    shares: Floats  # of one cell of each kind; a column for each contrast
    size: Floats  # as many conversations of equal weight would tell as much
    mean: Floats
    square: Floats  # the mean of the squared scores

    def filled(self, filling: Filling | None, kinds: Ints) -> "_Side":
        """Return this side of a contrast once its unknown answers are imputed."""
        if filling is None:
            return self
        shares, end = self.shares[kinds[filling.cells]].T, int(self.sign < 0)
        mean, square = shares @ filling.means[end], shares @ filling.squares[end]
        return replace(self, mean=self.mean + mean, square=self.square + square)


class _ImputedEstimate(Struct, frozen=True):
    """An estimate with its standard error, under one imputation of the unknown answers.

    `centre` is where its interval is centred.
    """

    value: Floats
    centre: Floats
    se: Floats
    df: Floats
    added: Floats
    rare: Bools


def headline_scope(layout: Layout) -> Scope:
    """Return what the main intervals generalise to: "grid" (these prompts) or "population"."""
    if layout.cluster:
        return "grid" if layout.cluster.name == RESPONSE else "population"
    return "population" if layout.samples else "grid"


def critical(df: Floats | float) -> Floats:
    """Return how many standard errors a 95% t interval reaches to either side."""
    distinct, places = np.unique(df, return_inverse=True)  # the quantile is slow, and df repeat
    return np.asarray(stdtrit(distinct, (1 + CONFIDENCE) / 2)[places]).reshape(np.shape(df))


class Fit:
    """A regression fitted to some cell means, from which contrasts are estimated and tested.

    Each array in `ways` gives every cell a cluster, for intervals about a population of prompts.
    """

    def __init__(self, cells: CellMeans, regression: Regression, ways: Sequence[Ints]) -> None:
        """Fit `regression` to `cells`, and prepare the errors between epochs and clusters."""
        self.cells, self.regression = cells, regression
        layout, residuals = cells.layout, regression.residuals(cells.means)
        self._grid = None if layout.cluster else _between_answers(regression, cells, residuals)
        self._sampled = np.zeros(len(regression.repeats), dtype=bool)
        for sample in layout.samples:
            self._sampled[regression.kinds[sample.codes >= 0]] = True
        # Cells of one kind have the same influence, so only their totals matter.
        self._means, self._squares, self._noise = map(
            regression.totals, (cells.means, cells.squares, 1 / cells.sizes)
        )
        if cells.checks is not None and cells.misses is not None:
            checks = cells.checks.reshape(len(cells.checks), -1)
            self._checks = list(map(regression.totals, (checks, cells.misses, 1 / cells.answers)))
        self._population = between_clusters(regression, ways, residuals)

    @cached_property
    def _fillings(self) -> tuple[Filling, Filling]:
        """Return the imputations of unknown answers that minimise and maximise any contrast."""
        assert self.cells.filled
        return fillings(self.cells, *self.cells.filled)

    def estimate(self, vectors: Floats, *, bounded: bool = False) -> Estimates:
        """Return the estimates and intervals of the contrasts in `vectors`, all estimable.

        If they are `bounded`, the cells must be of every planned answer. The unknown ones are then
        filled against each contrast, and for it.
        """
        directions = self.regression.directions(vectors)
        influence = self.regression.influence(directions)
        both: Sequence[Filling | None] = self._fillings if bounded else [None]
        plain, sides = influence.T @ self._means, list(self._sides(influence))
        unseen = np.asarray(sum(self._unseen_misses(side) for side in sides))
        values = [plain]
        if bounded:
            own = influence[self.regression.kinds[self._fillings[0].cells]]
            values = [plain + by_sign(own, own, filling.means) for filling in self._fillings]
        values = [np.round(value, 12) + 0.0 for value in values]  # rounding error is no effect

        def interval(estimator: Estimator) -> Interval:
            """Return the contrasts' intervals, with the variance that `estimator` gives."""
            variances = estimator.variances(directions, both)
            ends = [
                self._with_error(value, variance, sides, filling, unseen)
                for value, variance, filling in zip(values, variances, both, strict=True)
            ]
            return _interval(ends[0], ends[-1])

        population = interval(self._population)
        if self._grid is None:
            leads = np.full(len(vectors), headline_scope(self.cells.layout) == "population")
            return Estimates(values[0], values[-1], population, population.blank(), leads)
        grid, leads = interval(self._grid), self._is_sampled(influence)
        enough = leads[:, None] | (population.df >= _MIN_DF)
        population = _widened_to_grid(population, grid).where(enough, grid.blank())
        headline, other = (
            population.where(leads[:, None], grid),
            grid.where(leads[:, None], population),
        )
        return Estimates(values[0], values[-1], headline, other, leads)

    def test(self, vectors: Floats, found: Estimates) -> JointTest:
        """Return the joint F test that the contrasts in `vectors` are all 0.

        Only what is estimable is tested. `found` has the contrasts' own estimates.
        """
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
        to_units = np.linalg.inv(np.linalg.cholesky((influence.T * self._noise) @ influence))
        values = (to_units @ influence.T @ self._means).T
        own = self.regression.directions(vectors[self.regression.is_estimable(vectors)])
        noise = (self.regression.influence(own) ** 2).T @ self._noise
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
            df2 = df - size + 1 if df > size - 1 + TINY else np.nan
            f = ((values[:, None, :] @ axes)[:, 0] ** 2 / spreads).sum(axis=1) * df2 / (df * size)
            tests.append([f, np.full_like(f, df2), fdtrc(size, df2, f)])
        weakest = np.nan_to_num(np.array(tests)[:, 2], nan=-1).argmax(axis=0)
        f, df2s, p = np.array(tests)[weakest, :, np.arange(len(weakest))].T
        return JointTest(f, size, df2s, np.where(np.isnan(tests[0][2]), np.nan, p))

    def _is_sampled(self, influence: Floats) -> Bools:
        """Return whether each contrast uses cells of a factor that is treated as a random sample.

        A contrast within a family that samples nothing speaks of that family's grid.
        """
        return np.asarray((np.abs(influence[self._sampled]) > TINY).any(axis=0))

    def _sides(self, influence: Floats) -> Iterator[_Side]:
        """Yield a summary of the cells that the contrasts add, and of those that they subtract."""
        repeats, kinds = self.regression.repeats.astype(float), self.regression.kinds
        whole = repeats @ np.abs(influence)
        for sign in (1, -1):
            own = np.maximum(sign * influence, 0)
            matters = repeats @ own > whole / 4
            if matters.any():
                shares = np.where(matters, own, 1)
                shares /= repeats @ shares
                total, size = sign * (repeats @ own) * matters, 1 / (self._noise @ shares**2)
                if self.cells.deviations.conversations is not None:
                    size = np.minimum(size, self.cells.conversations(shares[kinds]))
                means = shares.T @ self._means, shares.T @ self._squares
                yield _Side(sign, total[:, None], shares, size[:, None], *means)

    def _unseen_misses(self, side: _Side) -> Floats | float:
        """Return the variance that one more coding error would add to a side of each contrast."""
        if self.cells.checks is None:
            return 0
        checks, misses, noise = self._checks
        means, answers = (side.shares.T @ checks, side.shares.T @ misses), noise @ side.shares**2
        return side.total**2 * unseen_misses(self.cells.outcomes, *means, 1 / answers[:, None])

    def _with_error(
        self,
        value: Floats,
        variance: Variance,
        sides: Sequence[_Side],
        filling: Filling | None,
        unseen: Floats,
    ) -> _ImputedEstimate:
        """Return the estimates `value` with the standard error and centre of their t interval.

        Where events are rare the interval is Agresti and Caffo's, which adds one success and one
        failure to each side of the contrast.
        """
        outcomes = self.cells.outcomes
        rare = np.isfinite(variance.outlier) | np.zeros(value.shape, dtype=bool)
        shift, added, kept, precision = np.zeros((4, *value.shape))
        for side, events, size in self._events(variance, sides, filling):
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
        return _ImputedEstimate(value, centre, se, df, added, rare)

    def _events(
        self, variance: Variance, sides: Sequence[_Side], filling: Filling | None
    ) -> Iterator[tuple[_Side, Floats, Floats]]:
        """Yield each side of the contrasts, with its effective numbers of events and of answers."""
        step, kinds = self.cells.outcomes.step, self.regression.kinds
        sides = [side.filled(filling, kinds) for side in sides]
        if variance.members is None:
            assert isinstance(self._grid, BetweenEpochs)
            for side in sides:
                [noise] = self._grid.of_sums(side.sign * side.shares, [filling])
                yield side, noise * side.size * (side.size - 1) / step**2, side.size
            return
        spreads = [np.maximum(s.square - s.mean**2, 0) for s in sides]
        independent = sum(s.total**2 * v / s.size for s, v in zip(sides, spreads, strict=True))
        design_effect = np.maximum(variance.value / np.maximum(independent, TINY**2), 1)
        for side, spread in zip(sides, spreads, strict=True):
            clusters = 1 / ((variance.members @ side.shares) ** 2).sum(axis=0)[:, None]
            # Events come as large as the few that were seen. If none was, one may fill a cluster.
            seen = np.where(np.asarray(variance.outlier) > TINY, variance.outlier, np.inf)
            size = np.where(
                np.isfinite(variance.outlier),
                np.abs(side.total) * step / seen,
                side.size / design_effect,
            )
            yield side, spread * side.size / step**2, np.clip(size, clusters, side.size)


def _between_answers(regression: Regression, cells: CellMeans, residuals: Floats) -> Estimator:
    """Return the estimator of the variance that comes from asking the same prompts again.

    It is between epochs or, with one epoch of several turns, between conversations.
    """
    if cells.deviations.conversations is None or cells.counts.max() > 1:
        return BetweenEpochs(regression, cells, residuals)
    return BetweenClusters(regression, combine([cells.layout.conversations]), residuals)


def _interval(least: _ImputedEstimate, greatest: _ImputedEstimate) -> Interval:
    """Return Imbens and Manski's interval around two bounds. If they are equal, it is a t interval.

    The truth can be near only one of two distant bounds, so each needs only a one-sided margin.
    """
    se, df = np.maximum(least.se, greatest.se), np.minimum(least.df, greatest.df)
    gap, reach = (greatest.value - least.value) / se, critical(df)
    if (is_bounded := gap > 0).any():
        reach[is_bounded] = _imbens_manski_critical(
            df[is_bounded], gap[is_bounded], reach[is_bounded]
        )
    low = np.minimum(least.centre - reach * least.se, least.value)
    high = np.maximum(greatest.centre + reach * greatest.se, greatest.value)
    above = np.minimum(least.centre, least.value) / least.se
    below = -np.maximum(greatest.centre, greatest.value) / greatest.se
    t = np.maximum(above, below)
    p = np.minimum(stdtr(df, -t) + stdtr(df, -t - gap), 1)
    return Interval(se, low, high, df, p, least.added, least.rare | greatest.rare)


def _imbens_manski_critical(df: Floats, gap: Floats, most: Floats) -> Floats:
    """Return how many standard errors to add to each end of bounds that lie `gap` apart.

    This is Imbens and Manski's critical value, found by Newton's method from the two-sided `most`.
    """
    reach = most
    for _ in range(_STEPS):
        excess = stdtr(df, -reach) + stdtr(df, -reach - gap) - (1 - CONFIDENCE)
        heights = sum((1 + t**2 / df) ** (-(df + 1) / 2) for t in (reach, reach + gap))
        step = excess / heights * np.sqrt(df) * beta(df / 2, 0.5)
        reach = np.clip(reach + step, most / 4, most)
    return reach


def unseen_misses(outcomes: Outcomes, checks: Floats, misses: Floats, answers: Floats) -> Floats:
    """Return the variance that one more coding error would add to means of corrected scores.

    It is 0 unless people found hardly any errors. `checks` and `misses` are the means of the cells'
    own, with a row for each mean of the scores, which rests on so many `answers`.
    """
    means = checks.reshape(len(answers), 4, -1)[:, :, outcomes.owner]
    sampled, expected, checked, gross = means.transpose(1, 0, 2)
    gross = gross / np.maximum(sampled, TINY)
    # Where the draw happened to hold fewer checks than expected, each of them stands for more.
    one_more = outcomes.unseen * gross * (expected / np.maximum(checked * answers, 1)) ** 2
    return np.asarray(one_more * (misses * answers < FEW_MISSES * gross))


def _widened_to_grid(population: Interval, grid: Interval) -> Interval:
    """Return the `population` intervals, widened to contain the `grid` ones for these prompts.

    Other prompts cannot be known better than these, though a few items may make it look so.
    """
    narrower = population.high - population.low < grid.high - grid.low - TINY
    known = np.isfinite(population.se)
    return replace(
        grid.where(narrower, population),
        low=np.where(known, np.fmin(population.low, grid.low), np.nan),
        high=np.where(known, np.fmax(population.high, grid.high), np.nan),
        p=np.where(known, np.fmax(population.p, grid.p), np.nan),
    )


class Fits:
    """A cache of regressions on some cells, for the answers with known codes or for all planned."""

    def __init__(self, cells: CellMeans) -> None:
        """Keep `cells`, and a version of them with unknown answers halfway along the scale."""
        self.cells = self._planned = cells
        if cells.filled and cells.filled[0].answers.sum() > cells.answers.sum():
            low, high = cells.filled
            self._planned = replace(low, means=(low.means + high.means) / 2, filled=cells.filled)
        self._regressions: dict[tuple[object, ...], Regression] = {}
        self._fits: dict[tuple[object, ...], Fit] = {}

    def regression(self, plan: RegressionPlan, cells: CellMeans | None = None) -> Regression:
        """Return the regression that `plan` gives on `cells`, by default every planned answer's."""
        cells = cells or self._planned
        layout, parts = cells.layout, regressors(cells.layout, plan)
        columns = [layout.model, *parts.compared, *parts.expanded]
        if served := layout.versions if plan.versions else layout.fallbacks:
            columns.append(served)
        if plan.crossed:
            columns.append(crossed(*map(layout.factor, plan.crossed)))
        names = (one and (one.name, one is layout.fallbacks) for one in (*columns, parts.absorbed))
        if (key := (cells is self.cells, *names)) not in self._regressions:
            self._regressions[key] = Regression(cells.weights, columns, parts.absorbed)
        return self._regressions[key]

    def readable(self, plan: RegressionPlan) -> Fit:
        """Return the fit of the answers whose code is known."""
        return self._fit(plan, self.cells)

    def planned(self, plan: RegressionPlan) -> Fit:
        """Return the fit of every planned answer, with the unknown ones halfway along the scale."""
        return self._fit(plan, self._planned)

    def ways(self, plan: RegressionPlan) -> list[Ints]:
        """Return the clusterings for `plan`'s errors, each an array of every cell's cluster."""
        return _clusterings(self.cells.layout, plan)

    def _fit(self, plan: RegressionPlan, cells: CellMeans) -> Fit:
        """Return the fit of `plan` on `cells`, which is made only once."""
        regression = self.regression(plan, cells)
        if (key := (id(regression), plan.clusters)) not in self._fits:
            self._fits[key] = Fit(cells, regression, _clusterings(cells.layout, plan))
        return self._fits[key]


def _clusterings(layout: Layout, plan: RegressionPlan) -> list[Ints]:
    """Return the clusterings for errors about a population, each an array of every cell's cluster.

    An attribute of a table's rows was assigned row by row, so for its effect those rows are the
    clusters, unless larger clusters contain them.
    """
    if layout.samples:
        return [sample.clusters(layout.vignettes) for sample in layout.samples]
    clusters = layout.cluster.codes if layout.cluster else layout.vignettes
    if plan.clusters and is_constant(layout.factor(plan.clusters).codes, within=clusters):
        clusters = layout.factor(plan.clusters).clusters(clusters)
    return [clusters]
