"""Which archives `monitor` reads and writes, and the calls that they still need."""

import os
import stat
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path

import msgspec
from inspect_ai.log import EvalLog, read_eval_log_sample_summaries
from msgspec import Struct

from panoptes.core.calls import Price
from panoptes.core.errors import InputError
from panoptes.core.sources import Log, Remaining, Source
from panoptes.study.logs import Logs, run_records
from panoptes.trajectories.monitors.panel import Monitor, Panel
from panoptes.trajectories.monitors.questions import (
    MonitorReply,
    MonitorView,
    check_case,
    held_replies,
    open_case,
    questions,
)
from panoptes.trajectories.store import (
    SUFFIX,
    Archive,
    Paths,
    UnreadableArchiveError,
    displayed_path,
    format_of,
    is_s3,
    join,
    list_archives,
    local_copy,
    locate,
    read_archive,
    reading,
)
from panoptes.trajectories.summary import trajectories_of
from panoptes.trajectories.trajectory import Trajectory, select


class Target(Struct, frozen=True):
    """An archive to score. It is read from `base`, and written with its verdicts to `to`.

    `base` is the copy at `to` if that exists already, or else the `original`.
    """

    original: str
    base: str
    to: str


def find_targets(paths: Paths, to: str | Path | None) -> list[Target]:
    """Return the archives at `paths`, each with where its verdicts go: itself, or `to`."""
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
    """Refuse, before anything is bought, an archive whose verdicts could not be written."""
    if target.to == target.original and log.status == "started":
        cause = "its run has not ended, and Inspect would write over the verdicts"
        raise UnreadableArchiveError(target.to, f"{cause}. If the run was killed, use --to.")
    check_copy(target)
    if not is_s3(target.to) and not _writable(Path(target.to)):
        raise InputError(
            "this cannot be written",
            where=displayed_path(target.to),
            fix="Put the verdicts in a copy, with --to and a folder that you can write to.",
        )


def check_copy(target: Target) -> None:
    """Refuse a file at the destination that is not a copy of the original archive."""
    if target.base != target.original and _contents(target.original) != _contents(target.base):
        raise InputError(
            f"this is not a copy of {displayed_path(target.original)} as that is now",
            where=displayed_path(target.to),
            fix="Move it away, or choose another --to.",
        )


def _places(archives: list[Archive], to: str) -> dict[str, str]:
    """Return a dict from the location of each copy to be made at `to` to its original's."""
    if to.lower().endswith((SUFFIX, ".json")):
        if len(archives) > 1:
            cause = f"one file cannot hold {len(archives)} archives"
            raise InputError(cause, where=displayed_path(to), fix="Give --to a folder.")
        if format_of(to) != (kind := format_of(archives[0].location)):
            fix = f"End it in .{kind}, or give --to a folder."
            raise InputError(
                "a copy keeps the format of its original", where=displayed_path(to), fix=fix
            )
        return {to: archives[0].location}
    # The copies of an earlier run may lie below the folder that was named.
    copies = {join(to, a.name) for a in archives if join(to, a.name) != a.location}
    places: dict[str, str] = {}
    for archive in (a for a in archives if a.location not in copies):
        first = places.setdefault(join(to, archive.name), archive.location)
        if first != archive.location:
            raise InputError(
                f"{displayed_path(first)} and {displayed_path(archive.location)} would be copied "
                "to the same place",
                fix="Name a folder that holds both, or score them one at a time.",
            )
    return places


def _contents(location: str) -> tuple[str, set[tuple[int | str, int, str | None]]]:
    """Return an archive's run id and its samples' identities, by which to know a copy."""
    with reading(location), local_copy(location) as (path, _):
        run = read_archive(path, header_only=True).eval.run_id
        return run, {(s.id, s.epoch, s.uuid) for s in read_eval_log_sample_summaries(path)}


def _writable(path: Path) -> bool:
    """Return whether a file may be replaced. A read-only one was meant to be kept."""
    folder = next(parent for parent in path.parents if parent.exists())
    marked = path.exists() and not path.stat().st_mode & stat.S_IWUSR
    return folder.is_dir() and os.access(folder, os.W_OK) and not marked


def work_folder(work: str | Path) -> Path:
    """Return the folder in which the monitors' calls are logged."""
    folder = Path(work).expanduser()
    if "://" in str(work) or any(part.is_file() for part in (folder, *folder.parents)):
        raise InputError("the work folder must be a folder on this machine", where=work)
    if (folder / "study.toml").exists():
        fix = "Give --work a folder of its own."
        raise InputError("this is a study, whose log is for its answers", where=work, fix=fix)
    return folder


def earlier_prices(folder: Path) -> dict[str, Price]:
    """Return the prices of the monitors that used this work folder, for its one budget."""
    models = (model for run in run_records(Logs(folder)) for model in run.models.values())
    return {model.model: model.price for model in models if model.price}


class _QuestionCell(Struct, frozen=True):
    """A cell of one call. Its prompt can hold a whole transcript, so it is made on demand."""

    id: str
    monitor: Monitor
    view: Callable[[], MonitorView]
    index: int

    def remaining(self, log: Log) -> Remaining:
        """Return this question's call, unless its reply is logged."""
        if self.id in log:
            return Remaining((self.id,))
        ((_, call),) = questions(self.monitor, self.view(), {self.index})
        return Remaining((), call)


class _PlannedSample(Struct, frozen=True):
    """A sample that needs monitor calls, with the offset of its text in the scratch file."""

    trajectory: str  # its id
    start: int  # of its line in the scratch file
    wanted: dict[str, dict[int, str]]  # the ids of the calls, by monitor and by what they judge


class MonitorPlan:
    """The calls that a panel still needs, for the samples that `select` counts.

    What monitors may see waits in a scratch file, from which each prompt is made as it is needed.
    So memory holds one archive at a time, and an archive that changes during the run cannot change
    the plan. Call `add` for each archive, and then `finish`.
    """

    def __init__(self, panel: Panel, scratch: Path, *, replace: bool) -> None:
        self.panel, self.replace = panel, replace
        self.targets: list[Target] = []
        self.selection = select([])
        self.from_copies: dict[str, MonitorReply] = {}  # replies that one copy has and one lacks
        self._scratch = scratch
        self._found: list[Trajectory] = []
        self._planned: list[_PlannedSample] = []
        self._refusals: dict[str, InputError] = {}  # by trajectory, in case it counts
        self._holders: dict[str, str] = {}  # an archive that has each reply
        self._view = lru_cache(maxsize=2 * len(panel.monitors))(self._read_view)

    def add(self, target: Target) -> None:
        """Note what the archive lacks, or raise `UnreadableArchiveError`."""
        log = read_archive(target.base)
        check_target(target, log)
        with reading(target.base):
            trajectories = trajectories_of(log)
        cases = [open_case(log, s, self.panel, replace=self.replace) for s in log.samples or ()]
        with self._scratch.open("ab") as file:
            for trajectory, case in zip(trajectories, cases, strict=True):
                try:
                    check_case(case, self.panel, target.base, replace=self.replace)
                except InputError as error:
                    self._refusals.setdefault(trajectory.id, error.with_traceback(None))
                paid = (id_ for id_, reply in case.held.items() if isinstance(reply, MonitorReply))
                self._holders |= dict.fromkeys(paid, target.base)
                wanted = {monitor.name: case.wanted(monitor) for monitor in self.panel.monitors}
                if any(wanted.values()):
                    self._planned.append(_PlannedSample(trajectory.id, file.tell(), wanted))
                    file.write(msgspec.json.encode(case.view) + b"\n")
        self._found += trajectories
        self.targets.append(target)

    def finish(self) -> tuple[Source, ...]:
        """Return a `Source` for each monitor that has calls to buy.

        Raises `InputError` if writing the new verdicts would lose a stored one.
        """
        self.selection = select(self._found)
        counts = {trajectory.id for trajectory in self.selection.trajectories}
        for trajectory, error in self._refusals.items():
            if trajectory in counts:
                raise error
        self._planned = [sample for sample in self._planned if sample.trajectory in counts]
        claimed: set[str] = set()
        for wanted in (each for sample in self._planned for each in sample.wanted.values()):
            for index, id_ in list(wanted.items()):
                if id_ in claimed or id_ in self._holders:
                    del wanted[index]
                claimed.add(id_)
        self._borrow(claimed & self._holders.keys())
        return tuple(
            Source(monitor.name, monitor.model, size, partial(self._cells, monitor))
            for monitor in self.panel.monitors
            if (size := sum(len(sample.wanted[monitor.name]) for sample in self._planned))
        )

    def _borrow(self, ids: set[str]) -> None:
        """Read into `from_copies` the replies with these ids, from the archives that have them."""
        for location in {self._holders[id_] for id_ in ids}:
            for sample in read_archive(location).samples or ():
                for replies in held_replies(sample).values():
                    for id_ in ids.intersection(replies):
                        if isinstance(reply := replies[id_], MonitorReply):
                            self.from_copies[id_] = reply

    def _cells(self, monitor: Monitor) -> Iterator[_QuestionCell]:
        """Yield a cell for each question that a monitor has still to answer."""
        for sample in self._planned:
            for index, id_ in sample.wanted[monitor.name].items():
                yield _QuestionCell(id_, monitor, partial(self._view, sample.start), index)

    def _read_view(self, start: int) -> MonitorView:
        """Read a sample's view from its line in the scratch file."""
        with self._scratch.open("rb") as file:
            file.seek(start)
            return msgspec.json.decode(file.readline(), type=MonitorView)
