"""The mean of each outcome in each group of responses, with its clustered error and interval."""

import numpy as np
from msgspec import Struct
from scipy.special import stdtrit

from panoptes.analysis.layout import CONFIDENCE, Floats, Ints, Scores, combine, firsts, summing

NOTHING = 1e-9
# With less variation than about this many events give, residuals understate the error.
_FEW_EVENTS = 3


class Means(Struct, frozen=True):
    """A row for each group, and in the first four a column for each outcome."""

    mean: Floats
    se: Floats  # CR2; NaN for a group with one cluster
    rare: Floats  # the variance of one more event, where events are too few to show their own
    unchecked: Floats  # the same, for a model coder's misses
    df: Floats
    n: Ints
    effective: Floats  # as many independent responses would tell as much
    clusters: Ints


def group_means(scores: Scores, groups: Ints, clusters: Ints) -> Means:
    """`groups` numbers the rows of `scores` from 0, with no gaps."""
    n = np.bincount(groups)
    share = scores.weights / np.bincount(groups, scores.weights)[groups]
    average = summing(groups, share)
    mean = average @ scores.values
    residuals = scores.values - mean[groups]

    # For a mean, a cluster's leverage is its share of the group, and CR2 has a closed form.
    parts = combine([groups, clusters])
    owner = groups[firsts(parts)]
    count = np.bincount(owner)
    leverage = np.bincount(parts, share)
    left = np.where(count[owner] > 1, 1 - leverage, np.nan)
    variance = summing(owner, 1 / left) @ (summing(parts, share) @ residuals) ** 2
    tied = leverage**2 / left
    spread = np.bincount(owner, leverage**2 - tied**2) + np.bincount(owner, tied) ** 2

    events = (average @ residuals**2) * n[:, None]
    effective = np.clip(n / _design_effect(variance * n[:, None] ** 2, events), count, n)
    rare = np.where(events < _FEW_EVENTS, 1 / effective[:, None] ** 2, 0.0)
    unchecked = np.zeros_like(mean) if scores.misses is None else _unchecked(scores.misses, groups)
    return Means(mean, np.sqrt(variance), rare, unchecked, 1 / spread, n, effective, count)


def _design_effect(clustered: Floats, independent: Floats) -> float:
    """How many events tend to come at once, over all outcomes. Unseen ones may fill a cluster."""
    known = np.isfinite(clustered)
    seen = independent[known].sum()
    return max(clustered[known].sum() / seen, 1) if seen >= _FEW_EVENTS else np.inf


def _unchecked(misses: Floats, groups: Ints) -> Floats:
    """NaN for a group in which people checked nothing: its bias is unknown."""
    total = summing(groups)
    checked = total @ np.isfinite(misses)
    seen = total @ np.nan_to_num(misses) ** 2
    one_more = 1 / np.where(checked > 0, checked, np.nan) ** 2
    return np.where(seen < _FEW_EVENTS, one_more, 0.0)


def critical(df: Floats | float) -> Floats:
    """How many standard errors an interval reaches to either side."""
    return np.asarray(stdtrit(df, (1 + CONFIDENCE) / 2))


def wilson(rate: Floats, n: Floats | float, reach: Floats) -> tuple[Floats, Floats]:
    """Wilson's interval, at an effective `n` and with `reach` in the place of 1.96."""
    pull = reach**2 / n
    centre = (rate + pull / 2) / (1 + pull)
    half = np.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    return np.clip(centre - half, 0, rate), np.clip(centre + half, rate, 1)


def bounded(means: Means, scores: Scores) -> tuple[Floats, Floats, Floats, Floats]:
    """Each mean, its error, and an interval that stays on the scale and never has no width."""
    lowest, highest = scores.scale.bounds
    span = highest - lowest
    se = np.sqrt(means.se**2 + means.unchecked)
    rate = np.clip(np.round((means.mean - lowest) / span, 13), 0, 1)
    spread = rate * (1 - rate)
    with np.errstate(divide="ignore", invalid="ignore"):
        size = np.where(spread < NOTHING, span / se, spread * (span / se) ** 2)
    size = np.where(means.se < NOTHING, means.effective[:, None], size)
    if not scores.scale.ordinal:
        size = np.minimum(size, means.n[:, None])
    size[np.isnan(se)] = np.nan
    low, high = wilson(rate, size, critical(means.df)[:, None])
    mean = np.where(np.isnan(means.unchecked), np.nan, lowest + span * rate)
    return mean, se, lowest + span * low, lowest + span * high
