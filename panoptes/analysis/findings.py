"""A report's records: the finding on each question that it asks, and what it merely describes."""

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
from panoptes.analysis.frame import Frame
from panoptes.analysis.layout import POOLED, FactorColumn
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


class Point(Struct, frozen=True):
    """A rate, or a mean, at one level. It is a row of `means.csv` or else of `rates.csv`."""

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
    points: tuple[Point, ...] = ()  # for a chart
    # The two figures that the sentence compares, the baseline's first: two rates, two medians if
    # `outcome` is the ranks, or for an interaction two effects.
    ends: tuple[float, ...] = ()
    model_effects: tuple[Point, ...] = ()  # of a pooled finding that moved, by each model's name
    by_model: Mapping[str, Verdict] = {}  # each model's own verdict on `factor`
    checks: int = 0  # if it moved by the automatic codes: how many agreeing checks would confirm it
    cause: str = ""  # in a few words, why the data cannot tell
    lead: str = ""  # the claim, with no stop after it
    detail: str = ""  # its figures
    remark: str = ""  # further sentences: what limits the claim, and the cure

    @property
    def is_main(self) -> bool:
        """Whether it is about one factor, over all the models."""
        return not self.by and self.model == POOLED

    @property
    def moved_each_model(self) -> bool:
        """Whether it is a pooled effect that speaks for every model."""
        effects = [effect.estimate for effect in self.model_effects]
        return bool(effects) and speaks_for(self.estimate, effects)

    @property
    def text(self) -> str:
        """The whole finding, in plain sentences."""
        claim = f"{self.lead}: {self.detail}." if self.detail else f"{self.lead}."
        return f"{claim} {self.remark}".rstrip()


COLUMNS = (
    *("verdict", "code", "factor", "by", "model", "source", "outcome", "level", "baseline"),
    *("by_level", "by_baseline", "estimate", "low", "high", "p", "primary", "cause", "text"),
)


def findings_table(findings: Sequence[Finding]) -> pd.DataFrame:
    """Return the table of `findings.csv`."""
    rows = [[getattr(finding, name) for name in COLUMNS] for finding in findings]
    return pd.DataFrame(rows, columns=list(COLUMNS))


def worth_telling(findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings that a reader is told in sentences. The others are in the tables.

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
        return f"{self.lead}: {self.detail}."


def describe(
    frame: Frame, rates: pd.DataFrame, findings: Sequence[Finding], labels: ReportLabels
) -> Iterator[Description]:
    """Yield the rate of each code that has no finding, and the range over each long list."""
    pooled = rates[(rates.model == POOLED) & rates.estimate.notna()]
    for coded in frame.codes:
        name = coded.code.name
        own = pooled[(pooled.code == name) & (pooled.outcome != rank_outcome(name))]
        whole = own[own.leading & (own.factor == "")]
        if len(whole) and not any(finding.code == name for finding in findings):
            is_mean = whole.outcome == name
            top = whole.iloc[int(whole.estimate.round(9).mask(is_mean, np.inf).to_numpy().argmax())]
            numeric = top.outcome == name
            what = "the mean" if numeric else labels.outcome(top.outcome)
            interval = span(level(top.low, numeric), level(top.high, numeric))
            detail = f"{what} was {level(top.estimate, numeric)} ({interval})"
            if unknown := len(coded.rows) - top.n if top.source != "human" else 0:
                detail += f", where the interval allows for {counted(unknown, 'unknown answer')}"
            raw = ", by the automatic codes" if top.source == "model" else ""
            yield Description(labels.heading(labels.code(name)) + raw, detail)
    lists = (f for f in frame.layout.factors if not f.is_shown_by_level and not f.shuffled)
    for factor in (f for f in lists if not any(one.factor == f.name for one in findings)):
        # People check too few answers to correct each level.
        own = pooled[(pooled.factor == factor.name) & (pooled.source != "corrected")]
        own = own[~own.outcome.str.contains("(", regex=False)]
        if len(own):
            own = own[(own.code == own.code.iloc[0]) & (own.source == own.source.iloc[0])]
            spreads = own.groupby("outcome", sort=False).estimate.var(ddof=0).round(12)
            outcome, code = str(spreads.idxmax()), own.code.iloc[0]
            values, numeric = own.estimate[own.outcome == outcome], outcome == code
            low, middle, high = (level(q, numeric) for q in values.quantile([0, 0.5, 1]))
            what = f"the mean of {labels.code(code)}" if numeric else labels.outcome(outcome)
            raw = ", by the automatic codes" if own.source.iloc[0] == "model" else ""
            yield Description(
                f"Over the {len(values):,} levels of {labels.factor(factor.name)}{raw}",
                f"{what} ran from {low} to {high}, with a median of {middle}",
            )


_CAUSES = {
    NEVER_LOST: "never lost to another",
    NEVER_WON: "never won against another",
    SEPARATED: "only won or only lost against the rest",
    UNCONNECTED: "cannot be compared with another",
}


def with_position_label(labels: ReportLabels, choices: Mapping[str, Choices]) -> ReportLabels:
    """Return the labels with words for position, which is no name of the study's own."""
    own = {one.shown.position.name: "position" for one in choices.values()}
    own |= {name: "the option's position" for name in own if name != "position"}
    return replace(labels, factors={**own, **labels.factors})


def describe_choices(choices: Mapping[str, Choices], labels: ReportLabels) -> Iterator[Description]:
    """Yield the ends of each list, each group's first places, and the levels with no worth."""
    for one in choices.values():
        yield from _descriptions(one.code, one, labels)


def _descriptions(code: Code, choices: Choices, labels: ReportLabels) -> Iterator[Description]:
    pooled = choices.worths[choices.worths.model == POOLED]
    for factor in choices.shown.drawn:
        own = pooled[pooled.factor == factor.name]
        own = own.assign(name=[labels.level(factor.name, level) for level in own.level])
        about = f"{labels.factor(factor.name)}, in {labels.code(code.name)}"
        is_list = not factor.is_shown_by_level or len(choices.shown.drawn) == 1
        if is_list and own.worth.notna().any():
            yield Description(f"The worths of {about}", _range(own))
        if _is_audited(code, factor) and own.ratio_to_best.notna().any():
            yield Description(f"First places by {about}", _first_places(code, own))
        lacking = [
            f"{joined(list(names), 8)} {cause}"
            for note, cause in _CAUSES.items()
            if len(names := own.name[own.note == note])
        ]
        if lacking:
            yield Description(f"Levels of {about}, that have no finite worth", "; ".join(lacking))


def _is_audited(code: Code, factor: FactorColumn) -> bool:
    return factor.is_shown_by_level and (code.ranking or factor.within is not None)


def _range(own: pd.DataFrame) -> str:
    ranked = own.dropna(subset="worth").sort_values("worth", kind="stable")
    low, high = (
        f"{number(row.worth)} for {row['name']} ({span(number(row.low), number(row.high))})"
        for row in (ranked.iloc[0], ranked.iloc[-1])
    )
    remarks = (one for one in ranked.note.iloc[0].split("; ") if one.startswith(WITHOUT_POSITION))
    return ", ".join([f"in log-odds, they ran from {low} to {high}", *remarks])


def _first_places(code: Code, own: pd.DataFrame) -> str:
    ranked = own.sort_values("first_share", kind="stable")
    worst, best = ranked.iloc[0], ranked.iloc[-1]
    return (
        f"an option was {coming_first(code)} {percent(best.first_share)} of the time with "
        f"{best['name']} and {percent(worst.first_share)} with {worst['name']}, where chance is "
        f"{percent(worst.chance)}. That is a ratio to the best of {number(worst.ratio_to_best)}"
    )
