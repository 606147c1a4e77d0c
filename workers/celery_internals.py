"""Every use of Celery's and kombu's internals, each with its reason.

They are pinned to one minor version, and a worker refuses to start if a name here has gone.
"""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from queue import Empty
from typing import Any

import msgspec
from celery import Celery
from celery.events.dispatcher import EventDispatcher
from celery.worker import consumer, control, state
from celery.worker.request import Request
from kombu.transport import TRANSPORT_ALIASES
from kombu.transport import redis as kombu_redis

from panoptes.core.errors import PanoptesError

log = logging.getLogger("panoptes")

LINGER_S = 0.025  # for slots to come free: a round trip for each task is a third of its CPU
_MAX_AT_ONCE = 100
# These would raise, put the pool out of step with its heartbeats, or drop calls that are paid for.
_REFUSED_CONTROLS = ("pool_grow", "pool_shrink", "pool_restart", "autoscale", "time_limit")
_REFUSAL = "a Panoptes worker keeps its --concurrency and has no time limit. Start another instead"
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
def _dropping_garbage() -> Iterator[None]:
    """Log and swallow the error from a malformed message, which would end the worker."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        log.warning("dropped a message that is not a task of ours (%s)", type(error).__name__)


_USED = {
    kombu_redis.Channel: ("_brpop_read", "_in_poll", "_create_client", "active_queues"),
    kombu_redis.Transport: ("_deliver", "drain_events"),
    consumer.Consumer: ("ensure_connected", "call_soon", "add_task_queue", "cancel_task_queue"),
    EventDispatcher: ("flush", "send"),
    Request: ("send_event", "info"),
    control: ("control_command",),
    state: ("requests", "reserved_requests", "should_stop", "maybe_shutdown"),
}


def install(app: Celery) -> None:
    """Make `app` use our Celery and kombu subclasses, or raise if their internals changed."""
    gone = [name for owner, names in _USED.items() for name in names if not hasattr(owner, name)]
    if gone:
        fix = "Install the versions that Panoptes requires."
        raise PanoptesError(f"this Celery or kombu has no {', '.join(gone)}", fix=fix)
    TRANSPORT_ALIASES["redis"] = f"{__name__}:Transport"  # Flower knows it only by this name
    app.conf.worker_consumer = f"{__name__}:Consumer"
    app.events.dispatcher_cls = f"{__name__}:Dispatcher"
    app.Task.Request = f"{__name__}:DiscreetRequest"
    for name in _REFUSED_CONTROLS:
        control.control_command(name=name)(lambda *_, **__: {"error": _REFUSAL})


class DiscreetRequest(Request):  # type: ignore[misc]
    """A request that hides its arguments, a prompt, from whoever inspects the worker."""

    def info(self, safe: bool = False) -> Any:
        """Return the task's details for an inspection, always without its arguments."""
        return super().info(safe=True)


class Consumer(consumer.Consumer):  # type: ignore[misc]
    """A consumer that reconnects every second, where Celery's pause grows to 30 s."""

    def ensure_connected(self, connection: Any) -> Any:
        """Connect to the broker, trying every second until it answers or the worker stops."""
        return connection.ensure_connection(
            interval_start=1, interval_step=0, callback=state.maybe_shutdown
        )


class Dispatcher(EventDispatcher):  # type: ignore[misc]
    """Buffers task events until `flush_events`, as Celery on gevent would send them singly."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"buffer_group": ["task"], "buffer_limit": 3000})

    def send(self, type: str, **fields: Any) -> None:
        """Send an event, but for "task-succeeded": the writer says that, once it is logged."""
        if type != "task-succeeded":
            super().send(type, **fields)


def announce_revoked(task_id: str) -> None:
    """Tell Flower of a running task that ends with no result, in bulk with its other events."""
    if request := state.requests.get(task_id):
        request.send_event("task-revoked")


def flush_events(worker: Any) -> None:
    """Send a worker's buffered task events to Flower."""
    if dispatcher := getattr(worker.consumer, "event_dispatcher", None):
        dispatcher.flush(errors=False)


def stop_consuming() -> None:
    """Have Celery take no more tasks. Its own shutdown would wait for a broker that is gone."""
    state.should_stop = os.EX_OK


def on_remote_shutdown(stop: Callable[[], None]) -> None:
    """Have Flower's Shut Down call `stop`. Celery's own would drop the calls in flight."""
    control.control_command(name="shutdown")(lambda *_, **__: stop())


def set_queues(worker: Any, queues: Iterable[str]) -> None:
    """Have a worker read these queues and no others, without a control message through Redis."""
    worker.wanted_queues = set(queues)  # Celery runs deferred calls in any order
    worker.consumer.call_soon(_apply_queues, worker)


def _apply_queues(worker: Any) -> None:
    """Subscribe a worker to the queues that it now wants, and cancel the others."""
    current = {queue.name for queue in worker.consumer.task_consumer.queues}
    for queue in current - worker.wanted_queues:
        worker.consumer.cancel_task_queue(queue)
    for queue in worker.wanted_queues - current:
        worker.consumer.add_task_queue(queue)


def reserved_task_ids() -> list[str]:
    """Return the ids of the tasks that Celery has taken, even if they have not begun.

    A full pool keeps one more task waiting, which our executor has not seen yet.
    """
    return [request.id for request in state.reserved_requests]


class _Channel(kombu_redis.Channel):  # type: ignore[misc]
    """A Redis channel that survives malformed messages, and can take tasks in bulk."""

    _taken_at = 0.0

    def _brpop_read(self, **options: Any) -> Any:
        """Read one message as kombu does, but drop it if it is malformed."""
        with _dropping_garbage():
            return super()._brpop_read(**options)
        raise Empty

    def take_several(self, slots: int) -> bool:
        """Take a task for each free slot in one round trip, and return whether there were any.

        It takes no more, so that none waits here for a long call.
        """
        if self._in_poll or not self.active_queues:
            return False
        time.sleep(max(0, self._taken_at + LINGER_S - time.monotonic()))
        self._taken_at = time.monotonic()
        room = min(slots - len(state.reserved_requests), _MAX_AT_ONCE)
        if room <= 0 or state.should_stop is not None:
            return False
        taken = self._pop(self.active_queues, [room])
        for queue, message in taken:
            with _dropping_garbage():
                self.connection._deliver(msgspec.json.decode(message), queue.decode())
        return bool(taken)

    @cached_property
    def _pop(self) -> Any:
        """The Lua script that pops several messages from the queues at once."""
        return self._create_client().register_script(_POP)


class Transport(kombu_redis.Transport):  # type: ignore[misc]
    """kombu's Redis transport, changed to fetch many tasks at once if `slots` is set."""

    Channel = _Channel

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:
        """Take tasks in bulk if there are any, and otherwise wait for a message as kombu does."""
        slots = self.client.transport_options.get("slots")
        if not (slots and any(channel.take_several(slots) for channel in self.channels)):
            super().drain_events(connection, timeout)
