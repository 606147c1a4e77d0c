"""The report's section on a questionnaire: a chart and a table of its scales, with notes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from panoptes.analysis.charts import ChartAxis, Mark, forest, styled_series
from panoptes.analysis.layout import POOLED
from panoptes.analysis.results import Results
from panoptes.analysis.scale_tables import AGAINST, BY_EPOCH_ALONE, scored
from panoptes.analysis.svg import COLOURS, Drawing
from panoptes.analysis.tables import MAX_ROWS, PageTable, Row, Text
from panoptes.analysis.trust import Note
from panoptes.analysis.wording import UNKNOWN, joined, level, number, span

_ACCEPTABLE = 0.7  # the usual least alpha of a scale for research
_MAX_ROWS = 60
_MAX_PANELS = 9


def scored_codes(results: Results) -> list[str]:
    """Return the names of the codes that have scale scores."""
    return list(dict.fromkeys(results.scales.code))


def profile(results: Results, code: str) -> Drawing | None:
    """Return a chart of each model's mean on each scale of a code, or None if there is no mean.

    Models are series in one panel or, if there are more of them than colours, rows in several.
    """
    scores = [one for one in scored(results.frame) if one.code.name.partition(":")[0] == code]
    rates, labels = results.rates, results.labels
    rates = rates[rates.leading & (rates.model != POOLED) & (rates.factor == "")]
    models = results.frame.layout.model.levels[:_MAX_ROWS]
    has_colours = len(models) <= len(COLOURS)
    marks = []
    row: Any
    for coded in scores[: _MAX_ROWS if has_colours else _MAX_PANELS]:
        scale = labels.heading(labels.code(coded.code.name))
        own = rates[(rates.outcome == coded.code.name) & rates.model.isin(models)]
        for row in own.itertuples():
            interval = {"estimate": row.estimate, "low": row.low, "high": row.high}
            if has_colours:
                marks.append(Mark(**interval, row=scale, series=row.model))
            else:
                marks.append(Mark(**interval, row=row.model, panel=scale))
    if not marks:
        return None
    low, high = scores[0].judged.scale.bounds
    if np.isfinite(high - low):
        axis = ChartAxis(
            f"Mean score, on a scale from {low:g} to {high:g}", low, high, (low + high) / 2
        )
    else:
        ends = np.array([(mark.low, mark.estimate, mark.high) for mark in marks])
        spare = (np.nanmax(ends) - np.nanmin(ends)) * 0.05 or 1
        axis = ChartAxis("Mean score", np.nanmin(ends) - spare, np.nanmax(ends) + spare)
    return forest(marks, styled_series(models if has_colours else [""]), axis)


def table(results: Results, code: str) -> PageTable:
    """Return the page's table of each model's mean and alpha on each scale of a code."""
    rows: list[Row] = []
    row: Any
    for row in results.scales[results.scales.code == code].head(MAX_ROWS).itertuples():
        mean = Text(level(row.mean, True), span(level(row.low, True), level(row.high, True)))
        alpha = Text(UNKNOWN)
        if not np.isnan(row.alpha):
            interval = span(number(row.alpha_low), number(row.alpha_high))
            alpha = Text(number(row.alpha), interval, "flag" if row.alpha < _ACCEPTABLE else "")
        sizes = f"{row.items:,}", f"{row.n:,}"
        name = results.labels.heading(_name(results, row))
        rows.append((name, row.model, *sizes, mean, level(row.sd, True), alpha))
    return PageTable(("Scale", "Model", "Items", "Respondents", "Mean", "SD", "Alpha"), rows, 2)


def remarks(results: Results, code: str) -> list[str]:
    """Return the footnotes of a code's table of scales, on Cronbach's alphas missing or low."""
    own = results.scales[results.scales.code == code]
    reasons = [f"{note.capitalize()}." for note in dict.fromkeys(own.note[own.alpha.isna()])]
    is_flagged = (own.alpha < _ACCEPTABLE).any()
    return [*reasons, f"▲ marks an alpha under {_ACCEPTABLE}."] if is_flagged else reasons


def _name(results: Results, row: Any) -> str:
    """Return the label of the scale in a row of `scales.csv`."""
    return results.labels.code(f"{row.code}:{row.scale}")


def notes(results: Results) -> Iterator[Note]:
    """Yield the report's notes on each scale's reliability, and on items that seem miskeyed."""
    scales = results.scales
    row: Any
    for row in scales[scales.note.str.startswith(AGAINST)].drop_duplicates("note")[:3].itertuples():
        lead = f"In {_name(results, row)}, {row.note.removeprefix(AGAINST)} ran against the rest."
        detail = (
            f"For {row.model}, higher answers there went with lower ones to the other items. Check "
            "`reverse` in the codebook. If it is right, the model may agree whatever is asked."
        )
        yield Note(lead, detail, "limit", "scales")
    known = scales.dropna(subset="alpha").sort_values("alpha", kind="stable")
    if len(known):
        first, last = known.iloc[0], known.iloc[-1]
        ends = (f"{number(r.alpha)} for {r.model} on {_name(results, r)}" for r in (first, last))
        lowest, highest = ends
        figures = f"ran from {lowest} to {highest}" if len(known) > 1 else f"was {lowest}"
        detail = f"Cronbach's alpha {figures}."
        weak = known[known.alpha < _ACCEPTABLE]
        if names := list(dict.fromkeys(_name(results, one) for one in weak.itertuples())):
            yield Note(f"The items of {joined(names, 3)} agreed weakly.", detail, "limit", "scales")
        else:
            yield Note("The items of each scale agreed.", detail, "good", "scales")
    elif (scales.note == BY_EPOCH_ALONE).any():
        detail = (
            "Each item was a separate call, and respondents differ by epoch alone, so alpha would "
            "be about 0 whatever the model. Add personas, or put the items in one prompt."
        )
        yield Note("The scales' reliability is unknown.", detail, "neutral", "scales")
