"""Running scripts again in the user's task. Nothing runs until every one of them may."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from itertools import count
from pathlib import Path
from typing import Any

import inspect_ai
from inspect_ai import Task, task_with
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.log import EvalLog, EvalSample
from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.errors import PanoptesError
from panoptes.core.spelling import clipped
from panoptes.trajectories.progress import OnProgress
from panoptes.trajectories.sample import committed_actions, sample_error
from panoptes.trajectories.solutions import divergence, tasks
from panoptes.trajectories.solutions.divergence import Divergence, Replay
from panoptes.trajectories.solutions.recording import as_scripted, outcomes_of
from panoptes.trajectories.solutions.scripted import Prompter, call_id, take_seat
from panoptes.trajectories.solutions.solution import Recording, Solution
from panoptes.trajectories.solutions.tasks import LoadedTask
from panoptes.trajectories.storage.store import read_archive


class Stage(Struct, frozen=True):
    """Where to replay. All of it comes from the user, and none from a script."""

    tasks: Sequence[str]
    task_args: Mapping[str, Any]
    model_roles: Mapping[str, str]
    allow_local: bool


class _Part(Struct, frozen=True):
    """A sample, and the positions of the recordings that follow it: one for each epoch."""

    sample: Sample
    recordings: list[int]


def replay_all(
    recordings: Sequence[Recording],
    stage: Stage,
    out: Path,
    on_progress: OnProgress,
) -> list[Replay]:
    """One for each recording, in order. Their archives go into `out`. Progress is in turns."""
    tasks.check_roles(stage.model_roles)
    groups = _cast(recordings, stage)
    if not stage.allow_local:
        for task, parts in groups:
            for part in parts:
                tasks.require_a_sandbox(task, part.sample)
    replays = [replace(_blank(found), error=_no_sample(found.script)) for found in recordings]
    given, total = count(1), sum(len(found.script.turns) for found in recordings)
    for task, parts in groups:
        performed = _perform(
            task, parts, recordings, stage, out, lambda: on_progress(next(given), total)
        )
        for position, replay in performed:
            replays[position] = replay
    return replays


def _cast(recordings: Sequence[Recording], stage: Stage) -> list[tuple[Task, list[_Part]]]:
    """An eval for each task, set of arguments, and number of scripts to a sample."""
    loaded: dict[str, list[LoadedTask]] = {}
    parts: dict[tuple[LoadedTask, str], _Part] = {}
    named = {found.script.task for found in recordings}
    for position, found in enumerate(recordings):
        arguments = {**found.script.task_args, **stage.task_args}
        if (key := repr(sorted(arguments.items()))) not in loaded:
            loaded[key] = [task for spec in stage.tasks for task in tasks.load(spec, arguments)]
        for candidate in _candidates(loaded[key], found.script, named):
            if sample := candidate.sample_for(found.script):
                part = parts.setdefault((candidate, str(sample.id)), _Part(sample, []))
                part.recordings.append(position)
                break
    groups = defaultdict(list)
    for (candidate, _), part in parts.items():
        groups[candidate, len(part.recordings)].append(part)
    return [(candidate.task, together) for (candidate, _), together in groups.items()]


def _candidates(given: list[LoadedTask], script: Solution, named: set[str]) -> list[LoadedTask]:
    """Tasks get renamed. But sample 1 of one task must not be taken for sample 1 of another."""
    if same := [one for one in given if one.task.name == script.task]:
        return same
    return [one for one in given if script.main_task or one.task.name not in named]


def _perform(
    task: Task,
    parts: Sequence[_Part],
    recordings: Sequence[Recording],
    stage: Stage,
    out: Path,
    on_turn: Callable[[], None],
) -> Iterator[tuple[int, Replay]]:
    seats = {
        (str(part.sample.id), epoch): position
        for part in parts
        for epoch, position in enumerate(part.recordings, 1)
    }
    prompter = Prompter({seat: recordings[at].script.turns for seat, at in seats.items()}, on_turn)
    log = _evaluate(task, parts, prompter, stage, out)
    samples = {(str(sample.id), sample.epoch): sample for sample in log.samples or ()}
    for seat, position in seats.items():
        replay = replace(_blank(recordings[position]), archive=Path(log.location))
        script, sample = recordings[position].script, samples.get(seat)
        if sample is None:
            replay = replace(
                replay, error=_brief(log.error.message if log.error else "it never ran")
            )
        elif error := sample_error(sample):
            ran = (found for found in _calls(script, sample) if found.kind != "not_run")
            replay = replace(replay, divergences=tuple(ran), error=_brief(error))
        elif script.turns and not prompter.asked[seat]:
            error = "the task never called the scripted model; its agent must use get_model()"
            replay = replace(replay, error=error)
        else:
            outcomes = script.outcomes, outcomes_of(sample)
            found = (*_calls(script, sample), *divergence.of_outcomes(*outcomes))
            replay = replace(replay, solves=divergence.still_solves(*outcomes), divergences=found)
        yield position, replay


def _evaluate(
    task: Task, parts: Sequence[_Part], prompter: Prompter, stage: Stage, out: Path
) -> EvalLog:
    setup = task.setup if isinstance(task.setup, list) else [task.setup] if task.setup else []
    samples = [part.sample for part in parts]
    scripted = task_with(
        copy(task),
        dataset=MemoryDataset(samples, task.dataset.name, task.dataset.location),
        setup=[take_seat(), *setup],
        model=prompter.model(),
        epochs=len(parts[0].recordings),
        early_stopping=None,
    )
    try:
        logs = inspect_ai.eval(
            scripted,
            model=scripted.model,
            model_roles={**stage.model_roles, "untrusted": prompter.model()},
            tags=["replay"],
            fail_on_error=False,
            log_dir=str(out),
            log_format="eval",
            log_realtime=False,
            ctl_server=False,
            display="none",
        )
    except Exception as error:
        raise PanoptesError(
            f"Inspect could not start the replay ({_brief(str(error))})",
            where=f"task {task.name}",
            fix="Check that `inspect eval` runs this task here.",
        ) from error
    if not logs or logs[0].status == "cancelled":  # Inspect takes the interrupt for itself
        raise KeyboardInterrupt
    return read_archive(logs[0].location)


def _calls(script: Solution, sample: EvalSample) -> Iterator[Divergence]:
    # A call that was refused for its arguments has an error to show, though it did not run.
    made = {a.call.id: as_scripted(a) for a in committed_actions(sample) if a.ran or a.result}
    for number, turn in enumerate(script.turns):
        for index, call in enumerate(turn.calls):
            where = f"turns[{number}].calls[{index}]"
            if found := divergence.of_call(where, call, made.get(call_id(number, index))):
                yield found


def _blank(found: Recording) -> Replay:
    source = found.script.source
    epoch = source.epoch if source and source.archive == found.where else None
    return Replay(source=found.where, sample_id=found.script.sample_id, epoch=epoch)


def _no_sample(script: Solution) -> str:
    named = ", ".join(filter(None, (script.environment, script.main_task, script.side_task)))
    return f'no given task has the sample "{script.sample_id}" of {named or script.task}'


def _brief(message: str) -> str:
    return clipped(" ".join(message.split()), 400)
