"""Which estimates count as comparisons, in which family, and which of them are clear.

Primary comparisons are those that the study declared. They are one family, held to Holm's bound
on the chance of any false finding. The others are exploratory, and held to a false discovery rate.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import stdtr

from panoptes.analysis.data.codes import Source
from panoptes.analysis.data.groups import Bools, Floats
from panoptes.analysis.data.layout import FEW_LEVELS, POOLED, Layout
from panoptes.core.specs import Primary

ALPHA = 0.05
UNCORRECTED = "uncorrected: people checked none of a model's responses"


def mark_leading(
    table: pd.DataFrame, first: Mapping[str, Source], unchecked: Mapping[str, Collection[str]]
) -> pd.DataFrame:
    """Add `leading`, for the rows that the findings rest on: each outcome's `first` source.

    Of a model that is `unchecked` for an outcome nothing is corrected, so its own codes lead.
    """
    leading = table.source.astype(object) == table.outcome.map(first).astype(object)
    places = [(outcome, model) for outcome, models in unchecked.items() for model in models]
    own = pd.Series(False, index=table.index)
    for column in ("model", "level", "baseline", "by_level", "by_baseline") if places else ():
        if column in table:
            owner = table.by if column.startswith("by") else table.factor
            named = pd.MultiIndex.from_arrays([table.outcome, table[column]]).isin(places)
            own |= named & ((owner == "model") | (column == "model")) & (table.source == "model")
    notes = table.get("note", pd.Series("", index=table.index))
    both = (UNCORRECTED + "; " + notes[own].astype(str)).str.removesuffix("; ")
    return table.assign(note=notes.mask(own, both), leading=leading | own)


def declared(table: pd.DataFrame, layout: Layout, primary: Primary) -> "pd.Series[bool]":
    """The pooled rows that answer a declared question, tests and estimates alike."""
    factor, by = primary.factors
    rows = table.leading & (table.model == POOLED) & (table.outcome == primary.outcome)
    if by:
        ours = (table.factor == factor) & (table.by == by)
        swapped = (table.factor == by) & (table.by == factor)
        return rows & (ours | swapped) & table.kind.isin(["interaction", "test"])
    is_long = any(f.name == factor and len(f.levels) > FEW_LEVELS for f in layout.factors)
    return rows & (table.factor == factor) & (table.kind == ("trend" if is_long else "effect"))


def adjust(table: pd.DataFrame, layout: Layout, primaries: Sequence[Primary] = ()) -> pd.DataFrame:
    """Add `primary`, `p_holm`, `p_bh`, `clear`, and for a declared `margin`, `p_equivalence`."""
    primary = pd.Series(False, index=table.index)
    margins = pd.Series(np.nan, index=table.index)
    for one in primaries:
        rows = _with_repeats(table, declared(table, layout, one))
        primary |= rows
        margins[rows & (table.kind != "test")] = np.nan if one.margin is None else one.margin

    counted = is_comparison(table, layout) | (primary & (table.kind != "interaction"))
    families = table.source.astype(object).mask(table.leading, "leading").mask(primary, "primary")
    holm, bh = np.full((2, len(table)), np.nan)
    p, repeat = table.p.to_numpy(float), table.repeat.to_numpy()
    for family in families.unique():
        own = (counted & (families == family)).to_numpy() & np.isfinite(p)
        holm[own], bh[own] = adjusted(p[own], repeat[own])
    return table.assign(
        p_holm=holm,
        p_bh=bh,
        primary=primary,
        clear=(primary & (holm < ALPHA)) | (~primary & (bh < ALPHA)),
        margin=margins,
        p_equivalence=stdtr(table.df, (table.estimate.abs() - margins) / table.se),
    )


def is_comparison(table: pd.DataFrame, layout: Layout) -> "pd.Series[bool]":
    """Only what the report could show: no list's levels, and an interaction as one test."""
    short = ["model", *(factor.name for factor in layout.factors if factor.is_shown_by_level)]
    effects = (table.kind == "effect") & table.factor.isin(short)
    return effects | (table.kind == "trend") | ((table.kind == "test") & (table.by != ""))


def _with_repeats(table: pd.DataFrame, rows: "pd.Series[bool]") -> "pd.Series[bool]":
    """`rows`, and the same tests under the name of the mirrored outcome or of the only model."""
    own, keys = table[rows], ["kind", "source", "code", "mirrored", "factor", "by"]
    alike = pd.MultiIndex.from_frame(table[keys]).isin(pd.MultiIndex.from_frame(own[keys]))
    same: pd.Series[bool] = table.leading & alike
    same &= table.outcome.isin(own.outcome) | table.mirrored
    is_pooled = table.model == POOLED
    return same if table.repeat[same & is_pooled].all() else same & is_pooled


def adjusted(p: Floats, repeat: Bools) -> tuple[Floats, Floats]:
    """One family's p-values, adjusted by Holm's method and by Benjamini and Hochberg's."""
    if not len(tests := np.sort(p[~repeat])):
        return p, p
    holm = np.minimum(np.maximum.accumulate(tests * np.arange(len(tests), 0, -1)), 1)
    bh = np.minimum.accumulate((tests * len(tests) / np.arange(1, len(tests) + 1))[::-1])[::-1]
    # A repeat has the p-value of its original, so looking p-values up serves both.
    return np.interp(p, tests, holm), np.interp(p, tests, bh)
