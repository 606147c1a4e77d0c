"""A Lua script whose simultaneous calls share a round trip, which costs far more than a call."""

import time
from concurrent.futures import Future
from threading import Lock
from typing import Any

from redis import Redis
from redis.exceptions import NoScriptError

_Order = tuple[list[str], list[bytes], "Future[Any]"]  # keys, arguments and the reply


class MergedScript:
    """Called like redis-py's `Script`. Each call is still atomic by itself, and fails by itself."""

    def __init__(self, redis: Redis, lua: str) -> None:
        self._redis = redis
        self._lua = lua
        self._sha = redis.register_script(lua).sha
        self._lock = Lock()
        self._waiting: list[_Order] = []

    def __call__(self, keys: list[str], args: list[bytes]) -> Any:
        reply: Future[Any] = Future()
        with self._lock:
            self._waiting.append((keys, args, reply))
            leads = len(self._waiting) == 1
        if leads:
            time.sleep(0)  # whoever else is ready to run can join
            with self._lock:
                orders, self._waiting = self._waiting, []
            self._send(orders)
        if isinstance(outcome := reply.result(), NoScriptError):  # Redis is new, or was flushed
            return self._redis.eval(self._lua, len(keys), *keys, *args)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _send(self, orders: list[_Order]) -> None:
        pipe = self._redis.pipeline(transaction=False)
        for keys, args, _ in orders:
            pipe.evalsha(self._sha, len(keys), *keys, *args)
        try:
            outcomes = pipe.execute(raise_on_error=False)
        except Exception as error:
            outcomes = [error] * len(orders)
        for (_, _, reply), outcome in zip(orders, outcomes, strict=True):
            reply.set_result(outcome)
