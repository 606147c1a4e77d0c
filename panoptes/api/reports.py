"""Reports: what moved each model's decisions, and how far the coding can be trusted."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from panoptes.study.folder import open_study

if TYPE_CHECKING:
    from pandas import DataFrame


class Report(Struct, frozen=True, kw_only=True, eq=False):
    """A report that has been written. The tables are those of the CSV files beside `page`."""

    page: Path
    responses: int
    findings: tuple[str, ...]
    warnings: tuple[str, ...]
    simulated: str | None  # says what was simulated, if anything was
    rates: "DataFrame"
    effects: "DataFrame"
    agreement: "DataFrame"

    def __repr__(self) -> str:
        return f"Report(page={self.page!r}, responses={self.responses}, findings={self.findings})"


def report(
    study: str | Path,
    *,
    turn: int | None = None,
    cluster: str | None = None,
    out: str | Path | None = None,
    on_progress: Callable[[str], None] = lambda step: None,
) -> Report:
    """Analyse a study, and write `index.html`, its tables and its figures to `derived/report/`.

    `turn` keeps one turn of each conversation, counting from 0; without it, `turn` is a factor.
    `cluster` is a factor, "vignette" or "response", and overrides the one in `study.toml`. `out`
    is another folder to write to. `on_progress` is told of each step as it starts. A partial or
    uncoded study gets the parts that exist.
    """
    opened = open_study(study)
    on_progress("Reading the answers and their codes")
    from panoptes.analysis.dataset import load_dataset

    data = load_dataset(opened, turn=turn, cluster=cluster)
    on_progress(f"Analysing {len(data.answers):,} responses")
    from panoptes.analysis import cautions, findings, output, page, trust
    from panoptes.analysis.results import analyse
    from panoptes.analysis.tidy import tidy_table

    results = analyse(data)
    on_progress("Drawing the figures")
    charts = page.draw(results)
    on_progress("Writing the report")
    folder = opened.derived / "report" if out is None else Path(out)
    html = page.render(results, charts)
    found = (*findings.what_moved(results), *trust.how_far_to_trust(results))
    return Report(
        page=output.write_report(folder, results, tidy_table(data), charts, html),
        responses=len(data.answers),
        findings=tuple(map(str, found)),
        warnings=tuple(cautions.warnings(results)),
        simulated=cautions.simulation(data),
        rates=results.rates,
        effects=results.effects,
        agreement=results.agreement,
    )


def tidy(study: str | Path, *, turn: int | None = None) -> "DataFrame":
    """A row per response, with its factors, usage, cost, each coder's codes and the final code.

    This is `tidy.csv`, with its types. Nothing is written.
    """
    from panoptes.analysis.dataset import load_dataset
    from panoptes.analysis.tidy import tidy_table

    return tidy_table(load_dataset(open_study(study), turn=turn, cluster="vignette"))
