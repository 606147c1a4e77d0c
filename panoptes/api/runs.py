"""Puts a study's vignettes to its models, and watches and steers that run."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from panoptes.core.errors import InputError
from panoptes.core.sources import Job, Source
from panoptes.core.text import choose_from
from panoptes.dataset.answers import disclosure, failed_imports
from panoptes.dataset.checks import check, log_warnings, require
from panoptes.dataset.snapshot import load_snapshot
from panoptes.dispatch.backlog import FailureGroup, failures_of, without_rehearsals
from panoptes.dispatch.engine import EMBEDDED, Engine
from panoptes.dispatch.estimate import Estimate
from panoptes.dispatch.progress import Progress, Summary
from panoptes.dispatch.reporting import status_of
from panoptes.dispatch.run import send_command
from panoptes.generation.design import Design, require_vignettes
from panoptes.generation.plan import plan
from panoptes.generation.stops import planned_epochs, stop_notices
from panoptes.study.folder import SPEC_NAME, logs_of


def run(
    study: str | Path,
    *,
    models: Collection[str] = (),
    engine: Engine = EMBEDDED,
    precision: float | None = None,
) -> Summary:
    """Buy and log every answer that a study lacks. Running again resumes.

    Args:
        study: The study's folder.
        models: Only these models, by their names in `study.toml`. By default, all.
        engine: How the calls are made. By default, on threads of this process.
        precision: Stops each model once its primary effects have intervals of this half-width.

    Returns:
        What was bought and how the run ended. Failed cells raise nothing: see its `complete` and
        `problems`.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> summary.bought, summary.ended
        (20, 'limit')
    """
    design, job = _plan_sweep(study, models, may_add_epochs=precision is not None)
    if precision is None:
        return engine.run(job)
    from panoptes.api.precision import run_to_precision

    return run_to_precision(design, job, engine, precision)


def estimate(
    study: str | Path, *, models: Collection[str] = (), engine: Engine = EMBEDDED
) -> Estimate:
    """Work out what `run` would buy, cost and take. This calls nothing and needs no key.

    Args:
        study: The study's folder.
        models: Only these models, by their names in `study.toml`. By default, all.
        engine: The engine that the run would use. Its `limit` and `batch` change the cost.

    Returns:
        The cells to do, their expected and worst cost and their duration, by model and in all.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> panoptes.estimate("study", models=["heron"]).to_do
        144
    """
    return engine.estimate(_plan_sweep(study, models)[1])


def status(study: str | Path) -> Progress:
    """Count a study's cells that are planned, done and failed, and their cost.

    Args:
        study: The study's folder.

    Returns:
        Those figures, by model and in all, and how the last run ended. During a run, also its
        rates.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> found = panoptes.status("study")
        >>> found.done, found.planned
        (0, 288)
    """
    return next(follow_status(study))


def follow_status(study: str | Path) -> Iterator[Progress]:
    """Yield a study's latest status without end, reading only what its logs have gained."""
    snapshot = load_snapshot(study)
    opened, stops = snapshot.study, stop_notices(snapshot.study)
    if opened.spec.families:
        require_vignettes(opened, snapshot.design)
    log_warnings(check(snapshot, "status"))
    groups = snapshot.superseded
    earlier = sum(group.answers for group in groups)
    notices = [disclosure(groups), *stops] if groups else stops
    while True:
        job = Job(opened.root, snapshot.sources, {}, opened.spec.budget_usd, opened.prices)
        progress = status_of(job, snapshot.index)
        yield replace(progress, superseded=earlier, notices=(*progress.notices, *notices))
        snapshot = snapshot.refreshed()


def failures(study: str | Path) -> list[FailureGroup]:
    """Find what has failed and still has no answer.

    Args:
        study: The study's folder, or a monitor's work folder.

    Returns:
        A group for each model and cause, the largest first.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> panoptes.failures("study")
        []
    """
    root = logs_of(study).root
    if not (root / SPEC_NAME).exists():
        return failures_of(Job(root, (), {}))
    snapshot = load_snapshot(root)
    imported = failed_imports(snapshot.index.failures.values(), snapshot.records())
    return failures_of(Job(root, () if snapshot.plan is None else snapshot.sources, {}), imported)


def pause(study: str | Path) -> None:
    """Have a study's run begin no new call until `resume`. Calls in flight are still logged.

    Args:
        study: The folder of a study that is being run, by this process or another.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study")
        >>> def watch(progress):
        ...     if progress.state == "paused":
        ...         panoptes.stop("study")
        ...     elif progress.state == "running":
        ...         panoptes.pause("study")
        >>> panoptes.run("study", engine=panoptes.Engine(concurrency=1, watch=watch)).ended
        'interrupted'
    """
    send_command(logs_of(study), "pause")


def resume(study: str | Path) -> None:
    """Let a study's paused run go on.

    Args:
        study: The folder of a study that is being run, by this process or another.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> def watch(progress):
        ...     if progress.state == "paused":
        ...         panoptes.resume("study")
        ...     elif progress.running and not progress.done:
        ...         panoptes.pause("study")
        >>> panoptes.run("study", engine=panoptes.Engine(limit=20, watch=watch)).done
        20
    """
    send_command(logs_of(study), "resume")


def stop(study: str | Path) -> None:
    """Have a study's run end as it would at Ctrl-C. This does not wait for it.

    Args:
        study: The folder of a study that is being run, by this process or another.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study")
        >>> def watch(progress):
        ...     if progress.running:
        ...         panoptes.stop("study")
        >>> panoptes.run("study", engine=panoptes.Engine(concurrency=1, watch=watch)).ended
        'interrupted'
    """
    send_command(logs_of(study), "stop")


def _plan_sweep(
    path: str | Path, models: Collection[str], *, may_add_epochs: bool = False
) -> tuple[Design, Job]:
    """Return the design and the job that buys the named models' cells, or refuse a bad study."""
    snapshot = load_snapshot(path)
    study = snapshot.study
    names = [models] if isinstance(models, str) else models
    for name in names:
        if name not in study.spec.models:
            fix = choose_from(name, study.spec.models)
            raise InputError(f'there is no model "{name}"', where=study.path, fix=fix)
    design = snapshot.design

    def sources(epochs: Mapping[str, int]) -> tuple[Source, ...]:
        """Return the calls of the named models and their partners, for these numbers of epochs."""
        planned = plan(study, design, epochs)
        return tuple(each for each in planned if not names or each.name in names or each.is_partner)

    job = study.job(sources(snapshot.epochs))
    if not job.sources:
        fix = 'List `families`, and add a model: [models.NAME] with model = "provider/id".'
        raise InputError("there is nothing to run", where=study.path, fix=fix)
    is_stopped = min(snapshot.epochs.values()) < study.spec.epochs
    if is_stopped or may_add_epochs:  # the plan depends on the answers, which may be a rehearsal's
        job = without_rehearsals(job, snapshot.index)
        job = replace(job, sources=sources(planned_epochs(study, job.rehearsals)))

    def has_nothing_to_buy() -> bool:
        if (may_add_epochs and is_stopped) or without_rehearsals(job, snapshot.index).rehearsals:
            return False
        found = status_of(job, snapshot.index).models.values()
        return all(model.done + model.in_batches == model.planned for model in found)

    log_warnings(require(snapshot, "run", unless=has_nothing_to_buy))
    only = tuple(dict.fromkeys(names)) if set(names) < study.spec.models.keys() else ()
    return design, replace(job, only=only)
