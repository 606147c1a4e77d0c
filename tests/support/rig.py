"""Real processes for fleet tests: a Redis, workers, writers and runs, each with its output kept."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from math import inf
from threading import Thread

import psutil
import pytest
from redis import Redis, RedisError

from tests.support.needs import free_port, program, wait_for

PASSWORD = "s3cret-broker-password"


class Process(subprocess.Popen):
    def __init__(self, command, log, **options):
        self.log = log
        with log.open("wb") as output:
            super().__init__(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )

    @property
    def output(self):
        return self.log.read_text(encoding="utf-8")

    def says(self, text):
        wait_for(lambda: text in self.output or self.poll() is not None, f"{text!r} in {self.log}")
        assert text in self.output, self.output

    def exits(self, code=0):
        wait_for(lambda: self.poll() is not None, f"the end of {self.log}", timeout=150)
        assert self.returncode == code, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def descendants(self, *words):
        """Its live descendants whose command line has all of `words`."""
        found = []
        for child in psutil.Process(self.pid).children(recursive=True):
            with suppress(psutil.Error):
                if alive(child) and all(word in " ".join(child.cmdline()) for word in words):
                    found.append(child)
        return found


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Link:
    """A way to a port on loopback that carries only `bytes_per_s` towards it."""

    def __init__(self, to_port, bytes_per_s=inf):
        self.bytes_per_s, self._to_port = bytes_per_s, to_port
        self._door = socket.create_server(("127.0.0.1", 0))
        self.port = self._door.getsockname()[1]
        Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._door.shutdown(socket.SHUT_RDWR)
        self._door.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                Thread(target=self._join, args=self._door.accept()[:1], daemon=True).start()

    def _join(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._to_port)) as far:
            Thread(target=_carry, args=(far, near, lambda: inf), daemon=True).start()
            _carry(near, far, lambda: self.bytes_per_s)


def _carry(source, sink, bytes_per_s):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(16_384):
            sink.sendall(data)
            time.sleep(len(data) / bytes_per_s())
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class Rig:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.redis = Redis.from_url(self.url, retry=None)
        self.server = None
        self._started = []
        self._numbers = count()

    def spawn(self, *command, **options):
        log = self.folder / f"process-{next(self._numbers)}.txt"
        self._started.append(Process(command, log, **{"cwd": self.folder} | options))
        return self._started[-1]

    def panoptes(self, *args, before=(), **options):
        return self.spawn(*before, sys.executable, "-m", "panoptes", *args, **options)

    def url_over(self, link):
        return self.url.replace(f":{self.port}/", f":{link.port}/")

    def start_redis(self, *flags):
        self.server = self.spawn(
            program("redis-server", "valkey-server", get="run `make test`, or install Redis"),
            *("--port", self.port, "--bind", "127.0.0.1", "--save", "", "--requirepass", PASSWORD),
            *flags,
        )
        wait_for(self._answers, "Redis")

    def kill_redis(self):
        self.server.kill()
        self.server.wait()

    def workers(self, how_many=1, *flags, provider="sim", ready=True, **options):
        command = ("worker", "--broker", self.url, "--provider", provider, *flags)
        workers = [self.panoptes(*command, **options) for _ in range(how_many)]
        for worker in workers if ready else ():
            worker.says("serving")
        return workers

    def writer(self, study):
        writer = self.panoptes("writer", study, "--broker", self.url)
        writer.says("writing")
        return writer

    def run(self, study, *flags, **options):
        return self.panoptes("run", study, "--broker", self.url, *flags, **options)

    def close(self):
        running = [process for process in self._started if process.poll() is None]
        for child in [child for process in running for child in process.descendants()]:
            with suppress(psutil.Error):
                child.kill()
        for process in running:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _answers(self):
        with suppress(RedisError):
            return self.redis.ping()
        return False


@pytest.fixture
def rig(tmp_path):
    """No Redis runs until `start_redis`."""
    folder = tmp_path / "rig"
    folder.mkdir()
    started = Rig(folder)
    yield started
    started.close()


@pytest.fixture
def fleet(rig):
    rig.start_redis()
    return rig


def in_flight(sim, calls):
    wait_for(lambda: sim.stats()["in_flight"] == calls, f"{calls} calls in flight")
