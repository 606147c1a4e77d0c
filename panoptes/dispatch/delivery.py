"""The writer's side of a delivery, and the key by which a study's answers find their log."""

from collections import defaultdict
from contextlib import suppress
from secrets import token_hex

from panoptes.core.calls import LogName
from panoptes.core.identity import fingerprint
from panoptes.core.records import ResponseRecord
from panoptes.dispatch.spool import Spool
from panoptes.dispatch.tickets import Confirmation, Parcel
from panoptes.study.logs.durable import NotWritableError, write_whole
from panoptes.study.logs.locks import owner
from panoptes.study.logs.reader import Logs
from panoptes.study.logs.writer import LogWriter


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


def deliver(writer: LogWriter, parcel: Parcel) -> Confirmation:
    records: defaultdict[LogName, list[ResponseRecord]] = defaultdict(list)
    for entry in parcel.entries:
        if entry.record:
            records[entry.log].append(entry.record)
    duplicates: set[str] = set()
    for log, batch in records.items():
        duplicates |= writer.append(log, batch)
    writer.append_failures([entry.failure for entry in parcel.entries if entry.failure])
    return Confirmation(parcel.id, duplicates)


def deliver_spool(writer: LogWriter, study: str) -> None:
    """Log what callers on this machine had to leave behind."""
    spool = Spool()
    for parcel in spool.parcels(study):
        deliver(writer, parcel)
        spool.drop(parcel)
