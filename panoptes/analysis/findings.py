"""What a report says: a finding on each question it tests, and sentences that only describe."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from panoptes.analysis.choices.picks import Choices
from panoptes.analysis.choices.worths import (
    NEVER_LOST,
    NEVER_WON,
    SEPARATED,
    UNCONNECTED,
    WITHOUT_POSITION,
)
from panoptes.analysis.correction import rank_outcome
from panoptes.analysis.dataset import Source
from panoptes.analysis.evidence import Verdict
from panoptes.analysis.frame import Coded, Frame
from panoptes.analysis.layout import POOLED
from panoptes.analysis.wording import (
    ReportLabels,
    coming_first,
    joined,
    level,
    number,
    percent,
    span,
)
from panoptes.core.codebook import Code
from panoptes.core.text import counted

BY_AUTOMATIC_CODES = ", by the automatic codes"
# The fields that a finding takes from its row of the estimates.
COMPARISON = (
    *("code", "factor", "by", "model", "source", "outcome", "level", "baseline"),
    *("by_level", "by_baseline", "estimate", "low", "high"),
)
COLUMNS = ("verdict", *COMPARISON, "p", "primary", "cause", "text")
_WHY_NO_WORTH = {
    NEVER_LOST: "never lost to another",
    NEVER_WON: "never won against another",
    SEPARATED: "only won or only lost against the rest",
    UNCONNECTED: "cannot be compared with another",
}


class LevelEstimate(Struct, frozen=True):
    """A rate or a mean at one level of a factor, with its interval."""

    level: str
    by_level: str  # of the second factor, in an interaction
    estimate: float
    low: float
    high: float


class Finding(Struct, frozen=True, kw_only=True):
    """The verdict on whether `factor` moved `code`, with the one comparison that tells it.

    `factor` is "model" for whether the models differ. With a `by`, the question is whether the
    effect of `factor` depends on that. With a `model` other than "all", it is whether `factor`
    moved some model, and that is the one whose figures are given.
    """

    verdict: Verdict
    code: str
    factor: str
    by: str = ""
    model: str = POOLED
    source: Source
    outcome: str
    level: str
    baseline: str
    by_level: str = ""
    by_baseline: str = ""
    estimate: float
    low: float
    high: float
    p: float  # adjusted for every sentence that the report could have printed
    primary: bool = False
    numeric: bool = False  # the figures are in the code's own units, and not shares
    points: tuple[LevelEstimate, ...] = ()  # for a chart
    # The two figures that the sentence compares, the baseline's first: two rates, two medians if
    # `outcome` is the ranks, or for an interaction two effects.
    ends: tuple[float, ...] = ()
    model_effects: tuple[
        LevelEstimate, ...
    ] = ()  # of a pooled finding that moved, by each model's name
    by_model: Mapping[str, Verdict] = {}  # each model's own verdict on `factor`
    checks: int = 0  # if it moved by the automatic codes: how many agreeing checks would confirm it
    cause: str = ""  # in a few words, why the data cannot tell
    lead: str = ""  # the claim, with no stop after it
    detail: str = ""  # its figures
    remark: str = ""  # further sentences: what limits the claim, and the cure

    @property
    def is_main(self) -> bool:
        """Whether the finding is about one factor alone, pooled over the models."""
        return not self.by and self.model == POOLED

    @property
    def moved_each_model(self) -> bool:
        """Whether each model's own effect is at least half of this pooled one."""
        effects = [effect.estimate for effect in self.model_effects]
        return bool(effects) and speaks_for(self.estimate, effects)

    @property
    def text(self) -> str:
        """The whole finding as sentences: its claim, its figures and its remarks."""
        claim = f"{self.lead}: {self.detail}." if self.detail else f"{self.lead}."
        return f"{claim} {self.remark}".rstrip()


def findings_table(findings: Sequence[Finding]) -> pd.DataFrame:
    """Return the table of `findings.csv`."""
    rows = [[getattr(finding, name) for name in COLUMNS] for finding in findings]
    return pd.DataFrame(rows, columns=list(COLUMNS))


def worth_telling(findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings that the report states in sentences. The others are only in tables.

    Those are the primary ones, each factor's pooled verdict, and anything else that moved.
    """
    pooled = {(f.code, f.factor) for f in findings if f.verdict == "moved" and f.is_main}
    return [
        one
        for one in findings
        if one.primary
        or one.is_main
        or (one.verdict == "moved" and (one.by or (one.code, one.factor) not in pooled))
    ]


def speaks_for(pooled: float, effects: Sequence[float]) -> bool:
    """Return whether each model's effect is at least half of the pooled one."""
    return all(effect / pooled >= 0.5 for effect in effects)


class Description(Struct, frozen=True):
    """A sentence that states rates, and tests nothing."""

    lead: str
    detail: str

    @property
    def text(self) -> str:
        """The whole sentence."""
        return f"{self.lead}: {self.detail}."


def describe(
    frame: Frame, rates: pd.DataFrame, findings: Sequence[Finding], labels: ReportLabels
) -> Iterator[Description]:
    """Yield sentences on what was not tested: codes with no finding, and factors of many levels."""
    pooled = rates[(rates.model == POOLED) & rates.estimate.notna()]
    for coded in frame.codes:
        name = coded.code.name
        own = pooled[(pooled.code == name) & (pooled.outcome != rank_outcome(name))]
        overall = own[own.leading & (own.factor == "")]
        if len(overall) and not any(finding.code == name for finding in findings):
            yield _describe_code(coded, overall, labels)
    # People check too few answers to correct each level.
    plain = pooled[(pooled.source != "corrected") & ~pooled.outcome.str.contains("(", regex=False)]
    tested = {finding.factor for finding in findings}
    for factor in frame.layout.factors:
        if factor.is_shown_by_level or factor.shuffled or factor.name in tested:
            continue
        if len(own := plain[plain.factor == factor.name]):
            yield _describe_long_list(factor.name, own, labels)


def _describe_code(coded: Coded, rates: pd.DataFrame, labels: ReportLabels) -> Description:
    """Return a sentence on a code's overall mean or, if it has none, its most frequent value."""
    name = coded.code.name
    sizes = rates.estimate.round(9).mask(rates.outcome == name, np.inf)
    top = rates.iloc[int(sizes.to_numpy().argmax())]
    numeric = top.outcome == name
    what = "the mean" if numeric else labels.outcome(top.outcome)
    interval = span(level(top.low, numeric), level(top.high, numeric))
    detail = f"{what} was {level(top.estimate, numeric)} ({interval})"
    if top.source != "human" and (unknown := len(coded.rows) - top.n):
        detail += f", where the interval allows for {counted(unknown, 'unknown answer')}"
    whose = BY_AUTOMATIC_CODES if top.source == "model" else ""
    return Description(labels.heading(labels.code(name)) + whose, detail)


def _describe_long_list(factor: str, rates: pd.DataFrame, labels: ReportLabels) -> Description:
    """Return a sentence on how far one rate ranges over the many levels of a factor.

    The rate is that of the first code's outcome that varies most.
    """
    code, source = rates.code.iloc[0], rates.source.iloc[0]
    own = rates[(rates.code == code) & (rates.source == source)]
    outcome = str(own.groupby("outcome", sort=False).estimate.var(ddof=0).round(12).idxmax())
    values, numeric = own.estimate[own.outcome == outcome], outcome == code
    low, middle, high = (level(q, numeric) for q in values.quantile([0, 0.5, 1]))
    what = f"the mean of {labels.code(code)}" if numeric else labels.outcome(outcome)
    whose = BY_AUTOMATIC_CODES if source == "model" else ""
    return Description(
        f"Over the {len(values):,} levels of {labels.factor(factor)}{whose}",
        f"{what} ran from {low} to {high}, with a median of {middle}",
    )


def with_position_label(labels: ReportLabels, choices: Mapping[str, Choices]) -> ReportLabels:
    """Return `labels` with a label added for the factor of an option's position."""
    own = {one.shown.position.name: "position" for one in choices.values()}
    own |= {name: "the option's position" for name in own if name != "position"}
    return replace(labels, factors={**own, **labels.factors})


def describe_choices(choices: Mapping[str, Choices], labels: ReportLabels) -> Iterator[Description]:
    """Yield the sentences that describe the worths of each choice or ranking code."""
    for one in choices.values():
        yield from _describe_choice(one, labels)


def _describe_choice(choices: Choices, labels: ReportLabels) -> Iterator[Description]:
    """Yield sentences on one choice's range of worths, first places and missing worths."""
    code, pooled = choices.code, choices.worths[choices.worths.model == POOLED]
    for factor in choices.shown.drawn:
        own = pooled[pooled.factor == factor.name]
        own = own.assign(name=[labels.level(factor.name, level) for level in own.level])
        about = f"{labels.factor(factor.name)}, in {labels.code(code.name)}"
        is_list = not factor.is_shown_by_level or len(choices.shown.drawn) == 1
        if is_list and own.worth.notna().any():
            yield Description(f"The worths of {about}", _worth_range(own))
        is_group = factor.is_shown_by_level and (code.ranking or factor.within is not None)
        if is_group and own.ratio_to_best.notna().any():
            yield Description(f"First places by {about}", _first_place_rates(code, own))
        lacking = [
            f"{joined(list(names), 8)} {cause}"
            for note, cause in _WHY_NO_WORTH.items()
            if len(names := own.name[own.note == note])
        ]
        if lacking:
            yield Description(f"Levels of {about}, that have no finite worth", "; ".join(lacking))


def _worth_range(own: pd.DataFrame) -> str:
    """Return a clause that names the levels with the lowest and the highest worth."""
    ranked = own.dropna(subset="worth").sort_values("worth", kind="stable")
    low, high = (
        f"{number(row.worth)} for {row['name']} ({span(number(row.low), number(row.high))})"
        for row in (ranked.iloc[0], ranked.iloc[-1])
    )
    remarks = (one for one in ranked.note.iloc[0].split("; ") if one.startswith(WITHOUT_POSITION))
    return ", ".join([f"in log-odds, they ran from {low} to {high}", *remarks])


def _first_place_rates(code: Code, own: pd.DataFrame) -> str:
    """Return a clause on how often the best level and the worst one came first."""
    ranked = own.sort_values("first_share", kind="stable")
    worst, best = ranked.iloc[0], ranked.iloc[-1]
    return (
        f"an option was {coming_first(code)} {percent(best.first_share)} of the time with "
        f"{best['name']} and {percent(worst.first_share)} with {worst['name']}, where chance is "
        f"{percent(worst.chance)}. That is a ratio to the best of {number(worst.ratio_to_best)}"
    )
