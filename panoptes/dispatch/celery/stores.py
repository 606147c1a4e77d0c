"""A run's tasks, their images and the rate limits in Redis, for the run and for its workers.

Workers have none of a study's files. So a task names its images by hash, and Redis holds each
once, and only while a task needs it.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache, partial
from importlib.resources import files
from threading import Lock
from typing import Any

import msgspec
from msgspec import Struct
from redis import Redis, RedisError
from redis.exceptions import NoScriptError

from panoptes.core.calls import Image, images_in, media_type
from panoptes.dispatch.celery import broker
from panoptes.dispatch.celery.broker import (
    LEASE_S,
    Heartbeat,
    RunInfo,
    Uploader,
    connect,
    pool_keys,
    tasks_key,
)
from panoptes.dispatch.limiter import (
    Amounts,
    AttemptReport,
    Wait,
    WithdrawnError,
    per_minute,
    pool_of,
)
from panoptes.dispatch.tasks import Task

_REMEMBERED = 32  # images, by each worker
# The round is a fence: a command that was delayed on its way must not bring back a revoked task.
_PUBLISH = """
if redis.call("HGET", KEYS[1], "round") ~= ARGV[1] then return 0 end
local queued = queued_here()
for i = 2, #ARGV, 2 do
  redis.call("HSET", KEYS[1], ARGV[i], queued)
  redis.call("LPUSH", KEYS[2], ARGV[i + 1])
end
return 1
"""
_REVOKE = """
local queued, claims = queued_here(), {}
for task, even_if_free in pairs(cjson.decode(ARGV[1])) do
  local claim = redis.call("HGET", KEYS[1], task) or ""
  if claim ~= queued or even_if_free then
    redis.call("HDEL", KEYS[1], task)
    -- "Free on another server" says nothing: the claim may have been lost with that server.
    claims[task] = claim == queued and "queued" or string.find(claim, "^queued ") and "" or claim
  end
end
return cjson.encode(claims)
"""
# Only the ids come back, since the messages may be megabytes.
_QUEUED = """
local ids = {}
for _, queue in ipairs(KEYS) do
  for _, message in ipairs(redis.call("LRANGE", queue, 0, -1)) do
    ids[#ids + 1] = string.match(message, '"delivery_tag":"([^"]*)"')
  end
end
return ids
"""
_REPEAT_LIMITS_S = 2.0  # so that a pool that Redis lost learns them again
_RENEW_SLOTS = """
local until_s = redis.call("TIME")[1] + ARGV[1]
for i, key in ipairs(KEYS) do redis.call("ZADD", key, until_s, ARGV[i + 1]) end
"""

_Invocation = tuple[list[str], list[bytes], "Future[Any]"]  # keys, arguments and the reply


class RoundReply(Struct, frozen=True):
    """The result of a run's poll of Redis: the state of its writer, and the other runs."""

    writer: str | None  # None if it is absent, and otherwise its trouble, if any
    writer_is_idle: bool
    runs: list[RunInfo]  # of other studies
    has_forgotten: bool  # it lacked the last round, so it may have lost heartbeats too


class TaskStore:
    """One study's tasks and images in Redis, as its run handles them.

    Each method makes one attempt, and raises `RedisError`.
    """

    def __init__(self, url: str, study: str) -> None:
        self._redis = connect(url)
        self._uploader = Uploader(url, self._keep_alive)
        self._study, self._key = study, broker.tasks_key(study)
        self._images = broker.images_key(study)
        claims = files("panoptes.dispatch.celery").joinpath("claim.lua").read_text(encoding="utf-8")
        self._publish = self._redis.register_script(claims + _PUBLISH)
        self._revoke = self._redis.register_script(claims + _REVOKE)
        self._queued = self._redis.register_script(_QUEUED)
        self._round = ""

    def heartbeats(self) -> list[Heartbeat]:
        """Return the latest heartbeat of each living worker."""
        return broker.read_heartbeats(self._redis)

    def announce(self, run: RunInfo, admitted: Iterable[str], done: Collection[str]) -> RoundReply:
        """Keep a run and its tasks from expiring in Redis, and delete the tasks that are `done`.

        Returns the writer's state and the other runs. Until the next such call, only the `admitted`
        workers may claim a task.
        """
        lease_ms, round_ = int(broker.LEASE_S * 1000), f"{run.run_id}:{run.round}"
        pipe = self._redis.pipeline(transaction=False)
        pipe.hget(self._key, "round")
        if not self._round:
            pipe.delete(self._key)  # an earlier run's
        if done:
            pipe.hdel(self._key, *done)
        fields = {"round": round_, f"admitted:{run.run_id}": f" {' '.join(admitted)} "}
        pipe.hset(self._key, items=[part for field in fields.items() for part in field])
        pipe.pexpire(self._key, lease_ms)
        pipe.pexpire(self._images, lease_ms)
        pipe.set(broker.run_key(self._study), msgspec.json.encode(run), px=lease_ms)
        pipe.sadd(broker.RUNS, self._study)
        pipe.get(broker.writer_key(self._study))
        pipe.llen(broker.write_queue(self._study))
        last_round, *_, writer, unwritten = pipe.execute()
        has_forgotten = last_round != self._round.encode()
        self._round = round_
        others = [other for other in broker.read_runs(self._redis) if other.study != self._study]
        trouble = None if writer is None else writer.decode()
        return RoundReply(trouble, not unwritten, others, has_forgotten)

    def publish(self, provider: str, messages: Sequence[tuple[str, bytes]]) -> bool:
        """Queue tasks, given as ids and messages, and return whether Redis took them."""
        keys = [self._key, broker.call_queue(provider)]
        args = [self._round, *(part for message in messages for part in message)]
        return bool(self._uploader.send(partial(self._publish, keys, args)))

    def share_images(self, digests: Collection[str], read: Callable[[str], bytes]) -> None:
        """Upload to Redis each of these images that it does not have yet."""
        pipe = self._redis.pipeline(transaction=False)
        for digest in digests:
            pipe.hexists(self._images, digest)
        for digest, is_there in zip(digests, pipe.execute(), strict=True):
            if not is_there:
                self._uploader.send(partial(self._put_image, digest, read(digest)))

    def drop_images(self, digests: Collection[str]) -> None:
        """Delete the images with these hashes from Redis."""
        self._redis.hdel(self._images, *digests)

    def queued(self, providers: Iterable[str]) -> set[str]:
        """Return the ids of the tasks in these providers' queues."""
        ids = self._queued([broker.call_queue(name) for name in providers])
        return {each.decode(errors="replace") for each in ids}

    def revoke(self, tasks: Mapping[str, bool]) -> dict[str, str]:
        """Revoke the tasks with these ids. An unclaimed one is revoked only if its value is true.

        Returns, by the id of each revoked task, the worker that claimed it, `QUEUED` if none did,
        or "" if Redis cannot say.
        """
        claims = self._revoke([self._key], [msgspec.json.encode(tasks)])
        return msgspec.json.decode(claims, type=dict[str, str])

    def send_to_writer(self, message: bytes) -> None:
        """Put a message in the queue of the study's writer."""
        self._redis.lpush(broker.write_queue(self._study), message)

    def close(self) -> None:
        """Delete the run's keys, so that no worker can claim its tasks, and disconnect."""
        with suppress(RedisError):
            self._redis.delete(self._key, self._images, broker.run_key(self._study))
        self._redis.close()
        self._uploader.close()

    def _put_image(self, digest: str, content: bytes, redis: Redis) -> None:
        """Store one image in Redis under its hash, to expire with the run's lease."""
        pipe = redis.pipeline(transaction=False)
        pipe.hset(self._images, digest, content)
        pipe.pexpire(self._images, int(broker.LEASE_S * 1000))
        pipe.execute()

    def _keep_alive(self) -> None:
        """Keep the run's keys from expiring during an upload that outlasts a lease."""
        pipe = self._redis.pipeline(transaction=False)
        for key in (self._key, self._images, broker.run_key(self._study)):
            pipe.pexpire(key, int(broker.LEASE_S * 1000))
        pipe.execute()


class SharedImages:
    """The images that a run's published tasks need."""

    def __init__(self, store: TaskStore, read: Callable[[str], bytes]) -> None:
        self._store, self._read = store, read
        self._by_task: dict[str, set[str]] = {}
        self._uses: Counter[str] = Counter()
        self._sizes: dict[str, int] = {}
        self.bytes = 0  # of the images that its tasks need
        self._to_share: set[str] = set()
        self._to_drop: set[str] = set()

    def admit(self, task: Task, max_bytes: float) -> bool:
        """Mark a task's images for upload if they fit in `max_bytes`, and return whether so.

        They always fit while no other image is held.
        """
        if not (digests := {image.sha256 for image in images_in(task.call)}):
            return True
        new = {digest: len(self._read(digest)) for digest in digests if digest not in self._sizes}
        if new and self.bytes and self.bytes + sum(new.values()) > max_bytes:
            return False
        self._by_task[task.id] = digests
        self._uses.update(digests)
        self._sizes |= new
        self.bytes += sum(new.values())
        self._to_share |= digests  # all of them: Redis may have been restarted
        self._to_drop -= digests
        return True

    def release(self, task_ids: Iterable[str]) -> None:
        """Mark for deletion the images that only these finished tasks needed."""
        for digest in (each for task_id in task_ids for each in self._by_task.pop(task_id, ())):
            self._uses[digest] -= 1
            if not self._uses[digest]:
                del self._uses[digest]
                self.bytes -= self._sizes.pop(digest)
                self._to_share.discard(digest)
                self._to_drop.add(digest)

    def share(self) -> None:
        """Upload the newly needed images to Redis, and delete the unneeded ones."""
        if self._to_drop:
            self._store.drop_images(self._to_drop)
            self._to_drop.clear()
        if self._to_share:
            self._store.share_images(self._to_share, self._read)
            self._to_share.clear()


class WorkerImages:
    """Fetches images for a worker. A task whose image is gone is returned, and sent afresh."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._remembered = lru_cache(_REMEMBERED)(self._fetch)

    def read(self, task: Task, digest: str) -> Image:
        """Return the image with this hash for a task, from memory or else from Redis."""
        return self._remembered(task.study, digest)

    def _fetch(self, study: str, digest: str) -> Image:
        """Return an image from Redis, or raise `WithdrawnError` if it cannot be had."""
        try:
            data = self._redis.hget(broker.images_key(study), digest)
        except RedisError:
            raise WithdrawnError from None
        if not isinstance(data, bytes):
            raise WithdrawnError
        return Image(media_type(data) or "", data, digest)


class MergedScript:
    """A Lua script whose concurrent calls share one round trip to Redis.

    Each call is still atomic by itself, and fails by itself.
    """

    def __init__(self, redis: Redis, lua: str) -> None:
        self._redis = redis
        self._lua = lua
        self._sha = redis.register_script(lua).sha
        self._lock = Lock()
        self._waiting: list[_Invocation] = []

    def __call__(self, keys: list[str], args: list[bytes]) -> Any:
        """Run the script with these keys and arguments, and return its reply."""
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
        """Send several calls of the script in one pipeline, and give each its reply or error."""
        pipe = self._redis.pipeline(transaction=False)
        for keys, args, _ in invocations:
            pipe.evalsha(self._sha, len(keys), *keys, *args)
        try:
            outcomes = pipe.execute(raise_on_error=False)
        except Exception as error:
            outcomes = [error] * len(invocations)
        for (_, _, reply), outcome in zip(invocations, outcomes, strict=True):
            reply.set_result(outcome)


def pool_script() -> str:
    """Return the Lua source that claims a task and keeps a pool's rate limits in Redis."""
    parts = (files("panoptes.dispatch.celery") / name for name in ("claim.lua", "pool.lua"))
    return "".join(part.read_text(encoding="utf-8") for part in parts)


class RedisStore:
    """A worker's `LimiterStore`, which shares rate limits and task claims through Redis."""

    def __init__(self, redis: Redis, claimant: str) -> None:
        self._redis = redis
        self._claimant = claimant
        self._pool = MergedScript(redis, pool_script())
        self._renew = redis.register_script(_RENEW_SLOTS)
        self._slots: dict[str, str] = {}
        self._told: dict[str, tuple[Amounts, float]] = {}

    def admit(self, task: Task, charge: Amounts) -> Wait | None:
        """Claim a task and charge an attempt to its pool, or return how long it must wait."""
        model = task.call.model
        concurrency, claimant = model.limits.concurrency or 0, (task.run_id, self._claimant)
        try:
            verdict = self._run_script("take", task, charge, concurrency, claimant, LEASE_S)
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

    def report(self, task: Task, report: AttemptReport) -> None:
        """Tell Redis how an attempt ended, unless that would not change the shared limits."""
        if self._slots.pop(task.id, None) or self._is_worth_reporting(task, report):
            self._told[pool_of(task.call.model)] = (report.learnt, time.monotonic())
            with suppress(RedisError):  # a slot expires by itself, and the buckets recover
                self._run_script("settle", task, report.correction, report.learnt, report.pause_s)

    def check(self, task: Task) -> None:
        """Raise `WithdrawnError` if Redis no longer lists the task as valid."""
        with suppress(RedisError):
            if not self._redis.hexists(tasks_key(task.study), task.id):
                raise WithdrawnError

    def renew_slots(self) -> None:
        """Extend by a lease the concurrency slots that this worker's calls hold."""
        if slots := self._slots.copy():
            self._renew(list(slots.values()), [LEASE_S, *slots])

    def _is_worth_reporting(self, task: Task, report: AttemptReport) -> bool:
        """Return whether a report would change its pool. Each costs a round trip, and few do."""
        model = task.call.model
        limits = zip(report.correction, per_minute(model.limits), report.learnt, strict=True)
        if report.pause_s or any(
            change and (stated or learnt) for change, stated, learnt in limits
        ):
            return True
        told, at = self._told.get(pool_of(model), (None, 0.0))
        stale = told != report.learnt or time.monotonic() - at > _REPEAT_LIMITS_S
        return any(report.learnt) and stale

    def _run_script(self, verb: str, task: Task, *args: object) -> Any:
        """Run the pool's script for a task, to "take" or to "settle", and return its reply."""
        model = task.call.model
        keys = [*pool_keys(pool_of(model)), tasks_key(task.study)]
        argument = [verb, task.id, per_minute(model.limits), *args]
        return self._pool(keys, [msgspec.json.encode(argument)])
