import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from panoptes.analysis.diagnostics import blindness, tf_idf
from panoptes.analysis.layout import FactorColumn


def measured(models, texts, vignettes=None):
    rows = np.arange(len(texts))
    model = FactorColumn("model", ("a", "b", "c"), np.asarray(models))
    return blindness(model, rows if vignettes is None else vignettes, rows, texts.__getitem__)


def babble(count):
    words = np.random.default_rng(0).integers(300, size=(count, 20))
    return [" ".join(f"w{word}" for word in row) for row in words]


def test_the_features_are_scikit_learns():
    texts = [*babble(30), "", "W1 w1 w1"]
    ours, words = tf_idf(texts)
    theirs = TfidfVectorizer(sublinear_tf=True, vocabulary=words).fit_transform(texts)
    assert ours.toarray() == pytest.approx(theirs.toarray())


def test_a_habit_of_style_gives_a_model_away():
    models = np.arange(120) % 2
    found = measured(
        models, [t + " ** delve **" * m for t, m in zip(babble(120), models, strict=True)]
    )
    assert found.leaks
    assert found.accuracy > 0.95
    assert set(found.telltales["b"][:2]) == {"**", "delve"}


def test_neither_a_larger_model_nor_repeated_epochs_count_as_a_leak():
    vignettes = np.arange(600) // 4
    models = np.minimum(vignettes % 6, 2)
    found = measured(models, np.repeat(babble(150), 4).tolist(), vignettes)
    assert found.chance == pytest.approx(1 / 3)
    assert found.low < found.chance < found.high


@pytest.mark.parametrize(
    ("models", "texts"),
    [([0] * 40, babble(40)), ([0, 1] * 4, babble(8)), ([0, 1] * 20, [" "] * 40)],
    ids=["one model", "few responses", "no words"],
)
def test_with_nothing_to_learn_from_there_is_no_figure(models, texts):
    assert measured(models, texts) is None
