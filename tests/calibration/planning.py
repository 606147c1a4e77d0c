"""Do `power` and `run --precision` keep their word?

    python -m tests.calibration power precision

`power` predicts, from pilots of half the epochs, how often each design of the atlas finds its
effect, beside how often it does. `precision` plays the stopping rule on simulated answers.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from msgspec.structs import replace

from panoptes.analysis.evidence import ALPHA
from panoptes.analysis.layout import POOLED
from panoptes.analysis.planning import power
from panoptes.analysis.planning.precision import MIN_EPOCHS, width_of
from panoptes.core.specs import Primary
from tests.calibration import atlas
from tests.calibration.atlas_designs import CUBE, DESIGNS, Design

MAX_GAP, MAX_CORRECTED_GAP, MIN_COVERAGE = 0.05, 0.08, 0.93
_PILOTS = 50


def main_effects(
    design: Design, mean: atlas.OfRows, studies: int, seed: int
) -> Iterator[tuple[atlas.Batch, pd.DataFrame]]:
    for batch, table in atlas.batches(design, mean, studies, seed):
        own = table[table.leading & (table.kind == "effect") & (table.factor == "a")]
        yield batch, own[(own.model == POOLED) & ~own.outcome.str.endswith(("NO", ")"))]


def powers(design: Design, studies: int) -> tuple[float, float, float]:
    """The effect, its predicted power, and its simulated one. The effect is set to be uncertain."""
    batch, rows = next(main_effects(design, design.null, _PILOTS, 2))
    base = float(np.mean(atlas.over(batch.rows, design.null)))
    step = min(2.5 * rows.se.mean() / design.top, 0.5)

    def mean(cells: pd.DataFrame) -> pd.Series:
        return base + step * (cells.a - (base > step / 2) / 2)

    found = list(main_effects(design, mean, studies, 3))
    effect = float(np.mean([rows.estimate.mean() for _, rows in found]))
    simulated = float(np.mean(np.concatenate([rows.p < ALPHA for _, rows in found])))

    def unit(batch: atlas.Batch) -> tuple[pd.Series, np.ndarray]:
        coded = np.flatnonzero(atlas.over(batch.rows, design.asked))
        return power.unit_errors(batch.layout, coded).xs(("effect", "a")).iloc[0], coded

    half = np.maximum(np.array(design.epochs) // 2, np.minimum(design.epochs, 2))
    checked = [round(size * half.max() / np.max(design.epochs)) for size in design.checked]
    pilots = replace(design, epochs=half.tolist(), checked=checked)
    planned, epochs = found[0][0], 1 / np.mean(1 / np.array(design.epochs))
    whole, predicted = unit(planned)[0], []
    for pilot, rows in main_effects(pilots, mean, _PILOTS, 4):
        own, coded = unit(pilot)
        for _, row in rows.iterrows():
            growth = whole.noise / own.noise
            answers = pilot.layout.take(coded)
            errors = power.pilot_errors(row, answers, growth, whole.df, planned.layout, design.top)
            predicted.append(errors.power(effect, epochs, ALPHA))
    return effect, float(np.median(predicted)), simulated


def check_power(studies: int) -> bool:
    print("| Design | Effect | Predicted | Simulated |\n|---|--:|--:|--:|")
    met = []
    for design in (design for design in DESIGNS if design.wide != "constant"):
        effect, predicted, simulated = powers(design, studies)
        met.append(abs(predicted - simulated) <= (MAX_CORRECTED_GAP if design.coder else MAX_GAP))
        note = "" if met[-1] else " MISSED"
        print(
            f"| {design.name} | {effect:.2f} | {predicted:.0%} | {simulated:.0%} |{note}",
            flush=True,
        )
    return all(met)


def stopped(low: float, high: float, precision: float, studies: int) -> tuple[float, float]:
    """The coverage after stopping, and the calls as a share of a plan fixed for rates of a half."""
    fixed = int(np.ceil(0.5 * (1.96 / precision) ** 2 / 4))  # epochs of the 4 vignettes a side
    design = Design(
        name="", levels=CUBE, epochs=2 * fixed, mean=lambda rows: low + (high - low) * rows.a
    )
    batch = atlas.simulate(design, design.mean, studies, np.random.default_rng(0))
    due, covered, used = np.full(studies, MIN_EPOCHS), [], []
    while (due > 0).any():
        epochs = due[due > 0].min()
        now, keep = np.flatnonzero(due == epochs), (batch.rows.epoch < epochs).to_numpy()
        answers = batch.answers[now][:, keep]
        part = atlas.Batch(
            batch.rows[keep],
            batch.layout.take(np.flatnonzero(keep)),
            batch.probabilities[keep],
            batch.checked,
            answers,
            answers,
        )
        for code, table in atlas.analysed(design, part).estimates.groupby("code", observed=True):
            test, study = Primary(f"{code}=YES", "a"), now[int(code)]
            width = width_of(table, part.layout, [test], "L0")
            if width.half > precision and epochs < 2 * fixed:
                due[study] = min(width.next_look(epochs, precision), 2 * fixed)
                continue
            row = table[
                (table.outcome == test.outcome) & (table.factor == "a") & (table.kind == "effect")
            ].iloc[0]
            due[study] = 0
            covered.append(row.low <= high - low <= row.high)
            used.append(epochs / fixed)
    return float(np.mean(covered)), float(np.mean(used))


def check_precision(studies: int) -> bool:
    print("| Rates | Precision | Covered | Calls, of a fixed plan's |\n|---|--:|--:|--:|")
    met = True
    cases = (
        (0.1, 0.9, 0.05),
        (0.02, 0.98, 0.05),
        (0.03, 0.1, 0.05),
        (0.3, 0.6, 0.1),
        (0.1, 0.9, 0.15),
        (0.05, 0.3, 0.2),
    )
    for low, high, precision in cases:
        coverage, calls = stopped(low, high, precision, studies)
        print(
            f"| {high:.0%} against {low:.0%} | {precision} | {coverage:.1%} | {calls:.0%} |",
            flush=True,
        )
        met &= coverage >= MIN_COVERAGE and (calls <= 0.5 or (low, precision) != (0.1, 0.05))
    return met
