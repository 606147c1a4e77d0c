"""How far a model's figures lie from people's, with an interval that can cover a true 0.

Every distance is the size of some gaps, so noise alone makes it positive and a bootstrap never
reaches 0. Here each figure is drawn from its own interval instead. The lower limit allows for all
that noise could have added: a gap that is not clear counts as none, where noise adds the most
(after Fang and Santos). Unknown answers are put nearest to people's, and then farthest.
"""

from collections.abc import Callable

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from scipy.special import gammaincc, rel_entr

from panoptes.analysis.groups import (
    TINY,
    Floats,
    Ints,
    combine,
    summing,
)
from panoptes.analysis.intervals import CONFIDENCE
from panoptes.analysis.people.samples import CRITICAL_Z, Sample

_SURE = 5  # errors, past which a gap is no luck
_CLEAR = 3  # errors, by which a gap is shrunk before the lower limit takes its sign as known


class Metric(Struct, frozen=True):
    """A named distance, computed as `size(gaps(p, q))` along the last axis."""

    name: str
    gaps: Callable[[Floats, Floats], Floats]
    size: Callable[[Floats], Floats]


def _absolute_sum(gaps: Floats) -> Floats:
    """Return the sum of absolute values along the last axis."""
    return np.asarray(np.einsum("...k->...", np.abs(gaps)))


def _length(gaps: Floats) -> Floats:
    """Return the Euclidean length along the last axis."""
    return np.asarray(np.sqrt(np.einsum("...k,...k->...", gaps, gaps)))


def _signed_roots(ours: Floats, theirs: Floats) -> Floats:
    """Return a signed vector whose Euclidean length is the Jensen-Shannon distance."""
    middle = (ours + theirs) / 2
    terms = (rel_entr(ours, middle) + rel_entr(theirs, middle)) / (2 * np.log(2))
    return np.asarray(np.sign(ours - theirs) * np.sqrt(np.maximum(terms, 0)))


TOTAL_VARIATION = Metric("total_variation", lambda p, q: (p - q) / 2, _absolute_sum)
JENSEN_SHANNON = Metric("jensen_shannon", _signed_roots, _length)
WASSERSTEIN = Metric("wasserstein", lambda p, q: np.cumsum(p - q, axis=-1)[..., :-1], _absolute_sum)
GAP = Metric("mean_absolute_gap", lambda p, q: p - q, _absolute_sum)
CORRELATION = "correlation"


class Distances(Struct, frozen=True, kw_only=True):
    """A model's distance from people in each cell, with the draws that give its interval.

    The arrays have an entry for each cell, and from `excess` on a row of them for each draw.
    """

    estimate: Floats
    nearest: Floats  # that the unknown answers allow
    farthest: Floats
    floor: Floats
    excess: Floats  # what noise may have added
    shortfall: Floats  # or taken away
    chance: Floats  # the distance that noise gives where there is none

    def means(self, cells: Ints, groups: Ints) -> "Distances":
        """Return the mean `Distances` of each group, where `cells[i]` belongs to `groups[i]`."""
        average = summing(groups, 1 / np.bincount(groups)[groups])
        arrays = {name: getattr(self, name) for name in self.__struct_fields__}
        return Distances(**{name: (average @ one.T[cells]).T for name, one in arrays.items()})

    @property
    def low(self) -> Floats:
        """Return the lower confidence limit of each distance."""
        return np.asarray(np.maximum(self.nearest - _upper_limit(self.excess), 0))

    @property
    def high(self) -> Floats:
        """Return the upper confidence limit of each distance."""
        return self.farthest + _upper_limit(self.shortfall)

    @property
    def p(self) -> Floats:
        """Return each distance's p-value for a true distance of 0, from a fitted gamma null."""
        mean, variance = self.chance.mean(axis=0), np.maximum(self.chance.var(axis=0), TINY**2)
        return np.asarray(gammaincc(mean**2 / variance, self.nearest * mean / variance))


def _upper_limit(errors: Floats) -> Floats:
    """Return the upper confidence limit of simulated errors, raised by any negative bias."""
    limit = np.quantile(errors, (1 + CONFIDENCE) / 2, axis=0)
    return np.asarray(limit - np.minimum(errors.mean(axis=0), 0))


class DistanceEstimator:
    """Estimates the distances and the correlation between a model's figures and people's.

    Both have a row for each cell.

    A row is a whole distribution, or else one rate, mean or effect.
    """

    def __init__(
        self, model: Sample, people: Sample, rng: np.random.Generator, *, are_shares: bool
    ) -> None:
        """Draw both sides' figures: from their own intervals, and as if the two were equal."""
        self.model, self.people = model, people
        width = model.estimate.shape[1]
        self._drawn = [
            _drawn_distributions(one) if width > 1 else one.drawn() for one in (model, people)
        ]
        self.alike = [_null_draws(one, people.estimate, rng, are_shares) for one in (model, people)]
        # The unknown answers all take one value, which is each value in turn.
        corners = np.eye(width) if width > 1 else np.array([[0], [1]])
        is_known = not (model.up.any() or model.down.any())
        if is_known:
            corners = corners[:1]
        ends = model.estimate + np.where(corners[:, None], model.up, -model.down)
        self._corners = ends.clip(0, 1) if are_shares else ends

    def distances(self, metric: Metric) -> Distances:
        """Return the model's distance from people in each cell, by one metric."""
        theirs = self.people.estimate
        gaps, ends = metric.gaps(self.model.estimate, theirs), metric.gaps(self._corners, theirs)
        errors, estimate = metric.gaps(*self._drawn) - gaps, metric.size(gaps)
        least = np.clip(0, np.minimum(ends.min(axis=0), gaps), np.maximum(ends.max(axis=0), gaps))
        # A share that came out low by luck also has too narrow an interval. So the errors are at
        # least as wide as between equal figures.
        by_chance, spread = metric.gaps(*self.alike), errors.std(axis=0)
        widening = np.fmax(by_chance.std(axis=0) / np.maximum(spread, TINY), 1)
        noise = errors * np.where(np.abs(least) < _SURE * spread * widening, widening, 1)
        clear = np.sign(least) * np.maximum(np.abs(least) - _CLEAR * noise.std(axis=0), 0)
        return Distances(
            estimate=estimate,
            nearest=metric.size(least),
            farthest=np.maximum(metric.size(ends).max(axis=0), estimate),
            floor=metric.size(by_chance).mean(axis=0),
            excess=metric.size(clear - noise) - metric.size(clear),
            shortfall=metric.size(gaps + errors) - estimate,
            chance=metric.size(noise),
        )

    def correlation(self, cells: Ints, outcomes: Ints) -> tuple[float, float, float, float]:
        """Return the correlation of the model's figures with people's, and three more numbers.

        Those are its interval's two ends, and the correlation to expect if the true figures were
        equal. Each outcome is centred, so that matching how common it is counts for nothing. The
        interval is Fisher's, widened for the noise that weakens a correlation and for the unknown
        answers.
        """
        groups = combine([outcomes[cells]])
        average = summing(groups, 1 / np.bincount(groups)[groups])

        def centred(figures: Floats) -> Floats:
            """Return the figures of the cells, less the mean of their outcome."""
            own = figures[..., cells, 0].T
            return np.asarray((own - (average @ own)[groups]).T)

        model, people = self.model, self.people
        ours, theirs = centred(model.estimate), centred(people.estimate)
        if (dimensions := len(cells) - groups.max() - 1) < 2 or _length(theirs) < TINY:
            return np.nan, np.nan, np.nan, np.nan
        floor = float(np.nan_to_num(_cosine(*map(centred, self.alike))).mean())
        if _length(ours) < TINY:
            return np.nan, np.nan, np.nan, floor
        estimate, reach = (
            float(_cosine(ours, theirs)),
            CRITICAL_Z / np.sqrt(max(dimensions - 2, TINY)),
        )
        ends = np.tanh(np.arctanh(estimate * (1 - TINY)) + np.array([-reach, reach]))
        signal = 1.0
        for side, spread in ((model, ours), (people, theirs)):
            noise = (side.below + side.above)[cells, 0] / (2 * CRITICAL_Z)
            signal *= max(1 - float(_length(noise) / _length(spread)) ** 2, TINY) ** 0.5
        low, high = np.clip([min(ends[0], ends[0] / signal), max(ends[1], ends[1] / signal)], -1, 1)
        unknown = _length(np.maximum(model.down, model.up)[cells, 0]) / _length(ours)
        turn = np.arcsin(unknown) if unknown < 1 else np.pi
        low, high = np.cos(np.clip(np.arccos([low, high]) + np.array([turn, -turn]), 0, np.pi))
        return estimate, min(low, estimate), max(high, estimate), floor


def _cosine(ours: Floats, theirs: Floats) -> Floats:
    """Return the cosine of the angle between two vectors along the last axis."""
    with np.errstate(invalid="ignore"):
        return np.asarray(((ours * theirs).sum(-1) / _length(ours) / _length(theirs)).clip(-1, 1))


def _drawn_distributions(sample: Sample) -> Floats:
    """Return random draws of whole distributions, each of which sums to 1.

    The values that nobody gave split between them the sampling error that one such value would
    have.
    """
    is_unseen = sample.estimate < TINY
    sharing = np.where(is_unseen, is_unseen.sum(axis=1, keepdims=True), 1)
    drawn = replace(sample, above=sample.above / np.sqrt(sharing)).drawn().clip(TINY**2)
    return np.asarray(drawn / _absolute_sum(drawn)[..., None])


def _null_draws(side: Sample, truth: Floats, rng: np.random.Generator, are_shares: bool) -> Floats:
    """Return draws of the figures that a sample the size of `side` would give from `truth`."""
    draws = len(side.noise)
    if not are_shares:
        return np.asarray(truth + side.noise * (side.below + side.above) / (2 * CRITICAL_Z))
    is_exact = np.isinf(side.size)
    sizes = np.where(is_exact, 1, side.size.round().clip(1)).astype(int)
    if truth.shape[1] == 1:
        counts = rng.binomial(sizes, truth, (draws, *truth.shape))
    else:
        counts = rng.multinomial(sizes[:, 0], truth, (draws, len(truth)))
    return np.asarray(np.where(is_exact, truth, counts / sizes))
