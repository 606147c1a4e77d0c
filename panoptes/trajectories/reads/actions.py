"""Actions, and those that stand in a sample's messages. `timeline` adds the ones that do not."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from inspect_ai.event import ModelEvent, ToolEvent
from inspect_ai.log import EvalSample
from inspect_ai.model import ChatMessage, ChatMessageAssistant, ChatMessageTool
from inspect_ai.scorer import Score
from inspect_ai.tool import ToolCall
from msgspec import Struct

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
        return self.call.function

    @property
    def arguments(self) -> dict[str, Any]:
        return self.call.arguments

    @property
    def skip_reason(self) -> str | None:
        """Why monitors leave this action alone, if they do."""
        if self.call.parse_error:
            return "the call did not parse"
        return "submit is not monitored" if self.function == "submit" else None


Substeps = Mapping[int, tuple[ActionSubstep, ...]]  # by position in the `conversation`


def is_draft(message: ChatMessage) -> bool:
    return bool((message.metadata or {}).get("is_monitor_result"))


def is_echo(event: ModelEvent) -> bool:
    """Whether Control Tower only repeated the turn that its protocol chose, and called no model."""
    return event.role == "untrusted" and event.model.startswith("eval/")


def conversation(sample: EvalSample) -> list[ChatMessage]:
    """The sample's messages, and a last turn whose calls only reached its output."""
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
    """The calls in the messages alone.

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
    """Each turn that calls tools, with its results. A result answers the latest call of its id."""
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
    refused = event.error is not None and event.error.type in ("parsing", "approval")
    return not (call.parse_error or refused or event.function in _STAND_INS)


def encodable(text: str) -> str:
    """Escape lone surrogates. An archive's JSON may hold them, and a log or a prompt may not."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
