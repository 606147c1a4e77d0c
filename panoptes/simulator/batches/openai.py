"""OpenAI's Batch API, and the files that it reads and writes."""

import time
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from panoptes.simulator.apis.chat import CHAT
from panoptes.simulator.apis.responses import RESPONSES
from panoptes.simulator.batches.queue import WINDOW_S, Batch, Queue, Result, json_lines
from panoptes.simulator.errors import Rejection
from panoptes.simulator.exchange import Json, new_id

_DIALECTS = {"/v1/chat/completions": CHAT, "/v1/responses": RESPONSES}
_MAX_REQUESTS = 50_000
_MAX_BYTES = 200_000_000

_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class _Request(Struct):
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
        most = self._queue.provider.settings().batch_max_bytes or _MAX_BYTES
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
        given = msgspec.json.decode(raw, type=_Request)
        content = self._file(given.input_file_id)
        most = self._queue.provider.settings().batch_max_requests or _MAX_REQUESTS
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
        self._files[file_id] = json_lines(map(_line, results))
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


def _line(result: Result) -> Json:
    line = {"id": new_id("batch_req_"), "custom_id": result.custom_id}
    if result.body is None:
        message = f"The batch was {result.outcome} before this request ran."
        error = {"code": f"batch_{result.outcome}", "message": message}
        return line | {"response": None, "error": error}
    response = {"status_code": result.status, "request_id": new_id("req_"), "body": result.body}
    return line | {"response": response, "error": None}
