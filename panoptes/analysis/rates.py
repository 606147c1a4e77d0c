"""How often each outcome occurred: by model, and by each level of each factor."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from panoptes.analysis.layout import Factor, Layout, Scores, by_model
from panoptes.analysis.means import bounded, group_means

COLUMNS = [
    *("source", "model", "outcome", "factor", "level"),
    *("estimate", "se", "low", "high", "n", "clusters", "code"),
]
MAX_LEVELS = 2000


def rates(layout: Layout, all_scores: Iterable[Scores]) -> pd.DataFrame:
    """The rows with no `factor` are over all of a model's responses."""
    parts = [part for scores in all_scores for part in _parts(layout, scores)]
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=COLUMNS)


def _parts(layout: Layout, scores: Scores) -> Iterator[pd.DataFrame]:
    whole = Factor("", ("",), np.zeros_like(layout.clusters))
    factors = [factor for factor in layout.factors if len(factor.levels) <= MAX_LEVELS]
    for model, own in by_model(layout, scores):
        for factor in (whole, *factors):
            having = own.where(factor.codes[own.rows] >= 0)
            if len(having.rows):
                yield _by_level(layout, having, model, factor)


def _by_level(layout: Layout, scores: Scores, model: str, factor: Factor) -> pd.DataFrame:
    present, groups = np.unique(factor.codes[scores.rows], return_inverse=True)
    means = group_means(scores, groups, layout.clusters[scores.rows])
    outcomes = scores.scale.outcomes
    columns = (
        scores.source,
        model,
        np.repeat(np.array(outcomes, dtype=object), len(present)),
        factor.name,
        [factor.levels[code] for code in present] * len(outcomes),
        *(figure.T.ravel() for figure in bounded(means, scores)),
        np.tile(means.n, len(outcomes)),
        np.tile(means.clusters, len(outcomes)),
        scores.scale.code,
    )
    return pd.DataFrame(dict(zip(COLUMNS, columns, strict=True)))
