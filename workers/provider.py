"""A provider worker: it calls models on greenlets, and sends the answers to their writers."""

import gc
import logging
import os
import socket
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from secrets import token_hex
from threading import Event, Thread
from typing import Any

import msgspec
from celery.worker import state
from gevent import get_hub, spawn
from redis import RedisError

from panoptes import __version__
from panoptes.core.errors import EXIT_INCOMPLETE
from panoptes.dispatch.backends.celery import broker
from panoptes.dispatch.backends.celery.broker import CALL_TASK, Heartbeat, write_message
from panoptes.dispatch.executor import Executor
from panoptes.dispatch.limits.redis import RedisStore
from panoptes.dispatch.outbox import SPOOL_AFTER_S, Outbox
from panoptes.dispatch.tasks import Activity, ResultBatch, Task
from panoptes.dispatch.tuning import allow_many_connections
from panoptes.providers.client import Providers
from workers.app import (
    add_task,
    consume,
    flush_events,
    leave,
    make_app,
    mark_healthy,
    stop_consuming,
    stop_requests,
    watch_lifeline,
)

log = logging.getLogger("panoptes")

_RETURNS_REPEATED = 10  # heartbeats, in case the scheduler misses some


class ProviderWorker:
    def __init__(
        self, url: str, providers: list[str], concurrency: int, env: Mapping[str, str]
    ) -> None:
        self._clients = Providers(env)
        self._url = url
        self._providers = providers
        self._concurrency = concurrency
        self._name = f"{'+'.join(providers)}-{os.getpid()}-{token_hex(2)}@{socket.gethostname()}"
        self._redis = broker.connect(url)
        self._store = RedisStore(self._redis, self._name)
        self._outbox = Outbox(self._post)
        self._executor = Executor(self._clients, self._store, self._outbox, f"worker {self._name}")
        self._returns: deque[list[str]] = deque(maxlen=_RETURNS_REPEATED)

    def serve(self, *, events: bool, lifeline: bool) -> None:
        stop, hurry = stop_requests()
        if lifeline:
            watch_lifeline(stop)
        for provider in self._providers:
            self._clients.warm_up(provider)
        allow_many_connections()
        # Celery's control channel dies with its connection, loudly, and is then started anew.
        get_hub().NOT_ERROR += (RedisError,)
        app = make_app(self._url)
        app.conf.broker_transport_options["slots"] = self._concurrency
        add_task(app, CALL_TASK, Task, self._executor.work)
        queues = list(map(broker.call_queue, self._providers))
        celery = consume(
            app,
            self._name,
            queues,
            pool="gevent",
            concurrency=self._concurrency,
            task_events=events,
        )
        gc.freeze()  # what is loaded by now lives for ever, and need not be scanned
        for duty in (
            self._send_heartbeats,
            self._take_confirmations,
            partial(_tell_flower, celery),
        ):
            Thread(target=duty, daemon=True).start()
        log.info("serving %s from %s", ", ".join(self._providers), broker.shown(self._url))
        while celery.thread.is_alive() and not stop.wait(0.5):
            pass
        self._land(hurry)
        spawn(flush_events, celery).join(1)  # no longer, since Redis may be gone
        leave(EXIT_INCOMPLETE if hurry.is_set() else 0 if stop.is_set() else 1)

    def _land(self, hurry: Event) -> None:
        """Begin no call, and see the answers to those under way into a log or the spool."""
        self._executor.closing = True
        stop_consuming()
        if self._executor.busy:
            log.info("stopping once the calls in flight have landed")
        while self._executor.busy and not hurry.wait(0.05):
            pass
        self._outbox.close(0 if hurry.is_set() else SPOOL_AFTER_S)
        with suppress(RedisError):
            self._beat()

    def _post(self, batch: ResultBatch) -> bool:
        with suppress(RedisError):
            if self._has_writer(batch.study):  # or resends would pile up in Redis
                message = write_message(batch, self._name)
                return bool(self._redis.lpush(broker.write_queue(batch.study), message))
        return False

    def _has_writer(self, study: str) -> bool:
        return bool(self._redis.exists(broker.writer_key(study)))

    def _take_confirmations(self) -> None:
        while True:
            try:
                if popped := self._redis.blpop([broker.confirmations_key(self._name)], 1):
                    self._outbox.confirm(os.fsdecode(popped[1]))
            except RedisError:
                time.sleep(broker.HEARTBEAT_S)

    def _send_heartbeats(self) -> None:
        while True:
            with suppress(RedisError, OSError):
                self._beat()
                self._store.renew_slots()
                mark_healthy()
                if not self._executor.closing:
                    self._outbox.adopt_spool(self._has_writer)
            time.sleep(broker.HEARTBEAT_S)

    def _beat(self) -> None:
        self._returns.append(self._executor.take_returned())
        activity: defaultdict[str, dict[str, Activity]] = defaultdict(dict)
        for (run_id, name), now in self._executor.activity().items():
            activity[run_id][name] = now
        # A full pool keeps one more task waiting, which the caller has not seen yet.
        held = {*self._executor.held, *(request.id for request in state.reserved_requests)}
        heartbeat = Heartbeat(
            wire=broker.PROTOCOL,
            version=__version__,
            name=self._name,
            providers=frozenset(self._providers),
            slots=0 if self._executor.closing else self._concurrency,
            held=list(held),
            returned=[task for returned in self._returns for task in returned],
            activity=activity,
        )
        pipe = self._redis.pipeline(transaction=False)
        lasts_ms = int(broker.LEASE_S * 500)
        pipe.set(broker.worker_key(self._name), msgspec.json.encode(heartbeat), px=lasts_ms)
        pipe.sadd(broker.WORKERS, self._name)
        pipe.execute()


def _tell_flower(celery: Any) -> None:
    while True:
        time.sleep(broker.HEARTBEAT_S)
        flush_events(celery)
