"""How far to trust a report: notes on its scope, coding and consistency, and its warnings."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from msgspec import Struct

from panoptes.analysis.agreement import BETWEEN_PEOPLE, FLOOR
from panoptes.analysis.cures import unit_noun
from panoptes.analysis.dataset import UNCODED, UNRESOLVED, Dataset, Judgements, primary_problems
from panoptes.analysis.diagnostics import EPOCH
from panoptes.analysis.effects import UNBOUNDED
from panoptes.analysis.groups import Ints, count
from panoptes.analysis.layout import POOLED, RESPONSE, FactorColumn, Layout
from panoptes.analysis.results import Results
from panoptes.analysis.wording import change, joined, level, number, percent, span
from panoptes.coding.codebook import scope_warnings
from panoptes.coding.model_coder import self_coding_warnings
from panoptes.core.text import counted
from panoptes.dataset.checks import check
from panoptes.dataset.weights import BAD_WEIGHTS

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
        """The lead and the detail as one paragraph."""
        return f"{self.lead} {self.detail}".rstrip()


def warning_note(text: str) -> Note:
    """Return a warning as a `Note` whose lead is its first sentence."""
    lead, *rest = _END_OF_SENTENCE.split(text, maxsplit=1)
    return Note(lead, "".join(rest), "warning")


def scope_note(results: Results) -> Note:
    """Return the note on whether intervals hold for these prompts alone or for others like them."""
    layout = results.data.layout
    alone = "Intervals speak of these prompts alone."
    alike = "Intervals speak of prompts like these."
    if layout.unit_problem and layout.unit_problem.code == BAD_WEIGHTS:
        return Note("No figure is weighted.", "So none has an interval.", "limit", "methods")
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
    """Return words for what is treated as a sample, such as "the levels of item"."""
    return joined([f"the {unit_noun(sample)}" for sample in layout.samples])


def trust_notes(results: Results) -> list[Note]:
    """Return the notes on what the checks of the coding and of the models' answers showed."""
    checks = (
        _weights_notes,
        _unknown_notes,
        _unchecked_notes,
        _agreement_notes,
        _correction_notes,
        _consistency_notes,
        _sensitivity_notes,
        _blindness_notes,
    )
    return [note for check in checks for note in check(results)]


def _weights_notes(results: Results) -> Iterator[Note]:
    """Yield a note that the figures are weighted, if they are."""
    if results.data.layout.weights is not None:
        lead = f"The figures are weighted by {results.data.study.spec.analysis.weights}."
        yield Note(lead, "Their intervals allow for the weights.", "neutral", "methods")


def _unknown_notes(results: Results) -> Iterator[Note]:
    """Yield a note on the code that is most often unknown, if that widened any interval."""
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


def _unchecked_notes(results: Results) -> Iterator[Note]:
    """Yield a note that names the automatic codes that no person has checked, if any."""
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


def _alphas(results: Results) -> pd.DataFrame:
    """Return the agreement table's rows for Krippendorff's alpha, except the "two people" ones.

    Those compare each pair within a larger group of people.
    """
    table = results.agreement
    return table[(table.statistic == "alpha") & (table.between != "two people")]


def _agreement_notes(results: Results) -> Iterator[Note]:
    """Yield a note for each set of coders on how well they agreed."""
    alphas = _alphas(results)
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
        elif (rows.low < FLOOR).any():
            doubt = f"Its interval reaches down to {number(rows.low.min())}."
            lead = f"{who} agreed, on too few responses to be sure."
            yield Note(lead, f"{detail} {doubt}", "neutral", "agreement")
        elif rows.value.notna().any():
            how = "well" if rows.value.min() >= _GOOD_AGREEMENT else "acceptably"
            yield Note(f"{who} agreed {how}.", detail, "good", "agreement")
        else:
            yield Note(f"{who} used only one value.", detail, "neutral", "agreement")


def _correction_notes(results: Results) -> Iterator[Note]:
    """Yield a note on the rate and the effect that people's checks corrected most, if any."""
    labels, rates = results.labels, results.rates
    rates = rates[rates.code.isin(_corrected_codes(results))]
    moved = _ranked_by_correction(results, rates[(rates.factor == "") & (rates.model != POOLED)])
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
    """Return the pooled effects that people's codes corrected, the most changed first."""
    table = results.estimates[results.estimates.code.isin(_corrected_codes(results))]
    return _ranked_by_correction(results, table[(table.kind == "effect") & (table.model == POOLED)])


def _corrected_codes(results: Results) -> list[str]:
    """Return the codes in which people found the automatic coder wrong."""
    return [code for code, evidence in results.evidence.items() if evidence.provenance.errors]


def _ranked_by_correction(results: Results, table: pd.DataFrame) -> pd.DataFrame:
    """Return a table's corrected rows, the most changed first, with their `raw` estimates."""
    keys = [key for key in ("model", "outcome", "factor", "level", "baseline") if key in table]
    raw = table[table.source == "model"].set_index(keys).estimate.rename("raw")
    table = table[table.outcome.isin([o for j in results.coded for o in j.scale.outcomes])]
    both = table[table.source == "corrected"].join(raw, on=keys).dropna(subset=["se", "raw"])
    numeric = [judged for judged in results.coded if judged.scale.numeric and judged.values]
    spans = {j.code.name: np.ptp(np.array(j.values, dtype=float)) or 1 for j in numeric}
    gaps = (both.estimate - both.raw).abs() / both.outcome.map(spans).astype(float).fillna(1)
    return both.iloc[np.argsort(-gaps.to_numpy(), kind="stable")]


def _how_often(share: float) -> str:
    """Return "often", "sometimes" or "seldom" for a share of changed answers."""
    return next(word for least, word in _HOW_OFTEN.items() if round(share, 2) >= least)


def _consistency_notes(results: Results) -> Iterator[Note]:
    """Yield a note on how often asking again changed the least consistent code.

    Its lead names only the models that it is true of.
    """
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


def _sensitivity_notes(results: Results) -> Iterator[Note]:
    """Yield notes on how much the order of options, or the wording, changed the answers.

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


def _blindness_notes(results: Results) -> Iterator[Note]:
    """Yield a note on whether an answer's style gives its model away to a coder."""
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
        is_mostly = found.accuracy > (found.chance + 1) / 2  # nearer to always than to chance
        lead = "Style gives the model away." if is_mostly else "Style hints at the model."
        yield Note(lead, detail, tone, "blindness")
    else:
        yield Note("Style did not give the model away.", detail, "good", "blindness")


def simulation_notice(data: Dataset) -> str | None:
    """Return sentences that say which answers or codes are simulated, or None if none are."""
    records = [answer.record for answer in data.answers if answer.record.origin == "simulated"]
    posing = sorted({record.model for record in records if not record.model.startswith("sim/")})
    coders = sorted({coding.coder for coding in data.codings if coding.simulated})
    sentences = []
    if records:
        share = "All" if len(records) == len(data.answers) else f"{len(records):,} of the"
        sentences.append(f"{share} {len(data.answers):,} responses came from the simulator.")
    if posing:
        sentences.append(f"It stood in for {joined(posing)}, which did not give them.")
    if coders:
        sentences.append(f"The codes of {joined(coders)} are simulated.")
    return " ".join(sentences) or None


def warnings(results: Results) -> list[str]:
    """Return the warnings about what is unusual in a study. Its findings hold all the same."""
    data = results.data
    codebook = data.codebook if data.turn is None else None
    problems = [
        *check(data.snapshot, "report"),
        *primary_problems(data.snapshot, data.layout).values(),
    ]
    if (unusable := data.layout.unit_problem) and unusable.code not in {p.code for p in problems}:
        problems.append(unusable)
    return [
        *dict.fromkeys(map(str, problems)),
        *_incomplete_warnings(results),
        *_uncoded_warnings(results),
        *_fallback_warnings(results),
        *_agreement_warnings(results),
        *(data.snapshot.code_table.unused(data.answers) if data.codebook else ()),
        *(scope_warnings(codebook, data.answers) if codebook else ()),
        *_misapplied_code_warnings(data),
        *self_coding_warnings(data.study, data.answers),
    ]


def _incomplete_warnings(results: Results) -> Iterator[str]:
    """Yield a warning if planned or imported answers are missing, and say what can bring them."""
    whole = results.missing[results.missing.factor == ""].set_index("model")
    lacking = (whole.failed + whole.unrun).to_dict()
    if not (total := lacking.pop(POOLED)):
        return
    each = joined([f"{cells:,} of {name}" for name, cells in lacking.items() if cells])
    imported = sum(gap.failed for gap in results.data.gaps if gap.is_imported)
    if imported >= total:
        yield f"The imports lack {counted(total, 'answer')}: {each}. They count as missing."
        return
    sentences = [f"The sweep is incomplete, by {counted(total, 'cell')}: {each}."]
    if failed := whole.failed[POOLED]:
        sentences.append(f"{failed:,} of them failed.")
    but = f", but for the {imported:,} that imports lack" if imported else ""
    yield " ".join([*sentences, f"`panoptes run` continues it{but}."])


def _uncoded_warnings(results: Results) -> Iterator[str]:
    """Yield a warning for each code whose rule read nothing, or one if nothing is coded."""
    data, coded = results.data, {one.code.name for one in results.frame.by_item.codes}
    unread = False
    for name, coder in data.study.spec.coders.items():
        for judged in data.measured:
            if judged.code.name in coder.rules and judged.code.name not in coded:
                unread, answers = True, counted(int(judged.asked.sum()), "answer")
                yield (
                    f"The rule for {judged.code.name} read none of {answers}. So it has no rates "
                    f"or effects. Compare the rule, under [coders.{name}], with the answers that "
                    "`panoptes show` prints."
                )
    if not (data.codings or coded or unread):
        step = "`panoptes code`" if data.codebook else "a codebook, then `panoptes code`"
        yield f"Nothing is coded yet, so there are no rates or effects. They need {step}."


def _agreement_warnings(results: Results) -> Iterator[str]:
    """Yield warnings where coders agreed too little, or no two people coded one answer."""
    alphas = _alphas(results)
    for coders, rows in alphas[alphas.value < FLOOR].groupby("coders", sort=False):
        who = joined(str(coders).split("+"))
        yield f"Agreement between {who} is under {FLOOR} for {joined(list(rows.code))}."
    by_people = [j.code.name for j in results.coded if "human" in results.sources_of(j)]
    checked = set(alphas.code[alphas.between == BETWEEN_PEOPLE].str.partition("=").get(0, []))
    # Coders agree on the items, and a score such as `rating:calm` goes by their code.
    places = (judged.code for judged in results.data.codes if judged.code.name in checked)
    checked |= {code.item.code for code in places if code.item}
    names = dict.fromkeys(name.partition(":")[0] for name in by_people)
    if alone := [code for code in names if code not in checked]:
        yield f"No response was coded by two people, so agreement on {joined(alone)} is unknown."


def _misapplied_code_warnings(data: Dataset) -> Iterator[str]:
    """Yield a warning for each code that seems meant for fewer families or turns than it covers."""
    coded = [judged for judged in data.measured if (judged.final != UNCODED).any()]
    factors = {factor.name: factor for factor in data.layout.factors}
    if family := factors.get("family"):
        anywhere = [judged for judged in coded if not judged.code.families]
        for judged in anywhere:
            if sign := _sign_of_one_family(judged, anywhere, family):
                yield (
                    f"{judged.code.name} is read from every family, though {sign}. If it belongs "
                    "to some only, give it `families = [...]` in the codebook."
                )
    if turns := factors.get("turn"):
        for judged in coded:
            turn = _level_read_mostly_in(judged, turns, judged.machine)
            if turn and judged.code.turn is None:
                yield (
                    f"{judged.code.name} is read from every turn, though mostly in turn {turn}. If "
                    f"it belongs to that one, give it `turn = {turn}` in the codebook."
                )


def _sign_of_one_family(
    judged: Judgements, others: Sequence[Judgements], family: FactorColumn
) -> str | None:
    """Return a clause that says why a code seems meant for only some families, if it does."""
    if judged.code.name in family.levels:
        return "one family has its name"
    if twins := [j.code.name for j in others if j is not judged and _always_agree(j, judged)]:
        return f"it always has the same value as {joined(twins)}"
    if name := _level_read_mostly_in(judged, family, judged.final):
        return f"it was read mostly in {name}"
    return None


def _always_agree(one: Judgements, other: Judgements) -> bool:
    """Return whether two codes have the same value on every answer, and that value varies."""
    return one.values == other.values and count(one.final) > 1 and (one.final == other.final).all()


def _level_read_mostly_in(judged: Judgements, factor: FactorColumn, indices: Ints) -> str | None:
    """Return the level where a code nearly always has a value, if at another it seldom does."""
    asked = np.bincount(factor.codes[judged.asked], minlength=len(factor.levels))
    shares = np.bincount(factor.codes, indices >= 0) / np.maximum(asked, 1)
    is_lopsided = shares.max() > 0.8 and ((shares > 0) & (shares < 0.4)).any()
    return factor.levels[shares.argmax()] if is_lopsided else None


def _fallback_warnings(results: Results) -> Iterator[str]:
    """Yield a warning that counts the answers that a fallback model gave, if there are any."""
    if fallbacks := results.frame.layout.fallbacks:
        size = counted(int((fallbacks.codes >= 0).sum()), "answer")
        yield f"A fallback model gave {size}. They are in no rate, and are compared only together."
