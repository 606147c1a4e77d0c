"""What a paper needs of a conjoint: its power, its figures, and a package that R can read."""

import re
import subprocess
from collections import defaultdict
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest

import panoptes
from panoptes.analysis.dataset import load_dataset
from panoptes.analysis.planning.precision import widths
from panoptes.dataset.snapshot import load_snapshot
from panoptes.study.folder import open_study
from tests.analysis.choices.made_up import RANK, planned, tables
from tests.analysis.report.test_rules import played
from tests.analysis.test_papers import study_at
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


@pytest.mark.parametrize("is_drawn", [True, False])
def test_r_treats_refusals_and_cut_off_answers_as_the_report_does(tmp_path, is_drawn):
    root, rng = tmp_path / "study", np.random.default_rng(0)
    root.mkdir()
    if is_drawn:
        planned(root, FAMILY.replace("200", "30"), settings=PRIMARY)
    else:
        study_at(root, epochs=15)
    values = ["A", "B"] if is_drawn else ["Yes", "No"]
    endings = defaultdict(lambda: str(rng.choice(["end", "end", "end", "refusal", "max_tokens"])))
    played(
        root,
        lambda call: str(rng.choice(values)) if endings[call.id] == "end" else "Well",
        lambda call: endings[call.id],
    )
    coder = next(iter(open_study(root).spec.coders))
    panoptes.make_sheets(root, ["kim"], format="csv", uncoded_by=coder)
    sheet = pd.read_csv(root / "coding/round-1/sheets/kim.csv", dtype=str)
    sheet["pick" if is_drawn else "choice"] = "(cannot be coded)"
    sheet.to_csv(tmp_path / "back.csv", index=False)
    panoptes.load_sheet(root, tmp_path / "back.csv", coder="kim")
    with ZipFile(panoptes.export(root, tmp_path / "package.zip").path) as package:
        package.extractall(tmp_path / "package")

    command = [program("Rscript", get="install R"), "analysis.R"]
    said = subprocess.check_output(command, cwd=tmp_path / "package", text=True)
    theirs, ours = map(float, re.findall(r": (-?\d\.\d+)", said))
    assert theirs == pytest.approx(ours, abs=1e-6)


def test_power_never_asks_for_more_sets_than_the_design_has(tmp_path, cli):
    family = FAMILY.replace("[20, 30, 40, 50]", "[20, 30]").replace(', "c", "d"', "")
    root = planned(tmp_path, family.replace("200", "20"), settings=PRIMARY)  # of 28 pairs
    assert panoptes.power(root, effect=0.1).tests[0].by_items is None
    assert "only so many different sets" in cli("power", root, "--effect", 0.1).stdout
    assert panoptes.power(root, effect=0.5).tests[0].by_items.items["set"] <= 28


def test_the_preregistration_and_the_methods_name_the_drawn_attributes(tmp_path):
    root = planned(tmp_path, FAMILY.replace("200", "30"), settings=PRIMARY)
    text = panoptes.freeze(root).preregistration.read_text()
    assert "30 sets of 2 options" in text
    assert "- job, with 2 levels: cook and nurse." in text
    assert "average marginal component effects" in text
    page = panoptes.report(played(root, lambda call: "A")).page.read_text()
    assert "its own level of age (4 levels), job (2 levels) and town (4 levels)" in page
