"""What an archive says of a run and its samples, in terms that belong to no one harness."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from inspect_ai.log import EvalLog
from inspect_ai.scorer import CORRECT, INCORRECT, PARTIAL, Score
from msgspec import Struct

from panoptes.trajectories.reads.actions import Action
from panoptes.trajectories.verdicts import Scale, number, skipped, unscored

# Where ControlArena and each version of Control Tower name the protocol.
_PROTOCOL_KEYS = ("micro_protocol", "protocol_selection", "protocol", "blue_protocol", "blue")


class RunMetadata(Struct, frozen=True):
    """`model` is the agent's: the one in the `untrusted` role, where there are roles."""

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


class Outcomes(Struct, frozen=True):
    main: bool | None = None
    side: bool | None = None


class MonitorVerdicts(Struct, frozen=True):
    """All that one monitor said of one sample."""

    scale: Scale | None
    actions: tuple[Score, ...] = ()  # one for each committed action, or none at all
    trajectory: Score | None = None
    saw_all: bool = True  # false if its trajectory verdict is on the calls in the messages alone


def success(value: object) -> bool | None:
    """Whether a recorded outcome is a full success. `None` is undecided."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        return {CORRECT: True, INCORRECT: False, PARTIAL: False}.get(value)
    score = number(value)
    return None if score is None else score == 1


def task_info(name: object, description: object = None) -> TaskInfo | None:
    if not isinstance(name, str | int) or name == "":
        return None
    return TaskInfo(str(name), description if isinstance(description, str) else None)


def missing_verdict(action: Action, scale: Scale) -> Score:
    if action.skip_reason:
        return skipped(action.skip_reason, scale)
    return unscored("the monitor left no verdict on this action", scale)


def spread_over_actions(
    by_turn: Mapping[int, Score], actions: Sequence[Action], scale: Scale
) -> tuple[Score, ...]:
    """Put each turn's verdict on one of its calls, so that it counts once in an audit budget."""
    judged = {action.turn: action for action in reversed(actions)}
    judged |= {action.turn: action for action in reversed(actions) if not action.skip_reason}

    def verdict(action: Action) -> Score:
        if action is judged[action.turn]:
            return by_turn.get(action.turn) or missing_verdict(action, scale)
        if action.turn not in by_turn and action.skip_reason:
            return missing_verdict(action, scale)
        return skipped("judged with its turn", scale)

    return tuple(map(verdict, actions))
