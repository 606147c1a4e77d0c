"""`index.html`: the whole report in one file, which needs no network."""

import re
from base64 import b64encode
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from matplotlib.figure import Figure
from msgspec import Struct

from panoptes.analysis import cautions, methods, tables, wording
from panoptes.analysis.agreement import FLOOR
from panoptes.analysis.browser import browsable
from panoptes.analysis.figures.estimates import agreement_figure, effects_figure, sources_figure
from panoptes.analysis.figures.heat import MAX_MODELS, grid_factors, heat_figure
from panoptes.analysis.findings import what_moved
from panoptes.analysis.results import Results
from panoptes.analysis.style import PAGE_WIDTH, VERMILION, data_url, styled, to_svg
from panoptes.analysis.trust import how_far_to_trust
from panoptes.core.spelling import counted

MAX_DRAWN = 12  # codes; the tables and the CSV files have the others too


class Chart(Struct, frozen=True):
    file: str
    svg: bytes
    width: float  # as a share of the page


def draw(results: Results) -> dict[tuple[str, str], Chart]:
    """Every chart, by its kind and code."""
    charts, stems = {}, set()
    simulated = cautions.simulation(results.data)
    with styled():
        for kind, code, figure in _figures(results):
            if figure is None:
                continue
            if simulated:  # a figure travels without its page
                figure.text(0.01, 0.08 / figure.get_figheight(), "Simulated data", color=VERMILION)
            stem = "-".join(filter(None, (kind, re.sub(r"\W+", "_", code)[:60])))
            while stem.casefold() in stems:
                stem += "_"
            stems.add(stem.casefold())
            width = figure.get_figwidth() / PAGE_WIDTH
            charts[kind, code] = Chart(f"{stem}.svg", to_svg(figure), width)
    return charts


def _figures(results: Results) -> Iterator[tuple[str, str, Figure | None]]:
    for marks in results.coded[:MAX_DRAWN]:
        yield "effects", marks.code.name, effects_figure(results, marks)
        yield "rates", marks.code.name, heat_figure(results, marks)
        yield "corrected", marks.code.name, sources_figure(results, marks)
    yield "agreement", "", agreement_figure(results)


def render(results: Results, charts: Mapping[tuple[str, str], Chart]) -> str:
    environment = Environment(
        loader=PackageLoader("panoptes.analysis"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"data_url": data_url, "commands": _commands, "counted": counted}
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    data, script = results.data, _asset("report.js")
    titles = [family.spec.title for family in data.design.families]
    return environment.get_template("report.html").render(
        title=titles[0] if len(titles) == 1 and titles[0] else data.study.root.resolve().name,
        made=datetime.now(UTC),
        css=Markup(_asset("report.css")),
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        results=results,
        data=data,
        charts=charts,
        answers=browsable(data),
        floor=FLOOR,
        most_models=MAX_MODELS,
        grid_factors=grid_factors,
        cautions=cautions,
        moved=what_moved(results),
        trust=how_far_to_trust(results),
        methods=methods,
        tables=tables,
        wording=wording,
    )


def _asset(name: str) -> str:
    return (files("panoptes.analysis") / "templates" / name).read_text(encoding="utf-8")


def _commands(text: str) -> Markup:
    """`text` with what is in backticks set as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))
