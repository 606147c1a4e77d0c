"""The calls that a panel still needs, as lanes for the engine."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct

from panoptes.core.calls import Call, Lane
from panoptes.trajectories.monitors.cases import open_cases
from panoptes.trajectories.monitors.panel import Panel
from panoptes.trajectories.monitors.questions import questions
from panoptes.trajectories.monitors.spec import Monitor
from panoptes.trajectories.monitors.targets import Target, check_target
from panoptes.trajectories.monitors.transcript import Transcript
from panoptes.trajectories.storage.store import read_archive


class _Entry(Struct, frozen=True):
    transcript: Transcript
    wanted: dict[str, set[int]]  # by monitor


class Plan:
    """Keeps transcripts in a scratch file, from which lanes make each prompt as it is needed.

    So memory holds one archive at a time, however many there are, and an archive that changes
    during the run cannot change the plan.
    """

    def __init__(self, panel: Panel, scratch: Path, *, replace: bool) -> None:
        self._panel, self._scratch, self._replace = panel, scratch, replace
        self._sizes: Counter[str] = Counter()
        self._ids: set[str] = set()

    def add(self, target: Target) -> None:
        """Plan what the archive lacks, or raise `UnreadableError`."""
        log = read_archive(target.base)
        check_target(target, log)
        cases = list(open_cases(log, target.base, self._panel, replace=self._replace))
        with self._scratch.open("ab") as file:
            for case in cases:
                wanted = {m.name: self._claim(m, case.wanted(m)) for m in self._panel.monitors}
                if any(wanted.values()):
                    file.write(msgspec.json.encode(_Entry(case.transcript, wanted)) + b"\n")

    def lanes(self) -> tuple[Lane, ...]:
        return tuple(
            Lane(monitor.name, monitor.model, size, partial(self._calls, monitor))
            for monitor in self._panel.monitors
            if (size := self._sizes[monitor.name])
        )

    def _claim(self, monitor: Monitor, wanted: dict[int, str]) -> set[int]:
        """Two archives can hold the same sample, as a copy or a retried run does."""
        fresh = {index for index, id_ in wanted.items() if id_ not in self._ids}
        self._ids.update(wanted.values())
        self._sizes[monitor.name] += len(fresh)
        return fresh

    def _calls(self, monitor: Monitor) -> Iterator[Call]:
        with self._scratch.open("rb") as file:
            for line in file:
                entry = msgspec.json.decode(line, type=_Entry)
                if only := entry.wanted[monitor.name]:
                    yield from (c for _, c in questions(monitor, entry.transcript, only) if c)
