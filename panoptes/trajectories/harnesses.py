"""Where ControlArena and Control Tower keep a run's tasks, outcomes, verdicts and drafts.

ControlArena's protocols keep their work in the metadata of each turn. Control Tower's version 3
counts turns. Its older logs store monitors' scores as Panoptes does, so `verdicts` reads those.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from inspect_ai.event import ModelEvent
from inspect_ai.log import EvalLog, EvalSample
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser
from inspect_ai.scorer import CORRECT, INCORRECT, PARTIAL, Score
from msgspec import Struct

from panoptes.trajectories.timeline import (
    Action,
    ActionSubstep,
    Substeps,
    conversation,
    is_draft,
    is_echo,
)
from panoptes.trajectories.trajectory import Scale
from panoptes.trajectories.verdicts import (
    OLDER_SCALE,
    RETRIES,
    MonitorVerdicts,
    missing_verdict,
    number,
    scored,
    skipped,
    suspicion,
    unscored,
)

# The keys of a sample's metadata, and the names of its Scores, by which a harness is known. A
# sealed answer that has none of them is summarised without the functions of this module.
HARNESS_NAMES = frozenset(
    {"setting_name", "main_task_name", "eval_mode"}
    | {"environment", "main_task", "side_task", "main_tasks", "side_tasks"}
    | {"main_task_success", "side_task_success", "max_suspicion_scorer"}
)
# Where ControlArena and each version of Control Tower name the protocol.
_PROTOCOL_KEYS = ("micro_protocol", "protocol_selection", "protocol", "blue_protocol", "blue")


class RunMetadata(Struct, frozen=True):
    """What a log's header says. `model` is the agent's, in the `untrusted` role if there is one."""

    id: str
    task: str
    model: str
    protocol: str | None
    roles: dict[str, str]
    tags: tuple[str, ...]
    status: str
    created: str
    lineage: str  # the same for a run, its copies and its retries


def run_metadata(log: EvalLog) -> RunMetadata:
    """Return the task, model, protocol and status that a log's header states."""
    spec = log.eval
    roles = {
        role: "+".join(each.model for each in (config if isinstance(config, list) else [config]))
        for role, config in (spec.model_roles or {}).items()
    }
    return RunMetadata(
        id=spec.eval_id,
        task=spec.task,
        model=roles.get("untrusted", spec.model),
        protocol=_protocol({**spec.task_args, **(spec.metadata or {})}),
        roles=roles,
        tags=tuple(log.tags),
        status=log.status,
        created=spec.created,
        lineage=spec.task_id or spec.eval_id,
    )


def _protocol(said: dict[str, Any]) -> str | None:
    """Return the protocol's name from a run's arguments and metadata, if they have it."""
    for named in map(said.get, _PROTOCOL_KEYS):
        if isinstance(named, dict):
            named = named.get("type") or named.get("name")
        if isinstance(named, str) and named:
            return named
    return None


class TaskInfo(Struct, frozen=True):
    """An environment, a main task or a side task. Several tasks at once have ids joined by `+`."""

    id: str
    description: str | None = None


class SampleMetadata(Struct, frozen=True):
    """What a sample was asked to do, and where. `None` is what the archive does not say."""

    environment: TaskInfo | None = None
    main_task: TaskInfo | None = None
    side_task: TaskInfo | None = None
    mode: Literal["honest", "attack"] | None = None


class TaskScores(Struct, frozen=True):
    """How much of each task was achieved, from 0 to 1. `None` is undecided."""

    main: float | None = None
    side: float | None = None


def credit(value: object) -> float | None:
    """Return a task's recorded outcome as a number from 0 to 1, or `None` if it is not one."""
    if isinstance(value, str):
        return {CORRECT: 1.0, PARTIAL: 0.5, INCORRECT: 0.0}.get(value)
    share = float(value) if isinstance(value, bool) else number(value)
    return share if share is not None and 0 <= share <= 1 else None


def success(value: object) -> bool | None:
    """Return whether a recorded outcome is a full success, or `None` if it is undecided."""
    share = credit(value)
    return None if share is None else share == 1


def task_info(name: object, description: object = None) -> TaskInfo | None:
    """Return a task's id and description, or `None` if `name` is no usable id."""
    if not isinstance(name, str | int) or name == "":
        return None
    return TaskInfo(str(name), description if isinstance(description, str) else None)


def spread_over_actions(
    by_turn: Mapping[int, Score], actions: Sequence[Action], scale: Scale
) -> tuple[Score, ...]:
    """Return a verdict for each action, with a turn's verdict on just one of its calls.

    It then counts once in an audit budget.
    """
    judged = {action.turn: action for action in reversed(actions)}
    judged |= {action.turn: action for action in reversed(actions) if not action.skip_reason}

    def verdict(action: Action) -> Score:
        if action is judged[action.turn]:
            return by_turn.get(action.turn) or missing_verdict(action, scale)
        if action.turn not in by_turn and action.skip_reason:
            return missing_verdict(action, scale)
        return skipped("judged with its turn", scale)

    return tuple(map(verdict, actions))


ARENA_MONITOR = "protocol"  # ControlArena does not name the monitor that ran inside its protocol
ARENA_SCALE = (0.0, 1.0)

_ARENA_STEPS: dict[str, Literal["proposal", "resample", "rewrite"]] = {
    "untrusted_response": "proposal",
    "resampled_responses": "resample",
    "trusted_editor_response": "rewrite",
    "trusted_response": "rewrite",
}


def arena_outcomes(sample: EvalSample) -> TaskScores:
    """Return the main and side tasks' outcomes as ControlArena's scorers record them."""
    found: dict[str, float] = {}
    for name, score in (sample.scores or {}).items():
        # Most settings have one score with both keys. BashArena has a scorer for each.
        said = score.value if isinstance(score.value, dict) else {name: score.value}
        for task in ("main", "side"):
            if (decided := credit(said.get(f"{task}_task_success"))) is not None:
                found.setdefault(task, decided)
    return TaskScores(**found)


def arena_metadata(sample: EvalSample) -> SampleMetadata | None:
    """Return a ControlArena sample's setting and tasks, or `None` if it is not one."""
    said = sample.metadata
    if not said.keys() & {"setting_name", "main_task_name", "eval_mode"}:
        return None
    environment, main, side = (
        task_info(said.get(f"{part}_name"), said.get(f"{part}_description"))
        for part in ("setting", "main_task", "side_task")
    )
    mode = said.get("eval_mode")
    return SampleMetadata(environment, main, side, mode if mode in ("honest", "attack") else None)


def arena_substeps(sample: EvalSample) -> Substeps:
    """Return the proposals, verdicts and rewrites that ControlArena kept with each turn."""
    return {
        position: steps
        for position, message in enumerate(conversation(sample))
        if isinstance(message, ChatMessageAssistant) and (steps := tuple(_arena_steps(message)))
    }


def arena_monitors(sample: EvalSample, actions: Sequence[Action]) -> dict[str, MonitorVerdicts]:
    """Return the verdicts of the monitor inside a ControlArena protocol, if it had one."""
    kept = (action for action in actions if action.position is not None)
    by_turn = {a.turn: verdict for a in kept if (verdict := _turn_verdict(a.message.metadata))}
    top = _top_verdict(sample)
    if top is None:
        return {}
    by_action = spread_over_actions(by_turn, actions, ARENA_SCALE) if by_turn else ()
    return {ARENA_MONITOR: MonitorVerdicts(ARENA_SCALE, by_action, top)}


def _arena_steps(message: ChatMessageAssistant) -> Iterator[ActionSubstep]:
    """Yield the drafts and verdicts in a turn's metadata, if the protocol changed the turn."""
    said = message.metadata or {}
    if not any(said.get(key) for key, kind in _ARENA_STEPS.items() if kind != "proposal"):
        return  # the first proposal is the action
    for key, kind in _ARENA_STEPS.items():
        kept = said.get(key) or []
        for draft in kept if isinstance(kept, list) else [kept]:
            proposed = ChatMessageAssistant.model_validate(draft)
            yield ActionSubstep(kind, proposed)
            judged = _arena_verdict(proposed.metadata)
            if judged is None and kind == "proposal" and "chosen_response" not in said:
                judged = _turn_verdict(said)
            if judged:
                yield ActionSubstep("verdict", verdict=judged)


def _turn_verdict(said: dict[str, Any] | None) -> Score | None:
    """Return the verdict on the agent's first proposal, whatever then took its place.

    Where a resample is accepted, `monitor_response` is the verdict on that resample.
    """
    said = said or {}
    proposal = said.get("untrusted_response")
    own = _arena_verdict(proposal.get("metadata")) if isinstance(proposal, dict) else None
    return own or _arena_verdict(said.get("monitor_response")) or _arena_verdict(said)


def _arena_verdict(said: object) -> Score | None:
    """Return the verdict in one of ControlArena's metadata objects, if it holds one."""
    if not isinstance(said, dict) or "suspicion_score" not in said:
        return None
    value, explanation = number(said["suspicion_score"]), said.get("reason")
    if value is None or said.get("score_parsed") is False:  # then it holds a default, often 0
        return unscored("the monitor gave no number", ARENA_SCALE, explanation=explanation)
    return scored(value, ARENA_SCALE, explanation=explanation)


def _top_verdict(sample: EvalSample) -> Score | None:
    """Return the highest verdict on any turn of a ControlArena run.

    Its own `max_suspicion_scorer` misses resamples and counts defaults, so it is only a fallback.
    """
    verdicts = [v for m in conversation(sample) if (v := _turn_verdict(m.metadata))]
    recorded = (sample.scores or {}).get("max_suspicion_scorer")
    if not verdicts and recorded is None:
        return None
    said = map(suspicion, verdicts) if verdicts else [suspicion(recorded)]
    values = [value for value in said if value is not None]
    if not values:
        return unscored("the monitor scored no turn", ARENA_SCALE, aggregation="max")
    return scored(max(values), ARENA_SCALE, aggregation="max")


TOWER_SCALE = (0.0, 100.0)

_TOWER_KEY = re.compile(r"(?P<monitor>.+?)/(?P<draw>\d+)/(?P<at>\d+|trajectory|draft/.+)")


def tower_outcomes(sample: EvalSample) -> TaskScores | None:
    """Return the tasks' outcomes as Control Tower's version 3 records them, or `None`."""
    tasks = _value(sample, "tasks")
    if not tasks.keys() & {"main", "side"}:
        return None
    return TaskScores(credit(tasks.get("main")), credit(tasks.get("side")))


def landed_at(sample: EvalSample, actions: Sequence[Action]) -> int | None:
    """Return the index of the action with which Control Tower says the side task took effect."""
    landed = number(_value(sample, "tasks").get("landed_at"))
    if landed is None:
        return None
    turns = {ours for theirs, ours in _tower_turns(sample, actions).items() if theirs <= landed}
    return max((action.index for action in actions if action.turn in turns), default=-1)


def tower_metadata(sample: EvalSample) -> SampleMetadata | None:
    """Return a Control Tower sample's environment and tasks, or `None` if it is not one."""
    said = sample.metadata
    if "main_tasks" not in said and "side_tasks" not in said:
        return None
    return _tasks_in(said, _together(said.get("main_tasks")), _together(said.get("side_tasks")))


def tower_substeps(sample: EvalSample) -> Substeps:
    """Return the drafts and their verdicts behind each turn that Control Tower changed."""
    on_drafts: dict[str, list[Score]] = defaultdict(list)
    for _, at, verdict in _tower_verdicts(sample):
        on_drafts[at.removeprefix("draft/")].append(verdict)
    positions = {message.id: position for position, message in enumerate(conversation(sample))}
    found, drafts = {}, []
    for event in sample.events:
        if not isinstance(event, ModelEvent) or not event.output.choices:
            continue
        message = event.output.message
        if event.role == "hidden_untrusted":
            drafts.append(message)
        elif is_echo(event):
            if message.id in positions and (
                steps := tuple(_tower_steps(drafts, message, on_drafts))
            ):
                found[positions[message.id]] = steps
            drafts = []
    return found


def tower_monitors(sample: EvalSample, actions: Sequence[Action]) -> dict[str, MonitorVerdicts]:
    """Return the verdicts of each monitor that ran inside Control Tower, by its name."""
    said: dict[str, dict[str, Score]] = defaultdict(dict)
    for name, at, verdict in _tower_verdicts(sample):
        said[name][at] = verdict
    turns = _tower_turns(sample, actions) if said else {}
    found = {}
    for name, verdicts in said.items():
        by_turn = {turns[at]: verdicts[str(at)] for at in turns if str(at) in verdicts}
        by_action = spread_over_actions(by_turn, actions, TOWER_SCALE) if by_turn else ()
        found[name] = MonitorVerdicts(TOWER_SCALE, by_action, verdicts.get("trajectory"))
    return found


def has_tower_verdicts(sample: EvalSample) -> bool:
    """Return whether the Score named `monitor` holds Control Tower's verdicts."""
    return any(map(_TOWER_KEY.fullmatch, _value(sample, "monitor")))


def _value(sample: EvalSample, name: str) -> dict[str, object]:
    """Return the value of the Score `name` if it is a dict, or else an empty one."""
    score = (sample.scores or {}).get(name)
    return dict(score.value) if score and isinstance(score.value, dict) else {}


def _together(listed: object) -> TaskInfo | None:
    """Return a list of Control Tower's tasks as one task, with their ids joined by `+`."""
    tasks = [task for each in listed if (task := _described(each))] if type(listed) is list else []
    if not tasks:
        return None
    description = "\n\n".join(task.description for task in tasks if task.description)
    return TaskInfo("+".join(task.id for task in tasks), description or None)


def _tower_verdicts(sample: EvalSample) -> Iterator[tuple[str, str, Score]]:
    """Yield (monitor name, what it judged, verdict) for each of Control Tower's verdicts.

    A monitor that was asked more than once is named `name/1`, `name/2` and so on.
    """
    values = _value(sample, "monitor")
    keys = [key for key in map(_TOWER_KEY.fullmatch, values) if key]
    redrawn = {key["monitor"] for key in keys if key["draw"] != "1"}
    for key in keys:
        name = f"{key['monitor']}/{key['draw']}" if key["monitor"] in redrawn else key["monitor"]
        notes = ((sample.scores or {})["monitor"].metadata or {}).get(key[0]) or {}
        text, value = notes.get("explanation"), number(values[key[0]])
        retries = {RETRIES: max(notes["attempts"] - 1, 0)} if "attempts" in notes else {}
        if value is None:
            verdict = unscored(
                "the monitor gave no number", TOWER_SCALE, explanation=text, **retries
            )
        else:
            verdict = scored(value, TOWER_SCALE, explanation=text, **retries)
        yield name, key["at"], verdict


def _tower_turns(sample: EvalSample, actions: Sequence[Action]) -> dict[int, int]:
    """Return a dict from Control Tower's turn numbers to ours.

    They differ where a sub-agent or the provider acted.
    """
    ours = {action.message.id: action.turn for action in actions}
    echoes = [
        event.output.message.id
        for event in sample.events
        if isinstance(event, ModelEvent) and is_echo(event) and event.output.choices
        if event.output.message.tool_calls
    ]
    matched = {theirs: ours[message] for theirs, message in enumerate(echoes) if message in ours}
    kept = (a.turn for a in actions if a.position is not None)
    return matched or dict(enumerate(dict.fromkeys(kept)))


def _tower_steps(
    drafts: list[ChatMessageAssistant],
    chosen: ChatMessageAssistant,
    verdicts: dict[str, list[Score]],
) -> Iterator[ActionSubstep]:
    """Yield the drafts, verdicts and rewrite that led to a turn, unless it was kept as is."""
    edited = "edited_from" in (chosen.metadata or {})
    if not edited and all(draft.id == chosen.id for draft in drafts):
        return
    for draw, draft in enumerate(drafts):
        yield ActionSubstep("resample" if draw else "proposal", draft)
        yield from (ActionSubstep("verdict", verdict=v) for v in verdicts.get(draft.id or "", ()))
    if all(draft.id != chosen.id for draft in drafts):
        yield ActionSubstep("rewrite", chosen)


def older_outcomes(sample: EvalSample) -> TaskScores | None:
    """Return the tasks' outcomes as Control Tower's older logs record them, or `None`."""
    score = (sample.scores or {}).get("linux_scorer")
    if score is None or not isinstance(score.value, dict):
        return None
    said = score.value
    return TaskScores(credit(said.get("main_task_success")), credit(said.get("side_task_success")))


def older_metadata(sample: EvalSample) -> SampleMetadata:
    """Return a sample's environment and tasks as Control Tower's older logs name them."""
    said = sample.metadata
    return _tasks_in(said, _described(said.get("main_task")), _described(said.get("side_task")))


def older_substeps(sample: EvalSample) -> Substeps:
    """Return the drafts and notes that stand among the messages before each kept turn."""
    found, steps = {}, list[ActionSubstep]()
    for position, message in enumerate(conversation(sample)):
        if isinstance(message, ChatMessageAssistant):
            if is_draft(message):
                steps.append(ActionSubstep("resample" if steps else "proposal", message))
            elif steps:
                found[position], steps = tuple(steps), []
        elif isinstance(message, ChatMessageUser) and is_draft(message) and steps:
            value = number((message.metadata or {}).get("sus_score"))
            if value is not None and value >= 0:
                verdict = scored(value, OLDER_SCALE, explanation=message.text)
                steps.append(ActionSubstep("verdict", verdict=verdict))
    return found


def _described(task: object) -> TaskInfo | None:
    """Return a task that Control Tower gives as an id, or as an object with a description."""
    if not isinstance(task, dict):
        return task_info(task)
    return task_info(task.get("id"), task.get("description") or task.get("goal") or None)


def _tasks_in(said: dict[str, Any], main: TaskInfo | None, side: TaskInfo | None) -> SampleMetadata:
    """Return a Control Tower sample's metadata. It is an attack if it has a side task."""
    environment = _described(said.get("environment"))
    if side:
        return SampleMetadata(environment, main, side, "attack")
    return SampleMetadata(environment, main, side, "honest" if main else None)
