import json
import math

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats import inter_rater

from panoptes.analysis.agreement import coefficients, numeric_coefficients
from tests.support.needs import reference_data


def measured(ratings, values=None, **options):
    ratings = np.asarray(ratings)
    found = coefficients(ratings, values or ratings.max() + 1, **options)
    return {coefficient.statistic: coefficient for coefficient in found}


def indices(table):
    return pd.factorize(table.to_numpy().ravel(), sort=True)[0].reshape(table.shape)


def from_counts(counts):
    return [pair for pair, count in np.ndenumerate(np.asarray(counts)) for _ in range(count)]


@pytest.fixture
def expected():
    return json.loads(reference_data("expected.json").read_text())


def test_alpha_matches_krippendorffs_example(expected):
    ratings = indices(pd.read_csv(reference_data("agreement/krippendorff_4x12.csv"), index_col=0))
    right = expected["krippendorff_4x12"]["computed"]
    nominal, ordinal = measured(ratings), measured(ratings, ordinal=True)
    assert nominal["alpha"].value == pytest.approx(right["nominal"], abs=1e-12)
    assert ordinal["alpha"].value == pytest.approx(right["ordinal"], abs=1e-12)
    assert (round(nominal["alpha"].value, 3), round(ordinal["alpha"].value, 3)) == (0.743, 0.815)
    others = right["python_irrCAC_value_se"]
    assert nominal["kappa"].value == pytest.approx(others["fleiss"][0], abs=1e-5)
    assert nominal["ac1"].value == pytest.approx(others["AC1"][0], abs=1e-5)


def test_kappa_matches_fleisss_diagnoses(expected):
    table = pd.read_csv(reference_data("agreement/fleiss1971_diagnoses.csv"), index_col=0)
    found, right = measured(indices(table)), expected["fleiss1971"]["computed"]
    assert (round(found["kappa"].value, 3), found["kappa"].method) == (0.430, "Fleiss")
    assert found["alpha"].value == pytest.approx(right["alpha_nominal"])
    assert [found["ac1"].value, found["ac1"].se] == pytest.approx(right["AC1_value_se"], rel=0.01)


def test_kappa_and_ac1_match_gwets_abstractors(expected):
    table = pd.read_csv(reference_data("agreement/gwet_abstractors_table.csv"), index_col=0)
    found, right = measured(from_counts(table)), expected["gwet_abstractors"]["published"]
    for statistic, (value, se) in {"kappa": right["cohen"], "ac1": right["AC1"]}.items():
        assert found[statistic].value == pytest.approx(value, abs=1e-6)
        assert found[statistic].se == pytest.approx(se, rel=0.02)
    assert found["percent"].value == pytest.approx(0.89)


def test_a_rare_code_has_a_low_kappa_and_a_high_ac1(expected):
    table = pd.read_csv(reference_data("pct/multilabel_codes.csv"))
    found = measured(table[["annot1_refusal", "annot2_refusal"]].to_numpy())
    right = expected["pct_multilabel"]["refusal"]
    assert [found[name].value for name in ("percent", "kappa", "ac1")] == pytest.approx(
        [right["agree"], right["cohen"], right["AC1"]], abs=1e-5
    )


def noisy(responses, coders, values, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.integers(values, size=(responses, 1))
    guesses = rng.integers(values, size=(responses, coders))
    return np.where(rng.random((responses, coders)) < 0.8, truth, guesses)


def test_kappas_match_statsmodels():
    two, five = noisy(300, 2, 4), noisy(300, 5, 4)
    cohen = inter_rater.cohens_kappa(inter_rater.to_table(two)[0])
    assert measured(two)["kappa"].value == pytest.approx(cohen.kappa)
    assert measured(two)["kappa"].se == pytest.approx(cohen.std_kappa, rel=0.02)
    fleiss = inter_rater.fleiss_kappa(inter_rater.aggregate_raters(five)[0])
    assert measured(five)["kappa"].value == pytest.approx(fleiss)


def test_many_patterns_of_ratings_still_get_the_right_error():
    ratings = noisy(5000, 2, 40)
    cohen = inter_rater.cohens_kappa(inter_rater.to_table(ratings)[0])
    assert measured(ratings)["kappa"].se == pytest.approx(cohen.std_kappa, rel=0.1)


def test_with_one_value_in_use_alpha_and_kappa_are_undefined():
    found = measured([[1, 1]] * 20, values=3)
    assert math.isnan(found["alpha"].value)
    assert math.isnan(found["kappa"].value)
    assert math.isnan(measured([[1, 1]] * 20, values=3, ordinal=True)["alpha"].value)
    assert found["percent"].value == found["ac1"].value == 1


def test_perfect_agreement_on_a_few_responses_is_not_certain():
    few, many = (measured([[0, 0], [1, 1]] * pairs)["alpha"] for pairs in (5, 500))
    assert few.value == few.high == 1
    assert few.low < 0.7 < 0.99 < many.low < 1


def test_coders_who_share_no_response_have_no_agreement():
    assert measured([[0, -1], [-1, 1]]) == {}


def test_one_shared_response_gives_no_interval():
    found = measured([[0, 1], [1, -1]])["percent"]
    assert (found.value, found.n) == (0, 1)
    assert math.isnan(found.low)


def test_interval_alpha_is_krippendorffs_for_his_own_example():
    coders = ["123321412   ", "1233224125 3", " 3332342251 ", "12332441251 "]
    ratings = np.array([[int(one) - 1 if one != " " else -1 for one in row] for row in coders]).T
    alpha, _ = numeric_coefficients(ratings, np.arange(1.0, 6))
    assert (alpha.method, alpha.value) == ("interval", pytest.approx(0.849, abs=0.0005))
    assert alpha.low < alpha.value < alpha.high <= 1
