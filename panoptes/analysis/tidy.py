"""The tidy table, with a row for each response, and what those responses cost."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import asdict

from panoptes.analysis.dataset import DECLINED, INAPPLICABLE, UNRESOLVED, Dataset, Judgements
from panoptes.analysis.groups import Floats, Ints, combine, firsts
from panoptes.core.calls import Usage
from panoptes.core.codebook import UNCODABLE
from panoptes.core.records import ResponseRecord
from panoptes.core.vignettes import SUBJECT
from panoptes.generation.design import Design
from panoptes.generation.family import Family

WEIGHT = "analysis_weight"

Columns = Iterator[tuple[str, Any]]


def tidy_table(data: Dataset) -> pd.DataFrame:
    """Return the table of `tidy.csv`."""
    records = [answer.record for answer in data.answers]
    vignettes = combine([data.layout.vignettes])
    samples = [records[row] for row in firsts(vignettes).tolist()]  # one of each vignette

    def field(name: str) -> list[Any]:
        """Return one field of every response's record."""
        return list(map(attrgetter(name), records))

    ids = field("response_id")
    before = {
        "response_id": ids,
        "model": _repeated(data.layout.model.levels, data.layout.model.codes),
        "family": _repeated([sample.family for sample in samples], vignettes),
        "vignette_id": _repeated([sample.vignette_id for sample in samples], vignettes),
        "epoch": np.array(field("epoch")),
        "turn": data.layout.turns,
    }
    after = {
        **({} if data.layout.weights is None else {WEIGHT: data.layout.weights}),
        "human_probability": data.probabilities,
        "stop_reason": field("stop_reason"),
        "origin": field("origin"),
        "model_id": field("model"),
        "model_version": field("model_version"),
        **dict(_token_columns(field("usage"))),
        "cost_usd": _answer_costs(data, ids),
        **{name: field(name) for name in ("latency_s", "run_at", "prompt_sha256")},
        "response": pd.Series(field("response"), dtype=object),  # no copy
    }
    for role, columns in (
        ("factor", _factor_columns(data, samples, vignettes)),
        ("move", _move_columns(data)),
        ("code", _code_columns(data)),
    ):
        for name, column in columns:
            before[f"{role}.{name}" if name in before or name in after else name] = column
    return pd.DataFrame(before | after, copy=False)


def _repeated(values: Any, indices: Ints, dtype: Any = None) -> Any:
    """Return a column of the `values` at `indices`, which is far faster than listing them."""
    return pd.Series(values, dtype=dtype).take(indices).reset_index(drop=True)


def _token_columns(usages: Sequence[Usage | None]) -> Columns:
    """Yield a column for each kind of token, blank where an answer's usage is unknown."""
    known = [usage or Usage() for usage in usages]
    is_unknown = np.array([usage is None for usage in usages])
    for name in Usage.__struct_fields__:
        counts = np.fromiter(map(attrgetter(name), known), np.int64)
        yield name, pd.arrays.IntegerArray(counts, is_unknown.copy())


def _answer_costs(data: Dataset, ids: Sequence[str]) -> Floats:
    """Return what each answer cost, its steps with tools included. NaN is unknown, or imported."""
    found = data.snapshot.costs(ids)
    if data.design.reacting:
        steps = [(row, step) for row, one in enumerate(data.answers) for step in one.records[:-1]]
        paid = data.snapshot.costs(step.response_id for _, step in steps)
        np.add.at(found, np.array([row for row, _ in steps], np.intp), paid)
    found[[answer.record.origin == "imported" for answer in data.answers]] = np.nan
    return found


def _factor_columns(data: Dataset, samples: Sequence[ResponseRecord], vignettes: Ints) -> Columns:
    """Yield a column for each factor, and for the option under each label of each order.

    `samples` has one record of each vignette, and `vignettes` each response's place among them.
    """
    names = (factor.name for factor in data.layout.factors)
    present = dict.fromkeys(name for sample in samples for name in sample.params)
    for name in dict.fromkeys([*(name for name in names if name in present), *present]):
        levels = [sample.params.get(name) for sample in samples]
        yield name, _repeated(levels, vignettes, object if None in levels else None)
    if any(family.spec.orders for family in data.design.families):
        families = {family.name: family for family in data.design.families}
        stood = [_option_names(data.design, families.get(one.family), one) for one in samples]
        for name in dict.fromkeys(name for options in stood for name in options):
            yield name, _repeated([options.get(name) for options in stood], vignettes)


def _option_names(design: Design, family: Family | None, record: ResponseRecord) -> dict[str, str]:
    """Return the name of the option that a vignette showed under each `ORDER.LABEL`.

    For drawn options this avoids rendering their text, where it can.
    """
    if family and family.drawn and len(family.spec.orders) == 1 and record.origin != "imported":
        return family.drawn.option_names(record.params)
    orders = design.options(record.vignette_id).items()
    return {f"{order}.{one.label}": one.name for order, shown in orders for one in shown}


def _move_columns(data: Dataset) -> Columns:
    """Yield the columns for conversations that react to answers, such as games.

    They include the speaker, the round, the state and what the other players said.
    """
    if not data.design.reacting:
        return
    rows: list[dict[str, object]] = []
    for answer in data.answers:
        record, row = answer.record, dict[str, object]()
        if move := answer.move:
            row = {"speaker": move.speaker, "follow_up": move.follow_up, "round": move.round}
            row |= {f"state.{name}": value for name, value in move.state.items()}
            beside = (one for one in answer.moves if one.turn == move.turn and one is not move)
            row |= {f"player.{one.speaker}": one.text for one in beside}
            row["tool_calls"] = "; ".join(map(str, record.tool_calls)) or None
            row["images"] = "; ".join(record.images) or None
        rows.append(row)
    yield from pd.DataFrame(rows).dropna(axis="columns", how="all").items()  # type: ignore[misc]


def _code_columns(data: Dataset) -> Columns:
    """Yield the columns of each code: its final value, who decided it, and each coder's."""
    for judged in data.codes:
        name = judged.code.name
        yield from _value_columns(name, judged, judged.final)
        if judged.code.kind == "multiple":
            chosen = np.vstack(
                [judged.outcomes(np.arange(len(judged.values))), [np.nan] * len(judged.code.values)]
            )
            for outcome, column in zip(judged.scale.outcomes, chosen.T, strict=True):
                yield outcome, pd.array(column[np.maximum(judged.final, -1)], dtype="Int64")
        deciders = np.array(judged.decided_by, dtype=object)
        yield f"{name}.source", np.where(judged.final == UNRESOLVED, "unresolved", deciders)
        for coder, indices in judged.by_coder.items():
            yield from _value_columns(f"{name}.{coder.kind}.{coder.name}", judged, indices)
    yield from _remark_columns(data)


def _value_columns(name: str, judged: Judgements, indices: Ints) -> Columns:
    """Yield the column of the values at `indices`, under this `name`.

    A column of numbers stays numeric, so an answer that has none is marked in a column beside it.
    """
    if not judged.scale.numeric:
        places = np.where(indices == DECLINED, -2, np.maximum(indices, -1))
        yield name, _repeated([*judged.written, UNCODABLE, None], places)
        return
    numbers = np.array([*judged.values, np.nan], dtype=float)[np.maximum(indices, -1)]
    yield name, pd.array(numbers, dtype="Int64") if judged.code.kind == "ordinal" else numbers
    for mark, column in ((DECLINED, "uncodable"), (INAPPLICABLE, "nothing_applies")):
        if mark in indices:
            yield f"{name}.{column}", indices == mark


def _remark_columns(data: Dataset) -> Columns:
    """Yield a named column for each coder's supporting quotes, and for each coder's notes."""
    anchors = {judged.code.name: judged.code.anchor for judged in data.codes}
    notes = data.snapshot.code_table.notes() if data.codebook else []
    rows = {answer.record.response_id: row for row, answer in enumerate(data.answers)}
    texts: dict[tuple[str | None, str, str], list[str | None]]
    texts = defaultdict(lambda: [None] * len(rows))
    for coding in (*data.codings, *notes):
        if (row := rows.get(coding.response_id)) is None:
            continue
        for code, quote in coding.anchors.items():
            if quote:
                texts[anchors[code], coding.kind, coding.coder][row] = quote
        if coding.notes:
            texts["coder_notes", coding.kind, coding.coder][row] = coding.notes
    yield from sorted((".".join(map(str, key)), column) for key, column in texts.items())


class Cost(Struct, frozen=True):
    """What one model's calls cost in one role.

    `usd` is the sum over the calls that have a price, and `unpriced` counts the others.
    """

    name: str
    role: str
    calls: int
    input_tokens: int
    output_tokens: int
    usd: float
    unpriced: int


def costs(data: Dataset) -> list[Cost]:
    """Return the cost of the responses, by model, and of every call to a model coder."""
    groups: dict[tuple[str, str], list[ResponseRecord]] = defaultdict(list)
    for answer in data.answers:
        role = "imported" if answer.record.origin == "imported" else "subject"
        groups[answer.name, role] += answer.records
    if data.design.reacting:
        for moves in {id(answer.moves): answer.moves for answer in data.answers}.values():
            for move in (move for move in moves if move.records and move.played_by != SUBJECT):
                groups[move.played_by, "partner"] += move.records
    coders = data.snapshot.index.answers["coders"].bill
    return [
        *(_total_cost(name, role, calls, data) for (name, role), calls in groups.items()),
        *(
            Cost(model, "coder", **asdict(tally), unpriced=coders.unpriced.get(model, 0))
            for model, tally in coders.by_model.items()
        ),
    ]


def _total_cost(name: str, role: str, calls: Sequence[ResponseRecord], data: Dataset) -> Cost:
    """Return the tokens and dollars of some `calls`, summed."""
    usages = list(filter(None, map(attrgetter("usage"), calls)))
    read = sum(map(attrgetter("input_tokens"), usages))
    written = sum(map(attrgetter("output_tokens"), usages))
    prices = data.snapshot.costs(map(attrgetter("response_id"), calls))
    unpriced = int(np.isnan(prices).sum())
    return Cost(name, role, len(calls), read, written, float(np.nansum(prices)), unpriced)
