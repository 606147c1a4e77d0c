"""Whose fault a failure is, and what is counted of a task whose answer never reaches the log."""

import time

import pytest

from panoptes.core.calls import Call, Labels, ModelSpec, dialogue
from panoptes.dispatch.celery.broker import Heartbeat
from panoptes.dispatch.celery.leases import Leases
from panoptes.dispatch.executor import failure_of
from panoptes.dispatch.retries import MAX_IF_BILLED
from panoptes.dispatch.tasks import Task
from panoptes.providers.errors import CallError
from workers.provider import WorkerHealth


def heartbeat(**fields):
    usual = {"slots": 1, "held": [], "returned": [], "activity": {}}
    return Heartbeat("other", frozenset(["sim"]), **usual | fields)


def task(number, **fields):
    call = Call(ModelSpec("sim/a"), dialogue("?"), id=f"call{number}", labels=Labels("v"))
    return Task(f"study.call{number}.run", "run", "a", call, **fields)


def counts(service, task, *, maybe_billed=False):
    error = CallError("fail_cell", "bad_request", "no", maybe_billed=maybe_billed)
    return service.judge(task, failure_of(task.call, error, "failed", "run")).is_final


def test_a_worker_that_goes_bad_is_not_cleared_by_the_answers_to_its_earlier_calls():
    peers = [heartbeat()]
    service, sent_at = WorkerHealth("this", lambda: peers), time.monotonic() - 1
    service.answered(task(0), sent_at)
    assert not counts(service, task(1))
    service.answered(task(2), sent_at)
    assert not counts(service, task(1, failed_on=frozenset(["this"])))

    service.answered(task(3), time.monotonic())
    assert counts(service, task(1, failed_on=frozenset(["this"])))


@pytest.mark.parametrize(
    ("news", "is_named"),
    [({"mended": {"this": 1}}, True), ({"failing": frozenset([("run", "a")])}, False)],
)
def test_a_break_ends_if_the_others_fail_too_and_names_the_worker_if_they_mend(news, is_named):
    peers = [heartbeat()]
    service = WorkerHealth("this", lambda: peers)
    assert not any(counts(service, task(number)) for number in range(3))
    assert not service.wants_tasks("sim")
    assert not service.troubles
    peers[0] = heartbeat(**news)
    service.review()
    assert bool(service.troubles) == is_named != service.wants_tasks("sim")
    peers.clear()
    assert counts(service, task(4)) != is_named


def test_excusing_a_worker_buys_a_cell_at_most_once_more():
    service = WorkerHealth("this", lambda: [heartbeat()])
    assert not counts(service, task(1, failures=MAX_IF_BILLED - 1), maybe_billed=True)
    assert counts(service, task(1, failures=MAX_IF_BILLED), maybe_billed=True)


@pytest.mark.parametrize(("returned", "fate"), [(["task"], "unused"), ([], "unknown")])
def test_a_claimed_task_with_no_line_in_the_log_counts_unless_it_was_handed_back(returned, fate):
    leases = Leases("run", 10, after_crash=False)
    leases.add("task", "sim", 1)
    leases.begin_round([heartbeat(returned=returned)], 0.1)
    leases.revoked({"task": "other"})
    leases.begin_round([heartbeat(rounds={"run": 2})], 0.1)
    assert leases.settled(writer_is_idle=True) == {"task": fate}
