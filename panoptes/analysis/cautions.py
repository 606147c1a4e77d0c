"""What a reader must know before believing the figures, and what the design cannot tell."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import combinations

import numpy as np
import pandas as pd
from msgspec.structs import replace

from panoptes.analysis.agreement import BETWEEN_PEOPLE, FLOOR
from panoptes.analysis.dataset import UNCODED, Dataset, Judgements, primary_problems
from panoptes.analysis.effects import MAX_CROSSED
from panoptes.analysis.groups import Ints, count
from panoptes.analysis.layout import FEW_LEVELS, POOLED, VIGNETTE, FactorColumn
from panoptes.analysis.regression import MAX_LEVELS, RegressionPlan, regressors
from panoptes.analysis.results import Results
from panoptes.analysis.wording import joined
from panoptes.coding.codebook import scope_warnings
from panoptes.coding.model_coder import own_answers
from panoptes.core.records import Answer
from panoptes.core.text import counted
from panoptes.dataset.checks import check


def simulation(data: Dataset) -> str | None:
    """The notice for a study whose answers or codes are not real."""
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
    """Return what is unusual about a study. Its findings are right all the same."""
    data = results.data
    codebook = data.codebook if data.turn is None else None
    problems = [
        *check(data.snapshot, "report"),
        *primary_problems(data.snapshot, data.layout).values(),
    ]
    if data.layout.unit_problem:
        problems.append(data.layout.unit_problem)
    return [
        *dict.fromkeys(map(str, problems)),
        *_incomplete(results.missing),
        *_uncoded(results),
        *_fallbacks(results),
        *_agreement(results),
        *(data.snapshot.code_table.unused(data.answers) if data.codebook else ()),
        *(scope_warnings(codebook, data.answers) if codebook else ()),
        *_misapplied(data),
        *own_answers(data.study, data.answers),
    ]


def _incomplete(missing: pd.DataFrame) -> Iterator[str]:
    whole = missing[missing.factor == ""].set_index("model")
    lacking = (whole.failed + whole.unrun).to_dict()
    if total := lacking.pop(POOLED):
        each = joined([f"{cells:,} of {name}" for name, cells in lacking.items() if cells])
        failed = whole.failed[POOLED]
        yield (
            f"The sweep is incomplete, by {counted(total, 'cell')}: {each}."
            + (f" {failed:,} of them failed." if failed else "")
            + " `panoptes run` continues it."
        )


def served_versions(answers: Sequence[Answer]) -> dict[str, dict[str, list[datetime]]]:
    """When each version of each model answered."""
    times: dict[str, dict[str, list[datetime]]] = defaultdict(lambda: defaultdict(list))
    for answer in answers:
        if version := answer.record.model_version:
            times[answer.name][version].append(answer.record.run_at)
    return times


def _uncoded(results: Results) -> Iterator[str]:
    """Yield why a code has no figures: its rule read nothing, or nobody has coded it."""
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


def _agreement(results: Results) -> Iterator[str]:
    table = results.agreement
    alphas = table[(table.statistic == "alpha") & (table.between != "two people")]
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


def _misapplied(data: Dataset) -> Iterator[str]:
    """Signs that a code was written for one family or turn, and is being read from the others."""
    factors = {factor.name: factor for factor in data.layout.factors}
    coded = [judged for judged in data.measured if (judged.final != UNCODED).any()]
    anywhere = [judged for judged in coded if not judged.code.families]
    for judged in anywhere if "family" in factors else ():
        name, family = judged.code.name, factors["family"]
        twins = [j.code.name for j in anywhere if j is not judged and _same_codes(j, judged)]
        if name in family.levels:
            sign = "one family has its name"
        elif twins:
            sign = f"it always has the same value as {joined(twins)}"
        elif lean := _read_mostly_in(judged, family, judged.final):
            sign = f"it was read mostly in {lean}"
        else:
            continue
        yield (
            f"{name} is read from every family, though {sign}. If it belongs to some only, give it "
            "`families = [...]` in the codebook."
        )
    for judged in coded if "turn" in factors else ():
        lean = _read_mostly_in(judged, factors["turn"], judged.machine)
        if lean and judged.code.turn is None:
            yield (
                f"{judged.code.name} is read from every turn, though mostly in turn {lean}. If it "
                f"belongs to that one, give it `turn = {lean}` in the codebook."
            )


def _same_codes(one: Judgements, other: Judgements) -> bool:
    return one.values == other.values and count(one.final) > 1 and (one.final == other.final).all()


def _read_mostly_in(judged: Judgements, factor: FactorColumn, indices: Ints) -> str | None:
    """The level where the code is nearly always found, if at another it is found, but seldom."""
    asked = np.bincount(factor.codes[judged.asked], minlength=len(factor.levels))
    shares = np.bincount(factor.codes, indices >= 0) / np.maximum(asked, 1)
    is_lopsided = shares.max() > 0.8 and ((shares > 0) & (shares < 0.4)).any()
    return factor.levels[shares.argmax()] if is_lopsided else None


def limits(results: Results) -> list[str]:
    """What the design cannot estimate, and what it estimates in a way that needs saying."""
    data = results.data
    if results.frame.items:  # whose factors are those of the respondents
        data = replace(data, layout=results.frame.layout)
    small = [f for f in data.layout.factors if f.is_shown_by_level and not f.within]
    return [
        *_unestimated(results),
        *(text for pair in combinations(small, 2) for text in _empty_cells(*pair)),
        *_large_factors(data),
        *_turns(data),
        *_left_out(results),
    ]


def _unestimated(results: Results) -> Iterator[str]:
    effects = results.leading("effect")
    for (factor, note), rows in effects[effects.se.isna()].groupby(["factor", "note"], sort=False):
        models = list(rows.model.unique())
        contrasts = list((rows.level + " against " + rows.baseline).unique())
        whose = "" if POOLED in models else f" for {joined(models)}"
        yield f"{factor}, {joined(contrasts, 3)}{whose}. {str(note)[0].upper()}{str(note)[1:]}."


def _empty_cells(first: FactorColumn, second: FactorColumn) -> Iterator[str]:
    both = (first.codes >= 0) & (second.codes >= 0)
    seen = np.zeros((len(first.levels), len(second.levels)), dtype=bool)
    seen[first.codes[both], second.codes[both]] = True
    holes = ~seen & np.outer(seen.any(axis=1), seen.any(axis=0))
    if holes.any():
        empty = [
            f"{first.name}={first.levels[row]} with {second.name}={second.levels[column]}"
            for row, column in np.argwhere(holes)
        ]
        yield (
            f"No response has {joined(empty, 3, 'or')}. Each of the two factors' effects is learnt "
            "where the other leaves it free to vary, and says nothing of the empty cells."
        )


def _large_factors(data: Dataset) -> Iterator[str]:
    layout = data.layout
    if ignored := [factor.name for factor in regressors(layout, RegressionPlan()).ignored]:
        yield f"There are too many levels to compare, or to adjust for, {joined(ignored)}."
    if sum(factor.is_shown_by_level for factor in layout.factors) > MAX_CROSSED:
        yield (
            f"With more than {MAX_CROSSED} factors, their interactions with each other are "
            "estimated only where `primary` names them."
        )
    for factor in layout.factors:
        size = len(factor.levels)
        if factor.within:
            yield (
                f"{factor.name} describes each {factor.within}, so its effect is not adjusted for "
                f"{factor.within}, and includes whatever else sets those apart."
            )
        if factor.sampled or size <= FEW_LEVELS or factor.name in ignored:
            continue
        if size > MAX_LEVELS:
            yield f"{factor.name} has {size:,} levels: too many to compare."
        is_list = factor.numbers is None or factor.kind == "table"
        if is_list and size < count(layout.vignettes) and _is_fixed(data):
            setting = (
                f"--cluster {factor.name}" if layout.cluster else f'sampled = ["{factor.name}"]'
            )
            yield f"To generalise beyond these levels of {factor.name}, use `{setting}`."


def _is_fixed(data: Dataset) -> bool:
    return data.layout.cluster is None or data.layout.cluster.name == VIGNETTE


def _left_out(results: Results) -> Iterator[str]:
    """Yield the answers that no estimate has, and why."""
    layout, whole = results.frame.layout, results.data.layout
    is_whole = results.data.turn is None and not results.frame.items
    for factor in (one for one in layout.factors if one.name in ("family", "turn")):
        asked = next((one for one in whole.factors if one.name == factor.name), factor)
        for coded in results.frame.codes if asked is not factor and is_whole else ():
            found = {factor.levels[code] for code in factor.take(coded.rows).present}
            wanted = asked.take(np.flatnonzero(coded.judged.asked))
            if lacking := [one for one in wanted.trimmed().levels if one not in found]:
                yield (
                    f"No answer has {coded.code.name} where {factor.name} is "
                    f"{joined(lacking, 3, 'or')}, so its figures are of the others."
                )


def _fallbacks(results: Results) -> Iterator[str]:
    if fallbacks := results.frame.layout.fallbacks:
        size = counted(int((fallbacks.codes >= 0).sum()), "answer")
        yield f"A fallback model gave {size}. They are in no rate, and are compared only together."


def _turns(data: Dataset) -> Iterator[str]:
    for factor in data.layout.factors:
        if factor.shown is not None and not factor.shown.any():
            yield f"{factor.name} is not shown until a later turn, so it has no effect here."
        elif factor.shown is not None and not factor.shown.all():
            yield f"{factor.name} is estimated only from the turns that show it, and later ones."
        elif factor.name == "turn":
            yield "Effects are averaged over the turns. `--turn` reports on one."
