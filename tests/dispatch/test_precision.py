"""`run --precision` is one run: one budget, one pause, and each model by itself."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import panoptes
from panoptes import Engine
from tests.support.needs import wait_for
from tests.support.rig import in_flight
from tests.support.studies import PRICED, UNLIMITED, lines, logged

CODEBOOK = """version = "1"
codes.choice = { question = "Which?", values = ["Yes", "No"] }
codes.other = { question = "Which else?", values = ["Yes", "No"] }
"""
FAMILY = """name = "f"
template = "{{ tone }} {{ flag }}. One word: yes or no?"
factors = { tone = ["calm", "rude"], flag = ["up", "down"] }
"""
RULES = "[coders.read]\nrules = { choice = {}, other = {} }\n"
JUDGE = f'[coders.judge]\nmodel = "sim/judge"\nmax_tokens = 100\n{UNLIMITED}\n{PRICED}\n'
FIRST_LOOK = 8  # two epochs of four vignettes

pytestmark = pytest.mark.sim()


def make_study(root, models="a", coders=RULES):
    root.mkdir(exist_ok=True)
    (root / "f.toml").write_text(FAMILY)
    (root / "codebook.toml").write_text(CODEBOOK)
    terms = f"max_tokens = 100\n{UNLIMITED}\n{PRICED}"
    (root / "study.toml").write_text(
        'families = ["f.toml"]\ncodebook = "codebook.toml"\nepochs = 100\nbudget_usd = 50\n'
        + "".join(f'[models.{name}]\nmodel = "sim/{name}"\n{terms}\n' for name in models)
        + f'{coders}[analysis]\nprimary = [{{ outcome = "choice=Yes", effect = "tone" }}]\n'
    )
    return root


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def is_claimed(study):
    (notice,) = panoptes.status(study).notices
    return notice.endswith("or less.")


@pytest.fixture
def held(sim, tmp_path):
    """A run whose first look's calls are all in flight, and stay so until they are let go."""
    sim.configure(hold=True)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(panoptes.run, make_study(tmp_path), precision=0.15)
        try:
            in_flight(sim, FIRST_LOOK)
            wait_for(lambda: panoptes.status(tmp_path).running, "the run's figures")
            yield running
        finally:
            sim.configure(hold=False)
            if not running.done():
                panoptes.stop(tmp_path)


def test_a_cap_that_is_lowered_during_one_look_holds_for_the_next(held, sim, tmp_path):
    edit(tmp_path / "study.toml", "budget_usd = 50", "budget_usd = 0.002")
    wait_for(lambda: panoptes.status(tmp_path).budget_usd == 0.002, "the run to see it")
    sim.configure(hold=False)
    assert (held.result().ended, held.result().complete) == ("budget", False)
    assert sim.stats()["bill_usd"] <= 0.002


def test_a_pause_outlasts_a_look(held, sim, tmp_path):
    panoptes.pause(tmp_path)
    wait_for(lambda: panoptes.status(tmp_path).paused, "the pause")
    sim.configure(hold=False)
    wait_for(lambda: logged(tmp_path) == FIRST_LOOK, "the first answers")
    wait_for(lambda: panoptes.status(tmp_path).models["a"].binds == "pause", "the next stretch")
    assert sim.stats()["requests"] == FIRST_LOOK
    panoptes.resume(tmp_path)
    assert held.result().ended == "complete"
    assert len(list((tmp_path / "logs/runs").glob("*.json"))) == 1


def test_a_stop_during_a_looks_last_calls_ends_the_run(held, sim, tmp_path):
    panoptes.stop(tmp_path)
    wait_for(lambda: panoptes.status(tmp_path).stopping, "the run to see it")
    sim.configure(hold=False)
    assert (held.result().ended, logged(tmp_path)) == ("interrupted", FIRST_LOOK)


def test_one_models_trouble_stops_no_other_and_a_failed_cell_stops_none(sim, tmp_path):
    unknown = {"kind": "unknown_model", "model": "gone"}
    sim.configure(faults=[unknown, {"kind": "context_overflow", "model": "b", "marker": "rude up"}])
    summary = panoptes.run(make_study(tmp_path, ["a", "b", "gone"]), precision=0.3)
    assert summary.ended == "failed"
    assert {(each.name, each.stopped) for each in summary.problems} == {
        ("gone", True),
        ("b", False),
    }
    assert summary.models["a"].done == summary.models["a"].planned > FIRST_LOOK
    assert summary.models["b"].done > FIRST_LOOK
    assert (summary.models["gone"].done, summary.models["gone"].planned) == (0, 400)


def test_a_simulated_coder_does_not_decide_when_a_real_model_stops(tmp_path):
    study = make_study(tmp_path, coders=JUDGE)
    edit(study / "study.toml", "sim/a", "lab/a")
    with pytest.raises(panoptes.InputError, match="not simulated"):
        panoptes.run(study, precision=0.15)


def test_a_coder_that_cannot_work_buys_no_further_epochs(sim, tmp_path):
    sim.configure(faults=[{"kind": "unknown_model", "model": "judge"}])
    summary = panoptes.run(make_study(tmp_path, coders=JUDGE), precision=0.15)
    assert (summary.ended, logged(tmp_path)) == ("failed", FIRST_LOOK)
    assert [problem.name for problem in summary.problems] == ["judge"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"answer": "Perhaps."}, "no_interval"),
        ({"faults": [{"kind": "empty", "rate": 0.5}]}, "out_of_reach"),
    ],
)
def test_epochs_are_not_bought_for_want_of_codes(sim, tmp_path, settings, cause):
    sim.configure(**settings)
    summary = panoptes.run(make_study(tmp_path), precision=0.05)
    assert (summary.ended, summary.problems[0].cause) == ("imprecise", cause)
    assert summary.bought <= 4 * 32


@pytest.mark.parametrize("coders", [RULES, JUDGE], ids=["rule", "model"])
def test_batches_that_are_left_each_day_stop_where_the_answers_end(sim, tmp_path, coders):
    sim.configure(batch_delay=None)
    study, engine = make_study(tmp_path, coders=coders), Engine(batch=True, wait=False)
    for _ in range(20):
        summary = panoptes.run(study, precision=0.3, engine=engine)
        if summary.ended != "batches":
            break
        assert panoptes.run(study, precision=0.3, engine=engine).bought == 0
        sim.end_batches()
    (stop,) = lines(study, "stops")
    assert (summary.ended, summary.done) == ("complete", 4 * stop["epochs"])
    assert set(Counter(line["vignette_id"] for line in lines(study)).values()) == {stop["epochs"]}
    assert sim.stats()["paid"] == logged(study) + len(lines(study, "coders"))


def test_a_fleet_serves_every_look_and_the_coder_in_one_run(fleet, sim, tmp_path):
    study, endings = make_study(tmp_path / "study", "ab", JUDGE), []
    fleet.workers()
    engine = Engine(broker=fleet.url, watch=lambda now: endings.append(getattr(now, "ended", None)))
    summary = panoptes.run(study, precision=0.3, engine=engine)
    assert list(filter(None, endings)) == [summary.ended] == ["complete"]
    assert logged(study) == len(lines(study, "coders")) == summary.done > 2 * FIRST_LOOK


def test_a_change_to_what_was_measured_withdraws_the_claim_and_buys_nothing(sim, tmp_path):
    study = make_study(tmp_path)
    panoptes.run(study, precision=0.3)
    for name, old, new, stands in [
        ("study.toml", "choice=Yes", "other=Yes", False),
        ("study.toml", 'effect = "tone"', 'effect = "flag"', False),
        ("study.toml", "choice = {}", 'choice = { pick = "first" }', False),
        ("study.toml", "[analysis]", '[analysis]\ncluster = "vignette"', False),
        ("codebook.toml", '"Which?"', '"Does it agree?"', False),
        ("codebook.toml", '"Which?"', '"Which?", label = "the choice"', True),
        ("codebook.toml", "Which else?", "And then?", True),
        ("study.toml", "other = {}", 'other = { pick = "first" }', True),
        ("study.toml", "budget_usd = 50", "budget_usd = 60", True),
    ]:
        edit(study / name, old, new)
        assert (is_claimed(study), panoptes.run(study).bought) == (stands, 0), new
        edit(study / name, new, old)
    edit(study / "study.toml", "choice=Yes", "other=Yes")
    assert panoptes.run(study, precision=0.3).ended == "complete"
    assert is_claimed(study)


def test_a_run_that_goes_past_a_stop_and_is_cut_leaves_no_claim(sim, tmp_path):
    study = make_study(tmp_path)
    stopped = panoptes.run(study, precision=0.3)
    edit(study / "study.toml", "budget_usd = 50", f"budget_usd = {stopped.cost_usd + 0.002}")
    assert panoptes.run(study, precision=0.12).ended == "budget"
    assert stopped.done < logged(study) == panoptes.status(study).done
    assert not is_claimed(study)
    assert panoptes.status(study).planned < 400


def test_a_stop_of_release_0_2_holds_and_its_claim_too_until_the_test_changes(tmp_path):
    study = shutil.copytree(Path(__file__).parents[1] / "release/study-0.2/gauge", tmp_path / "s")
    planned = panoptes.status(study).planned
    assert is_claimed(study)
    edit(study / "study.toml", "[analysis]", '[analysis]\ncluster = "vignette"')
    assert (is_claimed(study), panoptes.status(study).planned) == (False, planned)
