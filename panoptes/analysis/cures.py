"""Why a finding is "cannot tell", and what to do about it, with how much data that takes."""

from collections.abc import Mapping, Sequence
from math import ceil, floor, log10
from typing import Any

import numpy as np
from msgspec import Struct
from scipy.special import ndtri

from panoptes.analysis.dataset import DECLINED, UNCODED, UNRESOLVED
from panoptes.analysis.effects import (
    CONFOUNDED,
    NEVER_VARIED,
    NO_CHOICES,
    NO_RESPONSES,
    ONE_ANSWER,
    ONE_CLUSTER,
    ONE_PLACE,
    UNBOUNDED,
)
from panoptes.analysis.evidence import ALPHA, Evidence
from panoptes.analysis.frame import AnswerState
from panoptes.analysis.groups import Bools, count
from panoptes.analysis.layout import POOLED, RESPONSE, SET, VERSION, VIGNETTE, FactorColumn, Layout
from panoptes.analysis.wording import ReportLabels, joined
from panoptes.core.errors import Problem
from panoptes.core.text import counted
from panoptes.dataset.weights import BAD_WEIGHTS

_POWER = float(ndtri(0.8))  # the standard errors by which to clear a threshold four times in five
_FEWEST_UNREAD = 40  # people's codes for so many find nearly all that reading every answer would
_FEWEST_CHECKS = 60  # fewer seldom confirm an effect of 20 points
_NO_INTERVAL = (NO_RESPONSES, ONE_ANSWER, ONE_CLUSTER, NEVER_VARIED)


class Cause(Struct, frozen=True):
    """Why a finding is "cannot tell", and the remedy. `row` is the comparison that shows it."""

    name: str  # in a few words
    remark: str
    row: Any
    readable: bool = False  # its estimate leaves out many unknown answers


class ComparisonFamily(Struct, frozen=True, kw_only=True):
    """The comparisons that one finding chooses among, as rows of the estimates, with their data."""

    rows: Sequence[Any]
    evidence: Evidence
    layout: Layout  # of the code's answers
    alpha: float  # that a comparison's own p-value must be under
    has_copies: bool
    labels: ReportLabels

    def answers(self, row: Any) -> Bools:
        """Return a mask of the code's answers that the comparison `row` rests on."""
        model = self.layout.model
        own = np.ones(len(model.codes), dtype=bool)
        if row.model != POOLED:
            own = model.codes == model.levels.index(row.model)
        for factor in map(self.layout.factor, filter(None, (row.factor, row.by))):
            own &= factor.codes >= 0
            if factor.shown is not None:
                own &= factor.shown
        return own


def cause_of(question: ComparisonFamily) -> Cause:
    """Return why a finding is "cannot tell": the first of the possible causes that applies."""
    rows = question.rows
    if problem := question.layout.unit_problem:
        return Cause(*unknown_units(problem), _largest_estimate(rows))
    if question.evidence.coded.survivors:
        remark = (
            "Only the conversations that `when` let through have this code, so it is described "
            "and not tested. Ask it of every conversation."
        )
        return Cause("only some got there", remark, _largest_estimate(rows))
    if question.evidence.coded.lacks_numbers:
        remark = "No answer gave a number. Word the question so that fewer refuse it."
        return Cause("no numbers", remark, _largest_estimate(rows))
    if confounded := [row for row in rows if row.note.startswith(CONFOUNDED)]:
        return _confounding_cause(question, confounded[0])
    if one_sided := [row for row in rows if row.note == ONE_PLACE]:
        remark = (
            "One position never won, or never lost, so position and the options cannot be told "
            "apart. If an imported file is sorted by its results, import the order shown. Else "
            "ask more sets, or reword the question."
        )
        return Cause("it could be position", remark, _largest_estimate(one_sided))
    if unchosen := [row for row in rows if row.note == NO_CHOICES]:
        remark = "No answer chose an option. Word the question so that fewer refuse it."
        return Cause("no choices", remark, unchosen[0])
    if bounded := [row for row in rows if _unknown_answers_matter(row)]:
        return _unknown_answers_cause(question, _largest_estimate(bounded))
    if lacking := [row for row in rows if row.note in _NO_INTERVAL]:
        return _no_interval_cause(question, _largest_estimate(lacking))
    return _sample_size_cause(question)


def unknown_units(problem: Problem) -> tuple[str, str]:
    """Return a short cause and a sentence for a study with unusable clustering or weights.

    `problem` is what is wrong with its `cluster`, `sampled` or `weights` setting.
    """
    if problem.code == BAD_WEIGHTS:
        return "no weights", f"The weights cannot be read ({problem.cause}), so this is unweighted."
    remark = "A name in study.toml leaves it unknown which answers are independent: "
    return "unknown units", f"{remark}{problem.cause}. {problem.fix}"


def _largest_estimate(rows: Sequence[Any]) -> Any:
    """Return the row with the largest estimate, preferring a number's mean to its ranks."""
    plain = [row for row in rows if not row.outcome.startswith("rank(")] or rows
    return max(plain, key=lambda row: round(np.nan_to_num(abs(row.estimate), nan=-1), 9))


def least_certain(rows: Sequence[Any]) -> Any:
    """Return the row with the largest standard error, preferring a code's plain outcomes.

    Trends, and derived outcomes such as ranks, are used only if there is nothing else. The largest
    of several estimates is too large, and its interval covers too seldom, so this choice does not
    look at the estimates.
    """
    known = [row for row in rows if np.isfinite(row.se)] or rows
    plain = [row for row in known if "(" not in row.outcome and row.kind != "trend"] or known
    return max(plain, key=lambda row: round(np.nan_to_num(row.se), 9))


def _confounding_cause(question: ComparisonFamily, row: Any) -> Cause:
    """Return the `Cause` for a comparison that cannot be told apart from other factors."""
    names, labels = row.note.removeprefix(CONFOUNDED).split(", "), question.labels
    sides = " and ".join(labels.level(row.factor, level) for level in (row.baseline, row.level))
    if VERSION in names:
        remark = (
            f"No served version of the model answered both {sides}, so the version could be the "
            "cause. Ask every level of one version."
        )
        return Cause("the version changed", remark, row)
    others = joined([labels.factor(name) for name in names])
    remark = f"The difference between {sides} is confounded with {others}. Cross them"
    if row.factor == "model" and names != ["family"]:
        remark += f", or declare {others} as `sampled` if its levels are a sample"
    return Cause(f"confounded with {others}", f"{remark}.", row)


def _unknown_answers_matter(row: Any) -> bool:
    """Return whether answers with no known code widen a comparison's interval much."""
    if row.within:
        return False
    width, readable = row.worst_high - row.worst_low, row.readable_high - row.readable_low
    is_unread = np.isfinite(width) and np.isnan(row.estimate)
    return bool(row.note == UNBOUNDED or is_unread or width > readable / 4)


def unknown_answers(question: ComparisonFamily, row: Any) -> dict[str, int]:
    """Return counts of a comparison's answers with no known code, by reason, such as "failed"."""
    coded, own = question.evidence.coded, question.answers(row)
    final, states = coded.final, coded.states
    # Where people's sample stands for the unread answers, those are estimated and not bounded.
    whose = question.evidence.provenance
    is_uncoded = np.isin(final, (UNCODED, UNRESOLVED)) & (coded.human == UNCODED) & ~whose.estimated
    is_whole = ~np.isin(states, (AnswerState.CUT_OFF, AnswerState.FAILED, AnswerState.ENDED))
    kinds = {
        "unread": is_uncoded & is_whole,
        "cut off": np.isin(final, (UNCODED, UNRESOLVED)) & (states == AnswerState.CUT_OFF),
        "failed": is_uncoded & (states == AnswerState.FAILED),
        "ended early": is_uncoded & (states == AnswerState.ENDED),
        "disputed": (coded.human == UNRESOLVED) & is_whole,
        "unchecked": whose.unchecked & (row.source == "corrected"),
        "refused": (final == DECLINED) & coded.judged.scale.numeric,
    }
    sizes = {kind: int((rows & own).sum()) for kind, rows in kinds.items()}
    return dict(sorted(((k, n) for k, n in sizes.items() if n), key=lambda one: -one[1]))


def _unknown_answers_cause(question: ComparisonFamily, row: Any) -> Cause:
    """Return the `Cause` that counts the answers with no known code, and says how to get them."""
    sizes, total = unknown_answers(question, row), int(question.answers(row).sum())
    kind, size = next(iter(sizes.items()), ("unread", 0))
    whose = question.evidence.provenance
    # A sample of this size adds half as much variance as the answers themselves have.
    sample = max(_FEWEST_UNREAD, rounded_up(2 * size**2 / (total + 2 * size)))
    cure = {
        "unread": f"Have people code {_some_of(sample, size)} the {size:,} unread.",
        "unchecked": (
            f"People found the coder wrong on {whose.errors:,} of {whose.checks:,}. Have them code "
            f"{_some_of(_FEWEST_CHECKS, size)} the {size:,} that they had no chance to check."
        ),
        "cut off": (
            "Have people code them, with `code sheets --uncoded-by`. Or raise `max_tokens`, "
            "which buys every answer anew."
        ),
        "failed": f"`panoptes run` asks for the {size:,} again.",
        "ended early": "Methods says why they ended. Mend that, and run the study again.",
        "disputed": f"`panoptes code adjudicate` has the {size:,} settled.",
        "refused": "Word the question so that fewer refuse it.",
    }[kind]
    each = joined([f"{number:,} {name}" for name, number in sizes.items()])
    remark = f"Of {counted(total, 'answer')}, those with no known code could change that: {each}."
    return Cause(f"{size:,} {kind}", f"{remark} {cure}", row, readable=kind != "unchecked")


def _no_interval_cause(question: ComparisonFamily, row: Any) -> Cause:
    """Return the `Cause` for a comparison with too few answers or clusters to have an interval."""
    layout = question.layout
    if row.note == NO_RESPONSES:
        return Cause(
            "a level has no answers", "A level has no coded answers. Run and code it.", row
        )
    if row.note == NEVER_VARIED:
        remark = "Every answer gave the same number. Give the code a `min` and a `max`."
        return Cause("nothing varied", remark, row)
    if row.note == ONE_CLUSTER and not (layout.cluster and layout.cluster.name == RESPONSE):
        names = [layout.cluster.name] if layout.cluster else [one.name for one in layout.samples]
        unit = joined(names, last="or")
        return Cause(f"only one {unit}", f"It rests on a single {unit}. Add 10 or more.", row)
    cure = "Ask each 20 times or more."
    if question.has_copies:
        cure = "The epochs are copies of one answer, so add 10 or more wordings or items."
    return Cause("only one answer", f"A level rests on a single answer. {cure}", row)


def _sample_size_cause(question: ComparisonFamily) -> Cause:
    """Return the `Cause` that says how many more answers, items or people's checks are needed."""
    shown, growth = least_certain(question.rows), _growth_needed(question)
    layout, own, coded = question.layout, question.answers(shown), question.evidence.coded
    if shown.model != POOLED:
        own = np.ones_like(own)
    checked = int((own & (coded.human != UNCODED)).sum())
    if shown.source != "model" and (more := rounded_up(checked * growth)) < own.sum():
        remark = (
            f"People coded too few answers: about {more:,}, in place of {checked:,}, should do."
        )
        return Cause("too few checks", remark, shown)
    if shown.scope == "population" and not (layout.cluster and layout.cluster.name == RESPONSE):
        unit = layout.cluster or min(layout.samples, key=lambda sample: len(sample.present))
        size = count(unit.codes[own])
        noun = unit_noun(unit)
    else:
        size = count(layout.conversations[own])
        noun = "conversations" if layout.turns[own].any() else "answers"
        if coded.items:
            noun = "respondents"
        if question.has_copies:
            noun += " that are no copies"
    remark = f"There are too few {noun}: about {rounded_up(size * growth):,}, in place of {size:,},"
    return Cause(f"too few {noun.split(' that')[0]}", f"{remark} should do.", shown)


def unit_noun(unit: FactorColumn) -> str:
    """Return the plural for a sampled factor's units, such as "sets" or "levels of item"."""
    return f"{unit.name}s" if unit.name in (VIGNETTE, SET) else f"levels of {unit.name}"


def _growth_needed(question: ComparisonFamily) -> float:
    """Return the factor by which the data must grow to settle a "cannot tell".

    That is enough to detect the clearest effect, or to show that all lie within the margin,
    whichever takes less.
    """
    rows = [row for row in question.rows if row.se > 0]
    # The level that stands out in a long list is the best of them all.
    alpha = question.alpha / (len(rows) if rows and rows[0].kind == "spread" else 1)
    margins = question.evidence.margins
    ratios = np.array([abs(row.estimate) / row.se for row in rows])
    rooms = np.array([margin_of(row, margins) / row.se for row in rows]) - ratios
    with np.errstate(divide="ignore"):
        to_find = (_POWER - ndtri(alpha / 2)) / np.nanmax(ratios, initial=0)
        to_exclude = (_POWER - ndtri(ALPHA / 2)) / max(np.nanmin(rooms, initial=np.inf), 0)
    return float(np.clip(min(to_find, to_exclude) ** 2, 1.5, 1e6))


def margin_of(row: Any, margins: Mapping[str, float]) -> float:
    """Return the margin for a row's effect: the declared one, or else its outcome's default."""
    return float(row.margin if np.isfinite(row.margin) else margins[row.outcome])


def checks_to_confirm(effect: float, se: float, alpha: float, sides: int, total: int) -> int:
    """Return how many answers people must check to confirm an automatic coder's effect.

    `effect` and its `se` are shares of the largest error that the coder could make, and its p-value
    must be under `alpha`. The checks are drawn from `total` answers, and fall into `sides` groups.
    However many agree, a corrected interval allows for one more error in the two that are compared.
    """
    threshold = -ndtri(alpha / 2)
    wanted = max(min(threshold + _POWER, (threshold + abs(effect) / se) / 2), threshold)
    checks = np.arange(10, total, 10)
    errors = np.sqrt(se**2 + 2 * (sides / checks) ** 2 * (1 - checks / total))
    enough = checks[abs(effect) >= wanted * errors]
    return rounded_up(enough[0]) if len(enough) else total


def _some_of(sample: int, size: int) -> str:
    """Return "40 of" for a sample of 40, or "all of" if the sample is no less than `size`."""
    return f"{sample:,} of" if sample < size else "all of"


def rounded_up(size: float) -> int:
    """Return a size rounded up to two significant figures, and at least to tens."""
    step = 10 ** max(floor(log10(max(size, 1))) - 1, 1)
    return int(ceil(size / step) * step)
