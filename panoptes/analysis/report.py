"""Writing a report's folder: its tables as CSV, its figures as SVG, and its page.

The page, `index.html`, holds the whole report in one file, and needs no network.
"""

import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from hashlib import sha256
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from msgspec import Struct

from panoptes.analysis import figures, methods, overview, tables, wording
from panoptes.analysis import scale_section as scales
from panoptes.analysis.agreement import FLOOR
from panoptes.analysis.browser import browsable
from panoptes.analysis.choices.worths import all_worths
from panoptes.analysis.dataset import collector_paused, load_dataset
from panoptes.analysis.figures import KINDS, Figures, draw
from panoptes.analysis.findings import Finding, findings_table
from panoptes.analysis.groups import count
from panoptes.analysis.intervals import headline_scope
from panoptes.analysis.people import section as people
from panoptes.analysis.results import Results, analyse
from panoptes.analysis.scale_tables import items_table
from panoptes.analysis.svg import data_url
from panoptes.analysis.tidy import tidy_table
from panoptes.analysis.trust import (
    Note,
    scope_note,
    simulation_notice,
    trust_notes,
    warning_note,
    warnings,
)
from panoptes.core.text import counted
from panoptes.dataset.snapshot import Snapshot
from panoptes.study.files import NotWritableError, replacing, write_whole
from panoptes.study.tables import inert

PAGE = "index.html"
_CHUNK = 200  # rows

_WHAT = "source model outcome factor"
_PAIR = "by by_level by_baseline"
_INTERVAL = "estimate se low high"
_SCOPE = "scope other_se other_low other_high"
_VERDICT = "leading primary clear"
_EFFECT = f"{_INTERVAL} n clusters df p p_holm p_bh code note repeat {_SCOPE} {_VERDICT}"
_BOUNDS = "worst_low worst_high readable_low readable_high"
_RANGE = "lowest highest same_sign out_of over"
_EQUIVALENCE = "margin p_equivalence"

_TONES = ("warning", "limit", "neutral", "good")
_HEADINGS = {
    "primary": "What the study set out to test",
    "moved": "What moved the answers",
    "cannot_tell": "What the data cannot tell",
    "no_clear_effect": "What had no clear effect",
}


class ReportText(Struct, frozen=True, kw_only=True):
    """What a report says in words, on its page and in a terminal."""

    simulated: str | None
    scope: Note | None
    sentences: tuple[str, ...]  # the findings, and then `trust`
    trust: list[Note]
    warnings: list[str]

    @property
    def notes(self) -> list[Note]:
        """The warnings and the notes on generalisation and reliability, the most serious first."""
        notes = [*map(warning_note, self.warnings), *filter(None, [self.scope]), *self.trust]
        return sorted(notes, key=lambda note: _TONES.index(note.tone))


class WrittenReport(Struct, frozen=True, kw_only=True):
    """A report that is on disk: its page's path, what it says, and its tables."""

    page: Path
    responses: int
    summary: ReportText
    tables: dict[str, pd.DataFrame]


@collector_paused()
def write_report(
    snapshot: Snapshot,
    folder: Path,
    *,
    turn: int | None,
    cluster: str | None,
    on_progress: Callable[[str], None],
) -> WrittenReport:
    """Analyse a study and write its report into `folder`. `panoptes.report` has the options."""
    data = load_dataset(snapshot, turn=turn, cluster=cluster)
    on_progress(f"Analysing {len(data.answers):,} responses")
    results = analyse(data)
    on_progress("Writing the report")
    summary, tables = summarise(results), csv_tables(results)
    drawn = draw(results, simulated=bool(summary.simulated))
    page = render_page(results, summary, drawn)
    try:
        _write_files(folder, {"tidy": tidy_table(data), **tables}, drawn, page)
    except OSError as error:
        raise NotWritableError(Path(error.filename2 or folder), error) from None
    return WrittenReport(
        page=folder / PAGE, responses=len(data.answers), summary=summary, tables=tables
    )


def csv_tables(results: Results) -> dict[str, pd.DataFrame]:
    """Return every table of a report but the tidy one, by the name of its CSV file."""

    def rows_of(kind: str, columns: str) -> pd.DataFrame:
        own = results.estimates[results.estimates.kind == kind]
        return own[f"{_WHAT} {columns}".split()].reset_index(drop=True)

    def with_ranges(kind: str, columns: str) -> pd.DataFrame:
        table = rows_of(kind, f"level baseline {_EFFECT} {columns} {_RANGE}")
        return table.astype(dict.fromkeys(("same_sign", "out_of"), "Int64"))

    layout = results.data.layout
    trends = with_ranges("trend", _EQUIVALENCE)
    width = trends.level.astype(float) - trends.baseline.astype(float)
    tests = rows_of("test", f"by f df1 df p p_holm p_bh code repeat scope {_VERDICT}")
    rest = f"n clusters df code note {_SCOPE} leading"
    return {
        "findings": findings_table([*results.findings, *results.people.findings]),
        "rates": results.rates,
        "effects": with_ranges("effect", f"{_EQUIVALENCE} {_BOUNDS}"),
        "trends": trends.assign(slope=trends.estimate / width),
        "interactions": rows_of(
            "interaction", f"level baseline {_PAIR} {_INTERVAL} p {rest} primary {_EQUIVALENCE}"
        ),
        "joint_tests": tests.rename(columns={"df": "df2"}).astype({"df1": int}),
        "means": rows_of("mean", f"level by by_level {_INTERVAL} {rest}"),
        "worths": all_worths([one.worths for one in results.choices.values()]),
        "scales": results.scales,
        "items": items_table(results.data, results.frame),
        "distances": results.people.distances,
        "comparisons": results.people.points,
        "agreement": results.agreement,
        "confusion": results.confusion,
        "consistency": results.consistency,
        "sensitivity": results.sensitivity,
        "missing": results.missing,
        "levels": pd.DataFrame(
            [(f.name, level) for f in (layout.model, *layout.factors) for level in f.levels],
            columns=["factor", "level"],
        ),
    }


def _write_files(
    folder: Path, tables: Mapping[str, pd.DataFrame], figures: Figures, page: str
) -> None:
    """Write a report's tables, figures and page, in place of any older report's.

    An empty table is written as its header, so that no stale one is left.
    """
    for name, table in tables.items():
        write_table(folder / f"{name}.csv", table)
    for old in (folder / "figures").glob("*.svg"):
        if old.stem.partition("-")[0] in KINDS:
            old.unlink()
    for figure in figures.values():
        write_whole(folder / "figures" / figure.file, figure.svg)
    write_whole(folder / PAGE, page.encode())


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write a table as CSV, with the bytes that `write_csv` gives but five times as fast.

    It formats a column at a time. Rows go out in chunks, since a copy of every answer is large.
    """
    columns = [_csv_fields(column) for _, column in table.items()]
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.write(f"{','.join(map(_csv_field, table.columns))}\r\n".encode())
        rows = map(",".join, zip(*columns, strict=True))
        while chunk := list(islice(rows, _CHUNK)):
            file.write("\r\n".join([*chunk, ""]).encode())


def _csv_fields(column: "pd.Series[Any]") -> Iterable[str]:
    """Return a column as CSV fields. Each distinct value is formatted once, where they repeat."""
    if column.dtype == object:  # its values may be of several types, or long texts
        return map(_csv_field, column.where(column.notna(), None).tolist())
    codes, values = pd.factorize(column)
    if isinstance(values, pd.DatetimeIndex):  # as `str` would write them in UTC, and far faster
        times = np.datetime_as_string(values.tz_convert(None).to_numpy(), "us").tolist()
        distinct = [f"{time.replace('T', ' ').removesuffix('.000000')}+00:00" for time in times]
    else:
        distinct = list(map(_csv_field, values.tolist()))
    fields: list[str] = np.array([*distinct, ""], dtype=object)[codes].tolist()
    return fields


def _csv_field(value: object) -> str:
    """Return one value as a CSV field, quoted if need be, that no spreadsheet runs as a formula."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = inert(value)
    if "," in text or "\n" in text or '"' in text or "\r" in text:
        return '"' + text.replace('"', '""') + '"'
    return text


def summarise(results: Results) -> ReportText:
    """Return a report's sentences, notes and warnings, for its page and for a terminal."""
    told = sorted([*results.told, *results.people.findings], key=lambda one: not one.primary)
    labels = ("Exploratory: ", "Primary: ") if any(one.primary for one in told) else ("", "")
    trust = [*scales.notes(results), *trust_notes(results)]
    return ReportText(
        simulated=simulation_notice(results.data),
        scope=scope_note(results) if results.coded or results.choices else None,
        sentences=(
            *(labels[finding.primary] + finding.text for finding in told),
            *results.people.remarks,
            *(description.text for description in results.descriptions),
            *(note.text for note in trust),
        ),
        trust=trust,
        warnings=warnings(results),
    )


def render_page(results: Results, summary: ReportText, drawn: figures.Figures) -> str:
    """Return the HTML of `index.html`, with its figures, styles and script inside it."""
    environment = Environment(
        loader=PackageLoader("panoptes.analysis"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    anchors = {id(finding): f"finding-{n}" for n, finding in enumerate(results.findings, 1)}
    environment.filters |= {"data_url": data_url, "commands": _with_code_tags, "counted": counted}
    environment.filters["anchor"] = lambda finding: anchors[id(finding)]
    environment.globals["verdicts"] = overview.VERDICTS
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    data, script, grid = results.data, _read_asset("report.js"), overview.verdict_grid(results)
    titles = [family.spec.title for family in data.design.families]
    return environment.get_template("report.html").render(
        title=titles[0] if len(titles) == 1 and titles[0] else data.study.root.resolve().name,
        made=datetime.now(UTC),
        css=Markup(_read_asset("report.css")),
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        results=results,
        data=data,
        labels=results.labels,
        summary=summary,
        grid=grid,
        sections=_findings_by_heading(results, grid),
        drawn=drawn,
        answers=browsable(data),
        floor=FLOOR,
        limits=methods.design_limits(results),
        scope=wording.SCOPES[headline_scope(data.layout)],
        vignettes=count(data.layout.vignettes),
        figures=figures,
        methods=methods,
        overview=overview,
        people=people,
        scales=scales,
        tables=tables,
        wording=wording,
    )


def _findings_by_heading(results: Results, grid: overview.VerdictGrid) -> dict[str, list[Finding]]:
    """Return the findings that the page spells out, under the headings of their verdicts."""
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


def _read_asset(name: str) -> str:
    """Return the text of the page's stylesheet or script, from the templates' folder."""
    return (files("panoptes.analysis") / "templates" / name).read_text(encoding="utf-8")


def _with_code_tags(text: str) -> Markup:
    """Return `text` escaped as HTML, with what is in backticks set in `<code>`."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))
