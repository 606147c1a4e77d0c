"""The parts of a fleet that there is only one of, and how many calls a second each can serve."""

import subprocess
import time
from collections.abc import Iterator
from itertools import islice

from benchmarks.cpu import slopes
from benchmarks.meter import environment
from benchmarks.rig import USUAL, Rig
from benchmarks.rows import Row
from benchmarks.size import answer_to
from panoptes.dispatch.celery import broker
from panoptes.dispatch.celery.broker import connect, write_message
from panoptes.dispatch.celery.launch import processes, role_command, start_redis
from panoptes.dispatch.outbox import LINGER_S, study_key
from panoptes.dispatch.tasks import DEFAULT_SLOTS, CallResult, ResultBatch
from panoptes.generation.plan import plan
from panoptes.study.files import write_whole
from panoptes.study.folder import open_study

_OF_A_WORKER = DEFAULT_SLOTS / USUAL["latency"]  # calls a second
_ANSWERS = 64_000
_NAMES = {"redis": "Redis", "run": "the scheduler", "provider": "one worker"}


def ceilings(rig: Rig) -> Iterator[Row]:
    """The most calls a second that the writer, Redis and the scheduler can each serve."""
    size = round(_OF_A_WORKER * LINGER_S)
    rates = {f"the writer, in batches of {size}": _writer(rig, size)}
    (cost,) = slopes((lambda cells: rig.sweep(rig.model(), cells, "--workers=2"), (2_000, 18_000)))
    rates |= {
        f"{name}, on a whole core": 1000 / cost.by_role[role] for role, name in _NAMES.items()
    }
    for name, rate in rates.items():
        workers = "" if "worker" in name else f", or {rate // _OF_A_WORKER:.0f} workers"
        yield Row(f"Ceiling of {name}", f"{round(rate, -2):,.0f} calls/s{workers}")


def _writer(rig: Rig, size: int) -> float:
    """A real writer works off a full queue: decoding, appending, fsync and confirming."""
    with (
        rig.study(rig.model(), _ANSWERS) as root,
        (rig.scratch / "redis.log").open("wb") as output,
        processes(output) as started,
        connect(url := start_redis(started)) as redis,
    ):
        study = open_study(root)
        (source,) = plan(study)
        # A writer takes only the answers of a run that its logs have a record of.
        write_whole(study.logs.folder / "runs" / "benchmark.json", b"{}")
        key = study_key(study.logs)
        entries = (CallResult("responses", answer_to(call)) for call in source.cells())
        batches = 0
        while batch := list(islice(entries, size)):
            message = write_message(ResultBatch(f"p{batches}", key, batch), "worker")
            batches = redis.lpush(broker.write_queue(key), message)
        command = role_command("writer", root)
        env = environment({"PANOPTES_BROKER": url})
        with subprocess.Popen(command, env=env, stderr=output) as writer:

            def time_of(confirmations: int) -> float:
                while redis.llen(broker.confirmations_key("worker")) < confirmations:
                    assert writer.poll() is None
                    time.sleep(0.01)
                return time.monotonic()

            first, last = time_of(1), time_of(batches)
            writer.terminate()
    return _ANSWERS / (last - first)
