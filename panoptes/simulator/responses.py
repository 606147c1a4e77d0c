"""The simulator's side of OpenAI's Responses API."""

import time
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from panoptes.simulator.exchange import (
    Cap,
    Completion,
    InputMessage,
    Json,
    OpenAIFormat,
    Prompt,
    Rejection,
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

_INCOMPLETE = {"max_tokens": "max_output_tokens", "filtered": "content_filter"}


class _TextOptions(Struct, frozen=True):
    """The `text` options of a Responses request."""

    format: OpenAIFormat = OpenAIFormat()


class _ResponsesTool(Struct):
    """A tool in a Responses request."""

    type: str
    name: str = ""
    parameters: Schema | None = None


class _ResponsesRequest(Struct):
    """The fields of a Responses request that the simulator reads."""

    model: str
    input: str | list[InputMessage]
    instructions: str | None = None
    max_output_tokens: Cap | None = None
    stream: bool | None = None
    reasoning: Json | None = None
    text: _TextOptions = _TextOptions()
    prompt_cache_options: Json | None = None
    tools: list[_ResponsesTool] | None = None
    store: bool | None = None


_decode = msgspec.json.Decoder(_ResponsesRequest).decode


def _read_request(raw: bytes) -> Prompt:
    """Return the request in a raw JSON body, or raise `ValueError` if the API would refuse it."""
    request = _decode(raw)
    items = (
        [InputMessage(content=request.input)] if isinstance(request.input, str) else request.input
    )
    if request.store is False and any(
        item.type == "reasoning" and not item.encrypted_content for item in items
    ):
        raise ValueError("Item not found. Items are not persisted when `store` is set to false.")
    system, messages = split_roles(items)
    system = (request.instructions or "") + system
    return Prompt(
        model=request.model,
        system=system,
        messages=messages,
        max_tokens=request.max_output_tokens,
        schema=request.text.format.schema,
        strict=bool(request.text.format.strict),
        stream=bool(request.stream),
        reasons=(request.reasoning or {}).get("effort") not in (None, "none"),
        blocks=openai_blocks(system, items, request.prompt_cache_options),
        writes_cache=request.prompt_cache_options is not None,
        images=count_images(items),
        tools={
            t.name: t.parameters or Schema() for t in request.tools or () if t.type == "function"
        },
        tool_rounds=tool_rounds(items),
    )


def _reply_body(answer: Completion) -> Json:
    """Return an answer as the JSON body of a whole reply."""
    reason = _INCOMPLETE.get(answer.stop)
    status = "incomplete" if reason else "completed"
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": answer.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": reason} if reason else None,
        "output": list(_output(answer, status)),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "service_tier": "default",
        "usage": openai_usage(answer, "input_tokens", "output_tokens"),
    }


def _output(answer: Completion, status: str) -> Iterator[Json]:
    """Yield an answer's output items: its reasoning, its message and its tool call."""
    if answer.reasoning:
        summary = [{"type": "summary_text", "text": answer.reasoning}]
        item = {"id": new_id("rs_"), "type": "reasoning", "summary": summary}
        yield item | {"encrypted_content": "simulated"}
    if answer.text:
        part: Json = {"type": "output_text", "text": answer.text, "annotations": []}
        if answer.stop == "refusal":
            part = {"type": "refusal", "refusal": answer.text}
        message = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        yield message | {"status": status, "content": [part]}
    if use := answer.tool_use:
        call = {"call_id": use.id, "name": use.name, "arguments": use.arguments}
        yield {"id": new_id("fc_"), "type": "function_call", "status": status} | call


def _stream_events(_: Prompt, answer: Completion) -> Iterator[bytes]:
    """Yield an answer as the server-sent events of a streamed reply."""
    for number, (name, data) in enumerate(_stream_steps(_reply_body(answer))):
        yield event({"type": f"response.{name}", "sequence_number": number} | data)


def _stream_steps(whole: Json) -> Iterator[tuple[str, Json]]:
    """Yield the name and data of each event by which a whole response is streamed."""
    unknown: Json = {"incomplete_details": None, "output": [], "usage": None}
    yield "created", {"response": whole | unknown | {"status": "in_progress"}}
    for index, item in enumerate(whole["output"]):
        opening = item | {"content": [], "status": "in_progress"}
        yield "output_item.added", {"output_index": index, "item": opening}
        for part in item.get("content", ()):
            place = {"item_id": item["id"], "output_index": index, "content_index": 0}
            yield from _part_steps(part, place)
        yield "output_item.done", {"output_index": index, "item": item}
    yield whole["status"], {"response": whole}


def _part_steps(part: Json, place: Json) -> Iterator[tuple[str, Json]]:
    """Yield the name and data of each event by which one part of a message is streamed."""
    kind = part["type"]
    field = "refusal" if kind == "refusal" else "text"
    yield "content_part.added", place | {"part": part | {field: ""}}
    for piece in pieces(part[field]):
        yield f"{kind}.delta", place | {"delta": piece, "logprobs": []}
    yield f"{kind}.done", place | {field: part[field], "logprobs": []}
    yield "content_part.done", place | {"part": part}


def _error_event(error: Rejection) -> bytes:
    """Return an error as the server-sent event that ends a stream."""
    code = error.code or "server_error"
    return event({"type": "error", "code": code, "message": str(error), "sequence_number": 0})


RESPONSES = SimulatedApi("openai", _read_request, _reply_body, _stream_events, _error_event)
