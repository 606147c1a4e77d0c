"""A folder's `logs/`: its paths, its locks, the images that were sent and the records of runs."""

import os
import platform
import re
import socket
import tomllib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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
        """Return the path of the log with this name, such as "responses"."""
        return self.folder / f"{name}.jsonl"


LockRole = Literal["run", "writer"]

# Long enough to outlast another process's `owner` probe.
_LOCK_WAIT_S = 0.3


class LockedError(InputError):
    """Another process holds the lock on a study's logs."""


class MovedError(PanoptesError):
    """A study's logs were moved, replaced or deleted while they were in use."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            "these logs were moved, replaced or deleted while in use",
            where=path,
            fix="Run again where they are now. Answers that were on their way follow them there.",
        )


class HeldLock:
    """A lock that this process holds on a folder of logs, and that notices a move."""

    def __init__(self, logs: Logs, file: BinaryIO) -> None:
        self._logs, self.file = logs, file

    def check(self) -> None:
        """Raise `MovedError` unless the path of the logs still leads to the locked folder."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(Path(self.file.name).stat(), os.fstat(self.file.fileno())):
                return
        raise MovedError(self._logs.folder) from None

    @contextmanager
    def noticing_moves(self) -> Iterator[None]:
        """Raise `MovedError` in place of the block's error, if the folder has moved.

        A move can come between any two steps. The next one then fails in a way of its own, as if a
        file were missing, cut or not writable.
        """
        try:
            yield
        except (PanoptesError, OSError):
            self.check()
            raise


@contextmanager
def hold(logs: Logs, role: LockRole) -> Iterator[HeldLock]:
    """Hold the folder's lock for the "run" or the "writer", or raise `LockedError`.

    This makes `logs/`, but never the folder around it. If that has gone, or if the block fails
    after a move, it raises `MovedError`.
    """
    lock = _lock(logs, role)
    with ExitStack() as stack:
        try:
            logs.folder.mkdir(exist_ok=True)
            held = HeldLock(logs, stack.enter_context(Path(lock.lock_file).open("ab")))
        except FileNotFoundError:
            raise MovedError(logs.folder) from None
        stack.enter_context(held.noticing_moves())
        try:
            stack.enter_context(lock.acquire(timeout=_LOCK_WAIT_S))
        except Timeout:
            raise LockedError(
                f"another {role} has this study ({_describe_owner(logs, role)})",
                where=logs.root,
                fix="Wait for it to end, or stop it.",
            ) from None
        held.check()
        started = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
        with suppress(OSError):  # a full disk is reported by whatever matters more
            (logs.folder / f".{role}.owner").write_text(
                f"pid {os.getpid()} on {socket.gethostname()}, since {started}", encoding="utf-8"
            )
        yield held


def owner(logs: Logs, role: LockRole) -> str | None:
    """Describe the process that holds the folder's lock for `role`, or return `None`."""
    if not (logs.folder / f".{role}.lock").exists():
        return None
    try:
        with _lock(logs, role).acquire(blocking=False):
            return None
    except Timeout:
        return _describe_owner(logs, role)


@contextmanager
def children_lock(logs: Logs) -> Iterator[int]:
    """Yield a locked descriptor for a run's child processes, which hold it until they end."""
    import fcntl  # only a fleet gets here, and only POSIX has one

    with (logs.folder / ".children.lock").open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield file.fileno()


def has_orphans(logs: Logs) -> bool:
    """Return whether the child processes of a killed run are still finishing its calls."""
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


def _lock(logs: Logs, role: LockRole) -> FileLock:
    """Return the folder's file lock for `role`, without taking it."""
    return FileLock(logs.folder / f".{role}.lock", thread_local=False)


def _describe_owner(logs: Logs, role: LockRole) -> str:
    """Return the process id, host and start time that the holder of a lock wrote down."""
    path = logs.folder / f".{role}.owner"
    return path.read_text(encoding="utf-8") if path.exists() else "owner unknown"


_SHA256 = re.compile("[0-9a-f]{64}")


class ImageStore:
    """The copies, under `logs/images/`, of the images that were sent, named by their SHA-256."""

    def __init__(self, logs: Logs) -> None:
        self.folder, self._root = logs.folder / "images", logs.root
        self.read = lru_cache(maxsize=16)(self._read)
        self._kept: set[str] = set()

    def path(self, digest: str) -> Path | None:
        """Return the file of the image with this SHA-256, if it is there and undamaged."""
        if _SHA256.fullmatch(digest):
            for path in (self.folder / f"{digest}.{name}" for name in IMAGE_FORMATS):
                if path.is_file() and sha256(path.read_bytes()).hexdigest() == digest:
                    return path
        return None

    def keep(self, digest: str, read: Callable[[str], bytes]) -> None:
        """Store the image with this SHA-256, getting its bytes from `read`, unless it is stored."""
        if digest not in self._kept and not self.path(digest):
            self.add(read(digest))
        self._kept.add(digest)

    def add(self, data: bytes) -> str:
        """Store an image of a known `media_type`, and return its SHA-256."""
        digest, kind = sha256(data).hexdigest(), media_type(data)
        assert kind
        path = self.folder / f"{digest}.{kind.removeprefix('image/')}"
        try:
            write_whole(path, data, within=self._root)
        except OSError as error:
            raise NotWritableError(self.folder, error) from None
        return digest

    def _read(self, digest: str) -> Image:
        """Return the stored image with this SHA-256, or raise `PanoptesError` if it is lost."""
        if path := self.path(digest):
            return Image(f"image/{path.suffix[1:]}", path.read_bytes(), digest)
        fix = "Restore it from a copy of the study, or from a sealed archive with `import`."
        raise PanoptesError(f"the image {digest} is missing or damaged", where=self.folder, fix=fix)


M = TypeVar("M", bound=ModelSpec)

_PACKAGES = ("anthropic", "openai", "celery", "genai-prices", "jinja2")


class RunRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The times, models, specs and package versions of one run, as kept in `logs/runs/`."""

    v: int = LOG_VERSION
    run_id: str
    started_at: datetime
    ended_at: datetime | None = None  # None while it runs, and if it was killed
    engine: str
    models: dict[str, ModelSpec]
    specs: dict[str, str]  # each file's SHA-256, which names its copy in `logs/runs/specs/`
    versions: dict[str, str]


def new_run_id() -> str:
    """Return a new id for a run, made of the time and a random ending."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{token_hex(3)}"


def run_records(logs: Logs) -> list[RunRecord]:
    """Return every run's record, oldest first."""
    records = [_read_record(path) for path in (logs.folder / "runs").glob("[!.]*.json")]
    return sorted(records, key=lambda record: record.started_at)


def run_ids(logs: Logs) -> frozenset[str]:
    """Return the id of every run that has a record in these logs."""
    return frozenset(path.stem for path in (logs.folder / "runs").glob("[!.]*.json"))


@contextmanager
def recording(job: Job, engine: str) -> Iterator[str]:
    """Record a run of `job`, and yield its id. It is marked as ended unless the block raises."""
    logs = Logs(job.folder)
    try:
        record = RunRecord(
            run_id=new_run_id(),
            started_at=datetime.now(UTC),
            engine=engine,
            models={source.name: hide_model(source.model) for source in job.sources if source.name},
            specs={
                Path(relpath(spec, job.folder)).as_posix(): _keep_spec(spec, logs)
                for spec in job.specs
                if spec.is_file()
            },
            versions={"panoptes": __version__, "python": platform.python_version()}
            | {name: version(name) for name in _PACKAGES},
        )
        _write_record(logs, record)
    except OSError as error:
        raise NotWritableError(logs.folder / "runs", error) from None
    yield record.run_id
    with suppress(OSError):  # the answers are safe, and the record only lacks its end
        if record.run_id in run_ids(logs):  # or the folder has been moved
            _write_record(logs, msgspec.structs.replace(record, ended_at=datetime.now(UTC)))


def _keep_spec(spec: Path, logs: Logs) -> str:
    """Copy a spec into the logs without its access tokens, and return the hash in its name."""
    content = spec.read_bytes()
    digest = sha256(content).hexdigest()
    if not (copy := logs.folder / "runs" / "specs" / f"{digest}{spec.suffix}").exists():
        if spec.suffix == ".toml" and (tokens := _tokens_of(tomllib.loads(read_text(spec)))):
            content = hide_text(read_text(spec), tokens).encode()
        write_whole(copy, content, within=logs.folder)
    return digest


def _tokens_of(table: dict[str, Any]) -> set[str]:
    """Return the tokens in the `options` of every model that a spec declares."""
    tokens: set[str] = set()
    for name, value in table.items():
        if isinstance(value, dict):
            tokens |= tokens_in(value) if name == "options" else _tokens_of(value)
    return tokens


def with_logged_hash(model: M, name: str, logs: Logs) -> M:
    """Return the model with the hash of its first run, if only an access token has changed.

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


def _write_record(logs: Logs, record: RunRecord) -> None:
    """Write a run's record into `logs/runs/`, under the run's id."""
    content = msgspec.json.format(msgspec.json.encode(record))
    write_whole(logs.folder / "runs" / f"{record.run_id}.json", content, within=logs.folder)


def _read_record(path: Path) -> RunRecord:
    """Read a run's record, or raise `InputError` if it is damaged or from a newer version."""
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict)
        if isinstance(version := fields.get("v"), int):
            refuse_newer(version, LOG_VERSION, where=path)
        return msgspec.convert(fields, RunRecord)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        fix = "Restore it from a copy, or delete it: no logged answer depends on it."
        raise InputError(f"this record is damaged ({error})", where=path, fix=fix) from None
