"""The finding on whether each model differs from people: one of three verdicts, and its words.

A model differs if its mean distance, or that of its clearest cell, is more than noise gives. It has
no clear difference only if its whole interval is within the margin, and it also rises and falls
with people from cell to cell. A model that always gives people's average is not like them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct

from panoptes.analysis.cures import rounded_up, unknown_units
from panoptes.analysis.dataset import Dataset
from panoptes.analysis.evidence import ALPHA, Verdict
from panoptes.analysis.findings import Finding
from panoptes.analysis.groups import concatenated
from panoptes.analysis.people.comparison import (
    DISTANCES,
    POINTS,
    CodeComparison,
    ReportEstimates,
    compare,
)
from panoptes.analysis.people.distances import CORRELATION, GAP, WASSERSTEIN
from panoptes.analysis.sentences import as_read_by
from panoptes.analysis.wording import ReportLabels, change, joined, level, number, span
from panoptes.core.errors import InputError, Problem
from panoptes.core.specs import REFERENCE, Primary
from panoptes.core.text import counted
from panoptes.core.vignettes import spelling
from panoptes.dataset.reference import Levels, Published, read_reference

STRONG = 0.7  # a weaker correlation leaves most of people's variation unexplained
PEOPLE = "people"


class PeopleComparison(Struct, frozen=True):
    """The comparison of the models with people on every code. It is empty with no reference."""

    codes: Sequence[CodeComparison] = ()
    findings: Sequence[Finding] = ()  # one for each code and model
    remarks: Sequence[str] = ()  # what was left out, or taken as exact

    @property
    def distances(self) -> pd.DataFrame:
        """Return the table of `distances.csv`."""
        return concatenated((one.distances for one in self.codes), DISTANCES)

    @property
    def points(self) -> pd.DataFrame:
        """Return the table of `comparisons.csv`, with each model's figure beside people's."""
        return concatenated((one.points for one in self.codes), POINTS)


class ReferenceTests:
    """The tests against people that a reference adds to a report: one for each code that it has.

    A reference that cannot be read adds none, and `check` says why.
    """

    def __init__(self, data: Dataset, primaries: Sequence[Primary]) -> None:
        """Read the study's reference, and note which of its codes have a primary test."""
        self._data, spec = data, data.study.spec.analysis
        self._declared = {
            one.outcome.partition("=")[0]: one for one in primaries if spec.is_comparison(one)
        }
        try:
            self._published = read_reference(data.snapshot)
        except InputError:
            self._published = []

    @property
    def counts(self) -> tuple[int, int]:
        """Return how many of these tests are exploratory, and how many primary."""
        primary = sum(one.code in self._declared for one in self._published)
        return len(self._published) - primary, primary

    def answered(
        self, found: ReportEstimates, others: Sequence[Finding], labels: ReportLabels
    ) -> PeopleComparison:
        """Run the tests against people, and return their figures, findings and remarks.

        P-values are corrected for these tests and the report's `others` together.
        """
        data, codes, findings, remarks = self._data, [], list[Finding](), list[str]()
        record, varying = data.answers[0].record, {one.name for one in data.layout.factors}
        levels = {"family": record.family, "turn": record.turn, **record.params}
        constants = {name: spelling(one) for name, one in levels.items() if name not in varying}
        tested = Counter(one.primary for one in others if one.p >= 0)
        models, unit_problem = data.layout.model.levels, data.layout.unit_problem
        for published in self._published:
            primary = self._declared.get(published.code)
            compared = compare(published, found, constants, primary.margin if primary else None)
            remarks += _remarks(published, compared, labels)
            if compared is None:
                if primary:
                    findings.append(_uncompared(published.code, "all", labels, True))
                continue
            codes.append(compared)
            is_primary = primary is not None
            tests = (tested[is_primary] + self.counts[is_primary]) * len(models)
            for model in models:
                if model in set(compared.distances.model):
                    verdict = _ModelVerdict(compared, model, tests, is_primary, labels)
                    findings.append(verdict.finding(unit_problem))
                else:
                    findings.append(_uncompared(published.code, model, labels, is_primary))
        return PeopleComparison(codes, sorted(findings, key=lambda one: not one.primary), remarks)


def _remarks(
    published: Published, compared: CodeComparison | None, labels: ReportLabels
) -> Iterator[str]:
    """Yield a sentence on each part of a code's reference that was left out or taken as exact."""
    code = labels.code(published.code)
    if compared is None:
        yield f"The reference has {code}, and no answer has that code yet."
        return
    if lost := compared.unmatched:
        named = [f"row {one.row} ({describe(one.cell, one.contrast, labels)})" for one in lost[:4]]
        yield (
            f"The study has nothing to set against {len(lost):,} of the reference's "
            f"{counted(len(published.points), 'figure')} for {code}, such as {joined(named)}."
        )
    if compared.distances.exact.eq(True).any():
        yield f"The reference gives no `n` for {code}, so people's figures are taken as exact."


def describe(cell: Levels, contrast: Sequence[str], labels: ReportLabels) -> str:
    """Return a phrase that names a reference entry's levels, and any two that it contrasts."""
    parts = [labels.condition(factor, name) for factor, name in cell]
    if any(contrast):
        factor, name, baseline = contrast
        parts.insert(
            0, f"{labels.condition(factor, name)} against {labels.level(factor, baseline)}"
        )
    return ", ".join(parts) or "all answers"


def amount(compared: CodeComparison, measure: str, value: float, *, unit: bool = False) -> str:
    """Return a distance as text, followed by "points" or "steps" if `unit` is set and one fits."""
    if measure == WASSERSTEIN.name:
        return number(value) + (" steps" if unit else "")
    is_share = measure == "total_variation" or (
        measure == GAP.name and not compared.published.numeric
    )
    if is_share:
        return change(value, False, signed=False) + (" points" if unit else "")
    return change(value, True, signed=False) if measure == GAP.name else number(value)


def _lead(verdict: Verdict, model: str, what: str) -> str:
    """Return the opening clause of a finding on whether a model differs from people."""
    return {
        "moved": f"{model} differed from people {what}",
        "no_clear_effect": f"Putting {model} in people's place had no clear effect {what}",
        "cannot_tell": f"The data cannot tell whether {model} differs from people {what}",
    }[verdict]


def _uncompared(code: str, model: str, labels: ReportLabels, is_primary: bool) -> Finding:
    """Return the "cannot tell" finding of a model that has no answer in the reference's cells."""
    return Finding(
        verdict="cannot_tell",
        code=code,
        factor=REFERENCE,
        model=model,
        source="model",
        outcome=code,
        level=model,
        baseline=PEOPLE,
        estimate=np.nan,
        low=np.nan,
        high=np.nan,
        p=np.nan,
        primary=is_primary,
        cause="nothing to compare",
        lead=_lead(
            "cannot_tell", "a model" if model == "all" else model, f"on {labels.code(code)}"
        ),
        remark="It has no coded answer in any of the reference's cells. Check its levels.",
    )


def _first(table: pd.DataFrame) -> Any:
    """Return a table's first row as a named tuple, or None if it is empty."""
    return next(table.itertuples(), None)


class _ModelVerdict:
    """Judges whether one model differs from people on one code, and words the finding.

    `tests` is how many tests share the error rate.
    """

    def __init__(
        self,
        compared: CodeComparison,
        model: str,
        tests: int,
        is_primary: bool,
        labels: ReportLabels,
    ) -> None:
        """Pick out the model's distances, and adjust their p-values for the number of `tests`."""
        self._compared, self._model, self._labels = compared, model, labels
        self._is_primary, self._published = is_primary, compared.published
        own = compared.distances[compared.distances.model == model]
        self._points = compared.points[compared.points.model == model]
        self._rows = own[own.measure == compared.measure]
        self._row = _first(self._rows[self._rows.factor == ""])
        correlations = own[(own.measure == CORRELATION) & (own.factor == "")]
        self._correlation = _first(correlations)
        # Doubling makes up for picking the better of two tests, or else matches the interval.
        self._p_mean = np.nan if not self._row.low > 0 else 2 * self._row.p * tests
        least = np.fmin(self._row.p, self._row.p_cell if self._row.cells > 1 else np.nan)
        self._p = np.nan if compared.coded.survivors else float(np.minimum(2 * least * tests, 1))
        self._is_local = self._row.cells > 1 and 2 * self._row.p_cell * tests < ALPHA

    def finding(self, unit_problem: Problem | None) -> Finding:
        """Return the finding. With a `unit_problem`, its verdict is always "cannot tell"."""
        row, compared = self._row, self._compared
        differs = self._p < ALPHA and (self._p_mean < ALPHA or self._is_local)
        cause, cure = ("", "") if differs else self._obstacle()
        if unit_problem:
            differs, (cause, cure) = False, unknown_units(unit_problem)
        verdict: Verdict = "cannot_tell" if cause else "no_clear_effect"
        if differs:
            verdict = "moved"
        code = self._labels.code(self._published.code)
        what = f"as to what moves {code}" if self._published.is_effects else f"on {code}"
        if differs and not self._p_mean < ALPHA:
            what += f" for {describe(row.clearest.cell, row.clearest.contrast, self._labels)}"
        if verdict == "no_clear_effect":
            cure = f"Any mean distance is under {self._amount(compared.margin, unit=True)}."
        farthest = self._clearest_gap_sentence() if differs else ""
        remarks = (
            self._replication_sentence(),
            self._correlation_sentence(),
            farthest,
            self._range_sentence(),
            cure,
        )
        return Finding(
            verdict=verdict,
            code=self._published.code,
            factor=REFERENCE,
            model=self._model,
            source=compared.source,
            outcome=self._published.code,
            level=self._model,
            baseline=PEOPLE,
            estimate=row.estimate,
            low=row.low,
            high=row.high,
            p=self._p,
            primary=self._is_primary,
            numeric=self._published.numeric,
            cause=cause,
            lead=_lead(verdict, self._model, what) + as_read_by(compared.coded, compared.source),
            detail=self._detail(),
            remark=" ".join(filter(None, remarks)),
        )

    def _amount(self, value: float, *, unit: bool = False) -> str:
        """Return a distance as text, in the units of the measure that the finding is about."""
        return amount(self._compared, self._compared.measure, value, unit=unit)

    def _detail(self) -> str:
        """Return the clause with the distance, its interval, and what sampling alone gives."""
        row = self._row
        name = {"total_variation": "total variation", "wasserstein": "Wasserstein distance"}
        measure = name.get(row.measure, "gap")
        if row.cells > 1:
            noun = "figure" if row.measure == GAP.name else "cell"
            if self._published.is_effects:
                noun = "effect"
            measure = f"mean {measure} over {counted(int(row.cells), noun)}"
        interval = span(self._amount(row.low), self._amount(row.high))
        floor = f", where sampling alone gives {self._amount(row.floor)}" if row.floor >= 0 else ""
        return f"the {measure} was {self._amount(row.estimate, unit=True)} ({interval}){floor}"

    def _obstacle(self) -> tuple[str, str]:
        """Return a short cause and a remark on what prevents "no clear difference", or ("", "")."""
        row, margin, correlation = self._row, self._compared.margin, self._correlation
        if self._compared.coded.survivors:
            return "only some got there", "Only some conversations have this code. Ask it of all."
        if row.lacking > 0:
            figures = counted(int(row.lacking), "figure")
            return "unknown answers", f"For {figures} no answer has a known code. Code those."
        if np.isnan(row.high):
            remark = "A figure has no interval. Give the code a `min` and a `max`, or ask it again."
            return "no interval", remark
        if row.high >= margin and row.unknown > (row.high - row.estimate) / 4:
            remark = "The answers with no known code could change that. Have people code them."
            return "unknown answers", remark
        if row.high >= margin:
            chance = "Among so many comparisons, that could be chance. " if row.low > 0 else ""
            return "too few answers", chance + self._growth_sentence()
        if self._points.sign.eq("opposite").any():
            return "an effect reversed", "The mean gap is small, but it hides a reversed effect."
        if correlation and not correlation.estimate >= STRONG:
            remark = (
                "The distance is small, but nothing shows that it rises and falls with people. "
                "Ask more often, or add cells in which people differ more."
            )
            return "weak correlation", remark
        return "", ""

    def _growth_sentence(self) -> str:
        """Return the sentences on how much more data would settle it, and on whose side.

        One side is enough if the other's error uses under half of the variance that is allowed.
        """
        growth = max((self._row.high / self._compared.margin) ** 2, 1.5)
        theirs, units = self._row.peoples_share, self._compared.units
        lacking = f"There are too few {units}, and too few people in the reference."
        if theirs < 0.5 / growth:
            lacking, growth = f"There are too few {units}.", (1 - theirs) / (1 / growth - theirs)
        elif (ours := 1 - theirs) < 0.5 / growth:
            lacking, growth = "The reference has too few people.", theirs / (1 / growth - ours)
        return f"{lacking} About {rounded_up(10 * growth) / 10:g} times as many should do."

    def _replication_sentence(self) -> str:
        """Return the sentences on how many of people's effects replicated in sign and in size."""
        if not self._published.is_effects:
            return ""
        signs, sizes = Counter(self._points.sign), Counter(self._points["size"])
        clear = len(self._points) - signs[""]
        words = {"same": "replicated in sign", "opposite": "reversed", "unclear": "stayed unclear"}
        by_sign = [f"{signs[k]:,} {said}" for k, said in words.items() if signs[k] or k == "same"]
        kinds = ("similar", "larger", "smaller", "unclear")
        by_size = [
            f"{size:,} {'was' if size == 1 else 'were'} {kind}"
            for kind in kinds
            if (size := sizes[kind])
        ]
        said = f"Of people's {counted(clear, 'clear effect')}, {joined(by_sign)}." if clear else ""
        return f"{said} In size, {joined(by_size)}.".strip() if by_size else said

    def _correlation_sentence(self) -> str:
        """Return the sentence on how the model's figures correlate with people's, if they can."""
        if not (row := self._correlation):
            return ""
        noun = "means" if self._published.numeric else "rates"
        if self._published.is_effects:
            noun = "effects"
        if np.isnan(row.estimate):
            return f"Its {noun} were all the same, and people's were not."
        interval = span(number(row.low), number(row.high))
        return f"Its {noun} correlated with people's at {number(row.estimate)} ({interval})."

    def _clearest_gap_sentence(self) -> str:
        """Return the sentence on the figure that lies most surely far from people's, if any."""
        points, labels, numeric = self._points, self._labels, self._published.numeric
        least = np.nan_to_num(np.fmax(points.gap_low, -points.gap_high), nan=-np.inf)
        if least.max() <= 0:
            has_spread = self._published.shares and numeric
            return "The means were alike, and the spread was not." if has_spread else ""
        row = _first(points[least == least.max()])
        show = change if self._published.is_effects else level
        ours, theirs = show(row.estimate, numeric), show(row.people, numeric)
        what = "the mean" if numeric else labels.outcome(row.outcome)
        if self._published.is_effects:
            what, ours = "the effect", ours + ("" if numeric else " points")
        where = describe(row.levels, (row.factor, row.level, row.baseline), labels)
        opening = f"The clearest gap was for {where}: " if len(points) > 1 else "For the model, "
        return f"{opening}{what} was {ours}, and {theirs} among people."

    def _range_sentence(self) -> str:
        """Return the sentence on the factor whose levels differ most in distance, if any do."""
        rows = self._rows[(self._rows.level != "") & (self._rows.cells > 1)]
        ranges = []
        for factor, own in rows.groupby("factor", sort=False):
            ends = own.loc[[own.estimate.idxmin(), own.estimate.idxmax()]]
            if ends.high.iloc[0] < ends.low.iloc[1]:
                ranges.append((np.ptp(ends.estimate), str(factor), ends))
        if not ranges:
            return ""
        _, factor, ends = max(ranges, key=lambda one: one[0])
        each = (
            f"{self._amount(estimate)} for {self._labels.level(factor, name)}"
            for estimate, name in zip(ends.estimate, ends.level, strict=True)
        )
        return f"By {self._labels.factor(factor)} the distance ran from {' to '.join(each)}."
