"""Where `run --precision` stopped each model. The epochs that it skipped are no longer planned.

A stop says two things. That the later epochs are not to be bought holds until `epochs`, the seed or
a family changes. That the primary effects were precise enough holds only while they are the same
effects, read in the same way.
"""

import tomllib
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec import Struct

from panoptes.core.calls import LogName
from panoptes.core.errors import InputError
from panoptes.core.records import LOG_VERSION, Rehearsal, fingerprint, model_hash
from panoptes.core.text import counted
from panoptes.study.files import append_lines, named_file, read_text
from panoptes.study.folder import SPEC_NAME, Study, family_hashes
from panoptes.study.log_writer import decisions
from panoptes.study.logs import run_records

Table = dict[str, Any]

# The keys of a test, a code or a coder that change no interval.
_IMMATERIAL = ("margin", "label", "value_labels", "limits", "pool", "price", "cache", "timeout")


class Stop(Struct, frozen=True, kw_only=True):
    """A line of `logs/stops.jsonl`: the epochs at which a model was stopped.

    A later line with the same `plan` replaces it.
    """

    v: int = LOG_VERSION
    at: datetime
    plan: str
    epochs: int
    precision: float
    reached: bool = True  # false where a run went past a stop, and has yet to make another
    tests: str | None = None  # the hash of what was precise enough; release 0.2 wrote none


class Stops:
    """A study's recorded stops that still hold under its present specs.

    A stop that rested on simulated answers lapses when their rehearsal has ended, or is `ending`.
    """

    def __init__(self, study: Study, ending: Iterable[Rehearsal] = ()) -> None:
        self._study = study
        shared = family_hashes(study), study.spec.epochs, study.spec.seed
        models = study.spec.models.items()
        self._plans = {name: fingerprint(shared, model_hash(model)) for name, model in models}
        self._tests = _current_tests(study)
        logged = {stop.plan: stop for stop in decisions(study.logs, "stops", Stop)}
        self._rehearsals = [
            each
            for each in (*decisions(study.logs, "rehearsals", Rehearsal), *ending)
            if each.was_all
        ]
        self.by_model = {
            name: stop
            for name, plan in self._plans.items()
            if (stop := logged.get(plan)) and not self._was_rehearsed(stop, "responses", name)
        }

    def epochs_of(self, name: str) -> int:
        """Return how many epochs a model is to have."""
        return self.by_model[name].epochs if name in self.by_model else self._study.spec.epochs

    def precision_of(self, name: str) -> float | None:
        """Return the precision that a model's present primary effects are known to have reached."""
        stop = self.by_model.get(name)
        if stop is None or not stop.reached or self._was_rehearsed(stop, "coders"):
            return None
        tests = stop.tests or _tests_when(self._study, stop.at)
        return stop.precision if tests in (self._tests, None) else None

    def record(self, name: str, epochs: int, precision: float, *, reached: bool) -> None:
        """Log how many `epochs` a model is to have, and whether they `reached` the precision."""
        stop = Stop(
            at=datetime.now(UTC),
            plan=self._plans[name],
            epochs=epochs,
            precision=precision,
            reached=reached,
            tests=self._tests,
        )
        append_lines(self._study.logs.path("stops"), [stop])
        self.by_model[name] = stop

    def _was_rehearsed(self, stop: Stop, log: LogName, name: str | None = None) -> bool:
        """Return whether a stop was decided on simulated lines of `log`, since set aside."""
        model = name and self._study.spec.models[name].model
        later = (each for each in self._rehearsals if each.log == log and each.at > stop.at)
        return any(model in (each.model, None) for each in later)


def current_stops(study: Study, ending: Iterable[Rehearsal] = ()) -> dict[str, Stop]:
    """Return the stop of each model that has one under the present plan, by its name."""
    return Stops(study, ending).by_model if study.logs.path("stops").exists() else {}


def planned_epochs(study: Study, ending: Iterable[Rehearsal] = ()) -> dict[str, int]:
    """Return how many epochs each model is to have, by its name."""
    stopped = {name: stop.epochs for name, stop in current_stops(study, ending).items()}
    return dict.fromkeys(study.spec.models, study.spec.epochs) | stopped


def stop_notices(study: Study) -> list[str]:
    """Return a sentence about each stop, the same for `status` and for the report's methods."""
    if not study.logs.path("stops").exists():
        return []
    stops, most, notices = Stops(study), study.spec.epochs, []
    for name, stop in stops.by_model.items():
        epochs = f"{stop.epochs:,} of at most {counted(most, 'epoch')}"
        target = f"intervals of \N{PLUS-MINUS SIGN}{stop.precision:g}"
        if stops.precision_of(name):
            notices.append(
                f"{name} stopped after {epochs}, once its primary effects had {target} or less."
            )
        elif stop.epochs < most and stop.reached:
            notices.append(
                f"{name} stopped after {epochs}. The primary tests, their codes or their coders "
                "have changed since, so no precision is claimed for them."
            )
        elif stop.epochs < most:
            notices.append(
                f"{name} has {epochs} planned, and its primary effects have not been shown to "
                f"reach {target}."
            )
    return notices


def _current_tests(study: Study) -> str:
    """Return the hash of the primary tests as the study's files have them now."""
    codebook = named_file(study.root, study.spec.codebook) if study.spec.codebook else None
    return _tests_hash(_table(study.path), _table(codebook))


def _tests_when(study: Study, at: datetime) -> str | None:
    """Return the hash of the primary tests as they were in the last run begun before `at`.

    It is `None` if that run's copies of the specs are missing.
    """
    for run in reversed(run_records(study.logs)):
        if run.started_at <= at:
            kept = {
                name: study.logs.folder / "runs" / "specs" / f"{digest}.toml"
                for name, digest in run.specs.items()
            }
            spec = _table(kept.get(SPEC_NAME))
            codebook = _table(kept.get(Path(spec.get("codebook", "")).as_posix()))
            return _tests_hash(spec, codebook) if spec and codebook else None
    return None


def _tests_hash(spec: Table, codebook: Table) -> str:
    """Return a hash of the primary tests, of their codes, and of the coders that read those.

    It is of the files' own words, so that a later release's new defaults do not change it.
    """
    analysis = dict(spec.get("analysis", {}))
    tests = sorted(fingerprint(_material(test)) for test in analysis.get("primary", ()))
    names = {test["outcome"].partition("=")[0] for test in analysis.pop("primary", ())}
    codes = {name: _material(codebook.get("codes", {}).get(name, {})) for name in names}
    coders = spec.get("coders", {}).values()
    rules = [
        (name, coder["rules"][name], coder.get("turn"))
        for coder in coders
        for name in sorted(names.intersection(coder.get("rules", ())))
    ]
    models: list[object] = []
    if names.difference(name for name, _, _ in rules):
        models = [codebook.get("instructions"), *(_material(c) for c in coders if "model" in c)]
    return fingerprint(analysis, tests, codes, rules, models)


def _material(table: Table) -> Table:
    """Return a TOML table without the keys that cannot affect a confidence interval."""
    return {key: value for key, value in table.items() if key not in _IMMATERIAL}


def _table(path: Path | None) -> Table:
    """Return what a TOML file says. One that is missing or broken says nothing."""
    with suppress(InputError, OSError, tomllib.TOMLDecodeError):
        return tomllib.loads(read_text(path)) if path else {}
    return {}
