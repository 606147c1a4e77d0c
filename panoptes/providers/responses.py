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
from panoptes.providers import prompts, wire
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.prompts import GPT_MARK
from panoptes.providers.vendors import body_options, has_long_cache
from panoptes.providers.wire import (
    Count,
    Document,
    ReportedError,
    TokenDetails,
    UnusableReplyError,
    non_empty,
)

_INCOMPLETE: dict[str, StopReason] = {
    "max_output_tokens": "max_tokens",
    "content_filter": "blocked",
}
_NEVER_REASONS = re.compile("(ft:|chat)?gpt-[34]")  # these refuse a request for their reasoning
_SENT_BACK = ("type", "id", "summary", "content", "encrypted_content")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class _ItemPart(Struct):
    """A piece of an output item: some text, or a refusal."""

    type: str = ""
    text: str = ""
    refusal: str = ""
    logprobs: list[Document] | None = None
    annotations: list[Document] | None = None


class _OutputItem(Struct):
    """One item of a response's output, such as a message or its reasoning."""

    type: str
    content: list[_ItemPart] | None = None
    summary: list[_ItemPart] | None = None
    phase: str | None = None


class _IncompleteDetails(Struct):
    """Why a response stopped before its end."""

    reason: str | None = None


class _ResponsesReply(Struct):
    """A whole reply, as far as it must be valid."""

    status: str
    output: list[_OutputItem]
    incomplete_details: _IncompleteDetails | None = None


class _ResponsesUsage(Struct):
    """A reply's token counts, as this API gives them."""

    input_tokens: Count
    output_tokens: Count
    total_tokens: Count | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None

    def totals(self) -> Usage | None:
        """Return these counts as a `Usage`, or `None` if they are all zero."""
        cache = self.input_tokens_details or TokenDetails()
        reasoning = (self.output_tokens_details or TokenDetails()).reasoning_tokens
        outputs = max(self.output_tokens, (self.total_tokens or 0) - self.input_tokens)
        read, written = cache.cached_tokens, cache.cache_write_tokens
        return wire.usage_of(self.input_tokens, outputs, read, written, reasoning)


def _request_body(request: Request, endpoint: Endpoint, stream: bool) -> Document:
    """Return the JSON body of the request, which asks for a stream if `stream` is set."""
    model = request.model
    marks = prompts.marks_of(request) if prompts.takes_gpt_marks(model) else ()
    items: list[Document] = []
    if request.system and 0 in marks:  # `instructions` is a plain string, and can bear no mark
        items.append(
            _marked_item({"type": "message", "role": "developer", "content": request.system})
        )
    instructions = None if items else request.system
    for number, message in enumerate(request.messages, 1):
        items += _turn_items(message)
        if number in marks and message.role == "user":
            items[-1] = _marked_item(items[-1])
    sent = {
        "model": endpoint.id_of(model),
        "input": items,
        "max_output_tokens": model.max_tokens,
        "store": False,  # or OpenAI keeps every answer for a month
        **prompts.with_gpt_mode(body_options(model), request),
        **non_empty(instructions=instructions),
    }
    if request.schema is not None:
        form = {"type": "json_schema", **prompts.openai_format(request.schema)}
        sent = prompts.with_format(sent, "text", form, "format")
    tools = [
        {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": prompts.parameters_of(tool),
            "strict": False,  # as in the other APIs; here the default makes every argument required
        }
        for tool in request.tools
    ]
    include = set(sent.get("include", ()))
    if tools and not _NEVER_REASONS.match(model.model_id):
        include.add("reasoning.encrypted_content")  # nothing is stored, so only this can go back
    if "top_logprobs" in sent:
        include.add("message.output_text.logprobs")  # or they are paid for, and left out
    return prompts.with_tools(sent, tools) | non_empty(include=sorted(include), stream=stream)


def _marked_item(item: Document) -> Document:
    """Return an input item with a cache mark at the end of its content."""
    field = "content" if item["type"] == "message" else "output"
    return item | {field: prompts.with_mark(item[field], GPT_MARK, "input_text")}


def _turn_items(message: Message) -> Iterator[Document]:
    """Yield the API's input items for one turn: reasoning, tool results, text, then calls."""
    kept = prompts.kept_blocks(message, "responses")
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
    """Return a tool call as an input item, for sending back in a later request."""
    written = {"call_id": call.id, "name": call.name, "arguments": call.arguments_text}
    return {"type": "function_call", **written}


def _read_answer(document: Document, model: ModelSpec) -> ModelResponse:
    """Return the answer in a whole reply, or raise if it holds no usable one."""
    if document.get("object") == "response.compaction":  # a gateway's client asked for it
        document = {"status": "completed", **document}
    response = wire.convert_reply(document, _ResponsesReply)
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
    usage = RESPONSES.usage(document.get("usage"))
    raw_reason = (response.incomplete_details or _IncompleteDetails()).reason or response.status
    items = document["output"]
    calls = tuple(
        wire.tool_call(item.get("call_id"), item.get("name"), item.get("arguments"))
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
        service_tier=wire.as_text(document.get("service_tier")),
        tool_calls=calls,
        reasoning_blocks=_items_to_send_back(response, items, calls),
        charges=wire.itemised(BilledPass(usage, long_cache_tokens=long_writes)) if usage else (),
        extra=non_empty(
            commentary=commentary,
            refusal=text and refusal,
            logprobs=[entry for part in said for entry in part.logprobs or ()],
            annotations=[entry for part in said for entry in part.annotations or ()],
            items=[i for i in items if i["type"] not in ("message", "reasoning")],
        ),
    )


def _text_of(item: _OutputItem) -> str:
    """Return the text of an output item."""
    return "".join(part.text for part in item.content or ())


def _items_to_send_back(
    response: _ResponsesReply, items: list[Document], calls: tuple[ToolCall, ...]
) -> tuple[Reasoning, ...]:
    """Return the output items that later requests must repeat, besides text and tool calls.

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
            turn.append(said | non_empty(phase=item.phase))
        # An item that is only an id would be looked for in a store that does not have it.
        elif item.type == "reasoning" and calls and (raw.get("encrypted_content") or item.content):
            turn.append({name: raw[name] for name in _SENT_BACK if raw.get(name) is not None})
    thoughts = [item for item in turn if item["type"] == "reasoning"]
    phases = {item["phase"] for item in turn if "phase" in item}
    if "commentary" not in phases and thoughts == turn[: len(thoughts)]:
        turn = [*thoughts, *({"phase": phase} for phase in sorted(phases))]
    return tuple(Reasoning("responses", item) for item in turn)


def _assemble_stream(events: Iterable[Document]) -> Document:
    """Return the whole reply, which a stream's last event holds, or raise if there is none."""
    for event in events:
        if event.get("type") in _LAST_EVENTS:
            return dict(event["response"])
        if event.get("type") == "error" or event.get("error"):
            raise ReportedError(event)
    raise wire.cut_stream_error()


def _stop_reason(
    response: _ResponsesReply, raw_reason: str, usage: Usage | None, model: ModelSpec
) -> StopReason:
    """Return why the model stopped writing, in the terms that all three APIs share."""
    if response.status == "incomplete":
        return _INCOMPLETE.get(raw_reason, "other")
    if usage and usage.output_tokens == model.max_tokens:
        return "max_tokens"  # llama.cpp says "completed" even then
    return "tool_use" if any(item.type == "function_call" for item in response.output) else "end"


RESPONSES = wire.Dialect(
    "responses", "/responses", _request_body, _read_answer, _assemble_stream, _ResponsesUsage
)
