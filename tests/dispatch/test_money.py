"""Estimates, pilots and the cap, against the simulator's own bill."""

import os
from collections import Counter

import pytest

from panoptes.api.runs import estimate, run, status
from panoptes.core.errors import InputError
from panoptes.dispatch import queues
from panoptes.dispatch.engine import Engine
from tests.providers.canned import good, serving
from tests.support.needs import wait_for
from tests.support.rig import in_flight
from tests.support.studies import PRICED, UNLIMITED, lines, logged, make_study

MODEL = f"max_tokens = 100\n{UNLIMITED}\n{PRICED}"
EACH = 0.00051  # about what the simulator bills for a call here


def set_budget(study, usd):
    path = study / "study.toml"
    kept = [line for line in path.read_text().splitlines() if "budget_usd" not in line]
    path.write_text("\n".join([f"budget_usd = {usd}", *kept]))


def test_a_dry_run_calls_nothing_and_a_pilot_makes_it_exact(sim, tmp_path):
    limited = f"max_tokens = 400\nlimits = {{ requests_per_minute = 60_000 }}\n{PRICED}"
    study = make_study(tmp_path, 100, {"sim/a": limited})
    guess = estimate(study).models["a"]
    assert (guess.to_do, guess.done, guess.measured) == (100, 0, False)
    assert guess.seconds == pytest.approx(0.1)
    assert sim.stats()["requests"] == 0
    assert not (study / "logs").exists()

    assert run(study, engine=Engine(limit=10)).ended == "limit"
    piloted, before = estimate(study).models["a"], sim.stats()["bill_usd"]
    assert (piloted.to_do, piloted.done, piloted.measured) == (90, 10, True)
    run(study)
    rest = sim.stats()["bill_usd"] - before
    assert piloted.expected_usd == pytest.approx(rest, rel=0.02)
    assert rest < piloted.worst_usd < guess.worst_usd
    assert status(study).cost_usd == pytest.approx(sim.stats()["bill_usd"])


def test_a_bill_beyond_the_worst_case_is_what_later_calls_reserve(tmp_path):
    billed = good("chat", usage={"prompt_tokens": 10, "completion_tokens": 2, "cost": 0.3})
    study = make_study(tmp_path, 10, {"openrouter/m": MODEL}, top="budget_usd = 1")
    with serving() as server:
        os.environ |= {"OPENROUTER_BASE_URL": server.url, "OPENROUTER_API_KEY": "key"}
        server.act = lambda handler: handler.say(billed)
        first, rest = run(study, engine=Engine(limit=1)), run(study)
    assert "more than its worst case" in " ".join(first.notices)
    assert (rest.ended, rest.done, rest.cost_usd) == ("budget", 3, pytest.approx(0.9))
    assert [line["billed_usd"] for line in lines(study)] == [0.3] * 3


def test_a_pilot_spreads_over_the_models_and_one_model_can_run_alone(sim, tmp_path):
    study = make_study(tmp_path, 10, dict.fromkeys(["sim/a", "sim/b", "sim/c"], UNLIMITED))
    pilot = run(study, engine=Engine(limit=7))
    assert sorted(model.bought for model in pilot.models.values()) == [2, 2, 3]
    assert run(study, models=["b"]).complete
    assert run(study).complete
    assert sim.stats()["paid"] == 30
    with pytest.raises(InputError, match='no model "bb"'):
        run(study, models=["bb"])


def test_declining_buys_nothing(sim, tmp_path):
    shown = []
    summary = run(make_study(tmp_path, 5, {"sim/a": MODEL}), engine=Engine(confirm=shown.append))
    assert (summary.ended, shown[0].to_do, sim.stats()["requests"]) == ("interrupted", 5, 0)


def test_an_unknown_price_is_not_free_and_no_budget_can_hold_it(sim, tmp_path):
    sim.env("lab")
    study = make_study(tmp_path, 2, {"lab/a": UNLIMITED, "sim/b": MODEL})
    assert estimate(study).expected_usd is None
    summary = run(study, engine=Engine(limit=2))
    assert (summary.cost_usd, summary.models["a"].cost_usd) == (None, None)
    assert summary.models["b"].cost_usd > 0
    set_budget(study, 5)
    with pytest.raises(InputError, match="price of lab/a is unknown"):
        run(study)


@pytest.mark.parametrize("turns", ["", 'follow_ups = ["Why {{ n }}?"]'], ids=["one", "two"])
def test_the_cap_is_nearly_used_never_passed_and_leaves_the_design_balanced(sim, tmp_path, turns):
    sim.configure(models={"slow": {"latency": 0.05}})
    models = {"sim/fast": MODEL, "sim/slow": MODEL}
    study = make_study(tmp_path, 10, models, top="epochs = 30", family=turns)
    for budget in (120 * EACH, 200 * EACH):
        set_budget(study, budget)
        assert run(study).ended == "budget"
        assert 0.9 * budget <= sim.stats()["bill_usd"] <= budget
        cells = Counter(
            (line["model"], line["vignette_id"]) for line in lines(study) if not line["turn"]
        )
        done = [[n for (model, _), n in cells.items() if model == name] for name in models]
        assert all(len(counts) == 10 and max(counts) - min(counts) <= 1 for counts in done)
        assert abs(sum(done[0]) - sum(done[1])) <= 3
    assert run(study).bought == 0
    set_budget(study, 10)
    assert run(study).complete
    assert status(study).reserved_usd == 0


@pytest.mark.parametrize("kind", ["drop", "cut_json", "no_usage"])
def test_calls_whose_bill_we_never_see_stay_reserved(sim, tmp_path, kind, monkeypatch):
    monkeypatch.setattr(queues, "backoff_s", lambda attempts: 0.01)
    sim.configure(faults=[{"kind": kind, "rate": 0.4}], answer_chars=400)
    study = make_study(tmp_path, 200, {"sim/a": MODEL}, top=f"budget_usd = {100 * EACH}")
    for _ in range(2):
        summary = run(study)
        assert summary.ended == "budget"
        assert sim.stats()["bill_usd"] <= 100 * EACH
    assert status(study).reserved_usd == pytest.approx(summary.reserved_usd)
    assert summary.reserved_usd >= sim.stats()["faults"][kind] * 100 * 10e-6


def test_the_cap_holds_through_kills_and_a_lost_redis(fleet, sim, tmp_path):
    budget = 200 * 2 * EACH
    study = make_study(tmp_path / "study", 500, {"sim/a": MODEL}, top=f"budget_usd = {budget}")
    sim.configure(hold=True, answer_chars=400)  # each answer costs its worst case, nearly
    (doomed,) = fleet.workers(1, "--concurrency=20")
    killed = fleet.run(study)
    in_flight(sim, 20)
    assert lines(study, "spend")[-1]["ceiling_usd"] >= sim.stats()["bill_usd"]
    for process in (killed, doomed):
        process.kill()
    fleet.redis.flushall()

    sim.configure(hold=False, latency=0.1)
    fleet.workers(2, "--concurrency=10")
    rerun = fleet.run(study)
    wait_for(lambda: logged(study) > 20, "answers")
    fleet.redis.flushall()
    assert "The budget is reached" in rerun.exits(3)
    assert sim.stats()["bill_usd"] <= budget
    after = status(study)
    assert sim.stats()["bill_usd"] <= after.cost_usd + after.reserved_usd <= budget


def test_the_budget_counts_earlier_answers_that_are_sent_back_as_input(sim, tmp_path):
    sim.configure(answer_chars=4000, price={"input": 100, "output": 1})
    model = f"max_tokens = 1000\n{UNLIMITED}\nprice = {{ input = 100, output = 1 }}"
    turns = 'follow_ups = ["Why?", "Sure?"]'
    study = make_study(tmp_path, 40, {"sim/a": model}, top="budget_usd = 3", family=turns)
    assert run(study).ended == "budget"
    assert 1.5 < sim.stats()["bill_usd"] <= 3
    assert set(Counter(line["vignette_id"] for line in lines(study)).values()) == {3}
