"""What must not change a conclusion. `PANOPTES_INVARIANCE_STUDIES=50` makes it a long run."""

import os

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import panoptes
from panoptes.analysis.wording import ReportLabels
from tests.calibration.measures import estimated
from tests.calibration.studies import answers_of, cells_of, draw, write_study

pytestmark = pytest.mark.parametrize(
    "seed", range(int(os.environ.get("PANOPTES_INVARIANCE_STUDIES", 2)))
)

RULE = "codebook = 'c.toml'\ncoders.read.rules.y = { pattern = '(?:Offer|Answer): (\\S+)' }"


def drawn(seed, nuisances, **fixed):
    design = draw(seed, nuisances, most=500, **fixed)
    return design, answers_of(design, cells_of(design))


def imported(root, design, parts, values='["YES", "NO"]'):
    """Import each of `parts`, which are a family's name and a table. The code is for one family."""
    root.mkdir()
    kind = "number = true" if design.numeric else f"values = {values}"
    code = f"{{ question = '?', families = ['main'], {kind} }}"
    (root / "c.toml").write_text(f"version = '1'\ncodes.y = {code}")
    (root / "study.toml").write_text(RULE)
    for number, (family, table) in enumerate(parts):
        table.to_csv(root / f"{number}.csv", index=False)
        factors = [name for name in table if name not in ("model", "epoch", "response")]
        panoptes.import_responses(root, root / f"{number}.csv", factors=factors, family=family)
    return estimated(root)


def figures(found, names=None):
    """Return each comparison's size, p-value and verdict, whichever way round it is made."""
    table = found.estimates[found.estimates.leading & (found.estimates.kind != "mean")]
    sides = table[["model", "level", "baseline", "by_level", "by_baseline"]].replace(names or {})
    compared = [" ".join(sorted(row)) for row in sides.to_numpy()]
    keys = [table.kind, table.outcome, table.factor, table.by, compared]
    table = table.assign(size=table.estimate.abs()).set_index(keys)
    return table[["size", "p", "verdict"]].sort_index()


def assert_same(one, other):
    pd.testing.assert_frame_equal(one, other, rtol=1e-6, atol=1e-9)


def test_names_order_and_the_files_that_answers_came_in_change_nothing(tmp_path, seed):
    design, answers = drawn(seed, ["unread"] * (seed % 2), turns=1, families=1)
    names = ["model", *design.levels, *["item"] * bool(design.items)]
    table = pd.DataFrame({name: name + answers[name].astype(str) for name in names})
    table = table.assign(epoch=answers.epoch, response=answers.text)
    first = figures(imported(tmp_path / "first", design, [("main", table)]))

    renamed = {name: f"x{name[::-1]}" for column in names for name in set(table[column])}
    mixed = table.replace(renamed).sample(frac=1, random_state=seed)
    parts = [("main", mixed[::2]), ("main", mixed[1::2]), ("other", mixed[: len(mixed) // 2])]
    again = imported(tmp_path / "again", design, parts, '["NO", "YES"]')
    assert_same(first, figures(again, {new: old for old, new in renamed.items()}))


def test_more_epochs_at_temperature_0_change_nothing(tmp_path, seed):
    design, answers = drawn(seed, ["copies"])
    once = write_study(replace(design, epochs=1), answers[answers.epoch == 0], tmp_path / "once")
    often = write_study(design, answers, tmp_path / "often")
    assert_same(figures(estimated(once)), figures(estimated(often)))


def test_the_bounds_hold_the_estimate_that_all_the_answers_give(tmp_path, seed):
    design, answers = drawn(seed, ["unread"], numeric=False, epochs=3)
    whole = answers.assign(text=np.where(answers.value, "Answer: YES", "Answer: NO"))
    keys = ["kind", "model", "outcome", "factor", "level", "baseline", "by_level", "by_baseline"]
    bounded, full = (
        estimated(write_study(design, table, tmp_path / name)).estimates.set_index(keys)
        for name, table in (("part", answers), ("whole", whole))
    )
    both = bounded.dropna(subset="worst_low").join(full.estimate.rename("full"))
    assert both.full.between(both.worst_low - 1e-9, both.worst_high + 1e-9).all()
    assert len(both) or (answers.text == whole.text).all()


def test_agreeing_checks_remove_no_finding_and_a_sentence_has_its_rows_figures(tmp_path, seed):
    effects = dict.fromkeys(("tone", "form", "role", "model"), 0.4)
    design, answers = drawn(seed, [], numeric=False, checks=20, effects=effects, epochs=10)
    moved = []
    for checked in (False, True):
        found = estimated(write_study(design, answers, tmp_path / str(checked), checked=checked))
        findings = found.findings_for((), ReportLabels())
        moved.append({(f.factor, f.by, f.is_main) for f in findings if f.verdict == "moved"})
        rows = found.estimates[found.estimates.leading & (found.estimates.kind != "mean")]
        keys = ["source", "model", "outcome", "factor", "level", "baseline", "by_level"]
        keys += ["by_baseline"]
        for finding in (one for one in findings if np.isfinite(one.low)):
            own = rows[(rows[keys] == [getattr(finding, key) for key in keys]).all(axis=1)]
            told = [finding.estimate, finding.low, finding.high]
            assert own[["estimate", "low", "high"]].to_numpy().tolist() == [told]
            assert finding.low <= finding.estimate <= finding.high
            assert finding.verdict != "moved" or finding.low * finding.high > 0
    assert moved[0] == moved[1]
