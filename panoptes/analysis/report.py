"""A report's folder: its tables as CSV, its figures as SVG, and its page."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct

from panoptes.analysis.choices.worths import all_worths
from panoptes.analysis.dataset import collector_paused, load_dataset
from panoptes.analysis.figures import KINDS, Figures, draw
from panoptes.analysis.findings import findings_table
from panoptes.analysis.page import Summary, render, summarise
from panoptes.analysis.results import Results, analyse
from panoptes.analysis.scales.tables import items_table
from panoptes.analysis.tidy import tidy_table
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


class Written(Struct, frozen=True, kw_only=True):
    """A report that is on disk."""

    page: Path
    responses: int
    summary: Summary
    tables: dict[str, pd.DataFrame]


@collector_paused()
def write_report(
    snapshot: Snapshot,
    folder: Path,
    *,
    turn: int | None,
    cluster: str | None,
    on_progress: Callable[[str], None],
) -> Written:
    """Analyse a study, and write its report into `folder`. The rest is as for `panoptes.report`."""
    data = load_dataset(snapshot, turn=turn, cluster=cluster)
    on_progress(f"Analysing {len(data.answers):,} responses")
    results = analyse(data)
    on_progress("Writing the report")
    summary, tables = summarise(results), csv_tables(results)
    drawn = draw(results, simulated=bool(summary.simulated))
    page = render(results, summary, drawn)
    try:
        _write_files(folder, {"tidy": tidy_table(data), **tables}, drawn, page)
    except OSError as error:
        raise NotWritableError(Path(error.filename2 or folder), error) from None
    return Written(page=folder / PAGE, responses=len(data.answers), summary=summary, tables=tables)


def csv_tables(results: Results) -> dict[str, pd.DataFrame]:
    """Return every table but the tidy one, by the name of its file."""

    def of(kind: str, columns: str) -> pd.DataFrame:
        own = results.estimates[results.estimates.kind == kind]
        return own[f"{_WHAT} {columns}".split()].reset_index(drop=True)

    def ranged(kind: str, columns: str) -> pd.DataFrame:
        table = of(kind, f"level baseline {_EFFECT} {columns} {_RANGE}")
        return table.astype(dict.fromkeys(("same_sign", "out_of"), "Int64"))

    layout = results.data.layout
    trends = ranged("trend", _EQUIVALENCE)
    width = trends.level.astype(float) - trends.baseline.astype(float)
    tests = of("test", f"by f df1 df p p_holm p_bh code repeat scope {_VERDICT}")
    rest = f"n clusters df code note {_SCOPE} leading"
    return {
        "findings": findings_table([*results.findings, *results.people.findings]),
        "rates": results.rates,
        "effects": ranged("effect", f"{_EQUIVALENCE} {_BOUNDS}"),
        "trends": trends.assign(slope=trends.estimate / width),
        "interactions": of(
            "interaction", f"level baseline {_PAIR} {_INTERVAL} p {rest} primary {_EQUIVALENCE}"
        ),
        "joint_tests": tests.rename(columns={"df": "df2"}).astype({"df1": int}),
        "means": of("mean", f"level by by_level {_INTERVAL} {rest}"),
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
    """Write every table, if only as a header, so that none is left from an older report."""
    for name, table in tables.items():
        write_table(folder / f"{name}.csv", table)
    for old in (folder / "figures").glob("*.svg"):
        if old.stem.partition("-")[0] in KINDS:
            old.unlink()
    for figure in figures.values():
        write_whole(folder / "figures" / figure.file, figure.svg)
    write_whole(folder / PAGE, page.encode())


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write the bytes that `write_csv` would, a column at a time, which is five times as fast.

    Rows go out in chunks, since a copy of every answer would be large.
    """
    columns = [_fields(column) for _, column in table.items()]
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.write(f"{','.join(map(_field, table.columns))}\r\n".encode())
        rows = map(",".join, zip(*columns, strict=True))
        while chunk := list(islice(rows, _CHUNK)):
            file.write("\r\n".join([*chunk, ""]).encode())


def _fields(column: "pd.Series[Any]") -> Iterable[str]:
    """Return a column as CSV fields. Each distinct value is formatted once, where they repeat."""
    if column.dtype == object:  # its values may be of several types, or long texts
        return map(_field, column.where(column.notna(), None).tolist())
    codes, values = pd.factorize(column)
    if isinstance(values, pd.DatetimeIndex):  # as `str` would write them in UTC, and far faster
        times = np.datetime_as_string(values.tz_convert(None).to_numpy(), "us").tolist()
        distinct = [f"{time.replace('T', ' ').removesuffix('.000000')}+00:00" for time in times]
    else:
        distinct = list(map(_field, values.tolist()))
    fields: list[str] = np.array([*distinct, ""], dtype=object)[codes].tolist()
    return fields


def _field(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = inert(value)
    if "," in text or "\n" in text or '"' in text or "\r" in text:
        return '"' + text.replace('"', '""') + '"'
    return text
