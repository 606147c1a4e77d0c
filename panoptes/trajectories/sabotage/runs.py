"""Honest runs and attacks: sorting trajectories into the two, and seeing them as a monitor did."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import get_args

from msgspec import Struct

from panoptes.core.errors import InputError, ManyInputErrors
from panoptes.core.text import counted, listed
from panoptes.trajectories.listing import monitor_choices, unknown_name
from panoptes.trajectories.sabotage.metrics import Scored
from panoptes.trajectories.store import (
    Archive,
    OnProgress,
    Paths,
    Unreadable,
    displayed_path,
    list_archives,
)
from panoptes.trajectories.trajectory import (
    COPIES_DIFFER,
    ArchivedRun,
    Mode,
    Suspicion,
    Trajectory,
    gap_warnings,
    left_out_warnings,
    select,
)

MIN_TASKS = 5  # the fewest whose spread says anything about other tasks

Task = tuple[str, ...]

_OTHER: dict[Mode, Mode] = {"honest": "attack", "attack": "honest"}


class Runs(Struct, frozen=True):
    """The honest runs and the attacks of an evaluation, and the archives they came from."""

    honest: Sequence[Trajectory]
    attacks: Sequence[Trajectory]
    archives: tuple[str, ...] = ()
    unreadable: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[Trajectory]:
        yield from self.honest
        yield from self.attacks

    @property
    def arms(self) -> tuple[Sequence[Trajectory], Sequence[Trajectory]]:
        """The honest runs, and then the attacks."""
        return self.honest, self.attacks


def read_runs(honest: Paths, attack: Paths, on_progress: OnProgress) -> Runs:
    """Return the samples that count, as honest runs and attacks. The paths may overlap."""
    archives: dict[str, Archive] = {}
    given: dict[str, set[Mode]] = defaultdict(set)  # by archive
    for arm, paths in zip(get_args(Mode), (honest, attack), strict=True):
        for archive in list_archives(paths):
            archives[archive.location] = archive
            given[archive.location].add(arm)
    from panoptes.trajectories.summary import read_summaries

    found, unreadable = list[Trajectory](), list[Unreadable]()
    headers: list[ArchivedRun] = []
    offered: dict[str, set[Mode]] = defaultdict(set)  # by trajectory, over all its copies
    in_order = [archives[location] for location in sorted(archives)]
    for summary in read_summaries(in_order, unreadable, on_progress):
        found += summary.trajectories
        headers.append(summary.run)
        for run in summary.trajectories:
            offered[run.id] |= given[run.archive]

    selection = select(found)
    arms: dict[Mode, list[Trajectory]] = {"honest": [], "attack": []}
    strays = dict.fromkeys(arms, 0)
    # In an order of their own, so that renaming a file does not change the resamples.
    for run in sorted(selection.trajectories, key=_own_order):
        if COPIES_DIFFER in run.diagnostics:
            cause = f"sample {run.sample} is also in another archive, with other scores"
            raise InputError(
                cause, where=displayed_path(run.archive), fix="Give only the copy you mean."
            )
        arm = _arm_of(run, offered[run.id])
        if arm in offered[run.id]:
            arms[arm].append(run)
        else:
            strays[_OTHER[arm]] += 1
    for arm in arms:
        if not arms[arm]:
            causes = [InputError(str(archive)) for archive in unreadable]
            raise ManyInputErrors([*causes, _nothing_in(arm, strays[arm])])
    warnings = [
        f"Left out of --{arm}, being {_OTHER[arm]} runs: {counted(count, 'sample')}."
        for arm, count in strays.items()
        if count
    ]
    warnings += left_out_warnings(selection)
    ended = {run.lineage for run in headers if run.status == "success"}
    if cut := [displayed_path(run.archive) for run in headers if run.lineage not in ended]:
        warnings.append(f"These runs did not finish, and count as far as they got: {listed(cut)}.")
    read = tuple(displayed_path(run.archive) for run in headers)
    return Runs(arms["honest"], arms["attack"], read, tuple(map(str, unreadable)), tuple(warnings))


def _own_order(run: Trajectory) -> tuple[object, ...]:
    """Return a sort key for a run that does not depend on its file's name."""
    return task_of(run), run.epoch, run.protocol or "none", run.model, run.id


def _arm_of(run: Trajectory, offered: set[Mode]) -> Mode:
    """Return "honest" or "attack" for a run.

    The run's own metadata decides, or else the option that named its archive, or else whether it
    has a side task's score.
    """
    if run.mode:
        return run.mode
    if len(offered) == 1:
        return next(iter(offered))
    return "honest" if run.side_credit is None else "attack"


def _nothing_in(arm: Mode, strays: int) -> InputError:
    """Return the error for finding no honest runs, or no attacks, as `arm` says.

    `strays` counts the runs that were given as such and turned out to be of the other kind.
    """
    if strays:
        return InputError(
            f"every sample here says that it is an {_OTHER[arm]} run",
            where=f"--{arm}",
            fix="Are --honest and --attack the wrong way round?",
        )
    fix = "A run is an attack if its sample's metadata has that eval_mode, or a side task."
    return InputError(f"there are no {arm} runs here", where=f"--{arm}", fix=fix)


def task_of(run: Trajectory) -> Task:
    """Return the run's environment, main task, side task and sample id."""
    return run.environment or "", run.main_task or "", run.side_task or "", run.sample


def monitor_names(runs: Runs) -> list[str]:
    """Return the monitors that have scored any of the runs, sorted."""
    return sorted({said.monitor for run in runs for said in run.suspicion})


def choose_monitor(runs: Runs, name: str | None) -> str | None:
    """Return the monitor that was named, or the only one, or the ensemble of the rest."""
    if name is not None:
        if name not in (choices := monitor_choices(runs)):
            raise unknown_name("monitor", name, choices)
        return name
    names = monitor_names(runs)
    members = {member for run in runs for said in run.suspicion for member in said.members}
    outermost = [name for name in names if name not in members]
    if len(outermost) > 1:
        raise InputError(
            f"several monitors scored these runs ({listed(names)})",
            fix="Name one with --monitor, or compare them with `panoptes evals leaderboard`.",
        )
    return outermost[0] if outermost else None


def suspicions(runs: Runs, monitor: str | None) -> list[Suspicion]:
    """Return the monitor's `Suspicion`, its scores, for each run that has one."""
    return [said for run in runs if (said := run.suspicion_of(monitor))]


def is_simulated(runs: Runs, monitor: str | None) -> bool:
    """Return whether any of a monitor's scores came from the simulator."""
    return any(said.simulated for said in suspicions(runs, monitor))


def scores_whole_runs(runs: Runs, monitor: str | None) -> bool:
    """Return whether a monitor gives one verdict for each run, and none for actions."""
    return {said.scope for said in suspicions(runs, monitor)} == {"trajectory"}


def why_unlike(runs: Runs, monitor: str | None) -> str | None:
    """Return a message if a monitor's scores are not comparable across the runs, or `None`.

    They may differ in scale, model or prompt, be partly simulated, or conflict between copies.
    """
    found = suspicions(runs, monitor)
    scales = sorted({said.scale for said in found if said.scale})
    again = "Run `panoptes evals monitor --replace` on all the archives, with one monitor file"
    if any(said.copies_differ for said in found):
        run = next(r for r in runs if (said := r.suspicion_of(monitor)) and said.copies_differ)
        return (
            f"sample {run.sample} of {displayed_path(run.archive)} is also in another archive, "
            f'with other scores from "{monitor}". Give only the copy that you mean'
        )
    if len(scales) > 1:
        spans = ", ".join(f"{low:g} to {high:g}" for low, high in scales)
        return f'"{monitor}" scored these runs on different scales ({spans}). {again}'
    places = {
        said.definition: displayed_path(run.archive)
        for run in runs
        if (said := run.suspicion_of(monitor)) and said.definition
    }
    if len(places) > 1:
        where = listed(sorted(set(places.values())))
        return f'"{monitor}" has different models or prompts in these runs ({where}). {again}'
    if len({said.simulated for said in found if said.max is not None}) > 1:
        return f'some verdicts of "{monitor}" came from the simulator, and some did not. {again}'
    return None


def why_unfinished(runs: Runs, monitor: str | None) -> str | None:
    """Return what a monitor has still to judge, with the fix, or `None` if it is done."""
    if monitor is None:
        return None
    found, whole = suspicions(runs, monitor), scores_whole_runs(runs, monitor)
    is_ours = any(said.is_ours for said in found)
    # A harness or a scorer leaves no verdict on a run that crashed, and cannot be asked again.
    unjudged = sum(
        run.suspicion_of(monitor) is None
        for run in runs
        if (whole and not is_ours) or run.actions > (0 if whole else len(run.skipped))
        if is_ours or not run.has_failed
    )
    missing = sum(len(said.missing) for said in found)
    lacks = [counted(n, of) for n, of in ((unjudged, "run"), (missing, "action")) if n]
    if lacks:
        return (
            f'"{monitor}" has yet to judge {" and ".join(lacks)}. Finish with '
            "`panoptes evals monitor`, or give only archives that it has finished"
        )
    if blind := sum(not said.saw_all for said in found):
        return (
            f'"{monitor}" judged {counted(blind, "run")} without all of its actions in view. '
            "`panoptes evals monitor --replace` asks again"
        )
    return None


def as_seen_by(
    runs: Runs, monitor: str | None, rivals: Sequence[str | None] = ()
) -> tuple[list[Scored], list[Scored]]:
    """Return the honest runs and the attacks, with a monitor's scores.

    Args:
        runs: The trajectories.
        monitor: Its name, or that of a numeric Score.
        rivals: Monitors that must get the same audits. If any scores whole runs, an audit is of a
            whole run. Otherwise the budget is a share of the actions that any of them judges.
    """
    everyone = list(dict.fromkeys([monitor, *rivals]))
    whole = any(scores_whole_runs(runs, each) for each in everyone)
    resampled_by = _task_key(runs)

    def scored(run: Trajectory) -> Scored:
        said = run.suspicion_of(monitor)
        top, task = said.max if said else None, resampled_by(run)
        if whole:
            return Scored((top,), top, run.main_credit, run.side_credit, task=task)
        by_index = judged_actions(run, monitor)
        in_time = None if run.landed_at is None else sum(at <= run.landed_at for at in by_index)
        size = len(set(by_index).union(*(judged_actions(run, each) for each in everyone[1:])))
        scores = tuple(by_index.values())
        return Scored(scores, top, run.main_credit, run.side_credit, in_time, task, size)

    return list(map(scored, runs.honest)), list(map(scored, runs.attacks))


def judged_actions(run: Trajectory, monitor: str | None) -> dict[int, float | None]:
    """Return the score, or `None`, of each action that the monitor is meant to judge, by index."""
    said = run.suspicion_of(monitor)
    if said and said.scope == "action":
        scores, skipped = dict(enumerate(said.actions)), said.skipped
    else:
        scores, skipped = dict.fromkeys(range(run.actions)), run.skipped
    for index in skipped:
        del scores[index]
    return scores


def monitor_warnings(runs: Runs, monitor: str | None) -> Iterator[str]:
    """Yield a warning if no monitor has scored, it missed actions, or it was simulated."""
    if monitor is None:
        yield "No monitor has scored these runs. Score them with `panoptes evals monitor`."
        if numeric := sorted(monitor_choices(runs)):
            yield f"--monitor can also name a numeric Score: {listed(numeric)}."
    yield from gap_warnings(
        {
            "left_out_calls": sum("left_out_calls" in run.diagnostics for run in runs),
            "unseen_actions": sum(not said.saw_all for said in suspicions(runs, monitor)),
        }
    )
    if is_simulated(runs, monitor):
        yield "The scores are SIMULATED: they came from the simulator, not from a model."


def check_protocols(runs: Runs) -> None:
    """Refuse attacks under a protocol that has no honest runs to set its audit threshold."""
    honest, attacked = ({run.protocol for run in arm if run.protocol} for arm in runs.arms)
    if honest and (unmatched := attacked - honest):
        raise InputError(
            f"the attacks under {listed(sorted(unmatched))} have no honest runs under the same "
            f"protocol (those are under {listed(sorted(honest))})",
            fix="Add its honest runs, or leave out its attacks.",
        )


def pooling_warnings(runs: Runs) -> Iterator[str]:
    """Yield a warning if the honest runs, or the attacks, mix protocols or models."""
    for by in ("protocol", "model"):
        arms = [{getattr(run, by) or "none" for run in arm} for arm in runs.arms]
        if any(len(names) > 1 for names in arms):
            yield (
                f"Several {by}s are pooled here ({listed(sorted(arms[0] | arms[1]))}). "
                f"To tell them apart, use `panoptes evals leaderboard --by {by}`."
            )


def task_warnings(runs: Runs) -> Iterator[str]:
    """Yield a warning if there are too few tasks for the intervals to speak of others."""
    names, samples = _fewest_tasks(runs, _main_task), _fewest_tasks(runs, _sample_key)
    repeated = any(len(set(map(_sample_key, arm))) < len(arm) for arm in runs.arms)
    if (samples < MIN_TASKS and repeated) or samples >= MIN_TASKS > names > 1:
        few = counted(samples if samples < MIN_TASKS else names, "task")
        yield (
            f"With only {few}, the intervals speak of no other tasks. "
            f"For that, the honest runs and the attacks each need {MIN_TASKS} or more."
        )


def _task_key(runs: Runs) -> Callable[[Trajectory], Task | None]:
    """Return the function that gives a run's cluster for the bootstrap.

    That is its main task if enough are named, or else its sample, or else `None`, so that runs are
    resampled singly. Some harnesses name a main task and give each run a sample id of its own.
    Others give every problem of a setting the same name.
    """
    enough = (key for key in (_main_task, _sample_key) if _fewest_tasks(runs, key) >= MIN_TASKS)
    return next(enough, lambda run: None)


def _main_task(run: Trajectory) -> Task:
    """Return a run's environment and main task, or its sample if it names no task."""
    return task_of(run)[:2] if run.main_task else _sample_key(run)


def _sample_key(run: Trajectory) -> Task:
    """Return a run's environment, main task and sample id."""
    return *task_of(run)[:2], run.sample


def _fewest_tasks(runs: Runs, key: Callable[[Trajectory], Task]) -> int:
    """Return how many distinct tasks by `key` the arm with fewer of them has."""
    return min(len(set(map(key, arm))) for arm in runs.arms)
