"""OpenAI's Batch API, for Chat and Responses: a file of requests in, files of results out."""

from collections.abc import Container, Iterator, Sequence
from urllib.parse import quote

import msgspec
from msgspec import Struct

from panoptes.core.messages import Request
from panoptes.core.models import ModelSpec
from panoptes.providers.batching.desk import (
    Desk,
    Identified,
    Outcome,
    custom_id,
    for_whole_batch,
    unanswered,
)
from panoptes.providers.batching.states import BatchState, Result, Sighting
from panoptes.providers.dialects import DIALECTS, encoded
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.errors import CallError
from panoptes.providers.headers import Headers
from panoptes.providers.sdks import openai_for
from panoptes.providers.wire import Document, parse, shaped

_ROUTE = "/batches"
_LABEL = "panoptes"
_ENDED = ("completed", "failed", "expired", "cancelled")


class _Counts(Struct):
    completed: int = 0
    failed: int = 0


class _Errors(Struct):
    data: list[Document] | None = None


class _Batch(Struct):
    id: str
    status: str
    metadata: Document | None = None
    request_counts: _Counts | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: _Errors | None = None


class OpenAIBatches:
    most_requests = 50_000
    most_bytes = 199_000_000

    def __init__(self, model: ModelSpec, endpoint: Endpoint) -> None:
        self._desk = Desk(openai_for(endpoint), model, endpoint)
        self._url = "/v1" + DIALECTS[model.resolved_api].ROUTE

    def line(self, token: str, position: int, request: Request) -> bytes:
        body = msgspec.Raw(encoded(request, self._desk.endpoint))
        line = {"custom_id": custom_id(token, position), "method": "POST", "url": self._url}
        return msgspec.json.encode(line | {"body": body}) + b"\n"

    def newest(self) -> str | None:
        return self._desk.latest_id(_ROUTE)

    def submit(self, token: str, lines: Sequence[bytes]) -> str:
        desk = self._desk
        with desk.translating():
            reply = desk.sdk.files.with_raw_response.create(
                file=(f"panoptes-{token}.jsonl", b"".join(lines)),
                purpose="batch",
                timeout=desk.model.timeout,
            )
            upload = shaped(parse(reply.content), Identified)
        order = {
            "input_file_id": upload.id,
            "endpoint": self._url,
            "completion_window": "24h",
            "metadata": {_LABEL: token},
        }
        return desk.post(_ROUTE, Identified, msgspec.json.encode(order), may_bill=True).id

    def find(
        self, token: str, size: int, after: str | None, known: Container[str] = ()
    ) -> Sighting | None:
        for batch in self._desk.newer_than(after, _ROUTE, _Batch, "after"):
            if (batch.metadata or {}).get(_LABEL) == token:
                return Sighting(batch.id, certain=True)
        return None

    def poll(self, batch_id: str) -> BatchState:
        batch = self._desk.get(f"{_ROUTE}/{quote(batch_id, safe='')}", _Batch)
        counts = batch.request_counts or _Counts()
        files = filter(None, (batch.output_file_id, batch.error_file_id))
        return BatchState(
            id=batch_id,
            status=batch.status,
            ended=batch.status in _ENDED,
            answered=counts.completed,
            failed=counts.failed,
            downloads=tuple(f"/files/{quote(file, safe='')}/content" for file in files),
            failure=self._failure(batch) if batch.status == "failed" else None,
        )

    def results(self, state: BatchState, token: str) -> Iterator[Result]:
        return self._desk.results(state, token, self._outcome)

    def cancel(self, batch_id: str) -> None:
        self._desk.post(f"{_ROUTE}/{quote(batch_id, safe='')}/cancel", Identified, b"{}")

    def _failure(self, batch: _Batch) -> CallError:
        problem = next(
            iter((batch.errors or _Errors()).data or ()), {"message": "the batch failed"}
        )
        outcome = self._desk.refusal(problem, 400, {})
        if not isinstance(outcome, CallError):
            outcome = CallError("stop_model", "blocked", outcome.extra["message"])
        return for_whole_batch(outcome, str(problem.get("code")))

    def _outcome(self, line: Document, headers: Headers) -> Outcome | None:
        match line:
            case {"response": {"status_code": int(status), "body": body, **rest}}:
                if isinstance(request_id := rest.get("request_id"), str):
                    headers = {**headers, "x-request-id": request_id}
                if status == 200:
                    return self._desk.answer(body, headers)
                return self._desk.refusal(body, status, headers)
            case {"error": {"code": "batch_expired" | "batch_cancelled" as code}}:
                return unanswered(code.removeprefix("batch_"))
            case {"error": dict(error)}:
                return self._desk.refusal(error, None, headers)
        return None
