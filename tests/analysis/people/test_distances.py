"""The distances' intervals and floors, on simulated answers whose truth is known."""

import os

import numpy as np
import pytest
from msgspec.structs import replace
from scipy.spatial.distance import jensenshannon
from scipy.stats import wasserstein_distance

from panoptes.analysis.cells import summarise_by_cell
from panoptes.analysis.correction import Scores
from panoptes.analysis.dataset import OutcomeScale
from panoptes.analysis.people.distances import (
    GAP,
    JENSEN_SHANNON,
    TOTAL_VARIATION,
    WASSERSTEIN,
    DistanceEstimator,
)
from panoptes.analysis.people.samples import (
    NoiseSource,
    effects_sample,
    models_sample,
    peoples_sample,
)
from panoptes.dataset.reference import Entry
from tests.analysis.arrays import grid, laid_out

STEPS = np.arange(5)
OUTCOMES = tuple(f"c={step}" for step in STEPS)
TRUTHS = {
    TOTAL_VARIATION.name: lambda p, q: np.abs(p - q).sum() / 2,
    JENSEN_SHANNON.name: lambda p, q: jensenshannon(p, q, base=2),
    WASSERSTEIN.name: lambda p, q: wasserstein_distance(STEPS, STEPS, p, q),
}
METRICS = TOTAL_VARIATION, JENSEN_SHANNON, WASSERSTEIN


class Survey:
    """Personas who each answer every item. `loyalty` is how often one gives its usual quantile."""

    def __init__(self, ours, theirs, personas, people, *, loyalty=0.0, skew=0.0, unread=0.0):
        self.ours, self.theirs, self.people = ours, theirs, people
        self.loyalty, self.skew, self.unread, self.size = loyalty, skew, unread, personas
        table = grid(item=range(len(ours)), persona=[f"p{n}" for n in range(personas)])
        self.items, self.personas = table.item.to_numpy(), np.tile(range(personas), len(ours))
        self.layout = laid_out(table[["item", "persona"]], sampled=["persona"])

    def contest(self, rng, columns=STEPS, draws=200):
        size = len(self.items)
        luck = np.where(
            rng.random(size) < self.loyalty, rng.random(self.size)[self.personas], rng.random(size)
        )
        steps = (luck[:, None] > self.ours.cumsum(axis=1)[self.items]).sum(axis=1)
        values = np.eye(5)[steps][:, columns]
        values[(steps == columns[0]) & (rng.random(size) < self.unread)] = np.nan
        ends = (np.nan_to_num(values), np.nan_to_num(values, nan=1)) if self.unread else None
        outcomes = tuple(OUTCOMES[at] for at in columns)
        scores = Scores(
            "model", OutcomeScale("c", outcomes), np.arange(size), values, np.ones(size), ends
        )
        weights = rng.lognormal(0, self.skew, self.size)[self.personas]
        [cells] = summarise_by_cell(replace(self.layout, weights=weights), [scores])
        shares = rng.multinomial(self.people, self.theirs) / self.people
        entries = [
            Entry(row=0, outcome=OUTCOMES[at], cell=cell, estimate=own[at], n=self.people)
            for item, own in enumerate(shares)
            for cell in [(("item", str(item)),) if len(shares) > 1 else ()]
            for at in columns
        ]
        sides = (
            models_sample(cells, entries, NoiseSource(rng, draws), are_exclusive=True),
            peoples_sample(entries, NoiseSource(rng, draws), sd=None, are_exclusive=True),
        )
        places = np.arange(len(entries)).reshape(len(shares), -1)
        return DistanceEstimator(*(side.take(places) for side in sides), rng, are_shares=True)


def overall(contest, metric):
    cells = np.arange(len(contest.model.estimate))
    return contest.distances(metric).means(cells, np.zeros_like(cells))


def surveys():
    rng = np.random.default_rng(0)
    theirs = rng.dirichlet([2] * 5, 12)
    near = 0.8 * theirs + 0.2 * rng.dirichlet([1] * 5, 12)
    one_off = np.vstack([[0.9, 0.1, 0, 0, 0], theirs[1:]])
    peaked = np.full((12, 5), 0.02) + 0.9 * np.eye(5)[rng.integers(5, size=12)]
    return {
        "equal": Survey(theirs, theirs, 40, 200),
        "equal, one cell": Survey(theirs[:1], theirs[:1], 100, 100),
        "equal, loyal and weighted": Survey(theirs, theirs, 40, 500, loyalty=0.9, skew=0.7),
        "near": Survey(near, theirs, 200, 500, loyalty=0.5),
        "one item off": Survey(one_off, theirs, 60, 1000),
        "nearly one answer": Survey(peaked, theirs, 20, 1000),
        "equal, one value often unread": Survey(theirs, theirs, 100, 1000, unread=0.5),
    }


STUDIES = int(os.environ.get("PANOPTES_DISTANCE_STUDIES", "30"))


def coverage(survey, studies):
    """Return how often each interval covers: three distances, a rate's gap, and its correlation."""
    rng, covered = np.random.default_rng(1), []
    pairs = list(zip(survey.ours, survey.theirs, strict=True))
    truths = [np.mean([TRUTHS[metric.name](*pair) for pair in pairs]) for metric in METRICS]
    rates = survey.ours[:, 0], survey.theirs[:, 0]
    truths.append(np.abs(rates[0] - rates[1]).mean())
    for _ in range(studies):
        whole, rate = survey.contest(rng), survey.contest(rng, [0])
        found = [*(overall(whole, metric) for metric in METRICS), overall(rate, GAP)]
        own = [f.low[0] - 1e-9 <= t <= f.high[0] for f, t in zip(found, truths, strict=True)]
        _, low, high, _ = rate.correlation(np.arange(len(pairs)), np.zeros(len(pairs), int))
        covered.append([*own, len(pairs) == 1 or low <= np.corrcoef(*rates)[0, 1] <= high + 1e-9])
    return np.mean(covered, axis=0)


@pytest.mark.parametrize("name", surveys())
def test_intervals_cover_the_true_distance_even_where_it_is_0(name):
    assert coverage(surveys()[name], STUDIES).min() >= 0.93


@pytest.mark.parametrize("gaps", [[0] * 6, [0, 0, 0, 0, 0, 0.3], [0.05] * 6, [0.2, -0.2] * 3])
def test_the_mean_gap_between_effects_that_share_a_baseline_is_covered(gaps):
    rng, theirs, covered = np.random.default_rng(4), np.linspace(-0.2, 0.3, 6), []
    for _ in range(200):
        levels = rng.normal(0, 0.03, (2, 7))
        ours, given = levels[:, 1:] - levels[:, :1] + [theirs + gaps, theirs]
        se, draws = 0.03 * np.sqrt(2), NoiseSource(rng, 300)
        entries = [
            Entry(row=0, outcome="c", cell=(), contrast=("f", str(at), "x"), estimate=one, se=se)
            for at, one in enumerate(given)
        ]
        rows = ours[:, None] + 1.96 * se * np.array([0, -1, 1, -1, 1, np.nan])
        sides = (
            effects_sample(rows, entries, draws),
            peoples_sample(entries, draws, sd=None, are_exclusive=False),
        )
        places = np.arange(6)[:, None]
        found = overall(
            DistanceEstimator(*(s.take(places) for s in sides), rng, are_shares=False), GAP
        )
        covered.append(found.low[0] <= np.abs(gaps).mean() <= found.high[0])
    assert np.mean(covered) >= 0.93


def test_the_floor_is_the_mean_distance_between_equal_distributions():
    rng, survey = np.random.default_rng(2), surveys()["equal, loyal and weighted"]
    contests = [survey.contest(rng) for _ in range(30)]
    for metric in METRICS:
        found = [overall(contest, metric) for contest in contests]
        floor, seen = np.mean([(one.floor, one.estimate) for one in found], axis=0)
        assert floor == pytest.approx(seen, rel=0.12)


def test_a_distance_of_twice_the_floor_is_found():
    rng, survey = np.random.default_rng(3), surveys()["near"]
    survey.ours = 0.7 * survey.theirs + 0.3 * np.eye(5)[0]
    found = [overall(survey.contest(rng), TOTAL_VARIATION) for _ in range(10)]
    assert all(one.low > one.estimate / 2 and one.p < 0.001 for one in found)
