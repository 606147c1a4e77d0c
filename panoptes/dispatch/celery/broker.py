"""The Redis in which a fleet meets: its keys, its messages, and how to connect to it.

Everything that it holds is disposable.
"""

import logging
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import msgspec
from msgspec import Struct
from redis import BlockingConnectionPool, Redis, RedisError
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError
from redis.retry import Retry
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

from panoptes import __version__
from panoptes.core.errors import InputError
from panoptes.dispatch.tasks import (
    STALL_S,
    Activity,
    Destination,
    ModelKey,
    ModelProblem,
    ResultBatch,
    Task,
)

log = logging.getLogger("panoptes")
T = TypeVar("T")

# Raised whenever a message changes its form. It is in the names of the queues and keys, so that
# a worker of another version is never counted, and never handed a message.
PROTOCOL = 3

HEARTBEAT_S = 0.5
_WRITER_LASTS_MS = 3000
# How long a silent worker keeps its cells.
LEASE_S = float(os.environ.get("PANOPTES_LEASE_S", 10))

WORKERS = f"panoptes:{PROTOCOL}:workers"
RUNS = f"panoptes:{PROTOCOL}:runs"
WRITERS = f"panoptes:{PROTOCOL}:writers"
QUEUED = "queued"  # in place of a claimant

CALL_TASK = "panoptes.call"
WRITE_TASK = "panoptes.write"
CONTENT_TYPE = "application/x-msgspec"

_json = msgspec.json.Encoder().encode

_REPLY_S = 3.0
_UPLOAD_S = 600.0
_FORM = (
    "Write it as redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS. Signs in the password must "
    "be percent-encoded: @ is %40, / is %2F, ? is %3F and # is %23."
)


def call_queue(provider: str) -> str:
    """Return the name of the queue from which workers take a provider's tasks."""
    return f"panoptes.{PROTOCOL}.calls.{provider}"


def write_queue(study: str) -> str:
    """Return the name of the queue from which a study's writer takes results."""
    return f"panoptes.{PROTOCOL}.writes.{study}"


def tasks_key(study: str) -> str:
    """Return the Redis key of a study's valid tasks, and of who has claimed each."""
    return f"panoptes:tasks:{study}"


def images_key(study: str) -> str:
    """Return the Redis key of the images that a study's tasks need."""
    return f"panoptes:images:{study}"


def run_key(study: str) -> str:
    """Return the Redis key under which a study's run announces itself."""
    return f"panoptes:{PROTOCOL}:run:{study}"


def writer_key(study: str) -> str:
    """Return the Redis key that shows a study's writer to be alive, and holds its trouble."""
    return f"panoptes:{PROTOCOL}:writer:{study}"


def writer_runs_key(study: str) -> str:
    """Return the Redis key of the runs whose results a study's writer takes."""
    return f"panoptes:{PROTOCOL}:writer-runs:{study}"


def worker_key(name: str) -> str:
    """Return the Redis key of a worker's heartbeat."""
    return f"panoptes:{PROTOCOL}:worker:{name}"


def confirmations_key(name: str) -> str:
    """Return the Redis key of the list in which writers confirm a worker's batches."""
    return f"panoptes:confirmations:{name}"


def pool_keys(pool: str) -> tuple[str, str]:
    """Return the two Redis keys of a shared rate limit: its token buckets and its open calls."""
    return f"panoptes:{PROTOCOL}:pool:{pool}", f"panoptes:slots:{pool}"


class Heartbeat(Struct, frozen=True):
    """A worker's regular report that it is alive, with the tasks it holds and its faults."""

    name: str
    providers: frozenset[str]
    slots: int
    held: list[str]
    returned: list[str]
    activity: dict[str, dict[str, Activity]]  # by run, then by source
    rounds: dict[str, int] = {}  # each run's round, as read before `held` was
    troubles: dict[str, ModelProblem] = {}  # by provider: why it has stopped serving one
    failing: frozenset[ModelKey] = frozenset()  # the models whose latest calls it has all failed
    mended: dict[str, int] = {}  # by worker: its answers to calls which that one failed
    spooled: frozenset[Destination] = frozenset()  # of the batches on its machine's disk
    warning: str | None = None  # that it holds answers which it can put on no disk
    has_left: bool = False  # this is its last heartbeat
    version: str = __version__


class RunInfo(Struct, frozen=True):
    """A run's announcement in Redis: its ids, and how many calls at once it could use."""

    study: str
    run_id: str
    round: int
    demands: dict[str, int]  # the slots that it could use, by provider
    owner: str = ""  # as its lock names it, by which the writer of the same folder knows it


class WriteRequest(Struct, frozen=True):
    """A batch of results for a writer, and whom to tell once it is logged."""

    batch: ResultBatch
    reply_to: str | None  # the worker that waits for the confirmation


def call_message(task: Task) -> bytes:
    """Return the Celery message that has a worker run a task."""
    return _message(CALL_TASK, task.id, [task], shadow=task.call.model.model)


def write_message(batch: ResultBatch, reply_to: str | None) -> bytes:
    """Return the Celery message that has a writer log a batch, and confirm it to `reply_to`."""
    return _message(WRITE_TASK, batch.id, [WriteRequest(batch, reply_to)])


def _message(task: str, task_id: str, args: list[Any], shadow: str | None = None) -> bytes:
    """Return a task as a message of Celery's protocol 2, in kombu's envelope for Redis.

    `send_task` writes the same at ten times the CPU, and cannot join a transaction of ours.
    The empty `argsrepr` keeps prompts and answers out of Flower and of Celery's logs.
    """
    headers = {"lang": "py", "task": task, "id": task_id, "shadow": shadow, "argsrepr": "(...)"}
    return _json(
        {
            "body": _json([args, {}, {}]),  # bytes become base64
            "content-type": CONTENT_TYPE,
            "content-encoding": "binary",
            "headers": headers,
            "properties": {"body_encoding": "base64", "delivery_tag": task_id, "delivery_info": {}},
        }
    )


def decode_body(body: bytes) -> list[Any]:
    """Decode a Celery message's body, leaving each argument as JSON for its task to decode."""
    return list(msgspec.json.decode(body, type=tuple[list[msgspec.Raw], Any, Any]))


def write_heartbeat(redis: Redis, heartbeat: Heartbeat) -> None:
    """Post a worker's heartbeat in Redis, where it expires after half a lease."""
    pipe = redis.pipeline(transaction=False)
    pipe.set(worker_key(heartbeat.name), _json(heartbeat), px=int(LEASE_S * 500))
    pipe.sadd(WORKERS, heartbeat.name)
    pipe.execute()


def read_heartbeats(redis: Redis) -> list[Heartbeat]:
    """Return the latest heartbeat of each living worker of this protocol's version."""
    posted = read_unexpired(redis, WORKERS, worker_key).values()
    return [msgspec.json.decode(raw, type=Heartbeat) for raw in posted]


def read_runs(redis: Redis) -> list[RunInfo]:
    """Return the runs that are under way on this broker."""
    return [
        msgspec.json.decode(raw, type=RunInfo)
        for raw in read_unexpired(redis, RUNS, run_key).values()
    ]


def announce_writer(redis: Redis, study: str, runs: frozenset[str], trouble: str) -> None:
    """Post in Redis that a study's writer is alive, with the runs it serves and any trouble."""
    pipe = redis.pipeline(transaction=False)
    pipe.set(writer_key(study), trouble, px=_WRITER_LASTS_MS)
    pipe.set(writer_runs_key(study), _json(runs), px=_WRITER_LASTS_MS)
    pipe.sadd(WRITERS, study)
    pipe.execute()


def read_writers(redis: Redis) -> dict[str, frozenset[str]]:
    """Return, by study key, the ids of the runs whose results that study's writer accepts."""
    posted = read_unexpired(redis, WRITERS, writer_runs_key)
    return {study: msgspec.json.decode(raw, type=frozenset[str]) for study, raw in posted.items()}


def read_unexpired(
    redis: Redis, members: str, key_of: Callable[[str], str]
) -> dict[str, bytes | str]:
    """Return the value at `key_of(name)` for each name in the Redis set `members`, by name.

    A name whose key has expired is removed from the set.
    """
    names = [name.decode() for name in redis.smembers(members) if isinstance(name, bytes)]
    values = dict(zip(names, redis.mget(map(key_of, names)) if names else (), strict=True))
    if expired := [name for name, value in values.items() if value is None]:
        redis.srem(members, *expired)
    return {name: value for name, value in values.items() if value is not None}


class Address(Struct, frozen=True, kw_only=True):
    """A broker's URL, read once so that redis-py and Celery cannot read it differently."""

    scheme: str
    username: str
    password: str
    server: str  # the host, and the port if one is given
    database: int
    tls_options: dict[str, str]

    def __repr__(self) -> str:
        """Return the URL with its password hidden."""
        return self._url(self.scheme, "PASSWORD" if self.password else "")

    @property
    def for_redis(self) -> str:
        """The URL for redis-py, with its password and its TLS options."""
        query = f"?{urlencode(self.tls_options)}" if self.tls_options else ""
        return self._url(self.scheme, quote(self.password, safe="")) + query

    @property
    def for_celery(self) -> str:
        """The URL for Celery, without TLS, which Celery takes as a setting."""
        return self._url("redis", quote(self.password, safe=""))

    def _url(self, scheme: str, password: str) -> str:
        """Return the broker's URL with this scheme and this password, and no options."""
        login = f"{quote(self.username, safe='')}:{password}@" if password else ""
        return f"{scheme}://{login}{self.server}/{self.database}"


def parse_address(url: str) -> Address:
    """Return the parts of a broker's URL, or raise an `InputError` that quotes none of it.

    With an unencoded sign in it, a password reads as a host, a path or an option. So every part
    has to be in its usual form.
    """
    try:
        parts = urlsplit(url)
        has_server = bool(parts.hostname) and parts.port != 0
    except ValueError:
        has_server = False
    if not has_server or parts.scheme not in ("redis", "rediss"):
        raise InputError("the broker's address is not a Redis URL", fix=_FORM)
    has_login = "@" in parts.netloc
    if url.count("@") > has_login or "#" in url:
        raise InputError("the broker's address has an unencoded sign in it", fix=_FORM)
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    database = options.pop("db", parts.path.strip("/")) or "0"
    if not re.fullmatch("[0-9]+", database):
        raise InputError("the broker's database is not a number", fix=_FORM)
    username = options.pop("username", unquote(parts.username or ""))
    password = options.pop("password", unquote(parts.password or ""))
    if not all(name.startswith("ssl_") for name in options):
        fix = "Leave it out: the options are db, username, password and those that begin with ssl_."
        raise InputError("the broker's address has an option that a fleet cannot use", fix=fix)
    return Address(
        scheme=parts.scheme,
        username=username,
        password=password,
        server=parts.netloc.rpartition("@")[2],
        database=int(database),
        tls_options=options,
    )


def redacted_url(url: str) -> str:
    """Return a broker's URL with its password hidden."""
    return repr(parse_address(url))


def connect(url: str, timeout_s: float = _REPLY_S) -> Redis:
    """Return a Redis client that never retries a command, as only its caller knows if it may."""
    pool = BlockingConnectionPool.from_url(
        parse_address(url).for_redis,
        max_connections=16,
        protocol=2,
        socket_timeout=timeout_s,
        socket_connect_timeout=2,
        socket_keepalive=True,
        retry=Retry(NoBackoff(), 0),
    )
    return Redis.from_pool(pool)


def check_broker(url: str, patience_s: float = 0) -> None:
    """Raise `InputError` unless Redis answers. One that is still starting gets `patience_s`."""
    starting = retry_if_exception(lambda error: "refused" in str(error) or "loading" in str(error))
    stop = stop_after_delay(patience_s)
    try:
        with connect(url) as redis:
            Retrying(retry=starting, stop=stop, wait=wait_fixed(0.2), reraise=True)(redis.ping)
            redis.mget("panoptes:a", "panoptes:b")  # a cluster refuses keys in different slots
    except AuthenticationError:
        raise InputError(
            "the broker wants another password", where=redacted_url(url), fix=_FORM
        ) from None
    except (RedisError, OSError, TypeError, ValueError) as error:
        cause, fix = _cause_and_fix(error)
        raise InputError(cause, where=redacted_url(url), fix=fix) from None


def _cause_and_fix(error: Exception) -> tuple[str, str]:
    """Return why the broker cannot be used, and the fix."""
    if re.search("cluster|slot|moved", f"{type(error).__name__} {error}", re.IGNORECASE):
        fix = "Use a single Redis, with or without replicas: nothing in it needs saving."
        return "this is a Redis Cluster, which Celery cannot use", fix
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        fix = (
            "If it is self-signed or from a private authority, add ?ssl_ca_certs=/path/ca.pem to "
            "the address, on every machine. The host must be one that the certificate names."
        )
        return f"Redis's certificate is not trusted ({error})", fix
    fix = "Start Redis there, or correct the address. `run --workers N` starts its own."
    return f"cannot use the broker ({error})", fix


class Uploader:
    """Sends commands that carry prompts, images or answers, however slow the link is.

    No timeout can tell a long upload from a dead Redis. So the upload has its own connection, and
    meanwhile `keep_alive` is called every second. It raises `RedisError` if Redis has gone.
    """

    def __init__(self, url: str, keep_alive: Callable[[], object]) -> None:
        self._redis = connect(url, _UPLOAD_S)
        self._where, self._keep_alive = redacted_url(url), keep_alive

    def send(self, command: Callable[[Redis], T]) -> T:
        """Call `command` with a client, and return its reply. Raises `RedisError`."""
        reply: Future[T] = Future()
        Thread(target=self._execute, args=(command, reply), name="upload", daemon=True).start()
        tell_at = time.monotonic() + STALL_S
        while not wait([reply], timeout=1).done:
            try:
                self._keep_alive()
            except RedisError:
                self._redis.connection_pool.disconnect()
                raise
            if time.monotonic() > tell_at:
                log.warning("waiting for an upload to Redis at %s: the link is slow", self._where)
                tell_at += STALL_S
        return reply.result()

    def close(self) -> None:
        """Close the connection to Redis."""
        self._redis.close()

    def _execute(self, command: Callable[[Redis], T], reply: Future[T]) -> None:
        """Run a Redis command, and put its result or its error in `reply`."""
        try:
            reply.set_result(command(self._redis))
        except Exception as error:
            reply.set_exception(error)
