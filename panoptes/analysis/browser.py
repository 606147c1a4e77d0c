"""The answers that a report's page holds for browsing, limited in size so that it can be mailed."""

from collections.abc import Iterable, Iterator
from itertools import cycle
from typing import Any

import numpy as np

from panoptes.analysis.dataset import (
    DECLINED,
    INAPPLICABLE,
    UNCODED,
    UNRESOLVED,
    Dataset,
    Judgements,
)
from panoptes.coding.values import written
from panoptes.core.answers import split_reasoning, with_tool_calls
from panoptes.core.codebook import NOTHING_APPLIES, UNCODABLE
from panoptes.core.records import Answer, ResponseRecord
from panoptes.study.logs import ImageStore

MAX_ANSWERS = 2000
MAX_BYTES = 4_000_000
MAX_IMAGE_BYTES = 10_000_000
_LONGEST_ANSWER = 6000
_LONGEST_MESSAGE = 20_000
_NO_VALUE = {
    UNCODED: "(uncoded)",
    UNRESOLVED: "(unresolved)",
    DECLINED: UNCODABLE,
    INAPPLICABLE: NOTHING_APPLIES,
}
_NO_MESSAGE = -1


def browsable(data: Dataset) -> dict[str, Any]:
    """Return the data for the page's answer browser: every answer, or a sample if too many."""
    conversations, size = _Conversations(), 0
    chosen: dict[int, dict[str, Any]] = {}
    for row in np.random.default_rng(0).permutation(len(data.answers))[:MAX_ANSWERS].tolist():
        card = _answer_card(data.answers[row].record)
        card["prompt"] = conversations.add(data.answers[row])
        size += len((card["text"] + card["reasoning"]).encode())
        if chosen and size + conversations.size > MAX_BYTES:
            break
        chosen[row] = card
    factors = (data.layout.model, *data.layout.factors)
    for row, card in chosen.items():
        card["values"] = [
            *([f.levels[f.codes[row]]] if f.codes[row] >= 0 else [] for f in factors),
            *(_final_values(judged, row) for judged in data.measured),
            [data.answers[row].record.stop_reason],
        ]
        card["coders"] = [line for judged in data.codes if (line := _coders_line(judged, row))]
    codes = [judged.code.name for judged in data.measured]
    return {
        "total": len(data.answers),
        "fields": [*(factor.name for factor in factors), *codes, "stop reason"],
        "conditions": len(factors),
        "texts": list(conversations.texts),
        "messages": list(conversations.messages),
        "images": dict(_image_urls(data, conversations.images)),
        "answers": [chosen[row] for row in sorted(chosen)],
    }


def _answer_card(record: ResponseRecord) -> dict[str, Any]:
    """Return the id, title, text and reasoning that the page shows for one answer."""
    reasoning, text = split_reasoning(record.response, record.stop_reason)
    return {
        "id": record.response_id,
        "title": f"{record.vignette_id}, epoch {record.epoch}",
        "text": with_tool_calls(_truncated(text, _LONGEST_ANSWER), record.tool_calls),
        "reasoning": _truncated(reasoning or record.reasoning or "", _LONGEST_ANSWER),
    }


class _Conversations:
    """What the models were sent, as a tree of messages, so that nothing is stored twice.

    A message is its role, the number of its text, and the number of the message before it.
    """

    def __init__(self) -> None:
        self.texts: dict[str, int] = {}
        self.messages: dict[tuple[str, int, int], int] = {}
        self.images: dict[str, None] = {}  # their SHA-256s
        self.size = 0  # of the texts, in bytes
        self._prompts: dict[str, int] = {}  # the last message before each answer, by its id

    def add(self, answer: Answer) -> int:
        """Store the messages sent to get `answer`, and return the index of the last one."""
        turns = [answer]
        while turns[-1].record.response_id not in self._prompts and turns[-1].previous:
            turns.append(turns[-1].previous)
        last, before = _NO_MESSAGE, None
        for turn in reversed(turns):
            if turn.record.response_id not in self._prompts:
                for record in turn.records:
                    for role, text in _new_messages(record, before):
                        last = self._store(role, _truncated(text, _LONGEST_MESSAGE), last)
                    before = record
                self._prompts[turn.record.response_id] = last
            last, before = self._prompts[turn.record.response_id], turn.records[-1]
        return last

    def _store(self, role: str, text: str, previous: int) -> int:
        """Store a message unless it is already there, and return its number."""
        if text not in self.texts:
            self.texts[text] = len(self.texts)
            self.size += len(text.encode())
        if role == "image":
            self.images[text] = None
        return self.messages.setdefault((role, self.texts[text], previous), len(self.messages))


def _new_messages(
    record: ResponseRecord, before: ResponseRecord | None
) -> Iterator[tuple[str, str]]:
    """Yield the role and text of each message that a call sent and the call `before` did not."""
    context = record.context
    if before:
        yield "model", with_tool_calls(before.response, before.tool_calls)
    else:
        if record.system:
            yield "system", record.system
        if context and context.tools:
            yield "tools", "\n".join(f"{tool.name}: {tool.description}" for tool in context.tools)
    if context:
        yield from zip(cycle(("user", "model")), context.prelude)
        yield from (("tool result", result.text) for result in context.tool_results)
    yield from (("image", digest) for digest in record.images)
    if record.prompt:
        yield "user", record.prompt


def _image_urls(data: Dataset, digests: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the SHA-256 and data URL of each of these images that fits the page's size limit."""
    store, room = ImageStore(data.study.logs), MAX_IMAGE_BYTES
    for digest in digests:
        if (path := store.path(digest)) and path.stat().st_size <= room:
            room -= path.stat().st_size
            yield digest, store.read(digest).url


def _truncated(text: str, longest: int) -> str:
    """Return `text` cut to `longest` characters, with a line that says how many were cut."""
    rest = len(text) - longest
    return text if rest <= 0 else f"{text[:longest]}\n[{rest:,} more characters are in the log]"


def _final_values(judged: Judgements, row: int) -> list[str]:
    """Return one answer's final values of a code as strings, or [] if the code does not apply."""
    if not judged.asked[row]:
        return []
    if (index := judged.final[row]) < 0:
        return [_NO_VALUE[index]]
    value = judged.values[index]
    return list(value) if isinstance(value, tuple) and value else [written(value, judged.code)]


def _coders_line(judged: Judgements, row: int) -> str:
    """Return a line that lists what each coder gave one answer for a code, or "" if none did."""
    given = [
        f"{coder.name}{'' if coder.kind == 'person' else f' ({coder.kind})'} "
        + (_NO_VALUE[index] if index < 0 else written(judged.values[index], judged.code)[:200])
        for coder, indices in judged.by_coder.items()
        if (index := indices[row]) != UNCODED
    ]
    return f"{judged.code.name}: {', '.join(given)}" if given else ""
