"""Signs that a model's prompts or answers are being cut off, so that more calls would be waste."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from panoptes.core.answers import split_reasoning
from panoptes.core.calls import ModelSpec, Request, ToolResult, Usage
from panoptes.core.records import Receipt, ResponseRecord
from panoptes.dispatch.tasks import Problem
from panoptes.providers.errors import CallError

if TYPE_CHECKING:  # a worker needs neither, and so loads no numpy
    from panoptes.dispatch.log_index import Backlog
    from panoptes.study.log_index import AnswerIndex

CUT_PROMPT, BLANK_ANSWERS = "cut-prompt", "blank-answers"  # their codes, for `allow`

MIN_BLANKS = 5
MIN_BLANK_SHARE = 0.25
_LOGGED_SAMPLE = 200

_SMALLEST_CONTEXT = 250  # a lower count is no context's size, but a server that does not count
_USUAL_CHARACTERS_PER_TOKEN = 5  # prose has about four
_LEAST_TOKENS_PER_WORD = 0.8  # prose has about 1.3
_MOST_BYTES_PER_TOKEN = 12  # of letters and digits, in scripts that have no spaces
_NOT_A_LETTER = re.compile(r"[\W_]+")


def cut_prompt_error(request: Request, usage: Usage | None) -> CallError | None:
    """Return the failure of a call whose server counted fewer tokens than its prompt can have.

    Some servers, such as Ollama, drop what does not fit their context and answer the rest.
    """
    if request.relay or usage is None or usage.input_tokens < _SMALLEST_CONTEXT:
        return None
    text, counted = "\n".join(_given_texts(request)), usage.input_tokens
    if counted * _USUAL_CHARACTERS_PER_TOKEN >= len(text) or counted >= _fewest_tokens(text):
        return None
    return CallError(
        "stop_model",
        "cut_prompt",
        f"the server counted {counted:,} tokens in a prompt of {len(text):,} characters, "
        "so the model saw only part of it",
        fix="Raise the server's context length (for Ollama, OLLAMA_CONTEXT_LENGTH), or shorten the "
        f'prompt. If the server only miscounts, add allow = ["{CUT_PROMPT}"] to study.toml.',
        maybe_billed=True,
    )


def _given_texts(request: Request) -> Iterator[str]:
    """Yield what the model was told. Its own turns are left out, as servers drop their thoughts."""
    yield request.system or ""
    for message in request.messages:
        if message.role == "user":
            yield message.text
            yield from (part.text for part in message.parts if isinstance(part, ToolResult))


def _fewest_tokens(text: str) -> float:
    letters = _NOT_A_LETTER.sub("", text).encode(errors="replace")
    return max(_LEAST_TOKENS_PER_WORD * len(text.split()), len(letters) / _MOST_BYTES_PER_TOKEN)


class Blanks:
    """Counts one model's answers that used up `max_tokens` before they said anything.

    It starts from a sample of those that are logged, so a rerun does not buy more of the same.
    """

    def __init__(self, backlog: "Backlog", log: "AnswerIndex") -> None:
        self._name, self._model, self._log = backlog.source.name, backlog.source.model, log
        self._answers = self._blanks = 0
        rows = backlog.lines[:_LOGGED_SAMPLE] if backlog.to_do else []
        for receipt in log.read((log.starts[row] for row in rows), Receipt):
            if receipt.model == self._model.model:
                self.hear(receipt)

    def hear(self, receipt: Receipt) -> None:
        """Count an answer that is in the log."""
        self._answers += 1
        if _may_be_cut_off(receipt.usage, self._model):
            self._blanks += _is_blank(self._log[receipt.response_id])

    def problem(self, *, is_last: bool) -> Problem | None:
        """Return why to stop the model, if too many were blank. `is_last` if no more will come."""
        enough = min(MIN_BLANKS, self._answers) if is_last else MIN_BLANKS
        if self._blanks < max(1, enough, MIN_BLANK_SHARE * self._answers):
            return None
        most = self._model.max_tokens
        return Problem(
            self._name,
            "blank_answers",
            0,
            f"{self._blanks:,} of {self._answers:,} answers are blank, because the model used all "
            f"{most:,} of its max_tokens before it began to answer",
            f"Give it more, such as max_tokens = {max(8 * most, 4096)}, or less reasoning. "
            f'To go on as it is, add allow = ["{BLANK_ANSWERS}"] to study.toml.',
        )


def _may_be_cut_off(usage: Usage | None, model: ModelSpec) -> bool:
    """Return whether an answer is worth reading. Some servers do not count what a model thinks."""
    return usage is None or not 1 < usage.output_tokens < model.max_tokens / 2


def _is_blank(record: ResponseRecord) -> bool:
    """Return whether an answer was cut off with nothing in it, not even its tokens' chances."""
    has_chances = record.extra.get("logprobs") and not record.reasoning
    if record.stop_reason != "max_tokens" or record.tool_calls or has_chances:
        return False
    return not split_reasoning(record.response, record.stop_reason).answer.strip()
