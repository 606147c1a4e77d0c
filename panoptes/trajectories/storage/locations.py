"""Finding archives in files, folders and buckets, without opening them or importing Inspect."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal
from urllib.parse import urlparse
from urllib.request import url2pathname

from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.trajectories.storage import s3

SUFFIX = ".eval"

_JSON_NAME = re.compile(r"(^|/)\d{4}-\d\d-\d\dT\d\d[:-]\d\d[:-]\d\d[^/]*_[^/]*_\w{22}\.json$")
_JSON_START = re.compile(rb'\s*\{\s*("version":\s*\d+,\s*"status":\s*"\w+",\s*)?"eval":\s*\{')
_START_BYTES = 200

Paths = str | Path | Iterable[str | Path]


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
        return f"{shown(self.location)}: {self.cause}"


def is_s3(location: str) -> bool:
    return location.startswith(s3.SCHEME)


def locate(path: str | Path) -> str:
    """The one spelling of a file, folder or `s3://` URL."""
    text = str(path)
    if text.lower().startswith("s3:/"):  # a `Path` has dropped one of the slashes
        return s3.SCHEME + text[3:].strip("/")
    if text.startswith("file://"):
        text = url2pathname(urlparse(text).path)
    elif "://" in text:
        raise InputError("only files, folders and s3:// addresses hold archives", where=text)
    return str(Path(text).expanduser().resolve())


def several(given: Paths) -> list[str]:
    """An argument that may be one path or name, or many."""
    return [str(given)] if isinstance(given, str | Path) else list(map(str, given))


def locate_all(paths: Paths) -> list[str]:
    return list(dict.fromkeys(map(locate, several(paths))))


def join(folder: str | Path, name: str) -> str:
    root = locate(folder)
    return f"{root}/{name}" if is_s3(root) else str(Path(root, name))


def shown(location: str) -> str:
    """`location` as a person here would type it."""
    return location.removeprefix(f"{Path.cwd()}{os.sep}")


def output_folder(path: str | Path) -> Path:
    """`path` as a folder on this machine, which need not exist yet. Ask before slow work."""
    if is_s3(locate(path)):
        fix = "Name a local folder, and upload it afterwards."
        raise InputError("this cannot be on S3", where=path, fix=fix)
    folder = Path(path).expanduser()
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise InputError("this is a file", where=nearest, fix="Name a folder.")
    return folder


def list_archives(paths: Paths, *, missing_ok: bool = False) -> list[Archive]:
    """Every archive at or below `paths`, once each, sorted by location."""
    found: dict[str, Archive] = {}
    for root in locate_all(paths):
        here = list(_in_bucket(root) if is_s3(root) else _on_disk(Path(root)))
        if not here and not missing_ok:
            raise _nothing_at(root)
        for archive in here:
            found.setdefault(archive.location, archive)
    return [found[location] for location in sorted(found)]


def holds_archives(given: str | Path) -> bool:
    """Whether it names an archive, a folder or a place on S3, and not some other kind of file."""
    path = Path(given)
    return is_s3(str(given)) or path.is_dir() or _is_archive(path.name, partial(_start_of, path))


def file_version(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _on_disk(root: Path) -> Iterator[Archive]:
    if root.is_file() and _is_archive(root.name, partial(_start_of, root)):
        yield Archive(str(root), file_version(root), root.name)
    for path in root.rglob("*"):
        name = path.relative_to(root).as_posix()
        if not is_hidden(name) and path.is_file() and _is_archive(name, partial(_start_of, path)):
            yield Archive(str(path), file_version(path), name)


def _in_bucket(root: str) -> Iterator[Archive]:
    for url, etag in s3.objects(root):
        name = url.removeprefix(root).lstrip("/") or url.rpartition("/")[2]
        if not is_hidden(name) and _is_archive(name, partial(s3.read_range, url, 0, _START_BYTES)):
            yield Archive(url, etag, name)


def _is_archive(name: str, start: Callable[[], bytes]) -> bool:
    """Other `.json` files lie beside Inspect's logs, so a log is told by its name or its start."""
    if format_of(name) == "json":
        return bool(_JSON_NAME.search(name) or _JSON_START.match(start()))
    return name.lower().endswith(SUFFIX)


def _start_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_START_BYTES)
    return b""


def format_of(location: str | Path) -> Literal["eval", "json"]:
    return "json" if str(location).lower().endswith(".json") else "eval"


def is_hidden(name: str) -> bool:
    """Such files are unfinished writes, macOS's resource forks, or an editor's or git's own."""
    return "/." in f"/{name}"


def _nothing_at(root: str) -> InputError:
    if is_s3(root) or Path(root).exists():
        fix = "Name the place of Inspect's logs. Those in its .json format are read too."
        return InputError("there are no .eval archives here", where=shown(root), fix=fix)
    return InputError("there is no such file or folder", where=shown(root))
