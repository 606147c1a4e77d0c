"""A provider worker: it calls models on greenlets, and sends the answers to their writers."""

import gc
import logging
import os
import socket
import time
from collections import defaultdict, deque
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
from panoptes.dispatch.caller import Caller
from panoptes.dispatch.courier import SPOOL_AFTER_S, Courier
from panoptes.dispatch.fleet import broker
from panoptes.dispatch.fleet.gate import RedisGate
from panoptes.dispatch.fleet.messages import CALL_TASK, Beat, write_message
from panoptes.dispatch.tickets import Activity, Confirmation, Parcel, Ticket
from panoptes.dispatch.tuning import allow_many_connections
from panoptes.providers.client import warm_up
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

_RETURNS_REPEATED = 10  # beats, in case the feeder misses some


class ProviderWorker:
    def __init__(self, url: str, providers: list[str], concurrency: int) -> None:
        self._url = url
        self._providers = providers
        self._concurrency = concurrency
        self._name = f"{'+'.join(providers)}-{os.getpid()}-{token_hex(2)}@{socket.gethostname()}"
        self._redis = broker.connect(url)
        self._gate = RedisGate(self._redis, self._name)
        self._courier = Courier(self._post)
        self._caller = Caller(self._gate, self._courier, f"worker {self._name}")
        self._returns: deque[list[str]] = deque(maxlen=_RETURNS_REPEATED)

    def serve(self, *, events: bool, lifeline: bool) -> None:
        stop, hurry = stop_requests()
        if lifeline:
            watch_lifeline(stop)
        for provider in self._providers:
            warm_up(provider)
        allow_many_connections()
        # Celery's control channel dies with its connection, loudly, and is then started anew.
        get_hub().NOT_ERROR += (RedisError,)
        app = make_app(self._url)
        app.conf.broker_transport_options["slots"] = self._concurrency
        add_task(app, CALL_TASK, Ticket, self._caller.work)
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
        for duty in (self._keep_beating, self._take_confirmations, partial(_tell_flower, celery)):
            Thread(target=duty, daemon=True).start()
        log.info("serving %s from %s", ", ".join(self._providers), broker.shown(self._url))
        while celery.thread.is_alive() and not stop.wait(0.5):
            pass
        self._land(hurry)
        spawn(flush_events, celery).join(1)  # no longer, since Redis may be gone
        leave(EXIT_INCOMPLETE if hurry.is_set() else 0 if stop.is_set() else 1)

    def _land(self, hurry: Event) -> None:
        """Begin no call, and see the answers to those under way into a log or the spool."""
        self._caller.closing = True
        stop_consuming()
        if self._caller.busy:
            log.info("stopping once the calls in flight have landed")
        while self._caller.busy and not hurry.wait(0.05):
            pass
        self._courier.close(0 if hurry.is_set() else SPOOL_AFTER_S)
        with suppress(RedisError):
            self._beat()

    def _post(self, parcel: Parcel) -> bool:
        with suppress(RedisError):
            if self._has_writer(parcel.study):  # or resends would pile up in Redis
                message = write_message(parcel, self._name)
                return bool(self._redis.lpush(broker.write_queue(parcel.study), message))
        return False

    def _has_writer(self, study: str) -> bool:
        return bool(self._redis.exists(broker.writer_key(study)))

    def _take_confirmations(self) -> None:
        while True:
            try:
                if popped := self._redis.blpop([broker.confirmations_key(self._name)], 1):
                    self._courier.confirm(msgspec.json.decode(popped[1], type=Confirmation))
            except (RedisError, msgspec.DecodeError):
                time.sleep(broker.BEAT_S)

    def _keep_beating(self) -> None:
        while True:
            with suppress(RedisError, OSError):
                self._beat()
                self._gate.renew_slots()
                mark_healthy()
                if not self._caller.closing:
                    self._courier.adopt_spool(self._has_writer)
            time.sleep(broker.BEAT_S)

    def _beat(self) -> None:
        self._returns.append(self._caller.take_returned())
        activity: defaultdict[str, dict[str, Activity]] = defaultdict(dict)
        for (run_id, lane), now in self._caller.activity().items():
            activity[run_id][lane] = now
        # A full pool keeps one more task waiting, which the caller has not seen yet.
        held = {*self._caller.held, *(request.id for request in state.reserved_requests)}
        beat = Beat(
            wire=broker.WIRE,
            version=__version__,
            name=self._name,
            providers=frozenset(self._providers),
            slots=0 if self._caller.closing else self._concurrency,
            held=list(held),
            returned=[ticket for returned in self._returns for ticket in returned],
            activity=activity,
        )
        pipe = self._redis.pipeline(transaction=False)
        lasts_ms = int(broker.LEASE_S * 500)
        pipe.set(broker.worker_key(self._name), msgspec.json.encode(beat), px=lasts_ms)
        pipe.sadd(broker.WORKERS, self._name)
        pipe.execute()


def _tell_flower(celery: Any) -> None:
    while True:
        time.sleep(broker.BEAT_S)
        flush_events(celery)
