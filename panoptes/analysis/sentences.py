"""From judged estimates to findings: the comparison to quote for each verdict, and its words."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from panoptes.analysis.correction import rank_outcome
from panoptes.analysis.cures import (
    ComparisonFamily,
    cause_of,
    checks_to_confirm,
    least_certain,
    margin_of,
    unknown_answers,
)
from panoptes.analysis.dataset import PEOPLE, Source, uncodable_outcome
from panoptes.analysis.effects import AVERAGE, CHANCE, OTHERS, UNBOUNDED, is_wording
from panoptes.analysis.evidence import ALPHA, Evidence, Verdict
from panoptes.analysis.findings import (
    BY_AUTOMATIC_CODES,
    COMPARISON,
    Finding,
    LevelEstimate,
    speaks_for,
)
from panoptes.analysis.frame import Coded, Frame
from panoptes.analysis.groups import Bools
from panoptes.analysis.layout import POOLED
from panoptes.analysis.wording import (
    ReportLabels,
    change,
    coming_first,
    joined,
    level,
    number,
    span,
)
from panoptes.core.specs import Primary

_ORDER = {"moved": 0, "cannot_tell": 1, "no_clear_effect": 2}
_SAME = 0.015  # two rates that differ by this much can still round to within a point of each other
_MAX_POINTS = 100
_MAX_EXTREMES = 4  # of the best levels of a long list, and of the worst


def find(
    frame: Frame,
    evidence: Mapping[str, Evidence],
    estimates: pd.DataFrame,
    rates: pd.DataFrame,
    primaries: Sequence[Primary],
    labels: ReportLabels,
) -> list[Finding]:
    """Return a worded `Finding` for each claim tested in `estimates`, in the order to print.

    The primary ones come first, and then those that moved, by smallest p-value.
    """
    sentences = defaultdict(list)
    row: Any
    for row in estimates[estimates.leading & (estimates.sentence >= 0)].itertuples():
        sentences[row.sentence].append(row)
    tested = [rows[0].primary for rows in sentences.values() if any(r.p_holm >= 0 for r in rows)]
    context = _SentenceContext(list(sentences.values()), estimates, rates)
    declared: dict[int, list[Finding]] = defaultdict(list)  # by their place among the primaries
    exploratory = []
    for rows in sentences.values():
        is_empty = all(np.isnan(row.worst_low) and np.isnan(row.estimate) for row in rows)
        if rows[0].by and not rows[0].primary and is_empty:
            continue  # the design does not cross them, so the question does not arise
        tests = sum(r.p_holm >= 0 and not r.repeat for r in rows) * tested.count(rows[0].primary)
        question = ComparisonFamily(
            rows=_distinct_comparisons(rows, primaries),
            evidence=evidence[rows[0].code],
            layout=evidence[rows[0].code].layout,
            alpha=ALPHA / max(tests, 1),
            has_copies=bool(frame.copies or frame.fixed) or evidence[rows[0].code].coded.exact,
            labels=labels,
        )
        finding = _FindingWriter(question, rows, context).finding()
        if finding.primary:
            declared[rows[0].declaration].append(finding)
        else:
            exploratory.append(finding)
    exploratory.sort(key=lambda one: (_ORDER[one.verdict], one.p if one.verdict == "moved" else 0))
    first = []
    for place, primary in enumerate(primaries):
        first += declared[place] or [_untested_finding(primary, labels)]
    return first + exploratory


def _distinct_comparisons(rows: Sequence[Any], primaries: Sequence[Primary]) -> list[Any]:
    """Return the rows that a finding may quote, which are the pooled ones if it has any.

    Joint tests are dropped. So is the second value of a two-valued code, whose effect only mirrors
    the first's.
    """
    rows = [row for row in rows if row.kind != "test"]
    rows = [row for row in rows if row.model == POOLED] or rows
    if rows[0].mirrored and rows[0].baseline != CHANCE:
        named = primaries[rows[0].declaration].outcome if rows[0].primary else rows[0].outcome
        return [row for row in rows if row.outcome == named] or rows
    return rows


def _untested_finding(primary: Primary, labels: ReportLabels) -> Finding:
    """Return the "cannot tell" finding for a declared test that had no answers to compare."""
    (factor, by), code = primary.factors, primary.outcome.partition("=")[0]
    return Finding(
        verdict="cannot_tell",
        code=code,
        factor=factor,
        by=by,
        outcome=primary.outcome,
        level="",
        baseline="",
        source="model",
        estimate=np.nan,
        low=np.nan,
        high=np.nan,
        p=np.nan,
        primary=True,
        cause="nothing to compare",
        lead=_claim("cannot_tell", labels.code(code), factor, by, labels),
        remark="There are no coded answers to compare. Run and code each level.",
    )


def _claim(verdict: Verdict, code: str, name: str, by: str, labels: ReportLabels) -> str:
    """Return a finding's opening words, such as "Tone moved trust", for factors `name` and `by`."""
    if name == "model" and by:
        name, by = by, name
    factor = labels.factor(name)
    if by:
        other = "the model" if by == "model" else labels.factor(by)
        subject = "The model" if by == "model" else labels.heading(other)
        moved = f"The effect of {factor} on {code} depended on {other}"
        no_effect = f"{subject} had no clear effect on what {factor} did to {code}"
        asked = f"the effect of {factor} on {code} depends on {other}"
    elif name == "model":
        moved, asked = f"The models differed on {code}", f"the models differ on {code}"
        no_effect = f"The choice of model had no clear effect on {code}"
    else:
        subject = "An option's position" if name == CHANCE else labels.heading(factor)
        moved, no_effect = f"{subject} moved {code}", f"{subject} had no clear effect on {code}"
        asked = f"{subject.lower() if name == CHANCE else factor} affects {code}"
    claims = {"moved": moved, "no_clear_effect": no_effect}
    return claims.get(verdict, f"The data cannot tell whether {asked}")


def as_read_by(coded: Coded, source: Source) -> str:
    """Return a clause such as ", as the rule read it" for automatic codes, and else ""."""
    if source != "model":
        return ""
    kinds = {coder.kind for coder in coded.judged.by_coder}
    names = [
        {"rule": "the rule", "model": "the model coder"}[kind]
        for kind in sorted(kinds.difference(PEOPLE))
    ]
    if (coded.machine != coded.final).any():
        names.append("people")
    return f", as {joined(names) or 'the coder'} read it"


class _SentenceContext:
    """What the writer of one finding needs to look up: the other verdicts, and the means."""

    def __init__(
        self, sentences: Sequence[Sequence[Any]], estimates: pd.DataFrame, rates: pd.DataFrame
    ) -> None:
        self.by_model: dict[tuple[str, str], Sequence[Any]] = {}
        self.varies: set[tuple[str, str]] = set()  # a factor whose effect is not the same all over
        self.may_vary: set[tuple[str, str]] = set()  # or that could have moved some model
        for rows in sentences:
            first = rows[0]
            is_apart = all(row.model != POOLED for row in rows)
            if is_apart:
                self.by_model[first.code, first.factor] = rows
            if is_apart and first.verdict == "cannot_tell":
                self.may_vary.add((first.code, first.factor))
            if first.verdict == "moved" and (is_apart or first.by):
                self.varies |= {(first.code, first.factor), (first.code, first.by)}
        whole = rates[rates.factor == ""]
        rates = pd.concat([rates, whole.assign(factor="model", level=whole.model, model=POOLED)])
        tables = estimates[estimates.kind == "mean"], rates.assign(by="", by_level="")
        keys = ["source", "model", "outcome", "factor", "by"]
        known = [table[table.estimate.notna() & (table.level != POOLED)] for table in tables]
        fields = list(LevelEstimate.__struct_fields__)
        self._tables = [(one[fields].to_numpy(), one.groupby(keys).indices) for one in known]
        self._ranged = estimates[estimates.same_sign.notna() & (estimates.source == "model")]

    def with_range(self, row: Any) -> Any:
        """Return the row that says how far a comparison's effect varies between wordings.

        Corrected codes have no range, so for them it is the automatic coder's row.
        """
        if row.source != "corrected":
            return row
        keys = ("kind", "model", "outcome", "factor", "level", "baseline")
        is_same = np.all([self._ranged[key] == getattr(row, key) for key in keys], axis=0)
        return next(self._ranged[is_same].itertuples(), row)

    def points(self, row: Any) -> Iterator[tuple[LevelEstimate, ...]]:
        """Yield two tuples of estimates by level of a row's factor: adjusted means, then raw."""
        for values, places in self._tables:
            own = places.get((row.source, row.model, row.outcome, row.factor, row.by), [])
            own = own if row.baseline == AVERAGE else own[:_MAX_POINTS]
            yield tuple(LevelEstimate(*one) for one in values[own].tolist())


class _FindingWriter:
    """Chooses the comparison that one finding quotes, and writes the finding's sentences."""

    def __init__(
        self, question: ComparisonFamily, rows: Sequence[Any], context: _SentenceContext
    ) -> None:
        self._question, self._context, self._labels = question, context, question.labels
        self._verdict: Verdict = rows[0].verdict
        self._p = float(np.fmin.reduce([row.p_holm for row in rows]))
        self._cause = cause_of(question) if self._verdict == "cannot_tell" else None
        if self._verdict == "moved":
            self._row = _clearest_comparison(question.rows, rows)
        else:
            self._row = self._cause.row if self._cause else least_certain(question.rows)
        row, coded = self._row, question.evidence.coded
        self._numeric = row.outcome == row.code and not coded.options
        self._is_rank = row.outcome == rank_outcome(row.code)
        self._numbers = coded.numbers if coded.code.kind == "number" else np.array([])

    def finding(self) -> Finding:
        """Return the finding, with its figures and all of its text."""
        row, (points, ends) = self._row, self._points()
        if self._is_rank and not row.by:
            ends = self._medians()
        models = defaultdict(list)
        if not row.by:
            for one in self._context.by_model.get((row.code, row.factor), ()):
                models[one.model].append(one)
        each = self._rows_by_model(models)
        is_unconfirmed = self._verdict == "moved" and row.source == "model"
        checks = _checks_needed(self._question, row) if is_unconfirmed else 0
        remarks = [
            self._models_remark(each),
            self._wordings_remark(),
            self._blocks_remark(),
            self._stops_remark(),
            self._limits_remark(),
            self._checks_remark(checks),
        ]
        return Finding(
            verdict=self._verdict,
            **{name: getattr(row, name) for name in COMPARISON},
            p=self._p,
            primary=row.primary,
            numeric=self._numeric,
            points=points,
            ends=ends,
            model_effects=tuple(
                LevelEstimate(r.model, "", r.estimate, r.low, r.high) for r in each
            ),
            by_model={model: _model_verdict(rows) for model, rows in models.items()},
            checks=checks,
            cause=self._cause.name if self._cause else "",
            lead=self._lead(),
            detail=self._detail(ends) if np.isfinite([row.estimate, row.low]).any() else "",
            remark=" ".join(filter(None, remarks)),
        )

    def _lead(self) -> str:
        """Return the finding's claim without figures, such as "Tone moved trust for model a"."""
        row, labels = self._row, self._labels
        name = CHANCE if row.baseline == CHANCE else row.factor
        lead = _claim(self._verdict, labels.code(row.code), name, row.by, labels)
        if row.model != POOLED:
            rows = self._question.rows
            moved = list(dict.fromkeys([row.model, *(one.model for one in rows if one.clear)]))
            whom = {"moved": joined(moved, 3), "no_clear_effect": "any one model"}
            lead += f" for {whom.get(self._verdict, 'some model')}"
        elif self._is_only_average():
            lead += " on average"
        return lead + as_read_by(self._question.evidence.coded, row.source)

    def _is_only_average(self) -> bool:
        """Return whether a pooled claim needs "on average", as the factor may move a subgroup."""
        row, context = self._row, self._context
        if row.by or row.model != POOLED or self._verdict == "moved":
            return False
        key = row.code, row.factor
        may_vary = self._verdict == "no_clear_effect" and key in context.may_vary
        return may_vary or key in context.varies

    def _points(self) -> tuple[tuple[LevelEstimate, ...], tuple[float, ...]]:
        """Return the rates to chart, and the two figures whose difference is the estimate.

        The second tuple is empty where no two figures differ by just that.
        """
        row = self._row
        if row.baseline == CHANCE:
            return self._points_against_chance()
        found = [points for points in self._context.points(row) if points]
        if row.baseline == AVERAGE:
            ranked = sorted(found[0], key=lambda point: -point.estimate)
            own = next(point for point in ranked if point.level == row.level)
            shown = {own, *ranked[:_MAX_EXTREMES], *ranked[-_MAX_EXTREMES:]}
            average = own.estimate - row.estimate
            return tuple(point for point in ranked if point in shown), (average, own.estimate)
        tolerance = _SAME * (abs(row.estimate) + row.se if self._numeric and row.se > 0 else 1)
        if row.kind != "trend":
            for points in found:
                ends = _compared_ends(points, row)
                if abs(ends[1] - ends[0] - row.estimate) <= tolerance:
                    return points, ends
        return next(iter(found), ()), ()

    def _points_against_chance(self) -> tuple[tuple[LevelEstimate, ...], tuple[float, ...]]:
        """Return the chance rate and one position's rate of being chosen, in two forms.

        The first pair is of `LevelEstimate`s to chart, and the second of plain numbers.
        """
        row, positions = self._row, self._question.evidence.coded.positions
        assert positions
        offered = (positions.places[self._question.answers(row)] >= 0).sum(axis=1)
        chance = float(np.mean(1 / offered[offered > 0]))
        shares = np.clip(np.array([row.estimate, row.low, row.high]) + chance, 0, 1).tolist()
        both = (
            LevelEstimate(CHANCE, "", chance, chance, chance),
            LevelEstimate(row.level, "", *shares),
        )
        return both, (chance, shares[0])

    def _is_adjusted(self) -> bool:
        """Return whether adjusting for other factors took a mean out of its raw interval."""
        row, (means, rates) = self._row, self._context.points(self._row)
        plain = {point.level: point for point in rates}
        return not (row.by or self._is_rank) and any(
            not plain[one.level].low <= one.estimate <= plain[one.level].high
            for one in means
            if one.level in (row.level, row.baseline) and one.level in plain
            if np.isfinite(plain[one.level].low)
        )

    def _medians(self) -> tuple[float, ...]:
        """Return the median at the baseline and at the compared level, or () if one has none."""
        row = self._row
        if row.kind != "effect":
            return ()
        factor = self._question.layout.factor(row.factor)
        known = self._question.answers(row) & ~np.isnan(self._numbers)
        at_level = factor.codes == factor.levels.index(row.level)
        at_baseline = ~at_level
        if row.baseline != OTHERS:
            at_baseline = factor.codes == factor.levels.index(row.baseline)
        sides = [known & side for side in (at_baseline, at_level)]
        return tuple(map(self._median, sides)) if all(map(np.any, sides)) else ()

    def _median(self, answers: Bools) -> float:
        """Return the median of these answers' numbers, by the study's weights if it has any."""
        numbers, weights = self._numbers[answers], self._question.layout.weights
        if weights is None:
            return float(np.median(numbers))
        return float(np.quantile(numbers, 0.5, method="inverted_cdf", weights=weights[answers]))

    def _detail(self, ends: Sequence[float]) -> str:
        """Return the clause with a finding's figures, such as "Yes rose from 20% to 40%"."""
        row = self._row
        is_bounded = self._cause is not None and self._cause.readable
        interval = span(*(change(x, self._numeric, signed=False) for x in (row.low, row.high)))
        figures = f"{self._amount(row.estimate)}, {interval}"
        opening = "among the readable answers, " if is_bounded else ""
        if ends and not is_bounded and self._is_adjusted():
            opening = "like for like, "
        if row.model != POOLED and (self._verdict != "moved" or self._lead().count(" and ")):
            opening += f"for {row.model}, "
        start, end = (self._at_level(row.factor, one) for one in (row.baseline, row.level))
        steps = f"from {start.partition(' ')[2]} to {end.partition(' ')[2]}"
        if {start.partition(" ")[0], end.partition(" ")[0]} == {"with", "without"}:
            steps = f"from {start} to {end}"
        subject = self._subject(bool(ends))
        if np.isnan(row.estimate):  # one side has no readable answers, and the bounds remain
            ends_of_interval = f"{change(row.low, self._numeric)} to {self._amount(row.high)}"
            what = "a gap between two changes in" if row.by else "the change in"
            return f"{steps}, {what} {subject} could be from {ends_of_interval}"
        if row.by:
            here, there = (self._at_level(row.by, one) for one in (row.by_baseline, row.by_level))
            if not ends:
                how = "changed differently" if self._verdict == "moved" else "was compared"
                return f"{opening}{steps}, {subject} {how} {here} and {there} (a gap of {figures})"
            first, second = self._amount(ends[0]), change(ends[1], self._numeric)
            told = f"{subject} changed by {first} {here} and by {second} {there}"
            return f"{opening}{steps}, {told} (a gap of {figures})"
        if not ends:
            line = ", along the best straight line" if row.kind == "trend" else ""
            return f"{opening}{steps}{line}, {subject} changed by {figures.replace(', ', ' (', 1)})"
        before, after = (level(x, self._numeric or self._is_rank) for x in ends)
        if row.baseline == CHANCE:
            told = (
                f"the {row.level} option was chosen {after} of the time, where chance is {before}"
            )
        elif row.baseline == AVERAGE:
            size = len(self._question.layout.factor(row.factor).levels)
            told = f"{subject} was {after} {end}, and {before} over all {size:,} levels"
        elif self._verdict == "moved" and row.factor != "model" and before != after:
            verb = "rose" if ends[1] > ends[0] else "fell"
            told = f"{subject} {verb} from {before} {start} to {after} {end}"
        else:
            told = f"{subject} was {before} {start} and {after} {end}"
        return f"{opening}{told} ({figures})"

    def _subject(self, has_ends: bool) -> str:
        """Return the words for what was measured, such as "the mean" or a value's label."""
        row = self._row
        if self._is_rank:
            return "the median" if has_ends and not row.by else "the mean rank"
        if row.outcome == uncodable_outcome(row.code):
            return "the share that could not be coded"
        if (code := self._question.evidence.coded.code).order:
            return f"an option's chance of being {coming_first(code)}"
        return "the mean" if self._numeric else self._labels.outcome(row.outcome)

    def _at_level(self, factor: str, name: str) -> str:
        """Return a phrase that names a level, such as "with a rude tone" or "at turn 2"."""
        if factor == "model" or name == OTHERS:
            return f"{'for' if factor == 'model' else 'with'} {name}"
        if (options := self._question.evidence.coded.options) and factor == options.position.name:
            return f"in position {name}"
        if name in ("with", "without") and (factor, name) not in self._labels.levels:
            return f"{name} {self._labels.factor(factor)}"
        is_number = name.lstrip("-").replace(".", "", 1).isdecimal()
        is_bare = is_number or name in ("true", "false") or factor == self._row.by
        if is_bare and (factor, name) not in self._labels.levels:
            return f"{'at' if factor == 'turn' else 'with'} {self._labels.factor(factor)} {name}"
        return f"with {self._labels.level(factor, name)}"

    def _amount(self, value: float, *, signed: bool = True) -> str:
        """Return a difference as text with its unit, such as "+12 points"."""
        text = change(value, self._numeric, signed=signed)
        if self._numeric:
            return text
        unit = "point" if text.lstrip("+\N{MINUS SIGN}") == "1" else "points"
        return f"{text} {unit} of rank" if self._is_rank else f"{text} {unit}"

    def _rows_by_model(self, models: Mapping[str, Sequence[Any]]) -> list[Any]:
        """Return each model's own row for the quoted comparison, if the pooled one moved."""
        row = self._row
        if self._verdict != "moved" or row.model != POOLED:
            return []
        same = row.outcome, row.kind, row.level, row.baseline
        each = [r for rows in models.values() for r in rows if np.isfinite(r.estimate)]
        return [r for r in each if (r.outcome, r.kind, r.level, r.baseline) == same]

    def _models_remark(self, each: Sequence[Any]) -> str:
        """Return a sentence on the effect's range over models if they differ much, else ""."""
        row = self._row
        each = sorted(each, key=lambda one: one.estimate / row.estimate)
        if len(each) < 2 or speaks_for(row.estimate, [one.estimate for one in each]):
            return ""
        ends = (f"{change(r.estimate, self._numeric)} for {r.model}" for r in (each[0], each[-1]))
        clear = [one.model for one in each if one.clear and one.estimate * row.estimate > 0]
        only = f", and was clear only for {joined(clear, 3)}" if 0 < len(clear) < len(each) else ""
        return f"By model it ran from {' to '.join(ends)}{only}."

    def _wordings_remark(self) -> str:
        """Return a sentence on the effect's range over sampled wordings, if there are any."""
        row = self._context.with_range(self._row)
        sample = next((f for f in self._question.layout.factors if f.name == row.over), None)
        if sample is None or not is_wording(sample):
            return ""
        name = self._labels.factor(sample.name)
        size = f"{row.out_of:,.0f} {'wordings' if name == 'wording' else f'levels of {name}'}"
        ends = f"from {change(row.lowest, self._numeric)} to {self._amount(row.highest)}"
        whose = "" if row is self._row else BY_AUTOMATIC_CODES
        if self._verdict == "no_clear_effect" or not row.estimate:
            return f"Over the {size}, it ran {ends}{whose}."
        how = "held in" if self._verdict == "moved" else "had this sign in"
        return f"It {how} {row.same_sign:,.0f} of {size}, and ran {ends}{whose}."

    def _blocks_remark(self) -> str:
        """Return a sentence of caution if no item or family has both compared levels, else ""."""
        row = self._row
        if not row.across or np.isnan(row.se):
            return ""
        names = joined([self._labels.factor(name) for name in row.across.split(", ")])
        return f"No {names} has both sides, so this also compares one {names} with another."

    def _stops_remark(self) -> str:
        """Return a sentence on the compared turns that `when` left unasked, if there are any."""
        carried = self._question.evidence.coded.carried
        if carried is None:
            return ""
        compared = self._question.answers(self._row)
        if not (unasked := int((carried & compared).sum())):
            return ""
        return (
            f"Of these {int(compared.sum()):,} turns, {unasked:,} were never asked, "
            f"and count with their conversation's last code.{self._selection_remark(carried)}"
        )

    def _selection_remark(self, carried: Bools) -> str:
        """Return the sentences on a change over turns that only some codes had the chance of."""
        row, layout = self._row, self._question.layout
        if (self._verdict, row.factor, row.by) != ("moved", "turn", ""):
            return ""
        final, conversations = self._question.evidence.coded.final, layout.conversations
        is_later = layout.turns > layout.turns.min()
        is_asked = np.isin(conversations, conversations[is_later & ~carried])
        asked, left = (final[~is_later & (final >= 0) & own] for own in (is_asked, ~is_asked))
        if not (len(asked) and len(left)) or np.isin(left, asked).any():
            return ""
        if len(self._numbers):  # which may all differ by chance
            asked, left = (self._numbers[np.isin(final, own)] for own in (asked, left))
            if asked.min() < left.max() and left.min() < asked.max():
                return ""
        return (
            " Being asked again went with the first answer, so changes by chance would move it "
            "too. To tell what a follow-up did, compare it with one that only asks again."
        )

    def _limits_remark(self) -> str:
        """Return the sentences that qualify a verdict: its cause, margin or unknown answers."""
        row, rows = self._row, self._question.rows
        if self._cause:
            looks_clear = row.low * row.high > 0 and self._cause.name.startswith("too few")
            chance = "Among so many comparisons, that could be chance. " if looks_clear else ""
            return chance + self._cause.remark
        margin = self._amount(margin_of(row, self._question.evidence.margins), signed=False)
        remarks = []
        if self._verdict == "no_clear_effect":
            effect = "average effect" if self._is_only_average() else "effect"
            remarks.append(f"Any {effect} is under {margin}.")
        elif np.isfinite(row.margin) and all(one.within for one in rows):
            remarks.append(f"That is within the margin of {margin}.")
        if self._is_rank and any(one.note == UNBOUNDED for one in rows):
            remarks.append("The mean has no bounds, since the unknown answers could be any number.")
        elif self._is_rank and self._verdict == "moved":
            numbers = self._numbers[self._question.answers(row)]
            extreme = numbers[np.nanargmax(np.abs(numbers - np.nanmedian(numbers)))]
            digits = 0 if extreme == round(extreme) else 2
            remarks.append(f"The means are not clear: one value is {number(extreme, digits)}.")
        if row.worst_high - row.worst_low > (row.high - row.low) / 10:
            sizes = unknown_answers(self._question, row).items()
            each = joined([f"{size:,} {kind}" for kind, size in sizes])
            remarks.append(f"The interval allows for the unknown answers: {each}.")
        return " ".join(remarks)

    def _checks_remark(self, needed: int) -> str:
        """Return a sentence on how many more checks by people would confirm the effect, or ""."""
        row, question = self._row, self._question
        whose = question.evidence.provenance
        if not (needed and whose.checks):
            return ""
        agreed = f"People agreed on {whose.checks:,} of {whose.checks:,}"
        if unchecked := int((whose.unchecked & question.answers(row)).sum()):
            others = f"{unchecked:,} other answers; about {min(needed, unchecked):,} of those"
            return f"{agreed}, but had no chance to check {others} would confirm it."
        needed = max(needed, whose.checks + 10)
        return f"{agreed}, too few to confirm it; about {needed:,} would."


def _checks_needed(question: ComparisonFamily, row: Any) -> int:
    """Return how many answers people must check to confirm the automatic coder's effect."""
    layout, judged = question.layout, question.evidence.coded.judged
    names = [row.factor, row.by, "model" if row.model != POOLED else ""]
    sides = int(np.prod([len(layout.factor(name).present) for name in names if name]))
    error = 1.0
    if row.outcome == row.code and judged.scale.numeric:
        error = float(np.ptp(np.array(judged.values, dtype=float))) / np.sqrt(2)
    if row.by:
        error *= np.sqrt(2)  # an interaction has four sides
    size = len(layout.turns)
    return checks_to_confirm(row.estimate / error, row.se / error, question.alpha, sides, size)


def _clearest_comparison(comparisons: Sequence[Any], rows: Sequence[Any]) -> Any:
    """Return the row to quote for a finding that moved: the clearest, of a plain value if any."""
    if rows[0].by:
        clear = {row.outcome for row in rows if row.clear}
        told = [row for row in comparisons if row.outcome in clear or row.mirrored]
        told = [row for row in told if row.p < ALPHA]
    else:
        told = [row for row in comparisons if row.clear]
    if rows[0].baseline == CHANCE:
        return max(told, key=lambda row: row.estimate)

    def rank(row: Any) -> tuple[bool, bool, float, float]:
        is_indirect = row.outcome in (rank_outcome(row.code), uncodable_outcome(row.code))
        strength = round(abs(np.nan_to_num(row.estimate)) / row.se, 6)
        return is_indirect, row.kind == "trend", -strength, -round(row.estimate, 9)

    return min(told or comparisons, key=rank)


def _compared_ends(points: Sequence[LevelEstimate], row: Any) -> tuple[float, ...]:
    """Return the two means that a row compares or, for an interaction, the two effects."""
    if not row.by:
        return tuple(_mean_at(points, row, level, "") for level in (row.baseline, row.level))
    return tuple(
        _mean_at(points, row, row.level, at) - _mean_at(points, row, row.baseline, at)
        for at in (row.by_baseline, row.by_level)
    )


def _mean_at(points: Sequence[LevelEstimate], row: Any, level: str, by_level: str) -> float:
    """Return the mean of the points at these levels. `OTHERS` means all but the row's own level."""

    def is_at(own: str, wanted: str, but: str) -> bool:
        return own != but if wanted == OTHERS else own == wanted

    estimates = [
        point.estimate
        for point in points
        if is_at(point.level, level, row.level) and is_at(point.by_level, by_level, row.by_level)
    ]
    return float(np.mean(estimates)) if estimates else np.nan


def _model_verdict(rows: Sequence[Any]) -> Verdict:
    """Return one model's own verdict on a factor, from that model's rows of the estimates."""
    if any(row.clear for row in rows):
        return "moved"
    return "no_clear_effect" if all(row.within for row in rows) else "cannot_tell"
