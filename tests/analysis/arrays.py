"""Designs and scores made straight from a table, for testing the estimators alone."""

import itertools
from types import SimpleNamespace

import numpy as np
import pandas as pd

from panoptes.analysis.cells import summarise_by_cell
from panoptes.analysis.correction import Scores, provenance
from panoptes.analysis.dataset import UNCODED, OutcomeScale, scale_of
from panoptes.analysis.effects import estimate_effects, interaction_pairs
from panoptes.analysis.evidence import Evidence, judge
from panoptes.analysis.frame import Coded
from panoptes.analysis.layout import clustered, factor_of, lay_out
from panoptes.analysis.rates import rates
from panoptes.core.codebook import Code

YES = OutcomeScale("c", ("c=YES",))
NUMBER = OutcomeScale("c", ("c",), (-np.inf, np.inf), numeric=True)


def grid(epochs=1, **levels):
    table = pd.DataFrame(itertools.product(*levels.values()), columns=list(levels))
    return table.loc[table.index.repeat(epochs)].reset_index(drop=True)


def thinned(table, rng, share):
    """About `share` of the rows, and always the first, whose levels are the baselines."""
    return table[(rng.random(len(table)) < share) | (table.index == 0)].reset_index(drop=True)


def laid_out(table, *, cluster=None, sampled=()):
    """Every column but `model` is a factor."""
    table = table if "model" in table else table.assign(model="m")
    model, *factors = (
        factor_of(name, [None if pd.isna(level) else level for level in table[name].tolist()])
        for name in dict.fromkeys(["model", *table])
    )
    names = [factor.name for factor in factors]
    vignettes = table.groupby(names, dropna=False).ngroup().to_numpy()
    epochs = table.groupby(["model", *names], dropna=False).cumcount().to_numpy()
    layout = lay_out(model, factors, vignettes, epochs, np.zeros_like(epochs), sampled=sampled)
    return clustered(layout, cluster) if cluster else layout


def scored(values, scale=YES, weights=None, source="human"):
    values = np.asarray(values, dtype=float).reshape(len(values), -1)
    weights = np.ones(len(values)) if weights is None else weights
    return Scores(source, scale, np.arange(len(values)), values, weights)


def by_people(human, machine=None, chances=1.0):
    """A code of NO and YES, from the indices that people gave and those that a coder did."""
    code, size = Code("c", "", "nominal", ("NO", "YES")), len(human)
    judged = SimpleNamespace(code=code, values=code.values, scale=scale_of(code))
    judged.outcomes = lambda indices: np.eye(2)[indices]
    return Coded(
        judged=judged,
        rows=np.arange(size),
        states=np.zeros(size, dtype=int),
        machine=np.full(size, UNCODED) if machine is None else machine,
        human=human,
        chances=np.broadcast_to(chances, size),
    )


def estimates(layout, scores, primaries=()):
    table = estimate_effects(summarise_by_cell(layout, [scores]), interaction_pairs(layout))
    coded = by_people(np.zeros(len(layout.turns), dtype=int))
    margins = dict.fromkeys(scores.scale.outcomes, 0.2)
    return judge(
        table, layout, {"c": Evidence(coded, provenance(coded), margins, layout)}, primaries
    )


def pooled(table, values, scale=YES, *, kind="effect", weights=None, **options):
    """The rows for all models together, by factor and level, each against the first."""
    found = estimates(laid_out(table, **options), scored(values, scale, weights))
    found = found[(found.model == "all") & (found.kind == kind)]
    firsts = found.groupby("factor").baseline.transform("first")
    return found[found.baseline == firsts].set_index(["factor", "level"]).sort_index()


def rates_of(layout, scores):
    return rates(list(summarise_by_cell(layout, [scores])))
