"""The gate of a fleet: the limits and the tickets that all its workers share in Redis."""

import time
from contextlib import suppress
from importlib.resources import files
from typing import Any

import msgspec
from redis import Redis, RedisError

from panoptes.dispatch.fleet.broker import LEASE_S, pool_keys, tickets_key
from panoptes.dispatch.fleet.merging import MergedScript
from panoptes.dispatch.limits.charges import (
    Amounts,
    Report,
    Wait,
    WithdrawnError,
    per_minute,
    pool_of,
)
from panoptes.dispatch.tickets import Ticket

_REPEAT_LIMITS_S = 2.0  # so that a pool that Redis lost learns them again
_RENEW_SLOTS = """
local until_s = redis.call("TIME")[1] + ARGV[1]
for i, key in ipairs(KEYS) do redis.call("ZADD", key, until_s, ARGV[i + 1]) end
"""


class RedisGate:
    def __init__(self, redis: Redis, claimant: str) -> None:
        self._redis = redis
        self._claimant = claimant
        lua = files("panoptes.dispatch.limits").joinpath("pool.lua").read_text(encoding="utf-8")
        self._pool = MergedScript(redis, lua)
        self._renew = redis.register_script(_RENEW_SLOTS)
        self._slots: dict[str, str] = {}
        self._told: dict[str, tuple[Amounts, float]] = {}

    def admit(self, ticket: Ticket, charge: Amounts) -> Wait | None:
        model = ticket.call.model
        concurrency = model.limits.concurrency or 0
        try:
            verdict = self._run("take", ticket, charge, concurrency, self._claimant, LEASE_S)
        except RedisError:
            return Wait(0.5, "workers")  # asking again is safe: the claim is in our name
        if not verdict:
            if concurrency:
                self._slots[ticket.id] = pool_keys(pool_of(model))[1]
            return None
        binds, seconds = verdict.decode().split()
        if binds == "withdrawn":
            raise WithdrawnError
        return Wait(float(seconds), binds)

    def report(self, ticket: Ticket, report: Report) -> None:
        if self._slots.pop(ticket.id, None) or self._is_news(ticket, report):
            self._told[pool_of(ticket.call.model)] = (report.learnt, time.monotonic())
            with suppress(RedisError):  # a slot expires by itself, and the buckets recover
                self._run("settle", ticket, report.correction, report.learnt, report.pause_s)

    def check(self, ticket: Ticket) -> None:
        with suppress(RedisError):
            if not self._redis.hexists(tickets_key(ticket.study), ticket.id):
                raise WithdrawnError

    def renew_slots(self) -> None:
        if slots := self._slots.copy():
            self._renew(list(slots.values()), [LEASE_S, *slots])

    def _is_news(self, ticket: Ticket, report: Report) -> bool:
        """Most reports would change nothing, and each costs a round trip."""
        model = ticket.call.model
        limits = zip(report.correction, per_minute(model.limits), report.learnt, strict=True)
        if report.pause_s or any(
            change and (stated or learnt) for change, stated, learnt in limits
        ):
            return True
        told, at = self._told.get(pool_of(model), (None, 0.0))
        stale = told != report.learnt or time.monotonic() - at > _REPEAT_LIMITS_S
        return any(report.learnt) and stale

    def _run(self, verb: str, ticket: Ticket, *args: object) -> Any:
        model = ticket.call.model
        keys = [*pool_keys(pool_of(model)), tickets_key(ticket.study)]
        order = [verb, ticket.id, per_minute(model.limits), *args]
        return self._pool(keys, [msgspec.json.encode(order)])
