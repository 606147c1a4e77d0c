"""Where `run --precision` stopped each model. The epochs that it skipped are no longer planned."""

from datetime import UTC, datetime

from msgspec import Struct

from panoptes.core.identity import fingerprint, model_hash
from panoptes.core.records import LOG_VERSION
from panoptes.core.spelling import counted
from panoptes.study.folder import Study
from panoptes.study.logs.durable import append_lines
from panoptes.study.logs.reader import Tail
from panoptes.study.specs.hashes import family_hashes


class Stop(Struct, frozen=True, kw_only=True):
    """A line of `logs/stops.jsonl`. It holds while the plan is the one that it was made under."""

    v: int = LOG_VERSION
    at: datetime
    plan: str
    epochs: int
    precision: float


def current_stops(study: Study) -> dict[str, Stop]:
    """By the model's name."""
    logged = {stop.plan: stop for stop in Tail(study.logs.path("stops"), Stop).read()}
    plans = _plans(study) if logged else {}
    return {name: logged[plan] for name, plan in plans.items() if plan in logged}


def planned_epochs(study: Study) -> dict[str, int]:
    stopped = {name: stop.epochs for name, stop in current_stops(study).items()}
    return dict.fromkeys(study.spec.models, study.spec.epochs) | stopped


def record_stop(study: Study, name: str, epochs: int, precision: float) -> None:
    last = current_stops(study).get(name)
    if not (last and last.epochs == epochs and last.precision <= precision):
        now, plan = datetime.now(UTC), _plans(study)[name]
        stop = Stop(at=now, plan=plan, epochs=epochs, precision=precision)
        append_lines(study.logs.path("stops"), [stop])


def stop_notices(study: Study) -> list[str]:
    """The same sentences for `status` and for the report's methods."""
    return [
        f"{name} stopped after {stop.epochs:,} of at most {counted(study.spec.epochs, 'epoch')}, "
        f"once its primary effects had intervals of \N{PLUS-MINUS SIGN}{stop.precision:g} or less."
        for name, stop in current_stops(study).items()
    ]


def _plans(study: Study) -> dict[str, str]:
    spec = study.spec
    shared = family_hashes(study), spec.epochs, spec.seed
    return {name: fingerprint(shared, model_hash(model)) for name, model in spec.models.items()}
