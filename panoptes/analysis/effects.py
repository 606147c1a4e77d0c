"""What each factor did to each outcome, adjusted for the others, and how the models differ."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import astuple, replace
from scipy.special import stdtr
from statsmodels.stats.multitest import multipletests

from panoptes.analysis.layout import (
    POOLED,
    Bools,
    Factor,
    Layout,
    Scores,
    Source,
    by_model,
    clustered_by,
    is_constant,
)
from panoptes.analysis.means import NOTHING, Means, critical, group_means
from panoptes.analysis.regression import Contrast, Fit, Regression

MAX_LEVELS = 100  # a factor with more is adjusted for, but its levels are not compared
MAX_COLUMNS = 250
MAX_PAIRED_MODELS = 20  # more are each compared with the first

WIDENED = "widened: few events"
NO_RESPONSES = "not estimable: a level has no coded responses"
NOT_CHECKED = "not estimable: people coded no response at a level"
CONFOUNDED = "not estimable: confounded with "
ONE_CLUSTER = "no interval: it rests on a single cluster"


class Effect(Struct, frozen=True, gc=False):
    source: Source
    model: str
    outcome: str
    factor: str
    level: str
    baseline: str
    estimate: float
    se: float
    low: float
    high: float
    n: int
    clusters: int
    df: float
    p: float
    code: str
    note: str
    repeat: bool  # the same test as another row


class Roles(Struct, frozen=True):
    """What the regression does with each factor."""

    compared: tuple[Factor, ...]
    expanded: tuple[Factor, ...]  # adjusted for, with a column per level
    absorbed: Factor | None  # adjusted for, without columns
    ignored: tuple[Factor, ...]


def roles(factors: Sequence[Factor]) -> Roles:
    by_size = sorted(factors, key=lambda factor: len(factor.levels))
    absorbed = by_size.pop() if by_size and len(by_size[-1].levels) > MAX_LEVELS else None
    columns = np.cumsum([len(factor.levels) for factor in by_size])
    fitting = {f.name for f, total in zip(by_size, columns, strict=True) if total <= MAX_COLUMNS}
    chosen = [factor for factor in factors if factor.name in fitting]
    return Roles(
        compared=tuple(factor for factor in chosen if len(factor.levels) <= MAX_LEVELS),
        expanded=tuple(factor for factor in chosen if len(factor.levels) > MAX_LEVELS),
        absorbed=absorbed,
        ignored=tuple(factor for factor in by_size if factor.name not in fitting),
    )


def effects(layout: Layout, all_scores: Iterable[Scores]) -> pd.DataFrame:
    """Every contrast, with p-values adjusted over all the comparisons of its source."""
    rows = [astuple(effect) for scores in all_scores for effect in estimate(layout, scores)]
    table = pd.DataFrame(rows, columns=list(Effect.__struct_fields__))
    after = Effect.__struct_fields__.index("p")
    table.insert(after + 1, "p_holm", _adjusted(table, "holm"))
    table.insert(after + 2, "p_bh", _adjusted(table, "fdr_bh"))
    return table


def _adjusted(table: pd.DataFrame, method: str) -> "pd.Series[float]":
    adjusted = pd.Series(np.nan, index=table.index)
    for _, family in table.dropna(subset="p").groupby("source"):
        tests = family.p[~family.repeat].sort_values()
        # A repeat has the p-value of its original, so looking p-values up serves both.
        adjusted[family.index] = np.interp(family.p, tests, multipletests(tests, method=method)[1])
    return adjusted


def estimate(layout: Layout, scores: Scores) -> Iterator[Effect]:
    """The contrasts of one scale by one source: pooled, then for each model."""
    models = by_model(layout, scores)[1:]
    for table in dict.fromkeys([None, *(factor.within for factor in layout.factors)]):
        view = _view(layout, table)
        coded = view.take(scores.rows)
        shared = [
            Contrast(index, level, present[0])
            for index, factor in enumerate(roles(coded.factors).compared, start=1)
            if factor.within == table
            for present in [np.unique(factor.codes[factor.codes >= 0]).tolist()]
            for level in present[1:]
        ]
        between = _between(coded.model) if table is None else []
        pooled = list(_fitted(coded, scores, POOLED, shared + between))
        if len(models) == 1:
            yield from (replace(effect, repeat=True) for effect in pooled)
            yield from (replace(effect, model=models[0][0]) for effect in pooled)
        else:
            yield from pooled
            for model, own in models:
                yield from _fitted(view.take(own.rows), own, model, shared)


def _view(layout: Layout, table: str | None) -> Layout:
    """The layout for the factors within `table`, or for those that are within none.

    Adjusting for a table's rows would leave nothing of what describes them. So it is left out,
    and its rows, being what was assigned, are the clusters unless larger ones were chosen.
    """
    kept = tuple(f for f in layout.factors if f.within in (None, table) and f.name != table)
    clusters = layout.clusters
    for factor in layout.factors:
        if factor.name == table and is_constant(factor.codes, within=clusters):
            clusters = clustered_by(factor, clusters)
    return Layout(layout.model, kept, clusters)


def _between(model: Factor) -> list[Contrast]:
    present = np.unique(model.codes).tolist()
    pairs = list(combinations(present, 2))
    kept = pairs if len(present) <= MAX_PAIRED_MODELS else pairs[: len(present) - 1]
    return [Contrast(0, level, baseline) for baseline, level in kept]


def _fitted(
    layout: Layout, scores: Scores, model: str, contrasts: Sequence[Contrast]
) -> Iterator[Effect]:
    if not contrasts:
        return
    plan = roles(layout.factors)
    factors = (layout.model, *plan.compared)
    regression = Regression(
        scores.values, scores.weights, (*factors, *plan.expanded), layout.clusters, plan.absorbed
    )
    levels = [np.unique(factor.codes, return_inverse=True) for factor in factors]
    means = [group_means(scores, groups, layout.clusters) for _, groups in levels]
    scale = scores.scale
    span = scale.bounds[1] - scale.bounds[0]
    clusters = len(np.unique(layout.clusters))
    for contrast in contrasts:
        factor = factors[contrast.factor]
        sides = np.isin(levels[contrast.factor][0], (contrast.level, contrast.baseline))
        fit, notes = _honest(regression.fit(contrast), means[contrast.factor], sides)
        half = critical(fit.df) * fit.se
        value = np.round(fit.estimate, 12) + 0.0  # rounding error is no effect, nor is it -0
        low = np.maximum(value - half, np.minimum(value, -span))
        high = np.minimum(value + half, np.maximum(value, span))
        p = 2 * stdtr(fit.df, -np.abs(value / fit.se))
        for index, outcome in enumerate(scale.outcomes):
            yield Effect(
                source=scores.source,
                model=model,
                outcome=outcome,
                factor=factor.name,
                level=factor.levels[contrast.level],
                baseline=factor.levels[contrast.baseline],
                estimate=value[index],
                se=fit.se[index],
                low=low[index],
                high=high[index],
                n=len(scores.rows),
                clusters=clusters,
                df=fit.df,
                p=p[index],
                code=scale.code,
                note=notes[index],
                repeat=scale.mirrored and index == 1,
            )


def _honest(fit: Fit, means: Means, sides: Bools) -> tuple[Fit, list[str]]:
    """Widen the errors that too few events would understate, and say why a figure is missing."""
    outcomes = len(fit.estimate)
    if sides.sum() < 2:
        return fit, [NO_RESPONSES] * outcomes
    if fit.confounded_with:
        return fit, [CONFOUNDED + ", ".join(fit.confounded_with)] * outcomes
    unchecked = means.unchecked[sides].sum(axis=0)
    if np.isnan(unchecked).any():
        return Fit(unchecked, unchecked), [NOT_CHECKED] * outcomes
    if np.isnan(fit.df):
        return fit, [ONE_CLUSTER] * outcomes
    one_cluster_each = (1 / means.clusters[sides] ** 2).sum()
    rare = np.where(fit.se < NOTHING, one_cluster_each, means.rare[sides].sum(axis=0))
    extra = np.maximum(rare, unchecked)
    notes = [WIDENED if added else "" for added in extra]
    return Fit(fit.estimate, np.sqrt(fit.se**2 + extra), fit.df), notes
