"""The two sides of a comparison: people's published figures, and a model's in the same cells."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace
from scipy import sparse

from panoptes.analysis.cells import CellMeans
from panoptes.analysis.groups import (
    TINY,
    Bools,
    Floats,
    Ints,
    combine,
    firsts,
    is_constant,
    summing,
)
from panoptes.analysis.layout import FactorColumn, Layout
from panoptes.analysis.people.distances import REACH, Sample, exclusive_noise
from panoptes.analysis.rates import group_means, wilson
from panoptes.dataset.reference import Cell, Entry, level_key


class Draws(Struct, frozen=True):
    """The source of one comparison's noise."""

    rng: np.random.Generator
    count: int

    def noise(self, entries: Sequence[Entry], shares: Floats | None) -> Floats:
        """Return noise for some entries, given their `shares` if those of a cell are exclusive.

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


def numbered(keys: Sequence[object]) -> Ints:
    """Number the distinct keys from 0, in the order in which they first appear."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.intp)


def spelt_as(layout: Layout, entries: Sequence[Entry]) -> list[Entry]:
    """Return the entries with the layout's own spelling of each level that it has."""
    spellings = {
        (factor.name, key): level
        for factor in layout.factors
        for level in factor.levels
        for key in (level_key(level), level)
    }

    def spelt(factor: str, level: str) -> str:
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
    entries: Sequence[Entry], draws: Draws, *, sd: float | None, are_exclusive: bool
) -> Sample:
    """Return people's figures. One with neither `n` nor an error is taken as exact.

    Args:
        entries: Rates, means or effects.
        draws: The source of their noise.
        sd: For a mean that states none, that of one answer. None if the entries are shares.
        are_exclusive: Whether the outcomes of one cell compete.
    """
    estimate, n, se, spread = np.array([(e.estimate, e.n, e.se, e.sd) for e in entries]).T
    n = np.where(n > 0, n, np.inf)
    if entries[0].contrast or sd is not None:
        # An effect's `n` is taken to fall into two equal groups.
        spread = np.where(np.isnan(spread), 0.5 if sd is None else sd, spread)
        se = np.where(np.isnan(se), spread / np.sqrt(n) * (2 if entries[0].contrast else 1), se)
        below = above = REACH * se
    else:
        with np.errstate(divide="ignore", invalid="ignore"):
            implied = estimate * (1 - estimate) / se**2
        n = np.where(implied > 0, implied, n)
        low, high = wilson(estimate, n, np.array(REACH))
        below, above = estimate - low, high - estimate
    none, noise = np.zeros(len(n)), draws.noise(entries, estimate if are_exclusive else None)
    return Sample(
        estimate=estimate, below=below, above=above, down=none, up=none, size=n, noise=noise
    )


def levels_of(factor: FactorColumn) -> Ints:
    """Return each row's level, or -1 where the model had not been shown it yet."""
    return factor.codes if factor.shown is None else np.where(factor.shown, factor.codes, -1)


def places_in(layout: Layout, cells: Sequence[Cell]) -> Ints:
    """Return the place of each row's cell among `cells`, which name the same factors, or -1."""
    factors = {factor.name: factor for factor in layout.factors}
    columns = [np.zeros(len(cells) + len(layout.turns), dtype=np.intp)]
    for at, (name, _) in enumerate(cells[0]):
        if name not in factors:
            return np.full(len(layout.turns), -1)
        codes = {level: code for code, level in enumerate(factors[name].levels)}
        wanted = [codes.get(cell[at][1], len(codes)) for cell in cells]
        columns.append(np.concatenate([wanted, levels_of(factors[name])]))
    keys = combine(columns)
    places = np.full(keys.max() + 1, -1)
    places[keys[: len(cells)]] = np.arange(len(cells))
    return places[keys[len(cells) :]]


def by_factors(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Return the distinct cells, in groups that name the same factors and so cannot overlap."""
    groups = defaultdict(list)
    for cell in dict.fromkeys(cells):
        groups[tuple(name for name, _ in cell)].append(cell)
    return list(groups.values())


def models_sample(
    cells: CellMeans, entries: Sequence[Entry], draws: Draws, *, are_exclusive: bool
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
        found = _figures(own, groups, present, group)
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
    """Return the cells without the samples of which a group has one level, as of its own item."""
    layout = cells.layout
    if layout.unit_problem:
        return cells
    samples = [one for one in layout.samples if not is_constant(one.codes, within=groups)]
    is_fixed = layout.cluster and is_constant(layout.cluster.codes, within=groups)
    layout = replace(layout, samples=tuple(samples), cluster=None if is_fixed else layout.cluster)
    if layout.cluster:  # among options, the cluster is also the last of the samples
        samples = [one for one in samples if one.name != layout.cluster.name]
    return replace(cells, layout=replace(layout, samples=tuple(samples)))


def _figures(cells: CellMeans, groups: Ints, present: Ints, group: Sequence[Cell]) -> Floats:
    """Return the first six arrays of a `Sample`, each with a row for each group."""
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
    size = np.broadcast_to(_sizes(cells, groups, estimate, found["se"])[:, None], estimate.shape)
    return np.array([estimate, estimate - low, high - estimate, low - least, most - high, size])


def _or_whole_scale(found: Mapping[str, Floats], cells: CellMeans) -> tuple[Floats, Floats]:
    """Return the limits of some means. One that rests on a single answer could lie anywhere."""
    ends = cells.outcomes.lowest, cells.outcomes.highest
    low, high = (np.where(np.isfinite(end), end, np.nan) for end in ends)
    is_known = np.isfinite(found["low"])
    return np.where(is_known, found["low"], low), np.where(is_known, found["high"], high)


def _sizes(cells: CellMeans, groups: Ints, shares: Floats, se: Floats) -> Floats:
    """Return how many independent answers would give each group's shares their error."""
    parts = cells.weights / np.bincount(groups, cells.weights)[groups]
    answers = units = 1 / np.bincount(groups, parts**2 / cells.sizes)
    for way in _ways(cells.layout):
        pairs = combine([groups, way])
        squares = np.bincount(groups[firsts(pairs)], np.bincount(pairs, parts) ** 2)
        units = np.minimum(units, 1 / squares)
    variance = np.nansum(se**2, axis=1)
    implied = 1 + (shares * (1 - shares)).sum(axis=1) / np.maximum(variance, TINY**2)
    return np.where(variance > TINY**2, implied.clip(1, answers), units)


def _ways(layout: Layout) -> list[Ints]:
    ways = [sample.clusters(layout.vignettes) for sample in layout.samples]
    return [layout.cluster.codes, *ways] if layout.cluster else ways


def _cluster_scores(
    cells: CellMeans, groups: Ints, means: Floats, slots: Ints
) -> Iterator[tuple[Ints, Ints, Floats]]:
    """Yield what each unit that answers in several cells, such as a persona, adds to each mean."""
    shares = (cells.weights / np.bincount(groups, cells.weights)[groups])[:, None]
    residuals, deviations, ways = cells.means - means[groups], cells.deviations, _ways(cells.layout)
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
    draws: Draws, plain: Floats, units: Ints, entries: Ints, scores: Floats
) -> Floats:
    """Return noise that is correlated as the units' scores are, and `plain` where none varied."""
    units, lengths = combine([units]), np.sqrt(np.bincount(entries, scores**2, plain.shape[1]))
    varies: Bools = lengths > TINY
    scores = scores / np.where(varies, lengths, 1)[entries]
    matrix = sparse.csr_array((scores, (entries, units)), (len(lengths), units.max() + 1))
    if matrix.shape[1] > matrix.shape[0]:  # a root of the correlations is then the smaller
        sizes, axes = np.linalg.eigh((matrix @ matrix.T).toarray())
        matrix = axes * np.sqrt(sizes.clip(0))
    noise = matrix @ draws.rng.standard_normal((matrix.shape[1], draws.count))
    return np.where(varies, noise.T, plain)


def models_effects(table: pd.DataFrame, entries: Sequence[Entry]) -> Floats:
    """Return a row for each entry: its estimate, readable limits, bounded limits and p-value.

    A long list's levels are compared only with its first. The gap between two of those effects
    gets both their errors, which errs on the wide side.
    """
    columns = ["estimate", "readable_low", "readable_high", "low", "high", "p"]
    table = table.dropna(subset="estimate")
    keys = zip(table.outcome, table.factor, table.level, table.baseline, strict=True)
    known = dict(zip(keys, table[columns].to_numpy(float), strict=True))
    first = {key[:2]: key[3] for key in reversed(known)}
    for (outcome, factor, level, baseline), row in list(known.items()):
        known[outcome, factor, baseline, level] = np.append(-row[[0, 2, 1, 4, 3]], row[5])
    found = np.full((len(entries), len(columns)), np.nan)
    for at, entry in enumerate(entries):
        factor, level, baseline = entry.contrast
        via = first.get(key := (entry.outcome, factor))
        if (*key, level, baseline) in known:
            found[at] = known[*key, level, baseline]
        elif (*key, level, via) in known and (*key, via, baseline) in known:
            steps = np.array([known[*key, level, via], known[*key, via, baseline]])
            reach = np.hypot(*(steps[:, 1:3] - steps[:, :1])) * (-1, 1)
            limits = steps[:, 0].sum() + reach
            bounded = limits + (steps[:, 3:5] - steps[:, 1:3]).sum(axis=0)
            found[at, :5] = steps[:, 0].sum(), *limits, *bounded
    return found


def effects_sample(rows: Floats, entries: Sequence[Entry], draws: Draws) -> Sample:
    """Return a model's effects, given the rows of `models_effects`."""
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
