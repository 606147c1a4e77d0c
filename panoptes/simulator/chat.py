"""OpenAI's Chat Completions API."""

import time
from collections.abc import Iterator

import msgspec
from msgspec import Struct, field

from panoptes.simulator.dialect import (
    Cap,
    InputMessage,
    SimulatedApi,
    count_images,
    event,
    openai_blocks,
    pieces,
    split_roles,
    tool_rounds,
)
from panoptes.simulator.exchange import Completion, Json, Prompt, new_id
from panoptes.simulator.schemas import Schema

_STOPS = {
    "end": "stop",
    "max_tokens": "length",
    "refusal": "stop",
    "filtered": "content_filter",
    "tool_use": "tool_calls",
}


class _Shape(Struct, frozen=True):
    schema: Schema | None = None
    strict: bool | None = None


class _Format(Struct, frozen=True):
    json_schema: _Shape = _Shape()


class _Function(Struct):
    name: str
    parameters: Schema = field(default_factory=Schema)


class _Tool(Struct):
    function: _Function | None = None


class _Request(Struct):
    model: str
    messages: list[InputMessage]
    max_tokens: Cap | None = None
    max_completion_tokens: Cap | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    reasoning_effort: str | None = None
    response_format: _Format | None = None
    prompt_cache_options: Json | None = None
    tools: list[_Tool] | None = None


_decode = msgspec.json.Decoder(_Request).decode


def _parse(raw: bytes) -> Prompt:
    request = _decode(raw)
    system, messages = split_roles(request.messages)
    shape = (request.response_format or _Format()).json_schema
    return Prompt(
        model=request.model,
        system=system,
        messages=messages,
        max_tokens=request.max_completion_tokens or request.max_tokens,
        schema=shape.schema,
        strict=bool(shape.strict),
        stream=bool(request.stream),
        stream_usage=bool((request.stream_options or {}).get("include_usage")),
        reasons=request.reasoning_effort not in (None, "none"),
        blocks=openai_blocks(system, request.messages, request.prompt_cache_options),
        writes_cache=request.prompt_cache_options is not None,
        images=count_images(request.messages),
        tools={f.name: f.parameters for tool in request.tools or () if (f := tool.function)},
        tool_rounds=tool_rounds(request.messages),
    )


def _envelope(answer: Completion, kind: str) -> Json:
    return {
        "id": new_id("chatcmpl-"),
        "object": kind,
        "created": int(time.time()),
        "model": answer.model,
        "service_tier": "default",
    }


def _message(answer: Completion) -> Json:
    refused = answer.stop == "refusal"
    message: Json = {
        "role": "assistant",
        "content": None if refused else answer.text or None,
        "refusal": answer.text if refused else None,
    }
    if use := answer.tool_use:
        function = {"name": use.name, "arguments": use.arguments}
        message["tool_calls"] = [{"id": use.id, "type": "function", "function": function}]
    # OpenAI keeps the reasoning to itself. This is where compatible servers put it.
    return message | {"reasoning": answer.reasoning} if answer.reasoning else message


def _usage(answer: Completion) -> Json | None:
    tokens = answer.tokens
    if not answer.counted:
        return None
    return {
        "prompt_tokens": tokens.input,
        "completion_tokens": tokens.output,
        "total_tokens": tokens.input + tokens.output,
        "prompt_tokens_details": {
            "cached_tokens": tokens.cache_read,
            "cache_write_tokens": tokens.cache_write,
        },
        "completion_tokens_details": {"reasoning_tokens": tokens.reasoning},
    }


def _body(answer: Completion) -> Json:
    choice = {"index": 0, "message": _message(answer), "finish_reason": _STOPS[answer.stop]}
    return _envelope(answer, "chat.completion") | {"choices": [choice], "usage": _usage(answer)}


def _events(question: Prompt, answer: Completion) -> Iterator[bytes]:
    envelope = _envelope(answer, "chat.completion.chunk")

    def chunk(delta: Json, stop: str | None = None) -> bytes:
        return event(envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": stop}]})

    yield chunk({"role": "assistant"})
    message = _message(answer)
    for name in ("reasoning", "content", "refusal"):
        for piece in pieces(message.get(name) or ""):
            yield chunk({name: piece})
    if use := answer.tool_use:
        opening = {"index": 0, "id": use.id, "type": "function", "function": {"name": use.name}}
        yield chunk({"tool_calls": [opening]})
        for piece in pieces(use.arguments):
            yield chunk({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]})
    yield chunk({}, _STOPS[answer.stop])
    if question.stream_usage and answer.counted:
        yield event(envelope | {"choices": [], "usage": _usage(answer)})
    yield b"data: [DONE]\n\n"


CHAT = SimulatedApi("openai", _parse, _body, _events, lambda error: event(error.body()))
