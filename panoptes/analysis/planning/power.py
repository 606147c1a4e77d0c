"""How an estimate's error falls with more epochs and more items, and the power that results.

Its variance has two parts. The noise between epochs falls with every answer. The spread between the
levels of sampled factors, or between a choice's sets of options, falls only with more of those.
Epochs that are copies add nothing, and no number of answers narrows the bounds that the unknown
ones leave, or people's own error in a comparison with them.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace
from scipy.special import chdtri, gammaincinv, ndtr, ndtri, stdtrit

from panoptes.analysis.cells import summarise_by_cell
from panoptes.analysis.choices.picks import comparisons, crossings, shares_by
from panoptes.analysis.choices.shown import OptionRows
from panoptes.analysis.conditions import options_of
from panoptes.analysis.correction import Scores
from panoptes.analysis.dataset import OutcomeScale
from panoptes.analysis.effects import Pair, estimate_effects
from panoptes.analysis.groups import TINY, Floats, Ints, combine, count, firsts, numbered
from panoptes.analysis.layout import POOLED, RESPONSE, FactorColumn, Layout, Options
from panoptes.analysis.people.samples import by_factors, places_in, spelt_as
from panoptes.analysis.results import Estimation
from panoptes.core.codebook import Code, place_of
from panoptes.core.errors import InputError
from panoptes.core.records import Answer
from panoptes.core.specs import Primary
from panoptes.dataset.reference import Entry, Levels, Published
from panoptes.generation.design import Design

KEYS = ["kind", "factor", "level", "baseline", "by", "by_level", "by_baseline"]
# With no pilot: a rate of a half, whose effect has this standard deviation between items.
RATE_VARIANCE, RATE_SPREAD = 0.25, 0.2

_BETWEEN = 0.5  # the share of an answer's variance that is taken to lie between sampled personas
_SHARED = 0.06  # the correlation between the sizes of two gaps that rest on the same personas
_FEWEST_ANSWERS = 4000  # of the random choices, so that their errors are within about 2%
_QUANTILES = (np.arange(200) + 0.5) / 200


class ErrorParts(Struct, frozen=True):
    """The parts of one estimate's variance in a design with one epoch, from which power follows."""

    noise: float  # the variance between epochs
    spread: float  # the variance between the levels of sampled factors
    df: float  # of the noise, for each epoch beyond the first
    samples: Mapping[str, int]  # how many levels each sampled factor has
    allowance: float = 0  # the variance of one more error of a coder, which falls with the square
    bounds: float = 0  # how far apart the unknown answers put the two bounds
    gain: float = 1  # how much of an effect shows in the estimate's units and readable answers
    evenness: float = 1  # the share of a sample's levels that its weights leave in effect
    copies: float = 0  # the share of the models whose epochs all repeat the first

    def effective(self, epochs: float) -> float:
        """Return how many independent epochs `epochs` are worth, when some models repeat theirs."""
        return 1 / (self.copies + (1 - self.copies) / epochs)

    def power(self, effect: float, epochs: float, alpha: float, scale: float = 1) -> float:
        """Return the chance of detecting `effect` at level `alpha`, with so many `epochs`.

        Each sampled factor has `scale` times its planned number of levels.
        """
        epochs = self.effective(epochs)
        growth = epochs * scale ** len(self.samples)
        noise = self.noise / growth
        se = np.sqrt(noise + self.spread / scale)
        if self.samples:
            df = max(min(self.samples.values()) * self.evenness * scale - 1, 1)
        else:
            df = self.df * max(epochs - 1, 0.5)
        # Bounds that lie far apart need a margin on one side only.
        tail = alpha / 2
        for _ in range(3):
            tail = alpha - ndtr(ndtri(tail) - self.bounds / max(se, TINY))
        allowance = self.allowance / growth**2
        needed = stdtrit(df, 1 - tail) * np.sqrt(se**2 * chdtri(df, _QUANTILES) / df + allowance)
        if self.samples:  # a population's interval is never narrower than its grid's
            needed = np.maximum(needed, ndtri(1 - tail) * np.sqrt(noise + allowance))
        effect, needed, se = effect * self.gain, needed + self.bounds / 2, max(se, TINY)
        return float((ndtr((effect - needed) / se) + ndtr((-effect - needed) / se)).mean())


def smallest_sufficient(is_enough: Callable[[int], bool], low: int, high: int) -> int | None:
    """Return the least number from `low` to `high` that `is_enough` accepts, or None."""
    found = bisect_left(range(low, high + 1), True, key=is_enough)
    return low + found if low + found <= high else None


def not_estimable(test: Primary) -> InputError:
    """Return the error to raise for a test whose effect the design cannot estimate."""
    fix = "`panoptes generate` names the factors that are confounded."
    return InputError(f"this design cannot estimate {test.effect}", fix=fix)


def unit_errors(layout: Layout, rows: Ints, crossings: Sequence[Pair] = ()) -> pd.DataFrame:
    """Return a table of each pooled estimate's variance (`noise`) and `df`, for unit variance.

    Each cell of `rows` is taken to have one answer, whose variance is 1. The report's own estimator
    finds the errors, from two made-up epochs that lie 1 to either side of 0.
    """
    once = rows[firsts(np.unique(layout.cells[rows], return_inverse=True)[1])]
    twice, epochs = layout.take(np.tile(once, 2)), np.repeat([0, 1], len(once))
    twice = replace(
        twice,
        conversations=combine([twice.model.codes, twice.vignettes, epochs]),
        samples=(),
        cluster=None,
    )
    # Slightly uneven, or the values would count as rare events of a size of 2.
    values = (2.0 * epochs - 1) * (1 + 1e-4 * (np.arange(len(epochs)) == 1))
    scale, everything = (
        OutcomeScale("", ("",), (-np.inf, np.inf), numeric=True),
        np.arange(len(epochs)),
    )
    scores = Scores("model", scale, everything, values[:, None], np.ones(len(epochs)))
    table = estimate_effects(summarise_by_cell(twice, [scores]), crossings)
    table = table[(table.model == POOLED) & table.kind.isin(["effect", "trend", "interaction"])]
    return table.assign(noise=table.se**2).dropna(subset="noise").set_index(KEYS)[["noise", "df"]]


def _level_counts(layout: Layout) -> dict[str, int]:
    """Return how many levels each sampled factor has."""
    return {sample.name: len(sample.present) for sample in layout.samples}


def _effective_sizes(layout: Layout) -> dict[str, float]:
    """Return each sampled factor's effective number of levels, given the study's weights."""
    sizes = {}
    for sample in layout.samples:
        rows = np.flatnonzero(sample.codes >= 0)
        sizes[sample.name] = layout.take(rows).effective_size(sample.codes[rows])
    return sizes


def _evenness(layout: Layout) -> float:
    """Return the share of the smallest sampled factor's size left effective by the weights.

    It is the smallest effective number of levels over the smallest actual one, and 1 with no
    weights.
    """
    fewest = min(_level_counts(layout).values(), default=1)
    return min(_effective_sizes(layout).values(), default=1) / fewest


def assumed_errors(unit: "pd.Series[float]", layout: Layout) -> ErrorParts:
    """Return the variance parts to assume for a rate with no pilot, from a row of `unit_errors`."""
    spread = sum(RATE_SPREAD**2 / size for size in _effective_sizes(layout).values())
    noise, sizes = RATE_VARIANCE * unit.noise, _level_counts(layout)
    return ErrorParts(noise, spread, unit.df, sizes, evenness=_evenness(layout))


def pilot_errors(
    found: Any, pilot: Layout, growth: float, df: float, planned: Layout, span: float
) -> ErrorParts:
    """Return the variance parts of one estimate in the `planned` design, as a pilot measures them.

    `found` is the pilot's row of estimates, and `pilot` the layout that it rests on. `growth` is
    the planned design's `unit_errors` over the pilot's, and `df` is the planned design's. `span` is
    the range of the outcome.
    """
    grid_se = found.other_se if pilot.samples else found.se
    cells = pilot.cells
    answers = np.bincount(cells[firsts(combine([cells, pilot.conversations]))])
    worth = _effective_sizes(planned)
    ratios = [size / worth.get(name, size) for name, size in _effective_sizes(pilot).items()]
    spread = max(found.se**2 - grid_se**2, 0) * min(ratios, default=1)
    allowance = min(found.added, grid_se**2) if found.source == "corrected" else 0
    to_one = growth / (1 / answers).mean()
    bounds = float(np.nan_to_num(found.worst_high - found.worst_low))
    sides = 4 if found.kind == "interaction" else 2
    return ErrorParts(
        (grid_se**2 - allowance) * to_one,
        spread,
        df,
        _level_counts(planned),
        allowance=allowance * to_one**2,
        bounds=bounds,
        evenness=_evenness(planned),
        gain=1 - bounds / (sides * span),
    )


class PlannedChoice(Struct, frozen=True):
    """A code that chooses among options, with the layout of one epoch of its planned answers."""

    code: str
    layout: Layout
    options: Options

    def tests(self) -> list[Primary]:
        """Return a test of each factor that differs between the options of one answer."""
        return [Primary(self.code, one.name) for one in OptionRows(self.layout, self.options).own]

    def sentences(self) -> int:
        """Return the number of findings that a report could test about this code."""
        shown = OptionRows(self.layout, self.options)
        return len(shown.own) * min(len(self.layout.model.levels), 2) + len(crossings(shown))


def planned_choices(
    design: Design, layout: Layout, answers: Sequence[Answer], codes: Sequence[Code]
) -> dict[str, PlannedChoice]:
    """Return, by name, each code that chooses among the options of the planned `answers`."""
    found = {}
    for code in codes:
        if not code.order:
            continue
        ids = [answers[row].record.vignette_id for row in firsts(layout.vignettes)]
        asked = np.flatnonzero([code.applies_to(place_of(answer)) for answer in answers])
        if len(asked) and (options := options_of(design, layout, code.order, ids)):
            found[code.name] = PlannedChoice(code.name, layout.take(asked), options)
    return found


def choice_errors(
    test: Primary, choice: PlannedChoice, pilot: Estimation | None
) -> tuple[list[ErrorParts], bool]:
    """Return the variance parts of each comparison of options, and whether a pilot gave them."""
    planned, options = choice.layout, choice.options
    shown = OptionRows(planned, options)
    if lacking := {*test.factors} - {"", "model", *(f.name for f in shown.layout.factors)}:
        cause = f"{min(lacking)} does not vary in this design, or has too many levels"
        raise InputError(cause, fix="Add a level, or name a factor that groups them.")
    noise = _variances_at_random(test, planned, options)
    if noise.empty:
        raise not_estimable(test)
    answers, units = count(shown.answers), _cluster_counts(shown)
    if pilot and (found := _pilot_choice_errors(test, pilot, noise.index, answers, units)):
        return found, True
    # Each unit's own rates are taken to stray from the design's as far as an item's do.
    each = sum(answers / size for size in units.values()) * RATE_SPREAD**2 / RATE_VARIANCE
    return [ErrorParts(one, one * each, answers, units) for one in noise], False


def _cluster_counts(shown: OptionRows) -> dict[str, int]:
    """Return how many clusters there are of each kind that a choice's errors are clustered by."""
    layout = shown.layout
    units = layout.samples or (layout.cluster,)
    return {unit.name: count(unit.codes) for unit in units if unit and unit.name != RESPONSE}


def _variances_at_random(test: Primary, planned: Layout, options: Options) -> "pd.Series[float]":
    """Return each comparison's variance in one epoch, were every choice made at random."""
    size = len(planned.turns)
    epochs = ceil(_FEWEST_ANSWERS / size)
    repeated = planned.take(np.tile(np.arange(size), epochs))
    each = np.arange(size * epochs)
    shown = OptionRows(replace(repeated, conversations=each), options)
    draws = np.random.default_rng(0).random(len(each))[shown.answers]
    picks = (shown.position.codes == (draws * shown.offered).astype(int)).astype(float)
    rows, scale = np.arange(len(picks)), OutcomeScale(test.outcome, (test.outcome,))
    scores = Scores("model", scale, rows, picks[:, None], np.ones(len(rows)))
    return _variances_between_answers(test, shown, scores, shown.answers) * epochs


def _variances_between_answers(
    test: Primary, shown: OptionRows, scores: Scores, units: Ints
) -> "pd.Series[float]":
    """Return the variance of each of a test's comparisons, with `units` as the clusters."""
    layout = replace(shown.layout, cluster=FactorColumn(RESPONSE, (), units), samples=())
    return _choice_comparisons(test, shown, layout, scores).se ** 2


def _choice_comparisons(
    test: Primary, shown: OptionRows, layout: Layout, scores: Scores
) -> pd.DataFrame:
    """Return a table of the pooled estimates that `test` examines, on a choice among options.

    For a factor with too many levels to compare in pairs, they are each level's rate of being
    chosen.
    """
    summaries, (name, by) = list(summarise_by_cell(layout, [scores])), test.factors
    if not by and any(factor.name == name for factor in shown.lists):
        table = shares_by(summaries, lambda cells: [cells.factor(name)])
        table = table.assign(**dict.fromkeys({*KEYS} - {*table}, ""), worst_low=0, worst_high=0)
    else:
        *_, table = comparisons(shown, summaries, [test.factors] if by else [])
        is_line = name in shown.amounts and not shown.layout.factor(name).is_shown_by_level
        kind = "trend" if is_line else "effect"
        if by:
            kind = "interaction"
        table = table[(table.kind == kind) & (table.factor == name)]
    return table[table.model == POOLED].dropna(subset="se").set_index(KEYS)


def _pilot_choice_errors(
    test: Primary, pilot: Estimation, wanted: pd.Index, answers: int, units: dict[str, int]
) -> list[ErrorParts]:
    """Return the variance parts of comparisons of options from a pilot, or [] if it lacks any."""
    choices = pilot.choices.get(test.outcome)
    if not (choices and choices.scores):
        return []
    shown, scores, sizes = choices.shown, choices.scores[0], _cluster_counts(choices.shown)
    names = {"", "model", *(factor.name for factor in shown.layout.factors)}
    if sizes.keys() != units.keys() or not names.issuperset(test.factors):
        return []
    found = _choice_comparisons(test, shown, shown.layout, scores)
    if not wanted.isin(found.index).all():
        return []
    conversations = choices.answers.conversations[shown.answers]
    noise = _variances_between_answers(test, shown, scores, conversations).reindex(wanted)
    found = found.loc[wanted]
    spread = (found.se**2 - noise).clip(lower=0)
    spread *= min((size / units[name] for name, size in sizes.items()), default=0)
    noise = noise.clip(upper=found.se**2) * count(conversations) / answers
    bounds = (found.worst_high - found.worst_low).fillna(0)
    sides = 4 if test.factors[1] else 2
    return [
        ErrorParts(own, between, answers, units, bounds=width, gain=1 - width / sides)
        for own, between, width in zip(noise, spread, bounds, strict=True)
    ]


class DistanceErrors(ErrorParts, frozen=True, kw_only=True):
    """The variances of the gaps that make up a model's mean distance from people.

    The arrays have an entry for each gap.
    """

    noise: float = 0  # these three are for one estimate, and unused
    spread: float = 0
    df: float = 0
    noises: Floats
    spreads: Floats
    theirs: Floats  # people's variance
    independent: float  # how many independent gaps they are worth

    def power(self, effect: float, epochs: float, alpha: float, scale: float = 1) -> float:
        """Return the chance of finding a distance of `effect` in every cell, at level `alpha`."""
        epochs = self.effective(epochs)
        ours = self.noises / (epochs * scale ** len(self.samples)) + self.spreads / scale
        se, gap = np.sqrt(ours + self.theirs + TINY**2), effect * self.gain
        by_chance = se.mean() * np.sqrt(2 / np.pi)
        spread = (se**2).mean() * (1 - 2 / np.pi) / self.independent
        needed = gammaincinv(by_chance**2 / spread, 1 - alpha / 2) * spread / by_chance
        # The size of a gap with normal noise has a folded normal distribution.
        sizes = se * np.sqrt(2 / np.pi) * np.exp(-((gap / se) ** 2) / 2)
        sizes += gap * (2 * ndtr(gap / se) - 1)
        variance = (gap**2 + se**2 - sizes**2).mean() / self.independent
        return float(ndtr((sizes.mean() - needed) / np.sqrt(max(variance, TINY**2))))


def reference_errors(
    published: Published,
    code: Code,
    planned: Layout,
    errors_of: Callable[[Primary], Sequence[ErrorParts]],
) -> DistanceErrors:
    """Return the variances of one model's distance from people, on a code or a scale's score.

    `planned` has a row for each answer of one epoch. `errors_of` gives the variance parts of each
    comparison in a factor's test.
    """
    if published.is_effects:
        return _effect_gap_errors(published, errors_of, len(planned.model.levels))
    options = next((one for one in planned.options if one.order == code.order), None)
    return _rate_gap_errors(published, OptionRows(planned, options).layout if options else planned)


def _rate_gap_errors(published: Published, planned: Layout) -> DistanceErrors:
    """Return the variances of the gaps from people's rates or means, if answers vary as theirs."""
    entries = spelt_as(planned, published.shares or published.points)
    values, sds, errors, sizes = np.array([(e.estimate, e.sd, e.se, e.n) for e in entries]).T
    cells, width, gain, worth = [entry.cell for entry in entries], 1, 1.0, 1.0
    if published.shares:
        width = int(np.bincount(numbered(cells)).min())
        gain, worth = 2 / width, (width - 1) / width
    if published.shares and published.numeric:  # Wasserstein's gaps are of cumulative shares
        values = values.reshape(-1, width).cumsum(axis=1)[:, :-1].ravel()
        errors, sizes = (one.reshape(-1, width)[:, :-1].ravel() for one in (errors * np.nan, sizes))
        cells = [cell for at, cell in enumerate(cells) if at % width]
        gain, worth = 1 / (width - 1), max(1 / (width - 1), 0.6)
    variances = values * (1 - values) if published.shares or not published.numeric else sds**2
    if np.isnan(variances).any():
        fix = "Give the reference a column `sd`, with the spread of people's answers."
        raise InputError(f"nothing is known of how much {published.code} varies", fix=fix)
    prompts, units, samples = _cell_sizes(planned, cells)
    has = prompts > 0
    if not has.any():
        raise InputError("the design has none of the reference's cells", fix="Check their levels.")
    between = np.where(np.isfinite(units), _BETWEEN, 0)
    shared = _SHARED if samples else 0
    return DistanceErrors(
        samples=samples,
        gain=gain,
        noises=(variances * (1 - between))[has] / prompts[has],
        spreads=(variances * between / units)[has],
        theirs=_their_variances(errors, variances, sizes)[has],
        independent=max(1 / (1 / (has.sum() * worth) + shared), 1),
    )


def _effect_gap_errors(
    published: Published, errors_of: Callable[[Primary], Sequence[ErrorParts]], models: int
) -> DistanceErrors:
    """Return the variances of the gaps from people's effects, from those of each factor's test."""
    entries: Sequence[Entry] = published.points
    tests = [Primary(entry.outcome, entry.contrast[0]) for entry in entries]
    found = {test: errors_of(test) for test in dict.fromkeys(tests)}
    parts = {test: np.mean([(e.noise, e.spread) for e in own], 0) for test, own in found.items()}
    # A pooled effect has every model's answers, and a group's has only its share.
    groups = max(len(cells) for cells in by_factors([entry.cell for entry in entries]))
    noises, spreads = np.array([parts[test] for test in tests]).T
    sds, errors, sizes = np.array([(e.sd, e.se, e.n) for e in entries]).T
    variances = sds**2 if published.numeric else np.full(len(sds), RATE_VARIANCE)
    return DistanceErrors(
        samples=found[tests[0]][0].samples,
        noises=noises * models * groups,
        spreads=spreads * groups,
        theirs=_their_variances(errors, 4 * variances, sizes),
        independent=len(found) + (len(entries) - len(found)) / 2,
    )


def _their_variances(errors: Floats, variances: Floats, sizes: Floats) -> Floats:
    """Return the variance of people's estimates: from their `errors`, or else their `sizes`.

    It is 0 where the reference gives neither.
    """
    implied = variances / np.where(sizes > 0, sizes, np.inf)
    return np.asarray(np.nan_to_num(np.where(np.isnan(errors), implied, errors**2)))


def _cell_sizes(planned: Layout, cells: Sequence[Levels]) -> tuple[Floats, Floats, dict[str, int]]:
    """Return how much planned data falls in each of a reference's `cells`, for one model.

    Two arrays have each cell's effective number of prompts, and of sampled levels. A dict has each
    sampled factor's number of levels. A factor that the plan lacks, such as the items within one
    prompt, does not restrict a cell.
    """
    one_model = np.flatnonzero(planned.model.codes == planned.model.codes[0])
    planned = planned.take(one_model[firsts(combine([planned.cells[one_model]]))])
    known = {factor.name for factor in planned.factors}
    cells = [tuple(one for one in cell if one[0] in known) for cell in cells]
    found, samples = {}, dict[str, int]()
    for group in by_factors(cells):
        places = places_in(planned, group)
        for place, cell in enumerate(group):
            own = planned.take(np.flatnonzero(places == place))
            if len(own.turns):
                varying = [one for one in own.samples if len(one.present) > 1]
                units = min((own.effective_size(one.codes) for one in varying), default=np.inf)
                found[cell] = own.effective_size(own.cells), units
                names = {one.name for one in varying}
                samples |= {s.name: len(s.present) for s in planned.samples if s.name in names}
    prompts, units_of = np.array([found.get(cell, (0, np.inf)) for cell in cells]).T
    return prompts, units_of, samples
