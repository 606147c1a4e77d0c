"""How a worker takes tasks from Redis. Here we depart from kombu, and lean on its internals."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from queue import Empty
from typing import Any

import msgspec
from celery.worker import state
from kombu.transport import redis as kombu_redis

log = logging.getLogger("panoptes")

LINGER_S = 0.025  # for slots to come free: a round trip for each task is a third of its CPU
_MAX_AT_ONCE = 100
_POP = """
local taken, most = {}, tonumber(ARGV[1])
repeat
  local before = #taken
  for _, queue in ipairs(KEYS) do
    local message = #taken < most and redis.call("RPOP", queue)
    if message then taken[#taken + 1] = { queue, message } end
  end
until #taken == before
return taken
"""


@contextmanager
def _dropping_strangers() -> Iterator[None]:
    """A message that is not JSON, or not an envelope, would end the worker."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        log.warning("dropped a message that is not a task of ours (%s)", type(error).__name__)


class _Channel(kombu_redis.Channel):  # type: ignore[misc]
    _taken_at = 0.0

    def _brpop_read(self, **options: Any) -> Any:
        with _dropping_strangers():
            return super()._brpop_read(**options)
        raise Empty

    def take_several(self, slots: int) -> bool:
        """Take a task for each free slot and no more, so that none waits here for a long call."""
        if self._in_poll or not self.active_queues:
            return False
        time.sleep(max(0, self._taken_at + LINGER_S - time.monotonic()))
        self._taken_at = time.monotonic()
        room = min(slots - len(state.reserved_requests), _MAX_AT_ONCE)
        if room <= 0 or state.should_stop is not None:
            return False
        taken = self._pop(self.active_queues, [room])
        for queue, message in taken:
            with _dropping_strangers():
                self.connection._deliver(msgspec.json.decode(message), queue.decode())
        return bool(taken)

    @cached_property
    def _pop(self) -> Any:
        return self._create_client().register_script(_POP)


class Transport(kombu_redis.Transport):  # type: ignore[misc]
    """With the option `slots` it takes tasks in bulk, and waits kombu's way when it cannot."""

    Channel = _Channel

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:
        slots = self.client.transport_options.get("slots")
        if not (slots and any(channel.take_several(slots) for channel in self.channels)):
            super().drain_events(connection, timeout)
