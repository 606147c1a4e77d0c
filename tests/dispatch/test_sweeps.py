"""What a run buys, and what it does when a provider fails. All on the embedded engine."""

import asyncio
import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from panoptes.api.runs import run, status
from panoptes.core.calls import ModelResponse
from panoptes.core.errors import InputError
from panoptes.core.sources import Source
from panoptes.dispatch import queues, retries
from panoptes.dispatch.engine import Engine
from panoptes.generation.plan import plan
from panoptes.study.folder import open_study
from tests.support.needs import free_port, wait_for
from tests.support.studies import UNLIMITED, assert_each_once, lines, logged, make_study

TWO_TURNS = 'follow_ups = ["And why, in case {{ n }}?"]'


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch):
    for module in (retries, queues):
        monkeypatch.setattr(module, "backoff_s", lambda attempts: 0.01)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("api", ["messages", "chat", "responses"])
def test_each_cell_is_bought_once_and_a_rerun_buys_nothing(sim, tmp_path, api):
    sim.env("lab", api)
    study = make_study(tmp_path, 6, {"lab/a": f'api = "{api}"\n{UNLIMITED}'}, top="epochs = 2")
    summary = run(study)
    assert (summary.ended, summary.bought, summary.complete) == ("complete", 12, True)
    assert Counter(line["epoch"] for line in lines(study)) == {0: 6, 1: 6}
    assert {(line["api"], line["origin"]) for line in lines(study)} == {(api, "simulated")}
    assert "SIMULATED" in summary.notices[0]
    assert "SIMULATED" in status(study).notices[0]

    assert run(study).bought == 0
    assert sim.stats()["paid"] == 12


def test_an_edit_buys_only_what_it_changes_and_undoing_it_buys_nothing(sim, tmp_path):
    study = make_study(tmp_path, 5, top="epochs = 1")
    assert run(study).bought == 5
    edit(study / "study.toml", "epochs = 1", "epochs = 2")
    assert run(study).bought == 5
    edit(
        study / "study.toml", "[models.a]", f'[models.b]\nmodel = "sim/b"\n{UNLIMITED}\n[models.a]'
    )
    assert {name: m.bought for name, m in run(study).models.items()} == {"a": 0, "b": 10}
    edit(study / "family.toml", "Question", "Puzzle")
    assert run(study).bought == 20
    edit(study / "family.toml", "Puzzle", "Question")
    assert run(study).bought == 0
    assert_each_once(study, 40)


@pytest.mark.parametrize(
    "kind", ["server_error", "overloaded", "rate_limit", "error_in_200", "html"]
)
def test_a_passing_failure_is_retried_and_never_logged_as_an_answer(sim, tmp_path, kind):
    sim.configure(answer="fine", faults=[{"kind": kind, "count": 2, "marker": "3.", "wait": 0.01}])
    study = make_study(tmp_path, 5)
    assert run(study).models["a"].retries == 2
    assert {line["response"] for line in lines(study)} == {"fine"}
    assert {line["params"]["n"]: line["attempts"] for line in lines(study)}[3] == 3
    assert sim.stats()["paid"] == 5


@pytest.mark.parametrize(
    ("kind", "attempts"),
    [
        ("server_error", 6),
        ("cut_json", 3),
        ("context_overflow", 1),
    ],
)
def test_attempts_are_bounded_and_a_rerun_tries_only_what_failed(sim, tmp_path, kind, attempts):
    sim.configure(faults=[{"kind": kind, "marker": "Question 3."}])
    study = make_study(tmp_path, 5)
    summary = run(study)
    assert (summary.ended, summary.done, summary.failed) == ("failed", 4, 1)
    assert sim.stats()["faults"] == {kind: attempts}
    assert (status(study).done, status(study).failed) == (4, 1)

    sim.configure(faults=[])
    assert run(study).bought == 1
    assert status(study).failed == 0
    assert_each_once(study, 5)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("refusal", "refusal"), ("blocked", "blocked"), ("truncated", "max_tokens"), ("empty", "end")],
)
def test_a_refusal_or_a_cut_answer_is_a_datum(sim, tmp_path, kind, reason):
    sim.configure(faults=[{"kind": kind}])
    assert run(make_study(tmp_path, 2)).complete
    assert [line["stop_reason"] for line in lines(tmp_path)] == [reason] * 2


@pytest.mark.parametrize(
    ("fault", "stopped"),
    [
        ({"kind": "no_credit"}, {"a", "b"}),
        ({"kind": "bad_key"}, {"a", "b"}),
        ({"kind": "unknown_model", "model": "a"}, {"a"}),
        ({"kind": "refused_option", "model": "a"}, {"a"}),
        ({"kind": "rate_limit", "model": "a", "wait": 7200}, {"a"}),
        ({"kind": "server_error", "model": "a"}, {"a"}),
    ],
    ids=lambda value: value["kind"] if isinstance(value, dict) else "",
)
def test_a_hopeless_failure_stops_its_provider_or_model_and_no_other(
    sim, simulator, tmp_path, fault, stopped
):
    broken = simulator(faults=[fault], answer_chars=9, key="sk-never-shown-anywhere")
    broken.env("lab")
    study = make_study(tmp_path, 100, dict.fromkeys(["lab/a", "lab/b", "sim/c"], UNLIMITED))
    summary = run(study, engine=Engine(concurrency=4))
    assert {problem.name for problem in summary.problems if problem.stopped} == stopped
    assert {name for name, m in summary.models.items() if m.done < 100} == stopped
    assert summary.failed < 40
    assert "sk-never" not in repr(summary) + json.dumps(lines(study, "failures"))


def test_a_server_that_is_not_there_stops_its_provider_after_a_few_tries(tmp_path):
    os.environ["LAB_BASE_URL"] = f"http://127.0.0.1:{free_port()}/v1"
    (problem,) = run(make_study(tmp_path, 500, {"lab/a": ""})).problems
    assert (problem.cause, problem.stopped) == ("unreachable", True)
    assert "LAB_BASE_URL" in problem.fix
    assert {line["attempts"] for line in lines(tmp_path, "failures")} == {3}


@pytest.mark.parametrize(
    "reply",
    [
        lambda: ModelResponse("fine", "no such reason", None),
        lambda: ModelResponse("half a pair: \ud83d", "end", None),
        lambda: {}["sk-a-key-in-an-exception"],
    ],
)
def test_a_faulty_client_fails_its_cells_and_damages_no_log(sim, tmp_path, monkeypatch, reply):
    client = SimpleNamespace(complete=lambda request: reply())
    plugin = SimpleNamespace(load=lambda: lambda model: client)
    monkeypatch.setattr("panoptes.providers.client.plugin_for", lambda provider: plugin)
    (problem,) = run(make_study(tmp_path, 2)).problems
    assert (problem.cause, problem.cells, logged(tmp_path)) == ("client_fault", 2, 0)
    assert "sk-a-key" not in problem.message


def test_a_missing_key_is_refused_before_any_call_or_file(sim, tmp_path):
    study = make_study(tmp_path, 3, {"sim/a": "", "anthropic/b": ""})
    with pytest.raises(InputError, match="ANTHROPIC_API_KEY"):
        run(study)
    assert sim.stats()["requests"] == 0
    assert not (study / "logs").exists()


@pytest.mark.parametrize(
    ("hindrance", "binds"),
    [
        ("limits = { requests_per_minute = 6 }", "requests"),
        ("limits = { tokens_per_minute = 600 }", "tokens"),
        ("limits = { requests_per_minute = 6e6, concurrency = 1 }", "concurrency"),
        (UNLIMITED, "workers"),
    ],
)
def test_a_slow_or_throttled_model_holds_up_no_other(sim, tmp_path, hindrance, binds):
    sim.configure(models={"slow": {"hold": True}})
    study = make_study(tmp_path, 60, {"sim/slow": hindrance, "sim/fast": UNLIMITED})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, study, engine=Engine(concurrency=8))
        try:
            wait_for(lambda: logged(study) == 60, "the fast model to finish")
            wait_for(lambda: status(study).models["slow"].binds == binds, f"{binds} to bind")
            assert status(study).running
        finally:
            sim.configure(models={"slow": {"hold": False}})
            (study / "logs/responses.jsonl").unlink()  # ends the run, which no signal can reach
        assert "moved, replaced or deleted while in use" in str(running.exception())


def test_a_failed_second_turn_never_buys_the_first_again(sim, tmp_path):
    sim.configure(answer=None, answer_chars=None, record=True)
    lost = {"kind": "drop", "marker": "case 1?", "count": 1}
    sim.configure(faults=[lost, {"kind": "server_error", "marker": "case 2?"}])
    study = make_study(tmp_path, 4, family=TWO_TURNS)
    assert run(study).done == 3
    sim.configure(faults=[])
    assert run(study).bought == 1

    assert_each_once(study, 8)
    assert [sim.times_paid("a", f"Question {n}.") for n in range(4)] == [1] * 4
    first = next(line for line in lines(study) if line["prompt"] == "Question 2.")
    sent = [message["content"] for message in sim.recorded()[-1]["body"]["messages"]]
    assert sent == ["Question 2.", first["response"], "And why, in case 2?"]


def test_a_torn_tail_is_set_aside_and_its_cell_bought_again(sim, tmp_path):
    study = make_study(tmp_path, 4)
    run(study)
    log = study / "logs/responses.jsonl"
    *whole, last = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join(whole) + last[:50])
    assert status(study).done == 3
    assert run(study).bought == 1
    assert log.read_bytes().startswith(b"".join(whole))
    assert [path.read_bytes() for path in (study / "logs/set-aside").iterdir()] == [last[:50]]
    assert_each_once(study, 4)


def test_a_line_that_lacks_only_its_newline_is_kept(sim, tmp_path):
    study = make_study(tmp_path, 4)
    run(study)
    log = study / "logs/responses.jsonl"
    log.write_bytes(log.read_bytes()[:-1])
    assert run(study).bought == 0
    assert_each_once(study, 4)


def test_a_run_records_its_specs_and_versions(sim, tmp_path):
    study = make_study(tmp_path, 1)
    run(study)
    record = json.loads((study / f"logs/runs/{lines(study)[0]['run_id']}.json").read_text())
    copy = study / f"logs/runs/specs/{record['specs']['family.toml']}.toml"
    assert copy.read_bytes() == (study / "family.toml").read_bytes()
    assert record["ended_at"]
    assert {"panoptes", "openai", "anthropic"} <= record["versions"].keys()


def test_sim_models_need_no_server_and_a_notebook_can_run_them(tmp_path):
    async def cell():
        return run(make_study(tmp_path, 3))

    assert asyncio.run(cell()).complete
    assert "SIM_BASE_URL" not in os.environ


def test_a_quota_does_not_hold_up_the_other_models_of_its_pool(sim, tmp_path):
    models = dict.fromkeys(["sim/a", "sim/b"], 'pool = "lab"')
    study = make_study(tmp_path, 30, models, top="[pools.lab]\nrequests_per_minute = 6000")
    sim.configure(faults=[{"kind": "rate_limit", "model": "a", "wait": 3600}])
    summary = run(study)
    assert {name: model.done for name, model in summary.models.items()} == {"a": 0, "b": 30}


def test_a_duplicate_answer_ends_its_cell(sim, tmp_path):
    study = open_study(make_study(tmp_path, 2))
    (source,) = plan(study)
    twice = Source(source.name, source.model, 4, lambda: iter([*source.cells(), *source.cells()]))

    def watch(progress):
        assert progress.duplicates <= 2

    assert Engine(watch=watch).run(study.job((twice,))).complete
    assert_each_once(tmp_path, 2)


def test_an_empty_answer_ends_its_conversation_and_is_counted(sim, tmp_path):
    sim.configure(faults=[{"kind": "empty", "marker": "Question 3."}])
    study = make_study(tmp_path, 5, family='follow_ups = ["Why?", "Sure?"]')
    for progress in (run(study), run(study), status(study)):
        assert (progress.done, progress.models["a"].ended_early) == (5, 1)
    assert len(lines(study)) == sim.stats()["requests"] == 4 * 3 + 1
