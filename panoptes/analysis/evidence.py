"""The verdict on each sentence that a report could print, at one error rate for them all.

A sentence asks of one code whether a factor moved it, whether it did for some model, whether the
models differ, or whether two factors interact. One that picks the best of k comparisons has k
times the least p-value. Holm's method then holds the chance of any false sentence to 5%. The
primary tests, which the study declared, have a 5% of their own.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import pandas as pd
from msgspec import Struct
from scipy.special import stdtr

from panoptes.analysis.correction import Provenance, rank_outcome
from panoptes.analysis.effects import CHANCE, ONE_PLACE, UNBOUNDED
from panoptes.analysis.frame import Coded
from panoptes.analysis.groups import Bools, Floats, Ints, combine, firsts
from panoptes.analysis.layout import FEW_LEVELS, POOLED, Layout
from panoptes.core.specs import Primary

ALPHA = 0.05
SURVIVORS = "not tested: only some conversations got this far"

Verdict = Literal["moved", "no_clear_effect", "cannot_tell"]
_VERDICTS = np.array(["moved", "no_clear_effect", "cannot_tell", ""], dtype=object)
_MOVED, _NO_CLEAR_EFFECT, _CANNOT_TELL, _NO_SENTENCE = range(4)


class Evidence(Struct, frozen=True):
    """What the findings about one code rest on: its judgements, their source, and its margins."""

    coded: Coded
    provenance: Provenance
    margins: Mapping[str, float]  # by outcome
    layout: Layout  # of its answers


def declared(table: pd.DataFrame, layout: Layout, primary: Primary) -> Bools:
    """Return a mask of the rows of estimates that belong to `primary`, for any source or model."""
    factor, by = primary.factors
    code = primary.outcome.partition("=")[0]
    own = table.outcome.isin([primary.outcome, rank_outcome(primary.outcome)])
    own |= (table.code == code) & (table.mirrored | (table.baseline == CHANCE))
    if by:
        ours = (table.factor == factor) & (table.by == by)
        swapped = (table.factor == by) & (table.by == factor)
        return np.asarray(own & (ours | swapped) & table.kind.isin(["interaction", "test"]))
    is_long = any(f.name == factor and len(f.levels) > FEW_LEVELS for f in layout.factors)
    kinds = ["trend", "spread"] if is_long and not layout.factor(factor).shuffled else ["effect"]
    return np.asarray(own & (table.factor == factor) & table.kind.isin(kinds))


def judge(
    table: pd.DataFrame,
    layout: Layout,
    evidence: Mapping[str, Evidence],
    primaries: Sequence[Primary] = (),
    *,
    apart: bool = False,
    others: tuple[int, int] = (0, 0),
) -> pd.DataFrame:
    """Return a table of estimates with adjusted p-values, and the verdict on each row's finding.

    `evidence` is by code. With `apart`, each code has an error rate of its own, as the studies of a
    simulation do. `others` is how many more sentences, exploratory and primary, are judged
    elsewhere.

    The new columns are `sentence` (a number, or -1), `declaration` (the place among `primaries`, or
    -1), `primary`, `verdict`, `leading` (whether the verdict rests on the row's source), `clear`,
    `p_holm`, `p_bh`, `margin` (if declared), `p_equivalence` and `within` (the margin).
    """
    untested = table.code.isin([code for code, one in evidence.items() if one.coded.survivors])
    table = table.assign(p=table.p.mask(untested), note=table.note.mask(untested, SURVIVORS))
    sentences, declaration = _sentence_numbers(table, layout, primaries)
    given = np.array([one.margin or np.nan for one in primaries] + [np.nan])[declaration]
    margins = np.where(table.outcome == table.code.map(rank_outcome), np.nan, given)
    within = _is_within_margin(table, evidence, margins, is_declared=~np.isnan(given))

    # Each source of a sentence is a group of rows. The first source's group is the one tested.
    groups = combine([sentences, pd.factorize(table.source)[0]])
    heads, size = firsts(groups), groups.max(initial=-1) + 1
    first = {code: one.provenance.sources[0] for code, one in evidence.items()}
    is_first = np.asarray(table.source == table.code.map(first))
    p = np.where(sentences >= 0, _least_of_many(table, groups), np.nan)
    least = np.full(size, np.nan)
    np.fmin.at(least, groups, p)
    codes = pd.factorize(table.code)[0] if apart else np.zeros_like(declaration)
    families = combine([np.minimum(declaration, 0), codes])[heads]
    families[~is_first[heads] | np.isnan(least)] = -1
    scaled = np.full((4, sentences.max(initial=-1) + 2), np.nan)
    for family in np.unique(families[families >= 0]):
        own = families == family
        more = np.ones(others[int(declaration[heads[own][0]] >= 0)])
        scaled[:, sentences[heads[own]]] = adjusted_p_values(np.append(least[own], more))[
            :, : own.sum()
        ]
    holm_factor, holm, bh_factor, bh = scaled[:, sentences]
    p_holm = np.minimum(np.maximum(p * holm_factor, holm * is_first), 1)
    p_bh = np.minimum(np.where(p == least[groups], bh, np.maximum(p * bh_factor, bh)), 1)

    is_clear = p_holm < ALPHA
    moved, unsure = (np.bincount(groups, rows, size)[groups] > 0 for rows in (is_clear, ~within))
    unsure |= _lacks_a_model(table, layout, groups)
    verdicts = np.select(
        [sentences < 0, moved, ~unsure], [_NO_SENTENCE, _MOVED, _NO_CLEAR_EFFECT], _CANNOT_TELL
    )
    leading = _is_leading_source(table, evidence, sentences, verdicts, is_first)
    distance = np.fmax(table.estimate.abs(), np.fmax(-table.worst_low, table.worst_high))
    return table.assign(
        sentence=sentences,
        declaration=declaration,
        primary=declaration >= 0,
        verdict=_VERDICTS[np.where(leading, verdicts, _NO_SENTENCE)],
        leading=leading,
        clear=leading & is_clear,
        p_holm=p_holm,
        p_bh=np.where(is_first | leading, p_bh, np.nan),
        margin=np.where(table.kind == "test", np.nan, margins),
        p_equivalence=stdtr(table.df, (distance - margins) / table.se),
        within=within,
    )


def adjusted_p_values(p: Floats) -> Floats:
    """Return Holm's and Benjamini and Hochberg's adjustments of one family of p-values.

    The four rows are Holm's multiplier, Holm's adjusted value, and then the same two of the other.
    """
    order = np.argsort(p, kind="stable")
    tests, ranks = p[order], np.searchsorted(p[order], p[order])
    by_holm, by_bh = len(p) - ranks, len(p) / (ranks + 1)
    holm = np.minimum(np.maximum.accumulate(tests * by_holm), 1)
    bh = np.minimum.accumulate((tests * len(p) / np.arange(1, len(p) + 1))[::-1])[::-1]
    return np.array([by_holm, holm, by_bh, bh])[:, np.argsort(order)]


def _sentence_numbers(
    table: pd.DataFrame, layout: Layout, primaries: Sequence[Primary]
) -> tuple[Ints, Ints]:
    """Return the number of the finding that each estimate belongs to, and of its primary test.

    Either is -1 for none.
    """
    short = ["model", *(factor.name for factor in layout.factors if factor.is_shown_by_level)]
    is_effect = (table.kind == "effect") & (table.factor.isin(short) | (table.baseline == CHANCE))
    # The only model's rows are the pooled ones again.
    is_pooled = np.asarray(table.model == POOLED) | (len(layout.model.levels) == 1)
    is_crossing = table.kind.isin(["interaction", "test"]) & (table.by != "") & is_pooled
    counts = np.array(is_effect | table.kind.isin(["trend", "spread"]) | is_crossing)
    declaration = np.full(len(table), -1)
    for number, primary in enumerate(primaries):
        own = declared(table, layout, primary) & is_pooled
        declaration[own & counts & (declaration < 0)] = number
        # The trend would ask the declared question a second time.
        is_same = table.outcome.isin(table.outcome[own]) & (table.factor == primary.effect)
        counts &= ~(is_same & is_pooled & (table.kind == "trend")).to_numpy() | own
    names = (pd.factorize(table[name])[0] for name in ("code", "factor", "by"))
    sentences = np.full(len(table), -1)
    sentences[counts] = combine([column[counts] for column in (*names, ~is_pooled, declaration)])
    return sentences, declaration


def _least_of_many(table: pd.DataFrame, groups: Ints) -> Floats:
    """Return each p-value times the number of tests that its finding picks from (Bonferroni).

    An interaction is tested as a whole, on the readable answers. It stands only if one of its
    contrasts does too, with the unknown answers against it.
    """
    p, is_contrast = table.p.to_numpy(float), np.asarray(table.kind == "interaction")
    is_test = np.isfinite(p) & ~is_contrast
    tests = np.bincount(groups, is_test & ~table.repeat.to_numpy())[groups]
    outcomes = combine([groups, pd.factorize(table.outcome)[0]])
    best = np.full(len(p), np.nan)
    np.fmin.at(best, outcomes[is_contrast], p[is_contrast])
    p = np.where(is_test, np.minimum(p * tests, 1), np.nan)
    return np.where(table.kind == "test", np.maximum(p, best[outcomes]), p)


def _is_within_margin(
    table: pd.DataFrame, evidence: Mapping[str, Evidence], margins: Floats, is_declared: Bools
) -> Bools:
    """Return whether each row allows "no clear effect": its whole interval is within the margin."""
    defaults = {name: size for one in evidence.values() for name, size in one.margins.items()}
    sizes = np.where(np.isnan(margins), table.outcome.map(defaults).astype(float), margins)
    within = (table.low > -sizes) & (table.high < sizes)
    within &= ~table.code.isin([code for code, one in evidence.items() if one.coded.lacks_numbers])
    # A number's ranks speak for a mean that has no bounds, unless the margin is in its own units.
    within |= np.where(is_declared, np.isnan(margins), table.note == UNBOUNDED)
    return np.asarray((within | (table.kind == "test")) & ~table.note.isin([SURVIVORS, ONE_PLACE]))


def _lacks_a_model(table: pd.DataFrame, layout: Layout, groups: Ints) -> Bools:
    """Return whether each row belongs to a model-by-model finding that is missing some model."""
    models = pd.factorize(table.model)[0]
    counts = np.bincount(groups[firsts(combine([groups, models]))])[groups]
    return np.asarray((table.model != POOLED) & (counts < len(layout.model.levels)))


def _is_leading_source(
    table: pd.DataFrame,
    evidence: Mapping[str, Evidence],
    sentences: Ints,
    verdicts: Ints,
    is_first: Bools,
) -> Bools:
    """Return a mask of the rows whose source of codes is the one that the report quotes.

    That is the source that findings are tested on. But where the codes corrected by people reach
    the same verdict as the automatic coder's, the corrected rows are quoted.
    """
    tested = np.full(sentences.max(initial=-1) + 2, _NO_SENTENCE)
    tested[sentences[is_first]] = verdicts[is_first]
    is_other = np.asarray(table.source == "corrected") & ~is_first
    confirms = is_other & (verdicts == tested[sentences]) & (verdicts < _CANNOT_TELL)
    confirmed = np.isin(sentences, sentences[confirms])
    unconfirmed = {*table.code[(verdicts == _MOVED) & is_first & ~confirmed]}
    unconfirmed |= {code for code, one in evidence.items() if one.provenance.unchecked.any()}
    confirmed |= (sentences < 0) & table.code.isin({*table.code[is_other]} - unconfirmed).to_numpy()
    return np.where(confirmed, is_other, is_first)
