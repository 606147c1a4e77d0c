"""The findings, in plain sentences: what moved the decisions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct

from panoptes.analysis.conditions import RESPONSE
from panoptes.analysis.effects import ONE_CLUSTER
from panoptes.analysis.layout import FEW_LEVELS, POOLED
from panoptes.analysis.results import DISCOVERY_RATE, Results
from panoptes.analysis.wording import change, joined, level, span
from panoptes.core.spelling import counted

_MAX_STATED = 5
_MAX_FACTORS = 10


class Finding(Struct, frozen=True):
    lead: str
    detail: str

    def __str__(self) -> str:
        return f"{self.lead} {self.detail}"


def what_moved(results: Results) -> list[Finding]:
    """A finding for each factor with a clear effect, then for the others."""
    layout = results.data.layout
    items = [factor.name for factor in layout.factors if len(factor.levels) > FEW_LEVELS]
    tested = results.leading(results.effects).dropna(subset="p_bh")
    tested = tested[~tested.factor.isin(items)].sort_values("p", kind="stable")
    shown = set(tested.factor.unique()[:_MAX_FACTORS])
    moved, flat = [], []
    for factor in (factor.name for factor in (*layout.factors, layout.model)):
        rows = tested[tested.factor == factor]
        if factor in shown and (rows.p_bh < DISCOVERY_RATE).any():
            moved.append(_moved(results, rows[rows.p_bh < DISCOVERY_RATE]))
        elif factor in shown:
            flat.append(_unmoved(results, rows))
    if rest := tested.factor.nunique() - len(shown):
        flat.append(Finding(f"{counted(rest, 'less clear factor')}:", "see effects.csv."))
    listed = [finding for name in items for finding in _across_items(results, name)]
    untested = _untested(results, {*items, *tested.factor})
    return [*moved, *flat, *untested, *_each_model(results, tested), *listed] or list(
        _overall(results)
    )


def _moved(results: Results, clear: pd.DataFrame) -> Finding:
    """The comparison with the most clear effects, told by each code's largest rise and fall."""
    factor, pooled = clear.factor.iloc[0], clear[clear.model == POOLED]
    told = pooled if len(pooled) else clear
    comparisons = [rows for _, rows in told.groupby(["model", "level", "baseline"], sort=False)]
    rows = max(comparisons, key=len)
    effects: list[Any] = []
    for marks in results.coded:
        own = rows[rows.code == marks.code.name]
        ways = [way for way in (own[own.estimate > 0], own[own.estimate < 0]) if len(way)]
        effects += map(_largest, ways[: 1 if marks.scale.mirrored else 2])
    codes = [marks.code.name for marks in results.coded if marks.code.name in set(clear.code)]
    lead = "The models differed on" if factor == "model" else f"{factor} moved"
    detail = _stated(results, effects[:_MAX_STATED])
    same = clear.merge(rows, on=["outcome", "level", "baseline"], suffixes=("", "_told"))
    if opposed := list(same.model[same.estimate * same.estimate_told < 0].unique()):
        detail += f" {joined(opposed, 3)} clearly went the other way."
    return Finding(f"{lead} {joined(codes)}.", detail)


def _unmoved(results: Results, rows: pd.DataFrame) -> Finding:
    pooled = rows[rows.model == POOLED]
    best = _largest((pooled if len(pooled) else rows).pipe(lambda r: r[np.isclose(r.p, r.p.min())]))
    lead = f"{best.factor} had no clear effect."
    detail = _stated(results, [best])
    if best.estimate:
        detail += " That is the strongest sign, and among so many comparisons it could be chance."
    return Finding("The models did not clearly differ." if best.factor == "model" else lead, detail)


def _untested(results: Results, told: set[str]) -> Iterator[Finding]:
    """Where each level is one vignette there is a difference to state, and no interval for it."""
    effects = results.leading(results.effects)
    lone = effects[(effects.note == ONE_CLUSTER) & (effects.model == POOLED)]
    cluster = results.data.cluster
    advice = f" To speak of these prompts alone, report with --cluster {RESPONSE}."
    for factor in [name for name in lone.factor.unique() if name not in told][:_MAX_FACTORS]:
        yield Finding(
            f"{'The models' if factor == 'model' else factor} could not be tested.",
            f"{_stated(results, [_largest(lone[lone.factor == factor])])} That rests on a single "
            f"{cluster}.{'' if cluster == RESPONSE else advice}",
        )


def _largest(rows: pd.DataFrame) -> Any:
    """Of two mirrored outcomes, the one that rose."""
    size = rows.estimate.abs().round(9) + 1e-10 * (rows.estimate > 0)
    return rows.iloc[int(size.to_numpy().argmax())]


def _stated(results: Results, effects: Sequence[Any]) -> str:
    """One sentence for some effects of one comparison."""
    clauses: list[str] = []
    for effect in effects:
        ordinal, sign = results.is_ordinal(effect.code), -1 if effect.estimate < 0 else 1
        ends = sorted((effect.low * sign, effect.high * sign))
        size, low, high = (
            change(x, ordinal, signed=False) for x in (effect.estimate * sign, *ends)
        )
        verb = f"{'rose' if sign > 0 else 'fell'} by {size}{'' if ordinal else ' points'}"
        interval = f"{'' if clauses or np.isnan(effect.low) else '95% CI '}{span(low, high)}"
        clauses.append(
            f"{effect.outcome} {verb if effect.estimate else 'did not change'} ({interval})"
        )
    first = effects[0]
    whose = "" if first.model == POOLED else f" and for {first.model}"
    return f"From {first.baseline} to {first.level}{whose}, {joined(clauses)}."


def _each_model(results: Results, tested: pd.DataFrame) -> Iterator[Finding]:
    layout = results.data.layout
    clear = tested[(tested.p_bh < DISCOVERY_RATE) & (tested.model != POOLED)]
    if len(layout.model.levels) > 1 and len(clear):
        alike = defaultdict(list)
        for model in layout.model.levels:
            moving = set(clear.factor[clear.model == model])
            names = [factor.name for factor in layout.factors if factor.name in moving]
            alike[joined(names) or "nothing"].append(model)
        each = [f"{factors} clearly moved {joined(models)}" for factors, models in alike.items()]
        yield Finding("Taking each model alone,", "; ".join(each[:_MAX_STATED]) + ".")


def _across_items(results: Results, factor: str) -> Iterator[Finding]:
    """Uncorrected, since people check too few responses to correct each item."""
    rates = results.rates.dropna(subset="estimate")
    rates = rates[
        (rates.model == POOLED) & (rates.factor == factor) & (rates.source != "corrected")
    ]
    if len(rates):
        first = rates[(rates.code == rates.code.iloc[0]) & (rates.source == rates.source.iloc[0])]
        rows = first[first.outcome == first.groupby("outcome").estimate.var(ddof=0).idxmax()]
        ordinal = results.is_ordinal(rows.code.iloc[0])
        low, middle, high = (level(q, ordinal) for q in rows.estimate.quantile([0, 0.5, 1]))
        yield Finding(
            f"{factor} has {len(rows):,} coded levels, listed in rates.csv.",
            f"Over them, with no correction, {rows.outcome.iloc[0]} ran from {low} to {high}, "
            f"with a median of {middle}.",
        )


def _overall(results: Results) -> Iterator[Finding]:
    """For a study with nothing to compare."""
    rates = results.leading(results.rates).dropna(subset="estimate")
    for code, rows in rates[(rates.model == POOLED) & (rates.factor == "")].groupby("code"):
        top, ordinal = _largest(rows), results.is_ordinal(str(code))
        interval = span(level(top.low, ordinal), level(top.high, ordinal))
        what = "Its mean was" if ordinal else f"The most frequent outcome was {top.outcome}, at"
        yield Finding(f"{code}:", f"{what} {level(top.estimate, ordinal)} ({interval}).")
