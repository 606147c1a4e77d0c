"""Each level's worth in Plackett and Luce's model, which for pairs is Bradley and Terry's.

An option's worth is the sum of a term for each of its levels. A ranking is a series of choices,
each among the options that are left, with chances in proportion to exp(worth). A single choice is a
ranking that stops after its first place.

The likelihood is flat along some directions from the start, as when two groups of items never meet.
Along others it rises for ever, as when an item never loses, and Newton's method follows those until
they are flat too. So one test tells what has an estimate: no flat direction changes it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace
from scipy import sparse

from panoptes.analysis.choices.shown import OptionRows, Places, Ranks
from panoptes.analysis.frame import Coded
from panoptes.analysis.groups import (
    Bools,
    Floats,
    Ints,
    combine,
    concatenated,
    count,
    firsts,
    summing,
)
from panoptes.analysis.intervals import critical
from panoptes.analysis.layout import POOLED, FactorColumn
from panoptes.core.text import counted

COLUMNS = (
    *("model", "code", "factor", "level", "worth", "se", "low", "high", "shown", "first_share"),
    *("chance", "ratio_to_best", "mean_rank", "note"),
)
MAX_TERMS = 2000  # the fit's time grows with the cube of their number

NO_WORTH = "no finite worth: "
NEVER_WON: str = f"{NO_WORTH}it never won"
NEVER_LOST: str = f"{NO_WORTH}it never lost"
SEPARATED: str = f"{NO_WORTH}its comparisons with the others all went one way"
UNCONNECTED = "no worth: the design does not compare it with any other"
TOO_MANY = f"no worth: the factors have more than {MAX_TERMS:,} levels"
IN_GROUP = "compared only within its group of levels"
WITHOUT_POSITION = "fitted without position, which "
POSITION_CONFOUNDED = f"{WITHOUT_POSITION}is confounded with the options"
POSITION_INFINITE = f"{WITHOUT_POSITION}has no finite estimate"

_FEWEST_DF = 4  # a level in fewer sets has little but the information matrix's error
_MAX_STEPS = 80
_CONVERGED = 1e-9  # twice the log-likelihood that one more step would gain
_RIDGE = 1e-8  # lets a step be solved for where the likelihood is flat
_FLAT = 1e-6  # of information: an error of 1,000 in log-odds
_SAME = 1e-6  # the squared distance between two terms that the flat directions move together
_MAX_FLOATS = 2_000_000  # in the blocks of as many rankings as are worked on at once
_DENSE = 8  # with fewer levels to a factor, as in a conjoint, dense products are faster
_ABSENT = -1e9  # the worth of an empty place, in a set that has fewer options than others


class Rankings(Struct, frozen=True):
    """Some rankings to fit, with a row for each answer and its options best first."""

    levels: Sequence[Ints]  # for each factor, a column for each option; -1 where it has none
    sizes: Sequence[int]  # how many levels each factor has
    offered: Ints  # how many options there were
    ranked: Ints  # how many of them were given a place
    weights: Floats


class Curvature(Struct, frozen=True):
    """The inverse of an information matrix, and the directions in which that has no information.

    The arrays have a row for each term of the model.
    """

    covariance: Floats  # the inverse of the information, along the directions that have any
    flat: Floats  # a column for each of the other directions

    def classes(self, terms: slice) -> Ints:
        """Return a group number for each of `terms`, shared if their difference is estimable."""
        products = self.flat[terms] @ self.flat[terms].T
        lengths = np.diag(products)
        return np.asarray((lengths[:, None] + lengths - 2 * products < _SAME).argmax(axis=1))


class Worths(Struct, frozen=True):
    """A fitted Plackett-Luce model, with a term for each level of each factor in turn."""

    terms: Floats
    spans: list[slice]  # of each factor's terms
    design: Curvature  # at equal worths, where only the design can leave a direction flat
    fitted: Curvature
    scores: Any  # sparse: each answer's share of the gradient

    @property
    def rank(self) -> int:
        """Return how many free parameters have an estimate."""
        return len(self.terms) - len(self.fitted.flat.T)

    def clustered(self, clusters: Ints) -> Floats:
        """Return the terms' cluster-robust covariance, with no correction for few clusters."""
        totals = summing(clusters) @ self.scores
        bread = self.fitted.covariance
        return np.asarray(bread @ (totals.T @ totals).toarray() @ bread)


def fit(rankings: Rankings) -> Worths:
    """Return the Plackett-Luce model fitted to `rankings` by maximum likelihood."""
    model = _Likelihood(rankings)
    terms = np.zeros(model.design.shape[1])
    point = model.at(terms)
    information = first = model.information(point)
    for _ in range(_MAX_STEPS):
        gradient = model.design.T @ point.residuals.ravel()
        step = np.linalg.solve(information + _RIDGE * np.eye(len(terms)), gradient)
        if step @ gradient < _CONVERGED:
            break
        while (trial := model.at(terms + step)).value < point.value - _FLAT:
            step /= 2
        terms, point = terms + step, trial
        information = model.information(point)
    answers = np.repeat(np.arange(len(point.residuals)), point.residuals.shape[1])
    scores = summing(answers, point.residuals.ravel()) @ model.design
    return Worths(terms, model.spans, _curvature(first), _curvature(information), scores)


def null_scores(ranks: Ints, offered: Ints, ranked: Ints) -> Floats:
    """Return each option's log-rank score, which is its share of the gradient at equal worths.

    `offered` is how many options its set had, and `ranked` how many of them were given a place.
    `ranks` has its place from 0, or `ranked` if it was given none.
    """
    harmonic = np.append(0, np.cumsum(1 / np.arange(1, offered.max(initial=0) + 1)))
    choices = np.minimum(ranks + 1, ranked)
    return np.asarray((ranks < ranked) - (harmonic[offered] - harmonic[offered - choices]))


def _curvature(information: Floats) -> Curvature:
    """Return the pseudo-inverse and the null space of an information matrix, as a `Curvature`."""
    values, vectors = np.linalg.eigh(information)
    known = values > _FLAT
    return Curvature((vectors[:, known] / values[known]) @ vectors[:, known].T, vectors[:, ~known])


class _Evaluation(Struct, frozen=True):
    """The log-likelihood at some worths. The arrays have a row for each answer."""

    value: float
    worths: Floats
    inverses: Floats  # the log of 1 / the total of the options left, at each choice that was made
    residuals: Floats  # each option's wins less those expected, times the answer's weight


class _Likelihood:
    """The Plackett-Luce log-likelihood of some rankings, with its derivatives.

    It works in logs throughout, since the worth of an item that never loses grows without end.
    """

    def __init__(self, rankings: Rankings) -> None:
        """Build the sparse design that sums each option's terms into its worth."""
        places = np.arange(rankings.levels[0].shape[1])
        self._weights = rankings.weights
        self._offered: Bools = places < rankings.offered[:, None]
        self._chosen: Bools = places < np.minimum(rankings.ranked, rankings.offered - 1)[:, None]
        ends = np.cumsum([0, *rankings.sizes]).tolist()
        self.spans = [slice(*ends[at : at + 2]) for at in range(len(rankings.sizes))]
        levels = np.column_stack([own.ravel() for own in rankings.levels])
        has = levels >= 0
        starts = np.append(0, np.cumsum(has.sum(axis=1)))
        self.design = sparse.csr_array(
            (np.ones(starts[-1]), (levels + ends[:-1])[has], starts), shape=(len(levels), ends[-1])
        )

    def at(self, terms: Floats) -> _Evaluation:
        """Return the log-likelihood and its residuals at these values of the terms."""
        worths = (self.design @ terms).reshape(self._offered.shape)
        worths = np.where(self._offered, worths, _ABSENT)
        totals = np.logaddexp.accumulate(worths[:, ::-1], axis=1)[:, ::-1]
        inverses = np.where(self._chosen, -totals, -np.inf)
        expected = np.exp(worths + np.logaddexp.accumulate(inverses, axis=1))
        value = self._weights @ np.where(self._chosen, worths - totals, 0).sum(axis=1)
        return _Evaluation(
            value, worths, inverses, (self._chosen - expected) * self._weights[:, None]
        )

    def information(self, point: _Evaluation) -> Floats:
        """Return the information matrix at `point`, which is minus the Hessian.

        Two options compete in each choice until one is chosen.
        """
        (answers, size), terms = point.worths.shape, self.design.shape[1]
        places, total = np.arange(size), np.zeros((terms, terms))
        squares = np.logaddexp.accumulate(2 * point.inverses, axis=1)
        is_dense = terms < _DENSE * len(self.spans)
        width = size + terms if is_dense else size
        step = max(_MAX_FLOATS // (size * width), 1)
        for start in range(0, answers, step):
            own = slice(start, start + step)
            pairs = point.worths[own, :, None] + point.worths[own, None, :]
            blocks = -np.exp(pairs + squares[own][:, np.minimum.outer(places, places)])
            blocks[:, places, places] = 0
            blocks[:, places, places] = -blocks.sum(axis=2)
            blocks *= self._weights[own, None, None]
            diagonal = np.arange(len(blocks) + 1)
            competition = sparse.bsr_array((blocks, diagonal[:-1], diagonal)).tocsr()
            design = self.design[start * size : (start + step) * size]
            part = design.T @ (competition @ (design.toarray() if is_dense else design))
            total += part if is_dense else part.toarray()
        return total


class ModelWorths(Struct, frozen=True, kw_only=True):
    """The worths fitted to one model's answers or to all, and whether position obscures them."""

    model: str
    table: pd.DataFrame
    confounded: list[str]  # the factors whose levels cannot be told from position
    is_lopsided: bool  # some place never won, or never lost


def worths_by_model(shown: OptionRows, ranks: Ranks, coded: Coded) -> Iterator[ModelWorths]:
    """Yield the worths fitted to all the answers, and then to each model's."""
    places, model = ranks.final, shown.layout.model
    everything = np.ones(len(shown.answers), dtype=bool)
    if not (places.ranked > 0).any():
        return
    pooled = _WorthFitter(shown, places, everything, is_ranking=coded.code.ranking).table(POOLED)
    yield pooled
    for code in model.present:
        own = model.codes == code
        if own.all():
            yield replace(pooled, model=model.levels[code])
        elif (places.ranked[own] > 0).any():
            answers = _WorthFitter(shown, places, own, is_ranking=coded.code.ranking)
            yield answers.table(model.levels[code])


def worths_table(code: str, fitted: Sequence[ModelWorths], shares: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `worths.csv` for one code, whose marginal means are `shares`."""
    if not fitted:
        return pd.DataFrame(columns=list(COLUMNS))
    table = pd.concat([one.table.assign(model=one.model) for one in fitted], ignore_index=True)
    keys = ["model", "factor", "level"]
    table = table.join(shares.set_index(keys).estimate.rename("first_share"), on=keys)
    best = table.groupby(["model", "factor"]).first_share.transform("max")
    return table.assign(code=code, ratio_to_best=table.first_share / best)[list(COLUMNS)]


def all_worths(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Join each code's table of worths (how strongly a level is preferred) into one."""
    return concatenated(tables, COLUMNS)


class _WorthFitter:
    """Fits worths to the options that `among` marks. Copies of an answer share one weight."""

    def __init__(
        self, shown: OptionRows, places: Places, among: Bools, *, is_ranking: bool
    ) -> None:
        """Sort the ranked options by answer and place, and find each answer's weight."""
        self._shown, self._places, self._among, self._is_ranking = shown, places, among, is_ranking
        self._unknown = count(shown.answers[among & ~places.known])
        rows = np.flatnonzero(among & (places.ranked > 0))
        answers = combine([shown.answers[rows]])
        self._rows = rows[np.lexsort((places.places[rows], answers))]
        starts = firsts(answers)
        self._slots = answers, np.arange(len(rows)) - starts[answers]
        self._firsts = rows[starts]
        layout = shown.layout
        copies = combine([layout.conversations[self._firsts], layout.turns[self._firsts]])
        copies = combine([copies, *(seat[self._firsts] for seat in layout.seats)])
        self._weights = 1 / np.bincount(copies)[copies]
        if layout.weights is not None:  # scaled so that the information is that of Kish's size
            own = layout.weights[self._firsts]
            self._weights = self._weights * own * own.sum() / (own @ own)

    def _fit(self, factors: Sequence[FactorColumn]) -> Worths:
        """Return the maximum-likelihood worths of the levels of `factors`."""
        offered, levels = self._shown.offered[self._firsts], []
        for factor in factors:
            levels.append(np.full((len(offered), offered.max()), -1))
            levels[-1][self._slots] = factor.codes[self._rows]
        sizes, ranked = [len(one.levels) for one in factors], self._places.ranked[self._firsts]
        return fit(Rankings(levels, sizes, offered, ranked, self._weights))

    def table(self, model: str) -> ModelWorths:
        """Return the worths of every factor's levels, labelled with the name `model`."""
        shown, position = self._shown, self._shown.position
        is_lopsided = any(self._extremes(position) != "")
        parts = {factor.name: self._counts(factor).assign(note=TOO_MANY) for factor in shown.own}
        confounded: list[str] = []
        for table in [None, *dict.fromkeys(f.within for f in shown.drawn if f.within)]:
            # A table's rows would leave nothing to what describes them, so that is fitted apart.
            factors = [f for f in shown.drawn if f.within in (None, table) and f.name != table]
            if sum(len(factor.levels) for factor in factors) > MAX_TERMS:
                continue
            fitted = None if is_lopsided else self._fit([*factors, position])
            if remark := self._position_fault(fitted):
                if fitted:
                    confounded += _confounded_with_position(fitted, factors)
                fitted = self._fit(factors) if factors else None
            if remark and table is None:
                parts[position.name] = parts[position.name].assign(note=remark)
            if fitted is None:
                continue
            for factor, span in zip((*factors, position), fitted.spans, strict=False):
                if factor.within == table:
                    parts[factor.name] = self._worths(factor, fitted, span, remark)
        rows = pd.concat(parts.values()).query("shown > 0")
        return ModelWorths(model=model, table=rows, confounded=confounded, is_lopsided=is_lopsided)

    def _position_fault(self, fitted: Worths | None) -> str:
        """Return the note on why a fit must leave out position, or "" if it need not.

        Position is the last factor of `fitted`, which is None if it could not be fitted at all.
        """
        position = self._shown.position
        if fitted and self._is_split(position, fitted.design.classes(fitted.spans[-1])):
            return POSITION_CONFOUNDED
        if fitted is None or self._is_split(position, fitted.fitted.classes(fitted.spans[-1])):
            return POSITION_INFINITE
        return ""

    def _is_split(self, factor: FactorColumn, classes: Ints) -> bool:
        """Return whether a factor's shown levels fall into classes that cannot be compared."""
        return count(classes[self._sizes(factor, self._rows) > 0]) > 1

    def _sizes(self, factor: FactorColumn, rows: Ints, weights: Floats | None = None) -> Floats:
        """Return how many of the options at `rows` have each level, or their total weight."""
        sizes = np.bincount(factor.codes[rows] + 1, weights, len(factor.levels) + 1)
        return sizes[1:].astype(float)

    def _counts(self, factor: FactorColumn) -> pd.DataFrame:
        """Return a table of how often each level was shown, its chance to win, and its mean rank.

        The options that a ranking left out share its other places.
        """
        shown, places = self._shown, self._places
        rows = np.flatnonzero(self._among & places.known)
        sizes = self._sizes(factor, rows)
        own, offered = places.places[self._rows], shown.offered[self._rows]
        ranks = np.where(own < places.ranked[self._rows], own + 1, (own + 1 + offered) / 2)
        each = self._weights[self._slots[0]]
        with np.errstate(invalid="ignore"):
            chance = self._sizes(factor, rows, 1 / shown.offered[rows]) / sizes
            totals, counts = (self._sizes(factor, self._rows, one) for one in (ranks * each, each))
            mean_rank = totals / counts
        return pd.DataFrame(
            {"factor": factor.name, "level": factor.levels, "shown": sizes.astype(int)}
            | {"chance": chance, "mean_rank": mean_rank if self._is_ranking else np.nan}
            | dict.fromkeys(("worth", "se", "low", "high"), np.nan)
        )

    def _extremes(self, factor: FactorColumn) -> np.ndarray:
        """Return a note for each level: that it never won, that it never lost, or "" if neither."""
        rows, (answers, _) = self._rows, self._slots
        codes, places = factor.codes[rows], self._places.places[rows]
        # The best and the worst place among the options of another level than each option's own.
        starts = firsts(answers)
        ends = np.append(starts[1:], len(rows)) - 1
        beats, loses = np.zeros((2, len(rows)), dtype=bool)
        for edge, found, sign in ((starts, loses, 1), (ends, beats, -1)):
            differs = codes != codes[edge][answers]
            nearest = np.full(len(starts), np.inf)
            np.minimum.at(nearest, answers[differs], sign * places[differs])
            rival = np.where(differs, sign * places[edge][answers], nearest[answers])
            found |= rival < sign * places
        won, lost = (self._sizes(factor, rows, one * 1.0) > 0 for one in (beats, loses))
        notes = np.select([lost & ~won, won & ~lost], [NEVER_WON, NEVER_LOST], "")
        return notes.astype(object)

    def _worths(
        self, factor: FactorColumn, fitted: Worths, span: slice, remark: str
    ) -> pd.DataFrame:
        """Return a table of a factor's worths, centred on 0 among levels that can be compared."""
        sizes, groups = self._sizes(factor, self._rows), fitted.design.classes(span)
        classes, finite = fitted.fitted.classes(span), np.zeros(len(sizes), dtype=bool)
        members = np.bincount(classes)[classes]
        for group in np.unique(groups[members > 1]):
            own = (groups == group) & (members == members[groups == group].max())
            finite |= classes == classes[own][sizes[own].argmax()]
        together = (classes[:, None] == classes) & finite
        centring = (np.eye(len(sizes)) - together / members[:, None])[finite]

        def errors(covariance: Floats) -> Floats:
            """Return the standard errors of the centred worths, from the terms' `covariance`."""
            variances = ((centring @ covariance[span, span]) * centring).sum(axis=1)
            return np.asarray(np.sqrt(np.maximum(variances, 0)))

        worth, se = centring @ fitted.terms[span], errors(fitted.fitted.covariance)
        reach = critical(np.inf) * se
        for way in self._shown.ways():
            clusters = combine([way[self._firsts]])
            # A fit comes nearer to each cluster than the truth does, by its share of the terms.
            room = count(clusters) * (self._shown.offered[self._firsts].mean() - 1)
            if (left := 1 - fitted.rank / room) > 0 and count(clusters) > 1:
                clustered = errors(fitted.clustered(clusters)) / np.sqrt(left)
                pairs = firsts(combine([way[self._rows], factor.codes[self._rows]]))
                df = np.maximum(self._sizes(factor, self._rows[pairs])[finite] - 1, _FEWEST_DF)
                se, reach = np.maximum(se, clustered), np.maximum(reach, critical(df) * clustered)
        table = self._counts(factor)
        figures = np.column_stack([worth, se, worth - reach, worth + reach])
        table.loc[finite, ["worth", "se", "low", "high"]] = np.round(figures, 12) + 0.0

        extremes = self._extremes(factor)
        is_alone = np.bincount(groups)[groups] == 1
        causes = np.where(is_alone, UNCONNECTED, np.where(extremes == "", SEPARATED, extremes))
        remarks = [remark, IN_GROUP if count(groups[~is_alone]) > 1 else ""]
        if self._unknown:
            remarks.append(f"{counted(self._unknown, 'unknown answer')} left out")
        return table.assign(note=np.where(finite, "; ".join(filter(None, remarks)), causes))


def _confounded_with_position(fitted: Worths, factors: Sequence[FactorColumn]) -> Iterator[str]:
    """Yield the names of the factors that are confounded with position, a fit's last factor."""
    flat = fitted.design.flat
    position = flat[fitted.spans[-1]] - flat[fitted.spans[-1]].mean(axis=0)
    for factor, span in zip(factors, fitted.spans, strict=False):
        if np.ptp(flat[span] @ position.T, axis=0).max() > 1e-6:
            yield factor.name
