"""The one writer of a folder's logs."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from copy import copy
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, Literal, TypeVar, get_args

import msgspec

from panoptes.core.calls import LogName
from panoptes.core.errors import PanoptesError
from panoptes.core.records import Failure, Receipt, ResponseRecord
from panoptes.study.files import append_lines, is_deleted, is_torn, write_whole
from panoptes.study.log_reader import Tail, rehearsals_in
from panoptes.study.logs import HeldLock, Logs, MovedError, hold

T = TypeVar("T")

# Git reads these in any folder, so they serve a study that was written by hand too.
_GIT_SETTINGS = {
    ".gitattributes": (
        b"# Keep both sides' lines in a merge, and every byte as it was written.\n"
        b"* -text\n*.jsonl merge=union\n"
    ),
    ".gitignore": b"# Locks and this copy's own state.\n.*\n!.gitattributes\n!.gitignore\n",
}

_decode = msgspec.json.Decoder(ResponseRecord).decode

# When the answer with this id was made, if it is in this log.
Earlier = Callable[[LogName, str], datetime | None]


class LogWriter:
    """Appends each answer once, however often it is handed in. Get one from `open_writer`."""

    def __init__(self, logs: Logs, lock: HeldLock | None = None) -> None:
        self.logs = logs
        self._lock = lock
        self._answers: dict[LogName, dict[str, datetime]] = {}
        self._tails: dict[LogName, Tail[Receipt]] = {}
        self._earlier: Earlier = lambda log, response_id: None
        self._following: set[LogName] = set()
        self._failure_ids: set[str] = set()
        self._failures = Tail(logs.path("failures"), Failure)
        # Each log as first appended to, held open at the start of what this writer has added.
        self._added: dict[LogName, BinaryIO] = {}

    def follow_on(self, tails: Mapping[LogName, Tail[Receipt]], earlier: Earlier) -> None:
        """Start reading the logs where `tails` stopped, so that a long log is not read twice.

        `earlier` looks up the answers that were logged before that point.
        """
        self._tails = {log: copy(tail) for log, tail in tails.items()}
        self._answers = {log: {} for log in tails}
        self._earlier, self._following = earlier, set(tails)

    def logged(self, log: LogName) -> dict[str, datetime]:
        """Return the ids in `log`, each with the time of its answer.

        These are read back from the file, so they are right after a write that failed halfway.
        """
        tail = self._tails.get(log)
        if tail and tail.rehearsals == rehearsals_in(tail.path):
            with suppress(PanoptesError):  # it was cut or replaced, and is read anew
                return self._read_new_ids(log)
        self._following.discard(log)
        self._tails[log], self._answers[log] = Tail(self.logs.path(log), Receipt), {}
        return self._read_new_ids(log)

    def _read_new_ids(self, log: LogName) -> dict[str, datetime]:
        """Read the lines that a log has gained, and return all its known ids with their times."""
        for receipts, _ in self._tails[log].blocks():
            self._answers[log].update((each.response_id, each.run_at) for each in receipts)
        return self._answers[log]

    def append(self, log: LogName, records: Sequence[ResponseRecord]) -> set[str]:
        """Append answers durably, and return the ids for which another answer had come first.

        Those were paid for too, so they are kept, as duplicates, in the failures log.
        """
        self.restore()
        self.mend(log)
        self._hold_open(log)
        logged = self.logged(log)
        fresh: dict[str, ResponseRecord] = {}
        duplicates = []
        for record in records:
            first = logged.get(record.response_id)
            if first is None and log in self._following:
                first = self._earlier(log, record.response_id)
            if first is None:
                first = fresh.setdefault(record.response_id, record).run_at
            if first != record.run_at:  # the same time means the same answer, sent again
                duplicates.append(_duplicate(log, record))
        self._append(self.logs.path(log), list(fresh.values()))
        self.append_failures(duplicates)
        return {duplicate.response_id for duplicate in duplicates}

    def restore(self) -> None:
        """Put back the answers that a log lost when another file took its place.

        An editor, `sed -i` or a sync client swaps in a copy that is a moment old. If a log or the
        whole folder has gone, or another folder has taken its place, this raises `MovedError`.
        """
        self.check_place()
        for log, old in list(self._added.items()):
            path = self.logs.path(log)
            if not path.exists():  # a new one would go with the rest of a folder being deleted
                raise MovedError(path)
            if os.path.samestat(path.stat(), os.fstat(old.fileno())):
                continue
            self._tails.pop(log, None)
            self.mend(log)
            logged = self.logged(log)
            lacking = [each for each in _records_in(old) if each.response_id not in logged]
            with self._added.pop(log):
                self._hold_open(log)
                append_lines(path, lacking)

    def deleted_answers(self) -> Iterator[tuple[LogName, ResponseRecord]]:
        """Yield the answers that this writer added, if their log or its lock has been deleted.

        A copy of the folder may lack some of them. A folder's files go one by one, in any order.
        """
        for log, file in self._added.items():
            if is_deleted(file) or (self._lock and is_deleted(self._lock.file)):
                yield from ((log, record) for record in _records_in(file))

    def close(self) -> None:
        """Restore any answers that a replaced log lacks, and close the files."""
        with suppress(PanoptesError, OSError):
            self.restore()
        self.let_go()

    def let_go(self) -> None:
        """Close the logs that are held open for `restore`, because their run is over."""
        while self._added:
            self._added.popitem()[1].close()

    def _hold_open(self, log: LogName) -> None:
        """Keep a log's file open, so that new answers can be read back even if it is replaced."""
        if log not in self._added:
            if not self.logs.path(log).exists():
                append_lines(self.logs.path(log), ())
            with suppress(OSError):  # appending will say what is wrong
                self._added[log] = self.logs.path(log).open("rb")
                self._added[log].seek(0, os.SEEK_END)

    def append_failures(self, failures: Sequence[Failure]) -> None:
        """Append those failures that are not yet in the failures log."""
        if not failures:
            return
        self.check_place()
        self.mend("failures")
        try:
            self._failure_ids.update(failure.failure_id for failure in self._failures.read())
        except PanoptesError:  # it was cut or replaced, and is read anew
            self._failures = Tail(self._failures.path, Failure)
            self._failure_ids = {failure.failure_id for failure in self._failures.read()}
        fresh = {f.failure_id: f for f in failures if f.failure_id not in self._failure_ids}
        self._append(self._failures.path, list(fresh.values()))

    def _append(self, path: Path, entries: Sequence[msgspec.Struct]) -> None:
        """Append entries to a log, after checking that its folder has not moved."""
        self.check_place()  # again, since reading a long log takes time
        append_lines(path, entries)

    def check_place(self) -> None:
        """Raise `MovedError` if the folder that was opened is no longer at its path."""
        if self._lock:
            self._lock.check()

    def mend(self, name: str) -> None:
        """Repair a log that ends in the middle of a line, keeping that line if it is whole."""
        if is_torn(self.logs.path(name)):
            append_lines(self.logs.path(name), ())


@contextmanager
def open_writer(logs: Logs) -> Iterator[LogWriter]:
    """Yield the folder's one log writer, or raise `LockedError` if another process has it."""
    with hold(logs, "writer") as lock:
        _write_git_settings(logs.folder)
        writer = LogWriter(logs, lock)
        for name in (*get_args(LogName), "failures"):
            writer.mend(name)
        with closing(writer):
            yield writer


def _write_git_settings(folder: Path) -> None:
    """Add a `.gitattributes` and a `.gitignore` to a folder of logs, unless it has them."""
    for name, content in _GIT_SETTINGS.items():
        if not (folder / name).exists():
            with suppress(OSError):  # a full disk is reported by whatever matters more
                write_whole(folder / name, content, within=folder)


def _records_in(file: BinaryIO) -> Iterator[ResponseRecord]:
    """Yield the records from a file's position on, and then put the position back."""
    start = file.tell()
    try:
        yield from (_decode(line) for line in file if line.endswith(b"\n"))
    finally:
        file.seek(start)


def _duplicate(log: LogName, record: ResponseRecord) -> Failure:
    """Return the line of the failures log that keeps a second paid answer to a call."""
    return Failure(
        failure_id=f"{record.response_id}-{record.run_at:%Y%m%dT%H%M%S%f}",
        response_id=record.response_id,
        cell_id=record.response_id,
        log=log,
        vignette_id=record.vignette_id,
        model=record.model,
        outcome="duplicate",
        cause="paid_twice",
        message="another answer to this cell reached the log first",
        run_id=record.run_id,
        run_at=record.run_at,
        duplicate=record,
    )


def decisions(
    logs: Logs, name: Literal["freezes", "rehearsals", "stops"], kind: type[T]
) -> Iterator[T]:
    """Yield each line of the log of freezes, rehearsals or stops, decoded as `kind`."""
    return Tail(logs.path(name), kind).read()
