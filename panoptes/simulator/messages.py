"""The simulator's side of Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from panoptes.simulator.exchange import (
    Block,
    Cap,
    Completion,
    Content,
    InputMessage,
    Json,
    Prompt,
    SimulatedApi,
    blocks_of,
    count_images,
    event,
    new_id,
    pieces,
    text_of,
    tool_rounds,
)
from panoptes.simulator.schemas import Schema

_STOPS = {
    "end": "end_turn",
    "max_tokens": "max_tokens",
    "refusal": "refusal",
    "filtered": "refusal",
    "tool_use": "tool_use",
}


class _OutputFormat(Struct):
    """The JSON schema that a Messages request asks its answer to follow."""

    schema: Schema


class _OutputConfig(Struct, frozen=True):
    """The `output_config` of a Messages request."""

    format: _OutputFormat | None = None


class _MessagesTool(Struct):
    """A tool in a Messages request."""

    name: str
    input_schema: Schema | None = None  # the vendor's own tools have none


class _MessagesRequest(Struct):
    """The fields of a Messages request that the simulator reads."""

    model: str
    max_tokens: Cap
    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: Content = None
    stream: bool = False
    thinking: Json | None = None
    output_config: _OutputConfig = _OutputConfig()
    cache_control: Json | None = None
    tools: list[_MessagesTool] = []


_decode = msgspec.json.Decoder(_MessagesRequest).decode


def _read_request(raw: bytes) -> Prompt:
    """Return the request in a raw JSON body, or raise `ValueError` if the API would refuse it."""
    request = _decode(raw)
    shape = request.output_config.format
    reasons = request.thinking is not None and request.thinking.get("type") != "disabled"
    _check_history(request.messages, reasons)
    return Prompt(
        model=request.model,
        system=text_of(request.system),
        messages=tuple(text_of(message.content) for message in request.messages),
        max_tokens=request.max_tokens,
        schema=shape.schema if shape else None,
        strict=True,
        stream=request.stream,
        reasons=reasons,
        blocks=_blocks(request),
        writes_cache=True,
        images=count_images(request.messages),
        tools={tool.name: tool.input_schema for tool in request.tools if tool.input_schema},
        tool_rounds=tool_rounds(request.messages),
    )


def _check_history(messages: list[InputMessage], reasons: bool) -> None:
    """Raise `ValueError` for an empty message, or a last tool call that lacks its thinking."""
    for number, message in enumerate(messages):
        if not message.content and (number < len(messages) - 1 or message.role == "user"):
            raise ValueError(
                f"messages.{number}: all messages must have non-empty content "
                "except for the optional final assistant message"
            )
        is_last_call = number == len(messages) - 2 and message.calls
        if reasons and is_last_call and not message.parts[0].signature:
            raise ValueError(f"messages.{number}.content.0.type: Expected `thinking`")


def _blocks(request: _MessagesRequest) -> tuple[Block, ...]:
    """Return the prompt's blocks. A mark on the request itself stands at the end."""
    blocks = blocks_of([request.system, *(message.content for message in request.messages)])
    if request.cache_control and blocks:
        return (*blocks[:-1], Block(blocks[-1].text, is_marked=True))
    return blocks


def _reply_body(answer: Completion) -> Json:
    """Return an answer as the JSON body of a whole reply."""
    content: list[Json] = []
    if answer.reasoning:
        content.append({"type": "thinking", "thinking": answer.reasoning, "signature": "simulated"})
    if answer.text and answer.stop != "refusal":
        content.append({"type": "text", "text": answer.text})
    if use := answer.tool_use:
        arguments = msgspec.json.decode(use.arguments)
        content.append({"type": "tool_use", "id": use.id, "name": use.name, "input": arguments})
    stop = _STOPS[answer.stop]
    return {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": answer.model,
        "content": content,
        "stop_reason": stop,
        "stop_sequence": None,
        "stop_details": {"type": "refusal", "category": "cyber"} if stop == "refusal" else None,
        "usage": _usage(answer) if answer.counted else None,
    }


def _usage(answer: Completion) -> Json:
    """Return an answer's `usage` field, whose `input_tokens` leaves out the cached ones."""
    tokens = answer.tokens
    return {
        "input_tokens": tokens.input - tokens.cache_read - tokens.cache_write,
        "cache_read_input_tokens": tokens.cache_read,
        "cache_creation_input_tokens": tokens.cache_write,
        "output_tokens": tokens.output,
        "output_tokens_details": {"thinking_tokens": tokens.reasoning},
        "service_tier": "batch" if answer.batch else "standard",
    }


def _stream_events(_: Prompt, answer: Completion) -> Iterator[bytes]:
    """Yield an answer as the server-sent events of a streamed reply."""
    whole = _reply_body(answer)
    usage = whole["usage"]
    ending = {name: whole[name] for name in ("stop_reason", "stop_sequence", "stop_details")}
    opening: Json = whole | dict.fromkeys(ending) | {"content": []}
    opening["usage"] = usage and usage | {"output_tokens": 1, "output_tokens_details": None}
    yield event({"type": "message_start", "message": opening})
    yield event({"type": "ping"})
    for index, block in enumerate(whole["content"]):
        empty, deltas = _in_pieces(block)
        yield event({"type": "content_block_start", "index": index, "content_block": empty})
        for delta in deltas:
            yield event({"type": "content_block_delta", "index": index, "delta": delta})
        yield event({"type": "content_block_stop", "index": index})
    output = usage and {name: usage[name] for name in ("output_tokens", "output_tokens_details")}
    yield event({"type": "message_delta", "delta": ending, "usage": output})
    yield event({"type": "message_stop"})


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """Return a content block as a stream starts it, and the deltas that then fill it."""
    if block["type"] == "tool_use":
        text = msgspec.json.encode(block["input"]).decode()
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces(text)]
        return block | {"input": {}}, deltas
    names = [name for name in block if name != "type"]
    deltas = [{"type": f"{n}_delta", n: piece} for n in names for piece in pieces(block[n])]
    return block | dict.fromkeys(names, ""), deltas


MESSAGES = SimulatedApi(
    "anthropic", _read_request, _reply_body, _stream_events, lambda error: event(error.body())
)
