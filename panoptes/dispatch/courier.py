"""Carries entries to the writer in parcels, and keeps each until the writer confirms it."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from secrets import token_hex
from threading import Event, Lock, Thread

from msgspec import Struct

from panoptes.dispatch.spool import Spool
from panoptes.dispatch.tickets import Confirmation, Entry, Parcel

LINGER_S = 0.04  # a parcel costs as much as a call, so it waits for company
SPOOL_AFTER_S = 3.0
_FIRST_RESEND_S = 1.0
_LAST_RESEND_S = 5.0
_PARCEL_SIZE = 500

# Told whether the entry was the first answer to its turn.
OnLogged = Callable[[bool], None]

log = logging.getLogger("panoptes")


class _Pending(Struct):
    parcel: Parcel
    listeners: list[OnLogged]
    packed_at: float
    send_at: float = 0.0
    patience_s: float = _FIRST_RESEND_S
    spooled: bool = False


class Courier:
    """`post` sends a parcel if it can, and says whether it did. The reply comes to `confirm`."""

    def __init__(self, post: Callable[[Parcel], bool]) -> None:
        self._post = post
        self._spool = Spool()
        self._lock = Lock()
        self._loose: defaultdict[str, list[tuple[Entry, OnLogged]]] = defaultdict(list)
        self._pending: dict[str, _Pending] = {}
        self._wake = Event()
        self._closed = False
        self._warned = False
        self._thread = Thread(target=self._run, name="courier", daemon=True)
        self._thread.start()

    def send(self, study: str, entry: Entry, on_logged: OnLogged) -> None:
        with self._lock:
            self._loose[study].append((entry, on_logged))
        self._wake.set()
        if self._closed:
            self._spool_all()

    def confirm(self, confirmation: Confirmation) -> None:
        with self._lock:
            pending = self._pending.pop(confirmation.parcel_id, None)
            if pending and pending.spooled:
                self._spool.drop(pending.parcel)
        if pending:
            for entry, on_logged in zip(pending.parcel.entries, pending.listeners, strict=False):
                on_logged(
                    not entry.record or entry.record.response_id not in confirmation.duplicates
                )

    def adopt_spool(self, wanted: Callable[[str], bool]) -> None:
        """Take over what other processes left here for the studies that are `wanted`."""
        for study in filter(wanted, self._spool.studies()):
            for parcel in self._spool.parcels(study, but=self._pending):
                with self._lock:
                    self._pending[parcel.id] = _Pending(parcel, [], time.monotonic(), spooled=True)
                self._wake.set()

    def close(self, patience_s: float = SPOOL_AFTER_S) -> None:
        """Return once every entry is in a log or in the spool, however long that takes."""
        deadline = time.monotonic() + patience_s
        while (self._loose or self._pending) and time.monotonic() < deadline:
            time.sleep(0.01)
        while not self._spool_all():
            time.sleep(0.2)
        self._stop()
        if count := sum(len(pending.parcel.entries) for pending in self._pending.values()):
            log.warning(
                "%d answers are safe in %s, and reach the log once its writer is back",
                count,
                self._spool.folder,
            )

    def abandon(self) -> None:
        """Stop now, and spool what can be. So does every entry that is sent afterwards."""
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
            if self._pending:  # the writer is behind, and larger parcels cost it less
                time.sleep(2 * LINGER_S)
            self._wake.clear()
            self._pack()
            for pending in list(self._pending.values()):
                self._attend(pending, time.monotonic())

    def _pack(self) -> None:
        with self._lock:
            for study, loose in self._loose.items():
                for start in range(0, len(loose), _PARCEL_SIZE):
                    entries, listeners = zip(*loose[start : start + _PARCEL_SIZE], strict=True)
                    parcel = Parcel(token_hex(8), study, list(entries))
                    self._pending[parcel.id] = _Pending(parcel, list(listeners), time.monotonic())
            self._loose.clear()

    def _attend(self, pending: _Pending, now: float) -> None:
        if now - pending.packed_at > SPOOL_AFTER_S:
            self._keep(pending)
        if now >= pending.send_at and not self._closed and self._post(pending.parcel):
            pending.send_at = now + pending.patience_s
            pending.patience_s = min(2 * pending.patience_s, _LAST_RESEND_S)

    def _keep(self, pending: _Pending) -> bool:
        with self._lock:
            if not pending.spooled and pending.parcel.id in self._pending:
                try:
                    self._spool.keep(pending.parcel)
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
