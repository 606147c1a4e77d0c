"""Where `monitor` reads and writes: each archive or its copy, and the work folder."""

import os
import stat
from pathlib import Path

from inspect_ai.log import EvalLog, read_eval_log_sample_summaries
from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.core.models import Price
from panoptes.study.logs.reader import Logs
from panoptes.study.logs.runs import run_records
from panoptes.trajectories.storage.locations import (
    SUFFIX,
    Archive,
    Paths,
    format_of,
    is_s3,
    join,
    list_archives,
    locate,
    shown,
)
from panoptes.trajectories.storage.store import UnreadableError, local_copy, read_archive, reading


class Target(Struct, frozen=True):
    """`base` is the archive to add verdicts to: the original, or the copy once there is one."""

    original: str
    base: str
    to: str


def find_targets(paths: Paths, to: str | Path | None) -> list[Target]:
    archives = list_archives(paths)
    if to is None:
        return [Target(a.location, a.location, a.location) for a in archives]
    places = _places(archives, locate(to))
    there = {archive.location for archive in list_archives(to, missing_ok=True)}
    return [
        Target(original, place if locate(place) in there else original, place)
        for place, original in places.items()
    ]


def check_target(target: Target, log: EvalLog) -> None:
    """Find out before anything is bought that the verdicts could not be written."""
    if target.to == target.original and log.status == "started":
        cause = "its run has not ended, and Inspect would write over the verdicts"
        raise UnreadableError(target.to, f"{cause}. If the run was killed, use --to.")
    check_copy(target)
    if not is_s3(target.to) and not _writable(Path(target.to)):
        raise InputError(
            "this cannot be written",
            where=shown(target.to),
            fix="Put the verdicts in a copy, with --to and a folder that you can write to.",
        )


def check_copy(target: Target) -> None:
    if target.base != target.original and _contents(target.original) != _contents(target.base):
        raise InputError(
            f"this is not a copy of {shown(target.original)} as that is now",
            where=shown(target.to),
            fix="Move it away, or choose another --to.",
        )


def _places(archives: list[Archive], to: str) -> dict[str, str]:
    """The original of each copy."""
    if to.lower().endswith((SUFFIX, ".json")):
        if len(archives) > 1:
            cause = f"one file cannot hold {len(archives)} archives"
            raise InputError(cause, where=shown(to), fix="Give --to a folder.")
        if format_of(to) != (kind := format_of(archives[0].location)):
            fix = f"End it in .{kind}, or give --to a folder."
            raise InputError("a copy keeps the format of its original", where=shown(to), fix=fix)
        return {to: archives[0].location}
    # The copies of an earlier run may lie below the folder that was named.
    copies = {join(to, a.name) for a in archives if join(to, a.name) != a.location}
    places: dict[str, str] = {}
    for archive in (a for a in archives if a.location not in copies):
        first = places.setdefault(join(to, archive.name), archive.location)
        if first != archive.location:
            raise InputError(
                f"{shown(first)} and {shown(archive.location)} would be copied to the same place",
                fix="Name a folder that holds both, or score them one at a time.",
            )
    return places


def _contents(location: str) -> tuple[str, set[tuple[int | str, int, str | None]]]:
    with reading(location), local_copy(location) as (path, _):
        run = read_archive(path, header_only=True).eval.run_id
        return run, {(s.id, s.epoch, s.uuid) for s in read_eval_log_sample_summaries(path)}


def _writable(path: Path) -> bool:
    """A read-only file could be replaced all the same, but someone meant it to be kept."""
    folder = next(parent for parent in path.parents if parent.exists())
    marked = path.exists() and not path.stat().st_mode & stat.S_IWUSR
    return folder.is_dir() and os.access(folder, os.W_OK) and not marked


def work_folder(work: str | Path) -> Path:
    """The folder in which the monitors' calls are logged."""
    folder = Path(work).expanduser()
    if "://" in str(work) or any(part.is_file() for part in (folder, *folder.parents)):
        raise InputError("the work folder must be a folder on this machine", where=work)
    if (folder / "study.toml").exists():
        fix = "Give --work a folder of its own."
        raise InputError("this is a study, whose log is for its answers", where=work, fix=fix)
    return folder


def earlier_prices(folder: Path) -> dict[str, Price]:
    """The budget also counts the calls of other monitors that have used this work folder."""
    models = (model for run in run_records(Logs(folder)) for model in run.models.values())
    return {model.model: model.price for model in models if model.price}
