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
from panoptes.providers import prompts
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.errors import withheld
from panoptes.providers.prompts import (
    CLAUDE_MARK,
    GPT_MARK,
    marks_of,
    takes_gpt_marks,
    with_gpt_mode,
)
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


class _Message(Struct):
    content: str | list[Document] | Document | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None


class _Choice(Struct):
    finish_reason: str | None = None  # Snowflake leaves it empty
    message: _Message | None = None  # Gemini sends none for a blocked prompt
    text: str | None = None  # in its place, on the older Completions route


class _Completion(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]


class _Details(Struct):
    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    audio_tokens: Count | None = None


class _Usage(Struct):
    prompt_tokens: Count
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_cache_hit_tokens: Count | None = None  # DeepSeek
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


def _body(request: Request, endpoint: Endpoint, stream: bool) -> Document:
    model = request.model
    sent = {
        "model": endpoint.id_of(model),
        "messages": _history(request, endpoint),
        _cap_name(model, endpoint): model.max_tokens,
        **with_gpt_mode(body_options(model), request),
    }
    if sent.get("top_logprobs"):
        sent.setdefault("logprobs", True)
    if request.schema is not None:
        if "response_format" in sent:
            raise prompts.clash("response_format")
        form = prompts.for_openai(request.schema)
        sent["response_format"] = {"type": "json_schema", "json_schema": form}
    functions = (
        {"name": tool.name, "description": tool.description, "parameters": parameters_of(tool)}
        for tool in request.tools
    )
    sent = with_tools(sent, [{"type": "function", "function": each} for each in functions])
    asks_usage = stream and endpoint.vendor.takes_stream_options
    return sent | present(stream=stream, stream_options=asks_usage and {"include_usage": True})


def _history(request: Request, endpoint: Endpoint) -> list[Document]:
    """Return the system prompt and the messages, with their marks for the cache.

    Most servers on this API cache unasked. OpenRouter passes Anthropic's mark on.
    """
    mark = GPT_MARK if takes_gpt_marks(request.model) else CLAUDE_MARK
    marks = marks_of(request) if mark is GPT_MARK or endpoint.vendor.marks_cache else ()
    wants_all = endpoint.vendor.wants_all_reasoning or "deepseek" in request.model.model.lower()
    system = [{"role": "system", "content": request.system}] if request.system else []
    turns = (list(_messages(m, wants_all and bool(request.tools))) for m in request.messages)
    written: list[Document] = []
    for number, turn in enumerate([system, *turns]):
        if number in marks and turn and turn[-1]["content"]:
            turn[-1] |= {"content": marked(turn[-1]["content"], mark)}
        written += turn
    return written


def _messages(message: Message, needs_reasoning: bool) -> Iterator[Document]:
    """Yield a turn's messages: a tool's result is one of its own, straight after the call."""
    written: Document = {"role": message.role, "content": message.text}
    for block in kept_blocks(message, "chat"):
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


def _read(document: Document, model: ModelSpec) -> ModelResponse:
    completion = shaped(document, _Completion)
    choice, first = completion.choices[0], document["choices"][0]
    if first.get("error"):
        raise ReportedError(first)
    if choice.text is not None and not (choice.message and choice.message.content):
        choice.message = _Message(choice.text)
    message, finish = choice.message or _Message(), choice.finish_reason or ""
    if _WITHHELD.search(finish):
        raise withheld(finish)
    text, thought, other_parts = _text(message.content)
    counts = counted(document.get("usage"), _Usage)
    usage = _totals(counts) if counts else None
    calls, reasoning_blocks = _tool_calls(first.get("message") or {})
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
        billed_usd=stated_bill(document.get("usage")),
        raw_stop_reason=finish or None,
        reasoning=word(message.reasoning) or word(message.reasoning_content) or word(thought),
        model_version=word(document.get("model")),
        service_tier=word(document.get("service_tier")),
        request_id=word(document.get("id")),
        tool_calls=calls,
        reasoning_blocks=reasoning_blocks,
        charges=_charges(counts, usage, model) if counts and usage else (),
        extra=present(
            logprobs=first.get("logprobs"),
            choices=document["choices"][1:],
            parts=other_parts,
            refusal=text and message.refusal,
            content_filter=stop_reason == "blocked" and first.get("content_filter_results"),
            system_fingerprint=document.get("system_fingerprint"),
            provider=document.get("provider"),
            citations=document.get("citations"),
            **{name: (first.get("message") or {}).get(name) for name in _KEPT_FROM_MESSAGE},
        ),
    )


def _tool_calls(message: Document) -> tuple[tuple[ToolCall, ...], tuple[Reasoning, ...]]:
    """The message's calls, and what must go back with them."""
    calls: list[ToolCall] = []
    signatures = {}
    for call in message.get("tool_calls") or ():
        if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
            call_id = call.get("id") or f"call_{len(calls)}"  # Gemini leaves it empty
            calls.append(tool_call(call_id, function.get("name"), function.get("arguments")))
            if signature := call.get("extra_content"):
                signatures[calls[-1].id] = {"extra_content": signature}
    block = present(**{name: message.get(name) for name in _SENT_BACK}, tool_calls=signatures)
    if not calls:  # Gemini signs a plain turn too
        block = present(extra_content=block.get("extra_content"))
    return tuple(calls), (Reasoning("chat", block),) if block else ()


def _assemble(events: Iterable[Document]) -> Document:
    """The completion that a stream spells out. Once each choice has finished, it is whole."""
    completion: Document = {}
    pieces: defaultdict[int, list[Document]] = defaultdict(list)

    def has_finished() -> bool:
        ends = (any(piece.get("finish_reason") for piece in own) for own in pieces.values())
        return bool(pieces) and all(ends)

    for event in events:
        if event.get("type") == "done":
            break
        if event.get("error") and not has_finished():
            raise ReportedError(event)
        completion |= present(**event)  # the last usage stands: Gemini repeats it in every chunk
        for piece in event.get("choices") or ():
            pieces[piece.get("index", 0)].append(piece)
    else:  # Hugging Face, Perplexity and GPUStack send no [DONE]
        if not has_finished():
            raise UnusableReplyError("stream_cut", "the stream ended before the answer did")
    completion.pop("error", None)
    return completion | {"choices": [_joined(pieces[index]) for index in sorted(pieces)]}


def _joined(pieces: list[Document]) -> Document:
    choice: Document = {}
    fields: defaultdict[str, list[Any]] = defaultdict(list)
    logprobs: list[Document] = []
    for piece in pieces:
        choice |= present(**piece)
        logprobs += (piece.get("logprobs") or {}).get("content") or ()
        for name, value in present(**piece.get("delta") or {}).items():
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
        message[name] = _by_index(fields[name])
    if "extra_content" in message:
        message["extra_content"] = fields["extra_content"][-1]
    choice.pop("delta", None)
    if "text" in choice and not message:
        choice["text"] = "".join(piece.get("text") or "" for piece in pieces)
    return choice | {"message": message, "logprobs": present(content=logprobs)}


def _by_index(pieces: list[Document]) -> list[Document]:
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
        if place not in open_at or (is_call and _begins_another(piece, open_at[place])):
            wholes.append({})
            open_at[place] = wholes[-1]
        _extend(open_at[place], piece)
    return wholes


def _begins_another(piece: Document, call: Document) -> bool:
    is_named = (piece["function"] or {}).get("name") and (call.get("function") or {}).get("name")
    if piece.get("id") and call.get("id"):
        return bool(is_named and piece["id"] != call["id"])
    return bool(is_named) and "index" not in piece


def _extend(whole: Document, piece: Document) -> None:
    for name, value in piece.items():
        if isinstance(value, dict):
            _extend(whole.setdefault(name, {}), value)
        elif name in ("arguments", "text", "summary") and isinstance(value, str):
            whole[name] = whole.get(name, "") + value
        elif value not in (None, ""):
            whole[name] = value


def _cap_name(model: ModelSpec, endpoint: Endpoint) -> str:
    """OpenAI's reasoning models refuse the old name, wherever they are served."""
    if _OPENAI_MODEL.match(model.model_id):
        return "max_completion_tokens"
    # `openai/` with another address is often a local server.
    is_elsewhere = endpoint.vendor.name == "openai" and not endpoint.host.endswith("openai.com")
    return "max_tokens" if is_elsewhere else endpoint.vendor.chat_cap


def _text(content: str | list[Document] | Document | None) -> tuple[str, str, list[Document]]:
    """The answer, the thinking among its parts, and any other parts."""
    if isinstance(content, dict):  # Cloudflare parses an answer that is JSON
        return json.encode(content).decode(), "", []
    if not isinstance(content, list):
        return content or "", "", []
    text = "".join(word(part.get("text")) or "" for part in content if part.get("type") == "text")
    thought = "".join(_text(part["thinking"])[0] for part in content if "thinking" in part)
    return text, thought, [p for p in content if p.get("type") != "text" and "thinking" not in p]


def _charges(counts: _Usage, usage: Usage, model: ModelSpec) -> tuple[BilledPass, ...]:
    charge = BilledPass(
        usage,
        long_cache_tokens=usage.cache_write_tokens if has_long_cache(model) else 0,
        audio_input_tokens=(counts.prompt_tokens_details or _Details()).audio_tokens or 0,
        audio_output_tokens=(counts.completion_tokens_details or _Details()).audio_tokens or 0,
    )
    return itemised(charge)


def _totals(usage: _Usage) -> Usage | None:
    if usage.completion_tokens is None and usage.total_tokens is None:
        return None
    cache = usage.prompt_tokens_details or _Details()
    reasoning = (usage.completion_tokens_details or _Details()).reasoning_tokens
    # Gemini and xAI count reasoning in the total only.
    stated = usage.completion_tokens or 0
    outputs = max(stated, (usage.total_tokens or 0) - usage.prompt_tokens)
    read, written = cache.cached_tokens or usage.prompt_cache_hit_tokens, cache.cache_write_tokens
    return usage_of(usage.prompt_tokens, outputs, read, written, reasoning or outputs - stated)


def _usage(counts: object) -> Usage | None:
    usage = counted(counts, _Usage)
    return _totals(usage) if usage else None


CHAT = Dialect("/chat/completions", _body, _read, _assemble, _usage)
