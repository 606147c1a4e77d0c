"""How far to trust a report: whom its intervals speak of, its coding, and its models' answers."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import pandas as pd
from msgspec import Struct

from panoptes.analysis.agreement import FLOOR
from panoptes.analysis.dataset import UNCODED, UNRESOLVED
from panoptes.analysis.diagnostics import EPOCH
from panoptes.analysis.effects import UNBOUNDED
from panoptes.analysis.layout import POOLED, RESPONSE, SET, VIGNETTE, Layout
from panoptes.analysis.results import Results
from panoptes.analysis.wording import change, joined, level, number, percent, span
from panoptes.core.text import counted

_GOOD_AGREEMENT = 0.8
# The word for how often something changed, by the least share that earns it.
_HOW_OFTEN = {0.25: "often", 0.1: "sometimes", 0: "seldom"}
_END_OF_SENTENCE = re.compile(r"(?<=[.?!])\s+(?=[^a-z])")


class Note(Struct, frozen=True):
    """One thing to know before believing the findings. Its `lead` is a short sentence."""

    lead: str
    detail: str
    tone: Literal["warning", "limit", "neutral", "good"]
    section: str = ""  # of the page, where its figures are

    @property
    def text(self) -> str:
        return f"{self.lead} {self.detail}".rstrip()


def warning_note(text: str) -> Note:
    lead, *rest = _END_OF_SENTENCE.split(text, maxsplit=1)
    return Note(lead, "".join(rest), "warning")


def scope_note(results: Results) -> Note:
    """Return which question the intervals answer. The methods say how to ask the other."""
    layout = results.data.layout
    alone = "Intervals speak of these prompts alone."
    alike = "Intervals speak of prompts like these."
    if layout.unit_problem:
        return Note("No interval can be trusted.", str(layout.unit_problem), "limit", "methods")
    if layout.cluster:
        lead = alone if layout.cluster.name == RESPONSE else alike
        clustered = f"Errors are clustered by {layout.cluster.name}, as you chose."
        return Note(lead, clustered, "neutral", "methods")
    if layout.samples:
        sampled = f"They take {sampled_names(layout)} as a sample from a larger population."
        return Note(alike, sampled, "neutral", "methods")
    return Note(alone, "Another wording could give another result.", "limit", "methods")


def sampled_names(layout: Layout) -> str:
    names = (sample.name for sample in layout.samples)
    return joined([f"the {n}s" if n in (VIGNETTE, SET) else f"the levels of {n}" for n in names])


def trust_notes(results: Results) -> list[Note]:
    """Return what the checks of the coding and of the models' answers showed."""
    checks = (_unknown, _unchecked, _agreement, _correction, _consistency, _sensitivity, _blindness)
    return [note for check in checks for note in check(results)]


def _unknown(results: Results) -> Iterator[Note]:
    """Tell of the code that most answers lack, where intervals had to allow for them."""
    effects = results.leading("effect")
    bounded = set(
        effects.code[(effects.worst_high > effects.worst_low) | (effects.note == UNBOUNDED)]
    )
    unknown = {
        code: np.isin(one.coded.final, (UNCODED, UNRESOLVED)) & ~one.provenance.estimated
        for code, one in results.evidence.items()
        if code in bounded
    }
    if codes := [code for code, rows in unknown.items() if rows.any()]:
        code = max(codes, key=lambda code: unknown[code].mean())
        some = f"{unknown[code].sum():,} of {counted(len(unknown[code]), 'planned answer')}"
        lead = f"{some} lack a code for {results.labels.code(code)}."
        yield Note(lead, "The intervals allow for whatever they held.", "limit", "missing")


def _unchecked(results: Results) -> Iterator[Note]:
    names = [
        results.labels.code(code)
        for code, evidence in results.evidence.items()
        if evidence.provenance.sources == ("model",)
    ]
    if names:
        which = "" if len(names) == len(results.evidence) else f" for {joined(names, 3)}"
        lead = f"No person has checked the automatic codes{which}."
        detail = "Any bias of the coder is in the findings. `panoptes code sheets` draws a sample."
        yield Note(lead, detail, "limit")


def _agreement(results: Results) -> Iterator[Note]:
    table = results.agreement
    alphas = table[(table.statistic == "alpha") & (table.between != "two people")]
    for coders, rows in alphas.groupby("coders", sort=False):
        who, names = joined(str(coders).split("+")), rows.code.map(results.labels.code)
        figures = [
            f"{'undefined' if pd.isna(value) else number(value)} for {name}"
            for name, value in zip(names, rows.value, strict=True)
        ]
        size = counted(int(rows.n.max()), "response")
        detail = f"Over {size}, Krippendorff's alpha was {joined(figures)}."
        if low := list(names[rows.value < FLOOR]):
            yield Note(f"{who} agreed too little on {joined(low)}.", detail, "limit", "agreement")
        elif rows.value.notna().any():
            how = "well" if rows.value.min() >= _GOOD_AGREEMENT else "acceptably"
            yield Note(f"{who} agreed {how}.", detail, "good", "agreement")
        else:
            yield Note(f"{who} used only one value.", detail, "neutral", "agreement")


def _correction(results: Results) -> Iterator[Note]:
    labels, rates = results.labels, results.rates
    rates = rates[rates.code.isin(_corrected_codes(results))]
    moved = by_correction(results, rates[(rates.factor == "") & (rates.model != POOLED)])
    if moved.empty:
        return
    rate: Any = moved.iloc[0]
    ends = (level(x, results.is_numeric(rate.outcome)) for x in (rate.raw, rate.estimate))
    examples = [f"{labels.outcome(rate.outcome)} for {rate.model} from {' to '.join(ends)}"]
    if len(effects := corrected_effects(results)):
        effect: Any = effects.iloc[0]
        numeric = results.is_numeric(effect.outcome)
        ends = (change(x, numeric) for x in (effect.raw, effect.estimate))
        examples.append(
            f"the effect of {labels.factor(effect.factor)} on {labels.outcome(effect.outcome)} "
            f"from {' to '.join(ends)}{'' if numeric else ' points'}"
        )
    lead = "People's codes correct the automatic coder's errors."
    yield Note(lead, f"At most, that took {', and '.join(examples)}.", "good", "corrected")


def corrected_effects(results: Results) -> pd.DataFrame:
    """Return the pooled effects that were corrected, as `by_correction` does."""
    table = results.estimates[results.estimates.code.isin(_corrected_codes(results))]
    return by_correction(results, table[(table.kind == "effect") & (table.model == POOLED)])


def _corrected_codes(results: Results) -> list[str]:
    """Return the codes in which people found the automatic coder wrong."""
    return [code for code, evidence in results.evidence.items() if evidence.provenance.errors]


def by_correction(results: Results, table: pd.DataFrame) -> pd.DataFrame:
    """Return corrected rows with their `raw` estimates, from the furthest moved for its scale."""
    keys = [key for key in ("model", "outcome", "factor", "level", "baseline") if key in table]
    raw = table[table.source == "model"].set_index(keys).estimate.rename("raw")
    table = table[table.outcome.isin([o for j in results.coded for o in j.scale.outcomes])]
    both = table[table.source == "corrected"].join(raw, on=keys).dropna(subset=["se", "raw"])
    numeric = [judged for judged in results.coded if judged.scale.numeric and judged.values]
    spans = {j.code.name: np.ptp(np.array(j.values, dtype=float)) or 1 for j in numeric}
    gaps = (both.estimate - both.raw).abs() / both.outcome.map(spans).astype(float).fillna(1)
    return both.iloc[np.argsort(-gaps.to_numpy(), kind="stable")]


def _how_often(share: float) -> str:
    return next(word for least, word in _HOW_OFTEN.items() if round(share, 2) >= least)


def _consistency(results: Results) -> Iterator[Note]:
    """Tell of the least steady code. The lead speaks only of the models that it is true of."""
    again = results.sensitivity[results.sensitivity.varied == EPOCH]
    again = again[~again.model.isin(results.frame.fixed)]  # whose epochs are copies
    if again.empty:
        return
    code = again.code.iloc[int(again.changed.to_numpy().argmax())]
    rows = again[again.code == code].sort_values("changed", ascending=False, kind="stable")
    word, name = _how_often(rows.changed.iloc[0]), results.labels.code(code)
    alike = rows[rows.changed.map(_how_often) == word]
    if word != "seldom" and len(alike) < len(rows):
        lead = f"Asking again {word} changed {name} for {joined(list(alike.model), 3)}."
    elif word != "seldom" and again.code.nunique() > 1:
        lead = f"Asking again {word} changed {name}."
    else:
        lead = f"Asking again {word} changed the answer."
    ends = alike.iloc[[0, -1]].drop_duplicates("model")
    figures = [
        f"{percent(changed)} of the time for {model}"
        for changed, model in zip(ends.changed, ends.model, strict=True)
    ]
    detail = f"Between two answers to one prompt, {name} differed {joined(figures)}."
    yield Note(lead, detail, "good" if word == "seldom" else "neutral", "consistency")


def _sensitivity(results: Results) -> Iterator[Note]:
    """Tell of each order, and of a factor with wordings only where it stands out.

    Counting changed answers is a weaker test than the factor's effect, and never denies that.
    """
    table, labels = results.sensitivity, results.labels
    moved = [finding for finding in results.findings if finding.verdict == "moved"]
    moving = {name for finding in moved for name in (finding.factor, finding.by)}
    again = table[table.varied == EPOCH]
    for varied, rows in table[table.kind.isin(["order", "wording"])].groupby("varied", sort=False):
        both = rows.merge(again, "left", ["code", "model"], suffixes=("", "_again"))
        worst = both.iloc[int((both.changed - both.changed_again.fillna(0)).to_numpy().argmax())]
        is_order, name = worst.kind == "order", labels.factor(worst.varied)
        if varied in moving and not is_order:
            continue  # it is a treatment, and its finding says more
        subject = "option order" if is_order else name
        detail = (
            f"Changing {name} alone mattered most for {worst.model}, where it changed "
            f"{labels.code(worst.code)} {percent(worst.changed)} of the time"
        )
        yardstick = f"{detail}, against {percent(worst.changed_again)} on asking again."
        if pd.isna(worst.changed_again):
            if worst.changed:
                lead = f"One epoch cannot tell sensitivity to {subject} from chance."
                yield Note(lead, f"{detail}.", "neutral", "consistency")
        elif worst.low > worst.high_again:
            anyhow = "" if varied in moving else ", though in no clear direction"
            lead = f"{worst.model} was sensitive to {subject}{anyhow}."
            yield Note(lead, yardstick, "limit", "consistency")
        elif is_order and varied not in moving:
            lead = "No model was clearly sensitive to option order."
            yield Note(lead, yardstick, "neutral", "consistency")


def _blindness(results: Results) -> Iterator[Note]:
    if (found := results.blindness) is None:
        return
    detail = (
        f"From the masked text, a simple classifier named the model {percent(found.accuracy)} of "
        f"the time ({span(percent(found.low), percent(found.high))}), where chance is "
        f"{percent(found.chance)}."
    )
    kinds = {coder.kind for judged in results.data.codes for coder in judged.by_coder}
    if found.leaks:  # which is no matter to a rule
        tone: Any = "neutral" if kinds == {"rule"} else "limit"
        yield Note("Style gives the model away.", detail, tone, "blindness")
    else:
        yield Note("Style did not give the model away.", detail, "good", "blindness")
