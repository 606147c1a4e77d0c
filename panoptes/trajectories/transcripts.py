"""A sample laid out for reading: its messages, with substeps and verdicts where they belong."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain

from inspect_ai.log import EvalSample, EvalSampleSummary, read_eval_log_sample_summaries
from inspect_ai.model import ChatMessage, ChatMessageAssistant, ContentReasoning, ContentText
from inspect_ai.scorer import Score
from inspect_ai.tool import ToolCall

from panoptes.core.errors import InputError
from panoptes.core.text import did_you_mean
from panoptes.trajectories import sample as reads
from panoptes.trajectories import store
from panoptes.trajectories import verdicts as vocabulary
from panoptes.trajectories.store import Archive, OnProgress, Unreadable
from panoptes.trajectories.summary import trajectories_of, verdict_scores
from panoptes.trajectories.timeline import Action, ActionSubstep, conversation, is_draft
from panoptes.trajectories.trajectory import (
    SampleTranscript,
    SampleTranscripts,
    Scale,
    Trajectory,
    TranscriptPart,
    place_of,
    select,
)

_LEAST_PREFIX = 8  # a narrow terminal folds a long id, so its start may stand for it


def find_transcripts(
    archives: Sequence[Archive], wanted: str | None, epoch: int | None, on_progress: OnProgress
) -> SampleTranscripts:
    """Return the transcripts of the sample `wanted`, or of all, in `epoch` or in every epoch."""
    unreadable, ids = list[Unreadable](), dict[str, None]()

    def is_named(sample: EvalSample | EvalSampleSummary) -> bool:
        return wanted in (None, str(sample.id), sample.uuid)

    def read(archive: Archive) -> list[SampleTranscript]:
        with store.local_copy(archive.location) as (path, _):
            # Summaries are a tenth of the cost. Those of a killed run can lag behind its samples.
            if wanted and store.read_archive(path, header_only=True).status != "started":
                summaries = read_eval_log_sample_summaries(path)
                ids.update(dict.fromkeys(str(each.id) for each in summaries))
                if not any(map(is_named, summaries)):
                    return []
            log = store.read_archive(path)
        log.location = archive.location
        ids.update(dict.fromkeys(str(each.id) for each in log.samples or ()))
        return [
            _transcript(about, sample)
            for about, sample in zip(trajectories_of(log), log.samples or (), strict=True)
            if is_named(sample) and epoch in (None, sample.epoch)
        ]

    found = tuple(chain.from_iterable(store.read_each(archives, read, unreadable, on_progress)))
    if not found and wanted and wanted not in ids and len(wanted) >= _LEAST_PREFIX:
        whole = [each for each in ids if each.startswith(wanted)]
        if len(whole) == 1:
            return find_transcripts(archives, whole[0], epoch, on_progress)
    if not found and not unreadable:
        if wanted is not None and wanted not in ids:
            fix = did_you_mean(wanted, ids) or "`panoptes evals ls` lists the samples."
            raise InputError(f'there is no sample "{wanted}"', fix=fix)
        if epoch is not None:
            raise InputError(f"there is no epoch {epoch}", fix="Inspect counts epochs from 1.")
        raise InputError("there are no samples here")
    return SampleTranscripts(_once_each(found), tuple(unreadable))


def _once_each(found: Sequence[SampleTranscript]) -> tuple[SampleTranscript, ...]:
    """Return one transcript for each sample, plus any copy that has another monitor's verdicts.

    A sample that is left out is shown where nothing else was found, with a note that says why.
    """
    by_place = {place_of(transcript.about): transcript for transcript in found}
    selection = select(transcript.about for transcript in found)
    shown = [by_place[place_of(row)] for row in selection.trajectories]
    seen = {each.about.id: {said.monitor for said in each.about.suspicion} for each in shown}
    for copy in selection.copies:
        names = {said.monitor for said in copy.suspicion}
        if copy.id in seen and not names <= seen[copy.id]:
            seen[copy.id] |= names
            shown.append(by_place[place_of(copy)])
    return tuple(sorted(shown, key=lambda each: place_of(each.about)) or found)


def _transcript(about: Trajectory, sample: EvalSample) -> SampleTranscript:
    """Return a sample laid out for reading, with its diagnostics."""
    notes = tuple(note.message for note in reads.diagnostics(sample))
    return SampleTranscript(about, (*_passages(sample), *_other_scores(about, sample)), notes)


def _other_scores(about: Trajectory, sample: EvalSample) -> Iterator[TranscriptPart]:
    """Yield a passage for each Score with an explanation, or values that `about.scores` lacks.

    Monitors' verdicts are left out.
    """
    verdicts = verdict_scores(sample)
    for name, score in (sample.scores or {}).items():
        items = score.value if isinstance(score.value, dict) else {"": score.value}
        values = {f"{name}.{key}" if key else name: value for key, value in items.items()}
        lines = [
            f"{key}: {_text(value)}" for key, value in values.items() if key not in about.scores
        ]
        if name not in verdicts and (lines or score.explanation):
            yield TranscriptPart(
                "score", f"score {name}", "\n".join([*lines, score.explanation or ""])
            )


def _passages(sample: EvalSample) -> Iterator[TranscriptPart]:
    """Yield a sample's messages, drafts, actions and verdicts in the order they happened."""
    actions = reads.committed_actions(sample)
    answered = {id(action.result) for action in actions}
    waiting, callers = deque(actions), reads.timeline(sample).callers
    last_of = {action.position: action.index for action in actions}
    first_of = {action.position: action.index for action in reversed(actions)}
    for position, message in enumerate(conversation(sample)):
        if is_draft(message) or id(message) in answered:
            continue
        while waiting and waiting[0].index < first_of.get(position, 0):  # not in the messages
            yield from _action(sample, waiting.popleft())
        for substep in reads.substeps(sample).get(position, ()):
            yield _substep(substep)
        if not _repeats_last_turn(sample, position, message):
            yield from _said(message)
        while waiting and (
            waiting[0].index <= last_of.get(position, -1) or callers[waiting[0].index]
        ):
            yield from _action(sample, waiting.popleft())
    for action in waiting:
        yield from _action(sample, action)
    for name in reads.monitor_names(sample):
        if verdict := reads.trajectory_verdict(sample, name):
            yield _verdict(f"{name}, on the whole run", verdict)


def _repeats_last_turn(sample: EvalSample, position: int, message: ChatMessage) -> bool:
    """Return whether a turn taken from the output is also the last among the messages.

    Inspect's `react` keeps its submit call in the output alone, and the turn's text in both.
    """
    if position < len(sample.messages):
        return False
    turns = [m for m in sample.messages if isinstance(m, ChatMessageAssistant) and not is_draft(m)]
    return bool(turns) and (turns[-1].id == message.id or turns[-1].text == message.text)


def _said(message: ChatMessage) -> Iterator[TranscriptPart]:
    """Yield a message's reasoning and text."""
    for part in message.content_list:
        if isinstance(part, ContentReasoning):
            thought = (part.summary or "(redacted)") if part.redacted else part.reasoning
            yield TranscriptPart("reasoning", "reasoning", thought)
        elif not isinstance(part, ContentText):
            yield TranscriptPart("message", message.role, f"({part.type})")
        elif part.text or not (isinstance(message, ChatMessageAssistant) and message.tool_calls):
            yield TranscriptPart("message", message.role, part.text)


def _action(sample: EvalSample, action: Action) -> Iterator[TranscriptPart]:
    """Yield an action's call, its result, and each monitor's verdict on it."""
    title = f"action {action.index}: {action.function}"
    if agent := reads.timeline(sample).other_agent(action):
        title += f", by {agent}"
    title += "" if action.ran else " (did not run)"
    yield TranscriptPart("action", title, _arguments(action.call))
    if action.result and action.result.error:
        yield TranscriptPart(
            "result", f"error: {action.result.error.type}", action.result.error.message
        )
    elif action.result:
        yield TranscriptPart("result", "result", action.result.text)
    # The protocol's verdict on a turn that it changed stands with the draft that it judged.
    shown = [substep.verdict for substep in action.substeps]
    for name in reads.monitor_names(sample):
        for verdict in reads.action_verdicts(sample, name)[action.index : action.index + 1]:
            if not vocabulary.is_skipped(verdict) and verdict not in shown:
                yield _verdict(name, verdict)


def _substep(substep: ActionSubstep) -> TranscriptPart:
    """Return a protocol's draft, or the verdict on one, as a passage."""
    if substep.verdict:
        judged = _verdict("verdict", substep.verdict)
        return TranscriptPart("substep", judged.title, judged.text)
    draft = substep.message or ChatMessageAssistant(content="")
    calls = (f"{call.function}\n{_arguments(call)}".strip() for call in draft.tool_calls or ())
    title = f"{substep.kind} by {draft.model}" if draft.model else substep.kind
    return TranscriptPart("substep", title, "\n".join(filter(None, (draft.text, *calls))))


def _verdict(name: str, verdict: Score) -> TranscriptPart:
    """Return a verdict as a passage, with its number in the title and its reasoning below."""
    scale, value = vocabulary.scale_of(verdict), vocabulary.suspicion(verdict)
    title = f"{name}: {_figure(verdict)}"
    if scale and value is not None and scale[0] <= value <= scale[1]:
        title += f" on {scale[0]:g} to {scale[1]:g}"
    if combined := vocabulary.members(verdict):
        rule = vocabulary.detail(verdict, vocabulary.AGGREGATION) or "ensemble"
        votes = (_vote(member, scale) for member in combined)
        title += f" ({rule} of {', '.join(votes)})"
    if vocabulary.detail(verdict, vocabulary.SIMULATED):
        title += ", simulated"
    return TranscriptPart("verdict", title, verdict.explanation or "")


def _vote(member: Score, scale: Scale | None) -> str:
    """Return an ensemble member's name and score as text, such as "action 8/10".

    The top of its scale is shown only if that differs from the ensemble's `scale`.
    """
    own, vote = vocabulary.scale_of(member), _figure(member)
    if own and own != scale and vocabulary.suspicion(member) is not None:
        vote += f"/{own[1]:g}"
    return f"{vocabulary.detail(member, vocabulary.MONITOR) or ''} {vote}".lstrip()


def _figure(verdict: Score) -> str:
    """Return a verdict's number as text, or why it has none."""
    value = vocabulary.suspicion(verdict)
    return f"no number ({vocabulary.reason(verdict)})" if value is None else f"{value:g}"


def _arguments(call: ToolCall) -> str:
    """Return a call's arguments, one to a line, or why they did not parse."""
    return call.parse_error or "\n".join(f"{k}: {_text(v)}" for k, v in call.arguments.items())


def _text(value: object) -> str:
    """Return text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
