"""Where a folder keeps its logs."""

import os
import platform
import re
import socket
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import lru_cache
from hashlib import sha256
from importlib.metadata import version
from os.path import relpath
from pathlib import Path
from secrets import token_hex
from typing import Any, BinaryIO, Literal, TypeVar

import msgspec
from filelock import FileLock, Timeout

from panoptes import __version__
from panoptes.core.calls import IMAGE_FORMATS, Image, ModelSpec, media_type
from panoptes.core.errors import InputError, PanoptesError, refuse_newer
from panoptes.core.records import LOG_VERSION, hash_without_tokens, model_hash
from panoptes.core.secrets import hide_model, hide_text, tokens_in
from panoptes.core.sources import Job
from panoptes.study.files import NotWritableError, read_text, write_whole


class Logs:
    """The `logs/` of a study, or of any other folder that the engine works in."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / "logs"

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.jsonl"


Role = Literal["run", "writer"]

# Long enough to outlast another process's `owner` probe.
_PATIENCE_S = 0.3


class LockedError(InputError):
    pass


class MovedError(PanoptesError):
    pass


class HeldLock:
    """A lock that this process holds. It stays with its folder, and a path may not."""

    def __init__(self, logs: Logs, file: BinaryIO) -> None:
        self._logs, self._file = logs, file

    @property
    def is_deleted(self) -> bool:
        """Whether its folder was deleted, as a move to another disk ends by doing."""
        return os.fstat(self._file.fileno()).st_nlink == 0

    def check(self) -> None:
        """Raise `MovedError` unless the path of the logs still leads to the locked folder."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(Path(self._file.name).stat(), os.fstat(self._file.fileno())):
                return
        raise MovedError(
            "these logs were moved, replaced or deleted while in use",
            where=self._logs.folder,
            fix="Run again where they are now. Answers that were on their way follow them there.",
        )


@contextmanager
def hold(logs: Logs, role: Role) -> Iterator[HeldLock]:
    """Be the one `role` of this folder, or raise `LockedError`."""
    logs.folder.mkdir(parents=True, exist_ok=True)
    lock = _lock(logs, role)
    try:
        lock.acquire(timeout=_PATIENCE_S)
    except Timeout:
        raise LockedError(
            f"another {role} has this study ({_describe(logs, role)})",
            where=logs.root,
            fix="Wait for it to end, or stop it.",
        ) from None
    try:
        started = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
        with suppress(OSError):  # a full disk is reported by whatever matters more
            (logs.folder / f".{role}.owner").write_text(
                f"pid {os.getpid()} on {socket.gethostname()}, since {started}", encoding="utf-8"
            )
        with Path(lock.lock_file).open("rb") as file:
            yield HeldLock(logs, file)
    finally:
        lock.release()


def owner(logs: Logs, role: Role) -> str | None:
    """Who is the `role` of this folder now, if anyone is."""
    if not (logs.folder / f".{role}.lock").exists():
        return None
    try:
        with _lock(logs, role).acquire(blocking=False):
            return None
    except Timeout:
        return _describe(logs, role)


@contextmanager
def children_lock(logs: Logs) -> Iterator[int]:
    """Yield a locked descriptor for a run's child processes, which hold it until they end."""
    import fcntl  # only a fleet gets here, and only POSIX has one

    with (logs.folder / ".children.lock").open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield file.fileno()


def has_orphans(logs: Logs) -> bool:
    """Whether the children of a run that was killed are still landing its calls."""
    path = logs.folder / ".children.lock"
    if os.name != "posix" or not path.exists():
        return False
    import fcntl

    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _lock(logs: Logs, role: Role) -> FileLock:
    return FileLock(logs.folder / f".{role}.lock", thread_local=False)


def _describe(logs: Logs, role: Role) -> str:
    path = logs.folder / f".{role}.owner"
    return path.read_text(encoding="utf-8") if path.exists() else "owner unknown"


_SHA256 = re.compile("[0-9a-f]{64}")


class ImageStore:
    def __init__(self, logs: Logs) -> None:
        self.folder = logs.folder / "images"
        self.read = lru_cache(maxsize=16)(self._read)
        self._kept: set[str] = set()

    def path(self, digest: str) -> Path | None:
        """The image's file, if it is there and whole."""
        paths = (
            self.folder / f"{digest}.{name}" for name in IMAGE_FORMATS if _SHA256.fullmatch(digest)
        )
        found = (path for path in paths if path.is_file())
        return next((p for p in found if sha256(p.read_bytes()).hexdigest() == digest), None)

    def keep(self, digest: str, read: Callable[[str], bytes]) -> None:
        """Store an image, unless it is there already."""
        if digest not in self._kept and not self.path(digest):
            self.add(read(digest))
        self._kept.add(digest)

    def add(self, data: bytes) -> str:
        """Store an image of a known `media_type`, and return its SHA-256."""
        digest, kind = sha256(data).hexdigest(), media_type(data)
        assert kind
        try:
            write_whole(self.folder / f"{digest}.{kind.removeprefix('image/')}", data)
        except OSError as error:
            raise NotWritableError(self.folder, error) from None
        return digest

    def _read(self, digest: str) -> Image:
        if path := self.path(digest):
            return Image(f"image/{path.suffix[1:]}", path.read_bytes(), digest)
        fix = "Restore it from a copy of the study, or from a sealed archive with `import`."
        raise PanoptesError(f"the image {digest} is missing or damaged", where=self.folder, fix=fix)


M = TypeVar("M", bound=ModelSpec)

_PACKAGES = ("anthropic", "openai", "celery", "genai-prices", "jinja2")


class RunRecord(msgspec.Struct, frozen=True, kw_only=True):
    v: int = LOG_VERSION
    run_id: str
    started_at: datetime
    ended_at: datetime | None = None  # None while it runs, and if it was killed
    engine: str
    models: dict[str, ModelSpec]
    specs: dict[str, str]  # each file's SHA-256, which names its copy in `logs/runs/specs/`
    versions: dict[str, str]


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{token_hex(3)}"


def run_records(logs: Logs) -> list[RunRecord]:
    """Every run's record, oldest first."""
    records = [_read(path) for path in (logs.folder / "runs").glob("[!.]*.json")]
    return sorted(records, key=lambda record: record.started_at)


def run_ids(logs: Logs) -> frozenset[str]:
    """Return the ids of the runs that were made with these logs, wherever they lay at the time."""
    return frozenset(path.stem for path in (logs.folder / "runs").glob("[!.]*.json"))


@contextmanager
def recording(job: Job, engine: str) -> Iterator[str]:
    """Record a run of `job`, and yield its id. It is marked as ended unless the block raises."""
    folder = Logs(job.folder).folder / "runs"
    try:
        record = RunRecord(
            run_id=new_run_id(),
            started_at=datetime.now(UTC),
            engine=engine,
            models={source.name: hide_model(source.model) for source in job.sources if source.name},
            specs={
                Path(relpath(spec, job.folder)).as_posix(): _keep(spec, folder / "specs")
                for spec in job.specs
                if spec.is_file()
            },
            versions={"panoptes": __version__, "python": platform.python_version()}
            | {name: version(name) for name in _PACKAGES},
        )
        _write(folder, record)
    except OSError as error:
        raise NotWritableError(folder, error) from None
    yield record.run_id
    with suppress(OSError):  # the answers are safe, and the record only lacks its end
        if record.run_id in run_ids(Logs(job.folder)):  # or the folder has been moved
            _write(folder, msgspec.structs.replace(record, ended_at=datetime.now(UTC)))


def _keep(spec: Path, folder: Path) -> str:
    """Copy a spec, without any tokens, under the hash of the file as it is. Returns that hash."""
    content = spec.read_bytes()
    digest = sha256(content).hexdigest()
    if not (copy := folder / f"{digest}{spec.suffix}").exists():
        if spec.suffix == ".toml" and (tokens := _tokens_of(tomllib.loads(read_text(spec)))):
            content = hide_text(read_text(spec), tokens).encode()
        write_whole(copy, content)
    return digest


def _tokens_of(table: dict[str, Any]) -> set[str]:
    """Return the tokens in the `options` of every model that a spec declares."""
    tokens: set[str] = set()
    for name, value in table.items():
        if isinstance(value, dict):
            tokens |= tokens_in(value) if name == "options" else _tokens_of(value)
    return tokens


def with_logged_hash(model: M, name: str, logs: Logs) -> M:
    """Return the model with the hash that it was first run under, if only a token has changed.

    Tokens expire, and renewing one must not buy the model's answers again.
    """
    if not tokens_in(model.options):
        return model
    settings = hash_without_tokens(hide_model(model))
    for record in run_records(logs):
        logged = record.models.get(name)
        if logged and hash_without_tokens(logged) == settings:
            return msgspec.structs.replace(model, hashed_as=model_hash(logged))
    return model


def _write(folder: Path, record: RunRecord) -> None:
    write_whole(folder / f"{record.run_id}.json", msgspec.json.format(msgspec.json.encode(record)))


def _read(path: Path) -> RunRecord:
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict)
        if isinstance(version := fields.get("v"), int):
            refuse_newer(version, LOG_VERSION, where=path)
        return msgspec.convert(fields, RunRecord)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        fix = "Restore it from a copy, or delete it: no logged answer depends on it."
        raise InputError(f"this record is damaged ({error})", where=path, fix=fix) from None
