"""A provider that goes down is waited for. One bad cell, or one that never answered, is not."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from panoptes.api.runs import run, status
from panoptes.dispatch import queues, retries
from panoptes.dispatch.engine import Engine
from tests.support.needs import wait_for
from tests.support.studies import PRICED, UNLIMITED, assert_each_once, lines, make_study

FEW_AT_ONCE = "limits = { requests_per_minute = 6_000_000, concurrency = 8 }"


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch):
    for module in (retries, queues):
        monkeypatch.setattr(module, "backoff_s", lambda attempts: 0.02)


def is_down(study, name):
    return status(study).models[name].binds == "outage"


@pytest.mark.parametrize("kind", ["server_error", "overloaded", "reset"])
def test_a_model_that_goes_down_is_probed_until_it_is_back_while_the_others_finish(
    sim, tmp_path, kind
):
    study = make_study(tmp_path, 100, {"sim/a": FEW_AT_ONCE, "sim/b": FEW_AT_ONCE})
    sim.configure(faults=[{"kind": kind, "model": "a", "after": 20, "wait": 0.01}], record=True)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, study)
        try:
            wait_for(lambda: is_down(study, "a") and status(study).models["b"].done == 100, "b")
            before = len(lines(study, "failures"))
            wait_for(lambda: len(lines(study, "failures")) > before + 12, "probes")
            assert status(study).models["a"].in_flight <= 1
            assert len({line["response_id"] for line in lines(study, "failures")[-10:]}) > 3
        finally:
            sim.configure(faults=[])
    assert running.result().complete
    assert running.result().problems == ()
    assert_each_once(study, 200)


def test_the_wait_ends_with_the_patience(sim, tmp_path):
    sim.configure(faults=[{"kind": "server_error", "after": 20}])
    summary = run(make_study(tmp_path, 200, {"sim/a": FEW_AT_ONCE}), engine=Engine(patience=1))
    assert (summary.ended, summary.done) == ("failed", 20)
    assert any(each.stopped and "down for 1" in each.message for each in summary.problems)


def test_one_bad_cell_is_no_outage(sim, tmp_path):
    sim.configure(faults=[{"kind": "server_error", "marker": "Question 7."}])
    seen = []
    summary = run(make_study(tmp_path, 30), engine=Engine(watch=seen.append))
    assert (summary.done, summary.failed) == (29, 1)
    assert not any(progress.models["a"].binds == "outage" for progress in seen)


def test_a_model_that_never_answered_is_not_waited_for(sim, tmp_path):
    sim.configure(faults=[{"kind": "server_error"}])
    summary = run(make_study(tmp_path, 1000, {"sim/a": FEW_AT_ONCE}))
    assert (summary.ended, summary.done) == ("failed", 0)
    assert sim.stats()["requests"] < 100


def test_a_model_that_only_times_out_stops_after_a_few_timeouts(sim, tmp_path):
    sim.configure(hold=True)
    summary = run(make_study(tmp_path, 1000, {"sim/a": f"timeout = 0.3\n{FEW_AT_ONCE}"}))
    assert [(each.cause, each.stopped) for each in summary.problems] == [("timeout", True)]
    assert sim.stats()["requests"] < 25


def test_probes_that_may_be_billed_stay_within_the_budget(sim, tmp_path):
    sim.configure(faults=[{"kind": "drop", "after": 10}], answer_chars=400)
    model = f"max_tokens = 100\n{FEW_AT_ONCE}\n{PRICED}"
    study = make_study(tmp_path, 200, {"sim/a": model}, top="budget_usd = 0.05")
    summary = run(study)
    assert summary.ended == "budget"
    assert sim.stats()["bill_usd"] <= summary.cost_usd + summary.reserved_usd <= 0.05


def test_a_stopped_model_holds_back_no_budget(sim, tmp_path):
    sim.configure(faults=[{"kind": "unknown_model", "model": "gone"}])
    models = {
        "sim/a": f"max_tokens = 100\n{UNLIMITED}\n{PRICED}",
        "sim/gone": f"max_tokens = 1000\n{UNLIMITED}\n{PRICED}",
    }
    summary = run(make_study(tmp_path, 100, models, top="budget_usd = 0.07"))
    assert (summary.ended, summary.models["a"].done, summary.reserved_usd) == ("failed", 100, 0)
