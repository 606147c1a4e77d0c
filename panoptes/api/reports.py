"""Reports: what moved each model's decisions, and how far the coding can be trusted."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from msgspec import Struct

from panoptes.analysis.export import Exported, write_package
from panoptes.analysis.planning.freezing import Frozen, freeze_plan
from panoptes.analysis.planning.precision import coders_needed
from panoptes.analysis.planning.sample_size import Power, sample_sizes
from panoptes.analysis.public_copy import PublicCopy, refuse_open_rounds
from panoptes.core.errors import InputError
from panoptes.dataset.checks import require
from panoptes.dataset.snapshot import load_snapshot
from panoptes.dispatch.engine import EMBEDDED
from panoptes.generation.design import require_vignettes
from panoptes.generation.plan import plan

if TYPE_CHECKING:
    from pandas import DataFrame


class Report(Struct, frozen=True, kw_only=True, eq=False):
    """A report that has been written. The tables are those of the CSV files beside `page`."""

    page: Path
    responses: int
    findings: tuple[str, ...]
    warnings: tuple[str, ...]
    simulated: str | None  # says what was simulated, if anything was
    scope: str | None  # says what the intervals speak of, if there are any
    rates: "DataFrame"
    effects: "DataFrame"
    interactions: "DataFrame"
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
    `cluster` is a factor, "vignette" or "response", and overrides `cluster` and `sampled` in
    `study.toml`. `out` is another folder to write to. `on_progress` is told of each step as it
    starts. A partial or uncoded study gets the parts that exist.
    """
    snapshot = load_snapshot(study)
    on_progress("Reading the answers and their codes")
    from panoptes.analysis.report import write_report

    folder = snapshot.study.derived / "report" if out is None else Path(out)
    written = write_report(snapshot, folder, turn=turn, cluster=cluster, on_progress=on_progress)
    summary, tables = written.summary, written.tables
    return Report(
        page=written.page,
        responses=written.responses,
        findings=summary.sentences,
        warnings=tuple(summary.warnings),
        simulated=summary.simulated,
        scope=summary.scope.text if summary.scope else None,
        **{name: tables[name] for name in ("rates", "effects", "interactions", "agreement")},
    )


def tidy(study: str | Path, *, turn: int | None = None) -> "DataFrame":
    """A row per response, with its factors, usage, cost, each coder's codes and the final code.

    This is `tidy.csv`, with its types. Nothing is written.
    """
    from panoptes.analysis.dataset import load_dataset
    from panoptes.analysis.tidy import tidy_table

    return tidy_table(load_dataset(load_snapshot(study), turn=turn, cluster="vignette"))


# JOINED From a pilot to a paper: size the study, freeze its plan, and package its evidence.


def power(study: str | Path, effect: float) -> Power:
    """The epochs, items and dollars that give an 80% chance of finding an `effect` of this size.

    It is in the outcome's units: 0.1 is ten points of a rate. The tests are the study's primary
    ones, or else each factor's. Coded answers in the log serve as the pilot. This calls nothing.
    """
    if not effect > 0:
        raise InputError(f"the effect is {effect}", fix="Give its size, more than 0.")
    snapshot = load_snapshot(study)
    opened, design = snapshot.study, snapshot.design
    require_vignettes(opened, design)
    one_more = dict.fromkeys(opened.spec.models, opened.spec.epochs + 1)
    costs = EMBEDDED.estimate(opened.job(plan(opened, design, one_more))).models.values()
    each = [cost.expected_usd / cost.to_do for cost in costs if cost.expected_usd is not None]
    return sample_sizes(
        snapshot, effect, sum(each) * len(design) if len(each) == len(costs) else None
    )


def freeze(study: str | Path, *, precision: float | None = None) -> Frozen:
    """Record the design, codebook and declared analysis, and write `preregistration.md`.

    `precision` declares that the run will stop at it. The report then lists every deviation.
    """
    snapshot = load_snapshot(study)
    opened, design = snapshot.study, snapshot.design
    require_vignettes(opened, design)
    plan(opened, design)
    require(snapshot, "freeze")
    if precision is not None:
        coders_needed(design, precision)
    return freeze_plan(snapshot, precision)


def export(
    study: str | Path,
    to: str | Path,
    *,
    unblind: bool = False,
    on_progress: Callable[[str], None] = lambda step: None,
) -> Exported:
    """Write a zip file of the specs, answers, codes, report, a data dictionary and an R script.

    It holds only what is listed as safe to publish, and people have pseudonyms in it. The study
    itself is only read.

    Args:
        study: The study's folder.
        to: The zip file to write.
        unblind: Whether to export although some people have not finished their sheets.
        on_progress: Is told of each step as it starts.
    """
    snapshot = load_snapshot(study)
    if Path(to).suffix.lower() != ".zip" or Path(to).is_dir():
        raise InputError("a package is a zip file", where=to, fix="Name it FILE.zip.")
    snapshot.require_answers()
    if not unblind:
        refuse_open_rounds(snapshot)
    with TemporaryDirectory() as folder, TemporaryDirectory() as scratch:
        on_progress("Leaving out what is private")
        root = Path(folder, snapshot.study.root.resolve().name)  # a report may be titled by it
        copy = PublicCopy(snapshot, root)
        made = report(root, out=Path(scratch, "report"), on_progress=on_progress)
        on_progress("Writing the package")
        return write_package(copy, made.effects, Path(scratch), Path(to))
