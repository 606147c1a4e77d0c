"""The fitter, against a plain likelihood and a general optimiser."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp

from panoptes.analysis.choices.worths import Rankings, fit, null_scores


def drawn(rng, worths, answers, size):
    """Return rankings of some items, best first, of which any number of places are given."""
    items = np.array([rng.choice(len(worths), size, replace=False) for _ in range(answers)])
    offered = rng.integers(2, size + 1, answers)
    utilities = worths[items] + rng.gumbel(size=items.shape)
    utilities[np.arange(size) >= offered[:, None]] = -np.inf
    items = np.take_along_axis(items, np.argsort(-utilities, axis=1), axis=1)
    items[np.arange(size) >= offered[:, None]] = -1
    ranked = rng.integers(1, offered + 1)
    return Rankings([items], [len(worths)], offered, ranked, rng.uniform(0.5, 1, answers))


def test_partial_rankings_of_uneven_sets_reach_the_maximum_of_the_plain_likelihood():
    rankings = drawn(np.random.default_rng(0), np.linspace(-1, 1, 5), 40, 4)

    def loss(free):
        worths, rows = np.append(0, free), zip(*rankings.levels, rankings.offered, strict=True)
        return -sum(
            weight * (worths[items[place]] - logsumexp(worths[items[place:offered]]))
            for (items, offered), ranked, weight in zip(
                rows, rankings.ranked, rankings.weights, strict=True
            )
            for place in range(ranked)
        )

    found, best = fit(rankings), minimize(loss, np.zeros(4)).x
    assert found.terms[1:] - found.terms[0] == pytest.approx(best, abs=1e-4)
    # The variance of a worth is the inverse of the curvature, by finite differences.
    steps = np.eye(4) * 1e-3
    curvature = [
        [loss(best + a + b) - loss(best + a) - loss(best + b) + loss(best) for a in steps]
        for b in steps
    ]
    contrasts = np.hstack([-np.ones((4, 1)), np.eye(4)])
    covariance = contrasts @ found.fitted.covariance @ contrasts.T
    assert covariance == pytest.approx(np.linalg.inv(np.array(curvature) / 1e-6), rel=0.02)


def pairs(*results):
    items, ones = np.array(results), np.ones(len(results), dtype=int)
    return fit(Rankings([items], [items.max() + 1], 2 * ones, ones, ones * 1.0))


def test_only_items_that_both_beat_and_lose_to_each_other_have_a_difference():
    # 0 and 1 trade wins, as do 2 and 3, which only ever lose to those. 4 and 5 meet nobody else.
    found = pairs((0, 1), (0, 1), (1, 0), (2, 3), (3, 2), (0, 2), (1, 3), (4, 5), (5, 4))
    assert list(found.design.classes(found.spans[0])) == [0, 0, 0, 0, 4, 4]
    assert list(found.fitted.classes(found.spans[0])) == [0, 0, 2, 2, 4, 4]
    assert found.terms[0] - found.terms[1] == pytest.approx(np.log(2))


def test_a_strict_order_of_many_items_has_no_finite_worth_and_does_not_overflow():
    found = pairs(*((item, item + step) for item in range(150) for step in (1, 2)))
    assert len(set(found.fitted.classes(found.spans[0]))) == 152


def test_the_scores_of_a_ranking_sum_to_nothing():
    places = np.array([0, 1, 2, 2, 2])
    scores = null_scores(places, np.full(5, 5), np.full(5, 2))
    assert scores == pytest.approx([0.8, 0.55, -0.45, -0.45, -0.45])
