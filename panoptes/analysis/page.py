"""`index.html`: the whole report in one file, which needs no network."""

import re
from base64 import b64encode
from datetime import UTC, datetime
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from msgspec import Struct

from panoptes.analysis import cautions, figures, methods, overview, tables, wording
from panoptes.analysis.agreement import FLOOR
from panoptes.analysis.browser import browsable
from panoptes.analysis.choices.tables import worths_table
from panoptes.analysis.findings import Finding
from panoptes.analysis.groups import count
from panoptes.analysis.intervals import headline_scope
from panoptes.analysis.people import section as people
from panoptes.analysis.results import Results
from panoptes.analysis.scales import section as scales
from panoptes.analysis.svg import data_url
from panoptes.analysis.trust import Note, scope_note, trust_notes, warning_note
from panoptes.core.text import counted

_TONES = ("warning", "limit", "neutral", "good")
_HEADINGS = {
    "primary": "What the study set out to test",
    "moved": "What moved the answers",
    "cannot_tell": "What the data cannot tell",
    "no_clear_effect": "What had no clear effect",
}


class Summary(Struct, frozen=True, kw_only=True):
    """What a report says in words, on its page and in a terminal."""

    simulated: str | None
    scope: Note | None
    sentences: tuple[str, ...]  # the findings, and then `trust`
    trust: list[Note]
    warnings: list[str]

    @property
    def notes(self) -> list[Note]:
        """Everything that bears on trust, the gravest first."""
        notes = [*map(warning_note, self.warnings), *filter(None, [self.scope]), *self.trust]
        return sorted(notes, key=lambda note: _TONES.index(note.tone))


def summarise(results: Results) -> Summary:
    told = sorted([*results.told, *results.people.findings], key=lambda one: not one.primary)
    labels = ("Exploratory: ", "Primary: ") if any(one.primary for one in told) else ("", "")
    trust = [*scales.notes(results), *trust_notes(results)]
    return Summary(
        simulated=cautions.simulation(results.data),
        scope=scope_note(results) if results.coded or results.choices else None,
        sentences=(
            *(labels[finding.primary] + finding.text for finding in told),
            *results.people.remarks,
            *(description.text for description in results.descriptions),
            *(note.text for note in trust),
        ),
        trust=trust,
        warnings=cautions.warnings(results),
    )


def render(results: Results, summary: Summary, drawn: figures.Figures) -> str:
    """Return the page."""
    environment = Environment(
        loader=PackageLoader("panoptes.analysis"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    anchors = {id(finding): f"finding-{n}" for n, finding in enumerate(results.findings, 1)}
    environment.filters |= {"data_url": data_url, "commands": _commands, "counted": counted}
    environment.filters["anchor"] = lambda finding: anchors[id(finding)]
    environment.globals["verdicts"] = overview.VERDICTS
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    data, script, grid = results.data, _asset("report.js"), overview.verdict_grid(results)
    titles = [family.spec.title for family in data.design.families]
    return environment.get_template("report.html").render(
        title=titles[0] if len(titles) == 1 and titles[0] else data.study.root.resolve().name,
        made=datetime.now(UTC),
        css=Markup(_asset("report.css")),
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        results=results,
        data=data,
        labels=results.labels,
        summary=summary,
        grid=grid,
        sections=_sections(results, grid),
        drawn=drawn,
        answers=browsable(data),
        floor=FLOOR,
        limits=cautions.limits(results),
        scope=wording.SCOPES[headline_scope(data.layout)],
        vignettes=count(data.layout.vignettes),
        figures=figures,
        methods=methods,
        overview=overview,
        people=people,
        scales=scales,
        tables=tables,
        wording=wording,
        worths_table=worths_table,
    )


def _sections(results: Results, grid: overview.Grid) -> dict[str, list[Finding]]:
    """Return, under their headings, the findings that are told or that a cell leads to."""
    shown = set(map(id, [*results.told, *grid.findings]))
    sections: dict[str, list[Finding]] = {heading: [] for heading in _HEADINGS.values()}
    factors = [factor.name for factor in (*results.layout.factors, results.layout.model)]
    places = {name: place for place, name in enumerate(factors)}
    codes = {judged.code.name: place for place, judged in enumerate(results.measured)}

    def place(finding: Finding) -> tuple[int, int, bool]:  # as in the grid
        return places.get(finding.factor, 0), codes[finding.code], not finding.is_main

    others = (one for one in results.findings if id(one) in shown and not one.primary)
    sections[_HEADINGS["primary"]] += (one for one in results.findings if one.primary)
    for finding in sorted(others, key=place):
        sections[_HEADINGS[finding.verdict]].append(finding)
    return {heading: found for heading, found in sections.items() if found}


def _asset(name: str) -> str:
    return (files("panoptes.analysis") / "templates" / name).read_text(encoding="utf-8")


def _commands(text: str) -> Markup:
    """Return `text` with what is in backticks set as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))
