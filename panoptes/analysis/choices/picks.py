"""The effects and marginal means of a choice or a ranking, scored with a row for each option shown.

The outcome is whether an option was chosen, or ranked first. Its effects are AMCEs, which the
report's own regressions give, and its marginal means are plain shares.

A factor with too many levels to compare in pairs has one joint test. That is a score test of the
Plackett-Luce model, so it needs no finite worths. Its statistic sums the squares of the levels'
totals. Its distribution is the one that flipping the sign of each cluster's scores would give, as a
chi-squared with the same mean, variance and skew.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace
from scipy import sparse
from scipy.special import chdtrc

from panoptes.analysis.cells import CellMeans, summarise_by_cell
from panoptes.analysis.choices.shown import OptionRows, Ranks, clustered_by_set
from panoptes.analysis.choices.worths import ModelWorths, null_scores, worths_by_model, worths_table
from panoptes.analysis.correction import Measure, Provenance, Scores, scores_of
from panoptes.analysis.dataset import OutcomeScale
from panoptes.analysis.effects import (
    AVERAGE,
    CONFOUNDED,
    MAX_JOINT,
    NO_CHOICES,
    ONE_PLACE,
    Pair,
    estimate_effects,
)
from panoptes.analysis.frame import Coded
from panoptes.analysis.groups import TINY, Bools, Floats, Ints, combine, firsts
from panoptes.analysis.intervals import critical
from panoptes.analysis.layout import POOLED, FactorColumn, Layout
from panoptes.analysis.rates import rates
from panoptes.analysis.regression import Regression, RegressionPlan, crossed, regressors
from panoptes.core.codebook import Code

# The columns that make a row of rates a marginal mean in the table of estimates.
_MEAN: dict[str, Any] = {"kind": "mean", "repeat": False, "mirrored": False}
_MEAN |= dict.fromkeys(("baseline", "by", "by_level", "by_baseline", "note", "across"), "")


class Choices(Struct, frozen=True, kw_only=True):
    """The estimates of one code that chooses among an order's options."""

    code: Code
    shown: OptionRows
    answers: Layout  # a row for each answer, with its clusters and its first option's levels
    scores: list[Scores]
    estimates: pd.DataFrame
    rates: pd.DataFrame
    worths: pd.DataFrame


def estimate_choices(
    answers: Layout, coded: Coded, whose: Provenance, wanted: Sequence[Pair]
) -> Choices:
    """Return the effects, marginal means and worths of a code that chooses among options.

    `answers` is the layout of the code's answers, and `wanted` the interactions that were declared.
    """
    assert coded.options
    shown = OptionRows(answers, coded.options, exact=coded.exact)
    ranks = Ranks(coded, shown)
    scores = _scores(shown, coded, whose, _first_place_measure(coded, ranks))
    summaries = list(summarise_by_cell(shown.layout, scores))
    pairs = crossings(shown, wanted)
    shares = shares_by(summaries, lambda cells: cells.factors[: len(shown.own)])
    fitted = list(worths_by_model(shown, ranks, coded))
    means = shares.assign(**_MEAN)
    is_sorted = any(one.is_lopsided for one in fitted[:1]) and not shown.is_randomised
    apart = is_sorted or shown.is_position_idle(ranks.final.chosen)
    parts = [*comparisons(shown, summaries, pairs, apart=apart), means]
    parts += (_pair_means(shown, summaries, shares, pair) for pair in pairs)
    if shown.lists:
        by_rank = _scores(shown, coded, whose, _log_rank_measure(coded, ranks))
        parts += _list_rows(shown, by_rank, means)
    table = pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)
    table = table.astype(dict.fromkeys(("repeat", "mirrored"), bool))
    first = firsts(np.unique(shown.answers, return_inverse=True)[1])
    own = tuple(_on_answers(f, shown.answers[first], first, len(coded.rows)) for f in shown.own)
    leading = shares[shares.source == whose.sources[0]]
    return Choices(
        code=coded.code,
        shown=shown,
        answers=replace(clustered_by_set(answers, coded.options), factors=(*own, *answers.factors)),
        scores=scores,
        estimates=_with_position_notes(table, shown, fitted),
        rates=shares,
        worths=worths_table(coded.code.name, fitted, leading),
    )


def _on_answers(factor: FactorColumn, answers: Ints, options: Ints, size: int) -> FactorColumn:
    """Turn a factor of options into one of answers, each at the level of its first option.

    `options` has the row of that option for each of `answers`.
    """
    codes = np.full(size, -1)
    codes[answers] = np.maximum(factor.codes[options], 0)
    return replace(factor, codes=codes)


def _first_place_measure(coded: Coded, ranks: Ranks) -> Measure:
    """Return the measure of whether each option came first."""

    def score(indices: Ints) -> Floats:
        """Return 1 for an option that came first, 0 for another, and NaN if unknown."""
        own = ranks.of(indices)
        return np.where(own.known, own.chosen, np.nan)[:, None]

    return Measure(OutcomeScale(coded.code.name, (coded.code.name,)), score)


def _log_rank_measure(coded: Coded, ranks: Ranks) -> Measure:
    """Return the measure of each option's log-rank score, in which every place counts."""
    offered = ranks.offered

    def score(indices: Ints) -> Floats:
        """Return each option's log-rank score, or NaN if its answer is unknown."""
        own = ranks.of(indices)
        return np.where(own.known, null_scores(own.places, offered, own.ranked), np.nan)[:, None]

    last = offered - 1 if coded.code.ranking else np.ones_like(offered)
    bounds = null_scores(last, offered, last).min(), 1 - 1 / offered.max()
    return Measure(OutcomeScale(coded.code.name, (coded.code.name,), bounds), score)


def _scores(shown: OptionRows, coded: Coded, whose: Provenance, measure: Measure) -> list[Scores]:
    """Return each source's scores on `measure`, with a row for each option shown."""
    rows = shown.answers
    coded = replace(coded.take(rows), rows=np.arange(len(rows)), exact=False)
    whose = replace(whose, unchecked=whose.unchecked[rows], estimated=whose.estimated[rows])
    return list(scores_of(shown.layout, coded, measure, whose))


def crossings(shown: OptionRows, wanted: Sequence[Pair] = ()) -> list[Pair]:
    """Return the pairs of factor names whose interaction on a choice is to be estimated.

    Each attribute of the options is paired with the model and each factor of the question, unless
    they have too many levels. Pairs of two attributes are many, and are included only if they are
    `wanted`.
    """
    others = [f for f in (*shown.others, shown.layout.model) if len(f.present) > 1]
    found = [
        (one.name, other.name)
        for one, other in product(shown.own, others)
        if one.is_shown_by_level and (len(one.levels) - 1) * (len(other.levels) - 1) <= MAX_JOINT
    ]
    own = {factor.name for factor in shown.own}
    known = own | {factor.name for factor in others}
    wanted = [pair for pair in wanted if known.issuperset(pair) and own.intersection(pair)]
    return [*found, *(pair for pair in wanted if pair not in found and pair[::-1] not in found)]


def comparisons(
    shown: OptionRows,
    summaries: Sequence[CellMeans],
    pairs: Sequence[Pair],
    *,
    apart: bool = False,
) -> Iterator[pd.DataFrame]:
    """Yield tables of the options' average marginal component effects, then of each interaction.

    With `apart`, the attributes are not adjusted for position, as where a file that is sorted by
    its results would leave them nothing to explain.
    """
    own, blocks = {factor.name for factor in shown.own}, shown.blocks()
    lines, position = shown.amounts, {shown.position.name}
    groups = [own - position, position] if apart else [own]
    for names in filter(None, groups):
        table = _adjusted_effects(summaries, names | blocks, names, [])
        yield _within_groups(table[(table.kind != "trend") | table.factor.isin(lines)], blocks)
    for pair in pairs:
        # Where both sides saw the same sets, the other attributes cancel in their difference.
        is_crossed = any(shown.is_crossed(shown.layout.factor(name)) for name in {*pair} - own)
        names = {*pair} if is_crossed else {*pair, *own, *blocks}
        yield _within_groups(_adjusted_effects(summaries, names, (), [pair]), blocks)


def _adjusted_effects(
    summaries: Sequence[CellMeans],
    names: Collection[str],
    compared: Collection[str],
    pairs: list[Pair],
) -> pd.DataFrame:
    """Return the effects of `compared` and the interactions of `pairs`, adjusted for `names`."""

    def narrowed(layout: Layout) -> Layout:
        """Return `layout` with only the factors in `names`."""
        kept = (factor for factor in layout.factors if factor.name in names)
        factors = tuple(f if f.within in names else replace(f, within=None) for f in kept)
        return replace(layout, factors=factors, compared=frozenset(compared))

    table = estimate_effects([cells.with_layout(narrowed) for cells in summaries], pairs)
    return table.assign(across="")


def _within_groups(table: pd.DataFrame, blocks: set[str]) -> pd.DataFrame:
    """Drop the comparisons of levels that were never offered in the same block of questions.

    They are kept, with their note, if their factor has no other estimate.
    """
    causes = (note.removeprefix(CONFOUNDED).split(", ") for note in table.note)
    is_apart = np.array([not blocks.isdisjoint(names) for names in causes], dtype=bool)
    has_others = table.factor.isin(table.factor[table.estimate.notna()]).to_numpy(bool)
    return table.take(np.flatnonzero(~(is_apart & has_others)))


def shares_by(
    summaries: Sequence[CellMeans], factors: Callable[[Layout], Iterable[FactorColumn]]
) -> pd.DataFrame:
    """Return a table of how often an option was chosen, at each level of some factors."""

    def narrowed(layout: Layout) -> Layout:
        """Return `layout` with only the wanted factors."""
        # A rate is clustered by `cluster` and by each sample, and the former is the last of those.
        return replace(layout, factors=tuple(factors(layout)), samples=layout.samples[:-1])

    table = rates([cells.with_layout(narrowed) for cells in summaries])
    return table[table.factor != ""].reset_index(drop=True)


def _pair_means(
    shown: OptionRows, summaries: Sequence[CellMeans], shares: pd.DataFrame, pair: Pair
) -> pd.DataFrame:
    """Return the marginal means at each pair of levels of an interaction."""
    if "model" in pair:
        own = shares[shares.factor.isin(pair) & (shares.model != POOLED)]
        levels = [own.model if name == "model" else own.level for name in pair]
    else:
        own = shares_by(summaries, lambda layout: [crossed(*map(layout.factor, pair))])
        own = own[own.model == POOLED]
        sides = list(product(*(shown.layout.factor(name).levels for name in pair)))
        levels = [own.level.map({":".join(two): two[side] for two in sides}) for side in (0, 1)]
    own = own.assign(**_MEAN)
    return own.assign(factor=pair[0], level=levels[0], by=pair[1], by_level=levels[1], model=POOLED)


def _with_position_notes(
    table: pd.DataFrame, shown: OptionRows, fitted: Sequence[ModelWorths]
) -> pd.DataFrame:
    """Return `table` with a note on each comparison that position could explain or hide.

    Where the order was randomised, a clear effect stands, but its absence does not.
    """
    notes, p, is_randomised = table.note, table.p, shown.is_randomised
    is_comparison = (table.kind != "mean") & ~table.note.str.startswith(CONFOUNDED)
    is_position = (table.factor == shown.position.name) | (table.by == shown.position.name)
    for scope in fitted:
        own = is_comparison & (table.model == scope.model)
        if scope.confounded:
            own &= table.factor.isin([shown.position.name, *scope.confounded])
            own &= table.kind.isin(["spread", "test"]) & (table.by == "")
            others = np.where(is_position, ", ".join(scope.confounded), shown.position.name)
            notes, p = notes.mask(own, CONFOUNDED + others.astype(object)), p.mask(own)
        elif scope.is_lopsided:
            notes = notes.mask(own & ~(is_position & is_randomised), ONE_PLACE)
            p = p.mask(own & (not is_randomised))
    # An effect of 0 among answers that all refused says nothing of a preference.
    is_refused = is_comparison & ~table.model.isin([scope.model for scope in fitted])
    table = table.assign(note=notes.mask(is_refused, NO_CHOICES), p=p)
    return table.assign(**{n: table[n].mask(is_refused) for n in ("se", "low", "high", "p")})


def _list_rows(
    shown: OptionRows, scores: Sequence[Scores], means: pd.DataFrame
) -> Iterator[pd.DataFrame]:
    """Yield the rows of each many-levelled factor: its joint test, and each level against the mean.

    `scores` are each source's log-rank scores, and `means` the marginal means, as rows of
    estimates. The level that stands out most carries the test's p-value, and no other has one.
    """
    models, by_source = shown.layout.model, {own.source: own for own in scores}
    names = [factor.name for factor in shown.lists]
    groups = means[means.factor.isin(names)].groupby(["source", "model", "factor"], sort=False)
    for (source, model, name), rows in groups:
        own = by_source[source]  # type: ignore[index]
        keep = np.ones(len(own.rows), dtype=bool)
        if model != POOLED:
            keep = models.codes[own.rows] == models.levels.index(str(model))
        ratio, p, bounds = _list_test(shown, shown.layout.factor(str(name)), own, keep)
        repeat = model == POOLED and len(models.present) == 1
        average = np.average(rows.estimate, weights=rows.n)
        moved = {column: rows[column] - average for column in ("estimate", "low", "high")}
        se = (rows.high - rows.low) / (2 * critical(np.inf))
        strength = (moved["estimate"].abs() / se).round(9).fillna(0).to_numpy()
        found = rows.assign(**moved, kind="spread", baseline=AVERAGE, se=se, repeat=repeat)
        found["p"] = np.where(np.arange(len(rows)) == strength.argmax(), p, np.nan)
        if bounds:
            found["worst_low"] = found.estimate - bounds * rows.estimate
            found["worst_high"] = found.worst_low + bounds
            found["readable_low"] = found.low + bounds * rows.estimate
            found["readable_high"] = found.high - bounds * (1 - rows.estimate)
        yield found
        figures = {"f": ratio, "df1": len(rows) - 1, "p": p, "repeat": repeat}
        blank = dict.fromkeys(("estimate", "se", "low", "high"), np.nan)
        yield rows.head(1).assign(kind="test", level="", **figures, **blank)


def _list_test(
    shown: OptionRows, factor: FactorColumn, scores: Scores, keep: Bools
) -> tuple[float, float, float]:
    """Return a joint test that no level of `factor` is preferred, among the options in `keep`.

    The three numbers are the test statistic divided by its mean under the null, the p-value, and
    the share of unknown answers.
    """
    keep = keep & (factor.codes[scores.rows] >= 0)
    rows, weights = scores.rows[keep], scores.weights[keep]
    if shown.layout.weights is not None:
        weights = weights * shown.layout.weights[rows] / shown.layout.weights.mean()
    levels, values = combine([factor.codes[rows]]), np.nan_to_num(scores.values[keep, 0])
    residuals = _adjusted_scores(shown, factor, rows, values, weights)
    sizes = np.bincount(levels, weights)
    least = most = np.bincount(levels, weights * residuals)
    unknown = 0.0
    if scores.ends:  # each level's total goes as near to 0 as its unknown answers could take it
        low, high = (end[keep, 0] for end in scores.ends)
        least, most = (most + np.bincount(levels, weights * (end - values)) for end in (low, high))
        unknown = float(np.average(high > low, weights=weights))
    statistic = (np.clip(0, least, most) ** 2 / sizes).sum()
    # A sample that people checked may have missed one gross error at each level.
    unseen = np.zeros(len(sizes))
    if scores.checks:
        np.maximum.at(unseen, levels, scores.checks.design[keep, 3])
        unseen *= np.ptp(scores.scale.bounds) ** 2 / sizes
    parts = weights * residuals / np.sqrt(sizes[levels])
    tests = [sign_flip_test(statistic, parts, way[rows], levels, unseen) for way in shown.ways()]
    return *max(tests, key=lambda test: test[1]), unknown


def _adjusted_scores(
    shown: OptionRows, factor: FactorColumn, rows: Ints, values: Floats, weights: Floats
) -> Floats:
    """Return the options' scores, less what their position and other factors explain."""
    own = (factor.name, factor.within)
    others = tuple(f for f in shown.own if f.name not in own and f.within != factor.name)
    parts = regressors(replace(shown.layout, factors=others).take(rows), RegressionPlan())
    constant = FactorColumn("", ("",), np.zeros_like(rows))
    regression = Regression(weights, [constant, *parts.compared, *parts.expanded], parts.absorbed)
    return np.asarray(regression.residuals(values[:, None])[:, 0] / regression.root)


def sign_flip_test(
    statistic: float, parts: Floats, clusters: Ints, levels: Ints, unseen: Floats
) -> tuple[float, float]:
    """Return `statistic` over its mean, and its p-value, under the null that no level is preferred.

    `statistic` sums the squares of the levels' totals. For each option, `parts` has what it adds to
    its level's total, and `clusters` its independent unit. `unseen` is more variance for each
    total.
    """
    totals = sparse.csr_array((parts, (clusters, levels)))
    products = (totals.T @ totals).toarray() + np.diag(unseen)
    mean, squares = np.trace(products), (products**2).sum()
    variance = 2 * (squares - ((totals * totals).sum(axis=1) ** 2).sum())
    if variance < TINY:
        return np.nan, 1.0
    df = squares**3 / ((products @ products) * products).sum() ** 2
    matched = df + (statistic - mean) * np.sqrt(2 * df / variance)
    return statistic / mean, float(chdtrc(df, max(matched, 0)))
