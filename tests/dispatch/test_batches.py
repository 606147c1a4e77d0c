import os
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.request import urlopen

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from panoptes.api.runs import run, status
from panoptes.cli.main import main
from panoptes.core.calls import ModelSpec, Price
from panoptes.core.errors import InputError
from panoptes.core.sources import Job, Source
from panoptes.dispatch.batch import backend, poller
from panoptes.dispatch.batch.journal import Journal
from panoptes.dispatch.batch.poller import cancel_batches, collect_batches, list_batches
from panoptes.dispatch.engine import Engine
from panoptes.generation.history import PlannedTurn, ScriptedCell
from panoptes.providers.batches import AnthropicBatches, OpenAIBatches
from panoptes.study.logs import Logs, hold
from tests.support.logs import failures_in, records_in
from tests.support.needs import free_port, wait_for

BATCH, LEAVE = Engine(batch=True), Engine(batch=True, wait=False)
PRICE = Price(2, 10)  # the simulator's own
VENDORS = pytest.mark.parametrize("api", ["messages", "responses"])

STUDY = """
families = ["family.toml"]
[models.m]
model = "lab/m"
"""
FAMILY = """
name = "f"
version = 1
title = "T"
template = "Say {{ n }}."
[factors]
n = [1, 2, 3]
"""

pytestmark = pytest.mark.sim("lab", answer_chars=200)


class Killed(BaseException):
    """Nothing catches it, so it leaves the study as a kill would."""


class InCodersLog:
    def __init__(self, cell):
        self.cell = cell

    def remaining(self, log):
        left = self.cell.remaining(log)
        return replace(left, call=left.call and replace(left.call, log="coders"))


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(poller, "GRACE_S", 0.05)
    monkeypatch.setattr(poller, "FIRST_PAUSE_S", 0.005)


@pytest.fixture
def job(tmp_path):
    def make(api="chat", size=6, turns=("Say",), names="a", budget_usd=None, log="responses"):
        def source(name):
            model = ModelSpec(f"lab/{name}", api=api, max_tokens=100)

            def call(n):
                ids = (f"{name}-{n}-{'-'.join(turns[: t + 1])}" for t in range(len(turns)))
                asked = tuple(
                    PlannedTurn(id_, f"{text} {n}.") for id_, text in zip(ids, turns, strict=True)
                )
                cell = ScriptedCell(model, asked, f"v{n}", params={"n": n})
                return cell if log == "responses" else InCodersLog(cell)

            return Source(name, model, size, lambda: map(call, range(size)), log)

        prices = {f"lab/{name}": PRICE for name in names}
        return Job(tmp_path, tuple(map(source, names)), os.environ, budget_usd, prices)

    return make


@pytest.fixture
def logs(tmp_path):
    return Logs(tmp_path)


@pytest.fixture
def batch_study(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    (tmp_path / "family.toml").write_text(FAMILY)
    return tmp_path


def ids(logs, log="responses"):
    return sorted(record.response_id for record in records_in(logs, log))


def causes(summary):
    return {problem.cause: problem.cells for problem in summary.problems}


def panoptes(*args, code=0):
    done = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output


@pytest.mark.parametrize("api", ["messages", "chat", "responses"])
def test_batches_fill_the_same_log_with_the_same_ids_at_half_the_price(sim, job, logs, api):
    summary, stats = BATCH.run(job(api)), sim.stats()
    assert (summary.ended, summary.bought, stats["paid_in_batches"]) == ("complete", 6, 6)
    assert ids(logs) == [f"a-{n}-Say" for n in range(6)]
    assert all(r.prompt == f"Say {r.params['n']}." and r.batch_id for r in records_in(logs))
    full_price = (2 * stats["input_tokens"] + 10 * stats["output_tokens"]) / 1e6
    assert summary.cost_usd == pytest.approx(stats["bill_usd"]) == pytest.approx(full_price / 2)
    assert summary.reserved_usd == 0
    assert Engine().run(job(api)).bought == BATCH.run(job(api)).bought == 0
    assert not list((logs.folder / "batches").iterdir())


def test_a_coders_answers_go_to_the_coders_log(sim, job, logs):
    assert BATCH.run(job(log="coders")).complete
    assert (len(ids(logs, "coders")), ids(logs)) == (6, [])


def test_a_conversation_goes_a_turn_per_batch(sim, job, logs):
    assert BATCH.run(job(turns=("Say", "Why"))).bought == 12
    assert sim.stats()["batches"] == 2
    first = next(r for r in records_in(logs) if r.response_id == "a-3-Say")
    assert sim.times_paid("a", "Say 3.", first.response, "Why 3.") == 1


def test_a_pilot_finishes_its_conversations_and_begins_no_more(sim, job):
    summary = Engine(batch=True, limit=4).run(job(turns=("Say", "Why"), names="ab"))
    assert (summary.ended, summary.bought) == ("limit", 8)
    assert [model.done for model in summary.models.values()] == [2, 2]


@VENDORS
def test_one_can_leave_and_come_back_and_a_live_run_buys_only_the_rest(sim, job, logs, api):
    sim.configure(batch_delay=None)
    left = LEAVE.run(job(api))
    assert (left.ended, left.models["a"].in_batches) == ("batches", 6)
    assert left.reserved_usd == pytest.approx(list_batches(logs.root)[0].reserved_usd)
    assert LEAVE.run(job(api)).ended == "batches"
    live = Engine().run(job(api, size=8))
    assert (live.ended, live.bought) == ("batches", 2)
    sim.end_batches()
    assert LEAVE.run(job(api, size=8)).complete
    assert (sim.stats()["paid"], sim.stats()["batches"]) == (8, 1)


def test_adding_a_later_turn_does_not_buy_a_held_first_turn_again(sim, job):
    sim.configure(batch_delay=None)
    LEAVE.run(job())
    assert Engine().run(job(turns=("Say", "Why"))).bought == 0
    sim.configure(batch_delay=0)
    sim.end_batches()
    assert BATCH.run(job(turns=("Say", "Why"))).complete
    assert sim.stats()["paid"] == 12


@VENDORS
@pytest.mark.parametrize(
    ("owner", "step", "after"),
    [
        (Journal, "_write", False),  # the orders are on disk, and the intent is not
        (Journal, "intend", True),  # the provider has not heard of it
        (Journal, "submitted", False),  # the provider has it, and we lack its id
        (Journal, "submitted", True),
        (poller, "_record", False),  # half of the answers are logged
        (Journal, "close", False),
    ],
)
def test_a_kill_at_any_step_resumes_without_paying_twice(sim, job, logs, api, owner, step, after):
    real, calls = getattr(owner, step), []

    def dying(*args, **options):
        calls.append(step)
        if step == "_record" and len(calls) < 4:
            return real(*args, **options)
        if after:
            real(*args, **options)
        raise Killed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(owner, step, dying)
        BATCH.run(job(api, budget_usd=1))
    summary = BATCH.run(job(api, budget_usd=1))
    assert (summary.complete, summary.duplicates, summary.reserved_usd) == (True, 0, 0)
    assert (len(ids(logs)), sim.stats()["paid"], sim.stats()["batches"]) == (6, 6, 1)


@VENDORS
@pytest.mark.parametrize("kind", ["drop", "server_error", "rate_limit"])
def test_a_submission_that_goes_wrong_still_makes_one_batch(sim, job, api, kind):
    sim.configure(faults=[{"kind": kind, "at": "batch", "count": 1, "wait": 0.01}])
    assert BATCH.run(job(api)).complete
    assert (sim.stats()["paid"], sim.stats()["batches"]) == (6, 1)


@VENDORS
def test_polls_and_downloads_that_break_are_tried_again(sim, job, logs, api):
    LEAVE.run(job(api))
    sim.configure(faults=[{"kind": "cut_json", "at": "poll", "count": 3, "after": 1}])
    assert BATCH.run(job(api)).complete
    assert (len(ids(logs)), sim.stats()["paid"]) == (6, 6)


@VENDORS
@pytest.mark.parametrize("at", ["poll", "batch"])
def test_an_outage_is_waited_out(sim, job, api, at):
    sim.configure(faults=[{"kind": "overloaded", "at": at, "after": 1, "count": 9, "wait": 0.01}])
    assert BATCH.run(job(api, turns=("Say", "Why"))).ended == "complete"
    assert (sim.stats()["faults"]["overloaded"], sim.stats()["paid"]) == (9, 12)


@pytest.mark.parametrize("engine", [LEAVE, replace(BATCH, patience=0.2)])
def test_an_outage_that_outlasts_the_patience_leaves_the_batch_open(sim, job, engine):
    LEAVE.run(job())
    sim.configure(faults=[{"kind": "overloaded", "at": "poll"}])
    assert causes(engine.run(job())).keys() == {"overloaded"}
    sim.configure(faults=[])
    assert (BATCH.run(job()).bought, sim.stats()["paid"]) == (6, 6)


@VENDORS
def test_errored_and_expired_items_stay_to_do(sim, job, logs, api):
    sim.configure(
        faults=[
            {"kind": "expired", "marker": "Say 1."},
            {"kind": "server_error", "marker": "Say 2."},
        ]
    )
    summary = BATCH.run(job(api))
    assert (summary.ended, summary.done, summary.failed) == ("failed", 4, 2)
    assert causes(summary) == {"expired": 1, "server_error": 1}
    assert sorted(failure.cell_id for failure in failures_in(logs)) == ["a-1-Say", "a-2-Say"]
    sim.configure(faults=[])
    assert BATCH.run(job(api)).bought == 2


@VENDORS
def test_batches_are_split_by_count_and_by_bytes(sim, job, monkeypatch, api):
    for client in (AnthropicBatches, OpenAIBatches):
        monkeypatch.setattr(client, "max_requests", 4)
    assert BATCH.run(job(api)).complete
    assert sim.stats()["batches"] == 2
    monkeypatch.setattr(backend, "MAX_BYTES", 400)
    sim.configure(batch_max_bytes=420)
    summary = BATCH.run(job(api, size=12))
    assert summary.complete
    assert "refused" not in {batch.state for batch in list_batches(job().folder)}


@VENDORS
def test_a_provider_with_a_lower_limit_gets_smaller_batches(sim, job, api):
    sim.configure(batch_max_requests=2)
    assert BATCH.run(job(api)).complete
    assert sim.stats()["paid"] == 6


def test_a_full_queue_is_fed_as_it_empties(sim, job, monkeypatch):
    monkeypatch.setattr(OpenAIBatches, "max_requests", 2)
    full = {"kind": "rate_limit", "at": "batch", "message": "Enqueued token limit reached."}
    sim.configure(batch_delay=None, faults=[full | {"after": 1, "wait": 0.01}])
    left = LEAVE.run(job())
    assert (left.ended, left.models["a"].in_batches, left.problems) == ("batches", 2, ())
    sim.configure(batch_delay=0, faults=[])
    sim.end_batches()
    assert BATCH.run(job()).complete


@VENDORS
@pytest.mark.parametrize("turns", [("Say",), ("Say", "Why")])
def test_the_budget_holds_is_mostly_used_and_is_shared_evenly(sim, job, logs, api, turns):
    big = job(api, size=200, turns=turns, names="ab", budget_usd=0.04)
    summary = BATCH.run(big)
    assert summary.ended == "budget"
    assert 0.9 * 0.04 <= sim.stats()["bill_usd"] <= 0.04
    first, second = (model.done for model in summary.models.values())
    assert abs(first - second) <= 1
    assert len(ids(logs)) == summary.done * len(turns)
    assert BATCH.run(job(api, size=100, turns=turns, names="ab", budget_usd=1)).complete


def test_a_live_run_cannot_spend_what_a_batch_has_reserved(sim, job):
    sim.configure(batch_delay=None)
    LEAVE.run(job(size=100, budget_usd=0.01))
    assert Engine().run(job(size=100, budget_usd=0.01)).bought == 0
    sim.end_batches()
    assert 0 < sim.stats()["bill_usd"] <= 0.01


def test_an_answer_without_usage_stays_reserved(sim, job):
    sim.configure(faults=[{"kind": "no_usage", "count": 1}])
    summary = BATCH.run(job())
    assert (summary.complete, summary.cost_usd) == (True, None)
    assert summary.reserved_usd > 0


def test_a_model_that_is_refused_stops_while_the_others_go_on(sim, simulator, job):
    simulator(faults=[{"kind": "no_credit", "at": "batch"}]).env("poor")
    both = job(names="ab")
    poor = ModelSpec("poor/a", max_tokens=100, price=PRICE)
    cells = [replace(cell, model=poor) for cell in both.sources[0].cells()]
    summary = BATCH.run(
        replace(both, sources=(Source("a", poor, 6, cells.__iter__), both.sources[1]))
    )
    assert (summary.ended, summary.done, summary.reserved_usd) == ("failed", 6, 0)
    assert [(p.name, p.cause, p.stopped) for p in summary.problems] == [("a", "no_credit", True)]


def test_a_server_with_no_batch_api_is_told_apart(sim, job, monkeypatch):
    monkeypatch.setenv("LAB_BASE_URL", f"{sim.url}/nothing/v1")
    (problem,) = BATCH.run(job()).problems
    assert "without --batch" in problem.fix


@VENDORS
def test_cancelling_keeps_what_was_answered_and_frees_the_rest(sim, job, logs, api):
    sim.configure(batch_delay=None, batch_progress=0.5)
    LEAVE.run(job(api))
    (batch,) = cancel_batches(logs.root)
    assert (batch.state, batch.answered, batch.reserved_usd) == ("cancelled", 3, 0)
    assert Engine().run(job(api)).bought == 3
    assert sim.stats()["paid"] == 6


def test_cancelling_beside_a_waiting_run_leaves_the_collecting_to_it(sim, job, logs):
    sim.configure(batch_delay=None, batch_progress=0.5)
    talks = job(turns=("Say", "Why"))
    LEAVE.run(talks)
    with hold(logs, "run"):
        assert cancel_batches(logs.root)[0].open
    assert causes(BATCH.run(talks)) == {"cancelled": 3}
    assert sim.stats()["batches"] == 1


def test_a_batch_that_might_be_someone_elses_is_not_cancelled(sim, job, logs):
    sim.configure(batch_delay=None, faults=[{"kind": "drop", "at": "batch", "count": 1}])
    LEAVE.run(job("messages"))
    (batch,) = cancel_batches(logs.root)
    assert (batch.state, "until it ends" in batch.trouble) == ("unconfirmed", True)
    sim.end_batches()
    assert [batch.answered for batch in collect_batches(logs.root)] == [6]


def test_a_batch_that_the_provider_does_not_know_is_held_until_it_is_abandoned(
    sim, simulator, job, logs
):
    sim.configure(batch_delay=None)
    reserved = LEAVE.run(job()).reserved_usd
    simulator().env("lab")
    summary = BATCH.run(job())
    assert (summary.ended, summary.bought) == ("batches", 0)
    assert "--abandon" in summary.problems[0].fix
    with pytest.raises(InputError, match="no batch is named"):
        cancel_batches(logs.root, abandon=True)
    cancel_batches(logs.root, list_batches(logs.root)[0].id, abandon=True)
    summary = BATCH.run(job())
    assert (summary.complete, summary.reserved_usd) == (True, pytest.approx(reserved))


def test_lost_orders_stop_a_run_rather_than_let_it_buy_again(sim, job, logs):
    LEAVE.run(job())
    next((logs.folder / "batches").iterdir()).write_text("")
    with pytest.raises(InputError, match="missing or damaged"):
        Engine().run(job())


def test_the_commands_submit_list_and_collect_even_after_the_spec_broke(sim, batch_study, logs):
    sim.configure(batch_delay=None)
    assert "There are no batches" in panoptes("batches", "list", batch_study)
    assert "Add --batch" in panoptes("run", batch_study, "--no-wait", code=2)
    assert "waits in batches" in panoptes("run", batch_study, "--batch", "--no-wait", code=3)
    assert "3 cells wait in batches" in panoptes("status", batch_study)
    assert "running" in panoptes("batches", "collect", batch_study, code=3)
    assert "there is no batch" in panoptes("batches", "cancel", batch_study, "typo", code=2)
    sim.end_batches()
    (batch_study / "study.toml").write_text("broken = ")
    assert "ended" in panoptes("batches", "list", batch_study)
    assert "3/3" in panoptes("batches", "collect", batch_study)
    assert Counter(record.model for record in records_in(logs)) == {"lab/m": 3}


def test_the_built_in_simulators_batches_are_never_left_open(batch_study):
    (batch_study / "study.toml").write_text(STUDY.replace("lab/", "sim/"))
    assert "3 of 3 cells are done" in panoptes("run", batch_study, "--batch", "--no-wait")


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
def test_ctrl_c_leaves_the_batches_running(sim, batch_study, logs):
    sim.configure(batch_delay=None)
    command = [sys.executable, "-m", "panoptes", "run", batch_study, "--batch"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        wait_for(lambda: sim.stats()["batches"], "the batch")
        run.send_signal(signal.SIGINT)
        assert "waits in batches" in run.communicate()[0]
    assert run.returncode == 3
    sim.end_batches()
    assert "3 of 3 cells are done" in panoptes("run", batch_study, "--batch")
    assert sim.stats()["paid"] == 3


def test_a_run_that_waits_for_batches_shows_in_status_and_in_the_metrics(sim, batch_study):
    sim.configure(batch_delay=None)
    port = free_port()

    def exported(line):
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            return line in reply.read().decode().splitlines()

    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, batch_study, engine=Engine(batch=True, metrics_port=port))
        try:
            wait_for(lambda: exported('panoptes_backlog{model="m"} 3.0'), "the metrics")
            wait_for(lambda: status(batch_study).models["m"].in_batches == 3, "the batch")
            assert status(batch_study).running
        finally:
            sim.configure(batch_delay=0)
            sim.end_batches()
    assert running.result().complete
