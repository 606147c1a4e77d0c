"""OpenAI's Chat Completions API, as OpenAI and the servers that imitate it speak it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta, Struct

from panoptes.core.exchange import ModelResponse, StopReason, Usage
from panoptes.core.messages import Request
from panoptes.core.models import ModelSpec
from panoptes.providers import schemas
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.options import body_options
from panoptes.providers.wire import (
    Count,
    Document,
    ReportedError,
    UnusableReplyError,
    counted,
    present,
    shaped,
    usage_of,
)

ROUTE = "/chat/completions"
STREAMING: Document = {"stream": True, "stream_options": {"include_usage": True}}

_STOP_REASONS: dict[str, StopReason] = {
    "stop": "end",
    "eos": "end",
    "length": "max_tokens",
    "model_length": "max_tokens",
    "tool_calls": "tool_use",
    "function_call": "tool_use",
    "content_filter": "blocked",
}
_BROKEN_OFF = ("", "error", "abort", "insufficient_system_resource")
_OPENAI_MODEL = re.compile(r"gpt-\d|o\d")
_STREAMED_TEXTS = frozenset({"content", "refusal", "reasoning", "reasoning_content"})
_KEPT_FROM_MESSAGE = ("tool_calls", "function_call", "annotations", "audio")


class _Message(Struct):
    content: str | list[Document] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    finish_reason: str
    message: _Message | None = None  # Gemini sends none for a blocked prompt


class _Completion(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    id: str | None = None
    model: str | None = None
    service_tier: str | None = None


class _Details(Struct):
    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class _Usage(Struct):
    prompt_tokens: Count
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


def body(request: Request, endpoint: Endpoint) -> Document:
    model = request.model
    turns = ((message.role, message.text) for message in request.messages)
    messages: list[Document] = [{"role": role, "content": text} for role, text in turns]
    if request.system:
        messages.insert(0, {"role": "system", "content": _system(request, endpoint)})
    sent = {
        "model": model.model_id,
        "messages": messages,
        _cap_name(model, endpoint): model.max_tokens,
        **body_options(model),
    }
    if request.schema is not None:
        if "response_format" in sent:
            raise schemas.clash("response_format")
        form = schemas.for_openai(request.schema)
        sent["response_format"] = {"type": "json_schema", "json_schema": form}
    return sent


def read(document: Document, model: ModelSpec) -> ModelResponse:
    completion = shaped(document, _Completion)
    choice, first = completion.choices[0], document["choices"][0]
    if first.get("error"):
        raise ReportedError(first)
    stop_reason = _STOP_REASONS.get(choice.finish_reason.partition(":")[0].lower(), "other")
    if choice.finish_reason in _BROKEN_OFF or (not choice.message and stop_reason == "end"):
        raise UnusableReplyError("bad_reply", f"the answer broke off ({choice.finish_reason})")
    message = choice.message or _Message()
    text, other_parts = _text(message.content)
    usage = counted(document.get("usage"), _Usage)
    return ModelResponse(
        text=text or message.refusal or "",
        stop_reason="refusal" if message.refusal else stop_reason,
        usage=_totals(usage) if usage else None,
        raw_stop_reason=choice.finish_reason,
        reasoning=message.reasoning or message.reasoning_content or None,
        model_version=completion.model,
        service_tier=completion.service_tier,
        request_id=completion.id,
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


def assemble(events: Iterable[Document]) -> Document:
    """The completion that a stream spells out."""
    completion: Document = {}
    pieces: defaultdict[int, list[Document]] = defaultdict(list)
    for event in events:
        if event.get("error"):
            raise ReportedError(event)
        if event.get("type") == "done":
            return completion | {"choices": [_joined(pieces[index]) for index in sorted(pieces)]}
        completion |= present(**event)  # the last usage stands: Gemini repeats it in every chunk
        for piece in event.get("choices") or ():
            pieces[piece.get("index", 0)].append(piece)
    raise UnusableReplyError("stream_cut", "the stream ended before the answer did")


def _joined(pieces: list[Document]) -> Document:
    choice: Document = {}
    fields: defaultdict[str, list[Any]] = defaultdict(list)
    logprobs: list[Document] = []
    for piece in pieces:
        choice |= present(**piece)
        logprobs += (piece.get("logprobs") or {}).get("content") or ()
        for name, value in present(**piece.get("delta") or {}).items():
            fields[name] += value if isinstance(value, list) else [value]
    message = {
        name: "".join(parts) if name in _STREAMED_TEXTS else parts for name, parts in fields.items()
    }
    choice.pop("delta", None)
    return choice | {"message": message, "logprobs": present(content=logprobs)}


def _system(request: Request, endpoint: Endpoint) -> str | list[Document] | None:
    """Servers on this API cache unasked, except that OpenRouter passes Anthropic's mark on."""
    if request.model.cache and "openrouter" in (endpoint.provider, endpoint.host.split(".")[0]):
        return [{"type": "text", "text": request.system, "cache_control": {"type": "ephemeral"}}]
    return request.system


def _cap_name(model: ModelSpec, endpoint: Endpoint) -> str:
    """OpenAI's reasoning models refuse the old name, and Ollama silently ignores the new one."""
    at_openai = endpoint.is_azure or endpoint.host.endswith("api.openai.com")
    is_new = at_openai or _OPENAI_MODEL.match(model.model_id)
    return "max_completion_tokens" if is_new else "max_tokens"


def _text(content: str | list[Document] | None) -> tuple[str, list[Document]]:
    if not isinstance(content, list):
        return content or "", []
    text = "".join(part["text"] for part in content if part.get("type") == "text")
    return text, [part for part in content if part.get("type") != "text"]


def _totals(usage: _Usage) -> Usage | None:
    if usage.completion_tokens is None and usage.total_tokens is None:
        return None
    cache = usage.prompt_tokens_details or _Details()
    reasoning = (usage.completion_tokens_details or _Details()).reasoning_tokens
    # Gemini and xAI count reasoning in the total only.
    stated = usage.completion_tokens or 0
    outputs = max(stated, (usage.total_tokens or 0) - usage.prompt_tokens)
    read, written = cache.cached_tokens, cache.cache_write_tokens
    return usage_of(usage.prompt_tokens, outputs, read, written, reasoning or outputs - stated)
