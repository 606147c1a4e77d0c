"""Every figure that the report states, computed from a dataset."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from panoptes.analysis.agreement import agreement_rows, confusion_rows, ratings_to_compare
from panoptes.analysis.cells import CellMeans, summarise_by_cell
from panoptes.analysis.choices.picks import Choices, estimate_choices
from panoptes.analysis.correction import (
    MARGIN,
    Scores,
    measures,
    position_measure,
    provenance,
    scores_of,
)
from panoptes.analysis.dataset import (
    Dataset,
    Judgements,
    Source,
    primary_problems,
    uncodable_outcome,
)
from panoptes.analysis.diagnostics import (
    Blindness,
    blindness,
    consistency_by_vignette,
    missing_counts,
    sensitivity,
)
from panoptes.analysis.effects import Kind, estimate_effects, interaction_pairs
from panoptes.analysis.evidence import Evidence, judge
from panoptes.analysis.findings import (
    Description,
    Finding,
    describe,
    describe_choices,
    with_position_label,
    worth_telling,
)
from panoptes.analysis.frame import Frame
from panoptes.analysis.groups import combine
from panoptes.analysis.layout import FactorColumn, Layout
from panoptes.analysis.people.comparison import ReportEstimates
from panoptes.analysis.people.verdicts import PeopleComparison, ReferenceTests
from panoptes.analysis.rates import rates
from panoptes.analysis.scale_scores import outcome_frame, with_fixed_items
from panoptes.analysis.scale_tables import scales_table, with_item_rates, with_score_labels
from panoptes.analysis.sentences import find
from panoptes.analysis.tidy import Cost, costs
from panoptes.analysis.wording import ReportLabels, load_labels
from panoptes.coding.rendering import masker
from panoptes.core.answers import read_answer
from panoptes.core.codebook import Code, Codebook
from panoptes.core.specs import Primary


class Estimation(Struct, frozen=True, kw_only=True):
    """The rates, effects and verdicts of a frame."""

    frame: Frame
    evidence: dict[str, Evidence]  # by code
    sources: dict[str, list[Source]]  # by outcome, the one that its rates are told by first
    rates: pd.DataFrame
    estimates: pd.DataFrame  # effects, trends, interactions, means and tests, by `kind`
    choices: dict[str, Choices]  # by each code that chooses among an order's options

    @property
    def layout(self) -> Layout:
        """Return the frame's layout with the options' factors too, for names and levels."""
        return _with_attributes(self.frame.layout, self.choices)

    def leading(self, *kinds: Kind) -> pd.DataFrame:
        """Return the estimates of these `kinds`, from the source of codes that findings quote."""
        table = self.estimates
        return table[table.leading & table.kind.isin(kinds)]

    def findings_for(self, primaries: Sequence[Primary], labels: ReportLabels) -> list[Finding]:
        """Return a finding for each sentence that was tested, worded with `labels`."""
        return find(self.frame, self.evidence, self.estimates, self.rates, primaries, labels)


class Results(Estimation, frozen=True, kw_only=True):
    """Everything that a report states about a study."""

    data: Dataset
    labels: ReportLabels
    findings: list[Finding]  # one for every sentence that was tested, in the order to print
    descriptions: list[Description]
    agreement: pd.DataFrame
    confusion: pd.DataFrame
    consistency: pd.DataFrame
    sensitivity: pd.DataFrame
    scales: pd.DataFrame
    missing: pd.DataFrame
    blindness: Blindness | None
    costs: list[Cost]
    people: PeopleComparison

    @property
    def told(self) -> list[Finding]:
        """Return the findings that the report prints."""
        return worth_telling(self.findings)

    @property
    def measured(self) -> list[Judgements]:
        """Return the codes that findings are about: with a questionnaire, its scores."""
        return [one.judged for one in self.frame.codes] if self.frame.items else self.data.measured

    @property
    def coded(self) -> list[Judgements]:
        """Return the measured codes that have rates, except those that choose among options."""
        return [
            judged for judged in self.measured if self.sources_of(judged) and not judged.code.order
        ]

    def sources_of(self, judged: Judgements) -> list[Source]:
        """Return the sources of a code's rates, such as people or a model, main one first."""
        fallback = self.sources.get(uncodable_outcome(judged.code.name), [])
        return self.sources.get(judged.scale.outcomes[0], fallback)

    def code(self, name: str) -> Code:
        """Return the measured code of this name."""
        return next(judged.code for judged in self.measured if judged.code.name == name)

    def is_numeric(self, outcome: str) -> bool:
        """Return whether an outcome is a rating or a number, and not a share."""
        return any(j.scale.numeric and outcome in j.scale.outcomes for j in self.measured)


def analyse(data: Dataset) -> Results:
    """Return every figure and finding of a study's report."""
    questionnaire = data.snapshot.questionnaire
    data = replace(data, layout=with_fixed_items(data.layout, questionnaire.describing))
    faults = primary_problems(data.snapshot, data.layout)
    primaries = [one for one in data.study.spec.analysis.primary if one not in faults]
    questions = ReferenceTests(data, primaries)
    primaries = [one for one in primaries if one in data.study.spec.analysis.primary_effects]
    found = estimation(outcome_frame(data), primaries, others=questions.counts)
    compared = ratings_to_compare(data.measured)
    labels = with_score_labels(load_labels(data.design), found.frame, questionnaire.spec)
    labels = with_position_label(labels, found.choices)
    findings = found.findings_for(primaries, labels)
    own = ReportEstimates(
        found.frame, found.choices, found.estimates, lambda f: estimation(f).estimates
    )
    found = replace(found, rates=with_item_rates(found.rates, found.frame, questionnaire.spec))
    return Results(
        **{name: getattr(found, name) for name in Estimation.__struct_fields__},
        data=data,
        labels=labels,
        findings=findings,
        descriptions=[
            *describe(found.frame, found.rates, findings, labels),
            *describe_choices(found.choices, labels),
        ],
        agreement=agreement_rows(compared),
        confusion=confusion_rows(compared),
        consistency=consistency_by_vignette(data),
        sensitivity=_sensitivity(data, found.frame.by_item),
        scales=scales_table(found.frame),
        missing=missing_counts(data),
        blindness=_blindness(data),
        costs=costs(data),
        people=questions.answered(own, findings, labels),
    )


def estimation(
    frame: Frame,
    primaries: Sequence[Primary] = (),
    *,
    apart: bool = False,
    others: tuple[int, int] = (0, 0),
) -> Estimation:
    """Return every rate and estimate of a frame, with the verdicts.

    `primaries` are the tests that the study declared. `apart` and `others` are as in `judge`.
    """
    layout, evidence = frame.layout, {}
    all_scores: list[Scores] = []
    positions: list[tuple[str, CellMeans]] = []
    choices: dict[str, Choices] = {}
    for coded in frame.codes:
        whose, own = provenance(coded), list(measures(coded))
        all_scores += (one for measure in own for one in scores_of(layout, coded, measure, whose))
        if coded.positions:
            own.append(position_measure(coded))
            order, chosen = coded.positions.order, list(scores_of(layout, coded, own[-1], whose))
            positions += (
                (order, cells) for cells in summarise_by_cell(_by_shuffle(layout, order), chosen)
            )
        margins = {name: one.margin(coded) for one in own for name in one.scale.outcomes}
        name, answers = coded.code.name, layout.take(coded.rows)
        if coded.options:
            choices[name] = estimate_choices(answers, coded, whose, [p.factors for p in primaries])
            answers, margins[name] = choices[name].answers, MARGIN
        evidence[name] = Evidence(coded, whose, margins, answers)

    wanted = [one.factors for one in primaries if set(one.factors) <= layout.varying]
    summaries = list(summarise_by_cell(layout, all_scores))
    table = estimate_effects(summaries, interaction_pairs(layout, wanted), positions)
    table = _joined(table, *(one.estimates for one in choices.values()))
    table = judge(
        table, _with_attributes(layout, choices), evidence, primaries, apart=apart, others=others
    )

    leads = {code: one.provenance.sources[0] for code, one in evidence.items()}
    means = table[table.leading & (table.kind == "mean")]
    leads |= dict(zip(means.code, means.source, strict=True))
    sources: dict[str, list[Source]] = {}
    all_scores += (scores for one in choices.values() for scores in one.scores)
    for scores in sorted(all_scores, key=lambda one: one.source != leads[one.scale.code]):
        for outcome in scores.scale.outcomes:
            sources.setdefault(outcome, []).append(scores.source)
    shares = _joined(rates(summaries), *(one.rates for one in choices.values()))
    shares = shares.assign(note="", leading=shares.source == shares.code.map(leads).astype(object))
    return Estimation(
        frame=frame,
        evidence=evidence,
        sources=sources,
        rates=shares,
        estimates=table,
        choices=choices,
    )


def _joined(first: pd.DataFrame, *others: pd.DataFrame) -> pd.DataFrame:
    """Return some tables one below the other."""
    return pd.concat([first, *others], ignore_index=True) if others else first


def _with_attributes(layout: Layout, choices: Mapping[str, Choices]) -> Layout:
    """Return `layout` with the factors of the options in `choices` before its own."""
    own = {factor.name: factor for one in choices.values() for factor in one.shown.own}
    return replace(layout, factors=(*own.values(), *layout.factors))


def _by_shuffle(layout: Layout, order: str) -> Layout:
    """Return the layout for testing position bias, clustered by table row and level of `order`.

    A layout that already has clusters or sampled factors is unchanged.
    """
    if layout.samples or layout.cluster:
        return layout
    shuffles = combine([f.codes for f in layout.factors if f.kind == "table" or f.name == order])
    return replace(layout, cluster=FactorColumn(order, (), shuffles))


def _sensitivity(data: Dataset, frame: Frame) -> pd.DataFrame:
    """Return the table of `sensitivity.csv`.

    Where a prompt holds several items, answers are compared by item, and not by place.
    """
    plain = [judged for judged in data.measured if not judged.code.item]
    table = sensitivity(data.layout, plain, frame.options)
    names = {judged.code.item.code for judged in data.measured if judged.code.item}
    merged = (coded for coded in frame.codes if coded.code.name in names)
    others = [sensitivity(frame.layout.take(one.rows), [one.judged]) for one in merged]
    return _joined(*([part for part in (table, *others) if len(part)] or [table]))


def _blindness(data: Dataset) -> Blindness | None:
    """Return how well the model can be guessed from the text that coders saw, or would see."""
    mask = masker(data.codebook or Codebook("", ()), {a.record.model for a in data.answers})
    coded = {coding.response_id for coding in data.codings if coding.kind != "rule"}
    seen = np.flatnonzero([not coded or a.record.response_id in coded for a in data.answers])

    def text(row: int) -> str:
        """Return an answer's text as a coder sees it, with the models' names masked."""
        return mask(read_answer(data.answers[row].record).text)

    return blindness(data.layout.model, data.layout.vignettes, seen, text)
