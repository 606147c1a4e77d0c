"""OpenAI's Responses API."""

from collections.abc import Iterable

from msgspec import Struct

from panoptes.core.exchange import ModelResponse, StopReason, Usage
from panoptes.core.messages import Request
from panoptes.core.models import ModelSpec
from panoptes.providers import schemas
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.options import body_options
from panoptes.providers.wire import (
    Count,
    Document,
    ReportedError,
    UnusableReplyError,
    counted,
    present,
    shaped,
    usage_of,
)

ROUTE = "/responses"
STREAMING: Document = {"stream": True}

_INCOMPLETE: dict[str, StopReason] = {
    "max_output_tokens": "max_tokens",
    "content_filter": "blocked",
}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class _Part(Struct):
    type: str = ""
    text: str = ""
    refusal: str = ""
    logprobs: list[Document] | None = None
    annotations: list[Document] | None = None


class _Item(Struct):
    type: str
    content: list[_Part] | None = None
    summary: list[_Part] | None = None


class _Incomplete(Struct):
    reason: str | None = None


class _Response(Struct):
    status: str
    output: list[_Item]
    incomplete_details: _Incomplete | None = None
    id: str | None = None
    model: str | None = None
    service_tier: str | None = None


class _Details(Struct):
    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class _Usage(Struct):
    input_tokens: Count
    output_tokens: Count
    total_tokens: Count | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


def body(request: Request, endpoint: Endpoint) -> Document:
    model = request.model
    turns = ((message.role, message.text) for message in request.messages)
    sent = {
        "model": model.model_id,
        "input": [{"type": "message", "role": role, "content": text} for role, text in turns],
        "max_output_tokens": model.max_tokens,
        "store": False,  # or OpenAI keeps every answer for a month
        **body_options(model),
    }
    if request.system:
        sent["instructions"] = request.system
    if request.schema is not None:
        form = {"type": "json_schema", **schemas.for_openai(request.schema)}
        sent["text"] = schemas.beside(request, "text", form)
    return sent


def read(document: Document, model: ModelSpec) -> ModelResponse:
    response = shaped(document, _Response)
    if response.status not in ("completed", "incomplete"):
        raise UnusableReplyError("bad_reply", f"the response is {response.status}")
    said = [p for item in response.output if item.type == "message" for p in item.content or ()]
    thought = [
        part.text
        for item in response.output
        if item.type == "reasoning"
        for part in item.content or item.summary or ()
    ]
    text = "".join(part.text for part in said)
    refusal = "".join(part.refusal for part in said)
    counts = counted(document.get("usage"), _Usage)
    usage = _totals(counts) if counts else None
    raw_reason = (response.incomplete_details or _Incomplete()).reason or response.status
    return ModelResponse(
        text=text or refusal,
        stop_reason="refusal" if refusal else _stop_reason(response, raw_reason, usage, model),
        usage=usage,
        raw_stop_reason=raw_reason,
        reasoning="\n\n".join(thought) or None,
        model_version=response.model,
        service_tier=response.service_tier,
        request_id=response.id,
        extra=present(
            refusal=text and refusal,
            logprobs=[entry for part in said for entry in part.logprobs or ()],
            annotations=[entry for part in said for entry in part.annotations or ()],
            items=[i for i in document["output"] if i["type"] not in ("message", "reasoning")],
        ),
    )


def assemble(events: Iterable[Document]) -> Document:
    """A stream's last event holds the whole response."""
    for event in events:
        if event.get("type") in _LAST_EVENTS:
            return dict(event["response"])
        if event.get("type") == "error" or event.get("error"):
            raise ReportedError(event)
    raise UnusableReplyError("stream_cut", "the stream ended before the answer did")


def _stop_reason(
    response: _Response, raw_reason: str, usage: Usage | None, model: ModelSpec
) -> StopReason:
    if response.status == "incomplete":
        return _INCOMPLETE.get(raw_reason, "other")
    if usage and usage.output_tokens == model.max_tokens:
        return "max_tokens"  # llama.cpp says "completed" even then
    return "tool_use" if any(item.type == "function_call" for item in response.output) else "end"


def _totals(usage: _Usage) -> Usage | None:
    cache = usage.input_tokens_details or _Details()
    reasoning = (usage.output_tokens_details or _Details()).reasoning_tokens
    outputs = max(usage.output_tokens, (usage.total_tokens or 0) - usage.input_tokens)
    read, written = cache.cached_tokens, cache.cache_write_tokens
    return usage_of(usage.input_tokens, outputs, read, written, reasoning)
