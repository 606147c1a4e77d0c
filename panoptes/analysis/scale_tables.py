"""A questionnaire's tables: `scales.csv`, with means and Cronbach's alpha, and `items.csv`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace
from scipy.special import fdtri

from panoptes.analysis.cells import summarise_by_cell
from panoptes.analysis.correction import Scores, measures, provenance, scores_of
from panoptes.analysis.dataset import Dataset
from panoptes.analysis.frame import Coded, Frame
from panoptes.analysis.groups import TINY, Floats, Ints, combine, count, firsts, summing
from panoptes.analysis.intervals import CONFIDENCE, critical
from panoptes.analysis.layout import SPEAKER, Layout
from panoptes.analysis.rates import mean_interval, multiway_error, rates
from panoptes.analysis.tidy import WEIGHT
from panoptes.analysis.wording import ReportLabels, joined
from panoptes.core.specs import ScalesSpec

COLUMNS = (
    *("model", "code", "scale", "items", "n", "mean", "sd", "low", "high"),
    *("alpha", "alpha_low", "alpha_high", "note"),
)

BY_EPOCH_ALONE = "no alpha: respondents differ by epoch alone, and items are separate calls"
ONE_ITEM = "no alpha: the scale has one item"
TOO_FEW = "no alpha: fewer than three independent respondents answered every item"
NEVER_VARIED = "no alpha: every respondent has the same score"
AGAINST = "against the other items: "

_ITEM_COLUMNS = ("code", "model", "vignette_id", "turn", "respondent")
_ANSWER_COLUMNS = ("item", "reversed", "answer", "score")
_FEWEST = 3  # independent respondents, for an alpha
_CLEARLY = 3  # the standard errors by which an item's correlation with the rest is under 0


def scales_table(frame: Frame) -> pd.DataFrame:
    """Return the table of `scales.csv`, from the respondents who answered every item."""
    rows = [row for coded in scored(frame) for row in _scale_rows(frame.layout, coded)]
    table = pd.DataFrame(rows, columns=list(COLUMNS))
    return table.astype(dict.fromkeys(COLUMNS[5:-1], float))


def scored(frame: Frame) -> list[Coded]:
    """Return the frame's codes that are numeric scores on a questionnaire's scale."""
    return [coded for coded in frame.codes if coded.items and coded.judged.scale.numeric]


def answer_matrix(coded: Coded) -> Floats:
    """Return a score's answers, with a row for each respondent and a column for each item."""
    items = coded.items
    assert items
    answers = np.full((items.respondents.max() + 1, len(items.names)), np.nan)
    answers[items.respondents, items.columns] = coded.numbers
    return answers


def _scale_rows(whole: Layout, coded: Coded) -> Iterator[dict[str, Any]]:
    """Yield the row of `scales.csv` for each model on one scale."""
    assert coded.items
    code, _, scale = coded.code.name.partition(":")
    answers = answer_matrix(coded)
    layout = whole.take(coded.rows[firsts(coded.items.respondents)])
    counts = ~np.isnan(answers).any(axis=1)
    if layout.fallbacks:
        counts &= layout.fallbacks.codes < 0
    for model in layout.model.present:
        row: dict[str, Any] = {"model": layout.model.levels[model], "code": code, "scale": scale}
        row |= {"items": len(coded.items.names), "n": 0, "note": TOO_FEW}
        if len(own := np.flatnonzero(counts & (layout.model.codes == model))):
            row |= _scale_figures(coded, layout.take(own), answers[own])
        yield row


def _scale_figures(coded: Coded, layout: Layout, answers: Floats) -> dict[str, Any]:
    """Return the mean, spread and alpha of one model's respondents. Copies count once."""
    assert coded.items
    copies = combine([layout.cells, layout.conversations * (not coded.exact)])
    answers = summing(copies, 1 / np.bincount(copies)[copies]) @ answers
    layout, size = layout.take(firsts(copies)), len(answers)
    weights = np.ones(size) if layout.weights is None else layout.weights
    shares = weights / weights.sum()
    ways = [one.clusters(layout.vignettes) for one in layout.samples if (one.codes >= 0).any()]
    if layout.cluster:
        ways = [layout.cluster.codes]
    elif not ways:
        ways = [layout.conversations]

    scores = answers.mean(axis=1)
    mean = shares @ scores
    with np.errstate(divide="ignore", invalid="ignore"):
        sd = np.sqrt(shares @ (scores - mean) ** 2 / (1 - shares @ shares))
        error = multiway_error(np.zeros(size, np.intp), shares, (scores - mean)[:, None], ways)
    _, low, high = mean_interval(np.array([[mean]]), error, *coded.judged.scale.bounds)
    figures = {"n": size, "mean": mean, "sd": sd, "low": low.item(), "high": high.item()}

    reasons = {
        ONE_ITEM: answers.shape[1] < 2,
        BY_EPOCH_ALONE: count(layout.cells) == 1 and not coded.items.together,
        TOO_FEW: count(layout.conversations) < _FEWEST,
        NEVER_VARIED: not sd > TINY,
    }
    if reason := next((reason for reason, applies in reasons.items() if applies), None):
        return figures | {"note": reason}
    against = _miskeyed_items(answers, coded.items.names, min(map(count, ways)))
    alphas = dict(zip(COLUMNS[-4:-1], cronbach(answers, shares, ways), strict=True))
    return figures | alphas | {"note": AGAINST + joined(against) if against else ""}


def cronbach(answers: Floats, shares: Floats, ways: Sequence[Ints]) -> tuple[float, float, float]:
    """Return Cronbach's alpha, and the ends of its interval.

    `answers` has a row for each respondent and a column for each item. `shares` are the
    respondents' weights, which sum to 1, and each of `ways` groups them into clusters.

    The interval is Feldt's. That takes respondents for independent, so where some share a cluster,
    as the epochs of a sampled persona do, it is widened to the jackknife's over those.
    """
    size, items = 1 / (shares @ shares), answers.shape[1]
    centred = answers - shares @ answers
    moments = np.column_stack([np.ones(len(answers)), centred, centred.sum(axis=1)])
    moments = shares[:, None] * np.hstack([moments, moments[:, 1:] ** 2])

    def unreliability(sums: Floats) -> Floats:
        """Return 1 - alpha for each row of summed moments."""
        means, squares = np.split(sums[:, 1:] / sums[:, :1], 2, axis=1)
        variances = squares - means**2
        return np.asarray(
            (items * variances[:, :-1].sum(axis=1) / variances[:, -1] - 1) / (items - 1)
        )

    total = moments.sum(axis=0, keepdims=True)
    gap = max(float(unreliability(total)[0]), 0)
    tails = np.array([1 + CONFIDENCE, 1 - CONFIDENCE]) / 2
    most, least = gap * fdtri(size - 1, (size - 1) * (items - 1), tails)
    for clusters in (combine([way]) for way in ways if 1 < count(way) < len(answers)):
        number = count(clusters)
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = np.log(unreliability(total - summing(clusters) @ moments))
        if np.isfinite(logs).all():
            reach = np.exp(critical(number - 1) * np.sqrt((number - 1) * logs.var()))
            most, least = max(most, gap * reach), min(least, gap / reach)
    return 1 - gap, float(1 - most), float(1 - least)


def _miskeyed_items(answers: Floats, names: Sequence[str], units: int) -> list[str]:
    """Return the items that correlate clearly negatively with the rest, as a miskeyed one does."""
    centred = answers - answers.mean(axis=0)
    rest = centred.sum(axis=1, keepdims=True) - centred
    spreads = np.sqrt((centred**2).sum(axis=0) * (rest**2).sum(axis=0))
    correlations = (centred * rest).sum(axis=0) / np.maximum(spreads, TINY)
    errors = np.arctanh(correlations.clip(-0.999, 0.999)) * np.sqrt(max(units - 3, 0))
    return [name for name, error in zip(names, errors, strict=True) if error < -_CLEARLY]


def with_item_rates(table: pd.DataFrame, frame: Frame, spec: ScalesSpec | None) -> pd.DataFrame:
    """Return a table of rates with rows added for each questionnaire item, before reversal."""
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
    """Return `labels` with a label for each scale score, which names its code only if needed."""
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
    """Return the ratings that were read item by item from prompts with several items.

    They go in `items.csv`, since `tidy.csv` has no column for them.
    """
    names = {judged.code.name for judged in data.codes}
    return [c for c in frame.codes if c.judged.scale.numeric and c.code.name not in names]


def items_table(data: Dataset, frame: Frame) -> pd.DataFrame:
    """Return the table of `items.csv`: each respondent's answer to each item, and their score."""
    parts = [pd.DataFrame(dict(_item_columns(frame, c))) for c in itemised_codes(data, frame)]
    return pd.concat(parts) if parts else pd.DataFrame(columns=[*_ITEM_COLUMNS, *_ANSWER_COLUMNS])


def _item_columns(frame: Frame, coded: Coded) -> Iterator[tuple[str, Any]]:
    """Yield the name and the values of each column of `items.csv`, for one code."""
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
        yield "reversed", False
        yield "answer", answers
        return
    yield "item", np.array(items.names, dtype=object)[items.columns]
    yield "reversed", items.reversed
    yield "answer", np.where(items.reversed, sum(coded.judged.scale.bounds) - answers, answers)
    yield "score", answer_matrix(coded).mean(axis=1)[items.respondents]
