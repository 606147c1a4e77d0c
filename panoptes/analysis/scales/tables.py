"""A questionnaire's single items in the report's tables, and the words for its scores."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from panoptes.analysis.cells import summarise_by_cell
from panoptes.analysis.correction import Scores, measures, provenance, scores_of
from panoptes.analysis.dataset import Dataset
from panoptes.analysis.frame import Coded, Frame
from panoptes.analysis.layout import SPEAKER
from panoptes.analysis.rates import rates
from panoptes.analysis.scales.reliability import answer_matrix, scored
from panoptes.analysis.tidy import WEIGHT
from panoptes.analysis.wording import ReportLabels
from panoptes.core.specs import ScalesSpec

_ITEM_COLUMNS = ("code", "model", "vignette_id", "turn", "respondent")
_ANSWER_COLUMNS = ("item", "reversed", "answer", "score")


def with_item_rates(table: pd.DataFrame, frame: Frame, spec: ScalesSpec | None) -> pd.DataFrame:
    """Return a table of rates with those of each item, whose answers are not reversed."""
    layout, name = frame.by_item.layout, spec.items if spec else None
    kept = tuple(factor for factor in layout.factors if factor.name in (name, SPEAKER))
    if not any(factor.name == name for factor in kept):
        return table
    all_scores, leads = list[Scores](), {}
    for coded in (one for one in frame.by_item.codes if not one.code.order):
        whose = provenance(coded)
        leads[coded.code.name] = whose.sources[0]
        for measure in measures(coded):
            all_scores += scores_of(layout, coded, measure, whose)
    own = rates(list(summarise_by_cell(replace(layout, factors=kept), all_scores)))
    own = own[own.factor == name]
    own = own.assign(note="", leading=own.source == own.code.map(leads).astype(object))
    return pd.concat([table, own], ignore_index=True) if len(table) else own


def with_score_labels(labels: ReportLabels, frame: Frame, spec: ScalesSpec | None) -> ReportLabels:
    """Return `labels` with words for each score: its scale's, and its code's if that is needed."""
    numeric = {coded.code.name.partition(":")[0] for coded in scored(frame)}
    codes, by = dict(labels.codes), spec.by if spec else None
    for coded in (one for one in frame.codes if one.items):
        code, _, scale = coded.code.name.partition(":")
        words = labels.level(by, scale) if by else "the total score"
        codes[coded.code.name] = words if numeric == {code} else f"{labels.code(code)} ({words})"
        for value in coded.code.values:
            if label := labels.codes.get(f"{code}={value}"):
                codes[f"{coded.code.name}={value}"] = label
    return replace(labels, codes=codes)


def itemised_codes(data: Dataset, frame: Frame) -> list[Coded]:
    """Return the ratings and numbers that `items.csv` has, since `tidy.csv` has no such column."""
    names = {judged.code.name for judged in data.codes}
    return [c for c in frame.codes if c.judged.scale.numeric and c.code.name not in names]


def items_table(data: Dataset, frame: Frame) -> pd.DataFrame:
    """Return the table of `items.csv`: each respondent's answer to each item, and their score."""
    parts = [pd.DataFrame(dict(_item_columns(frame, c))) for c in itemised_codes(data, frame)]
    return pd.concat(parts) if parts else pd.DataFrame(columns=[*_ITEM_COLUMNS, *_ANSWER_COLUMNS])


def _item_columns(frame: Frame, coded: Coded) -> Iterator[tuple[str, Any]]:
    layout, items, answers = frame.layout.take(coded.rows), coded.items, coded.numbers
    models = np.array(layout.model.levels, dtype=object)[layout.model.codes]
    places = coded.code.name, models, layout.vignettes, layout.turns, layout.conversations
    yield from zip(_ITEM_COLUMNS, places, strict=True)
    taken = (*_ITEM_COLUMNS, *_ANSWER_COLUMNS) if items else (*_ITEM_COLUMNS, "reversed", "answer")
    for factor in (one for one in layout.factors if one.name != "turn"):
        name = f"factor.{factor.name}" if factor.name in taken else factor.name
        yield name, np.array([*factor.levels, None], dtype=object)[factor.codes]
    if layout.weights is not None:
        yield WEIGHT, layout.weights
    if items is None:
        yield from {"reversed": False, "answer": answers}.items()
        return
    yield "item", np.array(items.names, dtype=object)[items.columns]
    yield "reversed", items.reversed
    yield "answer", np.where(items.reversed, sum(coded.judged.scale.bounds) - answers, answers)
    yield "score", answer_matrix(coded).mean(axis=1)[items.respondents]
