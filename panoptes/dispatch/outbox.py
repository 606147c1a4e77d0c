"""Getting each result into the log of the run that bought it.

An outbox keeps a result until a writer confirms it, and spools it to disk if that takes long.
Logs take a result only if they hold the record of its run. That record goes wherever the logs
go, so results follow a study that is moved, and never reach one that has taken its place.
"""

import logging
import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from threading import Event, Lock, Thread

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from platformdirs import user_state_path

from panoptes.core.calls import LogName
from panoptes.core.records import LOG_VERSION, ResponseRecord, fingerprint
from panoptes.dispatch.tasks import CallResult, Destination, ResultBatch
from panoptes.study.files import write_whole
from panoptes.study.log_writer import LogWriter, open_writer
from panoptes.study.logs import Logs, has_orphans, owner, run_ids

log = logging.getLogger("panoptes")

_SPOOL_FILES = "[0-9a-f]" * 12 + ".*.json"  # a study's key, and a batch's id
_KEPT_S = 30 * 24 * 3600
LINGER_S = 0.04  # a batch costs as much as a call, so it waits for company
SPOOL_AFTER_S = 3.0
_FIRST_RESEND_S = 1.0
_LAST_RESEND_S = 5.0
_BATCH_SIZE, _BATCH_CHARS = 500, 1_000_000

OnLogged = Callable[[], None]


def study_key(logs: Logs) -> str:
    """Return the name that this folder goes by on a fleet, and that no copy of it shares."""
    place = logs.folder.stat()
    return fingerprint(socket.gethostname(), str(place.st_dev), str(place.st_ino))[:12]


class Spool:
    """The results that wait on this machine's disk. Any process may deliver any of them.

    A study that was moved cannot be told from a copy, whose original still needs its answers. So
    a file that went to any folder but the one in which it was bought stays for a month in `kept/`,
    and its name lists the folders that have it.
    """

    def __init__(self) -> None:
        self.folder = Path(
            os.environ.get("PANOPTES_SPOOL") or user_state_path("panoptes") / "spool"
        )
        self._destinations: dict[Path, Destination | None] = {}  # so that a file is read once

    def add(self, batch: ResultBatch) -> Path:
        """Write a batch of results to the spool, and return its file."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self.folder / f"{batch.study}.{batch.id}.json"
        write_whole(path, msgspec.json.encode(batch))
        return path

    def files(self) -> dict[Path, Destination]:
        """Return the `Destination` of each spool file that this version can read, by path."""
        for path in self.folder.glob(f"kept/{_SPOOL_FILES}"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _KEPT_S:
                    path.unlink()
        known = self._destinations
        paths = sorted([*self.folder.glob(_SPOOL_FILES), *self.folder.glob(f"kept/{_SPOOL_FILES}")])
        self._destinations = {p: known[p] if p in known else self._destination(p) for p in paths}
        return {path: to for path, to in self._destinations.items() if to}

    def read(self, path: Path) -> ResultBatch | None:
        """Return a file's batch, unless it has gone, is damaged or is a newer version's."""
        try:
            fields = msgspec.json.decode(path.read_bytes(), type=dict)
            if isinstance(version := fields.get("v"), int) and version > LOG_VERSION:
                return None
            return msgspec.convert(fields, ResultBatch)
        except (FileNotFoundError, PermissionError):
            pass  # another process has just delivered it, or it is another user's
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            log.warning("%s is damaged (%s), and has been set aside", path, error)
            path.replace(path.with_suffix(".damaged"))
        return None

    def mark_delivered(self, path: Path, study: str) -> None:
        """Delete a spool file that `study` has logged, or keep it if another folder bought it."""
        try:
            if path.name.startswith(f"{study}."):
                path.unlink()
            else:
                (self.folder / "kept").mkdir(exist_ok=True)
                os.utime(path)
                path.replace(self.folder / "kept" / f"{path.stem}.{study}.json")
        except OSError:  # it stays where it is, and this process will not offer it there again
            if to := self._destinations.get(path):
                self._destinations[path] = replace(to, logged_by=(*to.logged_by, study))

    def _destination(self, path: Path) -> Destination | None:
        """Return which logs may take a spool file's results, or `None` if it is unreadable."""
        if not (batch := self.read(path)):
            return None
        return Destination(batch.study, batch.runs, tuple(path.stem.split(".")[2:]))


class _Pending(Struct):
    """A batch that no writer has confirmed yet, and when to send it next."""

    batch: ResultBatch
    destination: Destination
    listeners: list[OnLogged]
    packed_at: float
    spooled: Path | None = None
    sent_to: str | None = None  # the key of the study whose writer it last went to
    send_at: float = 0.0
    patience_s: float = _FIRST_RESEND_S


class Outbox:
    """Holds results until they are logged.

    Args:
        post: Sends a batch to the writer of the study with a given key, and returns whether it
            did. It is told whether the batch has gone there before. The reply comes to `confirm`.
        route: Returns the key of a study whose writer can take a batch now, if there is one.
    """

    def __init__(
        self,
        post: Callable[[ResultBatch, str, bool], bool],
        route: Callable[[Destination], str | None] = lambda to: to.study,
    ) -> None:
        self.warning: str | None = None  # set while answers can be put on no disk
        self._post, self._route = post, route
        self._spool = Spool()
        self._lock = Lock()
        self._unpacked: defaultdict[Destination, list[tuple[CallResult, OnLogged]]] = defaultdict(
            list
        )
        self._pending: dict[str, _Pending] = {}
        self._wake = Event()
        self._closed = False
        self._thread = Thread(target=self._keep_sending, name="outbox", daemon=True)
        self._thread.start()

    def send(self, study: str, result: CallResult, on_logged: OnLogged) -> None:
        """Queue a result for a study's log, and call `on_logged` once it is there."""
        with self._lock:
            self._unpacked[Destination(study, frozenset([result.run_id]))].append(
                (result, on_logged)
            )
        self._wake.set()
        if self._closed:
            self._spool_all()

    def confirm(self, batch_id: str) -> None:
        """Note that a writer has logged a batch, and tell those who wait for its results."""
        if not (pending := self._pending.get(batch_id)):
            return
        if pending.sent_to != pending.batch.study:
            self._spool_batch(pending)
        with self._lock:
            if not self._pending.pop(batch_id, None):
                return
            if pending.spooled and pending.sent_to:
                self._spool.mark_delivered(pending.spooled, pending.sent_to)
            if all(each.spooled for each in self._pending.values()):
                self.warning = None
        for on_logged in pending.listeners:
            on_logged()

    def adopt_spool(self) -> set[Destination]:
        """Begin sending the spool files whose study has a writer running.

        Returns the destinations of all spool files, sent or not.
        """
        with self._lock:
            files = self._spool.files()
        routed = {to for to in set(files.values()) if self._route(to)}
        for path, to in files.items():
            if to in routed and path.name.split(".")[1] not in self._pending:
                self._adopt(path, to)
        return set(files.values())

    def _adopt(self, path: Path, to: Destination) -> None:
        """Read a spool file, and add its batch to those that are being sent."""
        with self._lock:
            if batch := self._spool.read(path):
                self._pending[batch.id] = _Pending(batch, to, [], time.monotonic(), path)
                self._wake.set()

    def close(self, patience_s: float = SPOOL_AFTER_S) -> None:
        """Return once every result is in a log or in the spool, however long that takes."""
        deadline = time.monotonic() + patience_s
        while (self._unpacked or self._pending) and time.monotonic() < deadline:
            time.sleep(0.01)
        while not self._spool_all():
            time.sleep(0.2)
        self._stop()
        if count := sum(len(pending.batch.entries) for pending in self._pending.values()):
            log.warning(
                "%d answers are safe in %s. The next run or worker on this machine delivers them, "
                "wherever the study then lies",
                count,
                self._spool.folder,
            )

    def abandon(self) -> None:
        """Stop sending, and try to write unconfirmed results, and any later ones, to the spool."""
        self._stop()
        self._spool_all()

    def _stop(self) -> None:
        """End the sending thread, and wait for it."""
        self._closed = True
        self._wake.set()
        self._thread.join()

    def _spool_all(self) -> bool:
        """Write every unconfirmed result to the spool, and return whether all got there."""
        self._pack()
        return all(map(self._spool_batch, list(self._pending.values())))

    def _keep_sending(self) -> None:
        """Pack results into batches, and send or resend those, until the outbox is closed."""
        while not self._closed:
            self._wake.wait(0.25)
            time.sleep(LINGER_S)
            if self._pending:  # the writer is behind, and larger batches cost it less
                time.sleep(2 * LINGER_S)
            self._wake.clear()
            self._pack()
            for pending in list(self._pending.values()):
                self._send_if_due(pending, time.monotonic())

    def _pack(self) -> None:
        """Group the results that are in no batch yet into batches, by destination."""
        with self._lock:
            for to, unpacked in self._unpacked.items():
                for some in _batch_slices([result for result, _ in unpacked]):
                    results, listeners = zip(*unpacked[some], strict=True)
                    batch = ResultBatch(token_hex(8), to.study, list(results))
                    self._pending[batch.id] = _Pending(batch, to, list(listeners), time.monotonic())
            self._unpacked.clear()

    def _send_if_due(self, pending: _Pending, now: float) -> None:
        """Send or resend a batch if it is time, and spool it if it has waited long."""
        if now - pending.packed_at > SPOOL_AFTER_S:
            self._spool_batch(pending)
        if now < pending.send_at or self._closed or pending.batch.id not in self._pending:
            return
        if study := self._route(pending.destination):
            is_resend = bool(pending.send_at) and study == pending.sent_to
            pending.sent_to = study
            if self._post(pending.batch, study, is_resend):
                pending.send_at = time.monotonic() + pending.patience_s
                pending.patience_s = min(2 * pending.patience_s, _LAST_RESEND_S)

    def _spool_batch(self, pending: _Pending) -> bool:
        """Write an unconfirmed batch to the spool, once, and return whether it is safe."""
        with self._lock:
            if not pending.spooled and pending.batch.id in self._pending:
                try:
                    pending.spooled = self._spool.add(pending.batch)
                except OSError as error:
                    self._warn_of_full_spool(error)
                    return False
        return True

    def _warn_of_full_spool(self, error: OSError) -> None:
        """Warn, once, that paid answers cannot be written to disk and are held in memory."""
        if not self.warning:
            self.warning = (
                f"{self._spool.folder}: cannot write ({error.strerror}). Paid answers are held in "
                "memory: free some space, and do not stop this process until then"
            )
            log.warning("%s", self.warning)


def _batch_slices(results: Sequence[CallResult]) -> Iterator[slice]:
    """Yield the slices that divide `results` into batches of a size that travels well."""
    start = chars = 0
    for end, result in enumerate(results, 1):
        if record := result.record:
            chars += len(record.prompt) + len(record.system or "") + len(record.response)
        if end == len(results) or end - start >= _BATCH_SIZE or chars >= _BATCH_CHARS:
            yield slice(start, end)
            start, chars = end, 0


def deliver(writer: LogWriter, batch: ResultBatch) -> set[str]:
    """Append a batch to the logs, and return the ids of the answers that were duplicates."""
    records: defaultdict[LogName, list[ResponseRecord]] = defaultdict(list)
    for result in batch.entries:
        if result.record:
            records[result.log].append(result.record)
    duplicates: set[str] = set()
    for name, answers in records.items():
        duplicates |= writer.append(name, answers)
    writer.append_failures([result.failure for result in batch.entries if result.failure])
    return duplicates


def deliver_spool(
    writer: LogWriter,
    study: str,
    spool: Spool | None = None,
    deliver: Callable[[LogWriter, ResultBatch], object] = deliver,
) -> None:
    """Log what was spooled on this machine for the writer's folder, whose key is `study`."""
    spool, runs = spool or Spool(), run_ids(writer.logs)
    for path, to in spool.files().items():
        if to.includes(study, runs) and (batch := spool.read(path)):
            deliver(writer, batch)
            spool.mark_delivered(path, study)


def spool_deleted(writer: LogWriter, study: str) -> None:
    """Spool what a writer added to a folder that has since been deleted.

    A move to another disk copies and then deletes, so the copy lacks what was logged in between.
    """
    by_run: defaultdict[str, list[CallResult]] = defaultdict(list)
    for name, record in writer.deleted_answers():
        by_run[record.run_id].append(CallResult(name, record))
    with suppress(OSError):  # their cost stays reserved
        for results in by_run.values():
            for some in _batch_slices(results):
                Spool().add(ResultBatch(token_hex(8), study, results[some]))


@contextmanager
def calls_in_flight(logs: Logs, run_id: str) -> Iterator[list[int]]:
    """Hold a file lock that shows this run may have calls in flight.

    Yields a list of the lock's descriptor, for child processes to inherit, which is empty if it
    cannot be locked. A move to another disk leaves the study's own locks behind. So this one lies
    in the spool, is named after the run, and has the path at which the run knew its study.
    """
    folder = Spool().folder
    try:
        with ExitStack() as stack:
            descriptors = []
            with suppress(ImportError, OSError):  # Windows moves no folder that is in use
                import fcntl

                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                file = stack.enter_context((folder / f"{run_id}.lock").open("xb", buffering=0))
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(os.fsencode(logs.root.resolve()))
                descriptors.append(file.fileno())
            yield descriptors
    finally:
        _runs_with_calls_out()  # which deletes the file, unless a child still holds it


def _runs_with_calls_out() -> dict[str, Path]:
    """Return the study's path for each run whose lock in the spool is held. Delete other locks."""
    held = {}
    for path in Spool().folder.glob("*-*.lock"):
        with suppress(ImportError, OSError), path.open("rb") as file:
            import fcntl

            if root := os.fsdecode(file.read()):  # an empty one is only now being taken
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    held[path.stem] = Path(root)
                else:
                    path.unlink()
    return held


def _has_earlier_calls_out(logs: Logs) -> bool:
    """Return whether a process on this machine may still bring answers of an earlier run.

    A run that goes on in the original of a copy does not count, as its answers go there.
    """
    ours = run_ids(logs)
    return has_orphans(logs) or any(
        root == logs.root.resolve() or run_id not in run_ids(Logs(root))
        for run_id, root in _runs_with_calls_out().items()
        if run_id in ours
    )


def recover_earlier_answers(logs: Logs) -> None:
    """Wait for the calls that earlier runs left in flight, and log the answers that are spooled."""
    if _has_earlier_calls_out(logs):
        log.info("waiting for the workers of the last run to log their calls in flight")
    while _has_earlier_calls_out(logs):
        time.sleep(0.1)
    if not owner(logs, "writer"):
        with open_writer(logs) as writer:
            deliver_spool(writer, study_key(logs))
