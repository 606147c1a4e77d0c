"""A fleet's limiter store: the rate limits and the claims on tasks that its workers share."""

import time
from concurrent.futures import Future
from contextlib import suppress
from importlib.resources import files
from threading import Lock
from typing import Any

import msgspec
from redis import Redis, RedisError
from redis.exceptions import NoScriptError

from panoptes.dispatch.backends.celery.broker import LEASE_S, pool_keys, tasks_key
from panoptes.dispatch.limits.limiter import (
    Amounts,
    Report,
    Wait,
    WithdrawnError,
    per_minute,
    pool_of,
)
from panoptes.dispatch.tasks import Task

_Invocation = tuple[list[str], list[bytes], "Future[Any]"]  # keys, arguments and the reply


class MergedScript:
    """Called like redis-py's `Script`. Each call is still atomic by itself, and fails by itself."""

    def __init__(self, redis: Redis, lua: str) -> None:
        self._redis = redis
        self._lua = lua
        self._sha = redis.register_script(lua).sha
        self._lock = Lock()
        self._waiting: list[_Invocation] = []

    def __call__(self, keys: list[str], args: list[bytes]) -> Any:
        reply: Future[Any] = Future()
        with self._lock:
            self._waiting.append((keys, args, reply))
            leads = len(self._waiting) == 1
        if leads:
            time.sleep(0)  # whoever else is ready to run can join
            with self._lock:
                invocations, self._waiting = self._waiting, []
            self._send(invocations)
        if isinstance(outcome := reply.result(), NoScriptError):  # Redis is new, or was flushed
            return self._redis.eval(self._lua, len(keys), *keys, *args)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _send(self, invocations: list[_Invocation]) -> None:
        pipe = self._redis.pipeline(transaction=False)
        for keys, args, _ in invocations:
            pipe.evalsha(self._sha, len(keys), *keys, *args)
        try:
            outcomes = pipe.execute(raise_on_error=False)
        except Exception as error:
            outcomes = [error] * len(invocations)
        for (_, _, reply), outcome in zip(invocations, outcomes, strict=True):
            reply.set_result(outcome)


_REPEAT_LIMITS_S = 2.0  # so that a pool that Redis lost learns them again
_RENEW_SLOTS = """
local until_s = redis.call("TIME")[1] + ARGV[1]
for i, key in ipairs(KEYS) do redis.call("ZADD", key, until_s, ARGV[i + 1]) end
"""


def pool_script() -> str:
    parts = (files("panoptes.dispatch.limits") / name for name in ("claim.lua", "pool.lua"))
    return "".join(part.read_text(encoding="utf-8") for part in parts)


class RedisStore:
    def __init__(self, redis: Redis, claimant: str) -> None:
        self._redis = redis
        self._claimant = claimant
        self._pool = MergedScript(redis, pool_script())
        self._renew = redis.register_script(_RENEW_SLOTS)
        self._slots: dict[str, str] = {}
        self._told: dict[str, tuple[Amounts, float]] = {}

    def admit(self, task: Task, charge: Amounts) -> Wait | None:
        model = task.call.model
        concurrency, claimant = model.limits.concurrency or 0, (task.run_id, self._claimant)
        try:
            verdict = self._run("take", task, charge, concurrency, claimant, LEASE_S)
        except RedisError:
            return Wait(0.5, "workers")  # asking again is safe: the claim is in our name
        if not verdict:
            if concurrency:
                self._slots[task.id] = pool_keys(pool_of(model))[1]
            return None
        binds, seconds = verdict.decode().split()
        if binds == "withdrawn":
            raise WithdrawnError
        return Wait(float(seconds), binds)

    def report(self, task: Task, report: Report) -> None:
        if self._slots.pop(task.id, None) or self._is_news(task, report):
            self._told[pool_of(task.call.model)] = (report.learnt, time.monotonic())
            with suppress(RedisError):  # a slot expires by itself, and the buckets recover
                self._run("settle", task, report.correction, report.learnt, report.pause_s)

    def check(self, task: Task) -> None:
        with suppress(RedisError):
            if not self._redis.hexists(tasks_key(task.study), task.id):
                raise WithdrawnError

    def renew_slots(self) -> None:
        if slots := self._slots.copy():
            self._renew(list(slots.values()), [LEASE_S, *slots])

    def _is_news(self, task: Task, report: Report) -> bool:
        """Most reports would change nothing, and each costs a round trip."""
        model = task.call.model
        limits = zip(report.correction, per_minute(model.limits), report.learnt, strict=True)
        if report.pause_s or any(
            change and (stated or learnt) for change, stated, learnt in limits
        ):
            return True
        told, at = self._told.get(pool_of(model), (None, 0.0))
        stale = told != report.learnt or time.monotonic() - at > _REPEAT_LIMITS_S
        return any(report.learnt) and stale

    def _run(self, verb: str, task: Task, *args: object) -> Any:
        model = task.call.model
        keys = [*pool_keys(pool_of(model)), tasks_key(task.study)]
        argument = [verb, task.id, per_minute(model.limits), *args]
        return self._pool(keys, [msgspec.json.encode(argument)])
