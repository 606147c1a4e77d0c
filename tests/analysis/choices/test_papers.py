"""What a paper needs of a conjoint: its power, its figures, and a package that R can read."""

import re
import subprocess
from collections import defaultdict
from zipfile import ZipFile

import numpy as np
import pytest

import panoptes
from panoptes.analysis.dataset import load_dataset
from panoptes.analysis.planning.precision import widths
from panoptes.dataset.snapshot import load_snapshot
from tests.analysis.choices.made_up import RANK, planned, tables
from tests.analysis.report.test_rules import played
from tests.support.needs import program

pytestmark = pytest.mark.slow

PRIMARY = 'analysis.primary = [{ outcome = "pick", effect = "job" }]\n'
FAMILY = """sample = 200
template = "{{ order }}"
factors = { job = ["cook", "nurse"], age = [20, 30, 40, 50], town = ["a", "b", "c", "d"] }
orders.order = { draw = ["job", "age", "town"], template = "{{ job }} {{ age }} {{ town }}" }
"""


def test_power_foretells_the_reports_error_and_knows_that_a_stubborn_model_needs_sets(tmp_path):
    root, rng = planned(tmp_path, FAMILY, settings=PRIMARY), np.random.default_rng(0)
    (assumed,) = panoptes.power(root, effect=0.1).tests
    assert (assumed.from_pilot, assumed.planned.items) == (False, {"set": 200})
    assert assumed.planned.power < 0.8 < assumed.by_items.power

    tastes = {}

    def stubborn(call):
        params = call.labels.params
        shown = [tuple(params[f"order.{one}.{n}"] for n in ("job", "age", "town")) for one in "AB"]
        return "AB"[shown.index(tastes.setdefault(frozenset(shown), shown[rng.integers(2)]))]

    (effects,) = tables(played(root, stubborn), "effects")
    (measured,) = panoptes.power(
        root, effect=2.8 * effects.se[effects.factor == "job"].item()
    ).tests
    assert measured.from_pilot
    assert measured.planned.power == pytest.approx(0.8, abs=0.02)
    assert measured.by_items.items["set"] == pytest.approx(200, rel=0.05)


def test_precision_knows_what_no_number_of_epochs_could_reach(tmp_path):
    root, rng = planned(tmp_path, FAMILY, epochs=4, settings=PRIMARY), np.random.default_rng(0)
    tastes = defaultdict(lambda: "AB"[rng.integers(2)])
    played(root, lambda call: tastes[call.prompt])
    width = widths(load_dataset(load_snapshot(root)))["m"]
    assert 0.7 * width.half < width.floor < width.half


@pytest.mark.parametrize("is_ranking", [False, True])
def test_r_finds_the_same_amce_in_the_package_which_has_the_figures(tmp_path, is_ranking):
    rscript = program("Rscript", get="install R")
    root, rng = tmp_path / "study", np.random.default_rng(0)
    root.mkdir()
    family = FAMILY.replace("200", "30").replace("draw =", f"options = {2 + is_ranking}, draw =")
    planned(root, family, *[RANK] * is_ranking, settings=PRIMARY)
    played(
        root,
        lambda call: (
            " > ".join(rng.permutation(list("ABC"))) if is_ranking else "AB"[rng.integers(2)]
        ),
    )
    with ZipFile(panoptes.export(root, tmp_path / "package.zip").path) as package:
        package.extractall(tmp_path / "package")

    done = subprocess.run(
        [rscript, "analysis.R"], cwd=tmp_path / "package", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    theirs, ours = map(float, re.findall(r": (-?\d\.\d+)", done.stdout))
    assert theirs == pytest.approx(ours, abs=1e-6)
    figures = {path.stem for path in (tmp_path / "package/report/figures").iterdir()}
    assert figures == {"amces-pick", "shares-pick", "worths-pick"}
