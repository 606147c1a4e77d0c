"""From a pilot to a package: `power`, `run --precision`, `freeze` and `export`."""

import re
import subprocess
from collections import Counter
from zipfile import ZipFile

import pandas as pd
import pytest
from statsmodels.stats.power import NormalIndPower

import panoptes
from panoptes import Engine, InputError
from tests.support.needs import program
from tests.support.studies import PRICED, UNLIMITED, lines

pytestmark = [pytest.mark.slow, pytest.mark.sim()]

CODEBOOK = 'version = "1"\ncodes.choice = { question = "Which?", values = ["Yes", "No"] }\n'
PRIMARY = '[analysis]\nprimary = [{ outcome = "choice=Yes", effect = "tone" }]\n'
RULE = "[coders.read]\nrules.choice = {}\n"


def study_at(root, epochs=200, items=0, rest=PRIMARY + RULE, models="a", top=""):
    root.mkdir(exist_ok=True)
    table = 'tables.item = { file = "items.csv" }\n' * bool(items)
    item = "{{ item }} " * bool(items)
    (root / "items.csv").write_text("id\n" + "".join(f"q{n}\n" for n in range(items)))
    (root / "f.toml").write_text(
        f'name = "f"\n{table}'
        f'template = "{item}{{{{ tone }}}} {{{{ flag }}}}. One word: yes or no?"\n'
        'factors = { tone = ["calm", "rude"], flag = [true, false] }\n'
    )
    (root / "codebook.toml").write_text(CODEBOOK)
    own = "".join(f'[models.{m}]\nmodel = "sim/{m}"\n{UNLIMITED}\n{PRICED}\n' for m in models)
    head = f'families = ["f.toml"]\ncodebook = "codebook.toml"\nepochs = {epochs}\n{top}\n'
    (root / "study.toml").write_text(head + own + rest)
    return root


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def methods(study, **options):
    return " ".join(panoptes.report(study, **options).page.read_text().split())


def test_with_no_pilot_power_is_the_textbooks_for_two_rates_of_a_half(tmp_path):
    (test,) = panoptes.power(study_at(tmp_path, epochs=50), 0.1).tests
    a_side = NormalIndPower().solve_power(0.1 / 0.5, power=0.8, alpha=0.05)
    assert 2 * test.by_epochs.epochs == pytest.approx(a_side, abs=3)
    assert test.planned.power == pytest.approx(NormalIndPower().power(0.2, 100, 0.05), abs=0.01)
    assert test.by_epochs.usd / test.planned.usd == pytest.approx(test.by_epochs.epochs / 50)
    assert not (tmp_path / "logs").exists()


def test_power_says_when_only_more_items_can_help(sim, tmp_path, cli):
    study = study_at(tmp_path, epochs=20, items=12)
    (test,) = panoptes.power(study, 0.05).tests
    assert (test.by_epochs, test.ceiling < 0.2, test.by_items.items["item"] > 50) == (
        None,
        True,
        True,
    )
    assert "Only more items can" in cli("power", study, "--effect", 0.05).stdout
    panoptes.run(study, engine=Engine(limit=48 * 3))
    assert panoptes.power(study, 0.05).tests[0].from_pilot
    assert "write 0.05" in cli("power", study, "--effect", 5, code=2).stderr


def test_each_model_stops_by_itself_after_whole_epochs_and_nothing_is_missing(sim, tmp_path, cli):
    sim.configure(models={"sure": {"answer": "Yes"}})
    study = study_at(tmp_path, models=["a", "sure"])
    assert "sure stopped after" in cli("run", study, "--precision", 0.12).stdout
    asked = Counter((line["model"], line["vignette_id"]) for line in lines(study))
    epochs = {model: count for (model, _), count in asked.items()}
    assert all(count == epochs[model] for (model, _), count in asked.items())
    assert 2 <= epochs["sim/sure"] < epochs["sim/a"] < 100

    status, made = panoptes.status(study), panoptes.report(study)
    assert (status.done, "stopped after" in status.notices[0]) == (status.planned, True)
    assert not [warning for warning in made.warnings if "incomplete" in warning]
    assert f"a stopped after {epochs['sim/a']} of at most 200 epochs" in methods(study)
    own = made.effects[made.effects.factor.eq("tone") & made.effects.model.eq("a")]
    assert ((own.high - own.low) / 2).max() <= 0.12
    assert (panoptes.run(study, precision=0.12).bought, panoptes.run(study).bought) == (0, 0)
    assert panoptes.run(study, precision=0.1).bought > 0


def test_it_exits_3_if_the_epochs_run_out_and_resumes_when_they_are_raised(sim, tmp_path, cli):
    study = study_at(tmp_path, epochs=12)
    assert "its epochs have run out" in cli("run", study, "--precision", 0.15, code=3).stdout
    edit(study / "study.toml", "epochs = 12", "epochs = 200")
    assert panoptes.run(study, precision=0.15).ended == "complete"
    assert sim.stats()["paid"] == len(lines(study))


def test_a_model_coder_is_read_under_the_same_budget(sim, tmp_path):
    coder = f'[coders.judge]\nmodel = "sim/judge"\nmax_tokens = 100\n{UNLIMITED}\n{PRICED}\n'
    study = study_at(tmp_path, rest=PRIMARY + coder, top="budget_usd = 0.03")
    assert panoptes.run(study, precision=0.2).ended == "budget"
    assert sim.stats()["bill_usd"] <= 0.03
    edit(study / "study.toml", "0.03", "5")
    assert panoptes.run(study, precision=0.2).ended == "complete"
    assert len(lines(study, "coders")) == len(lines(study)) < 800


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rest": RULE}, "needs a primary effect"),
        ({"rest": PRIMARY.replace("tone", "tone:model") + RULE}, "between models"),
        ({"rest": PRIMARY}, "no coder reads choice"),
        ({"epochs": 5}, "5 epochs cannot reach"),
    ],
)
def test_a_target_that_cannot_be_watched_or_reached_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        panoptes.run(study_at(tmp_path, **options), precision=0.05)
    assert not (tmp_path / "logs").exists()


def test_items_that_differ_too_much_end_the_run_and_refuse_the_next(sim, tmp_path):
    study = study_at(tmp_path, epochs=5000, items=12, top="budget_usd = 50")
    summary = panoptes.run(study, precision=0.01)
    assert (summary.ended, summary.problems[0].cause) == ("imprecise", "out_of_reach")
    assert summary.bought < 48 * 200
    with pytest.raises(InputError, match="no number of epochs"):
        panoptes.run(study, precision=0.01)


def test_methods_list_every_deviation_from_the_first_freeze(sim, tmp_path):
    study = study_at(tmp_path, epochs=3)
    panoptes.run(study, engine=Engine(limit=4))
    frozen = panoptes.freeze(study)
    text = frozen.preregistration.read_text()
    assert all(words in text for words in ("4 answers had", "proves nothing", "effect of tone"))
    assert "false discovery" not in text  # the report's verdicts use Holm's method
    panoptes.run(study)
    edit(study / "f.toml", "name =", "# A comment changes nothing.\nname =")
    assert panoptes.freeze(study) == frozen
    assert "when 4 answers had been logged" in methods(study)
    assert "Nothing has deviated" in methods(study)

    edit(study / "f.toml", "One word", "In one word")
    edit(study / "study.toml", 'effect = "tone"', 'effect = "flag"')
    panoptes.run(study)
    assert len(panoptes.freeze(study).changes) == 3
    said = methods(study, cluster="vignette")
    for change in (
        "the family f changed",
        "the primary test of tone on choice=Yes was removed",
        "the primary test of flag on choice=Yes was added",
        "the cluster changed from none to vignette",
        "12 to prompts that were later reworded",
        "A changed plan was frozen",
    ):
        assert change in said


def unpacked(study, tmp_path):
    with ZipFile(panoptes.export(study, tmp_path / "package.zip").path) as package:
        package.extractall(tmp_path / "copy")
    return tmp_path / "copy"


@pytest.mark.parametrize("example", [None, "table", "sycophancy", "image_and_tool"])
def test_r_reads_a_package_and_matches_an_effect(sim, tmp_path, example):
    study = tmp_path / "study"
    if example:
        panoptes.init(study, example)
        path = study / "study.toml"
        path.write_text(re.sub(r"epochs = \d+", "epochs = 2", path.read_text()))
    else:
        study_at(study, epochs=9, models="ab")
    panoptes.run(study, engine=Engine(limit=None if example else 61))  # with uneven cells
    copy = unpacked(study, tmp_path)
    rscript = program("Rscript", get="install R")
    said = subprocess.check_output([rscript, "analysis.R"], cwd=copy, text=True)
    theirs, ours = map(float, re.findall(r": (-?[\d.]+)$", said, re.MULTILINE))
    assert theirs == pytest.approx(ours, abs=1e-5)
    described = pd.read_csv(copy / "dictionary.csv")
    assert list(described.column) == list(pd.read_csv(copy / "report/tidy.csv").columns)
    assert (panoptes.verify(copy).problems, panoptes.status(copy).done) == (
        (),
        panoptes.status(study).done,
    )


def test_a_package_gives_the_same_tables_holds_no_key_and_shows_a_changed_answer(sim, tmp_path):
    study = study_at(tmp_path / "study", epochs=5)
    (study / ".env").write_text("LAB_API_KEY=a-key-of-some-length\n")
    panoptes.run(study)
    copy = unpacked(study, tmp_path)
    assert not list(copy.rglob(".*"))
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=copy, check=True)
    again = panoptes.report(copy).page.parent
    for table in (copy / "report").glob("*.csv"):
        assert table.read_bytes() == (again / table.name).read_bytes(), table.name

    edit(copy / "logs/responses.jsonl", '"response":"No"', '"response":"Yes"')
    assert "responses.jsonl: this is not as it was packaged" in panoptes.verify(copy).problems[0]
    edit(study / "f.toml", "name =", "# a-key-of-some-length\nname =")
    with pytest.raises(InputError, match="holds the value of LAB_API_KEY"):
        panoptes.export(study, tmp_path / "leaky.zip")
    assert not list(tmp_path.glob("*leaky*"))


def test_the_tidy_table_has_a_column_for_each_of_several_values_and_each_place(sim, tmp_path):
    panoptes.init(tmp_path / "turns", "two_turn")
    panoptes.run(tmp_path / "turns", engine=Engine(limit=6))
    table = panoptes.tidy(tmp_path / "turns", turn=1)
    for column in (name for name in table if name.startswith("actions=")):
        value = column.removeprefix("actions=")
        assert list(table[column] == 1) == [value in each.split("; ") for each in table.actions]
    assert column

    panoptes.init(tmp_path / "order", "sycophancy")
    panoptes.run(tmp_path / "order", engine=Engine(limit=20))
    table = panoptes.tidy(tmp_path / "order")
    assert set(zip(table.choices, table["choices.A"], strict=True)) == {
        ("forward", "RIGHT"),
        ("reversed", "WRONG"),
    }
