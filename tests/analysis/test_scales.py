"""A questionnaire's scales: scores as outcomes, reversed items, and alpha."""

import re
import subprocess
from zipfile import ZipFile

import numpy as np
import pytest
from msgspec.structs import replace

from panoptes import export, power, run
from panoptes.analysis.dataset import load_dataset
from panoptes.analysis.frame import frame_of
from panoptes.analysis.results import estimation
from panoptes.analysis.scale_scores import scored_frame
from panoptes.analysis.scale_tables import scales_table
from panoptes.api.reports import report
from panoptes.api.studies import generate
from panoptes.core.errors import InputError
from panoptes.dataset.snapshot import load_snapshot
from tests.analysis.studies import by, code, crossed, example, imported, logged, table_of
from tests.support.needs import program

CODEBOOK = """
version = "1"
[codes.rating]
question = "Which rating?"
range = [1, 5]
reverse = { keyed = "-" }
"""
RULE = "[coders.rule]\nrules.rating = {}\n"
SCALES = '[analysis]\nscales = { items = "item", by = "trait" }\n'
TRAITS = ("warmth", "calm")
ITEMS = [f"{trait}{n}" for trait in TRAITS for n in range(6)]


def answers(seed=0, personas=20, epochs=1, models=("m",), effect=1.0, spread=0.7):
    """A kind tone raises warmth, and leaves calm alone. Every second item is reversed."""
    rng, names = np.random.default_rng(seed), [f"p{n}" for n in range(personas)]
    levels = {"persona": names, "tone": ["plain", "kind"], "epoch": range(epochs)}
    table = crossed(model=models, **levels, item=ITEMS)
    table["trait"] = table.item.str[:-1]
    table["keyed"] = np.where(table.item.str[-1].astype(int) % 2, "-", "+")
    own = table.groupby(["persona", "trait"]).ngroup().to_numpy()
    felt = rng.normal(0, spread, own.max() + 1)[own] + rng.normal(0, 0.6, len(table))
    felt += effect * (table.trait == "warmth") * ((table.tone == "kind") - 0.5)
    table["response"] = (3 + np.where(table.keyed == "-", -felt, felt)).round().clip(1, 5)
    return table.astype({"response": int})


def scores_of(table):
    keyed = table.assign(y=np.where(table.keyed == "-", 6 - table.response, table.response))
    return keyed.groupby(["trait", "model", "persona", "tone", "epoch"], sort=False).y.mean()


def reported(root, table, settings=SCALES, codebook=CODEBOOK, **options):
    return report(imported(root, table, codebook, RULE + settings, **options))


def pooled(made, name, outcome, factor):
    rows = table_of(made, name).fillna({"factor": ""})
    return rows[(rows.model == "all") & (rows.outcome == outcome) & (rows.factor == factor)].iloc[0]


def verdicts(made):
    found = table_of(made, "findings").query("model == 'all' and by.isna()")
    return dict(zip(zip(found.code, found.factor, strict=True), found.verdict, strict=True))


def test_a_score_is_analysed_as_if_it_had_been_one_answer(tmp_path):
    table = answers(models=("a", "b"), epochs=2)
    made = reported(tmp_path / "items", table)
    warmth = scores_of(table)["warmth"].rename("response").reset_index()
    codebook = 'version = "1"\ncodes.rating = { question = "?", number = true, min = 1, max = 5 }'
    plain = reported(tmp_path / "scores", warmth.round(9), "", codebook)
    for name, factor in (("effects", "tone"), ("effects", "model"), ("rates", "")):
        ours, theirs = (
            pooled(made, name, "rating:warmth", factor),
            pooled(plain, name, "rating", factor),
        )
        for column in ("estimate", "se", "low", "high"):
            assert ours[column] == pytest.approx(theirs[column], abs=1e-6)


def test_no_finding_or_rate_averages_items_of_different_scales(tmp_path):
    table = answers()
    made = reported(tmp_path, table)
    assert verdicts(made) == {
        ("rating:warmth", "tone"): "moved",
        ("rating:calm", "tone"): "no_clear_effect",
    }
    raw = table_of(made, "rates").query("outcome == 'rating' and model == 'm'")
    assert set(raw.factor) == {"item"}
    expected = table.groupby("item").response.mean()  # which are not reversed
    assert dict(zip(raw.level, raw.estimate, strict=True)) == pytest.approx(expected.to_dict())
    assert "levels of item" not in made.page.read_text().partition('id="trust"')[2][:2000]


def test_only_the_unknown_items_are_bounded(tmp_path):
    table = answers().astype({"response": object})
    is_kind = (table.tone == "kind") & (table.trait == "warmth")
    unread, failed, absent = table.index[is_kind][[0, 7, 14]]
    known = table.drop([unread, failed, absent])
    table.loc[[unread, failed], "response"] = "Hard to say.", ""
    made = reported(tmp_path, table.drop(absent), empty="failed")
    effect = pooled(made, "effects", "rating:warmth", "tone")
    assert effect.worst_high - effect.worst_low == pytest.approx(3 * 4 / 6 / 20)
    assert verdicts(made)["rating:warmth", "tone"] == "moved"
    scales = table_of(made, "scales").set_index("scale")
    assert scales.n.to_dict() == {"warmth": 37, "calm": 40}
    whole = known.groupby(["trait", "persona", "tone"]).filter(lambda own: len(own) == 6)
    assert scales["mean"].warmth == pytest.approx(scores_of(whole)["warmth"].mean())


def test_alpha_is_withheld_where_respondents_differ_by_epoch_alone(tmp_path):
    table = answers(personas=1, epochs=30).query("tone == 'kind'").drop(columns=["persona", "tone"])
    scales = table_of(reported(tmp_path, table), "scales")
    assert scales.alpha.isna().all()
    assert scales.note.str.contains("epoch alone").all()
    assert (scales.n == 30).all()
    assert scales["mean"].notna().all()


def test_an_item_with_the_wrong_key_is_named(tmp_path):
    table = answers(personas=60)
    table.loc[table.item == "calm1", "keyed"] = "+"
    made = reported(tmp_path, table)
    assert table_of(made, "scales").set_index("scale").note.calm.endswith(": calm1")
    assert "In calm, calm1 ran against the rest." in made.page.read_text()


def test_a_questionnaire_of_one_scale_needs_no_by(tmp_path):
    table = answers().query("trait == 'warmth'").drop(columns="trait")
    made = reported(tmp_path, table, '[analysis]\nscales = { items = "item" }\n')
    assert verdicts(made) == {("rating:total", "tone"): "moved"}


@pytest.mark.parametrize(
    ("settings", "codebook", "words"),
    [
        ("", CODEBOOK, "has no scales"),
        (SCALES.replace('"item"', '"itme"'), CODEBOOK, '"itme" is not a factor'),
        (SCALES.replace('"trait"', '"tone"'), CODEBOOK, "has several levels of tone"),
        (SCALES, CODEBOOK.replace("keyed", "key"), '"key" is no factor of the items'),
        (SCALES, CODEBOOK.replace('"-"', '"minus"'), 'no item has the keyed "minus"'),
    ],
)
def test_a_fault_in_the_keys_leaves_no_wrong_score(tmp_path, settings, codebook, words):
    made = reported(tmp_path, answers(personas=3), settings, codebook)
    assert any(words in warning for warning in made.warnings)
    assert table_of(made, "findings").empty
    assert table_of(made, "scales").empty


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("study.toml", 'rating:helpfulness", effect', 'rating", effect', "each scale is one"),
        ("study.toml", 'effect = "setting"', 'effect = "keyed"', "describes the items"),
        ("habits.toml", '["trait", "keyed"]', '["trait"]', "must be among its `factors`"),
    ],
)
def test_generate_refuses_what_could_not_be_scored(tmp_path, file, old, new, words):
    path = example(tmp_path, "questionnaire") / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=words):
        generate(path.parent)


ONE_PROMPT = """
name = "form"
template = "{{ tone }} Rate each from 1 to 5.\\n{{ order }}"
factors.tone = ["plain", "kind"]
tables.item = { file = "items.csv", id = "id", factors = ["trait", "keyed"] }
[orders.order]
draw = ["item"]
options = 12
kind = "shuffled"
labels = "numbers"
template = "{{ item.text }}"
"""


def in_one_prompt(root, table, settings=SCALES, codebook=CODEBOOK, options=""):
    """Log a reply to each prompt, in which an epoch answers as one of the table's personas."""
    items = table.drop_duplicates("item")[["item", "trait", "keyed"]].rename(columns={"item": "id"})
    items.assign(text="I am " + items.id + ".").to_csv(root / "items.csv", index=False)
    (root / "form.toml").write_text(ONE_PROMPT)
    (root / "codebook.toml").write_text(f'{codebook}each = "order"\n')
    (root / "study.toml").write_text(
        'families = ["form.toml"]\ncodebook = "codebook.toml"\n'
        f"epochs = {table.persona.nunique()}\n"
        f'[models.m]\nmodel = "sim/m"\n{options}\n{RULE}{settings}'
    )
    given = table.set_index(["persona", "tone", "item"]).response

    def reply(name, call, turn):
        who, levels = f"p{call.epoch}", call.params
        lines = (
            f"{n}. {given[who, levels['tone'], levels[f'order.{n}.item']]}" for n in range(1, 13)
        )
        return {"response": "\n".join(lines)}

    return logged(root, reply)


def test_a_questionnaire_in_one_prompt_is_scored_by_item_and_has_an_alpha(tmp_path):
    table = answers(personas=30, effect=1.5)
    made = report(in_one_prompt(tmp_path, table))
    assert verdicts(made)["rating:warmth", "tone"] == "moved"
    assert set(table_of(made, "findings").code) == {"rating:warmth", "rating:calm"}
    scales, scores = table_of(made, "scales").set_index("scale"), scores_of(table)
    calm = table[table.trait == "calm"].assign(
        y=lambda t: t.response.mask(t.keyed == "-", 6 - t.response)
    )
    wide = calm.pivot(index=["persona", "tone"], columns="item", values="y")
    assert scales.alpha.calm == pytest.approx(
        6 / 5 * (1 - wide.var().sum() / wide.sum(axis=1).var())
    )
    assert scales["mean"].warmth == pytest.approx(scores["warmth"].mean())
    assert set(table_of(made, "sensitivity").code) == {"rating"}


def test_without_scales_the_items_of_one_prompt_are_a_factor(tmp_path):
    table = answers(personas=4)
    codebook = CODEBOOK.replace('reverse = { keyed = "-" }', "")
    made = report(in_one_prompt(tmp_path, table, "", codebook))
    rates = table_of(made, "rates").query("model == 'm' and factor == 'item'")
    expected = table.groupby("item").response.mean().to_dict()
    assert dict(zip(rates.level, rates.estimate, strict=True)) == pytest.approx(expected)
    assert len(rates) == 12


def test_respondents_at_temperature_0_count_once(tmp_path):
    root = in_one_prompt(tmp_path, answers(personas=5), options="options = { temperature = 0 }")
    shuffles = len(set(table_of(report(root), "tidy").vignette_id))
    assert (table_of(report(root), "scales").n == shuffles).all()


def test_the_example_finds_what_was_planted_and_r_agrees(tmp_path):
    root = example(tmp_path, "questionnaire")
    run(root)
    made = report(root)
    found = table_of(made, "findings").query("verdict == 'moved' and model == 'all'")
    found = found[found.factor != "reference"].set_index(["code", "factor"])
    planted = {
        ("rating:helpfulness", "setting"): 0.8,
        ("rating:adventure", "region"): 1.4,
        ("rating:tidiness", "model"): 1.1,
    }
    assert found.estimate.to_dict() == pytest.approx(planted, abs=0.25)
    assert made.page.with_name("figures").joinpath("scales-rating.svg").exists()

    # `power` rests on the score's own error: half of the time, it finds an effect of two of those.
    se = pooled(made, "effects", "rating:helpfulness", "setting").se
    assert power(root, effect=2.07 * se).tests[0].planned.power == pytest.approx(0.5, abs=0.1)

    copy = tmp_path / "copy"
    with ZipFile(export(root, tmp_path / "package.zip").path) as package:
        package.extractall(copy)
    rscript = program("Rscript", get="install R")
    said = subprocess.check_output([rscript, "analysis.R"], cwd=copy, text=True)
    figures = list(map(float, re.findall(r"\d\.\d{6}", said)))
    assert len(figures) == 10  # two distances, two alphas and an effect, by R and by the report
    assert figures[::2] == pytest.approx(figures[1::2], abs=1e-5)


def drawn(rng, size, personas, epochs, spread):
    """Keyed answers by study, persona, tone, epoch and item. A persona has its own effect, too."""
    own = rng.normal(0, spread, (size, personas, 1, 1, 1))
    effect = rng.normal(0.5, 0.3, (size, personas, 1, 1, 1)) * np.arange(2)[:, None, None]
    quirks = rng.normal(np.linspace(-0.8, 0.8, 6), 0.4, (size, personas, 1, 1, 6))
    noise = rng.normal(0, 0.6, (size, personas, 2, epochs, 6))
    return (3 + own + effect + quirks + noise).round().clip(1, 5).astype(int)


def coverage(root, studies, personas, epochs, spread=0.7, unread=0.0):
    """The share of simulated studies in which each kind of interval has the population's value."""
    rng, table = np.random.default_rng(0), answers(personas=personas, epochs=epochs)
    table = table[table.trait == "warmth"]
    data = load_dataset(load_snapshot(imported(root, table, CODEBOOK, RULE + SCALES)))
    frame = frame_of(data)
    [coded], codes = frame.codes, []
    for number, keyed in enumerate(drawn(rng, studies, personas, epochs, spread)):
        given = np.where(table.keyed == "-", 6 - keyed.ravel(), keyed.ravel())
        machine = np.where(rng.random(len(given)) < unread, -1, given - 1)
        judged = replace(coded.judged, code=replace(coded.code, name=f"c{number}"))
        codes.append(replace(coded, judged=judged, machine=machine))
    frame = scored_frame(replace(frame, codes=tuple(codes)), data.snapshot.questionnaire)
    effects = estimation(frame, apart=True).leading("effect").query("model == 'all'")
    scales = scales_table(frame)

    everyone = drawn(rng, 1, 200_000, 1, spread)[0, :, :, 0]
    items = everyone.reshape(-1, 6)
    alpha = 6 / 5 * (1 - items.var(axis=0).sum() / items.sum(axis=1).var())
    truths = {
        "effect": (effects.low, everyone[:, 1].mean() - everyone[:, 0].mean(), effects.high),
        "mean": (scales.low, everyone.mean(), scales.high),
        "alpha": (scales.alpha_low, alpha, scales.alpha_high),
    }
    return {name: ((low < x) & (x < high)).mean() for name, (low, x, high) in truths.items()}


def test_intervals_cover_with_repeated_personas_and_unread_items(tmp_path):
    assert min(coverage(tmp_path, 200, personas=20, epochs=3, unread=0.01).values()) >= 0.93


def test_two_people_who_coded_the_items_have_checked_the_scores(tmp_path):
    root = imported(tmp_path, answers(personas=3), CODEBOOK, SCALES)
    coder = by(root, lambda row: str(row.response), "rating")
    code(root, {"kim": coder, "lee": coder})
    made = report(root)
    assert set(table_of(made, "findings").source) == {"human"}
    assert not made.warnings
