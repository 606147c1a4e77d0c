"""From judged estimates to findings: the comparison that tells each verdict, and its words."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from panoptes.analysis.correction import rank_outcome
from panoptes.analysis.cures import (
    Question,
    cause_of,
    checks_to_confirm,
    least_certain,
    margin_of,
    unknown_answers,
)
from panoptes.analysis.dataset import PEOPLE, Source, uncodable_outcome
from panoptes.analysis.effects import AVERAGE, CHANCE, OTHERS, UNBOUNDED, is_wording
from panoptes.analysis.evidence import ALPHA, Evidence, Verdict
from panoptes.analysis.findings import COLUMNS, Finding, Point, speaks_for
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
    """Return a finding for each sentence of the judged `estimates`, in the order to print.

    The primary ones come first, and then those that moved, from the clearest.
    """
    sentences = defaultdict(list)
    row: Any
    for row in estimates[estimates.leading & (estimates.sentence >= 0)].itertuples():
        sentences[row.sentence].append(row)
    tested = [rows[0].primary for rows in sentences.values() if any(r.p_holm >= 0 for r in rows)]
    report = _Report(list(sentences.values()), estimates, rates)
    found = []
    for rows in sentences.values():
        if (
            rows[0].by
            and not rows[0].primary
            and all(np.isnan(r.worst_low) and np.isnan(r.estimate) for r in rows)
        ):
            continue  # the design does not cross them, so the question does not arise
        tests = sum(r.p_holm >= 0 and not r.repeat for r in rows) * tested.count(rows[0].primary)
        question = Question(
            rows=_comparisons(rows, primaries),
            evidence=evidence[rows[0].code],
            layout=evidence[rows[0].code].layout,
            alpha=ALPHA / max(tests, 1),
            has_copies=bool(frame.copies or frame.fixed) or evidence[rows[0].code].coded.exact,
            labels=labels,
        )
        finding = _Sentence(question, rows, report).finding()
        rank = _ORDER[finding.verdict], finding.p if finding.verdict == "moved" else 0
        found.append(((0, rows[0].declaration) if finding.primary else (1, *rank), finding))
    answered = {rows[0].declaration for rows in sentences.values()}
    found += [
        ((0, n), _untested(one, labels)) for n, one in enumerate(primaries) if n not in answered
    ]
    return [finding for _, finding in sorted(found, key=lambda one: one[0])]


def _comparisons(rows: Sequence[Any], primaries: Sequence[Primary]) -> list[Any]:
    """Return each of a sentence's comparisons once. Of two mirrored outcomes, one says it all."""
    rows = [row for row in rows if row.kind != "test"]
    rows = [row for row in rows if row.model == POOLED] or rows
    if rows[0].mirrored and rows[0].baseline != CHANCE:
        named = primaries[rows[0].declaration].outcome if rows[0].primary else rows[0].outcome
        return [row for row in rows if row.outcome == named] or rows
    return rows


def _untested(primary: Primary, labels: ReportLabels) -> Finding:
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
    """Return the claim about a code, given in words, and the factors `name` and `by`."""
    name, by = (by, name) if name == "model" and by else (name, by)
    factor, other = labels.factor(name), "the model" if by == "model" else labels.factor(by)
    if by:
        moved = f"The effect of {factor} on {code} depended on {other}"
        unmoved = (
            f"{labels.heading(other).replace('the', 'The', by == 'model')} had no clear effect"
        )
        unmoved += f" on what {factor} did to {code}"
        asked = f"the effect of {factor} on {code} depends on {other}"
    elif name == "model":
        moved, asked = f"The models differed on {code}", f"the models differ on {code}"
        unmoved = f"The choice of model had no clear effect on {code}"
    else:
        subject = "An option's position" if name == CHANCE else labels.heading(factor)
        moved, unmoved = f"{subject} moved {code}", f"{subject} had no clear effect on {code}"
        asked = f"{subject.lower() if name == CHANCE else factor} affects {code}"
    claims = {"moved": moved, "no_clear_effect": unmoved}
    return claims.get(verdict, f"The data cannot tell whether {asked}")


def as_read_by(coded: Coded, source: Source) -> str:
    """Return the clause that names whose codes a claim is about, unless they are people's."""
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


class _Report:
    """What one sentence needs to know of the others, and of the tables."""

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
        self._tables = [
            (own[list(Point.__struct_fields__)].to_numpy(), own.groupby(keys).indices)
            for table in tables
            for own in [table[table.estimate.notna() & (table.level != POOLED)]]
        ]
        self._ranged = estimates[estimates.same_sign.notna() & (estimates.source == "model")]

    def with_range(self, row: Any) -> Any:
        """Return a row that has a range over wordings: for corrected codes, the coder's own."""
        if row.source != "corrected":
            return row
        keys = ("kind", "model", "outcome", "factor", "level", "baseline")
        is_same = np.all([self._ranged[key] == getattr(row, key) for key in keys], axis=0)
        return next(self._ranged[is_same].itertuples(), row)

    def points(self, row: Any) -> Iterator[tuple[Point, ...]]:
        """Yield a comparison's marginal means, and then its plain rates."""
        for values, places in self._tables:
            own = places.get((row.source, row.model, row.outcome, row.factor, row.by), [])
            own = own if row.baseline == AVERAGE else own[:_MAX_POINTS]
            yield tuple(Point(*one) for one in values[own].tolist())


class _Sentence:
    """Puts one sentence's verdict into words."""

    def __init__(self, question: Question, rows: Sequence[Any], report: _Report) -> None:
        self._question, self._report, self._labels = question, report, question.labels
        self._verdict: Verdict = rows[0].verdict
        self._p = float(np.fmin.reduce([row.p_holm for row in rows]))
        self._cause = cause_of(question) if self._verdict == "cannot_tell" else None
        if self._verdict == "moved":
            self._row = _clearest(question.rows, rows)
        else:
            self._row = self._cause.row if self._cause else least_certain(question.rows)
        row, coded = self._row, question.evidence.coded
        self._numeric = row.outcome == row.code and not coded.options
        self._is_rank = row.outcome == rank_outcome(row.code)
        self._numbers = coded.numbers if coded.code.kind == "number" else np.array([])

    def finding(self) -> Finding:
        row, (points, ends) = self._row, self._points()
        if self._is_rank and not row.by:
            ends = self._medians()
        models = defaultdict(list)
        for one in () if row.by else self._report.by_model.get((row.code, row.factor), ()):
            models[one.model].append(one)
        each = self._each_model(models)
        is_unconfirmed = self._verdict == "moved" and row.source == "model"
        checks = _checks_needed(self._question, row) if is_unconfirmed else 0
        remarks = [self._models(each), self._wordings(), self._blocks(), self._limits()]
        remarks.append(self._checks(checks))
        return Finding(
            verdict=self._verdict,
            **{name: getattr(row, name) for name in COLUMNS[1:14]},
            p=self._p,
            primary=row.primary,
            numeric=self._numeric,
            points=points,
            ends=ends,
            model_effects=tuple(Point(r.model, "", r.estimate, r.low, r.high) for r in each),
            by_model={model: _own_verdict(rows) for model, rows in models.items()},
            checks=checks,
            cause=self._cause.name if self._cause else "",
            lead=self._lead(),
            detail=self._detail(ends) if np.isfinite([row.estimate, row.low]).any() else "",
            remark=" ".join(filter(None, remarks)),
        )

    def _lead(self) -> str:
        row, labels = self._row, self._labels
        name = CHANCE if row.baseline == CHANCE else row.factor
        lead = _claim(self._verdict, labels.code(row.code), name, row.by, labels)
        if row.model != POOLED:
            rows = self._question.rows
            moved = list(dict.fromkeys([row.model, *(one.model for one in rows if one.clear)]))
            whom = {"moved": joined(moved, 3), "no_clear_effect": "any one model"}
            lead += f" for {whom.get(self._verdict, 'some model')}"
        elif self._is_average():
            lead += " on average"
        return lead + as_read_by(self._question.evidence.coded, row.source)

    def _is_average(self) -> bool:
        """Return whether a pooled sentence that did not move must allow for parts that may have."""
        row, report = self._row, self._report
        may_vary = report.may_vary if self._verdict == "no_clear_effect" else set()
        is_main = not row.by and row.model == POOLED and self._verdict != "moved"
        return is_main and (row.code, row.factor) in report.varies | may_vary

    def _points(self) -> tuple[tuple[Point, ...], tuple[float, ...]]:
        """Return the rates to chart, and any two figures that differ by the estimate."""
        row = self._row
        if row.baseline == CHANCE:
            positions = self._question.evidence.coded.positions
            assert positions
            offered = (positions.places[self._question.answers(row)] >= 0).sum(axis=1)
            chance = float(np.mean(1 / offered[offered > 0]))
            shares = np.clip(np.array([row.estimate, row.low, row.high]) + chance, 0, 1).tolist()
            both = Point(CHANCE, "", chance, chance, chance), Point(row.level, "", *shares)
            return both, (chance, shares[0])
        found = [points for points in self._report.points(row) if points]
        if row.baseline == AVERAGE:
            ranked = sorted(found[0], key=lambda point: -point.estimate)
            own = next(point for point in ranked if point.level == row.level)
            shown = {own, *ranked[:_MAX_EXTREMES], *ranked[-_MAX_EXTREMES:]}
            return tuple(p for p in ranked if p in shown), (
                own.estimate - row.estimate,
                own.estimate,
            )
        tolerance = _SAME * (abs(row.estimate) + row.se if self._numeric and row.se > 0 else 1)
        for points in found if row.kind != "trend" else ():
            ends = tuple(_mean(points, one, row.level, "", "") for one in (row.baseline, row.level))
            if row.by:
                ends = tuple(
                    _mean(points, row.level, row.level, at, row.by_level)
                    - _mean(points, row.baseline, row.level, at, row.by_level)
                    for at in (row.by_baseline, row.by_level)
                )
            if abs(ends[1] - ends[0] - row.estimate) <= tolerance:
                return points, ends
        return next(iter(found), ()), ()

    def _is_adjusted(self) -> bool:
        """Return whether the two means differ from the plain rates, as where a side lacks items."""
        row, (means, rates) = self._row, self._report.points(self._row)
        plain = {point.level: point for point in rates}
        return not (row.by or self._is_rank) and any(
            not plain[one.level].low <= one.estimate <= plain[one.level].high
            for one in means
            if one.level in (row.level, row.baseline) and one.level in plain
            if np.isfinite(plain[one.level].low)
        )

    def _medians(self) -> tuple[float, ...]:
        row = self._row
        if not self._is_rank or row.kind != "effect":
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
        numbers, weights = self._numbers[answers], self._question.layout.weights
        if weights is None:
            return float(np.median(numbers))
        return float(np.quantile(numbers, 0.5, method="inverted_cdf", weights=weights[answers]))

    def _detail(self, ends: Sequence[float]) -> str:
        row = self._row
        is_bounded = self._cause is not None and self._cause.readable
        interval = span(*(change(x, self._numeric, signed=False) for x in (row.low, row.high)))
        figures = f"{self._amount(row.estimate)}, {interval}"
        opening = "among the readable answers, " if is_bounded else ""
        opening += "like for like, " if ends and not is_bounded and self._is_adjusted() else ""
        if row.model != POOLED and (self._verdict != "moved" or self._lead().count(" and ")):
            opening += f"for {row.model}, "
        start, end = (self._at(row.factor, one) for one in (row.baseline, row.level))
        steps = f"from {start.partition(' ')[2]} to {end.partition(' ')[2]}"
        subject = self._subject(bool(ends))
        if np.isnan(row.estimate):  # one side has no readable answers, and the bounds remain
            ends_of_interval = f"{change(row.low, self._numeric)} to {self._amount(row.high)}"
            what = "a gap between two changes in" if row.by else "the change in"
            return f"{steps}, {what} {subject} could be from {ends_of_interval}"
        if row.by:
            here, there = (self._at(row.by, one) for one in (row.by_baseline, row.by_level))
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
        row = self._row
        if self._is_rank:
            return "the median" if has_ends and not row.by else "the mean rank"
        if row.outcome == uncodable_outcome(row.code):
            return "the share that could not be coded"
        if (code := self._question.evidence.coded.code).order:
            return f"an option's chance of being {coming_first(code)}"
        return "the mean" if self._numeric else self._labels.outcome(row.outcome)

    def _at(self, factor: str, name: str) -> str:
        """Return a level's words, after the one word that joins them to a figure."""
        if factor == "model" or name == OTHERS:
            return f"{'for' if factor == 'model' else 'with'} {name}"
        if (options := self._question.evidence.coded.options) and factor == options.position.name:
            return f"in position {name}"
        is_number = name.lstrip("-").replace(".", "", 1).isdecimal()
        is_bare = is_number or name in ("true", "false") or factor == self._row.by
        if is_bare and (factor, name) not in self._labels.levels:
            return f"{'at' if factor == 'turn' else 'with'} {self._labels.factor(factor)} {name}"
        return f"with {self._labels.level(factor, name)}"

    def _amount(self, value: float, *, signed: bool = True) -> str:
        unit = "" if self._numeric else " points of rank" if self._is_rank else " points"
        return change(value, self._numeric, signed=signed) + unit

    def _each_model(self, models: Mapping[str, Sequence[Any]]) -> list[Any]:
        """Return each model's row for the comparison that is told, if that moved when pooled."""
        row = self._row
        if self._verdict != "moved" or row.model != POOLED:
            return []
        same = row.outcome, row.kind, row.level, row.baseline
        each = [r for rows in models.values() for r in rows if np.isfinite(r.estimate)]
        return [r for r in each if (r.outcome, r.kind, r.level, r.baseline) == same]

    def _models(self, each: Sequence[Any]) -> str:
        """Return how the models differ, where the pooled effect does not speak for each."""
        row = self._row
        each = sorted(each, key=lambda one: one.estimate / row.estimate)
        if len(each) < 2 or speaks_for(row.estimate, [one.estimate for one in each]):
            return ""
        ends = (f"{change(r.estimate, self._numeric)} for {r.model}" for r in (each[0], each[-1]))
        clear = [one.model for one in each if one.clear and one.estimate * row.estimate > 0]
        only = f", and was clear only for {joined(clear, 3)}" if 0 < len(clear) < len(each) else ""
        return f"By model it ran from {' to '.join(ends)}{only}."

    def _wordings(self) -> str:
        """Return the effect's range over sampled wordings, and in how many it has its sign."""
        row = self._report.with_range(self._row)
        sample = next((f for f in self._question.layout.factors if f.name == row.over), None)
        if sample is None or not is_wording(sample):
            return ""
        name = self._labels.factor(sample.name)
        size = f"{row.out_of:,.0f} {'wordings' if name == 'wording' else f'levels of {name}'}"
        ends = f"from {change(row.lowest, self._numeric)} to {self._amount(row.highest)}"
        whose = "" if row is self._row else ", by the automatic codes"
        if self._verdict == "no_clear_effect" or not row.estimate:
            return f"Over the {size}, it ran {ends}{whose}."
        how = "held in" if self._verdict == "moved" else "had this sign in"
        return f"It {how} {row.same_sign:,.0f} of {size}, and ran {ends}{whose}."

    def _blocks(self) -> str:
        row = self._row
        if not row.across or np.isnan(row.se):
            return ""
        names = joined([self._labels.factor(name) for name in row.across.split(", ")])
        return f"No {names} has both sides, so they are compared across its levels."

    def _limits(self) -> str:
        row, rows = self._row, self._question.rows
        if self._cause:
            looks_clear = row.low * row.high > 0 and self._cause.name.startswith("too few")
            chance = "Among so many comparisons, that could be chance. " if looks_clear else ""
            return chance + self._cause.remark
        margin = self._amount(margin_of(row, self._question.evidence.margins), signed=False)
        remarks = []
        if self._verdict == "no_clear_effect":
            effect = "average effect" if self._is_average() else "effect"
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

    def _checks(self, needed: int) -> str:
        """Return why people's checks do not confirm what the automatic coder found."""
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


def _checks_needed(question: Question, row: Any) -> int:
    """Return how many agreeing checks of a random sample would confirm a comparison."""
    layout, judged = question.layout, question.evidence.coded.judged
    names = [row.factor, row.by, "model" if row.model != POOLED else ""]
    sides = int(np.prod([len(layout.factor(name).present) for name in names if name]))
    error = 1.0
    if row.outcome == row.code and judged.scale.numeric:
        error = float(np.ptp(np.array(judged.values, dtype=float))) / np.sqrt(2)
    error *= np.sqrt(2) if row.by else 1  # an interaction has four sides
    size = len(layout.turns)
    return checks_to_confirm(row.estimate / error, row.se / error, question.alpha, sides, size)


def _clearest(comparisons: Sequence[Any], rows: Sequence[Any]) -> Any:
    """Return the comparison that tells a sentence which moved: one of the code's own, if it can."""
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


def _mean(points: Sequence[Point], name: str, one: str, by_name: str, by_one: str) -> float:
    """Return the mean at a pair of levels. Either may be the others: all but `one`, or `by_one`."""

    def is_at(own: str, wanted: str, but: str) -> bool:
        return own != but if wanted == OTHERS else own == wanted

    own = [p for p in points if is_at(p.level, name, one) and is_at(p.by_level, by_name, by_one)]
    return float(np.mean([point.estimate for point in own])) if own else np.nan


def _own_verdict(rows: Sequence[Any]) -> Verdict:
    if any(row.clear for row in rows):
        return "moved"
    return "no_clear_effect" if all(row.within for row in rows) else "cannot_tell"
