"""Anthropic's Messages API."""

from collections import defaultdict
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

ROUTE = "/v1/messages"
STREAMING: Document = {"stream": True}

_STOP_REASONS: dict[str, StopReason] = {
    "end_turn": "end",
    "stop_sequence": "end",
    "max_tokens": "max_tokens",
    "model_context_window_exceeded": "max_tokens",
    "refusal": "refusal",
    "tool_use": "tool_use",
}


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""


class _Message(Struct):
    content: list[_Block]
    stop_reason: str
    id: str | None = None
    model: str | None = None


class _OutputDetails(Struct):
    thinking_tokens: Count | None = None


class _Usage(Struct):
    input_tokens: Count
    output_tokens: Count
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    output_tokens_details: _OutputDetails | None = None
    server_tool_use: Document | None = None
    service_tier: str | None = None
    speed: str | None = None


def body(request: Request, endpoint: Endpoint) -> Document:
    model = request.model
    turns = ((message.role, message.text) for message in request.messages)
    sent = {
        "model": model.model_id,
        "max_tokens": model.max_tokens,
        "messages": [{"role": role, "content": text} for role, text in turns],
        **body_options(model),
    }
    if request.system:
        cached = [{"type": "text", "text": request.system, "cache_control": {"type": "ephemeral"}}]
        sent["system"] = cached if model.cache else request.system
    if request.schema is not None:
        form = {"type": "json_schema", "schema": schemas.for_anthropic(request.schema)}
        sent["output_config"] = schemas.beside(request, "output_config", form)
    return sent


def read(document: Document, model: ModelSpec) -> ModelResponse:
    message = shaped(document, _Message)
    usage = counted(document.get("usage"), _Usage)
    blocks = document["content"]
    return ModelResponse(
        text="".join(block.text for block in message.content if block.type == "text"),
        stop_reason=_STOP_REASONS.get(message.stop_reason, "other"),
        usage=_totals(usage) if usage else None,
        raw_stop_reason=message.stop_reason,
        reasoning="\n\n".join(filter(None, (block.thinking for block in message.content))) or None,
        model_version=message.model,
        service_tier=("fast" if usage.speed == "fast" else usage.service_tier) if usage else None,
        request_id=message.id,
        extra=present(
            stop_details=document.get("stop_details"),
            stop_sequence=document.get("stop_sequence"),
            blocks=[block for block in blocks if block["type"] not in ("text", "thinking")],
            citations=[cited for block in blocks for cited in block.get("citations") or ()],
            server_tool_use=usage and present(**usage.server_tool_use or {}),
        ),
    )


def assemble(events: Iterable[Document]) -> Document:
    """The message that a stream spells out."""
    message: Document = {}
    blocks: dict[int, Document] = {}
    pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    for event in events:
        match event:
            case {"type": "error"} | {"error": dict()}:
                raise ReportedError(event)
            case {"type": "message_start", "message": dict(start)}:
                message = start
            case {"type": "content_block_start", "index": int(index), "content_block": dict(block)}:
                blocks[index] = block
            case {"type": "content_block_delta", "index": int(index), "delta": dict(delta)}:
                if "citation" in delta:
                    blocks[index]["citations"] = [
                        *(blocks[index].get("citations") or ()),
                        delta["citation"],
                    ]
                for field in delta.keys() & {"text", "thinking", "partial_json"}:
                    pieces[index, field].append(delta[field])
            case {"type": "message_delta", "delta": dict(delta)}:
                usage = (message.get("usage") or {}) | present(**event.get("usage") or {})
                message |= delta | {"usage": usage}
            case {"type": "message_stop"}:
                for (index, field), parts in pieces.items():
                    blocks[index][field] = blocks[index].get(field, "") + "".join(parts)
                return message | {"content": list(blocks.values())}
    raise UnusableReplyError("stream_cut", "the stream ended before the answer did")


def _totals(usage: _Usage) -> Usage | None:
    read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
    thinking = (usage.output_tokens_details or _OutputDetails()).thinking_tokens
    inputs = usage.input_tokens + read + written  # this API alone leaves the cached ones out
    return usage_of(inputs, usage.output_tokens, read, written, thinking)
