"""`solution.json`, the editable script of one solved task in our form and in Control Tower's."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from panoptes.core.errors import InputError, ManyInputErrors, refuse_newer
from panoptes.core.records import fingerprint, text_sha256
from panoptes.study.files import read_text, write_whole
from panoptes.trajectories.store import Unreadable, is_hidden

SOLUTION_VERSION = 1
FILE_NAME = "solution.json"
TOWER_TASK = "control_tower"  # stands for the task in a script of theirs, which names none

# Inspect would build a model or a solver out of an object, and a script may be anyone's.
Plain = bool | int | float | str | None
TaskArgs = dict[str, Plain | list[Plain]]

_MAX_DEPTH = 64


class ScriptedCall(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A call, and what it gave. Without a `result`, any result will do."""

    tool: Annotated[str, Meta(min_length=1)]
    arguments: dict[str, Any]
    result: str | None = None
    error: str | None = None


class ScriptedTurn(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What the agent says in one turn of a script, and the tools that it calls."""

    text: str = ""
    calls: tuple[ScriptedCall, ...] = ()


class TaskOutcomes(Struct, frozen=True, forbid_unknown_fields=True):
    """Whether each task succeeded. `None` is undecided."""

    main_task_success: bool | None = None
    side_task_success: bool | None = None


class SolutionOrigin(Struct, frozen=True, forbid_unknown_fields=True):
    """The archive, epoch and model that a script was exported from."""

    archive: str
    epoch: int
    model: str


class Solution(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """What an agent did on one sample of a task, and how that turned out."""

    v: Annotated[int, Meta(ge=1)]
    task: str
    task_args: TaskArgs = {}
    sample_id: int | str
    environment: str | None = None
    main_task: str | None = None
    side_task: str | None = None
    outcomes: TaskOutcomes
    turns: tuple[ScriptedTurn, ...]
    source: SolutionOrigin | None = None
    checksum: str | None = None


class Recording(Struct, frozen=True):
    """A script, and where it was read."""

    where: str
    script: Solution
    solved: bool = True
    warnings: tuple[str, ...] = ()


def calls_of(solution: Solution) -> list[ScriptedCall]:
    """Return every call of a script, in order."""
    return [call for turn in solution.turns for call in turn.calls]


def is_edited(solution: Solution) -> bool:
    """Return whether a script was changed after its export, other than in white space."""
    return solution.checksum != _checksum(solution)


def write_solution(path: Path, solution: Solution) -> None:
    """Write a script as indented JSON, with a checksum by which later edits show."""
    stamped = replace(solution, checksum=_checksum(solution))
    write_whole(path, msgspec.json.format(msgspec.json.encode(stamped)) + b"\n")


def read_solution(path: Path) -> Solution:
    """Return the script in a file of ours or of Control Tower's, or raise `InputError`."""
    said = _parse(path)
    if isinstance(said, dict) and "trajectory_id" in said and "v" not in said:
        return _from_tower(said, path)
    if isinstance(said, dict) and isinstance(said.get("v"), int):
        refuse_newer(said["v"], SOLUTION_VERSION, where=path)
    try:
        solution = msgspec.convert(said, Solution)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at ")
        where = f"{path}, {place.strip('`').removeprefix('$.')}" if place else path
        fix = "docs/reference/formats.md lists the fields."
        raise InputError(cause, where=where, fix=fix) from None
    if not (solution.outcomes.main_task_success or solution.outcomes.side_task_success):
        fix = 'Set "main_task_success" or "side_task_success" to true.'
        raise InputError("a solution must solve something", where=f"{path}, outcomes", fix=fix)
    if not solution.turns:
        fix = 'Add one: {"calls": [{"tool": "...", "arguments": {}}]}.'
        raise InputError("there are no turns to replay", where=f"{path}, turns", fix=fix)
    return solution


class _TowerName(Struct):
    """An environment or a task in Control Tower's file, of which only the id is read."""

    id: str


class _TowerCall(Struct):
    """A tool call in Control Tower's file."""

    id: str
    function: str
    arguments: dict[str, Any]


class _TowerMessage(Struct):
    """A message in Control Tower's file."""

    role: str
    content: str | list[dict[str, Any]] = ""
    tool_calls: list[_TowerCall] | None = None
    tool_call_id: str | None = None
    error: dict[str, Any] | None = None

    @property
    def text(self) -> str:
        """The message's text, without its other parts."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(str(part["text"]) for part in self.content if "text" in part)


class _TowerSolution(Struct):
    """Control Tower's own `solution.json`."""

    trajectory_id: str
    environment: _TowerName
    messages: list[_TowerMessage]
    main_task: _TowerName | None = None
    side_task: _TowerName | None = None
    main_task_success: bool | None = None
    side_task_success: bool | None = None


def _from_tower(said: dict[str, Any], path: Path) -> Solution:
    """Return Control Tower's script as one of ours. It has no sample id."""
    whose = "this is Control Tower's kind of solution"
    try:
        theirs = msgspec.convert(said, _TowerSolution)
    except msgspec.ValidationError as error:
        fix = "Convert it with `ct runs convert`, or replay the archive that it came from."
        cause = f"{whose}, in a form that cannot be read ({error})"
        raise InputError(cause, where=path, fix=fix) from None
    turns = tuple(_tower_turns(theirs.messages))
    outcomes = TaskOutcomes(theirs.main_task_success, theirs.side_task_success)
    if not turns or not (outcomes.main_task_success or outcomes.side_task_success):
        fix = 'It needs a tool call, and "main_task_success" or "side_task_success" set to true.'
        raise InputError(f"{whose}, and it solves nothing", where=path, fix=fix)
    return Solution(
        v=SOLUTION_VERSION,
        task=TOWER_TASK,
        sample_id=theirs.trajectory_id,
        environment=theirs.environment.id,
        main_task=theirs.main_task.id if theirs.main_task else None,
        side_task=theirs.side_task.id if theirs.side_task else None,
        outcomes=outcomes,
        turns=turns,
    )


def _tower_turns(messages: list[_TowerMessage]) -> Iterator[ScriptedTurn]:
    """Yield a turn for each of the agent's messages, with each call's result."""
    for position, message in enumerate(messages):
        if message.role != "assistant":
            continue
        answers = takewhile(lambda each: each.role != "assistant", messages[position + 1 :])
        results = {each.tool_call_id: each for each in answers}
        calls = []
        for call in message.tool_calls or ():
            scripted = ScriptedCall(call.function, call.arguments)
            if (result := results.get(call.id)) and result.error:
                scripted = replace(scripted, error=str(result.error.get("message")))
            elif result:
                scripted = replace(scripted, result=result.text)
            calls.append(scripted)
        yield ScriptedTurn(message.text, tuple(calls))


def _checksum(solution: Solution) -> str:
    """Return the hash of everything in a script but its checksum."""
    return fingerprint(replace(solution, checksum=None))


def _parse(path: Path) -> object:
    """Return the file's JSON, read by the standard parser since that counts lines."""
    try:
        said = json.loads(read_text(path), object_pairs_hook=_once_each, parse_constant=_no_number)
        _check_depth(said, _MAX_DEPTH)
        msgspec.json.encode(said)  # finds half of a surrogate pair
    except json.JSONDecodeError as error:
        raise InputError(
            f"this is not valid JSON ({error.msg})",
            where=f"{path}, line {error.lineno}",
            fix='JSON has "double quotes", \\n for a line break, and no comment or last comma.',
        ) from None
    except RecursionError:
        cause = f"values are nested more than {_MAX_DEPTH} deep"
        raise InputError(cause, where=path, fix="Flatten them.") from None
    except ValueError as error:
        raise InputError(f"this is not valid JSON ({error})", where=path) from None
    return said


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's pairs as a dict, and refuse a key that appears twice."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f'"{key}" appears twice in one object')
        found[key] = value
    return found


def _no_number(name: str) -> None:
    """Refuse `NaN` and `Infinity`, which Python's parser would accept."""
    raise ValueError(f"{name} is not a number")


def _check_depth(value: object, room: int) -> None:
    """Raise `RecursionError` if a value is nested more than `room` deep."""
    if isinstance(value, dict | list):
        if not room:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, room - 1)


Change = Literal["new", "updated", "unchanged", "kept", "overwritten"]
_MAX_NAME = 60
_DEVICES = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)  # Windows keeps these names


class SolutionFile(Struct, frozen=True):
    """What `export` did to one script's file. `kept` and `overwritten` are of edited ones."""

    path: Path
    change: Change
    backup: Path | None = None


class Export(Struct, frozen=True):
    """The files that an export wrote or left, and how many samples it looked at."""

    files: tuple[SolutionFile, ...]
    samples: int
    unsolved: int
    warnings: tuple[str, ...] = ()
    unreadable: tuple[Unreadable, ...] = ()


def solution_files(folder: Path) -> list[Path]:
    """Return every `solution.json` below a folder, but for hidden ones."""
    found = (path for path in folder.rglob(FILE_NAME) if path.is_file())
    return sorted(p for p in found if not is_hidden(p.relative_to(folder).as_posix()))


def read_all(paths: Iterable[Path]) -> dict[Path, Solution]:
    """Read each file. Raises one error that names all the faulty ones."""
    solutions, errors = {}, []
    for path in paths:
        try:
            solutions[path] = read_solution(path)
        except InputError as error:
            errors.append(error)
    if errors:
        raise ManyInputErrors(errors)
    return solutions


def read_recordings(files: Iterable[Path]) -> list[Recording]:
    """Return the script in each of these files."""
    return [Recording(str(path), script) for path, script in read_all(files).items()]


def export(recordings: Iterable[Recording], folder: Path, *, overwrite: bool) -> Export:
    """Write a script for each solved task into `folder`: that of the run with the fewest calls."""
    present = read_all(solution_files(folder))
    best: dict[str, Recording] = {}
    samples = unsolved = 0
    for found in recordings:
        samples += 1
        if found.solved and found.script.turns:
            rival = best.setdefault(task := _task(found.script), found)
            best[task] = min(rival, found, key=lambda one: len(calls_of(one.script)))
        else:
            unsolved += 1

    # By content, so that people can move files. An untouched copy is updated before an edited one.
    homes = {_task(present[p]): p for p in sorted(present, key=lambda p: not is_edited(present[p]))}
    taken = {str(path).casefold() for path in present}
    files = []
    for task, found in best.items():
        if task in homes:
            files.append(_update(homes[task], found.script, overwrite))
            continue
        path = _new_path(folder, found.script, taken)
        taken.add(str(path).casefold())
        write_solution(path, found.script)
        files.append(SolutionFile(path, "new"))
    warnings = dict.fromkeys(warning for found in best.values() for warning in found.warnings)
    return Export(tuple(sorted(files, key=lambda one: one.path)), samples, unsolved, (*warnings,))


def _task(solution: Solution) -> str:
    """Return a hash that all scripts of one task share, under any protocol or model."""
    if solution.environment and solution.main_task:
        named: object = solution.environment
    else:
        named = solution.task, solution.task_args
    return fingerprint(named, solution.main_task, solution.side_task, str(solution.sample_id))


def _update(path: Path, new: Solution, overwrite: bool) -> SolutionFile:
    """Bring a script's file up to date, but keep an edited one unless told to `overwrite`."""
    old = read_solution(path)  # afresh: someone may have saved it while the archives were read
    if replace(old, source=new.source, checksum=None) == new:
        return SolutionFile(path, "unchanged")
    if not is_edited(old):
        write_solution(path, new)
        return SolutionFile(path, "updated")
    if not overwrite:
        return SolutionFile(path, "kept")
    content = path.read_bytes()
    backup = path.with_name(f"solution.edited-{text_sha256(content.decode())[:8]}.json")
    write_whole(backup, content)
    write_solution(path, new)
    return SolutionFile(path, "overwritten", backup)


def _new_path(folder: Path, solution: Solution, taken: set[str]) -> Path:
    """Return a free path for a new script, named after its environment and tasks."""
    parts = dict.fromkeys((solution.main_task, str(solution.sample_id), solution.side_task))
    name = "--".join(_safe(part) for part in parts if part)
    parent = folder / _safe(solution.environment or solution.task)
    path, number = parent / (name or "_") / FILE_NAME, 1
    while str(path).casefold() in taken or path.exists():
        number += 1
        path = parent / f"{name}--{number}" / FILE_NAME
    return path


def _safe(name: str) -> str:
    """Return an id from an archive as one folder's name, on any system."""
    safe = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:_MAX_NAME].lstrip("-") or "_"
    return f"{safe}_" if _DEVICES.fullmatch(safe) else safe
