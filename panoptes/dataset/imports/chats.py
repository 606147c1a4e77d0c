"""Lists of chat messages, as OpenAI, Anthropic, Gemini, LangChain and ShareGPT write them."""

import re
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any

from panoptes.core.calls import (
    Image,
    Message,
    Part,
    Reasoning,
    Role,
    ToolCall,
    ToolResult,
    media_type,
)
from panoptes.core.errors import InputError
from panoptes.core.text import choose_from, clipped
from panoptes.dataset.imports.transcripts import StructuredResult
from panoptes.study.table_formats import json_text, json_value

Fields = dict[str, Any]

_SYSTEM = ("system", "developer")
_USER = ("user", "human")
_MODEL = ("assistant", "model", "ai", "gpt", "chatgpt", "bot", "reasoning")
# These name both a role, in ShareGPT and the Responses API, and a type of part.
_CALL = re.compile(r"\w+_call|\w*tool_use")
_RESULT = re.compile(r"tool|function|observation|tool_response|\w+_call_output|\w*tool_result")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")

_TEXT_FIELDS = ("content", "parts", "value", "text", "refusal", "output")
_CALL_FIELDS = ("function_call", "functionCall", "toolUse", "executable_code", "executableCode")
_RESULT_FIELDS = (
    *("function_response", "functionResponse", "toolResult"),
    *("code_execution_result", "codeExecutionResult"),
)
_ARGUMENT_FIELDS = ("arguments", "args", "input", "action")
_STOP_FIELDS = ("finish_reason", "stop_reason", "finishReason", "stopReason")
_IMAGE_FIELDS = ("image_url", "url", "source", "inline_data", "inlineData", "data", "base64")
_LANGCHAIN_CLASS = re.compile(r"message(chunk)?$")


class Chat:
    """The `system` prompt and `messages` that a cell lists in JSON."""

    def __init__(self, cell: str, where: str) -> None:
        self.system: str | None = None
        self.messages: list[Message] = []
        self.stop_reason: str | None = None  # of the last reply, where the file has one
        self.has_other_parts = False  # such as audio or a link to an image, which are left out
        self._where = where
        if not isinstance(listed := json_value(cell), list):
            fix = 'It takes [{"role": "user", "content": "..."}, ...].'
            if cell.lstrip().startswith("[{'"):
                fix = 'From pandas, save with to_json(FILE, orient="records", lines=True).'
            raise InputError("this is not a list of messages in JSON", where=where, fix=fix)
        try:
            for message in listed:
                self._add(_unwrapped(message))
        except RecursionError:
            raise InputError("a message is nested too deeply", where=where) from None

    def _add(self, fields: Fields) -> None:
        name = fields.get("role") or fields.get("from") or fields.get("type")
        if not isinstance(name, str):
            fix = 'Write each as {"role": "user", "content": "..."}.'
            raise InputError("a message has no role", where=self._where, fix=fix)
        name = _LANGCHAIN_CLASS.sub("", name.lower())
        is_call, is_result = _CALL.fullmatch(name), _RESULT.fullmatch(name)
        if not (is_call or is_result or name in (*_SYSTEM, *_USER, *_MODEL)):
            cause = f'a message has the role "{clipped(json_text(name))}"'
            fix = choose_from(name, ("system", "user", "assistant", "tool"))
            raise InputError(cause, where=self._where, fix=fix)
        role: Role = "assistant" if is_call or name in _MODEL else "user"
        parts = list(self._parts(fields | {"type": name}, is_message=True))
        if not parts and fields.keys().isdisjoint((*_TEXT_FIELDS, "tool_calls")):
            cause = f"a message has none of the fields {', '.join(_TEXT_FIELDS)}"
            raise InputError(cause, where=self._where, fix='Put its text under "content".')
        message = Message(role, tuple(_each_once(parts)))
        if name in _SYSTEM and self._awaits_system():
            self.system = "\n\n".join(filter(None, (self.system, message.text))) or None
            return
        self.messages.append(message)
        if role == "assistant":
            self.stop_reason = _stop_reason(fields)

    def _awaits_system(self) -> bool:
        """Return whether a system message would open the chat. A later one is part of a prompt."""
        if self.system:
            return not self.messages
        return all(message.role == "user" for message in self.messages)

    def _parts(self, value: Any, *, is_message: bool = False) -> Iterator[Part]:
        """Yield what a message holds, or one of the blocks of its content."""
        if isinstance(value, list):
            for item in value:
                yield from self._parts(item)
            return
        if not isinstance(value, dict):
            if value is not None:
                yield json_text(value)
            return
        kind, content = str(value.get("type")), _first(value, _TEXT_FIELDS)
        if _CALL.fullmatch(kind):
            yield from _calls(value, content)
        elif _RESULT.fullmatch(kind):
            yield self._result(value, content)
        elif kind in _THOUGHTS or value.get("thought"):
            yield self._thought(content or _first(value, (*_THOUGHTS, "summary")))
        elif found := _first(value, _RESULT_FIELDS):
            answered = _first(found, ("id", "toolUseId", "name")) or ""
            yield StructuredResult(str(answered), json_text(_first(found, ("response",)) or found))
        else:
            yield from self._said(value, content, is_message)

    def _said(self, fields: Fields, content: Any, is_message: bool) -> Iterator[Part]:
        """Yield the reasoning, the text or image, and the tool calls of a message or a block."""
        more = fields.get("additional_kwargs")  # where LangChain keeps what it has no field for
        if thought := _first(fields, _THOUGHTS) or _first(more, _THOUGHTS):
            yield self._thought(thought)
        yield from self._parts(content or _first(more, ("refusal",)))
        calls = [*_listed(fields.get("tool_calls")), *_listed(fields.get("invalid_tool_calls"))]
        calls = calls or _listed(_first(fields, _CALL_FIELDS))
        calls = calls or _listed(_first(more, ("tool_calls", "function_call")))
        yield from map(_call, calls)
        has_text = any(fields.get(name) is not None for name in _TEXT_FIELDS)
        if not (is_message or has_text or calls or thought):
            if image := _image(fields):
                yield image
            else:
                self.has_other_parts = True

    def _result(self, fields: Fields, content: Any) -> ToolResult:
        call_id = str(_first(fields, ("tool_call_id", "tool_use_id", "call_id", "name")) or "")
        had_other_parts, text = self.has_other_parts, self._text(content)
        if text or not content:
            return ToolResult(call_id, text)
        self.has_other_parts = had_other_parts
        return StructuredResult(call_id, json_text(content))

    def _thought(self, content: Any) -> Reasoning:
        text = self._text(_first(content, ("summary",)) or content)
        return Reasoning("chat", {"reasoning_content": text})

    def _text(self, content: Any) -> str:
        return "".join(part for part in self._parts(content) if isinstance(part, str))


def system_text(cell: str, where: str) -> str:
    """Return a system prompt, which Anthropic writes as blocks and Gemini as a message."""
    match json_value(cell):
        case [{"text": _}, *_] | {"parts": _} as content:
            return Chat(json_text([{"role": "system", "content": content}]), where).system or ""
    return cell


def calls_in(value: Any, depth: int = 8) -> Iterator[ToolCall]:
    """Yield the tool calls in any part of a provider's reply."""
    if isinstance(value, list) and depth:
        for item in value:
            yield from calls_in(item, depth - 1)
    elif isinstance(value, dict) and depth:
        if _CALL.fullmatch(str(value.get("type"))):
            yield _call(value)
        elif listed := _listed(_first(value, ("tool_calls", *_CALL_FIELDS))):
            yield from map(_call, listed)
        else:
            yield from calls_in(list(value.values()), depth - 1)


def _unwrapped(message: Any) -> Fields:
    """Return a message's own fields, which LangChain's two ways of saving one both nest."""
    match message:
        case {"lc": _, "id": [*_, str(kind)], "kwargs": dict(fields)}:
            return fields | {"type": kind}
        case {"type": str(kind), "data": dict(fields)}:
            return fields | {"type": kind}
        case [str(role), content]:
            return {"role": role, "content": content}
    return message if isinstance(message, dict) else {}


def _calls(fields: Fields, content: Any) -> Iterator[Part]:
    """Yield a message or block that is a call. ShareGPT has it in the message's text, as JSON."""
    if not isinstance(content, str) or "name" in fields:
        yield _call(fields)
    else:
        yield from map(_call, _listed(json_value(content)) or [{"arguments": content}])
    if isinstance(output := fields.get("output"), str):  # the provider ran it
        yield StructuredResult(str(fields.get("id") or ""), json_text(output))


def _call(fields: Fields) -> ToolCall:
    named = _first(fields, ("function", "custom"))
    own = named if isinstance(named, dict) else fields
    name = own.get("name") or named or fields.get("type") or "tool"
    given = _first(own, _ARGUMENT_FIELDS) or {k: own[k] for k in ("code", "queries") if k in own}
    text = json_text(given)
    parsed = json_value(text)
    call_id = _first(fields, ("call_id", "id", "toolUseId")) or ""
    return ToolCall(str(call_id), json_text(name), parsed if isinstance(parsed, dict) else text)


def _each_once(parts: list[Part]) -> Iterator[Part]:
    """Yield the parts without repeats: LangChain lists calls and reasoning in two places."""
    seen: list[Part] = []
    for part in parts:
        if isinstance(part, Reasoning) or (isinstance(part, ToolCall) and part.id):
            if part in seen:
                continue
            seen.append(part)
        yield part


def _image(value: Any) -> Image | None:
    """Return the image that a block holds in base64, under whichever of the APIs' names."""
    while isinstance(value, dict):
        value = _first(value, _IMAGE_FIELDS)
    if isinstance(value, str):
        with suppress(ValueError):
            data = b64decode(value.rpartition("base64,")[2].translate(str.maketrans("-_", "+/")))
            if kind := media_type(data):
                return Image(kind, data, sha256(data).hexdigest())
    return None


def _stop_reason(fields: Fields) -> str | None:
    found = _first(fields, _STOP_FIELDS) or _first(fields.get("response_metadata"), _STOP_FIELDS)
    if not found and fields.get("refusal"):
        return "refusal"
    return found if isinstance(found, str) else None


def _first(fields: Any, names: tuple[str, ...]) -> Any:
    """Return the first of these fields that has a value. SDKs write the others as null."""
    if not isinstance(fields, dict):
        return None
    return next((fields[name] for name in names if fields.get(name)), None)


def _listed(value: Any) -> list[Fields]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]
