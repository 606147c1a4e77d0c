"""OpenAI's Batch API, for Chat and Responses: a file of requests in, files of results out."""

from collections.abc import Container, Sequence
from urllib.parse import quote

import msgspec
from msgspec import Struct

from panoptes.core.messages import Request
from panoptes.providers.batches import (
    BatchClient,
    BatchState,
    Identified,
    Sighting,
    custom_id,
    for_whole_batch,
)
from panoptes.providers.errors import CallError, api_error
from panoptes.providers.wire import Document, parse, shaped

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


class OpenAIBatches(BatchClient):
    route = "/batches"
    max_requests = 50_000
    max_bytes = 199_000_000

    def line(self, token: str, position: int, request: Request) -> bytes:
        body = msgspec.Raw(self._session.encode(request))
        line = {"custom_id": custom_id(token, position), "method": "POST", "url": self._url}
        return msgspec.json.encode(line | {"body": body}) + b"\n"

    def submit(self, token: str, lines: Sequence[bytes]) -> str:
        with self._translating():
            reply = self._session.sdk.files.with_raw_response.create(
                file=(f"panoptes-{token}.jsonl", b"".join(lines)),
                purpose="batch",
                timeout=self._transfer_limit,
            )
            upload = shaped(parse(reply.content), Identified)
        order = {
            "input_file_id": upload.id,
            "endpoint": self._url,
            "completion_window": "24h",
            "metadata": {_LABEL: token},
        }
        return self._post(self.route, Identified, msgspec.json.encode(order), may_bill=True).id

    def find(
        self, token: str, size: int, after: str | None, known: Container[str] = ()
    ) -> Sighting | None:
        for batch in self._newer_than(after, _Batch, "after"):
            if (batch.metadata or {}).get(_LABEL) == token:
                return Sighting(batch.id, certain=True)
        return None

    def poll(self, batch_id: str) -> BatchState:
        batch = self._get(self._route(batch_id), _Batch)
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

    def _failure(self, batch: _Batch) -> CallError:
        problem = next(
            iter((batch.errors or _Errors()).data or ()), {"message": "the batch failed"}
        )
        outcome = self._session.outcome_of(api_error(problem, 400), self._model, {})
        if not isinstance(outcome, CallError):
            outcome = CallError("stop_model", "blocked", outcome.extra["message"])
        return for_whole_batch(outcome, str(problem.get("code")))

    @property
    def _url(self) -> str:
        return "/v1" + self._session.dialect.route
