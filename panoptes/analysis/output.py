"""Writing a report's folder."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd

from panoptes.analysis.page import Chart
from panoptes.analysis.results import Results
from panoptes.study.logs.durable import NotWritableError, write_whole
from panoptes.study.tables.writer import write_csv

_OURS = ("effects-", "rates-", "corrected-", "agreement.")
_CHUNK = 5000


def write_report(
    folder: Path,
    results: Results,
    tidy: pd.DataFrame,
    charts: Mapping[tuple[str, str], Chart],
    page: str,
) -> Path:
    """Every table is written, if only as a header, so that none is left from an older report."""
    tables = {
        "tidy": tidy,
        "rates": results.rates,
        "effects": results.effects,
        "agreement": results.agreement,
        "confusion": results.confusion,
        "consistency": results.consistency,
        "sensitivity": results.sensitivity,
        "missing": results.missing,
    }
    try:
        for name, table in tables.items():
            write_csv(folder / f"{name}.csv", list(table.columns), _rows(table))
        for old in (folder / "figures").glob("*.svg"):
            if old.name.startswith(_OURS):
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
