"""OpenAI's Responses API."""

import re
from collections.abc import Iterable, Iterator

from msgspec import Struct

from panoptes.core.calls import (
    BilledPass,
    Image,
    Message,
    ModelResponse,
    ModelSpec,
    Reasoning,
    Request,
    StopReason,
    ToolCall,
    ToolResult,
    Usage,
)
from panoptes.providers import prompts
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.prompts import GPT_MARK, marks_of, takes_gpt_marks, with_gpt_mode
from panoptes.providers.vendors import body_options, has_long_cache, with_tools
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
    phase: str | None = None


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
    marks = marks_of(request) if takes_gpt_marks(model) else ()
    items: list[Document] = []
    if request.system and 0 in marks:  # `instructions` is a plain string, and can bear no mark
        items.append(_marked({"type": "message", "role": "developer", "content": request.system}))
    instructions = None if items else request.system
    for number, message in enumerate(request.messages, 1):
        items += _items(message)
        if number in marks and message.role == "user":
            items[-1] = _marked(items[-1])
    sent = {
        "model": endpoint.id_of(model),
        "input": items,
        "max_output_tokens": model.max_tokens,
        "store": False,  # or OpenAI keeps every answer for a month
        **with_gpt_mode(body_options(model), request),
        **present(instructions=instructions),
    }
    if request.schema is not None:
        form = {"type": "json_schema", **prompts.for_openai(request.schema)}
        sent["text"] = prompts.beside(request, "text", form)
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
    include = set(sent.get("include", ()))
    if tools and not _NEVER_REASONS.match(model.model_id):
        include.add("reasoning.encrypted_content")  # nothing is stored, so only this can go back
    if "top_logprobs" in sent:
        include.add("message.output_text.logprobs")  # or they are paid for, and left out
    return with_tools(sent, tools) | present(include=sorted(include), stream=stream)


def _marked(item: Document) -> Document:
    field = "content" if item["type"] == "message" else "output"
    return item | {field: marked(item[field], GPT_MARK, "input_text")}


def _items(message: Message) -> Iterator[Document]:
    """Reasoning and tools' results come before what was said, and tool calls after it."""
    kept = kept_blocks(message, "responses")
    if any(item.get("type") in ("message", "function_call") for item in kept):  # the whole turn
        yield from kept
        return
    yield from (item for item in kept if "type" in item)
    phase = next((item for item in kept if "type" not in item), {})
    content: list[Document] = []
    calls: list[Document] = []
    for part in message.parts:
        match part:
            case str() if part:
                content.append({"type": "input_text", "text": part})
            case Image():
                content.append({"type": "input_image", "image_url": part.url, "detail": "auto"})
            case ToolCall():
                calls.append(_call_item(part))
            case ToolResult():
                yield {"type": "function_call_output", "call_id": part.call_id, "output": part.text}
    if content or message.is_text:
        has_image = any(isinstance(part, Image) for part in message.parts)
        said = content if has_image else message.text
        yield {"type": "message", "role": message.role, "content": said, **phase}
    yield from calls


def _call_item(call: ToolCall) -> Document:
    written = {"call_id": call.id, "name": call.name, "arguments": call.arguments_text}
    return {"type": "function_call", **written}


def _read(document: Document, model: ModelSpec) -> ModelResponse:
    if document.get("object") == "response.compaction":  # a gateway's client asked for it
        document = {"status": "completed", **document}
    response = shaped(document, _Response)
    if response.status not in ("completed", "incomplete"):
        raise UnusableReplyError("bad_reply", f"the response is {response.status}")
    messages = [item for item in response.output if item.type == "message"]
    answers = [item for item in messages if item.phase != "commentary"]
    said = [part for item in answers for part in item.content or ()]
    commentary = [_text_of(item) for item in messages if item.phase == "commentary"]
    thought = [
        part.text
        for item in response.output
        if item.type == "reasoning"
        for part in item.content or item.summary or ()
    ]
    text = "".join(part.text for part in said)
    refusal = "".join(part.refusal for item in messages for part in item.content or ())
    usage = _usage(document.get("usage"))
    raw_reason = (response.incomplete_details or _Incomplete()).reason or response.status
    items = document["output"]
    calls = tuple(
        tool_call(item.get("call_id"), item.get("name"), item.get("arguments"))
        for item in items
        if item["type"] == "function_call"
    )
    long_writes = usage.cache_write_tokens if usage and has_long_cache(model) else 0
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
        reasoning_blocks=_to_send_back(response, items, calls),
        charges=itemised(BilledPass(usage, long_cache_tokens=long_writes)) if usage else (),
        extra=present(
            commentary=commentary,
            refusal=text and refusal,
            logprobs=[entry for part in said for entry in part.logprobs or ()],
            annotations=[entry for part in said for entry in part.annotations or ()],
            items=[i for i in items if i["type"] not in ("message", "reasoning")],
        ),
    )


def _text_of(item: _Item) -> str:
    return "".join(part.text for part in item.content or ())


def _to_send_back(
    response: _Response, items: list[Document], calls: tuple[ToolCall, ...]
) -> tuple[Reasoning, ...]:
    """Return what a later request must say of this turn, besides its answer and its calls.

    Usually that is the reasoning before the calls, and the answer's phase. A turn with commentary,
    or with reasoning between its calls, is kept whole.
    """
    turn: list[Document] = []
    written = iter(calls)
    for item, raw in zip(response.output, items, strict=True):
        if item.type == "function_call":
            turn.append(_call_item(next(written)))
        elif item.type == "message" and (text := _text_of(item)):
            said = {"type": "message", "role": "assistant", "content": text}
            turn.append(said | present(phase=item.phase))
        # An item that is only an id would be looked for in a store that does not have it.
        elif item.type == "reasoning" and calls and (raw.get("encrypted_content") or item.content):
            turn.append({name: raw[name] for name in _SENT_BACK if raw.get(name) is not None})
    thoughts = [item for item in turn if item["type"] == "reasoning"]
    phases = {item["phase"] for item in turn if "phase" in item}
    if "commentary" not in phases and thoughts == turn[: len(thoughts)]:
        turn = [*thoughts, *({"phase": phase} for phase in sorted(phases))]
    return tuple(Reasoning("responses", item) for item in turn)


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


def _usage(counts: object) -> Usage | None:
    usage = counted(counts, _Usage)
    return _totals(usage) if usage else None


RESPONSES = Dialect("/responses", _body, _read, _assemble, _usage)
