"""The three sources of scores: people, the automatic coder, and the second corrected by the first.

The correction is prediction-powered inference with a tuned weight (PPI++). People's codes are
predicted from the coder's and from the conditions, and each response then scores

    prediction + (people's code - prediction) / p    where people coded it, with probability p
    prediction                                       elsewhere

A good coder gets a weight near 1, and a useless one near 0, which leaves people's own estimate.
"""

from collections.abc import Iterator

import numpy as np

from panoptes.analysis.data.codes import DECLINED, PEOPLE, UNCODED, Judgements, Scores, Source
from panoptes.analysis.data.groups import Bools, Floats, Ints
from panoptes.analysis.data.layout import Layout

_CHECKS_PER_TERM = 10  # with fewer, the conditions would add more noise than they explain
_MAX_FORCED = 0.02


class Corrected(Scores, frozen=True):
    """Scores that rest on the few responses that people checked."""

    checked: Bools
    misses: Floats  # people's code minus the prediction, as a share of the range; 0 if unchecked
    unseen: Floats  # for each outcome, the square of a gross error that the check may have missed


def sources(layout: Layout, judged: Judgements) -> list[Scores]:
    """The scores that exist for a code, the most trustworthy first.

    Responses that cannot be coded have no score. How many they are is an outcome of its own.
    """
    found = list(_sources(layout, judged))
    if DECLINED in judged.human or DECLINED in judged.machine:
        found += _sources(layout, judged.uncodable())
    return found


def _sources(layout: Layout, judged: Judgements) -> Iterator[Scores]:
    probabilities = judged.probabilities
    weights = 1 / np.where(probabilities > 0, probabilities, 1)

    def scores(source: Source, indices: Ints, weights: Floats) -> Scores:
        rows = np.flatnonzero(indices >= 0)
        return Scores(source, judged.scale, rows, judged.outcomes(indices[rows]), weights[rows])

    human = scores("human", judged.human, weights)
    model = scores("model", judged.machine, np.ones(len(weights)))
    sampled, labelled = judged.human != UNCODED, (judged.machine >= 0) & (probabilities > 0)
    forced = forces_codes(judged)
    # An optional code has no value on some responses, so there is no mean over all to correct.
    if (labelled & ~sampled).any() and not judged.code.optional and not forced:
        people = _with_disputes(judged, weights, probabilities > 0)
        if labelled[people.rows].any():
            yield corrected(layout, people, model, labelled & (judged.human != DECLINED))
    people_lead = forced or sampled.sum() >= (judged.machine != UNCODED).sum()
    ranked = (human, model) if people_lead else (model, human)
    yield from (one for one in ranked if len(one.rows))


def forces_codes(judged: Judgements) -> bool:
    """Whether the automatic coder gave values to responses that people found uncodable.

    Its codes then describe other responses than people's do, and cannot be corrected by them.
    """
    checked = (judged.human != UNCODED) & (judged.machine >= 0)
    return bool((judged.human[checked] == DECLINED).sum() > _MAX_FORCED * checked.sum())


def _with_disputes(judged: Judgements, weights: Floats, eligible: Bools) -> Scores:
    """People's scores, averaged where they disagree: leaving those out would not be at random."""
    rows = np.flatnonzero((judged.human != UNCODED) & (judged.human != DECLINED) & eligible)
    settled = judged.human[rows]
    total = np.zeros((len(rows), len(judged.scale.outcomes)))
    voices = np.zeros((len(rows), 1))
    for coder, indices in judged.by_coder.items():
        if coder.kind in PEOPLE:
            given = indices[rows] >= 0
            total[given] += judged.outcomes(indices[rows][given])
            voices[given] += 1
    values = total / np.maximum(voices, 1)
    values[settled >= 0] = judged.outcomes(settled[settled >= 0])
    return Scores("human", judged.scale, rows, values, weights[rows])


def corrected(layout: Layout, human: Scores, model: Scores, eligible: Bools) -> Corrected:
    """Correct `model` on the `eligible` responses, of the models that people checked.

    A response that only people coded keeps their score, and stands for others like it.
    """
    size, models = len(eligible), layout.model.codes
    truth, guess = np.zeros((2, size, model.values.shape[1]))
    truth[human.rows], guess[model.rows] = human.values, model.values
    weights = np.zeros(size)
    weights[human.rows] = human.weights
    labelled = eligible & np.isin(models, models[eligible & (weights > 0)])
    rows = np.flatnonzero(labelled | (weights > 0))
    truth, guess, weights, labelled = truth[rows], guess[rows], weights[rows], labelled[rows]
    checked = labelled & (weights > 0)

    # Rows left blank lower the recorded chances, so scale each model's sample up to its whole.
    own = models[rows]
    scaling = np.bincount(own, labelled) / np.maximum(np.bincount(own, weights * labelled), 1)
    weights = np.where(labelled, weights * scaling[own], weights)

    terms = _conditions(layout.take(rows), checked)
    spread = np.ptp(np.vstack([truth[checked], guess[labelled]]), axis=0)
    extent = np.where(spread > 0, spread, 1) if model.scale.numeric else np.ones(len(spread))
    predicted, trust = _predict(terms, guess / extent, truth / extent, weights * checked)
    misses = (truth / extent - predicted) * checked[:, None]
    values = np.where(labelled[:, None], (predicted + misses * weights[:, None]) * extent, truth)
    unseen = (trust * spread) ** 2 / 2 if model.scale.numeric else extent
    counts = np.where(labelled, 1, weights)
    return Corrected("corrected", model.scale, rows, values, counts, weights > 0, misses, unseen)


def _conditions(layout: Layout, checked: Bools) -> Floats:
    """A constant, and a column for each model and level, as far as the checks can fit them."""
    columns = [np.ones(len(checked))]
    for factor in (layout.model, *(f for f in layout.factors if f.is_shown_by_level)):
        levels = factor.present[1:]
        if (len(columns) + len(levels)) * _CHECKS_PER_TERM <= checked.sum():
            columns += [factor.codes == level for level in levels]
    return np.column_stack(columns)


def _predict(terms: Floats, guess: Floats, truth: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """People's codes as predicted by weighted least squares, and the coder's weight in that.

    A checked response is predicted without itself, so its residual is as large as any other's.
    A slight ridge leans toward taking the coder at its word where the checks say nothing.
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
