"""Anthropic's Message Batches."""

from datetime import UTC, datetime
from functools import partial
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from panoptes.simulator.apis.messages import MESSAGES
from panoptes.simulator.batches.queue import WINDOW_S, Batch, Queue, Result, json_lines
from panoptes.simulator.errors import Rejection
from panoptes.simulator.exchange import Json, new_id

_ROOT = "/v1/messages/batches"
_MAX_REQUESTS = 100_000
_MAX_BYTES = 256_000_000


class _Item(Struct):
    custom_id: Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_-]{1,64}\Z")]
    params: msgspec.Raw


class _Request(Struct):
    requests: Annotated[list[_Item], Meta(min_length=1)]


def routes(queue: Queue) -> list[web.RouteDef]:
    return [
        queue.route("POST", _ROOT, partial(_create, queue), "batch"),
        queue.route("GET", _ROOT, partial(_list, queue)),
        queue.route("GET", _ROOT + "/{id}", partial(_retrieve, queue)),
        queue.route("POST", _ROOT + "/{id}/cancel", partial(_cancel, queue)),
        queue.route("GET", _ROOT + "/{id}/results", partial(_results, queue)),
    ]


def _create(queue: Queue, request: web.Request, raw: bytes) -> Json:
    settings = queue.provider.settings()
    if len(raw) > (settings.batch_max_bytes or _MAX_BYTES):
        raise Rejection("anthropic", "too_large")
    given = msgspec.json.decode(raw, type=_Request).requests
    if len(given) > (most := settings.batch_max_requests or _MAX_REQUESTS):
        raise Rejection("anthropic", "bad_request", f"A batch holds at most {most} requests.")
    items = {item.custom_id: bytes(item.params) for item in given}
    if len(items) < len(given):
        raise Rejection("anthropic", "bad_request", "Each custom_id must be unique in its batch.")
    batch = Batch(new_id("msgbatch_"), MESSAGES, items)
    queue.add(batch)
    return _describe(request, batch)


def _list(queue: Queue, request: web.Request, _: bytes) -> Json:
    query = request.query
    return queue.page(query.get("after_id"), query.get("limit", "20"), partial(_describe, request))


def _retrieve(queue: Queue, request: web.Request, _: bytes) -> Json:
    return _describe(request, queue.find(request.match_info["id"]))


def _cancel(queue: Queue, request: web.Request, _: bytes) -> Json:
    batch = queue.find(request.match_info["id"])
    if batch.ending:
        raise Rejection("anthropic", "bad_request", "This batch has already ended.")
    queue.cancel(batch)
    return _describe(request, batch)


def _results(queue: Queue, request: web.Request, _: bytes) -> bytes:
    batch = queue.find(request.match_info["id"])
    if not batch.ending:
        raise Rejection("anthropic", "bad_request", "This batch has no results yet.")
    return json_lines(map(_line, batch.results))


def _line(result: Result) -> Json:
    outcome = {
        "succeeded": {"type": "succeeded", "message": result.body},
        "errored": {"type": "errored", "error": result.body},
        "cancelled": {"type": "canceled"},
        "expired": {"type": "expired"},
    }[result.outcome]
    return {"custom_id": result.custom_id, "result": outcome}


def _describe(request: web.Request, batch: Batch) -> Json:
    status = "ended" if batch.ending else "canceling" if batch.cancelled_at else "in_progress"
    results_url = f"http://{request.host}{_ROOT}/{batch.id}/results"
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": status,
        "request_counts": {
            "processing": len(batch.items) - len(batch.results),
            "succeeded": batch.count("succeeded"),
            "errored": batch.count("errored"),
            "canceled": batch.count("cancelled"),
            "expired": batch.count("expired"),
        },
        "created_at": _instant(batch.created_at),
        "expires_at": _instant(batch.created_at + WINDOW_S),
        "cancel_initiated_at": _instant(batch.cancelled_at),
        "ended_at": _instant(batch.ended_at),
        "archived_at": None,
        "results_url": results_url if batch.ending else None,
    }


def _instant(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
