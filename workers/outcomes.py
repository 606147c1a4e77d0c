"""How each task ended, which the writer tells Flower once the result is in a log.

A worker cannot say: it may die before its answer is logged, or after and before it has told anyone.
Outcomes go through a Redis stream, where a busy Flower finds all that it has yet to read.
"""

from collections.abc import Container, Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct
from redis import Redis

from panoptes.dispatch.backends.celery.broker import PROTOCOL
from panoptes.dispatch.tasks import ResultBatch

_STREAM = f"panoptes:{PROTOCOL}:outcomes"
_READER = f"panoptes:{PROTOCOL}:flower"  # with no Flower, nothing is kept
_READER_LASTS_S = 600
_MAX_BATCHES = 5000
_POST = """
local left_ms = redis.call("PTTL", KEYS[2])
if left_ms > 0 then
  redis.call("XADD", KEYS[1], "MAXLEN", "~", ARGV[1], "*", "outcomes", ARGV[2])
  redis.call("PEXPIRE", KEYS[1], left_ms)
end
"""

State = Literal["succeeded", "failed", "retried", "revoked"]  # as Celery's events name them


class Outcome(Struct, frozen=True, array_like=True):
    task_id: str
    worker: str
    model: str
    state: State
    at: float
    runtime: float | None = None
    cause: str | None = None  # never the provider's message, which may quote the prompt


def outcomes_of(batch: ResultBatch, duplicates: Container[str], writer: str) -> list[Outcome]:
    """A cell that its run set aside has no worker, and counts under the `writer`."""
    outcomes = []
    for result in batch.entries:
        worker = result.worker or writer
        if record := result.record:
            is_second = record.response_id in duplicates
            outcome = Outcome(
                result.task_id or record.response_id,
                worker,
                record.model,
                "revoked" if is_second else "succeeded",
                record.run_at.timestamp(),
                record.latency_s,
                "paid_twice" if is_second else None,
            )
            outcomes.append(outcome)
        elif failure := result.failure:
            outcome = Outcome(
                failure.ticket or failure.failure_id,
                worker,
                failure.model,
                "failed" if failure.is_final else "retried",
                failure.run_at.timestamp(),
                cause=failure.cause + (f" (HTTP {failure.status})" if failure.status else ""),
            )
            outcomes.append(outcome)
    return outcomes


def post_outcomes(redis: Redis, outcomes: list[Outcome]) -> None:
    redis.eval(_POST, 2, _STREAM, _READER, _MAX_BATCHES, msgspec.json.encode(outcomes))


class OutcomeReader:
    """Gives the outcomes that were posted since it was made. Both methods raise `RedisError`."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        newest: Any = redis.xrevrange(_STREAM, count=1)
        self._position = newest[0][0] if newest else b"0"
        redis.set(_READER, "", ex=_READER_LASTS_S)

    def read(self) -> Iterator[Outcome]:
        """This waits up to a second for some."""
        self._redis.set(_READER, "", ex=_READER_LASTS_S)
        streams: Any = self._redis.xread({_STREAM: self._position}, count=100, block=1000)
        for self._position, fields in streams[0][1] if streams else ():
            yield from msgspec.json.decode(fields[b"outcomes"], type=list[Outcome])
