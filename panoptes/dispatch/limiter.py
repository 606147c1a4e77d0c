"""The rate limits: what a call is charged, waiting for its turn, and the buckets of one process.

`celery/pool.lua` keeps the same buckets for a fleet, and the same tests run on both.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import islice
from math import exp, inf
from threading import Event, Lock
from typing import Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import Allowance, Limits, ModelResponse, ModelSpec, Usage
from panoptes.dispatch.retries import is_quota
from panoptes.dispatch.tasks import Binding, Task
from panoptes.providers.errors import CallError
from panoptes.providers.vendors import limited_as, vendor_of

# Requests, input tokens, output tokens and combined tokens, in this order everywhere.
Amounts = tuple[float, float, float, float]
NOTHING: Amounts = (0, 0, 0, 0)

# What a call takes from a limit on combined tokens: `max_tokens`, as the vendor has it; its input
# and output; or its input alone.
Debit = Literal["cap", "use", "input"]

POLL_S = 0.5  # no sleep is longer, so that a withdrawal is noticed
_LOOK_UP_S = 1.0  # how often a call far back in a line asks whether it is still wanted
_UNHINTED_PAUSE_S = 0.5
_MEMORY = 0.1  # the weight of the latest answer in a model's usual usage
_WARY_S = 60.0
_SETTLING_S = 2.0  # calls that were sent under the old limit are still being refused
_FEW_LEFT = 10_000  # requests; with more, no number of calls at once could use them up

# For a `Pool`, and the same as in `pool.lua`.
SHARE = 0.99  # of a limit; the rest absorbs jitter on the way to the provider
BURST_S = 0.1  # a per-minute limit may be enforced per second, so calls are spread evenly
REFUND_S = 1.0
FIRST_PACE = 8.0  # requests a second, while no limit is known
LEAST_PACE = 0.5
SLOT_POLL_S = 0.01
CUT = 0.92
RISEN = 1.25  # this far past the limit that it last met, the pace seeks the new one quickly
LEAST_ACCEPTED = 0.7  # believed, so that a bunch of 429s after a stall is not a limit of zero
MEMORY_S, MEMORY_CALLS = 2.0, 10  # the accepted rate looks back over the longer of these
# The time since a cut is counted in calls, so that a slow pool is not refused every few of them.
LONGEST_STEP_S = 0.3

_BINDS: tuple[Binding, ...] = ("requests", "tokens", "tokens", "tokens")


class AttemptReport(Struct, frozen=True):
    """A finished attempt's effect on the rate limits: a correction, new limits and any pause."""

    correction: Amounts = NOTHING
    learnt: Amounts = NOTHING  # the limits in the reply's headers; 0 where there was none
    pause_s: float = 0  # above 0 after a 429


class Wait(Struct, frozen=True):
    """How long a call must wait, and which limit makes it."""

    seconds: float
    binds: Binding


class WithdrawnError(Exception):
    """The task allows no further call."""


class LimiterStore(Protocol):
    """The state of the rate limits, which checks a task and charges its attempt in one step."""

    def admit(self, task: Task, charge: Amounts) -> Wait | None:
        """Take `charge` and claim the task, or take nothing and say how long to wait."""

    def report(self, task: Task, report: AttemptReport) -> None:
        """Free an attempt's slot, and correct its pool by what the provider replied."""

    def check(self, task: Task) -> None:
        """Raise `WithdrawnError` if the scheduler has withdrawn the task."""


def pool_of(model: ModelSpec) -> str:
    """Return the name of the pool of rate limits that a model draws on."""
    return f"pool:{model.pool}" if model.pool else limited_as(model.provider, model.model_id)


def per_minute(limits: Limits | None) -> Amounts:
    """Return the per-minute limits as (requests, input, output, all tokens), with 0 for none."""
    if limits is None:
        return NOTHING
    return (
        limits.requests_per_minute or 0,
        limits.input_tokens_per_minute or 0,
        limits.output_tokens_per_minute or 0,
        limits.tokens_per_minute or 0,
    )


def charge_of(
    model: ModelSpec, usage: Usage, debit: Debit = "cap", *, under_way: bool = False
) -> Amounts:
    """Return what a call takes from the rate limits, as (requests, input, output, all tokens)."""
    vendor, inputs, outputs = vendor_of(model.provider), usage.input_tokens, usage.output_tokens
    if model.resolved_api == "messages":
        inputs -= usage.cache_read_tokens
        debit = "use"
    combined = {
        "larger": max(inputs, model.max_tokens),
        "sum": inputs + model.max_tokens,
        "use": inputs + outputs * vendor.output_weight,
        "input": inputs,
    }[vendor.debits if debit == "cap" else debit]
    if under_way and vendor.holds_max_tokens:
        inputs += model.max_tokens
        combined = max(combined, inputs)
    return (1, inputs, outputs, combined)


class ObservedUsage:
    """One model's usual token usage, and which tokens its provider counts against the limits.

    Both are learnt from replies. The tokens that a reply says are used include its own call's. So a
    small figure rules out a large debit, whoever else shares the limit.
    """

    def __init__(self) -> None:
        self.debit: Debit = "cap"
        self.requests_left: float = _FEW_LEFT - 1  # so that calls are counted from the first
        self._left_at = self._refused_at = self._changed_at = -inf
        self._limits: Limits | None = None
        self._means: tuple[float, ...] = ()

    def expected(self, model: ModelSpec, prompt_tokens: int) -> Usage:
        """Return the usage to expect of a prompt of this size, going by recent answers."""
        scale, output, cached = self._means or (1, model.max_tokens, 0)
        return Usage(round(prompt_tokens * scale), round(output), int(prompt_tokens * cached))

    def answered(
        self, model: ModelSpec, prompt_tokens: int, reply: ModelResponse, sent_at: float
    ) -> None:
        """Learn from a reply the model's usual usage, and how its provider counts tokens."""
        self._note_limits(reply.limits)
        allowance = reply.allowance or Allowance()
        left = inf if allowance.requests_left is None else allowance.requests_left
        # Calls that overlap reach the server in any order, so the lowest figure is the latest.
        if left < self.requests_left or sent_at > self._left_at:
            self.requests_left, self._left_at = left, time.monotonic()
        if not (usage := reply.usage) or not usage.input_tokens:
            return
        size = max(prompt_tokens, 1)
        latest = (usage.input_tokens / size, usage.output_tokens, usage.cache_read_tokens / size)
        pairs = zip(self._means or latest, latest, strict=True)
        self._means = tuple(mean + _MEMORY * (new - mean) for mean, new in pairs)
        if (used := allowance.tokens_used) is None:
            return
        if self.debit == "cap" and used < 0.9 * model.max_tokens:
            self.debit = "use"
        # Some servers always show their whole limit as left.
        is_less = 0 < used < usage.input_tokens + usage.output_tokens / 2
        if self.debit == "use" and is_less and time.monotonic() > self._refused_at + _WARY_S:
            self.debit = "input"

    def refused(self, limits: Limits | None) -> None:
        """After a 429, assume that output tokens count too, unless the limits just changed."""
        self._note_limits(limits)
        if time.monotonic() > self._changed_at + _SETTLING_S:
            self._refused_at = time.monotonic()
            self.debit = "use" if self.debit == "input" else self.debit

    def _note_limits(self, limits: Limits | None) -> None:
        """Remember the limits that a reply states, and when they last changed."""
        if limits and self._limits and limits != self._limits:
            self._changed_at = time.monotonic()
        self._limits = limits or self._limits


class Limiter:
    """Makes calls wait their turn under the rate limits, and learns from their replies."""

    def __init__(self, store: LimiterStore) -> None:
        self._store = store
        self._lock = Lock()
        self._lines: defaultdict[str, deque[Event]] = defaultdict(deque)
        self._last_wait: dict[str, Wait] = {}
        self._observed: defaultdict[tuple[str, str, str], ObservedUsage] = defaultdict(
            ObservedUsage
        )

    def wait_turn(
        self, task: Task, prompt_tokens: int, on_wait: Callable[[Wait | None], None]
    ) -> Amounts:
        """Block until the rate limits allow an attempt, and return the amounts taken from them.

        Calls that must wait stand in line, and only the first asks the store again. One that is
        let through at once wakes two more: a line that moved by one for each round trip to Redis
        would outlast the limit that formed it, and become a limit itself.
        """
        pool = pool_of(task.call.model)
        line = self._lines[pool]
        if not line:
            charge = self._expected_charge(task, prompt_tokens)
            if self._admit(task, charge) is None:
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
                charge = self._expected_charge(task, prompt_tokens)
                if (wait := self._admit(task, charge)) is None:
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
        self, task: Task, prompt_tokens: int, charge: Amounts, reply: ModelResponse, sent_at: float
    ) -> None:
        """Correct an answered call's charge to its real usage, and pass on the stated limits."""
        model, observed, correction = task.call.model, self._observed_for(task), NOTHING
        observed.answered(model, prompt_tokens, reply, sent_at)
        if reply.usage:
            due = charge_of(model, reply.usage, observed.debit)
            correction = (0, due[1] - charge[1], due[2] - charge[2], due[3] - charge[3])
        self._store.report(task, AttemptReport(correction, per_minute(reply.limits)))

    def failed(self, task: Task, charge: Amounts, error: CallError) -> None:
        """Refund a failed attempt's output tokens, and pause its pool after a 429."""
        unwritten = 0 if error.maybe_billed else charge[2]
        # A quota stops its model. As a pause it would hold the pool's others, and the next run.
        pauses = error.action == "slow_down" and not is_quota(error)
        pause_s = (error.wait_s or _UNHINTED_PAUSE_S) if pauses else 0
        if pauses:
            self._observed_for(task).refused(error.limits)
        report = AttemptReport((0, 0, -unwritten, 0), per_minute(error.limits), pause_s)
        self._store.report(task, report)

    def _observed_for(self, task: Task) -> ObservedUsage:
        """Return what has been learnt of the usage and the limits of a task's model."""
        return self._observed[task.study, task.name, task.call.model.model]

    def _expected_charge(self, task: Task, prompt_tokens: int) -> Amounts:
        """Return what to take from each rate limit before a call, whose usage is not yet known."""
        model, observed = task.call.model, self._observed_for(task)
        usage = observed.expected(model, prompt_tokens)
        return charge_of(model, usage, observed.debit, under_way=True)

    def _admit(self, task: Task, charge: Amounts) -> Wait | None:
        """Ask the store to let an attempt go, and return how long to wait if it does not.

        No more calls go at once than a day's limit has left. With none left, one finds out.
        """
        if (left := self._observed_for(task).requests_left) < _FEW_LEFT:
            model = task.call.model
            at_once = min(model.limits.concurrency or _FEW_LEFT, max(int(left), 1))
            model = replace(model, limits=replace(model.limits, concurrency=at_once))
            task = replace(task, call=replace(task.call, model=model))
        return self._store.admit(task, charge)


class Pool:
    """The token buckets, slots and pace of the models that share one set of rate limits.

    Buckets may go into debt, so that a call larger than the burst still runs.

    Besides the stated and learnt limits there is a pace. It falls, at a 429, to just under what
    the provider has been accepting, and rises with every call: slowly at first, then faster.
    """

    def __init__(self, now: float) -> None:
        self._levels = [0.0] * 4
        self._learnt = [0.0] * 4
        self._learnt_at = -inf
        self._at = now
        self._resume_at = now
        self._pace = FIRST_PACE
        self._next_at = now
        self._cut = False
        self._last_limit = 0.0  # requests a second
        self._calm_s = 0.0  # since the last cut
        self._called_at = now
        self._sent = self._accepted = 0.0  # in `_span_s`; all three fade
        self._span_s = 0.0
        self._slots: set[str] = set()

    def take(
        self, now: float, holder: str, stated: Amounts, concurrency: int, charge: Amounts
    ) -> Wait | None:
        """Take `charge` from the buckets and a slot for `holder`, or return how long to wait."""
        rates = self._refill(now, stated)
        if now < self._resume_at:
            return Wait(self._resume_at - now, "requests")
        waits = [
            Wait(-level / rate, binds)
            for level, rate, binds in zip(self._levels, rates, _BINDS, strict=True)
            if rate and level < 0
        ]
        paced = self._cut or not any(rates)
        if paced and now < self._next_at:
            waits.append(Wait(self._next_at - now, "requests"))
        if waits:
            return max(waits, key=lambda wait: wait.seconds)
        if concurrency:
            if holder not in self._slots and len(self._slots) >= concurrency:
                return Wait(SLOT_POLL_S, "concurrency")
            self._slots.add(holder)
        for bucket, rate in enumerate(rates):
            self._levels[bucket] -= charge[bucket] if rate else 0
        self._note_call(now)
        return None

    def settle(self, now: float, holder: str, stated: Amounts, report: AttemptReport) -> None:
        """Free a finished attempt's slot, correct its charge, and learn any limit or 429."""
        self._slots.discard(holder)
        for bucket, rate in enumerate(self._refill(now, stated)):
            level = self._levels[bucket] - report.correction[bucket]
            self._levels[bucket] = min(level, rate * REFUND_S) if rate else 0
            if report.learnt[bucket] not in (0, self._learnt[bucket]):
                self._learnt[bucket], self._learnt_at = report.learnt[bucket], now
        if report.pause_s:
            self._note_refusal(now, report.pause_s)

    def _note_call(self, now: float) -> None:
        """Add a call to the measured rate of accepted calls, and raise the allowed rate a bit."""
        gap = min(now - self._called_at, 1 + 1 / self._pace)  # idle time says nothing of a limit
        kept = max(exp(-gap / MEMORY_S), 1 - 1 / MEMORY_CALLS)
        self._accepted, self._span_s = self._accepted * kept + 1, self._span_s * kept + gap
        self._sent, self._called_at = self._sent * kept + 1, now
        self._next_at = max(self._next_at, now - BURST_S) + 1 / self._pace
        step = min(1 / self._pace, LONGEST_STEP_S)
        self._calm_s += step
        # A share of the pace, each second.
        growth = 1 if self._pace > RISEN * self._last_limit else 0.01 + 0.003 * self._calm_s**2
        self._pace += min(2, self._pace * growth * step) if self._cut else 2

    def _note_refusal(self, now: float, pause_s: float) -> None:
        """Pause the pool after a 429, and cut its pace to just under the accepted rate."""
        self._accepted = max(self._accepted - 1, LEAST_ACCEPTED * self._sent)
        # One cut for all the refusals of a moment, and none where a new limit explains them.
        if (self._calm_s >= LONGEST_STEP_S or not self._cut) and now - self._learnt_at > 2:
            accepted = self._accepted / max(self._span_s, 0.1)
            self._pace = max(LEAST_PACE, CUT * min(self._pace, accepted))
            self._last_limit = self._pace / CUT
            self._cut, self._calm_s = True, 0
        self._resume_at = max(self._resume_at, now + pause_s)

    def _refill(self, now: float, stated: Amounts) -> list[float]:
        """Top the buckets up for the time that has passed, and return their rates a second."""
        rates = [
            min(given or learnt, learnt or given) * SHARE / 60
            for given, learnt in zip(stated, self._learnt, strict=True)
        ]
        for bucket, rate in enumerate(rates):
            level = self._levels[bucket]
            self._levels[bucket] = max(level, min(level + rate * (now - self._at), rate * BURST_S))
        self._at = now
        return rates


class LocalStore:
    """The limiter store of one process. A task may call while its id is in `valid`."""

    def __init__(self) -> None:
        self.valid: set[str] = set()
        self._pools: dict[str, Pool] = {}
        self._lock = Lock()

    def admit(self, task: Task, charge: Amounts) -> Wait | None:
        """Charge an attempt to its pool, or return how long it must wait."""
        self.check(task)
        limits = task.call.model.limits
        with self._lock:
            return self._pool(task).take(
                time.monotonic(), task.id, per_minute(limits), limits.concurrency or 0, charge
            )

    def report(self, task: Task, report: AttemptReport) -> None:
        """Free an attempt's slot, and correct its pool by what the provider replied."""
        stated = per_minute(task.call.model.limits)
        with self._lock:
            self._pool(task).settle(time.monotonic(), task.id, stated, report)

    def check(self, task: Task) -> None:
        """Raise `WithdrawnError` if the scheduler has withdrawn the task."""
        if task.id not in self.valid:
            raise WithdrawnError

    def _pool(self, task: Task) -> Pool:
        """Return the pool of rate limits for a task's model, creating it at first use."""
        name = pool_of(task.call.model)
        if name not in self._pools:
            self._pools[name] = Pool(time.monotonic())
        return self._pools[name]
