"""The findings, in plain sentences: what moved the decisions, and how far to trust the coding."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from msgspec import Struct

from panoptes.analysis.agreement import BETWEEN_PEOPLE, FLOOR
from panoptes.analysis.consistency import EPOCH
from panoptes.analysis.layout import FEW_LEVELS, POOLED
from panoptes.analysis.results import DISCOVERY_RATE, Results
from panoptes.analysis.wording import change, joined, level, number, percent, span
from panoptes.core.spelling import counted

_MOST_PER_FACTOR = 3
_MOST_FACTORS = 10


class Finding(Struct, frozen=True):
    lead: str
    detail: str

    def __str__(self) -> str:
        return f"{self.lead} {self.detail}"


def what_moved(results: Results) -> list[Finding]:
    """A finding for each factor with a clear effect, the clearest first; then for the others."""
    tested = results.leading(results.effects).dropna(subset="p_bh")
    items = [f.name for f in results.data.layout.factors if len(f.levels) > FEW_LEVELS]
    tested = tested[~tested.factor.isin(items)].sort_values("p", kind="stable")
    clear = tested[tested.p_bh < DISCOVERY_RATE]
    moved = [_moved(results, rows) for _, rows in clear.groupby("factor", sort=False)]
    unmoved = tested[~tested.factor.isin(clear.factor) & (tested.model == POOLED)]
    flat = [_unmoved(results, rows) for _, rows in unmoved.groupby("factor", sort=False)]
    found = [*moved, *flat]
    if rest := len(found[_MOST_FACTORS:]):
        found[_MOST_FACTORS:] = [Finding(f"{counted(rest, 'more factor')}:", "see effects.csv.")]
    return [*found, *(one for name in items for one in _across_items(results, name))] or list(
        _overall(results)
    )


def _moved(results: Results, clear: pd.DataFrame) -> Finding:
    factor, codes = clear.factor.iloc[0], list(clear.code.unique())
    sentences = []
    for code in codes[:_MOST_PER_FACTOR]:
        rows = clear[clear.code == code]
        pooled = rows[rows.model == POOLED]
        best = _largest(pooled if len(pooled) else rows)
        sentences.append(f"{_stated(results, best)}{_who(results, best, rows)}.")
    lead = "The models differed on" if factor == "model" else f"{factor} moved"
    return Finding(f"{lead} {joined(codes)}.", " ".join(sentences))


def _largest(rows: pd.DataFrame) -> Any:
    """Of two mirrored outcomes, the one that rose."""
    size = rows.estimate.abs().round(9) + 1e-10 * (rows.estimate > 0)
    return rows.iloc[int(size.to_numpy().argmax())]


def _stated(results: Results, effect: Any) -> str:
    ordinal = _is_ordinal(results, effect.code)
    if effect.factor == "model":
        where = f"For {effect.level} rather than {effect.baseline}"
    else:
        where = f"At {effect.level} rather than {effect.baseline}"
    size = change(abs(effect.estimate), ordinal, signed=False)
    rose = effect.estimate > 0
    if ordinal:
        moved = f"{size} {'higher' if rose else 'lower'}"
    else:
        moved = f"{size} points {'more' if rose else 'less'} frequent"
    low, high = sorted(end if rose else -end for end in (effect.low, effect.high))
    interval = span(*(change(end, ordinal, signed=False) for end in (low, high)))
    return f"{where}, {effect.outcome} was {moved} (95% CI {interval})"


def _who(results: Results, effect: Any, clear: pd.DataFrame) -> str:
    models = results.data.layout.model.levels
    if effect.factor == "model" or len(models) == 1:
        return ""
    if effect.model != POOLED:
        return f" for {effect.model}, though not clearly over all models"
    same = clear[(clear.outcome == effect.outcome) & (clear.level == effect.level)]
    agreeing = set(same.model[same.estimate * effect.estimate > 0])
    names = [name for name in models if name in agreeing]
    if len(names) == len(models):
        return ", and clearly so in each model"
    opposed = list(same.model[same.estimate * effect.estimate < 0])
    reverse = f"; the reverse in {joined(opposed, 3)}" if opposed else ""
    return (f", clearly so in {joined(names, 3)}" if names else "") + reverse


def _unmoved(results: Results, rows: pd.DataFrame) -> Finding:
    best = _largest(rows[rows.code == rows.code.iloc[0]])
    subject = "The models did not clearly differ" if best.factor == "model" else None
    stated = _stated(results, best)
    return Finding(
        f"{subject or f'{best.factor} had no clear effect'}.",
        f"The strongest sign could be chance: {stated[0].lower()}{stated[1:]}.",
    )


def _across_items(results: Results, factor: str) -> Iterator[Finding]:
    rates = results.leading(results.rates).dropna(subset="estimate")
    rates = rates[(rates.model == POOLED) & (rates.factor == factor)]
    if len(rates):
        first = rates[rates.code == rates.code.iloc[0]]
        rows = first[first.outcome == first.groupby("outcome").estimate.var(ddof=0).idxmax()]
        ordinal = _is_ordinal(results, rows.code.iloc[0])
        low, middle, high = (level(q, ordinal) for q in rows.estimate.quantile([0, 0.5, 1]))
        yield Finding(
            f"{factor} has {len(rows):,} levels, listed in rates.csv.",
            f"Over them {rows.outcome.iloc[0]} ran from {low} to {high}, with a median of {middle}.",
        )


def _overall(results: Results) -> Iterator[Finding]:
    """For a study with nothing to compare."""
    rates = results.leading(results.rates).dropna(subset="estimate")
    for code, rows in rates[(rates.model == POOLED) & (rates.factor == "")].groupby("code"):
        top, ordinal = _largest(rows), _is_ordinal(results, str(code))
        interval = span(level(top.low, ordinal), level(top.high, ordinal))
        what = "Its mean was" if ordinal else f"The most frequent outcome was {top.outcome}, at"
        yield Finding(f"{code}:", f"{what} {level(top.estimate, ordinal)} ({interval}).")


def _is_ordinal(results: Results, code: str) -> bool:
    return any(marks.code.name == code and marks.scale.ordinal for marks in results.coded)


def how_far_to_trust(results: Results) -> list[Finding]:
    parts = (_agreement, _correction, _consistency, _blindness)
    return [finding for part in parts for finding in part(results)]


def _agreement(results: Results) -> Iterator[Finding]:
    table = results.agreement
    alphas = table[(table.statistic == "alpha") & (table.between != "two people")]
    for (between, coders), rows in alphas.groupby(["between", "coders"], sort=False):
        pair = joined(str(coders).split("+"))
        who = "People" if between == BETWEEN_PEOPLE else pair
        low, defined = list(rows.code[rows.value < FLOOR]), rows.value.dropna()
        if low:
            lead = f"{who} agreed too little on {joined(low)}."
        elif len(defined):
            lead = f"{who} agreed {'well' if defined.min() >= 0.8 else 'acceptably'}."
        else:
            lead = f"{who} used only one value."
        figures = [
            f"{'undefined' if pd.isna(value) else number(value)} for {code}"
            for code, value in zip(rows.code, rows.value, strict=True)
        ]
        size = counted(int(rows.n.max()), "response")
        yield Finding(lead, f"Over {size}, Krippendorff's alpha was {joined(figures)}.")


def _correction(results: Results) -> Iterator[Finding]:
    overall = results.rates[(results.rates.factor == "") & (results.rates.model != POOLED)]
    fixed, raw = (overall[overall.source == source] for source in ("corrected", "model"))
    both = fixed.merge(raw, on=["model", "outcome"], suffixes=("", "_raw")).dropna(subset="se")
    if len(both):
        gaps = (both.estimate - both.estimate_raw).abs()
        worst = both.iloc[int((gaps / both.se.clip(lower=1e-3)).to_numpy().argmax())]
        ordinal = _is_ordinal(results, worst.code)
        before, after = level(worst.estimate_raw, ordinal), level(worst.estimate, ordinal)
        yield Finding(
            "The estimates are corrected for the automatic coder's errors.",
            f"The clearest correction took {worst.outcome} for {worst.model} "
            f"from {before} to {after}.",
        )


def _consistency(results: Results) -> Iterator[Finding]:
    table = results.sensitivity
    again = table[table.varied == EPOCH]
    if len(again):
        rows = again[again.code == again.code.iloc[0]].sort_values("changed")
        ends = rows.iloc[[0, -1]].drop_duplicates("model")
        figures = [
            f"{percent(1 - changed)} of the time for {model}"
            for changed, model in zip(ends.changed, ends.model, strict=True)
        ]
        detail = f"Two epochs of a vignette had the same {rows.code.iloc[0]} {joined(figures)}."
        steady = rows.changed.max() < 0.1
        yield Finding(f"Asking again {'seldom changed' if steady else 'changed'} answers.", detail)
    for varied, rows in table[table.kind.isin(["order", "wording"])].groupby("varied", sort=False):
        both = rows.merge(again, "left", ["code", "model"], suffixes=("", "_again"))
        worst = both.iloc[int((both.changed - both.changed_again.fillna(0)).to_numpy().argmax())]
        yardstick = f", against {percent(worst.changed_again)} on asking again"
        yield Finding(
            f"Sensitivity to {'option order' if worst.kind == 'order' else 'wording'}.",
            f"Changing {varied} alone mattered most for {worst.model}, where it changed "
            f"{worst.code} {percent(worst.changed)} of the time"
            f"{'' if pd.isna(worst.changed_again) else yardstick}.",
        )


def _blindness(results: Results) -> Iterator[Finding]:
    if found := results.blindness:
        yield Finding(
            "Style gives the model away." if found.leaks else "Style did not give the model away.",
            f"From the masked text, a simple classifier named the model {percent(found.accuracy)} "
            f"of the time (95% CI {span(percent(found.low), percent(found.high))}), "
            f"where chance is {percent(found.chance)}.",
        )
