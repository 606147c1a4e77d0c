"""The calls that a panel still needs, as sources for the engine."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path

import msgspec
from msgspec import Struct

from panoptes.core.sources import Log, Remaining, Source
from panoptes.trajectories.monitors.cases import open_cases
from panoptes.trajectories.monitors.panel import Monitor, Panel
from panoptes.trajectories.monitors.questions import Transcript, questions
from panoptes.trajectories.monitors.targets import Target, check_target
from panoptes.trajectories.storage.store import read_archive


class _Wanted(Struct, frozen=True):
    ids: dict[str, dict[int, str]]  # of the calls, by monitor and then by what they judge


class _Line(_Wanted, frozen=True):
    transcript: Transcript


class _Question(Struct, frozen=True):
    """A cell of one call. Its prompt can hold a whole transcript, so it is made on demand."""

    id: str
    monitor: Monitor
    transcript: Callable[[], Transcript]
    index: int

    def remaining(self, log: Log) -> Remaining:
        if self.id in log:
            return Remaining((self.id,))
        ((_, call),) = questions(self.monitor, self.transcript(), {self.index})
        return Remaining((), call)


class Plan:
    """Keeps transcripts in a scratch file, from which each prompt is made as it is needed.

    So memory holds one archive at a time, however many there are, and an archive that changes
    during the run cannot change the plan.
    """

    def __init__(self, panel: Panel, scratch: Path, *, replace: bool) -> None:
        self._panel, self._scratch, self._replace = panel, scratch, replace
        self._sizes: Counter[str] = Counter()
        self._ids: set[str] = set()
        self._transcript = lru_cache(maxsize=2 * len(panel.monitors))(self._read_transcript)

    def add(self, target: Target) -> None:
        """Plan what the archive lacks, or raise `UnreadableError`."""
        log = read_archive(target.base)
        check_target(target, log)
        cases = list(open_cases(log, target.base, self._panel, replace=self._replace))
        with self._scratch.open("ab") as file:
            for case in cases:
                wanted = {m.name: self._claim(m, case.wanted(m)) for m in self._panel.monitors}
                if any(wanted.values()):
                    file.write(msgspec.json.encode(_Line(wanted, case.transcript)) + b"\n")

    def sources(self) -> tuple[Source, ...]:
        return tuple(
            Source(monitor.name, monitor.model, size, partial(self._cells, monitor))
            for monitor in self._panel.monitors
            if (size := self._sizes[monitor.name])
        )

    def _claim(self, monitor: Monitor, wanted: dict[int, str]) -> dict[int, str]:
        """Two archives can hold the same sample, as a copy or a retried run does."""
        fresh = {index: id_ for index, id_ in wanted.items() if id_ not in self._ids}
        self._ids.update(wanted.values())
        self._sizes[monitor.name] += len(fresh)
        return fresh

    def _cells(self, monitor: Monitor) -> Iterator[_Question]:
        with self._scratch.open("rb") as file:
            start = 0
            for line in file:
                transcript = partial(self._transcript, start)
                for index, id_ in msgspec.json.decode(line, type=_Wanted).ids[monitor.name].items():
                    yield _Question(id_, monitor, transcript, index)
                start += len(line)

    def _read_transcript(self, start: int) -> Transcript:
        with self._scratch.open("rb") as file:
            file.seek(start)
            return msgspec.json.decode(file.readline(), type=_Line).transcript
