"""Each model compared with people's published figures: one by one, and as mean distances."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace
from scipy.special import ndtr

from panoptes.analysis.cells import CellMeans, summarise_by_cell
from panoptes.analysis.choices.picks import Choices
from panoptes.analysis.correction import MARGIN, Measure, measures, provenance, scores_of
from panoptes.analysis.cures import unit_noun
from panoptes.analysis.dataset import DECLINED, OutcomeScale, Source, uncodable_outcome
from panoptes.analysis.evidence import ALPHA, adjusted_p_values
from panoptes.analysis.frame import Coded, Frame
from panoptes.analysis.groups import Bools, Floats, Ints, numbered
from panoptes.analysis.layout import RESPONSE, Layout
from panoptes.analysis.people.distances import (
    CORRELATION,
    GAP,
    JENSEN_SHANNON,
    TOTAL_VARIATION,
    WASSERSTEIN,
    DistanceEstimator,
    Metric,
)
from panoptes.analysis.people.samples import (
    CRITICAL_Z,
    NoiseSource,
    Sample,
    by_factors,
    draw_count,
    effects_sample,
    models_sample,
    peoples_sample,
    places_in,
    spelt_as,
)
from panoptes.dataset.reference import Entry, Levels, Published, level_key

DISTANCES = ["model", "code", "factor", "level", "measure", "estimate", "low", "high", "floor"]
POINTS = [
    *("model", "code", "outcome", "cell", "factor", "level", "baseline"),
    *("people", "people_low", "people_high", "estimate", "low", "high"),
    *("gap", "gap_low", "gap_high", "sign", "size"),
]
_WHOLE = ("", "")

Rows = list[dict[str, Any]]


class CodeComparison(Struct, frozen=True, kw_only=True):
    """The comparison of every model with people's published figures, on one code."""

    published: Published
    coded: Coded
    source: Source
    measure: str  # the one that findings are about
    margin: float  # in its units: a smaller distance is as good as none
    units: str  # what a model needs more of to narrow its intervals, such as "levels of persona"
    distances: pd.DataFrame  # `DISTANCES`, and what findings need besides
    points: pd.DataFrame  # `POINTS`, and `levels` (the cell itself) and `row`
    unmatched: list[Entry]  # those for which no model has a figure


class ReportEstimates(Struct, frozen=True):
    """The estimates that a report has already made, which the comparison with people reuses."""

    frame: Frame
    choices: Mapping[str, Choices]
    estimates: pd.DataFrame
    again: Callable[[Frame], pd.DataFrame]  # returns the `estimates` of another frame


def compare(
    published: Published, found: ReportEstimates, constants: Mapping[str, str], margin: float | None
) -> CodeComparison | None:
    """Return each model's distances from people on one code, or None if no answer has that code.

    `constants` has the level of each factor that the study does not vary, and `margin` is the one
    that a primary test declared.
    """
    for frame in (found.frame, found.frame.by_item):
        for coded in frame.codes:
            if coded.code.name == published.code:
                return _Comparer(published, frame, coded, found, constants).compared(margin)
    return None


class _Comparer:
    """Finds the models' figures for one code's entries, and measures them against people's."""

    def __init__(
        self,
        published: Published,
        frame: Frame,
        coded: Coded,
        found: ReportEstimates,
        constants: Mapping[str, str],
    ) -> None:
        """Match the reference's entries to the study's own factors and levels."""
        self._frame, self._coded, self._found = frame, coded, found
        self._whose, self._choices = provenance(coded), found.choices.get(published.code)
        self._layout = self._choices.shown.layout if self._choices else frame.layout
        points, shares = (
            spelt_as(self._layout, _without_constants(own, constants))
            for own in (published.points, published.shares)
        )
        self._published = replace(
            published, points=points, shares=_with_every_outcome(shares, coded)
        )
        # One answer's spread stands in for people's, where the file gives only their number.
        self._margin = next(measures(coded)).margin(coded) if published.numeric else None
        self._is_exclusive = coded.code.kind in ("nominal", "ordinal") and not (
            published.numeric or coded.code.order
        )

    def compared(self, declared: float | None) -> CodeComparison:
        """Return the whole comparison, judged by the `declared` margin or else the default one."""
        published = self._published
        metrics, measure = [TOTAL_VARIATION, JENSEN_SHANNON], TOTAL_VARIATION
        if published.numeric:
            metrics.append(WASSERSTEIN)
            measure = WASSERSTEIN
        if not published.shares:
            measure = GAP
        margin = declared or self._default_margin()
        distances: Rows = []
        points = []
        if published.shares:
            for model, part, ours, theirs, _ in self._both_sides(published.shares):
                distances += self._distance_rows(
                    model, part, published.shares, ours, theirs, metrics
                )
        for model, part, ours, theirs, p in self._both_sides(published.points):
            distances += self._distance_rows(model, part, published.points, ours, theirs, [GAP])
            if part == _WHOLE:
                table = _points_table(published, ours, theirs, p, margin)
                points.append(table.assign(model=model, code=published.code))
        table = pd.concat(points) if points else pd.DataFrame(columns=[*POINTS, "levels", "row"])
        matched = set(table.row)
        return CodeComparison(
            published=published,
            coded=self._coded,
            source=self._whose.sources[0],
            measure=measure.name,
            margin=margin,
            units=self._units(),
            distances=_sorted_distances(distances, self._layout),
            points=table.reset_index(drop=True),
            unmatched=[one for at, one in enumerate(published.points) if at not in matched],
        )

    def _units(self) -> str:
        """Return words for what is sampled within the reference's cells, or else "answers"."""
        named = {name for entry in self._published.points for name, _ in entry.cell}
        layout = self._layout
        sampled = [layout.cluster] if layout.cluster else layout.samples
        units = [one for one in sampled if one.name not in {*named, RESPONSE}]
        return unit_noun(min(units, key=lambda one: len(one.present))) if units else "answers"

    def _default_margin(self) -> float:
        """Return the distance from people that is too small to matter, if none was declared.

        For effects, it is at most half the mean size of people's effects.
        """
        usual = self._margin or MARGIN
        half = np.mean([abs(one.estimate) for one in self._published.points]) / 2
        return float(min(usual, half)) if self._published.is_effects and half else usual

    def _both_sides(
        self, entries: Sequence[Entry]
    ) -> Iterator[tuple[str, tuple[str, str], Sample, Sample, Floats]]:
        """Yield each model's figures beside people's, for all its answers and for subsets.

        Each item is the model's name, the subset as (factor, level), the model's `Sample`, people's
        `Sample`, and the p-values of the model's effects.
        """
        is_exclusive = self._is_exclusive or entries is self._published.shares
        sd = None if is_exclusive or self._margin is None else 2 * self._margin

        def draws(seed: int) -> NoiseSource:
            """Return a source of noise for the entries, with this seed."""
            return NoiseSource(np.random.default_rng(seed), draw_count(len(entries)))

        theirs = peoples_sample(entries, draws(0), sd=sd, are_exclusive=is_exclusive)
        if self._published.is_effects:
            for model, rows in self._effects_by_model(entries).items():
                ours = effects_sample(rows, entries, draws(1))
                yield model, _WHOLE, ours, theirs, rows[:, -1]
            return
        for model, part, cells in self._model_parts(entries):
            ours = models_sample(cells, entries, draws(1), are_exclusive=is_exclusive)
            yield model, part, ours, theirs, np.full(len(entries), np.nan)

    def _model_parts(
        self, entries: Sequence[Entry]
    ) -> Iterator[tuple[str, tuple[str, str], CellMeans]]:
        """Yield (model, subset, cell means) for all of a model's answers, and for each subset.

        A subset is one (factor, level), of a factor with few levels that the reference does not
        name.
        """
        layout = self._layout
        named = {name for entry in entries for name, _ in entry.cell} | {*(layout.compared or ())}
        short = [f for f in layout.factors if f.is_shown_by_level and f.name not in named]
        parts = [(f.name, code) for f in short for code in f.present if len(f.levels) > 1]
        for summary in self._summaries(entries):
            whole = summary.without_fallbacks()
            for model in whole.layout.model.present:
                name = layout.model.levels[model]
                cells = whole.select(_has_level("model", model))
                yield name, _WHOLE, cells
                for factor, code in parts:
                    own = cells.select(_has_level(factor, code))
                    if len(own.weights):
                        yield name, (factor, layout.factor(factor).levels[code]), own

    def _summaries(self, entries: Sequence[Entry]) -> Iterator[CellMeans]:
        """Yield the cell means of the entries' outcomes, from the codes that findings rest on."""
        coded, source = self._coded, self._whose.sources[0]
        if self._choices:
            scores = self._choices.scores
        else:
            outcomes = tuple(dict.fromkeys(entry.outcome for entry in entries))
            whose = replace(self._whose, sources=(source,))
            scores = list(scores_of(self._layout, coded, _measure(coded, outcomes), whose))
        return summarise_by_cell(self._layout, [one for one in scores if one.source == source])

    def _effects_by_model(self, entries: Sequence[Entry]) -> dict[str, Floats]:
        """Return each model's estimates of the entries' effects, as `_effect_rows` gives them.

        An effect within a group is estimated again from that group's answers.
        """
        frame, places = self._frame, defaultdict(list)
        found = {model: np.full((len(entries), 6), np.nan) for model in frame.layout.model.levels}
        for at, entry in enumerate(entries):
            places[entry.cell].append(at)
        for cell, own in places.items():
            table = self._found.estimates
            if cell or frame is not self._found.frame:
                keep = places_in(frame.layout, [cell]) >= 0
                if not keep.any():
                    continue
                table = self._found.again(replace(frame, codes=(self._coded,)).only(keep))
            table = table[(table.kind == "effect") & (table.source == self._whose.sources[0])]
            for model, rows in found.items():
                rows[own] = _effect_rows(table[table.model == model], [entries[at] for at in own])
        return found

    def _distance_rows(
        self,
        model: str,
        part: tuple[str, str],
        entries: Sequence[Entry],
        ours: Sample,
        theirs: Sample,
        metrics: Sequence[Metric],
    ) -> Iterator[dict[str, Any]]:
        """Yield a model's rows of `distances.csv`: over all the reference's cells, and by level."""
        width = 1 if GAP in metrics else len({entry.outcome for entry in entries})
        grid = np.arange(len(entries)).reshape(-1, width)
        grid = grid[np.isfinite(ours.estimate[grid[:, 0]])]
        if not len(grid):
            return
        heads = [entries[at] for at in grid[:, 0]]
        groups: dict[tuple[str, str], list[int]] = defaultdict(list)
        for at, entry in enumerate(heads):
            groups[part].append(at)
            if part == _WHOLE:
                for key in _levels(entry):
                    groups[key].append(at)
        sizes = np.array([len(own) for own in groups.values()])
        members, owners = np.concatenate([*groups.values()]), np.repeat(range(len(sizes)), sizes)
        are_shares = width > 1 or not (self._published.numeric or self._published.is_effects)
        rng = np.random.default_rng(2)
        contest = DistanceEstimator(ours.take(grid), theirs.take(grid), rng, are_shares=are_shares)
        about = {"model": model, "code": self._published.code}
        about_all: dict[str, Any] = about | {
            "lacking": self._asked_count(model, entries) - len(grid) if part == _WHOLE else 0,
            "exact": not theirs.above.any() and not theirs.below.any(),
            "peoples_share": _share_of_variance(theirs.take(grid), ours.take(grid)),
        }
        for metric in metrics:
            each = contest.distances(metric)
            means, best = each.means(members, owners), np.fmin.reduce(each.p)
            most = 1 if metric in (TOTAL_VARIATION, JENSEN_SHANNON) else np.inf
            figures = {
                "estimate": means.estimate,
                "low": np.minimum(means.low, means.estimate),
                "high": np.minimum(means.high, most),
                "floor": means.floor,
                "p": means.p,
                "cells": sizes,
                "unknown": means.farthest - means.nearest,
            }
            clearest = {"p_cell": best * len(grid), "clearest": heads[np.argmin(each.p)]}
            for at, (factor, level) in enumerate(groups):
                place = {"factor": factor, "level": level, "measure": metric.name}
                yield about_all | place | clearest | {k: v[at] for k, v in figures.items()}
        outcomes = numbered([entry.outcome for entry in heads])
        for (factor, level), own in groups.items():
            if GAP in metrics and len(own) > 2:
                found = contest.correlation(np.array(own), outcomes)
                place = {"factor": factor, "level": level, "measure": CORRELATION}
                if np.isfinite(found[-1]):
                    yield about | place | dict(zip(DISTANCES[-4:], found, strict=True))

    def _asked_count(self, model: str, entries: Sequence[Entry]) -> int:
        """Return how many of the reference's distributions or figures a model was asked for."""
        if self._published.is_effects:
            return 0
        layout = self._layout if self._choices else self._layout.take(self._coded.rows)
        own = layout.model.codes == layout.model.levels.index(model)
        asked = {
            cells[place]
            for cells in by_factors([entry.cell for entry in entries])
            for place in np.unique(places_in(layout, cells)[own])
            if place >= 0
        }
        is_whole = entries is self._published.shares
        return len(asked) if is_whole else sum(entry.cell in asked for entry in entries)


def _share_of_variance(one: Sample, other: Sample) -> float:
    """Return the share of the sampling variance of two sides' gaps that is owed to `one`."""
    own, rest = (float(np.nansum((side.below + side.above) ** 2)) for side in (one, other))
    return own / (own + rest) if own else 0.0


def _has_level(factor: str, code: int) -> Callable[[Layout], Bools]:
    """Return a function that marks the rows of a layout that have one level of a factor."""
    return lambda layout: layout.factor(factor).shown_codes == code


def _levels(entry: Entry) -> list[tuple[str, str]]:
    """Return the (factor, level) pairs whose mean distances from people include this entry.

    An effect is also included in the mean for its whole factor, which has the level "".
    """
    if not entry.contrast:
        return list(entry.cell)
    factor, level, _ = entry.contrast
    return [*entry.cell, (factor, ""), (factor, level)]


def _without_constants(entries: Sequence[Entry], constants: Mapping[str, str]) -> list[Entry]:
    """Return the entries with the levels that every answer shares removed from their cells."""

    def varying(cell: Levels) -> Levels:
        """Return a cell with only the levels of factors that vary in the study."""
        return tuple(
            (factor, level)
            for factor, level in cell
            if level_key(constants.get(factor, "")) != level_key(level)
        )

    return [replace(entry, cell=varying(entry.cell)) for entry in entries]


def _with_every_outcome(shares: Sequence[Entry], coded: Coded) -> list[Entry]:
    """Return people's shares with every outcome in every cell, at 0 where they lack it.

    A refusal is such an outcome, which only models give.
    """
    cells: dict[object, dict[str, Entry]] = defaultdict(dict)
    for entry in shares:
        cells[entry.cell][entry.outcome] = entry
    given = () if coded.judged.scale.numeric or not shares else next(measures(coded)).scale.outcomes
    outcomes = dict.fromkeys([*(entry.outcome for entry in shares), *given])
    return [
        own.get(outcome) or replace(next(iter(own.values())), outcome=outcome, estimate=0.0)
        for own in cells.values()
        for outcome in outcomes
    ]


def _measure(coded: Coded, outcomes: tuple[str, ...]) -> Measure:
    """Return the measure that scores answers for `outcomes`: a mean, or some values' shares.

    A refused rating is unknown.
    """
    name, judged = coded.code.name, coded.judged
    if outcomes == (name,):
        return next(measures(coded))
    table = np.full((len(judged.values) + 3, len(outcomes)), np.nan)
    for row, named in enumerate(judged.tuples):
        own = {f"{name}={one}" for one in named}
        table[row] = [outcome in own for outcome in outcomes]
    if not judged.scale.numeric:
        table[DECLINED] = [outcome == uncodable_outcome(name) for outcome in outcomes]
    return Measure(OutcomeScale(name, outcomes), lambda indices: table[indices])


def _effect_rows(table: pd.DataFrame, entries: Sequence[Entry]) -> Floats:
    """Return a model's estimate of each entry's effect, with its limits and its p-value.

    The limits are those of the readable answers, and then those that allow for the unknown ones.

    A long list's levels are compared only with its first. The gap between two of those effects
    gets both their errors, which errs on the wide side.
    """
    columns = ["estimate", "readable_low", "readable_high", "low", "high", "p"]
    table = table.dropna(subset="estimate")
    keys = zip(table.outcome, table.factor, table.level, table.baseline, strict=True)
    known = dict(zip(keys, table[columns].to_numpy(float), strict=True))
    first = {key[:2]: key[3] for key in reversed(known)}
    for (outcome, factor, level, baseline), row in list(known.items()):
        known[outcome, factor, baseline, level] = np.append(-row[[0, 2, 1, 4, 3]], row[5])
    found = np.full((len(entries), len(columns)), np.nan)
    for at, entry in enumerate(entries):
        factor, level, baseline = entry.contrast
        via = first.get(key := (entry.outcome, factor))
        if (*key, level, baseline) in known:
            found[at] = known[*key, level, baseline]
        elif (*key, level, via) in known and (*key, via, baseline) in known:
            steps = np.array([known[*key, level, via], known[*key, via, baseline]])
            reach = np.hypot(*(steps[:, 1:3] - steps[:, :1])) * (-1, 1)
            limits = steps[:, 0].sum() + reach
            bounded = limits + (steps[:, 3:5] - steps[:, 1:3]).sum(axis=0)
            found[at, :5] = steps[:, 0].sum(), *limits, *bounded
    return found


def _points_table(
    published: Published, ours: Sample, theirs: Sample, p: Floats, margin: float
) -> pd.DataFrame:
    """Return a table of a model's figures beside people's, and whether each effect replicates."""
    entries, gap = published.points, ours.estimate - theirs.estimate
    below, above = np.hypot(ours.below, theirs.above), np.hypot(ours.above, theirs.below)
    contrasts = np.array([entry.contrast or ("", "", "") for entry in entries], dtype=object)
    table = pd.DataFrame(
        {
            "outcome": [entry.outcome for entry in entries],
            "cell": ["; ".join(map("=".join, entry.cell)) for entry in entries],
            **dict(zip(("factor", "level", "baseline"), contrasts.T, strict=True)),
            **{"people": theirs.estimate, "people_low": theirs.low, "people_high": theirs.high},
            **{"estimate": ours.estimate, "low": ours.low, "high": ours.high},
            **{"gap": gap, "gap_low": gap - below - ours.down, "gap_high": gap + above + ours.up},
            **{"sign": "", "size": "", "levels": [entry.cell for entry in entries]},
            "row": np.arange(len(entries)),
        }
    )
    if published.is_effects:
        p = np.where(np.isnan(p), _p_from_interval(ours.estimate, ours.low, ours.high), p)
        has_sign = theirs.low * theirs.high > 0
        is_clear = _holm(np.where(has_sign, p, np.nan))
        same = ours.estimate * theirs.estimate > 0
        signs = np.select([~has_sign, ~is_clear, same], ["", "unclear", "same"], "opposite")
        differs = _holm(_p_from_interval(gap, table.gap_low.to_numpy(), table.gap_high.to_numpy()))
        is_close = (table.gap_low > -margin) & (table.gap_high < margin)
        is_larger = np.where(theirs.estimate == 0, True, gap * theirs.estimate > 0)
        cases = [signs == "opposite", differs & is_larger, differs, is_close]
        sizes = np.select(cases, ["", "larger", "smaller", "similar"], "unclear")
        table = table.assign(sign=signs, size=sizes)
    return table[table.estimate.notna()]


def _p_from_interval(estimate: Floats, low: Floats, high: Floats) -> Floats:
    """Return the two-sided p-value that a confidence interval implies, by its side nearer 0."""
    reach = np.where(estimate > 0, estimate - low, high - estimate)
    return np.asarray(2 * ndtr(-CRITICAL_Z * np.abs(estimate) / np.where(reach > 0, reach, np.nan)))


def _holm(p: Floats) -> Bools:
    """Return whether each p-value is significant after Holm's correction. NaN is not."""
    is_clear, known = np.zeros(len(p), dtype=bool), np.isfinite(p)
    is_clear[known] = adjusted_p_values(p[known])[1] < ALPHA
    return is_clear


def _sorted_distances(rows: Rows, layout: Layout) -> pd.DataFrame:
    """Return rows of distances as a table, sorted by model, then factor, then level."""
    others = ["p", "p_cell", "clearest", "cells", "lacking", "unknown", "exact", "peoples_share"]
    table = pd.DataFrame(rows, columns=[*DISTANCES, *others])
    models: Ints = np.array([layout.model.levels.index(one) for one in table.model], dtype=np.intp)
    levels = numbered(list(zip(table.factor, table.level, strict=True)))
    order = np.lexsort((levels, numbered(list(table.factor)), models))
    return table.take(order).reset_index(drop=True)
