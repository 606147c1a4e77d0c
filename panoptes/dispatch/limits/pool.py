"""A pool's buckets, in one process. `pool.lua` is the same for a fleet, and the same tests run."""

import time
from math import exp, inf
from threading import Lock

from panoptes.dispatch.limits.limiter import (
    Amounts,
    Report,
    Wait,
    WithdrawnError,
    per_minute,
    pool_of,
)
from panoptes.dispatch.tasks import Binding, Task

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


class Pool:
    """Buckets may go into debt, so that a call larger than the burst still runs.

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
        self._called(now)
        return None

    def settle(self, now: float, holder: str, stated: Amounts, report: Report) -> None:
        self._slots.discard(holder)
        for bucket, rate in enumerate(self._refill(now, stated)):
            level = self._levels[bucket] - report.correction[bucket]
            self._levels[bucket] = min(level, rate * REFUND_S) if rate else 0
            if report.learnt[bucket] not in (0, self._learnt[bucket]):
                self._learnt[bucket], self._learnt_at = report.learnt[bucket], now
        if report.pause_s:
            self._refused(now, report.pause_s)

    def _called(self, now: float) -> None:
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

    def _refused(self, now: float, pause_s: float) -> None:
        self._accepted = max(self._accepted - 1, LEAST_ACCEPTED * self._sent)
        # One cut for all the refusals of a moment, and none where a new limit explains them.
        if (self._calm_s >= LONGEST_STEP_S or not self._cut) and now - self._learnt_at > 2:
            accepted = self._accepted / max(self._span_s, 0.1)
            self._pace = max(LEAST_PACE, CUT * min(self._pace, accepted))
            self._last_limit = self._pace / CUT
            self._cut, self._calm_s = True, 0
        self._resume_at = max(self._resume_at, now + pause_s)

    def _refill(self, now: float, stated: Amounts) -> list[float]:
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
        self.check(task)
        limits = task.call.model.limits
        with self._lock:
            return self._pool(task).take(
                time.monotonic(), task.id, per_minute(limits), limits.concurrency or 0, charge
            )

    def report(self, task: Task, report: Report) -> None:
        stated = per_minute(task.call.model.limits)
        with self._lock:
            self._pool(task).settle(time.monotonic(), task.id, stated, report)

    def check(self, task: Task) -> None:
        if task.id not in self.valid:
            raise WithdrawnError

    def _pool(self, task: Task) -> Pool:
        name = pool_of(task.call.model)
        if name not in self._pools:
            self._pools[name] = Pool(time.monotonic())
        return self._pools[name]
