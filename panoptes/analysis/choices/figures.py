"""The figures of a choice: its AMCEs, its marginal means, and its worths from best to worst."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from panoptes.analysis.charts import Axis, Mark, Series, forest, styled_series
from panoptes.analysis.choices.worths import NEVER_LOST, NEVER_WON
from panoptes.analysis.layout import POOLED, FactorColumn
from panoptes.analysis.results import Results
from panoptes.analysis.svg import COLOURS, INK, Drawing
from panoptes.analysis.wording import coming_first

KINDS = ("amces", "shares", "worths")
MAX_ROWS = 60
_MAX_MARKS = 160  # with more, the models are not drawn one by one
_ALL = "All models"
_ASIDES = {NEVER_LOST: " (never lost)", NEVER_WON: " (never won)"}


def drawings(results: Results, code: str) -> Iterator[tuple[str, str, Drawing | None]]:
    """Yield the kind, the code and the drawing of each figure, or None if it has no data."""
    figures = _ChoiceFigures(results, code)
    yield "amces", code, figures.amces()
    yield "shares", code, figures.shares()
    yield "worths", code, figures.worths()


class _ChoiceFigures:
    def __init__(self, results: Results, code: str) -> None:
        self._labels, self._choices = results.labels, results.choices[code]
        self._first = coming_first(results.code(code))
        rows = results.leading("effect", "mean")
        self._rows = rows[(rows.outcome == code) & (rows.by == "")]
        self._models = self._choices.shown.layout.model.levels
        short = [factor for factor in self._choices.shown.own if factor.is_shown_by_level]
        sizes = np.cumsum([len(factor.levels) for factor in short])
        self._short = [f for f, size in zip(short, sizes, strict=True) if size <= MAX_ROWS]

    def amces(self) -> Drawing | None:
        """Draw each level against the first that it was compared with, which stands at 0."""
        effects, parts = self._rows[self._rows.kind == "effect"], []
        for factor in self._short:
            own = effects[effects.factor == factor.name].drop_duplicates(["model", "level"])
            bases = own[(own.model == POOLED) & ~own.baseline.isin(own.level)]
            bases = bases.drop_duplicates("baseline")
            zeros = {"estimate": 0.0, "low": np.nan, "high": np.nan, "clear": False}
            own = pd.concat([bases.assign(level=bases.baseline, aside=" (baseline)", **zeros), own])
            places = {level: place for place, level in enumerate(factor.levels)}
            parts.append(own.iloc[np.lexsort((own.level.map(places), own.baseline.map(places)))])
        title = f"Change in the chance of being {self._first}, in percentage points"
        return self._forest(parts, title, 0, scale=100)

    def shares(self) -> Drawing | None:
        means, worths = self._rows[self._rows.kind == "mean"], self._choices.worths
        parts = [means[means.factor == factor.name].assign(clear=True) for factor in self._short]
        chance = 100 * worths.chance[worths.model == POOLED]
        line = float(chance.mean()) if chance.max() - chance.min() < 0.5 else None
        title = f"% of showings {self._first}{'' if line is None else ' (the line is chance)'}"
        return self._forest(parts, title, line, scale=100)

    def worths(self) -> Drawing | None:
        """Draw the longest lists first, and of one that does not fit, its two ends."""
        table, room, parts = self._choices.worths, MAX_ROWS, list[pd.DataFrame]()
        table = table.assign(estimate=table.worth, clear=True, aside=table.note.map(_ASIDES))
        for factor in sorted(self._choices.shown.drawn, key=lambda factor: -len(factor.levels)):
            if len(factor.levels) <= room or not parts:
                parts.append(_ranked(table, factor, room))
                room -= len(factor.levels)
        return self._forest(parts, "Worth, in log-odds against the average", 0, scale=1)

    def _forest(
        self, parts: Sequence[pd.DataFrame], title: str, line: float | None, scale: float
    ) -> Drawing | None:
        rows = pd.concat(parts) if parts else pd.DataFrame(columns=["estimate", "low"])
        if rows.low.isna().all():
            return None
        has_room = 1 < len(self._models) <= len(COLOURS) and len(rows) <= _MAX_MARKS
        series = [Series(POOLED, INK, "D"), *styled_series(self._models if has_room else ())]
        rows = rows[rows.model.isin([one.name for one in series])]
        marks = [self._mark(row, scale) for row in rows.itertuples()]
        ends = np.array([line or 0, *(x for m in marks for x in (m.low, m.estimate, m.high))])
        low, high = np.nanmin(ends[line is None :]), np.nanmax(ends[line is None :])
        spare = (high - low) * 0.04 or 1
        series[0] = Series(_ALL, INK, "D")
        return forest(marks, series, Axis(title, low - spare, high + spare, reference=line))

    def _mark(self, row: Any, scale: float) -> Mark:
        labels, aside, part = self._labels, getattr(row, "aside", ""), getattr(row, "part", "")
        return Mark(
            estimate=scale * row.estimate,
            low=scale * row.low,
            high=scale * row.high,
            row=labels.level(row.factor, row.level) + (aside if isinstance(aside, str) else ""),
            group=labels.heading(labels.factor(row.factor)) + part,
            series=_ALL if row.model == POOLED else row.model,
            solid=bool(row.clear),
        )


def _ranked(table: pd.DataFrame, factor: FactorColumn, room: int) -> pd.DataFrame:
    """Return a factor's rows from its best level to its worst, with at most `room` levels."""
    own = table[table.factor == factor.name]
    pooled = own[own.model == POOLED].set_index("level")
    ends = pooled.note.map({NEVER_LOST: np.inf, NEVER_WON: -np.inf}).astype(float)
    ranked = pooled.worth.fillna(ends).dropna().sort_values(ascending=False, kind="stable").index
    parts = dict.fromkeys(ranked, "")
    if len(ranked) > room:
        half = room // 2
        parts = dict.fromkeys(ranked[:half], f": the top {half} of {len(ranked):,}")
        parts |= dict.fromkeys(ranked[-half:], f": the bottom {half}")
    own = own[own.level.isin(parts)]
    own = own.assign(part=own.level.map(parts), aside=own.level.map(pooled.aside))
    places = {level: place for place, level in enumerate(parts)}
    return own.iloc[np.argsort(own.level.map(places).to_numpy(), kind="stable")]
