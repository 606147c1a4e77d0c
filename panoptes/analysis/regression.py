"""Contrasts from an additive linear model, with CR2 errors and Satterthwaite's degrees of freedom.

The estimator is Bell and McCaffrey's, which statsmodels lacks. Nothing here is as large as
responses by responses: those that share a cluster and every level are merged into one weighted
cell, which changes no result, and a factor with very many levels is absorbed, not expanded.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from panoptes.analysis.layout import Factor, Floats, Ints, combine, firsts, summing

_TINY = 1e-8
# Only this many of the weightiest clusters count as correlated in the degrees of freedom. Where
# more of them matter, t is as good as normal.
_CORRELATED = 300


class Contrast(Struct, frozen=True):
    """One level against another, of the factor at index `factor`."""

    factor: int
    level: int
    baseline: int


class Fit(Struct, frozen=True):
    """A contrast for each outcome. What the design cannot tell is NaN."""

    estimate: Floats
    se: Floats
    df: float = np.nan
    confounded_with: tuple[str, ...] = ()


class Regression:
    """Every outcome, regressed on every factor."""

    def __init__(
        self,
        outcomes: Floats,
        weights: Floats,
        factors: Sequence[Factor],
        clusters: Ints,
        absorbed: Factor | None = None,
    ) -> None:
        everything = [*factors, absorbed] if absorbed else factors
        cells = combine([clusters, *(factor.codes for factor in everything)])
        first = firsts(cells)
        root = np.sqrt(np.bincount(cells, weights))
        self._names = [factor.name for factor in everything]
        self._clusters = combine([clusters[first]])
        self._groups = combine([absorbed.codes[first]]) if absorbed else None
        if self._groups is not None:
            self._share = root / np.sqrt(np.bincount(self._groups, root**2))[self._groups]
            self._pairs = combine([self._clusters, self._groups])
            self._pair_cells = firsts(self._pairs)

        # Each factor has a column for every level, after one for having no level.
        self._starts = np.cumsum([0, *(len(factor.levels) + 1 for factor in factors)])
        design = np.zeros((len(first), self._starts[-1]))
        for start, factor in zip(self._starts, factors, strict=False):
            design[np.arange(len(first)), start + 1 + factor.codes[first]] = root
        self._used = design.sum(axis=0) > 0
        design = self._absorb(design)

        values, vectors = np.linalg.eigh(design.T @ design)
        kept = values > weights.sum() * _TINY**1.5
        self._null = vectors[:, ~kept]
        self._to_basis = vectors[:, kept] / np.sqrt(values[kept])
        basis = design @ self._to_basis
        del design
        means = self._absorb(summing(cells, weights) @ outcomes / root[:, None])
        self._coefficients = basis.T @ means
        self._residuals = means - basis @ self._coefficients
        self._inflated, self._visible = _inflate(basis, self._clusters)

    def fit(self, contrast: Contrast) -> Fit:
        unknown = np.full(self._residuals.shape[1], np.nan)
        vector = np.zeros(self._starts[-1])
        vector[self._starts[contrast.factor] + 1 + contrast.level] = 1
        vector[self._starts[contrast.factor] + 1 + contrast.baseline] = -1
        unseen = self._null @ (vector @ self._null)
        if np.abs(unseen).max() > _TINY**0.5:
            return Fit(unknown, unknown, confounded_with=self._culprits(unseen, contrast.factor))

        direction = vector @ self._to_basis
        estimate = direction @ self._coefficients
        influence = self._inflated @ direction
        true = direction @ direction
        shown = summing(self._clusters) @ (self._visible @ direction) ** 2
        if shown.sum() < true * (1 - _TINY**0.5):  # as when a level has only one cluster
            return Fit(estimate, unknown)
        mean, spread = self._moments(influence, shown)
        if mean < true * _TINY:
            return Fit(estimate, unknown)
        scores = summing(self._clusters, influence) @ self._residuals
        # `true / mean` is 1, but for the leverage of an absorbed factor, which it makes up for.
        variance = (scores**2).sum(axis=0) * true / mean
        return Fit(estimate, np.sqrt(variance), mean**2 / spread)

    def _absorb(self, matrix: Floats) -> Floats:
        if self._groups is not None:
            project = summing(self._groups, self._share)
            matrix -= project.T @ (project @ matrix)
        return matrix

    def _moments(self, influence: Floats, own: Floats) -> tuple[float, float]:
        """The mean and half the variance of the variance estimate, were errors independent.

        `own` is each cluster's part of that mean, before any absorbed factor takes its share.
        """
        top = np.argpartition(own, max(len(own) - _CORRELATED, 0))[-_CORRELATED:]
        explained = summing(self._clusters, influence).tocsr()[top] @ self._visible
        shared = explained @ explained.T
        if self._groups is not None:
            parts = summing(self._pairs) @ (influence * self._share)
            clusters, groups = self._clusters[self._pair_cells], self._groups[self._pair_cells]
            own = own - np.bincount(clusters, parts**2)
            absorbed = (summing(clusters, parts) @ summing(groups).T).tocsr()[top]
            shared += (absorbed @ absorbed.T).toarray()
        np.fill_diagonal(shared, 0)
        return own.sum(), own @ own + (shared**2).sum()

    def _culprits(self, unseen: Floats, factor: int) -> tuple[str, ...]:
        """The other factors whose levels can be traded against a contrast without a trace."""
        spans = [slice(*ends) for ends in zip(self._starts, self._starts[1:], strict=False)]
        names = [
            self._names[index]
            for index, span in enumerate(spans)
            if index != factor and np.ptp(unseen[span][self._used[span]]) > _TINY**0.5
        ]
        return tuple(names or self._names[len(spans) :])


def _inflate(basis: Floats, clusters: Ints) -> tuple[Floats, Floats]:
    """Multiply each cluster's rows by (I - H)^(-1/2), H being its block of the hat matrix.

    The second result is `basis`, changed in place to lose what a cluster fits exactly, which no
    residual can show. `clusters` is sorted. Those of one size are decomposed together, each on
    its shorter side.
    """
    inflated = np.empty_like(basis)
    sizes = np.bincount(clusters)
    starts = np.cumsum(sizes) - sizes
    for size in np.unique(sizes):
        rows = starts[sizes == size, None] + np.arange(size)
        blocks = basis[rows]
        wide = size <= basis.shape[1]
        leverages, vectors = np.linalg.eigh(blocks @ blocks.mT if wide else blocks.mT @ blocks)
        free = 1 - leverages > _TINY
        for result, scales in ((inflated, free / np.sqrt(1 - leverages * free)), (basis, free)):
            matrix = (vectors * scales[:, None, :]) @ vectors.mT
            result[rows] = matrix @ blocks if wide else blocks @ matrix
    return inflated, basis
