"""Getting results into the log.

An outbox keeps each result until the writer confirms it, and spools it to disk if that takes long.
"""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from pathlib import Path
from secrets import token_hex
from threading import Event, Lock, Thread

import msgspec
from msgspec import Struct
from platformdirs import user_state_path

from panoptes.core.calls import LogName
from panoptes.core.identity import fingerprint
from panoptes.core.records import LOG_VERSION, ResponseRecord
from panoptes.dispatch.tasks import Result, ResultBatch
from panoptes.study.logs.durable import NotWritableError, write_whole
from panoptes.study.logs.locks import owner
from panoptes.study.logs.reader import Logs
from panoptes.study.logs.writer import LogWriter

log = logging.getLogger("panoptes")


class Spool:
    """Any process may deliver any file here: the writer logs an answer once."""

    def __init__(self) -> None:
        self.folder = Path(
            os.environ.get("PANOPTES_SPOOL") or user_state_path("panoptes") / "spool"
        )

    def keep(self, batch: ResultBatch) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_whole(self._path(batch), msgspec.json.encode(batch))

    def drop(self, batch: ResultBatch) -> None:
        with suppress(OSError):
            self._path(batch).unlink()

    def studies(self) -> set[str]:
        return {path.name.partition(".")[0] for path in self.folder.glob("[!.]*.json")}

    def batches(self, study: str, *, but: Container[str] = ()) -> Iterator[ResultBatch]:
        for path in sorted(self.folder.glob(f"{study}.*.json")):
            if path.stem.partition(".")[2] in but:
                continue
            try:
                fields = msgspec.json.decode(path.read_bytes(), type=dict)
                if fields.get("v") == LOG_VERSION:  # a newer Panoptes will deliver its own
                    yield msgspec.convert(fields, ResultBatch)
            except FileNotFoundError:
                continue  # another process has just delivered it
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                log.warning("%s is damaged (%s), and has been set aside", path, error)
                path.replace(path.with_suffix(".damaged"))

    def _path(self, batch: ResultBatch) -> Path:
        return self.folder / f"{batch.study}.{batch.id}.json"


LINGER_S = 0.04  # a batch costs as much as a call, so it waits for company
SPOOL_AFTER_S = 3.0
_FIRST_RESEND_S = 1.0
_LAST_RESEND_S = 5.0
_BATCH_SIZE, _BATCH_CHARS = 500, 1_000_000

OnLogged = Callable[[], None]


class _Pending(Struct):
    batch: ResultBatch
    listeners: list[OnLogged]
    packed_at: float
    send_at: float = 0.0
    patience_s: float = _FIRST_RESEND_S
    spooled: bool = False


class Outbox:
    """`post` sends a batch if it can, and says whether it did. The reply comes to `confirm`."""

    def __init__(self, post: Callable[[ResultBatch], bool]) -> None:
        self._post = post
        self._spool = Spool()
        self._lock = Lock()
        self._loose: defaultdict[str, list[tuple[Result, OnLogged]]] = defaultdict(list)
        self._pending: dict[str, _Pending] = {}
        self._wake = Event()
        self._closed = False
        self._warned = False
        self._thread = Thread(target=self._run, name="outbox", daemon=True)
        self._thread.start()

    def send(self, study: str, result: Result, on_logged: OnLogged) -> None:
        with self._lock:
            self._loose[study].append((result, on_logged))
        self._wake.set()
        if self._closed:
            self._spool_all()

    def confirm(self, batch_id: str) -> None:
        with self._lock:
            pending = self._pending.pop(batch_id, None)
            if pending and pending.spooled:
                self._spool.drop(pending.batch)
        for on_logged in pending.listeners if pending else ():
            on_logged()

    def adopt_spool(self, wanted: Callable[[str], bool]) -> None:
        """Take over what other processes left here for the studies that are `wanted`."""
        for study in filter(wanted, self._spool.studies()):
            for batch in self._spool.batches(study, but=self._pending):
                with self._lock:
                    self._pending[batch.id] = _Pending(batch, [], time.monotonic(), spooled=True)
                self._wake.set()

    def close(self, patience_s: float = SPOOL_AFTER_S) -> None:
        """Return once every result is in a log or in the spool, however long that takes."""
        deadline = time.monotonic() + patience_s
        while (self._loose or self._pending) and time.monotonic() < deadline:
            time.sleep(0.01)
        while not self._spool_all():
            time.sleep(0.2)
        self._stop()
        if count := sum(len(pending.batch.entries) for pending in self._pending.values()):
            log.warning(
                "%d answers are safe in %s, and reach the log once its writer is back",
                count,
                self._spool.folder,
            )

    def abandon(self) -> None:
        """Stop now, and spool what can be. So does every result that is sent afterwards."""
        self._stop()
        self._spool_all()

    def _stop(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()

    def _spool_all(self) -> bool:
        self._pack()
        return all(map(self._keep, list(self._pending.values())))

    def _run(self) -> None:
        while not self._closed:
            self._wake.wait(0.25)
            time.sleep(LINGER_S)
            if self._pending:  # the writer is behind, and larger batches cost it less
                time.sleep(2 * LINGER_S)
            self._wake.clear()
            self._pack()
            for pending in list(self._pending.values()):
                self._attend(pending, time.monotonic())

    def _pack(self) -> None:
        with self._lock:
            for study, loose in self._loose.items():
                for some in _in_batches(loose):
                    results, listeners = zip(*some, strict=True)
                    batch = ResultBatch(token_hex(8), study, list(results))
                    self._pending[batch.id] = _Pending(batch, list(listeners), time.monotonic())
            self._loose.clear()

    def _attend(self, pending: _Pending, now: float) -> None:
        if now - pending.packed_at > SPOOL_AFTER_S:
            self._keep(pending)
        if now >= pending.send_at and not self._closed and self._post(pending.batch):
            pending.send_at = now + pending.patience_s
            pending.patience_s = min(2 * pending.patience_s, _LAST_RESEND_S)

    def _keep(self, pending: _Pending) -> bool:
        with self._lock:
            if not pending.spooled and pending.batch.id in self._pending:
                try:
                    self._spool.keep(pending.batch)
                except OSError as error:
                    self._warn(error)
                    return False
                pending.spooled = True
        return True

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "%s: cannot write (%s). Paid answers are held in memory: free some space, "
                "and do not stop this process until then",
                self._spool.folder,
                error.strerror,
            )


def _in_batches(loose: list[tuple[Result, OnLogged]]) -> Iterator[list[tuple[Result, OnLogged]]]:
    start = chars = 0
    for end, (result, _) in enumerate(loose, 1):
        if record := result.record:
            chars += len(record.prompt) + len(record.system or "") + len(record.response)
        if end == len(loose) or end - start >= _BATCH_SIZE or chars >= _BATCH_CHARS:
            yield loose[start:end]
            start, chars = end, 0


def study_key(logs: Logs) -> str:
    """The key that the study's writer uses, or would use."""
    posted = logs.folder / ".writer.key"
    if owner(logs, "writer") and posted.exists():
        return posted.read_text(encoding="utf-8")  # in a container, it sees another inode
    return own_key(logs)


def post_key(logs: Logs, key: str) -> None:
    with suppress(OSError):
        write_whole(logs.folder / ".writer.key", key.encode())


def own_key(logs: Logs) -> str:
    """A name that survives renaming the folder, and that a copy of it does not share."""
    path = logs.folder / ".id"
    try:
        if not path.exists():
            write_whole(path, token_hex(16).encode())
    except OSError as error:
        raise NotWritableError(path, error) from None
    return fingerprint(path.read_text(encoding="utf-8"), logs.folder.stat().st_ino)[:12]


def deliver(writer: LogWriter, batch: ResultBatch) -> set[str]:
    """Log a batch. Returns the ids of the answers that came second, and are logged as such."""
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
    writer: LogWriter, study: str, deliver: Callable[[LogWriter, ResultBatch], object] = deliver
) -> None:
    """Log what executors on this machine had to leave behind."""
    spool = Spool()
    for batch in spool.batches(study):
        deliver(writer, batch)
        spool.drop(batch)
