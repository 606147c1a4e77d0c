"""The Celery app, and what a worker and a writer have in common as processes."""

import logging
import os
import select
import signal
import ssl
from collections.abc import Callable
from pathlib import Path
from threading import Event, Thread
from typing import Any, NoReturn, TypeVar

import msgspec
from celery import Celery
from kombu.serialization import register

from panoptes.dispatch.celery.broker import CONTENT_TYPE, decode_body, parse_address
from workers.celery_internals import install, on_remote_shutdown

log = logging.getLogger("panoptes")
T = TypeVar("T")


class _Brief(logging.Filter):
    """Shortens Celery's logs, which have a traceback for a lost connection, and message bodies."""

    def filter(self, record: logging.LogRecord) -> bool:
        """Cut a log record to its first line, with no message body or traceback, and keep it."""
        record.msg = record.getMessage().strip().partition("\n")[0].partition("body:")[0][:200]
        record.args = record.exc_info = None
        return True


def celery_settings(url: str) -> dict[str, Any]:
    """Return Celery's configuration for the broker at `url`, with redelivery turned off."""
    address = parse_address(url)
    # kombu checks no certificate unless it is told to.
    tls = {"ssl_cert_reqs": ssl.CERT_REQUIRED, **address.tls_options}
    return {
        "broker_url": address.for_celery,
        "broker_use_ssl": tls if address.scheme == "rediss" else None,
        "broker_connection_max_retries": None,
        "broker_connection_retry_on_startup": True,
        "broker_channel_error_retry": True,
        "broker_transport_options": {
            # Redelivery by Celery would buy a call twice, and still lose others.
            "ack_emulation": False,
            "priority_steps": [0],
            "max_connections": 1000,
            "socket_timeout": 5,
            "socket_connect_timeout": 2,
            "socket_keepalive": True,
        },
        "accept_content": ["json", CONTENT_TYPE],
        "task_acks_late": False,
        "task_ignore_result": True,
        "result_backend_thread_safe": True,
        # No limit: a full pool stops the consumer by itself, and a full prefetch window would
        # put it to sleep for two seconds.
        "worker_prefetch_multiplier": 0,
        "worker_enable_prefetch_count_reduction": False,
        "worker_disable_rate_limits": True,
    }


def make_app(url: str) -> Celery:
    """Return the Celery app for a broker, with our serializer and workarounds installed."""
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]  # another project's settings would override ours
    register("msgspec", None, decode_body, CONTENT_TYPE, "binary")
    app = Celery("panoptes", set_as_current=True)
    app.conf.update(celery_settings(url))
    install(app)
    app.set_default()
    return app


def add_task(
    app: Celery, name: str, kind: type[T], body: Callable[[T], object], **options: Any
) -> None:
    """Register a Celery task that decodes its one argument as a `kind`, and calls `body`."""
    decode = msgspec.json.Decoder(kind).decode

    def task(raw: bytes = b"", *_: object, **__: object) -> None:
        try:
            argument = decode(raw)
        except (msgspec.DecodeError, TypeError, UnicodeDecodeError) as error:
            log.warning(
                "dropped a task that is not a %s of ours (%s)", kind.__name__.lower(), error
            )
        else:
            body(argument)

    app.task(name=name, **options)(task)


def consume(app: Celery, name: str, queues: list[str], **options: Any) -> Any:
    """Start a Celery worker on a background thread, and return it.

    On the main thread, its own signal handlers would drop calls.
    """
    for logger in ("celery.worker.consumer.consumer", "celery.worker.consumer.connection"):
        logging.getLogger(logger).addFilter(_Brief())
    worker = app.WorkController(
        hostname=name, queues=queues, without_mingle=True, without_gossip=True, **options
    )
    worker.thread = Thread(target=worker.start, name="celery", daemon=True)
    worker.thread.start()
    return worker


def stop_requests() -> tuple[Event, Event]:
    """Handle signals, and return an event for a request to stop and one for a second Ctrl-C.

    Only a person asks twice: process managers and shells repeat their signals.
    """
    stop, hurry = Event(), Event()
    for number in (signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, lambda *_: stop.set())
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, lambda *_: stop.set())
    signal.signal(signal.SIGINT, lambda *_: (hurry if stop.is_set() else stop).set())
    on_remote_shutdown(stop.set)
    return stop, hurry


def watch_lifeline(stop: Event) -> None:
    """Set `stop` when standard input closes, which means that the parent run has gone."""

    def watch() -> None:
        select.select([0], [], [])  # nothing is ever written, so this waits for the end
        stop.set()

    Thread(target=watch, name="lifeline", daemon=True).start()


def mark_healthy() -> None:
    """Touch the file that a container's health check looks at, if one is named."""
    if path := os.environ.get("PANOPTES_BEAT_FILE"):
        Path(path).touch()


def leave(code: int) -> NoReturn:
    """Exit without Celery's shutdown, which waits for a broker that may be gone."""
    logging.shutdown()
    os._exit(code)
