"""What a reader must know before believing the figures, and what the design cannot tell."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from panoptes.analysis.data.codes import UNCODED, UNRESOLVED, Judgements
from panoptes.analysis.data.dataset import Dataset
from panoptes.analysis.data.groups import Ints, count
from panoptes.analysis.data.layout import FEW_LEVELS, POOLED, VIGNETTE, Factor
from panoptes.analysis.data.missing import KINDS, UNANSWERED
from panoptes.analysis.report.wording import joined
from panoptes.analysis.stats.agreement import BETWEEN_PEOPLE, FLOOR
from panoptes.analysis.stats.correction import forces_codes
from panoptes.analysis.stats.effects import MAX_CROSSED, MAX_LEVELS, roles
from panoptes.analysis.stats.results import Results
from panoptes.coding.codebook import scope_warnings
from panoptes.coding.coders.models import own_answers
from panoptes.core.records import Answer
from panoptes.core.spelling import counted

# A gap in what is missing is worth a warning if it is this wide, and this unlikely to be luck.
_GAP = 0.05
_SURPRISE = 0.01
_FEW_CHECKED = 30
_LOSSES = {"unrun": "cells never run", "ended": "conversations that ended early"}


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
    data = results.data
    return [
        *_incomplete(results.missing),
        *_uneven(results.missing),
        *_branches(data),
        *_fixed_seeds(data),
        *_version_changes(data.answers),
        *_coding(results),
        *(
            scope_warnings(data.codebook, data.answers)
            if data.codebook and data.turn is None
            else ()
        ),
        *_misapplied(data),
        *_sampling(results),
        *own_answers(data.study, data.answers),
    ]


def _branches(data: Dataset) -> Iterator[str]:
    branching = [f.name for f in data.design.reacting if any(s.when for s in f.outline.steps)]
    if branching and data.layout.turns.any():
        yield (
            f"Not every conversation reached every turn: in {joined(branching)}, `when` decides. "
            "A later turn's figures are of the conversations that got there. "
            "Use --turn to see one turn alone."
        )


def _fixed_seeds(data: Dataset) -> Iterator[str]:
    spec = data.study.spec
    fixed = [name for name, m in spec.models.items() if isinstance(m.options.get("seed"), int)]
    if fixed and spec.epochs > 1:
        yield (
            f"Every epoch of {joined(fixed)} had one seed, and may be a copy of one answer. "
            'Consistency is then overstated, and intervals are too narrow. Use seed = "epoch".'
        )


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


def _uneven(table: pd.DataFrame) -> Iterator[str]:
    """For each kind of loss: its widest gap between models, and between each factor's levels."""
    models = table[(table.factor == "") & (table.model != POOLED)]
    for kind in KINDS:
        what = _LOSSES.get(kind, f"{kind} responses")
        if gap := _gap(models.assign(level=models.model), kind):
            yield f"The share of {what} differs between models: {gap[1]}."
        for factor, rows in table[table.factor != ""].groupby("factor", sort=False):
            if (factor, kind) == ("turn", "uncoded"):
                continue  # sheets and coders are often for one turn
            gaps = [
                (*gap, "" if model == POOLED else f" for {model}")
                for model, own in rows.groupby("model", sort=False)
                if (gap := _gap(own, kind))
            ]
            if gaps:
                _, text, whose = max(gaps, key=lambda gap: gap[0])
                yield f"The share of {what} differs with {factor}{whose}: {text}."


def _gap(rows: pd.DataFrame, kind: str) -> tuple[float, str] | None:
    unanswered = rows[list(UNANSWERED)].to_numpy().sum(axis=1)
    totals = rows.responses.to_numpy() + unanswered * (kind in UNANSWERED)
    counts, levels = rows[kind].to_numpy()[totals > 0], rows.level.to_numpy()[totals > 0]
    totals = totals[totals > 0]
    shares = counts / totals
    if len(shares) < 2 or np.ptp(shares) < _GAP:
        return None
    overall = counts.sum() / totals.sum()
    gaps = np.maximum(np.abs(counts - totals * overall) - 0.5 * (len(shares) == 2), 0)  # Yates's
    if chdtrc(len(shares) - 1, (gaps**2 / totals).sum() / (overall * (1 - overall))) >= _SURPRISE:
        return None
    ends = (
        f"{shares[end]:.0%} for {levels[end]} ({counts[end]:,} of {totals[end]:,})"
        for end in (shares.argmax(), shares.argmin())
    )
    return float(np.ptp(shares)), " and ".join(ends)


def served_versions(answers: Sequence[Answer]) -> dict[str, dict[str, list[datetime]]]:
    """When each version of each model answered."""
    times: dict[str, dict[str, list[datetime]]] = defaultdict(lambda: defaultdict(list))
    for answer in answers:
        if version := answer.record.model_version:
            times[answer.name][version].append(answer.record.run_at)
    return times


def _version_changes(answers: Sequence[Answer]) -> Iterator[str]:
    for name, versions in served_versions(answers).items():
        if len(versions) > 1:
            spans = (
                f"{version} gave {len(times):,} from {min(times):%Y-%m-%d %H:%M} UTC"
                for version, times in sorted(versions.items(), key=lambda item: min(item[1]))
            )
            yield f"The served version of {name} changed during the sweep: {'; '.join(spans)}."


def _coding(results: Results) -> Iterator[str]:
    data = results.data
    if not data.codings:
        step = "`panoptes code`" if data.codebook else "a codebook, then `panoptes code`"
        yield f"Nothing is coded yet, so there are no rates or effects. They need {step}."
        return
    table = results.agreement
    alphas = table[(table.statistic == "alpha") & (table.between != "two people")]
    for coders, rows in alphas[alphas.value < FLOOR].groupby("coders", sort=False):
        who = joined(str(coders).split("+"))
        yield f"Agreement between {who} is under {FLOOR} for {joined(list(rows.code))}."
    disputes = [(j.code.name, int((j.final == UNRESOLVED).sum())) for j in data.measured]
    if each := [f"{count:,} on {code}" for code, count in disputes if count]:
        between_people = any((judged.human == UNRESOLVED).any() for judged in data.measured)
        cure = "`panoptes code adjudicate` settles" if between_people else "People's codes settle"
        yield f"Unresolved disagreements count as missing: {joined(each)}. {cure} them."
    by_people = [j.code.name for j in results.coded if "human" in results.sources_of(j)]
    checked = set(alphas.code[alphas.between == BETWEEN_PEOPLE].str.partition("=").get(0, []))
    if alone := [code for code in by_people if code not in checked]:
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


def _read_mostly_in(judged: Judgements, factor: Factor, indices: Ints) -> str | None:
    """The level where the code is nearly always found, if at another it is found, but seldom."""
    asked = np.bincount(factor.codes[judged.asked], minlength=len(factor.levels))
    shares = np.bincount(factor.codes, indices >= 0) / np.maximum(asked, 1)
    is_lopsided = shares.max() > 0.8 and ((shares > 0) & (shares < 0.4)).any()
    return factor.levels[shares.argmax()] if is_lopsided else None


def _sampling(results: Results) -> Iterator[str]:
    data, leading = results.data, {j.code.name: results.sources_of(j)[0] for j in results.coded}
    by_models = [j.code.name for j in results.coded if "model" in j.decided_by]
    if raw := [code for code in by_models if leading[code] == "model"]:
        yield (
            f"The estimates for {joined(raw)} are model-labelled and uncorrected: "
            "they carry whatever bias the model coder has."
        )
    if forced := [judged.code.name for judged in results.coded if forces_codes(judged)]:
        yield (
            f"The automatic coder gave {joined(forced)} a value where people said that it cannot "
            "be coded, so those estimates rest on people's codes alone."
        )
    if not (corrected := [j for j in results.coded if leading[j.code.name] == "corrected"]):
        return
    model = data.layout.model
    unchecked = {name for names in results.unchecked.values() for name in names}
    if unchecked:
        yield (
            f"People checked no response of {joined(sorted(unchecked))}, so the estimates there "
            "are uncorrected, and the pooled ones are of the other models. Another round of "
            "`panoptes code sheets` mends that."
        )
    checked = np.array([name not in unchecked for name in model.levels])[model.codes]
    if outside := max(int((checked & j.asked & (j.probabilities == 0)).sum()) for j in corrected):
        yield (
            f"Corrected estimates leave out {counted(outside, 'response')} that people had no "
            "chance of coding. Another round of `panoptes code sheets` brings them in."
        )
    sampled = np.any([judged.human != UNCODED for judged in corrected], axis=0)
    sizes = Counter(model.levels[code] for code in model.codes[sampled])
    if few := [name for name, size in sizes.items() if size < _FEW_CHECKED]:
        yield (
            f"People coded fewer than {_FEW_CHECKED} responses of {joined(few)}, "
            "so corrected estimates there are rough."
        )


def limits(results: Results) -> list[str]:
    """What the design cannot estimate, and what it estimates in a way that needs saying."""
    data = results.data
    small = [f for f in data.layout.factors if f.is_shown_by_level and not f.within]
    return [
        *_unestimated(results),
        *(text for pair in combinations(small, 2) for text in _empty_cells(*pair)),
        *_large_factors(data),
        *_turns(data),
    ]


def _unestimated(results: Results) -> Iterator[str]:
    effects = results.leading("effect")
    for (factor, note), rows in effects[effects.se.isna()].groupby(["factor", "note"], sort=False):
        models = list(rows.model.unique())
        contrasts = list((rows.level + " against " + rows.baseline).unique())
        whose = "" if POOLED in models else f" for {joined(models)}"
        yield f"{factor}, {joined(contrasts, 3)}{whose}. {str(note)[0].upper()}{str(note)[1:]}."


def _empty_cells(first: Factor, second: Factor) -> Iterator[str]:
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
    if ignored := [factor.name for factor in roles(layout).ignored]:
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


def _turns(data: Dataset) -> Iterator[str]:
    for factor in data.layout.factors:
        if factor.shown is not None and not factor.shown.any():
            yield f"{factor.name} is not shown until a later turn, so it has no effect here."
        elif factor.shown is not None and not factor.shown.all():
            yield f"{factor.name} is estimated only from the turns that show it, and later ones."
        elif factor.name == "turn":
            yield "Effects are averaged over the turns. `--turn` reports on one."
