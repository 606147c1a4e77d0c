"""The Redis that a fleet meets in: its keys and messages. Everything there is disposable."""

import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from redis import BlockingConnectionPool, Redis, RedisError
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError
from redis.retry import Retry
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

from panoptes.core.errors import InputError
from panoptes.dispatch.tasks import Activity, Problem, ResultBatch, Task

# Raised whenever a message changes its form. It is in every queue's name, so that a worker of
# another version is never handed a message.
PROTOCOL = 2

HEARTBEAT_S = 0.5
# How long a silent worker keeps its cells.
LEASE_S = float(os.environ.get("PANOPTES_LEASE_S", 10))

WORKERS = "panoptes:workers"
RUNS = f"panoptes:{PROTOCOL}:runs"
QUEUED = "queued"  # in place of a claimant


def call_queue(provider: str) -> str:
    return f"panoptes.{PROTOCOL}.calls.{provider}"


def write_queue(study: str) -> str:
    return f"panoptes.{PROTOCOL}.writes.{study}"


def tasks_key(study: str) -> str:
    return f"panoptes:tasks:{study}"


def images_key(study: str) -> str:
    return f"panoptes:images:{study}"


def run_key(study: str) -> str:
    return f"panoptes:{PROTOCOL}:run:{study}"


def writer_key(study: str) -> str:
    return f"panoptes:{PROTOCOL}:writer:{study}"


def worker_key(name: str) -> str:
    return f"panoptes:worker:{name}"


def confirmations_key(name: str) -> str:
    return f"panoptes:confirmations:{name}"


def pool_keys(pool: str) -> tuple[str, str]:
    """A pool's buckets, and its slots."""
    return f"panoptes:{PROTOCOL}:pool:{pool}", f"panoptes:slots:{pool}"


def connect(url: str) -> Redis:
    """A client that never repeats a command by itself: only its caller knows if that is safe."""
    shown(url)
    pool = BlockingConnectionPool.from_url(
        url,
        max_connections=16,
        protocol=2,
        socket_timeout=3,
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
            redis.mget(WORKERS, RUNS)  # keys in different slots, which a cluster refuses
    except AuthenticationError:
        fix = "Give it as redis://:PASSWORD@HOST:PORT, with signs such as @ or / percent-encoded."
        raise InputError("the broker wants another password", where=shown(url), fix=fix) from None
    except (RedisError, OSError, TypeError, ValueError) as error:
        cause, fix = _explained(error)
        raise InputError(cause, where=shown(url), fix=fix) from None


def _explained(error: Exception) -> tuple[str, str]:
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


def shown(url: str) -> str:
    """The address with its password hidden. Raises `InputError` if it is not Redis's."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0:
            login = f"{parts.username or ''}:PASSWORD@" if parts.password else ""
            return f"{parts.scheme}://{login}{parts.netloc.rpartition('@')[2]}{parts.path}"
    except ValueError:
        pass
    raise InputError(
        "the broker's address is not a Redis URL",
        fix="Write it as redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS, with signs such "
        "as @ or / in the password percent-encoded.",
    )


CALL_TASK = "panoptes.call"
WRITE_TASK = "panoptes.write"
CONTENT_TYPE = "application/x-msgspec"

_json = msgspec.json.Encoder().encode


class WorkerInfo(Struct, frozen=True):
    """The part of a worker's heartbeat that every version can read."""

    wire: int
    version: str
    name: str
    providers: frozenset[str]


class Heartbeat(WorkerInfo, frozen=True):
    """A worker's lease on every task in `held`."""

    slots: int
    held: list[str]
    returned: list[str]
    activity: dict[str, dict[str, Activity]]  # by run, then by source
    rounds: dict[str, int] = {}  # each run's round, as read before `held` was
    troubles: dict[str, Problem] = {}  # by provider: why it has stopped serving one
    has_left: bool = False  # this is its last heartbeat


class RunInfo(Struct, frozen=True):
    """What a run tells the workers and the other runs."""

    study: str
    run_id: str
    round: int
    demands: dict[str, int]  # the slots that it could use, by provider


class WriteRequest(Struct, frozen=True):
    batch: ResultBatch
    reply_to: str | None  # the worker that waits for the confirmation


class _Headers(Struct):
    id: str


class _Envelope(Struct):
    headers: _Headers


def call_message(task: Task) -> bytes:
    return _message(CALL_TASK, task.id, [task], shadow=task.call.model.model)


def write_message(batch: ResultBatch, reply_to: str | None) -> bytes:
    return _message(WRITE_TASK, batch.id, [WriteRequest(batch, reply_to)])


def _message(task: str, task_id: str, args: list[Any], shadow: str | None = None) -> bytes:
    """Celery's message protocol 2, in kombu's envelope for Redis.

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


def task_id_of(message: bytes | str) -> str:
    """The id of a message in a queue, which is empty if it is not one of ours."""
    try:
        return msgspec.json.decode(message, type=_Envelope).headers.id
    except (msgspec.DecodeError, UnicodeDecodeError):
        return ""


def decode_body(body: bytes) -> list[Any]:
    """A task's arguments, each left as JSON for the task to decode into its own type."""
    return list(msgspec.json.decode(body, type=tuple[list[msgspec.Raw], Any, Any]))


def write_heartbeat(redis: Redis, heartbeat: Heartbeat) -> None:
    pipe = redis.pipeline(transaction=False)
    pipe.set(worker_key(heartbeat.name), _json(heartbeat), px=int(LEASE_S * 500))
    pipe.sadd(WORKERS, heartbeat.name)
    pipe.execute()


def read_heartbeats(redis: Redis) -> tuple[list[Heartbeat], list[WorkerInfo]]:
    """The live workers of this version, and those of others."""
    heartbeats: list[Heartbeat] = []
    strangers: list[WorkerInfo] = []
    for name, raw in living(redis, WORKERS, worker_key).items():
        if (info := _info(name, raw)).wire == PROTOCOL:
            heartbeats.append(msgspec.json.decode(raw, type=Heartbeat))
        else:
            strangers.append(info)
    return heartbeats, strangers


def read_runs(redis: Redis) -> list[RunInfo]:
    return [msgspec.json.decode(raw, type=RunInfo) for raw in living(redis, RUNS, run_key).values()]


def living(redis: Redis, members: str, key_of: Callable[[str], str]) -> dict[str, bytes | str]:
    """The value of each name in a set whose own key has not expired. The others leave the set."""
    names = [name.decode() for name in redis.smembers(members) if isinstance(name, bytes)]
    values = dict(zip(names, redis.mget(map(key_of, names)) if names else (), strict=True))
    if expired := [name for name, value in values.items() if value is None]:
        redis.srem(members, *expired)
    return {name: value for name, value in values.items() if value is not None}


def _info(name: str, raw: bytes | str) -> WorkerInfo:
    try:
        return msgspec.json.decode(raw, type=WorkerInfo)
    except msgspec.DecodeError:
        return WorkerInfo(0, "unknown", name, frozenset())
