"""A reference of people's figures, through `import`, `report`, `power` and `export`."""

import json
import subprocess
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest

import panoptes
from panoptes.core.codebook import UNCODABLE
from panoptes.dataset.reference import read_reference
from panoptes.dataset.snapshot import load_snapshot
from tests.analysis.studies import YES_OR_NO, crossed, imported, logged, table_of
from tests.analysis.test_weights import only_the_first_is_moved, personas
from tests.support.needs import program, reference_data

REFERENCE = '[analysis]\nreference = "people.csv"\n'
RATING = 'version = "1"\ncodes.rating = { question = "?", range = [1, %d] }\n'
MEASURES = ["total_variation", "jensen_shannon", "wasserstein"]


def study_of(root, answers, people, codebook=YES_OR_NO, settings="", code="choice"):
    """Import `answers`, whose `value` is their code, beside a reference."""
    root.mkdir(exist_ok=True)
    people.to_csv(root / "people.csv", index=False)
    factors = [name for name in answers if name not in ("model", "epoch", "response", "value")]
    answers = answers.assign(model=answers.get("model", "m"), response=answers.value)
    options = {"factors": factors, "codes": {code: "value"}, "coder": "ann"}
    return imported(root, answers, codebook, REFERENCE + settings, **options)


def at_rates(rates, size, **levels):
    """Answers that say YES at exactly these rates, one for each combination of `levels`."""
    table = crossed(**levels, epoch=range(size))
    return table.assign(value=np.where(table.epoch < np.repeat(rates, size) * size, "YES", "NO"))


def against_people(made):
    table = table_of(made, "findings")
    return table[table.factor == "reference"].set_index("model")


def distances(made):
    table = made.page.with_name("distances.csv")
    table = pd.read_csv(table, keep_default_na=False, na_values={"estimate": ""})
    return table.set_index(["factor", "level", "measure"]).sort_index()


@pytest.fixture
def published():
    folder = reference_data("choices")
    return folder, json.loads((folder / "expected.json").read_text())


def test_womens_distances_from_men_are_the_published_ones(tmp_path, published):
    folder, expected = published
    long = pd.read_csv(folder / "bfi.csv").melt(["person", "gender"], var_name="item").dropna()
    long = long.astype({"value": int})
    men = long[long.gender == 1].groupby("item").value
    people = men.value_counts(normalize=True).rename("estimate").reset_index()
    people = people.assign(outcome="rating=" + people.pop("value").astype(str))
    people["n"] = people.item.map(men.size())
    women = long[long.gender == 2][["item", "value"]]
    made = panoptes.report(study_of(tmp_path, women, people, RATING % 6, code="rating"))
    found, expected = distances(made).estimate, expected["bfi_distances"]
    assert dict(found["", ""][MEASURES]) == pytest.approx(expected["mean_over_items"], abs=1e-7)
    for item, own in expected["items"].items():
        assert dict(found["item", item][MEASURES]) == pytest.approx(own, abs=1e-7)
    assert against_people(made).verdict.tolist() == ["moved"]


def test_the_weighted_schools_lie_at_the_floor_from_their_population(tmp_path, published):
    folder, expected = published
    schools = pd.read_csv(folder / "schools_sample.csv", dtype=str)
    answers = pd.DataFrame(
        {"school_id": schools.school, "weight": schools.weight, "value": schools.band}
    )
    counts = pd.read_csv(folder / "schools_population.csv")
    people = pd.DataFrame({"outcome": counts.band, "estimate": counts["count"] / 6194})
    study = study_of(tmp_path, answers, people, RATING % 5, 'weights = "weight"\n', "rating")
    made = panoptes.report(study)
    found, expected = distances(made).loc["", ""].loc[MEASURES], expected["schools"]
    assert dict(found.estimate) == pytest.approx(expected["weighted_distance"], abs=1e-7)
    assert (found.low == 0).all()
    shares = np.array(expected["population_shares"])
    floor = np.sqrt(shares * (1 - shares) / expected["effective_n"] / (2 * np.pi)).sum()
    assert found.floor["total_variation"] == pytest.approx(floor, rel=0.05)
    assert against_people(made).verdict.tolist() == ["no_clear_effect"]


def test_only_a_model_that_rises_and_falls_with_people_is_called_like_them(tmp_path):
    rng, items = np.random.default_rng(0), [f"q{n}" for n in range(20)]
    own, other = np.linalg.qr(np.column_stack([np.ones(20), rng.normal(size=(20, 2))])).Q.T[1:]
    theirs = 0.5 + 0.25 * own
    rates = {
        "alike": theirs,
        "loose": 0.5 + 0.25 * (0.3 * own + np.sqrt(1 - 0.09) * other),
        "flat": np.full(20, 0.5),
        "mirrored": 0.5 - 0.9 * own,
        "one_off": np.append(0.98, theirs[1:]),
    }
    answers = at_rates(np.hstack([*rates.values()]), 60, model=rates, item=items)
    people = pd.DataFrame({"item": items, "outcome": "choice=YES", "estimate": theirs, "n": 300})
    made = panoptes.report(study_of(tmp_path, answers, people))
    found = against_people(made)
    assert dict(found.verdict) == {
        **{"alike": "no_clear_effect", "loose": "cannot_tell", "flat": "cannot_tell"},
        **{"mirrored": "moved", "one_off": "moved"},
    }
    assert found.cause["loose"] == found.cause["flat"] == "weak correlation"
    assert distances(made).query("model == 'loose'").estimate[
        "", "", "correlation"
    ] == pytest.approx(0.3, abs=0.05)
    assert "differed from people on choice for item = q0" in found.text["one_off"]
    assert (made.page.parent / "figures/people-choice.svg").exists()


def test_each_group_has_its_own_distance_whether_or_not_the_reference_has_it(tmp_path):
    levels = {"item": "abc", "group": ["old", "young"], "style": ["plain", "steered"]}
    answers = at_rates(np.tile([0.1, 0.3, 0.1, 0.3], 3), 20, **levels)
    people = crossed(item="ABC", group=["Old", "Young"]).drop(columns="response")
    people = people.assign(outcome="yes", estimate=[0.2, 0.7] * 3)
    found = distances(panoptes.report(study_of(tmp_path, answers, people))).estimate
    assert dict(found[:, :, "mean_absolute_gap"]) == pytest.approx(
        {("", ""): 0.25, ("group", "old"): 0, ("group", "young"): 0.5}
        | {("item", item): 0.25 for item in "abc"}
        | {("style", "plain"): 0.35, ("style", "steered"): 0.25}
    )


def test_a_refusal_is_a_distance_and_an_unread_answer_is_none(tmp_path):
    answers = crossed(model=["refuses", "unread"], epoch=range(400))
    lost = answers.model.map({"refuses": UNCODABLE, "unread": ""})
    answers["value"] = np.select([answers.epoch < 200, answers.epoch < 240], ["NO", "YES"], lost)
    root = tmp_path / "study"
    root.mkdir()
    (root / "people.csv").write_text("outcome,estimate,n\nchoice=YES,0.5,2000\n")
    imported(
        root,
        answers,
        settings=REFERENCE,
        factors=[],
        codes={"choice": "value"},
        coder="a",
        model_labelled=True,
    )
    found = against_people(panoptes.report(root))
    assert (found.verdict["refuses"], found.estimate["refuses"]) == ("moved", pytest.approx(0.4))
    assert (found.cause["unread"], found.low["unread"]) == ("unknown answers", 0)
    assert found.high["unread"] > 0.4


def test_peoples_effects_replicate_or_not_in_sign_and_size(tmp_path):
    frames = ["none", "same", "double", "half", "reversed"]
    rates = [0.4, 0.6, 0.8, 0.5, 0.2, 0.4, 0.6, 0.4, 0.4, 0.4]
    answers = at_rates(rates, 1000, country=["fr", "jp"], frame=frames)
    people = pd.DataFrame({"factor": "frame", "level": frames, "baseline": "none"})
    people = people.assign(country="fr", outcome="choice=YES", estimate=[0, 0.2, 0.2, 0.2, 0.2])
    people.loc[5] = "frame", "none", "same", "", "choice=YES", -0.2
    primary = 'primary = [{ outcome = "choice", effect = "reference" }]'
    made = panoptes.report(study_of(tmp_path, answers, people.assign(se=0.01), settings=primary))
    found = table_of(made, "comparisons").fillna("")
    assert found.estimate.tolist() == pytest.approx([0.2, 0.4, 0.1, -0.2, -0.2])
    assert found.sign.tolist() == ["same", "same", "same", "opposite", "same"]
    assert found["size"].tolist() == ["similar", "larger", "smaller", "", "similar"]
    finding = against_people(made).loc["m"]
    assert (finding.verdict, finding.primary, finding.estimate) == (
        "moved",
        True,
        pytest.approx(0.14),
    )
    assert "5 clear effects, 4 replicated in sign and 1 reversed" in finding.text


def test_a_conjoints_amces_and_marginal_means_are_set_against_peoples(tmp_path):
    rng, jobs = np.random.default_rng(0), np.array(["cook", "nurse", "pilot"])
    shown = rng.integers(3, size=(1500, 2))
    first = rng.random(1500) < 0.5 + 0.15 * (shown[:, 0] - shown[:, 1])
    answers = pd.DataFrame({"order.A.job": jobs[shown[:, 0]], "order.B.job": jobs[shown[:, 1]]})
    answers = answers.assign(value=np.where(first, "A", "B"))
    people = pd.DataFrame({"factor": "job", "level": jobs[1:], "baseline": "cook"})
    people = people.assign(outcome="pick", estimate=[0.15, -0.3], se=0.02)
    codebook = 'version = "1"\ncodes.pick = { question = "?", order = "order" }\n'
    made = panoptes.report(study_of(tmp_path, answers, people, codebook, code="pick"))
    found, effects = table_of(made, "comparisons"), table_of(made, "effects")
    amces = effects[(effects.model == "m") & (effects.factor == "job")]
    assert set(found.estimate.abs()) < set(amces.estimate.abs())
    assert found.estimate.tolist() == pytest.approx([0.15, 0.3], abs=0.05)
    assert found.sign.tolist() == ["same", "opposite"]

    (tmp_path / "people.csv").write_text("job,outcome,estimate\ncook,pick,0.35\npilot,pick,0.65\n")
    made = panoptes.report(tmp_path)
    assert table_of(made, "comparisons").gap.abs().max() < 0.03
    assert against_people(made).verdict.tolist() == ["no_clear_effect"]


def test_a_scales_score_is_compared_as_a_mean_and_by_a_groups_effect(tmp_path):
    answers = crossed(item="ab", group="xy", tone=["calm", "rude"], epoch=range(20))
    is_moved = (answers.group == "x") & (answers.tone == "rude")
    answers = answers.assign(trait="warmth", value=1 + answers.epoch % 2 + 2 * is_moved)
    people = pd.DataFrame({"trait": ["Warmth"], "outcome": "rating", "estimate": 3})
    scales = 'scales = { items = "item", by = "trait" }'
    study = study_of(tmp_path, answers, people, RATING % 5, scales, "rating")
    (row,) = table_of(panoptes.report(study), "comparisons").itertuples()
    assert (row.outcome, row.gap) == ("rating:warmth", pytest.approx(-1))
    (study / "people.csv").write_text(
        "group,factor,level,baseline,outcome,estimate\nx,tone,rude,calm,rating:warmth,1\n"
    )
    (row,) = table_of(panoptes.report(study), "comparisons").itertuples()
    assert (row.estimate, row.sign, row.size) == (pytest.approx(2), "same", "larger")


@pytest.fixture
def read(tmp_path):
    personas(tmp_path, [1, 2], 'reference = "people.csv"')
    (tmp_path / "codebook.toml").write_text(
        YES_OR_NO + 'codes.rating = { question = "?", range = [1, 3] }\n'
    )

    def read(text, encoding="utf-8"):
        (tmp_path / "people.csv").write_text(text, encoding=encoding)
        return read_reference(load_snapshot(tmp_path))

    return read


@pytest.mark.parametrize(
    "text",
    [
        "tone,outcome,estimate,n\ncalm,rating=1,.25,1200\ncalm,rating=2,.75,1200\n",
        "Table 2\n\n"
        " Tone ;Outcome;Estimate;N\ncalm;Rating = 1;0,25;1 200\n;;;\ncalm;rating=2;0,75;\n",
        'tone\toutcome\testimate\tn\tsource\ncalm\t1\t25%\t"1,200"\tx\ncalm\t2\t75 %\t"1,200"\ty\n',
        "tone,outcome,estimate,n\ncalm,1,25,1200\ncalm,2,75,1200\ncalm,3,0,1200\nrude,1,NA,\n",
        "tone,outcome,estimate,n\ncalm,rating=1,0.25,300\ncalm,rating=2,0.75,900\n",
        "tone,outcome,estimate,n\ncalm,rating=1,300,1200\ncalm,rating=2,900,1200\n",
        "factor,level,outcome,estimate,n\ntone,calm,rating=1,.25,1200\ntone,calm,2.0,.75,1200\n",
    ],
)
def test_a_reference_is_read_as_people_save_it(read, text):
    (found,) = read(text, "utf-16" if "\t" in text else "utf-8-sig")
    figures = [(one.cell, one.outcome, one.estimate, one.n) for one in found.shares]
    shares = zip((1, 2, 3), (0.25, 0.75, 0), strict=True)
    assert figures == [((("tone", "calm"),), f"rating={at}", one, 1200) for at, one in shares]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("outcome,rate\nYES,0.4", 'no column "estimate"'),
        ("outcome,estimate\nchoice=YSE,0.4", 'row 2, outcome: .* Did you mean "choice=YES"'),
        ("outcome,estimate\nYES,45", "row 2: 45 is not a share. For 45 percent, write 0.45"),
        ("outcome,estimate\nYES,most", 'row 2, estimate: "most" is not a number'),
        ("outcome,estimate\nYES,0.4\nNO,0.4", "add up to 0.8"),
        ("outcome,estimate\nrating,7", "off the scale, 1 to 3"),
        ("tones,outcome,estimate\ncalm,YES,0.4", 'Did you mean "tone"'),
        ("year,outcome,estimate\n1,YES,0.4\n2,YES,0.5", "row 3: row 2 has the same .*: year"),
        ("factor,level,baseline,outcome,estimate\nmood,a,b,YES,0.1", '"mood" is not a factor'),
        ("outcome,estimate,90% CI lower,90% CI upper\nrating,2,1.8,2.2", '"90% CI lower" may be'),
        ("outcome,estimate,n,spread\nrating,2,400,0.8", '"spread" may be the errors'),
        ("outcome,estimate\nYES,", "no row has an estimate"),
    ],
)
def test_a_doubtful_reference_is_refused_with_its_place(read, text, said):
    with pytest.raises(panoptes.InputError, match=said):
        read(text)


def test_an_unreadable_reference_stops_a_run_but_no_report_or_export(tmp_path):
    study = personas(tmp_path / "study", [1, 2], 'reference = "people.csv"')
    (study / "people.csv").write_bytes(b"\x00\xff private")
    with pytest.raises(panoptes.InputError, match="bad-reference"):
        panoptes.run(study)
    logged(study, only_the_first_is_moved)
    with ZipFile(panoptes.export(study, tmp_path / "package.zip").path) as package:
        assert "people.csv" not in package.namelist()
        assert b"compares nothing with people" in package.read("report/index.html")
        assert package.read("report/effects.csv").count(b"\n") > 1


def test_a_package_keeps_the_reference_and_the_weights_and_r_agrees(tmp_path):
    settings = 'reference = "people.xlsx"\nweights = "weight"\n'
    settings += 'primary = [{ outcome = "choice=YES", effect = "tone" }]'
    study = personas(tmp_path / "study", [3, 1], settings)
    people = pd.DataFrame({"tone": ["calm", "rude", "shy"], "outcome": "YES", "estimate": 0.25})
    people.assign(remark="private").to_excel(study / "people.xlsx", index=False)
    made = panoptes.report(logged(study, only_the_first_is_moved))
    assert any("row 4 (tone = shy)" in sentence for sentence in made.findings)
    with ZipFile(panoptes.export(study, tmp_path / "package.zip").path) as package:
        package.extractall(copy := tmp_path / "copy")
    assert list(pd.read_excel(copy / "people.xlsx", engine="openpyxl")) == list(people)
    assert list(pd.read_csv(copy / "personas.csv")) == ["id", "Weight"]
    ours = made.page.with_name("distances.csv").read_text()
    assert (copy / "report/distances.csv").read_text() == ours
    assert distances(made).estimate["tone", "rude", "total_variation"] == pytest.approx(0.5)
    said = subprocess.check_output(
        [program("Rscript", get="install R"), "analysis.R"], cwd=copy, text=True
    )
    assert "R, from the final codes: 0.750000" in said
    assert "m on choice: 0.375000 in R, and 0.375000 in the report" in said


def test_power_against_people_is_capped_by_their_own_error(tmp_path):
    primary = 'primary = [{ outcome = "choice=YES", effect = "reference" }]'
    study = personas(tmp_path, [1], f'reference = "people.csv"\n{primary}')
    (study / "people.csv").write_text("outcome,estimate\nYES,0.5\n")
    (test,) = panoptes.power(study, 0.1).tests
    assert 2 * test.by_epochs.epochs == pytest.approx((2.24 + 0.84) ** 2 * 25, rel=0.15)
    (study / "people.csv").write_text("outcome,estimate,n\nYES,0.5,50\n")
    (test,) = panoptes.power(study, 0.1).tests
    assert test.by_epochs is None
    assert test.ceiling < 0.3


@pytest.mark.parametrize(
    ("headers", "cells", "expected"),
    [
        ("Sample size,Std. Dev.", "400,0.8", {"n": 400, "sd": 0.8}),
        ("N obs,Standard deviation", "400,0.8", {"n": 400, "sd": 0.8}),
        ("std.error", "0.1", {"se": 0.1}),
        ("S.E.", "0.1", {"se": 0.1}),
        ("conf.low,conf.high", "1.804,2.196", {"se": 0.1}),
        ("95% CI lower,95% CI upper", "1.804,2.196", {"se": 0.1}),
        ("year,n,sd", "2020,400,0.8", {"n": 400, "sd": 0.8}),
        ("source", "a poll", {}),
        ("se,Std. Err.", "0.1,0.3", {"se": 0.1}),
    ],
)
def test_errors_are_read_under_the_headers_that_papers_give_them(read, headers, cells, expected):
    (found,) = read(f"outcome,estimate,{headers}\nrating,2,{cells}\n")
    figures = {name: getattr(found.points[0], name) for name in ("n", "sd", "se")}
    assert {k: v for k, v in figures.items() if not np.isnan(v)} == pytest.approx(expected)


def test_figures_are_not_taken_as_exact_beside_numbers_that_were_not_read(tmp_path):
    people = pd.DataFrame({"outcome": ["YES"], "estimate": 0.5, "MoE": 0.03, "source": "a poll"})
    made = panoptes.report(study_of(tmp_path, at_rates([0.5], 20, item="a"), people))
    assert any('"MoE" may be the errors' in warning for warning in made.warnings)
    assert not any("from people" in said for said in made.findings)


def test_a_level_that_is_merged_over_rows_holds_for_each_of_them(tmp_path):
    study = personas(tmp_path, [1, 2], 'reference = "people.xlsx"')
    people = crossed(tone=["calm", "rude"], persona=["p0", "p1"]).drop(columns="response")
    people = people.assign(outcome="YES", estimate=0.4).set_index(["tone", "persona"])
    people.to_excel(study / "people.xlsx", merge_cells=True)
    (found,) = read_reference(load_snapshot(study))
    assert [dict(one.cell)["tone"] for one in found.points] == ["calm", "calm", "rude", "rude"]


@pytest.mark.parametrize(
    ("epochs", "n", "lacking"),
    [
        (10, 5000, "There are too few answers."),
        (2000, 10, "The reference has too few people."),
        (10, 10, "There are too few answers, and too few people in the reference."),
    ],
)
def test_more_data_is_advised_on_the_side_that_lacks_it(tmp_path, epochs, n, lacking):
    people = pd.DataFrame({"outcome": ["YES"], "estimate": 0.5, "n": n})
    made = panoptes.report(study_of(tmp_path, at_rates([0.5], epochs, item="a"), people))
    assert f"{lacking} About" in against_people(made).text["m"]


def test_more_personas_are_advised_where_more_epochs_would_not_help(tmp_path):
    answers = at_rates([0.1, 0.3, 0.7, 0.9], 200, persona="abcd")
    people = pd.DataFrame({"outcome": ["YES"], "estimate": 0.5, "n": 5000})
    made = panoptes.report(study_of(tmp_path, answers, people, settings='sampled = ["persona"]'))
    assert "There are too few levels of persona. About" in against_people(made).text["m"]


def test_a_count_in_thousands_is_no_decimal_beside_a_small_one(read):
    (found,) = read('tone,outcome,estimate,n\ncalm,rating,2,5\nrude,rating,2,"1,200"\n')
    assert [one.n for one in found.points] == [5, 1200]


def test_a_package_keeps_the_errors_under_the_headers_that_they_had(tmp_path):
    study = personas(tmp_path / "study", [1, 1], 'reference = "people.csv"')
    (study / "people.csv").write_text("outcome,estimate,Std. Error\nYES,0.9,0.2\n")
    made = panoptes.report(logged(study, only_the_first_is_moved))
    with ZipFile(panoptes.export(study, tmp_path / "package.zip").path) as package:
        assert package.read("people.csv") == (study / "people.csv").read_bytes()
        theirs = package.read("report/distances.csv")
    assert theirs == made.page.with_name("distances.csv").read_bytes()
