"""Starts a fleet's workers, writer and Flower, lists its workers, and serves the simulator.

A role takes over the calling process. A worker has to patch the interpreter for gevent before it
imports anything, so a role always starts a fresh interpreter.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NoReturn

from msgspec import Struct
from redis import RedisError

from panoptes.core.errors import PanoptesError
from panoptes.dispatch.celery.broker import (
    Heartbeat,
    check_broker,
    connect,
    read_heartbeats,
    redacted_url,
)
from panoptes.dispatch.celery.launch import (
    STOP_FIRST,
    Processes,
    check_port,
    flower_login,
    role_command,
)
from panoptes.dispatch.tasks import DEFAULT_SLOTS, Activity
from panoptes.dispatch.tuning import room_for_connections
from panoptes.providers.client import Providers
from panoptes.simulator.control import Simulator
from panoptes.study.env import announce_keys, environment
from panoptes.study.folder import open_study

WorkerState = Literal["idle", "busy", "stopping", "out of service"]


class WorkerTrouble(Struct, frozen=True):
    """The reason why a worker takes no calls for one of its providers."""

    provider: str
    cause: str
    message: str
    fix: str | None


class WorkerStatus(Struct, frozen=True, kw_only=True):
    """A worker's load and state, as of its last heartbeat."""

    name: str
    version: str
    providers: tuple[str, ...]
    state: WorkerState
    slots: int  # calls that it may make at once; none while it is stopping
    calling: int
    waiting: int  # for a rate limit
    troubles: tuple[WorkerTrouble, ...]
    warning: str | None  # that it holds answers which it can put on no disk


def serve_worker(
    broker: str, providers: Sequence[str], concurrency: int = DEFAULT_SLOTS
) -> NoReturn:
    """Replace this process with a worker of a fleet, which serves until Ctrl-C or SIGTERM.

    Args:
        broker: The URL of the fleet's Redis.
        providers: The providers to call, whose keys are in the environment or in `./.env`.
        concurrency: The most calls to make at once.

    Examples:
        >>> import multiprocessing, os, time, panoptes
        >>> broker = os.environ["PANOPTES_BROKER"]
        >>> with panoptes.simulate() as simulator:
        ...     os.environ["SIM_BASE_URL"] = f"{simulator.url}/v1"
        ...     arguments = broker, ["sim"]
        ...     server = multiprocessing.Process(target=panoptes.serve_worker, args=arguments)
        ...     server.start()
        ...     while server.is_alive() and not panoptes.list_workers(broker):
        ...         time.sleep(0.1)
        >>> panoptes.list_workers(broker)[0].providers
        ('sim',)
        >>> server.terminate()
        >>> server.join()
    """
    env = environment(Path())
    for provider in providers:
        Providers(env).check(provider)
    announce_keys(env, providers)
    flags = [f"--provider={provider}" for provider in dict.fromkeys(providers)]
    _exec_role(broker, env, "provider", *flags, f"--concurrency={concurrency}")


def serve_writer(study: str | Path, broker: str) -> NoReturn:
    """Replace this process with the one writer of a study's logs, until Ctrl-C or SIGTERM.

    Args:
        study: The study's folder.
        broker: The URL of the fleet's Redis.

    Examples:
        >>> import multiprocessing, os, time, panoptes
        >>> broker = os.environ["PANOPTES_BROKER"]
        >>> files = panoptes.init("study")
        >>> server = multiprocessing.Process(target=panoptes.serve_writer, args=("study", broker))
        >>> server.start()
        >>> while server.is_alive() and not os.path.exists("study/logs"):
        ...     time.sleep(0.1)
        >>> server.is_alive()
        True
        >>> server.terminate()
        >>> server.join()
    """
    root = open_study(study).root
    _exec_role(broker, environment(root), "writer", root.absolute())


def serve_flower(broker: str, host: str = "127.0.0.1", port: int = 5555) -> NoReturn:
    """Replace this process with Flower, which shows a fleet in a browser.

    Args:
        broker: The URL of the fleet's Redis.
        host: The address to listen on. Beyond loopback, `PANOPTES_FLOWER_LOGIN` must hold
            `USER:PASSWORD`.
        port: The port to listen on.

    Examples:
        >>> import multiprocessing, os, socket, time, panoptes
        >>> broker = os.environ["PANOPTES_BROKER"]
        >>> with socket.create_server(("127.0.0.1", 0)) as free:
        ...     address = free.getsockname()
        >>> server = multiprocessing.Process(target=panoptes.serve_flower, args=(broker, *address))
        >>> server.start()
        >>> def is_up():
        ...     with socket.socket() as client:
        ...         return client.connect_ex(address) == 0
        >>> while server.is_alive() and not is_up():
        ...     time.sleep(0.1)
        >>> is_up()
        True
        >>> server.terminate()
        >>> server.join()
    """
    env = environment(Path())
    flower_login(host, env)
    _exec_role(broker, env, "flower", f"--host={host}", f"--port={check_port(port, host)}")


def list_workers(broker: str) -> list[WorkerStatus]:
    """List a fleet's living workers.

    Args:
        broker: The URL of the fleet's Redis.

    Returns:
        Each worker's load and any trouble, in order of name.

    Examples:
        >>> import os, panoptes
        >>> panoptes.list_workers(os.environ["PANOPTES_BROKER"])
        []
    """
    check_broker(broker)
    try:
        with connect(broker) as redis:
            heartbeats = sorted(read_heartbeats(redis), key=lambda each: each.name)
    except RedisError as error:
        raise PanoptesError(
            f"cannot use the broker ({error})", where=redacted_url(broker)
        ) from None
    return [_worker_status(heartbeat) for heartbeat in heartbeats if not heartbeat.has_left]


def _worker_status(heartbeat: Heartbeat) -> WorkerStatus:
    """Return the public summary of a worker's heartbeat."""
    load = sum((each for run in heartbeat.activity.values() for each in run.values()), Activity())
    return WorkerStatus(
        name=heartbeat.name,
        version=heartbeat.version,
        providers=tuple(sorted(heartbeat.providers)),
        state=_worker_state(heartbeat),
        slots=heartbeat.slots,
        calling=load.calling,
        waiting=load.waiting,
        warning=heartbeat.warning,
        troubles=tuple(
            WorkerTrouble(provider, problem.cause, problem.message, problem.fix)
            for provider, problem in sorted(heartbeat.troubles.items())
        ),
    )


def _worker_state(heartbeat: Heartbeat) -> WorkerState:
    """Return a worker's state: "stopping", "out of service", "busy" or "idle"."""
    if not heartbeat.slots:
        return "stopping"
    if heartbeat.providers.issubset(heartbeat.troubles):
        return "out of service"
    return "busy" if heartbeat.held else "idle"


def _exec_role(broker: str, env: dict[str, str], *role: object) -> NoReturn:
    """Replace this process with a fresh interpreter that runs a worker, the writer or Flower."""
    check_broker(broker, patience_s=5)  # a process manager starts Redis at the same moment
    command, env = role_command(*role), env | {"PANOPTES_BROKER": broker}
    if role[0] == "provider" and "HONCHO_PROCESS_NAME" in env:
        # honcho kills after 5 s. So it gets this process, and the worker then finishes its calls.
        started = Processes(None)
        started.start("the worker", STOP_FIRST, [*command, "--lifeline"], env)
        sys.exit(started.wait())
    # In the environment, the password is no longer in a command line that any user can read.
    os.execve(command[0], command, env)


@contextmanager
def simulate(*, host: str = "127.0.0.1", port: int = 0, **settings: Any) -> Iterator[Simulator]:
    """Serve the simulator, a stand-in provider that costs nothing, while a `with` block runs.

    Args:
        host: The address to listen on.
        port: The port. By default, any free one.
        **settings: Its latency, limits, price and faults. `models={"name": {...}}` gives them for
            one model.

    Yields:
        A handle that has the simulator's `url`, changes its settings and reads its ledger.

    Examples:
        >>> import panoptes
        >>> with panoptes.simulate(latency=0.1) as simulator:
        ...     simulator.stats()["requests"]
        0
    """
    from panoptes.simulator.server import running

    room_for_connections()  # raises the limit on open files
    with running(host=host, port=port, **settings) as url:
        yield Simulator(url)
