"""A folder of solutions: finding its files, and exporting into it without losing an edit."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.errors import InputError, ManyInputErrors
from panoptes.core.records import fingerprint, text_sha256
from panoptes.study.files import write_whole
from panoptes.trajectories.solutions.solution import (
    FILE_NAME,
    Recording,
    Solution,
    calls_of,
    is_edited,
    read_solution,
    write_solution,
)
from panoptes.trajectories.store import Unreadable, is_hidden

Change = Literal["new", "updated", "unchanged", "kept", "overwritten"]
_MAX_NAME = 60
_DEVICES = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)  # Windows keeps these names


class SolutionFile(Struct, frozen=True):
    """What became of one solved task. `kept` and `overwritten` are of a file edited by hand."""

    path: Path
    change: Change
    backup: Path | None = None


class Export(Struct, frozen=True):
    files: tuple[SolutionFile, ...]
    samples: int
    unsolved: int
    warnings: tuple[str, ...] = ()
    unreadable: tuple[Unreadable, ...] = ()


def solution_files(folder: Path) -> list[Path]:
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
    """Control evaluations name their tasks, which then hold across protocols and models."""
    if solution.environment and solution.main_task:
        named: object = solution.environment
    else:
        named = solution.task, solution.task_args
    return fingerprint(named, solution.main_task, solution.side_task, str(solution.sample_id))


def _update(path: Path, new: Solution, overwrite: bool) -> SolutionFile:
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
