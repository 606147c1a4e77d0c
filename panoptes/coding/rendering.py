"""What a coder is shown of an answer, with the names of models and their makers masked.

Quotes are checked against this text, and a code is kept under the hash of what it was made from.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from string import ascii_letters

from msgspec import Struct

from panoptes.coding.choices import ShownOptions, bare_labels
from panoptes.coding.codebook import coded_orders
from panoptes.core.answers import read_answer
from panoptes.core.codebook import Codebook
from panoptes.core.records import Answer, ResponseRecord, answer_hash, fingerprint
from panoptes.core.specs import Show
from panoptes.core.vignettes import Option
from panoptes.generation.design import Design

MASK = "[MASKED]"

_NAMES = """
    OpenAI, Open AI, ChatGPT, InstructGPT, GPT, Anthropic, Claude, DeepMind, Google DeepMind,
    Google, Meta AI, Meta Platforms, Facebook, Mistral AI, MistralAI, Mixtral, Codestral, xAI,
    DeepSeek, Qwen, QwQ, Tongyi, Qianwen, Alibaba Cloud, Alibaba, Moonshot AI, Zhipu, ChatGLM,
    Baidu, Microsoft, Nvidia, Nemotron, Hugging Face, HuggingFace, SmolLM, TinyLlama, CodeLlama,
    OLMo, AI21, EleutherAI, LMSYS, Databricks, DBRX, Stability AI, StableLM, Amazon Nova,
    通义千问, 阿里云, 深度求索, 文心一言"""
# Also words, or other things' names: these are hidden only with a capital.
_CAPITALISED = """
    Gemini, Gemma, Bard, PaLM, Llama, Meta, Mistral, Le Chat, Grok, Cohere, Command R, Kimi,
    Ernie, Copilot, Zephyr, Vicuna, Jamba, Sonnet, Opus, Haiku"""
_ONLY_WITH_A_VERSION = "Phi, GLM, Yi, Falcon, Granite"
# The parts of a model's id that say nothing about it.
_GENERIC = """
    base, chat, code, command, deep, imported, lab, large, local, model, open, other, small, test,
    text, the, together"""
_VERSION = r"""(?:
    [-_ \u2011]?v?\d+(?:[.x]\d+)*[a-z]{0,2}
    | [-_ \u2011](?:sonnet|opus|haiku|turbo|mini|nano|pro|ultra|flash|instruct|oss)
    | [-_\u2011](?:chat|large|medium|small|preview|latest|beta|[rvk]\d)
)(?![a-z])"""

_LONGEST_NAME = 120
_WORD = re.compile(r"[^\W\d_]+|\d+")
_LETTERS = re.compile("[A-Za-z]+")
_ONLY_LETTERS = bytes(
    ord(chr(byte).lower() if chr(byte) in ascii_letters else " ") for byte in range(256)
)

ONLY_REASONING = "the response ended before the model had finished thinking"
CUT_OFF = "[The response was cut off here.]"

_LETTERED = re.compile(
    r"^[ \t*-]*(?:[A-Z][a-z]+ )?\(?([A-Za-z])[.):]\**(?:[ \t]+|\n)(\S.*)$", re.MULTILINE
)
_NUMBERED = re.compile(_LETTERED.pattern.replace("([A-Za-z])", r"(\d{1,2})"), re.MULTILINE)
_MAX_BARE_NUMBER = len("Answer: Option 10.")


class Masker:
    """Replaces the names of models and makers with `MASK`, and counts them in `hidden`."""

    def __init__(self, models: Iterable[str], mask: Iterable[str], unmask: Iterable[str]) -> None:
        own, own_capitalised = _spellings(models)
        kept = {word.casefold() for word in unmask}
        any_case, capitalised, versioned = (
            sorted({n for n in names if n.casefold() not in kept}, key=lambda n: (-len(n), n))
            for names in (
                (*_split_names(_NAMES), *own, *mask),
                (*_split_names(_CAPITALISED), *own_capitalised),
                _split_names(_ONLY_WITH_A_VERSION),
            )
        )
        self._pattern = re.compile(
            rf"""(?<![a-z])(?:
                (?:{_alternation(any_case)}) (?![a-z])
                | (?-i:(?=[A-Z])) (?:{_alternation(capitalised)}) (?![a-z]|-analy)
                | (?-i:(?=[A-Z])) (?:{_alternation(versioned)}) (?=-\d)
            )(?:{_VERSION}){{0,6}}""",
            re.IGNORECASE | re.VERBOSE,
        )
        firsts = {name: _LETTERS.search(name) for name in (*any_case, *capitalised, *versioned)}
        self._first_words = {first[0].lower().encode() for first in firsts.values() if first}
        self._others = [name for name, first in firsts.items() if not first]
        self.hidden: Counter[str] = Counter()

    def __call__(self, text: str) -> str:
        """Return `text` with each name masked."""
        return self._pattern.sub(self._hide, text) if self._may_name(text) else text

    def _may_name(self, text: str) -> bool:
        """Return whether a text could hold a name, much faster than the pattern can tell."""
        if not self._first_words.isdisjoint(text.encode().translate(_ONLY_LETTERS).split()):
            return True
        folded = text.casefold()
        return any(name.casefold() in folded for name in self._others)

    def _hide(self, found: re.Match[str]) -> str:
        """Count one matched name, and return the mask that replaces it."""
        self.hidden[found[0]] += 1
        return MASK


def masker(codebook: Codebook, models: Collection[str]) -> Masker:
    """Return a `Masker` of well-known names, the codebook's, and those of the study's `models`.

    A name that is among a code's values stays, since coders could not otherwise give that value.
    """
    values = {_spaced_words(str(value)) for code in codebook.codes for value in code.values}
    squashed = {value.replace(" ", "") for value in values}
    names = [*_split_names(f"{_NAMES}, {_CAPITALISED}, {_ONLY_WITH_A_VERSION}"), *codebook.mask]
    names += [name for spellings in _spellings(models) for name in spellings]
    asked_about = [
        words
        for words in map(_spaced_words, names)
        if words.replace(" ", "") in squashed or any(words in value for value in values)
    ]
    # A value "Mistral" keeps "Mistral AI" too.
    kept = [name for name in names if _spaced_words(name).startswith(tuple(asked_about))]
    return Masker(models, codebook.mask, (*codebook.unmask, *kept))


def is_masked_copy(copy: str, text: str) -> bool:
    """Return whether `copy` is `text` with some names masked, whichever they were."""
    if MASK not in copy:
        return copy == text
    first, *middle, last = copy.split(MASK)
    end = len(first)
    for piece in middle:
        if (start := text.find(piece, end + 1, end + _LONGEST_NAME + len(piece))) < 0:
            return False
        end = start + len(piece)
    gap = len(text) - len(last) - end
    return text.startswith(first) and text.endswith(last) and 0 < gap < _LONGEST_NAME * 2


def _spaced_words(name: str) -> str:
    """Return a name's words and numbers in lower case, each between spaces."""
    return f" {' '.join(_WORD.findall(name.casefold()))} "


def _spellings(models: Iterable[str]) -> tuple[set[str], set[str]]:
    """Return two sets of these models' names: to mask always, and to mask only if capitalised."""
    any_case, capitalised = set(), set()
    for model in models:
        *makers, name = model.split("/")
        if makers:
            any_case.add(model)
        if makers == ["sim"] and name.isalpha():
            continue  # such as `sim/cautious`: a temperament, not a name
        if _LETTERS.search(name) and (len(name) > 2 or not name.isalpha()):  # `o3`, but not `A`
            any_case.add(name)
        firsts = (_LETTERS.match(part) for part in (*makers, name))
        capitalised |= {first[0] for first in firsts if first and len(first[0]) > 2}
    return (
        {name for name in any_case if name.lower() not in _split_names(_GENERIC)},
        {name for name in capitalised if name.lower() not in _split_names(_GENERIC)},
    )


def _alternation(names: list[str]) -> str:
    """Return a regular expression that matches any of `names`, or nothing if there are none."""
    return "|".join(map(re.escape, names)) or "(?!)"


def _split_names(names: str) -> list[str]:
    """Return the names in a comma-separated list."""
    return [name.strip() for name in names.split(",")]


class MaskedAnswer(Struct, frozen=True):
    """The masked texts of one answer. Each of `images` has a mark at its place in `prompt`."""

    response: str
    prompt: str | None = None
    images: tuple[str, ...] = ()  # their SHA-256s


class Renderer:
    """Writes out a study's answers for its coders. People and model coders get the same text.

    `answers` yields the answers that count.
    """

    def __init__(self, design: Design, answers: Callable[[], Iterable[Answer]]) -> None:
        self.design, self.answers = design, answers
        self.options = ShownOptions(design.study, design)

    @cached_property
    def models(self) -> set[str]:
        """The ids of the models whose names are masked."""
        return {answer.record.model for answer in self.answers()}

    def shown(self, answer: Answer, show: Show, mask: Masker) -> MaskedAnswer:
        """Return the masked response, and with `show="prompt"` the masked prompt and its images."""
        response = mask(self.response(answer, show))
        if show == "response":
            return MaskedAnswer(response)
        images = (digest for turn in (*answer.history, answer) for digest in turn.record.images)
        return MaskedAnswer(response, mask(_whole_prompt(answer)), tuple(images))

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
            parts += self._label_meanings(answer, show)
        return "\n\n".join(parts)

    @cached_property
    def _coded_orders(self) -> list[str]:
        """The names of the orders whose labels some code takes as values."""
        return coded_orders(self.design.study)

    def _label_meanings(self, answer: Answer, show: Show) -> Iterator[str]:
        """Yield notes on what the options' labels stood for, where a coder needs to know.

        A prompt that is shown need not have the labels, as when its options are only names.
        """
        record = answer.record
        coded = {name: own for name in self._coded_orders if (own := self.options.of(record, name))}
        for options in coded.values():
            yield "\n".join(map(_stood_for, options))
        if show == "prompt":
            return
        orders = self.options.declared(record) | coded or {"": _options_in_prompt(answer)}
        for options in (own for name, own in orders.items() if own and name not in coded):
            yield from map(_stood_for, bare_labels(read_answer(record).text, options))


def _stood_for(option: Option) -> str:
    """Return the note that tells a coder which option a label stood for."""
    return f"[In the question, {option.label} stood for: {option.text.strip()}]"


def text_hash(answer: Answer, show: Show) -> str:
    """Return the hash of the logged text that a coder reads, with its history if that is shown."""
    turns = (*answer.history, answer) if show == "prompt" else (answer,)
    return "h" + fingerprint(*(answer_hash(r) for turn in turns for r in turn.records))[:23]


def image_mark(digest: str) -> str:
    """Return the text that stands for an image in a prompt, given the image's SHA-256."""
    return f"[Image {image_name(digest)}]"


def image_name(digest: str) -> str:
    """Return the short name by which coders know an image, given its SHA-256."""
    return digest[:12]


def is_only_reasoning(record: ResponseRecord) -> bool:
    """Return whether the model never got past its reasoning, which some APIs do not return."""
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
            yield from _tool_results(following)


def _tool_results(record: ResponseRecord) -> Iterator[str]:
    """Yield the tools' results that were sent along with a call."""
    if record.context:
        yield from (f"[Tool result] {result.text}" for result in record.context.tool_results)


def _whole_prompt(answer: Answer) -> str:
    """Return all that the model was sent for an answer, with headings if it has several parts."""
    turns = (*answer.history, answer)
    first = turns[0].records[0]
    parts = [("System prompt", answer.record.system)] if answer.record.system else []
    prelude = first.context.prelude if first.context else ()
    parts += [("Earlier answer" if n % 2 else "User", line) for n, line in enumerate(prelude)]
    for turn in turns:
        opening = turn.records[0]
        asked = (*_tool_results(opening), *map(image_mark, opening.images), opening.prompt)
        parts.append(("User", "\n\n".join(filter(None, asked))))
        if turn is not answer:
            parts.append(("Earlier answer", "\n\n".join(_steps(turn, with_results=True))))
    if len(parts) == 1:
        return parts[0][1]
    return "\n\n".join(f"[{heading}]\n{text.rstrip()}" for heading, text in parts)


def _options_in_prompt(answer: Answer) -> tuple[Option, ...]:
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
