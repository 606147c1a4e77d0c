"""The two batch APIs: a batch waits, and then ends with a result for every item."""

import asyncio
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial
from random import Random
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from panoptes.simulator.chat import CHAT
from panoptes.simulator.dialect import SimulatedApi
from panoptes.simulator.errors import Rejection
from panoptes.simulator.exchange import Json, Vendor, new_id
from panoptes.simulator.faults import FREE, LOSSES, PAID, rejection
from panoptes.simulator.live import broken_reply, error_reply, json_reply
from panoptes.simulator.messages import MESSAGES
from panoptes.simulator.provider import Provider
from panoptes.simulator.responses import RESPONSES
from panoptes.simulator.settings import Stage

Ending = Literal["completed", "cancelled", "expired"]
Outcome = Literal["succeeded", "errored", "cancelled", "expired"]

WINDOW_S = 24 * 3600


_ANTHROPIC_ROOT = "/v1/messages/batches"
_ANTHROPIC_MAX_REQUESTS = 100_000
_ANTHROPIC_MAX_BYTES = 256_000_000
_DIALECTS = {"/v1/chat/completions": CHAT, "/v1/responses": RESPONSES}
_OPENAI_MAX_REQUESTS = 50_000
_OPENAI_MAX_BYTES = 200_000_000
_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class Result(Struct, frozen=True):
    custom_id: str
    outcome: Outcome
    status: int = 200
    body: Json | None = None


class Batch(Struct):
    id: str
    dialect: SimulatedApi
    items: dict[str, bytes]  # each request's body, by its custom id
    details: Json = {}  # what only one vendor keeps
    created_at: float = msgspec.field(default_factory=time.time)
    cancelled_at: float | None = None
    ended_at: float | None = None
    ending: Ending | None = None
    results: list[Result] = []

    def count(self, *outcomes: Outcome) -> int:
        return sum(result.outcome in outcomes for result in self.results)


class Queue:
    """One vendor's batches."""

    def __init__(self, provider: Provider, vendor: Vendor) -> None:
        self.provider = provider
        self.vendor: Vendor = vendor
        self._batches: dict[str, Batch] = {}

    def add(self, batch: Batch) -> None:
        self._batches[batch.id] = batch
        self.provider.ledger.batches += 1
        if (delay := self.provider.settings().batch_delay) is not None:
            asyncio.get_running_loop().call_later(delay, self._end, batch, "completed")

    def find(self, batch_id: str) -> Batch:
        if batch_id not in self._batches:
            raise Rejection(self.vendor, "not_found", f"No batch has the id {batch_id}.")
        return self._batches[batch_id]

    def cancel(self, batch: Batch) -> None:
        """As at the vendors, the reply says only that the batch is being cancelled."""
        batch.cancelled_at = batch.cancelled_at or time.time()
        asyncio.get_running_loop().call_soon(self._end, batch, "cancelled")

    def end_all(self, ending: Ending) -> None:
        for batch in self._batches.values():
            self._end(batch, ending)

    def page(self, after: str | None, limit: str, describe: Callable[[Batch], Json]) -> Json:
        """Newest first."""
        if not limit.isdecimal() or not 1 <= int(limit) <= 1000:
            raise Rejection(self.vendor, "bad_request", "limit must be from 1 to 1000.")
        ids = list(reversed(self._batches))
        start = ids.index(self.find(after).id) + 1 if after else 0
        shown = ids[start : start + int(limit)]
        return {
            "object": "list",
            "data": [describe(self._batches[batch_id]) for batch_id in shown],
            "has_more": start + len(shown) < len(ids),
            "first_id": shown[0] if shown else None,
            "last_id": shown[-1] if shown else None,
        }

    def route(
        self,
        method: str,
        path: str,
        act: Callable[[web.Request, bytes], Json | bytes],
        stage: Stage = "poll",
    ) -> web.RouteDef:
        """Serve `act`, behind the key and the faults of its stage. Bytes are sent as a file."""

        async def handle(request: web.Request) -> web.Response:
            raw = await _payload(request)
            try:
                self.provider.authorize(self.vendor, request.headers)
                if fault := self.provider.fault(stage, FREE, None):
                    return await broken_reply(request, fault, self.vendor)
                value = act(request, raw)
            except Rejection as error:
                return error_reply(error)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                return error_reply(Rejection(self.vendor, "bad_request", str(error)))
            body = value if isinstance(value, bytes) else msgspec.json.encode(value)
            if fault := self.provider.fault(stage, LOSSES, None):
                return await broken_reply(request, fault, self.vendor, body)
            return web.Response(body=body) if isinstance(value, bytes) else json_reply(value)

        return web.route(method, path, handle)

    def _end(self, batch: Batch, ending: Ending) -> None:
        if batch.ending:
            return
        settings = self.provider.settings()
        order = list(batch.items)
        Random(settings.seed).shuffle(order)
        share = 1 if ending == "completed" else settings.batch_progress
        reached = round(len(order) * share)
        batch.results = [self._run(batch, custom_id) for custom_id in order[:reached]]
        if ending != "completed":
            batch.results += [Result(custom_id, ending) for custom_id in order[reached:]]
        batch.ending, batch.ended_at = ending, time.time()

    def _run(self, batch: Batch, custom_id: str) -> Result:
        provider, raw = self.provider, batch.items[custom_id]
        try:
            question = batch.dialect.question(raw)
            provider.check(self.vendor, question, raw)
            if fault := provider.fault("call", FREE, question):
                if fault.kind == "expired":
                    return Result(custom_id, "expired")
                raise rejection(fault, self.vendor, question.model)
        except Rejection as error:
            return Result(custom_id, "errored", error.status, error.body())
        answer = provider.sell(
            question, provider.fault("call", PAID - LOSSES, question), batch=True
        )
        return Result(custom_id, "succeeded", body=batch.dialect.body(answer))


async def _payload(request: web.Request) -> bytes:
    """The body or, of a form, the file in it."""
    if request.content_type != "multipart/form-data":
        return await request.read()
    upload = (await request.post()).get("file")
    return upload.file.read() if isinstance(upload, web.FileField) else b""


def json_lines(lines: Iterable[Json]) -> bytes:
    return msgspec.json.Encoder().encode_lines(lines)


class _Item(Struct):
    custom_id: Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_-]{1,64}\Z")]
    params: msgspec.Raw


class _AnthropicRequest(Struct):
    requests: Annotated[list[_Item], Meta(min_length=1)]


def anthropic_routes(queue: Queue) -> list[web.RouteDef]:
    return [
        queue.route("POST", _ANTHROPIC_ROOT, partial(_create, queue), "batch"),
        queue.route("GET", _ANTHROPIC_ROOT, partial(_list, queue)),
        queue.route("GET", _ANTHROPIC_ROOT + "/{id}", partial(_retrieve, queue)),
        queue.route("POST", _ANTHROPIC_ROOT + "/{id}/cancel", partial(_cancel, queue)),
        queue.route("GET", _ANTHROPIC_ROOT + "/{id}/results", partial(_results, queue)),
    ]


def _create(queue: Queue, request: web.Request, raw: bytes) -> Json:
    settings = queue.provider.settings()
    if len(raw) > (settings.batch_max_bytes or _ANTHROPIC_MAX_BYTES):
        raise Rejection("anthropic", "too_large")
    given = msgspec.json.decode(raw, type=_AnthropicRequest).requests
    if len(given) > (most := settings.batch_max_requests or _ANTHROPIC_MAX_REQUESTS):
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
    return json_lines(map(_anthropic_line, batch.results))


def _anthropic_line(result: Result) -> Json:
    outcome = {
        "succeeded": {"type": "succeeded", "message": result.body},
        "errored": {"type": "errored", "error": result.body},
        "cancelled": {"type": "canceled"},
        "expired": {"type": "expired"},
    }[result.outcome]
    return {"custom_id": result.custom_id, "result": outcome}


def _describe(request: web.Request, batch: Batch) -> Json:
    status = "ended" if batch.ending else "canceling" if batch.cancelled_at else "in_progress"
    results_url = f"http://{request.host}{_ANTHROPIC_ROOT}/{batch.id}/results"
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


class _OpenAIRequest(Struct):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/responses"]
    completion_window: Literal["24h"]
    metadata: Annotated[_Metadata, Meta(max_length=16)] | None = None


class _Line(Struct):
    custom_id: str
    method: Literal["POST"]
    url: str
    body: msgspec.Raw


class _Body(Struct):
    model: str


class _InvalidFileError(Exception):
    """Its arguments are a code, a message and a line's number."""


class OpenAIBatches:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._files: dict[str, bytes] = {}

    def routes(self) -> list[web.RouteDef]:
        route = self._queue.route
        return [
            route("POST", "/v1/files", self._upload, "upload"),
            route("GET", "/v1/files/{id}/content", self._download),
            route("DELETE", "/v1/files/{id}", self._delete),
            route("POST", "/v1/batches", self._create, "batch"),
            route("GET", "/v1/batches", self._list),
            route("GET", "/v1/batches/{id}", self._retrieve),
            route("POST", "/v1/batches/{id}/cancel", self._cancel),
        ]

    def _upload(self, _: web.Request, content: bytes) -> Json:
        most = self._queue.provider.settings().batch_max_bytes or _OPENAI_MAX_BYTES
        if len(content) > most:
            raise Rejection(
                "openai", "bad_request", f"A file holds at most {most} bytes.", status=413
            )
        file_id = new_id("file-")
        self._files[file_id] = content
        return {
            "id": file_id,
            "object": "file",
            "bytes": len(content),
            "created_at": int(time.time()),
            "filename": f"{file_id}.jsonl",
            "purpose": "batch",
            "status": "processed",
        }

    def _file(self, file_id: str) -> bytes:
        if file_id not in self._files:
            raise Rejection("openai", "not_found", f"No file has the id {file_id}.")
        return self._files[file_id]

    def _download(self, request: web.Request, _: bytes) -> bytes:
        return self._file(request.match_info["id"])

    def _delete(self, request: web.Request, _: bytes) -> Json:
        self._file(file_id := request.match_info["id"])
        del self._files[file_id]
        return {"id": file_id, "object": "file", "deleted": True}

    def _create(self, _: web.Request, raw: bytes) -> Json:
        given = msgspec.json.decode(raw, type=_OpenAIRequest)
        content = self._file(given.input_file_id)
        most = self._queue.provider.settings().batch_max_requests or _OPENAI_MAX_REQUESTS
        batch = Batch(new_id("batch_"), _DIALECTS[given.endpoint], {}, msgspec.to_builtins(given))
        # A bad file is taken, and its batch is seen to have failed only when next looked at.
        accepted = self._describe(batch) | {"status": "validating"}
        try:
            batch.items = _items(content, given.endpoint, most)
        except _InvalidFileError as error:
            problem = dict(zip(("code", "message", "line"), error.args, strict=True))
            batch.ending = "completed"
            batch.details |= {
                "status": "failed",
                "failed_at": int(batch.created_at),
                "errors": {"object": "list", "data": [problem]},
            }
        self._queue.add(batch)
        return accepted

    def _list(self, request: web.Request, _: bytes) -> Json:
        query = request.query
        return self._queue.page(query.get("after"), query.get("limit", "20"), self._describe)

    def _retrieve(self, request: web.Request, _: bytes) -> Json:
        return self._describe(self._queue.find(request.match_info["id"]))

    def _cancel(self, request: web.Request, _: bytes) -> Json:
        batch = self._queue.find(request.match_info["id"])
        if batch.ending not in (None, "cancelled"):
            raise Rejection("openai", "bad_request", "This batch has already ended.", status=409)
        self._queue.cancel(batch)
        return self._describe(batch)

    def _describe(self, batch: Batch) -> Json:
        if batch.ended_at and "output_file_id" not in batch.details:
            batch.details |= {
                f"{batch.ending}_at": int(batch.ended_at),
                "output_file_id": self._write(
                    [r for r in batch.results if r.outcome == "succeeded"]
                ),
                "error_file_id": self._write(
                    [r for r in batch.results if r.outcome != "succeeded"]
                ),
            }
        return {
            "id": batch.id,
            "object": "batch",
            "status": batch.ending or ("cancelling" if batch.cancelled_at else "in_progress"),
            "created_at": int(batch.created_at),
            "expires_at": int(batch.created_at) + WINDOW_S,
            "request_counts": {
                "total": len(batch.items),
                "completed": batch.count("succeeded"),
                "failed": batch.count("errored", "expired", "cancelled"),
            },
        } | batch.details

    def _write(self, results: list[Result]) -> str | None:
        if not results:
            return None
        file_id = new_id("file-")
        self._files[file_id] = json_lines(map(_openai_line, results))
        return file_id


def _items(content: bytes, endpoint: str, most: int) -> dict[str, bytes]:
    items: dict[str, bytes] = {}
    models = set()
    for number, text in enumerate(content.splitlines(), 1):
        try:
            line = msgspec.json.decode(text, type=_Line)
            models.add(msgspec.json.decode(line.body, type=_Body).model)
        except ValueError as error:
            raise _InvalidFileError("invalid_json_line", str(error), number) from None
        for broken, code, message in (
            (line.url != endpoint, "mismatched_url", "The url is not the batch's endpoint."),
            (line.custom_id in items, "duplicate_custom_id", "Each custom_id must be unique."),
            (len(models) > 1, "mismatched_model", "A batch can use only one model."),
            (number > most, "request_limit_exceeded", f"A batch holds at most {most} requests."),
        ):
            if broken:
                raise _InvalidFileError(code, message, number)
        items[line.custom_id] = bytes(line.body)
    if not items:
        raise _InvalidFileError("empty_file", "The input file is empty.", None)
    return items


def _openai_line(result: Result) -> Json:
    line = {"id": new_id("batch_req_"), "custom_id": result.custom_id}
    if result.body is None:
        message = f"The batch was {result.outcome} before this request ran."
        error = {"code": f"batch_{result.outcome}", "message": message}
        return line | {"response": None, "error": error}
    response = {"status_code": result.status, "request_id": new_id("req_"), "body": result.body}
    return line | {"response": response, "error": None}
