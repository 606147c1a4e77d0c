"""Runs the whole pipeline on an example study and the simulator."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from panoptes.api.coding import adjudicate, code_auto, load_sheet, make_sheets
from panoptes.api.reports import Report, report
from panoptes.api.runs import run
from panoptes.api.studies import generate, init
from panoptes.coding.returns import Loaded
from panoptes.coding.rounds import Round, RoundFiles, checked_rounds
from panoptes.core.codebook import Codebook
from panoptes.core.errors import InputError, PanoptesError
from panoptes.dataset.snapshot import load_snapshot
from panoptes.dispatch.engine import EMBEDDED, Engine
from panoptes.dispatch.progress import Summary
from panoptes.simulator.ca_geo import can_code, fill_in
from panoptes.study.folder import SPEC_NAME, Study, open_study

_CODER = "judge"


def demo(
    folder: str | Path = "demo",
    *,
    engine: Engine = EMBEDDED,
    on_progress: Callable[[str], None] = lambda step: None,
) -> Report:
    """Write the `ca_geo` study, run it, code it and report on it, with no key.

    The models and the two coders are simulated, and give the same figures every time. Running
    again resumes.

    Args:
        folder: Where to put the study.
        engine: How the calls are made. By default, on threads of this process.
        on_progress: Is told of each step as it starts.

    Returns:
        The study's report.

    Examples:
        >>> import panoptes
        >>> any("moved" in finding for finding in panoptes.demo("demo").findings)
        True
    """
    if not Path(folder, SPEC_NAME).exists():
        init(folder)
    _check_is_simulated(folder)
    # The simulator's nth answer to a prompt is always the same, so calls must keep their order.
    engine = replace(engine, concurrency=engine.concurrency or 1)
    design = generate(folder)
    on_progress(f"Asking {design.models} simulated models about {design.vignettes} vignettes")
    _check_finished(run(folder, engine=engine))
    on_progress("Two simulated coders code half of the answers, blind")
    simulate_coders(folder)
    on_progress("A simulated model codes all of them")
    for summary in code_auto(folder, _CODER, engine=engine).runs:
        _check_finished(summary)
    on_progress("Writing the report")
    return report(folder)


def simulate_coders(study: str | Path, *, sample: int | None = None) -> tuple[Loaded, ...]:
    """Have two simulated people code a `sample`, by default half, of the demo's answers.

    A simulated adjudicator then settles their disagreements. All go through the ordinary sheets,
    are marked as simulated, and give way to real people. Running again finishes what is left.
    """
    snapshot = load_snapshot(study)
    opened, codebook, answers = snapshot.study, snapshot.codebook, snapshot.answers
    if not any(a.record.origin == "simulated" and can_code(a.record.response) for a in answers):
        cause = "simulated coders can read only the simulator's answers to ca_geo"
        raise InputError(cause, where=opened.root, fix="Try them with `panoptes demo`.")
    if not _simulated_rounds(opened, codebook):
        size = sample or (len(answers) + 1) // 2
        make_sheets(study, ["simulated-a", "simulated-b"], sample=size, simulated=True)
    loaded = list(_load_simulated_sheets(opened, codebook))
    if any(sent.round.simulated for sent in snapshot.refreshed().code_table.in_use):
        adjudicate(study, coder="simulated-adjudicator")
    return (*loaded, *_load_simulated_sheets(opened, codebook))


def _simulated_rounds(study: Study, codebook: Codebook) -> list[Round]:
    """Return the rounds that went to simulated coders under the current codebook."""
    rounds = checked_rounds(study, codebook)
    return [r for r in rounds if r.simulated and r.codebook.definitions() == codebook.definitions()]


def _load_simulated_sheets(study: Study, codebook: Codebook) -> Iterator[Loaded]:
    """Fill in and load each simulated sheet that is still out."""
    for round_ in _simulated_rounds(study, codebook):
        files = RoundFiles(study, round_)
        for coder, sheet in files.sheets.items():
            if not files.returns(coder):
                with TemporaryDirectory() as folder:
                    coded = Path(folder, "coded.csv")
                    fill_in(sheet, coded, codebook, is_adjudicator=round_.kind == "adjudicator")
                    yield load_sheet(study.root, coded, coder)


def _check_is_simulated(folder: str | Path) -> None:
    """Refuse a folder that holds any study but the demo's simulated one.

    The demo asks nothing before it spends, and it invents coders.
    """
    spec = open_study(folder).spec
    models = (*spec.models.values(), *spec.coders.values())
    if _CODER not in spec.coders or any(model.provider not in ("sim", "") for model in models):
        fix = "Name a new folder for the demo, or use `panoptes run` on this one."
        raise InputError("this holds a study that is not the demo", where=folder, fix=fix)


def _check_finished(summary: Summary) -> None:
    """Raise an error if one of the demo's runs was interrupted or left cells undone."""
    if summary.ended == "interrupted":
        raise KeyboardInterrupt
    if not summary.complete:
        cause = summary.problems[0].message if summary.problems else summary.ended
        raise PanoptesError(f"the demo stopped early: {cause}", fix="Run it again to continue.")
