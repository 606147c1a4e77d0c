"""Each model against the reference: figure by figure, and as distances over groups of cells."""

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
from panoptes.analysis.dataset import DECLINED, Scale, Source, uncodable_outcome
from panoptes.analysis.evidence import ALPHA, adjusted
from panoptes.analysis.frame import Coded, Frame
from panoptes.analysis.groups import Bools, Floats, Ints
from panoptes.analysis.layout import Layout
from panoptes.analysis.people import samples
from panoptes.analysis.people.distances import (
    CORRELATION,
    GAP,
    JENSEN_SHANNON,
    REACH,
    TOTAL_VARIATION,
    WASSERSTEIN,
    Contest,
    Metric,
    Sample,
    draw_count,
)
from panoptes.analysis.people.samples import Draws, numbered
from panoptes.dataset.reference import Cell, Entry, Published, level_key

DISTANCES = ["model", "code", "factor", "level", "measure", "estimate", "low", "high", "floor"]
POINTS = [
    *("model", "code", "outcome", "cell", "factor", "level", "baseline"),
    *("people", "people_low", "people_high", "estimate", "low", "high"),
    *("gap", "gap_low", "gap_high", "sign", "size"),
]
_WHOLE = ("", "")

Rows = list[dict[str, Any]]


class Compared(Struct, frozen=True, kw_only=True):
    """Every model against what the reference says of one code."""

    published: Published
    coded: Coded
    source: Source
    measure: str  # the one that findings are about
    margin: float  # in its units: a smaller distance is as good as none
    distances: pd.DataFrame  # `DISTANCES`, and what findings need besides
    points: pd.DataFrame  # `POINTS`, and `levels` (the cell itself) and `row`
    unmatched: list[Entry]  # those for which no model has a figure


class Estimated(Struct, frozen=True):
    """What a report has already estimated, and how to do so again for some of its rows."""

    frame: Frame
    choices: Mapping[str, Choices]
    estimates: pd.DataFrame
    again: Callable[[Frame], pd.DataFrame]


def compare(
    published: Published, found: Estimated, constants: Mapping[str, str], margin: float | None
) -> Compared | None:
    """Return each model's distances from people on one code, or None if no answer has that code.

    Args:
        published: People's figures.
        found: The report's own.
        constants: The level of each factor that the study does not vary.
        margin: The one that a primary test declared.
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
        found: Estimated,
        constants: Mapping[str, str],
    ) -> None:
        self._frame, self._coded, self._found = frame, coded, found
        self._whose, self._choices = provenance(coded), found.choices.get(published.code)
        self._layout = self._choices.shown.layout if self._choices else frame.layout
        points, shares = (
            samples.spelt_as(self._layout, _without(own, constants))
            for own in (published.points, published.shares)
        )
        self._published = replace(published, points=points, shares=_completed(shares, coded))
        # One answer's spread stands in for people's, where the file gives only their number.
        self._margin = next(measures(coded)).margin(coded) if published.numeric else None
        self._is_exclusive = coded.code.kind in ("nominal", "ordinal") and not (
            published.numeric or coded.code.order
        )

    def compared(self, declared: float | None) -> Compared:
        published = self._published
        metrics = [TOTAL_VARIATION, JENSEN_SHANNON, WASSERSTEIN][: 2 + published.numeric]
        measure = (
            (WASSERSTEIN if published.numeric else TOTAL_VARIATION) if published.shares else GAP
        )
        margin = declared or self._default_margin()
        distances: Rows = []
        points = []
        if published.shares:
            for model, part, ours, theirs, _ in self._samples(published.shares):
                distances += self._distances(model, part, published.shares, ours, theirs, metrics)
        for model, part, ours, theirs, p in self._samples(published.points):
            distances += self._distances(model, part, published.points, ours, theirs, [GAP])
            if part == _WHOLE:
                table = _points(published, ours, theirs, p, margin)
                points.append(table.assign(model=model, code=published.code))
        table = pd.concat(points) if points else pd.DataFrame(columns=[*POINTS, "levels", "row"])
        matched = set(table.row)
        return Compared(
            published=published,
            coded=self._coded,
            source=self._whose.sources[0],
            measure=measure.name,
            margin=margin,
            distances=_in_order(distances, self._layout),
            points=table.reset_index(drop=True),
            unmatched=[one for at, one in enumerate(published.points) if at not in matched],
        )

    def _default_margin(self) -> float:
        """Return the report's usual margin. Among effects it is at most half of people's mean."""
        usual = self._margin or MARGIN
        half = np.mean([abs(one.estimate) for one in self._published.points]) / 2
        return float(min(usual, half)) if self._published.is_effects and half else usual

    def _samples(
        self, entries: Sequence[Entry]
    ) -> Iterator[tuple[str, tuple[str, str], Sample, Sample, Floats]]:
        """Yield a model, a part of its answers, both sides' figures, and its effects' p-values.

        The parts are the whole, and each level of a short factor that the reference lacks.
        """
        is_exclusive = self._is_exclusive or entries is self._published.shares
        sd = None if is_exclusive or self._margin is None else 2 * self._margin

        def draws(seed: int) -> Draws:
            return Draws(np.random.default_rng(seed), draw_count(len(entries)))

        theirs = samples.peoples_sample(entries, draws(0), sd=sd, are_exclusive=is_exclusive)
        if self._published.is_effects:
            for model, rows in self._effects(entries).items():
                ours = samples.effects_sample(rows, entries, draws(1))
                yield model, _WHOLE, ours, theirs, rows[:, -1]
            return
        for model, part, cells in self._parts(entries):
            ours = samples.models_sample(cells, entries, draws(1), are_exclusive=is_exclusive)
            yield model, part, ours, theirs, np.full(len(entries), np.nan)

    def _parts(self, entries: Sequence[Entry]) -> Iterator[tuple[str, tuple[str, str], CellMeans]]:
        layout = self._layout
        named = {name for entry in entries for name, _ in entry.cell} | {*(layout.compared or ())}
        short = [f for f in layout.factors if f.is_shown_by_level and f.name not in named]
        parts = [(f.name, code) for f in short for code in f.present if len(f.levels) > 1]
        for summary in self._summaries(entries):
            whole = summary
            if layout.fallbacks:  # what another model answered is not this one's
                whole = summary.select(lambda own: (own.fallbacks or own.model).codes < 0)
            for model in whole.layout.model.present:
                name = layout.model.levels[model]
                cells = whole.select(_at("model", model))
                yield name, _WHOLE, cells
                for factor, code in parts:
                    if len((own := cells.select(_at(factor, code))).weights):
                        yield name, (factor, layout.factor(factor).levels[code]), own

    def _summaries(self, entries: Sequence[Entry]) -> Iterator[CellMeans]:
        """Yield the cells of the scores that findings are tested on, if there are any."""
        coded, source = self._coded, self._whose.sources[0]
        if self._choices:
            scores = self._choices.scores
        else:
            outcomes = tuple(dict.fromkeys(entry.outcome for entry in entries))
            whose = replace(self._whose, sources=(source,))
            scores = list(scores_of(self._layout, coded, _measure(coded, outcomes), whose))
        return summarise_by_cell(self._layout, [one for one in scores if one.source == source])

    def _effects(self, entries: Sequence[Entry]) -> dict[str, Floats]:
        """Return each model's rows of `models_effects`. A group's effects are of its answers."""
        frame, places = self._frame, defaultdict(list)
        found = {model: np.full((len(entries), 6), np.nan) for model in frame.layout.model.levels}
        for at, entry in enumerate(entries):
            places[entry.cell].append(at)
        for cell, own in places.items():
            table = self._found.estimates
            if cell or frame is not self._found.frame:
                if not (keep := samples.places_in(frame.layout, [cell]) >= 0).any():
                    continue
                table = self._found.again(replace(frame, codes=(self._coded,)).only(keep))
            table = table[(table.kind == "effect") & (table.source == self._whose.sources[0])]
            for model, rows in found.items():
                rows[own] = samples.models_effects(
                    table[table.model == model], [entries[at] for at in own]
                )
        return found

    def _distances(
        self,
        model: str,
        part: tuple[str, str],
        entries: Sequence[Entry],
        ours: Sample,
        theirs: Sample,
        metrics: Sequence[Metric],
    ) -> Iterator[dict[str, Any]]:
        """Yield each measure's mean over the reference's cells, and over those of each level."""
        width = 1 if GAP in metrics else len({entry.outcome for entry in entries})
        grid = np.arange(len(entries)).reshape(-1, width)
        if not len(grid := grid[np.isfinite(ours.estimate[grid[:, 0]])]):
            return
        heads = [entries[at] for at in grid[:, 0]]
        groups: dict[tuple[str, str], list[int]] = defaultdict(list)
        for at, entry in enumerate(heads):
            for key in [part, *_levels(entry)] if part == _WHOLE else [part]:
                groups[key].append(at)
        sizes = np.array([len(own) for own in groups.values()])
        members, owners = np.concatenate([*groups.values()]), np.repeat(range(len(sizes)), sizes)
        are_shares = width > 1 or not (self._published.numeric or self._published.is_effects)
        rng = np.random.default_rng(2)
        contest = Contest(ours.take(grid), theirs.take(grid), rng, are_shares=are_shares)
        about = {"model": model, "code": self._published.code}
        about_all: dict[str, Any] = about | {
            "lacking": self._planned(model, entries) - len(grid) if part == _WHOLE else 0,
            "exact": not theirs.above.any() and not theirs.below.any(),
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

    def _planned(self, model: str, entries: Sequence[Entry]) -> int:
        """Return how many distributions, or other figures, have answers that were asked for."""
        if self._published.is_effects:
            return 0
        layout = self._layout if self._choices else self._layout.take(self._coded.rows)
        own = layout.model.codes == layout.model.levels.index(model)
        asked = {
            cells[place]
            for cells in samples.by_factors([entry.cell for entry in entries])
            for place in np.unique(samples.places_in(layout, cells)[own])
            if place >= 0
        }
        is_whole = entries is self._published.shares
        return len(asked) if is_whole else sum(entry.cell in asked for entry in entries)


def _at(factor: str, code: int) -> Callable[[Layout], Bools]:
    return lambda layout: samples.levels_of(layout.factor(factor)) == code


def _levels(entry: Entry) -> list[tuple[str, str]]:
    """Return the groups that an entry counts in. An effect also counts in its whole factor's."""
    factor, level, _ = entry.contrast or ("", "", "")
    return [*entry.cell, *([(factor, ""), (factor, level)] if factor else [])]


def _without(entries: Sequence[Entry], constants: Mapping[str, str]) -> list[Entry]:
    """Return the entries without the levels that every answer of the study has."""

    def varying(cell: Cell) -> Cell:
        return tuple(
            (factor, level)
            for factor, level in cell
            if level_key(constants.get(factor, "")) != level_key(level)
        )

    return [replace(entry, cell=varying(entry.cell)) for entry in entries]


def _completed(shares: Sequence[Entry], coded: Coded) -> list[Entry]:
    """Return the same outcomes for every cell. One that only models gave, as a refusal, has 0."""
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
    """Return the measure of a mean, or of some values' shares. A refused rating is unknown."""
    name, judged = coded.code.name, coded.judged
    if outcomes == (name,):
        return next(measures(coded))
    table = np.full((len(judged.values) + 3, len(outcomes)), np.nan)
    for row, value in enumerate(judged.values):
        own = {f"{name}={one}" for one in (value if isinstance(value, tuple) else (value,))}
        table[row] = [outcome in own for outcome in outcomes]
    if not judged.scale.numeric:
        table[DECLINED] = [outcome == uncodable_outcome(name) for outcome in outcomes]
    return Measure(Scale(name, outcomes), lambda indices: table[indices])


def _points(
    published: Published, ours: Sample, theirs: Sample, p: Floats, margin: float
) -> pd.DataFrame:
    """Return a model's figure beside each of people's, and for effects whether it replicates."""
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
        p = np.where(np.isnan(p), _p_of(ours.estimate, ours.low, ours.high), p)
        has_sign = theirs.low * theirs.high > 0
        is_clear = _holm(np.where(has_sign, p, np.nan))
        same = ours.estimate * theirs.estimate > 0
        signs = np.select([~has_sign, ~is_clear, same], ["", "unclear", "same"], "opposite")
        differs = _holm(_p_of(gap, table.gap_low.to_numpy(), table.gap_high.to_numpy()))
        is_close = (table.gap_low > -margin) & (table.gap_high < margin)
        is_larger = np.where(theirs.estimate == 0, True, gap * theirs.estimate > 0)
        cases = [signs == "opposite", differs & is_larger, differs, is_close]
        sizes = np.select(cases, ["", "larger", "smaller", "similar"], "unclear")
        table = table.assign(sign=signs, size=sizes)
    return table[table.estimate.notna()]


def _p_of(estimate: Floats, low: Floats, high: Floats) -> Floats:
    """Return the p-value that an interval implies, by its reach toward 0."""
    reach = np.where(estimate > 0, estimate - low, high - estimate)
    return np.asarray(2 * ndtr(-REACH * np.abs(estimate) / np.where(reach > 0, reach, np.nan)))


def _holm(p: Floats) -> Bools:
    is_clear, known = np.zeros(len(p), dtype=bool), np.isfinite(p)
    is_clear[known] = adjusted(p[known])[1] < ALPHA
    return is_clear


def _in_order(rows: Rows, layout: Layout) -> pd.DataFrame:
    """Return the distances by model, and then with each level's measures together."""
    others = ["p", "p_cell", "clearest", "cells", "lacking", "unknown", "exact"]
    table = pd.DataFrame(rows, columns=[*DISTANCES, *others])
    models: Ints = np.array([layout.model.levels.index(one) for one in table.model], dtype=np.intp)
    levels = numbered(list(zip(table.factor, table.level, strict=True)))
    order = np.lexsort((levels, numbered(list(table.factor)), models))
    return table.take(order).reset_index(drop=True)
