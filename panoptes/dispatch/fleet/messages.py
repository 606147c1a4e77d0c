"""The two Celery tasks as messages, and the beats by which workers and writers are known."""

from typing import Any

import msgspec
from msgspec import Struct
from redis import Redis

from panoptes.dispatch.fleet.broker import WIRE, WORKERS, worker_key
from panoptes.dispatch.tickets import Activity, Parcel, Ticket

CALL_TASK = "panoptes.call"
WRITE_TASK = "panoptes.write"
CONTENT_TYPE = "application/x-msgspec"

_json = msgspec.json.Encoder().encode


class Hello(Struct, frozen=True):
    """The part of a worker's beat that every version can read."""

    wire: int
    version: str
    name: str
    providers: frozenset[str]


class Beat(Hello, frozen=True):
    """A worker's lease on every ticket in `held`."""

    slots: int
    held: list[str]
    returned: list[str]
    activity: dict[str, dict[str, Activity]]  # by run, then by lane


class Consignment(Struct, frozen=True):
    parcel: Parcel
    reply_to: str | None  # the worker that waits for the confirmation


class _Headers(Struct):
    id: str


class _Envelope(Struct):
    headers: _Headers


def call_message(ticket: Ticket) -> bytes:
    return _message(CALL_TASK, ticket.id, [ticket], shadow=ticket.call.model.model)


def write_message(parcel: Parcel, reply_to: str | None) -> bytes:
    return _message(WRITE_TASK, parcel.id, [Consignment(parcel, reply_to)])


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


def read_beats(redis: Redis) -> tuple[list[Beat], list[Hello]]:
    """The live workers of this version, and those of others."""
    names = [name.decode() for name in redis.smembers(WORKERS) if isinstance(name, bytes)]
    beats: list[Beat] = []
    strangers: list[Hello] = []
    for name, raw in zip(names, redis.mget(map(worker_key, names)) if names else (), strict=True):
        if raw is None:
            redis.srem(WORKERS, name)
        elif (hello := _hello(name, raw)).wire == WIRE:
            beats.append(msgspec.json.decode(raw, type=Beat))
        else:
            strangers.append(hello)
    return beats, strangers


def _hello(name: str, raw: bytes | str) -> Hello:
    try:
        return msgspec.json.decode(raw, type=Hello)
    except msgspec.DecodeError:
        return Hello(0, "unknown", name, frozenset())
