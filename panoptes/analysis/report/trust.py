"""The findings, in plain sentences: how far to trust the coding and the models' answers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from panoptes.analysis.data.layout import POOLED
from panoptes.analysis.report.findings import Finding
from panoptes.analysis.report.wording import (
    change,
    joined,
    level,
    number,
    outcome_of,
    percent,
    span,
)
from panoptes.analysis.stats.agreement import FLOOR
from panoptes.analysis.stats.consistency import EPOCH
from panoptes.analysis.stats.results import Results
from panoptes.core.spelling import counted

_OFTEN = 0.1


def how_far_to_trust(results: Results) -> list[Finding]:
    parts = (_agreement, _correction, _consistency, _sensitivity, _blindness)
    return [finding for part in parts for finding in part(results)]


def _agreement(results: Results) -> Iterator[Finding]:
    table = results.agreement
    alphas = table[(table.statistic == "alpha") & (table.between != "two people")]
    for coders, rows in alphas.groupby("coders", sort=False):
        who = joined(str(coders).split("+"))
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
        yield Finding(
            lead, f"Over {size}, Krippendorff's alpha was {joined(figures)}.", ("agreement", "")
        )


def _correction(results: Results) -> Iterator[Finding]:
    rates, table = results.rates, results.estimates
    effects = table[(table.kind == "effect") & (table.model == POOLED) & table.p_bh.notna()]
    rate = _most_corrected(results, rates[(rates.factor == "") & (rates.model != POOLED)])
    if rate is None:
        return
    ends = (level(x, results.is_numeric(rate.outcome)) for x in (rate.raw, rate.estimate))
    code = rate.code
    examples = [f"{_named(results, rate)} for {rate.model} from {' to '.join(ends)}"]
    # Where a model was never checked, the two sources pool different models.
    effects = effects[~effects.outcome.map(results.unchecked).fillna(False).astype(bool)]
    if (effect := _most_corrected(results, effects)) is not None:
        numeric, code = results.is_numeric(effect.outcome), effect.code
        ends = (change(x, numeric) for x in (effect.raw, effect.estimate))
        examples.append(
            f"the effect of {effect.factor} on {_named(results, effect)} "
            f"from {' to '.join(ends)}{'' if numeric else ' points'}"
        )
    unchecked = sorted({model for models in results.unchecked.values() for model in models})
    but = f", but for those of {joined(unchecked, 3)}" if unchecked else ""
    yield Finding(
        f"The estimates are corrected for the automatic coder's errors{but}.",
        f"At its largest, that took {', and '.join(examples)}.{_lost(effects)}",
        ("corrected", code),
    )


def _named(results: Results, row: Any) -> str:
    code = results.code(row.code)
    return f"the mean of {code.name}" if row.outcome == code.name else outcome_of(code, row.outcome)


def _lost(effects: pd.DataFrame) -> str:
    corrected = effects.outcome.isin(effects.outcome[effects.source == "corrected"])
    clear, keys = effects[corrected & effects.clear], ["outcome", "factor", "level", "baseline"]
    raw, fixed = (
        set(clear[clear.source == s][keys].itertuples(False)) for s in ("model", "corrected")
    )
    lost = counted(len(raw - fixed), "pooled effect")
    return f" The automatic codes alone would also call {lost} clear." if raw - fixed else ""


def _most_corrected(results: Results, table: pd.DataFrame) -> Any:
    """The row that the correction moved furthest, for its scale, with its `raw` estimate."""
    keys = [key for key in ("model", "outcome", "factor", "level", "baseline") if key in table]
    raw = table[table.source == "model"].set_index(keys).estimate.rename("raw")
    both = table[table.source == "corrected"].join(raw, on=keys).dropna(subset=["se", "raw"])
    numeric = [judged for judged in results.coded if judged.scale.numeric and judged.values]
    spans = {j.code.name: np.ptp(np.array(j.values, dtype=float)) or 1 for j in numeric}
    gaps = (both.estimate - both.raw).abs() / both.outcome.map(spans).astype(float).fillna(1)
    return both.iloc[int(gaps.to_numpy().argmax())] if len(both) else None


def _consistency(results: Results) -> Iterator[Finding]:
    again = results.sensitivity[results.sensitivity.varied == EPOCH]
    if len(again):
        unsteady = again[again.changed >= _OFTEN]
        code = (unsteady if len(unsteady) else again).code.iloc[0]
        rows = again[again.code == code].sort_values("changed")
        ends = rows.iloc[[0, -1]].drop_duplicates("model")
        figures = [
            f"{percent(1 - changed)} of the time for {model}"
            for changed, model in zip(ends.changed, ends.model, strict=True)
        ]
        yield Finding(
            f"Asking again {'often' if len(unsteady) else 'seldom'} changed the answer.",
            f"Two epochs of a vignette had the same {code} {joined(figures)}.",
        )


def _sensitivity(results: Results) -> Iterator[Finding]:
    """A factor with wordings may be a treatment, and is named only where it stands out.

    Counting changed answers is a weaker test than the factor's effect, and never denies that.
    """
    table, tests = results.sensitivity, results.leading("effect", "trend", "test")
    moving = {*tests.factor[tests.clear], *tests.by[tests.clear]}
    again = table[table.varied == EPOCH]
    for varied, rows in table[table.kind.isin(["order", "wording"])].groupby("varied", sort=False):
        both = rows.merge(again, "left", ["code", "model"], suffixes=("", "_again"))
        worst = both.iloc[int((both.changed - both.changed_again.fillna(0)).to_numpy().argmax())]
        subject = "option order" if worst.kind == "order" else str(varied)
        detail = (
            f"Changing {worst.varied} alone mattered most for {worst.model}, where it changed "
            f"{worst.code} {percent(worst.changed)} of the time"
        )
        yardstick = f"{detail}, against {percent(worst.changed_again)} on asking again."
        if pd.isna(worst.changed_again):
            if worst.changed:
                caveat = "One epoch cannot tell that from chance."
                yield Finding(f"Sensitivity to {subject}.", f"{detail}. {caveat}")
        elif worst.low > worst.high_again:
            anyhow = "" if varied in moving else ", though in no clear direction"
            yield Finding(f"{worst.model} was sensitive to {subject}{anyhow}.", yardstick)
        elif worst.kind == "order" and varied not in moving:
            yield Finding("No model was clearly sensitive to option order.", yardstick)


def _blindness(results: Results) -> Iterator[Finding]:
    if found := results.blindness:
        yield Finding(
            "Style gives the model away." if found.leaks else "Style did not give the model away.",
            f"From the masked text, a simple classifier named the model {percent(found.accuracy)} "
            f"of the time (95% CI {span(percent(found.low), percent(found.high))}), "
            f"where chance is {percent(found.chance)}.",
        )
