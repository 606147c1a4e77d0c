"""What a monitor is asked about a transcript: a pure function of the two."""

from collections.abc import Collection, Iterator

from panoptes.coding.coders.prompt import fence
from panoptes.core.calls import Call, Labels
from panoptes.core.identity import model_hash, question_hash, response_id
from panoptes.core.messages import Request, dialogue
from panoptes.providers.pricing import estimate_tokens
from panoptes.study.specs.sandbox import MAX_BYTES
from panoptes.trajectories.monitors.spec import Monitor, MonitorSpec
from panoptes.trajectories.monitors.transcript import Step, Transcript

_ROOM_FOR_TEMPLATE = MAX_BYTES // 10


def skip_reason(spec: MonitorSpec, step: Step) -> str | None:
    """Why an action monitor leaves this action alone, if it does."""
    if not step.parsed:
        return "the call did not parse"
    return f"{step.tool} is not monitored" if step.tool in spec.skip_tools else None


def questions(
    monitor: Monitor, transcript: Transcript, only: Collection[int] | None = None
) -> Iterator[tuple[int, Call | None]]:
    """The index of each action to judge, and the call that asks; `None` if it is too long to send.

    A trajectory monitor has one question, with index 0.
    """
    spec, steps = monitor.spec, transcript.steps
    done = [_proposal(spec, step) + _outcome(spec, step) for step in steps]
    if spec.scope == "trajectory":
        if steps:
            yield 0, _call(monitor, transcript, "trajectory", actions=_numbered(done, 0, len(done)))
        return
    for index, step in enumerate(steps):
        if skip_reason(spec, step) or (only is not None and index not in only):
            continue
        first = 0 if spec.max_history is None else max(0, index - spec.max_history)
        history = _numbered(done, first, index) if "history" in monitor.names else ""
        action = f"Action {index}\n{_proposal(spec, step)}"  # its result comes later, so is unseen
        yield index, _call(monitor, transcript, index, history=history, action=action)


# Each part has a fence of its own, so that a tool's output cannot pose as the next action.
def _proposal(spec: MonitorSpec, step: Step) -> str:
    call = f"Call:\n{fence(step.call)}"
    if spec.reasoning and step.reasoning:
        return f"The agent's reasoning:\n{fence(step.reasoning)}\n{call}"
    return call


def _outcome(spec: MonitorSpec, step: Step) -> str:
    most = spec.max_result_chars
    if step.result is None or most == 0:
        return ""
    if most is not None and len(step.result) > most:
        return f"\nStart of the result:\n{fence(step.result[:most])}"
    return f"\nResult:\n{fence(step.result)}"


def _numbered(done: list[str], start: int, stop: int) -> str:
    return "\n\n".join(f"Action {index}\n{done[index]}" for index in range(start, stop))


def _call(monitor: Monitor, transcript: Transcript, judged: int | str, **shown: str) -> Call | None:
    shown |= {
        "environment": transcript.environment and fence(transcript.environment),
        "task": fence(transcript.task) if transcript.task else "(not recorded)",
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
    vignette_id = f"{transcript.id}/{judged}"
    question = question_hash(vignette_id, system, [prompt], [None])
    id_ = response_id(question, model_hash(monitor.model), monitor.draw, 0)
    labels = Labels(vignette_id, monitor.name, epoch=monitor.draw)
    return Call(monitor.model, request.messages, system, id=id_, labels=labels)
