"""Finding, reading and writing archives, on disk or on S3.

Inspect is slow to import, so it is imported only once an archive is read or written.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from io import BufferedReader
from pathlib import Path
from shutil import copymode
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from urllib.parse import urlparse
from urllib.request import url2pathname
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from msgspec import Struct

from panoptes.core.errors import EXIT_INCOMPLETE, InputError, PanoptesError
from panoptes.study.files import NotWritableError, replacing
from panoptes.trajectories import s3

if TYPE_CHECKING:
    from inspect_ai.log import EvalLog, EvalSample

T = TypeVar("T")

SUFFIX = ".eval"
MAX_UNPACKED_BYTES = 8 << 30  # Inspect holds an archive's samples in memory

_JSON_NAME = re.compile(r"(^|/)\d{4}-\d\d-\d\dT\d\d[:-]\d\d[:-]\d\d[^/]*_[^/]*_\w{22}\.json$")
_JSON_START = re.compile(rb'\s*\{\s*("version":\s*\d+,\s*"status":\s*"\w+",\s*)?"eval":\s*\{')
_START_BYTES = 200
_MAX_DEFLATED = 64 << 10  # a longer sample repeats its texts and images beyond deflate's reach
_SHORT_ROW = 5000  # bytes; Inspect allows a summary's input alone more than this
_ZSTANDARD = 93  # the zip format's number for it

Paths = str | Path | Iterable[str | Path]
OnProgress = Callable[[int, int], None]  # done, and out of how many


class Archive(Struct, frozen=True):
    """An archive as it was listed. `version` changes whenever its bytes do."""

    location: str  # an absolute path, or an `s3://` URL
    version: str
    name: str  # its path below the folder that was listed, with `/` between the parts


class Unreadable(Struct, frozen=True):
    """An archive that was left out, and why."""

    location: str
    cause: str

    def __str__(self) -> str:
        return f"{displayed_path(self.location)}: {self.cause}"


def is_s3(location: str) -> bool:
    """Return whether a location is an `s3://` URL."""
    return location.startswith(s3.SCHEME)


def locate(path: str | Path) -> str:
    """Return a file, folder or `s3://` URL in its one absolute spelling."""
    text = str(path)
    if text.lower().startswith("s3:/"):  # a `Path` has dropped one of the slashes
        return s3.SCHEME + text[3:].strip("/")
    if text.startswith("file://"):
        text = url2pathname(urlparse(text).path)
    elif "://" in text:
        raise InputError("only files, folders and s3:// addresses hold archives", where=text)
    return str(Path(text).expanduser().resolve())


def several(given: Paths) -> list[str]:
    """Return a list, from an argument that may be one path or name, or many."""
    return [str(given)] if isinstance(given, str | Path) else list(map(str, given))


def locate_all(paths: Paths) -> list[str]:
    """Return each of `paths` in its one absolute spelling, without repeats."""
    return list(dict.fromkeys(map(locate, several(paths))))


def join(folder: str | Path, name: str) -> str:
    """Return the location of `name` within a folder, on disk or on S3."""
    root = locate(folder)
    return f"{root}/{name}" if is_s3(root) else str(Path(root, name))


def displayed_path(location: str) -> str:
    """Return a location for a message, without the current folder in front."""
    return location.removeprefix(f"{Path.cwd()}{os.sep}")


def output_folder(path: str | Path) -> Path:
    """Return `path` as a folder on this machine, which need not exist yet. Ask before slow work."""
    if is_s3(locate(path)):
        fix = "Name a local folder, and upload it afterwards."
        raise InputError("this cannot be on S3", where=path, fix=fix)
    folder = Path(path).expanduser()
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise InputError("this is a file", where=nearest, fix="Name a folder.")
    return folder


def list_archives(paths: Paths, *, missing_ok: bool = False) -> list[Archive]:
    """Return every archive at or below `paths`, once each, sorted by location."""
    found: dict[str, Archive] = {}
    for root in locate_all(paths):
        here = list(_in_bucket(root) if is_s3(root) else _on_disk(Path(root)))
        if not here and not missing_ok:
            raise _nothing_at(root)
        for archive in here:
            found.setdefault(archive.location, archive)
    return [found[location] for location in sorted(found)]


def holds_archives(given: str | Path) -> bool:
    """Return whether a path is an archive, a folder or on S3, and not another kind of file."""
    path = Path(given)
    return is_s3(str(given)) or path.is_dir() or _is_archive(path.name, partial(_start_of, path))


def file_version(path: Path) -> str:
    """Return a mark that changes whenever a file does, from its size and times."""
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _on_disk(root: Path) -> Iterator[Archive]:
    """Yield the archive at a local path, or each one below it."""
    if root.is_file() and _is_archive(root.name, partial(_start_of, root)):
        yield Archive(str(root), file_version(root), root.name)
    for path in root.rglob("*"):
        name = path.relative_to(root).as_posix()
        if not is_hidden(name) and path.is_file() and _is_archive(name, partial(_start_of, path)):
            yield Archive(str(path), file_version(path), name)


def _in_bucket(root: str) -> Iterator[Archive]:
    """Yield the archive at an `s3://` URL, or each one below it."""
    for url, etag in s3.objects(root):
        name = url.removeprefix(root).lstrip("/") or url.rpartition("/")[2]
        if not is_hidden(name) and _is_archive(name, partial(s3.read_range, url, 0, _START_BYTES)):
            yield Archive(url, etag, name)


def _is_archive(name: str, start: Callable[[], bytes]) -> bool:
    """Return whether a file is one of Inspect's logs, by its name or, for JSON, its start."""
    if format_of(name) == "json":
        return bool(_JSON_NAME.search(name) or _JSON_START.match(start()))
    return name.lower().endswith(SUFFIX)


def _start_of(path: Path) -> bytes:
    """Return a file's first bytes, or none if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(_START_BYTES)
    return b""


def format_of(location: str | Path) -> Literal["eval", "json"]:
    """Return which of Inspect's two formats a location's suffix names."""
    return "json" if str(location).lower().endswith(".json") else "eval"


def is_hidden(name: str) -> bool:
    """Return whether a path has a part that begins with a dot, as unfinished writes do."""
    return "/." in f"/{name}"


def _nothing_at(root: str) -> InputError:
    """Return the error for a place that has no archives, or does not exist."""
    if is_s3(root) or Path(root).exists():
        fix = "Name the place of Inspect's logs. Those in its .json format are read too."
        return InputError("there are no .eval archives here", where=displayed_path(root), fix=fix)
    return InputError("there is no such file or folder", where=displayed_path(root))


class UnreadableArchiveError(InputError):
    """Raised for an archive that cannot be read, so that a command can leave it out."""

    def __init__(self, location: str, cause: str) -> None:
        super().__init__(cause, where=displayed_path(location))
        self.unreadable = Unreadable(location, cause)


class ConflictError(PanoptesError):
    """Raised when an archive has changed between being read and being written."""

    exit_code = EXIT_INCOMPLETE

    def __init__(self, location: str) -> None:
        super().__init__(
            "this archive changed after it was read, so it was not overwritten",
            where=displayed_path(location),
            fix="Run the command again.",
        )


def quietly(done: int, total: int) -> None:
    """Do nothing. This is the progress callback for callers that show no progress."""


def tracked(items: Sequence[T], on_progress: OnProgress) -> Iterator[T]:
    """Yield each item, and tell `on_progress` how many are done."""
    for done, item in enumerate(items):
        on_progress(done, len(items))
        yield item
    on_progress(len(items), len(items))


def read_archive(
    archive: Archive | str | Path, *, header_only: bool = False, resolve_attachments: bool = True
) -> "EvalLog":
    """Read one archive, or raise `UnreadableArchiveError`.

    The log's `etag` is the version that was read, on disk too: give it to `write_archive`.
    """
    from inspect_ai.log import read_eval_log

    location = archive.location if isinstance(archive, Archive) else locate(archive)
    with reading(location):
        kind = format_of(location)
        if header_only and is_s3(location) and kind == "eval":
            # Through our own client: Inspect's asks for checksums that many stores reject.
            remote = BufferedReader(s3.ObjectFile(location), 1 << 16)
            return read_eval_log(remote, header_only, format=kind)
        with local_copy(location) as (path, version), path.open("rb") as file:
            # Given a path, Inspect goes to another thread and back four times for each sample.
            source = file if kind == "eval" else path
            log = read_eval_log(source, header_only, resolve_attachments and "core", format=kind)
    log.location, log.etag = location, version
    return log


def read_each(
    archives: Sequence[Archive],
    read: Callable[[Archive], T],
    unreadable: list[Unreadable],
    on_progress: OnProgress = quietly,
) -> Iterator[T]:
    """Yield `read` of each archive in turn. One on which it fails goes into `unreadable`."""
    for archive in tracked(archives, on_progress):
        try:
            with reading(archive.location):
                found = read(archive)
        except UnreadableArchiveError as error:
            unreadable.append(error.unreadable)
        else:
            yield found


def stored_samples(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a local archive's samples as plain JSON, in a fifth of the time of Inspect's reader."""
    if format_of(path) == "json":
        yield from json.loads(path.read_bytes()).get("samples") or ()
    else:
        yield from map(json.loads, sample_members(path))


def sample_members(path: Path) -> Iterator[bytes]:
    """Yield the undecoded JSON of each sample in a local `.eval` archive."""
    import inspect_ai.log  # noqa: F401 (it teaches `zipfile` zstd)

    with ZipFile(path) as archive:
        for name in dict.fromkeys(archive.namelist()):  # of two with one name, the last counts
            if name.startswith("samples/") and name.endswith(".json"):
                yield archive.read(name)


def write_archive(log: "EvalLog", to: str | Path, *, if_version: str | None = None) -> None:
    """Write a finished log as an `.eval` archive, whole or not at all; see `replacing_archive`.

    The members are Inspect's own structs under Inspect's names. Its writer is five times slower for
    short samples, since it starts a pool of zstd threads for each and searches it for repeats.
    """
    from inspect_ai.log import EvalSampleSummary, condense_sample
    from pydantic_core import to_json, to_jsonable_python

    plain = partial(to_jsonable_python, exclude_none=True)
    summary_fields = tuple(EvalSampleSummary.model_fields)

    def summary(sample: "EvalSample", fields: dict[str, Any]) -> bytes:
        """Return the JSON of a sample's row in `summaries.json`.

        Inspect shortens a row's texts, slowly, both when it makes the row and when it reads it. So
        a row that is short already is left for the reader to shorten.
        """
        kept = {name: fields[name] for name in summary_fields if name in fields}
        row = to_json(kept | {"completed": True, "message_count": len(sample.messages)})
        is_irregular = sample.error or sample.limit or sample.error_retries is not None
        return to_json(plain(sample.summary())) if is_irregular or len(row) > _SHORT_ROW else row

    with (
        replacing_archive(to, if_version=if_version) as scratch,
        ZipFile(scratch, "w", ZIP_DEFLATED) as archive,
    ):
        start = {"version": log.version, "eval": log.eval, "plan": log.plan}
        archive.writestr("_journal/start.json", to_json(plain(start)))
        rows = []
        for sample in log.samples or ():
            name, fields = f"samples/{sample.id}_epoch_{sample.epoch}.json", plain(sample)
            if len(content := to_json(fields)) <= _MAX_DEFLATED:
                archive.writestr(name, content)
            else:
                archive.writestr(name, to_json(plain(condense_sample(sample))), _ZSTANDARD)
            rows.append(summary(sample, fields))
        archive.writestr("summaries.json", b"[%b]" % b",".join(rows))
        archive.writestr("header.json", to_json(plain(log.model_copy(update={"samples": None}))))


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
        raise NotWritableError(Path(displayed_path(location)), error) from None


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
    """Turn any error in the block into an `UnreadableArchiveError`, as the file is anyone's."""
    try:
        yield
    except UnreadableArchiveError as error:  # it may name a scratch copy
        raise UnreadableArchiveError(location, error.unreadable.cause) from error.__cause__
    except Exception as error:
        cause = _cause(error).removeprefix(f"{location}: ")
        raise UnreadableArchiveError(location, cause) from error


@contextmanager
def local_copy(location: str) -> Iterator[tuple[Path, str]]:
    """Yield a file with the archive's bytes, and their version."""
    if is_s3(location):
        with _scratch_file(location) as scratch:
            version = s3.download(location, scratch)
            yield _within_limit(scratch), version
    else:
        version = file_version(Path(location))
        yield _within_limit(Path(location)), version


def _within_limit(path: Path) -> Path:
    """Return `path`, or refuse an archive that would unpack past `MAX_UNPACKED_BYTES`."""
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
    """Yield a temporary path with the same suffix as the archive at `location`."""
    with TemporaryDirectory(prefix="panoptes-") as folder:
        yield Path(folder, f"archive.{format_of(location)}")


def _cause(error: Exception) -> str:
    """Return why an archive could not be read, without quoting its transcript."""
    from pydantic import ValidationError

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
