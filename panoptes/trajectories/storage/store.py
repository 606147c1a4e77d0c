"""Reading and writing archives, on disk or on S3, with Inspect's own reader and writer."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from shutil import copymode
from tempfile import TemporaryDirectory
from typing import TypeVar
from zipfile import BadZipFile, ZipFile

from inspect_ai.log import EvalLog, read_eval_log, write_eval_log
from pydantic import ValidationError

from panoptes.core.errors import EXIT_INCOMPLETE, InputError, PanoptesError
from panoptes.study.logs.durable import NotWritableError, replacing
from panoptes.trajectories.results import OnProgress, quietly, tracked
from panoptes.trajectories.storage import s3
from panoptes.trajectories.storage.locations import (
    Archive,
    Unreadable,
    file_version,
    format_of,
    is_s3,
    locate,
    shown,
)

T = TypeVar("T")

MAX_UNPACKED_BYTES = 8 << 30  # Inspect holds an archive's samples in memory


class UnreadableError(InputError):
    def __init__(self, location: str, cause: str) -> None:
        super().__init__(cause, where=shown(location))
        self.unreadable = Unreadable(location, cause)


class ConflictError(PanoptesError):
    exit_code = EXIT_INCOMPLETE

    def __init__(self, location: str) -> None:
        super().__init__(
            "this archive changed after it was read, so it was not overwritten",
            where=shown(location),
            fix="Run the command again.",
        )


def read_archive(
    archive: Archive | str | Path, *, header_only: bool = False, resolve_attachments: bool = True
) -> EvalLog:
    """Read one archive, or raise `UnreadableError`.

    The log's `etag` is the version that was read, on disk too: give it to `write_archive`.
    """
    location = archive.location if isinstance(archive, Archive) else locate(archive)
    with reading(location):
        kind = format_of(location)
        if header_only and is_s3(location) and kind == "eval":
            # Through our own client: Inspect's asks for checksums that many stores reject.
            return read_eval_log(
                BufferedReader(s3.ObjectFile(location), 1 << 16), True, format=kind
            )
        with local_copy(location) as (path, version):
            log = read_eval_log(path, header_only, resolve_attachments and "core", format=kind)
    log.location, log.etag = location, version
    return log


def read_each(
    archives: Sequence[Archive],
    read: Callable[[Archive], T],
    unreadable: list[Unreadable],
    on_progress: OnProgress = quietly,
) -> Iterator[T]:
    """`read` of each archive in turn. One on which it fails goes into `unreadable`."""
    for archive in tracked(archives, on_progress):
        try:
            with reading(archive.location):
                found = read(archive)
        except UnreadableError as error:
            unreadable.append(error.unreadable)
        else:
            yield found


def write_archive(log: EvalLog, to: str | Path, *, if_version: str | None = None) -> None:
    """Write an archive whole or not at all; see `replacing_archive`."""
    with replacing_archive(to, if_version=if_version) as scratch:
        write_eval_log(log, scratch, format=format_of(to))


@contextmanager
def replacing_archive(to: str | Path, *, if_version: str | None = None) -> Iterator[Path]:
    """Yield a scratch file that becomes the archive at `to` only if the block succeeds.

    With `if_version`, raise `ConflictError` where what is there has changed since that version.
    `s3.ABSENT` is the version of an archive that does not exist yet.
    """
    location = locate(to)
    try:
        if is_s3(location):
            with _scratch_file(location) as scratch:
                yield scratch
                s3.upload(scratch, location, if_version)
            return
        path = Path(location)
        with ExitStack() as until_renamed, replacing(path) as scratch:
            yield scratch
            until_renamed.enter_context(_only_writer(path.parent))
            if path.exists():
                copymode(path, scratch)
            if if_version and if_version != (file_version(path) if path.exists() else s3.ABSENT):
                raise ConflictError(location)
    except s3.StaleError:
        raise ConflictError(location) from None
    except OSError as error:
        raise NotWritableError(Path(shown(location)), error) from None


@contextmanager
def _only_writer(folder: Path) -> Iterator[None]:
    """Keep another Panoptes from renaming between our check and our rename, where locks work.

    The folder itself is locked, so that no lock file is left among the archives.
    """
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def reading(location: str) -> Iterator[None]:
    """Turn any error in the block into an `UnreadableError`: anyone may have written the file."""
    try:
        yield
    except UnreadableError as error:  # it may name a scratch copy
        raise UnreadableError(location, error.unreadable.cause) from error.__cause__
    except Exception as error:
        cause = _cause(error).removeprefix(f"{location}: ")
        raise UnreadableError(location, cause) from error


@contextmanager
def local_copy(location: str) -> Iterator[tuple[Path, str]]:
    """A file with the archive's bytes, and their version."""
    if is_s3(location):
        with _scratch_file(location) as scratch:
            version = s3.download(location, scratch)
            yield _within_limit(scratch), version
    else:
        version = file_version(Path(location))
        yield _within_limit(Path(location)), version


def _within_limit(path: Path) -> Path:
    unpacked = path.stat().st_size
    if format_of(path) == "eval":
        with ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > MAX_UNPACKED_BYTES:
        raise InputError(
            f"it unpacks to {unpacked / (1 << 30):.1f} GiB, and the limit is "
            f"{MAX_UNPACKED_BYTES >> 30} GiB",
            fix="Split the run into several archives.",
        )
    return path


@contextmanager
def _scratch_file(location: str) -> Iterator[Path]:
    with TemporaryDirectory(prefix="panoptes-") as folder:
        yield Path(folder, f"archive.{format_of(location)}")


def _cause(error: Exception) -> str:
    if isinstance(error, PanoptesError):
        return str(error)
    if isinstance(error, BadZipFile):
        return "this is not a whole .eval archive. Copy it again from where it was written."
    if isinstance(error, OSError):
        return f"cannot read ({error.strerror or error})"
    if isinstance(error, ValidationError):  # its full text would quote the transcript
        first = error.errors()[0]
        said = f"{error.title}.{'.'.join(map(str, first['loc']))}: {first['msg']}"
    else:
        said = f"{type(error).__name__}: {str(error)[:200]}"
    return f"it is damaged, or from a newer Inspect ({said})"
