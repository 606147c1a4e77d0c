"""One logged answer as an Inspect sample, with its codes as Scores, and back without loss."""

from base64 import b64decode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import msgspec
from inspect_ai.event import ModelEvent
from inspect_ai.log import EvalSample
from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
    Content,
    ContentImage,
    ContentReasoning,
    ContentText,
    GenerateConfig,
    ModelOutput,
    ModelUsage,
    StopReason,
)
from inspect_ai.scorer import NOANSWER, Score
from inspect_ai.tool import ToolCall

from panoptes.coding.codes import final_codes
from panoptes.core.calls import Context, Price, Usage
from panoptes.core.codebook import Codebook, Coding
from panoptes.core.errors import InputError, refuse_newer
from panoptes.core.records import LOG_VERSION, ResponseRecord, fingerprint
from panoptes.study.logs import ImageStore
from panoptes.trajectories.charges import RECORD_KEY, TERMS_KEY, PriceTerms
from panoptes.trajectories.verdicts import CODE_KEY

CHECKSUM_KEY = "panoptes_sha256"

_ATTACHED = "attachment://"
_IN_MESSAGES = ("system", "prompt", "response", "reasoning")
_STOP_REASONS: dict[str, StopReason] = {
    "end": "stop",
    "max_tokens": "max_tokens",
    "refusal": "content_filter",
    "blocked": "content_filter",
    "tool_use": "tool_calls",
}


def sample_of(
    record: ResponseRecord,
    earlier: Sequence[ResponseRecord],
    price: Price | None,
    images: ImageStore,
) -> EvalSample:
    """Return `record` as a sample, whose messages begin with its `earlier` turns."""
    asked = _messages(record, earlier, images)
    output = _output(record)
    started = record.run_at - timedelta(seconds=record.latency_s or 0)
    fields = msgspec.to_builtins(record)
    in_messages = [key for key in _IN_MESSAGES if key != "prompt" or _is_asked(record)]
    terms = PriceTerms(
        record.origin, record.service_tier, record.batch_id, price, record.billed_usd
    )
    call = ModelEvent(
        uuid=f"{record.response_id}-call",
        model=record.model,
        input=asked,
        tools=[],
        tool_choice="none",
        config=generate_config(record),
        output=output,
        retries=record.attempts - 1,
        timestamp=started,
        completed=record.run_at,
        working_start=0,
        working_time=record.latency_s,
        metadata={
            RECORD_KEY: {key: value for key, value in fields.items() if key not in in_messages},
            CHECKSUM_KEY: fingerprint(fields),
            TERMS_KEY: msgspec.to_builtins(terms),
        },
    )
    return EvalSample(
        id=f"{record.vignette_id}.turn{record.turn}" if record.turn else record.vignette_id,
        epoch=record.epoch + 1,
        uuid=record.response_id,
        input=record.prompt,
        target="",
        messages=[*asked, output.message],
        output=output,
        metadata={
            "vignette_id": record.vignette_id,
            "family": record.family,
            "turn": record.turn,
            "origin": record.origin,
            **record.params,
        },
        events=[call],
        model_usage={record.model: output.usage} if output.usage else {},
        started_at=started.isoformat(),
        completed_at=record.run_at.isoformat(),
        total_time=record.latency_s,
        working_time=record.latency_s,
    )


def record_of(sample: dict[str, Any]) -> ResponseRecord:
    """Return the line of the log that a stored sample was made from."""
    where = f"sample {sample['id']}, epoch {sample['epoch']}"
    noted = (event.get("metadata") or {} for event in sample.get("events", ()))
    kept = next((said for said in noted if RECORD_KEY in said), None)
    if kept is None:
        raise InputError("it has lost the event that held its record", where=where)
    refuse_newer(kept[RECORD_KEY]["v"], LOG_VERSION, where=where)
    fields = _texts(sample) | kept[RECORD_KEY]
    if fingerprint(fields) != kept.get(CHECKSUM_KEY):
        raise InputError("it was changed after it was sealed", where=where)
    return msgspec.convert(fields, ResponseRecord)


def generate_config(record: ResponseRecord) -> GenerateConfig:
    """Return the settings that Inspect's tools show. The record keeps all that were sent."""
    shown: dict[str, Any] = {
        name: value
        for name in ("temperature", "top_p")
        if type(value := record.options.get(name)) in (int, float)
    }
    return GenerateConfig(max_tokens=record.max_tokens, **shown)


def images_of(sample: dict[str, Any]) -> Iterator[bytes]:
    """Yield the images that came with a stored sample's messages."""
    for message in sample["messages"]:
        for url in _parts(sample, message, "image"):
            with suppress(ValueError):
                yield b64decode(url.partition(",")[2])


def _messages(
    record: ResponseRecord, earlier: Sequence[ResponseRecord], images: ImageStore
) -> list[ChatMessage]:
    """Return the messages that a model was sent for an answer, earlier turns included."""
    messages: list[ChatMessage] = []
    if record.system is not None:
        messages.append(ChatMessageSystem(id=f"{record.response_id}-system", content=record.system))
    for turn in earlier:
        messages += [*_question(turn, images), _answer(turn)]
    return [*messages, *_question(record, images)]


def _question(record: ResponseRecord, images: ImageStore) -> Iterator[ChatMessage]:
    """Yield the messages that one turn added before its answer: prelude, results and prompt."""
    id_, context = record.response_id, record.context or Context()
    for number, line in enumerate(context.prelude):
        kind = ChatMessageAssistant if number % 2 else ChatMessageUser
        yield kind(id=f"{id_}-prelude{number}", content=line, source="input")
    for number, result in enumerate(context.tool_results):
        yield ChatMessageTool(
            id=f"{id_}-tool{number}", content=result.text, tool_call_id=result.call_id
        )
    if _is_asked(record):
        shown: list[Content] = [ContentImage(image=images.read(each).url) for each in record.images]
        content = [*shown, ContentText(text=record.prompt)] if shown else record.prompt
        yield ChatMessageUser(id=f"{id_}-user", content=content, source="input")


def _is_asked(record: ResponseRecord) -> bool:
    """Return whether a record answers a prompt, and not only its tools' results."""
    return bool(record.prompt or not record.context)


def _answer(record: ResponseRecord) -> ChatMessageAssistant:
    """Return a record's answer as an assistant's message, with reasoning and tool calls."""
    # Always as parts: Inspect's reader would cut <think> tags out of a plain string.
    parts: list[Content] = [ContentText(text=record.response)]
    if record.reasoning is not None:
        parts.insert(0, ContentReasoning(reasoning=record.reasoning))
    calls = [
        ToolCall(call.id, call.name, call.arguments if isinstance(call.arguments, dict) else {})
        for call in record.tool_calls
    ]
    return ChatMessageAssistant(
        id=record.response_id,
        content=parts,
        tool_calls=calls or None,
        source="generate",
        model=record.model,
    )


def _output(record: ResponseRecord) -> ModelOutput:
    """Return a record's answer, stop reason and usage as Inspect's model output."""
    stop_reason = _STOP_REASONS.get(record.stop_reason, "unknown")
    return ModelOutput(
        model=record.model_version or record.model,
        choices=[ChatCompletionChoice(message=_answer(record), stop_reason=stop_reason)],
        usage=_model_usage(record.usage) if record.usage else None,
        time=record.latency_s,
    )


def _model_usage(usage: Usage) -> ModelUsage:
    """Return our token counts as Inspect's, whose input leaves out the cached tokens."""
    return ModelUsage(
        input_tokens=usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
        output_tokens=usage.output_tokens,
        total_tokens=usage.input_tokens + usage.output_tokens,
        input_tokens_cache_read=usage.cache_read_tokens or None,
        input_tokens_cache_write=usage.cache_write_tokens or None,
        reasoning_tokens=usage.reasoning_tokens or None,
    )


def _texts(sample: dict[str, Any]) -> dict[str, str | None]:
    """Return the texts of a record that a stored sample keeps only in its messages."""
    last = {message["role"]: message for message in sample["messages"]}
    texts = {role: "\n".join(_parts(sample, message, "text")) for role, message in last.items()}
    thoughts = _parts(sample, last["assistant"], "reasoning") if "assistant" in last else []
    return {
        "system": texts.get("system"),
        "prompt": texts.get("user"),
        "response": texts.get("assistant"),
        "reasoning": thoughts[0] if thoughts else None,
    }


def _parts(sample: dict[str, Any], message: dict[str, Any], kind: str) -> list[str]:
    """Return a stored message's parts of one kind. Inspect keeps some apart, as attachments."""
    content, attached = message["content"], sample.get("attachments", {})
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    found = (part[kind] for part in parts if part["type"] == kind)
    return [
        attached.get(text.removeprefix(_ATTACHED), text) if text.startswith(_ATTACHED) else text
        for text in found
    ]


def code_scores(codebook: Codebook, codings: Sequence[Coding]) -> dict[str, Score]:
    """Return a Score for each code: the final value, with each coder's own in its metadata."""
    return {
        name: Score(
            value=NOANSWER if final.value is None else msgspec.to_builtins(final.value),
            reason="the coders disagree" if final.value is None else None,
            metadata={
                CODE_KEY: codebook.version,
                "source": final.source,
                "coders": [_judgement(coding, name) for coding in codings if name in coding.codes],
            },
        )
        for codes in final_codes(codebook, codings).values()
        for name, final in codes.items()
    }


def _judgement(coding: Coding, name: str) -> dict[str, Any]:
    """Return one coder's value for a code, as a Score's metadata keeps it."""
    said = {"coder": coding.coder, "kind": coding.kind, "value": coding.codes[name]}
    more = {"anchor": coding.anchors.get(name), "simulated": coding.simulated}
    return said | {key: value for key, value in more.items() if value}
