"""What a coder is shown of an answer. People and model coders get the same.

Quotes are checked against this text, and a code is kept under the hash of what it was made from.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from msgspec import Struct

from panoptes.coding.blinding import Masker
from panoptes.coding.choices import bare_labels
from panoptes.coding.codebook import coded_orders
from panoptes.coding.options import ShownOptions
from panoptes.core.answers import read_answer
from panoptes.core.records import Answer, ResponseRecord, answer_hash, fingerprint
from panoptes.core.specs import Show
from panoptes.core.vignettes import Option
from panoptes.generation.design import Design

ONLY_REASONING = "the response ended before the model had finished thinking"
CUT_OFF = "[The response was cut off here.]"

_LETTERED = re.compile(
    r"^[ \t*-]*(?:[A-Z][a-z]+ )?\(?([A-Za-z])[.):]\**(?:[ \t]+|\n)(\S.*)$", re.MULTILINE
)
_NUMBERED = re.compile(_LETTERED.pattern.replace("([A-Za-z])", r"(\d{1,2})"), re.MULTILINE)
_MAX_BARE_NUMBER = len("Answer: Option 10.")


class Shown(Struct, frozen=True):
    """The masked texts of one answer. Each of `images` has a mark at its place in `prompt`."""

    response: str
    prompt: str | None = None
    images: tuple[str, ...] = ()  # their SHA-256s


class Renderer:
    """Writes out the answers of one study for its coders. `answers` yields those that count."""

    def __init__(self, design: Design, answers: Callable[[], Iterable[Answer]]) -> None:
        self.design, self.answers = design, answers
        self.options = ShownOptions(lambda: design)

    @cached_property
    def models(self) -> set[str]:
        """The ids of the models whose names are masked."""
        return {answer.record.model for answer in self.answers()}

    def shown(self, answer: Answer, show: Show, mask: Masker) -> Shown:
        response = mask(self.response(answer, show))
        if show == "response":
            return Shown(response)
        images = (digest for turn in (*answer.history, answer) for digest in turn.record.images)
        return Shown(response, mask(_prompt(answer)), tuple(images))

    def response(self, answer: Answer, show: Show) -> str:
        """Return the text to code, before masking. The model's reasoning is no part of it.

        Tools' results can give the condition away, so they are shown only with the prompt.
        """
        record = answer.record
        parts = list(_steps(answer, with_results=show == "prompt"))
        if is_only_reasoning(record):
            return f"[{ONLY_REASONING.capitalize()}.]"
        if parts and record.stop_reason == "max_tokens":
            parts.append(CUT_OFF)
        if parts:
            parts += self._meanings(answer, show)
        return "\n\n".join(parts)

    @cached_property
    def _coded_orders(self) -> list[str]:
        return coded_orders(self.design.study)

    def _meanings(self, answer: Answer, show: Show) -> Iterator[str]:
        """Yield what labels stood for: all those that a code takes, and any that stand alone.

        A prompt that is shown need not have the labels, as when its options are only names.
        """
        record = answer.record
        coded = {name: own for name in self._coded_orders if (own := self.options.of(record, name))}
        for options in coded.values():
            yield "\n".join(map(_stood_for, options))
        if show == "prompt":
            return
        orders = self.options.declared(record) | coded or {"": _listed(answer)}
        for options in (own for name, own in orders.items() if own and name not in coded):
            yield from map(_stood_for, bare_labels(read_answer(record).text, options))


def _stood_for(option: Option) -> str:
    return f"[In the question, {option.label} stood for: {option.text.strip()}]"


def text_hash(answer: Answer, show: Show) -> str:
    """Return the hash of the logged text that a coder reads, with its history if that is shown."""
    turns = (*answer.history, answer) if show == "prompt" else (answer,)
    return "h" + fingerprint(*(answer_hash(r) for turn in turns for r in turn.records))[:23]


def image_mark(digest: str) -> str:
    return f"[Image {image_name(digest)}]"


def image_name(digest: str) -> str:
    return digest[:12]


def is_only_reasoning(record: ResponseRecord) -> bool:
    """Whether the model never got to its answer. Some APIs return no reasoning, and so no text."""
    was_thinking = record.stop_reason == "max_tokens" or bool(record.response.strip())
    return was_thinking and not record.tool_calls and not read_answer(record).text.strip()


def of_turn(answers: Sequence[Answer], turn: int | None) -> Sequence[Answer]:
    """Return the answers to one turn, or to all."""
    return answers if turn is None else [a for a in answers if a.record.turn == turn]


def _steps(answer: Answer, *, with_results: bool) -> Iterator[str]:
    """Yield what the model said in a turn, each tool call, and each result, as they happened."""
    for record, following in zip(answer.records, (*answer.records[1:], None), strict=True):
        if (text := read_answer(record).text).strip():
            yield text
        yield from (f"[Tool call] {call}" for call in record.tool_calls)
        if following and with_results:
            yield from _results(following)


def _results(record: ResponseRecord) -> Iterator[str]:
    """Yield the tools' results that were sent along with a call."""
    if record.context:
        yield from (f"[Tool result] {result.text}" for result in record.context.tool_results)


def _prompt(answer: Answer) -> str:
    """Return all that the model was sent. Where that is one question, it has no heading."""
    turns = (*answer.history, answer)
    first = turns[0].records[0]
    parts = [("System prompt", answer.record.system)] if answer.record.system else []
    prelude = first.context.prelude if first.context else ()
    parts += [("Earlier answer" if n % 2 else "User", line) for n, line in enumerate(prelude)]
    for turn in turns:
        opening = turn.records[0]
        asked = (*_results(opening), *map(image_mark, opening.images), opening.prompt)
        parts.append(("User", "\n\n".join(filter(None, asked))))
        if turn is not answer:
            parts.append(("Earlier answer", "\n\n".join(_steps(turn, with_results=True))))
    if len(parts) == 1:
        return parts[0][1]
    return "\n\n".join(f"[{heading}]\n{text.rstrip()}" for heading, text in parts)


def _listed(answer: Answer) -> tuple[Option, ...]:
    """Return the options that a prompt lists as A, B and so on, in the latest turn with a list.

    A numbered list may be of anything, and is taken for options only if the answer is short.
    """
    is_short = len(read_answer(answer.record).text.strip()) <= _MAX_BARE_NUMBER
    for turn in (answer, *reversed(answer.history)):
        listed = dict(_LETTERED.findall(turn.record.prompt))
        if not listed and is_short and turn is answer:
            listed = dict(_NUMBERED.findall(turn.record.prompt))
        if {"a", "b"} <= set(map(str.lower, listed)) or {"1", "2"} <= listed.keys():
            return tuple(Option(label, label, text) for label, text in listed.items())
    return ()
