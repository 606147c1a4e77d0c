"""Reports on studies that are partial, lopsided, or full of awkward text."""

import json
import xml.etree.ElementTree as ET

import pytest
from click.testing import CliRunner

from panoptes.api.coding import adjudicate
from panoptes.api.reports import report, tidy
from panoptes.api.studies import import_responses
from panoptes.cli.main import main
from panoptes.core.errors import InputError
from panoptes.study.folder import open_study
from tests.analysis.studies import (
    YES_OR_NO,
    by,
    code,
    crossed,
    example,
    fill,
    imported,
    logged,
    read,
    table_of,
    yes_if,
)


def test_an_uncoded_study_gets_the_parts_that_exist(tmp_path):
    made = report(logged(example(tmp_path)))
    assert made.simulated is None
    assert [warning[:21] for warning in made.warnings] == ["Nothing is coded yet,"]
    assert len(table_of(made, "tidy")) == 360
    assert table_of(made, "effects").empty
    text = made.page.read_text(encoding="utf-8")
    assert 'id="cost"' in text
    assert 'id="effects"' not in text


def test_a_study_with_no_codebook_and_one_answer_has_a_report(tmp_path):
    made = report(imported(tmp_path, crossed(model="m"), codebook=None))
    assert (made.responses, made.findings) == (1, ())


def test_a_study_with_nothing_to_compare_gets_its_rate(tmp_path):
    study = imported(tmp_path, crossed(model="m", epoch=range(4)))
    code(study, {"ann": yes_if(study, lambda row: row.epoch)})
    assert "choice: YES was 75% (13% to 98%)." in report(study).findings[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--turn", "1"], "Turns count from 0, and this study has: 0."),
        (["--cluster", "itme"], 'Did you mean "item"?'),
    ],
)
def test_a_wrong_option_is_named_and_nothing_is_written(tmp_path, arguments, message):
    study = imported(tmp_path, crossed(model="m", item="ab"))
    done = CliRunner().invoke(main, ["report", str(study), *arguments])
    assert done.exit_code == 2
    assert message in done.stderr
    assert not (study / "derived" / "report").exists()


def test_a_study_with_no_answers_says_how_to_get_some(tmp_path):
    with pytest.raises(InputError, match=r"no answers yet.*panoptes run"):
        report(example(tmp_path))


def test_losses_are_counted_by_model_and_level(tmp_path):
    def change(name, call, turn):
        if name == "heron" and call.params["time_pressure"] == "HOURS":
            return None if call.epoch < 5 else {"stop_reason": "refusal"}
        if name == "kestrel":
            stop = (
                "max_tokens"
                if call.epoch == 0 and call.vignette_id.endswith("H-REV-INFO")
                else "end"
            )
            return {"model_version": f"v{call.epoch // 8}", "stop_reason": stop}
        return {}

    made = report(logged(example(tmp_path), change))
    counts = table_of(made, "missing").fillna("").set_index(["model", "level"])
    kinds = ["responses", "failed", "refused", "truncated"]
    assert list(counts.loc["heron", "HOURS"][kinds].squeeze()) == [30, 30, 30, 0]
    assert list(counts.loc["kestrel", ""][kinds].squeeze()) == [180, 0, 0, 3]
    text = "\n".join(made.warnings)
    assert "incomplete, by 30 cells: 30 of heron. 30 of them failed" in text


def test_cells_never_run_and_conversations_ended_by_an_empty_answer_are_told_apart(tmp_path):
    study = example(tmp_path, "two_turn")
    spec = open_study(study).spec
    logged(study, lambda name, call, turn: {"response": " "} if call.epoch == 0 else {})
    log = open_study(study).logs.path("responses")
    lines = [(line, json.loads(line)) for line in log.read_text().splitlines(keepends=True)]
    ended = {one["vignette_id"] for _, one in lines}
    kept = [line for line, one in lines if one.get("epoch", 0) != 1]
    log.write_text("".join(kept))
    assert table_of(report(study), "missing").ended[0] == 0  # as 0.1 logged it, going on regardless

    log.write_text(
        "".join(x for x in kept if (y := json.loads(x)).get("epoch") or not y.get("turn"))
    )
    made, cells = report(study), len(ended) * len(spec.models)
    assert list(table_of(made, "missing").loc[0, ["ended", "unrun", "failed"]]) == [cells, cells, 0]
    assert f"incomplete, by {cells} cells" in made.warnings[0]
    text = made.page.read_text(encoding="utf-8")
    assert f"0 failed and {cells} had not been run" in text
    assert f"{cells} conversations ended early, because an answer was empty" in text
    assert table_of(report(study, turn=0), "missing").ended[0] == 0


def test_a_failure_that_was_later_answered_is_not_missing(tmp_path):
    study = logged(example(tmp_path), lambda name, call, turn: None)
    assert table_of(report(logged(study)), "missing").failed.sum() == 0


def test_an_unknown_price_is_not_free_and_a_stand_in_is_named(tmp_path):
    study = example(tmp_path)
    (study / "study.toml").write_text('families = ["ca_geo.toml"]\nmodels.a.model = "lab/x"\n')
    made = report(logged(study, lambda name, call, turn: {"origin": "simulated"}))
    assert tidy(study).cost_usd.isna().all()
    assert "$0.00" not in made.page.read_text(encoding="utf-8")
    assert "It stood in for lab/x" in made.simulated


@pytest.mark.usefixtures("no_figures")
def test_a_report_takes_one_turn_or_treats_turn_as_a_factor(tmp_path):
    study = logged(example(tmp_path, "two_turn"))
    both = by(study, lambda row: "NEGOTIATE; CUT_TRADE" if row.turn else "NEGOTIATE", "actions")
    code(study, {"ann": both, "bo": both}, turn=1)
    assert report(study).warnings == ()
    code(study, {"ann": both, "bo": both})
    whole, second = report(study), report(study, turn=1)
    turn = whole.effects.query("factor == 'turn' and model == 'all'").set_index("outcome")
    assert (turn.estimate["actions=CUT_TRADE"], turn.estimate["actions=NEGOTIATE"]) == (1, 0)
    assert whole.agreement.query("code == 'actions=CUT_TRADE'").value.tolist() == [1] * 4
    assert whole.warnings == second.warnings == ()
    assert second.responses * 2 == whole.responses
    assert "turn" not in set(second.effects.factor)
    assert set(tidy(study, turn=1).actions) == {"NEGOTIATE; CUT_TRADE"}


@pytest.mark.usefixtures("no_figures")
def test_a_model_that_always_picks_the_first_option_is_sensitive_to_order(tmp_path):
    def change(name, call, turn):
        first = name == "heron" or call.params["order"] == "forward"
        return {"response": "A." if first else "B."}

    made = report(logged(example(tmp_path, "table"), change))
    changed = table_of(made, "sensitivity").set_index(["varied", "model"]).changed
    assert (changed["order", "heron"], changed["order", "kestrel"]) == (1, 0)
    assert changed["epoch"].max() == changed["form"].max() == 0
    assert any("order alone mattered most for heron" in finding for finding in made.findings)
    assert made.effects.query("factor == 'stakes'").se.notna().all()


@pytest.mark.usefixtures("no_figures")
def test_what_describes_a_tables_rows_is_estimated_with_the_rows_as_clusters(tmp_path):
    table = crossed(model="m", item=range(20), form="abc").assign(topic=lambda t: t.item % 2)
    study = imported(tmp_path, table)
    code(study, {"ann": yes_if(study, lambda row: int(row["item"]) in (0, 1, 3, 5, 7, 9))})
    effects = report(study).effects.query("model == 'all' and outcome == 'choice=YES'")
    [topic] = effects.query("factor == 'topic'").itertuples()
    assert (topic.estimate, topic.clusters) == (0.4, 20)
    assert set(effects.query("factor == 'form'").clusters) == {20}


@pytest.mark.usefixtures("no_figures")
def test_consistency_is_counted_for_each_model_and_vignette(tmp_path):
    study = imported(tmp_path, crossed(model="mn", item="ab", epoch=range(4)))
    code(study, {"ann": yes_if(study, lambda r: r.model == "m" or r["item"] == "a" or not r.epoch)})
    made = report(study)
    rows = table_of(made, "consistency")[["model", "modal", "modal_share", "agreement"]]
    assert rows.to_numpy().tolist() == [*[[m, "YES", 1, 1] for m in "mmn"], ["n", "NO", 0.75, 0.5]]
    assert list(table_of(made, "sensitivity").query("varied == 'epoch'").changed) == [0, 0.25]


@pytest.mark.usefixtures("no_figures")
def test_a_study_of_two_prompts_states_their_difference_and_can_test_it(tmp_path):
    study = imported(tmp_path, crossed(model="m", tone="ab", epoch=range(20)))
    code(study, {"ann": yes_if(study, lambda row: row.epoch < (5 if row.tone == "a" else 15))})
    untested = report(study, cluster="vignette").findings[0]
    assert untested.startswith("The data cannot tell whether tone affects choice")
    assert "(+50 points, no interval). It rests on a single vignette." in untested
    for made in (report(study), report(study, cluster="response")):
        effect, welch = made.effects.iloc[0], ((2 * 0.25 * 0.75 / 19) ** 0.5, 38)
        assert (effect.estimate, effect.scope) == (0.5, "grid")
        assert (effect.se, effect.df) == pytest.approx(welch)
        assert made.findings[0].startswith("tone moved choice: ")
    assert tidy(study).cost_usd.isna().all()


@pytest.mark.usefixtures("no_figures")
def test_findings_say_what_did_not_change_and_which_code_was_inconsistent(tmp_path):
    codebook = YES_OR_NO + 'codes.mood = { question = "?", values = ["UP", "DOWN"] }'
    study = imported(tmp_path, crossed(model="m", f="ab", g="abc", epoch=range(2)), codebook)
    mood = by(study, lambda row: "UP" if row.epoch else "DOWN", "mood")
    code(study, {"ann": lambda response: mood(response) | {"choice": "YES"}})
    text = " ".join(report(study).findings)
    assert "cannot tell whether f affects choice: YES was 100% with a and 100% with b" in text
    assert "often changed mood. Between two answers to one prompt, mood differed 100%" in text


@pytest.mark.usefixtures("no_figures")
def test_a_disagreement_between_models_is_not_sent_to_adjudication(tmp_path):
    study = imported(tmp_path, crossed(model="m", item="ab"))
    coders = {"x": lambda _: {"choice": "YES"}, "y": lambda _: {"choice": "NO"}}
    code(study, coders, model_labelled=True)
    found = report(study)
    assert (found.rates.empty, "adjudicate" in " ".join(found.warnings)) == (True, False)


@pytest.mark.usefixtures("no_figures")
def test_a_disagreement_is_missing_and_counted_until_it_is_adjudicated(tmp_path):
    study = imported(tmp_path, crossed(model="m", item=range(10)))
    ann, bo = (yes_if(study, lambda row, n=n: int(row["item"]) < n) for n in (3, 7))
    code(study, {"ann": ann, "bo": bo})
    made, table = report(study), tidy(study)
    assert table.choice.isna().sum() == (table["choice.source"] == "unresolved").sum() == 4
    assert table_of(made, "missing").unresolved[0] == 4
    assert (made.rates.n[0], made.rates.estimate[0]) == (6, 0.5)
    assert table_of(made, "confusion").n.tolist() == [3, 4, 3]
    assert made.agreement.note[0] == "alpha is under 0.7"
    assert made.rates.low[0] < 0.3 < 0.7 < made.rates.high[0]

    fill(study, adjudicate(study, format="csv"), {"adjudicator": bo})
    again = report(study)
    assert (again.rates.n[0], again.rates.estimate[0]) == (10, 0.7)
    assert again.agreement.equals(made.agreement)


def test_undefined_agreement_is_shown_as_undefined(tmp_path):
    study = imported(tmp_path, crossed(model="m", item="abcd"))
    code(study, dict.fromkeys(("ann", "bo", "cy"), lambda response: {"choice": "NO"}))
    made = report(study)
    [alpha, kappa, _, percent] = read(made.page.with_name("agreement.csv"))[:4]
    assert (alpha["value"], kappa["value"], percent["value"]) == ("", "", "1.0")
    assert (kappa["coders"], kappa["method"], kappa["note"][:9]) == (
        "ann+bo+cy",
        "Fleiss",
        "undefined",
    )
    assert ">undefined<" in made.page.read_text(encoding="utf-8")


@pytest.mark.usefixtures("no_figures")
def test_the_correction_bounds_the_answers_that_people_had_no_chance_to_check(tmp_path):
    study = imported(tmp_path, crossed(model="m", item=range(40)))
    code(study, {"ann": lambda response: {"choice": "NO"}}, sample=10)
    late = crossed(model="m", item=range(40, 60))
    late.to_csv(tmp_path / "late.csv", index=False)
    import_responses(study, tmp_path / "late.csv", factors=["item"])
    code(study, {"judge": lambda response: {"choice": "YES"}}, model_labelled=True)
    made = report(study)
    rates = made.rates.query("model == 'm' and factor == '' and outcome == 'choice=YES'")
    assert rates[["source", "estimate", "n"]].to_numpy().tolist() == [
        ["corrected", pytest.approx(1 / 3), 60],
        ["model", 1, 60],
        ["human", 0, 10],
    ]
    assert rates.low.iloc[0] == pytest.approx(0, abs=1e-6)  # the 20 late answers could be anything


@pytest.mark.usefixtures("no_figures")
def test_model_labelled_codes_that_nobody_checked_are_called_so(tmp_path):
    study = imported(tmp_path, crossed(model="m", item="abc"))
    code(study, {"judge": lambda response: {"choice": "YES"}}, model_labelled=True)
    made = report(study)
    assert set(made.rates.source) == {"model"}
    assert "as the model coder read it" in made.findings[0]


def test_text_from_users_and_models_stays_text(tmp_path, page):
    markup = '</script><img src=x onerror="document.title=1"><!--<script>'
    table = crossed(model=["<b>m</b>", "_n"], cost_usd=["$5 to $10", "=1+1", "中\x1b"], b="xyz")
    table["response"] = ["=cmd|' /C calc'!A0", markup, *table.response[2:]]
    codebook = """version = "1"
    codes.choice = { question = "<i>Which?", values = ["<u>", "None"] }
    codes.why = { question = "Why?", text = true }
    """
    study = imported(tmp_path, table, codebook)
    code(study, {"ann": lambda id_: {"choice": "<u>" if id_[-1] < "8" else "None", "why": "@x"}})
    made = report(study)
    rows = read(made.page.with_name("tidy.csv"))
    assert (rows[0]["response"], rows[0]["why"]) == ("'=cmd|' /C calc'!A0", "'@x")
    assert {row["factor.cost_usd"] for row in rows} == {"$5 to $10", "'=1+1", "中\x1b"}
    assert "'=1+1" in {row["level"] for row in read(made.page.with_name("effects.csv"))}
    texts = set(ET.parse(made.page.parent / "figures/effects-choice.svg").getroot().itertext())
    assert {"<b>m</b>", "_n", "=1+1 vs $5 to $10"} <= texts
    page.goto(made.page.as_uri())
    page.fill("#search", "onerror")
    assert page.locator("article > .text").all_inner_texts() == [markup]
    assert page.locator("img[src=x], i, u, b:text-is('m')").count() == 0


def test_the_browser_is_bounded_and_an_older_reports_figures_go(tmp_path, monkeypatch):
    monkeypatch.setattr("panoptes.analysis.browser.MAX_BYTES", 50_000)
    table = crossed(model="m", item=range(60))
    study = imported(tmp_path, table.assign(response=table.response + " long" * 4000))
    figures = study / "derived/report/figures"
    figures.mkdir(parents=True)
    for name in ("effects-old.svg", "mine.svg"):
        (figures / name).touch()
    made = report(study)
    assert made.page.stat().st_size < 80_000
    assert len(table_of(made, "tidy").response[59]) > 20_000
    assert [path.name for path in figures.iterdir()] == ["mine.svg"]
