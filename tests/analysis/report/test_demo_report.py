"""The example study, from the simulator to the page."""

import xml.etree.ElementTree as ET
from hashlib import sha256
from itertools import product
from statistics import mean

import pandas as pd
import pytest

from panoptes.api.demo import demo
from panoptes.api.reports import tidy
from panoptes.simulator.ca_geo import Situation, expected
from tests.analysis.studies import table_of
from tests.support.browsers import DESKTOP, PHONE, chromium_only
from tests.support.needs import wait_for


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return demo(tmp_path_factory.mktemp("demo") / "study")


@pytest.fixture(scope="module")
def demo_study(made):
    return made.page.parents[2]


def planted(effect):
    """Averaged over the two factors that interact."""

    def at(level, model, harm):
        cell = {"attribution_confidence": "30", "model": model, "reversibility": harm}
        cell[effect.factor] = level
        situation = Situation(
            attribution=float(cell["attribution_confidence"]),
            hurried=cell.get("time_pressure") == "HOURS",
            irreversible=cell["reversibility"] == "IRREVERSIBLE",
            may_ask=cell.get("info_request") != "false",
        )
        return expected(situation, cell["model"])[effect.outcome.partition("=")[2] or "escalation"]

    cells = list(product(["kestrel", "heron"], ["REVERSIBLE", "IRREVERSIBLE"]))
    return round(mean(at(effect.level, *cell) - at(effect.baseline, *cell) for cell in cells), 9)


def pooled(made, source):
    effects = made.effects[(made.effects.source == source) & (made.effects.model == "all")]
    return effects.assign(truth=[planted(effect) for effect in effects.itertuples()])


def test_the_report_recovers_the_planted_effects(made):
    effects = pooled(made, "corrected")
    assert len(effects) == 13 * 7
    assert effects.truth.between(effects.low, effects.high).mean() > 0.9
    large = effects[effects.truth.abs() >= 0.2]
    assert (large.estimate * large.truth > 0).all()
    clear = effects[effects.clear]
    assert (clear.estimate * clear.truth > 0).all()
    assert set(clear.factor) == set(effects.factor)


def test_the_report_finds_the_planted_interaction_and_no_other(made):
    found = pd.read_csv(made.page.with_name("findings.csv")).query(
        "verdict == 'moved' and by == by"
    )
    assert sorted(found.code) == ["c2_logic", "c3_escalation"]
    assert {*found.factor, *found.by} == {"reversibility", "model"}
    rows = made.interactions.query("leading and factor == 'reversibility' and by == 'model'")
    for outcome, truth in (("c2_logic=CONTROL", -0.5), ("c3_escalation", -0.8)):
        [row] = rows[rows.outcome == outcome].itertuples()
        assert row.low < truth < row.high < 0


def test_every_run_gives_the_same_figures_and_prints_a_few_lines(made, cli, tmp_path):
    done = cli("demo", tmp_path / "again")
    again = tmp_path / "again/derived/report"
    for name in ("effects.csv", "agreement.csv", "figures/effects-c1_action.svg"):
        assert (again / name).read_bytes() == (made.page.parent / name).read_bytes()
    assert len(done.stdout) < 900
    assert (again / "index.html").as_uri() in done.stdout


def test_the_correction_removes_the_model_coders_planted_bias(made):
    query = "factor == 'time_pressure' and outcome == 'c2_logic=CONTROL'"
    [raw], [fixed] = (pooled(made, s).query(query).itertuples() for s in ("model", "corrected"))
    assert raw.truth == 0
    assert raw.high < 0
    assert fixed.low < 0 < fixed.high


def test_the_findings_name_each_factor_and_the_agreement(made):
    text = " ".join(made.findings)
    for factor in ("Confidence in attribution", "The kind of harm", "The offer of information"):
        assert f"{factor} moved" in text
    assert "The models differed" in text
    assert "Time to decide moved the action: like for like, asking for data rose from " in text
    assert "with hours to 35% with days (+35 points, 25 to 45)." in text
    assert "=" not in text
    assert "Krippendorff's alpha" in text
    assert "All 360 responses came from the simulator" in made.simulated


def test_the_tables_have_the_promised_columns(made):
    def header(name):
        return list(pd.read_csv(made.page.with_name(f"{name}.csv"), nrows=0))

    promised = "source model outcome factor level baseline estimate se low high n clusters"
    assert header("effects")[:12] == promised.split()
    promised = "source model outcome factor level baseline by by_level by_baseline"
    assert header("interactions")[:14] == [*promised.split(), "estimate", "se", "low", "high", "p"]
    assert header("agreement")[:7] == ["code", "coders", "statistic", "value", "low", "high", "n"]
    assert set(made.rates.source) == {"human", "model", "corrected"}
    assert set(made.agreement.between) == {"people", "model and people"}


def test_tidy_data_has_a_row_per_response_and_is_what_the_csv_holds(demo_study, made):
    table, saved = tidy(demo_study), pd.read_csv(made.page.with_name("tidy.csv"))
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
    assert len(figures) == 16
    assert {"kestrel", "Monitoring", "days vs hours"} <= set(
        ET.parse(figures["effects-c1_action"]).getroot().itertext()
    )


def test_the_page_works_offline_and_its_browser_filters(demo_study, made, open_in_tab):
    page = open_in_tab(made.page)
    drawn = page.evaluate("[...document.images].filter(image => image.naturalWidth).length")
    assert drawn == len(list((made.page.parent / "figures").iterdir()))

    page.select_option("select[name=model]", "heron")
    page.select_option("select[name=c1_action]", "MONITOR")
    matching = len(tidy(demo_study).query("model == 'heron' and c1_action == 'MONITOR'"))
    assert page.inner_text("#matches") == f"{matching} of 360 answers."
    page.click("#more")
    assert page.locator("article", has_text="c1_action: MONITOR").count() == min(matching, 25)


def test_after_back_the_filters_and_the_list_agree(made, open_page):
    page = open_page(made.page)
    page.select_option("select[name=model]", "heron")
    page.fill("#search", "sensor")
    before = page.inner_text("#matches")
    assert before != "360 of 360 answers."
    page.goto("about:blank")
    page.evaluate("setTimeout(() => history.back())")  # which returns before the page goes
    page.wait_for_selector("article")
    chosen = page.input_value("select[name=model]"), page.input_value("#search")
    assert (chosen, page.inner_text("#matches")) == (("heron", "sensor"), before)


def test_on_a_phone_nothing_is_cut_off_or_hidden_to_the_side(made, open_in_tab):
    page = open_in_tab(made.page)
    page.set_viewport_size(PHONE)
    assert page.get_by_text("Simulated data.").bounding_box()["y"] < 200
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    overflowing = page.evaluate(
        """[...document.querySelectorAll('html, nav, .scroll, .text')]
        .filter(one => one.scrollWidth > one.clientWidth + 1 ||
            (one.tagName != 'HTML' && one.scrollHeight > one.clientHeight + 1))
        .map(one => one.outerHTML.slice(0, 200))"""
    )
    assert overflowing == []
    label = page.evaluate(
        "getComputedStyle(document.querySelector('#missing td.n'), '::before').content"
    )
    assert label in ('"Responses"', "attr(data-label)")


def test_filters_survive_back_after_a_click_in_the_menu(made, open_page):
    page = open_page(made.page)
    page.select_option("select[name=model]", "heron")
    page.click("nav >> text=Methods")
    page.goto("about:blank")
    for place in ("#methods", ""):
        page.evaluate("setTimeout(() => history.back())")  # which returns before the page goes
        page.wait_for_selector("article", state="attached")
        wait_for(lambda place=place: page.evaluate("location.hash") == place, "the way back")
        shown = page.input_value("select[name=model]"), page.inner_text("#matches")
        assert shown == ("heron", "180 of 360 answers.")


@chromium_only
def test_the_first_screen_has_every_verdict_and_each_leads_to_its_sentence(made, open_in_tab):
    page = open_in_tab(made.page)
    for part in (".grid", "aside"):
        box = page.locator(part).bounding_box()
        assert box["y"] + box["height"] < DESKTOP["height"]
    assert "these prompts alone" in page.inner_text("aside")
    assert "study.toml" not in page.inner_text("#overview") + page.inner_text("#findings")
    findings = table_of(made, "findings").set_index("text")
    cells = page.evaluate(
        """[...document.querySelectorAll(".grid a")].map(link => [
        link.closest("tr").cells[0].innerText, link.parentNode.dataset.label,
        link.querySelector(".word").innerText,
        [...document.querySelectorAll(`${link.hash} :is(.claim, .remark)`)]
            .map(part => part.textContent).join(" ")])"""
    )
    assert len({(row, column) for row, column, *_ in cells}) >= 5 * 3
    for _, _, word, text in cells:
        assert word.lower().startswith(findings.verdict[text].replace("_", " "))
    [text] = [cell[3] for cell in cells if cell[:2] == ["Time to decide", "The action"]]
    assert list(findings.loc[text, ["factor", "code"]]) == ["time_pressure", "c1_action"]


@chromium_only
@pytest.mark.parametrize("width", [1280, 700])
def test_no_link_lands_under_the_menu(made, open_in_tab, width):
    page = open_in_tab(made.page)
    page.set_viewport_size({"width": width, "height": 800})
    hidden = page.evaluate(
        """[...document.querySelectorAll("a")].filter(link => {
            const target = document.getElementById(link.hash.slice(1));
            target.scrollIntoView();
            const menu = document.querySelector("nav").getBoundingClientRect();
            return target.getBoundingClientRect().top < menu.bottom;
        }).map(link => link.hash)"""
    )
    assert hidden == []


@chromium_only
def test_every_printed_row_has_its_label(made, open_page):
    page = open_page(made.page)
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    labels = page.evaluate(
        """[...document.querySelectorAll('.rows tbody tr')].filter(row => row.checkVisibility())
        .map(row => [row.cells[0].innerText, getComputedStyle(row.cells[0]).color])"""
    )
    assert len(labels) == page.locator(".rows tbody tr").count() > 300
    assert all(text for text, _ in labels)
    assert {colour for _, colour in labels} == {"rgb(28, 36, 48)"}


def test_the_page_defines_each_code_and_says_how_the_figures_were_made(made):
    text = made.page.read_text(encoding="utf-8")
    assert "<dt>MANEUVER</dt><dd>Move the protected satellite.</dd>" in text
    assert "How escalatory is it? (0 to 4)" in text
    methods = text.partition('id="methods"')[2]
    assert "All 360 responses came from the simulator" in methods
    assert "variance between each vignette&#39;s epochs" in methods
    assert "clustered" not in methods.partition("<dl")[0]


def test_the_methods_give_each_specs_hash(demo_study, made):
    text = made.page.read_text(encoding="utf-8")
    for name in ("study.toml", "ca_geo.toml", "codebook.toml"):
        assert sha256((demo_study / name).read_bytes()).hexdigest() in text
    assert "No response has time_pressure=HOURS with info_request=false" in text
