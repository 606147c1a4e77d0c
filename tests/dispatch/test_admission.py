"""Conversations under a cap: it is hard, it can be used, and a crash costs little of it."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import panoptes
from panoptes import Engine
from panoptes.dataset.snapshot import load_snapshot
from panoptes.generation.history import HistorySize
from panoptes.study.log_index import AnswerIndex
from tests.providers.canned import good, serving
from tests.support.needs import wait_for
from tests.support.rig import in_flight
from tests.support.studies import PRICED, UNLIMITED, lines, make_study

MODEL = f"{UNLIMITED}\n{PRICED}"  # with the default max_tokens, as with the default max_bytes
CENT_A_CALL = f"max_tokens = 100\n{UNLIMITED}\nprice = {{ input = 0, output = 100 }}"


def talk(rounds, more=""):
    reply = "You said {{ answers[-1].text }}."
    return f'follow_ups = [{{ template = "{reply}", repeat = {rounds - 1}{more} }}]'


def set_budget(study, usd):
    path = study / "study.toml"
    kept = [line for line in path.read_text().splitlines() if "budget_usd" not in line]
    path.write_text("\n".join([f"budget_usd = {usd}", *kept]))


def turns_played(study):
    return sorted(Counter(line["vignette_id"] for line in lines(study)).values())


@pytest.mark.parametrize("batch", [False, True], ids=["live", "batch"])
def test_a_cap_a_little_above_the_real_cost_buys_everything(sim, tmp_path, batch):
    sim.configure(answer="Yes")
    free = make_study(tmp_path / "free", 12, {"sim/a": MODEL}, family=talk(4))
    cost = panoptes.run(free, engine=Engine(batch=batch)).cost_usd
    one_long_answer = 1024 * 10e-6
    study = make_study(tmp_path / "capped", 12, {"sim/a": MODEL}, family=talk(4))
    set_budget(study, cap := 1.2 * cost + 1.1 * one_long_answer)
    assert panoptes.estimate(study).worst_usd > 100 * cap
    assert panoptes.run(study, engine=Engine(batch=batch)).ended == "complete"


def test_conversations_that_end_long_before_they_might_are_admitted_by_what_they_cost(
    sim, tmp_path
):
    sim.configure(answer="Yes")
    family = talk(300, ', when = "answers | length < 2"')
    study = make_study(tmp_path, 30, {"sim/a": MODEL}, top="budget_usd = 0.05", family=family)
    assert panoptes.run(study, engine=Engine(limit=1)).ended == "limit"
    assert panoptes.run(study).ended == "complete"


def test_a_conversation_that_the_cap_cuts_is_not_done_and_is_resumed(tmp_path):
    study = make_study(tmp_path, 3, {"lab/a": CENT_A_CALL}, family=talk(10))
    set_budget(study, 0.065)
    with serving() as server:
        os.environ["LAB_BASE_URL"] = server.url
        server.reply(good("chat", usage={"prompt_tokens": 10, "completion_tokens": 100}))
        summary = panoptes.run(study)
        assert (summary.ended, summary.done, turns_played(study)) == ("budget", 0, [6])
        assert sum(gap.unrun for gap in load_snapshot(study).gaps()) == 3
        set_budget(study, 0.105)
        assert (panoptes.run(study).done, turns_played(study)) == (1, [10])
        assert len(server.seen) == 10


def test_when_the_cap_is_lowered_some_conversations_are_finished_rather_than_none(sim, tmp_path):
    sim.configure(hold=True, answer_chars=400)
    study = make_study(tmp_path, 20, {"sim/a": CENT_A_CALL}, top="budget_usd = 50", family=talk(5))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(panoptes.run, study)
        try:
            in_flight(sim, 20)
            wait_for((study / "derived/live.json").exists, "the run's figures")
            set_budget(study, 0.61)  # the first turns, and half of the rest
            wait_for(lambda: "0.61" in (study / "derived/live.json").read_text(), "the run")
        finally:
            sim.configure(hold=False)
    assert running.result().cost_usd <= 0.61
    assert running.result().done >= 9


def test_a_conversation_that_waits_to_try_again_does_not_pass_for_a_spent_budget(
    sim, tmp_path, monkeypatch
):
    monkeypatch.setattr("panoptes.dispatch.queues.backoff_s", lambda attempts: 0.3)
    sim.configure(answer="Yes", faults=[{"kind": "drop", "after": 1, "count": 1}])
    study = make_study(tmp_path, 3, {"sim/a": MODEL}, top="budget_usd = 0.05", family=talk(4))
    assert panoptes.run(study).ended == "complete"


def test_a_slow_limit_keeps_calls_that_would_only_wait_off_the_disk(sim, tmp_path):
    slow = CENT_A_CALL.replace(UNLIMITED, "limits = { requests_per_minute = 60 }")
    study = make_study(tmp_path, 300, {"sim/a": slow}, top="budget_usd = 50")
    panoptes.run(study, engine=Engine(watch=lambda now: now.running and panoptes.stop(study)))
    assert max(line["ceiling_usd"] for line in lines(study, "spend")) < 0.4


def test_the_disk_reserves_the_calls_in_flight_and_not_the_turns_after_them(sim, tmp_path):
    sim.configure(hold=True)
    study = make_study(tmp_path, 4, {"sim/a": CENT_A_CALL}, top="budget_usd = 50", family=talk(9))
    with ThreadPoolExecutor() as pool:
        pool.submit(panoptes.run, study)
        try:
            in_flight(sim, 4)
            reserved = panoptes.status(study).reserved_usd
            panoptes.stop(study)
        finally:
            sim.configure(hold=False)
    assert 0.04 <= reserved <= 0.0501


@pytest.mark.parametrize("scripted", [False, True], ids=["reacting", "scripted"])
def test_a_call_takes_no_more_work_for_having_many_turns_around_it(
    sim, tmp_path, monkeypatch, scripted
):
    work = Counter()

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: work.update([name]) or real(*args))

    count(HistorySize, "bound")
    count(AnswerIndex, "record")
    monkeypatch.setattr("panoptes.dispatch.engine.TICK_S", 0.002)
    for rounds in (10, 40):
        family = f"follow_ups = {['Why?'] * (rounds - 1)}" if scripted else talk(rounds)
        study = make_study(tmp_path / str(rounds), 1, {"sim/a": MODEL}, family=family)
        set_budget(study, 50)
        work.clear()
        assert panoptes.run(study).bought == rounds
        assert max(work.values()) <= 9 * rounds
