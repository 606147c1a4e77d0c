"""Agreement on each code: between people, and of each model or rule coder with people.

Each coefficient is `1 - observed / expected` disagreement. They are written out here because no
permissive library has alpha or AC1, and statsmodels' Fleiss's kappa needs every coder on every
response.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import combinations

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import astuple, replace

from panoptes.analysis.dataset import DECLINED, INAPPLICABLE, PEOPLE, Judgements
from panoptes.analysis.groups import TINY, Floats, Ints, combine, firsts, summing
from panoptes.analysis.intervals import critical
from panoptes.analysis.rates import wilson
from panoptes.core.codebook import NOTHING_APPLIES, UNCODABLE, CodeKind

FLOOR = 0.7  # the alpha below which a code is flagged
BETWEEN_PEOPLE = "people"
UNDEFINED = "undefined: only one value was used"
LOW = f"alpha is under {FLOOR}"

_MAX_PAIRED = 6  # up to so many people are also compared two by two
# With more patterns of ratings than this, the jackknife leaves out blocks and not single responses.
_MAX_REPLICATES = 400

# Both disagreements, from 0 to 1, for each row of counts of the patterns.
Disagreement = Callable[["_Patterns", Floats], tuple[Floats, Floats]]


class Coefficient(Struct, frozen=True):
    """One coefficient of agreement, with its interval.

    NaN is undefined: with one value in use, there is no chance agreement to improve on.
    """

    statistic: str
    value: float
    low: float
    high: float
    n: int
    se: float
    method: str


class _Patterns(Struct, frozen=True):
    """Each distinct combination of coders' ratings, with how many coders chose each value."""

    ratings: Ints
    tallies: Floats  # how many coders chose each value
    coders: Floats
    paired: Floats  # 1 where two or more coded
    discord: Floats  # the share of pairs of coders who differ


def coefficients(ratings: Ints, values: int, *, ordinal: bool = False) -> list[Coefficient]:
    """Return alpha, kappa, AC1 and the share that agree, for ratings of categories.

    `ratings` has a row per response and a column per coder: an index below `values`, or -1 for
    none.
    """
    two = ratings.shape[1] == 2
    ratings = ratings[(ratings >= 0).sum(axis=1) >= (2 if two else 1)]
    n = int(((ratings >= 0).sum(axis=1) >= 2).sum())
    if not n:
        return []
    kinds = combine(list(ratings.T))
    patterns = _patterns(ratings[firsts(kinds)], values)
    counts, repeats = _replicates(kinds)
    methods: list[tuple[str, str, Disagreement]] = [
        ("alpha", "ordinal", _ordinal_alpha) if ordinal else ("alpha", "nominal", _nominal_alpha),
        ("kappa", "Cohen", _cohen) if two else ("kappa", "Fleiss", _fleiss),
        ("ac1", "Gwet", _gwet),
        ("percent", "pairwise", _percent_disagreement),
    ]
    with np.errstate(divide="ignore", invalid="ignore"):
        return [
            _with_interval(statistic, method, *measure(patterns, counts), repeats, n)
            for statistic, method, measure in methods
        ]


def numeric_coefficients(ratings: Ints, numbers: Floats) -> list[Coefficient]:
    """Return interval alpha and the share that agree, for ratings that index into `numbers`.

    Kappa and AC1 are left out, since they would take a near miss for a plain disagreement.
    """
    ratings = ratings[(ratings >= 0).sum(axis=1) >= 2]
    kinds = combine(list(ratings.T))
    counts, repeats = _replicates(kinds)
    given = np.append(numbers, np.nan)[ratings[firsts(kinds)]]
    given = (given - np.nanmin(given)) / (np.nanmax(given) - np.nanmin(given) or 1)
    coders = np.isfinite(given).sum(axis=1)
    gaps = np.nan_to_num(given[:, :, None] - given[:, None, :])
    total = counts @ coders
    squares, sums = (counts @ np.nansum(given**power, axis=1) for power in (2, 1))
    discord = (gaps != 0).sum(axis=(1, 2)) / (coders * (coders - 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        observed = counts @ ((gaps**2).sum(axis=(1, 2)) / (coders - 1)) / total
        expected = 2 * (total * squares - sums**2) / (total * (total - 1))
        differing, whole = counts @ discord / counts.sum(axis=1), np.ones(len(counts))
        return [
            _with_interval("alpha", "interval", observed, expected, repeats, len(ratings)),
            _with_interval("percent", "pairwise", differing, whole, repeats, len(ratings)),
        ]


def _patterns(ratings: Ints, values: int) -> _Patterns:
    """Return each row of `ratings` with its count of each value and its rate of disagreement."""
    tallies = np.zeros((len(ratings), values + 1))
    np.add.at(tallies, (np.arange(len(ratings))[:, None], ratings), 1)
    tallies = tallies[:, :values]
    coders = tallies.sum(axis=1)
    differing = coders**2 - (tallies**2).sum(axis=1)
    discord = differing / np.maximum(coders * (coders - 1), 1)
    return _Patterns(ratings, tallies, coders, (coders >= 2).astype(float), discord)


def _replicates(kinds: Ints) -> tuple[Floats, Floats]:
    """Return how often each combination of ratings occurs, with and without jackknife deletions.

    The first array has a row of counts for the full data, and then one for each distinct jackknife
    replicate. The second says how often each replicate occurs.
    """
    counts = np.bincount(kinds).astype(float)
    if len(counts) <= _MAX_REPLICATES:
        return np.vstack([counts, counts - np.eye(len(counts))]), counts
    blocks = np.random.default_rng(0).permutation(len(kinds)) % _MAX_REPLICATES
    left_out = (summing(blocks) @ summing(kinds).T).toarray()
    return np.vstack([counts, counts - left_out]), np.ones(_MAX_REPLICATES)


def _with_interval(
    statistic: str, method: str, observed: Floats, expected: Floats, repeats: Floats, n: int
) -> Coefficient:
    """Return an agreement coefficient with its interval, from observed and expected disagreement.

    Each has the data's value first, and then each jackknife replicate's. The interval is Wilson's
    for the disagreement, at the size that the jackknife error implies. It leans away from 1, and
    coders who always agreed still get one.
    """
    if not expected[0] > TINY:
        return Coefficient(statistic, np.nan, np.nan, np.nan, n, np.nan, method)
    ratios = np.where(expected > TINY, observed / expected, 0.0)
    centre = np.average(ratios[1:], weights=repeats)
    se = np.sqrt(repeats @ (ratios[1:] - centre) ** 2 * (1 - 1 / repeats.sum()))
    spread = observed[0] * (1 - observed[0])
    size = spread / (se * expected[0]) ** 2 if se > TINY and spread > TINY else n
    least, most = wilson(observed[0], size, critical(n - 1))
    low, high = max(1 - most / expected[0], min(-1, 1 - ratios[0])), 1 - least / expected[0]
    if n < 2:
        low = high = se = np.nan
    return Coefficient(statistic, 1 - ratios[0], float(low), float(high), n, float(se), method)


def _percent_disagreement(patterns: _Patterns, counts: Floats) -> tuple[Floats, Floats]:
    """Return the share of pairs of coders who differ, and 1 as the expected disagreement."""
    return counts @ patterns.discord / (counts @ patterns.paired), np.ones(len(counts))


def _fleiss(patterns: _Patterns, counts: Floats) -> tuple[Floats, Floats]:
    """Return the observed and expected disagreement of Fleiss's kappa, by row of `counts`."""
    shares = counts @ (patterns.tallies / patterns.coders[:, None]) / counts.sum(axis=1)[:, None]
    return _percent_disagreement(patterns, counts)[0], 1 - (shares**2).sum(axis=1)


def _gwet(patterns: _Patterns, counts: Floats) -> tuple[Floats, Floats]:
    """Return the observed and expected disagreement of Gwet's AC1, by row of `counts`."""
    observed, spread = _fleiss(patterns, counts)
    return observed, 1 - spread / (patterns.tallies.shape[1] - 1)


def _cohen(patterns: _Patterns, counts: Floats) -> tuple[Floats, Floats]:
    """Return the observed and expected disagreement of Cohen's kappa, by row of `counts`."""
    size = patterns.tallies.shape[1]
    first, second = (summing(coder, size=size) @ counts.T for coder in patterns.ratings.T)
    chance = (first * second).sum(axis=0) / counts.sum(axis=1) ** 2
    return _percent_disagreement(patterns, counts)[0], 1 - chance


def _nominal_alpha(patterns: _Patterns, counts: Floats) -> tuple[Floats, Floats]:
    """Return the observed and expected disagreement of Krippendorff's nominal alpha."""
    used = (counts * patterns.paired) @ patterns.tallies
    total = used.sum(axis=1)
    observed = counts @ (patterns.discord * patterns.coders) / total
    return observed, (total**2 - (used**2).sum(axis=1)) / (total * (total - 1))


def _ordinal_alpha(patterns: _Patterns, counts: Floats) -> tuple[Floats, Floats]:
    """Return the observed and expected disagreement of Krippendorff's ordinal alpha.

    Its distance is the squared difference between mid-ranks.
    """
    used = (counts * patterns.paired) @ patterns.tallies
    total = used.sum(axis=1)
    ranks = (used.cumsum(axis=1) - used / 2) / total[:, None]
    within = patterns.coders * (ranks**2 @ patterns.tallies.T) - (ranks @ patterns.tallies.T) ** 2
    observed = 2 * (counts * within) @ (1 / np.maximum(patterns.coders - 1, 1)) / total
    between = total * (used * ranks**2).sum(axis=1) - (used * ranks).sum(axis=1) ** 2
    return np.maximum(observed, 0), 2 * between / (total * (total - 1))


class Ratings(Struct, frozen=True):
    """Some coders' ratings of one code, or of one value of a code that allows several."""

    code: str
    between: str  # which kinds of coder they are, in words
    coders: tuple[str, ...]
    labels: tuple[str, ...]
    kind: CodeKind
    ratings: Ints  # a row per response and a column per coder: an index into `labels`, or -1


def ratings_to_compare(codes: Iterable[Judgements]) -> list[Ratings]:
    """Return the ratings of each code by each group of coders whose agreement is reported."""
    found: list[Ratings] = []
    for code in codes:
        for judged in (code, *_off_scale_codes(code)):
            for between, columns in _coder_groups(judged):
                ratings = np.maximum(np.column_stack(list(columns.values())), -1)
                if ((ratings >= 0).sum(axis=1) > 1).any():
                    found += _ratings_by_question(judged, between, tuple(columns), ratings)
    return found


def _off_scale_codes(judged: Judgements) -> Iterator[Judgements]:
    """Yield "cannot be coded" and "nothing applies" as yes-or-no codes, if any coder said them."""
    for value, mark in ((UNCODABLE, DECLINED), (NOTHING_APPLIES, INAPPLICABLE)):
        if any(mark in indices for indices in judged.by_coder.values()):
            yield replace(
                judged,
                code=replace(judged.code, kind="multiple", values=(value,), definitions=()),
                values=((value,), ()),
                by_coder={coder: _has_mark(own, mark) for coder, own in judged.by_coder.items()},
                human=_has_mark(judged.human, mark),
            )


def _has_mark(indices: Ints, mark: int) -> Ints:
    """Return judgements recoded as 0 where they equal `mark`, and 1 where they are another value.

    `mark` is the negative index for "cannot be coded" or "nothing applies". Any other judgement
    that has no value is left as it is.
    """
    return np.select([indices == mark, (indices >= 0) | (indices == INAPPLICABLE)], [0, 1], indices)


def _coder_groups(judged: Judgements) -> Iterator[tuple[str, dict[str, Ints]]]:
    """Yield a label for each group of coders to compare, with their judgements by coder's name."""
    people = {c.name: indices for c, indices in judged.by_coder.items() if c.kind == "person"}
    machines = {c: indices for c, indices in judged.by_coder.items() if c.kind not in PEOPLE}
    if len(people) > 1:
        yield BETWEEN_PEOPLE, people
    if 2 < len(people) <= _MAX_PAIRED:
        yield from (("two people", dict(pair)) for pair in combinations(people.items(), 2))
    for coder, indices in machines.items():
        label = "the people" if coder.name == "people" else "people"
        yield f"{coder.kind} and people", {coder.name: indices, label: judged.human}
    if len(machines) > 1:
        yield "automatic coders", {coder.name: indices for coder, indices in machines.items()}


def _ratings_by_question(
    judged: Judgements, between: str, coders: tuple[str, ...], ratings: Ints
) -> Iterator[Ratings]:
    """Yield a code's `Ratings`, once for each aspect on which agreement is measured.

    A ranking is compared whole and by its first place, on which the chances of coming first rest. A
    code that allows several values is compared value by value.
    """
    code = judged.code
    if code.ranking:
        yield Ratings(code.name, between, coders, tuple(judged.written), "nominal", ratings)
        tops = [str(named[0]) for named in judged.tuples]
        labels = tuple(dict.fromkeys([*map(str, code.values), *tops]))
        first = np.array([*map(labels.index, tops), -1])[ratings]
        yield Ratings(f"{code.name} (first place)", between, coders, labels, "nominal", first)
    elif code.kind == "multiple":
        chosen = judged.outcomes(np.arange(len(judged.values))).astype(np.intp)
        for outcome, has in zip(judged.scale.outcomes, chosen.T, strict=True):
            given = np.append(has, -1)[ratings]
            yield Ratings(outcome, between, coders, ("no", "yes"), "nominal", given)
    else:
        labels = tuple(map(str, judged.values))
        yield Ratings(code.name, between, coders, labels, code.kind, ratings)


def agreement_rows(compared: Iterable[Ratings]) -> pd.DataFrame:
    """Return the table of `agreement.csv`, with a row for each coefficient of each comparison."""
    rows = []
    for one in compared:
        if one.kind == "number":
            each = numeric_coefficients(one.ratings, np.array(one.labels, dtype=float))
        else:
            each = coefficients(one.ratings, len(one.labels), ordinal=one.kind == "ordinal")
        for found in each:
            note = ""
            if np.isnan(found.value):
                note = UNDEFINED
            elif found.statistic == "alpha" and found.value < FLOOR:
                note = LOW
            rows.append((one.code, "+".join(one.coders), *astuple(found), one.between, note))
    columns = ["code", "coders", *Coefficient.__struct_fields__, "between", "note"]
    return pd.DataFrame(rows, columns=columns)


def confusion_rows(compared: Iterable[Ratings]) -> pd.DataFrame:
    """Return the table of `confusion.csv`: how often two coders gave each pair of values."""
    rows = []
    for one in compared:
        if len(one.coders) == 2 and one.kind != "number":
            both = one.ratings[(one.ratings >= 0).all(axis=1)]
            pairs, counts = np.unique(both @ [len(one.labels), 1], return_counts=True)
            for pair, size in zip(pairs, counts, strict=True):
                first, second = divmod(pair, len(one.labels))
                rows.append((one.code, *one.coders, one.labels[first], one.labels[second], size))
    return pd.DataFrame(rows, columns=["code", "coder_a", "coder_b", "value_a", "value_b", "n"])
