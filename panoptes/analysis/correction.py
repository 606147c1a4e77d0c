"""From codes to scores: people's, the automatic coder's, and the second corrected by the first.

The correction is prediction-powered inference with a tuned weight (PPI++). People's codes are
predicted from the coder's and from the conditions, and each response then scores

    prediction + (people's code - prediction) / p    where people coded it, with probability p
    prediction                                       elsewhere

A good coder gets a weight near 1, and a useless one near 0, which leaves people's own estimate.
At a chance of 1 people's code stands. At 0 the coder's does, but it is bounded like an unknown one.
Answers that the coder left unread go through the same formula, by themselves. What is still unknown
has a lowest and a highest score.
"""

from collections.abc import Callable, Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from panoptes.analysis.dataset import (
    DECLINED,
    UNCODED,
    UNRESOLVED,
    OutcomeScale,
    Source,
    uncodable_outcome,
)
from panoptes.analysis.frame import AnswerState, Coded
from panoptes.analysis.groups import Bools, Floats, Ints, combine
from panoptes.analysis.layout import Layout

MARGIN = 0.2  # of a rate: a smaller effect is as good as none, unless the study says otherwise
_CHECKS_PER_TERM = 10  # with fewer, the conditions would add more noise than they explain
_PLACES = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")


class Checks(Struct, frozen=True):
    """How corrected scores depend on the sample of responses that people coded.

    The arrays have a row for each response.

    The columns of `design` are 0 unless the response had a chance `p` between 0 and 1. They are
    then 1, `p`, whether it was checked, and the variance that an error in it would bring.
    """

    design: Floats
    misses: Floats  # the variance that the errors which were found did bring, for a range of 1
    unseen: Floats  # for each outcome, the square of a gross error that the check may have missed


class Scores(Struct, frozen=True):
    """Each response's scores on one code's outcomes, by people, the automatic coder or both.

    The responses are those at `rows` of a layout.
    """

    source: Source
    scale: OutcomeScale
    rows: Ints
    values: Floats  # a column for each outcome; NaN where the response has no known code
    weights: Floats  # 1 / the chance that the response was coded
    ends: tuple[Floats, Floats] | None = None  # the lowest and highest scores, if any is unknown
    unbounded: bool = False  # `ends` only mark the unknown scores, which could be any number
    checks: Checks | None = None
    exact: bool = False  # all epochs are copies of one
    respondents: Ints | None = None  # whose answers are averaged, for a score on a scale

    @property
    def known(self) -> Bools:
        """Return whether each response has a score."""
        return ~np.isnan(self.values[:, 0])


class Measure(Struct, frozen=True):
    """A code's outcomes, with a function that turns each answer's value into scores on them.

    `score` takes the index of each answer's value, and gives NaN where that has no score.
    """

    scale: OutcomeScale
    score: Callable[[Ints], Floats]

    def margin(self, coded: Coded) -> float:
        """Return the default margin, below which an effect is too small to matter.

        It is fixed for a rate. For a rating or a number it is half the standard deviation or, if
        nothing varies, a fixed share of the range.
        """
        if not self.scale.numeric:
            return MARGIN
        respondents = coded.items.respondents if coded.items else None
        scores = known_scores(self.score(coded.final)[:, 0], respondents)
        lowest, highest = self.scale.bounds
        return float(
            scores.std() / 2 if len(np.unique(scores)) > 1 else MARGIN * (highest - lowest)
        )


def known_scores(values: Floats, respondents: Ints | None) -> Floats:
    """Return the `values` that are not NaN or, given `respondents`, each one's mean of them."""
    is_known = ~np.isnan(values)
    if respondents is None:
        return values[is_known]
    own = combine([respondents[is_known]])
    return np.asarray(np.bincount(own, values[is_known]) / np.bincount(own))


def rank_outcome(code: str) -> str:
    """Return the name of the outcome that is a numeric code's rank among all the answers."""
    return f"rank({code})"


def is_position(outcome: str) -> bool:
    """Return whether an outcome is the choice of some position among shuffled options."""
    return outcome.startswith("position(") and ")=" in outcome


def measures(coded: Coded) -> Iterator[Measure]:
    """Yield each way to score a code: its values or its number, its ranks, and its refusals."""
    judged, name = coded.judged, coded.code.name
    refuses = any(DECLINED in own for own in (coded.machine, coded.human, *coded.people))
    refusal = OutcomeScale(name, (uncodable_outcome(name),))
    if coded.code.order:  # what it chose is scored with a row for each option
        if refuses:
            yield _by_value(refusal, np.zeros((len(judged.values), 1)), 1)
        return
    scale, table = judged.scale, judged.outcomes(np.arange(len(judged.values)))
    if not scale.numeric and refuses:  # a refusal is one more value of a choice, and no number
        both = replace(refusal, outcomes=(*scale.outcomes, *refusal.outcomes))
        yield _by_value(both, np.pad(table, ((0, 0), (0, 1))), np.eye(table.shape[1] + 1)[-1])
        return
    yield _by_value(scale, table)
    if coded.code.kind == "number":
        final = coded.final
        given = np.sort(table[final[final >= 0], 0])
        places = given.searchsorted(table, "left") + given.searchsorted(table, "right")
        ranks = OutcomeScale(name, (rank_outcome(name),), numeric=True)
        yield _by_value(ranks, places / (2 * max(len(given), 1)))
    if refuses:
        yield _by_value(refusal, np.zeros_like(table), 1)


def _by_value(scale: OutcomeScale, table: Floats, refusal: Floats | float = np.nan) -> Measure:
    """Return a measure that scores each value by its row of `table`, and a refusal as `refusal`."""
    rows = np.vstack([table, np.full((3, table.shape[1]), np.nan)])
    rows[DECLINED] = refusal
    return Measure(scale, lambda indices: rows[indices])


def position_measure(coded: Coded) -> Measure:
    """Return a measure with an outcome for each position: 1 if chosen or else 0, minus chance."""
    assert coded.positions
    places, name = coded.positions.places, coded.code.name
    offered = (places >= 0).sum(axis=1)[:, None]
    positions = np.arange(offered.max())
    names = [_PLACES[n] if n < len(_PLACES) else f"number {n + 1}" for n in positions]
    outcomes = tuple(f"position({name})={one}" for one in names)
    chances = (positions < offered) / np.maximum(offered, 1)

    def score(indices: Ints) -> Floats:
        """Return a column for each position, given the value that each answer chose."""
        chosen = places[np.arange(len(places)), np.maximum(indices, 0)][:, None]
        scores = ((chosen == positions) - chances) * ((chosen >= 0) & (indices >= 0)[:, None])
        return np.where(np.isin(indices, (UNCODED, UNRESOLVED))[:, None], np.nan, scores)

    bounds = -chances.max(), 1 - 1 / offered.max()
    return Measure(OutcomeScale(name, outcomes, bounds, mirrored=len(outcomes) == 2), score)


class Provenance(Struct, frozen=True, kw_only=True):
    """Who coded a code's answers, and how often people found the automatic coder wrong."""

    sources: tuple[Source, ...]  # first the one that findings are tested on
    checks: int  # the answers that both the automatic coder and people coded
    errors: int  # those of them in which people found it wrong
    unchecked: Bools  # for each answer, whether the coder's word stands with no chance of a check
    estimated: Bools  # whether it is unread, and people's sample of such answers stands for it


def provenance(coded: Coded) -> Provenance:
    """Return who coded a code's answers, and how often people found the automatic coder wrong.

    If people checked only some answers and found no error, findings are tested on the automatic
    coder's uncorrected codes.
    """
    is_read = ~np.isin(coded.machine, (UNCODED, UNRESOLVED)) & (coded.states != AnswerState.REFUSED)
    is_checked = coded.human != UNCODED
    agrees = coded.human == coded.machine
    for given in coded.people:
        agrees |= (coded.human == UNRESOLVED) & (given == coded.machine)
    both = is_read & is_checked
    errors = int((both & ~agrees).sum())
    sources: tuple[Source, ...]
    if is_checked.any() and not (is_read & ~is_checked).any():
        sources = ("human", "model") if is_read.any() else ("human",)
    elif both.any():
        sources = ("corrected", "model", "human") if errors else ("model", "corrected", "human")
    else:
        sources = ("model",)
    estimated = np.isin(coded.machine, (UNCODED, UNRESOLVED)) & (coded.chances > 0)
    estimated &= coded.chances < 1
    # A handful of checks would say less of the unread answers than their bounds do.
    is_enough = (estimated & is_checked).sum() >= _CHECKS_PER_TERM
    return Provenance(
        sources=sources,
        checks=int(both.sum()),
        errors=errors,
        unchecked=is_read & ~is_checked & (coded.chances == 0),
        estimated=estimated & (is_enough or sources[0] == "human"),
    )


def scores_of(
    layout: Layout, coded: Coded, measure: Measure, whose: Provenance
) -> Iterator[Scores]:
    """Yield a code's scores on `measure` from each source: people, the coder, or both combined."""
    scorer = _SourceScorer(layout, coded, measure)
    for source in whose.sources:
        if source == "human":
            found = scorer.by_people(leads=source == whose.sources[0])
        else:
            found = scorer.by_coder(source, whose)
        if found.known.any():
            yield found


class _SourceScorer:
    """Scores one code on one measure, from people's codes, the automatic coder's or both.

    Scores are held as a stack of three arrays, called layers: each score if it is known, the lowest
    that it could be, and the highest.
    """

    def __init__(self, layout: Layout, coded: Coded, measure: Measure) -> None:
        """Score the coder's and people's codes on `measure`, before any correction."""
        self._layout, self._coded, self._scale = layout, coded, measure.scale
        self._checked = coded.human != UNCODED
        self._chances = np.where(self._checked & (coded.chances == 0), 1, coded.chances)
        guess, truth = measure.score(coded.machine), measure.score(coded.human)
        self._read = ~np.isnan(guess[:, 0])
        # An open end is marked by a value far past any that was given, and is never reported.
        farthest = 1.0
        if np.isinf(self._scale.bounds).any():
            farthest += np.abs(np.nan_to_num(np.array(coded.judged.values, float))).max(initial=0)
        self._ends = np.clip(self._scale.bounds, -farthest, farthest)
        self._ends = np.where(np.isfinite(self._scale.bounds), self._scale.bounds, self._ends)
        self._guess, self._truth = self._layers(guess), self._layers(truth)
        disputes = np.flatnonzero(coded.human == UNRESOLVED)
        if len(disputes) and coded.people:
            self._settle(disputes, measure)

    def _layers(self, scores: Floats) -> Floats:
        """Return `scores` stacked with two copies, whose NaNs are the lowest and highest score."""
        is_unknown = np.isnan(scores)
        return np.array([scores, *(np.where(is_unknown, end, scores) for end in self._ends)])

    def _settle(self, disputes: Ints, measure: Measure) -> None:
        """Give each answer on which people disagreed the mean of their scores.

        Its lower and upper bounds are the lowest and the highest of their scores.
        """
        people = self._coded.people
        given = np.array([self._layers(measure.score(own)[disputes]) for own in people])
        spoke = np.array([own[disputes] != UNCODED for own in people])[:, :, None]
        voices = spoke.sum(axis=0)
        mean = np.where(spoke, given[:, 0], 0).sum(axis=0) / np.maximum(voices, 1)
        low = np.where(spoke, given[:, 1], np.inf).min(axis=0)
        high = np.where(spoke, given[:, 2], -np.inf).max(axis=0)
        self._truth[:, disputes] = np.where(voices > 1, [mean, low, high], self._truth[:, disputes])

    def by_people(self, *, leads: bool) -> Scores:
        """Return the scores from people's codes alone, weighted by the chance of being coded.

        If findings are tested on them (`leads`), the answers that people had no chance to code are
        unknown.
        """
        coded, checked = self._coded, self._checked
        is_refused = coded.states == AnswerState.REFUSED
        kept = np.flatnonzero(checked | is_refused | ((self._chances == 0) & leads))
        layers = np.where(is_refused[kept, None], self._guess[:, kept], self._truth[:, kept])
        layers[0, (coded.human[kept] == UNRESOLVED) & leads] = np.nan
        weights = 1 / np.where(checked, self._chances, 1)[kept]
        return self._scores("human", kept, layers, weights, None)

    def by_coder(self, source: Source, whose: Provenance) -> Scores:
        """Return the automatic coder's scores, with gaps filled or errors corrected by people."""
        layers, checked, chances = self._guess.copy(), self._checked, self._chances
        is_open = ~self._read | (source == "corrected")
        layers[:, is_open & checked] = self._truth[:, is_open & checked]
        if source == "corrected":  # nothing says how far the coder erred where nobody could check
            layers[1:, whose.unchecked] = self._ends[:, None, None]
        is_sampled = is_open & self._read & (chances > 0) & (chances < 1)
        is_usable = checked & ~np.isnan(self._truth[0, :, 0])
        groups = [
            np.flatnonzero(own) for own in (is_sampled, whose.estimated) if (own & is_usable).any()
        ]
        checks = None
        if groups:
            size, outcomes = layers.shape[1:]
            checks = Checks(np.zeros((size, 4)), np.zeros((size, outcomes)), np.zeros(outcomes))
            for rows in groups:
                self._correct(layers, checks, rows, is_usable[rows])
        return self._scores(source, np.arange(len(chances)), layers, np.ones(len(chances)), checks)

    def _correct(self, layers: Floats, checks: Checks, rows: Ints, is_usable: Bools) -> None:
        """Replace the scores in `layers` at `rows` by ones corrected with people's sample.

        What the correction rests on is written into `checks`. `is_usable` marks the rows to which
        people gave a score.
        """
        checked, guess = self._checked[rows], np.nan_to_num(self._guess[0, rows])
        truth = np.nan_to_num(self._truth[0, rows])
        # The draw holds more or fewer of these answers than its chances say, so scale it to them.
        weights = checked / self._chances[rows]
        chances = np.minimum(self._chances[rows] * weights.sum() / len(rows), 1)
        weights *= len(rows) / weights.sum()

        seen = truth[is_usable]
        if self._read[rows[0]]:  # the coder read all of `rows`, or none
            seen = np.vstack([seen, guess])
        spread = np.ptp(seen, axis=0)
        extent = np.where(spread > 0, spread, 1) if self._scale.numeric else np.ones(len(spread))
        terms = _predictors(self._layout.take(self._coded.rows[rows]), is_usable)
        predicted, trust = _predict(terms, guess / extent, truth / extent, weights * is_usable)
        predicted *= extent
        misses = self._truth[:, rows[checked]] - predicted[checked]
        layers[:, rows] = predicted
        layers[:, rows[checked]] += misses * weights[checked, None]

        gross = (1 - chances) / chances**2
        checks.design[rows] = np.column_stack([np.ones(len(rows)), chances, checked, gross])
        checks.misses[rows[checked]] = np.nan_to_num(misses[0] / extent) ** 2 * gross[checked, None]
        unseen = (trust * spread) ** 2 / 2 if self._scale.numeric else extent
        np.maximum(checks.unseen, unseen, out=checks.unseen)

    def _scores(
        self, source: Source, kept: Ints, layers: Floats, weights: Floats, checks: Checks | None
    ) -> Scores:
        """Return the `Scores` of the answers `kept`, from a stack of scores and their bounds."""
        values, low, high = layers
        is_unknown = np.isnan(values[:, 0])
        ends = (low, high) if is_unknown.any() or (low < high).any() else None
        is_open = np.isinf(self._scale.bounds).any()
        unbounded = bool(is_open and (high - low >= np.ptp(self._ends)).any())
        rows, exact, items = self._coded.rows[kept], self._coded.exact, self._coded.items
        respondents = items.respondents[kept] if items else None
        return Scores(
            source, self._scale, rows, values, weights, ends, unbounded, checks, exact, respondents
        )


def _predictors(layout: Layout, checked: Bools) -> Floats:
    """Return the regressors that predict people's codes: as many as the checked answers allow."""
    columns = [np.ones(len(checked))]
    for factor in (layout.model, *(f for f in layout.factors if f.is_shown_by_level)):
        levels = factor.present[1:]
        if (len(columns) + len(levels)) * _CHECKS_PER_TERM <= checked.sum():
            columns += [factor.codes == level for level in levels]
    return np.column_stack(columns)


def _predict(terms: Floats, guess: Floats, truth: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return people's codes as predicted by weighted least squares, and the coder's weight.

    A checked response is predicted without itself, so its residual is as large as any other's. A
    slight ridge leans toward taking the coder at its word where the checks say nothing.
    """
    rows = np.flatnonzero(weights)
    weights = weights[rows] / weights[rows].mean()
    ridge = np.diag([1e-9, *[0.25] * terms.shape[1]])
    predicted, trust = guess.copy(), np.ones(guess.shape[1])
    for outcome in range(guess.shape[1]):
        design = np.column_stack([terms, guess[:, outcome]])
        errors = (truth - guess)[rows, outcome]
        solver = np.linalg.solve((design[rows].T * weights) @ design[rows] + ridge, design[rows].T)
        slopes = solver @ (weights * errors)
        leverage = np.einsum("ij,ji->i", design[rows], solver) * weights
        predicted[:, outcome] += design @ slopes
        left_out = (errors - design[rows] @ slopes) / np.maximum(1 - leverage, 1e-6)
        predicted[rows, outcome] = truth[rows, outcome] - left_out * (len(rows) > 1)
        trust[outcome] += slopes[-1]
    return predicted, np.clip(trust, 0, 1)
