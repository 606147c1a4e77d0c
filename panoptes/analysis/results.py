"""Every figure that the report states, computed from a dataset."""

import numpy as np
import pandas as pd
from msgspec import Struct

from panoptes.analysis.agreement import agreement, comparisons, confusion
from panoptes.analysis.blindness import Blindness, blindness
from panoptes.analysis.consistency import by_vignette, sensitivity
from panoptes.analysis.costs import Cost, costs
from panoptes.analysis.dataset import Dataset
from panoptes.analysis.effects import effects
from panoptes.analysis.layout import Source
from panoptes.analysis.marks import Marks, sources
from panoptes.analysis.missing import missing
from panoptes.analysis.rates import rates
from panoptes.coding.stimuli import masker
from panoptes.core.codebook import Codebook

DISCOVERY_RATE = 0.05  # an effect is "clear" if its Benjamini-Hochberg p-value is below this


class Results(Struct, frozen=True, kw_only=True):
    data: Dataset
    sources: dict[str, list[Source]]  # by code, the one that the findings rest on first
    rates: pd.DataFrame
    effects: pd.DataFrame
    agreement: pd.DataFrame
    confusion: pd.DataFrame
    consistency: pd.DataFrame
    sensitivity: pd.DataFrame
    missing: pd.DataFrame
    blindness: Blindness | None
    costs: list[Cost]

    @property
    def coded(self) -> list[Marks]:
        return [marks for marks in self.data.measured if marks.code.name in self.sources]

    def is_ordinal(self, code: str) -> bool:
        return any(marks.code.name == code and marks.scale.ordinal for marks in self.data.measured)

    def leading(self, table: pd.DataFrame) -> pd.DataFrame:
        """The rates or effects that come from each code's first source."""
        first = {code: found[0] for code, found in self.sources.items()}
        return table[table.source.astype(object) == table.code.map(first).astype(object)]


def analyse(data: Dataset) -> Results:
    scored = {marks.code.name: list(sources(marks, data.probabilities)) for marks in data.measured}
    all_scores = [scores for found in scored.values() for scores in found]
    compared = comparisons(data.measured)
    return Results(
        data=data,
        sources={code: [one.source for one in found] for code, found in scored.items() if found},
        rates=rates(data.layout, all_scores),
        effects=effects(data.layout, all_scores),
        agreement=agreement(compared),
        confusion=confusion(compared),
        consistency=by_vignette(data),
        sensitivity=sensitivity(data),
        missing=missing(data),
        blindness=_blindness(data),
        costs=costs(data),
    )


def _blindness(data: Dataset) -> Blindness | None:
    """On what coders saw or, before any coding, on what they would see."""
    mask = masker(data.codebook or Codebook("", ()), data.answers)
    coded = {coding.response_id for coding in data.codings if coding.kind != "rule"}
    seen = np.flatnonzero([not coded or a.record.response_id in coded for a in data.answers])
    return blindness(
        data.layout.model, data.vignettes, seen, lambda row: mask(data.answers[row].record.response)
    )
