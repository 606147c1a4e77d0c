"""Anthropic's Message Batches."""

from collections.abc import Container, Iterator, Sequence
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import astuple

from panoptes.core.messages import Request
from panoptes.core.models import ModelSpec
from panoptes.providers.batching.desk import (
    Desk,
    Identified,
    Outcome,
    custom_id,
    position_of,
    unanswered,
)
from panoptes.providers.batching.states import BatchState, Result, Sighting
from panoptes.providers.dialects import encoded
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.errors import CallError
from panoptes.providers.headers import Headers
from panoptes.providers.sdks import anthropic_for
from panoptes.providers.wire import Document

_ROUTE = "/v1/messages/batches"


class _Counts(Struct):
    processing: int
    succeeded: int
    errored: int
    canceled: int
    expired: int


class _Batch(Struct):
    id: str
    processing_status: str
    request_counts: _Counts


class AnthropicBatches:
    most_requests = 100_000
    most_bytes = 255_000_000

    def __init__(self, model: ModelSpec, endpoint: Endpoint) -> None:
        self._desk = Desk(anthropic_for(endpoint), model, endpoint)

    def line(self, token: str, position: int, request: Request) -> bytes:
        body = encoded(request, self._desk.endpoint)
        return b'{"custom_id":"%s","params":%s}' % (custom_id(token, position).encode(), body)

    def newest(self) -> str | None:
        return self._desk.latest_id(_ROUTE)

    def submit(self, token: str, lines: Sequence[bytes]) -> str:
        content = b'{"requests":[%s]}' % b",".join(lines)
        return self._desk.post(_ROUTE, Identified, content, may_bill=True).id

    def find(
        self, token: str, size: int, after: str | None, known: Container[str] = ()
    ) -> Sighting | None:
        """A batch has no label here: its size makes it a candidate, and its results settle it."""
        candidate = None
        for batch in self._desk.newer_than(after, _ROUTE, _Batch, "after_id"):
            if batch.id in known or sum(astuple(batch.request_counts)) != size:
                continue
            if batch.processing_status != "ended":
                candidate = Sighting(batch.id, certain=False)
            elif self._is_ours(batch.id, token):
                return Sighting(batch.id, certain=True)
        return candidate

    def poll(self, batch_id: str) -> BatchState:
        batch = self._desk.get(_route(batch_id), _Batch)
        counts = batch.request_counts
        return BatchState(
            id=batch_id,
            status=batch.processing_status,
            ended=batch.processing_status == "ended",
            answered=counts.succeeded,
            failed=counts.errored + counts.canceled + counts.expired,
            downloads=(_route(batch_id, "/results"),),  # not `results_url`, which may be elsewhere
        )

    def results(self, state: BatchState, token: str) -> Iterator[Result]:
        return self._desk.results(state, token, self._outcome)

    def cancel(self, batch_id: str) -> None:
        self._desk.post(_route(batch_id, "/cancel"), Identified, b"{}")

    def _is_ours(self, batch_id: str, token: str) -> bool:
        for line, _ in self._desk.lines(_route(batch_id, "/results")):
            if "custom_id" in line:
                return position_of(line, token) is not None
        raise CallError("retry", "bad_reply", f"the results of {batch_id} cannot be read")

    def _outcome(self, line: Document, headers: Headers) -> Outcome | None:
        match line.get("result"):
            case {"type": "succeeded", "message": message}:
                return self._desk.answer(message, headers)
            case {"type": "errored", "error": error}:
                return self._desk.refusal(error, None, headers)
            case {"type": "canceled"}:
                return unanswered("cancelled")
            case {"type": "expired"}:
                return unanswered("expired")
        return None


def _route(batch_id: str, rest: str = "") -> str:
    return f"{_ROUTE}/{quote(batch_id, safe='')}{rest}"
