"""Does the report reach the right conclusion, on the designs that people really run?

    python -m tests.calibration intervals

Each design is simulated with known effects and with none, and analysed by the report's own code
with its default settings. For speed, a batch of studies goes through as the codes of one study,
and each is then adjusted for its own comparisons. A batch shares who was sampled, and no answer.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
from msgspec import Struct
from scipy.special import expit, logit, stdtrit

from panoptes.analysis.agreement import coefficients
from panoptes.analysis.dataset import DECLINED, UNCODED, scale_of
from panoptes.analysis.effects import OTHERS
from panoptes.analysis.frame import Coded, Frame
from panoptes.analysis.groups import Floats, Ints, combine
from panoptes.analysis.layout import POOLED, FactorColumn, Layout, lay_out
from panoptes.analysis.results import Estimation, estimation
from panoptes.core.codebook import Code
from tests.calibration.atlas_designs import DESIGNS, Design, OfRows, Rng

COVERAGE = (0.93, 0.97)
MAX_FALSE = 0.07
MAX_WIDTH_GAP = 0.15
_BATCH = 250
_BATCH_IF_SAMPLED = 25  # where people's sample, or the vignettes, are part of the luck


class Batch(Struct, frozen=True):
    """Studies of one design. From `answers` on, the arrays have a row for each study."""

    rows: pd.DataFrame  # a row for each response: its levels, `vignette` and `epoch`
    layout: Layout
    probabilities: Floats
    checked: Ints
    answers: Floats  # NaN where there is no code
    labels: Floats


class Performance(Struct, frozen=True):
    """Shares of the intervals or studies. NaN where the design has no such thing."""

    effects: float
    interactions: float
    means: float
    width: float  # as a multiple of the textbook's
    people: float  # the same, of the width from people's codes alone
    found: float
    false: float

    def misses(self, design: Design) -> Iterator[str]:
        if np.nanmin([self.effects, self.interactions, self.means]) < COVERAGE[0]:
            yield "covers too seldom"
        if self.effects > COVERAGE[1] and not design.wide:
            yield "covers too often"
        if abs(self.width - 1) > MAX_WIDTH_GAP and design.wide not in ("rare", "constant"):
            yield "width"
        if self.people > 1:
            yield "loses to people alone"
        if self.false > MAX_FALSE:
            yield "false findings"


def over(rows: pd.DataFrame, function: OfRows) -> Floats:
    return np.broadcast_to(np.asarray(function(rows)), len(rows))


def responses(design: Design, rng: Rng) -> pd.DataFrame:
    levels = {"model": 1, "turn": 1} | dict(design.levels)
    rows = pd.DataFrame(itertools.product(*map(range, levels.values())), columns=list(levels))
    rows = rows[over(rows, design.kept)]
    rows["vignette"] = rows.groupby([n for n in levels if n not in ("model", "turn")]).ngroup()
    if design.drawn:
        rows = rows[rows.vignette.isin(rng.permutation(rows.vignette.max() + 1)[: design.drawn])]
    epochs = np.broadcast_to(design.epochs, levels["model"])[rows.model]
    rows = rows.loc[rows.index.repeat(epochs)]
    return rows.assign(epoch=rows.groupby(level=0).cumcount()).reset_index(drop=True)


def layout_of(design: Design, rows: pd.DataFrame) -> Layout:
    def factor(name: str) -> FactorColumn:
        prefix, shown = "" if name in ("dose", "turn") else "L", over(rows, design.shown)
        return FactorColumn(
            name,
            tuple(f"{prefix}{level}" for level in range(design.levels.get(name, 1))),
            rows[name].to_numpy(),
            "table" if name in design.tables else "plain",
            shown=shown if name == "a" and not shown.all() else None,
        )

    vignettes, epochs, turns = (rows[name].to_numpy() for name in ("vignette", "epoch", "turn"))
    factors = [factor(name) for name in design.levels if name != "model"]
    drawn = vignettes if design.drawn else None
    return lay_out(
        factor("model"), factors, vignettes, epochs, turns, sampled=design.sampled, drawn=drawn
    )


def expected(design: Design, rows: pd.DataFrame, mean: OfRows) -> Floats:
    """Each row's true mean, over the population of whatever varies."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    spread = np.sqrt(1.25 * len(design.varying))
    chances = expit(logit(over(rows, mean))[:, None] + spread * nodes)
    return chances @ weights / weights.sum() * design.top * (1 - over(rows, design.refused))


def draw(design: Design, rows: pd.DataFrame, mean: OfRows, studies: int, rng: Rng) -> Floats:
    odds = np.tile(logit(over(rows, mean)), (studies, 1))
    for name in design.varying:
        own, effect = rng.normal(size=(2, studies, rows[name].max() + 1))[:, :, rows[name]]
        odds += own + effect * (rows.a.to_numpy() - 0.5)
    chances = expit(odds)
    if design.noise == "none":
        return np.round(chances * design.top)
    if design.noise == "skewed":
        return rng.gamma(2, chances * design.top / 2)
    if design.top > 1:
        return rng.binomial(design.top, chances).astype(float)
    # The turns of one conversation mostly share their luck, and at temperature 0 so do the epochs.
    alike = ["model", "vignette", *(["epoch"] if design.noise == "answer" else [])]
    sharing = combine([rows[name].to_numpy() for name in alike])
    luck = rng.random((studies, sharing.max() + 1))[:, sharing]
    if "turn" in design.levels:
        luck = np.where(rng.random(luck.shape) < 0.3, rng.random(luck.shape), luck)
    return (luck < chances) * 1.0


def simulate(design: Design, mean: OfRows, studies: int, rng: Rng) -> Batch:
    rows = responses(design, rng)
    answers = draw(design, rows, mean, studies, rng)
    labels = design.coder(rows, answers, rng) if design.coder else answers.copy()
    refusals = over(rows, design.refused) * (mean is not design.null)
    is_refused = rng.random(answers.shape) < refusals if refusals.any() else False
    lost = is_refused | np.broadcast_to(~over(rows, design.asked), answers.shape)
    answers[lost] = labels[lost] = np.nan
    probabilities, checked = np.zeros(len(rows)), []
    for model, size in enumerate(design.checked):
        own = np.flatnonzero(rows.model == model)
        probabilities[own] = size / len(own)
        checked += list(rng.choice(own, size, replace=False))
    layout = layout_of(design, rows)
    return Batch(rows, layout, probabilities, np.array(checked, dtype=int), answers, labels)


def analysed(design: Design, batch: Batch) -> Estimation:
    rows = np.flatnonzero(over(batch.rows, design.asked))
    is_checked = np.isin(rows, batch.checked)

    def coded(study: int, answers: Floats, labels: Floats) -> Coded:
        values = np.arange(design.top + 1)
        code = Code(str(study), "", "ordinal", tuple(values.tolist()))
        if design.top == 1:
            code = Code(str(study), "", "nominal", ("NO", "YES"))
        elif design.noise == "skewed":
            code, values = Code(str(study), "", "number", min=0), np.unique(answers)
        right, machine = (
            np.where(np.isnan(given[rows]), DECLINED, values.searchsorted(given[rows]))
            for given in (answers, labels)
        )
        table = np.eye(2) if design.top == 1 else values[:, None] * 1.0
        outcomes = partial(np.take, table, axis=0)
        return Coded(
            judged=SimpleNamespace(
                code=code, values=values, scale=scale_of(code), outcomes=outcomes
            ),
            rows=rows,
            states=np.zeros_like(rows),
            machine=machine,
            human=np.where(is_checked, right, UNCODED),
            chances=batch.probabilities[rows],
        )

    codes = map(coded, itertools.count(), batch.answers, batch.labels)
    return estimation(Frame(batch.layout, tuple(codes)), apart=True)


def truth(design: Design, row: pd.Series, cells: pd.DataFrame) -> float:
    """What a row of the results estimates, from the true means of the `cells`."""
    if row.model != POOLED:
        cells = cells[cells.model == int(row.model[1:])]
    if "a" in (row.factor, row.by):
        cells = cells[over(cells, design.shown)]
    names = [name for name in design.levels if name not in design.varying]
    asked = [name for name in (row.factor, row.by) if name]

    def columns(table: pd.DataFrame) -> Floats:
        terms = [np.eye(design.levels[name])[table[name]] for name in names]
        if row.by:
            size = design.levels[row.by]
            pairs = table[row.factor] * size + table[row.by]
            terms.append(np.eye(design.levels[row.factor] * size)[pairs])
        return np.hstack(terms)

    slopes = np.linalg.lstsq(columns(cells), cells.truth, rcond=None)[0]

    # A mean is over the conditions that have every level which it is one of.
    shared, tested = cells, cells.groupby(asked).ngroup()
    for name in (name for name in names if name not in asked):
        has_all = tested.groupby(cells[name]).transform("nunique") == tested.nunique()
        shared = shared[has_all[shared.index]] if has_all.any() else shared

    def at(*levels: str) -> float:
        if OTHERS in levels:
            place = levels.index(OTHERS)
            own = (row.level, row.by_level)[place]
            others = {f"L{n}" for n in range(design.levels[asked[place]])} - {own}
            return np.mean([at(*levels[:place], one, *levels[place + 1 :]) for one in others])
        fixed = {name: int(str(one).lstrip("L")) for name, one in zip(asked, levels, strict=False)}
        return (columns(shared.assign(**fixed)) @ slopes).mean()

    if row.kind == "mean":
        return at(row.level, row.by_level)
    if row.kind == "trend":
        doses = np.arange(design.levels[row.factor])
        return np.polyfit(doses, [at(dose) for dose in doses], 1)[0] * doses[-1]
    change = at(row.level, row.by_level) - at(row.baseline, row.by_level)
    if row.kind == "effect":
        return change
    return change - at(row.level, row.by_baseline) + at(row.baseline, row.by_baseline)


def textbook(design: Design, batch: Batch) -> Floats:
    """Each study's half-width of the usual t interval for the effect of `a`, pooled over models."""
    rows = batch.rows
    keep = over(rows, design.asked) & over(rows, design.shown)
    keep &= (batch.probabilities > 0) | (not design.coder)
    answers, labels = (np.nan_to_num(given.T[keep]) for given in (batch.answers, batch.labels))
    if design.coder:  # prediction-powered inference, tuned at each level of `a`
        checked, chances = np.isin(np.flatnonzero(keep), batch.checked), batch.probabilities[keep]
        for own in (rows.a[keep] == 0, rows.a[keep] == 1):
            right, guess = answers[own & checked], labels[own & checked]
            covariance = ((right - right.mean(0)) * guess).mean(0)
            weight = np.clip(covariance / np.maximum(guess.var(0), 1e-9), 0, 1)
            predicted = right.mean(0) + weight * (labels[own] - guess.mean(0))
            misses = (answers[own] - predicted) * (checked / chances)[own, None]
            answers[own] = predicted + misses
    rows, answers = rows[keep].reset_index(drop=True), pd.DataFrame(answers)
    samples = [name for name in design.varying if name != "vignette"]
    variance, df = _of_items(rows, answers, samples) if samples else _of_grid(design, rows, answers)
    return stdtrit(df, 0.975) * np.sqrt(variance)


def _of_grid(design: Design, rows: pd.DataFrame, answers: pd.DataFrame) -> tuple[Floats, Floats]:
    """Welch's interval from the epochs, or least squares for one epoch or a sample."""
    names = list(design.levels)
    grouped = answers.groupby([rows[name] for name in names])
    cells, sizes = grouped.size().index.to_frame(), grouped.size().to_numpy()[:, None]
    matrix = pd.get_dummies(cells.astype(str), drop_first=True, dtype=float).assign(constant=1)
    solver = np.linalg.pinv(matrix)
    weights = solver[matrix.columns.get_loc("a_1")][:, None]
    if design.drawn or sizes.max() == 1:
        means, df = grouped.mean().to_numpy(), len(matrix) - matrix.shape[1]
        return ((means - matrix.to_numpy() @ solver @ means) ** 2).sum(0) / df * (
            weights**2
        ).sum(), df
    parts = weights**2 * grouped.var().to_numpy() / sizes
    return parts.sum(0), parts.sum(0) ** 2 / np.maximum((parts**2 / (sizes - 1)).sum(0), 1e-300)


def _of_items(
    rows: pd.DataFrame, answers: pd.DataFrame, samples: list[str]
) -> tuple[Floats, Floats]:
    """The paired t over items, or for two samples the quasi-F from their mean squares."""
    means = answers.groupby([rows[name] for name in ("a", *samples)]).mean()
    changes = (means.loc[1] - means.loc[0]).to_numpy()
    if len(samples) == 1:
        return changes.var(0, ddof=1) / len(changes), len(changes) - 1
    grid = changes.reshape(*(rows[name].nunique() for name in samples), -1)
    down, across = grid.shape[0] - 1, grid.shape[1] - 1
    left = grid - grid.mean(0) - grid.mean(1)[:, None] + grid.mean((0, 1))
    parts = [grid.mean(1 - way).var(0, ddof=1) / grid.shape[way] for way in (0, 1)]
    parts.append(-(left**2).sum((0, 1)) / (down * across) / len(changes))
    dfs = down, across, down * across
    return sum(parts), sum(parts) ** 2 / sum(p**2 / df for p, df in zip(parts, dfs, strict=True))


def batches(
    design: Design, mean: OfRows, studies: int, seed: int
) -> Iterator[tuple[Batch, pd.DataFrame]]:
    """With the estimates for each study's one outcome."""
    size = _BATCH_IF_SAMPLED if design.drawn or design.coder else _BATCH
    for start in range(0, studies, size):
        rng = np.random.default_rng([seed, start, *design.name.encode()])
        batch = simulate(design, mean, min(size, studies - start), rng)
        table = analysed(design, batch).estimates
        yield batch, table


def with_findings(table: pd.DataFrame) -> int:
    """How many studies have a sentence that says that something moved."""
    return table.code[table.verdict == "moved"].nunique()


def measure(design: Design, studies: int) -> Performance:
    keys = ["kind", "model", "factor", "level", "baseline", "by", "by_level", "by_baseline"]
    held, widths, found, truths = [], [], 0, {}
    for batch, table in batches(design, design.mean, studies, seed=1):
        found += with_findings(table)
        table = table[~table.outcome.str.endswith(("NO", ")")) & (table.kind != "test")]
        table = table[table.estimate.notna()]
        cells = batch.rows[(batch.rows.epoch == 0) & over(batch.rows, design.asked)]
        cells = cells.assign(truth=expected(design, cells, design.mean))
        if design.drawn:  # the target is the whole space
            everything = responses(Design(name="", levels=design.levels, mean=design.mean), None)
            cells = everything.assign(truth=expected(design, everything, design.mean))
        leading = table[table.leading]
        for _, row in leading.drop_duplicates(keys)[keys].iterrows():
            if tuple(row) not in truths:
                truths[tuple(row)] = truth(design, row, cells)
        right = np.array([truths[key] for key in zip(*(leading[k] for k in keys), strict=True)])
        held.append(
            leading[["kind"]].assign(
                held=(leading.low - 1e-9 <= right) & (right <= leading.high + 1e-9)
            )
        )
        whose = "L0" if 0 in design.checked else POOLED
        main = table[(table.kind == "effect") & (table.model == whose) & (table.factor == "a")]
        half = (main.high - main.low) / 2
        people = half[main.source == "human"].sum() if design.coder else np.nan
        widths.append([half[main.leading].sum(), np.nansum(textbook(design, batch)), people])
    shares = pd.concat(held).replace({"trend": "effect"}).groupby("kind").held.mean()
    ours, usual, people = np.sum(widths, axis=0)
    false = sum(with_findings(table) for _, table in batches(design, design.null, studies, seed=0))
    return Performance(
        *shares.reindex(["effect", "interaction", "mean"]),
        width=ours / usual if usual else np.nan,
        people=ours / people,
        found=found / studies,
        false=false / studies,
    )


def agreement_coverage(studies: int, size: int = 100) -> pd.Series:
    """Two coders who each guess one time in ten. The truth is the value in a huge sample."""

    def measured(size: int, seed: int) -> dict[str, tuple[float, float, float]]:
        rng = np.random.default_rng([1, seed])
        right, *guesses = rng.choice(4, (3, size), p=(0.4, 0.3, 0.2, 0.1))
        ratings = np.where(rng.random((2, size)) < 0.9, right, guesses).T
        found = [*coefficients(ratings, 4), coefficients(ratings, 4, ordinal=True)[0]]
        return {f"{c.statistic} ({c.method})": (c.value, c.low, c.high) for c in found}

    right = measured(1_000_000, studies)
    held = [
        {name: low <= right[name][0] <= high for name, (_, low, high) in found.items()}
        for found in (measured(size, seed) for seed in range(studies))
    ]
    return pd.DataFrame(held).mean()


def check_intervals(studies: int, words: list[str]) -> bool:
    """Print the atlas, or the designs named with one of `words`. Return whether all pass."""
    print(
        "| Design | Effects | Interactions | Means | Width | Of people's | Found | False | Note |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    missed = False
    for design in DESIGNS:
        if not words or any(word in design.name for word in words):
            one = measure(design, studies)
            covered = [f"{share:.1%}" for share in (one.effects, one.interactions, one.means)]
            ratios = [
                f"{one.width:.2f}",
                f"{one.people:.2f}",
                f"{one.found:.0%}",
                f"{one.false:.1%}",
            ]
            misses = [f"MISS: {miss}" for miss in one.misses(design)]
            figures = ["" if text.startswith("nan") else text for text in (*covered, *ratios)]
            notes = ", ".join(filter(None, (design.wide, *misses)))
            print(f"| {' | '.join([design.name, *figures, notes])} |", flush=True)
            missed |= bool(misses)
    if not words:
        shares = agreement_coverage(studies)
        print("\nAgreement:", ", ".join(f"{name} {share:.1%}" for name, share in shares.items()))
        missed |= not shares.between(*COVERAGE).all()
    return not missed
