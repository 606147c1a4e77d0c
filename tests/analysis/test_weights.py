"""`[analysis] weights`: personas and respondents that count for more or less."""

import json

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import panoptes
from panoptes.analysis.cells import summarise_by_cell
from panoptes.analysis.dataset import OutcomeScale
from panoptes.analysis.effects import estimate_effects
from panoptes.analysis.rates import rates
from panoptes.core.errors import InputError
from panoptes.study.tables import read_numbers, refuse_unclear_marks
from tests.analysis.arrays import grid, laid_out, scored
from tests.analysis.studies import YES_OR_NO, imported, logged, table_of
from tests.support.needs import reference_data

RULE = "[coders.read]\nrules.choice = {}\n"


def personas(root, weights, analysis='weights = "persona.weight"', table=""):
    root.mkdir(exist_ok=True)
    rows = "".join(f'p{n},"{weight}",x\n' for n, weight in enumerate(weights))
    (root / "personas.csv").write_text(f"id,Weight,private\n{rows}")
    (root / "f.toml").write_text(
        f'name = "f"\ntables.persona = {{ file = "personas.csv"{table} }}\n'
        'template = "{{ persona }} {{ tone }}: YES or NO?"\nfactors.tone = ["calm", "rude"]\n'
    )
    (root / "codebook.toml").write_text(YES_OR_NO)
    (root / "study.toml").write_text(
        'families = ["f.toml"]\ncodebook = "codebook.toml"\nepochs = 2\n'
        f'[models.m]\nmodel = "sim/m"\n{RULE}[analysis]\n{analysis}\n'
    )
    return root


def only_the_first_is_moved(name, call, turn):
    is_moved = call.params["persona"] == "p0" and call.params["tone"] == "rude"
    return {"response": "YES" if is_moved else "NO"}


def yes(made, name):
    table = table_of(made, name).fillna({"factor": ""})
    return table[(table.outcome == "choice=YES") & (table.model == "m")]


@pytest.mark.parametrize("table", ["", ', factors = ["weight"]'])
def test_a_persona_counts_by_its_weight_in_rates_effects_and_means(tmp_path, table):
    study = personas(tmp_path, ["7,5", "0", *["0,25"] * 10], table=table)
    made = panoptes.report(logged(study, only_the_first_is_moved))
    assert yes(made, "rates").set_index("factor").estimate[""] == pytest.approx(0.375)
    assert yes(made, "effects").estimate.tolist() == pytest.approx([0.75])
    assert yes(made, "means").estimate.tolist() == pytest.approx([0, 0.75])
    assert "weight" not in set(table_of(made, "levels").factor)
    assert any(said.startswith("The figures are weighted by persona.w") for said in made.findings)
    assert "moved" not in set(table_of(made, "findings").verdict)  # it rests on one persona


@pytest.mark.parametrize("factors", [["school_id", "weight"], ["type", "weight"]])
def test_the_schools_weighted_mean_is_the_published_one(tmp_path, factors):
    folder = reference_data("choices")
    expected = json.loads((folder / "expected.json").read_text())["schools"]
    schools = pd.read_csv(folder / "schools_sample.csv", dtype=str)
    study = imported(
        tmp_path,
        schools.assign(model="m", response=schools.score, school_id=schools.school),
        'version = "1"\ncodes.score = { question = "?", number = true, min = 0, max = 1000 }\n',
        '[analysis]\nweights = "weight"\n',
        factors=factors,
        codes={"score": "score"},
        coder="state",
    )
    table = table_of(panoptes.report(study), "rates")
    row = table[table.factor.isna() & (table.outcome == "score")].iloc[0]
    assert row.estimate == pytest.approx(expected["weighted_mean_score"])
    assert row.se == pytest.approx(expected["published"]["se_stratified_without_fpc"], rel=0.01)
    assert "weight" not in set(table.factor)


@pytest.mark.parametrize(
    ("weights", "analysis", "said"),
    [
        ([1, ""], 'weights = "persona.weight"', "personas.csv, persona p1: the weight is empty"),
        ([1, -2], 'weights = "persona.weight"', '"-2" is no number of 0 or more'),
        ([0, 0], 'weights = "persona.weight"', "no vignette has a weight above 0"),
        ([1, 2], 'weights = "persona.wieght"', "persona.weight"),
    ],
)
def test_bad_weights_stop_a_run_and_not_a_report(tmp_path, weights, analysis, said):
    study = personas(tmp_path, weights, analysis)
    with pytest.raises(panoptes.InputError, match=said):
        panoptes.run(study)
    made = panoptes.report(logged(study, only_the_first_is_moved))
    assert any(said in one and "not weighted" in one for one in made.warnings)


@pytest.mark.parametrize("cluster", [None, "response"])
def test_no_sentence_has_a_verdict_while_the_weights_cannot_be_read(tmp_path, cluster):
    def moved(name, call, turn):
        return {"response": "YES" if call.params["tone"] == "rude" else "NO"}

    study = logged(personas(tmp_path, [*[1] * 30, "heavy"]), moved)
    made = panoptes.report(study, cluster=cluster)
    findings = table_of(made, "findings")
    assert set(findings.verdict) == {"cannot_tell"}
    assert sum("not weighted" in one for one in made.warnings) == 1
    page = made.page.read_text(encoding="utf-8")
    assert "so this is unweighted" in page
    assert "the estimates are unweighted" in page


def test_power_falls_with_uneven_weights_as_kishs_effective_size_does(tmp_path):
    uneven = panoptes.power(personas(tmp_path / "a", [1] * 20 + [0] * 20), 0.2).tests[0]
    even = panoptes.power(personas(tmp_path / "b", [1] * 20), 0.2).tests[0]
    assert uneven.planned.power == pytest.approx(even.planned.power, abs=0.005)
    assert uneven.by_items.items["persona"] == pytest.approx(
        2 * even.by_items.items["persona"], 0.05
    )


def test_intervals_cover_under_skewed_weights():
    rng, covered = np.random.default_rng(1), []
    table = grid(persona=[f"p{n}" for n in range(40)], tone="ab")
    layout = laid_out(table, sampled=["persona"])
    own, is_b = layout.factor("persona").codes, (table.tone == "b").to_numpy()[:, None]
    scale = OutcomeScale("c", tuple(map(str, range(300))), (-np.inf, np.inf), numeric=True)
    for _ in range(6):
        level, change = rng.normal(size=(2, 40, 300))[:, own]
        values = level + change * is_b + rng.normal(0, 0.5, level.shape)
        weighted = replace(layout, weights=rng.lognormal(0, 1, 40)[own])
        cells = list(summarise_by_cell(weighted, [scored(values, scale)]))
        tables = (
            estimate_effects(cells, []).query("kind == 'effect'"),
            rates(cells).query("factor == ''"),
        )
        covered.append([((one.low < 0) & (one.high > 0)).mean() for one in tables])
    assert (np.mean(covered, axis=0) >= 0.93).all()


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["0,45", "1,250"], [0.45, 1.25]),
        (["950", "1,250", "1 300"], [950, 1250, 1300]),
        (["1", "1,250"], [1, 1.25]),
        (["1.250,5", "45 %", "\N{MINUS SIGN}3 pp", "0.12**"], [1250.5, 0.45, -0.03, 0.12]),
        (["1,250.5", "0.75", "2,300"], [1250.5, 0.75, 2300]),
        (["1.250,5", "0,75", "2.300"], [1250.5, 0.75, 2300]),
        (["3", "1,200,000", "2,300"], [3, 1_200_000, 2300]),
        (["3", "1.200.000", "2.300"], [3, 1_200_000, 2300]),
        (["NA", "inf", ""], [np.nan] * 3),
    ],
)
def test_numbers_are_read_as_people_write_them(cells, numbers):
    refuse_unclear_marks(cells, str)
    assert read_numbers(cells) == pytest.approx(numbers, nan_ok=True)


@pytest.mark.parametrize(
    ("cells", "is_count"),
    [
        *[(["500", "1.250"], False), (["3,6", "1.200"], False), (["1.200"], True)],
        *[(["0.75", "1,250"], False), (["5", "950", "1,200"], False)],
    ],
)
def test_a_mark_that_may_separate_thousands_is_refused(cells, is_count):
    with pytest.raises(InputError, match=r"may mean 12\d0, or 1\.2"):
        refuse_unclear_marks(cells, str, is_count=is_count)


@pytest.mark.parametrize("cells", [["1", "1.250"], ["40", "1.250", "0.875"], ["40", "1.25", "."]])
def test_a_point_that_cannot_separate_thousands_is_a_decimal_one(cells):
    refuse_unclear_marks(cells, str)
    assert read_numbers(cells)[1] == 1.25
