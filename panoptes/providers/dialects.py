"""The three APIs behind one face, for live calls and batches alike."""

from collections.abc import Iterable
from typing import Protocol

import msgspec
from msgspec.structs import replace

from panoptes.core.exchange import ModelResponse
from panoptes.core.messages import Request
from panoptes.core.models import Api, ModelSpec
from panoptes.providers import chat, messages, responses
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.errors import CallError
from panoptes.providers.headers import Headers, is_simulated, request_id, stated_limits
from panoptes.providers.wire import Document, ReportedError, storable


class Dialect(Protocol):
    ROUTE: str
    STREAMING: Document

    def body(self, request: Request, endpoint: Endpoint) -> Document: ...
    def read(self, document: Document, model: ModelSpec) -> ModelResponse: ...
    def assemble(self, events: Iterable[Document]) -> Document: ...


DIALECTS: dict[Api, Dialect] = {"messages": messages, "chat": chat, "responses": responses}


def encoded(request: Request, endpoint: Endpoint, *, stream: bool = False) -> bytes:
    dialect = DIALECTS[request.model.resolved_api]
    try:
        body = dialect.body(request, endpoint)
        return msgspec.json.encode(body | dialect.STREAMING if stream else body)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        message = f"the prompt, schema or options cannot be sent as JSON ({error})"
        raise CallError("fail_cell", "bad_request", message) from None


def answer_in(document: Document, model: ModelSpec) -> ModelResponse:
    """The answer that a successful reply holds. Neither SDK checks that there is one."""
    if document.get("error") or "error" in (document.get("type"), document.get("object")):
        raise ReportedError(document)
    return DIALECTS[model.resolved_api].read(storable(document), model)


def stamped(answer: ModelResponse, endpoint: Endpoint, headers: Headers) -> ModelResponse:
    """`answer` with what is known of it from outside its body."""
    return replace(
        answer,
        host=endpoint.origin.partition("://")[2],
        request_id=request_id(headers) or answer.request_id,
        simulated=is_simulated(headers),
        limits=stated_limits(headers),
    )
