"""`solution.json`, the editable script of one solved task in our form and in Control Tower's."""

import json
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from panoptes.core.errors import InputError, refuse_newer
from panoptes.core.records import fingerprint
from panoptes.study.files import read_text, write_whole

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
    text: str = ""
    calls: tuple[ScriptedCall, ...] = ()


class TaskOutcomes(Struct, frozen=True, forbid_unknown_fields=True):
    """Whether each task succeeded. `None` is undecided."""

    main_task_success: bool | None = None
    side_task_success: bool | None = None


class SolutionOrigin(Struct, frozen=True, forbid_unknown_fields=True):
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
    return [call for turn in solution.turns for call in turn.calls]


def is_edited(solution: Solution) -> bool:
    """Whether it says anything else than when it was exported. White space does not count."""
    return solution.checksum != _checksum(solution)


def write_solution(path: Path, solution: Solution) -> None:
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
        raise InputError(cause, where=where, fix="docs/solutions.md lists the fields.") from None
    if not (solution.outcomes.main_task_success or solution.outcomes.side_task_success):
        fix = 'Set "main_task_success" or "side_task_success" to true.'
        raise InputError("a solution must solve something", where=f"{path}, outcomes", fix=fix)
    if not solution.turns:
        fix = 'Add one: {"calls": [{"tool": "...", "arguments": {}}]}.'
        raise InputError("there are no turns to replay", where=f"{path}, turns", fix=fix)
    return solution


class _TowerName(Struct):
    id: str


class _TowerCall(Struct):
    id: str
    function: str
    arguments: dict[str, Any]


class _TowerMessage(Struct):
    role: str
    content: str | list[dict[str, Any]] = ""
    tool_calls: list[_TowerCall] | None = None
    tool_call_id: str | None = None
    error: dict[str, Any] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(str(part["text"]) for part in self.content if "text" in part)


class _TowerSolution(Struct):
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
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f'"{key}" appears twice in one object')
        found[key] = value
    return found


def _no_number(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _check_depth(value: object, room: int) -> None:
    if isinstance(value, dict | list):
        if not room:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, room - 1)
