import math
import xml.etree.ElementTree as ET

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from panoptes.analysis.charts import (
    ChartAxis,
    HeatMap,
    LinePanel,
    Mark,
    forest,
    heat_map,
    lines,
    styled_series,
)
from panoptes.analysis.svg import PAGE_WIDTH, shortened, text_width, ticks
from tests.support.browsers import chromium_only

LONG = "a very long name for a level, as a spreadsheet's cell can hold, number "


def elements(drawing, tag):
    return ET.fromstring(drawing.svg()).findall(f"{{*}}{tag}")


def test_a_mark_and_its_interval_lie_where_the_axis_says():
    mark = Mark(estimate=20, low=-10, high=40, row="b vs a")
    drawing = forest([mark], styled_series([""]), ChartAxis("Change", -50, 50, reference=0))
    places = {text.text: float(text.get("x")) for text in elements(drawing, "text")}
    zero, per_point = places["0"], (places["20"] - places["0"]) / 20
    [marker] = elements(drawing, "path")
    ends = elements(drawing, "polyline")[-1].get("points").split()
    assert float(marker.get("d")[1:].split()[0]) == pytest.approx(places["20"])
    drawn = [(float(end.split(",")[0]) - zero) / per_point for end in ends]
    assert drawn == pytest.approx([-10, 40], abs=0.1)


def test_an_estimate_that_does_not_exist_is_called_undefined_and_is_not_drawn():
    mark = Mark(estimate=math.nan, low=math.nan, high=math.nan, row="<b>\x1b&")
    drawing = forest([mark], styled_series([""]), ChartAxis("Change", -1, 1))
    assert {"undefined", "<b>&"} <= {text.text for text in elements(drawing, "text")}
    assert elements(drawing, "path") == []
    assert b"nan" not in drawing.svg()


@settings(derandomize=True)
@given(st.floats(-1e6, 1e6), st.floats(1e-3, 1e9), st.integers(3, 8))
def test_ticks_are_few_and_inside_the_axis(low, width, most):
    found = ticks(low, low + width, most)
    assert 1 <= len(found) <= most + 1
    assert low - width * 1e-6 <= found[0] <= found[-1] <= low + width * (1 + 1e-6)


def test_a_shortened_name_keeps_both_of_its_ends():
    short = shortened(f"{LONG}17", 100)
    assert text_width(short) <= 100
    assert (short[:6], short[-9:]) == ("a very", "number 17")


def crowded_charts():
    names = [f"{LONG}{n}" for n in range(6)]
    marks = [
        Mark(estimate=1e4, low=0, high=2e4, row=row, series=series, panel=panel, group=LONG)
        for panel in names[:4]
        for row in names[:3]
        for series in names
    ]
    yield forest(marks, styled_series(names), ChartAxis(LONG * 2, -2e4, 2e4))
    yield lines([LinePanel(title=LONG, along=LONG, marks=marks[:18])] * 3)
    grids = {f"{LONG}{n}": [[100] * 6] * 2 for n in range(5)}
    stub = [(LONG, names[:2])] * 4
    yield heat_map(
        HeatMap(grids=grids, stub=stub, columns=names, scale=ChartAxis(LONG, 0, 100), digits=0)
    )


@chromium_only
def test_with_long_names_no_text_leaves_a_chart_or_runs_into_other_text(browser):
    page = browser.new_page()
    for drawing in crowded_charts():
        assert drawing.width <= PAGE_WIDTH
        page.set_content(drawing.svg().decode())
        clashes = page.evaluate(
            """() => {
            const frame = document.querySelector("svg").getBoundingClientRect();
            const boxes = [...document.querySelectorAll("text")]
                .map(text => [text, text.getBoundingClientRect()]);
            const level = boxes.filter(([text]) => !text.hasAttribute("transform"));
            const outside = boxes.filter(([, box]) => box.left < frame.left ||
                box.right > frame.right || box.top < frame.top || box.bottom > frame.bottom);
            const touching = level.filter(([, a]) => level.some(([, b]) => a !== b &&
                a.left < b.right && b.left < a.right &&
                a.top + 3 < b.bottom && b.top + 3 < a.bottom));
            return [...outside, ...touching].map(([text]) => text.outerHTML);
            }"""
        )
        assert clashes == []
