"""A sweep on a real fleet, under overlapping faults drawn at random from a seed."""

import json
import os
import random
import sched
import shutil
import signal
import time
from collections import Counter
from contextlib import closing, suppress
from hashlib import sha256
from itertools import count
from math import inf
from pathlib import Path

import psutil
from msgspec import Struct
from redis import RedisError

from panoptes.study.logs import Logs, owner
from tests.support.payments import Absence, judge, recording_simulator
from tests.support.rig import Link
from tests.support.studies import UNLIMITED, logged, make_study

# How many of each there are in 1,000 faults. Those that restart a process take the most time.
COSTLY = {"lose_replies": 110, "freeze_worker": 80, "kill_worker": 60, "kill_everything": 10}
HARMLESS = {
    "freeze_worker_briefly": 110,
    "drop_connections": 90,
    "fail_provider": 80,
    "flush_redis": 60,
    "restore_redis": 60,
    "freeze_run": 50,
    "freeze_writer": 50,
    "fill_redis": 40,
    "restart_redis": 30,
    "stop_worker": 30,
    "kill_writer": 25,
    "kill_run": 25,
    "interrupt_run": 10,
}
# What operators do, and what befalls their machines. These excuse no second payment either.
OPERATING = {
    "break_worker": 15,
    "hang_up_worker": 15,
    "set_clock_back": 15,
    "slow_link": 15,
    "fill_disk": 5,
    "move_study": 5,
    "rename_study": 5,
    "restart_fleet": 5,
}
_SET_POOLS_AHEAD = """
for _, key in ipairs(redis.call("KEYS", "panoptes:*:pool:*")) do
  local pool = cmsgpack.unpack(redis.call("GET", key))
  for _, name in ipairs({ "at", "resume_at", "next_at", "called_at" }) do
    pool[name] = pool[name] + 3600
  end
  redis.call("SET", key, cmsgpack.pack(pool), "KEEPTTL")
end
"""
# Each answer costs its worst case, so that a reservation has nothing to spare.
_PRICE, _MAX_TOKENS, _CALL_USD = {"input": 0, "output": 20}, 50, 0.001
_MODEL = f"{UNLIMITED}\nmax_tokens = {_MAX_TOKENS}\nprice = {{ input = 0, output = 20 }}"


class Setup(Struct, frozen=True):
    cells: int  # a tenth of them are conversations of two turns
    seed: int
    workers: int = 3
    slots: int = 20
    lease_s: float = 4.0
    slow_share: float = 0.005  # of the calls, which take over two leases
    budget_steps: int = 2  # the budget is raised whenever it runs out, by this part of the whole
    burst: int = 4  # faults that strike within a moment of each other


class Outcome(Struct, frozen=True):
    counts: dict[str, int]
    struck: Counter
    second_payments: Counter  # by excuse
    bills: list[tuple[float, float]]  # each cap, and the simulator's bill when it ran out
    breaches: list[str]  # of the promise


class Chaos:
    """Each fault is a method, which returns `False` if it has nothing to strike at present."""

    def __init__(self, rig, folder, setup):
        self.rig, self.setup, self.study = rig, setup, folder
        self.random = random.Random(setup.seed)
        self.calls = setup.cells + setup.cells // 20 * 2
        self.logged_at, self.absences, self.history = {}, [], []
        self._read_bytes = self._lines = 0
        self._link = Link(rig.port)  # the run's
        self._broken, self._vacated = set(), []  # workers' keys, and the study's earlier places
        self._digest = sha256()  # of every whole line, as it first appeared
        self._workers, self._keys = {}, count()  # each has its own key
        self._run = self._writer = None
        self._frozen, self._spared = set(), set()
        self._is_redis_broken = False
        self._timers = sched.scheduler()
        self._cap_usd, self._bills, self._breaches = 0.0, [], []

    @property
    def _log(self):
        return self.study / "logs/responses.jsonl"

    def play(self, faults, watch=lambda: None):
        """Strike at even steps of progress, until the sweep is complete."""
        setup, deck = self.setup, list(faults)
        self.random.shuffle(deck)
        self._write_study()
        settings = {"latency": 0.2, "jitter": 0.5, "answer_chars": 400, "price": _PRICE}
        slow = (2.25 * setup.lease_s, setup.slow_share)
        simulator = recording_simulator(*slow, self._broken, **settings)
        with simulator as (self.sim, self.payments), closing(self._link):
            step, next_at = 0.95 * self.calls / (len(deck) + setup.burst), 0.0
            try:
                while self._keep_alive():
                    burst = len(self.history) // setup.burst + 1
                    if self._lines >= step * setup.burst * burst and time.monotonic() > next_at:
                        self._strike(deck)
                        next_at = time.monotonic() + self.random.uniform(0, 0.4)
                    watch()
                    time.sleep(0.05)
            finally:
                for process in self._frozen:
                    _signal(process, signal.SIGCONT)
            return self._outcome()

    def _write_study(self):
        models, talks = dict.fromkeys(["sim/a", "sim/b"], _MODEL), self.setup.cells // 20
        self._cap_usd += 1.1 * self.calls * _CALL_USD / self.setup.budget_steps
        top = f"budget_usd = {self._cap_usd}"
        make_study(self.study, self.setup.cells // 2 - talks, models, top=top)
        (self.study / "talk.toml").write_text(
            'name = "t"\nversion = 1\ntitle = "T"\ntemplate = "Topic {{ n }}."\n'
            f'follow_ups = ["More on {{{{ n }}}}."]\n[factors]\nn = {list(range(talks))}\n'
        )
        spec = self.study / "study.toml"
        spec.write_text(spec.read_text().replace('"family.toml"', '"talk.toml", "family.toml"'))

    def _strike(self, deck):
        for kind in dict.fromkeys(deck):
            if getattr(self, kind)() is not False:
                deck.remove(kind)
                self.history.append((time.monotonic(), kind))
                return

    def _outcome(self):
        stats = self.sim.stats()
        self._bills.append((self._cap_usd, stats["bill_usd"]))
        assert stats["paid"] == len(self.payments)
        excuses, unexplained = judge(
            self.payments, self.absences, self.logged_at, self.setup.lease_s
        )
        faults = {
            "lost": self.calls - len(self.logged_at),
            "logged twice": self._lines - len(self.logged_at),
            "lines changed": int(sha256(self._log.read_bytes()).digest() != self._digest.digest()),
            "in another study's log": sum(map(logged, self._vacated)),
            "caps passed": sum(bill > cap + 1e-9 for cap, bill in self._bills),
        }
        breaches = [f"{name}: {number}" for name, number in faults.items() if number]
        breaches += [f"paid again with no excuse: {paid}" for paid in unexplained]
        counts = {"cells": self.setup.cells, "calls": self.calls, "paid": stats["paid"], **faults}
        struck = Counter(kind for _, kind in self.history)
        return Outcome(counts, struck, excuses, self._bills, breaches + self._breaches)

    def _keep_alive(self):
        """Do what a person or a process manager would, and say whether the sweep goes on."""
        self._timers.run(blocking=False)
        if self._run and self._run.poll() is not None:
            run, self._run = self._run, None
            self._check_exit(run)
            if run.returncode == 0:
                self._read_log()
                return False
            if "The budget is reached" in run.output:
                self._bills.append((self._cap_usd, self.sim.stats()["bill_usd"]))
                self._write_study()
        self._read_log()
        for worker in [worker for worker in self._workers if worker.poll() is not None]:
            self._check_exit(worker)
            del self._workers[worker]
        if not self._is_redis_broken:
            self._start_missing()
        return True

    def _check_exit(self, process):
        if process.returncode == 2:
            assert "cannot use the broker" in process.output, process.output
        is_expected = hasattr(process, "was_moved") or "(File too large)" in process.output
        if (process.returncode == 1 and not is_expected) or "Traceback" in process.output:
            self._breaches.append(f"{process.log.name} failed: {process.output[-1000:]}")

    def _env(self):
        return os.environ | {
            "SIM_BASE_URL": f"{self.sim.url}/v1",
            "PANOPTES_LEASE_S": str(self.setup.lease_s),
        }

    def _start_writer(self):
        command = ("writer", self.study, "--broker", self.rig.url)
        self._writer = self.rig.panoptes(*command, env=self._env())

    def _start_missing(self):
        env = self._env()
        staying = [worker for worker in self._workers if not hasattr(worker, "is_leaving")]
        for _ in range(self.setup.workers - len(staying)):
            key, slots = f"worker-{next(self._keys)}", f"--concurrency={self.setup.slots}"
            [worker] = self.rig.workers(
                1, slots, ready=False, env=env | {"SIM_API_KEY": key}, preexec_fn=_heed_hang_up
            )
            self._workers[worker] = key
        # A run finds a writer here. If that one is killed, the run starts its own.
        if not self._run and owner(Logs(self.study), "writer"):
            self._run = self.rig.panoptes(
                "run", self.study, "--broker", self.rig.url_over(self._link), env=env
            )
        elif not self._run and not (self._writer and self._writer.poll() is None):
            self._start_writer()

    def _read_log(self):
        if self._log.exists():
            with self._log.open("rb") as file:
                file.seek(self._read_bytes)
                new = file.read()
            new, now = new[: new.rfind(b"\n") + 1], time.monotonic()
            self._digest.update(new)
            self._read_bytes += len(new)
            for line in map(json.loads, new.splitlines()):
                self._lines += 1
                self.logged_at.setdefault((line["model"].partition("/")[2], line["prompt"]), now)

    def _the_writer(self):
        if self._writer and self._writer.poll() is None:
            return self._writer
        is_running = self._run and self._run.poll() is None
        return next(iter(self._run.descendants("workers writer")), None) if is_running else None

    def _a_worker(self):
        ready = [
            worker
            for worker in self._workers
            if worker not in self._spared and worker.poll() is None
            if "serving" in worker.output
        ]
        return self.random.choice(ready) if ready else None

    def _after(self, seconds, action, *args):
        self._timers.enter(seconds, 0, action, args)

    def _absent(self, worker):
        self._read_log()
        self.absences.append(Absence(self._workers[worker], time.monotonic()))
        return self.absences[-1]

    def _freeze(self, process, least, most, absence=None):
        """For between so many leases."""

        def thaw():
            _signal(process, signal.SIGCONT)
            self._frozen.remove(process)
            if absence:
                absence.end = time.monotonic()
            # Two short freezes with no heartbeat between them would be one long one.
            self._after(2, self._spared.discard, process)

        if not process or process in self._spared:
            return False
        _signal(process, signal.SIGSTOP)
        self._frozen.add(process)
        self._spared.add(process)
        self._after(self.setup.lease_s * self.random.uniform(least, most), thaw)
        return True

    def freeze_worker(self, least=1.1, most=2.5):
        worker = self._a_worker()
        return bool(worker) and self._freeze(worker, least, most, self._absent(worker))

    def freeze_worker_briefly(self):
        return self.freeze_worker(0.1, 0.9)

    def freeze_run(self):
        return self._freeze(self._run, 0.1, 1.3)

    def freeze_writer(self):
        return self._freeze(self._the_writer(), 0.1, 1.3)

    def kill_worker(self):
        if worker := self._a_worker():
            self._absent(worker)
            worker.kill()
        return bool(worker)

    def stop_worker(self, number=signal.SIGTERM):
        if worker := self._a_worker():
            worker.send_signal(number)
            worker.is_leaving = True
        return bool(worker)

    def hang_up_worker(self):
        return self.stop_worker(signal.SIGHUP)

    def break_worker(self):
        if worker := self._a_worker():
            self._broken.add(key := self._workers[worker])
            self._after(self.random.uniform(1, 4), self._broken.discard, key)
        return bool(worker)

    def restart_fleet(self):
        """As honcho does: all but the run is stopped, and then started again."""
        if self._frozen or not self._tell_redis("PING"):
            return False
        for worker in self._workers:
            worker.terminate()
            worker.is_leaving = True
        if self._writer:
            self._writer.terminate()
        self.rig.kill_redis()
        self._break_redis(2, lambda: (self.rig.start_redis(), self._start_writer()))
        return True

    def rename_study(self, to_another_disk=False):
        """Another study takes its place, and a standing writer stays there for a while."""
        if not (self._run and self._run.poll() is None and " done" in self._run.output):
            return False
        self._run.was_moved = True
        self._vacated.append(vacated := self.study)
        self.study = vacated.rename(vacated.with_name(f"moved-{len(self._vacated)}"))
        (vacated / "logs").mkdir(parents=True)
        if to_another_disk:
            copy = shutil.copytree(self.study, f"{self.study}-copy")
            shutil.rmtree(self.study)
            Path(copy).rename(self.study)
        if self._writer:
            self._after(5, self._writer.terminate)
        self._writer = None
        return True

    def move_study(self):
        return self.rename_study(to_another_disk=True)

    def fill_disk(self):
        def set_limit(size):
            with suppress(psutil.Error):
                writer.rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))

        if writer := self._the_writer():
            writer = psutil.Process(writer.pid)
            set_limit(self._log.stat().st_size + 100)
            self._after(self.random.uniform(1, 3), set_limit, psutil.RLIM_INFINITY)
        return bool(writer)

    def slow_link(self):
        self._link.bytes_per_s = 20_000
        self._after(self.random.uniform(1, 4), setattr, self._link, "bytes_per_s", inf)

    def set_clock_back(self):
        """Redis's clock cannot be set, so what the limiter remembers of it goes an hour ahead."""
        return self._tell_redis("EVAL", _SET_POOLS_AHEAD, 0)

    def kill_writer(self):
        return _signal(self._the_writer(), signal.SIGKILL)

    def kill_run(self):
        return _signal(self._run, signal.SIGKILL)

    def interrupt_run(self):
        return _signal(self._run, signal.SIGTERM)

    def kill_everything(self):
        if not self.restart_redis():
            return False
        for worker in self._workers:
            self._absent(worker)
            worker.kill()
        self.kill_writer()
        self.kill_run()
        return True

    def lose_replies(self):
        lost = {"faults": [{"kind": "drop", "count": 5}]}
        self.sim.configure(models={self.random.choice("ab"): lost})

    def fail_provider(self):
        self.sim.configure(faults=[{"kind": "server_error", "count": 40}])

    def _tell_redis(self, *command):
        if self._is_redis_broken:
            return False
        self.rig.redis.connection_pool.disconnect()
        try:
            self.rig.redis.execute_command(*command)
        except RedisError:
            return False
        return True

    def _break_redis(self, seconds, mend):
        self._is_redis_broken = True
        self._after(seconds, lambda: (setattr(self, "_is_redis_broken", False), mend()))

    def flush_redis(self):
        return self._tell_redis("FLUSHALL")

    def drop_connections(self):
        return self._tell_redis("CLIENT", "KILL", "TYPE", "normal")

    def fill_redis(self):
        if told := self._tell_redis("CONFIG", "SET", "maxmemory", 1):
            limit = ("maxmemory", 0)
            self._break_redis(self.random.uniform(0, 3), lambda: self.rig.redis.config_set(*limit))
        return told

    def restart_redis(self):
        if told := self._tell_redis("PING"):
            self.rig.kill_redis()
            self._break_redis(self.random.uniform(0, 3), self.rig.start_redis)
        return told

    def restore_redis(self):
        """From a snapshot that is a moment old, so that it calls finished tasks free."""

        def restore():
            self.rig.kill_redis()
            self.rig.start_redis()
            (self.rig.folder / "dump.rdb").unlink()

        if told := self._tell_redis("SAVE"):
            self._break_redis(self.random.uniform(0.2, 2), restore)
        return told


def _heed_hang_up():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be under nohup


def _signal(process, number):
    with suppress(psutil.NoSuchProcess):
        if process:
            process.send_signal(number)
            return True
    return False
