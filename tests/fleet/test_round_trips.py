"""Tasks, store calls and events travel in bulk, and behave as if each went alone."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest
from redis import RedisError, ResponseError

from panoptes.dispatch.celery import broker
from panoptes.dispatch.celery import stores as merging
from tests.support.needs import wait_for
from tests.support.rig import in_flight
from tests.support.studies import assert_each_once, make_study


def test_merged_calls_each_get_their_own_reply_or_error(fleet, monkeypatch):
    script = merging.MergedScript(fleet.redis, 'return redis.call("INCRBY", KEYS[1], ARGV[1])')
    assert script(["new to Redis"], [b"1"]) == 1
    trips, send, begun = [], script._send, Barrier(4)
    monkeypatch.setattr(script, "_send", lambda orders: (trips.append(len(orders)), send(orders)))

    def until_all_have_joined(_):
        wait_for(lambda: len(script._waiting) == 4, "the other calls")

    def call(amount):
        begun.wait()
        return script([f"key {amount}"], [amount])

    monkeypatch.setattr(merging, "time", SimpleNamespace(sleep=until_all_have_joined))
    with ThreadPoolExecutor(4) as pool:
        *good, bad = (pool.submit(call, amount) for amount in (b"3", b"4", b"5", b"six"))
        assert [reply.result() for reply in good] == [3, 4, 5]
        assert isinstance(bad.exception(), ResponseError)
        assert trips == [4]
        fleet.kill_redis()
        for reply in [pool.submit(call, b"1") for _ in range(4)]:
            with pytest.raises(RedisError):
                reply.result()


def test_a_full_worker_leaves_the_queue_to_others(fleet, sim, tmp_path):
    study = make_study(tmp_path / "study", 200)
    sim.configure(hold=True)
    fleet.workers(1, "--concurrency=100")
    run = fleet.run(study)
    in_flight(sim, 100)
    # The scheduler issues a tenth more than there are slots, and a full worker holds one in hand.
    wait_for(lambda: fleet.redis.llen(broker.call_queue("sim")) >= 10, "the spare tasks")
    sim.configure(hold=False)
    run.exits(0)
    assert_each_once(study, 200)
