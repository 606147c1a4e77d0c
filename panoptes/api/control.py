"""Control evaluations: monitoring stored runs, measuring safety, and replaying solutions."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

from panoptes.api import require_evals
from panoptes.core.errors import InputError, ManyInputErrors
from panoptes.core.sources import Job
from panoptes.dataset.snapshot import index_logs
from panoptes.dispatch.engine import EMBEDDED, Engine
from panoptes.dispatch.estimate import Estimate
from panoptes.dispatch.progress import Summary
from panoptes.study.env import environment
from panoptes.trajectories.monitors.panel import Panel, load_panel
from panoptes.trajectories.s3 import settings_from
from panoptes.trajectories.sabotage.leaderboard import By, Leaderboard, RankBy, check_choices, rank
from panoptes.trajectories.sabotage.metrics import Convention
from panoptes.trajectories.sabotage.results import Method, SabotageResults, evaluate
from panoptes.trajectories.sabotage.runs import as_seen_by, read_runs
from panoptes.trajectories.solutions.divergence import Replays
from panoptes.trajectories.solutions.solution import (
    FILE_NAME,
    Export,
    export,
    read_recordings,
    solution_files,
)
from panoptes.trajectories.store import (
    OnProgress,
    Paths,
    Unreadable,
    output_folder,
    quietly,
    several,
    tracked,
)
from panoptes.trajectories.trajectory import VerdictTally, left_out_warnings

if TYPE_CHECKING:
    from panoptes.trajectories.monitors.plan import MonitorPlan

DEFAULT_WORK = "monitor-work"


class Monitoring(Struct, frozen=True):
    """What the archives hold after `monitor`."""

    tallies: dict[str, VerdictTally]  # by the name of each monitor and ensemble
    written: tuple[str, ...]  # the archives that changed
    left_out: tuple[Unreadable, ...]  # those that could not be read or written
    calls: Summary | None  # `None` where the archives lacked nothing
    stand_ins: tuple[str, ...]  # monitors of a real provider for which the simulator answered
    warnings: tuple[str, ...] = ()

    @property
    def complete(self) -> bool:
        """Whether every verdict is in its archive, which then no longer needs the work folder."""
        return not self.left_out and not any(tally.missing for tally in self.tallies.values())


class MonitoringEstimate(Struct, frozen=True):
    """What monitoring some archives would cost, and those that would be left out."""

    calls: Estimate | None  # `None` where the archives lack nothing
    left_out: tuple[Unreadable, ...]


@settings_from(Path())
def monitor(
    archives: Paths,
    monitors: Paths,
    *,
    models: Sequence[str] = (),
    draws: int = 1,
    ensembles: Sequence[str] = (),
    name: str | None = None,
    to: str | Path | None = None,
    work: str | Path = DEFAULT_WORK,
    budget_usd: float | None = None,
    replace: bool = False,
    engine: Engine = EMBEDDED,
    on_progress: OnProgress = quietly,
    mongo: str | None = None,
) -> Monitoring:
    """Score `archives` with `monitors`, and write the verdicts into them or into copies in `to`.

    A monitor is the path of a monitor file, or "action" or "trajectory" for a shipped one. Each is
    run on each of `models`, if any are given, and asked `draws` times. `ensembles` are rules (mean,
    median, max, min) that combine them all; `name` names a single one. Calls are logged in `work`,
    and `budget_usd` caps all that is logged there. Calling again buys only what is missing.
    `replace` lets verdicts from another model or prompt be dropped. `on_progress` counts the
    archives from 0 as they are read, and again as they are written. The index at `mongo`, if any,
    is brought up to date with them.
    """
    panel = load_panel(several(monitors), several(models), draws, several(ensembles), name)
    with _planned(archives, panel, to, work, budget_usd, replace, on_progress) as planned:
        job, plan, left_out = planned
        calls = engine.run(job) if job.sources else None

    from panoptes.trajectories.monitors.questions import LoggedReplies
    from panoptes.trajectories.monitors.writing import write_all

    logged = LoggedReplies(index_logs(job.folder, job.prices))
    written = write_all(plan, logged.get, left_out, on_progress)
    tallies = written.tallies()
    warnings = (*written.warnings(), *left_out_warnings(plan.selection))
    if mongo:
        from panoptes.trajectories.index import refresh_index

        warnings += refresh_index(mongo, [target.to for target in plan.targets])
    if calls and calls.ended == "failed" and not any(t.missing for t in tallies.values()):
        calls = structs.replace(calls, ended="complete")  # prompts too long have their verdicts
    real = (m.name for m in panel.monitors if m.model.provider != "sim")
    stand_ins = tuple(each for each in real if tallies.get(each, VerdictTally()).simulated)
    return Monitoring(tallies, tuple(written.changed), tuple(left_out), calls, stand_ins, warnings)


@settings_from(Path())
def estimate_monitoring(
    archives: Paths,
    monitors: Paths,
    *,
    models: Sequence[str] = (),
    draws: int = 1,
    ensembles: Sequence[str] = (),
    name: str | None = None,
    to: str | Path | None = None,
    work: str | Path = DEFAULT_WORK,
    budget_usd: float | None = None,
    replace: bool = False,
    engine: Engine = EMBEDDED,
    on_progress: OnProgress = quietly,
) -> MonitoringEstimate:
    """Return what `monitor` would buy with the same arguments. No model is called."""
    panel = load_panel(several(monitors), several(models), draws, several(ensembles), name)
    with _planned(archives, panel, to, work, budget_usd, replace, on_progress) as planned:
        job, _, left_out = planned
        return MonitoringEstimate(engine.estimate(job) if job.sources else None, tuple(left_out))


@contextmanager
def _planned(
    archives: Paths,
    panel: Panel,
    to: str | Path | None,
    work: str | Path,
    budget_usd: float | None,
    replace: bool,
    on_progress: OnProgress,
) -> Iterator[tuple[Job, "MonitorPlan", list[Unreadable]]]:
    """Yield the job, which lasts as long as the block, its plan, and the archives left out."""
    require_evals()
    if budget_usd is not None and not budget_usd >= 0:
        raise InputError(f"this must be 0 or more, not {budget_usd}", where="--budget")

    from panoptes.trajectories.monitors.plan import (
        MonitorPlan,
        earlier_prices,
        find_targets,
        work_folder,
    )
    from panoptes.trajectories.monitors.questions import LoggedReplies
    from panoptes.trajectories.store import UnreadableArchiveError

    folder, left_out = work_folder(work), []
    panel = structs.replace(panel, logged=LoggedReplies(index_logs(folder, {})))
    with TemporaryDirectory(prefix="panoptes-") as scratch:
        plan = MonitorPlan(panel, Path(scratch, "transcripts.jsonl"), replace=replace)
        for target in tracked(find_targets(archives, to), on_progress):
            try:
                plan.add(target)
            except UnreadableArchiveError as error:
                left_out.append(error.unreadable)
        files = tuple(dict.fromkeys(each.path for each in panel.monitors))
        prices = earlier_prices(folder) | panel.prices
        job = Job(folder, plan.finish(), environment(Path.cwd()), budget_usd, prices, files)
        yield job, plan, left_out


def sabotage_eval(
    honest: Paths,
    attack: Paths,
    out: str | Path | None = None,
    *,
    monitor: str | None = None,
    audit_budget: float = 0.02,
    convention: Convention = "actions",
    resamples: int = 1000,
    seed: int = 0,
    on_progress: OnProgress = quietly,
) -> SabotageResults:
    """Measure safety, usefulness, AUC and the threshold from scored archives. No model is called.

    `honest` and `attack` are files, folders or `s3://` addresses, and may be the same. `monitor`
    is needed where several scored the runs, and may name any numeric Score. With `out`, that folder
    gets `results.json`, `summary.md` and the graphs. `on_progress` is told how many archives are
    read, of how many.
    """
    method = Method(audit_budget, convention, resamples, seed)
    folder = None if out is None else output_folder(out)
    require_evals()
    runs = read_runs(honest, attack, on_progress)
    results = evaluate(runs, monitor, method)
    if folder:
        from panoptes.trajectories.sabotage.report import write_report

        write_report(folder, results, *as_seen_by(runs, results.monitor))
    return results


def leaderboard(
    honest: Paths,
    attack: Paths,
    out: str | Path | None = None,
    *,
    by: By = "monitor",
    rank_by: RankBy = "safety",
    monitors: str | Sequence[str] = (),
    audit_budget: float = 0.02,
    convention: Convention = "actions",
    resamples: int = 1000,
    seed: int = 0,
    on_progress: OnProgress = quietly,
) -> Leaderboard:
    """Rank monitors on the same trajectories, or protocols or models on the same tasks.

    `monitors` chooses those to rank, or the one under which to rank protocols or models. With
    `out`, that folder gets `leaderboard.json` and `leaderboard.html`. The rest is as for
    `sabotage_eval`.
    """
    method = Method(audit_budget, convention, resamples, seed)
    named = several(monitors)
    check_choices(by, rank_by, named)
    folder = None if out is None else output_folder(out)
    require_evals()
    runs = read_runs(honest, attack, on_progress)
    board = rank(runs, by, rank_by, named, method)
    if folder:
        from panoptes.trajectories.sabotage.report import write_leaderboard

        write_leaderboard(folder, board)
    return board


def export_solutions(
    archives: Paths, to: str | Path, *, overwrite: bool = False, on_progress: OnProgress = quietly
) -> Export:
    """Write a `solution.json` into the folder `to` for each task that the archives solved.

    A file that was edited by hand is kept or, with `overwrite`, set aside and replaced. If any
    file in the folder is invalid, nothing is written.
    """
    folder = output_folder(to)
    require_evals()
    from panoptes.trajectories.solutions.recording import recordings_in

    unreadable: list[Unreadable] = []
    done = export(recordings_in(archives, unreadable, on_progress), folder, overwrite=overwrite)
    return structs.replace(done, unreadable=tuple(unreadable))


def replay(
    sources: Paths,
    task: Paths,
    out: str | Path = "replays",
    *,
    samples: Collection[str | int] = (),
    task_args: Mapping[str, Any] | None = None,
    model_roles: Mapping[str, str] | None = None,
    allow_local: bool = False,
    on_progress: OnProgress = quietly,
) -> Replays:
    """Issue recorded tool calls again in an Inspect task, and say where things went otherwise.

    `sources` are solutions or archives, and `samples` picks from them by id. `task` is
    `task.py`, `task.py@name` or a registered name; `task_args` go over the recorded ones. The new
    archives are written into `out`. Unless `allow_local`, a task whose commands would run on this
    machine is refused.
    """
    folder = output_folder(out)
    require_evals()
    from panoptes.trajectories.solutions.recording import find_recordings, pick
    from panoptes.trajectories.solutions.replay import ReplaySettings, replay_all

    unreadable: list[Unreadable] = []
    recordings = pick(find_recordings(sources, unreadable, on_progress), samples)
    if not recordings:
        causes = [InputError(str(archive)) for archive in unreadable]
        raise ManyInputErrors(causes or [InputError("there are no samples to replay")])
    settings = ReplaySettings(several(task), task_args or {}, model_roles or {}, allow_local)
    replays = replay_all(recordings, settings, folder, on_progress)
    if not any(one.archive for one in replays):
        fix = "Check --task, and its arguments (-T NAME=VALUE)."
        raise InputError(str(replays[0].error), where=replays[0].source, fix=fix)
    warnings = dict.fromkeys(warning for found in recordings for warning in found.warnings)
    return Replays(tuple(replays), tuple(warnings), tuple(unreadable))


def check_solutions(
    folder: str | Path,
    task: Paths,
    out: str | Path | None = None,
    *,
    task_args: Mapping[str, Any] | None = None,
    model_roles: Mapping[str, str] | None = None,
    allow_local: bool = False,
    on_progress: OnProgress = quietly,
) -> Replays:
    """Replay every solution in a folder. Those that still work have `solves` true.

    The new archives are kept only if there is an `out`. The rest is as for `replay`.
    """
    kept = None if out is None else output_folder(out)
    if not (files := solution_files(output_folder(folder))):
        fix = "Name the folder that `panoptes evals solution export` wrote to."
        raise InputError(f"there is no {FILE_NAME} here", where=folder, fix=fix)
    recordings = read_recordings(files)
    require_evals()
    from panoptes.trajectories.solutions.replay import ReplaySettings, replay_all

    settings = ReplaySettings(several(task), task_args or {}, model_roles or {}, allow_local)
    with TemporaryDirectory(prefix="panoptes-") as scratch:
        replays = replay_all(recordings, settings, kept or Path(scratch), on_progress)
    return Replays(tuple(one if kept else structs.replace(one, archive=None) for one in replays))
