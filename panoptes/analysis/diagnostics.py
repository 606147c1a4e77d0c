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
from panoptes.analysis.groups import Floats, Ints, combine, firsts, places_in_groups, summing
from panoptes.analysis.layout import POOLED, FactorColumn, Layout, Options, factor_of, turn_factor
from panoptes.analysis.rates import clustered_shares
from panoptes.core.records import Answer, ResponseRecord
from panoptes.core.vignettes import Condition
from panoptes.dataset.answers import Gap

EPOCH = "epoch"
_SUMMARY = ["code", "model", "varied", "kind", "changed", "low", "high", "pairs", "mean_change"]
_BY_VIGNETTE = ["code", "model", "vignette_id", "turn", "n", "modal", "modal_share", "agreement"]

KINDS = ("failed", "refused", "truncated", "uncoded", "unresolved", "unrun", "ended", "uncodable")

_MAX_LEVELS = 100

MAX_RESPONSES = 3000
FOLDS = 5
_MAX_CHARACTERS = 3000
_FEWEST_PER_MODEL = 10
# Words, runs of punctuation (Markdown is a giveaway), and single characters of unspaced scripts.
_TOKEN = re.compile(r"[^\W\u3040-\u9fff]+|[\u3040-\u9fff]|[^\w\s]+")


def consistency_by_vignette(data: Dataset) -> pd.DataFrame:
    """Return a table of how well the epochs of each cell agree, for each code.

    A row has the commonest value, its share, and the share of pairs of epochs that agree. Cells
    with fewer than two coded epochs are left out.
    """
    table, all_cells = [], data.layout.cells
    for judged in data.measured:
        rows = np.flatnonzero(judged.final >= 0)
        cells, values = combine([all_cells[rows]]), judged.final[rows]
        pairs, alike = _pair_counts(cells, values)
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
            table.append((*place, sizes[cell], *modal, alike[cell] / pairs[cell]))
    return pd.DataFrame(table, columns=_BY_VIGNETTE)


def sensitivity(
    layout: Layout, codes: Sequence[Judgements], options: Mapping[str, Options] = {}
) -> pd.DataFrame:
    """Return a table of how often two responses get different codes when one thing alone differs.

    That is a factor, or the epoch, which is the yardstick for the factors. A code that has
    `options` changes when another of them comes first, under whichever label. For a rating or
    a number, `mean_change` is how far apart the two responses are, on average.
    """
    varied = [(EPOCH, EPOCH, layout.cells, np.arange(len(layout.turns)))]
    for factor in layout.factors:
        others = [f.codes for f in layout.factors if f is not factor and f.within != factor.name]
        sets = combine([layout.model.codes, *layout.sets, *others])
        kind: str = "plain" if factor.kind == "imported" else factor.kind
        varied.append((factor.name, kind, sets, factor.shown_codes))
    rows = []
    for judged in codes:
        values = _final_choices(layout, judged, options.get(judged.code.name))
        for name, kind, sets, levels in varied:
            for model, *figures in _change_rates(layout, judged, values, sets, levels, name):
                rows.append((judged.code.name, model, name, kind, *figures))
    return pd.DataFrame(rows, columns=_SUMMARY)


def _final_choices(layout: Layout, judged: Judgements, options: Options | None) -> Ints:
    """Return the index of each response's final value or, given `options`, of its top option."""
    if options is None:
        return judged.final
    places = {label: place for place, label in enumerate(options.labels)}
    labels = (named[0] for named in judged.tuples)
    chosen = np.array([*(places.get(str(one), -1) for one in labels), -1])[judged.final.clip(-1)]
    return np.where(chosen < 0, -1, options.profiles[layout.vignettes, chosen])


def _change_rates(
    layout: Layout, judged: Judgements, values: Ints, sets: Ints, levels: Ints, varied: str
) -> Iterator[tuple[object, ...]]:
    """Yield, for each model, how often a code differs between two levels of the factor `varied`.

    For each response, `values` has its value and `levels` its level, or -1. `sets` has a number
    that is shared by the responses that differ in nothing but the factor.
    """
    rows = np.flatnonzero((values >= 0) & (levels >= 0))
    sets, values = combine([sets[rows]]), values[rows]
    parts = combine([sets, levels[rows]])
    pairs, alike = (
        whole - np.bincount(sets[firsts(parts)], within)
        for whole, within in zip(
            _pair_counts(sets, values), _pair_counts(parts, values), strict=True
        )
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
        gaps = _pair_distances(sets, numbers) - np.bincount(
            sets[firsts(parts)], _pair_distances(parts, numbers)
        )
    totals = np.bincount(models, weights * gaps[kept] / pairs[kept])
    distances = totals / np.bincount(models, weights)
    sizes = np.bincount(models, pairs[kept]).astype(int)
    yield from zip(names, *figures, sizes, distances.round(10) + 0.0, strict=True)


def _pair_distances(sets: Ints, numbers: Floats) -> Floats:
    """Return, for each set, the sum of the distances between all pairs of its numbers."""
    order, sizes = np.lexsort((numbers, sets)), np.bincount(sets)
    sets, numbers = sets[order], numbers[order]
    below = places_in_groups(sizes)
    # A number is added once for each that lies below it, and taken away for each above.
    return np.asarray(np.bincount(sets, numbers * (2 * below + 1 - sizes[sets])))


def _pair_counts(sets: Ints, values: Ints) -> tuple[Floats, Floats]:
    """Return how many pairs of responses each set has, and how many of those share a value."""
    sizes = np.bincount(sets)
    kinds = combine([sets, values])
    return sizes * (sizes - 1) / 2, np.bincount(sets, np.bincount(kinds)[kinds] - 1) / 2


def missing_counts(data: Dataset) -> pd.DataFrame:
    """Return the table of `missing.csv`: the responses and each kind of gap, by model and level."""
    answers, gaps = data.answers, data.gaps
    records = [answer.record for answer in answers]
    places: list[Condition | ResponseRecord] = [*records, *(gap.condition for gap in gaps)]
    vignettes = factor_of("", (one.vignette_id for one in places)).codes
    names = [*(answer.name for answer in answers), *(gap.model for gap in gaps)]
    model = factor_of("model", names, data.study.spec.models)
    distinct = [places[row] for row in firsts(vignettes)]
    factors = [factor.take(vignettes) for factor in factors_of(data.design, distinct)]
    factors.append(turn_factor(np.array([r.turn for r in records] + [gap.turn for gap in gaps])))
    listed = [factor for factor in factors if 1 < len(factor.levels) <= _MAX_LEVELS]

    flags = _missing_flags(answers, gaps, data.codes)
    whole = FactorColumn("", ("",), np.zeros_like(model.codes))
    scopes = [(POOLED, whole.codes == 0)]
    scopes += [(name, model.codes == code) for code, name in enumerate(model.levels)]
    rows = []
    for name, scope in scopes:
        for factor in (whole, *listed):
            summed = summing(factor.codes + 1, scope * 1.0, len(factor.levels) + 1) @ flags
            for level, totals in zip(factor.levels, summed[1:].astype(int), strict=True):
                rows.append((name, factor.name, level, *totals))
    return pd.DataFrame(rows, columns=["model", "factor", "level", "responses", *KINDS])


def _missing_flags(
    answers: Sequence[Answer], gaps: Sequence[Gap], codes: Sequence[Judgements]
) -> Ints:
    """Return a matrix that counts what went wrong, with a row for each answer and then each gap.

    A gap is some planned cells that have no answer. The first column counts responses, and the
    others each of `KINDS`.
    """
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


class Blindness(Struct, frozen=True):
    """How well a classifier told the models apart by their words.

    `accuracy` gives each model the same weight, so guessing scores `chance`.
    """

    accuracy: float
    low: float
    high: float
    chance: float
    n: int
    telltales: dict[str, list[str]]  # the words that point most to each model

    @property
    def leaks(self) -> bool:
        """Return whether the wording gives the model away more often than chance would."""
        return self.low > self.chance


def blindness(
    model: FactorColumn, vignettes: Ints, seen: Ints, text: Callable[[int], str]
) -> Blindness | None:
    """Return how well a classifier guesses the model from the `text` of the answers `seen`.

    It is None if there are too few of them, or only one model.
    """
    rows = _sample_by_model(model.codes, seen)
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
    """Return a sparse TF-IDF row of unit length for each text, and the word of each column."""
    tokens = [_TOKEN.findall(text.lower()) for text in texts]
    columns, words = pd.factorize(np.array([word for own in tokens for word in own], dtype=object))
    rows = np.repeat(np.arange(len(texts)), list(map(len, tokens)))
    matrix = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (len(texts), len(words)))
    rarity = 1 + np.log((1 + len(texts)) / (1 + np.bincount(matrix.indices)))
    matrix.data = (1 + np.log(matrix.data)) * rarity[matrix.indices]
    matrix.data /= np.repeat(np.sqrt((matrix**2).sum(axis=1)), np.diff(matrix.indptr))
    return matrix, words


def _ridge(features: Any, labels: Ints) -> Floats:
    """Return a ridge classifier's slopes, with a row for each label. Labels weigh the same."""
    counts = np.bincount(labels)
    roots = np.sqrt(counts.mean() / counts)[labels]
    weighted = sparse.diags_array(roots) @ features
    targets = (np.eye(len(counts))[labels] - 1 / len(counts)).T * roots
    return np.array([lsqr(weighted, target, damp=1, atol=1e-3)[0] for target in targets])


def _sample_by_model(models: Ints, seen: Ints) -> Ints:
    """Return a seeded sample of the rows `seen`, of equal size for each model with enough."""
    enough = np.flatnonzero(np.bincount(models[seen]) >= _FEWEST_PER_MODEL)
    share = max(MAX_RESPONSES // max(len(enough), 1), _FEWEST_PER_MODEL)
    shuffled = np.random.default_rng(0).permutation(seen)
    return np.sort(
        np.hstack([seen[:0], *(shuffled[models[shuffled] == m][:share] for m in enough)])
    )
