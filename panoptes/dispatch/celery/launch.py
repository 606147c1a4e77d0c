"""The processes that a run starts: a whole private fleet, or a writer for someone else's.

Each reads a lifeline: a pipe that closes when everything that needs the process is gone. The
workers' is held by the run; the writer's also by the workers; Redis's also by the writer. So
they stop in that order, and after `kill -9` of the run they still log the calls in flight.
"""

import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from secrets import token_hex
from typing import IO, Literal

from msgspec import Struct
from redis import RedisError

from panoptes.core.errors import InputError, PanoptesError
from panoptes.dispatch.celery.backend import FleetBackend
from panoptes.dispatch.celery.broker import check_broker, connect, read_heartbeats, redacted_url
from panoptes.dispatch.celery.stores import TaskStore
from panoptes.study.files import append_lines
from panoptes.study.logs import ImageStore, LockedError, Logs, children_lock, owner, run_ids

log = logging.getLogger("panoptes")

Rank = Literal[0, 1, 2]
STOP_FIRST: Rank = 0
STOP_SECOND: Rank = 1
STOP_LAST: Rank = 2

_LOOPBACK = "127.0.0.1"
_START_S = 60
_LAST_LOOK_S = 2.5  # for a page that is open in Flower to learn how the run ended
FLOWER_LOGIN = "PANOPTES_FLOWER_LOGIN"
_MAX_FAILED_STARTS = 3
_RESTART_AFTER_S = 0.5
_SLOW_STOP_S = 10
# For a program that knows no lifeline. The watcher signals the group, which holds nothing else.
_WATCHER = 'exec 3<&0; (read _ <&3; kill 0) & exec "$@" <<END\n$PANOPTES_INPUT\nEND'


def role_command(*args: object) -> list[str]:
    """Return the command line that starts a worker, a writer or Flower with these arguments."""
    # -P: a folder named `workers` where the user happens to be must not be imported.
    return [sys.executable, "-P", "-m", "workers", *map(str, args)]


def with_lifeline(command: Sequence[str]) -> list[str]:
    """Wrap a command so that it is killed when its standard input, a pipe, is closed.

    The command's own input is then the variable `PANOPTES_INPUT`.
    """
    return ["/bin/sh", "-c", _WATCHER, "sh", *command]


class _Child(Struct):
    """A supervised process, and how to start it again."""

    name: str
    rank: Rank
    spawn: Callable[[], "subprocess.Popen[bytes]"]
    wanted: Callable[[], bool]
    process: "subprocess.Popen[bytes] | None" = None
    started: float = 0.0
    failures: int = 0


class Processes:
    """Starts child processes, restarts those that die, and stops them in order of rank.

    Each holds the descriptors in `keep` open, and `output` takes what they print.
    """

    def __init__(self, output: IO[bytes] | None, keep: Sequence[int] = ()) -> None:
        self.while_stopping: Callable[[], None] = lambda: None  # called every second
        self._output = output
        self._keep = keep
        self._lifelines = [os.pipe() for _ in (STOP_FIRST, STOP_SECOND, STOP_LAST)]
        self._children: list[_Child] = []

    def start(
        self,
        name: str,
        rank: Rank,
        command: Sequence[str],
        env: Mapping[str, str],
        *,
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """Start a process, now and again if it dies, whenever it is `wanted`."""

        def spawn() -> "subprocess.Popen[bytes]":
            return subprocess.Popen(
                command,
                env=env,
                stdin=self._lifelines[rank][0],
                stdout=self._output,
                stderr=self._output,
                pass_fds=[*self._keep, *(end for _, end in self._lifelines[rank + 1 :])],
                start_new_session=True,  # Ctrl-C is the run's to pass on, in order
            )

        self._children.append(_Child(name, rank, spawn, wanted))
        self.supervise()

    def supervise(self) -> None:
        """Start each wanted child that is not running. Raise if one keeps failing."""
        for child in self._children:
            if child.process and (code := child.process.poll()) is not None:
                child.process = None
                child.failures = child.failures + 1 if code > 0 else 0
                if child.failures >= _MAX_FAILED_STARTS:
                    raise PanoptesError(f"{child.name} keeps failing: {self._last_output()}")
            due = time.monotonic() > child.started + _RESTART_AFTER_S
            if child.process is None and due and child.wanted():
                child.process, child.started = child.spawn(), time.monotonic()

    def stop(self, *, wait: bool) -> None:
        """Tell the children to exit by closing their pipes, and with `wait` wait until they do."""
        for ends in self._lifelines:
            for end in ends:
                os.close(end)
        for child in sorted(self._children, key=lambda child: child.rank):
            if child.process and wait:
                with suppress(ProcessLookupError):
                    child.process.send_signal(signal.SIGCONT)  # a frozen one would never end
                self._wait_for_end(child.name, child.process)

    def _wait_for_end(self, name: str, process: "subprocess.Popen[bytes]") -> None:
        """Wait for a process to exit, and say so if that takes long."""
        for seconds in count(1):
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
                return
            self.while_stopping()
            if seconds == _SLOW_STOP_S:
                log.info("waiting for %s to end, once the calls in flight are safe", name)

    def wait(self) -> int:
        """Wait until the process that was started first exits, and return its exit code."""
        assert self._children[0].process
        return self._children[0].process.wait()

    def _last_output(self) -> str:
        """Return the last line that the children printed and where it is, for an error message."""
        if self._output is None:
            return "see above"
        path = Path(self._output.name)
        lines = path.read_text(encoding="utf-8", errors="replace").strip().splitlines()
        return f"{lines[-1] if lines else 'no message'} (see {path})"


@contextmanager
def processes(output: IO[bytes] | None, keep: Sequence[int] = ()) -> Iterator[Processes]:
    """Yield a supervisor of child processes, and stop them on exit. Ctrl-C skips the wait."""
    started, wait = Processes(output, keep), True
    try:
        yield started
    except KeyboardInterrupt:
        wait = False
        raise
    finally:
        started.stop(wait=wait)


class PrivateFleet(Struct, frozen=True):
    """The size of a fleet that a run starts for itself."""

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
    """Return the path of redis-server or valkey-server, or raise `InputError`."""
    if program := shutil.which("redis-server") or shutil.which("valkey-server"):
        return program
    raise InputError(
        "a private fleet needs redis-server or valkey-server on PATH",
        fix="Install one (apt install redis-server, brew install redis), or leave out --workers "
        "to run with no server.",
    )


def check_port(port: int, host: str = _LOOPBACK) -> int:
    """Return `port` if it is free, or a free one for 0. Otherwise raise `InputError`."""
    try:
        with socket.create_server((host, port)) as probe:
            free: int = probe.getsockname()[1]
            return free
    except OSError as error:
        cause = f"cannot listen here ({error.strerror})"
        raise InputError(cause, where=f"{host}:{port}", fix="Choose another port.") from None


@contextmanager
def open_fleet(
    logs: Logs,
    study: str,
    run_id: str,
    providers: list[str],
    which: str | PrivateFleet,
    env: Mapping[str, str],
    locks: Sequence[int],
) -> Iterator[tuple[FleetBackend, str]]:
    """Join the fleet at a URL, or start a private one, and yield its backend and its URL.

    Each process that this starts holds the descriptors in `locks` open until it ends.
    """
    output = logs.root / "derived" / "fleet.log"
    output.parent.mkdir(exist_ok=True)
    with ExitStack() as stack:
        keep = [stack.enter_context(children_lock(logs)), *locks]
        started = stack.enter_context(processes(stack.enter_context(output.open("wb")), keep))
        private = isinstance(which, PrivateFleet)
        url = which if isinstance(which, str) else start_redis(started)
        started.while_stopping = partial(_relay_warnings, url, set())
        started.start(
            "the writer",
            STOP_SECOND,
            role_command("writer", logs.root.resolve(), "--lifeline"),
            {**env, "PANOPTES_BROKER": url},
            wanted=lambda: not owner(logs, "writer"),
        )
        if isinstance(which, PrivateFleet):
            _start_workers(started, {**env, "PANOPTES_BROKER": url}, which, providers)
        # This outlasts a crash, and any rerun that ends while the crashed run's calls go on.
        marker = logs.folder / ".tasks-out"
        after_crash = marker.exists() and not private
        if not private:
            append_lines(marker, ())
        images = ImageStore(logs)
        joined = FleetBackend(
            stack.enter_context(closing(TaskStore(url, study))),
            study,
            run_id,
            redacted_url(url),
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
        if isinstance(which, PrivateFleet) and which.flower_port:
            time.sleep(_LAST_LOOK_S)


def _relay_warnings(url: str, said: set[str]) -> None:
    """Log each warning in the workers' heartbeats that is not yet in `said`.

    Their own log may be on the disk that is full.
    """
    with suppress(RedisError), connect(url) as redis:
        for warning in {each.warning for each in read_heartbeats(redis) if each.warning} - said:
            log.warning("%s", warning)
            said.add(warning)


def start_simulator() -> str:
    """Start a simulator that ends with this process, and return its address."""
    started, port = Processes(None), check_port(0)
    command = [sys.executable, "-P", "-m", "panoptes", "simulate", f"--port={port}"]
    started.start("the simulator", STOP_LAST, with_lifeline(command), os.environ)
    wait_for_port(started, "the simulator", port)
    return f"http://{_LOOPBACK}:{port}/v1"


def start_redis(started: Processes) -> str:
    """Start a Redis on loopback with a random password, and return its URL."""
    port, password = check_port(0), token_hex(24)
    # On standard input, since any user can read a command line.
    config = f'bind {_LOOPBACK}\nport {port}\nrequirepass {password}\nsave ""\nloglevel warning'
    config += f"\ndbfilename {token_hex(8)}.rdb"  # never load a dump that happens to lie here
    started.start(
        "Redis",
        STOP_LAST,
        with_lifeline([_redis_server(), "-"]),
        os.environ | {"PANOPTES_INPUT": config},
    )
    wait_for_port(started, "Redis", port)
    return f"redis://:{password}@{_LOOPBACK}:{port}/0"


def _start_workers(
    started: Processes, env: Mapping[str, str], private: PrivateFleet, providers: list[str]
) -> None:
    """Start a private fleet's workers, and Flower if a port is given for it."""
    flags = [f"--provider={provider}" for provider in providers]
    flags += [f"--concurrency={private.concurrency}", "--lifeline"]
    if private.flower_port:
        flags.append("--events")
        flower = role_command("flower", f"--host={_LOOPBACK}", f"--port={private.flower_port}")
        started.start("Flower", STOP_LAST, with_lifeline(flower), env)
    for _ in range(private.workers):
        started.start("a worker", STOP_FIRST, role_command("provider", *flags), env)
    if private.flower_port:
        wait_for_port(started, "Flower", private.flower_port)
        log.info(
            "Flower is at http://%s:%d/sweeps until the run ends", _LOOPBACK, private.flower_port
        )


def wait_for_port(started: Processes, name: str, port: int) -> None:
    """Wait until a child process listens on a port, or raise after a minute."""
    deadline = time.monotonic() + _START_S
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((_LOOPBACK, port)) == 0:
                return
        started.supervise()
        time.sleep(0.02)
    raise PanoptesError(f"{name} did not start within {_START_S} s")


def flower_login(host: str, env: Mapping[str, str]) -> str | None:
    """Return Flower's `USER:PASSWORD` from `env`. Raise if it has none beyond loopback."""
    login = env.get(FLOWER_LOGIN, "")
    if all(login.partition(":")):
        return login
    if login or host not in ("127.0.0.1", "localhost", "::1"):
        raise InputError(
            f"Flower on {host} needs a login, since whoever opens it can stop the workers",
            fix=f"Set {FLOWER_LOGIN}=USER:PASSWORD, or serve on 127.0.0.1 with none.",
        )
    return None
