import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from msgspec.structs import replace
from scipy import stats

from panoptes.analysis import effects as module
from panoptes.analysis import regression
from panoptes.analysis.cells import summarise_by_cell
from panoptes.analysis.dataset import OutcomeScale
from panoptes.analysis.layout import FactorColumn, factor_of
from panoptes.core.specs import Primary
from tests.analysis.arrays import (
    NUMBER,
    estimates,
    grid,
    laid_out,
    pooled,
    rates_of,
    scored,
    thinned,
)
from tests.support.needs import reference_data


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


@pytest.mark.parametrize("cluster", ["vignette", "item"])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_chosen_cluster_gives_cr2_with_each_response_counted(cluster, weighted):
    rng = np.random.default_rng(1)
    table = thinned(grid(3, model="mn", a="xyz", b="pq", item="ABCDE"), rng, 0.7)
    values = rng.normal(size=len(table)) * 5
    weights = rng.uniform(1, 4, len(table)) if weighted else np.ones(len(table))
    found = pooled(table, values, NUMBER, cluster=cluster, weights=weights)
    design = sm.add_constant(pd.get_dummies(table, drop_first=True, dtype=float))
    root, clusters = np.sqrt(weights), laid_out(table, cluster=cluster).cluster.codes
    for name, level in [("a", "z"), ("b", "q"), ("model", "n")]:
        column = design.columns.get_loc(f"{name}_{level}")
        right = by_the_book(design.to_numpy() * root[:, None], values * root, clusters, column)
        assert list(found.loc[name, level][["estimate", "se", "df"]]) == pytest.approx(right)


@pytest.mark.parametrize("cluster", ["vignette", "item", "form"])
def test_absorbing_a_large_factor_changes_next_to_nothing(cluster, monkeypatch):
    rng = np.random.default_rng(2)
    table = thinned(grid(item=range(20), form="abcdef", order="12"), rng, 0.9)
    values = rng.normal(size=len(table)) * 5 + table.item
    expanded = pooled(table, values, NUMBER, cluster=cluster).loc["order", "2"]
    monkeypatch.setattr(regression, "MAX_LEVELS", 10)
    found = pooled(table, values, NUMBER, cluster=cluster)
    assert "item" not in found.index
    assert found.loc["order", "2"].estimate == pytest.approx(expanded.estimate)
    assert list(found.loc["order", "2"][["se", "df"]]) == pytest.approx(
        list(expanded[["se", "df"]]), rel=0.02
    )


def test_the_published_conjoint_effects_and_errors_come_out():
    table = pd.read_csv(reference_data("conjoint/taxes.csv.gz"))
    right = pd.read_csv(reference_data("conjoint/taxes_expected.csv")).dropna(subset="published_se")
    baselines = pd.read_json(reference_data("expected.json"))["taxes"]["baselines"]
    layout = replace(
        laid_out(table[list(baselines.keys())]),
        factors=tuple(factor_of(name, table[name], [first]) for name, first in baselines.items()),
        cluster=FactorColumn("ID", (), pd.factorize(table.ID)[0]),
    )
    found = module.estimate_effects(
        summarise_by_cell(layout, [scored(table.chose_plan)]), crossings=[]
    )
    found = found.query("kind == 'effect' and model == 'all'")
    found = found[found.baseline == found.factor.map(baselines)]
    both = right.merge(found, on=["factor", "level"])
    assert len(both) == 15
    assert list(both.estimate) == pytest.approx(list(both.published_amce), abs=1e-6)
    assert list(both.se) == pytest.approx(list(both.published_se), rel=0.005)


def test_on_a_fixed_grid_vignettes_count_equally_and_the_error_is_neymans():
    rng = np.random.default_rng(3)
    table = thinned(grid(12, a="xy", b="pqr"), rng, 0.6)
    values = pd.Series(rng.normal(size=len(table)) * np.where(table.b == "p", 9, 1))
    cells = values.groupby([table.a, table.b])
    effect = pooled(table, values, NUMBER).loc["a", "y"]
    assert effect.scope == "grid"
    assert effect.estimate == pytest.approx(cells.mean()["y"].mean() - cells.mean()["x"].mean())
    assert effect.se == pytest.approx(np.sqrt((cells.var() / cells.size()).sum()) / 3)


def test_over_sampled_items_the_interval_is_the_paired_t_and_items_are_not_compared():
    rng = np.random.default_rng(4)
    table = grid(3, item=range(12), a="xy")
    values = rng.normal(size=len(table)) + rng.normal(0, 4, 24).repeat(3)
    found = pooled(table, values, NUMBER, sampled=["item"])
    means = values.reshape(12, 2, 3).mean(axis=2)
    right, effect = stats.ttest_rel(means[:, 1], means[:, 0]), found.loc["a", "y"]
    assert list(found.index) == [("a", "y")]
    assert [effect.low, effect.high, effect.p] == pytest.approx(
        [*right.confidence_interval(), right.pvalue]
    )
    assert (effect.scope, effect.clusters) == ("population", 12)
    assert effect.other_se == pytest.approx(pooled(table, values, NUMBER).loc["a", "y"].se)
    assert effect.other_se < effect.se / 3


def test_items_that_agree_by_luck_give_no_narrower_interval_than_the_grids():
    table = grid(10, item=range(10), a="xy")
    values = table.index % 10 < np.where(table.a == "y", 6, 4)
    effect = pooled(table, values, sampled=["item"]).loc["a", "y"]
    assert effect.low <= effect.other_low < 0.1 < 0.3 < effect.other_high <= effect.high


def test_models_count_equally_however_many_answers_each_has():
    table = pd.concat([grid(100, model="m", a="xy"), grid(10, model="no", a="xy")])
    rates = np.where((table.a == "y") == (table.model == "m"), 6, 4)
    effect = pooled(table, np.arange(len(table)) % 10 < rates).loc["a", "y"]
    assert effect.estimate == pytest.approx((0.2 - 0.2 - 0.2) / 3)


def test_rare_events_get_agresti_and_caffos_interval_and_common_ones_do_not():
    table = grid(80, a="xy")
    epoch = table.index % 80
    rare = pooled(table, epoch < np.where(table.a == "y", 4, 0)).loc["a", "y"]
    right = sm.stats.confint_proportions_2indep(4, 80, 0, 80, method="agresti-caffo")
    assert [rare.low, rare.high] == pytest.approx(right, abs=0.001)
    assert (rare.estimate, rare.note) == (0.05, module.RARE)
    assert pooled(table, epoch < np.where(table.a == "y", 61, 16)).loc["a", "y"].note == ""


def test_equivalence_is_two_one_sided_tests():
    table = grid(40, a="xy")
    values = np.random.default_rng(5).normal(size=80)
    found = estimates(laid_out(table), scored(values, NUMBER), [Primary("c", "a", margin=0.7)])
    right = sm.stats.ttost_ind(values[40:], values[:40], -0.7, 0.7)[0]
    assert found.query("kind == 'effect'").p_equivalence.tolist() == pytest.approx([right] * 2)


def test_a_trend_is_the_least_squares_line_through_unevenly_spaced_levels():
    table = grid(4, dose=[0, 1, 3, 10], b="pq")
    values = np.random.default_rng(6).normal(size=len(table)) + table.dose
    trend = pooled(table, values, NUMBER, kind="trend").loc["dose", "10"]
    assert trend.estimate == pytest.approx(np.polyfit(table.dose, values, 1)[0] * 10)
    assert trend.clear


def test_a_marginal_mean_is_over_the_conditions_that_hold_every_level():
    table = grid(2, a="xy", b="pq").query("a == 'x' or b == 'p'")
    means = pooled(table, (table.b == "q") * 9, NUMBER, kind="mean").query("by == ''")
    assert means.estimate["a"].tolist() == pytest.approx([0, 0])
    assert means.estimate["b"].tolist() == pytest.approx([0, 9])


def test_an_exclusion_does_not_pass_one_factors_effect_to_another():
    table = grid(4, time=["HOURS", "DAYS"], info=[True, False], level="abc")
    table = table[(table.time == "DAYS") | table["info"]]
    found = pooled(table, table["info"])
    assert found.loc["time", "DAYS"].estimate == 0
    assert found.loc["info", "false"].estimate == -1


def test_confounded_factors_are_named_and_the_others_still_estimated():
    table = grid(4, a="xy", c="uvwz").assign(b=lambda t: t.a.map({"x": "p", "y": "q"}))
    found = pooled(table, table.index % 3 == 0)
    assert math.isnan(found.loc["a", "y"].estimate)
    assert found.loc["a", "y"].note == "not estimable: confounded with b"
    assert found.loc["c"].p_holm.notna().all()


@pytest.mark.parametrize(
    ("epochs", "cluster", "note"),
    [(10, "vignette", module.ONE_CLUSTER), (1, None, module.ONE_ANSWER)],
)
def test_a_level_with_nothing_to_vary_has_an_estimate_and_no_interval(epochs, cluster, note):
    table = grid(epochs, a="xy")
    effect = pooled(table, table.index == 0, cluster=cluster).loc["a", "y"]
    assert effect.estimate == pytest.approx(-1 / epochs)
    assert effect[["se", "low", "p"]].isna().all()
    assert effect.note == note


def test_a_level_that_one_model_lacks_is_not_estimated_for_it():
    table = grid(2, model="mn", a="xyz", b="pqr")
    table = table[(table.model == "m") | (table.a != "z")]
    found = estimates(laid_out(table), scored(table.index % 3 == 0)).query("kind == 'effect'")
    notes = found[found.estimate.isna()][["model", "level", "note"]].to_numpy().tolist()
    assert notes == [["n", "z", module.NO_RESPONSES]] * 2


def test_a_factor_that_only_one_family_has_is_estimated_within_it():
    table = grid(2, family="fg", a="xy", b="pqr")
    table.loc[table.family == "g", "a"] = None
    found = pooled(table, (table.a == "y") * 7 + (table.family == "g"), NUMBER)
    assert found.loc["a", "y"].estimate == 7
    assert found.loc["family", "g"].note == "not estimable: confounded with a"


@pytest.mark.parametrize("always", [0, 1])
@pytest.mark.parametrize(("cluster", "units"), [("vignette", 18), (None, 90)])
def test_an_outcome_that_never_varies_still_has_intervals(always, cluster, units):
    layout = laid_out(grid(5, a="xy", b="ABCDEFGHI"), cluster=cluster)
    scores = scored(np.full(90, always))
    effect = estimates(layout, scores).iloc[0]
    assert (effect.estimate, effect.p) == (0, 1)
    assert -effect.low == effect.high == pytest.approx(5 / units, rel=0.2)
    rate = rates_of(layout, scores).iloc[0]
    assert rate.estimate == always
    wilson = sm.stats.proportion_confint(0, units, method="wilson")[1]
    assert wilson < rate.high - rate.low < wilson * 1.15  # with t in place of the normal


def test_a_rates_error_is_cr2_too():
    rng = np.random.default_rng(3)
    table = pd.DataFrame({"item": rng.integers(8, size=60)})
    values = (rng.random(60) < 0.4).astype(float)
    rate = rates_of(laid_out(table, cluster="vignette"), scored(values)).iloc[0]
    right = by_the_book(np.ones((60, 1)), values, table.item.to_numpy(), 0)
    assert [rate.estimate, rate.se] == pytest.approx(right[:2])


def test_only_what_the_report_could_show_counts_as_a_comparison_and_each_once():
    table = grid(3, a="xy", b="pqr", item=[f"i{n}" for n in range(20)])
    yes = np.random.default_rng(4).random(len(table)) < 0.3 + 0.3 * (table.a == "y")
    scale = OutcomeScale("c", ("c=YES", "c=NO"), mirrored=True)
    found = estimates(laid_out(table), scored(np.c_[yes, ~yes], scale))
    counted = found[found.p_holm.notna() & ~found.repeat]
    assert list(counted.factor + counted.by) == ["a", "b", "b", "b", "ab"]
    sentences = counted.groupby("sentence")
    least = (sentences.p.min() * sentences.size()).clip(upper=1)
    for column, method in (("p_holm", "holm"), ("p_bh", "fdr_bh")):
        right = sm.stats.multipletests(least, method=method)[1]
        assert list(sentences[column].min()) == pytest.approx(right)
    assert found.query("kind == 'effect' and factor == 'a'").clear.tolist() == [True] * 4
