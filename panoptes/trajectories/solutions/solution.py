"""`solution.json`: the script of one solved task, which people may edit."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from panoptes.core.errors import InputError, refuse_newer
from panoptes.core.identity import fingerprint
from panoptes.study.logs.durable import write_whole
from panoptes.study.text import read_text

SOLUTION_VERSION = 1
FILE_NAME = "solution.json"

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


class Outcomes(Struct, frozen=True, forbid_unknown_fields=True):
    """`None` is undecided."""

    main_task_success: bool | None = None
    side_task_success: bool | None = None


class Source(Struct, frozen=True, forbid_unknown_fields=True):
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
    outcomes: Outcomes
    turns: tuple[ScriptedTurn, ...]
    source: Source | None = None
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
    said = _parse(path)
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


def _checksum(solution: Solution) -> str:
    return fingerprint(replace(solution, checksum=None))


def _parse(path: Path) -> object:
    """The standard parser, since it counts lines."""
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
