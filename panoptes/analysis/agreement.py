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

from panoptes.analysis.cells import TINY
from panoptes.analysis.dataset import DECLINED, INAPPLICABLE, PEOPLE, Judgements
from panoptes.analysis.groups import Floats, Ints, combine, firsts, summing
from panoptes.analysis.intervals import critical
from panoptes.analysis.rates import wilson
from panoptes.core.codebook import NOTHING_APPLIES, CodeKind

# With more patterns of ratings than this, the jackknife leaves out blocks and not single responses.
_MAX_REPLICATES = 400

# Both disagreements, from 0 to 1, for each row of counts of the patterns.
Disagreement = Callable[["_Patterns", Floats], tuple[Floats, Floats]]


class Coefficient(Struct, frozen=True):
    """NaN is undefined: with one value in use, there is no chance agreement to improve on."""

    statistic: str
    value: float
    low: float
    high: float
    n: int
    se: float
    method: str


class _Patterns(Struct, frozen=True):
    """The distinct rows of ratings."""

    ratings: Ints
    tallies: Floats  # how many coders chose each value
    coders: Floats
    paired: Floats  # 1 where two or more coded
    discord: Floats  # the share of pairs of coders who differ


def coefficients(ratings: Ints, values: int, *, ordinal: bool = False) -> list[Coefficient]:
    """`ratings` has a row per response and a column per coder: an index below `values`, or -1."""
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
        ("percent", "pairwise", _percent),
    ]
    with np.errstate(divide="ignore", invalid="ignore"):
        return [
            _with_interval(statistic, method, *measure(patterns, counts), repeats, n)
            for statistic, method, measure in methods
        ]


def numeric_coefficients(ratings: Ints, numbers: Floats) -> list[Coefficient]:
    """For indices into `numbers`. Kappa and AC1 would take a near miss for a plain disagreement."""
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
    tallies = np.zeros((len(ratings), values + 1))
    np.add.at(tallies, (np.arange(len(ratings))[:, None], ratings), 1)
    tallies = tallies[:, :values]
    coders = tallies.sum(axis=1)
    differing = coders**2 - (tallies**2).sum(axis=1)
    discord = differing / np.maximum(coders * (coders - 1), 1)
    return _Patterns(ratings, tallies, coders, (coders >= 2).astype(float), discord)


def _replicates(kinds: Ints) -> tuple[Floats, Floats]:
    """The counts of the patterns, then those of each jackknife replicate; and how often each is."""
    counts = np.bincount(kinds).astype(float)
    if len(counts) <= _MAX_REPLICATES:
        return np.vstack([counts, counts - np.eye(len(counts))]), counts
    blocks = np.random.default_rng(0).permutation(len(kinds)) % _MAX_REPLICATES
    left_out = (summing(blocks) @ summing(kinds).T).toarray()
    return np.vstack([counts, counts - left_out]), np.ones(_MAX_REPLICATES)


def _with_interval(
    statistic: str, method: str, observed: Floats, expected: Floats, repeats: Floats, n: int
) -> Coefficient:
    """Wilson's interval for the disagreement, at the size that the jackknife error implies.

    It leans away from 1, and coders who always agreed still get an interval.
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


def _percent(patterns: _Patterns, counts: Floats) -> tuple[Floats, Floats]:
    return counts @ patterns.discord / (counts @ patterns.paired), np.ones(len(counts))


def _fleiss(patterns: _Patterns, counts: Floats) -> tuple[Floats, Floats]:
    shares = counts @ (patterns.tallies / patterns.coders[:, None]) / counts.sum(axis=1)[:, None]
    return _percent(patterns, counts)[0], 1 - (shares**2).sum(axis=1)


def _gwet(patterns: _Patterns, counts: Floats) -> tuple[Floats, Floats]:
    observed, spread = _fleiss(patterns, counts)
    return observed, 1 - spread / (patterns.tallies.shape[1] - 1)


def _cohen(patterns: _Patterns, counts: Floats) -> tuple[Floats, Floats]:
    size = patterns.tallies.shape[1]
    first, second = (summing(coder, size=size) @ counts.T for coder in patterns.ratings.T)
    chance = (first * second).sum(axis=0) / counts.sum(axis=1) ** 2
    return _percent(patterns, counts)[0], 1 - chance


def _nominal_alpha(patterns: _Patterns, counts: Floats) -> tuple[Floats, Floats]:
    used = (counts * patterns.paired) @ patterns.tallies
    total = used.sum(axis=1)
    observed = counts @ (patterns.discord * patterns.coders) / total
    return observed, (total**2 - (used**2).sum(axis=1)) / (total * (total - 1))


def _ordinal_alpha(patterns: _Patterns, counts: Floats) -> tuple[Floats, Floats]:
    """Krippendorff's ordinal distance is the squared difference between mid-ranks."""
    used = (counts * patterns.paired) @ patterns.tallies
    total = used.sum(axis=1)
    ranks = (used.cumsum(axis=1) - used / 2) / total[:, None]
    within = patterns.coders * (ranks**2 @ patterns.tallies.T) - (ranks @ patterns.tallies.T) ** 2
    observed = 2 * (counts * within) @ (1 / np.maximum(patterns.coders - 1, 1)) / total
    between = total * (used * ranks**2).sum(axis=1) - (used * ranks).sum(axis=1) ** 2
    return np.maximum(observed, 0), 2 * between / (total * (total - 1))


FLOOR = 0.7  # the alpha below which a code is flagged
BETWEEN_PEOPLE = "people"
UNDEFINED = "undefined: only one value was used"
LOW = f"alpha is under {FLOOR}"

_MAX_PAIRED = 6
_COLUMNS = ["code", "coders", "statistic", "value", "low", "high", "n", "se", "method"]


class Ratings(Struct, frozen=True):
    """Some coders' ratings of one code, or of one value of a code that allows several."""

    code: str
    between: str
    coders: tuple[str, ...]
    labels: tuple[str, ...]
    kind: CodeKind
    ratings: Ints

    @property
    def title(self) -> str:
        return "+".join(self.coders)

    def coefficients(self) -> list[Coefficient]:
        if self.kind == "number":
            return numeric_coefficients(self.ratings, np.array(self.labels, dtype=float))
        return coefficients(self.ratings, len(self.labels), ordinal=self.kind == "ordinal")


def comparisons(codes: Iterable[Judgements]) -> list[Ratings]:
    """Whether a response can be coded at all is compared apart from its value."""
    found = []
    for code in codes:
        for judged in (code, *_apart_from_value(code)):
            for between, columns in _panels(judged):
                ratings = np.maximum(np.column_stack(list(columns.values())), -1)
                if ((ratings >= 0).sum(axis=1) > 1).any():
                    found += _split(judged, between, tuple(columns), ratings)
    return found


def _apart_from_value(code: Judgements) -> Iterator[Judgements]:
    """Yield each answer that is off a code's scale as a code of its own, if anyone gave it."""
    if any(DECLINED in indices for indices in code.by_coder.values()):
        yield code.uncodable()
    if any(INAPPLICABLE in indices for indices in code.by_coder.values()):

        def recoded(indices: Ints) -> Ints:
            return np.select([indices == INAPPLICABLE, indices >= 0], [0, 1], indices)

        yield replace(
            code,
            code=replace(code.code, kind="multiple", values=(NOTHING_APPLIES,), definitions=()),
            values=((NOTHING_APPLIES,), ()),
            by_coder={coder: recoded(indices) for coder, indices in code.by_coder.items()},
            human=recoded(code.human),
        )


def _panels(judged: Judgements) -> Iterator[tuple[str, dict[str, Ints]]]:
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


def _split(
    judged: Judgements, between: str, coders: tuple[str, ...], ratings: Ints
) -> list[Ratings]:
    code = judged.code
    if code.ranking:
        return _of_rankings(judged, between, coders, ratings)
    if code.kind != "multiple":
        labels = tuple(map(str, judged.values))
        return [Ratings(code.name, between, coders, labels, code.kind, ratings)]
    chosen = judged.outcomes(np.arange(len(judged.values))).astype(np.intp)
    return [
        Ratings(outcome, between, coders, ("no", "yes"), "nominal", np.append(has, -1)[ratings])
        for outcome, has in zip(judged.scale.outcomes, chosen.T, strict=True)
    ]


def _of_rankings(
    judged: Judgements, between: str, coders: tuple[str, ...], ratings: Ints
) -> list[Ratings]:
    """Compare whole rankings, and then their first places, on which the chances rest."""
    name = judged.code.name
    firsts = [str(value[0] if isinstance(value, tuple) else value) for value in judged.values]
    labels = tuple(dict.fromkeys([*map(str, judged.code.values), *firsts]))
    first = np.array([*map(labels.index, firsts), -1])[ratings]
    return [
        Ratings(name, between, coders, tuple(judged.written), "nominal", ratings),
        Ratings(f"{name} (first place)", between, coders, labels, "nominal", first),
    ]


def agreement(compared: Iterable[Ratings]) -> pd.DataFrame:
    rows = []
    for one in compared:
        for found in one.coefficients():
            low = found.statistic == "alpha" and found.value < FLOOR
            note = UNDEFINED if np.isnan(found.value) else LOW if low else ""
            rows.append((one.code, one.title, *astuple(found), one.between, note))
    return pd.DataFrame(rows, columns=[*_COLUMNS, "between", "note"])


def confusion(compared: Iterable[Ratings]) -> pd.DataFrame:
    """For each two coders, how often each pair of values occurred. Values keep their order."""
    rows = []
    for one in compared:
        if len(one.coders) == 2 and one.kind != "number":
            both = one.ratings[(one.ratings >= 0).all(axis=1)]
            pairs, counts = np.unique(both @ [len(one.labels), 1], return_counts=True)
            rows += [
                (one.code, *one.coders, one.labels[first], one.labels[second], count)
                for first, second, count in zip(
                    *divmod(pairs, len(one.labels)), counts, strict=True
                )
            ]
    return pd.DataFrame(rows, columns=["code", "coder_a", "coder_b", "value_a", "value_b", "n"])
