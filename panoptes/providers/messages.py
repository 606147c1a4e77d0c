"""Anthropic's Messages API."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from panoptes.core.calls import (
    BilledPass,
    Image,
    Message,
    ModelResponse,
    ModelSpec,
    Part,
    Reasoning,
    Request,
    StopReason,
    ToolCall,
    ToolResult,
    Usage,
)
from panoptes.providers import prompts
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.errors import withheld
from panoptes.providers.prompts import CLAUDE_MARK, marks_of
from panoptes.providers.vendors import body_options, has_long_cache, sets_sampling, with_tools
from panoptes.providers.wire import (
    Count,
    Dialect,
    Document,
    ReportedError,
    UnusableReplyError,
    counted,
    itemised,
    kept_blocks,
    marked,
    parameters_of,
    present,
    shaped,
    stated_bill,
    tool_call,
    usage_of,
    word,
)

_THOUGHTS = ("thinking", "redacted_thinking")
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


class _CacheWrites(Struct):
    ephemeral_1h_input_tokens: Count | None = None


class _Usage(Struct):
    """The counts of a reply, or of one of its `iterations`, which alone have a type and a model."""

    input_tokens: Count
    output_tokens: Count
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    output_tokens_details: _OutputDetails | None = None
    server_tool_use: Document | None = None
    service_tier: str | None = None
    speed: str | None = None
    cache_creation: _CacheWrites | None = None
    inference_geo: str | None = None
    iterations: "list[_Usage] | None" = None
    type: str = "message"
    model: str | None = None


def _body(request: Request, endpoint: Endpoint, stream: bool) -> Document:
    model = request.model
    marks, messages = marks_of(request), list(map(_message, request.messages))
    for number, message in enumerate(messages, 1):
        if number in marks:
            message["content"] = marked(message["content"], CLAUDE_MARK)
    sent = {
        "model": model.model_id,
        "max_tokens": model.max_tokens,
        "messages": messages,
        **body_options(model),
    }
    if request.system:
        sent["system"] = marked(request.system, CLAUDE_MARK) if 0 in marks else request.system
    if endpoint.has_own_routes and sets_sampling(model):  # these read no version from a header
        sent.setdefault("anthropic_version", endpoint.vendor.sampling_version)
    if request.schema is not None:
        prompts.check_unions(request.schema, endpoint.vendor.max_unions)
        form = {"type": "json_schema", "schema": prompts.for_anthropic(request.schema)}
        sent["output_config"] = prompts.beside(request, "output_config", form)
    tools = [
        {"name": tool.name, "description": tool.description, "input_schema": parameters_of(tool)}
        for tool in request.tools
    ]
    if tools and 0 in marks and not request.system:
        tools = marked(tools, CLAUDE_MARK)
    return with_tools(sent, tools) | present(stream=stream)


def _message(message: Message) -> Document:
    if message.is_text:
        return {"role": message.role, "content": message.text}
    kept = kept_blocks(message, "messages")
    if any(block.get("type") not in _THOUGHTS for block in kept):  # the whole turn, as it came
        return {"role": message.role, "content": kept}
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
    if message.stop_reason == "schema_enforcement_failed":
        raise withheld(message.stop_reason)
    usage = counted(document.get("usage"), _Usage)
    blocks = document["content"]
    calls = tuple(
        tool_call(
            block.get("id"), block.get("name"), block.get("partial_json") or block.get("input")
        )
        for block in blocks
        if block["type"] == "tool_use"
    )
    passes = (usage and usage.iterations) or ()
    fell_back = any(each.type == "fallback_message" for each in passes)
    fell_back |= any(block["type"] == "fallback" for block in blocks)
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
        reasoning_blocks=_to_send_back(blocks, calls),
        stand_in="fallback" if fell_back else None,
        charges=_charges(usage, model) if usage else (),
        extra=present(
            stop_details=document.get("stop_details"),
            stop_sequence=document.get("stop_sequence"),
            blocks=[block for block in blocks if block["type"] not in ("text", "thinking")],
            citations=[cited for block in blocks for cited in block.get("citations") or ()],
            server_tool_use=usage and present(**usage.server_tool_use or {}),
        ),
    )


def _to_send_back(blocks: list[Document], calls: tuple[ToolCall, ...]) -> tuple[Reasoning, ...]:
    """Return the thinking of a turn that calls tools, which must go back in its place.

    Thinking that comes first needs nothing else. If any comes later, every block is kept.
    """
    if not calls:
        return ()
    kept = [block for block in blocks if block["type"] in _THOUGHTS]
    if kept != blocks[: len(kept)]:
        written = iter(calls)  # in a stream, a call's arguments came in pieces
        whole = (_block(next(written)) if b["type"] == "tool_use" else b for b in blocks)
        kept = [block for block in whole if block and block.get("text", "-").strip()]
    return tuple(Reasoning("messages", block) for block in kept)


def _charges(usage: _Usage, model: ModelSpec) -> tuple[BilledPass, ...]:
    """Return the bill. The top-level counts leave out compaction, and other models' passes."""
    passes = usage.iterations or []
    kinds = {each.type for each in passes}
    has_other_models = bool(kinds - {"message", "compaction"})
    charges = []
    for each in passes if kinds - {"message"} else [usage]:
        long_writes = (each.cache_creation or _CacheWrites()).ephemeral_1h_input_tokens
        if long_writes is None and has_long_cache(model):
            long_writes = each.cache_creation_input_tokens
        is_other = has_other_models and each.model not in (None, model.model_id)
        charge = BilledPass(
            _totals(each) or Usage(),
            model=f"{model.provider}/{each.model}" if is_other else None,
            long_cache_tokens=long_writes or 0,
            regional=usage.inference_geo == "us",
        )
        charges.append(charge)
    return itemised(*charges)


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


def _usage(counts: object) -> Usage | None:
    usage = counted(counts, _Usage)
    return _totals(usage) if usage else None


MESSAGES = Dialect("/v1/messages", _body, _read, _assemble, _usage)
