"""Anthropic's Messages API, live and in batches."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import astuple

from panoptes.core.exchange import ModelResponse, StopReason, Usage
from panoptes.core.messages import Image, Message, Part, Reasoning, Request, ToolCall, ToolResult
from panoptes.core.models import ModelSpec
from panoptes.providers.apis import schemas
from panoptes.providers.batches import (
    BatchClient,
    BatchState,
    Identified,
    Sighting,
    custom_id,
    position_of,
)
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.errors import CallError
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


def _body(request: Request, endpoint: Endpoint, stream: bool) -> Document:
    model = request.model
    sent = {
        "model": model.model_id,
        "max_tokens": model.max_tokens,
        "messages": [_message(message) for message in request.messages],
        **body_options(model),
    }
    if request.system:
        cached = [{"type": "text", "text": request.system, "cache_control": {"type": "ephemeral"}}]
        sent["system"] = cached if model.cache else request.system
    if request.schema is not None:
        schemas.check_unions(request.schema, endpoint.vendor.max_unions)
        form = {"type": "json_schema", "schema": schemas.for_anthropic(request.schema)}
        sent["output_config"] = schemas.beside(request, "output_config", form)
    tools = [
        {"name": tool.name, "description": tool.description, "input_schema": parameters_of(tool)}
        for tool in request.tools
    ]
    return with_tools(sent, tools) | present(stream=stream)


def _message(message: Message) -> Document:
    if message.is_text:
        return {"role": message.role, "content": message.text}
    results_first = sorted(message.parts, key=lambda part: not isinstance(part, ToolResult))
    return {"role": message.role, "content": list(filter(None, map(_block, results_first)))}


def _block(part: Part) -> Document | None:
    match part:
        case str() if part.strip():  # a blank block is refused
            return {"type": "text", "text": part}
        case Image():  # bytes are encoded as base64
            source = {"type": "base64", "media_type": part.media_type, "data": part.data}
            return {"type": "image", "source": source}
        case ToolCall():
            arguments = part.arguments if isinstance(part.arguments, dict) else {}
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}
        case ToolResult():
            return {"type": "tool_result", "tool_use_id": part.call_id, "content": part.text}
        case Reasoning(api="messages"):
            return part.block
    return None


def _read(document: Document, model: ModelSpec) -> ModelResponse:
    message = shaped(document, _Message)
    usage = counted(document.get("usage"), _Usage)
    blocks = document["content"]
    calls = tuple(
        tool_call(
            block.get("id"), block.get("name"), block.get("partial_json") or block.get("input")
        )
        for block in blocks
        if block["type"] == "tool_use"
    )
    thoughts = [block for block in blocks if block["type"] in ("thinking", "redacted_thinking")]
    return ModelResponse(
        text="".join(block.text for block in message.content if block.type == "text"),
        stop_reason=_STOP_REASONS.get(message.stop_reason, "other"),
        usage=_totals(usage) if usage else None,
        raw_stop_reason=message.stop_reason,
        reasoning="\n\n".join(filter(None, (block.thinking for block in message.content))) or None,
        billed_usd=stated_bill(document.get("usage")),
        model_version=word(document.get("model")),
        service_tier=("fast" if usage.speed == "fast" else usage.service_tier) if usage else None,
        request_id=word(document.get("id")),
        tool_calls=calls,
        reasoning_blocks=tuple(Reasoning("messages", block) for block in thoughts if calls),
        extra=present(
            stop_details=document.get("stop_details"),
            stop_sequence=document.get("stop_sequence"),
            blocks=[block for block in blocks if block["type"] not in ("text", "thinking")],
            citations=[cited for block in blocks for cited in block.get("citations") or ()],
            server_tool_use=usage and present(**usage.server_tool_use or {}),
        ),
    )


def _assemble(events: Iterable[Document]) -> Document:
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
                for field in delta.keys() & {"text", "thinking", "signature", "partial_json"}:
                    pieces[index, field].append(delta[field])
            case {"type": "message_delta", "delta": dict(delta)}:
                usage = (message.get("usage") or {}) | present(**event.get("usage") or {})
                message |= delta | {"usage": usage}
            case {"type": "message_stop"}:
                for (index, field), parts in pieces.items():
                    blocks[index][field] = (blocks[index].get(field) or "") + "".join(parts)
                return message | {"content": list(blocks.values())}
    raise UnusableReplyError("stream_cut", "the stream ended before the answer did")


def _totals(usage: _Usage) -> Usage | None:
    read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
    thinking = (usage.output_tokens_details or _OutputDetails()).thinking_tokens
    inputs = usage.input_tokens + read + written  # this API alone leaves the cached ones out
    return usage_of(inputs, usage.output_tokens, read, written, thinking)


MESSAGES = Dialect("/v1/messages", _body, _read, _assemble)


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


class AnthropicBatches(BatchClient):
    route = "/v1/messages/batches"
    max_requests = 100_000
    max_bytes = 255_000_000

    def line(self, token: str, position: int, request: Request) -> bytes:
        body = self._session.encode(request)
        return b'{"custom_id":"%s","params":%s}' % (custom_id(token, position).encode(), body)

    def submit(self, token: str, lines: Sequence[bytes]) -> str:
        content = b'{"requests":[%s]}' % b",".join(lines)
        return self._post(self.route, Identified, content, may_bill=True).id

    def find(
        self, token: str, size: int, after: str | None, known: Container[str] = ()
    ) -> Sighting | None:
        """A batch has no label here: its size makes it a candidate, and its results settle it."""
        candidate = None
        for batch in self._newer_than(after, _Batch, "after_id"):
            if batch.id in known or sum(astuple(batch.request_counts)) != size:
                continue
            if batch.processing_status != "ended":
                candidate = Sighting(batch.id, certain=False)
            elif self._is_ours(batch.id, token):
                return Sighting(batch.id, certain=True)
        return candidate

    def poll(self, batch_id: str) -> BatchState:
        batch = self._get(self._route(batch_id), _Batch)
        counts = batch.request_counts
        return BatchState(
            id=batch_id,
            status=batch.processing_status,
            ended=batch.processing_status == "ended",
            answered=counts.succeeded,
            failed=counts.errored + counts.canceled + counts.expired,
            # Not the batch's own `results_url`, which may be on another server.
            downloads=(self._route(batch_id, "/results"),),
        )

    def _is_ours(self, batch_id: str, token: str) -> bool:
        for line, _ in self._lines(self._route(batch_id, "/results")):
            if "custom_id" in line:
                return position_of(line, token) is not None
        raise CallError("retry", "bad_reply", f"the results of {batch_id} cannot be read")
