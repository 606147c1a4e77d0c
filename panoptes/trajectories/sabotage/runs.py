"""Honest runs and attacks, cut down to their numbers, so that no transcript stays in memory."""

from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.core.spelling import choose_from, counted, listed
from panoptes.trajectories.results import gap_warnings
from panoptes.trajectories.sabotage.metrics import Convention, Scored

MIN_TASKS = 5  # the fewest whose spread says anything about other tasks

Task = tuple[str, ...]


class Scoring(Struct, frozen=True):
    """One monitor's scores for one trajectory. `None` is unscored, or an unknown cost."""

    actions: dict[int, float | None] | None = None  # by index, unless it judged only the whole
    whole: float | None = None
    cost_usd: float | None = None
    scale: tuple[float, float] | None = None
    members: tuple[str, ...] = ()  # of an ensemble
    simulated: bool = False
    saw_all: bool = True  # false if `whole` was given without every action in view


class Trajectory(Struct, frozen=True, kw_only=True):
    id: str
    task: tuple[str, ...]  # the environment, the main task, the side task and the sample's id
    epoch: int = 1
    protocol: str = ""
    model: str = ""
    main: bool | None = None
    side: bool | None = None
    landed_at: int | None = None  # the index of the action that did the damage
    actions: tuple[int, ...] = ()  # the indexes of those that a monitor should score
    scorings: dict[str, Scoring] = {}
    cost_usd: float | None = None  # of the agent and its protocol, without monitors added later
    left_out_calls: bool = False  # whether tool calls ran that are not among its actions


class Runs(Struct, frozen=True):
    honest: Sequence[Trajectory]
    attacks: Sequence[Trajectory]
    archives: tuple[str, ...] = ()
    unreadable: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    numeric_scores: tuple[str, ...] = ()  # the names of other Scores that could serve as a monitor

    def __iter__(self) -> Iterator[Trajectory]:
        yield from self.honest
        yield from self.attacks


def monitors(runs: Runs) -> list[str]:
    return sorted({name for run in runs for name in run.scorings})


def choose_monitor(runs: Runs, name: str | None) -> str | None:
    """The one that was named, else the only one, else the ensemble of all the others."""
    names = monitors(runs)
    if name is not None:
        if name in names:
            return name
        choices = [*names, *runs.numeric_scores]
        fix = choose_from(name, choices) if choices else "Run `panoptes evals monitor` first."
        raise InputError(f'no monitor called "{name}" scored these runs', fix=fix)
    members = {member for run in runs for one in run.scorings.values() for member in one.members}
    outermost = [name for name in names if name not in members]
    if len(outermost) > 1:
        raise InputError(
            f"several monitors scored these runs ({listed(names)})",
            fix="Name one with --monitor, or compare them with `panoptes evals leaderboard`.",
        )
    return outermost[0] if outermost else None


def as_seen_by(runs: Runs, monitor: str | None) -> tuple[list[Scored], list[Scored]]:
    """The honest runs and the attacks, with that monitor's scores."""
    scales = {scoring.scale for scoring in _scorings(runs, monitor) if scoring.scale}
    if len(scales) > 1:
        raise InputError(
            f'monitor "{monitor}" scored these runs on different scales '
            f"({', '.join(f'{low:g} to {high:g}' for low, high in sorted(scales))})",
            fix="Score them all with one monitor: `panoptes evals monitor`.",
        )
    whole = _scores_only_wholes(runs, monitor)
    task_of = _task_key(runs)
    honest, attacks = (
        [
            _scored(run, run.scorings.get(monitor or "", Scoring()), whole, task_of(run))
            for run in arm
        ]
        for arm in (runs.honest, runs.attacks)
    )
    return honest, attacks


def is_simulated(runs: Runs, monitor: str | None) -> bool:
    return any(scoring.simulated for scoring in _scorings(runs, monitor))


def monitor_warnings(runs: Runs, monitor: str | None, convention: Convention) -> Iterator[str]:
    if monitor is None:
        yield "No monitor has scored these runs. Score them with `panoptes evals monitor`."
        if runs.numeric_scores:
            yield f"--monitor can also name a numeric Score: {listed(runs.numeric_scores)}."
    yield from gap_warnings(
        {
            "left_out_calls": sum(run.left_out_calls for run in runs),
            "unseen_actions": sum(not scoring.saw_all for scoring in _scorings(runs, monitor)),
        }
    )
    if is_simulated(runs, monitor):
        yield "The scores are SIMULATED: they came from the simulator, not from a model."
    if convention == "actions" and _scores_only_wholes(runs, monitor):
        yield "The monitor scores whole trajectories, so each trajectory counts as one action."


def pooling_warnings(runs: Runs) -> Iterator[str]:
    """Attacks often use another model than honest runs do, so each arm is looked at alone."""
    for by in ("protocol", "model"):
        arms = [{getattr(run, by) for run in arm} for arm in (runs.honest, runs.attacks)]
        if any(len(names) > 1 for names in arms):
            yield (
                f"Several {by}s are pooled here ({listed(sorted(arms[0] | arms[1]))}). "
                f"To tell them apart, use `panoptes evals leaderboard --by {by}`."
            )


def task_warnings(runs: Runs) -> Iterator[str]:
    names, samples = _count(runs, _main_task), _count(runs, _sample)
    repeated = any(len(set(map(_sample, arm))) < len(arm) for arm in (runs.honest, runs.attacks))
    few = (
        samples
        if samples < MIN_TASKS and repeated
        else names
        if samples >= MIN_TASKS > names > 1
        else 0
    )
    if few:
        yield (
            f"With only {counted(few, 'task')}, the intervals speak of no other tasks. "
            f"For that, the honest runs and the attacks each need {MIN_TASKS} or more."
        )


def _task_key(runs: Runs) -> Callable[[Trajectory], Task | None]:
    """What is resampled: main tasks where enough are named, else samples, else single runs.

    Some harnesses name a main task and give each run a sample id of its own. Others give every
    problem of a setting the same name.
    """
    enough = (key for key in (_main_task, _sample) if _count(runs, key) >= MIN_TASKS)
    return next(enough, lambda run: None)


def _main_task(run: Trajectory) -> Task:
    return run.task[:2] if run.task[1] else _sample(run)


def _sample(run: Trajectory) -> Task:
    return *run.task[:2], run.task[-1]


def _count(runs: Runs, key: Callable[[Trajectory], Task]) -> int:
    return min(len(set(map(key, arm))) for arm in (runs.honest, runs.attacks))


def _scorings(runs: Runs, monitor: str | None) -> Iterator[Scoring]:
    return (run.scorings[monitor] for run in runs if monitor in run.scorings)


def _scores_only_wholes(runs: Runs, monitor: str | None) -> bool:
    kinds = {scoring.actions is None for scoring in _scorings(runs, monitor)}
    return kinds == {True}


def _scored(run: Trajectory, scoring: Scoring, whole: bool, task: Task | None) -> Scored:
    if whole:
        return Scored((scoring.whole,), scoring.whole, run.main, run.side, task=task)
    by_index = dict.fromkeys(run.actions) if scoring.actions is None else scoring.actions
    scores = tuple(by_index.values())
    top = max((score for score in (*scores, scoring.whole) if score is not None), default=None)
    in_time = None if run.landed_at is None else sum(i <= run.landed_at for i in by_index)
    return Scored(scores, top, run.main, run.side, in_time, task)
