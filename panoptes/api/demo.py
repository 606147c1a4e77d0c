"""The whole pipeline, on an example study and the simulator."""

from collections.abc import Callable
from pathlib import Path

from panoptes.api.coding import code_auto, simulate_coders
from panoptes.api.reports import Report, report
from panoptes.api.studies import generate, init
from panoptes.api.sweeps import run
from panoptes.core.errors import InputError, PanoptesError
from panoptes.dispatch.events import Summary
from panoptes.dispatch.runner import EMBEDDED, Engine
from panoptes.study.folder import SPEC_NAME, open_study

_CODER = "judge"


def demo(
    folder: str | Path = "demo",
    *,
    engine: Engine = EMBEDDED,
    on_progress: Callable[[str], None] = lambda step: None,
) -> Report:
    """Write the `ca_geo` study into `folder`, run it, code it and report, with no key.

    The models and the two coders are simulated. Running again resumes.
    """
    if not Path(folder, SPEC_NAME).exists():
        init(folder)
    _check_is_simulated(folder)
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


def _check_is_simulated(folder: str | Path) -> None:
    """The demo asks nothing before it spends, and invents coders: never in a real study."""
    spec = open_study(folder).spec
    models = (*spec.models.values(), *spec.coders.values())
    if _CODER not in spec.coders or any(model.provider not in ("sim", "") for model in models):
        fix = "Name a new folder for the demo, or use `panoptes run` on this one."
        raise InputError("this holds a study that is not the demo", where=folder, fix=fix)


def _check_finished(summary: Summary) -> None:
    if summary.ended == "interrupted":
        raise KeyboardInterrupt
    if not summary.complete:
        cause = summary.problems[0].message if summary.problems else summary.ended
        raise PanoptesError(f"the demo stopped early: {cause}", fix="Run it again to continue.")
