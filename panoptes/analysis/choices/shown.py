"""Answers laid out with a row for each option shown, and the place that each option was given."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from scipy import sparse
from scipy.special import chdtrc

from panoptes.analysis.dataset import DECLINED
from panoptes.analysis.frame import Coded
from panoptes.analysis.groups import Bools, Ints, combine, count
from panoptes.analysis.layout import (
    MIN_SAMPLED,
    RESPONSE,
    SET,
    FactorColumn,
    Layout,
    Options,
    outermost,
)
from panoptes.analysis.regression import MAX_LEVELS
from panoptes.core.codebook import NOTHING_APPLIES

_SET_SIZE = "the number of options"
_UNEVEN, _LEANING = 0.001, 0.2  # the p-values under which position is adjusted for


class OptionRows:
    """A layout with a row for each option that each answer was shown.

    Attributes:
        answers: For each option, the row of its answer.
        places: For each option, the index of its label.
        layout: A row for each option. Its factors are the options' own, and then the answers'.
    """

    def __init__(self, answers: Layout, options: Options, *, exact: bool = False) -> None:
        """Lay out the options that `answers` were shown. With `exact`, all epochs are copies."""
        self.options = options
        self.answers, self.places = np.nonzero(options.profiles[answers.vignettes] >= 0)
        if exact:
            answers = answers.with_epochs_as_copies()
        layout = clustered_by_set(answers, options).take(self.answers)
        rows = layout.vignettes * len(options.labels) + self.places
        self.sets = options.sets[layout.vignettes]
        self.offered = np.bincount(self.answers)[self.answers]
        self.position = options.position.take(rows)
        taken = (factor.take(rows).trimmed() for factor in options.factors)
        self.drawn = tuple(factor for factor in taken if len(factor.levels) > 1)
        names = {factor.name for factor in self.own}
        self.others = tuple(
            factor
            for factor in layout.factors
            if factor.is_shown_by_level and factor.name not in {*names, options.order}
        )
        sizes, codes = np.unique(self.offered, return_inverse=True)
        self.layout = replace(
            layout,
            factors=(
                *self.own,
                *self.others,
                FactorColumn(_SET_SIZE, tuple(map(str, sizes)), codes),
            ),
            vignettes=rows,
            conversations=combine([layout.conversations, self.places]),
            compared=frozenset(names),
        )

    @property
    def own(self) -> tuple[FactorColumn, ...]:
        """Return the factors that differ between the options of one answer."""
        return (*self.drawn, self.position)

    @property
    def is_randomised(self) -> bool:
        """Return whether the study's design ordered the options.

        An import may be sorted by result.
        """
        return self.position.kind == "order"

    @property
    def amounts(self) -> list[str]:
        """Return the names of the options' numeric factors, which get a linear trend."""
        short = (factor for factor in self.drawn if len(factor.levels) <= MAX_LEVELS)
        return [f.name for f in short if f.kind != "table" and f.numbers is not None]

    @property
    def lists(self) -> list[FactorColumn]:
        """Return the factors with too many levels to compare in pairs, which get one joint test."""
        return [f for f in self.own if not f.is_shown_by_level and f.name not in self.amounts]

    def is_crossed(self, factor: FactorColumn) -> bool:
        """Return whether every set of options was shown at every level of `factor`."""
        return count(combine([self.sets, factor.codes])) == count(self.sets) * count(factor.codes)

    def blocks(self) -> set[str]:
        """Return the names of the factors at whose levels different sets of options were shown."""
        rest = self.layout.factors[len(self.own) :]
        return {factor.name for factor in rest if not self.is_crossed(factor)}

    def is_position_idle(self, chosen: Bools) -> bool:
        """Return whether an imported option's position seems unrelated to its levels and its wins.

        The AMCEs are then those of the attributes alone, as papers give them.
        """
        places = self.position.codes
        wins = combine([self.layout.model.codes, chosen.astype(np.intp)])
        is_even = all(_independence(places, f.codes) > _UNEVEN for f in self.drawn)
        return not self.is_randomised and is_even and _independence(places, wins) > _LEANING

    def ways(self) -> list[Ints]:
        """Return the clusterings for standard errors, each an array of every option's cluster."""
        assert self.layout.cluster
        return [unit.codes for unit in self.layout.samples or [self.layout.cluster]]


def _independence(first: Ints, second: Ints) -> float:
    """Return the p-value of Pearson's test that two groupings are independent."""
    rows, columns = combine([first]), combine([second])
    seen = sparse.coo_array((np.ones(len(rows)), (rows, columns))).toarray()
    expected = np.outer(seen.sum(axis=1), seen.sum(axis=0)) / len(rows)
    df = max((len(seen) - 1) * (len(seen.T) - 1), 1)
    return float(chdtrc(df, ((seen - expected) ** 2 / expected).sum()))


def clustered_by_set(answers: Layout, options: Options) -> Layout:
    """Return a layout whose errors are clustered by set of options and by any sampled factor.

    If the study names a `cluster`, the layout is unchanged. With too few sets to treat as a random
    sample, and no sampled factor, each conversation is a cluster.
    """
    if answers.cluster:
        return answers
    samples = [sample for sample in answers.samples if sample.name != SET]
    sets = options.sets[answers.vignettes]
    if count(sets) >= MIN_SAMPLED:
        samples.append(FactorColumn(SET, (), sets))
    units = [
        FactorColumn(sample.name, (), sample.clusters(answers.vignettes))
        for sample in outermost(samples, answers.vignettes)
    ]
    cluster = units[-1] if units else FactorColumn(RESPONSE, (), answers.conversations)
    return replace(answers, cluster=cluster, samples=tuple(units) if len(units) > 1 else ())


class Places(Struct, frozen=True):
    """The place that each option was given by its answer, with a row for each option shown."""

    places: Ints  # from 0. Those that the answer left out share the place after its last
    ranked: Ints  # how many options its answer gave a place: none, if it refused
    known: Bools  # whether its answer has a code, and names only options that were shown

    @property
    def chosen(self) -> Bools:
        """Return whether each option came first. An answer that refused has chosen none."""
        return np.asarray((self.places == 0) & (self.ranked > 0))


class Ranks:
    """Converts a code's values, each a label or a tuple of them, to the places of the options."""

    def __init__(self, coded: Coded, shown: OptionRows) -> None:
        """Tabulate the place that each of the code's values gives to each label."""
        self._shown, self.offered = shown, shown.offered
        labels = {label: at for at, label in enumerate(shown.options.labels)}
        values = coded.judged.tuples
        # The last row is for an answer with no value.
        self._table = np.full((len(values) + 1, len(labels)), -1)
        self._named = np.zeros(len(values) + 1, dtype=np.intp)
        for row, value in enumerate(values):
            named = [str(label) for label in value if label != NOTHING_APPLIES]
            self._named[row] = len(named)
            for place, label in enumerate(named):
                if label in labels:
                    self._table[row, labels[label]] = place
        self.final = self.of(coded.final[shown.answers])

    def of(self, indices: Ints) -> Places:
        """Return the place that each option was given, from the index of its answer's value."""
        rows, answers = np.maximum(indices, -1), self._shown.answers
        places, ranked = self._table[rows, self._shown.places], self._named[rows]
        is_whole = np.bincount(answers, places >= 0)[answers] == ranked
        known = ((indices >= 0) & is_whole) | (indices == DECLINED)
        return Places(np.where(places < 0, ranked, places) * known, ranked * known, known)
