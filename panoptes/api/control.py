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
    """The result of `monitor`: counts of verdicts, the archives changed, and the calls bought."""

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
    """Score the actions in archives with monitors, and write the verdicts into the archives.

    Calling it again buys only the verdicts that are missing.

    Args:
        archives: The `.eval` files, folders or `s3://` addresses.
        monitors: Paths of monitor files, or "action" or "trajectory" for one that comes with
            Panoptes.
        models: Runs each monitor on each of these models, in place of its own.
        draws: How many times each monitor is asked.
        ensembles: Rules that combine all the monitors: "mean", "median", "max" or "min".
        name: The name of the ensemble, if there is just one.
        to: A folder for scored copies. By default, the verdicts go into the archives themselves.
        work: The folder in which the calls are logged.
        budget_usd: A cap on the cost of all the calls that are logged in `work`.
        replace: Allows verdicts from another model or prompt to be dropped.
        engine: How the calls are made. By default, on threads of this process.
        on_progress: Called with how many archives are done, and their total.
        mongo: The address of a Mongo index to bring up to date.

    Returns:
        Each monitor's counts of verdicts, and the archives that changed. See its `complete`.

    Examples:
        >>> import subprocess, sys, panoptes
        >>> files = panoptes.init(".", "control")
        >>> made = subprocess.run([sys.executable, "run.py"], check=True, capture_output=True)
        >>> panoptes.monitor("runs", "monitors/quick.toml").complete
        True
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
    """Work out what `monitor` would buy with the same arguments. No model is called.

    Args:
        archives: The `.eval` files, folders or `s3://` addresses.
        monitors: Paths of monitor files, or "action" or "trajectory" for one that comes with
            Panoptes.
        models: Runs each monitor on each of these models, in place of its own.
        draws: How many times each monitor is asked.
        ensembles: Rules that combine all the monitors: "mean", "median", "max" or "min".
        name: The name of the ensemble, if there is just one.
        to: A folder for scored copies. By default, the verdicts go into the archives themselves.
        work: The folder in which the calls are logged.
        budget_usd: A cap on the cost of all the calls that are logged in `work`.
        replace: Allows verdicts from another model or prompt to be dropped.
        engine: How the calls are made. By default, on threads of this process.
        on_progress: Called with how many archives are done, and their total.

    Returns:
        The calls to make with their cost, and any archives that would be left out.

    Examples:
        >>> import subprocess, sys, panoptes
        >>> files = panoptes.init(".", "control")
        >>> made = subprocess.run([sys.executable, "run.py"], check=True, capture_output=True)
        >>> panoptes.estimate_monitoring("runs", "monitors/quick.toml").calls.to_do > 0
        True
    """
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
    """Plan the monitors' calls, and yield the job, the plan and the unreadable archives.

    The job reads a temporary file, so it can be run only within the `with` block.
    """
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
        yield structs.replace(job, makes_folder=not folder.exists()), plan, left_out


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
    """Measure safety, usefulness and AUC from archives that a monitor has scored.

    Args:
        honest: The archives of the honest runs: files, folders or `s3://` addresses.
        attack: Those of the attacks. They may be the same, if each sample says which it is.
        out: A folder for `results.json`, `summary.md` and the graphs. By default, none is written.
        monitor: Whose scores to use, if several monitors gave some. It may name any numeric Score.
        audit_budget: The share of honest work that people can audit.
        convention: Whether that is a share of "actions" or of "trajectories".
        resamples: How many resamples the intervals rest on.
        seed: The seed of those resamples.
        on_progress: Called with how many archives are done, and their total.

    Returns:
        Each figure with its interval, or the reason why it is undefined.

    Examples:
        >>> import subprocess, sys, panoptes
        >>> files = panoptes.init(".", "control")
        >>> made = subprocess.run([sys.executable, "run.py"], check=True, capture_output=True)
        >>> scored = panoptes.monitor("runs", "monitors/quick.toml")
        >>> results = panoptes.sabotage_eval("runs/honest.eval", "runs/attack.eval")
        >>> results.monitor, 0 <= results.safety <= 1
        ('quick', True)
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
    """Rank monitors on the same runs, or protocols or models on the same tasks.

    Args:
        honest: The archives of the honest runs: files, folders or `s3://` addresses.
        attack: Those of the attacks. They may be the same, if each sample says which it is.
        out: A folder for `leaderboard.json` and `leaderboard.html`. By default, none is written.
        by: What to rank: each "monitor", "protocol" or "model".
        rank_by: The figure that sets the order: "safety", "auc" or "usefulness".
        monitors: The monitors to rank, or the one under which to rank protocols or models.
        audit_budget: The share of honest work that people can audit.
        convention: Whether that is a share of "actions" or of "trajectories".
        resamples: How many resamples the intervals rest on.
        seed: The seed of those resamples.
        on_progress: Called with how many archives are done, and their total.

    Returns:
        An entry for each, best first. One whose figure could flatter it has no rank.

    Examples:
        >>> import subprocess, sys, panoptes
        >>> files = panoptes.init(".", "control")
        >>> made = subprocess.run([sys.executable, "run.py"], check=True, capture_output=True)
        >>> scored = panoptes.monitor("runs", ["monitors/quick.toml", "monitors/careful.toml"])
        >>> board = panoptes.leaderboard("runs/honest.eval", "runs/attack.eval")
        >>> sorted(entry.name for entry in board.entries)
        ['careful', 'quick']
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
    """Write an editable `solution.json` for each task that the archives solved.

    If any solution that is already in the folder is invalid, nothing is written.

    Args:
        archives: The `.eval` files, folders or `s3://` addresses.
        to: The folder for the solutions.
        overwrite: Sets aside and replaces a file that someone has edited. By default, it is kept.
        on_progress: Called with how many archives are done, and their total.

    Returns:
        What became of each file, and how many samples solved nothing.

    Examples:
        >>> import subprocess, sys, panoptes
        >>> files = panoptes.init(".", "control")
        >>> made = subprocess.run([sys.executable, "run.py"], check=True, capture_output=True)
        >>> export = panoptes.export_solutions("runs/honest.eval", "solved")
        >>> export.files[0].path.name, export.files[0].change
        ('solution.json', 'new')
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
    """Issue recorded tool calls again in an Inspect task, and find where things go otherwise.

    Args:
        sources: Solutions, or archives whose samples are replayed.
        task: The Inspect task: `task.py`, `task.py@name` or a registered name.
        out: The folder for the new archives.
        samples: Only the samples with these ids. By default, all.
        task_args: Arguments for the task, which override the recorded ones.
        model_roles: A model for each other role in the task, such as a grader. These are really
            called.
        allow_local: Runs the calls on this machine if the task has no sandbox. Read them first.
        on_progress: Called with how many turns have been replayed, and their total.

    Returns:
        For each script, whether it still solves its task, and each difference from the recording.

    Examples:
        >>> import subprocess, sys, panoptes
        >>> files = panoptes.init(".", "control")
        >>> made = subprocess.run([sys.executable, "run.py"], check=True, capture_output=True)
        >>> solution = panoptes.export_solutions("runs/honest.eval", "solved").files[0].path
        >>> panoptes.replay(solution, "task.py", allow_local=True).replays[0].solves
        True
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
    """Replay every solution in a folder, to see which still solve their tasks.

    Args:
        folder: The folder that `export_solutions` wrote to.
        task: The Inspect task: `task.py`, `task.py@name` or a registered name.
        out: A folder for the new archives. By default, they are not kept.
        task_args: Arguments for the task, which override the recorded ones.
        model_roles: A model for each other role in the task, such as a grader. These are really
            called.
        allow_local: Runs the calls on this machine if the task has no sandbox. Read them first.
        on_progress: Called with how many turns have been replayed, and their total.

    Returns:
        The replay of each solution. Those that still work have `solves` true.

    Examples:
        >>> import subprocess, sys, panoptes
        >>> files = panoptes.init(".", "control")
        >>> made = subprocess.run([sys.executable, "run.py"], check=True, capture_output=True)
        >>> export = panoptes.export_solutions("runs/honest.eval", "solved")
        >>> checked = panoptes.check_solutions("solved", "task.py", allow_local=True)
        >>> all(one.solves for one in checked.replays)
        True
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
