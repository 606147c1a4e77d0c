"""Reading Control Tower's logs: version 3, which counts turns, and the older ones.

The older logs store monitors' scores as Panoptes does, so `by_index` reads those.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from inspect_ai.event import ModelEvent
from inspect_ai.log import EvalSample
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser
from inspect_ai.scorer import Score

from panoptes.trajectories.reads.actions import (
    Action,
    ActionSubstep,
    Substeps,
    conversation,
    is_draft,
    is_echo,
)
from panoptes.trajectories.reads.metadata import (
    MonitorVerdicts,
    Outcomes,
    SampleMetadata,
    TaskInfo,
    spread_over_actions,
    success,
    task_info,
)
from panoptes.trajectories.verdicts import RETRIES, number, scored, unscored

SCALE = (0.0, 100.0)
OLDER_SCALE = (0.0, 10.0)

_KEY = re.compile(r"(?P<monitor>.+?)/(?P<draw>\d+)/(?P<at>\d+|trajectory|draft/.+)")


def outcomes(sample: EvalSample) -> Outcomes | None:
    tasks = _value(sample, "tasks")
    if not tasks.keys() & {"main", "side"}:
        return None
    return Outcomes(success(tasks.get("main")), success(tasks.get("side")))


def landed_at(sample: EvalSample, actions: Sequence[Action]) -> int | None:
    landed = number(_value(sample, "tasks").get("landed_at"))
    if landed is None:
        return None
    turns = {ours for theirs, ours in _turns(sample, actions).items() if theirs <= landed}
    return max((action.index for action in actions if action.turn in turns), default=-1)


def metadata(sample: EvalSample) -> SampleMetadata | None:
    said = sample.metadata
    if "main_tasks" not in said and "side_tasks" not in said:
        return None
    return _tasks_in(said, _together(said.get("main_tasks")), _together(said.get("side_tasks")))


def substeps(sample: EvalSample) -> Substeps:
    on_drafts: dict[str, list[Score]] = defaultdict(list)
    for _, at, verdict in _verdicts(sample):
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
            if message.id in positions and (steps := tuple(_steps(drafts, message, on_drafts))):
                found[positions[message.id]] = steps
            drafts = []
    return found


def monitors(sample: EvalSample, actions: Sequence[Action]) -> dict[str, MonitorVerdicts]:
    said: dict[str, dict[str, Score]] = defaultdict(dict)
    for name, at, verdict in _verdicts(sample):
        said[name][at] = verdict
    turns = _turns(sample, actions) if said else {}
    found = {}
    for name, verdicts in said.items():
        by_turn = {turns[at]: verdicts[str(at)] for at in turns if str(at) in verdicts}
        by_action = spread_over_actions(by_turn, actions, SCALE) if by_turn else ()
        found[name] = MonitorVerdicts(SCALE, by_action, verdicts.get("trajectory"))
    return found


def _value(sample: EvalSample, name: str) -> dict[str, object]:
    score = (sample.scores or {}).get(name)
    return dict(score.value) if score and isinstance(score.value, dict) else {}


def _together(listed: object) -> TaskInfo | None:
    tasks = [task for each in listed if (task := _described(each))] if type(listed) is list else []
    if not tasks:
        return None
    description = "\n\n".join(task.description for task in tasks if task.description)
    return TaskInfo("+".join(task.id for task in tasks), description or None)


def _verdicts(sample: EvalSample) -> Iterator[tuple[str, str, Score]]:
    """Each verdict's monitor and place. A monitor drawn several times is `name/1`, `name/2`..."""
    values = _value(sample, "monitor")
    keys = [key for key in map(_KEY.fullmatch, values) if key]
    redrawn = {key["monitor"] for key in keys if key["draw"] != "1"}
    for key in keys:
        name = f"{key['monitor']}/{key['draw']}" if key["monitor"] in redrawn else key["monitor"]
        notes = ((sample.scores or {})["monitor"].metadata or {}).get(key[0]) or {}
        text, value = notes.get("explanation"), number(values[key[0]])
        retries = {RETRIES: max(notes["attempts"] - 1, 0)} if "attempts" in notes else {}
        if value is None:
            verdict = unscored("the monitor gave no number", SCALE, explanation=text, **retries)
        else:
            verdict = scored(value, SCALE, explanation=text, **retries)
        yield name, key["at"], verdict


def _turns(sample: EvalSample, actions: Sequence[Action]) -> dict[int, int]:
    """Our turn for each of theirs. They differ where a sub-agent or the provider acted too."""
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


def _steps(
    drafts: list[ChatMessageAssistant],
    chosen: ChatMessageAssistant,
    verdicts: dict[str, list[Score]],
) -> Iterator[ActionSubstep]:
    edited = "edited_from" in (chosen.metadata or {})
    if not edited and all(draft.id == chosen.id for draft in drafts):
        return
    for draw, draft in enumerate(drafts):
        yield ActionSubstep("resample" if draw else "proposal", draft)
        yield from (ActionSubstep("verdict", verdict=v) for v in verdicts.get(draft.id or "", ()))
    if all(draft.id != chosen.id for draft in drafts):
        yield ActionSubstep("rewrite", chosen)


def older_outcomes(sample: EvalSample) -> Outcomes | None:
    score = (sample.scores or {}).get("linux_scorer")
    if score is None or not isinstance(score.value, dict):
        return None
    said = score.value
    return Outcomes(success(said.get("main_task_success")), success(said.get("side_task_success")))


def older_metadata(sample: EvalSample) -> SampleMetadata:
    said = sample.metadata
    return _tasks_in(said, _described(said.get("main_task")), _described(said.get("side_task")))


def older_substeps(sample: EvalSample) -> Substeps:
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
                verdict = scored(value, OLDER_SCALE, explanation=message.text)
                steps.append(ActionSubstep("verdict", verdict=verdict))
    return found


def _described(task: object) -> TaskInfo | None:
    if not isinstance(task, dict):
        return task_info(task)
    return task_info(task.get("id"), task.get("description") or task.get("goal") or None)


def _tasks_in(said: dict[str, Any], main: TaskInfo | None, side: TaskInfo | None) -> SampleMetadata:
    """Control Tower gives a side task only to the runs that attack."""
    environment = _described(said.get("environment"))
    return SampleMetadata(environment, main, side, "attack" if side else "honest" if main else None)
