"""Sizes a study, freezes its plan, reports on it, and packages its evidence."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from msgspec import Struct

from panoptes.analysis.export import Exported, write_package
from panoptes.analysis.planning.freezing import Frozen, freeze_plan
from panoptes.analysis.planning.precision import coders_needed
from panoptes.analysis.planning.sample_size import Power, sample_sizes
from panoptes.analysis.public_coding import refuse_open_rounds
from panoptes.analysis.public_copy import PublicCopy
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
    """Analyse a study, and write `index.html` with its tables and figures.

    A partial or uncoded study gets the parts that exist.

    Args:
        study: The study's folder.
        turn: Keeps one turn of each conversation, counting from 0. Without it, `turn` is a factor.
        cluster: What to cluster errors by: a factor, `vignette` or `response`. It overrides
            `cluster` and `sampled` in `study.toml`.
        out: The folder to write to. By default, the study's `derived/report`.
        on_progress: Is told of each step as it starts.

    Returns:
        The page's path, the findings and the main tables.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> made = panoptes.report("study")
        >>> made.page.name, made.responses
        ('index.html', 20)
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
    """Build the table of `tidy.csv`, with its types, and write nothing.

    Args:
        study: The study's folder.
        turn: Keeps one turn of each conversation, counting from 0. Without it, `turn` is a factor.

    Returns:
        A row for each response, with its factors, usage, cost, each coder's codes and the final
        code.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> panoptes.tidy("study").groupby("model").size().to_dict()
        {'heron': 10, 'kestrel': 10}
    """
    from panoptes.analysis.dataset import load_dataset
    from panoptes.analysis.tidy import tidy_table

    return tidy_table(load_dataset(load_snapshot(study), turn=turn, cluster="vignette"))


def power(study: str | Path, effect: float) -> Power:
    """Find the epochs, items and dollars that give an 80% chance of finding an effect.

    The tests are the study's primary ones, or else each factor's. Coded answers in the log serve as
    the pilot. This calls nothing.

    Args:
        study: The study's folder.
        effect: The effect's size, in the outcome's units: 0.1 is ten points of a rate.

    Returns:
        For each test, its power as planned and the smallest designs that reach the target.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> 0 < panoptes.power("study", 0.2).tests[0].planned.power < 1
        True
    """
    if not effect > 0:
        raise InputError(f"the effect is {effect}", fix="Give its size, more than 0.")
    snapshot = load_snapshot(study)
    opened, design = snapshot.study, snapshot.design
    require_vignettes(opened, design)
    one_more = dict.fromkeys(opened.spec.models, opened.spec.epochs + 1)
    costs = EMBEDDED.estimate(opened.job(plan(opened, design, one_more))).models.values()
    each = [cost.expected_usd / cost.to_do for cost in costs if cost.expected_usd is not None]
    usd_per_epoch = sum(each) * len(design) if len(each) == len(costs) else None
    return sample_sizes(snapshot, effect, usd_per_epoch)


def freeze(study: str | Path, *, precision: float | None = None) -> Frozen:
    """Record the design, codebook and declared analysis, and write `preregistration.md`.

    The report then lists every deviation from them.

    Args:
        study: The study's folder.
        precision: Declares that the run will stop at intervals of this half-width.

    Returns:
        When the plan was frozen, how many answers there were, and the path of the text to register.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> panoptes.freeze("study").preregistration.name
        'preregistration.md'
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

    Returns:
        The package's path, counts and SHA-256, and each person's pseudonym.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> panoptes.export("study", "package.zip").responses
        20
    """
    snapshot = load_snapshot(study)
    if Path(to).suffix.lower() != ".zip" or Path(to).is_dir():
        raise InputError("a package is a zip file", where=to, fix="Name it FILE.zip.")
    snapshot.require_answers()
    if not unblind:
        refuse_open_rounds(snapshot)
    from panoptes.analysis.dataset import collector_paused
    from panoptes.analysis.report import write_report

    with collector_paused(), TemporaryDirectory() as folder, TemporaryDirectory() as scratch:
        on_progress("Leaving out what is private")
        root = Path(folder, snapshot.study.root.resolve().name)  # a report may be titled by it
        copy = PublicCopy(snapshot, root)
        made = write_report(
            copy.snapshot, Path(scratch, "report"), turn=None, cluster=None, on_progress=on_progress
        )
        on_progress("Writing the package")
        return write_package(copy, made.tables["effects"], Path(scratch), Path(to))
