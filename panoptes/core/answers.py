"""Finding the answer in a model's text: apart from its reasoning, and as JSON among prose.

The log keeps each reply exactly as it came. Whatever reads one for its answer does so here.
"""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from panoptes.core.exchange import StopReason
from panoptes.core.messages import ToolCall

_TAG = re.compile(r"<(/?)(?i:think(?:ing)?)>|\[(/?)THINK\]")
_QUOTES = ("`", '"', "'", "\u201c", "\u2018")
_SENTENCE_GOES_ON = re.compile(r" [a-z]|[.,;:)]")
_JSON = re.compile(r'\s*(?:```(?:json)?\s*)?\{\s*"(?s:.*)\}\s*(?:```\s*)?')
_OBJECT_START = re.compile(r'\{\s*"')
_MAX_OBJECTS = 1_000
_decode_from = json.JSONDecoder().raw_decode


class SplitText(NamedTuple):
    reasoning: str
    answer: str


def split_reasoning(text: str, stop_reason: StopReason) -> SplitText:
    """Separate what stands in `<think>`, `<thinking>` or `[THINK]` tags from the rest.

    A text with no reasoning is its own answer, to the byte. One that was cut off while thinking
    has the answer "". Where a server's template wrote the opening tag, the reasoning is all that
    comes before the closing one. A tag that is quoted, or named within a sentence, is only text.
    """
    tags = list(_TAG.finditer(text)) if "<" in text or "[" in text else []  # for speed
    if not tags or (_JSON.fullmatch(text) and _is_inside_a_string(text, tags[0])):
        return SplitText("", text)
    reasoning: list[str] = []
    answer: list[str] = []
    start, is_thinking = 0, False
    for tag in tags:
        closes = bool(tag[1] or tag[2])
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
    return SplitText(_joined(reasoning), _joined(answer))


def json_objects(text: str) -> list[dict[str, Any]]:
    """The JSON objects that stand in `text`, in order, whatever prose and braces lie between.

    An object inside another is not listed on its own, even if the outer one was cut off. A text
    with more than 1,000 has none that is its answer.
    """
    objects: list[dict[str, Any]] = []
    end = 0
    for _ in range(_MAX_OBJECTS + 1):
        if not (opening := _OBJECT_START.search(text, end)):
            return objects
        try:
            _, end = _decode_from(text, opening.start())
            # Unlike `json`, this refuses NaN and half a character, which no table can hold.
            objects.append(msgspec.json.decode(text[opening.start() : end]))
        except json.JSONDecodeError as error:
            end = error.pos
        except msgspec.DecodeError:
            continue
        except (RecursionError, ValueError):  # nested, or a number, past Python's own limits
            break
    return []


def _is_inside_a_string(text: str, tag: re.Match[str]) -> bool:
    before = text[: tag.start()].replace("\\\\", "").replace('\\"', "")
    return before.count('"') % 2 == 1


def _is_mentioned(text: str, tag: re.Match[str]) -> bool:
    before, after = text[max(tag.start() - 2, 0) : tag.start()], text[tag.end() : tag.end() + 3]
    if before.endswith(_QUOTES) and after.startswith((*_QUOTES, "\u201d", "\u2019", "...")):
        return True
    follows_a_word = before[:1].isalpha() and before[1:] == " "
    return follows_a_word and bool(_SENTENCE_GOES_ON.match(after))


def _joined(parts: list[str]) -> str:
    return "\n\n".join(filter(None, map(str.strip, parts)))


def with_tool_calls(answer: str, calls: Iterable[ToolCall]) -> str:
    """An answer as people and model coders see it. The calls came first."""
    return "\n\n".join(filter(None, (*(f"[Tool call] {call}" for call in calls), answer)))
