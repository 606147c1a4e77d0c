"""The Redis that a fleet meets in, and the names of what is kept there. All of it is disposable."""

import os
from urllib.parse import urlsplit

from redis import BlockingConnectionPool, Redis, RedisError
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError
from redis.retry import Retry
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

from panoptes.core.errors import InputError

# Raised whenever a message changes its form. It is in every queue's name, so that a worker of
# another version is never handed a message.
WIRE = 1

BEAT_S = 0.5
# A worker's beat lasts half a lease, and the feeder waits the other half.
LEASE_S = float(os.environ.get("PANOPTES_LEASE_S", 10))

WORKERS = "panoptes:workers"


def call_queue(provider: str) -> str:
    return f"panoptes.{WIRE}.calls.{provider}"


def write_queue(study: str) -> str:
    return f"panoptes.{WIRE}.writes.{study}"


def tickets_key(study: str) -> str:
    return f"panoptes:tickets:{study}"


def writer_key(study: str) -> str:
    return f"panoptes:{WIRE}:writer:{study}"


def worker_key(name: str) -> str:
    return f"panoptes:worker:{name}"


def confirmations_key(name: str) -> str:
    return f"panoptes:confirmations:{name}"


def pool_keys(pool: str) -> tuple[str, str]:
    """A pool's buckets, and its slots."""
    return f"panoptes:{WIRE}:pool:{pool}", f"panoptes:slots:{pool}"


def connect(url: str) -> Redis:
    """A client that never repeats a command by itself: only its caller knows if that is safe."""
    shown(url)
    pool = BlockingConnectionPool.from_url(
        url,
        max_connections=16,
        protocol=2,
        socket_timeout=3,
        socket_connect_timeout=2,
        socket_keepalive=True,
        retry=Retry(NoBackoff(), 0),
    )
    return Redis.from_pool(pool)


def check_broker(url: str, patience_s: float = 0) -> None:
    """Raise `InputError` unless Redis answers. One that is still starting gets `patience_s`."""
    starting = retry_if_exception(lambda error: "refused" in str(error) or "loading" in str(error))
    stop = stop_after_delay(patience_s)
    try:
        with connect(url) as redis:
            Retrying(retry=starting, stop=stop, wait=wait_fixed(0.2), reraise=True)(redis.ping)
    except AuthenticationError:
        fix = "Give it as redis://:PASSWORD@HOST:PORT, with signs such as @ or / percent-encoded."
        raise InputError("the broker wants another password", where=shown(url), fix=fix) from None
    except (RedisError, OSError, TypeError, ValueError) as error:
        fix = "Start Redis there, or correct the address. `run --workers N` starts its own."
        raise InputError(f"cannot use the broker ({error})", where=shown(url), fix=fix) from None


def shown(url: str) -> str:
    """The address with its password hidden. Raises `InputError` if it is not Redis's."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0:
            login = f"{parts.username or ''}:PASSWORD@" if parts.password else ""
            return f"{parts.scheme}://{login}{parts.netloc.rpartition('@')[2]}{parts.path}"
    except ValueError:
        pass
    raise InputError(
        "the broker's address is not a Redis URL",
        fix="Write it as redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS, with signs such "
        "as @ or / in the password percent-encoded.",
    )
