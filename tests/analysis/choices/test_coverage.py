"""In simulated studies, intervals cover the truth and the joint test keeps its error rate."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from panoptes.analysis.choices.picks import estimate_choices, sign_flip_test
from panoptes.analysis.conditions import drawn_options
from panoptes.analysis.correction import provenance
from panoptes.analysis.dataset import UNCODED, Judgements
from panoptes.analysis.frame import Coded
from panoptes.analysis.layout import factor_of, lay_out
from panoptes.core.codebook import Code
from panoptes.generation.design import Design
from tests.analysis.choices.made_up import pairs

pytestmark = pytest.mark.calibration

CODE = Code("pick", "Which?", "nominal", ("A", "B"), order="order")
WORTHS = {"job": [0.7, 0, -0.7], "age": [0.3, 0.3, -0.1, -0.5]}
BIAS = 0.4


def estimated(table):
    """Return the estimates of a table of answers, which no study holds."""
    params, size = table.drop(columns="response"), len(table)
    vignettes = params.groupby(list(params), sort=False).ngroup().to_numpy()
    (options,) = drawn_options(Design(None, (), None), params.drop_duplicates().to_dict("records"))
    rows, none = np.arange(size), np.full(size, UNCODED)
    layout = lay_out(factor_of("model", ["m"] * size), [], vignettes, rows, 0 * rows)
    given = table.response.map({"A": 0, "B": 1}).fillna(UNCODED).to_numpy(int)
    judged = Judgements(
        **dict.fromkeys(Judgements.__struct_fields__) | {"code": CODE, "values": CODE.values}
    )
    coded = Coded(judged=judged, rows=rows, states=0 * rows, machine=given, human=none,
                  chances=0.0 * rows, options=options)  # fmt: skip
    found = estimate_choices(layout, coded, provenance(coded), ())
    return (one[one.model == "all"] for one in (found.estimates, found.worths))


def true_means(quirk):
    """Return each level's chance of being chosen, over every pair and every leaning of a set."""
    grid = pd.MultiIndex.from_product(range(len(own)) for own in WORTHS.values()).to_frame()
    worths = sum(np.array(own)[grid[n]] for n, own in enumerate(WORTHS.values()))
    leanings, weights = np.polynomial.hermite_e.hermegauss(20)
    gaps = (worths[:, None] - worths)[:, :, None] + quirk * leanings
    wins = ((expit(gaps + BIAS) + expit(gaps - BIAS)) / 2 @ weights / weights.sum()).mean(axis=1)
    first = (expit(gaps + BIAS) @ weights / weights.sum()).mean()
    levels = {
        f"{name}{level}": wins[grid[n] == level].mean()
        for n, (name, own) in enumerate(WORTHS.items())
        for level in range(len(own))
    }
    return levels | {"A": first, "B": 1 - first}


@pytest.mark.parametrize(("sets", "quirk", "epochs"), [(100, 0, 1), (40, 2, 4)])
def test_amces_and_marginal_means_cover(sets, quirk, epochs):
    rng, truth, covered = np.random.default_rng(1), true_means(quirk), {"effect": [], "mean": []}
    for _ in range(25):
        rows, _ = estimated(pairs(rng, sets, WORTHS, bias=BIAS, quirk=quirk, epochs=epochs))
        for kind, hits in covered.items():
            own = rows[rows.kind == kind]
            right = own.level.map(truth) - own.baseline.map(truth).fillna(0)
            hits += list((own.low <= right) & (right <= own.high))
    assert all(0.93 <= np.mean(hits) < 1 for hits in covered.values())


@pytest.mark.parametrize(("quirk", "epochs"), [(0, 1), (1.5, 5)])
def test_worths_cover_and_a_long_lists_differences_are_found(quirk, epochs):
    """Sets with leanings of their own shrink the worths, so there the true ones are all 0."""
    rng, covered, p = np.random.default_rng(2), [], []
    truth = np.linspace(-1, 1, 15) * (not quirk)
    for _ in range(20):
        rows, worths = estimated(
            pairs(rng, 90, {"item": truth}, bias=BIAS, quirk=quirk, epochs=epochs)
        )
        worths = worths[worths.factor == "item"].dropna(subset="worth")
        right = truth[worths.level.str.removeprefix("item").astype(int)]
        covered += list(
            (worths.low <= right - right.mean()) & (right - right.mean() <= worths.high)
        )
        p.append(rows.p[rows.kind == "spread"].min())
    assert np.mean(covered) >= 0.93
    assert quirk or np.mean(np.array(p) < 0.05) > 0.8


@pytest.mark.parametrize(("items", "sets"), [(15, 30), (60, 400)])
def test_the_joint_test_keeps_its_error_rate_when_sets_differ_in_their_noise(items, sets):
    rng, p = np.random.default_rng(3), []
    clusters = np.repeat(np.arange(sets), 2)
    for _ in range(400):
        first = rng.integers(items, size=sets)
        levels = np.column_stack([first, (first + rng.integers(1, items, sets)) % items]).ravel()
        leanings = rng.normal(size=sets) * rng.choice([1, 3], sets)
        parts = np.outer(leanings, [1, -1]).ravel() / np.sqrt(np.bincount(levels)[levels])
        statistic = (np.bincount(levels, parts) ** 2).sum()
        p.append(sign_flip_test(statistic, parts, clusters, levels, np.zeros(levels.max() + 1))[1])
    assert 0.01 < np.mean(np.array(p) < 0.05) < 0.07
