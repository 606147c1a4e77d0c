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
from panoptes.providers import prompts, wire
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.errors import withheld_error
from panoptes.providers.prompts import CLAUDE_MARK
from panoptes.providers.vendors import body_options, has_long_cache, sets_sampling
from panoptes.providers.wire import Count, Document, ReportedError, non_empty

_THOUGHTS = ("thinking", "redacted_thinking")
_STOP_REASONS: dict[str, StopReason] = {
    "end_turn": "end",
    "stop_sequence": "end",
    "max_tokens": "max_tokens",
    "model_context_window_exceeded": "max_tokens",
    "refusal": "refusal",
    "tool_use": "tool_use",
}


class _ContentBlock(Struct):
    """One block of a reply's content, as far as it is read."""

    type: str
    text: str = ""
    thinking: str = ""


class _MessagesReply(Struct):
    """A whole reply, as far as it must be valid."""

    content: list[_ContentBlock]
    stop_reason: str


class _OutputDetails(Struct):
    """How many of a reply's output tokens were thinking."""

    thinking_tokens: Count | None = None


class _CacheWrites(Struct):
    """How many input tokens were written to the cache for an hour."""

    ephemeral_1h_input_tokens: Count | None = None


class _MessagesUsage(Struct):
    """The token counts of a Messages reply, or of one of the passes in its `iterations`.

    Only a pass has a type and a model.
    """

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
    iterations: "list[_MessagesUsage] | None" = None
    type: str = "message"
    model: str | None = None

    @property
    def tier(self) -> str | None:
        """The service tier that the call is priced at. Fast mode counts as one."""
        return "fast" if self.speed == "fast" else self.service_tier

    def totals(self) -> Usage | None:
        """Return these counts as a `Usage`, or `None` if they are all zero."""
        read, written = self.cache_read_input_tokens or 0, self.cache_creation_input_tokens or 0
        thinking = (self.output_tokens_details or _OutputDetails()).thinking_tokens
        inputs = self.input_tokens + read + written  # this API alone leaves the cached ones out
        return wire.usage_of(inputs, self.output_tokens, read, written, thinking)


def _request_body(request: Request, endpoint: Endpoint, stream: bool) -> Document:
    """Return the JSON body of the request, which asks for a stream if `stream` is set."""
    model = request.model
    marks, messages = prompts.marks_of(request), list(map(_write_message, request.messages))
    for number, message in enumerate(messages, 1):
        if number in marks:
            message["content"] = prompts.with_mark(message["content"], CLAUDE_MARK)
    sent = {
        "model": model.model_id,
        "max_tokens": model.max_tokens,
        "messages": messages,
        **body_options(model),
    }
    if request.system:
        sent["system"] = (
            prompts.with_mark(request.system, CLAUDE_MARK) if 0 in marks else request.system
        )
    if endpoint.has_own_routes and sets_sampling(model):  # these read no version from a header
        sent.setdefault("anthropic_version", endpoint.vendor.sampling_version)
    if request.schema is not None:
        form = prompts.anthropic_format(request.schema, endpoint.vendor.max_unions)
        sent = prompts.with_format(sent, "output_config", form, "format")
    tools = [
        {
            "name": tool.name,
            "description": tool.description,
            "input_schema": prompts.parameters_of(tool),
        }
        for tool in request.tools
    ]
    if tools and 0 in marks and not request.system:
        tools = prompts.with_mark(tools, CLAUDE_MARK)
    return prompts.with_tools(sent, tools) | non_empty(stream=stream)


def _write_message(message: Message) -> Document:
    """Return one turn of a conversation as the API's message."""
    if message.is_text:
        return {"role": message.role, "content": message.text}
    kept = prompts.kept_blocks(message, "messages")
    if any(block.get("type") not in _THOUGHTS for block in kept):  # the whole turn, as it came
        return {"role": message.role, "content": kept}
    results_first = sorted(message.parts, key=lambda part: not isinstance(part, ToolResult))
    return {"role": message.role, "content": list(filter(None, map(_write_block, results_first)))}


def _write_block(part: Part) -> Document | None:
    """Return one part of a turn as a content block, or `None` if it is not to be sent."""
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


def _read_answer(document: Document, model: ModelSpec) -> ModelResponse:
    """Return the answer in a whole reply, or raise if it holds no usable one."""
    message = wire.convert_reply(document, _MessagesReply)
    if message.stop_reason == "schema_enforcement_failed":
        raise withheld_error(message.stop_reason)
    usage = wire.convert_or_none(document.get("usage"), _MessagesUsage)
    blocks = document["content"]
    calls = tuple(
        wire.tool_call(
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
        usage=usage.totals() if usage else None,
        raw_stop_reason=message.stop_reason,
        reasoning="\n\n".join(filter(None, (block.thinking for block in message.content))) or None,
        service_tier=usage.tier if usage else None,
        tool_calls=calls,
        reasoning_blocks=_blocks_to_send_back(blocks, calls),
        stand_in="fallback" if fell_back else None,
        charges=_charges(usage, model) if usage else (),
        extra=non_empty(
            stop_details=document.get("stop_details"),
            stop_sequence=document.get("stop_sequence"),
            blocks=[block for block in blocks if block["type"] not in ("text", "thinking")],
            citations=[cited for block in blocks for cited in block.get("citations") or ()],
            server_tool_use=usage and non_empty(**usage.server_tool_use or {}),
        ),
    )


def _blocks_to_send_back(
    blocks: list[Document], calls: tuple[ToolCall, ...]
) -> tuple[Reasoning, ...]:
    """Return the thinking blocks that later requests must repeat, if the turn calls tools.

    If any thinking follows other content, every block is kept, to preserve their order.
    """
    if not calls:
        return ()
    kept = [block for block in blocks if block["type"] in _THOUGHTS]
    if kept != blocks[: len(kept)]:
        written = iter(calls)  # in a stream, a call's arguments came in pieces
        whole = (_write_block(next(written)) if b["type"] == "tool_use" else b for b in blocks)
        kept = [block for block in whole if block and block.get("text", "-").strip()]
    return tuple(Reasoning("messages", block) for block in kept)


def _charges(usage: _MessagesUsage, model: ModelSpec) -> tuple[BilledPass, ...]:
    """Return the items of a reply's bill, or `()` if its top-level token counts cover it all.

    Those counts leave out compaction, and other models' passes.
    """
    passes = usage.iterations or []
    kinds = {each.type for each in passes}
    has_other_models = bool(kinds - {"message", "compaction"})
    if not kinds - {"message"}:
        passes = [usage]
    charges = []
    for each in passes:
        long_writes = (each.cache_creation or _CacheWrites()).ephemeral_1h_input_tokens
        if long_writes is None and has_long_cache(model):
            long_writes = each.cache_creation_input_tokens
        is_other = has_other_models and each.model not in (None, model.model_id)
        charge = BilledPass(
            each.totals() or Usage(),
            model=f"{model.provider}/{each.model}" if is_other else None,
            long_cache_tokens=long_writes or 0,
            regional=usage.inference_geo == "us",
        )
        charges.append(charge)
    return wire.itemised(*charges)


def _assemble_stream(events: Iterable[Document]) -> Document:
    """Return the whole reply that a stream's events spell out, or raise if it broke off."""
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
                    earlier = blocks[index].get("citations") or ()
                    blocks[index]["citations"] = [*earlier, delta["citation"]]
                for field in delta.keys() & {"text", "thinking", "signature", "partial_json"}:
                    pieces[index, field].append(delta[field])
            case {"type": "message_delta", "delta": dict(delta)}:
                usage = (message.get("usage") or {}) | non_empty(**event.get("usage") or {})
                message |= delta | {"usage": usage}
            case {"type": "message_stop"}:
                for (index, field), parts in pieces.items():
                    blocks[index][field] = (blocks[index].get(field) or "") + "".join(parts)
                return message | {"content": list(blocks.values())}
    raise wire.cut_stream_error()


MESSAGES = wire.Dialect(
    "messages", "/v1/messages", _request_body, _read_answer, _assemble_stream, _MessagesUsage
)
