"""How well the wording of a response gives away the model that wrote it."""

from collections.abc import Callable

import numpy as np
from msgspec import Struct
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold

from panoptes.analysis.layout import Factor, Ints, Scale, Scores, combine
from panoptes.analysis.means import bounded, group_means

MAX_RESPONSES = 3000
FOLDS = 5
_MAX_CHARACTERS = 3000
_FEWEST_PER_MODEL = 10
# Words, runs of punctuation (Markdown is a giveaway), and single characters of unspaced scripts.
_TOKEN = r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|[^\w\s]+"


class Blindness(Struct, frozen=True):
    """`accuracy` gives each model the same weight, so guessing scores `chance`."""

    accuracy: float
    low: float
    high: float
    chance: float
    n: int
    telltales: dict[str, list[str]]  # the words that point most to each model

    @property
    def leaks(self) -> bool:
        return self.low > self.chance


def blindness(
    model: Factor, vignettes: Ints, seen: Ints, text: Callable[[int], str]
) -> Blindness | None:
    """Guess the model from the `text` of the rows that were `seen`. None if there are too few."""
    rows = _sample(model.codes, seen)
    present, labels = np.unique(model.codes[rows], return_inverse=True)
    texts = [text(row)[:_MAX_CHARACTERS] for row in rows]
    if len(present) < 2 or not any(map(str.strip, texts)):
        return None
    words = TfidfVectorizer(token_pattern=_TOKEN, sublinear_tf=True, max_features=20_000)
    # A tenth of the usual penalty. Its parameter has different names in different versions.
    features = words.fit_transform(texts) * np.sqrt(10)

    # Epochs of a vignette repeat each other, so a guess must not have learnt from them.
    groups = combine([vignettes[rows]])
    if min(len(np.unique(groups[labels == label])) for label in range(len(present))) < FOLDS:
        groups = np.arange(len(rows))
    guesses = np.empty_like(labels)
    classifier = LogisticRegression(class_weight="balanced", max_iter=500, tol=1e-3)
    for train, test in GroupKFold(FOLDS, shuffle=True, random_state=0).split(rows, groups=groups):
        if len(set(labels[train])) < len(present):
            return None
        guesses[test] = classifier.fit(features[train], labels[train]).predict(features[test])

    right = (guesses == labels)[:, None].astype(float)
    scores = Scores("model", Scale("", ("",)), rows, right, 1 / np.bincount(labels)[labels])
    accuracy, _, low, high = bounded(group_means(scores, np.zeros_like(rows), groups), scores)
    pulls = classifier.coef_ if len(present) > 2 else classifier.coef_ * [[-1], [1]]
    vocabulary = words.get_feature_names_out()
    telltales = {
        model.levels[code]: vocabulary[np.argsort(-pull)[:6]].tolist()
        for code, pull in zip(present, pulls, strict=True)
    }
    chance = 1 / len(present)
    return Blindness(accuracy.item(), low.item(), high.item(), chance, len(rows), telltales)


def _sample(models: Ints, seen: Ints) -> Ints:
    enough = np.flatnonzero(np.bincount(models[seen]) >= _FEWEST_PER_MODEL)
    share = max(MAX_RESPONSES // max(len(enough), 1), _FEWEST_PER_MODEL)
    shuffled = np.random.default_rng(0).permutation(seen)
    return np.sort(
        np.hstack([seen[:0], *(shuffled[models[shuffled] == m][:share] for m in enough)])
    )
