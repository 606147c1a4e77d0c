"""The simulator's side of OpenAI's Chat Completions API."""

import time
from collections.abc import Iterator

import msgspec
from msgspec import Struct, field

from panoptes.simulator.exchange import (
    Cap,
    Completion,
    InputMessage,
    Json,
    OpenAIFormat,
    Prompt,
    SimulatedApi,
    count_images,
    event,
    new_id,
    openai_blocks,
    openai_usage,
    pieces,
    split_roles,
    tool_rounds,
)
from panoptes.simulator.schemas import Schema

_USAGE_NAMES = ("prompt_tokens", "completion_tokens")
_STOPS = {
    "end": "stop",
    "max_tokens": "length",
    "refusal": "stop",
    "filtered": "content_filter",
    "tool_use": "tool_calls",
}


class _ResponseFormat(Struct, frozen=True):
    """The `response_format` of a Chat Completions request."""

    json_schema: OpenAIFormat = OpenAIFormat()


class _DeclaredFunction(Struct):
    """A function that a Chat Completions request offers as a tool."""

    name: str
    parameters: Schema = field(default_factory=Schema)


class _ChatTool(Struct):
    """A tool in a Chat Completions request."""

    function: _DeclaredFunction | None = None


class _ChatRequest(Struct):
    """The fields of a Chat Completions request that the simulator reads."""

    model: str
    messages: list[InputMessage]
    max_tokens: Cap | None = None
    max_completion_tokens: Cap | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    reasoning_effort: str | None = None
    response_format: _ResponseFormat | None = None
    prompt_cache_options: Json | None = None
    tools: list[_ChatTool] | None = None


_decode = msgspec.json.Decoder(_ChatRequest).decode


def _read_request(raw: bytes) -> Prompt:
    """Return the request in a raw JSON body, or raise `ValueError` if the API would refuse it."""
    request = _decode(raw)
    system, messages = split_roles(request.messages)
    shape = (request.response_format or _ResponseFormat()).json_schema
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
    """Return the fields that a whole reply and each streamed chunk begin with."""
    return {
        "id": new_id("chatcmpl-"),
        "object": kind,
        "created": int(time.time()),
        "model": answer.model,
        "service_tier": "default",
    }


def _message(answer: Completion) -> Json:
    """Return an answer as the assistant's message, with any tool call and reasoning."""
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


def _reply_body(answer: Completion) -> Json:
    """Return an answer as the JSON body of a whole reply."""
    choice = {"index": 0, "message": _message(answer), "finish_reason": _STOPS[answer.stop]}
    usage = openai_usage(answer, *_USAGE_NAMES)
    return _envelope(answer, "chat.completion") | {"choices": [choice], "usage": usage}


def _stream_events(question: Prompt, answer: Completion) -> Iterator[bytes]:
    """Yield an answer as the server-sent events of a streamed reply."""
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
        yield event(envelope | {"choices": [], "usage": openai_usage(answer, *_USAGE_NAMES)})
    yield b"data: [DONE]\n\n"


CHAT = SimulatedApi(
    "openai", _read_request, _reply_body, _stream_events, lambda error: event(error.body())
)
