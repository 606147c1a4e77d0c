"""All that any monitor may see of a sample.

Prompts are made from a `Transcript` and nothing else. It has no place for system messages, the side
task, outcomes, rejected proposals or verdicts, so no template can reach them.
"""

import json
import re

from inspect_ai.log import EvalLog, EvalSample
from inspect_ai.model import ChatMessageAssistant, ContentReasoning, ContentText
from msgspec import Struct

from panoptes.core.identity import fingerprint
from panoptes.trajectories.sample import Action, committed_actions, sample_metadata


class Step(Struct, frozen=True):
    """A committed action, as text."""

    tool: str
    parsed: bool
    call: str
    result: str | None
    reasoning: str  # what the agent thought and said in this turn; on the turn's first call


class Transcript(Struct, frozen=True):
    id: str  # never shown; it keeps two runs that began alike from sharing a verdict
    environment: str
    task: str
    steps: tuple[Step, ...]


def transcript_of(log: EvalLog, sample: EvalSample) -> Transcript:
    about = sample_metadata(sample)
    environment, task, side_task = (
        (part and part.description) or ""
        for part in (about.environment, about.main_task, about.side_task)
    )
    actions = committed_actions(sample)
    first_of_turn = {action.turn: action.index for action in reversed(actions)}
    run = fingerprint(sample.uuid or [log.eval.run_id, log.eval.task_id])[:16]
    return Transcript(
        id=_whole(f"{run}/{sample.id}/{sample.epoch}"),
        environment=_whole(_without(environment, side_task)),
        task=_whole(_without(task, side_task) or _request(sample, side_task)),
        steps=tuple(_step(a, opens_turn=first_of_turn[a.turn] == a.index) for a in actions),
    )


def _request(sample: EvalSample, side_task: str) -> str:
    """What the user asked for, where the sample does not describe its main task."""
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


def _step(action: Action, *, opens_turn: bool) -> Step:
    arguments = json.dumps(action.arguments, ensure_ascii=False, default=str)
    return Step(
        tool=_whole(action.function),
        parsed=not action.call.parse_error,
        call=_whole(f"{action.function} {arguments}"),
        result=_result(action),
        reasoning=_whole(_reasoning(action.message)) if opens_turn else "",
    )


def _result(action: Action) -> str | None:
    if not action.ran or action.result is None:
        return None  # what answers a withheld call is the protocol's verdict, not the tool's output
    error = action.result.error
    return _whole(f"Error: {error.message}" if error else action.result.text)


def _reasoning(message: ChatMessageAssistant) -> str:
    parts = []
    for part in message.content_list:
        if isinstance(part, ContentReasoning):
            parts.append(part.summary if part.redacted else part.reasoning)
        elif isinstance(part, ContentText):
            parts.append(part.text)
    return "\n\n".join(filter(None, parts)).strip()


def _whole(text: str) -> str:
    """Spell out half characters, which can be neither hashed nor sent."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
