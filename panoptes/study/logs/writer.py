"""The one writer of a folder's logs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from datetime import datetime

from panoptes.core.calls import LogName
from panoptes.core.records import Failure, Receipt, ResponseRecord
from panoptes.study.logs.durable import append_lines, is_torn
from panoptes.study.logs.locks import hold
from panoptes.study.logs.reader import Logs, Tail

# When the answer with this id was made, if it is in this log.
Earlier = Callable[[LogName, str], datetime | None]


class LogWriter:
    """Appends each answer once, however often it is handed in. Get one from `open_writer`."""

    def __init__(self, logs: Logs) -> None:
        self.logs = logs
        self._answers: dict[LogName, dict[str, datetime]] = {}
        self._tails: dict[LogName, Tail[Receipt]] = {}
        self._earlier: Earlier = lambda log, response_id: None
        self._failure_ids: set[str] = set()
        self._failures = Tail(logs.path("failures"), Failure)

    def follow_on(self, tails: Mapping[LogName, Tail[Receipt]], earlier: Earlier) -> None:
        """Read only what `tails` have not, and ask `earlier` about the rest."""
        self._tails = {log: copy(tail) for log, tail in tails.items()}
        self._answers = {log: {} for log in tails}
        self._earlier = earlier

    def logged(self, log: LogName) -> dict[str, datetime]:
        """The ids in `log`, each with the time of its answer.

        These are read back from the file, so they are right after a write that failed halfway.
        """
        if log not in self._tails:
            self._tails[log], self._answers[log] = Tail(self.logs.path(log), Receipt), {}
        for receipts, _ in self._tails[log].blocks():
            self._answers[log].update((each.response_id, each.run_at) for each in receipts)
        return self._answers[log]

    def append(self, log: LogName, records: Sequence[ResponseRecord]) -> set[str]:
        """Make `records` durable. Returns the ids for which another answer had come first.

        Those were paid for too, so they are kept, as duplicates, in the failures log.
        """
        self.mend(log)
        logged = self.logged(log)
        fresh: dict[str, ResponseRecord] = {}
        duplicates = []
        for record in records:
            first = logged.get(record.response_id) or self._earlier(log, record.response_id)
            if first is None:
                first = fresh.setdefault(record.response_id, record).run_at
            if first != record.run_at:  # the same time means the same answer, sent again
                duplicates.append(_duplicate(log, record))
        append_lines(self.logs.path(log), list(fresh.values()))
        self.append_failures(duplicates)
        return {duplicate.response_id for duplicate in duplicates}

    def append_failures(self, failures: Sequence[Failure]) -> None:
        if not failures:
            return
        self.mend("failures")
        self._failure_ids.update(failure.failure_id for failure in self._failures.read())
        fresh = {f.failure_id: f for f in failures if f.failure_id not in self._failure_ids}
        append_lines(self._failures.path, list(fresh.values()))

    def mend(self, name: str) -> None:
        """Deal with a torn tail, which may turn out to be a whole line."""
        if is_torn(self.logs.path(name)):
            append_lines(self.logs.path(name), ())


@contextmanager
def open_writer(logs: Logs) -> Iterator[LogWriter]:
    """Take the writer's lock, or raise `LockedError` with its owner."""
    with hold(logs, "writer"):
        writer = LogWriter(logs)
        for name in ("responses", "coders", "failures"):
            writer.mend(name)
        yield writer


def _duplicate(log: LogName, record: ResponseRecord) -> Failure:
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
