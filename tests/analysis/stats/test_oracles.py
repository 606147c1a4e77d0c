"""The estimators against other people's: R's clubSandwich, statsmodels and ppi-python."""

import io
import subprocess

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.sandwich_covariance import cov_cluster_2groups

from panoptes.analysis.dataset import UNCODED
from panoptes.analysis.frame import Frame
from panoptes.analysis.results import estimation
from tests.analysis.arrays import (
    NUMBER,
    by_people,
    estimates,
    grid,
    laid_out,
    pooled,
    scored,
    thinned,
)
from tests.support.needs import missing, program

# For each study on standard input: the interaction's contrasts, then its joint test.
CLUB_SANDWICH = """
if (!requireNamespace("clubSandwich", quietly = TRUE)) quit(status = 9)
library(clubSandwich)
for (d in split(all <- read.csv("stdin"), all$study)) {
  fit <- lm(as.formula(d$formula[1]), d)
  v <- vcovCR(fit, d$cluster, type = "CR2")
  terms <- grep(d$terms[1], names(coef(fit)), value = TRUE)
  t <- coef_test(fit, v, coefs = terms)
  f <- Wald_test(fit, constrain_zero(terms), v, test = "HTZ")
  rows <- rbind(cbind(t$beta, t$SE, t$df_Satt, t$p_Satt), c(f$Fstat, f$df_num, f$df_denom, f$p_val))
  write.table(cbind(d$study[1], rows), sep = ",", row.names = FALSE, col.names = FALSE)
}
"""
# The factors whose terms are tested, and what the layout is told.
STUDIES = {
    "factors_by_item": (("a", "b"), {"cluster": "item"}),
    "factors_by_vignette": (("a", "b"), {"cluster": "vignette"}),
    "factor_and_model": (("a", "model"), {"cluster": "item"}),
    "one_factor": (("a", ""), {"cluster": "item"}),
    "sampled_items": (("a", "b"), {"sampled": ["item"]}),
}


def simulated_study(name):
    """Unbalanced, but where items are sampled: there vignettes count equally, and in `lm` not."""
    rng = np.random.default_rng(list(name.encode()))
    table = grid(2, model="mn", a="xyz", b="pqr", item=[f"i{n:02}" for n in range(14)])
    table = table if name == "sampled_items" else thinned(table, rng, 0.7)
    vignettes = table.groupby(["a", "b", "item"]).ngroup()
    values = rng.normal(size=len(table)) + rng.normal(0, 2, 126)[vignettes]
    return table, values + (table.a == "y") * ((table.b == "q") + (table.model == "n"))


@pytest.fixture(scope="module")
def club_sandwich():
    tables = []
    for name, ((factor, by), options) in STUDIES.items():
        table, values = simulated_study(name)
        layout = laid_out(table, cluster=options.get("cluster", "item"))
        formula = "y ~ model + a + b + item" + f" + {factor}:{by}" * bool(by)
        columns = {"study": name, "formula": formula, "terms": ":" if by else f"^{factor}"}
        tables.append(table.assign(y=values, cluster=layout.cluster.codes, **columns))
    command = [program("Rscript", get="install R"), "-e", CLUB_SANDWICH]
    given = pd.concat(tables).to_csv(index=False)
    done = subprocess.run(command, input=given, capture_output=True, text=True)
    if done.returncode == 9:
        missing("R lacks clubSandwich: install r-cran-clubsandwich")
    assert done.returncode == 0, done.stderr
    return pd.read_csv(io.StringIO(done.stdout), header=None, index_col=0)


@pytest.mark.parametrize("name", STUDIES)
def test_interactions_and_joint_tests_match_club_sandwich(name, club_sandwich):
    (table, values), ((factor, by), options) = simulated_study(name), STUDIES[name]
    found = estimates(laid_out(table, **options), scored(values, NUMBER))
    found = found[(found.model == "all") & (found.factor == factor) & (found.by == by)]
    first = found[(found.baseline == "x") & found.by_baseline.isin(["", "p", "m"])]
    contrasts = first[first.kind.isin(["effect", "interaction"])].sort_values(["by_level", "level"])
    test = found[found.kind == "test"]
    ours = np.vstack([contrasts[["estimate", "se", "df", "p"]], test[["f", "df1", "df", "p"]]])
    assert ours == pytest.approx(club_sandwich.loc[name].to_numpy(), rel=1e-6)


def test_two_sampled_factors_match_two_way_clustering():
    rng = np.random.default_rng(0)
    table = grid(item=range(60), persona=range(50), a="xy")
    slopes = rng.normal(size=60)[table.item] + rng.normal(size=50)[table.persona]
    table["y"] = slopes * (table.a == "y") + rng.normal(size=len(table))
    fit = smf.ols("y ~ a", table).fit()
    both, by_item, _ = cov_cluster_2groups(fit, table.item.to_numpy(), table.persona.to_numpy())
    effect = pooled(table.drop(columns="y"), table.y, NUMBER, sampled=["item", "persona"])
    assert effect.se.item() == pytest.approx(both[1, 1] ** 0.5, rel=0.01)
    assert effect.se.item() > by_item[1, 1] ** 0.5 * 1.15


@pytest.mark.parametrize("errors", [0.05, 0.25, 0.5])
def test_the_correction_matches_ppi_python_for_good_and_useless_coders(errors):
    from ppi_py import ppi_mean_ci, ppi_mean_pointestimate

    rng = np.random.default_rng(1)
    truth = (rng.random(6000) < 0.3) * 1.0
    guess = np.where(rng.random(6000) < errors, 1 - truth, truth)
    drawn = np.arange(6000) < 600
    layout = laid_out(grid(6000, a="x"))
    coded = by_people(np.where(drawn, truth, UNCODED).astype(int), guess.astype(int), 0.1)
    rates = estimation(Frame(layout, (coded,))).rates
    rates = rates.query("model == 'all' and outcome == 'c=YES'").set_index("source")
    rate = rates.loc["corrected"]
    given = truth[drawn], guess[drawn], guess[~drawn]
    low, high = np.ravel(ppi_mean_ci(*given, alpha=0.05))
    assert rate.estimate == pytest.approx(ppi_mean_pointestimate(*given).item(), abs=0.001)
    assert rate.high - rate.low == pytest.approx(high - low, rel=0.02)
    assert rate.se < rates.se["human"] * 1.005
