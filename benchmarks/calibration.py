"""Do the report's 95% intervals cover the truth 95% of the time?

    python benchmarks/calibration.py [--studies 1000]

Each simulated study draws its vignettes' own tendencies, its answers, a model coder's mistakes
and a sample for people afresh, and goes through the estimators that the report uses.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from msgspec import Struct
from scipy.special import betaincinv, ndtr

from panoptes.analysis.coefficients import coefficients
from panoptes.analysis.correction import corrected
from panoptes.analysis.effects import estimate
from panoptes.analysis.layout import (
    POOLED,
    Factor,
    Floats,
    Ints,
    Layout,
    Scale,
    Scores,
    by_model,
    combine,
    firsts,
)
from panoptes.analysis.means import bounded, group_means

TARGET = (0.93, 0.97)
RATE = Scale("c", ("c=YES",))
RATING = Scale("c", ("c",), (0, 4), ordinal=True)

# What each level adds to the chance of YES.
STANDARD = {
    "confidence": (0, 0.06, 0.15),
    "time": (0, -0.1),
    "reversible": (0, 0),
    "info": (0, 0.05),
}
MODELS = (0, 0.08)
ALIKE = 0.2  # the correlation between two epochs of one vignette and model

Rng = np.random.Generator
# What was estimated, and whether its interval held the truth.
Checks = Iterator[tuple[str, bool]]


class World(Struct, frozen=True):
    layout: Layout
    shifts: dict[str, Floats]
    chances: Floats


def world(epochs: int, *, items: int = 0, base: float = 0.42, scale: float = 1) -> World:
    """The standard grid without (HOURS, no information), crossed with `items` if there are any."""
    shifts = {name: np.array(levels) * scale for name, levels in STANDARD.items()}
    if items:
        shifts["item"] = np.linspace(-0.05, 0.05, items) * scale
    cells = itertools.product(*(range(len(levels)) for levels in shifts.values()))
    vignettes = [cell for cell in cells if (cell[1], cell[3]) != (0, 1)]
    shifts["model"] = np.array(MODELS) * scale
    rows = [(*cell, model, at) for at, cell in enumerate(vignettes) for model in range(len(MODELS))]
    *columns, clusters = np.repeat(rows, epochs, axis=0).T
    *factors, model = (
        Factor(name, tuple(map(str, range(len(shifts[name])))), codes)
        for name, codes in zip(shifts, columns, strict=True)
    )
    chances = base + sum(shifts[factor.name][factor.codes] for factor in (*factors, model))
    return World(Layout(model, tuple(factors), clusters), shifts, chances)


def chances(truth: World, rng: Rng) -> Floats:
    """Each vignette strays from what its levels give, and the models share half of that."""
    cells = combine([truth.layout.clusters, truth.layout.model.codes])
    clusters, means = truth.layout.clusters[firsts(cells)], truth.chances[firsts(cells)]
    luck = rng.normal(size=clusters.max() + 1)[clusters] + rng.normal(size=len(means))
    firmness = 1 / ALIKE - 1
    return betaincinv(means * firmness, (1 - means) * firmness, ndtr(luck / np.sqrt(2)))[cells]


def whole(values: Floats, scale: Scale = RATE) -> Scores:
    return Scores("model", scale, np.arange(len(values)), values[:, None], np.ones(len(values)))


def check_effects(truth: World, scores: Scores) -> Checks:
    for effect in estimate(truth.layout, scores):
        shifts = truth.shifts[effect.factor] * scores.scale.bounds[1]
        right = shifts[int(effect.level)] - shifts[int(effect.baseline)]
        where = "pooled" if effect.model == POOLED else "per model"
        kind = "model contrast" if effect.factor == "model" else f"effects, {where}"
        yield kind, effect.low <= right <= effect.high


def check_rates(truth: World, scores: Scores) -> Checks:
    for name, own in by_model(truth.layout, scores)[1:]:
        means = group_means(own, np.zeros_like(own.rows), truth.layout.clusters[own.rows])
        _, _, low, high = bounded(means, own)
        right = truth.chances[truth.layout.model.codes == int(name)].mean()
        yield "rates", low.item() <= right * scores.scale.bounds[1] <= high.item()


def plain(truth: World, scale: Scale = RATE) -> Callable[[Rng], Checks]:
    def study(rng: Rng) -> Checks:
        scores = whole(rng.binomial(scale.bounds[1], chances(truth, rng)).astype(float), scale)
        yield from check_effects(truth, scores)
        yield from check_rates(truth, scores)

    return study


def biased(truth: World, sample: int) -> Callable[[Rng], Checks]:
    """A model coder that errs 5% of the time, but under DAYS calls half of the NOs YES."""
    layout = truth.layout
    days = layout.factors[1].codes == 1

    def study(rng: Rng) -> Checks:
        right = rng.random(len(days)) < chances(truth, rng)
        model = whole((right ^ (rng.random(len(days)) < np.where(days & ~right, 0.5, 0.05))) * 1.0)
        rows = stratified(layout, sample, rng)
        weights = np.full(sample, len(days) / sample)
        human = Scores("human", RATE, rows, right[rows, None] * 1.0, weights)
        fixed = corrected(human, model, np.ones(len(days), dtype=bool))
        for label, scores in [("uncorrected", model), ("human-only", human), ("corrected", fixed)]:
            found = [effect for effect in estimate(layout, scores) if effect.factor == "time"]
            for effect in found:
                held = effect.low <= truth.shifts["time"][1] <= effect.high
                yield f"{label}, the biased factor's effect", held
            yield from ((f"{label}, rates", held) for _, held in check_rates(truth, scores))
        yield from (("corrected, all effects", held) for _, held in check_effects(truth, fixed))

    return study


def stratified(layout: Layout, size: int, rng: Rng) -> Ints:
    strata = [np.flatnonzero(layout.model.codes == code) for code in range(len(MODELS))]
    return np.sort(
        np.hstack([rng.choice(own, size // len(MODELS), replace=False) for own in strata])
    )


def agreement(responses: int) -> Callable[[Rng], Checks]:
    """Two coders who each guess one time in ten. The truth is the value in a huge sample."""

    def draw(size: int, rng: Rng) -> dict[str, tuple[float, float, float]]:
        right, *guesses = rng.choice(4, (3, size), p=(0.4, 0.3, 0.2, 0.1))
        ratings = np.where(rng.random((2, size)) < 0.9, right, guesses).T
        found = [*coefficients(ratings, 4), coefficients(ratings, 4, ordinal=True)[0]]
        return {f"{c.statistic} ({c.method})": (c.value, c.low, c.high) for c in found}

    truth = draw(1_000_000, np.random.default_rng(0))

    def study(rng: Rng) -> Checks:
        for name, (_, low, high) in draw(responses, rng).items():
            yield name, low <= truth[name][0] <= high

    return study


def coverage(study: Callable[[Rng], Checks], studies: int) -> dict[str, float]:
    held = defaultdict(list)
    for seed in range(studies):
        for kind, covered in study(np.random.default_rng([1, seed])):
            held[kind].append(covered)
    return {kind: float(np.mean(results)) for kind, results in held.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description="Measure the coverage of the report's intervals.")
    parser.add_argument("--studies", type=int, default=1000)
    studies = parser.parse_args().studies
    large = world(2, items=120)
    rare = "18 vignettes, rates near 0.03"
    designs = {
        "18 vignettes x 5 epochs": plain(world(5)),
        "18 vignettes x 5 epochs, a 0-4 rating": plain(world(5), RATING),
        "2,160 vignettes x 2 epochs": plain(large),
        "18 vignettes x 20 epochs, people code 200": biased(world(20), 200),
        "2,160 vignettes x 2 epochs, people code 400": biased(large, 400),
        "two coders, 100 responses": agreement(100),
        rare: plain(world(5, base=0.03, scale=0.05)),
    }
    missed = False
    for design, study in designs.items():
        print(design)
        for kind, share in coverage(study, studies).items():
            # Uncorrected estimates are meant to fail, and rare events to err on the safe side.
            highest = 1 if design == rare else TARGET[1]
            fine = share < TARGET[0] if "uncorrected" in kind else TARGET[0] <= share <= highest
            missed |= not fine
            print(f"  {kind:<45}{share:7.1%}{'' if fine else '  missed'}")
    return missed


if __name__ == "__main__":
    sys.exit(main())
