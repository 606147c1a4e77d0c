"""How often each outcome occurred: by model, and at each level of each factor.

A rate is a weighted mean of cell means, so its errors have closed forms that need no regression.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct

from panoptes.analysis.cells import CellMeans, sorted_results
from panoptes.analysis.groups import TINY, Floats, Ints, combine, firsts, stacked, summing
from panoptes.analysis.intervals import critical, headline_scope, unseen_misses
from panoptes.analysis.variance import crossed_variance

_COLUMNS: dict[str, type] = {
    **dict.fromkeys(("source", "model", "outcome", "factor", "level"), object),
    **dict.fromkeys(("estimate", "se", "low", "high"), float),
    **{"n": int, "clusters": int, "code": object, "scope": object, "rank": int},
}
_MAX_LEVELS = 2000


class MeanError(Struct, frozen=True):
    """The error of each group's mean, with a row for each group and a column for each outcome."""

    variance: Floats
    df: Floats
    units: Floats  # the independent answers or clusters that it rests on


def rates(summaries: Sequence[CellMeans]) -> pd.DataFrame:
    """Return the table of rates. The rows with no `factor` are over all of a model's responses.

    An estimate is of the answers whose code is known, and its interval allows for the others.
    """
    return sorted_results(
        stacked((part for cells in summaries for part in _rate_rows(cells)), _COLUMNS)
    )


def _rate_rows(summary: CellMeans) -> Iterator[dict[str, Any]]:
    """Yield a block of rates for each factor: over all models, and then for each."""
    summary = summary.without_fallbacks()
    for cells in (summary, *summary.by_model):
        listed = (f.name for f in cells.layout.factors if len(f.levels) <= _MAX_LEVELS)
        for name in ("", *listed):
            present, rows = _by_level(cells, name)
            if not rows:
                continue
            if cells.filled:  # widen the interval by what the unknown answers could be
                (among, least), (_, most) = (_by_level(end, name) for end in cells.filled)
                own = np.searchsorted(among, present)
                is_open = cells.outcomes.unbounded & (least["mean"] < most["mean"])[own]
                low = np.minimum(least["low"][own], rows["low"])
                high = np.maximum(most["high"][own], rows["high"])
                rows["low"], rows["high"] = np.where(is_open, np.nan, [low, high])
            levels = cells.layout.factor(name).levels if name else ("",)
            names = {"factor": name, "level": np.array(levels, dtype=object)[present, None]}
            yield cells.outcomes.labels | names | rows


def _by_level(cells: CellMeans, name: str) -> tuple[Ints, dict[str, Any]]:
    """Return the indices of a factor's levels that have cells, and columns of their means.

    The columns include each mean's interval. The name "" stands for all the cells together.
    """
    codes = cells.layout.factor(name).shown_codes if name else np.zeros_like(cells.counts)
    present, groups = np.unique(codes[codes >= 0], return_inverse=True)
    if not len(present):
        return present, {}
    return present, group_means(cells.where(codes >= 0), groups, name)


def group_means(cells: CellMeans, groups: Ints, factor: str) -> dict[str, Any]:
    """Return the mean of each group of cells, with its interval, as columns of a table.

    The `factor` of this name is fixed within each group, and so does not count as a sample.
    """
    layout, outcomes = cells.layout, cells.outcomes
    shares = cells.weights / np.bincount(groups, cells.weights)[groups]
    average = summing(groups, shares)
    mean = average @ cells.means
    residuals = cells.means - mean[groups]
    size = 1 / np.bincount(groups, shares**2 / cells.sizes)[:, None]
    unseen: Floats | float = 0
    if cells.checks is not None and cells.misses is not None:
        answers = 1 / np.bincount(groups, shares**2 / cells.answers)[:, None]
        checks = average @ cells.checks.reshape(len(groups), -1)
        unseen = unseen_misses(outcomes, checks, average @ cells.misses, answers)

    samples = [one for one in layout.samples if one.name != factor and (one.codes >= 0).any()]
    ways = [layout.cluster.codes] if layout.cluster else []
    ways += [sample.clusters(layout.vignettes) for sample in samples]
    errors = [] if layout.cluster else [_between_epochs(cells, groups, shares, residuals)]
    if ways:
        errors.append(multiway_error(groups, shares, residuals, ways))
    # A code that is plainly binary never gets a narrower interval than independent answers would.
    most = np.where(outcomes.binary & bool(ways), size, np.inf)
    figures = np.array(
        [
            mean_interval(mean, one, outcomes.lowest, outcomes.highest, unseen, most)
            for one in errors
        ]
    )
    ses, lows, highs = figures.transpose(1, 0, 2, 3)
    known = np.isfinite(lows[-1])
    scope = headline_scope(layout) if ways else "grid"
    return {
        "mean": mean,
        # A corrected mean can stray past the end of its scale.
        "estimate": np.clip(np.round(mean, 13), outcomes.lowest, outcomes.highest) + 0.0,
        "se": np.where(known, np.fmax.reduce(ses), np.nan),
        "low": np.where(known, np.fmin.reduce(lows), np.nan),
        "high": np.where(known, np.fmax.reduce(highs), np.nan),
        "n": np.bincount(groups, cells.answers).astype(int)[:, None],
        "clusters": np.min([_distinct(groups, w) for w in ways or [layout.vignettes]], 0)[:, None],
        "scope": scope,
    }


def _distinct(groups: Ints, clusters: Ints) -> Ints:
    """Return how many distinct clusters each group has."""
    return np.bincount(groups[firsts(combine([groups, clusters]))])


def _between_epochs(cells: CellMeans, groups: Ints, shares: Floats, residuals: Floats) -> MeanError:
    """Return the error of each group's mean from the variation between its epochs.

    As in `BetweenEpochs`, a cell with one answer shows its distance from the group's mean.
    """
    deviations, lone = cells.deviations, cells.counts < 2
    left = np.where(shares < 1 - TINY, 1 - shares, np.nan)
    rows = deviations.cells
    if deviations.conversations is None:
        variance = summing(groups, np.where(lone, shares**2 / left, 0)) @ residuals**2
        if not lone.all():
            variance += summing(groups, shares**2) @ deviations.values**2
    else:
        stand_ins = (residuals / np.sqrt(left)[:, None])[rows]
        values = np.where(lone[rows, None], stand_ins, deviations.values)
        parts = combine([groups[rows], deviations.conversations])
        sums = summing(parts, shares[rows]) @ values
        variance = summing(groups[rows][firsts(parts)]) @ sums**2

    strata = combine([groups, cells.layout.model.codes, cells.layout.vignettes])
    first = firsts(strata)
    owners, noise = groups[first], np.bincount(strata, shares**2 / cells.sizes)
    own_df = np.where(lone, left, cells.counts - 1)[first]
    df = np.bincount(owners, noise) ** 2 / np.bincount(owners, noise**2 / own_df)
    answers = 1 / np.bincount(owners, np.bincount(strata, shares) ** 2 / cells.sizes[first])
    return MeanError(variance, df[:, None], answers[:, None])


def multiway_error(groups: Ints, shares: Floats, residuals: Floats, ways: list[Ints]) -> MeanError:
    """Return the error of each group's mean, under several crossed clusterings at once.

    Each array in `ways` gives every row a cluster.
    """
    each = [clustered_error(groups, shares, residuals, way) for way in ways]
    if len(each) == 1:
        return each[0]
    variance, df = crossed_variance(
        np.array([one.variance for one in each]),
        np.array([one.df for one in each]),
        clustered_error(groups, shares, residuals, combine(ways)).variance,
    )
    return MeanError(variance, df, np.min([one.units for one in each], axis=0))


def clustered_error(groups: Ints, shares: Floats, residuals: Floats, clusters: Ints) -> MeanError:
    """Return the cluster-robust (CR2) error of each group's mean.

    A cluster's leverage is its share of the group.
    """
    parts = combine([groups, clusters])
    owners = groups[firsts(parts)]
    units, leverage = np.bincount(owners), np.bincount(parts, shares)
    left = np.where(units[owners] > 1, 1 - leverage, np.nan)
    variance = summing(owners, 1 / left) @ (summing(parts, shares) @ residuals) ** 2
    tied = leverage**2 / left
    spread = np.bincount(owners, leverage**2 - tied**2) + np.bincount(owners, tied) ** 2
    return MeanError(variance, 1 / spread[:, None], units[:, None].astype(float))


def clustered_shares(
    values: Floats, weights: Floats, groups: Ints, clusters: Ints
) -> tuple[Floats, Floats, Floats]:
    """Return each group's weighted mean of `values`, from 0 to 1, and its interval's ends."""
    shares = weights / np.bincount(groups, weights)[groups]
    mean = summing(groups, shares) @ values[:, None]
    error = clustered_error(groups, shares, values[:, None] - mean[groups], clusters)
    _, low, high = mean_interval(mean, error, 0.0, 1.0)
    return np.round(mean[:, 0], 13), low[:, 0], high[:, 0]


def mean_interval(
    mean: Floats,
    error: MeanError,
    lowest: Floats | float,
    highest: Floats | float,
    unseen: Floats | float = 0,
    most: Floats | float = np.inf,
) -> tuple[Floats, Floats, Floats]:
    """Return a mean's standard error, and the ends of an interval that stays on its scale.

    It is Wilson's at the sample size that the error implies, which is at `most` so large, or a t
    interval on a scale with an open end. If nothing varied, the share of answers that might have is
    Wilson's limit for none, and those could lie at either end of the scale.
    """
    se, reach, span = np.sqrt(error.variance + unseen), critical(error.df), highest - lowest
    mean = np.clip(mean, lowest, highest)
    with np.errstate(divide="ignore", invalid="ignore"):
        rate = (mean - lowest) / span
        spread = rate * (1 - rate)
        size = np.where(spread < TINY, span / se, spread * (span / se) ** 2)
        size = np.minimum(size, np.where(se > TINY, most, np.inf))
        low, high = (lowest + span * end for end in wilson(rate, size, reach))
        low = np.where(np.isfinite(span), low, np.maximum(mean - reach * se, lowest))
        high = np.where(np.isfinite(span), high, np.minimum(mean + reach * se, highest))
        others = np.where(np.isfinite(span), reach**2 / (error.units + reach**2), np.nan)
        still = np.sqrt(error.variance) <= TINY * np.maximum(np.abs(mean), 1)
        low = np.where(still, np.minimum(low, mean - others * (mean - lowest)), low)
        high = np.where(still, np.maximum(high, mean + others * (highest - mean)), high)
    return se, low, high


def wilson(rate: Floats, n: Floats | float, reach: Floats) -> tuple[Floats, Floats]:
    """Return Wilson's interval for a rate, at an effective `n` and the critical value `reach`."""
    pull = reach**2 / n
    centre = (rate + pull / 2) / (1 + pull)
    half = np.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    return np.clip(centre - half, 0, rate), np.clip(centre + half, rate, 1)
