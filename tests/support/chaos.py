"""A sweep on a real fleet, under faults drawn at random from a seed."""

import random
import signal
import time
from collections import Counter
from hashlib import sha256

from tests.support.studies import UNLIMITED, lines, make_study

SLOTS = 20
WORKERS = 3
# The promise allows a second payment after these, for the calls that were in flight.
COSTLY = ("kill_worker", "freeze_worker", "kill_everything", "lose_replies")
HARMLESS = (
    "stop_worker",
    "kill_writer",
    "kill_run",
    "interrupt_run",
    "flush_redis",
    "restart_redis",
    "drop_connections",
    "fill_redis",
    "fail_provider",
)


class Chaos:
    def __init__(self, rig, sim, folder, cells, seed):
        self.rig, self.sim, self.cells = rig, sim, cells
        self.random = random.Random(seed)
        self.study = make_study(folder, cells // 2, dict.fromkeys(["sim/a", "sim/b"], UNLIMITED))
        self.log = self.study / "logs/responses.jsonl"
        self.workers = []
        self.thaw_at = {}
        self.run = None
        self.excused = 0  # second payments that the faults so far could explain
        self.struck = Counter()
        self.seen = sha256()  # of every whole line, as it first appeared
        self.seen_bytes = self.seen_lines = 0

    def play(self, kinds, faults):
        """Strike at even steps of progress, and return the counts when the sweep is complete."""
        self.sim.configure(latency=0.2, jitter=0.5)
        deck = [kinds[n % len(kinds)] for n in range(faults)]
        self.random.shuffle(deck)
        step = self.cells / (faults + 2)
        while self._keep_alive():
            if deck and self.seen_lines >= step * (faults - len(deck) + 1):
                self.struck[kind := deck.pop()] += 1
                getattr(self, kind)()
            time.sleep(0.05)
        ids = Counter(line["response_id"] for line in lines(self.study))
        return {
            "cells": self.cells,
            "faults": self.struck.total(),
            "lost": self.cells - len(ids),
            "duplicated": ids.total() - len(ids),
            "changed": sha256(self.log.read_bytes()).digest() != self.seen.digest(),
            "paid_twice": self.sim.stats()["paid"] - self.cells,
            "excused": self.excused,
        }

    def _keep_alive(self):
        """Do what a person or a process manager would, and say whether the sweep goes on."""
        code = self.run.poll() if self.run else 3
        self._read_log()
        for worker, at in list(self.thaw_at.items()):
            if time.monotonic() > at:
                worker.send_signal(signal.SIGCONT)
                del self.thaw_at[worker]
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        missing = WORKERS - len(self.workers)
        self.workers += self.rig.workers(missing, f"--concurrency={SLOTS}", ready=False)
        if code not in (None, 0):
            assert not self.run or "Traceback" not in self.run.output, self.run.output
            assert code != 1, self.run.output
            self.run = self.rig.run(self.study)
        return code != 0

    def _read_log(self):
        if self.log.exists():
            with self.log.open("rb") as file:
                file.seek(self.seen_bytes)
                new = file.read()
            new = new[: new.rfind(b"\n") + 1]
            self.seen.update(new)
            self.seen_bytes += len(new)
            self.seen_lines += new.count(b"\n")

    def _a_worker(self):
        ready = [w for w in self.workers if "serving" in w.output and w not in self.thaw_at]
        return self.random.choice(ready or self.workers)

    def kill_worker(self):
        self.excused += 2 * SLOTS  # its calls, and answers that the writer had yet to confirm
        self._a_worker().kill()

    def freeze_worker(self):
        self.excused += 2 * SLOTS
        worker = self._a_worker()
        worker.send_signal(signal.SIGSTOP)
        self.thaw_at[worker] = time.monotonic() + self.random.uniform(1, 15)

    def kill_everything(self):
        self.excused += 2 * SLOTS * WORKERS
        for process in (*self.run.descendants(), self.run, *self.workers):
            process.kill()
        self.restart_redis()

    def lose_replies(self):
        self.excused += 5
        self.sim.configure(faults=[{"kind": "drop", "count": 5}])

    def stop_worker(self):
        self._a_worker().terminate()

    def kill_writer(self):
        for writer in self.run.descendants("workers writer"):
            writer.kill()

    def kill_run(self):
        self.run.kill()

    def interrupt_run(self):
        self.run.terminate()

    def flush_redis(self):
        self.rig.redis.connection_pool.disconnect()
        self.rig.redis.flushall()

    def restart_redis(self):
        self.rig.kill_redis()
        time.sleep(self.random.uniform(0, 3))
        self.rig.start_redis()

    def drop_connections(self):
        self.rig.redis.connection_pool.disconnect()
        for _ in range(5):
            self.rig.redis.client_kill_filter(_type="normal", skipme=True)
            time.sleep(0.05)

    def fill_redis(self):
        self.rig.redis.connection_pool.disconnect()
        self.rig.redis.config_set("maxmemory", 1)
        time.sleep(self.random.uniform(0, 3))
        self.rig.redis.config_set("maxmemory", 0)

    def fail_provider(self):
        self.sim.configure(faults=[{"kind": "server_error", "count": 40}])
