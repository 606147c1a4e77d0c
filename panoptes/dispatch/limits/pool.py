"""A pool's buckets, in one process. `pool.lua` is the same for a fleet, and the same tests run."""

from math import inf

from panoptes.dispatch.limits.charges import Amounts, Report, Wait
from panoptes.dispatch.tickets import Binding

SHARE = 0.99  # of a limit; the rest absorbs jitter on the way to the provider
BURST_S = 0.1  # a per-minute limit may be enforced per second, so calls are spread evenly
REFUND_S = 1.0
FIRST_PACE = 8.0  # requests a second, while no limit is known
LEAST_PACE = 0.5
SLOT_POLL_S = 0.01

_BINDS: tuple[Binding, ...] = ("requests", "tokens", "tokens", "tokens")


class Pool:
    """Buckets may go into debt, so that a call larger than the burst still runs.

    Besides the stated and learnt limits there is a pace. It rises with every call and falls,
    at a 429, to just under what the provider has been accepting.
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
        self._since = now
        self._accepted = 0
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
        self._accepted += 1
        self._next_at = max(self._next_at, now - BURST_S) + 1 / self._pace
        self._pace += min(2, 0.05 + 0.01 * (now - self._since)) if self._cut else 2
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

    def _refused(self, now: float, pause_s: float) -> None:
        self._accepted -= 1
        # One cut for all the refusals of a moment, and none where a new limit explains them.
        if now >= self._resume_at and now - self._learnt_at > 2:
            accepted = self._accepted / max(now - self._since, 0.1)
            self._pace = max(LEAST_PACE, 0.95 * min(self._pace, accepted))
            self._cut, self._since, self._accepted = True, now, 0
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
