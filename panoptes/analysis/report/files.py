"""A report's folder: its tables as CSV, its figures as SVG, and its page."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd

from panoptes.analysis.data.tidy import tidy_table
from panoptes.analysis.report.figures.charts import KINDS, Charts
from panoptes.analysis.stats.results import Results
from panoptes.study.logs.durable import NotWritableError, write_whole
from panoptes.study.tables.writer import write_csv

_CHUNK = 5000

_WHAT = "source model outcome factor"
_PAIR = "by by_level by_baseline"
_INTERVAL = "estimate se low high"
_SCOPE = "scope other_se other_low other_high"
_VERDICT = "leading primary clear"
_EFFECT = f"{_INTERVAL} n clusters df p p_holm p_bh code note repeat {_SCOPE} {_VERDICT}"
_EQUIVALENCE = "margin p_equivalence"


def tables(results: Results) -> dict[str, pd.DataFrame]:
    """Every table but the tidy one, by the name of its file."""

    def of(kind: str, columns: str) -> pd.DataFrame:
        own = results.estimates[results.estimates.kind == kind]
        return own[f"{_WHAT} {columns}".split()].reset_index(drop=True)

    layout = results.data.layout
    trends = of("trend", f"level baseline {_EFFECT} {_EQUIVALENCE}")
    width = trends.level.astype(float) - trends.baseline.astype(float)
    tests = of("test", f"by f df1 df p p_holm p_bh code repeat scope {_VERDICT}")
    rest = f"n clusters df code note {_SCOPE} leading"
    return {
        "rates": results.rates,
        "effects": of("effect", f"level baseline {_EFFECT} {_EQUIVALENCE} worst_low worst_high"),
        "trends": trends.assign(slope=trends.estimate / width),
        "interactions": of(
            "interaction", f"level baseline {_PAIR} {_INTERVAL} p {rest} primary {_EQUIVALENCE}"
        ),
        "joint_tests": tests.rename(columns={"df": "df2"}).astype({"df1": int}),
        "means": of("mean", f"level by by_level {_INTERVAL} {rest}"),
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


def write_report(
    folder: Path, results: Results, tables: Mapping[str, pd.DataFrame], charts: Charts, page: str
) -> Path:
    """Every table is written, if only as a header, so that none is left from an older report."""
    try:
        for name, table in {"tidy": tidy_table(results.data), **tables}.items():
            write_csv(folder / f"{name}.csv", list(table.columns), _rows(table))
        for old in (folder / "figures").glob("*.svg"):
            if old.stem.partition("-")[0] in KINDS:
                old.unlink()
        for chart in charts.values():
            write_whole(folder / "figures" / chart.file, chart.svg)
        write_whole(folder / "index.html", page.encode())
    except OSError as error:
        raise NotWritableError(Path(error.filename2 or folder), error) from None
    return folder / "index.html"


def _rows(table: pd.DataFrame) -> Iterator[list[object]]:
    """As Python's own values, a few at a time, since a copy of every answer would be large."""
    for start in range(0, len(table), _CHUNK):
        chunk = table.iloc[start : start + _CHUNK]
        yield from chunk.astype(object).where(chunk.notna(), None).to_numpy().tolist()
