"""Correcting a model coder's bias with a random sample that people coded."""

import numpy as np

from panoptes.analysis.layout import Floats, Ints, Layout, Scores


def sample_weights(layout: Layout, rows: Ints, probabilities: Floats) -> Floats:
    """How many responses each of `rows` stands for.

    That is 1 / p, scaled to add up to each model's responses. A finished sample is left as it
    was drawn, and an unfinished one counts as the smaller random sample that it is.
    """
    models = layout.model.codes[rows]
    inverse = 1 / probabilities
    weights: Floats = inverse * np.bincount(layout.model.codes)[models]
    return weights / np.bincount(models, inverse)[models]


def corrected(layout: Layout, human: Scores, model: Scores) -> Scores:
    """`model + (human - model) / p` where people coded, and `model` elsewhere.

    Its mean is unbiased whatever the model coder does, so where that gave no code its average
    stands in. A model of which people coded nothing cannot be corrected, and is left out.
    """
    everyone = np.arange(len(layout.clusters))
    values = np.tile(model.values.mean(axis=0), (len(everyone), 1))
    values[model.rows] = model.values
    misses = np.full_like(values, np.nan)
    misses[human.rows] = human.values - values[human.rows]
    values[human.rows] += misses[human.rows] * human.weights[:, None]
    scores = Scores("corrected", human.scale, everyone, values, np.ones(len(everyone)), misses)
    return scores.where(np.isin(layout.model.codes, layout.model.codes[human.rows]))
