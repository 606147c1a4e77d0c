"""The variance of a regression's contrasts: between epochs, or between clusters.

Both are sandwich estimators with Bell and McCaffrey's small-sample correction, which statsmodels
lacks. Degrees of freedom are Satterthwaite's and, for several contrasts at once, those of the
approximate Hotelling test (Tipton and Pustejovsky). They depend on the design alone.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from msgspec import Struct
from scipy import sparse

from panoptes.analysis.cells import CellMeans
from panoptes.analysis.groups import TINY, Floats, Ints, combine, firsts, kinds_of, summing
from panoptes.analysis.regression import Regression

FEW_EVENTS = 5
_EXACT = 1e-8  # a leverage this near to 1 leaves no residual
# In a joint test, or across an absorbed factor, only the weightiest clusters count as correlated in
# the degrees of freedom. Where more of them matter, t is as good as normal.
_MAX_CORRELATED = 300
_MAX_CORRELATED_TERMS = 1500
_MAX_FLOATS = 2_000_000  # in the arrays of as many contrasts as are worked on at once


class Variance(Struct, frozen=True):
    """The variance of some contrasts, with its degrees of freedom.

    The arrays have a row for each contrast and a column for each outcome, and NaN where the design
    cannot tell.
    """

    value: Floats
    df: Floats
    members: Any = None  # for an error between clusters: how many cells of each kind each has
    # Where all but a few clusters agree exactly: how far the farthest of those few is. Else NaN.
    outlier: Floats | float = np.nan


class Filling(Struct, frozen=True):
    """An imputation of the unknown answers, stored as changes to the `cells` that have any.

    Along the arrays' first axis, entry 0 applies where a cell has positive weight in a contrast,
    and entry 1 where it has negative weight.
    """

    cells: Ints
    means: Floats  # how far each moves
    squares: Floats
    rows: Ints  # of the deviations that belong to `cells`
    deviations: Floats  # in place of theirs

    def opposite(self) -> "Filling":
        """Return the imputation that moves every contrast the other way."""
        means, squares, deviations = self.means[::-1], self.squares[::-1], self.deviations[::-1]
        return Filling(self.cells, means, squares, self.rows, deviations)


def fillings(cells: CellMeans, low: CellMeans, high: CellMeans) -> tuple[Filling, Filling]:
    """Return the two imputations of unknown answers that minimise and maximise any contrast.

    `low` and `high` are the cells with all such answers at their lowest, and at their highest.
    """
    is_unknown = np.asarray((high.means > low.means).any(axis=1))
    own, rows = np.flatnonzero(is_unknown), np.flatnonzero(is_unknown[cells.deviations.cells])
    least = Filling(
        own,
        np.array([end.means[own] - cells.means[own] for end in (low, high)]),
        np.array([end.squares[own] - cells.squares[own] for end in (low, high)]),
        rows,
        np.array([end.deviations.values[rows] for end in (low, high)]),
    )
    return least, least.opposite()


def by_sign(influence: Floats, weights: Floats, changes: Floats) -> Floats:
    """Return how far each contrast's weighted sum over the cells moves under an imputation.

    A cell takes `changes[0]` where its `influence` on the contrast is positive, and `changes[1]`
    where that is negative.
    """
    added, taken = weights * (influence > TINY**2), weights * (influence < -(TINY**2))
    return np.asarray(added.T @ changes[0] + taken.T @ changes[1])


def _picked(influence: Floats, changes: Floats) -> Floats:
    """Return each cell's change for one contrast, chosen by the sign of its `influence`."""
    signs = np.sign(np.round(influence, 14))[:, None]
    return np.asarray(changes[0] * (signs > 0) + changes[1] * (signs < 0))


class Estimator(Protocol):
    """A way to estimate the variance of a regression's contrasts."""

    def variances(self, directions: Floats, fillings: Sequence[Filling | None]) -> list[Variance]:
        """Return the contrasts' `Variance` under each imputation, where None imputes nothing."""

    def covariances(self, directions: Floats) -> list[tuple[Floats, float]]:
        """Return a list of pairs: the contrasts' covariance matrices by outcome, and their df.

        `directions` are orthonormal. A joint test must hold under each entry of the list.
        """


class BetweenEpochs:
    """Estimates the variance from asking the same prompts again, from each cell's own (Neyman).

    A cell with one answer has no variance to measure. Its residual stands in, which makes intervals
    too wide if anything.
    """

    def __init__(self, regression: Regression, cells: CellMeans, residuals: Floats) -> None:
        """Find each cell's variance and degrees of freedom, given the fit's `residuals`."""
        self._regression, self._sizes, kinds = regression, cells.sizes, regression.kinds
        self._rows, self._conversations = cells.deviations.cells, cells.deviations.conversations
        self._values = cells.deviations.values
        self._strata = combine([cells.layout.model.codes, cells.layout.vignettes])
        self._lone = lone = cells.counts < 2
        self._unknown, self._visible = kinds[:0], np.ones(len(lone))
        df = cells.counts - 1.0
        if lone.any():
            basis, noise = regression.basis, regression.root**2 / cells.sizes
            leverage = (basis**2).sum(axis=1)[kinds] + regression.shares**2
            mixed = ((basis @ ((basis.T * regression.totals(noise)) @ basis)) * basis).sum(axis=1)
            visible = 1 - 2 * leverage + mixed[kinds] / noise + regression.shares**2
            self._visible = np.sqrt(np.maximum(visible, _EXACT))
            stand_ins = residuals / (regression.root * self._visible)[:, None]
            if lone.all() and self._conversations is None:
                self._values = stand_ins
            else:
                own = lone[self._rows, None]
                self._values = np.where(own, stand_ins[self._rows], self._values)
            self._unknown = kinds[lone & (leverage > 1 - _EXACT)]
            df[lone] = max((1 - leverage[lone]).mean(), _EXACT)
        self._df = np.bincount(self._strata, df) / np.bincount(self._strata)
        # How much of each kind's noise lies in each stratum.
        self._noise = sparse.csr_array((1 / cells.sizes, (self._strata, kinds)))
        if self._conversations is None:
            self._variances = regression.totals(self._values**2)
        self._changes: dict[int, Floats] = {}  # by the id of a filling

    def variances(self, directions: Floats, fillings: Sequence[Filling | None]) -> list[Variance]:
        """Return the contrasts' variance between epochs, under each imputation in `fillings`."""
        influence = self._regression.influence(directions)
        parts = self._noise @ influence**2
        df = parts.sum(axis=0) ** 2 / ((1 / self._df) @ parts**2)
        df[self._rests_on_unknown(influence)] = np.nan
        return [
            Variance(np.where(np.isnan(df)[:, None], np.nan, value), df[:, None])
            for value in self.of_sums(influence, fillings)
        ]

    def of_sums(self, influence: Floats, fillings: Sequence[Filling | None]) -> list[Floats]:
        """Return the variance of weighted sums of cell means, under each imputation.

        `influence` has a column of weights for each sum, with a row for each group of cells that
        have the same regressors.
        """
        kinds = self._regression.kinds
        if self._conversations is None:
            plain = (influence**2).T @ self._variances
            values = []
            for filling in fillings:
                change: Floats | float = 0
                if filling:
                    own = influence[kinds[filling.cells]]
                    change = by_sign(own, own**2, self._change(filling))
                values.append(np.maximum(plain + change, 0))
            return values
        found = np.empty((len(fillings), influence.shape[1], self._values.shape[1]))
        for column, one in enumerate(influence.T):
            plain = self._scores(one)
            for place, filling in enumerate(fillings):
                scores = plain
                if filling:
                    own = one[kinds[self._rows[filling.rows]]]
                    total = summing(self._conversations[filling.rows], own, len(plain))
                    scores = plain + total @ _picked(own, self._change(filling))
                found[place, column] = (scores**2).sum(axis=0)
        return list(found)

    def _change(self, filling: Filling) -> Floats:
        """Return how an imputation changes the cells' variances.

        In conversations of several turns, it is the change in their deviations instead. A one-
        answer cell's residual moves as its mean does.
        """
        if id(filling) not in self._changes:
            cells, old = self._rows[filling.rows], self._values[filling.rows]
            moves = filling.means[:, filling.cells.searchsorted(cells)] / self._visible[cells, None]
            new = np.where(self._lone[cells, None], old + moves, filling.deviations)
            change = new**2 - old**2 if self._conversations is None else new - old
            self._changes[id(filling)] = change
        return self._changes[id(filling)]

    def covariances(self, directions: Floats) -> list[tuple[Floats, float]]:
        """Return a list of one pair: the between-epoch covariances by outcome, and their df."""
        influence, size = self._regression.influence(directions), directions.shape[1]
        if self._conversations is None:
            matrices = np.array([(influence.T * v) @ influence for v in self._variances.T])
        else:
            matrices = _products([self._scores(one) for one in influence.T])
        noise = self._noise.sum(axis=0)
        standard = np.linalg.qr(influence * np.sqrt(noise)[:, None]).Q
        parts = self._noise @ ((standard**2).sum(axis=1) / noise)
        df = size * (size + 1) / (2 * (parts**2 / self._df).sum())
        return [(matrices, np.nan if self._rests_on_unknown(influence).any() else df)]

    def _scores(self, influence: Floats) -> Floats:
        """Return each conversation's part in one contrast's error, for each outcome."""
        assert self._conversations is not None
        weights = influence[self._regression.kinds[self._rows]]
        return np.asarray(summing(self._conversations, weights) @ self._values)

    def _rests_on_unknown(self, influence: Floats) -> np.ndarray:
        """Return whether each contrast uses a one-answer cell whose variance is unknown."""
        return np.asarray((np.abs(influence[self._unknown]) > _EXACT).any(axis=0))


class _EqualClusters(Struct, frozen=True):
    """The clusters of one size, with their rows of the design as CR2 adjusts them.

    Clusters whose rows are equal are of one "kind", which is stored once. In a balanced design they
    all are.
    """

    clusters: Ints
    rows: Ints  # for each of them, its cells
    kinds: Ints  # for each of them
    inflated: Floats  # for each kind, its rows of the basis times (I - H)^(-1/2)
    visible: Floats  # and its rows without what it fits exactly, which no residual can show


class BetweenClusters:
    """Estimates the cluster-robust (CR2) variance, for a population of clusters such as items."""

    def __init__(self, regression: Regression, clusters: Ints, residuals: Floats) -> None:
        """Group the fit's `residuals` by `clusters`, and work out CR2's adjustment."""
        self._regression = regression
        self._clusters = combine([clusters])
        self._size = int(self._clusters.max()) + 1
        self._members = sparse.csr_array(
            (np.ones(len(clusters)), (self._clusters, regression.kinds))
        )
        self._batches = list(_inflate(regression, self._clusters))
        self._residuals = [residuals.take(batch.rows, axis=0) for batch in self._batches]
        self._pairs = None  # of a cluster and an absorbed group, if any group spans clusters
        if regression.groups is not None:
            pairs = combine([self._clusters, regression.groups])
            self._pairs = pairs if pairs.max() > regression.groups.max() else None

    @cached_property
    def _places(self) -> Ints:
        """Return each cell's row in the per-cluster matrices of CR2's adjustment."""
        places, start = np.empty_like(self._clusters), 0
        for batch in self._batches:
            kinds, size = batch.inflated.shape[:2]
            places[batch.rows] = start + batch.kinds[:, None] * size + np.arange(size)
            start += kinds * size
        return places

    @cached_property
    def _inflated(self) -> Floats:
        """Return the CR2-adjusted basis rows of each distinct cluster design, stacked."""
        return np.vstack([_flat(batch.inflated) for batch in self._batches])

    @cached_property
    def _visible(self) -> Floats:
        """Return the basis rows of each distinct cluster design, less any part fitted exactly."""
        return np.vstack([_flat(batch.visible) for batch in self._batches])

    def variances(self, directions: Floats, fillings: Sequence[Filling | None]) -> list[Variance]:
        """Return the contrasts' variance between clusters, under each imputation in `fillings`."""
        shape = len(fillings), directions.shape[1], self._residuals[0].shape[2]
        value, outlier, df = np.empty(shape), np.empty(shape), np.empty((shape[1], 1))
        step = max(_MAX_FLOATS // (self._size * max(shape[2], len(directions))), 1)
        for own in (slice(start, start + step) for start in range(0, shape[1], step)):
            some = directions[:, own]
            scaling, df[own, 0] = self._moments_of_each(some / np.linalg.norm(some, axis=0))
            plain = self._scores(some)
            for place, filling in enumerate(fillings):
                scores = self._filled(plain, some, filling) if filling else plain
                value[place, own] = np.einsum("gdo,gdo->do", scores, scores) * scaling[:, None]
                outlier[place, own] = _outlier(scores)
        return [Variance(v, df, self._members, o) for v, o in zip(value, outlier, strict=True)]

    def _filled(self, scores: Floats, directions: Floats, filling: Filling) -> Floats:
        """Return the clusters' `scores` once the unknown answers are filled in.

        The fit stays as it was, which errs on the wide side.
        """
        cells, regression = filling.cells, self._regression
        weights = self._inflated[self._places[cells]] @ directions
        weights *= regression.root[cells, None]
        signs = np.sign(np.round(regression.basis[regression.kinds[cells]] @ directions, 14))
        moves = sum(
            (weights * (signs == sign))[:, :, None] * means[:, None, :]
            for sign, means in zip((1, -1), filling.means, strict=True)
        )
        scores = scores.copy()
        np.add.at(scores, self._clusters[cells], moves)
        return scores

    def covariances(self, directions: Floats) -> list[tuple[Floats, float]]:
        """Return a list of one pair: the between-cluster covariances by outcome, and their df."""
        scaling, df = self._moments(directions)
        return [(_products(self._scores(directions).transpose(1, 0, 2)) * scaling, df)]

    def _scores(self, directions: Floats) -> Floats:
        """Return each cluster's part in the error, for each direction and outcome."""
        scores = np.empty((self._size, directions.shape[1], self._residuals[0].shape[2]))
        for batch, residuals in zip(self._batches, self._residuals, strict=True):
            weights = (batch.inflated @ directions).mT
            scores[batch.clusters] = (
                weights[batch.kinds] if len(weights) > 1 else weights
            ) @ residuals
        return scores

    def _moments_of_each(self, directions: Floats) -> Floats:
        """Return the scaling and the degrees of freedom of each direction's variance alone.

        Unless an absorbed group spans clusters, that takes only one sum over the kinds of cluster.
        """
        if self._pairs is not None:
            return np.transpose([self._moments(one[:, None]) for one in directions.T])
        mean, spread = np.zeros((2, directions.shape[1]))
        shared = np.zeros((directions.shape[1], len(directions), len(directions)))
        for batch in self._batches:
            repeats = np.bincount(batch.kinds)
            traces = ((batch.visible @ directions) ** 2).sum(axis=1)
            explained = (batch.visible.mT @ (batch.inflated @ directions)).transpose(2, 1, 0)
            mean += repeats @ traces
            spread += repeats @ traces**2 - (explained**2).sum(axis=1) ** 2 @ repeats
            shared += (explained * repeats) @ explained.mT
        spread += (shared**2).sum(axis=(1, 2))
        mean[mean < 1 - _EXACT**0.5] = np.nan  # as when a level has only one cluster
        return np.array([1 / mean, mean**2 / np.maximum(spread, TINY**2)])

    def _moments(self, directions: Floats) -> tuple[float, float]:
        """Return the scaling that makes the covariance unbiased, and its degrees of freedom.

        Both come from the estimator's mean and variance, were errors independent. The scaling is 1,
        but for the leverage of an absorbed factor, which it makes up for.
        """
        size, visible = directions.shape[1], (self._visible @ directions)[self._places]
        traces = np.bincount(self._clusters, (visible**2).sum(axis=1))
        if traces.sum() < size - _EXACT**0.5:  # as when a level has only one cluster
            return np.nan, np.nan
        most = min(_MAX_CORRELATED, _MAX_CORRELATED_TERMS // size)
        top = np.argpartition(traces, max(len(traces) - most, 0))[-most:]
        places = np.full(self._size, -1)
        places[top] = np.arange(len(top))
        rows = np.flatnonzero(places[self._clusters] >= 0)
        owners = places[self._clusters[rows]]
        inflated = (self._inflated @ directions)[self._places]
        influence, basis = inflated[rows], self._visible[self._places[rows]]
        explained = np.vstack([summing(owners, one) @ basis for one in influence.T])
        shared = explained @ explained.T
        blocks = (summing(self._clusters, one) @ visible for one in visible.T)

        if self._pairs is not None:
            groups, shares = self._regression.groups, self._regression.shares
            assert groups is not None
            parts = summing(self._pairs, shares) @ inflated
            clusters = self._clusters[firsts(self._pairs)]
            traces = traces - np.bincount(clusters, (parts**2).sum(axis=1))
            taken = (summing(clusters, one) @ parts for one in parts.T)
            blocks = (whole - part for whole, part in zip(blocks, taken, strict=True))
            places = (owners + len(top) * np.arange(size)[:, None]).ravel()
            absorbed = summing(places, (influence.T * shares[rows]).ravel())
            absorbed = absorbed @ summing(np.tile(groups[rows], size)).T
            shared += (absorbed @ absorbed.T).toarray()

        mean = traces.sum() / size
        if mean < _EXACT:
            return np.nan, np.nan
        between = shared.reshape(size, len(top), size, len(top)).transpose(1, 3, 0, 2)
        between[np.diag_indices(len(top))] = 0
        spread = traces @ traces + sum((block**2).sum() for block in blocks)
        spread += (between * between.mT).sum() + (np.trace(between, axis1=2, axis2=3) ** 2).sum()
        return 1 / mean, mean**2 * size * (size + 1) / spread


class CrossedClusters:
    """Estimates the multiway clustered variance (Cameron, Gelbach and Miller), from CR2 parts.

    Each clustering counts the noise of the single cells, so the surplus is taken off again. That
    can overshoot, so the result is never less than the largest from a single clustering.
    """

    def __init__(self, regression: Regression, ways: Sequence[Ints], residuals: Floats) -> None:
        """Prepare an estimator for each grouping in `ways`, and for their intersections."""
        self._ways = [BetweenClusters(regression, way, residuals) for way in ways]
        self._overlap = BetweenClusters(regression, combine(ways), residuals)

    def variances(self, directions: Floats, fillings: Sequence[Filling | None]) -> list[Variance]:
        """Return the contrasts' variance under all the clusterings at once, for each imputation."""
        each = [one.variances(directions, fillings) for one in (self._overlap, *self._ways)]
        found = []
        for overlap, *ways in zip(*each, strict=True):
            values, dfs = np.array([way.value for way in ways]), np.array([way.df for way in ways])
            value, df = crossed_variance(values, dfs, overlap.value)
            outlier = np.fmax.reduce(np.array([way.outlier for way in ways]))
            found.append(Variance(value, df, ways[0].members, outlier))
        return found

    def covariances(self, directions: Floats) -> list[tuple[Floats, float]]:
        """Return (covariances, df) for each clustering alone, and last for all at once."""
        ways = [one for way in self._ways for one in way.covariances(directions)]
        [(overlap, _)] = self._overlap.covariances(directions)
        total = sum(matrices for matrices, _ in ways) - (len(ways) - 1) * overlap
        return [*ways, (total, float(np.min([df for _, df in ways])))]


def crossed_variance(ways: Floats, df: Floats, overlap: Floats) -> tuple[Floats, Floats]:
    """Return the multiway variance and its degrees of freedom, from each clustering's own.

    `ways` and `df` have the clusterings along their first axis. `overlap` is the variance between
    their intersections.
    """
    value = np.maximum(ways.sum(axis=0) - (len(ways) - 1) * overlap, ways.max(axis=0))
    combined = value**2 / np.maximum((ways**2 / df).sum(axis=0), np.finfo(float).tiny)
    return value, np.maximum(combined, df.min(axis=0))


def between_clusters(regression: Regression, ways: Sequence[Ints], residuals: Floats) -> Estimator:
    """Return the estimator of the error between clusters, for one grouping or several."""
    if len(ways) == 1:
        return BetweenClusters(regression, ways[0], residuals)
    return CrossedClusters(regression, ways, residuals)


def _flat(blocks: Floats) -> Floats:
    """Return a stack of matrices as one tall matrix."""
    return blocks.reshape(blocks.shape[0] * blocks.shape[1], blocks.shape[2])


def _products(scores: Sequence[Floats] | Floats) -> Floats:
    """Return a covariance matrix for each outcome, from scores by contrast and cluster."""
    stacked = np.array(scores).transpose(2, 0, 1)
    return stacked @ stacked.mT


def _outlier(scores: Floats) -> Floats:
    """Return how far the most extreme cluster's score lies from the rest, if nearly all are equal.

    Elsewhere it is NaN. If fewer than five differ from the rest, the median of any nine is the
    common score.
    """
    nine, few = np.sort(scores[: 2 * FEW_EVENTS - 1], axis=0), min(FEW_EVENTS, len(scores) / 2)
    rest = (nine[len(nine) // 2] + nine[(len(nine) - 1) // 2]) / 2
    found = np.full(rest.shape, np.nan)
    maybe = (np.abs(scores[: 4 * FEW_EVENTS] - rest) > TINY).sum(axis=0) < few
    distances = np.abs(scores[:, maybe] - rest[maybe])
    found[maybe] = np.where((distances > TINY).sum(axis=0) < few, distances.max(axis=0), np.nan)
    return found


def _inflate(regression: Regression, clusters: Ints) -> Iterator[_EqualClusters]:
    """Yield the clusters by size, with CR2's adjustment applied to their rows of the basis.

    That multiplies them by (I - H)^(-1/2), H being the cluster's block of the hat matrix. Clusters
    of one size are decomposed together, each kind once and on its shorter side.
    """
    basis, sizes = regression.basis, np.bincount(clusters)
    order = np.argsort(clusters * len(basis) + regression.kinds, kind="stable")
    starts, alike = np.cumsum(sizes) - sizes, kinds_of(clusters, regression.kinds)
    for size in np.unique(sizes):
        own = np.flatnonzero(sizes == size)
        rows, kinds = order[starts[own, None] + np.arange(size)], combine([alike[own]])
        blocks = basis[regression.kinds[rows[firsts(kinds)]]]
        wide = size <= basis.shape[1]
        leverages, vectors = np.linalg.eigh(blocks @ blocks.mT if wide else blocks.mT @ blocks)
        free = 1 - leverages > _EXACT

        def scaled(scales: Floats) -> Floats:
            """Return the clusters' rows, stretched by `scales` along each axis of leverage."""
            matrix = (vectors * scales[:, None, :]) @ vectors.mT  # noqa: B023
            return np.asarray(matrix @ blocks if wide else blocks @ matrix)  # noqa: B023

        inflated = scaled(free / np.sqrt(1 - leverages * free))
        yield _EqualClusters(
            own, rows, kinds, inflated, blocks if free.all() else scaled(free * 1.0)
        )
