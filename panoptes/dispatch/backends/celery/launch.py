"""What a run starts on its own machine: a whole private fleet, or a writer for someone else's."""

import logging
import os
import shutil
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from secrets import token_hex

from msgspec import Struct
from redis import RedisError

from panoptes.core.errors import InputError, PanoptesError
from panoptes.dispatch.backends.celery.backend import Fleet
from panoptes.dispatch.backends.celery.broker import read_heartbeats
from panoptes.dispatch.backends.celery.connection import check_broker, connect, shown
from panoptes.dispatch.backends.celery.processes import (
    SERVERS,
    WORKERS,
    WRITER,
    Processes,
    processes,
    role_command,
    with_lifeline,
)
from panoptes.dispatch.backends.celery.task_store import TaskStore
from panoptes.study.files import append_lines
from panoptes.study.logs import ImageStore, LockedError, Logs, children_lock, owner, run_ids

log = logging.getLogger("panoptes")

_LOOPBACK = "127.0.0.1"
_START_S = 60
_LAST_LOOK_S = 2.5  # for a page that is open in Flower to learn how the run ended
FLOWER_LOGIN = "PANOPTES_FLOWER_LOGIN"


class Private(Struct, frozen=True):
    workers: int
    concurrency: int  # of each
    flower_port: int | None = None


def check_fleet(logs: Logs, url: str | None, flower_port: int | None) -> None:
    """Raise `InputError` if the fleet at `url`, or else a private one, cannot be had."""
    if os.name != "posix":
        raise InputError("a fleet needs Linux or macOS", fix="Use WSL, or the embedded engine.")
    if url:
        check_broker(url)
    elif writer := owner(logs, "writer"):
        raise LockedError(
            f"the writer of another fleet has this study ({writer})",
            where=logs.root,
            fix="Use that fleet, with --broker in place of --workers, or stop the writer.",
        )
    else:
        _redis_server()
    if flower_port:
        check_port(flower_port)


def _redis_server() -> str:
    if program := shutil.which("redis-server") or shutil.which("valkey-server"):
        return program
    raise InputError(
        "a private fleet needs redis-server or valkey-server on PATH",
        fix="Install one (apt install redis-server, brew install redis), or leave out --workers "
        "to run with no server.",
    )


def check_port(port: int, host: str = _LOOPBACK) -> int:
    """The port, or for 0 a free one."""
    try:
        with socket.create_server((host, port)) as probe:
            free: int = probe.getsockname()[1]
            return free
    except OSError as error:
        cause = f"cannot listen here ({error.strerror})"
        raise InputError(cause, where=f"{host}:{port}", fix="Choose another port.") from None


@contextmanager
def fleet(
    logs: Logs,
    study: str,
    run_id: str,
    providers: list[str],
    which: str | Private,
    env: Mapping[str, str],
) -> Iterator[tuple[Fleet, str]]:
    """Join the fleet at a URL, or start a private one. Yields its backend and its URL."""
    output = logs.root / "derived" / "fleet.log"
    output.parent.mkdir(exist_ok=True)
    with ExitStack() as stack:
        keep = stack.enter_context(children_lock(logs))
        started = stack.enter_context(processes(stack.enter_context(output.open("wb")), [keep]))
        private = isinstance(which, Private)
        url = which if isinstance(which, str) else start_redis(started)
        started.while_stopping = partial(_relay_warnings, url, set())
        started.start(
            "the writer",
            WRITER,
            role_command("writer", logs.root.resolve(), "--lifeline"),
            {**env, "PANOPTES_BROKER": url},
            wanted=lambda: not owner(logs, "writer"),
        )
        if isinstance(which, Private):
            _start_workers(started, {**env, "PANOPTES_BROKER": url}, which, providers)
        # This outlasts a crash, and any rerun that ends while the crashed run's calls go on.
        marker = logs.folder / ".tasks-out"
        after_crash = marker.exists() and not private
        if not private:
            append_lines(marker, ())
        images = ImageStore(logs)
        joined = Fleet(
            stack.enter_context(closing(TaskStore(url, study))),
            study,
            run_id,
            shown(url),
            read_image=lambda digest: images.read(digest).data,
            supervise=started.supervise,
            private=private,
            after_crash=after_crash,
            earlier_runs=run_ids(logs) - {run_id},
            owner=owner(logs, "run") or "",
        )
        yield joined, url
        for notice in joined.late_notices():
            log.warning("%s", notice)
        if not private and joined.earlier_tasks_are_over:
            with suppress(OSError):  # the next run is then merely more careful
                marker.unlink()
        if isinstance(which, Private) and which.flower_port:
            time.sleep(_LAST_LOOK_S)


def _relay_warnings(url: str, said: set[str]) -> None:
    """Say what the run's own workers warn of as they stop. Their log may be on the full disk."""
    with suppress(RedisError), connect(url) as redis:
        for warning in {each.warning for each in read_heartbeats(redis) if each.warning} - said:
            log.warning("%s", warning)
            said.add(warning)


def start_simulator() -> str:
    """Start a simulator that ends with this process, and return its address."""
    started, port = Processes(None), check_port(0)
    command = [sys.executable, "-P", "-m", "panoptes", "simulate", f"--port={port}"]
    started.start("the simulator", SERVERS, with_lifeline(command), os.environ)
    wait_for_port(started, "the simulator", port)
    return f"http://{_LOOPBACK}:{port}/v1"


def start_redis(started: Processes) -> str:
    port, password = check_port(0), token_hex(24)
    # On standard input, since any user can read a command line.
    config = f'bind {_LOOPBACK}\nport {port}\nrequirepass {password}\nsave ""\nloglevel warning'
    config += f"\ndbfilename {token_hex(8)}.rdb"  # never load a dump that happens to lie here
    started.start(
        "Redis",
        SERVERS,
        with_lifeline([_redis_server(), "-"]),
        os.environ | {"PANOPTES_INPUT": config},
    )
    wait_for_port(started, "Redis", port)
    return f"redis://:{password}@{_LOOPBACK}:{port}/0"


def _start_workers(
    started: Processes, env: Mapping[str, str], private: Private, providers: list[str]
) -> None:
    flags = [f"--provider={provider}" for provider in providers]
    flags += [f"--concurrency={private.concurrency}", "--lifeline"]
    if private.flower_port:
        flags.append("--events")
        flower = role_command("flower", f"--host={_LOOPBACK}", f"--port={private.flower_port}")
        started.start("Flower", SERVERS, with_lifeline(flower), env)
    for _ in range(private.workers):
        started.start("a worker", WORKERS, role_command("provider", *flags), env)
    if private.flower_port:
        wait_for_port(started, "Flower", private.flower_port)
        log.info(
            "Flower is at http://%s:%d/sweeps until the run ends", _LOOPBACK, private.flower_port
        )


def wait_for_port(started: Processes, name: str, port: int) -> None:
    deadline = time.monotonic() + _START_S
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((_LOOPBACK, port)) == 0:
                return
        started.supervise()
        time.sleep(0.02)
    raise PanoptesError(f"{name} did not start within {_START_S} s")


def flower_login(host: str, env: Mapping[str, str]) -> str | None:
    """`USER:PASSWORD` for Flower, which can stop workers. Beyond loopback, one is demanded."""
    login = env.get(FLOWER_LOGIN, "")
    if all(login.partition(":")):
        return login
    if login or host not in ("127.0.0.1", "localhost", "::1"):
        raise InputError(
            f"Flower on {host} needs a login, since whoever opens it can stop the workers",
            fix=f"Set {FLOWER_LOGIN}=USER:PASSWORD, or serve on 127.0.0.1 with none.",
        )
    return None
