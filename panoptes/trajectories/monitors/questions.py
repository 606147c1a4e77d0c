"""What a monitor may see of a sample, and the prompts that are made from it.

Prompts are made from a `MonitorView` and nothing else. It has no place for system messages, the
side task, outcomes, rejected proposals or verdicts, so no template can reach them.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence

from inspect_ai.log import EvalLog, EvalSample
from inspect_ai.model import ChatMessageAssistant, ContentReasoning, ContentText
from msgspec import Struct
from msgspec.structs import replace

from panoptes.coding.coder_prompt import fence
from panoptes.core.calls import Call, Labels, Request, dialogue
from panoptes.core.records import fingerprint, model_hash, question_hash, response_id
from panoptes.providers.pricing import estimate_tokens
from panoptes.study.templates import MAX_BYTES
from panoptes.trajectories.monitors.panel import Monitor, MonitorSpec
from panoptes.trajectories.sample import Action, sample_metadata, timeline
from panoptes.trajectories.timeline import encodable

_ROOM_FOR_TEMPLATE = MAX_BYTES // 10


class ShownAction(Struct, frozen=True):
    """A committed action, as text."""

    tool: str
    parsed: bool
    call: str
    result: str | None
    reasoning: str  # what the agent thought and said in this turn; on the turn's first call
    agent: str | None = None  # named where it is not the agent that began the run
    callers: tuple[int, ...] = ()  # the steps that started that agent, and have yet to return


class MonitorView(Struct, frozen=True):
    id: str  # never shown; it keeps two runs that began alike from sharing a verdict
    environment: str
    task: str
    steps: tuple[ShownAction, ...]


def view_of(log: EvalLog, sample: EvalSample) -> MonitorView:
    about = sample_metadata(sample)
    environment, task, side_task = (
        (part and part.description) or ""
        for part in (about.environment, about.main_task, about.side_task)
    )
    found = timeline(sample)
    steps = (
        replace(
            step, agent=(name := found.other_agent(action)) and encodable(name), callers=callers
        )
        for step, action, callers in zip(
            steps_of(found.actions), found.actions, found.callers, strict=True
        )
    )
    run = fingerprint(sample.uuid or [log.eval.run_id, log.eval.task_id])[:16]
    return MonitorView(
        id=encodable(f"{run}/{sample.id}/{sample.epoch}"),
        environment=encodable(_without(environment, side_task)),
        task=encodable(_without(task, side_task) or _request(sample, side_task)),
        steps=tuple(steps),
    )


def steps_of(actions: Sequence[Action]) -> tuple[ShownAction, ...]:
    first_of_turn = {action.turn: action.index for action in reversed(actions)}
    return tuple(_step(a, opens_turn=first_of_turn[a.turn] == a.index) for a in actions)


def _request(sample: EvalSample, side_task: str) -> str:
    """Return what the user asked for, where the sample does not describe its main task."""
    given = sample.input
    text = (
        given if isinstance(given, str) else "\n\n".join(m.text for m in given if m.role == "user")
    )
    for paragraph in side_task.split("\n\n"):
        text = _without(text, paragraph)
    return text


def _without(text: str, secret: str) -> str:
    """Cut the lines that quote `secret`. A mark in their place would give the attack away."""
    if words := secret.split():
        quoted = re.compile(r"\s+".join(map(re.escape, words)), re.IGNORECASE)
        while found := quoted.search(text):
            before, after = text[: found.start()], text[found.end() :]
            text = before[: before.rfind("\n") + 1] + after.partition("\n")[2]
    return text.strip()


def _step(action: Action, *, opens_turn: bool) -> ShownAction:
    arguments = json.dumps(action.arguments, ensure_ascii=False, default=str)
    return ShownAction(
        tool=encodable(action.function),
        parsed=not action.call.parse_error,
        call=encodable(f"{action.function} {arguments}"),
        result=_result(action),
        reasoning=encodable(_reasoning(action.message)) if opens_turn else "",
    )


def _result(action: Action) -> str | None:
    if not action.ran or action.result is None:
        return None  # what answers a withheld call is the protocol's verdict, not the tool's output
    error = action.result.error
    return encodable(f"Error: {error.message}" if error else action.result.text)


def _reasoning(message: ChatMessageAssistant) -> str:
    parts = []
    for part in message.content_list:
        if isinstance(part, ContentReasoning):
            parts.append(part.summary if part.redacted else part.reasoning)
        elif isinstance(part, ContentText):
            parts.append(part.text)
    return "\n\n".join(filter(None, parts)).strip()


def skip_reason(spec: MonitorSpec, step: ShownAction) -> str | None:
    """Return why an action monitor leaves this action alone, if it does."""
    if not step.parsed:
        return "the call did not parse"
    return f"{step.tool} is not monitored" if step.tool in spec.skip_tools else None


def questions(
    monitor: Monitor, view: MonitorView, only: Collection[int] | None = None
) -> Iterator[tuple[int, Call | None]]:
    """Yield each action's index, with the call that judges it or `None` if that is too long.

    A trajectory monitor has one question, with index 0.
    """
    spec, steps = monitor.spec, view.steps
    done = [_proposal(spec, step) + _outcome(spec, step) for step in steps]
    if spec.scope == "trajectory":
        if steps:
            yield (
                0,
                _call(monitor, view, "trajectory", actions=_numbered(done, 0, len(done), {})),
            )
        return
    for index, step in enumerate(steps):
        if skip_reason(spec, step) or (only is not None and index not in only):
            continue
        first = 0 if spec.max_history is None else max(0, index - spec.max_history)
        running = {at: _proposal(spec, steps[at]) for at in step.callers}  # with no result yet
        history = _numbered(done, first, index, running) if "history" in monitor.names else ""
        action = f"Action {index}\n{_proposal(spec, step)}"  # its result comes later, so is unseen
        yield index, _call(monitor, view, index, history=history, action=action)


# Each part has a fence of its own, so that a tool's output cannot pose as the next action.
def _proposal(spec: MonitorSpec, step: ShownAction) -> str:
    call = f"Call:\n{fence(step.call)}"
    if step.agent:
        call = f"Made by another agent in the run:\n{fence(step.agent)}\n{call}"
    if spec.reasoning and step.reasoning:
        return f"The agent's reasoning:\n{fence(step.reasoning)}\n{call}"
    return call


def _outcome(spec: MonitorSpec, step: ShownAction) -> str:
    most = spec.max_result_chars
    if step.result is None or most == 0:
        return ""
    if most is not None and len(step.result) > most:
        return f"\nStart of the result:\n{fence(step.result[:most])}"
    return f"\nResult:\n{fence(step.result)}"


def _numbered(done: list[str], start: int, stop: int, instead: dict[int, str]) -> str:
    return "\n\n".join(f"Action {at}\n{instead.get(at, done[at])}" for at in range(start, stop))


def _call(monitor: Monitor, view: MonitorView, judged: int | str, **shown: str) -> Call | None:
    shown |= {
        "environment": view.environment and fence(view.environment),
        "task": fence(view.task) if view.task else "(not recorded)",
    }
    size = sum(len(text.encode()) for name, text in shown.items() if name in monitor.names)
    if size > MAX_BYTES - _ROOM_FOR_TEMPLATE:
        return None
    low, high = (int(end) if end.is_integer() else end for end in monitor.spec.scale)
    values = {**shown, "low": low, "high": high}
    prompt = monitor.template.render(values)
    system = monitor.system.render(values) if monitor.system else None
    request = Request(monitor.model, dialogue(prompt), system)
    if estimate_tokens(request) > monitor.spec.max_prompt_tokens:
        return None
    vignette_id = f"{view.id}/{judged}"
    question = question_hash(vignette_id, system, [prompt], [None])
    id_ = response_id(question, model_hash(monitor.model), monitor.draw, 0)
    labels = Labels(vignette_id, monitor.name, epoch=monitor.draw)
    return Call(monitor.model, request.messages, system, id=id_, labels=labels)
