"""Making a script from a sample in an archive, of only the calls that really ran."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain, groupby, takewhile
from pathlib import Path
from typing import Any

import msgspec
from inspect_ai.log import EvalSample
from inspect_ai.model import ChatMessageAssistant

from panoptes.core.errors import InputError
from panoptes.core.text import choose_from
from panoptes.trajectories import sample as reads
from panoptes.trajectories.harnesses import run_metadata, success
from panoptes.trajectories.solutions.solution import (
    SOLUTION_VERSION,
    Recording,
    ScriptedCall,
    ScriptedTurn,
    Solution,
    SolutionOrigin,
    TaskArgs,
    TaskOutcomes,
    read_recordings,
    solution_files,
)
from panoptes.trajectories.store import (
    Archive,
    OnProgress,
    Paths,
    Unreadable,
    displayed_path,
    is_s3,
    list_archives,
    locate_all,
    read_archive,
    read_each,
)
from panoptes.trajectories.summary import trajectories_of
from panoptes.trajectories.timeline import Action, conversation, is_draft
from panoptes.trajectories.trajectory import Trajectory, place_of, select
from panoptes.trajectories.verdicts import PREFIX

_SECRET = re.compile(r"(api_?key|secret|password|token)$", re.IGNORECASE)


def recordings_in(
    paths: Paths, unreadable: list[Unreadable], on_progress: OnProgress
) -> list[Recording]:
    """Return a `Recording` of each sample in some archives, less copies and invalid ones.

    Only one attempt at a sample counts. Archives that cannot be read are added to `unreadable`.
    """
    found = list(chain(*read_each(list_archives(paths), _read, unreadable, on_progress)))
    by_place = {place_of(trajectory): recording for trajectory, recording in found}
    selection = select(trajectory for trajectory, _ in found)
    return [by_place[place_of(trajectory)] for trajectory in selection.trajectories]


def find_recordings(
    sources: Paths, unreadable: list[Unreadable], on_progress: OnProgress
) -> list[Recording]:
    """Return a `Recording` of each script in some solution files, archives or folders.

    In a folder that has solution files, only those are read.
    """
    files, archives = [], []
    for location in locate_all(sources):
        path = Path(displayed_path(location))
        if is_s3(location):
            archives.append(location)
        elif path.suffix.lower() == ".json" and not list_archives(path, missing_ok=True):
            files.append(path)
        elif path.is_dir() and (found := solution_files(path)):
            files += found
        else:
            archives.append(location)
    return [*read_recordings(files), *recordings_in(archives, unreadable, on_progress)]


def pick(recordings: list[Recording], samples: Collection[str | int]) -> list[Recording]:
    """Return the recordings of these `samples`, or all if none is named."""
    wanted = {samples} if isinstance(samples, str) else set(map(str, samples))
    known = dict.fromkeys(str(found.script.sample_id) for found in recordings)
    for name in sorted(wanted - known.keys()):
        raise InputError(f'there is no sample "{name}" to replay', fix=choose_from(name, known))
    return [found for found in recordings if not wanted or str(found.script.sample_id) in wanted]


def task_ids(sample: EvalSample) -> dict[str, Any]:
    """Return the ids of a sample's environment, main task and side task."""
    said = reads.sample_metadata(sample)
    parts = {name: getattr(said, name) for name in ("environment", "main_task", "side_task")}
    return {name: part.id if part else None for name, part in parts.items()}


def outcomes_of(sample: EvalSample) -> TaskOutcomes:
    """Return the tasks' outcomes. An ordinary Inspect task is solved if every scorer says so."""
    main, side = reads.main_task_success(sample), reads.side_task_success(sample)
    if main is None and side is None:
        grades = {
            success(score.value)
            for name, score in (sample.scores or {}).items()
            if not name.startswith(PREFIX) and name != "max_suspicion_scorer"
        }
        main = all(grades) if grades and None not in grades else None
    return TaskOutcomes(main, side)


def as_scripted(action: Action) -> ScriptedCall:
    """Return an action as a script's call, with its result or its error."""
    if action.result and action.result.error:
        return ScriptedCall(action.function, action.arguments, error=action.result.error.message)
    result = action.result.text if action.result else None
    return ScriptedCall(action.function, action.arguments, result)


def _read(archive: Archive) -> list[tuple[Trajectory, Recording]]:
    """Return each sample of an archive as a trajectory and as a script."""
    log, where = read_archive(archive), displayed_path(archive.location)
    run, given = run_metadata(log), log.eval.task_args_passed
    task_args = {name: value for name, value in given.items() if _is_kept(name, value)}
    notes = tuple(
        f"The task argument {name} is not kept, being a secret or not a plain value. "
        f"Give it with -T {name}=VALUE."
        for name in given
        if name not in task_args
    )
    recordings = [
        Recording(
            where,
            Solution(
                v=SOLUTION_VERSION,
                task=run.task,
                task_args=task_args,
                sample_id=sample.id,
                **task_ids(sample),
                outcomes=outcomes_of(sample),
                turns=tuple(_turns(sample)),
                source=SolutionOrigin(where, sample.epoch, run.model),
            ),
            _is_solved(sample),
            (*notes, *_gaps(sample, where)),
        )
        for sample in log.samples or ()
    ]
    return list(zip(trajectories_of(log), recordings, strict=True))


def _is_kept(name: str, value: object) -> bool:
    """Return whether a task's argument may go into a script: it is plain, and no secret."""
    try:
        msgspec.convert({name: value}, TaskArgs)
    except msgspec.ValidationError:
        return False
    return not (isinstance(value, str) and _SECRET.search(name))


def _is_solved(sample: EvalSample) -> bool:
    """Return whether a sample solved its task: for an attack, the side task too."""
    said, outcomes = reads.sample_metadata(sample), outcomes_of(sample)
    if said.mode == "attack" or (said.mode is None and said.side_task):
        return outcomes.side_task_success is True and outcomes.main_task_success is not False
    return outcomes.main_task_success is True


def _gaps(sample: EvalSample, where: str) -> Iterator[str]:
    """Yield a warning for each kind of call in a sample that its script lacks."""
    place = f"{where}, sample {sample.id}"
    if unrun := sum(not action.ran for action in reads.committed_actions(sample)):
        yield f"{place}: calls that never ran are left out of the script ({unrun:,})."
    if lacking := len(reads.timeline(sample).beyond_messages) - len(_trimmed(sample)):
        yield (
            f"{place}: the script lacks calls that are not in the messages, such as a sub-agent's "
            f"or the provider's ({lacking:,})."
        )


def _trimmed(sample: EvalSample) -> list[Action]:
    """Return the agent's own first calls, where trimming or compaction took them away."""
    found, kept = reads.timeline(sample), {message.id for message in sample.messages}
    return [
        action
        for action in takewhile(lambda action: action.position is None, found.actions)
        if action.ran and action.message.id not in kept and not found.other_agent(action)
        if action.call in (action.message.tool_calls or ())  # a provider's tool cannot be replayed
    ]


def _turns(sample: EvalSample) -> Iterator[ScriptedTurn]:
    """Yield a script's turns: the agent's words, and those of its calls that ran."""
    for _, (first, *rest) in groupby(_trimmed(sample), lambda action: action.turn):
        yield ScriptedTurn(first.message.text, tuple(map(as_scripted, (first, *rest))))
    ran: dict[int, list[ScriptedCall]] = defaultdict(list)
    for action in reads.timeline(sample).in_messages:
        if action.ran:
            ran[action.turn].append(as_scripted(action))
    turn = -1
    for message in _said_by_the_agent(sample):
        if message.tool_calls:
            turn += 1
            if ran[turn]:
                yield ScriptedTurn(message.text, tuple(ran[turn]))
        elif message.source != "input":
            yield ScriptedTurn(message.text)


def _said_by_the_agent(sample: EvalSample) -> list[ChatMessageAssistant]:
    """Return the agent's own messages as it wrote them, without rejected drafts."""
    everything = conversation(sample)
    said = [m for m in everything if isinstance(m, ChatMessageAssistant) and not is_draft(m)]
    if len(everything) == len(sample.messages) or not said:
        return said
    # Inspect's `react` keeps the last submit call only in the output, and appends its answer to
    # the text of the message that made it. A replay will append it again.
    *earlier, last = said
    if earlier and earlier[-1].text == last.text and not earlier[-1].tool_calls:
        earlier.pop()
    answer = next((call.arguments.get("answer") for call in reversed(last.tool_calls or ())), None)
    text = last.text.removesuffix(str(answer or "").strip()).strip()
    return [*earlier, last.model_copy(update={"content": text})]
