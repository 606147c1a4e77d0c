import itertools
import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from panoptes.analysis import effects as module
from panoptes.analysis.correction import corrected
from panoptes.analysis.effects import effects
from panoptes.analysis.layout import Factor, Layout, Scale, Scores
from panoptes.analysis.rates import rates
from tests.support.needs import reference_data

YES = Scale("c", ("c=YES",))
RATING = Scale("c", ("c",), (-100, 100), ordinal=True)


def factor(column):
    codes, levels = pd.factorize(column)
    return Factor(str(column.name), tuple(map(str, levels)), codes)


def laid_out(table, factors, cluster="vignette"):
    model = table["model"] if "model" in table else pd.Series("m", table.index, name="model")
    columns = tuple(factor(table[name]) for name in factors)
    return Layout(factor(model), columns, pd.factorize(table[cluster])[0])


def scored(values, scale=YES, weights=None, source="human"):
    values = np.asarray(values, dtype=float).reshape(len(values), -1)
    weights = np.ones(len(values)) if weights is None else weights
    return Scores(source, scale, np.arange(len(values)), values, weights)


def grid(epochs=1, **levels):
    table = pd.DataFrame(itertools.product(*levels.values()), columns=list(levels))
    table["vignette"] = table.groupby([name for name in levels if name != "model"]).ngroup()
    return table.loc[table.index.repeat(epochs)].reset_index(drop=True)


def pooled(table, factors, values, scale=YES, cluster="vignette", **options):
    found = effects(laid_out(table, factors, cluster), [scored(values, scale, **options)])
    return found[found.model == "all"].set_index(["factor", "level"]).sort_index()


def by_the_book(design, values, clusters, column):
    """CR2 and Satterthwaite as they are defined, with the whole hat matrix."""
    bread = np.linalg.pinv(design.T @ design)
    left = np.eye(len(values)) - design @ bread @ design.T
    vectors = []
    for cluster in np.unique(clusters):
        rows = clusters == cluster
        roots, axes = np.linalg.eigh(left[np.ix_(rows, rows)])
        inflate = axes * [root**-0.5 if root > 1e-9 else 0 for root in roots] @ axes.T
        vectors.append(left[:, rows] @ inflate @ design[rows] @ bread[column])
    vectors = np.array(vectors)
    gram = vectors @ vectors.T
    estimate = (bread @ design.T @ values)[column]
    return estimate, np.linalg.norm(vectors @ values), np.trace(gram) ** 2 / (gram**2).sum()


def dummies(table, names):
    levels = pd.get_dummies(table[names].astype(str), drop_first=True, dtype=float)
    return sm.add_constant(levels)


@pytest.mark.parametrize("cluster", ["vignette", "item"])
@pytest.mark.parametrize("weighted", [False, True])
def test_errors_match_the_definition_of_cr2_on_an_unbalanced_design(cluster, weighted):
    rng = np.random.default_rng(1)
    table = grid(3, model="mn", a="xyz", b="pq", item="ABCDE")
    table = table[(rng.random(len(table)) < 0.7) | (table.index == 0)].reset_index(drop=True)
    values = rng.normal(size=len(table)) * 5
    weights = rng.uniform(1, 4, len(table)) if weighted else np.ones(len(table))
    found = pooled(table, ["a", "b", "item"], values, RATING, cluster, weights=weights)
    design, root = dummies(table, ["model", "a", "b", "item"]), np.sqrt(weights)
    for name, level in [("a", "z"), ("b", "q"), ("model", "n")]:
        column = design.columns.get_loc(f"{name}_{level}")
        right = by_the_book(
            design.to_numpy() * root[:, None], values * root, table[cluster].to_numpy(), column
        )
        assert list(found.loc[name, level][["estimate", "se", "df"]]) == pytest.approx(right)


@pytest.mark.parametrize("cluster", ["vignette", "item", "form"])
def test_absorbing_a_large_factor_changes_next_to_nothing(cluster, monkeypatch):
    rng = np.random.default_rng(2)
    table = grid(item=range(20), form="abcdef", order="12")
    table = table[(rng.random(len(table)) < 0.9) | (table.index == 0)].reset_index(drop=True)
    values = rng.normal(size=len(table)) * 5 + table.item
    arguments = table, ["item", "form", "order"], values, RATING, cluster
    expanded = pooled(*arguments).loc["order", "2"]
    monkeypatch.setattr(module, "MAX_LEVELS", 10)
    found = pooled(*arguments)
    assert "item" not in found.index
    assert found.loc["order", "2"].estimate == pytest.approx(expanded.estimate)
    assert list(found.loc["order", "2"][["se", "df"]]) == pytest.approx(
        list(expanded[["se", "df"]]), rel=0.02
    )


def test_the_published_conjoint_effects_and_errors_come_out():
    table = pd.read_csv(reference_data("conjoint/taxes.csv.gz"))
    right = pd.read_csv(reference_data("conjoint/taxes_expected.csv")).dropna(subset="published_se")
    baselines = pd.read_json(reference_data("expected.json"))["taxes"]["baselines"]
    columns = []
    for name, baseline in baselines.items():
        levels = (baseline, *sorted(set(table[name]) - {baseline}))
        columns.append(Factor(name, levels, pd.Index(levels).get_indexer(table[name])))
    layout = laid_out(table, [], "ID")
    found = effects(
        Layout(layout.model, tuple(columns), layout.clusters), [scored(table.chose_plan)]
    )
    both = right.merge(found[found.model == "all"], on=["factor", "level"])
    assert len(both) == 15
    assert list(both.estimate) == pytest.approx(list(both.published_amce), abs=1e-6)
    assert list(both.se) == pytest.approx(list(both.published_se), rel=0.005)


def test_an_exclusion_does_not_pass_one_factors_effect_to_another():
    table = grid(4, time=["HOURS", "DAYS"], info=[True, False], level="abc")
    table = table[(table.time == "DAYS") | table["info"]]
    found = pooled(table, ["time", "info", "level"], table["info"])
    assert found.loc["time", "DAYS"].estimate == 0
    assert found.loc["info", "False"].estimate == -1


def test_confounded_factors_are_named_and_the_others_still_estimated():
    table = grid(4, a="xy", c="uvwz").assign(b=lambda t: t.a.map({"x": "p", "y": "q"}))
    found = pooled(table, ["a", "b", "c"], table.index % 3 == 0)
    assert math.isnan(found.loc["a", "y"].estimate)
    assert found.loc["a", "y"].note == "not estimable: confounded with b"
    assert found.loc["c"].p_holm.notna().all()


def test_a_level_that_is_one_cluster_has_an_estimate_and_no_interval():
    table = grid(10, a="xy")
    effect = pooled(table, ["a"], table.index % 4 == 0).loc["a", "y"]
    assert effect.estimate == pytest.approx(-0.1)
    assert effect[["se", "low", "p"]].isna().all()
    assert "single cluster" in effect.note


def test_a_level_that_one_model_lacks_is_not_estimated_for_it():
    table = grid(2, model="mn", a="xyz", b="pqr")
    table = table[(table.model == "m") | (table.a != "z")]
    found = effects(laid_out(table, ["a", "b"]), [scored(table.index % 3 == 0)])
    notes = found[found.estimate.isna()][["model", "level", "note"]].to_numpy().tolist()
    assert notes == [["n", "z", module.NO_RESPONSES]]


def test_a_factor_that_only_one_family_has_is_estimated_within_it():
    table = grid(2, family="fg", a="xy", b="pqr")
    table.loc[table.family == "g", "a"] = None
    found = pooled(
        table, ["family", "a", "b"], (table.a == "y") * 7 + (table.family == "g"), RATING
    )
    assert found.loc["a", "y"].estimate == 7
    assert found.loc["family", "g"].note == "not estimable: confounded with a"


@pytest.mark.parametrize("always", [0, 1])
def test_an_outcome_that_never_varies_still_has_intervals(always):
    table = grid(5, a="xy", b=range(9))
    scores = scored(np.full(len(table), always))
    effect = effects(laid_out(table, ["a"]), [scores]).iloc[0]
    assert (effect.estimate, effect.p) == (0, 1)
    assert effect.low < -0.1 < 0.1 < effect.high
    rate = rates(laid_out(table, ["a"]), [scores]).iloc[0]
    assert rate.estimate == always
    assert 0 <= rate.low < rate.high <= 1
    assert rate.high - rate.low == pytest.approx(0.198, abs=0.001)  # Wilson: 18 clusters, t(17)


def test_a_rates_error_is_cr2_too():
    rng = np.random.default_rng(3)
    table = pd.DataFrame({"vignette": rng.integers(8, size=60)})
    values = (rng.random(60) < 0.4).astype(float)
    rate = rates(laid_out(table, []), [scored(values)]).iloc[0]
    right = by_the_book(np.ones((60, 1)), values, table.vignette.to_numpy(), 0)
    assert [rate.estimate, rate.se] == pytest.approx(right[:2])


def test_mirrored_outcomes_and_a_pool_of_one_model_count_as_one_comparison():
    table = grid(10, a="xy", b="pqr", c="uvw")
    yes = np.random.default_rng(4).random(len(table)) < 0.3 + 0.3 * (table.a == "y")
    scale = Scale("c", ("c=YES", "c=NO"), mirrored=True)
    found = effects(laid_out(table, ["a", "b", "c"]), [scored(np.c_[yes, ~yes], scale)])
    assert (len(found), (~found.repeat).sum()) == (20, 5)
    strongest = found[found.factor == "a"]
    assert list(strongest.p_holm) == pytest.approx(list(strongest.p * 5))


def test_the_correction_is_exactly_unbiased_over_all_possible_samples():
    truth, guess = np.array([1, 0, 0, 1, 0, 0.0]), np.array([1, 1, 1, 1, 0, 1.0])
    means = []
    for drawn in map(np.array, itertools.combinations(range(6), 3)):
        human = Scores("human", YES, drawn, truth[drawn, None], np.full(3, 2.0))
        model = scored(guess, source="model").where(np.arange(6) != 2)  # one reply was invalid
        means.append(corrected(human, model, np.ones(6, dtype=bool)).values.mean())
    assert np.mean(means) == pytest.approx(truth.mean())


def test_nothing_is_called_corrected_where_people_coded_nothing():
    table = grid(4, model="mn", a="xy", b="pqr")
    layout = laid_out(table, ["a", "b"])
    drawn = np.flatnonzero((table.model == "m") & (table.a == "x"))
    human = Scores("human", YES, drawn, np.ones((len(drawn), 1)), np.full(len(drawn), 2.0))
    scores = corrected(
        human, scored(table.index % 2, source="model"), (table.model == "m").to_numpy()
    )
    found = effects(layout, [scores])
    assert set(found.model) == {"all", "m"}
    assert set(found[found.factor == "a"].note) == {module.NOT_CHECKED}
    assert rates(layout, [scores]).query("level == 'y'").estimate.isna().all()
