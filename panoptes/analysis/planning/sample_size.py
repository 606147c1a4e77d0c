"""The epochs, items and dollars that it takes to find an effect, and the checks to confirm it."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import product
from math import ceil, prod
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from panoptes.analysis.conditions import layout_of
from panoptes.analysis.correction import MARGIN, rank_outcome
from panoptes.analysis.cures import checks_to_confirm
from panoptes.analysis.dataset import load_dataset, primary_problems, require_primaries, scale_of
from panoptes.analysis.effects import UNBOUNDED, interaction_pairs
from panoptes.analysis.evidence import ALPHA, declared
from panoptes.analysis.frame import fixed_models, is_exact
from panoptes.analysis.layout import POOLED, SET, Layout
from panoptes.analysis.planning.power import (
    KEYS,
    RATE_SPREAD,
    DistanceErrors,
    ErrorParts,
    assumed_errors,
    choice_errors,
    not_estimable,
    pilot_errors,
    planned_choices,
    reference_errors,
    smallest_sufficient,
    unit_errors,
)
from panoptes.analysis.results import Estimation, estimation
from panoptes.analysis.scale_scores import outcome_frame, planned_respondents
from panoptes.analysis.wording import ReportLabels
from panoptes.core.codebook import Code, place_of
from panoptes.core.errors import InputError
from panoptes.core.records import Answer, ResponseRecord
from panoptes.core.specs import REFERENCE, Primary
from panoptes.dataset.reference import Published, read_reference
from panoptes.dataset.scales import merged_codes
from panoptes.dataset.snapshot import Snapshot
from panoptes.generation.design import Design

TARGET = 0.8
MAX_EPOCHS = 100_000
MAX_ITEMS = 1_000_000


class SampleSize(Struct, frozen=True, kw_only=True):
    """One size of a study, with its power and its cost.

    `items` has the levels of each sampled factor, and `usd` is for all of the plan's cells.
    """

    epochs: int
    items: dict[str, int]
    power: float
    cells: int
    usd: float | None


class EffectPower(Struct, frozen=True, kw_only=True):
    """The power to find one effect, in the comparison of it that is hardest to make."""

    outcome: str | None  # None stands for any rate
    effect: str
    from_pilot: bool
    planned: SampleSize
    by_epochs: SampleSize | None  # the fewest epochs that reach the target; None if no number does
    by_items: SampleSize | None  # the fewest items that do, at the planned epochs
    ceiling: float  # the power that more epochs approach


class Power(Struct, frozen=True, kw_only=True):
    """What it takes to find an effect of one size, in each of a study's tests."""

    effect: float
    target: float
    alpha: float  # the strictest that a comparison must meet: the sentences share 5% between them
    tests: tuple[EffectPower, ...]
    notes: tuple[str, ...]


def sample_sizes(snapshot: Snapshot, effect: float, usd_per_epoch: float | None) -> Power:
    """Return the power and the sizes needed to find an `effect` in each test of a study.

    The tests are the primary ones, or else one of each factor.
    """
    study, plan = snapshot.study, _PlannedStudy(snapshot)
    analysis, layout, primaries = study.spec.analysis, plan.layout, plan.primaries
    codes = snapshot.questionnaire.outcomes(snapshot.codebook.codes if study.spec.codebook else ())
    published = {one.code: one for one in read_reference(snapshot)}
    choices = planned_choices(snapshot.design, layout, plan.answers, codes).values()
    # How many codes are no choice among options. A study with no codes is taken to have one.
    plain = sum(code.kind != "text" and not code.order for code in codes)
    if not (plain or choices):
        plain = 1
    every_factor = [*_main_effects(layout, plan.pilot)] if plain else []
    every_factor += (test for choice in choices for test in choice.tests())
    asked = primaries or every_factor or [Primary(name, REFERENCE) for name in published]
    if not asked:
        raise InputError("the design compares nothing", where=study.path, fix="Add a factor.")
    sentences = _sentence_count(layout) * plain + sum(choice.sentences() for choice in choices)
    sentences = len(primaries) or sentences + len(published)

    tests, alphas, every = [], [], []
    for test in sorted(asked, key=lambda test: not analysis.is_comparison(test)):
        name = test.outcome.partition("=")[0]
        if analysis.is_comparison(test):
            errors, from_pilot = [plan.distance_errors(published[name])], False
            picks = len(layout.model.levels)
        else:
            code = next((code for code in codes if code.name == name), None)
            if (code is None or code.kind not in ("ordinal", "number")) and effect >= 1:
                fix = f"For {effect:g} percentage points, write {effect / 100:g}."
                raise InputError("an effect on a rate is a share, under 1", fix=fix)
            errors, from_pilot = plan.test_errors(test, code, layout)
            errors = [replace(one, copies=plan.copies(code)) for one in errors]
            picks = 1 if test.factors[1] else len(errors)
            picks *= _outcome_count(code, is_declared=bool(primaries))
        alphas.append(ALPHA / sentences / picks)
        tests.append(
            _effect_power(
                snapshot.design, test, errors, effect, alphas[-1], usd_per_epoch, from_pilot
            )
        )
        every += errors
    notes = tuple(_assumptions(tests, every, plan.pilot, layout, has_primaries=bool(primaries)))
    return Power(effect=effect, target=TARGET, alpha=min(alphas), tests=tuple(tests), notes=notes)


class _PlannedStudy:
    """One epoch of a study laid out as blank answers, with its pilot's estimates if it has any."""

    def __init__(self, snapshot: Snapshot) -> None:
        """Lay out the design and analyse the pilot. Raise if a primary test cannot be made."""
        self._snapshot, study = snapshot, snapshot.study
        self.answers = list(_blank_answers(snapshot.design))
        self._by_item = layout_of(study, snapshot.design, self.answers)
        self.layout = planned_respondents(self._by_item, snapshot.questionnaire, self.answers)
        self.primaries = require_primaries(snapshot, self.layout)
        self.pilot = None
        if snapshot.has_answers:
            frame = outcome_frame(load_dataset(snapshot))
            self.pilot = estimation(frame, study.spec.analysis.primary_effects)

    def copies(self, code: Code | None) -> float:
        """Return the share of models whose later epochs would only repeat their first on `code`."""
        spec = self._snapshot.study.spec
        if code and is_exact(spec, code.name.partition(":")[0]):
            return 1
        return len(fixed_models(spec) & spec.models.keys()) / len(spec.models)

    def distance_errors(self, published: Published) -> ErrorParts:
        """Return the variances of a model's distance from people, on one code or scale's score."""
        codes = self._snapshot.codebook.codes
        named = (*merged_codes(codes), *self._snapshot.questionnaire.outcomes(codes))
        code = next(one for one in named if one.name == published.code)
        layout = self.layout if ":" in code.name else self._by_item
        errors = reference_errors(
            published, code, layout, lambda test: self.test_errors(test, code, layout)[0]
        )
        return replace(errors, copies=self.copies(code))

    def test_errors(
        self, test: Primary, code: Code | None, layout: Layout
    ) -> tuple[list[ErrorParts], bool]:
        """Return the variance parts of a test's comparisons, and whether the pilot gave them."""
        design, answers, pilot = self._snapshot.design, self.answers, self.pilot
        if code and (choice := planned_choices(design, layout, answers, [code]).get(test.outcome)):
            return choice_errors(test, choice, pilot)
        if not layout.varying.issuperset(filter(None, test.factors)):
            raise InputError(f"{test.effect} does not vary in this design", fix="Add a level.")
        asked = [not code or code.applies_to(place_of(answer)) for answer in answers]
        crossings = [test.factors] if test.factors[1] else []
        units = unit_errors(layout, np.flatnonzero(asked), crossings)
        table = units.reset_index().assign(outcome=test.outcome, code="", mirrored=False)
        units = units[declared(table, layout, test)]
        if units.empty:
            raise not_estimable(test)
        if pilot and code and code.name in pilot.evidence:
            measured = _errors_from_pilot(test, units, layout, pilot)
            if measured:
                return measured, True
        if code and code.kind in ("ordinal", "number"):
            fix = "Run a pilot that covers each level twice, code it, and ask again."
            raise InputError(f"nothing is known of how much {code.name} varies", fix=fix)
        return [assumed_errors(unit, layout) for _, unit in units.iterrows()], False


def _effect_power(
    design: Design,
    test: Primary,
    comparisons: Sequence[ErrorParts],
    effect: float,
    alpha: float,
    usd_per_epoch: float | None,
    from_pilot: bool,
) -> EffectPower:
    """Return a test's power and the sizes that reach the target, for its hardest comparison."""
    planned = design.study.spec.epochs
    errors = min(comparisons, key=lambda each: each.power(effect, planned, alpha))
    size = min(errors.samples.values(), default=1)

    def plan(epochs: int, items: int) -> SampleSize:
        """Return the power and cost with so many epochs, and `items` in the smallest sample."""
        scale = items / size
        grown = epochs * prod(scale for _ in errors.samples)
        return SampleSize(
            epochs=epochs,
            items={name: ceil(levels * scale - 1e-9) for name, levels in errors.samples.items()},
            power=errors.power(effect, epochs, alpha, scale),
            cells=round(len(design) * len(design.study.spec.models) * grown),
            usd=None if usd_per_epoch is None else usd_per_epoch * grown,
        )

    epochs = smallest_sufficient(lambda n: plan(n, size).power >= TARGET, 1, MAX_EPOCHS)
    items = smallest_sufficient(lambda n: plan(planned, n).power >= TARGET, 3, MAX_ITEMS)
    drawn = [family.drawn for family in design.families if family.drawn]
    if items and drawn and (sets := plan(planned, items).items.get(SET)):
        items = items if sum(order.possible_sets(sets) for order in drawn) >= sets else None
    return EffectPower(
        outcome=test.outcome or None,
        effect=test.effect,
        from_pilot=from_pilot,
        planned=plan(planned, size),
        by_epochs=plan(epochs, size) if epochs else None,
        by_items=plan(planned, items) if items and errors.samples else None,
        ceiling=plan(MAX_EPOCHS, size).power,
    )


def _sentence_count(layout: Layout) -> int:
    """Return how many findings a report could test about one code, which share the error rate."""
    factors = sum(f.is_shown_by_level or f.numbers is not None for f in layout.factors)
    count = factors + len(interaction_pairs(layout))
    if len(layout.model.levels) > 1:  # each factor for some model, and the models themselves
        count += factors + 1
    return count


def _outcome_count(code: Code | None, *, is_declared: bool) -> int:
    """Return how many of a code's outcomes are tested for one finding.

    A number has two: its mean and its ranks.
    """
    if code is None or code.kind == "ordinal":
        return 1
    if code.kind == "number":
        return 2
    return 1 if is_declared or code.order or scale_of(code).mirrored else len(code.values)


def _blank_answers(design: Design) -> Iterator[Answer]:
    """Yield a blank answer for each model, vignette and turn of a design."""
    blank = {"prompt": "", "prompt_sha256": "", "response": "", "run_id": "", "response_id": ""}
    now = datetime.now(UTC)
    for family in filter(len, design.families):
        turns = len(design.vignette(family, family.cells[0]).prompts)
        for one, name, turn in product(family.conditions(), design.study.spec.models, range(turns)):
            about = {"vignette_id": one.vignette_id, "family": one.family, "params": one.params}
            fields: dict[str, Any] = blank | about | {"model": name, "turn": turn, "run_at": now}
            yield Answer(name, ResponseRecord(**fields, stop_reason="end", origin="live"))


def _main_effects(layout: Layout, pilot: Estimation | None) -> tuple[Primary, ...]:
    """Return a test of each factor, on the pilot's first outcome."""
    outcome = ""
    if pilot:
        outcome = next((one for one in pilot.sources if one not in pilot.choices), "")
    factors = (f for f in (*layout.factors, layout.model) if len(f.levels) > 1)
    return tuple(Primary(outcome, factor.name) for factor in factors if factor.is_shown_by_level)


def _errors_from_pilot(
    test: Primary, units: pd.DataFrame, planned: Layout, pilot: Estimation
) -> list[ErrorParts]:
    """Return the variance parts of a test's comparisons from a pilot, or [] if it lacks one."""
    table, layout = pilot.estimates, pilot.frame.layout
    evidence = pilot.evidence[test.outcome.partition("=")[0]]
    coded, source = evidence.coded, evidence.provenance.sources[0]
    table = table[
        declared(table, layout, test) & (table.source == source) & (table.model == POOLED)
    ]
    outcome, span, gain = test.outcome, float(np.ptp(coded.judged.scale.bounds)), 1.0
    if (table.note == UNBOUNDED).any():  # the ranks decide, and an effect moves them in proportion
        outcome, span = rank_outcome(outcome), 1
        gain = evidence.margins[outcome] / evidence.margins[test.outcome]
    seen = table[table.outcome == outcome].dropna(subset="se").set_index(KEYS, drop=False)
    if not units.index.isin(seen.index).all() or len(layout.samples) != len(planned.samples):
        return []
    rows = coded.rows
    crossings = [test.factors] if test.factors[1] else []
    growth = units.noise / unit_errors(layout, rows, crossings).noise
    found = [
        pilot_errors(row, layout.take(rows), row.growth, row.unit_df, planned, span)
        for _, row in seen.loc[units.index].assign(growth=growth, unit_df=units.df).iterrows()
    ]
    is_known = all(np.isfinite(one.noise) for one in found)
    return [replace(one, gain=one.gain * gain) for one in found] if is_known else []


def _assumptions(
    tests: Sequence[EffectPower],
    errors: Sequence[ErrorParts],
    pilot: Estimation | None,
    layout: Layout,
    *,
    has_primaries: bool,
) -> Iterator[str]:
    """Yield a sentence on each assumption that the figures of power rest on."""
    if not all(test.from_pilot or test.effect == REFERENCE for test in tests):
        assumed = "rates near a half"
        if layout.samples:
            assumed += f", and an effect that varies between items by {RATE_SPREAD:g}"
        yield (
            f"With no pilot that has enough coded answers to estimate the effect, this assumes "
            f"{assumed}, and that every answer is read. A pilot (`run --limit N`) measures those."
        )
    elif pilot and layout.samples and np.median(np.bincount(pilot.frame.layout.cells)) < 2:
        yield "A pilot of one epoch cannot tell items' spread from noise: epochs may help less."
    if any(isinstance(one, DistanceErrors) for one in errors):
        yield (
            "Against the reference, the effect is one model's distance from people in every cell. "
            "This assumes that its answers vary as theirs do. More cannot narrow people's error."
        )
    if any(one.bounds for one in errors):
        yield (
            "This assumes that as many answers stay unread, failed or unchecked as in the pilot. "
            "More answers do not narrow their bounds: a better rule does, or people's codes for a "
            "sample of them."
        )
    if any(test.by_items is None and SET in test.planned.items for test in tests):
        yield "A design has only so many different sets. More levels or attributes give it more."
    if any(one.copies for one in errors):
        yield "At temperature 0, under one seed or for log-probabilities, more epochs add nothing."
    if pilot and any(((one.chances > 0) & (one.chances < 1)).any() for one in pilot.frame.codes):
        yield "This assumes that people will code the same share of answers as in the pilot."
    if not has_primaries:
        yield "No test is declared as primary, so each shares its 5% with all the report's others."
    if layout.cluster:
        yield "This leaves out `cluster`. Name the sampled factors under `sampled` instead."


def small_sample_warnings(snapshot: Snapshot, sample: int) -> Iterator[str]:
    """Yield a warning for each primary effect that `sample` more human codes could not confirm.

    The effect is the one that the automatic coder found. Before it has read anything, a rate's is
    taken to be 20 points.
    """
    data, spec = load_dataset(snapshot), snapshot.study.spec
    faults = primary_problems(snapshot, data.layout)
    frame, size = outcome_frame(data), len(data.answers)
    primaries = [one for one in spec.analysis.primary_effects if one not in faults]
    found = estimation(frame.limited_to(primaries), primaries)
    findings = found.findings_for(primaries, ReportLabels())
    levels = {one.name: len(one.levels) for one in (data.layout.model, *data.layout.factors)}
    for primary, finding in zip(primaries, findings, strict=False):
        needed, done, effect = finding.checks, 0, "the automatic coder's effect"
        if finding.code in found.evidence:
            whose = found.evidence[finding.code].provenance
            done = 0 if whose.unchecked.any() else whose.checks
        elif "=" in primary.outcome:
            sides = int(np.prod([levels.get(name, 1) for name in primary.factors]))
            se, alpha = np.sqrt(sides / 2 / size), ALPHA / len(primaries)
            needed = checks_to_confirm(MARGIN, se, alpha, sides, size)
            effect = "a 20-point effect"
        if done + sample < min(needed, size):
            yield (
                f"A sample of {sample:,} is too small to confirm {effect} of {primary.effect} on "
                f"{finding.code}, even if people agree with every code. About {needed - done:,} "
                "would do: another round adds to this one."
            )
