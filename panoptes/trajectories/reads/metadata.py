"""What an archive says of a run and its samples, in terms that belong to no one harness."""

from collections.abc import Mapping, Sequence
from itertools import groupby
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

    scale: Scale
    actions: tuple[Score, ...] = ()  # one for each committed action, or none at all
    trajectory: Score | None = None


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
    verdicts = []
    for turn, together in groupby(actions, lambda action: action.turn):
        calls = list(together)
        judged = next((action for action in calls if not action.skip_reason), calls[0])
        for action in calls:
            if turn not in by_turn:
                own = action is judged or action.skip_reason
                verdicts.append(missing_verdict(action, scale) if own else _with_turn(scale))
            else:
                verdicts.append(by_turn[turn] if action is judged else _with_turn(scale))
    return tuple(verdicts)


def _with_turn(scale: Scale) -> Score:
    return skipped("judged with its turn", scale)
