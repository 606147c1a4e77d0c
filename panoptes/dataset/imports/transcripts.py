"""What every format is read into: one conversation's messages, and how it failed if it did."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import groupby
from typing import Any

from msgspec import Struct

from panoptes.core.calls import Message, ModelResponse, Params, StopReason, ToolCall, ToolResult
from panoptes.core.errors import InputError
from panoptes.core.records import fingerprint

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


class StructuredResult(ToolResult, frozen=True):
    """A tool's result that the file holds as an object. Only text is part of an import's id."""


class Run(Struct, frozen=True):
    """The run that made a sample, in a format whose samples have identities of their own."""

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
    run: Run | None = None
    codes: dict[str, str] = {}  # of its last turn, by the code's name
    question: InputError | None = None  # what must be settled, unless it is in the log already

    @property
    def cell(self) -> tuple[str, str]:
        return self.model, self.vignette_id

    @property
    def has_reply(self) -> bool:
        return any(message.role == "assistant" for message in self.messages)


class Exchange(Struct, frozen=True, gc=False):
    """A run of the model's messages, and the run of the user's before it."""

    asked: tuple[Message, ...]
    replied: tuple[Message, ...]

    @property
    def texts(self) -> tuple[str, str]:
        """The prompt and the reply as ids hash them, with the text of any tools' results."""
        return _hashed_text(self.asked), _hashed_text(self.replied)

    @property
    def calls_tools(self) -> bool:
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
    return "\n\n".join(filter(None, (message.text for message in messages)))


def _hashed_text(messages: Sequence[Message]) -> str:
    match messages:
        case [Message(parts=[str(text)])]:  # as nearly always, and much faster
            return text
    texts = []
    for message in messages:
        parts = (part.text if type(part) is ToolResult else part for part in message.parts)
        texts.append("".join(part for part in parts if isinstance(part, str)))
    return "\n\n".join(filter(None, texts))


def ending(stop_reason: str) -> ModelResponse:
    """Return a reply of which only the provider's word for why it stopped is known."""
    word = stop_reason.strip().lower().removeprefix("finishreason.")
    known = (ours for ours, theirs in _STOP_REASONS.items() if word in theirs)
    return ModelResponse("", next(known, "unknown"), None, raw_stop_reason=stop_reason)


def content_hash(system: str | None, texts: Iterable[str], request_id: str | None) -> str:
    """Return the hash of what a row says. `texts` are its prompts and replies in turn."""
    return fingerprint(system, [comparable(text) for text in texts], request_id)[:32]


def comparable(text: str) -> str:
    """Return `text` without what saving it again may change: `1.10`, `TRUE`, `15%`, line breaks."""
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
