"""What is missing, by model and condition, and whether it is missing evenly."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

import numpy as np
import pandas as pd
from scipy.stats import chi2_contingency

from panoptes.analysis.dataset import Dataset
from panoptes.analysis.effects import MAX_LEVELS
from panoptes.analysis.layout import POOLED, Bools, Factor, Ints
from panoptes.analysis.marks import UNCODED, UNRESOLVED
from panoptes.core.records import Answer

KINDS = ("failed", "refused", "truncated", "uncoded", "unresolved")

# A gap is worth a warning if it is this wide, and this unlikely to be luck.
_GAP = 0.05
_SURPRISE = 0.01


def missing(data: Dataset) -> pd.DataFrame:
    """Counts for each model and level. `failed` cells are in addition to the `responses`."""
    flags = _flags(data)
    model, *factors = data.attempted
    whole = Factor("", ("",), np.zeros_like(model.codes))
    scopes = [(POOLED, whole.codes == 0)]
    scopes += [(name, model.codes == code) for code, name in enumerate(model.levels)]
    rows = [
        (name, factor.name, level, *counts)
        for name, scope in scopes
        for factor in (whole, *factors)
        if len(factor.levels) <= MAX_LEVELS
        for level, counts in zip(factor.levels, _counts(factor, scope, flags), strict=True)
    ]
    return pd.DataFrame(rows, columns=["model", "factor", "level", "responses", *KINDS])


def _flags(data: Dataset) -> list[Bools]:
    stops = np.array([answer.record.stop_reason for answer in data.answers], dtype=object)
    uncoded, unresolved = np.zeros((2, len(stops)), dtype=bool)
    uncoded |= not data.codes
    for marks in data.codes:
        uncoded |= (marks.final == UNCODED) & (not marks.code.optional)
        unresolved |= marks.final == UNRESOLVED
    refused = (stops == "refusal") | (stops == "blocked")
    failed = np.arange(len(data.attempted[0].codes)) >= len(stops)
    of_answers = refused, stops == "max_tokens", uncoded, unresolved
    return [~failed, failed, *(np.pad(flag, (0, int(failed.sum()))) for flag in of_answers)]


def _counts(factor: Factor, scope: Bools, flags: Sequence[Bools]) -> Ints:
    scope = scope & (factor.codes >= 0)
    size = len(factor.levels)
    return np.column_stack([np.bincount(factor.codes[scope & f], minlength=size) for f in flags])


def uneven(table: pd.DataFrame) -> Iterator[str]:
    """For each kind of loss: its widest gap between models, and between each factor's levels."""
    models = table[(table.factor == "") & (table.model != POOLED)]
    for kind in KINDS:
        if gap := _gap(models.assign(level=models.model), kind):
            yield f"The share of {kind} responses differs between models: {gap[1]}."
        for factor, rows in table[table.factor != ""].groupby("factor", sort=False):
            if (factor, kind) == ("turn", "uncoded"):
                continue  # sheets and coders are often for one turn
            gaps = [
                (*gap, "" if model == POOLED else f" for {model}")
                for model, own in rows.groupby("model", sort=False)
                if (gap := _gap(own, kind))
            ]
            if gaps:
                _, text, whose = max(gaps, key=lambda gap: gap[0])
                yield f"The share of {kind} responses differs with {factor}{whose}: {text}."


def _gap(rows: pd.DataFrame, kind: str) -> tuple[float, str] | None:
    totals = (rows.responses + (rows.failed if kind == "failed" else 0)).to_numpy()
    counts, levels = rows[kind].to_numpy()[totals > 0], rows.level.to_numpy()[totals > 0]
    totals = totals[totals > 0]
    shares = counts / totals
    if len(shares) < 2 or np.ptp(shares) < _GAP:
        return None
    if chi2_contingency([counts, totals - counts]).pvalue >= _SURPRISE:
        return None
    ends = (
        f"{shares[end]:.0%} for {levels[end]} ({counts[end]:,} of {totals[end]:,})"
        for end in (shares.argmax(), shares.argmin())
    )
    return float(np.ptp(shares)), " and ".join(ends)


def served_versions(answers: Sequence[Answer]) -> dict[str, dict[str, list[datetime]]]:
    """When each version of each model answered."""
    times: dict[str, dict[str, list[datetime]]] = defaultdict(lambda: defaultdict(list))
    for answer in answers:
        if version := answer.record.model_version:
            times[answer.name][version].append(answer.record.run_at)
    return times


def version_changes(answers: Sequence[Answer]) -> Iterator[str]:
    for name, versions in served_versions(answers).items():
        if len(versions) > 1:
            spans = (
                f"{version} gave {len(times):,} from {min(times):%Y-%m-%d %H:%M} UTC"
                for version, times in sorted(versions.items(), key=lambda item: min(item[1]))
            )
            yield f"The served version of {name} changed during the sweep: {'; '.join(spans)}."
