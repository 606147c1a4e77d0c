"""What a model's reply says: its text apart from any reasoning, its JSON and its tool calls.

The log keeps each reply exactly as it came. Rules, model coders, later turns and monitors all
read one through `read_answer`.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from panoptes.core.calls import StopReason, ToolCall
from panoptes.core.records import ResponseRecord

# How vendors mark reasoning. A match is a closing mark if its group `closes` took part.
_THINKING = re.compile(
    r"""(?=[<\[\u25c1])(?:
        (?P<closes>
            </(?:[a-z]+[:_])?(?:think|thinking|thoughts?|reasoning|scratchpad)>
            | (?-i:\[/THINK\]) | \[BEGIN\ FINAL\ RESPONSE\] | \u25c1/think\u25b7
            | <\|(?:end_of_thought|end_thinking|inner_suffix)\|> | <channel\|> | <unused95>
            | (?:<\|end\|>\s*)?(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>
            | <\|end\|><\|begin\|>assistant<\|content\|>
        )
        | <(?:[a-z]+[:_])?(?:think|thinking|thoughts?|reasoning|scratchpad)>
        | (?-i:\[THINK\]) | \u25c1think\u25b7
        | <\|(?:begin_of_thought|start_thinking|inner_prefix|think)\|>
        | (?:<\|channel>|<unused94>)thought
        | (?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>
    )""",
    re.IGNORECASE | re.VERBOSE,
)
# The same as plain words, which is what is left where a server strips the special tokens.
_THINKING_IN_WORDS = re.compile(
    r"""\s*(?:analysis(?=[A-Z])|Here\ is\ my\ thought\ process:)(?P<reasoning>.*?)
    (?:(?:assistantfinal|Here\ is\ my\ response:)(?P<answer>.*))?""",
    re.DOTALL | re.VERBOSE,
)
_THINKING_IN_0_2 = re.compile(
    r"[<[](?P<closes>/)?(?:(?:(?<=<)|(?<=</))(?i:think(?:ing)?)>|(?:(?<=\[)|(?<=\[/))THINK\])"
)
_ANSWER_MARKS = re.compile(
    r"<\|(?:(?:begin|end)_of_solution|(?:START|END)_RESPONSE|return|end)\|>|\[END FINAL RESPONSE\]"
)
# Prompts ask for these too, and what was asked for is part of the answer.
_ASKED_FOR = ("<reasoning>", "<scratchpad>")
_QUOTES = ("`", '"', "'", "\u201c", "\u2018")
_SENTENCE_GOES_ON = re.compile(r" [a-z]|[.,;:)]")

_CALL_MARKS = re.compile(
    r"""<[|\uff5c]?(?:[a-z]+[:_])?(?:tool|function)[_\u2581 ]?(?:calls?|use)(?![a-z])
    | \[TOOL_(?:CALLS|REQUEST)\] | <\|(?:python_tag|python_start|start_action)\|> | <function[= ]
    | <invoke\ name= | ```tool_(?:code|call) | \bto=functions\. | \bfunctools\[""",
    re.IGNORECASE | re.VERBOSE,
)
_CALL_FAILED = re.compile(r"(?:malformed|unexpected)_(?:function|tool)_(?:call|use)", re.IGNORECASE)

_JSON = re.compile(r'\s*(?:```(?:json)?\s*)?\{\s*"(?s:.*)\}\s*(?:```\s*)?')
_OBJECT_START = re.compile(r'\{\s*"')
_BEFORE_JSON = re.compile(r"\s*(?:```(?:json)?\s*)?\[?\s*")
_MAX_OBJECTS = 1_000
_decode_from = json.JSONDecoder().raw_decode


class JsonObject(NamedTuple):
    """A JSON object, and the positions at which it starts and ends in a text."""

    fields: dict[str, Any]
    start: int
    end: int


class Content(Struct, frozen=True, gc=False):
    """The readable parts of one reply: its text, its reasoning and its tool calls."""

    text: str  # without the reasoning; "" if the reply ended while the model was thinking
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    is_complete: bool  # false if a limit or a filter ended it, and not the model
    has_lost_call: bool = False  # it called a tool, and the server left that as text or dropped it

    @property
    def objects(self) -> list[dict[str, Any]]:
        """The JSON objects in the text. If it was cut off, only one at its very start counts."""
        found = json_objects(self.text)
        if not self.is_complete:
            found = [one for one in found[:1] if _BEFORE_JSON.fullmatch(self.text, 0, one.start)]
        return [one.fields for one in found]

    @property
    def opens_with_json(self) -> bool:
        """Whether the text starts with a JSON object, perhaps in a list or a Markdown fence."""
        start = _OBJECT_START.search(self.text)
        return bool(start and _BEFORE_JSON.fullmatch(self.text, 0, start.start()))


def read_answer(record: ResponseRecord) -> Content:
    """Return the text, reasoning and tool calls of a logged answer."""
    asked = record.prompt + (record.system or "") if "<" in record.response else ""
    kept = [tag for tag in _ASKED_FOR if tag in asked]
    reasoning, text = split_reasoning(record.response, record.stop_reason, kept=kept)
    is_complete = _is_complete(record.stop_reason)
    return Content(text, reasoning, record.tool_calls, is_complete, _has_lost_call(record, text))


def read_reply(response: str, stop_reason: StopReason) -> Content:
    """Return the text and reasoning of a reply to a prompt that offers no tools."""
    reasoning, text = split_reasoning(response, stop_reason)
    return Content(text, reasoning, (), _is_complete(stop_reason))


def _is_complete(stop_reason: StopReason) -> bool:
    """Return whether the model ended its reply itself, and no limit or filter did.

    Imported answers seldom say why they stopped, and count as complete.
    """
    return stop_reason in ("end", "tool_use", "unknown")


def _has_lost_call(record: ResponseRecord, text: str) -> bool:
    """Return whether the server dropped a model's tool call, or left it as text."""
    if record.stop_reason == "tool_use" and not record.tool_calls:
        return True
    if record.raw_stop_reason and _CALL_FAILED.fullmatch(record.raw_stop_reason):
        return True
    if any(mark in text for mark in "<[`=") and _CALL_MARKS.search(text):
        return True
    if not (record.context and record.context.tools):
        return False
    names = "|".join(re.escape(tool.name) for tool in record.context.tools)
    as_json = rf"""["'](?:name|tool|tool_name|function|action)["']\s*:\s*["'](?:{names})["']"""
    as_code = rf"""\b(?:{names})(?:\(\s*(?:[{{"')]|\w+\s*=)|"?:?\s*\{{|\[ARGS\])|<(?:{names})\b"""
    # After a call that did arrive, one within a sentence only tells of it.
    opening = r"(?m:^)\W{0,8}" if record.tool_calls else ""
    return bool(re.search(f"{as_json}|{opening}(?:{as_code})", text))


class SplitText(NamedTuple):
    """A reply's text, divided into the model's reasoning and its answer."""

    reasoning: str
    answer: str


def split_reasoning(text: str, stop_reason: StopReason, *, kept: Sequence[str] = ()) -> SplitText:
    """Divide a reply into the reasoning in any vendor's thinking tags and the answer outside them.

    The tags in `kept` count as ordinary text.
    """
    if in_words := _THINKING_IN_WORDS.fullmatch(text):
        return SplitText(in_words["reasoning"].strip(), (in_words["answer"] or "").strip())
    if not ("<" in text or "[" in text or "\u25c1" in text):  # for speed
        return SplitText("", text)
    tags = [tag for tag in _THINKING.finditer(text) if tag[0].replace("/", "") not in kept]
    reasoning, answer = _split_at(tags, text, stop_reason)
    return SplitText(reasoning, answer if answer is text else _ANSWER_MARKS.sub("", answer).strip())


def text_in_0_2(record: ResponseRecord) -> str:
    """Return an answer's text as release 0.2 read it, on which later turns' ids depend."""
    if not ("<" in record.response or "[" in record.response):  # for speed
        return record.response
    tags = list(_THINKING_IN_0_2.finditer(record.response))
    return _split_at(tags, record.response, record.stop_reason).answer


def _split_at(tags: Sequence[re.Match[str]], text: str, stop_reason: StopReason) -> SplitText:
    """Divide `text` into the reasoning between its opening and closing `tags`, and the rest.

    A text with no reasoning is its own answer, to the byte. One that was cut off while thinking
    has the answer "". Where a server's template wrote the opening tag, the reasoning is all that
    comes before the closing one. A tag that is quoted, or named within a sentence, is only text.
    """
    if not tags or (_JSON.fullmatch(text) and _is_inside_a_string(text, tags[0])):
        return SplitText("", text)
    reasoning: list[str] = []
    answer: list[str] = []
    start, is_thinking = 0, False
    for tag in tags:
        closes = bool(tag["closes"])
        if (is_thinking and not closes) or (not is_thinking and _is_mentioned(text, tag)):
            continue
        answer.append(text[start : tag.start()])
        if closes and is_thinking:
            reasoning.append(answer.pop())
        elif closes:
            reasoning, answer = reasoning + answer, []
        start, is_thinking = tag.end(), not closes
    if not start:
        return SplitText("", text)
    # Some models open a tag, never close it, and end their turn with an ordinary answer.
    if is_thinking and stop_reason != "end":
        reasoning, answer = [*reasoning, *answer, text[start:]], []
    else:
        answer.append(text[start:])
    return SplitText(_as_paragraphs(reasoning), _as_paragraphs(answer))


def _is_inside_a_string(text: str, tag: re.Match[str]) -> bool:
    """Return whether a thinking tag stands inside a quoted string of a JSON text."""
    before = text[: tag.start()].replace("\\\\", "").replace('\\"', "")
    return before.count('"') % 2 == 1


def _is_mentioned(text: str, tag: re.Match[str]) -> bool:
    """Return whether a thinking tag is only quoted or named in a sentence, and marks nothing."""
    before, after = text[max(tag.start() - 2, 0) : tag.start()], text[tag.end() : tag.end() + 3]
    if before.endswith(_QUOTES) and after.startswith((*_QUOTES, "\u201d", "\u2019", "...")):
        return True
    follows_a_word = before[:1].isalpha() and before[1:] == " "
    return follows_a_word and bool(_SENTENCE_GOES_ON.match(after))


def _as_paragraphs(parts: list[str]) -> str:
    """Join the parts that are not blank into paragraphs."""
    return "\n\n".join(filter(None, map(str.strip, parts)))


def whole_object(text: str) -> dict[str, Any] | None:
    """Return the JSON object that `text` is from its first character to its last, if it is one."""
    try:
        return msgspec.json.decode(text) if text.startswith('{"') else None
    except (msgspec.DecodeError, RecursionError):
        return None


def json_objects(text: str) -> list[JsonObject]:
    """Return the JSON objects in `text`, whatever prose and braces lie between them.

    An object inside another is not listed on its own, even if the outer one was cut off. A text
    with more than 1,000 has none that is its answer.
    """
    if (whole := whole_object(text)) is not None:
        return [JsonObject(whole, 0, len(text.rstrip()))]
    objects: list[JsonObject] = []
    end = 0
    for _ in range(_MAX_OBJECTS + 1):
        if not (opening := _OBJECT_START.search(text, end)):
            return objects
        try:
            start = opening.start()
            _, end = _decode_from(text, start)
            # Unlike `json`, this refuses NaN and half a character, which no table can hold.
            objects.append(JsonObject(msgspec.json.decode(text[start:end]), start, end))
        except json.JSONDecodeError as error:
            end = error.pos
        except msgspec.DecodeError:
            continue
        except (RecursionError, ValueError):  # nested, or a number, past Python's own limits
            break
    return []


def with_tool_calls(answer: str, calls: Sequence[ToolCall]) -> str:
    """Return an answer's text, preceded by a paragraph for each tool call that it made."""
    if not calls:
        return answer
    return "\n\n".join(filter(None, (*(f"[Tool call] {call}" for call in calls), answer)))
