"""When to try a call again, when to wait for a model that is down, and when to stop one.

A model is also stopped if its prompts or answers are being cut off, as more calls would be waste.

One task retries only what cannot have been billed, and only a few times. Anything further is the
scheduler's to decide, since it alone sees whether other cells are failing too.
"""

import random
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from panoptes.core.answers import split_reasoning
from panoptes.core.calls import ModelSpec, Request, ToolResult, Usage
from panoptes.core.records import Failure, Outcome, Receipt, ResponseRecord
from panoptes.dispatch.tasks import ModelProblem
from panoptes.providers.errors import CallError

if TYPE_CHECKING:  # a worker needs neither, and so loads no numpy
    from panoptes.dispatch.backlog import Backlog
    from panoptes.study.log_index import AnswerIndex

MAX_ERRORS = 3  # under one task
MAX_REFUSALS = 10  # a 429 says nothing against the cell, and the pool's pause spaces them out
# How many of a cell's tasks may fail for a passing cause, before this run gives up on it.
MAX_FAILURES, MAX_IF_BILLED, MAX_IF_OVERLOADED = 2, 3, 7
LONGEST_HINT_S = 120  # a longer wait is a daily quota, which no run should sit out

FAILING_AT = 3  # failures with no answer in between, after which their caller counts as failing
OUTAGE_AT = 4  # different cells that fail, with no answer to any call issued after them
MAX_FIRST_PROBES = 3  # for a model that has never answered

CUT_PROMPT, BLANK_ANSWERS = "cut-prompt", "blank-answers"  # their codes, for `allow`

MIN_BLANKS = 5
MIN_BLANK_SHARE = 0.25
_LOGGED_SAMPLE = 200

_SMALLEST_CONTEXT = 250  # a lower count is no context's size, but a server that does not count
_USUAL_CHARACTERS_PER_TOKEN = 5  # prose has about four
_LEAST_TOKENS_PER_WORD = 0.8  # prose has about 1.3
_MOST_BYTES_PER_TOKEN = 12  # of letters and digits, in scripts that have no spaces
_NOT_A_LETTER = re.compile(r"[\W_]+")


def backoff_s(attempts: int) -> float:
    """Return the seconds to wait after so many failed attempts: doubling, with jitter."""
    return min(0.5 * 2.0 ** min(attempts - 1, 6), 30) * random.uniform(0.5, 1)


class Retries:
    """Counts one task's failed attempts, and says whether and when to make another.

    The loop is the executor's own: under gevent, tenacity's takes a twentieth of a call's CPU.
    """

    def __init__(self, *, probe: bool) -> None:
        self._probe = probe
        self._errors = 0
        self._refusals = 0

    def allows_another(self, error: CallError) -> bool:
        """Count a failed attempt, and return whether the same task may try again."""
        if self._probe or error.maybe_billed or is_quota(error):
            return False
        if error.action == "slow_down" and error.cause != "overloaded":
            self._refusals += 1
            return self._refusals < MAX_REFUSALS
        self._errors += 1
        return error.action in ("retry", "slow_down") and self._errors < MAX_ERRORS

    def wait_s(self, error: CallError) -> float:
        """Return how long to rest after the attempt that was counted last."""
        if error.action == "slow_down":
            return backoff_s(self._refusals - 3) if self._refusals > 3 else 0
        return max(error.wait_s or 0, backoff_s(self._errors))


def is_quota(error: CallError) -> bool:
    """Return whether an error asks for so long a wait that it must be a daily quota."""
    return (error.wait_s or 0) > LONGEST_HINT_S


def outcome_of(error: CallError, failures: int = 0, *, reached: bool = True) -> Outcome:
    """Return what follows a failure: "again", "failed", "model_stopped" or "provider_stopped".

    `failures` counts the cell's earlier failed tasks.

    `reached` says whether the provider has ever answered this process.
    """
    if error.action == "stop_provider" or (error.cause == "unreachable" and not reached):
        return "provider_stopped"
    if error.action == "stop_model" or is_quota(error):
        return "model_stopped"
    most = MAX_FAILURES
    if error.maybe_billed:
        most = MAX_IF_BILLED
    elif error.cause == "overloaded":
        most = MAX_IF_OVERLOADED
    return "again" if error.action != "fail_cell" and failures + 1 < most else "failed"


class Outage:
    """Detects that a model is down, from its tasks' serial numbers in the order of issue.

    Order matters: a slow answer to an early task says nothing of the present, and a failure says
    nothing against the model if a later task was answered.
    """

    def __init__(self) -> None:
        self.since: float | None = None
        self.failure: Failure | None = None  # the latest
        self.probes = 0  # that have failed
        self.probe_at = 0.0  # when the next is due; never, while one is in flight
        self._failing: set[int] = set()
        self._answered = -1

    @property
    def is_suspected(self) -> bool:
        """Whether some task has failed, with no answer to any task issued after it."""
        return bool(self._failing)

    def answered(self, serial: int) -> bool:
        """Note an answer to the task with this number, and return whether it ends an outage."""
        self._answered = max(self._answered, serial)
        self._failing = {failed for failed in self._failing if failed > serial}
        is_over = self.since is not None and len(self._failing) < OUTAGE_AT
        if is_over:
            self.since, self.probes = None, 0
        return is_over

    def failed(self, serial: int, failure: Failure, now: float) -> bool:
        """Note a cell's first failure, and return whether it begins an outage."""
        self.failure = failure
        if serial > self._answered:
            self._failing.add(serial)
        begins = self.since is None and len(self._failing) >= OUTAGE_AT
        if begins:
            self.since, self.probe_at = now, now + backoff_s(1)
        return begins

    def probe_failed(self, failure: Failure, now: float) -> None:
        """Note that a trial call failed during an outage, and set the time of the next."""
        self.failure = failure
        self.probes += 1
        self.probe_at = now + backoff_s(self.probes + 1)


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
    """Yield a request's system prompt, user messages and tool results.

    The model's own turns are left out, as servers drop their thoughts.
    """
    yield request.system or ""
    for message in request.messages:
        if message.role == "user":
            yield message.text
            yield from (part.text for part in message.parts if isinstance(part, ToolResult))


def _fewest_tokens(text: str) -> float:
    """Return the fewest tokens that any usual tokenizer would count in a text."""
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
                self.count(receipt)

    def count(self, receipt: Receipt) -> None:
        """Count a logged answer, and whether it was cut off before it said anything."""
        self._answers += 1
        if _may_be_cut_off(receipt.usage, self._model):
            self._blanks += _is_blank(self._log[receipt.response_id])

    def problem(self, *, is_last: bool) -> ModelProblem | None:
        """Return a problem that stops the model if too many answers were blank, or else `None`.

        `is_last` says that no more answers will come.
        """
        enough = min(MIN_BLANKS, self._answers) if is_last else MIN_BLANKS
        if self._blanks < max(1, enough, MIN_BLANK_SHARE * self._answers):
            return None
        most = self._model.max_tokens
        return ModelProblem(
            self._name,
            "blank_answers",
            0,
            f"{self._blanks:,} of {self._answers:,} answers are blank, because the model used all "
            f"{most:,} of its max_tokens before it began to answer",
            f"Give it more, such as max_tokens = {max(8 * most, 4096)}, or less reasoning. "
            f'To go on as it is, add allow = ["{BLANK_ANSWERS}"] to study.toml.',
        )


def _may_be_cut_off(usage: Usage | None, model: ModelSpec) -> bool:
    """Return whether an answer's token count leaves it possible that it hit `max_tokens`.

    Some servers do not count what a model thinks, so a count near zero does too.
    """
    return usage is None or not 1 < usage.output_tokens < model.max_tokens / 2


def _is_blank(record: ResponseRecord) -> bool:
    """Return whether an answer hit `max_tokens` with no text, tool call or log-probability."""
    has_chances = record.extra.get("logprobs") and not record.reasoning
    if record.stop_reason != "max_tokens" or record.tool_calls or has_chances:
        return False
    return not split_reasoning(record.response, record.stop_reason).answer.strip()
