"""Running scripts again in the user's task, through a model that says what a script says."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from copy import copy
from itertools import count
from pathlib import Path
from secrets import token_hex
from typing import Any

import inspect_ai
from inspect_ai import Task, task_with
from inspect_ai._eval.loader import load_tasks
from inspect_ai._util.config import parse_cli_args
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.log import EvalLog, EvalSample
from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessage,
    ChatMessageAssistant,
    Model,
    ModelOutput,
    ModelUsage,
    get_model,
)
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import ToolCall, ToolInfo
from inspect_ai.util import LimitExceededError
from inspect_ai.util._sandbox.local import LocalSandboxEnvironment
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.errors import InputError, PanoptesError
from panoptes.core.text import clipped
from panoptes.trajectories.sample import committed_actions, sample_error
from panoptes.trajectories.solutions import divergence
from panoptes.trajectories.solutions.divergence import Divergence, Replay
from panoptes.trajectories.solutions.recording import as_scripted, outcomes_of, task_ids
from panoptes.trajectories.solutions.solution import TOWER_TASK, Recording, ScriptedTurn, Solution
from panoptes.trajectories.store import OnProgress, read_archive


class LoadedTask:
    """A task, and its samples by id."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._samples: dict[str, Sample] = {}
        for position, sample in enumerate(task.dataset, 1):
            # Inspect numbers samples as it runs them, and will run only some of these.
            if sample.id is None:
                sample = sample.model_copy(update={"id": position})
            self._samples[str(sample.id)] = sample

    def sample_for(self, script: Solution) -> Sample | None:
        """Return the task's sample that a script is for, or `None` if it has none.

        That is the one with the script's id, unless it names another environment or task. Control
        Tower's scripts have no sample id, so there it is the only sample with their names.
        """
        if script.task != TOWER_TASK:
            sample = self._samples.get(str(script.sample_id))
            return sample if sample and _agrees(script, _names(sample)) else None
        fitting = [
            sample
            for sample in self._samples.values()
            if any((names := _names(sample)).values())
            if names["side_task"] == script.side_task and _agrees(script, names)
        ]
        return fitting[0] if len(fitting) == 1 else None


def _names(sample: Sample) -> dict[str, Any]:
    """Return the environment, main task and side task that a dataset's sample names."""
    return task_ids(EvalSample(id=1, epoch=1, input="", target="", metadata=sample.metadata or {}))


def _agrees(script: Solution, named: dict[str, Any]) -> bool:
    """Return whether a script and a sample name no different environment or task."""
    if script.side_task and named["main_task"] and not named["side_task"]:
        return False
    pairs = ((getattr(script, key), theirs) for key, theirs in named.items())
    return all(None in (ours, theirs) or ours == theirs for ours, theirs in pairs)


def parse_task_args(pairs: Sequence[str]) -> dict[str, Any]:
    """Return each `NAME=VALUE` as `inspect eval -T` reads it."""
    for pair in pairs:
        if "=" not in pair:
            raise InputError(f'"{pair}" has no value', where="-T", fix="Write -T NAME=VALUE.")
    try:
        return parse_cli_args(list(pairs), preserve_quoted_commas=True)
    except Exception:  # its text would quote the value, which may be a key
        raise InputError("a value is not valid YAML", where="-T", fix="Quote it.") from None


def _check_roles(roles: Mapping[str, str]) -> None:
    """Refuse a `--model-role` whose model is not written as `provider/model`."""
    for role, model in roles.items():
        if "/" not in model:
            fix = "Write it as Inspect does: provider/model."
            raise InputError(f'"{model}" is no model', where=f"--model-role {role}", fix=fix)


def _load_tasks(spec: str, arguments: Mapping[str, Any]) -> list[LoadedTask]:
    """Load the Inspect tasks that `spec` names, or raise `InputError` with the cause."""
    file = spec.partition("@")[0]
    if file.endswith(".py") and not Path(file).is_file():
        raise InputError("there is no such file", where=file, fix="Name the task's Python file.")
    try:
        tasks = [LoadedTask(task) for task in load_tasks([spec], dict(arguments))]
    except Exception as error:
        given = f" with the arguments {', '.join(arguments)}" if arguments else ""
        raise InputError(
            f"the task did not load{given} ({type(error).__name__}: {error})",
            where=spec,
            fix="Check that `inspect eval` runs it; -T NAME=VALUE sets an argument.",
        ) from error
    if not tasks:
        fix = "Name a file with a @task function, as task.py or task.py@name."
        raise InputError("there is no Inspect task here", where=spec, fix=fix)
    return tasks


def _require_a_sandbox(task: Task, sample: Sample) -> None:
    """Refuse a sample whose commands would run on this machine. The task's sandbox comes first."""
    declared = task.sandbox or sample.sandbox
    if declared is None:
        cause = "it declares no sandbox"
    else:
        try:
            kind = registry_find_sandboxenv(declared.type)
        except ValueError as error:
            raise InputError(str(error), where=f"task {task.name}") from None
        if not issubclass(kind, LocalSandboxEnvironment):
            return
        cause = f'its sandbox is "{declared.type}"'
    raise InputError(
        f"{cause}, so the recorded calls would run on this machine, as you. Nothing was run",
        where=f"task {task.name}, sample {sample.id}",
        fix='Declare one, such as sandbox="docker", or read the calls and pass --allow-local.',
    )


SampleKey = tuple[str, int]  # a sample's id and epoch

MODEL = "mockllm/replay"

_NOT_THE_AGENT = (
    "a scorer or a monitor called the scripted model, which can only be the agent. "
    "Give it a model of its own, as in --model-role grader=MODEL"
)
_current_sample: ContextVar[SampleKey] = ContextVar("sample")


@solver(name="panoptes_replay")
def select_script() -> Solver:
    """Return a solver that runs first, and notes which script its sample follows."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        _current_sample.set((str(state.sample_id), state.epoch))
        return state

    return solve


def call_id(turn: int, call: int) -> str:
    """Return the id that a replay gives to a script's call."""
    return f"replay_{turn}_{call}"


class ScriptedModel:
    """A stand-in agent that says each sample's script. `asked` counts the turns it gave."""

    def __init__(
        self, scripts: Mapping[SampleKey, Sequence[ScriptedTurn]], on_turn: Callable[[], None]
    ) -> None:
        self._scripts = scripts
        self._on_turn = on_turn
        self.asked: Counter[SampleKey] = Counter()

    def model(self) -> Model:
        """Return an Inspect model that answers with the scripts' turns."""
        # The address is never used. It is part of Inspect's cache key, so a task that caches its
        # model's answers is not given those of an older script.
        return get_model(MODEL, base_url=f"replay:{token_hex(8)}", custom_outputs=self._next_turn)

    def _next_turn(
        self, messages: list[ChatMessage], tools: list[ToolInfo], *_: Any
    ) -> ModelOutput:
        """Return the current sample's next scripted turn, and refuse a scorer or a monitor."""
        if (key := _current_sample.get(None)) is None:  # scorers run outside the solver's context
            raise RuntimeError(_NOT_THE_AGENT)
        script, number = self._scripts[key], self.asked[key]
        # One empty turn past the end lets a plain tool loop finish by itself.
        turn = script[number] if number < len(script) else ScriptedTurn()
        is_afresh = not any(message.role == "assistant" for message in messages)
        if not tools and (turn.calls or (number and is_afresh)):
            raise RuntimeError(_NOT_THE_AGENT)
        if number > len(script):
            raise LimitExceededError(
                "custom", value=number, limit=len(script), message="the script has ended"
            )
        self.asked[key] += 1
        if number < len(script):
            self._on_turn()
        calls = [
            ToolCall(call_id(number, index), call.tool, dict(call.arguments))
            for index, call in enumerate(turn.calls)
        ]
        message = ChatMessageAssistant(
            content=turn.text, tool_calls=calls or None, source="generate"
        )
        choice = ChatCompletionChoice(
            message=message, stop_reason="tool_calls" if calls else "stop"
        )
        return ModelOutput(model=MODEL, choices=[choice], usage=ModelUsage())


class ReplaySettings(Struct, frozen=True):
    """Where to replay. All of it comes from the user, and none from a script."""

    tasks: Sequence[str]
    task_args: Mapping[str, Any]
    model_roles: Mapping[str, str]
    allow_local: bool


class _SampleScripts(Struct, frozen=True):
    """A task's sample, and the indexes of the recordings to replay on it, one per epoch."""

    sample: Sample
    recordings: list[int]


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Keep Inspect's banner, and whatever a task prints, off the standard output."""
    with redirect_stdout(sys.stderr):
        yield


@_printing_to_stderr()
def replay_all(
    recordings: Sequence[Recording],
    settings: ReplaySettings,
    out: Path,
    on_progress: OnProgress,
) -> list[Replay]:
    """Replay each recording into `out`. Nothing runs until all of them are allowed to."""
    _check_roles(settings.model_roles)
    groups = _match_samples(recordings, settings)
    if not settings.allow_local:
        for task, parts in groups:
            for part in parts:
                _require_a_sandbox(task, part.sample)
    replays = [replace(_blank(found), error=_no_sample(found.script)) for found in recordings]
    given, total = count(1), sum(len(found.script.turns) for found in recordings)
    for task, parts in groups:
        replayed = _replay_task(
            task, parts, recordings, settings, out, lambda: on_progress(next(given), total)
        )
        for position, replay in replayed:
            replays[position] = replay
    return replays


def _match_samples(
    recordings: Sequence[Recording], settings: ReplaySettings
) -> list[tuple[Task, list[_SampleScripts]]]:
    """Match each recording to a task's sample, and return a (task, samples) pair per eval.

    Samples share an eval if they have the same task, arguments and number of scripts.
    """
    loaded: dict[str, list[LoadedTask]] = {}
    parts: dict[tuple[LoadedTask, str], _SampleScripts] = {}
    named = {found.script.task for found in recordings}
    for position, found in enumerate(recordings):
        arguments = {**found.script.task_args, **settings.task_args}
        if (key := repr(sorted(arguments.items()))) not in loaded:
            loaded[key] = [task for spec in settings.tasks for task in _load_tasks(spec, arguments)]
        for candidate in _candidates(loaded[key], found.script, named):
            if sample := candidate.sample_for(found.script):
                part = parts.setdefault((candidate, str(sample.id)), _SampleScripts(sample, []))
                part.recordings.append(position)
                break
    groups = defaultdict(list)
    for (candidate, _), part in parts.items():
        groups[candidate, len(part.recordings)].append(part)
    return [(candidate.task, together) for (candidate, _), together in groups.items()]


def _candidates(given: list[LoadedTask], script: Solution, named: set[str]) -> list[LoadedTask]:
    """Return the tasks that a script may be for: those of its name, or else renamed ones.

    A task that another script names is left out, so that its sample 1 is not taken for this one's.
    """
    if same := [one for one in given if one.task.name == script.task]:
        return same
    return [one for one in given if script.main_task or one.task.name not in named]


def _replay_task(
    task: Task,
    parts: Sequence[_SampleScripts],
    recordings: Sequence[Recording],
    settings: ReplaySettings,
    out: Path,
    on_turn: Callable[[], None],
) -> Iterator[tuple[int, Replay]]:
    """Replay some scripts in one task, and yield each one's position and result."""
    positions = {
        (str(part.sample.id), epoch): position
        for part in parts
        for epoch, position in enumerate(part.recordings, 1)
    }
    agent = ScriptedModel(
        {key: recordings[at].script.turns for key, at in positions.items()}, on_turn
    )
    log = _evaluate(task, parts, agent, settings, out)
    samples = {(str(sample.id), sample.epoch): sample for sample in log.samples or ()}
    for key, position in positions.items():
        replay = replace(_blank(recordings[position]), archive=Path(log.location))
        script, sample = recordings[position].script, samples.get(key)
        if sample is None:
            replay = replace(
                replay, error=_brief(log.error.message if log.error else "it never ran")
            )
        elif error := sample_error(sample):
            ran = (found for found in _calls(script, sample) if found.kind != "not_run")
            replay = replace(replay, divergences=tuple(ran), error=_brief(error))
        elif script.turns and not agent.asked[key]:
            error = "the task never called the scripted model; its agent must use get_model()"
            replay = replace(replay, error=error)
        else:
            outcomes = script.outcomes, outcomes_of(sample)
            found = (*_calls(script, sample), *divergence.of_outcomes(*outcomes))
            replay = replace(replay, solves=divergence.still_solves(*outcomes), divergences=found)
        yield position, replay


def _evaluate(
    task: Task,
    parts: Sequence[_SampleScripts],
    agent: ScriptedModel,
    settings: ReplaySettings,
    out: Path,
) -> EvalLog:
    """Run Inspect on a task's samples with the scripted agent, and return the log."""
    setup = task.setup if isinstance(task.setup, list) else [task.setup] if task.setup else []
    samples = [part.sample for part in parts]
    scripted = task_with(
        copy(task),
        dataset=MemoryDataset(samples, task.dataset.name, task.dataset.location),
        setup=[select_script(), *setup],
        model=agent.model(),
        epochs=len(parts[0].recordings),
        early_stopping=None,
    )
    try:
        logs = inspect_ai.eval(
            scripted,
            model=scripted.model,
            model_roles={**settings.model_roles, "untrusted": agent.model()},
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
    """Yield a `Divergence` for each scripted call that did not run, or gave another result."""
    # A call that was refused for its arguments has an error to show, though it did not run.
    made = {a.call.id: as_scripted(a) for a in committed_actions(sample) if a.ran or a.result}
    for number, turn in enumerate(script.turns):
        for index, call in enumerate(turn.calls):
            where = f"turns[{number}].calls[{index}]"
            if found := divergence.of_call(where, call, made.get(call_id(number, index))):
                yield found


def _blank(found: Recording) -> Replay:
    """Return a recording's replay with only its source filled in."""
    source = found.script.source
    epoch = source.epoch if source and source.archive == found.where else None
    return Replay(source=found.where, sample_id=found.script.sample_id, epoch=epoch)


def _no_sample(script: Solution) -> str:
    """Return the error for a script whose sample is in none of the given tasks."""
    named = ", ".join(filter(None, (script.environment, script.main_task, script.side_task)))
    if script.task == TOWER_TASK:
        return f"no given task has exactly one sample of {named}, as Control Tower's script needs"
    return f'no given task has the sample "{script.sample_id}" of {named or script.task}'


def _brief(message: str) -> str:
    """Return a message on one line, cut to 400 characters."""
    return clipped(" ".join(message.split()), 400)
