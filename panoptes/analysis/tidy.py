"""The tidy table: a row per response, with its conditions, its cost and everyone's codes."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from panoptes.analysis.dataset import Dataset
from panoptes.analysis.layout import Ints
from panoptes.analysis.marks import UNRESOLVED, Marks
from panoptes.coding.values import written
from panoptes.core.exchange import Usage
from panoptes.providers.pricing import PriceBook

Columns = Iterator[tuple[str, Any]]


def tidy_table(data: Dataset) -> pd.DataFrame:
    records = [answer.record for answer in data.answers]
    prices = PriceBook(data.study.prices)
    costs = [None if record.origin == "imported" else prices.cost(record) for record in records]

    def copied(*names: str) -> dict[str, Any]:
        return {name: list(map(attrgetter(name), records)) for name in names}

    before = {
        **copied("response_id"),
        "model": [answer.name for answer in data.answers],
        **copied("family", "vignette_id", "epoch", "turn"),
    }
    after = {
        "human_probability": data.probabilities,
        **copied("stop_reason", "origin"),
        "model_id": [record.model for record in records],
        **copied("model_version"),
        **{
            name: pd.Series([r.usage and getattr(r.usage, name) for r in records], dtype="Int64")
            for name in Usage.__struct_fields__
        },
        "cost_usd": np.array(costs, dtype=float),
        **copied("latency_s", "run_at", "prompt_sha256"),
        "response": pd.Series([record.response for record in records], dtype=object),  # no copy
    }
    for role, columns in (("factor", _factors(data)), ("code", _codes(data))):
        for name, column in columns:
            before[f"{role}.{name}" if name in before or name in after else name] = column
    return pd.DataFrame(before | after)


def _factors(data: Dataset) -> Columns:
    params = [answer.record.params for answer in data.answers]
    names = (factor.name for factor in data.layout.factors)
    present = dict.fromkeys(name for levels in params for name in levels)
    for name in dict.fromkeys([*(name for name in names if name in present), *present]):
        levels = [own.get(name) for own in params]
        yield name, pd.Series(levels, dtype=object if None in levels else None)


def _codes(data: Dataset) -> Columns:
    for marks in data.codes:
        name = marks.code.name
        yield name, _values(marks, marks.final)
        deciders = np.array(marks.decided_by, dtype=object)
        yield f"{name}.source", np.where(marks.final == UNRESOLVED, "unresolved", deciders)
        for coder, indices in marks.by_coder.items():
            yield f"{name}.{coder.kind}.{coder.name}", _values(marks, indices)
    yield from _remarks(data)


def _values(marks: Marks, indices: Ints) -> Any:
    ordinal = marks.code.kind == "ordinal"
    values: Sequence[object] = marks.values if ordinal else list(map(written, marks.values))
    lookup = np.array([*values, None], dtype=object)[np.maximum(indices, -1)]
    return pd.array(lookup, dtype="Int64") if ordinal else lookup


def _remarks(data: Dataset) -> Columns:
    """The anchors and the notes of the coders who gave any."""
    anchors = {marks.code.name: marks.code.anchor for marks in data.codes}
    columns: dict[str, dict[str, str]] = {}
    for coding in data.codings:
        remarks = {anchors[code]: quote for code, quote in coding.anchors.items()}
        for name, text in (remarks | {"coder_notes": coding.notes}).items():
            if text:
                column = columns.setdefault(f"{name}.{coding.kind}.{coding.coder}", {})
                column[coding.response_id] = text
    for name, column in sorted(columns.items()):
        yield name, [column.get(answer.record.response_id) for answer in data.answers]
