"""What each factor did to each outcome: effects, trends, interactions and marginal means.

Each is a `Term`: some contrast vectors on one regression. This module decides which terms a design
has, and on which cells and columns each is fitted.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import combinations, product
from typing import Any, Literal

import numpy as np
import pandas as pd
from msgspec import Struct

from panoptes.analysis.data.groups import Bools, Floats, count, is_constant, stacked
from panoptes.analysis.data.layout import FEW_LEVELS, POOLED, Factor, Layout
from panoptes.analysis.stats.cells import Cells
from panoptes.analysis.stats.intervals import Estimates, Fit
from panoptes.analysis.stats.regression import Regression, crossed

MAX_LEVELS = 100  # a factor with more is adjusted for, but its levels are not compared
MAX_COLUMNS = 250
MAX_PAIRED_MODELS = 20  # more are each compared with the first
MAX_CROSSED = 8  # with more factors, each is crossed only with the model
MAX_JOINT = 50  # contrasts in one interaction

RARE = "few events: Agresti-Caffo interval"
NO_RESPONSES = "not estimable: a level has no coded responses"
NOT_CHECKED = "not estimable: people coded no response at a level"
CONFOUNDED = "not estimable: confounded with "
ONE_CLUSTER = "no interval: it rests on a single cluster"
ONE_ANSWER = "no interval: it rests on a single answer"
NEVER_VARIED = "no interval: every answer gave the same number"

Kind = Literal["effect", "trend", "interaction", "mean", "test"]
Pair = tuple[str, str]
Rows = dict[str, Any]  # columns that broadcast to a row for each contrast and outcome

_LABELS = ("factor", "level", "baseline", "by", "by_level", "by_baseline")
_COLUMNS: dict[str, type] = {
    **dict.fromkeys(("kind", "source", "model", "outcome", "code", *_LABELS), object),
    **dict.fromkeys(("estimate", "se", "low", "high", "df", "p", "f", "df1"), float),
    **dict.fromkeys(("other_se", "other_low", "other_high"), float),
    **{"scope": object, "note": object, "n": int, "clusters": int},
    **{"repeat": bool, "mirrored": bool, "rank": int},
}


class Term(Struct, frozen=True):
    """Some contrasts that belong together."""

    kind: Kind
    labels: Sequence[tuple[str, str, str, str, str, str]]  # for each vector, as in `_LABELS`
    vectors: Floats
    joint: bool = False  # whether they are also tested as one


class Roles(Struct, frozen=True):
    """What a regression does with each factor."""

    compared: tuple[Factor, ...]
    expanded: tuple[Factor, ...]  # adjusted for, with a column for each level
    absorbed: Factor | None  # adjusted for, without columns
    ignored: tuple[Factor, ...]


def roles(layout: Layout, table: str | None = None) -> Roles:
    """For the factors that describe the rows of `table`, or for those that describe none.

    Adjusting for a table's rows would leave nothing of what describes them, so it is left out.
    """
    factors = [f for f in layout.factors if f.within in (None, table) and f.name != table]
    if not layout.cluster:  # adjusting for items that are seldom seen twice would discard them
        most = count(layout.vignettes) * 2 / 3
        factors = [f for f in factors if not f.sampled or len(f.present) <= most]
    by_size = sorted(factors, key=lambda factor: (_is_list(factor), len(factor.levels)))
    absorbed = by_size.pop() if by_size and _is_list(by_size[-1]) else None
    columns = np.cumsum([len(factor.levels) for factor in by_size])
    fitting = {f.name for f, total in zip(by_size, columns, strict=True) if total <= MAX_COLUMNS}
    chosen = [factor for factor in factors if factor.name in fitting]
    return Roles(
        compared=tuple(factor for factor in chosen if not _is_list(factor)),
        expanded=tuple(factor for factor in chosen if _is_list(factor)),
        absorbed=absorbed,
        ignored=tuple(factor for factor in by_size if factor.name not in fitting),
    )


def _is_list(factor: Factor) -> bool:
    return factor.sampled or len(factor.levels) > MAX_LEVELS


def pairs(layout: Layout, wanted: Collection[Pair] = ()) -> list[Pair]:
    """The interactions that are estimated: those of two short factors, and any `wanted`."""
    names = [factor.name for factor in layout.factors if factor.is_shown_by_level]
    found = [*combinations(names, 2)] if len(names) <= MAX_CROSSED else []
    found += [(name, "model") for name in names if len(layout.model.levels) > 1]
    small = [
        pair
        for pair in found
        if np.prod([len(layout.factor(name).levels) - 1 for name in pair]) <= MAX_JOINT
    ]
    return [*small, *(pair for pair in wanted if pair not in small and pair[::-1] not in small)]


def estimate(summaries: Iterable[Cells], crossings: Sequence[Pair]) -> pd.DataFrame:
    """One table of every estimate and joint test, told apart by `kind`."""

    def blocks(cells: Cells) -> Iterator[Rows]:
        labels: Rows = {str(name): one.to_numpy() for name, one in cells.outcomes.labels.items()}
        for rows in _estimate(cells, crossings):
            yield labels | rows | {"repeat": labels["repeat"] | rows.get("repeat", False)}

    table = stacked((rows for cells in summaries for rows in blocks(cells)), _COLUMNS)
    return table.sort_values("rank", kind="stable", ignore_index=True).drop(columns="rank")


def _estimate(cells: Cells, crossings: Sequence[Pair]) -> Iterator[Rows]:
    layout = cells.layout
    alike = defaultdict(list)
    for factor in (*layout.factors, layout.model):
        shown = None if factor.shown is None else factor.shown.tobytes()
        alike[factor.within, shown].append(factor)
    for factors in alike.values():
        yield from _each_model(cells, factors, is_pair=False)
    for pair in crossings:
        yield from _each_model(cells, [layout.factor(name) for name in pair], is_pair=True)


def _each_model(cells: Cells, factors: Sequence[Factor], *, is_pair: bool) -> Iterator[Rows]:
    """The factors' effects, or their interaction: pooled, then for each model."""
    shown = np.ones(len(cells.weights), dtype=bool)
    for factor in factors:
        shown &= True if factor.shown is None else factor.shown
    if not shown.any():
        return
    cells = cells.where(shown)
    levels = {factor.name: cells.layout.factor(factor.name).present for factor in factors}
    if is_pair and min(map(len, levels.values())) < 2:
        return
    fitted = _interaction if is_pair else _effects
    (_, pooled), *models = cells.by_model()
    for rows in fitted(pooled, levels, with_means=True):
        yield rows | {"model": POOLED, "repeat": len(models) == 1}
        if len(models) == 1:
            yield rows | {"model": models[0][0]}
    own = {name: present for name, present in levels.items() if name != "model"}
    if len(models) > 1 and len(own) > is_pair:
        for model, theirs in models:
            for rows in fitted(theirs, own, with_means=not is_pair):
                yield rows | {"model": model}


def _effects(cells: Cells, levels: dict[str, list[int]], *, with_means: bool) -> Iterator[Rows]:
    layout = cells.layout
    table = layout.factor(next(iter(levels))).within
    plan = roles(layout, table)
    factors = [
        factor for factor in (*plan.compared, layout.model) if len(levels.get(factor.name, ())) > 1
    ]
    if not factors:
        return
    fit = _fit(cells, plan, table)
    for factor in factors:
        present = levels[factor.name]
        yield from _rows(fit, _effect_term(fit.regression, factor, present))
        if factor is not layout.model and len(present) > 2 and factor.numbers is not None:
            yield from _rows(fit, _trend_term(fit.regression, factor, present))
    fit = _without_lists(fit, plan, table)
    for factor in factors if with_means else ():
        yield from _rows(fit, _mean_term(fit.regression, [factor], [levels[factor.name]]))


def _interaction(cells: Cells, levels: dict[str, list[int]], *, with_means: bool) -> Iterator[Rows]:
    first, second = factors = [cells.layout.factor(name) for name in levels]
    table, both = first.within if first.within == second.within else None, crossed(first, second)
    if len(both.present) < 3:  # as when they belong to different families
        return
    plan = roles(cells.layout, table)
    fit = _fit(cells, plan, first.within or second.within, both)
    yield from _rows(fit, _interaction_term(fit.regression, first, second, *levels.values()))
    if with_means:
        table = first.within or second.within
        fit = _without_lists(fit, roles(cells.layout, table), table, both)
        yield from _rows(fit, _mean_term(fit.regression, factors, [*levels.values()]))


def _fit(cells: Cells, plan: Roles, table: str | None, *extra: Factor) -> Fit:
    """What describes a table was assigned by its rows, so those are clusters unless larger are."""
    layout = cells.layout
    clusters = layout.cluster.codes if layout.cluster else layout.vignettes
    if table and is_constant(layout.factor(table).codes, within=clusters):
        clusters = layout.factor(table).clusters(clusters)
    columns = (layout.model, *plan.compared, *plan.expanded, *extra)
    return Fit(cells, Regression(cells.weights, columns, plan.absorbed), clusters)


def _without_lists(fit: Fit, plan: Roles, table: str | None, *extra: Factor) -> Fit:
    """For means. Differences between items cancel in an effect, but are part of a mean's error."""
    wanted = {"model", *(factor.name for factor in (*plan.compared, *extra))}
    if fit.regression.absorbed is None and wanted == fit.regression.factors.keys():
        return fit
    return _fit(fit.cells, Roles(plan.compared, (), None, ()), table, *extra)


def _effect_term(regression: Regression, factor: Factor, present: Sequence[int]) -> Term:
    """Each level against the first, and models in pairs."""
    compared = list(combinations(present, 2))
    if factor.name != "model" or len(present) > MAX_PAIRED_MODELS:
        compared = compared[: len(present) - 1]
    names, unit = factor.levels, np.eye(len(factor.levels))
    return Term(
        "effect",
        [(factor.name, names[level], names[base], "", "", "") for base, level in compared],
        regression.contrasts(factor.name, np.array([unit[b] - unit[a] for a, b in compared])),
        joint=2 < len(present) <= FEW_LEVELS,
    )


def _trend_term(regression: Regression, factor: Factor, present: Sequence[int]) -> Term:
    """The rise of the least-squares line through the levels, from the lowest to the highest."""
    numbers, slope = np.asarray(factor.numbers)[present], np.zeros((1, len(factor.levels)))
    centred = numbers - numbers.mean()
    slope[0, present] = centred / (centred @ centred) * np.ptp(numbers)
    highest, lowest = (
        factor.levels[present[int(end)]] for end in (numbers.argmax(), numbers.argmin())
    )
    labels = [(factor.name, highest, lowest, "", "", "")]
    return Term("trend", labels, regression.contrasts(factor.name, slope))


def _interaction_term(
    regression: Regression, first: Factor, second: Factor, ones: list[int], others: list[int]
) -> Term:
    """How much larger each effect of `first` is at each level of `second` than at its baseline."""
    labels, coefficients = [], []
    for one, other in product(ones[1:], others[1:]):
        grid = np.zeros((len(first.levels), len(second.levels)))
        grid[np.ix_([one, ones[0]], [other, others[0]])] = [[1, -1], [-1, 1]]
        coefficients.append(grid.ravel())
        by = second.name, second.levels[other], second.levels[others[0]]
        labels.append((first.name, first.levels[one], first.levels[ones[0]], *by))
    vectors = regression.contrasts(f"{first.name}:{second.name}", np.array(coefficients))
    return Term("interaction", labels, vectors, joint=True)


def _mean_term(
    regression: Regression, factors: Sequence[Factor], levels: Sequence[Sequence[int]]
) -> Term:
    """The mean at each level, or pair of levels, with the other factors as they occur overall."""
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
    among = (first.codes >= 0) & (last.codes >= 0)
    return Term("mean", labels, regression.margins(fixed, among if among.any() else ~among))


def _rows(fit: Fit, term: Term) -> Iterator[Rows]:
    regression, cells = fit.regression, fit.cells
    labels = np.array(term.labels, dtype=object)
    common: Rows = {
        "kind": term.kind,
        "n": int(cells.counts.sum()),
        "clusters": min(map(count, fit.ways)),
        "scope": "",
    }

    def labelled(chosen: Bools) -> Rows:
        return common | dict(zip(_LABELS, labels[chosen].T[:, :, None], strict=True))

    estimable = regression.is_estimable(term.vectors)
    if estimable.any():
        found = fit.estimate(term.vectors[estimable])
        rows = labelled(estimable) | _figures(fit, term.kind, found)
        yield rows
        if term.joint:
            test = fit.test(term.vectors, found)
            names = dict.fromkeys(_LABELS, "") | {"factor": labels[0, 0], "by": labels[0, 3]}
            p = np.where(found.unchecked.any(axis=0), np.nan, test.p)
            figures = {"f": test.f, "df1": test.df1, "df": test.df2, "p": p}
            yield common | names | figures | {"kind": "test", "note": "", "scope": rows["scope"][0]}
    if not estimable.all():
        own = [labels[0, 0], labels[0, 3], f"{labels[0, 0]}:{labels[0, 3]}"]
        notes = [
            NO_RESPONSES
            if regression.lacks_cells(vector)
            else CONFOUNDED + (", ".join(regression.confounders(vector, own)) or "the design")
            for vector in term.vectors[~estimable]
        ]
        yield labelled(~estimable) | {"note": np.array(notes, dtype=object)[:, None]}


def _figures(fit: Fit, kind: Kind, found: Estimates) -> Rows:
    outcomes, headline, other = fit.cells.outcomes, found.headline, found.other
    value = np.where(found.unchecked, np.nan, found.value)
    reach = (outcomes.highest - outcomes.lowest) * (1 if kind == "effect" else 2)
    least, most = (outcomes.lowest, outcomes.highest) if kind == "mean" else (-reach, reach)
    least, most = np.minimum(least, value), np.maximum(most, value)
    by_cluster = found.population[:, None] | bool(fit.cells.layout.cluster)
    cases = {
        NOT_CHECKED: found.unchecked,
        NEVER_VARIED: np.isnan(outcomes.step),
        ONE_CLUSTER: np.isnan(headline.se) & by_cluster,
        ONE_ANSWER: np.isnan(headline.se),
        RARE: headline.rare,
    }
    notes = np.array([*cases, ""], dtype=object)
    return {
        "estimate": value,
        "se": headline.se,
        "low": np.maximum(headline.low, least),
        "high": np.minimum(headline.high, most),
        "df": headline.df,
        "p": np.nan if kind == "mean" else headline.p,
        "note": notes[np.select(list(cases.values()), range(len(cases)), len(cases))],
        "scope": np.array(["grid", "population"], dtype=object)[found.population[:, None] * 1],
        "other_se": other.se,
        "other_low": np.maximum(other.low, least),
        "other_high": np.minimum(other.high, most),
    }
