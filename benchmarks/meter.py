"""Running a command, and taking the time and memory of it and of all that it starts."""

import os
import subprocess
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from tempfile import TemporaryFile
from threading import Event, Thread

import psutil
from msgspec import Struct

_SAMPLE_EVERY_S = 0.5
_INHERITED = ("PATH", "LANG", "LC_ALL", "TMPDIR", "PYTHONPATH")


class Reading(Struct, frozen=True):
    """A role is `run` (the command itself), `provider`, `writer`, `flower` or `redis`."""

    started_at: float
    seconds: float
    cpu_s: float  # exact, for the command and every process that it waited for
    cpu_by_role: dict[str, float]  # as last sampled
    peak_mb: dict[str, float]  # the largest resident size of one process in each role


def environment(extra: Mapping[str, str] = {}) -> dict[str, str]:
    """No key, proxy or broker of the user's, and no PYTHONDONTWRITEBYTECODE."""
    return {name: os.environ[name] for name in _INHERITED if name in os.environ} | dict(extra)


def measure(command: Sequence[object], env: Mapping[str, str] = {}) -> Reading:
    words = list(map(str, command))
    with TemporaryFile() as output:
        started_at = time.time()
        process = subprocess.Popen(
            words, env=environment(env), stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        with _Sampler(process.pid) as sampler:
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.time() - started_at
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            said = output.read()[-3000:].decode(errors="replace")
            raise RuntimeError(f"{' '.join(words)[:200]} exited {process.returncode}:\n{said}")
    cpu_s = usage.ru_utime + usage.ru_stime
    return Reading(started_at, seconds, cpu_s, sampler.cpu_by_role(), dict(sampler.peak_mb))


class _Sampler:
    def __init__(self, pid: int) -> None:
        self.peak_mb: defaultdict[str, float] = defaultdict(float)
        self._cpu_s: defaultdict[str, dict[int, float]] = defaultdict(dict)
        self._root = psutil.Process(pid)
        self._stop = Event()
        self._thread = Thread(target=self._sample, daemon=True)

    def __enter__(self) -> "_Sampler":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def cpu_by_role(self) -> dict[str, float]:
        return {role: sum(each.values()) for role, each in self._cpu_s.items()}

    def _sample(self) -> None:
        while not self._stop.wait(_SAMPLE_EVERY_S):
            with suppress(psutil.Error):
                for process in (self._root, *self._root.children()):
                    if role := "run" if process is self._root else _role(process):
                        self.peak_mb[role] = max(
                            self.peak_mb[role], process.memory_info().rss / 1e6
                        )
                        self._cpu_s[role][process.pid] = sum(process.cpu_times()[:2])


def _role(process: psutil.Process) -> str | None:
    words = process.cmdline()
    if process.name() in ("redis-server", "valkey-server"):
        return "redis"
    return words[words.index("workers") + 1] if "workers" in words else None
