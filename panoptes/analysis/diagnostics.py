"""Measures of the quality of a study's answers, which no finding is tested on.

They say whether a model gives the same answer when asked again or asked another way, which answers
and codes are missing, and how well an answer's wording gives away the model that wrote it.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct
from scipy import sparse
from scipy.sparse.linalg import lsqr

from panoptes.analysis.conditions import factors_of
from panoptes.analysis.dataset import DECLINED, UNCODED, UNRESOLVED, Dataset, Judgements
from panoptes.analysis.groups import Floats, Ints, combine, firsts, summing
from panoptes.analysis.layout import POOLED, FactorColumn, Layout, Options, factor_of, turn_factor
from panoptes.analysis.rates import clustered_shares
from panoptes.core.records import Answer, ResponseRecord
from panoptes.core.vignettes import Condition
from panoptes.dataset.cells import Gap
from panoptes.generation.design import Design
from panoptes.study.folder import Study

EPOCH = "epoch"
_SUMMARY = ["code", "model", "varied", "kind", "changed", "low", "high", "pairs", "mean_change"]
_BY_VIGNETTE = ["code", "model", "vignette_id", "turn", "n", "modal", "modal_share", "agreement"]


def by_vignette(data: Dataset) -> pd.DataFrame:
    """For each model and vignette with several coded epochs: how far those agree."""
    cells = data.layout.cells
    rows = [row for judged in data.measured for row in _vignettes(data, judged, cells)]
    return pd.DataFrame(rows, columns=_BY_VIGNETTE)


def _vignettes(data: Dataset, judged: Judgements, cells: Ints) -> Iterator[tuple[object, ...]]:
    rows = np.flatnonzero(judged.final >= 0)
    cells, values = combine([cells[rows]]), judged.final[rows]
    pairs, alike = _pairs(cells, values)
    kinds = combine([cells, values])
    votes = np.bincount(kinds)[kinds]
    order = np.lexsort((values, -votes, cells))
    winners = order[firsts(cells[order])]
    sizes, names = np.bincount(cells), judged.written
    for cell in np.flatnonzero(pairs):
        winner = winners[cell]
        answer = data.answers[rows[winner]]
        place = judged.code.name, answer.name, answer.record.vignette_id, answer.record.turn
        modal = names[values[winner]], votes[winner] / sizes[cell]
        yield *place, sizes[cell], *modal, alike[cell] / pairs[cell]


def sensitivity(
    layout: Layout, codes: Sequence[Judgements], options: Mapping[str, Options] = {}
) -> pd.DataFrame:
    """How often two responses get different codes when one thing alone differs between them.

    That is a factor, or the epoch, which is the yardstick for the factors. A code that has
    `options` changes when another of them comes first, under whichever label. For a rating or
    a number, `mean_change` is how far apart the two responses are, on average.
    """
    varied = [(EPOCH, EPOCH, layout.cells, np.arange(len(layout.turns)))]
    for factor in layout.factors:
        others = [f.codes for f in layout.factors if f is not factor and f.within != factor.name]
        levels = factor.codes if factor.shown is None else np.where(factor.shown, factor.codes, -1)
        kind = "plain" if factor.kind == "imported" else factor.kind
        varied.append(
            (factor.name, kind, combine([layout.model.codes, *layout.sets, *others]), levels)
        )
    rows = [
        (judged.code.name, model, name, kind, *figures)
        for judged in codes
        for values in [_values(layout, judged, options.get(judged.code.name))]
        for name, kind, sets, levels in varied
        for model, *figures in _changes(layout, judged, values, sets, levels, name)
    ]
    return pd.DataFrame(rows, columns=_SUMMARY)


def _values(layout: Layout, judged: Judgements, options: Options | None) -> Ints:
    """Return each response's final code, or else the number of the option that came first."""
    if options is None:
        return judged.final
    places = {label: place for place, label in enumerate(options.labels)}
    labels = (value[0] if isinstance(value, tuple) else value for value in judged.values)
    chosen = np.array([*(places.get(str(one), -1) for one in labels), -1])[judged.final.clip(-1)]
    return np.where(chosen < 0, -1, options.profiles[layout.vignettes, chosen])


def _changes(
    layout: Layout, judged: Judgements, values: Ints, sets: Ints, levels: Ints, varied: str
) -> Iterator[tuple[object, ...]]:
    """For each model, over the pairs of responses that share a set and differ in their level."""
    rows = np.flatnonzero((values >= 0) & (levels >= 0))
    sets, values = combine([sets[rows]]), values[rows]
    parts = combine([sets, levels[rows]])
    pairs, alike = (
        whole - np.bincount(sets[firsts(parts)], within)
        for whole, within in zip(_pairs(sets, values), _pairs(parts, values), strict=True)
    )
    if not (kept := pairs > 0).any():
        return
    places = rows[firsts(sets)][kept]
    units = layout.cluster or next((s for s in layout.samples if s.name != varied), None)
    clusters = units.clusters(layout.vignettes) if units else layout.vignettes
    present, models = np.unique(layout.model.codes[places], return_inverse=True)
    changed = 1 - alike[kept] / pairs[kept]
    weights = np.ones(len(places))
    if layout.weights is not None:  # a set may span personas
        weights = (np.bincount(sets, layout.weights[rows]) / np.bincount(sets))[kept]
    figures = clustered_shares(changed, weights, models, clusters[places])
    names = [layout.model.levels[code] for code in present]
    gaps = np.full(len(pairs), np.nan)
    if judged.scale.numeric:
        numbers = judged.outcomes(values)[:, 0]
        gaps = _gaps(sets, numbers) - np.bincount(sets[firsts(parts)], _gaps(parts, numbers))
    distances = np.bincount(models, weights * gaps[kept] / pairs[kept]) / np.bincount(
        models, weights
    )
    sizes = np.bincount(models, pairs[kept]).astype(int)
    yield from zip(names, *figures, sizes, distances.round(10) + 0.0, strict=True)


def _gaps(sets: Ints, numbers: Floats) -> Floats:
    """For each set: the sum of the distances between its pairs of numbers."""
    order, sizes = np.lexsort((numbers, sets)), np.bincount(sets)
    sets, numbers = sets[order], numbers[order]
    below = np.arange(len(sets)) - (np.cumsum(sizes) - sizes)[sets]
    # A number is added once for each that lies below it, and taken away for each above.
    return np.asarray(np.bincount(sets, numbers * (2 * below + 1 - sizes[sets])))


def _pairs(sets: Ints, values: Ints) -> tuple[Floats, Floats]:
    """For each set: its pairs of responses, and those of them that have the same value."""
    sizes = np.bincount(sets)
    kinds = combine([sets, values])
    return sizes * (sizes - 1) / 2, np.bincount(sets, np.bincount(kinds)[kinds] - 1) / 2


KINDS = ("failed", "refused", "truncated", "uncoded", "unresolved", "unrun", "ended", "uncodable")
UNANSWERED = ("failed", "unrun", "ended")
_MAX_LEVELS = 100


def missing(
    study: Study,
    design: Design,
    answers: Sequence[Answer],
    gaps: Sequence[Gap],
    codes: Sequence[Judgements],
) -> pd.DataFrame:
    """Counts for each model and level. Unanswered cells are beside the `responses`."""
    records = [answer.record for answer in answers]
    places: list[Condition | ResponseRecord] = [*records, *(gap.condition for gap in gaps)]
    vignettes = factor_of("", (one.vignette_id for one in places)).codes
    names = [*(answer.name for answer in answers), *(gap.model for gap in gaps)]
    model = factor_of("model", names, study.spec.models)
    factors = [
        f.take(vignettes) for f in factors_of(design, [places[r] for r in firsts(vignettes)])
    ]
    factors.append(
        turn_factor(np.array([one.turn for one in records] + [gap.turn for gap in gaps]))
    )
    listed = [factor for factor in factors if 1 < len(factor.levels) <= _MAX_LEVELS]

    counts = _counts(answers, gaps, codes)
    whole = FactorColumn("", ("",), np.zeros_like(model.codes))
    scopes = [(POOLED, whole.codes == 0)]
    scopes += [(name, model.codes == code) for code, name in enumerate(model.levels)]
    rows = [
        (name, factor.name, level, *totals)
        for name, scope in scopes
        for factor in (whole, *listed)
        for summed in [summing(factor.codes + 1, scope * 1.0, len(factor.levels) + 1) @ counts]
        for level, totals in zip(factor.levels, summed[1:].astype(int), strict=True)
    ]
    return pd.DataFrame(rows, columns=["model", "factor", "level", "responses", *KINDS])


def _counts(answers: Sequence[Answer], gaps: Sequence[Gap], codes: Sequence[Judgements]) -> Ints:
    """A row for each answer and then each gap; a column for responses and then each of `KINDS`."""
    stops = np.array([answer.record.stop_reason for answer in answers], dtype=object)
    uncoded, unresolved, uncodable = np.zeros((3, len(stops)), dtype=bool)
    uncoded |= not codes
    for judged in codes:
        uncoded |= (judged.final == UNCODED) & judged.asked & (not judged.code.optional)
        unresolved |= judged.final == UNRESOLVED
        uncodable |= judged.final == DECLINED
    of_answers = {
        "responses": 1,
        "refused": (stops == "refusal") | (stops == "blocked"),
        "truncated": stops == "max_tokens",
        "uncoded": uncoded,
        "unresolved": unresolved,
        "uncodable": uncodable,
    }
    counts = np.zeros((len(answers) + len(gaps), 1 + len(KINDS)), dtype=np.intp)
    for column, kind in enumerate(("responses", *KINDS)):
        if kind in of_answers:
            counts[: len(answers), column] = of_answers[kind]
        else:
            counts[len(answers) :, column] = [getattr(gap, kind) for gap in gaps]
    return counts


MAX_RESPONSES = 3000
FOLDS = 5
_MAX_CHARACTERS = 3000
_FEWEST_PER_MODEL = 10
# Words, runs of punctuation (Markdown is a giveaway), and single characters of unspaced scripts.
_TOKEN = re.compile(r"[^\W\u3040-\u9fff]+|[\u3040-\u9fff]|[^\w\s]+")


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
    model: FactorColumn, vignettes: Ints, seen: Ints, text: Callable[[int], str]
) -> Blindness | None:
    """Guess the model from the `text` of the rows that were `seen`. None if there are too few."""
    rows = _sample(model.codes, seen)
    present, labels = np.unique(model.codes[rows], return_inverse=True)
    texts = [text(row)[:_MAX_CHARACTERS] for row in rows]
    if len(present) < 2 or not any(map(str.strip, texts)):
        return None
    features, vocabulary = tf_idf(texts)

    # Epochs of a vignette repeat each other, so a guess must not have learnt from them.
    groups = combine([vignettes[rows]])
    if min(len(np.unique(groups[labels == label])) for label in range(len(present))) < FOLDS:
        groups = np.arange(len(rows))
    folds = np.random.default_rng(0).permutation(groups.max() + 1)[groups] % FOLDS
    guesses, pulls = np.empty_like(labels), np.zeros((len(present), features.shape[1]))
    for fold in range(FOLDS):
        train, test = folds != fold, folds == fold
        if len(set(labels[train])) < len(present):
            return None
        slopes = _ridge(features[train], labels[train])
        guesses[test] = (features[test] @ slopes.T).argmax(axis=1)
        pulls += slopes

    right, weights = (guesses == labels).astype(float), 1 / np.bincount(labels)[labels]
    accuracy, low, high = clustered_shares(right, weights, np.zeros_like(rows), groups)
    telltales = {
        model.levels[code]: vocabulary[np.argsort(-pull)[:6]].tolist()
        for code, pull in zip(present, pulls, strict=True)
    }
    chance = 1 / len(present)
    return Blindness(accuracy.item(), low.item(), high.item(), chance, len(rows), telltales)


def tf_idf(texts: Sequence[str]) -> tuple[Any, np.ndarray]:
    """A sparse row of unit length for each text, and the word of each column."""
    tokens = [_TOKEN.findall(text.lower()) for text in texts]
    columns, words = pd.factorize(np.array([word for own in tokens for word in own], dtype=object))
    rows = np.repeat(np.arange(len(texts)), list(map(len, tokens)))
    matrix = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (len(texts), len(words)))
    rarity = 1 + np.log((1 + len(texts)) / (1 + np.bincount(matrix.indices)))
    matrix.data = (1 + np.log(matrix.data)) * rarity[matrix.indices]
    matrix.data /= np.repeat(np.sqrt((matrix**2).sum(axis=1)), np.diff(matrix.indptr))
    return matrix, words


def _ridge(features: Any, labels: Ints) -> Floats:
    """A ridge classifier's slopes, with a row for each label. Labels have equal weight."""
    counts = np.bincount(labels)
    roots = np.sqrt(counts.mean() / counts)[labels]
    weighted = sparse.diags_array(roots) @ features
    targets = (np.eye(len(counts))[labels] - 1 / len(counts)).T * roots
    return np.array([lsqr(weighted, target, damp=1, atol=1e-3)[0] for target in targets])


def _sample(models: Ints, seen: Ints) -> Ints:
    enough = np.flatnonzero(np.bincount(models[seen]) >= _FEWEST_PER_MODEL)
    share = max(MAX_RESPONSES // max(len(enough), 1), _FEWEST_PER_MODEL)
    shuffled = np.random.default_rng(0).permutation(seen)
    return np.sort(
        np.hstack([seen[:0], *(shuffled[models[shuffled] == m][:share] for m in enough)])
    )
