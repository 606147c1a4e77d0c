"""OpenAI's Chat Completions API, as OpenAI and the servers that imitate it speak it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct, json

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
from panoptes.providers.errors import withheld_error
from panoptes.providers.prompts import CLAUDE_MARK, GPT_MARK
from panoptes.providers.vendors import body_options, has_long_cache
from panoptes.providers.wire import (
    Count,
    Document,
    ReportedError,
    TokenDetails,
    UnusableReplyError,
    non_empty,
)

_STOP_REASONS: dict[str, StopReason] = {
    "stop": "end",
    "eos": "end",
    "length": "max_tokens",
    "model_length": "max_tokens",
    "tool_calls": "tool_use",
    "function_call": "tool_use",
    "content_filter": "blocked",
}
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
_WITHHELD = re.compile(r"function_call_filter|malformed_|unexpected_tool_call", re.I)  # Gemini's
_OPENAI_MODEL = re.compile(r"gpt-\d|o\d")
_STREAMED_TEXTS = frozenset({"content", "refusal", "reasoning", "reasoning_content"})
# DeepSeek, OpenRouter and Gemini each refuse a tool's result unless one of these comes back too.
_SENT_BACK = ("reasoning_content", "reasoning_details", "extra_content")
_KEPT_FROM_MESSAGE = ("tool_calls", "function_call", "annotations", "audio")


class _ChatMessage(Struct):
    """The fields of a reply's message that are read."""

    content: str | list[Document] | Document | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None


class _Choice(Struct):
    """One of the answers in a reply."""

    finish_reason: str | None = None  # Snowflake leaves it empty
    message: _ChatMessage | None = None  # Gemini sends none for a blocked prompt
    text: str | None = None  # in its place, on the older Completions route


class _ChatCompletion(Struct):
    """A whole reply, as far as it must be valid."""

    choices: Annotated[list[_Choice], Meta(min_length=1)]


class _ChatUsage(Struct):
    """A reply's token counts, as this API gives them."""

    prompt_tokens: Count
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_cache_hit_tokens: Count | None = None  # DeepSeek
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None

    def totals(self) -> Usage | None:
        """Return these counts as a `Usage`, or `None` if they do not cover the output."""
        if self.completion_tokens is None and self.total_tokens is None:
            return None
        cache = self.prompt_tokens_details or TokenDetails()
        read = cache.cached_tokens or self.prompt_cache_hit_tokens
        reasoning = (self.completion_tokens_details or TokenDetails()).reasoning_tokens
        # Gemini and xAI count reasoning in the total only.
        stated = self.completion_tokens or 0
        outputs = max(stated, (self.total_tokens or 0) - self.prompt_tokens)
        reasoning = reasoning or outputs - stated
        return wire.usage_of(self.prompt_tokens, outputs, read, cache.cache_write_tokens, reasoning)

    def charge(self, usage: Usage, model: ModelSpec) -> BilledPass:
        """Return `usage` as a `BilledPass`, with its long cache writes and audio tokens."""
        inputs = self.prompt_tokens_details or TokenDetails()
        outputs = self.completion_tokens_details or TokenDetails()
        return BilledPass(
            usage,
            long_cache_tokens=usage.cache_write_tokens if has_long_cache(model) else 0,
            audio_input_tokens=inputs.audio_tokens or 0,
            audio_output_tokens=outputs.audio_tokens or 0,
        )


def _request_body(request: Request, endpoint: Endpoint, stream: bool) -> Document:
    """Return the JSON body of the request, which asks for a stream if `stream` is set."""
    model = request.model
    sent = {
        "model": endpoint.id_of(model),
        "messages": _all_messages(request, endpoint),
        _max_tokens_field(model, endpoint): model.max_tokens,
        **prompts.with_gpt_mode(body_options(model), request),
    }
    if sent.get("top_logprobs"):
        sent.setdefault("logprobs", True)
    if request.schema is not None:
        form = {"type": "json_schema", "json_schema": prompts.openai_format(request.schema)}
        sent = prompts.with_format(sent, "response_format", form)
    functions = (
        {
            "name": tool.name,
            "description": tool.description,
            "parameters": prompts.parameters_of(tool),
        }
        for tool in request.tools
    )
    sent = prompts.with_tools(sent, [{"type": "function", "function": each} for each in functions])
    if stream:
        sent["stream"] = True
        if endpoint.vendor.takes_stream_options:
            sent["stream_options"] = {"include_usage": True}
    return sent


def _all_messages(request: Request, endpoint: Endpoint) -> list[Document]:
    """Return the API's list of messages, system prompt first, with any cache breakpoints.

    Most servers on this API cache unasked. OpenRouter passes Anthropic's mark on.
    """
    mark = GPT_MARK if prompts.takes_gpt_marks(request.model) else CLAUDE_MARK
    marks = prompts.marks_of(request) if mark is GPT_MARK or endpoint.vendor.marks_cache else ()
    wants_all = endpoint.vendor.wants_all_reasoning or "deepseek" in request.model.model.lower()
    system = [{"role": "system", "content": request.system}] if request.system else []
    turns = (list(_turn_messages(m, wants_all and bool(request.tools))) for m in request.messages)
    written: list[Document] = []
    for number, turn in enumerate([system, *turns]):
        if number in marks and turn and turn[-1]["content"]:
            turn[-1] |= {"content": prompts.with_mark(turn[-1]["content"], mark)}
        written += turn
    return written


def _turn_messages(message: Message, needs_reasoning: bool) -> Iterator[Document]:
    """Yield the API's messages for one turn: one for each tool result, then the turn's own.

    `needs_reasoning` says that the server wants `reasoning_content` in every assistant turn.
    """
    written: Document = {"role": message.role, "content": message.text}
    for block in prompts.kept_blocks(message, "chat"):
        written |= block
    signatures = written.pop("tool_calls", {})
    content: list[Document] = []
    calls: dict[str, Document] = {}
    for part in message.parts:
        match part:
            case str() if part:
                content.append({"type": "text", "text": part})
            case Image():
                content.append({"type": "image_url", "image_url": {"url": part.url}})
                written["content"] = content
            case ToolCall():
                function = {"name": part.name, "arguments": part.arguments_text}
                calls[part.id] = {"id": part.id, "type": "function", "function": function}
            case ToolResult():
                yield {"role": "tool", "tool_call_id": part.call_id, "content": part.text}
    if needs_reasoning and message.role == "assistant":
        written.setdefault("reasoning_content", "")
    elif not calls:
        written.pop("reasoning_content", None)
    if calls:
        written["content"] = written["content"] or None
        written["tool_calls"] = [call | signatures.get(key, {}) for key, call in calls.items()]
    if content or calls or message.is_text:
        yield written


def _read_answer(document: Document, model: ModelSpec) -> ModelResponse:
    """Return the answer in a whole reply, or raise if it holds no usable one."""
    completion = wire.convert_reply(document, _ChatCompletion)
    choice, first = completion.choices[0], document["choices"][0]
    if first.get("error"):
        raise ReportedError(first)
    if choice.text is not None and not (choice.message and choice.message.content):
        choice.message = _ChatMessage(choice.text)
    message, finish = choice.message or _ChatMessage(), choice.finish_reason or ""
    if _WITHHELD.search(finish):
        raise withheld_error(finish)
    text, thought, other_parts = _split_content(message.content)
    raw_message = first.get("message") or {}
    counts = wire.convert_or_none(document.get("usage"), _ChatUsage)
    usage = counts.totals() if counts else None
    calls, reasoning_blocks = _read_tool_calls(raw_message)
    reasonings = message.reasoning, message.reasoning_content, thought
    stop_reason = _STOP_REASONS.get(finish.partition(":")[0].lower(), "other")
    # With no reason given, only the count of its tokens shows that an answer is whole.
    is_whole = finish or (usage and (text or calls))
    if finish in _BROKEN_OFF or not is_whole or (not choice.message and stop_reason == "end"):
        raise UnusableReplyError("bad_reply", f"the answer broke off ({finish or 'no reason'})")
    if usage and not finish:
        stop_reason = "max_tokens" if usage.output_tokens >= model.max_tokens else "unknown"
    if calls and stop_reason in ("end", "unknown"):
        stop_reason = "tool_use"  # Gemini and others say "stop"
    return ModelResponse(
        text=text or message.refusal or "",
        stop_reason="refusal" if message.refusal else stop_reason,
        usage=usage,
        raw_stop_reason=finish or None,
        reasoning=next(filter(wire.as_text, reasonings), None),
        service_tier=wire.as_text(document.get("service_tier")),
        tool_calls=calls,
        reasoning_blocks=reasoning_blocks,
        charges=wire.itemised(counts.charge(usage, model)) if counts and usage else (),
        extra=non_empty(
            logprobs=first.get("logprobs"),
            choices=document["choices"][1:],
            parts=other_parts,
            refusal=text and message.refusal,
            content_filter=stop_reason == "blocked" and first.get("content_filter_results"),
            system_fingerprint=document.get("system_fingerprint"),
            provider=document.get("provider"),
            citations=document.get("citations"),
            **{name: raw_message.get(name) for name in _KEPT_FROM_MESSAGE},
        ),
    )


def _read_tool_calls(message: Document) -> tuple[tuple[ToolCall, ...], tuple[Reasoning, ...]]:
    """Return a reply message's tool calls, and the reasoning that must be sent back with them."""
    calls: list[ToolCall] = []
    signatures = {}
    for call in message.get("tool_calls") or ():
        if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
            call_id = call.get("id") or f"call_{len(calls)}"  # Gemini leaves it empty
            calls.append(wire.tool_call(call_id, function.get("name"), function.get("arguments")))
            if signature := call.get("extra_content"):
                signatures[calls[-1].id] = {"extra_content": signature}
    block = non_empty(**{name: message.get(name) for name in _SENT_BACK}, tool_calls=signatures)
    if not calls:  # Gemini signs a plain turn too
        block = non_empty(extra_content=block.get("extra_content"))
    return tuple(calls), (Reasoning("chat", block),) if block else ()


def _assemble_stream(events: Iterable[Document]) -> Document:
    """Return the whole reply that a stream's events spell out, or raise if it broke off."""
    completion: Document = {}
    pieces: defaultdict[int, list[Document]] = defaultdict(list)

    def has_finished() -> bool:
        """Return whether every choice so far has had its finish reason."""
        ends = (any(piece.get("finish_reason") for piece in own) for own in pieces.values())
        return bool(pieces) and all(ends)

    for event in events:
        if event.get("type") == "done":
            break
        if event.get("error") and not has_finished():
            raise ReportedError(event)
        completion |= non_empty(**event)  # the last usage stands: Gemini repeats it in every chunk
        for piece in event.get("choices") or ():
            pieces[piece.get("index", 0)].append(piece)
    else:  # Hugging Face, Perplexity and GPUStack send no [DONE]
        if not has_finished():
            raise wire.cut_stream_error()
    completion.pop("error", None)
    return completion | {"choices": [_join_choice(pieces[index]) for index in sorted(pieces)]}


def _join_choice(pieces: list[Document]) -> Document:
    """Return one whole choice, with its message and logprobs, from its streamed pieces."""
    choice: Document = {}
    fields: defaultdict[str, list[Any]] = defaultdict(list)
    logprobs: list[Document] = []
    for piece in pieces:
        choice |= non_empty(**piece)
        logprobs += (piece.get("logprobs") or {}).get("content") or ()
        for name, value in non_empty(**piece.get("delta") or {}).items():
            fields[name] += value if isinstance(value, list) else [value]
    message: Document = dict(fields)
    for name in _STREAMED_TEXTS & fields.keys():
        if all(isinstance(part, str) for part in fields[name]):
            message[name] = "".join(fields[name])
        else:  # Mistral streams its thinking as parts, and then its answer as text
            message[name] = [
                {"type": "text", "text": part} if isinstance(part, str) else part
                for part in fields[name]
            ]
    for name in message.keys() & {"tool_calls", "reasoning_details"}:
        message[name] = _join_by_index(fields[name])
    if "extra_content" in message:
        message["extra_content"] = fields["extra_content"][-1]
    choice.pop("delta", None)
    if "text" in choice and not message:
        choice["text"] = "".join(piece.get("text") or "" for piece in pieces)
    return choice | {"message": message, "logprobs": non_empty(content=logprobs)}


def _join_by_index(pieces: list[Document]) -> list[Document]:
    """Return whole tool calls or reasoning blocks, from pieces that share an index.

    Ollama gives all its calls the index 0 and Gemini gives none, so a piece that names a function
    also begins a new call, unless it repeats the id of the one that is open.
    """
    wholes: list[Document] = []
    open_at: dict[object, Document] = {}
    for number, piece in enumerate(pieces):
        is_call = "function" in piece
        index = piece.get("index", None if is_call else -1 - number)
        place = index, None if is_call else piece.get("type")
        if place not in open_at or (is_call and _begins_another_call(piece, open_at[place])):
            wholes.append({})
            open_at[place] = wholes[-1]
        _merge_piece(open_at[place], piece)
    return wholes


def _begins_another_call(piece: Document, call: Document) -> bool:
    """Return whether a streamed piece starts a new tool call, rather than continuing `call`."""
    is_named = (piece["function"] or {}).get("name") and (call.get("function") or {}).get("name")
    if piece.get("id") and call.get("id"):
        return bool(is_named and piece["id"] != call["id"])
    return bool(is_named) and "index" not in piece


def _merge_piece(whole: Document, piece: Document) -> None:
    """Merge a streamed piece into `whole`: texts are appended, and other values replaced."""
    for name, value in piece.items():
        if isinstance(value, dict):
            _merge_piece(whole.setdefault(name, {}), value)
        elif name in ("arguments", "text", "summary") and isinstance(value, str):
            whole[name] = whole.get(name, "") + value
        elif value not in (None, ""):
            whole[name] = value


def _max_tokens_field(model: ModelSpec, endpoint: Endpoint) -> str:
    """Return the name of the field in which this server takes the cap on output tokens."""
    if _OPENAI_MODEL.match(model.model_id):  # these refuse the old name, wherever they are served
        return "max_completion_tokens"
    # `openai/` with another address is often a local server.
    is_elsewhere = endpoint.vendor.name == "openai" and not endpoint.host.endswith("openai.com")
    return "max_tokens" if is_elsewhere else endpoint.vendor.chat_cap


def _split_content(
    content: str | list[Document] | Document | None,
) -> tuple[str, str, list[Document]]:
    """Split a reply's content into the answer's text, the thinking, and any other parts."""
    if isinstance(content, dict):  # Cloudflare parses an answer that is JSON
        return json.encode(content).decode(), "", []
    if not isinstance(content, list):
        return content or "", "", []
    text = "".join(
        wire.as_text(part.get("text")) or "" for part in content if part.get("type") == "text"
    )
    thought = "".join(_split_content(part["thinking"])[0] for part in content if "thinking" in part)
    return text, thought, [p for p in content if p.get("type") != "text" and "thinking" not in p]


CHAT = wire.Dialect(
    "chat", "/chat/completions", _request_body, _read_answer, _assemble_stream, _ChatUsage
)
