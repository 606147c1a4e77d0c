"""Celery's settings. It only carries messages: leases and the log make the fleet correct."""

import os
import ssl
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from panoptes.core.errors import InputError
from panoptes.dispatch.fleet.messages import CONTENT_TYPE

FLOWER_LOGIN = "PANOPTES_FLOWER_LOGIN"


def celery_settings(url: str) -> dict[str, Any]:
    parts = urlsplit(url)
    # kombu checks no certificate unless it is told to.
    tls = {"ssl_cert_reqs": ssl.CERT_REQUIRED} | {
        name: value for name, value in parse_qsl(parts.query) if name.startswith("ssl_")
    }
    return {
        "broker_url": parts._replace(scheme="redis", query="").geturl(),
        "broker_use_ssl": tls if parts.scheme == "rediss" else None,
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


def flower_login(host: str) -> str | None:
    """`USER:PASSWORD` for Flower, which can stop workers. Beyond loopback, one is demanded."""
    login = os.environ.get(FLOWER_LOGIN, "")
    if all(login.partition(":")):
        return login
    if login or host not in ("127.0.0.1", "localhost", "::1"):
        raise InputError(
            f"Flower on {host} needs a login, since whoever opens it can stop the workers",
            fix=f"Set {FLOWER_LOGIN}=USER:PASSWORD, or serve on 127.0.0.1 with none.",
        )
    return None
