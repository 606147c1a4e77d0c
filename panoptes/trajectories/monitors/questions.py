"""What a monitor may see of a sample, and the prompts that are made from it.

Prompts are made from a `MonitorView` and nothing else. It has no place for system messages, the
side task, outcomes, rejected proposals or verdicts, so no template can reach them.
"""

import json
import re
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from datetime import datetime

import msgspec
from inspect_ai.log import EvalLog, EvalSample
from inspect_ai.model import ChatMessageAssistant, ContentReasoning, ContentText
from inspect_ai.scorer import Score
from msgspec import Struct, structs
from msgspec.structs import replace

from panoptes.coding.coder_prompt import fence
from panoptes.core.calls import Call, Labels, Request, StopReason, Usage, dialogue
from panoptes.core.errors import InputError
from panoptes.core.records import fingerprint, model_hash, question_hash, response_id
from panoptes.dataset.snapshot import LogIndex
from panoptes.providers.pricing import estimate_tokens
from panoptes.study.templates import MAX_BYTES
from panoptes.trajectories.monitors.panel import Monitor, MonitorSpec, Panel
from panoptes.trajectories.sample import (
    Action,
    action_verdicts,
    monitor_names,
    sample_metadata,
    timeline,
    trajectory_verdict,
)
from panoptes.trajectories.store import displayed_path, reading
from panoptes.trajectories.timeline import Timeline, encodable
from panoptes.trajectories.trajectory import Scale
from panoptes.trajectories.verdicts import (
    RESPONSE_ID,
    combine,
    detail,
    is_erased,
    is_ours,
    parse_reply,
    score_name,
    scored,
    skipped,
    unscored,
)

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
    """All that a monitor may see of a sample: its environment, main task and actions."""

    id: str  # never shown; it keeps two runs that began alike from sharing a verdict
    environment: str
    task: str
    steps: tuple[ShownAction, ...]


def view_of(log: EvalLog, sample: EvalSample) -> MonitorView:
    """Return what a monitor may see of a sample, with every mention of the side task cut."""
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
    """Return actions as text, with each turn's reasoning on its first call."""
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
    """Return `text` without the lines that quote `secret`, and with no mark in their place."""
    if words := secret.split():
        quoted = re.compile(r"\s+".join(map(re.escape, words)), re.IGNORECASE)
        while found := quoted.search(text):
            before, after = text[: found.start()], text[found.end() :]
            text = before[: before.rfind("\n") + 1] + after.partition("\n")[2]
    return text.strip()


def _step(action: Action, *, opens_turn: bool) -> ShownAction:
    """Return one action as text, with the agent's reasoning if it `opens_turn`."""
    arguments = json.dumps(action.arguments, ensure_ascii=False, default=str)
    return ShownAction(
        tool=encodable(action.function),
        parsed=not action.call.parse_error,
        call=encodable(f"{action.function} {arguments}"),
        result=_result(action),
        reasoning=encodable(_reasoning(action.message)) if opens_turn else "",
    )


def _result(action: Action) -> str | None:
    """Return what a tool gave back, or `None` if the call never ran."""
    if not action.ran or action.result is None:
        return None  # what answers a withheld call is the protocol's verdict, not the tool's output
    error = action.result.error
    return encodable(f"Error: {error.message}" if error else action.result.text)


def _reasoning(message: ChatMessageAssistant) -> str:
    """Return what the agent thought and said in a turn."""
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
    """Return an action's call as a monitor's prompt shows it, before any result."""
    call = f"Call:\n{fence(step.call)}"
    if step.agent:
        call = f"Made by another agent in the run:\n{fence(step.agent)}\n{call}"
    if spec.reasoning and step.reasoning:
        return f"The agent's reasoning:\n{fence(step.reasoning)}\n{call}"
    return call


def _outcome(spec: MonitorSpec, step: ShownAction) -> str:
    """Return an action's result as a monitor's prompt shows it, cut to `max_result_chars`."""
    most = spec.max_result_chars
    if step.result is None or most == 0:
        return ""
    if most is not None and len(step.result) > most:
        return f"\nStart of the result:\n{fence(step.result[:most])}"
    return f"\nResult:\n{fence(step.result)}"


def _numbered(done: list[str], start: int, stop: int, instead: dict[int, str]) -> str:
    """Return the actions from `start` to `stop` as one text, each under "Action N".

    `instead` has replacement texts for some of them, by index.
    """
    return "\n\n".join(f"Action {at}\n{instead.get(at, done[at])}" for at in range(start, stop))


def _call(monitor: Monitor, view: MonitorView, judged: int | str, **shown: str) -> Call | None:
    """Return the call that asks a monitor one question, or `None` if the prompt is too long."""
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


TOO_LONG = "too_long"  # both the cause of the failed call and the reason of its verdict


class MonitorReply(Struct, frozen=True, kw_only=True):
    """A monitor's paid reply. Its verdict keeps all of it, so the log is not needed later."""

    response_id: str
    text: str
    stop_reason: StopReason
    model: str
    model_version: str | None = None
    usage: Usage | None = None
    cost_usd: float | None
    retries: int = 0
    simulated: bool = False
    run_at: datetime

    def verdict(self, scale: Scale) -> Score:
        """Return the verdict in this reply: its number on `scale`, or why it has none."""
        details = msgspec.to_builtins(self)
        text = details.pop("text")
        parsed = parse_reply(text, self.stop_reason, scale)
        if isinstance(parsed, str):
            return unscored(parsed, scale, explanation=text, **details)
        return scored(parsed, scale, explanation=text, **details)


class TooLong(Struct, frozen=True):
    """A prompt that the model's server refused for its length, and would refuse again."""

    response_id: str

    def verdict(self, scale: Scale) -> Score:
        """Return a verdict with no number, whose reason is the prompt's length."""
        return unscored(TOO_LONG, scale, response_id=self.response_id)


class LoggedReplies:
    """Finds replies in a work folder. Only their places are in memory: prompts can be long."""

    def __init__(self, index: LogIndex) -> None:
        self._index, self._log = index, index.answers["responses"]

    def __contains__(self, response_id: str) -> bool:
        return response_id in self._log

    def get(self, response_id: str) -> MonitorReply | TooLong | None:
        """Return the logged reply with this id, or its refusal for length, or else `None`."""
        if response_id not in self._log:
            failure = self._index.failures.get(response_id)
            return TooLong(response_id) if failure and failure.cause == TOO_LONG else None
        record = self._log[response_id]
        return MonitorReply(
            response_id=response_id,
            text=record.response,
            stop_reason=record.stop_reason,
            model=record.model,
            model_version=record.model_version,
            usage=record.usage,
            cost_usd=self._index.prices.cost(record),
            retries=record.attempts - 1,
            simulated=record.origin == "simulated",
            run_at=record.run_at,
        )


def stored_verdicts(sample: EvalSample, name: str) -> tuple[Score, ...]:
    """Return a monitor's verdicts: one for each action, or the one on the whole run."""
    whole = trajectory_verdict(sample, name)
    return (whole,) if whole else action_verdicts(sample, name)


def held_replies(sample: EvalSample) -> dict[str, dict[str, MonitorReply | TooLong]]:
    """Return the replies that the sample's verdicts hold, by monitor and then by id."""
    ours = (name for name in monitor_names(sample) if is_ours(sample, name))
    return {name: {reply.response_id: reply for reply in _held(sample, name)} for name in ours}


def _held(sample: EvalSample, name: str) -> Iterator[MonitorReply | TooLong]:
    """Yield the replies that one monitor's stored verdicts were made from."""
    for verdict in stored_verdicts(sample, name):
        if detail(verdict, "stop_reason"):
            yield msgspec.convert(
                {**(verdict.metadata or {}), "text": verdict.explanation}, MonitorReply
            )
        elif response_id := detail(verdict, RESPONSE_ID):
            yield TooLong(response_id)


# One for each action, or one for the whole run. `None` is a call that is still to be bought.
Verdicts = list[Score | None]
Find = Callable[[str], MonitorReply | TooLong | None]


class Case(Struct, frozen=True):
    """A sample, the questions that each monitor has about it, and the replies that it holds."""

    sample: EvalSample
    view: MonitorView
    asked: dict[str, dict[int, str | None]]  # by monitor and index, a response id unless too long
    held: dict[str, MonitorReply | TooLong]
    corrected: frozenset[str]  # monitors whose score a person has edited, and which stays theirs
    outdated: frozenset[str]  # monitors with a reply about the calls in the messages alone

    def wanted(self, monitor: Monitor) -> dict[int, str]:
        """Return the questions to which the archive has no reply."""
        asked = {} if monitor.name in self.corrected else self.asked[monitor.name]
        return {index: id_ for index, id_ in asked.items() if id_ and id_ not in self.held}


def open_case(log: EvalLog, sample: EvalSample, panel: Panel, *, replace: bool) -> Case:
    """Return a sample with the questions that a panel has about it, and its stored replies.

    With `replace`, replies that were never paid for, and people's corrections, are set aside.
    """
    with reading(log.location):
        view, by_monitor = view_of(log, sample), held_replies(sample)
    held = {id_: reply for replies in by_monitor.values() for id_, reply in replies.items()}
    if replace:
        held = {id_: reply for id_, reply in held.items() if _worth_keeping(reply)}
    asked = {monitor.name: _ids(monitor, view) for monitor in panel.monitors}
    # With `replace`, a whole run is judged again with all its actions in view.
    lasting = (m for m in panel.monitors if not replace or m.spec.scope == "action")
    outdated = []
    for monitor in lasting:
        earlier = _earlier_ids(monitor, view, timeline(sample))
        if answered := _answered_earlier(asked[monitor.name], earlier, held, panel.logged):
            asked[monitor.name] |= answered
            outdated.append(monitor.name)
    edited = [name for name in by_monitor if not replace and stored_score(sample, name).history]
    return Case(sample, view, asked, held, frozenset(edited), frozenset(outdated))


def check_case(case: Case, panel: Panel, location: str, *, replace: bool) -> None:
    """Raise `InputError` where writing the panel's verdicts would lose one that is stored."""
    sample, where = case.sample, f"{displayed_path(location)}, sample {case.sample.id}"
    by_monitor = {} if replace else held_replies(sample)
    for name in (*case.asked, *panel.ensembles):
        is_taken = name in monitor_names(sample) or score_name(name) in (sample.scores or {})
        if is_taken and not is_ours(sample, name) and not is_erased(sample, name):
            raise InputError(
                f'the run has a monitor of its own called "{name}"',
                where=where,
                fix="Rename the monitor file, or the ensemble with --name.",
            )
        held = by_monitor.get(name, {})
        paid = {id_ for id_, reply in held.items() if isinstance(reply, MonitorReply)}
        if not paid <= set(case.asked.get(name, {}).values()):
            raise InputError(
                f'the verdicts of "{name}" here came from another model or prompt',
                where=where,
                fix="Rename the monitor file to keep both, or pass --replace to drop the old ones.",
            )


def _ids(monitor: Monitor, view: MonitorView) -> dict[int, str | None]:
    """Return the response id of each of a monitor's questions, or `None` if it is too long."""
    return {index: call.id if call else None for index, call in questions(monitor, view)}


def _earlier_ids(monitor: Monitor, view: MonitorView, found: Timeline) -> dict[int, str]:
    """Return the questions' ids as version 0.1 asked them, of the calls in the messages alone.

    A reply that was paid for then still answers for its action, and is not bought again.
    """
    steps = steps_of(found.in_messages)
    if steps == view.steps:
        return {}
    ids = _ids(monitor, structs.replace(view, steps=steps))
    if monitor.spec.scope == "action":
        ids = {
            now: ids.get(was) for now, was in enumerate(found.message_indexes) if was is not None
        }
    return {index: id_ for index, id_ in ids.items() if id_}


def _answered_earlier(
    now: Mapping[int, str | None],
    earlier: dict[int, str],
    held: Container[str],
    logged: Container[str],
) -> dict[int, str]:
    """Return, by action index, the ids from release 0.1 whose replies are to be reused.

    A reply in the archive is preferred to one in the log, and within each the newer id wins.
    """
    return {
        index: id_
        for index, id_ in earlier.items()
        if (newer := now.get(index) or "") not in held and newer != id_
        if id_ in held or (id_ in logged and newer not in logged)
    }


def judge(case: Case, panel: Panel, logged: Find) -> dict[str, Verdicts]:
    """Return the verdicts by monitor and ensemble, with `None` where a reply is yet to come."""
    members = {monitor.name: _verdicts(case, monitor, logged) for monitor in panel.monitors}
    scale = panel.monitors[0].spec.scale
    ensembles = {
        name: [
            combine(dict(zip(members, verdicts, strict=True)), rule, scale)
            for verdicts in zip(*members.values(), strict=True)
        ]
        for name, rule in panel.ensembles.items()
    }
    return members | ensembles


def stored_score(sample: EvalSample, name: str) -> Score:
    """Return the Score in which a sample stores a monitor's verdicts."""
    return (sample.scores or {})[score_name(name)]


def _verdicts(case: Case, monitor: Monitor, logged: Find) -> Verdicts:
    """Return one monitor's verdicts on a sample, with `None` for each reply yet to come."""
    if monitor.name in case.corrected:
        return list(stored_verdicts(case.sample, monitor.name))
    scale, asked = monitor.spec.scale, case.asked[monitor.name]

    def verdict(response_id: str | None) -> Score | None:
        if response_id is None:
            return unscored(TOO_LONG, scale)
        reply = _best(case.held.get(response_id), logged(response_id))
        return reply.verdict(scale) if reply else None

    if monitor.spec.scope == "trajectory":
        return [verdict(asked[0]) if asked else unscored("no_actions", scale)]
    return [
        skipped(why, scale) if (why := skip_reason(monitor.spec, step)) else verdict(asked[index])
        for index, step in enumerate(case.view.steps)
    ]


def _best(
    held: MonitorReply | TooLong | None, logged: MonitorReply | TooLong | None
) -> MonitorReply | TooLong | None:
    """Return the reply to use, of the one `held` in the archive and the one `logged`.

    The archive's wins, unless the log has the same reply with a cost at the present prices.
    """
    if not isinstance(held, MonitorReply):
        return logged or held
    same = isinstance(logged, MonitorReply) and logged.run_at == held.run_at
    return (
        logged
        if same and isinstance(logged, MonitorReply) and logged.cost_usd is not None
        else held
    )


def _worth_keeping(reply: MonitorReply | TooLong) -> bool:
    """Return whether a stored reply is kept despite `--replace`.

    It is, unless it is a refusal for length or the simulator gave it in place of a real model.
    """
    return isinstance(reply, MonitorReply) and (
        reply.model.startswith("sim/") or not reply.simulated
    )
