"""Correcting a model coder's bias with a random sample that people coded."""

import numpy as np

from panoptes.analysis.layout import Bools, Scores


def corrected(human: Scores, model: Scores, eligible: Bools) -> Scores:
    """`model + (human - model) / p` where people coded, and `model` elsewhere.

    The weights of `human` are 1 / p. The mean over the responses that were `eligible` for the
    sample is unbiased whatever the model coder does, so where it gave no code its average serves.
    """
    size = len(eligible)
    values = np.tile(model.values.mean(axis=0), (size, 1))
    values[model.rows] = model.values
    misses = np.full_like(values, np.nan)
    misses[human.rows] = human.values - values[human.rows]
    values[human.rows] += misses[human.rows] * human.weights[:, None]
    scores = Scores("corrected", human.scale, np.arange(size), values, np.ones(size), misses)
    return scores.where(eligible)
