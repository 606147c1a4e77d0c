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
from panoptes.simulator.exchange import Json, Rejection, SimulatedApi, Vendor, new_id
from panoptes.simulator.faults import (
    FREE,
    LOSSES,
    PAID,
    broken_reply,
    error_reply,
    json_reply,
    rejection,
)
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


class ItemResult(Struct, frozen=True):
    """What became of one request in a batch."""

    custom_id: str
    outcome: Outcome
    status: int = 200
    body: Json | None = None


class SimulatedBatch(Struct):
    """One batch of either vendor: its requests and, once it has ended, their results."""

    id: str
    dialect: SimulatedApi
    items: dict[str, bytes]  # each request's body, by its custom id
    details: Json = {}  # what only one vendor keeps
    created_at: float = msgspec.field(default_factory=time.time)
    cancelled_at: float | None = None
    ended_at: float | None = None
    ending: Ending | None = None
    results: list[ItemResult] = []

    def count(self, *outcomes: Outcome) -> int:
        """Count the results that have any of these outcomes."""
        return sum(result.outcome in outcomes for result in self.results)


class BatchQueue:
    """One vendor's batches."""

    def __init__(self, provider: Provider, vendor: Vendor) -> None:
        self.provider = provider
        self.vendor: Vendor = vendor
        self._batches: dict[str, SimulatedBatch] = {}

    def add(self, batch: SimulatedBatch) -> None:
        """Accept a batch, and schedule its completion after `batch_delay`, if that is set."""
        self._batches[batch.id] = batch
        self.provider.ledger.batches += 1
        if (delay := self.provider.settings().batch_delay) is not None:
            asyncio.get_running_loop().call_later(delay, self._end, batch, "completed")

    def find(self, batch_id: str) -> SimulatedBatch:
        """Return the batch with this id, or raise a 404."""
        if batch_id not in self._batches:
            raise Rejection(self.vendor, "not_found", f"No batch has the id {batch_id}.")
        return self._batches[batch_id]

    def cancel(self, batch: SimulatedBatch) -> None:
        """Cancel a batch just after the reply, which, as at the vendors, says only "cancelling"."""
        batch.cancelled_at = batch.cancelled_at or time.time()
        asyncio.get_running_loop().call_soon(self._end, batch, "cancelled")

    def end_all(self, ending: Ending) -> None:
        """End every open batch in the given way."""
        for batch in self._batches.values():
            self._end(batch, ending)

    def page(
        self, after: str | None, limit: str, describe: Callable[[SimulatedBatch], Json]
    ) -> Json:
        """Return one page of the list of batches, newest first, starting after the id `after`."""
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
        """Return a route that checks the API key, injects any fault for `stage`, and calls `act`.

        If `act` returns bytes, they are sent as a file.
        """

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

    def _end(self, batch: SimulatedBatch, ending: Ending) -> None:
        """End a batch: answer all its requests, or only a share if it is cancelled or expires."""
        if batch.ending:
            return
        settings = self.provider.settings()
        order = list(batch.items)
        Random(settings.seed).shuffle(order)
        share = 1 if ending == "completed" else settings.batch_progress
        reached = round(len(order) * share)
        batch.results = [self._run(batch, custom_id) for custom_id in order[:reached]]
        if ending != "completed":
            batch.results += [ItemResult(custom_id, ending) for custom_id in order[reached:]]
        batch.ending, batch.ended_at = ending, time.time()

    def _run(self, batch: SimulatedBatch, custom_id: str) -> ItemResult:
        """Answer and bill one request of a batch, or return the error that it meets."""
        provider, raw = self.provider, batch.items[custom_id]
        try:
            question = batch.dialect.read_request(raw)
            provider.check(self.vendor, question, raw)
            if fault := provider.fault("call", FREE, question):
                if fault.kind == "expired":
                    return ItemResult(custom_id, "expired")
                raise rejection(fault, self.vendor, question.model)
        except Rejection as error:
            return ItemResult(custom_id, "errored", error.status, error.body())
        answer = provider.sell(
            question, provider.fault("call", PAID - LOSSES, question), batch=True
        )
        return ItemResult(custom_id, "succeeded", body=batch.dialect.body(answer))


async def _payload(request: web.Request) -> bytes:
    """Return a request's body or, if it is a form, the file in it."""
    if request.content_type != "multipart/form-data":
        return await request.read()
    upload = (await request.post()).get("file")
    return upload.file.read() if isinstance(upload, web.FileField) else b""


def json_lines(lines: Iterable[Json]) -> bytes:
    """Return some values as JSON Lines."""
    return msgspec.json.Encoder().encode_lines(lines)


class _AnthropicItem(Struct):
    """One request in a Message Batch."""

    custom_id: Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_-]{1,64}\Z")]
    params: msgspec.Raw


class _AnthropicRequest(Struct):
    """The body that creates a Message Batch."""

    requests: Annotated[list[_AnthropicItem], Meta(min_length=1)]


class AnthropicBatchRoutes:
    """The routes of Anthropic's Message Batches API."""

    def __init__(self, queue: BatchQueue) -> None:
        self._queue = queue

    def routes(self) -> list[web.RouteDef]:
        """Return the routes of Anthropic's batch API."""
        route = self._queue.route
        return [
            route("POST", _ANTHROPIC_ROOT, self._create, "batch"),
            route("GET", _ANTHROPIC_ROOT, self._list),
            route("GET", _ANTHROPIC_ROOT + "/{id}", self._retrieve),
            route("POST", _ANTHROPIC_ROOT + "/{id}/cancel", self._cancel),
            route("GET", _ANTHROPIC_ROOT + "/{id}/results", self._results),
        ]

    def _create(self, request: web.Request, raw: bytes) -> Json:
        """Check a batch's requests, queue it, and return its description."""
        settings = self._queue.provider.settings()
        if len(raw) > (settings.batch_max_bytes or _ANTHROPIC_MAX_BYTES):
            raise Rejection("anthropic", "too_large")
        given = msgspec.json.decode(raw, type=_AnthropicRequest).requests
        if len(given) > (most := settings.batch_max_requests or _ANTHROPIC_MAX_REQUESTS):
            raise Rejection("anthropic", "bad_request", f"A batch holds at most {most} requests.")
        items = {item.custom_id: bytes(item.params) for item in given}
        if len(items) < len(given):
            raise Rejection(
                "anthropic", "bad_request", "Each custom_id must be unique in its batch."
            )
        batch = SimulatedBatch(new_id("msgbatch_"), MESSAGES, items)
        self._queue.add(batch)
        return _describe_for_anthropic(request, batch)

    def _list(self, request: web.Request, _: bytes) -> Json:
        """Answer with one page of the batches."""
        query = request.query
        return self._queue.page(
            query.get("after_id"),
            query.get("limit", "20"),
            partial(_describe_for_anthropic, request),
        )

    def _retrieve(self, request: web.Request, _: bytes) -> Json:
        """Answer with one batch's state."""
        return _describe_for_anthropic(request, self._queue.find(request.match_info["id"]))

    def _cancel(self, request: web.Request, _: bytes) -> Json:
        """Cancel a batch that has not ended, and answer with its state."""
        batch = self._queue.find(request.match_info["id"])
        if batch.ending:
            raise Rejection("anthropic", "bad_request", "This batch has already ended.")
        self._queue.cancel(batch)
        return _describe_for_anthropic(request, batch)

    def _results(self, request: web.Request, _: bytes) -> bytes:
        """Return an ended batch's results as JSON Lines."""
        batch = self._queue.find(request.match_info["id"])
        if not batch.ending:
            raise Rejection("anthropic", "bad_request", "This batch has no results yet.")
        return json_lines(map(_anthropic_line, batch.results))


def _anthropic_line(result: ItemResult) -> Json:
    """Return one request's result as a line of Anthropic's results file."""
    outcome = {
        "succeeded": {"type": "succeeded", "message": result.body},
        "errored": {"type": "errored", "error": result.body},
        "cancelled": {"type": "canceled"},
        "expired": {"type": "expired"},
    }[result.outcome]
    return {"custom_id": result.custom_id, "result": outcome}


def _describe_for_anthropic(request: web.Request, batch: SimulatedBatch) -> Json:
    """Return a batch's status and counts as Anthropic's API gives them."""
    open_status = "canceling" if batch.cancelled_at else "in_progress"
    results_url = f"http://{request.host}{_ANTHROPIC_ROOT}/{batch.id}/results"
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": "ended" if batch.ending else open_status,
        "request_counts": {
            "processing": len(batch.items) - len(batch.results),
            "succeeded": batch.count("succeeded"),
            "errored": batch.count("errored"),
            "canceled": batch.count("cancelled"),
            "expired": batch.count("expired"),
        },
        "created_at": _as_datetime(batch.created_at),
        "expires_at": _as_datetime(batch.created_at + WINDOW_S),
        "cancel_initiated_at": _as_datetime(batch.cancelled_at),
        "ended_at": _as_datetime(batch.ended_at),
        "archived_at": None,
        "results_url": results_url if batch.ending else None,
    }


def _as_datetime(seconds: float | None) -> datetime | None:
    """Return a Unix time as a time in UTC, or `None` for `None`."""
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


class _OpenAIRequest(Struct):
    """The body that creates an OpenAI batch."""

    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/responses"]
    completion_window: Literal["24h"]
    metadata: Annotated[_Metadata, Meta(max_length=16)] | None = None


class _OpenAIItem(Struct):
    """One line of an OpenAI batch's input file."""

    custom_id: str
    method: Literal["POST"]
    url: str
    body: msgspec.Raw


class _NamedModel(Struct):
    """The model that a request's body names, read without the rest."""

    model: str


class _InvalidFileError(Exception):
    """A batch's input file is invalid. The arguments are a code, a message and a line number."""


class OpenAIBatchRoutes:
    """The routes of OpenAI's Batch API, and the files that it reads and writes."""

    def __init__(self, queue: BatchQueue) -> None:
        self._queue = queue
        self._files: dict[str, bytes] = {}

    def routes(self) -> list[web.RouteDef]:
        """Return the routes of OpenAI's file and batch APIs."""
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
        """Store an uploaded file, and return its description."""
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
        """Return the content of a stored file, or raise a 404."""
        if file_id not in self._files:
            raise Rejection("openai", "not_found", f"No file has the id {file_id}.")
        return self._files[file_id]

    def _download(self, request: web.Request, _: bytes) -> bytes:
        """Answer with a file's content."""
        return self._file(request.match_info["id"])

    def _delete(self, request: web.Request, _: bytes) -> Json:
        """Delete a file, and answer that it is gone."""
        self._file(file_id := request.match_info["id"])
        del self._files[file_id]
        return {"id": file_id, "object": "file", "deleted": True}

    def _create(self, _: web.Request, raw: bytes) -> Json:
        """Queue a batch from an uploaded file, and return its description."""
        given = msgspec.json.decode(raw, type=_OpenAIRequest)
        content = self._file(given.input_file_id)
        most = self._queue.provider.settings().batch_max_requests or _OPENAI_MAX_REQUESTS
        batch = SimulatedBatch(
            new_id("batch_"), _DIALECTS[given.endpoint], {}, msgspec.to_builtins(given)
        )
        # A bad file is taken, and its batch is seen to have failed only when next looked at.
        accepted = self._describe(batch) | {"status": "validating"}
        try:
            batch.items = _read_batch_file(content, given.endpoint, most)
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
        """Answer with one page of the batches."""
        query = request.query
        return self._queue.page(query.get("after"), query.get("limit", "20"), self._describe)

    def _retrieve(self, request: web.Request, _: bytes) -> Json:
        """Answer with one batch's state."""
        return self._describe(self._queue.find(request.match_info["id"]))

    def _cancel(self, request: web.Request, _: bytes) -> Json:
        """Cancel a batch that has not finished, and answer with its state."""
        batch = self._queue.find(request.match_info["id"])
        if batch.ending not in (None, "cancelled"):
            raise Rejection("openai", "bad_request", "This batch has already ended.", status=409)
        self._queue.cancel(batch)
        return self._describe(batch)

    def _describe(self, batch: SimulatedBatch) -> Json:
        """Return a batch as OpenAI's API gives it, writing its results if it has just ended."""
        if batch.ended_at and "output_file_id" not in batch.details:
            succeeded = [each for each in batch.results if each.outcome == "succeeded"]
            others = [each for each in batch.results if each.outcome != "succeeded"]
            batch.details |= {
                f"{batch.ending}_at": int(batch.ended_at),
                "output_file_id": self._write_results(succeeded),
                "error_file_id": self._write_results(others),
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

    def _write_results(self, results: list[ItemResult]) -> str | None:
        """Store results as a file and return its id, or `None` if there are none."""
        if not results:
            return None
        file_id = new_id("file-")
        self._files[file_id] = json_lines(map(_openai_line, results))
        return file_id


def _read_batch_file(content: bytes, endpoint: str, most: int) -> dict[str, bytes]:
    """Return each request's body in an input file by its custom id, or raise if one is invalid."""
    items: dict[str, bytes] = {}
    models = set()
    for number, text in enumerate(content.splitlines(), 1):
        try:
            line = msgspec.json.decode(text, type=_OpenAIItem)
            models.add(msgspec.json.decode(line.body, type=_NamedModel).model)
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


def _openai_line(result: ItemResult) -> Json:
    """Return one request's result as a line of OpenAI's output or error file."""
    line = {"id": new_id("batch_req_"), "custom_id": result.custom_id}
    if result.body is None:
        message = f"The batch was {result.outcome} before this request ran."
        error = {"code": f"batch_{result.outcome}", "message": message}
        return line | {"response": None, "error": error}
    response = {"status_code": result.status, "request_id": new_id("req_"), "body": result.body}
    return line | {"response": response, "error": None}
