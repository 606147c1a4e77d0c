"""A caller's side of the rate limits: what a call is charged, and waiting for its turn."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import islice
from threading import Event, Lock
from typing import Protocol

from msgspec import Struct

from panoptes.core.exchange import ModelResponse, Usage
from panoptes.core.models import Limits, ModelSpec
from panoptes.dispatch.retries import is_quota
from panoptes.dispatch.tasks import Binding, Task
from panoptes.providers.errors import CallError

# Requests, input tokens, output tokens and combined tokens, in this order everywhere.
Amounts = tuple[float, float, float, float]
NOTHING: Amounts = (0, 0, 0, 0)

# Providers who charge `max_tokens` on arrival, and refund nothing.
_UP_FRONT = frozenset({"openai", "azure", "sim"})


class Report(Struct, frozen=True):
    """What a finished attempt tells its pool."""

    correction: Amounts = NOTHING
    learnt: Amounts = NOTHING  # the limits in the reply's headers; 0 where there was none
    pause_s: float = 0  # above 0 after a 429


class Wait(Struct, frozen=True):
    seconds: float
    binds: Binding


class WithdrawnError(Exception):
    """The task allows no further call."""


class LimiterStore(Protocol):
    """Grants each attempt, or not: one step checks the task and takes from every bucket."""

    def admit(self, task: Task, charge: Amounts) -> Wait | None:
        """Take `charge` and claim the task, or take nothing and say how long to wait."""

    def report(self, task: Task, report: Report) -> None: ...

    def check(self, task: Task) -> None:
        """Raise `WithdrawnError` if the task has been."""


def pool_of(model: ModelSpec) -> str:
    return f"pool:{model.pool}" if model.pool else model.model


def per_minute(limits: Limits | None) -> Amounts:
    if limits is None:
        return NOTHING
    return (
        limits.requests_per_minute or 0,
        limits.input_tokens_per_minute or 0,
        limits.output_tokens_per_minute or 0,
        limits.tokens_per_minute or 0,
    )


def reserved(model: ModelSpec, prompt_tokens: float, usual: Usage | None) -> Amounts:
    """The charge before a call. `usual` is a recent answer's usage, scaled to this prompt."""
    if model.resolved_api == "messages":
        return charged(model, usual or Usage(int(prompt_tokens), model.max_tokens), NOTHING)
    output = usual.output_tokens if usual else model.max_tokens
    if model.provider == "azure":
        return (1, prompt_tokens, output, prompt_tokens + model.max_tokens)
    return (1, prompt_tokens, output, max(prompt_tokens, model.max_tokens))


def charged(model: ModelSpec, usage: Usage, before: Amounts) -> Amounts:
    """The charge once the usage is known, given what was reserved."""
    if model.resolved_api == "messages":
        fresh = usage.input_tokens - usage.cache_read_tokens
        return (1, fresh, usage.output_tokens, fresh + usage.output_tokens)
    used = 0 if model.provider in _UP_FRONT else usage.input_tokens + usage.output_tokens
    return (1, usage.input_tokens, usage.output_tokens, max(before[3], used))


POLL_S = 0.5  # no sleep is longer, so that a withdrawal is noticed
_LOOK_UP_S = 1.0  # how often a call far back in a line asks whether it is still wanted
_UNHINTED_PAUSE_S = 0.5
_MEMORY = 0.1  # the weight of the latest answer in a model's usual usage


def _kind(task: Task) -> tuple[str, str]:
    """Calls whose usage is alike."""
    return task.study, task.name


class Limiter:
    def __init__(self, store: LimiterStore) -> None:
        self._store = store
        self._lock = Lock()
        self._lines: defaultdict[str, deque[Event]] = defaultdict(deque)
        self._last_wait: dict[str, Wait] = {}
        self._usual: dict[tuple[str, str], tuple[float, ...]] = {}

    def wait_turn(
        self, task: Task, prompt_tokens: int, on_wait: Callable[[Wait | None], None]
    ) -> Amounts:
        """Block until the store admits an attempt, and return its charge.

        Calls that must wait stand in line, and only the first asks the store again. One that is
        let through at once wakes two more: a line that moved by one for each round trip to Redis
        would outlast the limit that formed it, and become a limit itself.
        """
        pool = pool_of(task.call.model)
        line = self._lines[pool]
        if not line:
            charge = self._charge(task, prompt_tokens)
            if self._store.admit(task, charge) is None:
                return charge
        turn = Event()
        with self._lock:
            line.append(turn)
            if len(line) == 1:
                turn.set()
        at_once = refused = False
        try:
            while True:
                while not turn.wait(_LOOK_UP_S):  # those ahead may be another study's, and slow
                    on_wait(self._last_wait.get(pool))
                    self._store.check(task)
                on_wait(None)
                charge = self._charge(task, prompt_tokens)
                if (wait := self._store.admit(task, charge)) is None:
                    at_once = not refused
                    return charge
                refused, self._last_wait[pool] = True, wait
                on_wait(wait)
                with self._lock:
                    if line[0] is not turn:
                        turn.clear()
                        continue
                time.sleep(min(wait.seconds, POLL_S))
        finally:
            with self._lock:
                line.remove(turn)
                asleep = (other for other in line if not other.is_set())
                for other in islice(asleep, 2) if at_once else islice(line, 1):
                    other.set()

    def answered(
        self, task: Task, prompt_tokens: int, charge: Amounts, response: ModelResponse
    ) -> None:
        correction = NOTHING
        if usage := response.usage:
            self._remember(task, prompt_tokens, usage)
            due = charged(task.call.model, usage, charge)
            correction = (0, due[1] - charge[1], due[2] - charge[2], due[3] - charge[3])
        self._store.report(task, Report(correction, per_minute(response.limits)))

    def failed(self, task: Task, charge: Amounts, error: CallError) -> None:
        unwritten = 0 if error.maybe_billed else charge[2]
        # A quota stops its model. As a pause it would hold the pool's others, and the next run.
        pauses = error.action == "slow_down" and not is_quota(error)
        pause_s = (error.wait_s or _UNHINTED_PAUSE_S) if pauses else 0
        report = Report((0, 0, -unwritten, 0), per_minute(error.limits), pause_s)
        self._store.report(task, report)

    def _charge(self, task: Task, prompt_tokens: int) -> Amounts:
        usual = None
        if means := self._usual.get(_kind(task)):
            scale, output, cached = means
            usual = Usage(int(prompt_tokens * scale), int(output), int(prompt_tokens * cached))
        return reserved(task.call.model, prompt_tokens, usual)

    def _remember(self, task: Task, prompt_tokens: int, usage: Usage) -> None:
        size = max(prompt_tokens, 1)
        latest = (usage.input_tokens / size, usage.output_tokens, usage.cache_read_tokens / size)
        means = self._usual.get(_kind(task), latest)
        self._usual[_kind(task)] = tuple(
            mean + _MEMORY * (new - mean) for mean, new in zip(means, latest, strict=True)
        )
