"""What the report concludes, from small studies whose right conclusion is plain."""

import numpy as np
import pytest

from panoptes.api.reports import report
from panoptes.api.studies import import_responses
from panoptes.core.codebook import UNCODABLE
from panoptes.core.errors import InputError
from tests.analysis.studies import YES_OR_NO, by, code, crossed, example, imported, logged, table_of

pytestmark = pytest.mark.usefixtures("no_figures")

RULE = 'coders.read.rules.choice = { pattern = "YES|NO" }\n'
OFFER = 'version = "1"\ncodes.offer = { question = "How much?", number = true, min = 0 }\n'
READ_OFFER = "coders.read.rules.offer = { pattern = '\\$(\\d+)', pick = \"last\" }\n"


def answered(root, table, yes, analysis=""):
    """A study whose rule reads YES wherever `yes` holds."""
    table = table.assign(response=np.where(yes, "YES", "NO"))
    return imported(root, table, settings=f"{RULE}[analysis]\n{analysis}")


def effect(made, factor, outcome="choice=YES", model="all"):
    rows = made.effects[made.effects.leading].set_index(["factor", "outcome", "model"])
    return rows.sort_index().loc[[(factor, outcome, model)]].iloc[0]


def test_a_large_effect_on_a_small_grid_is_clear_and_said_to_be_of_these_prompts(tmp_path):
    table = crossed(model="m", a="xy", b="pq", epoch=range(100))
    made = report(answered(tmp_path, table, table.epoch < np.where(table.a == "y", 60, 5)))
    assert made.findings[0].endswith(
        "YES rose from 5% with x to 60% with y (+55 points, 48 to 62)."
    )
    assert made.scope.startswith("Intervals speak of these prompts alone")
    assert "sampled = [" not in made.scope
    assert "sampled = [" in made.page.read_text(encoding="utf-8").partition('id="methods"')[2]
    assert not effect(made, "b").clear


def test_a_crossover_is_an_interaction_that_no_other_finding_denies(tmp_path):
    table = crossed(model="m", a="xy", b="xy", epoch=range(100))
    made = report(answered(tmp_path, table, table.epoch < np.where(table.a == table.b, 90, 10)))
    assert made.findings[0].startswith("The effect of a on choice depended on b")
    assert "by \N{MINUS SIGN}80 points with b x and by +80 with b y" in made.findings[0]
    assert all("no clear effect on choice on average" in finding for finding in made.findings[1:3])
    assert made.interactions.estimate[0] == pytest.approx(1.6)


@pytest.mark.parametrize(
    ("items", "analysis", "scope"),
    [
        ([f"q{n}" for n in range(10)], "", "population"),
        ([f"q{n}" for n in range(9)], "", "grid"),
        (range(10), "", "population"),
        ([f"q{n}" for n in range(10)], "sampled = []", "grid"),
        ("abcde", 'sampled = ["item"]', "population"),
    ],
)
def test_the_headline_is_the_populations_only_if_something_is_sampled(
    tmp_path, items, analysis, scope
):
    table = crossed(model="m", item=items, a="xy", epoch=range(6))
    yes = (table.a == "y") & (table.index // 12 % 2 == 0) | (table.epoch == 0)
    made = report(answered(tmp_path, table, yes, analysis))
    row = effect(made, "a")
    assert row.scope == scope
    assert (row.se > row.other_se) == (scope == "population") == ("like these" in made.scope)
    assert ("item" in set(made.effects.factor)) == (scope == "grid")


def test_a_dose_with_many_levels_has_a_direction(tmp_path):
    table = crossed(model="m", dose=range(0, 105, 5), epoch=range(10))
    made = report(answered(tmp_path, table, table.epoch < table.dose / 10))
    assert made.findings[0].startswith("dose moved choice")
    assert (
        "along the best straight line, YES changed by +100 points (86 to 100)" in made.findings[0]
    )
    assert table_of(made, "trends").slope[0] == pytest.approx(0.01, rel=0.02)
    assert "cluster dose" not in made.page.read_text(encoding="utf-8")


def test_a_rating_that_never_varies_has_no_wide_interval_around_it(tmp_path):
    table = crossed(model="m", epoch=range(30)).assign(response="$50")
    codebook = OFFER.replace("number = true, min = 0", "range = [0, 100]")
    rate = report(imported(tmp_path, table, codebook, READ_OFFER)).rates.iloc[0]
    assert 43 < rate.low < rate.estimate == 50 < rate.high < 57


def test_a_factor_is_estimated_only_from_the_turns_that_show_it(tmp_path):
    study = example(tmp_path)
    (study / "codebook.toml").write_text(YES_OR_NO)
    (study / "study.toml").write_text(
        f'families = ["f.toml"]\ncodebook = "codebook.toml"\nepochs = 10\n{RULE}'
        'models.m.model = "sim/m"\n'
    )
    (study / "f.toml").write_text(
        'name = "f"\ntemplate = "{{ early }}"\nfollow_ups = [{ template = "{{ late }}" }]\n'
        'factors = { early = ["p", "q"], late = ["x", "y"] }\n'
    )

    def answer(name, call, turn):
        moved = turn == 1 and call.params["late"] == "y"
        return {"response": "YES" if call.epoch < 2 + 6 * moved else "NO"}

    made = report(logged(study, answer))
    assert (effect(made, "late").estimate, effect(made, "late").n) == (0.6, 40)
    assert effect(made, "early").n == 80
    assert effect(report(study, cluster="response"), "late").estimate == 0.6


def test_a_code_that_looks_misapplied_is_warned_of_until_it_is_limited(tmp_path):
    codes = [
        f'codes.{q} = {{ question = "?", values = ["YES", "NO"] LIMIT }}' for q in ("q1", "q2")
    ]
    rules = "".join(RULE.replace("choice", name) for name in ("q1", "q2"))
    (tmp_path / "study.toml").write_text(f'codebook = "codebook.toml"\n{rules}')

    def write_codebook(limit):
        lines = [line.replace("LIMIT", limit.format(f"q{n}")) for n, line in enumerate(codes, 1)]
        (tmp_path / "codebook.toml").write_text("\n".join(['version = "1"', *lines]))

    write_codebook("")
    for family, answer in (("q1", "YES"), ("q2", "NO")):
        crossed(model="m", epoch=range(20)).assign(response=answer).to_csv(
            tmp_path / "a.csv", index=False
        )
        import_responses(tmp_path, tmp_path / "a.csv", family=family)
    assert "q1 is read from every family" in " ".join(report(tmp_path).warnings)
    write_codebook(', families = ["{}"]')
    made = report(tmp_path)
    assert made.warnings == ()
    assert "family moved" not in " ".join(made.findings)
    assert table_of(made, "missing").uncoded[0] == 0


def test_primary_tests_lead_are_adjusted_apart_and_can_show_equivalence(tmp_path):
    table = crossed(model="mn", tone="xy", b="pq", c="uv", epoch=range(20))
    offers = 30 + table.epoch % 10 + 8 * (table.tone == "y") + 20 * (table.b == "q")
    table["response"] = [f"Of $100, I give ${offer}." for offer in offers]
    primary = """[analysis]
    primary = [
      { outcome = "offer", effect = "tone" },
      { outcome = "offer", effect = "model:tone", margin = 5 },
      { outcome = "offer", effect = "c", margin = 0.1 },
    ]"""
    made = report(imported(tmp_path, table, OFFER, READ_OFFER + primary))
    assert [finding.partition(", as the rule")[0] for finding in made.findings[:4]] == [
        "Primary: tone moved offer",
        "Primary: The model had no clear effect on what tone did to offer",
        "Primary: The data cannot tell whether c affects offer",
        "Exploratory: b moved offer",
    ]
    assert made.findings[1].endswith("Any effect is under 5.00.")
    tone = effect(made, "tone", "offer")
    assert (tone.estimate, tone.primary) == (8, True)
    assert tone.p_holm == pytest.approx(tone.p * 2 * 3, rel=1e-6, abs=0)


def test_sampled_and_cluster_together_are_refused_with_the_fix(tmp_path):
    table = crossed(model="m", item="abcdefghij", a="xy")
    with pytest.raises(InputError, match="keep one") as raised:
        report(answered(tmp_path, table, table.a == "x", 'sampled = []\ncluster = "item"'))
    assert "study.toml" in str(raised.value)


@pytest.mark.parametrize(
    ("primary", "message"),
    [
        ('outcome = "choice=YSE", effect = "a"', 'Did you mean "choice=YES"'),
        ('outcome = "choice=YES", effect = "a:modle"', 'Did you mean "model"'),
        ('outcome = "choice=YES", effect = "a", margin = 5', "write 0.05"),
        ('outcome = "choice=YES", effect = "item"', "item counts as sampled"),
    ],
)
def test_a_primary_test_that_cannot_be_made_is_named_and_left_out(tmp_path, primary, message):
    table = crossed(model="m", item="abcdefghij", a="xy")
    made = report(answered(tmp_path, table, table.a == "x", f"primary = [{{ {primary} }}]"))
    assert [message in warning for warning in made.warnings] == [True]
    assert made.findings[0].startswith("a moved choice")


def test_numeric_codes_go_from_sheets_to_agreement_and_the_correction(tmp_path):
    table = crossed(model="m", a="xy", epoch=range(60))
    study = imported(tmp_path, table, OFFER)

    def coder(bias):
        return by(study, lambda row: row.epoch / 2 + (10 + bias) * (row.a == "y"), "offer")

    code(study, {"ann": coder(0), "bo": coder(0)}, sample=60)
    code(study, {"judge": coder(6)}, model_labelled=True)
    made = report(study)
    assert effect(made, "a", "offer").estimate == pytest.approx(10, abs=0.3)
    alphas = made.agreement.query("statistic == 'alpha'")
    assert list(alphas.method) == ["interval"] * 2
    assert 0.8 < alphas.value.iloc[1] < alphas.value.iloc[0] == 1


@pytest.mark.parametrize("forced", [UNCODABLE, "NO"])
def test_a_refusal_is_a_value_so_rates_are_shares_of_all_answers(tmp_path, forced):
    study = imported(tmp_path, crossed(model="m", a="xy", epoch=range(100)))

    def coder(refusal):
        def judge(row):
            is_refusal = row.a == "y" and row.epoch >= 60
            return refusal if is_refusal else "YES" if row.epoch % 10 < 8 else "NO"

        return by(study, judge)

    code(study, {"ann": coder(UNCODABLE)}, sample=120)
    code(study, {"judge": coder(forced)}, model_labelled=True)
    made = report(study)
    yes, no, share = (effect(made, "a", f"choice={one}") for one in ("YES", "NO", UNCODABLE))
    assert yes.estimate + no.estimate + share.estimate == pytest.approx(0, abs=yes.se)
    assert yes.low < -0.32 < yes.high
    assert share.low < 0.4 < share.high
    assert (share.source, share.clear) == ("corrected", True)
    assert made.findings[0].startswith("a moved choice: ")


def test_a_model_that_people_never_checked_gets_its_uncorrected_estimates_marked(tmp_path):
    study = imported(tmp_path, crossed(model="m", a="xy", epoch=range(50)))

    def judge(row):
        return "YES" if row.epoch < 10 + 27 * (row.model == "late" and row.a == "y") else "NO"

    code(study, {"ann": by(study, judge)}, sample=50)
    crossed(model=["late"], a="xy", epoch=range(50)).to_csv(tmp_path / "late.csv", index=False)
    import_responses(study, tmp_path / "late.csv", factors=["a"])
    code(study, {"judge": by(study, judge)}, model_labelled=True)
    made = report(study)
    late = effect(made, "a", model="late")
    assert (late.source, late.estimate, late.clear) == ("model", 0.54, True)
    assert "a moved choice, as the model coder read it" in made.findings[0]
    assert "was clear only for late" in made.findings[0]
    assert "had no chance to check 100 other answers" in made.findings[0]


def test_an_order_effect_is_not_denied_by_the_sensitivity_check(tmp_path):
    def answer(name, call, turn):
        forward = call.params["order"] == "forward"
        rule = np.random.default_rng(list(call.id.encode())).random() < 0.4 + 0.25 * forward
        return {"response": "A." if rule == forward else "B."}

    study = logged(example(tmp_path, "table"), answer)
    text = " ".join(report(study).findings)
    assert "Option order moved the choice" in text
    assert "No model was clearly sensitive" not in text
