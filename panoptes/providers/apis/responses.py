"""OpenAI's Responses API."""

import re
from collections.abc import Iterable, Iterator

from msgspec import Struct

from panoptes.core.exchange import ModelResponse, StopReason, Usage
from panoptes.core.messages import Image, Message, Reasoning, Request, ToolCall, ToolResult
from panoptes.core.models import ModelSpec
from panoptes.providers.apis import schemas
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.options import body_options, with_tools
from panoptes.providers.wire import (
    Count,
    Dialect,
    Document,
    ReportedError,
    UnusableReplyError,
    counted,
    parameters_of,
    present,
    shaped,
    stated_bill,
    tool_call,
    usage_of,
    word,
)

_INCOMPLETE: dict[str, StopReason] = {
    "max_output_tokens": "max_tokens",
    "content_filter": "blocked",
}
_NEVER_REASONS = re.compile("(ft:|chat)?gpt-[34]")  # these refuse a request for their reasoning
_SENT_BACK = ("type", "id", "summary", "content", "encrypted_content")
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


def _body(request: Request, endpoint: Endpoint, stream: bool) -> Document:
    model = request.model
    sent = {
        "model": model.model_id,
        "input": [item for message in request.messages for item in _items(message)],
        "max_output_tokens": model.max_tokens,
        "store": False,  # or OpenAI keeps every answer for a month
        **body_options(model),
    }
    if request.system:
        sent["instructions"] = request.system
    if request.schema is not None:
        form = {"type": "json_schema", **schemas.for_openai(request.schema)}
        sent["text"] = schemas.beside(request, "text", form)
    tools = [
        {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": parameters_of(tool),
            "strict": False,  # as in the other APIs; here the default makes every argument required
        }
        for tool in request.tools
    ]
    if tools and not _NEVER_REASONS.match(model.model_id):
        # Nothing is stored, so reasoning can go back only as this.
        sent["include"] = sorted({*sent.get("include", ()), "reasoning.encrypted_content"})
    return with_tools(sent, tools) | present(stream=stream)


def _items(message: Message) -> Iterator[Document]:
    """Reasoning and tools' results come before what was said, and tool calls after it."""
    content: list[Document] = []
    calls: list[Document] = []
    for part in message.parts:
        match part:
            case str() if part:
                content.append({"type": "input_text", "text": part})
            case Image():
                content.append({"type": "input_image", "image_url": part.url, "detail": "auto"})
            case ToolCall():
                call = {"call_id": part.id, "name": part.name, "arguments": part.arguments_text}
                calls.append({"type": "function_call", **call})
            case ToolResult():
                yield {"type": "function_call_output", "call_id": part.call_id, "output": part.text}
            case Reasoning(api="responses"):
                yield part.block
    if content or message.is_text:
        has_image = any(isinstance(part, Image) for part in message.parts)
        said = content if has_image else message.text
        yield {"type": "message", "role": message.role, "content": said}
    yield from calls


def _read(document: Document, model: ModelSpec) -> ModelResponse:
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
    items = document["output"]
    calls = tuple(
        tool_call(item.get("call_id"), item.get("name"), item.get("arguments"))
        for item in items
        if item["type"] == "function_call"
    )
    # An item that is only an id would be looked for in a store that does not have it.
    thoughts = [
        {name: item[name] for name in _SENT_BACK if item.get(name) is not None}
        for item in items
        if item["type"] == "reasoning" and (item.get("encrypted_content") or item.get("content"))
    ]
    return ModelResponse(
        text=text or refusal,
        stop_reason="refusal" if refusal else _stop_reason(response, raw_reason, usage, model),
        usage=usage,
        raw_stop_reason=raw_reason,
        reasoning="\n\n".join(thought) or None,
        billed_usd=stated_bill(document.get("usage")),
        model_version=word(document.get("model")),
        service_tier=word(document.get("service_tier")),
        request_id=word(document.get("id")),
        tool_calls=calls,
        reasoning_blocks=tuple(Reasoning("responses", item) for item in thoughts if calls),
        extra=present(
            refusal=text and refusal,
            logprobs=[entry for part in said for entry in part.logprobs or ()],
            annotations=[entry for part in said for entry in part.annotations or ()],
            items=[i for i in items if i["type"] not in ("message", "reasoning")],
        ),
    )


def _assemble(events: Iterable[Document]) -> Document:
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


RESPONSES = Dialect("/responses", _body, _read, _assemble)
