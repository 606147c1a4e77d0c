"""What each factor did to each outcome: effects, trends, interactions and marginal means.

Each is a `Term`: some contrasts of a regression. This module decides which terms a design has, and
on which cells each is fitted. `regression` decides what the fit adjusts for. An effect is also
found within each level of a sampled factor, such as the wordings of a prompt.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import combinations, product
from math import comb
from typing import Any, Literal

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from panoptes.analysis.cells import CellMeans, sorted_results
from panoptes.analysis.groups import TINY, Bools, Floats, count, stacked, summing
from panoptes.analysis.intervals import Estimates, Fit, Fits
from panoptes.analysis.layout import FEW_LEVELS, FactorColumn, Layout
from panoptes.analysis.regression import (
    Regression,
    RegressionPlan,
    crossed,
    plans,
    regressors,
    shared_levels,
)

MAX_PAIRED_MODELS = 20  # more are each compared with the mean of the others
MAX_CROSSED = 8  # with more factors, each is crossed only with the model
MAX_JOINT = 60  # independent contrasts in one interaction, and pairs of pairs that it lists

OTHERS = "the others"  # as a baseline: the mean of the other levels
CHANCE = "chance"
AVERAGE = "the average"

RARE = "few events: Agresti-Caffo interval"
NO_RESPONSES = "not estimable: a level has no coded responses"
CONFOUNDED = "not estimable: confounded with "
ONE_CLUSTER = "no interval: it rests on a single cluster"
ONE_ANSWER = "no interval: it rests on a single answer"
NEVER_VARIED = "no interval: every answer gave the same number"
UNBOUNDED = "no interval: the unknown answers could be any number"
NO_CHOICES = "no interval: no answer chose an option"
ONE_PLACE = "in doubt: one position never won, or never lost"

# A "spread" is one level against the average, for a factor that has one test of them all.
Kind = Literal["effect", "trend", "interaction", "mean", "test", "spread"]
Pair = tuple[str, str]
Levels = dict[str, list[int]]  # by factor, those that some model has
Rows = dict[str, Any]  # columns that broadcast to a row for each contrast and outcome

_WORDING = re.compile(r"wording|phras|templat|prompt|variant|format|instruction", re.IGNORECASE)
_MAX_FIGURES = 5_000_000  # in a range over levels: those times contrasts times outcomes

_ENDS = ("low", "high", "other_low", "other_high")
_FIGURES = ("estimate", "se", "df", "p", "other_se", "added", *_ENDS)
_LABELS = ("factor", "level", "baseline", "by", "by_level", "by_baseline")
_COLUMNS: dict[str, type] = {
    **dict.fromkeys(("kind", "source", "model", "outcome", "code", *_LABELS), object),
    **dict.fromkeys(("estimate", "se", "low", "high", "df", "p", "f", "df1"), float),
    **dict.fromkeys(("other_se", "other_low", "other_high"), float),
    **dict.fromkeys(("worst_low", "worst_high", "readable_low", "readable_high", "added"), float),
    **{"scope": object, "note": object, "across": object, "n": int, "clusters": int},
    **{"repeat": bool, "mirrored": bool, "rank": int},
    **dict.fromkeys(("lowest", "highest", "same_sign", "out_of"), float),
    "over": object,
}


class Term(Struct, frozen=True):
    """Some contrasts that are estimated together, such as every pair of one factor's levels."""

    kind: Kind
    labels: Sequence[tuple[str, str, str, str, str, str]]  # for each contrast, as in `_LABELS`
    vectors: Callable[[Regression], Floats]
    joint: bool = False  # whether they are also tested as one
    weights: Floats | None = None  # of the levels in each, if it is also found within each wording


def interaction_pairs(layout: Layout, wanted: Collection[Pair] = ()) -> list[Pair]:
    """Return the factor pairs whose interaction is estimated: `wanted`, or with few levels."""
    names = [factor.name for factor in layout.factors if factor.is_shown_by_level]
    found = [*combinations(names, 2)] if len(names) <= MAX_CROSSED else []
    if len(layout.model.levels) > 1:
        found += [(name, "model") for name in names]
    small = [
        pair
        for pair in found
        if np.prod([len(layout.factor(name).levels) - 1 for name in pair]) <= MAX_JOINT
    ]
    return [*small, *(pair for pair in wanted if pair not in small and pair[::-1] not in small)]


def estimate_effects(
    summaries: Iterable[CellMeans],
    crossings: Sequence[Pair],
    positions: Iterable[tuple[str, CellMeans]] = (),
) -> pd.DataFrame:
    """Return a table of every effect, trend, interaction, mean and joint test, by `kind`.

    `summaries` are the cells of each set of scores, and `crossings` the pairs of factors whose
    interaction is wanted. `positions` has each shuffled order's name, with cells that score the
    position chosen.
    """
    blocks = [rows for cells in summaries for rows in _estimate_all(cells, crossings)]
    for order, cells in positions:
        blocks += _each_model(cells, lambda own, _: _against_chance(own, order))  # noqa: B023
    return sorted_results(stacked(blocks, _COLUMNS))


def _estimate_all(cells: CellMeans, crossings: Sequence[Pair]) -> Iterator[Rows]:
    """Yield the rows of every factor's effects, and of the interactions in `crossings`."""
    layout = cells.planned.layout
    alike = defaultdict(list)
    for factor in (*layout.factors, layout.model):
        shown = None if factor.shown is None else factor.shown.tobytes()
        if layout.compared is None or factor.name in layout.compared:
            alike[factor.within, shown].append(factor.name)
    for names in alike.values():
        yield from _where_shown(cells, names, _effect_rows)
    for pair in crossings:
        yield from _where_shown(cells, pair, _interaction_rows)


def _where_shown(
    cells: CellMeans,
    names: Sequence[str],
    fitted: Callable[[CellMeans, Levels, bool], Iterator[Rows]],
) -> Iterator[Rows]:
    """Yield the rows that `fitted` estimates from the turns after the factors `names` were shown.

    They are pooled, and then by model.

    It is given only the cells of the turns that have shown all those factors.
    """

    def shown(layout: Layout) -> Bools:
        """Return whether each cell came after all the named factors had been shown."""
        masks = [mask for name in names if (mask := layout.factor(name).shown) is not None]
        return np.asarray(np.all([np.ones(len(layout.turns), dtype=bool), *masks], axis=0))

    cells = cells.select(shown)
    levels = {name: cells.planned.layout.factor(name).present for name in names}
    if len(cells.weights):
        apart = fitted is _effect_rows or "model" not in names
        yield from _each_model(cells, lambda own, pooled: fitted(own, levels, pooled), apart)


def _each_model(
    cells: CellMeans, fitted: Callable[[CellMeans, bool], Iterator[Rows]], apart: bool = True
) -> Iterator[Rows]:
    """Yield what `fitted` gives for the pooled cells and, if `apart`, for each model's."""
    labels, model = cells.outcomes.labels, cells.planned.layout.model
    is_alone = len(model.present) == 1
    for rows in fitted(cells, True):
        yield labels | rows | {"repeat": labels["repeat"] | is_alone}
        if is_alone:
            yield labels | rows | {"model": model.levels[model.present[0]]}
    if apart and not is_alone:
        for own in cells.by_model:
            yield from (own.outcomes.labels | rows for rows in fitted(own, False))


def _effect_rows(cells: CellMeans, levels: Levels, is_pooled: bool) -> Iterator[Rows]:
    """Yield the rows of the effects, trend and marginal means of each factor in `levels`."""
    layout, fits = cells.planned.layout, Fits(cells)
    table = layout.factor(next(iter(levels))).within
    compared = regressors(layout, RegressionPlan(table)).compared
    if is_pooled:
        compared += (layout.model,)
    for factor in compared:
        if len(present := levels.get(factor.name, [])) > 1:
            tried = plans(layout, [factor], table)
            yield from _term_rows(fits, _effect_term(factor, present), tried)
            if factor is not layout.model and len(present) > 2 and factor.numbers is not None:
                yield from _term_rows(fits, _trend_term(factor, present), tried)
            yield from _mean_rows(fits, [factor], [present], tried[0], table)


def _interaction_rows(cells: CellMeans, levels: Levels, is_pooled: bool) -> Iterator[Rows]:
    """Yield the rows of the interaction of the two factors in `levels`, and its means."""
    layout, fits = cells.planned.layout, Fits(cells)
    first, second = factors = [layout.factor(name) for name in levels]
    # There are under three pairs of levels where the two belong to different families.
    if min(map(len, levels.values())) < 2 or len(crossed(first, second).present) < 3:
        return
    table = first.within or second.within
    tried = plans(layout, factors, first.within if first.within == second.within else None)
    tried = [replace(plan, clusters=table) for plan in tried]
    yield from _term_rows(fits, _interaction_term(first, second, *levels.values()), tried)
    if is_pooled:
        yield from _mean_rows(fits, factors, [*levels.values()], tried[0], table)


def _against_chance(cells: CellMeans, order: str) -> Iterator[Rows]:
    """Yield the rows that test whether each position of `order` is chosen at the chance rate.

    The scores in `cells` have a mean of 0 if it is.
    """

    def vectors(regression: Regression) -> Floats:
        """Return the contrast that is the mean of all the cells."""
        return regression.margins({}, np.ones(len(regression.root), dtype=bool))

    term = Term("mean", [(order, "", CHANCE, "", "", "")], vectors)
    levels = np.array([outcome.rpartition("=")[2] for outcome in cells.outcomes.outcome], object)
    for rows in _term_rows(Fits(cells), term, [RegressionPlan(lists=False, versions=False)]):
        yield rows | {"kind": "effect", "level": levels}


def _contrast_weights(
    factor: FactorColumn, present: Sequence[int], paired: bool
) -> dict[Pair, Floats]:
    """Return the weights of a factor's levels in each comparison, by level and baseline.

    If `paired`, each two levels are compared. Otherwise each is compared with the mean of the
    others.
    """
    names, unit = factor.levels, np.eye(len(factor.levels))
    if paired or len(present) == 2:
        return {(names[b], names[a]): unit[b] - unit[a] for a, b in combinations(present, 2)}
    total, others = unit[list(present)].sum(axis=0), len(present) - 1
    return {(names[one], OTHERS): unit[one] - (total - unit[one]) / others for one in present}


def _effect_term(factor: FactorColumn, present: Sequence[int]) -> Term:
    """Return the term that compares every pair of a factor's levels."""
    is_model = factor.name == "model"
    compared = _contrast_weights(factor, present, not is_model or len(present) <= MAX_PAIRED_MODELS)
    if not (is_model or factor.is_shown_by_level):  # a list's levels go only against the first
        compared = dict([*compared.items()][: len(present) - 1])
    weights = np.array([*compared.values()])
    return Term(
        "effect",
        [(factor.name, *names, "", "", "") for names in compared],
        lambda regression: regression.contrasts(factor.name, weights),
        joint=2 < len(present) <= FEW_LEVELS,
        weights=weights if is_model or factor.is_shown_by_level else None,
    )


def _trend_term(factor: FactorColumn, present: Sequence[int]) -> Term:
    """Return the term for a linear trend: the fitted change from lowest level to highest."""
    numbers, slope = np.asarray(factor.numbers)[present], np.zeros((1, len(factor.levels)))
    centred = numbers - numbers.mean()
    slope[0, present] = centred / (centred @ centred) * np.ptp(numbers)
    highest, lowest = (
        factor.levels[present[int(end)]] for end in (numbers.argmax(), numbers.argmin())
    )
    labels = [(factor.name, highest, lowest, "", "", "")]
    return Term("trend", labels, lambda fitted: fitted.contrasts(factor.name, slope), weights=slope)


def _interaction_term(
    first: FactorColumn, second: FactorColumn, ones: list[int], others: list[int]
) -> Term:
    """Return the term for how much each effect of `first` differs between `second`'s levels."""
    sizes = len(ones), len(others)
    is_small = comb(sizes[0], 2) * comb(sizes[1], 2) <= MAX_JOINT
    keeps_first = sizes[0] < sizes[1] and comb(sizes[0], 2) <= FEW_LEVELS
    keeps_second = sizes[1] < sizes[0] and comb(sizes[1], 2) <= FEW_LEVELS
    effects = _contrast_weights(first, ones, is_small or keeps_first)
    between = _contrast_weights(second, others, is_small or keeps_second)
    labels = [(first.name, *one, second.name, *other) for one, other in product(effects, between)]
    weights = np.kron(np.array([*effects.values()]), np.array([*between.values()]))
    name = f"{first.name}:{second.name}"
    return Term("interaction", labels, lambda fitted: fitted.contrasts(name, weights), joint=True)


def _mean_rows(
    fits: Fits,
    factors: Sequence[FactorColumn],
    levels: Sequence[Sequence[int]],
    blocked: RegressionPlan,
    table: str | None,
) -> Iterator[Rows]:
    """Yield rows for the marginal mean at each level of a factor, or pair of levels of two.

    Each is over the conditions that have them all.

    Differences between items cancel in an effect, but are part of a mean's error. So the error
    comes from a regression without blocks, and the means are then moved to agree with the effects.
    """
    if fits.cells.layout.compared is not None:
        return
    first, last = factors[0], factors[-1]
    ones, *others = np.array(list(product(*levels))).T
    fixed = {first.name: ones}
    by = [("", "")] * len(ones)
    if others:
        fixed[last.name] = others[0]
        fixed[f"{first.name}:{last.name}"] = ones * len(last.levels) + others[0]
        by = [(last.name, last.levels[other]) for other in others[0]]
    labels = [
        (first.name, first.levels[one], "", *at, "") for one, at in zip(ones, by, strict=True)
    ]

    shared = shared_levels(fits.cells.planned.layout, factors)

    def among(regression: Regression) -> Bools:
        """Return which cells have only conditions that occur with every level of the factors."""
        own = [(one.codes, shared[n]) for n, one in regression.factors.items() if n in shared]
        has = np.all([levels[codes] for codes, levels in own], axis=0)
        return np.asarray(has if has.any() else ~has)

    def vectors(regression: Regression) -> Floats:
        """Return the contrast for each of the marginal means."""
        return regression.margins(fixed, among(regression))

    def shift(cells: CellMeans) -> Floats:
        """Return how far adjusting for blocks moves each mean, measured from the mean of all."""
        values, own = [], among(fits.regression(plain, cells))
        for regression in (fits.regression(plan, cells) for plan in (blocked, plain)):
            away = regression.margins(fixed, own) - regression.margins({}, own)
            found = regression.directions(away).T @ regression.fitted(cells.means)
            values.append(np.where(regression.is_estimable(away)[:, None], found, np.nan))
        return np.asarray(np.nan_to_num(np.round(values[0] - values[1], 12)))

    plain = RegressionPlan(table, blocked.crossed, clusters=table, lists=False, versions=False)
    is_same = fits.regression(blocked) is fits.regression(plain)
    yield from _term_rows(fits, Term("mean", labels, vectors), [plain], None if is_same else shift)


def _term_rows(
    fits: Fits,
    term: Term,
    tried: Sequence[RegressionPlan],
    shift: Callable[[CellMeans], Floats] | None = None,
) -> Iterator[Rows]:
    """Yield result rows for a term's contrasts, each from the first regression that can fit it.

    `tried` lists the regressions. A contrast that none can estimate gets a note of why. `shift`
    gives an amount to add to each.
    """
    labels = np.array(term.labels, dtype=object)
    factor, by = labels[0, 0], labels[0, 3]
    left, joint = np.ones(len(labels), dtype=bool), term.joint

    def labelled(chosen: Bools, plan: RegressionPlan) -> Rows:
        """Return the columns that name the `chosen` contrasts, and say what they rest on."""
        common: Rows = {"kind": term.kind, "scope": "", "across": plan.across}
        common |= {"n": int(fits.cells.answers.sum()), "clusters": min(map(count, fits.ways(plan)))}
        return common | dict(zip(_LABELS, labels[chosen].T[:, :, None], strict=True))

    for plan in tried:
        regression = fits.regression(plan)
        vectors = term.vectors(regression)
        chosen = left & regression.is_estimable(vectors)
        if not chosen.any():
            continue
        fit = fits.readable(plan)
        own = vectors if fit.regression is regression else term.vectors(fit.regression)
        is_read = fit.regression.is_estimable(own[chosen])
        found = fit.estimate(own[chosen][is_read]) if is_read.any() else None
        rows = _with_blanks(
            _estimate_columns(fit, found) if found else {}, is_read, fit.cells.means.shape[1]
        )
        if shift:
            rows = _shifted(rows, shift(fit.cells)[chosen])
        rows |= {"readable_low": rows["low"], "readable_high": rows["high"]}
        if term.weights is not None and found:
            rows |= _range_over_levels(fit, factor, term.weights[chosen], rows["estimate"])
        if fits.cells.filled:
            whole = fits.planned(plan)
            bounds = _estimate_columns(whole, whole.estimate(vectors[chosen], bounded=True))
            if shift:
                bounds = _shifted(bounds, shift(whole.cells)[chosen])
            rows = _with_bounds(rows, bounds, whole.cells)
        yield labelled(chosen, plan) | _on_scale(rows, term.kind, fits.cells)
        if joint and found:
            test = fit.test(own[left], found)
            names = dict.fromkeys(_LABELS, "") | {"kind": "test", "factor": factor, "by": by}
            figures = {"f": test.f, "df1": test.df1, "df": test.df2, "p": test.p, "note": ""}
            yield labelled(chosen, plan) | names | figures | {"scope": rows["scope"][is_read][0]}
        left, joint = left & ~chosen, False
        if not left.any():
            return
    notes = [_why_not_estimable(regression, vector, factor, by) for vector in vectors[left]]
    yield labelled(left, tried[0]) | {"note": np.array(notes, dtype=object)[:, None]}


def _why_not_estimable(regression: Regression, vector: Floats, factor: str, by: str) -> str:
    """Return the note for a contrast of `factor`, perhaps `by` another, that has no estimate."""
    if regression.lacks_cells(vector):
        return NO_RESPONSES
    others = regression.confounders(vector, [factor, by, f"{factor}:{by}"])
    return CONFOUNDED + (", ".join(others) or "the design")


def _estimate_columns(fit: Fit, found: Estimates) -> Rows:
    """Return the columns of figures for some estimates, with a note on any odd interval."""
    headline, other = found.headline, found.other
    is_population = found.population[:, None]
    by_cluster = is_population | bool(fit.cells.layout.cluster)
    cases = {
        NEVER_VARIED: np.isnan(fit.cells.outcomes.step),
        ONE_CLUSTER: np.isnan(headline.se) & by_cluster,
        ONE_ANSWER: np.isnan(headline.se),
        RARE: headline.rare,
    }
    notes = np.array([*cases, ""], dtype=object)
    return {
        **{"estimate": found.least, "greatest": found.greatest},
        **{name: getattr(headline, name) for name in ("se", "low", "high", "df", "p", "added")},
        **{"other_se": other.se, "other_low": other.low, "other_high": other.high},
        "note": notes[np.select(list(cases.values()), range(len(cases)), len(cases))],
        "scope": np.array(["grid", "population"], dtype=object)[is_population.astype(np.intp)],
    }


def _with_blanks(figures: Rows, has: Bools, outcomes: int) -> Rows:
    """Return the figures of the contrasts that `has` marks, with blanks for the others."""
    if has.all():
        return figures
    blanks: Rows = dict.fromkeys(_FIGURES, np.nan) | {"note": NO_RESPONSES, "scope": ""}
    rows = {}
    for name, blank in blanks.items():
        rows[name] = np.full((len(has), outcomes), blank, float if name in _FIGURES else object)
        rows[name][has] = figures.get(name, blank)
    return rows


def _shifted(rows: Rows, shift: Floats) -> Rows:
    """Return the rows with `shift` added to their estimates and their intervals' ends."""
    return rows | {n: rows[n] + shift for n in ("estimate", "greatest", *_ENDS) if n in rows}


def _with_bounds(readable: Rows, bounds: Rows, cells: CellMeans) -> Rows:
    """Return estimates from the answers with known codes, with intervals allowing for the rest."""
    least, greatest = bounds["estimate"], bounds["greatest"]
    is_bounded = greatest - least > TINY
    is_open = is_bounded & cells.outcomes.unbounded
    rows = dict(readable)
    for name in (*_FIGURES[1:], "note", "scope"):
        blank = {"note": UNBOUNDED, "scope": bounds["scope"]}.get(name, np.nan)
        rows[name] = np.where(is_open, blank, np.where(is_bounded, bounds[name], readable[name]))
    is_finite = is_bounded & ~is_open
    rows["worst_low"], rows["worst_high"] = np.where(is_finite, [least, greatest], np.nan)
    # The readable answers can lie outside the bounds, where whole blocks of them are left out.
    rows["low"] = np.where(rows["estimate"] < rows["low"], rows["estimate"], rows["low"])
    rows["high"] = np.where(rows["estimate"] > rows["high"], rows["estimate"], rows["high"])
    is_astride = is_bounded & (rows["low"] < 0) & (rows["high"] > 0)
    rows["p"] = np.where(is_astride, np.maximum(rows["p"], 0.05), rows["p"])
    return rows


def _on_scale(rows: Rows, kind: Kind, cells: CellMeans) -> Rows:
    """Return the rows with estimates and intervals clipped to what the outcome's range allows.

    A linear fit, or a correction by people's codes, can overshoot that range.
    """
    lowest, highest = cells.outcomes.lowest, cells.outcomes.highest
    reach = (highest - lowest) * (2 if kind == "interaction" else 1)
    least, most = (lowest, highest) if kind == "mean" else (-reach, reach)
    names = ("estimate", *_ENDS, "worst_low", "worst_high", "readable_low", "readable_high")
    present = (name for name in (*names, "lowest", "highest") if name in rows)
    return rows | {name: np.clip(rows[name], least, most) for name in present}


def is_wording(factor: FactorColumn) -> bool:
    """Return whether a sampled factor's levels are wordings of one question, and not items."""
    return factor.kind in ("wording", "plain") or bool(_WORDING.search(factor.name))


def _sample_to_range_over(layout: Layout, factor: FactorColumn) -> FactorColumn | None:
    """Return the sampled factor to break `factor`'s effects down by, or None if there is none.

    That is the wordings if there are any, and else the one with fewest levels.
    """
    sampled = (f for f in layout.factors if f.sampled and f.name != factor.within)
    varying = (one for one in sampled if len(one.present) > 1)
    return min(varying, key=lambda one: (not is_wording(one), len(one.levels)), default=None)


def _range_over_levels(fit: Fit, name: str, weights: Floats, estimates: Floats) -> dict[str, Any]:
    """Return columns for how much some effects vary between the levels of a sampled factor.

    They have the lowest and highest effect, and how many levels have the overall effect's sign. One
    level's effect is the overall one, plus the same contrast of its own residuals. In a balanced
    design, that is the plain difference within the level. `fit` is of the answers with known codes.
    `weights` and `estimates` have a row for each contrast, and a column for each level of the
    factor `name` and for each outcome.
    """
    cells = fit.cells
    factor = cells.layout.factor(name)
    sample = _sample_to_range_over(cells.layout, factor)
    if sample is None or len(sample.levels) * estimates.size > _MAX_FIGURES:
        return {}
    shape = len(sample.levels), len(factor.levels)
    has = (sample.codes >= 0) & (factor.codes >= 0)
    places = np.where(has, sample.codes * shape[1] + factor.codes, 0)
    total = summing(places, cells.weights * has, shape[0] * shape[1])
    sizes = total.sum(axis=1).reshape(shape)
    residuals = fit.regression.residuals(cells.means) / fit.regression.root[:, None]
    means = (total @ residuals).reshape(*shape, -1) / np.maximum(sizes, TINY)[:, :, None]

    is_whole = ((sizes == 0) @ (weights != 0).T == 0)[:, :, None]  # it has every level compared
    effects = np.where(is_whole, np.round(estimates + weights @ means, 9), np.nan)
    out_of = np.isfinite(effects).sum(axis=0)
    # People check too few answers to correct each level.
    is_known = (out_of > 1) & (cells.outcomes.source != "corrected")
    figures = {
        "lowest": np.fmin.reduce(effects) + 0.0,
        "highest": np.fmax.reduce(effects) + 0.0,
        "same_sign": (effects * np.sign(estimates) > 0).sum(axis=0),
        "out_of": out_of,
    }
    known = {column: np.where(is_known, values, np.nan) for column, values in figures.items()}
    return known | {"over": np.array([None, sample.name])[is_known.astype(np.intp)]}
