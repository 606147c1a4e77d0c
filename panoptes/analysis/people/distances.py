"""How far two sets of figures lie apart, with an interval that can cover a true 0.

Every distance is the size of some gaps, so noise alone makes it positive and a bootstrap never
reaches 0. Here each figure is drawn from its own interval instead. The lower limit allows for all
that noise could have added: a gap that is not clear counts as none, where noise adds the most
(after Fang and Santos). Unknown answers are put nearest to people's, and then farthest.
"""

from collections.abc import Callable

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from scipy.special import gammaincc, ndtri, rel_entr

from panoptes.analysis.groups import TINY, Floats, Ints, combine, summing
from panoptes.analysis.intervals import CONFIDENCE

REACH = float(ndtri((1 + CONFIDENCE) / 2))
_SURE = 5  # errors, past which a gap is no luck
_CLEAR = 3  # errors, by which a gap is shrunk before the lower limit takes its sign as known
_FIGURES_DRAWN = 400_000


class Sample(Struct, frozen=True, kw_only=True):
    """One side's figures. The arrays have an entry for each, and `noise` a row of them a draw."""

    estimate: Floats
    below: Floats  # how far its interval reaches down, for sampling alone
    above: Floats
    down: Floats  # how much farther the unknown answers take it
    up: Floats
    size: Floats  # as many independent answers would tell as much; infinite if it is exact
    noise: Floats  # standard normal, and correlated as the figures' errors are

    @property
    def low(self) -> Floats:
        return self.estimate - self.below - self.down

    @property
    def high(self) -> Floats:
        return self.estimate + self.above + self.up

    def take(self, entries: Ints) -> "Sample":
        """Return these entries, in the shape of `entries`."""
        return Sample(**{n: getattr(self, n)[..., entries] for n in self.__struct_fields__})

    def drawn(self) -> Floats:
        return self.estimate + self.noise * np.where(self.noise > 0, self.above, self.below) / REACH


def draw_count(figures: int) -> int:
    """Return how many draws to make. A mean over many figures needs fewer."""
    return int(np.clip(_FIGURES_DRAWN // max(figures, 1), 200, 4000))


def exclusive_noise(rng: np.random.Generator, draws: int, shares: Floats, cells: Ints) -> Floats:
    """Return noise for shares that compete within their cell, as a multinomial's do."""
    cells, roots = combine([cells]), np.sqrt(shares.clip(0, 1) * 0.98 + 1e-4)
    roots /= np.sqrt(np.maximum(np.bincount(cells, roots**2), 1))[cells]
    rest = np.sqrt(np.maximum(1 - np.bincount(cells, roots**2), 0))
    own = rng.standard_normal((draws, len(cells)))
    common = own @ summing(cells, roots).T + rest * rng.standard_normal((draws, len(rest)))
    return np.asarray((own - roots * common[:, cells]) / np.sqrt(1 - roots**2))


class Metric(Struct, frozen=True):
    """A distance: the `size` of some `gaps`, both along the last axis."""

    name: str
    gaps: Callable[[Floats, Floats], Floats]
    size: Callable[[Floats], Floats]


def _total(gaps: Floats) -> Floats:
    return np.asarray(np.einsum("...k->...", np.abs(gaps)))


def _length(gaps: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("...k,...k->...", gaps, gaps)))


def _signed_roots(ours: Floats, theirs: Floats) -> Floats:
    middle = (ours + theirs) / 2
    terms = (rel_entr(ours, middle) + rel_entr(theirs, middle)) / (2 * np.log(2))
    return np.asarray(np.sign(ours - theirs) * np.sqrt(np.maximum(terms, 0)))


TOTAL_VARIATION = Metric("total_variation", lambda p, q: (p - q) / 2, _total)
JENSEN_SHANNON = Metric("jensen_shannon", _signed_roots, _length)
WASSERSTEIN = Metric("wasserstein", lambda p, q: np.cumsum(p - q, axis=-1)[..., :-1], _total)
GAP = Metric("mean_absolute_gap", lambda p, q: p - q, _total)
CORRELATION = "correlation"


class Distances(Struct, frozen=True, kw_only=True):
    """The arrays have an entry for each cell, and from `excess` on a row of them for each draw."""

    estimate: Floats
    nearest: Floats  # that the unknown answers allow
    farthest: Floats
    floor: Floats
    excess: Floats  # what noise may have added
    shortfall: Floats  # or taken away
    chance: Floats  # the distance that noise gives where there is none

    def means(self, cells: Ints, groups: Ints) -> "Distances":
        """Return the mean of each group, given the pairs of a cell and a group that it is in."""
        average = summing(groups, 1 / np.bincount(groups)[groups])
        arrays = {name: getattr(self, name) for name in self.__struct_fields__}
        return Distances(**{name: (average @ one.T[cells]).T for name, one in arrays.items()})

    @property
    def low(self) -> Floats:
        return np.asarray(np.maximum(self.nearest - _most(self.excess), 0))

    @property
    def high(self) -> Floats:
        return self.farthest + _most(self.shortfall)

    @property
    def p(self) -> Floats:
        """The chance of so great a distance under none, by a gamma with the draws' moments."""
        mean, variance = self.chance.mean(axis=0), np.maximum(self.chance.var(axis=0), TINY**2)
        return np.asarray(gammaincc(mean**2 / variance, self.nearest * mean / variance))


def _most(errors: Floats) -> Floats:
    """Return the upper limit of some errors. A lopsided interval's drift may only widen it."""
    limit = np.quantile(errors, (1 + CONFIDENCE) / 2, axis=0)
    return np.asarray(limit - np.minimum(errors.mean(axis=0), 0))


class Contest:
    """A model's figures against people's. Both have a row for each cell.

    A row is a whole distribution, or else one rate, mean or effect.
    """

    def __init__(
        self, model: Sample, people: Sample, rng: np.random.Generator, *, are_shares: bool
    ) -> None:
        self.model, self.people = model, people
        width = model.estimate.shape[1]
        self._drawn = [_whole(one) if width > 1 else one.drawn() for one in (model, people)]
        self.alike = [_alike(one, people.estimate, rng, are_shares) for one in (model, people)]
        # The unknown answers all take one value, which is each value in turn.
        corners = np.eye(width) if width > 1 else np.array([[0], [1]])
        is_known = not (model.up.any() or model.down.any())
        moves = np.where(corners[: 1 if is_known else None, None], model.up, -model.down)
        self._corners = (model.estimate + moves).clip(*((0, 1) if are_shares else (-np.inf, None)))

    def distances(self, metric: Metric) -> Distances:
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
        """Return the correlation over some cells, its limits, and its mean under equal figures.

        Each outcome is centred, so that matching how common it is counts for nothing. The interval
        is Fisher's, widened for the noise that weakens a correlation and for the unknown answers.
        """
        groups = combine([outcomes[cells]])
        average = summing(groups, 1 / np.bincount(groups)[groups])

        def centred(figures: Floats) -> Floats:
            own = figures[..., cells, 0].T
            return np.asarray((own - (average @ own)[groups]).T)

        model, people = self.model, self.people
        ours, theirs = centred(model.estimate), centred(people.estimate)
        if (dimensions := len(cells) - groups.max() - 1) < 2 or _length(theirs) < TINY:
            return np.nan, np.nan, np.nan, np.nan
        floor = float(np.nan_to_num(_cosine(*map(centred, self.alike))).mean())
        if _length(ours) < TINY:
            return np.nan, np.nan, np.nan, floor
        estimate, reach = float(_cosine(ours, theirs)), REACH / np.sqrt(max(dimensions - 2, TINY))
        ends = np.tanh(np.arctanh(estimate * (1 - TINY)) + np.array([-reach, reach]))
        signal = 1.0
        for side, spread in ((model, ours), (people, theirs)):
            noise = (side.below + side.above)[cells, 0] / (2 * REACH)
            signal *= max(1 - float(_length(noise) / _length(spread)) ** 2, TINY) ** 0.5
        low, high = np.clip([min(ends[0], ends[0] / signal), max(ends[1], ends[1] / signal)], -1, 1)
        unknown = _length(np.maximum(model.down, model.up)[cells, 0]) / _length(ours)
        turn = np.arcsin(unknown) if unknown < 1 else np.pi
        low, high = np.cos(np.clip(np.arccos([low, high]) + np.array([turn, -turn]), 0, np.pi))
        return estimate, min(low, estimate), max(high, estimate), floor


def _cosine(ours: Floats, theirs: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        return np.asarray(((ours * theirs).sum(-1) / _length(ours) / _length(theirs)).clip(-1, 1))


def _whole(sample: Sample) -> Floats:
    """Return draws of distributions. The values that nobody gave share the allowance for one."""
    is_unseen = sample.estimate < TINY
    sharing = np.where(is_unseen, is_unseen.sum(axis=1, keepdims=True), 1)
    drawn = replace(sample, above=sample.above / np.sqrt(sharing)).drawn().clip(TINY**2)
    return np.asarray(drawn / _total(drawn)[..., None])


def _alike(side: Sample, truth: Floats, rng: np.random.Generator, are_shares: bool) -> Floats:
    """Return the figures that a sample as large as one side's would give, were `truth` its own."""
    draws = len(side.noise)
    if not are_shares:
        return np.asarray(truth + side.noise * (side.below + side.above) / (2 * REACH))
    is_exact = np.isinf(side.size)
    sizes = np.where(is_exact, 1, side.size.round().clip(1)).astype(int)
    if truth.shape[1] == 1:
        counts = rng.binomial(sizes, truth, (draws, *truth.shape))
    else:
        counts = rng.multinomial(sizes[:, 0], truth, (draws, len(truth)))
    return np.asarray(np.where(is_exact, truth, counts / sizes))
