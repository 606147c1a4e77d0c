"""What a layout finds in a sample, in terms that belong to none of them."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Literal

from inspect_ai.scorer import CORRECT, INCORRECT, PARTIAL, Score
from msgspec import Struct

from panoptes.trajectories.monitor_verdict import Scale, number, skipped, unscored
from panoptes.trajectories.reads.actions import Action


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
    """Whether a recorded outcome is a full success, if it is a decision at all."""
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
