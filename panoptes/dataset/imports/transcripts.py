"""What every format is read into: one conversation's messages, and how it failed if it did."""

import re
from base64 import b64decode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from itertools import groupby
from typing import Any

from msgspec import Struct

from panoptes.core.calls import (
    Image,
    Message,
    ModelResponse,
    Params,
    Part,
    Reasoning,
    Role,
    StopReason,
    ToolCall,
    ToolResult,
    media_type,
)
from panoptes.core.errors import InputError
from panoptes.core.records import fingerprint
from panoptes.core.text import choose_from, clipped
from panoptes.study.table_formats import json_text, json_value

# The words of OpenAI, Anthropic, Gemini, Bedrock and Inspect, in lower case.
_STOP_REASONS: dict[StopReason, tuple[str, ...]] = {
    "end": ("end", "stop", "end_turn", "stop_sequence", "eos", "completed"),
    "max_tokens": ("length", "max_tokens", "max_output_tokens", "model_length"),
    "refusal": ("refusal",),
    "blocked": ("blocked", "content_filter", "content_filtered", "safety", "prohibited_content"),
    "tool_use": ("tool_use", "tool_calls", "function_call"),
}

MAX_IN_A_SPREADSHEET_CELL = 32_767
_NUMBER = re.compile(r"([+-]?[0-9][0-9.,]*(?:[eE][+-]?[0-9]{1,2})?) ?(%?)")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?")
_MAX_DIGITS = 15  # that a spreadsheet keeps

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


class StructuredResult(ToolResult, frozen=True):
    """A tool's result that the file holds as an object. Only text is part of an import's id."""


class SampleRun(Struct, frozen=True):
    """The id and time of the run behind an archive's sample, and the ids given to its answer."""

    id: str
    at: datetime
    response_id: str
    slot: str  # the same for every attempt at the sample


class Transcript(Struct, frozen=True, kw_only=True, gc=False):
    """One row of a table, or one sample of an archive.

    With a `failure`, the turn after the last reply in `messages` is missing.
    """

    where: str  # for errors
    source: dict[str, Any]  # for the record's `extra`
    family: str
    model: str
    vignette_id: str
    params: Params
    epoch: int | None = None  # by default, the cell's next
    system: str | None = None
    messages: tuple[Message, ...]
    ending: ModelResponse | None = None  # of the last reply; any text in it is what gets logged
    failure: str | None = None
    content: str = ""  # its `content_hash`, by which a row is known if it has no `run`
    run: SampleRun | None = None
    codes: dict[str, str] = {}  # of its last turn, by the code's name
    question: InputError | None = None  # what must be settled, unless it is in the log already

    @property
    def cell(self) -> tuple[str, str]:
        """Its model and its vignette's id."""
        return self.model, self.vignette_id

    @property
    def has_reply(self) -> bool:
        """Whether the model replied at least once."""
        return any(message.role == "assistant" for message in self.messages)


class Exchange(Struct, frozen=True, gc=False):
    """A run of the model's messages, and the run of the user's before it."""

    asked: tuple[Message, ...]
    replied: tuple[Message, ...]

    @property
    def texts(self) -> tuple[str, str]:
        """The texts of the prompt and of the reply, with tools' results, as hashed for ids."""
        return _hashed_text(self.asked), _hashed_text(self.replied)

    @property
    def calls_tools(self) -> bool:
        """Whether the reply holds a tool call."""
        return any(isinstance(part, ToolCall) for one in self.replied for part in one.parts)


def exchanges(messages: Iterable[Message]) -> list[Exchange]:
    """Return each of the model's replies with what it answered. The last prompt may have none."""
    found, asked = [], tuple[Message, ...]()
    for role, run in groupby(messages, lambda message: message.role):
        if role == "user":
            asked = tuple(run)
        else:
            found.append(Exchange(asked, tuple(run)))
    return found


def turns(steps: Sequence[Exchange]) -> Iterator[Sequence[Exchange]]:
    """Yield the exchanges of each turn. As in a sweep, a turn goes on while tools are answered."""
    start = 0
    for number in range(1, len(steps)):
        if not steps[number - 1].calls_tools or text_of(steps[number].asked).strip():
            yield steps[start:number]
            start = number
    if steps:
        yield steps[start:]


def text_of(messages: Iterable[Message]) -> str:
    """Return the texts of some messages, joined by blank lines."""
    return "\n\n".join(filter(None, (message.text for message in messages)))


def _hashed_text(messages: Sequence[Message]) -> str:
    """Return the text of some messages as an import's id hashes it, with tools' results."""
    match messages:
        case [Message(parts=[str(text)])]:  # as nearly always, and much faster
            return text
    texts = []
    for message in messages:
        parts = (part.text if type(part) is ToolResult else part for part in message.parts)
        texts.append("".join(part for part in parts if isinstance(part, str)))
    return "\n\n".join(filter(None, texts))


def ending(stop_reason: str) -> ModelResponse:
    """Return an empty `ModelResponse` that carries only a provider's stop reason."""
    word = stop_reason.strip().lower().removeprefix("finishreason.")
    known = (ours for ours, theirs in _STOP_REASONS.items() if word in theirs)
    return ModelResponse("", next(known, "unknown"), None, raw_stop_reason=stop_reason)


def content_hash(system: str | None, texts: Iterable[str], request_id: str | None) -> str:
    """Return the hash of what a row says. `texts` are its prompts and replies in turn."""
    return fingerprint(system, [comparable(text) for text in texts], request_id)[:32]


def comparable(text: str) -> str:
    """Return `text` normalised, so that it compares equal after a spreadsheet has saved it.

    Saving may change `1.10`, `TRUE`, `15%` and line breaks.
    """
    text = text.replace("\r\n", "\n")[:MAX_IN_A_SPREADSHEET_CELL].strip()
    if len(text) > 2 * _MAX_DIGITS:
        return text
    if text.lower() in ("true", "false"):
        return text.lower()
    if (found := _NUMBER.fullmatch(text)) and sum(map(str.isdigit, text)) <= _MAX_DIGITS:
        digits = found[1].replace(",", "" if _GROUPED.fullmatch(found[1]) else ".")
        if digits.count(".") <= 1:
            return f"{float(digits) / (100 if found[2] else 1):.15g}"
    return text


class Chat:
    """A conversation parsed from a cell of JSON, in any of the common APIs' spellings."""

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
        """Parse one message, and add it to `messages` or to the system prompt."""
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
        """Return a tool's result, as text if it has any, or else as its JSON."""
        call_id = str(_first(fields, ("tool_call_id", "tool_use_id", "call_id", "name")) or "")
        had_other_parts, text = self.has_other_parts, self._text(content)
        if text or not content:
            return ToolResult(call_id, text)
        self.has_other_parts = had_other_parts
        return StructuredResult(call_id, json_text(content))

    def _thought(self, content: Any) -> Reasoning:
        """Return a block of the model's reasoning."""
        text = self._text(_first(content, ("summary",)) or content)
        return Reasoning("chat", {"reasoning_content": text})

    def _text(self, content: Any) -> str:
        """Return the text in some content, without its other parts."""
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
    """Yield the tool calls in a message or block, and any result that came with them.

    ShareGPT has a call in the message's text, as JSON.
    """
    if not isinstance(content, str) or "name" in fields:
        yield _call(fields)
    else:
        yield from map(_call, _listed(json_value(content)) or [{"arguments": content}])
    if isinstance(output := fields.get("output"), str):  # the provider ran it
        yield StructuredResult(str(fields.get("id") or ""), json_text(output))


def _call(fields: Fields) -> ToolCall:
    """Return a tool call, from any of the APIs' ways of writing one."""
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
    """Return the provider's word for why a reply stopped, if the message has one."""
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
    """Return the JSON objects in a value that is one object or a list of them."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]
