"""People's figures and a model's, cell by cell, with the noise that sampling gives each."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from scipy import sparse
from scipy.special import ndtri

from panoptes.analysis.cells import CellMeans
from panoptes.analysis.groups import (
    TINY,
    Bools,
    Floats,
    Ints,
    combine,
    firsts,
    is_constant,
    numbered,
    summing,
)
from panoptes.analysis.intervals import CONFIDENCE
from panoptes.analysis.layout import Layout
from panoptes.analysis.rates import group_means, wilson
from panoptes.dataset.reference import Entry, Levels, level_key

CRITICAL_Z = float(ndtri((1 + CONFIDENCE) / 2))
_FIGURES_DRAWN = 400_000


class Sample(Struct, frozen=True, kw_only=True):
    """One model's or people's rates, means or effects, with their uncertainty.

    The arrays have an entry for each figure, and `noise` has a row of them for each draw.
    """

    estimate: Floats
    below: Floats  # how far its interval reaches down, for sampling alone
    above: Floats
    down: Floats  # how much farther the unknown answers take it
    up: Floats
    size: Floats  # as many independent answers would tell as much; infinite if it is exact
    noise: Floats  # standard normal, and correlated as the figures' errors are

    @property
    def low(self) -> Floats:
        """Return each figure's lower limit, allowing for sampling and for unknown answers."""
        return self.estimate - self.below - self.down

    @property
    def high(self) -> Floats:
        """Return each figure's upper limit, allowing for sampling and for unknown answers."""
        return self.estimate + self.above + self.up

    def take(self, entries: Ints) -> "Sample":
        """Return the figures at these indices, in the shape of `entries`."""
        return Sample(**{n: getattr(self, n)[..., entries] for n in self.__struct_fields__})

    def drawn(self) -> Floats:
        """Return random draws of the figures, each from its own sampling interval."""
        return (
            self.estimate
            + self.noise * np.where(self.noise > 0, self.above, self.below) / CRITICAL_Z
        )


def draw_count(figures: int) -> int:
    """Return how many random draws to make of so many figures. A mean over many needs fewer."""
    return int(np.clip(_FIGURES_DRAWN // max(figures, 1), 200, 4000))


def exclusive_noise(rng: np.random.Generator, draws: int, shares: Floats, cells: Ints) -> Floats:
    """Return standard normal draws that are correlated within a cell as multinomial shares are."""
    cells, roots = combine([cells]), np.sqrt(shares.clip(0, 1) * 0.98 + 1e-4)
    roots /= np.sqrt(np.maximum(np.bincount(cells, roots**2), 1))[cells]
    rest = np.sqrt(np.maximum(1 - np.bincount(cells, roots**2), 0))
    own = rng.standard_normal((draws, len(cells)))
    common = own @ summing(cells, roots).T + rest * rng.standard_normal((draws, len(rest)))
    return np.asarray((own - roots * common[:, cells]) / np.sqrt(1 - roots**2))


class NoiseSource(Struct, frozen=True):
    """The random generator and the number of draws for one side of a comparison."""

    rng: np.random.Generator
    count: int

    def noise(self, entries: Sequence[Entry], shares: Floats | None) -> Floats:
        """Return standard normal draws for some entries, correlated as their errors are.

        `shares` are given if the outcomes of one cell are mutually exclusive.

        Effects of one factor err together, as far as they have a level in common.
        """
        if entries[0].contrast:
            keys = [
                (e.outcome, e.cell, e.contrast[0], at) for e in entries for at in e.contrast[1:]
            ]
            levels = numbered(keys)
            own = self.rng.standard_normal((self.count, levels.max() + 1))
            return np.asarray((own[:, levels[::2]] - own[:, levels[1::2]]) / np.sqrt(2))
        if shares is None:
            return self.rng.standard_normal((self.count, len(entries)))
        return exclusive_noise(self.rng, self.count, shares, numbered([e.cell for e in entries]))


def spelt_as(layout: Layout, entries: Sequence[Entry]) -> list[Entry]:
    """Return the reference's entries with each level spelt as the study spells it."""
    spellings = {
        (factor.name, key): level
        for factor in layout.factors
        for level in factor.levels
        for key in (level_key(level), level)
    }

    def spelt(factor: str, level: str) -> str:
        """Return the study's spelling of a factor's level, or `level` if the study lacks it."""
        return spellings.get((factor, level)) or spellings.get((factor, level_key(level)), level)

    return [
        replace(
            entry,
            cell=tuple((factor, spelt(factor, level)) for factor, level in entry.cell),
            contrast=(
                *entry.contrast[:1],
                *(spelt(entry.contrast[0], level) for level in entry.contrast[1:]),
            ),
        )
        for entry in entries
    ]


def peoples_sample(
    entries: Sequence[Entry], draws: NoiseSource, *, sd: float | None, are_exclusive: bool
) -> Sample:
    """Return people's published rates, means or effects, with their sampling errors.

    One with neither `n` nor an error is taken as exact. `sd` is the spread of one answer, for a
    mean that states none, and is None for shares. `are_exclusive` says whether the outcomes of one
    cell are mutually exclusive.
    """
    estimate, n, se, spread = np.array([(e.estimate, e.n, e.se, e.sd) for e in entries]).T
    n = np.where(n > 0, n, np.inf)
    if entries[0].contrast or sd is not None:
        # An effect's `n` is taken to fall into two equal groups.
        spread = np.where(np.isnan(spread), 0.5 if sd is None else sd, spread)
        se = np.where(np.isnan(se), spread / np.sqrt(n) * (2 if entries[0].contrast else 1), se)
        below = above = CRITICAL_Z * se
    else:
        with np.errstate(divide="ignore", invalid="ignore"):
            implied = estimate * (1 - estimate) / se**2
        n = np.where(implied > 0, implied, n)
        low, high = wilson(estimate, n, np.array(CRITICAL_Z))
        below, above = estimate - low, high - estimate
    none, noise = np.zeros(len(n)), draws.noise(entries, estimate if are_exclusive else None)
    return Sample(
        estimate=estimate, below=below, above=above, down=none, up=none, size=n, noise=noise
    )


def places_in(layout: Layout, cells: Sequence[Levels]) -> Ints:
    """Return the index in `cells` of the combination of levels that each row has, or -1.

    All of `cells` must name the same factors.
    """
    factors = {factor.name: factor for factor in layout.factors}
    columns = [np.zeros(len(cells) + len(layout.turns), dtype=np.intp)]
    for at, (name, _) in enumerate(cells[0]):
        if name not in factors:
            return np.full(len(layout.turns), -1)
        codes = {level: code for code, level in enumerate(factors[name].levels)}
        wanted = [codes.get(cell[at][1], len(codes)) for cell in cells]
        columns.append(np.concatenate([wanted, factors[name].shown_codes]))
    keys = combine(columns)
    places = np.full(keys.max() + 1, -1)
    places[keys[: len(cells)]] = np.arange(len(cells))
    return places[keys[len(cells) :]]


def by_factors(cells: Sequence[Levels]) -> list[list[Levels]]:
    """Return the distinct cells in groups that name the same factors, and so cannot overlap."""
    groups = defaultdict(list)
    for cell in dict.fromkeys(cells):
        groups[tuple(name for name, _ in cell)].append(cell)
    return list(groups.values())


def models_sample(
    cells: CellMeans, entries: Sequence[Entry], draws: NoiseSource, *, are_exclusive: bool
) -> Sample:
    """Return one model's rate or mean for each entry, which is NaN where it has no known answer."""
    columns = {outcome: at for at, outcome in enumerate(cells.outcomes.outcome)}
    figures = np.full((6, len(entries)), np.nan)
    # Rows of clusters' scores: the cluster, the entry, and the score.
    scores: list[tuple[Ints, Ints, Floats]] = []
    for group in by_factors([entry.cell for entry in entries]):
        own = cells.select(lambda layout: places_in(layout, group) >= 0)  # noqa: B023
        if not len(own.weights):
            continue
        present, groups = np.unique(places_in(own.layout, group), return_inverse=True)
        rows = {group[place]: row for row, place in enumerate(present)}
        slots = np.full((len(present), len(columns)), -1)
        for at, entry in enumerate(entries):
            if entry.cell in rows:
                slots[rows[entry.cell], columns[entry.outcome]] = at
        own = _sampled_within(own, groups)
        found = _group_figures(own, groups, present, group)
        figures[:, slots[slots >= 0]] = found[:, slots >= 0]
        scores += _cluster_scores(own, groups, found[0], slots)
    estimate, below, above, down, up, size = figures
    noise = draws.noise(entries, np.nan_to_num(estimate) if are_exclusive else None)
    if scores:
        noise = _clustered_noise(draws, noise, *map(np.concatenate, zip(*scores, strict=True)))
    return Sample(
        estimate=estimate, below=below, above=above, down=down, up=up, size=size, noise=noise
    )


def _sampled_within(cells: CellMeans, groups: Ints) -> CellMeans:
    """Return the cells, without clustering their errors by any factor that is fixed in a group."""
    layout = cells.layout
    if layout.unit_problem:
        return cells
    samples = [one for one in layout.samples if not is_constant(one.codes, within=groups)]
    is_fixed = layout.cluster and is_constant(layout.cluster.codes, within=groups)
    layout = replace(layout, samples=tuple(samples), cluster=None if is_fixed else layout.cluster)
    if layout.cluster:  # among options, the cluster is also the last of the samples
        samples = [one for one in samples if one.name != layout.cluster.name]
    return replace(cells, layout=replace(layout, samples=tuple(samples)))


def _group_figures(
    cells: CellMeans, groups: Ints, present: Ints, group: Sequence[Levels]
) -> Floats:
    """Return each group's estimates, limits and sizes: every array of a `Sample` but `noise`."""
    found, outcomes = group_means(cells, groups, ""), cells.outcomes
    estimate = found["estimate"]
    low, high = _or_whole_scale(found, cells)
    least, most = low, high
    if cells.filled:
        among, own = np.unique(places_in(cells.planned.layout, group), return_inverse=True)
        ends = [group_means(_sampled_within(end, own), own, "") for end in cells.filled]
        rows = among.searchsorted(present)
        is_unknown = (ends[0]["mean"] < ends[1]["mean"])[rows]
        lowest, highest = _or_whole_scale(ends[0], cells)[0], _or_whole_scale(ends[1], cells)[1]
        is_open = is_unknown & outcomes.unbounded
        least = np.where(is_open, np.nan, np.minimum(low, lowest[rows]))
        most = np.where(is_open, np.nan, np.maximum(high, highest[rows]))
    size = np.broadcast_to(
        _effective_sizes(cells, groups, estimate, found["se"])[:, None], estimate.shape
    )
    return np.array([estimate, estimate - low, high - estimate, low - least, most - high, size])


def _or_whole_scale(found: Mapping[str, Floats], cells: CellMeans) -> tuple[Floats, Floats]:
    """Return the confidence limits of some means, or the scale's ends for a mean that has none."""
    ends = cells.outcomes.lowest, cells.outcomes.highest
    low, high = (np.where(np.isfinite(end), end, np.nan) for end in ends)
    is_known = np.isfinite(found["low"])
    return np.where(is_known, found["low"], low), np.where(is_known, found["high"], high)


def _effective_sizes(cells: CellMeans, groups: Ints, shares: Floats, se: Floats) -> Floats:
    """Return each group's effective sample size: how many independent answers give its error."""
    parts = cells.weights / np.bincount(groups, cells.weights)[groups]
    answers = units = 1 / np.bincount(groups, parts**2 / cells.sizes)
    for way in _clusterings(cells.layout):
        pairs = combine([groups, way])
        squares = np.bincount(groups[firsts(pairs)], np.bincount(pairs, parts) ** 2)
        units = np.minimum(units, 1 / squares)
    variance = np.nansum(se**2, axis=1)
    implied = 1 + (shares * (1 - shares)).sum(axis=1) / np.maximum(variance, TINY**2)
    return np.where(variance > TINY**2, implied.clip(1, answers), units)


def _clusterings(layout: Layout) -> list[Ints]:
    """Return each grouping of a layout's rows that its errors are clustered by."""
    ways = [sample.clusters(layout.vignettes) for sample in layout.samples]
    return [layout.cluster.codes, *ways] if layout.cluster else ways


def _cluster_scores(
    cells: CellMeans, groups: Ints, means: Floats, slots: Ints
) -> Iterator[tuple[Ints, Ints, Floats]]:
    """Yield what each cluster, such as a persona, adds to each mean: cluster, entry and score."""
    shares = (cells.weights / np.bincount(groups, cells.weights)[groups])[:, None]
    residuals, deviations, ways = (
        cells.means - means[groups],
        cells.deviations,
        _clusterings(cells.layout),
    )
    parts = [(way, groups, shares * residuals) for way in ways]
    if not ways and deviations.conversations is not None:
        rows = deviations.cells
        strays = np.where(cells.counts[rows, None] < 2, residuals[rows], deviations.values)
        parts.append((deviations.conversations, groups[rows], shares[rows] * strays))
    for number, (units, own, values) in enumerate(parts):
        pairs = combine([units, own])
        first, sums = firsts(pairs), summing(pairs) @ values
        entries = slots[own[first]]
        owners = np.broadcast_to((units[first] * len(parts) + number)[:, None], entries.shape)
        yield owners[entries >= 0], entries[entries >= 0], sums[entries >= 0]


def _clustered_noise(
    draws: NoiseSource, plain: Floats, units: Ints, entries: Ints, scores: Floats
) -> Floats:
    """Return standard normal draws correlated as the clusters' scores are, or else `plain` ones."""
    units, lengths = combine([units]), np.sqrt(np.bincount(entries, scores**2, plain.shape[1]))
    varies: Bools = lengths > TINY
    scores = scores / np.where(varies, lengths, 1)[entries]
    matrix = sparse.csr_array((scores, (entries, units)), (len(lengths), units.max() + 1))
    if matrix.shape[1] > matrix.shape[0]:  # a root of the correlations is then the smaller
        sizes, axes = np.linalg.eigh((matrix @ matrix.T).toarray())
        matrix = axes * np.sqrt(sizes.clip(0))
    noise = matrix @ draws.rng.standard_normal((matrix.shape[1], draws.count))
    return np.where(varies, noise.T, plain)


def effects_sample(rows: Floats, entries: Sequence[Entry], draws: NoiseSource) -> Sample:
    """Return a model's effects as a `Sample`, from rows of their estimates, limits and p-values."""
    estimate, low, high, least, most, _ = rows.T
    return Sample(
        estimate=estimate,
        below=estimate - low,
        above=high - estimate,
        down=np.maximum(low - least, 0),
        up=np.maximum(most - high, 0),
        size=np.full(len(rows), np.inf),
        noise=draws.noise(entries, None),
    )
