"""What a reader must know before believing the figures, and what the design cannot tell."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from panoptes.analysis.agreement import BETWEEN_PEOPLE, FLOOR
from panoptes.analysis.conditions import VIGNETTE
from panoptes.analysis.dataset import Dataset
from panoptes.analysis.effects import MAX_LEVELS, WIDENED, roles
from panoptes.analysis.layout import FEW_LEVELS, POOLED, Factor, combine
from panoptes.analysis.marks import UNRESOLVED
from panoptes.analysis.missing import uneven, version_changes
from panoptes.analysis.results import Results
from panoptes.analysis.wording import joined
from panoptes.coding.coders.models import own_answers
from panoptes.core.spelling import counted

_FEW_CHECKED = 30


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
        *_incomplete(results),
        *uneven(results.missing),
        *version_changes(data.answers),
        *_coding(results),
        *_sampling(results),
        *own_answers(data.study, data.answers),
    ]


def _incomplete(results: Results) -> Iterator[str]:
    if unanswered := results.data.unanswered:
        failed = int(results.missing.failed.iloc[0])
        each = joined([f"{count:,} of {name}" for name, count in unanswered.items()])
        yield (
            f"The sweep is incomplete, by {counted(sum(unanswered.values()), 'cell')}: {each}."
            + (f" {failed:,} of them failed." if failed else "")
            + " `panoptes run` continues it."
        )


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
    disputes = [(m.code.name, int((m.final == UNRESOLVED).sum())) for m in data.measured]
    if each := [f"{count:,} on {code}" for code, count in disputes if count]:
        between_people = any((marks.human == UNRESOLVED).any() for marks in data.measured)
        cure = "`panoptes code adjudicate` settles" if between_people else "People's codes settle"
        yield f"Unresolved disagreements count as missing: {joined(each)}. {cure} them."
    by_people = [code for code, found in results.sources.items() if "human" in found]
    checked = set(alphas.code[alphas.between == BETWEEN_PEOPLE].str.partition("=").get(0, []))
    if alone := [code for code in by_people if code not in checked]:
        yield f"No response was coded by two people, so agreement on {joined(alone)} is unknown."


def _sampling(results: Results) -> Iterator[str]:
    data = results.data
    by_models = {m.code.name for m in results.coded if "model" in m.decided_by}
    if raw := [c for c, found in results.sources.items() if found[0] == "model" and c in by_models]:
        yield (
            f"The estimates for {joined(raw)} are model-labelled and uncorrected: "
            "they carry whatever bias the model coder has."
        )
    if not any("corrected" in found for found in results.sources.values()):
        return
    if outside := int((data.probabilities == 0).sum()):
        yield (
            f"Corrected estimates leave out {counted(outside, 'response')} that people had no "
            "chance of coding. Another round of `panoptes code sheets` brings them in."
        )
    coded = {coding.response_id for coding in data.codings if coding.kind == "person"}
    sizes = Counter(answer.name for answer in data.answers if answer.record.response_id in coded)
    if few := [name for name, size in sizes.items() if size < _FEW_CHECKED]:
        yield (
            f"People coded fewer than {_FEW_CHECKED} responses of {joined(few)}, "
            "so corrected estimates there are rough."
        )


def limits(results: Results) -> list[str]:
    """What the design cannot estimate, and what it estimates in a way that needs saying."""
    data = results.data
    small = [f for f in data.layout.factors if len(f.levels) <= FEW_LEVELS and not f.within]
    return [
        *_unestimated(results),
        *(text for pair in combinations(small, 2) for text in _empty_cells(*pair)),
        *_large_factors(data),
    ]


def _unestimated(results: Results) -> Iterator[str]:
    effects = results.leading(results.effects)
    lacking = effects[~effects.note.isin(["", WIDENED])]
    for (factor, note), rows in lacking.groupby(["factor", "note"], sort=False):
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
    factors = data.layout.factors
    ignored = [factor.name for factor in roles([f for f in factors if not f.within]).ignored]
    if ignored:
        yield f"There are too many levels to compare, or to adjust for, {joined(ignored)}."
    for factor in factors:
        if factor.within:
            yield (
                f"{factor.name} describes each {factor.within}, so its effect is not adjusted for "
                f"{factor.within}, and includes whatever else sets those apart."
            )
        if len(factor.levels) > MAX_LEVELS and factor.name not in ignored:
            yield f"{factor.name} has {len(factor.levels):,} levels: too many to compare."
        shared = combine([factor.codes]).max() < data.vignettes.max()
        if data.cluster == VIGNETTE and len(factor.levels) > FEW_LEVELS and shared:
            yield (
                f"Errors are clustered by vignette. To generalise beyond these levels of "
                f"{factor.name}, cluster by it (`--cluster {factor.name}`)."
            )
        if factor.name == "turn":
            yield "Effects are averaged over the turns. `--turn` reports on one."
