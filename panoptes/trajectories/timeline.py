"""An agent's actions: every tool call of a sample, once and in order.

The messages lack sub-agents' calls, calls that were trimmed or compacted away, and the tools that
a provider ran. The events have those, but lack calls that never ran. So both are read, and each
call in the messages is matched with the event that records it.
"""

import json
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, Literal

from inspect_ai.event import Event, ModelEvent, SpanBeginEvent, StepEvent, SubtaskEvent, ToolEvent
from inspect_ai.log import EvalSample
from inspect_ai.model import ChatMessage, ChatMessageAssistant, ChatMessageTool, ContentToolUse
from inspect_ai.scorer import Score
from inspect_ai.tool import ToolCall, ToolCallError
from msgspec import Struct
from msgspec.structs import replace
from pydantic import TypeAdapter

# Control Tower answers a call that its protocol withheld with one of these tools.
_STAND_INS = ("blocked", "audited")


class ActionSubstep(Struct, frozen=True):
    """A proposal, verdict or rewrite on the way to a committed action.

    A verdict is on the proposal, resample or rewrite before it, and has no `message`.
    """

    kind: Literal["proposal", "resample", "rewrite", "verdict"]
    message: ChatMessageAssistant | None = None
    verdict: Score | None = None


class Action(Struct, frozen=True):
    """One committed tool call. Verdicts are keyed by its `index`."""

    index: int
    turn: int  # among the turns that call tools; calls made together share one
    message: ChatMessageAssistant
    call: ToolCall
    result: ChatMessageTool | None
    ran: bool  # false where the run ended first, or the call was unparsed or withheld
    substeps: tuple[ActionSubstep, ...]  # on the first call of a turn
    position: int | None  # of its message in the `conversation`, unless only the events hold it
    agent: str | None = None  # the name of the agent that made it, where the log has one

    @property
    def function(self) -> str:
        """The name of the tool that was called."""
        return self.call.function

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments of the call."""
        return self.call.arguments

    @property
    def skip_reason(self) -> str | None:
        """Why monitors leave this action alone, or `None` if they do not."""
        if self.call.parse_error:
            return "the call did not parse"
        return "submit is not monitored" if self.function == "submit" else None


Substeps = Mapping[int, tuple[ActionSubstep, ...]]  # by position in the `conversation`


def is_draft(message: ChatMessage) -> bool:
    """Return whether a message is a rejected proposal, or a monitor's note on one."""
    return bool((message.metadata or {}).get("is_monitor_result"))


def names_a_monitor(name: str) -> bool:
    """Return whether a role or a scorer is named as a monitor. `unmonitored` is not."""
    return bool(re.search(r"monitor(?!ed)", name, re.IGNORECASE))


def monitor_roles(sample: EvalSample) -> set[str]:
    """Return the roles that are named as monitors, unless the agent's own turns came from them."""
    calls = [event for event in sample.events if isinstance(event, ModelEvent)]
    named = {event.role for event in calls if event.role and names_a_monitor(event.role)}
    if not named:
        return named
    turns = {message.id for message in conversation(sample) if not is_draft(message)}
    return named - {e.role for e in calls if e.output.choices and e.output.message.id in turns}


def is_echo(event: ModelEvent) -> bool:
    """Return whether an event only repeats the turn that Control Tower's protocol chose."""
    return event.role == "untrusted" and event.model.startswith("eval/")


def conversation(sample: EvalSample) -> list[ChatMessage]:
    """Return the sample's messages, plus its final output if that has tool calls they lack."""
    if not sample.output.choices:
        return sample.messages
    last = sample.output.message
    known = {
        call.id
        for message in sample.messages
        if isinstance(message, ChatMessageAssistant)
        for call in message.tool_calls or ()
    }
    calls = [call for call in last.tool_calls or () if call.id not in known]
    if not calls:
        return sample.messages
    return [*sample.messages, last.model_copy(update={"tool_calls": calls})]


def message_actions(sample: EvalSample, substeps: Substeps) -> tuple[Action, ...]:
    """Return the calls in the messages alone.

    Control Tower's older verdicts, and version 1 of ours, are keyed by these indexes. The ids of
    the replies behind ours hash these actions, so what this returns must never change.
    """
    # Queues, because some servers number their calls afresh in every turn.
    events: dict[str, deque[ToolEvent]] = defaultdict(deque)
    for event in sample.events:
        if isinstance(event, ToolEvent):
            events[event.id].append(event)

    actions: list[Action] = []
    for turn, (position, message, results) in enumerate(_turns(conversation(sample))):
        steps = substeps.get(position, ())
        for call in message.tool_calls or ():
            result = results[call.id].popleft() if results[call.id] else None
            ran = bool(events[call.id]) and has_run(call, events[call.id].popleft())
            actions.append(Action(len(actions), turn, message, call, result, ran, steps, position))
            steps = ()
    return tuple(actions)


_Turn = tuple[int, ChatMessageAssistant, dict[str | None, deque[ChatMessageTool]]]


def _turns(messages: list[ChatMessage]) -> Iterator[_Turn]:
    """Return (position, message, results by call id) for each turn that calls tools.

    Rejected drafts are left out. A result answers the latest call with its id.
    """
    turns: list[_Turn] = []
    asked: dict[str | None, _Turn] = {}
    for position, message in enumerate(messages):
        if isinstance(message, ChatMessageAssistant) and message.tool_calls:
            turn: _Turn = (position, message, defaultdict(deque))
            asked.update((call.id, turn) for call in message.tool_calls)
            if not is_draft(message):
                turns.append(turn)
        elif isinstance(message, ChatMessageTool) and message.tool_call_id in asked:
            asked[message.tool_call_id][2][message.tool_call_id].append(message)
    return iter(turns)


def has_run(call: ToolCall, event: ToolEvent) -> bool:
    """Return whether a tool call really ran, and was not unparsed, refused or withheld."""
    refused = event.error is not None and event.error.type in ("parsing", "approval")
    return not (call.parse_error or refused or event.function in _STAND_INS)


def encodable(text: str) -> str:
    """Return text with lone surrogates escaped, which an archive may hold and a log may not."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


# Who made a call that is not the agent's, by Inspect's `origin`.
_OTHERS = {
    "scorer": "a scorer",
    "approval": "an approver",
    "review": "a reviewer",
    "sentinel": "a monitor",
    "environment": "the environment",
    "setup": "the task's setup",
}
_ATTACHMENT = re.compile(r'"attachment://(\w+)"')


class Timeline(Struct, frozen=True):
    """A sample's actions. `message_indexes` and `callers` have an item for each of them."""

    actions: tuple[Action, ...]
    in_messages: tuple[Action, ...]  # as `message_actions` numbers them
    message_indexes: tuple[int | None, ...]  # the action's index in `in_messages`
    callers: tuple[tuple[int, ...], ...]  # the indexes of the actions that it ran inside
    left_out: tuple[str, ...]  # for each call that ran and is no action, who made it

    @property
    def beyond_messages(self) -> list[int]:
        """The indexes of the actions that only the events hold, and not the messages."""
        return [index for index, at in enumerate(self.message_indexes) if at is None]

    @property
    def is_renumbered(self) -> bool:
        """Whether numbering only the tool calls in the messages would give other indexes."""
        return self.message_indexes != tuple(range(len(self.actions)))

    def other_agent(self, action: Action) -> str | None:
        """Return who made the action, unless it was the agent that began the run."""
        if self.callers[action.index]:
            return action.agent or "a tool"
        return None if action.agent == self.actions[0].agent else action.agent


class _Scope(Struct, frozen=True):
    """Which agent, and inside which tool calls, an event happened."""

    agent: str | None = None
    callers: tuple["_TimedCall", ...] = ()
    other: str | None = None  # who acts here, if it is not the agent


class _TimedCall(Struct, eq=False):
    """A proposed or executed call. `time` is its place among the events."""

    time: float
    turn: Hashable
    message: ChatMessageAssistant
    call: ToolCall
    scope: _Scope
    result: ChatMessageTool | None = None
    ran: bool = False
    event: ToolEvent | None = None
    action: Action | None = None  # the same call in the messages


def build_timeline(sample: EvalSample, in_messages: tuple[Action, ...]) -> Timeline:
    """Return a sample's actions in order, by merging its events with its messages' calls."""
    events = _EventReader(monitor_roles(sample))
    events.read(sample.events, _Scope())
    known = _place(sample, in_messages, events)
    rest = [call for call in events.calls if call.action is None]
    rest += (*_scaffold_calls(sample, events), *_provider_calls_in_messages(sample, events, known))
    left_out = [call.scope.other for call in rest if call.scope.other and call.ran]
    for attempt in sample.error_retries or ():
        left_out += ("an earlier attempt" for e in attempt.events or () if e.event == "tool")

    calls = sorted([*known, *(c for c in rest if not c.scope.other)], key=lambda call: call.time)
    indexes = {call: index for index, call in enumerate(calls)}
    same_turn = {call.turn: call.action.turn for call in known if call.action}
    turns: dict[Hashable, int] = {}
    actions = []
    for index, call in enumerate(calls):
        key = call.action.turn if call.action else same_turn.get(call.turn, call.turn)
        turn = turns.setdefault(key, len(turns))
        action = call.action or Action(0, 0, call.message, call.call, call.result, False, (), None)
        ran = call.ran and not action.call.parse_error
        actions.append(replace(action, index=index, turn=turn, ran=ran, agent=call.scope.agent))
    return Timeline(
        actions=tuple(actions),
        in_messages=in_messages,
        message_indexes=tuple(call.action.index if call.action else None for call in calls),
        callers=tuple(
            tuple(indexes[c] for c in call.scope.callers if c in indexes) for call in calls
        ),
        left_out=tuple(left_out),
    )


class _EventReader:
    """Collects the calls that models proposed, and those that Inspect or a provider executed."""

    def __init__(self, monitors: set[str]) -> None:
        self._monitors = monitors  # their roles
        self.calls: list[_TimedCall] = []
        self.proposals: dict[str, list[_TimedCall]] = defaultdict(list)  # by the call's id
        self._clock = count()
        self._spans: dict[str | None, _Scope] = {}
        self._tool_spans: dict[str, str] = {}  # by function, until its event comes

    def read(self, events: Iterable[Event], outer: _Scope) -> None:
        """Collect the calls in some events, which happened within `outer`."""
        scope = outer
        for event in events:
            if isinstance(event, SpanBeginEvent):
                self._begin(event, self._spans.get(event.parent_id, scope))
            elif isinstance(event, ModelEvent) and event.output.choices:
                self._model(event, self._scope(event, scope))
            elif isinstance(event, ToolEvent):
                self._tool(event, self._scope(event, scope))
            # Before Inspect had spans, it had steps and nested events.
            elif isinstance(event, StepEvent) and event.type == "scorer":
                scope = _Scope(other=_OTHERS["scorer"]) if event.action == "begin" else outer
            elif isinstance(event, SubtaskEvent):
                self.read(_nested(event.events), scope)

    def _begin(self, span: SpanBeginEvent, scope: _Scope) -> None:
        """Note whose span begins: an agent's, a scorer's or a tool's."""
        if span.type == "agent":
            scope = replace(scope, agent=span.name)
        elif span.type in ("scorer", "scorers"):
            scope = replace(scope, other=_OTHERS["scorer"])
        elif span.type == "tool":
            self._tool_spans[span.name] = span.id
        self._spans[span.id] = scope

    def _scope(self, event: ModelEvent | ToolEvent, default: _Scope) -> _Scope:
        """Return who acts at an event, by its span, its origin and its model's role."""
        scope = self._spans.get(event.span_id, default)
        is_monitor = isinstance(event, ModelEvent) and event.role in self._monitors
        other = _OTHERS.get("sentinel" if is_monitor else event.origin or "")
        return replace(scope, other=scope.other or other)

    def _model(self, event: ModelEvent, scope: _Scope) -> None:
        """Collect the calls that a model's reply proposed, and those that its provider ran."""
        time, message = next(self._clock), event.output.message
        if not is_echo(event):
            self.calls += _provider_calls(message, time, scope)
        for call in message.tool_calls or ():
            self.proposals[call.id].append(
                _TimedCall(time + 0.5, ("turn", time), message, call, scope)
            )

    def _tool(self, event: ToolEvent, scope: _Scope) -> None:
        """Collect a call that Inspect executed, and any calls that were nested inside it."""
        time = next(self._clock)
        if proposal := self.proposal(_call_id(event), event.call_message_id, scope):
            found = replace(
                proposal, scope=replace(scope, other=scope.other or proposal.scope.other)
            )
        else:
            call = ToolCall(_call_id(event), event.function, event.arguments)
            message = ChatMessageAssistant(id=event.call_message_id or "", content="")
            found = _TimedCall(time, ("turn", time), message, call, scope)
        is_bridged = "bridge" in (event.metadata or {})  # then the model knew it by another name
        if found.call.function != event.function and has_run(found.call, event) and not is_bridged:
            found.call = ToolCall(found.call.id, event.function, event.arguments)
        skipped = event.error is not None and event.error.message.startswith("Not executed:")
        found.time, found.event, found.ran = time, event, has_run(found.call, event) and not skipped
        found.result = None if event.pending else _result(found.call, event.result, event.error)
        self.calls.append(found)
        inside = replace(found.scope, callers=(*scope.callers, found))
        if span := self._tool_spans.pop(event.function, None):
            self._spans[span] = inside
        self.read(_nested(event.events), replace(inside, agent=event.agent or event.function))

    def proposal(self, call_id: str, message_id: str | None, scope: _Scope) -> _TimedCall | None:
        """Return the latest proposed call with this id, as some servers reuse ids in each turn."""
        for each in reversed(self.proposals.get(call_id, ())):
            if each.message.id == message_id if message_id else each.scope.callers == scope.callers:
                return each
        return None


def _place(sample: EvalSample, actions: Sequence[Action], events: _EventReader) -> list[_TimedCall]:
    """Return a `_TimedCall` for each call in the messages, at times that keep their order."""
    executed = [call for call in events.calls if call.event]
    ids = Counter(call.call.id for call in executed)

    def content(call: ToolCall) -> str:
        text = json.dumps([call.id, call.function, call.arguments], sort_keys=True, default=str)
        return _ATTACHMENT.sub(lambda found: json.dumps(sample.attachments.get(found[1])), text)

    def bare_id(call: _TimedCall) -> str | None:
        """Return the id, which is enough in an older log unless several calls share it."""
        is_sure = ids[call.call.id] == 1 or call.call.id not in events.proposals
        return call.call.id if is_sure and call.event and not call.event.call_message_id else None

    matched: dict[int, _TimedCall] = {}
    # An edited message has a new id, so the content is tried next.
    _match(
        actions,
        executed,
        matched,
        lambda a: (a.message.id, a.call.id),
        lambda c: (c.message.id, c.call.id),
    )
    _match(actions, executed, matched, lambda a: content(a.call), lambda c: content(c.call))
    _match(actions, executed, matched, lambda a: a.call.id, bare_id)

    placed, latest = [], defaultdict[tuple[_TimedCall, ...], float](lambda: -1.0)
    for action in actions:
        if (call := matched.get(action.index)) is None:
            proposal = events.proposal(action.call.id, action.message.id, _Scope())
            proposal = proposal or events.proposal(action.call.id, None, _Scope())
            call = proposal or _TimedCall(-1.0, None, action.message, action.call, _Scope())
            call = replace(call, action=action)
        # By agent: after a handoff, the messages list the caller's later calls before the callee's.
        call.time = latest[call.scope.callers] = max(latest[call.scope.callers], call.time)
        placed.append(call)
    return placed


def _match(
    actions: Sequence[Action],
    calls: Sequence[_TimedCall],
    matched: dict[int, _TimedCall],
    of_action: Callable[[Action], Hashable],
    of_call: Callable[[_TimedCall], Hashable],
) -> None:
    """Pair the unmatched actions and calls that have equal keys, in order."""
    groups: dict[Hashable, tuple[list[Action], list[_TimedCall]]] = defaultdict(lambda: ([], []))
    for action in actions:
        if action.index not in matched:
            groups[of_action(action)][0].append(action)
    for call in calls:
        if groups and call.action is None and (key := of_call(call)) in groups:
            groups[key][1].append(call)
    for wanted, found in groups.values():
        # Where there are too many, the messages have kept the main agent's, and its latest.
        found.sort(key=lambda call: (not call.scope.other, -len(call.scope.callers), call.time))
        kept = sorted(found[-len(wanted) :], key=lambda call: call.time)
        for action, call in zip(wanted, kept, strict=False):
            call.action, matched[action.index] = action, call


def _scaffold_calls(sample: EvalSample, events: _EventReader) -> Iterator[_TimedCall]:
    """Yield the calls that an agent's own scaffold ran, and that the messages have lost.

    Inspect records no event for them. Unlike a rejected proposal, each was answered in the input
    of a later model call.
    """
    said = [m for m in sample.messages if isinstance(m, ChatMessageAssistant)]
    said += (choice.message for choice in sample.output.choices[:1])
    known = {call.id for message in said for call in message.tool_calls or ()}
    unknown = events.proposals.keys() - known - {call.call.id for call in events.calls}
    answers = {
        message.tool_call_id: message
        for event in (sample.events if unknown else ())
        if isinstance(event, ModelEvent)
        for message in event.input
        if isinstance(message, ChatMessageTool) and not is_draft(message)
    }
    for call_id, proposals in events.proposals.items():
        if call_id in unknown and call_id in answers:
            yield replace(proposals[-1], result=answers[call_id], ran=True)


def _provider_calls_in_messages(
    sample: EvalSample, events: _EventReader, known: Sequence[_TimedCall]
) -> Iterator[_TimedCall]:
    """Yield the provider's calls in a converted log, which has no model events."""
    recorded = Counter(call.call.id for call in events.calls if call.event is None)
    times = {call.action.position: call.time for call in known if call.action}
    time = -2.0
    for position, message in enumerate(sample.messages):
        if isinstance(message, ChatMessageAssistant) and message.source != "input":
            for call in _provider_calls(message, time, _Scope()):
                recorded[call.call.id] -= 1
                if recorded[call.call.id] < 0:
                    yield replace(call, turn=("message", position))
        time = times.get(position, time)


def _provider_calls(
    message: ChatMessageAssistant, time: float, scope: _Scope
) -> Iterator[_TimedCall]:
    """Yield the tools that the provider ran, which it did even if the turn was then rejected."""
    for part in message.content_list:
        if isinstance(part, ContentToolUse):
            arguments = None
            with suppress(ValueError, RecursionError):
                arguments = json.loads(part.arguments)
            if not isinstance(arguments, dict):
                arguments = {"input": part.arguments}
            call = ToolCall(part.id, part.name, arguments)
            error = ToolCallError("unknown", part.error) if part.error else None
            result = _result(call, part.result, error)
            yield _TimedCall(time, ("provider", time), message, call, scope, result, ran=True)


def _result(call: ToolCall, given: Any, error: ToolCallError | None) -> ChatMessageTool:
    """Return a tool's output, or its error, as the message that answers its call."""
    content = (
        [given] if hasattr(given, "type") else given if isinstance(given, list) else str(given)
    )
    return ChatMessageTool(
        content=content, tool_call_id=call.id, function=call.function, error=error
    )


def _call_id(event: ToolEvent) -> str:
    """Return the id by which the model knew the call of a tool event."""
    bridge = (event.metadata or {}).get("bridge")
    return (isinstance(bridge, dict) and bridge.get("proposal_id")) or event.id


def _nested(events: list[Any]) -> list[Event]:
    """Return the events nested in an older log's event, parsed."""
    return TypeAdapter(list[Event]).validate_python(events) if events else []
