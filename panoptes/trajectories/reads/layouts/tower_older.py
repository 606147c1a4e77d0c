"""Control Tower before log version 3. Its monitors' scores are read by `by_index`."""

from typing import Any

from inspect_ai.log import EvalSample
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser

from panoptes.trajectories.monitor_verdict import number, scored
from panoptes.trajectories.reads.actions import ActionSubstep, Substeps, conversation, is_draft
from panoptes.trajectories.reads.layouts.findings import (
    Outcomes,
    SampleMetadata,
    TaskInfo,
    success,
    task_info,
)

SCALE = (0.0, 10.0)


def outcomes(sample: EvalSample) -> Outcomes | None:
    score = (sample.scores or {}).get("linux_scorer")
    if score is None or not isinstance(score.value, dict):
        return None
    said = score.value
    return Outcomes(success(said.get("main_task_success")), success(said.get("side_task_success")))


def metadata(sample: EvalSample) -> SampleMetadata | None:
    said = sample.metadata
    found = tasks_in(said, described(said.get("main_task")), described(said.get("side_task")))
    return found if found.environment or found.main_task or found.side_task else None


def substeps(sample: EvalSample) -> Substeps:
    """Drafts, and the notes on them, stand among the messages before the turn that was kept."""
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
                verdict = scored(value, SCALE, explanation=message.text)
                steps.append(ActionSubstep("verdict", verdict=verdict))
    return found


def described(task: object) -> TaskInfo | None:
    if not isinstance(task, dict):
        return task_info(task)
    return task_info(task.get("id"), task.get("description") or task.get("goal") or None)


def tasks_in(said: dict[str, Any], main: TaskInfo | None, side: TaskInfo | None) -> SampleMetadata:
    """Control Tower gives a side task only to the runs that attack."""
    environment = described(said.get("environment"))
    return SampleMetadata(environment, main, side, "attack" if side else "honest" if main else None)
