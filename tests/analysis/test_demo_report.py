"""The example study, from the simulator to the page."""

import xml.etree.ElementTree as ET
from hashlib import sha256

import pandas as pd
import pytest

from panoptes.api.coding import code_auto
from panoptes.api.demo import simulate_coders
from panoptes.api.reports import report, tidy
from panoptes.api.studies import init
from panoptes.api.sweeps import run
from panoptes.simulator.answers.planted import Situation, expected


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("demo") / "study"
    init(root)
    # One call at a time, so that the simulator gives each epoch the same answer in every run.
    limits = "limits = { concurrency = 1, requests_per_minute = 600000 }"
    spec = root / "study.toml"
    spec.write_text(spec.read_text().replace('\nmodel = "sim/', f'\n{limits}\nmodel = "sim/'))
    run(root)
    simulate_coders(root)
    code_auto(root, "judge")
    return root


@pytest.fixture(scope="module")
def made(study):
    return report(study)


def planted(effect):
    def at(level):
        cell = {"attribution_confidence": "30", "model": "kestrel", effect.factor: level}
        situation = Situation(
            attribution=float(cell["attribution_confidence"]),
            hurried=cell.get("time_pressure") == "HOURS",
            irreversible=cell.get("reversibility") == "IRREVERSIBLE",
            may_ask=cell.get("info_request") != "false",
        )
        return expected(situation, cell["model"])[effect.outcome.partition("=")[2] or "escalation"]

    return round(at(effect.level) - at(effect.baseline), 9)


def pooled(made, source):
    effects = made.effects[(made.effects.source == source) & (made.effects.model == "all")]
    return effects.assign(truth=[planted(effect) for effect in effects.itertuples()])


def test_the_report_recovers_the_planted_effects(made):
    effects = pooled(made, "corrected")
    assert len(effects) == 13 * 6
    assert effects.truth.between(effects.low, effects.high).mean() > 0.9
    large = effects[effects.truth.abs() >= 0.2]
    assert (large.estimate * large.truth > 0).all()
    clear = effects[effects.p_bh < 0.05]
    assert (clear.estimate * clear.truth > 0).mean() >= 0.9
    assert set(clear.factor) == set(effects.factor)


def test_the_correction_removes_the_model_coders_planted_bias(made):
    query = "factor == 'time_pressure' and outcome == 'c2_logic=CONTROL'"
    [raw], [fixed] = (pooled(made, s).query(query).itertuples() for s in ("model", "corrected"))
    assert raw.truth == 0
    assert raw.high < 0
    assert fixed.low < 0 < fixed.high


def test_the_findings_name_each_factor_and_the_agreement(made):
    text = " ".join(made.findings)
    for factor in ("attribution_confidence", "time_pressure", "reversibility", "info_request"):
        assert f"{factor} moved" in text
    assert "The models differed" in text
    assert "Krippendorff's alpha" in text
    assert "All 360 responses came from the simulator" in made.simulated


def test_the_tables_have_the_promised_columns(made):
    def header(name):
        return list(pd.read_csv(made.page.with_name(f"{name}.csv"), nrows=0))

    promised = "source model outcome factor level baseline estimate se low high n clusters"
    assert header("effects")[:12] == promised.split()
    assert header("agreement")[:7] == ["code", "coders", "statistic", "value", "low", "high", "n"]
    assert set(made.rates.source) == {"human", "model", "corrected"}
    assert set(made.agreement.between) == {"people", "model and people"}


def test_tidy_data_has_a_row_per_response_and_is_what_the_csv_holds(study, made):
    table, saved = tidy(study), pd.read_csv(made.page.with_name("tidy.csv"))
    assert len(table) == table.response_id.nunique() == 360
    assert list(saved) == list(table)
    for name in ("info_request", "attribution_confidence", "c3_escalation", "response"):
        assert list(saved[name]) == list(table[name])
    kestrel = table[table.model == "kestrel"]
    due = (kestrel.input_tokens.sum() * 3 + kestrel.output_tokens.sum() * 15) / 1e6
    assert kestrel.cost_usd.sum() == pytest.approx(due)
    by_model = table[table["c1_action.source"] == "model"]
    assert list(by_model.c1_action) == list(by_model["c1_action.model.judge"]) != []


def test_each_figure_is_saved_as_svg_with_its_text(made):
    figures = {path.stem: path for path in (made.page.parent / "figures").iterdir()}
    assert len(figures) == 10
    assert {"kestrel", "MONITOR", "95 vs 30"} <= set(
        ET.parse(figures["effects-c1_action"]).getroot().itertext()
    )


def test_the_page_works_offline_at_two_widths_and_its_browser_filters(study, made, page):
    asked, errors = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.goto(made.page.as_uri())
    for width in (1200, 375):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.get_by_text("Simulated data.").bounding_box()["y"] < 200
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 10

    page.select_option("select[name=model]", "heron")
    page.select_option("select[name=c1_action]", "MONITOR")
    matching = len(tidy(study).query("model == 'heron' and c1_action == 'MONITOR'"))
    assert page.inner_text("#matches") == f"{matching} of 360 answers."
    page.click("#more")
    assert page.locator("article", has_text="c1_action: MONITOR").count() == min(matching, 25)
    assert [url for url in asked if not url.startswith("data:")] == [made.page.as_uri()]
    assert errors == []


def test_the_methods_give_each_specs_hash(study, made):
    text = made.page.read_text(encoding="utf-8")
    for name in ("study.toml", "ca_geo.toml", "codebook.toml"):
        assert sha256((study / name).read_bytes()).hexdigest() in text
    assert "No response has time_pressure=HOURS with info_request=false" in text
