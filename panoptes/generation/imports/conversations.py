"""A list of chat messages as turns: each reply of the model, with what it was answering."""

from itertools import groupby
from typing import Any

from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.core.exchange import ModelResponse
from panoptes.core.spelling import choose_from, clipped
from panoptes.study.tables.formats import json_text, json_value

# The roles of OpenAI, Anthropic, Gemini, LangChain and ShareGPT, by who speaks.
_SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "tool", "function", "function_call_output"), "user"),
    **dict.fromkeys(("assistant", "model", "ai", "gpt"), "model"),
    **dict.fromkeys(("reasoning", "function_call", "web_search_call"), "model"),
}
_TEXT_FIELDS = ("content", "parts", "value", "text", "refusal", "output")
_TOOL_CALLS = ("tool_use", "toolUse", "function_call", "functionCall", "web_search_call")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")


class Exchange(Struct, frozen=True, gc=False):
    prompt: str
    reply: ModelResponse


class Transcript(Struct, frozen=True):
    system: str | None
    turns: tuple[Exchange, ...]
    is_open: bool = False  # it ends with a message that has no reply
    has_media: bool = False  # it has parts that are not text, which are left out


class _Said:
    """The text, reasoning and tool calls in one speaker's run of messages."""

    def __init__(self, messages: list[Any]) -> None:
        self.reasoning: list[str] = []
        self.tool_calls: list[Any] = []
        self.has_media = False
        self.text = "\n\n".join(filter(None, map(self._text, messages)))

    def _text(self, part: Any) -> str:
        if isinstance(part, list):
            return "".join(map(self._text, part))
        if not isinstance(part, dict):
            return "" if part is None else json_text(part)
        if part.get("type") in _TOOL_CALLS or not part.keys().isdisjoint(_TOOL_CALLS):
            self.tool_calls += [part] if part.get("function_call", True) else []
        if isinstance(calls := part.get("tool_calls"), list):
            self.tool_calls += calls
        text = self._text(next((part[key] for key in _TEXT_FIELDS if part.get(key)), None))
        if part.get("type") in _THOUGHTS or part.get("thought"):
            self.reasoning.append(text or self._text(part.get("thinking") or part.get("summary")))
            return ""
        if thought := part.get("reasoning") or part.get("reasoning_content"):
            self.reasoning.append(self._text(thought))
        if part.keys().isdisjoint(("role", *_TEXT_FIELDS)) and part not in self.tool_calls:
            self.has_media = True
        return text

    def as_reply(self) -> ModelResponse:
        calls = json_value(json_text(self.tool_calls))
        return ModelResponse(
            self.text,
            "tool_use" if calls else "unknown",
            None,
            reasoning="\n\n".join(filter(None, self.reasoning)) or None,
            extra={"tool_calls": calls} if calls else {},
        )


def read_transcript(cell: str, last_reply: str | None, where: str) -> Transcript:
    """The messages that `cell` lists in JSON. `last_reply` answers them if they end unanswered."""
    if not isinstance(messages := json_value(cell), list):
        fix = 'It takes [{"role": "user", "content": "..."}, ...].'
        if cell.lstrip().startswith("[{'"):
            fix = 'From pandas, save with to_json(FILE, orient="records", lines=True).'
        raise InputError("this is not a list of messages in JSON", where=where, fix=fix)
    asked: list[str] = []
    system, turns, has_media = None, [], False
    for speaker, run in groupby(messages, lambda message: _speaker(message, where)):
        try:
            said = _Said(list(run))
        except RecursionError:
            raise InputError("a message is nested too deeply", where=where) from None
        has_media |= said.has_media
        if speaker == "model":
            turns.append(Exchange("\n\n".join(asked), said.as_reply()))
            asked = []
        elif speaker == "system" and not turns and system is None:
            system = said.text
        else:
            asked.append(said.text)
    if asked and last_reply is not None:
        turns.append(Exchange("\n\n".join(asked), ModelResponse(last_reply, "unknown", None)))
        asked = []
    return Transcript(system or None, tuple(turns), bool(asked), has_media)


def _speaker(message: object, where: str) -> str:
    role = None
    if isinstance(message, dict):
        role = message.get("role") or message.get("from") or message.get("type")
    if not isinstance(role, str):
        fix = 'Write each as {"role": "user", "content": "..."}.'
        raise InputError("a message has no role", where=where, fix=fix)
    if role.lower() not in _SPEAKERS:
        cause = f'a message has the role "{clipped(json_text(role))}"'
        fix = choose_from(role, ("system", "user", "assistant", "tool"))
        raise InputError(cause, where=where, fix=fix)
    return _SPEAKERS[role.lower()]
