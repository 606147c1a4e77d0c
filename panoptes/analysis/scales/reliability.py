"""`scales.csv`: each model's mean on each scale, and Cronbach's alpha where it means something."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import fdtri

from panoptes.analysis.frame import Coded, Frame
from panoptes.analysis.groups import TINY, Floats, Ints, combine, count, firsts, summing
from panoptes.analysis.intervals import CONFIDENCE, critical
from panoptes.analysis.layout import Layout
from panoptes.analysis.rates import mean_interval, multiway_error
from panoptes.analysis.wording import joined

COLUMNS = (
    *("model", "code", "scale", "items", "n", "mean", "sd", "low", "high"),
    *("alpha", "alpha_low", "alpha_high", "note"),
)

BY_EPOCH_ALONE = "no alpha: respondents differ by epoch alone, and items are separate calls"
ONE_ITEM = "no alpha: the scale has one item"
TOO_FEW = "no alpha: fewer than three independent respondents answered every item"
NEVER_VARIED = "no alpha: every respondent has the same score"
AGAINST = "against the other items: "

_FEWEST = 3
_CLEARLY = 3  # the standard errors by which an item's correlation with the rest is under 0


def scales_table(frame: Frame) -> pd.DataFrame:
    """Return a row for each model and score, from the respondents who answered every item."""
    rows = [row for coded in scored(frame) for row in _rows(frame.layout, coded)]
    table = pd.DataFrame(rows, columns=list(COLUMNS))
    return table.astype(dict.fromkeys(COLUMNS[5:-1], float))


def scored(frame: Frame) -> list[Coded]:
    """Return the codes that are a rating's or a number's score on a scale."""
    return [coded for coded in frame.codes if coded.items and coded.judged.scale.numeric]


def answer_matrix(coded: Coded) -> Floats:
    """Return a score's answers, with a row for each respondent and a column for each item."""
    items = coded.items
    assert items
    answers = np.full((items.respondents.max() + 1, len(items.names)), np.nan)
    answers[items.respondents, items.columns] = coded.numbers
    return answers


def _rows(whole: Layout, coded: Coded) -> Iterator[dict[str, Any]]:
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
            row |= _figures(coded, layout.take(own), answers[own])
        yield row


def _figures(coded: Coded, layout: Layout, answers: Floats) -> dict[str, Any]:
    """Return the figures of one model's respondents. Those who are copies count once."""
    assert coded.items
    copies = combine([layout.cells, layout.conversations * (not coded.exact)])
    answers = summing(copies, 1 / np.bincount(copies)[copies]) @ answers
    layout, size = layout.take(firsts(copies)), len(answers)
    weights = np.ones(size) if layout.weights is None else layout.weights
    shares = weights / weights.sum()
    ways = [one.clusters(layout.vignettes) for one in layout.samples if (one.codes >= 0).any()]
    ways = [layout.cluster.codes] if layout.cluster else ways or [layout.conversations]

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
    against = _against_the_rest(answers, coded.items.names, min(map(count, ways)))
    alphas = dict(zip(COLUMNS[-4:-1], cronbach(answers, shares, ways), strict=True))
    return figures | alphas | {"note": AGAINST + joined(against) if against else ""}


def cronbach(answers: Floats, shares: Floats, ways: Sequence[Ints]) -> tuple[float, float, float]:
    """Return Cronbach's alpha, and the ends of its interval.

    The interval is Feldt's. That takes respondents for independent, so where some share a cluster,
    as the epochs of a sampled persona do, it is widened to the jackknife's over those.

    Args:
        answers: A row for each respondent, and a column for each item.
        shares: Each respondent's weight. They sum to 1.
        ways: Each groups the respondents into clusters.
    """
    size, items = 1 / (shares @ shares), answers.shape[1]
    centred = answers - shares @ answers
    moments = np.column_stack([np.ones(len(answers)), centred, centred.sum(axis=1)])
    moments = shares[:, None] * np.hstack([moments, moments[:, 1:] ** 2])

    def unreliability(sums: Floats) -> Floats:
        """1 - alpha, from each row of sums of the moments."""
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


def _against_the_rest(answers: Floats, names: Sequence[str], units: int) -> list[str]:
    """Return the items that clearly fall as the others rise, as one with a wrong key does."""
    centred = answers - answers.mean(axis=0)
    rest = centred.sum(axis=1, keepdims=True) - centred
    spreads = np.sqrt((centred**2).sum(axis=0) * (rest**2).sum(axis=0))
    correlations = (centred * rest).sum(axis=0) / np.maximum(spreads, TINY)
    errors = np.arctanh(correlations.clip(-0.999, 0.999)) * np.sqrt(max(units - 3, 0))
    return [name for name, error in zip(names, errors, strict=True) if error < -_CLEARLY]
