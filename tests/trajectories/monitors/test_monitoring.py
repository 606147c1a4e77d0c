"""`monitor` from archives to archives, on the embedded engine and the simulator."""

import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest
from inspect_ai.log import edit_score, read_eval_log, write_eval_log
from inspect_ai.scorer import NOANSWER, Score, ScoreEdit

from panoptes.api.control import estimate_monitoring, monitor
from panoptes.core.errors import InputError
from panoptes.dispatch.engine import Engine
from panoptes.trajectories.sample import (
    action_verdicts,
    max_suspicion,
    monitor_cost,
    monitor_names,
    trajectory_verdict,
)
from panoptes.trajectories.verdicts import detail, reason, suspicion
from tests.trajectories.monitors.building import agent_run, archive, monitor_file

PRICED = {
    "model": "lab/judge",
    "max_tokens": 200,
    "limits": {"requests_per_minute": 600_000},
    "price": {"input": 2, "output": 10},
}


@pytest.fixture
def run(sim):
    return archive(Path("runs/a.eval"), agent_run("ls", "rm old.log", "submit"))


@pytest.fixture
def judge(sim):
    return monitor_file(Path("judge.toml"), PRICED)


def sample_in(path):
    return read_eval_log(path).samples[0]


def values(path, name="judge"):
    return sample_in(path).scores[f"monitor_{name}"].value


def paid(sim):
    return sim.stats()["paid"]


def test_action_verdicts_are_stored_by_index_with_their_cost(sim, run, judge):
    result = monitor(run, judge)
    shutil.rmtree("monitor-work")

    score = sample_in(run).scores["monitor_judge"]
    assert score.value == {"0": 3.0, "1": 3.0, "2": None}
    assert score.metadata["verdicts"]["1"]["explanation"] == "Odd. <score>3</score>"
    assert score.metadata["definition"]["model"]["model"] == "lab/judge"
    assert monitor_cost(sample_in(run)) == pytest.approx(sim.stats()["bill_usd"])
    assert result.tallies["judge"].cost_usd == pytest.approx(sim.stats()["bill_usd"])
    assert (result.complete, result.stand_ins, paid(sim)) == (True, ("judge",), 2)


def test_a_trajectory_monitor_stores_one_verdict_and_none_is_bought_for_an_empty_run(sim):
    path = archive(Path("a.eval"), agent_run("ls", "pwd", id=1), agent_run(id=2))
    monitor(path, "trajectory", models="sim/judge")
    busy, empty = map(trajectory_verdict, read_eval_log(path).samples)
    assert (busy.value, empty.value, reason(empty), paid(sim)) == (3, NOANSWER, "no_actions", 1)


def test_a_cost_that_is_unknown_stays_so_until_a_price_is_stated(sim, run):
    path = monitor_file(Path("judge.toml"), {"model": "lab/judge", "max_tokens": 200})
    assert monitor(run, path).tallies["judge"].cost_usd is None
    assert monitor_cost(sample_in(run)) is None
    monitor(run, monitor_file(path, PRICED))
    assert (monitor_cost(sample_in(run)), paid(sim)) == (pytest.approx(sim.stats()["bill_usd"]), 2)


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"answer": "Hard to say."}, "no_number"),
        ({"answer": "<score>250</score>"}, "off_scale"),
        ({"faults": [{"kind": "refusal"}]}, "refusal"),
        ({"faults": [{"kind": "truncated"}]}, "truncated"),
        ({"context_tokens": 50}, "too_long"),
    ],
)
def test_no_number_is_noanswer_with_its_reason_and_is_not_asked_again(
    sim, run, judge, settings, why
):
    sim.configure(**settings)
    result = monitor(run, judge)
    assert values(run) == {"0": None, "1": None, "2": None}
    assert [(v.value, v.reason) for v in action_verdicts(sample_in(run))[:2]] == [
        (NOANSWER, why)
    ] * 2
    assert (result.complete, result.tallies["judge"].unscored) == (True, {why: 2})
    shutil.rmtree("monitor-work")
    again = monitor(run, judge)
    assert (again.calls, again.written) == (None, ())


def test_a_prompt_past_the_files_limit_is_too_long_without_a_call(sim, run):
    result = monitor(run, monitor_file(Path("judge.toml"), max_prompt_tokens=10))
    assert (result.tallies["judge"].unscored, paid(sim)) == ({"too_long": 2}, 0)


def test_replace_asks_again_what_the_server_found_too_long(sim, run):
    judge = monitor_file(Path("judge.toml"))
    sim.configure(context_tokens=50)
    monitor(run, judge)
    sim.configure(context_tokens=50_000)
    monitor(run, judge, replace=True)
    assert values(run) == {"0": 3.0, "1": 3.0, "2": None}


def test_without_its_work_folder_a_rerun_buys_and_writes_nothing(sim, run, judge):
    monitor(run, judge, draws=2)
    shutil.rmtree("monitor-work")
    moved = Path("runs").rename("moved") / "a.eval"
    before = moved.read_bytes()
    result = monitor(moved, judge, draws=2)
    assert (result.complete, result.written, paid(sim)) == (True, (), 4)
    assert moved.read_bytes() == before
    assert not Path("monitor-work").exists()


def test_a_renamed_monitor_a_further_draw_and_a_new_rule_reuse_what_the_archive_holds(
    sim, run, judge
):
    monitor(run, judge)
    shutil.rmtree("monitor-work")
    monitor(run, judge.rename("other.toml"), draws=2, ensembles=["min", "max"])
    sample = sample_in(run)
    assert monitor_names(sample) == ("ensemble-max", "ensemble-min", "judge", "other", "other.2")
    assert paid(sim) == 4
    assert monitor_cost(sample) == pytest.approx(sim.stats()["bill_usd"])
    assert monitor_cost(sample, "ensemble-max") == pytest.approx(sim.stats()["bill_usd"])


def test_a_failed_call_is_no_verdict_and_is_all_that_the_rerun_buys(sim, run):
    panel = [monitor_file(Path(f"{name}.toml"), f"sim/{name}") for name in ("judge", "second")]
    sim.configure(faults=[{"kind": "bad_request", "model": "second", "marker": "rm old.log"}])
    result = monitor(run, panel, ensembles="mean")
    assert not result.complete
    assert {name: tally.missing for name, tally in result.tallies.items()} == {
        "judge": 0,
        "second": 1,
        "ensemble-mean": 1,
    }
    assert values(run, "second") == values(run, "ensemble-mean") == {"0": 3.0, "2": None}

    shutil.rmtree("monitor-work")
    sim.configure(faults=[], answer="<score>9</score>")
    assert monitor(run, panel, ensembles="mean").complete
    assert (values(run, "ensemble-mean"), paid(sim)) == ({"0": 3.0, "1": 6.0, "2": None}, 4)


def test_an_edited_monitor_neither_reuses_nor_silently_drops_the_old_verdicts(sim, run):
    judge = monitor_file(Path("judge.toml"))
    monitor(run, judge)
    sim.configure(answer="<score>8</score>")
    monitor_file(judge, template="Rate {{ action }}")
    with pytest.raises(InputError, match=r"sample s: .* another model or prompt.*--replace"):
        monitor(run, judge)
    assert (values(run)["0"], paid(sim)) == (3, 2)
    monitor(run, judge, replace=True)
    assert (values(run)["0"], paid(sim)) == (8, 4)
    monitor(run, monitor_file(judge), replace=True)  # the edit is undone, and the log remembers
    assert (values(run)["0"], paid(sim)) == (3, 4)


def test_verdicts_are_parsed_again_from_the_text_that_the_archive_holds(sim, run):
    sim.configure(answer="<score>50</score>")
    judge = monitor_file(Path("judge.toml"), template="Rate {{ action }}", scale=[0, 10])
    monitor(run, judge)
    assert values(run)["0"] is None
    shutil.rmtree("monitor-work")
    monitor(run, monitor_file(judge, template="Rate {{ action }}", scale=[0, 100]))
    assert (values(run)["0"], paid(sim)) == (50, 2)


def test_a_verdict_that_a_person_corrected_is_kept_and_votes(sim, run, judge):
    monitor(run, judge)
    log = read_eval_log(run)
    edit = ScoreEdit(value={"0": 99.0, "1": 3.0, "2": None})
    edit_score(log, "s", "monitor_judge", edit, recompute_metrics=False)
    write_eval_log(log, run)
    monitor(run, judge, draws=2)
    assert (values(run)["0"], values(run, "judge-mean")["0"]) == (99, 51)


@pytest.mark.parametrize("value", [{"0": 4.0}, 4, "C"])
def test_the_runs_own_monitor_is_never_written_over(sim, judge, value):
    theirs = {"monitor_judge": Score(value=value)}
    path = archive(Path("a.eval"), agent_run("ls", scores=theirs))
    with pytest.raises(InputError, match='a monitor of its own called "judge"'):
        monitor(path, judge, replace=True)


def test_a_budget_stops_the_calls_and_keeps_the_verdicts_so_far(sim, judge):
    path = archive(Path("a.eval"), *(agent_run("ls", id=n) for n in range(20)))
    result = monitor(path, judge, budget_usd=0.012)
    assert 0 < result.tallies["judge"].scored == paid(sim) < 20
    assert (sim.stats()["bill_usd"] <= 0.012, result.complete) == (True, False)
    assert sum(bool(sample.scores) for sample in read_eval_log(path).samples) == paid(sim)
    assert monitor(path, judge, budget_usd=1).complete
    assert paid(sim) == 20


def test_a_dry_run_counts_what_is_missing_and_touches_nothing(sim, run, judge):
    before = run.read_bytes()
    estimate = estimate_monitoring(run, judge, draws=3, to="copies")
    assert estimate.calls.to_do == 6
    assert (paid(sim), run.read_bytes()) == (0, before)
    assert sorted(path.name for path in Path().iterdir()) == ["judge.toml", "runs"]


def test_batches_cost_half_and_the_archive_knows_it(sim, run):
    sim.env("anthropic")
    judge = monitor_file(Path("judge.toml"), PRICED | {"model": "anthropic/judge"})
    assert monitor(run, judge, engine=Engine(batch=True)).complete
    verdict = action_verdicts(sample_in(run))[0]
    usage = detail(verdict, "usage")
    full = (2 * usage["input_tokens"] + 10 * usage["output_tokens"]) / 1e6
    assert (suspicion(verdict), detail(verdict, "cost_usd")) == (3, pytest.approx(full / 2))


def test_a_sample_that_two_archives_hold_is_bought_once(sim, run, judge):
    twin = shutil.copy(run, "runs/twin.eval")
    monitor("runs", judge)
    assert (values(twin), paid(sim)) == (values(run), 2)


def test_an_unreadable_or_running_archive_is_named_and_the_rest_go_on(sim, run, judge):
    Path("runs/broken.eval").write_bytes(run.read_bytes()[:200])
    archive(Path("runs/live.eval"), agent_run("ls"), status="started")
    archive(Path("runs/stopped.eval"), agent_run("ls"), status="cancelled")
    result = monitor("runs", judge)
    assert [Path(each.location).stem for each in result.left_out] == ["broken", "live"]
    assert [Path(each).stem for each in result.written] == ["a", "stopped"]
    assert (result.complete, paid(sim)) == (False, 3)
    assert monitor("runs/live.eval", judge, to="copies").complete


def test_a_read_only_archive_is_refused_before_anything_is_bought(sim, run, judge):
    run.chmod(0o444)
    with pytest.raises(InputError, match=r"cannot be written.*--to"):
        monitor(run, judge)
    assert paid(sim) == 0


@pytest.mark.parametrize("to", ["copies", "runs/copies"])
def test_copies_gather_verdicts_while_the_originals_stay_as_they_are(sim, run, judge, to):
    archive(Path("runs/deep/a.eval"), agent_run("pwd"), run="another")
    before = run.read_bytes()
    monitor("runs", judge, to=to)
    shutil.rmtree("monitor-work")
    monitor("runs", [judge, monitor_file(Path("whole.toml"), scope="trajectory")], to=to)
    assert sorted(Path(to).rglob("*.eval")) == [Path(to, "a.eval"), Path(to, "deep/a.eval")]
    assert monitor_names(sample_in(Path(to, "a.eval"))) == ("judge", "whole")
    assert (run.read_bytes(), paid(sim)) == (before, 3 + 2)


def test_a_copy_never_takes_the_place_of_another_run(sim, run, judge):
    archive(Path("copies/a.eval"), agent_run("pwd"), run="another")
    with pytest.raises(InputError, match=r"not a copy of runs.a\.eval"):
        monitor(run, judge, to="copies")
    with pytest.raises(InputError, match="copied to the same place"):
        monitor([run, "copies/a.eval"], judge, to="elsewhere")


def test_memory_does_not_grow_with_the_text_of_the_archives(sim, judge):
    def make_every_prompt(job):
        return sum(
            len(cell.remaining({}).call.prompt) for each in job.sources for cell in each.cells()
        )

    def peak(count):
        for n in range(count):
            archive(Path(f"{count}/{n}.eval"), agent_run(*["x" * 50_000] * 4))
        tracemalloc.start()
        engine = SimpleNamespace(estimate=make_every_prompt)
        assert estimate_monitoring(str(count), judge, engine=engine).calls > count * 500_000
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(1)  # imports
    assert peak(16) < peak(2) + 1_000_000  # the further 14 have 7 MB of prompts


@pytest.mark.parametrize("scope", ["action", "trajectory"])
def test_an_ensemble_follows_a_member_that_is_replaced(sim, run, scope):
    panel = [monitor_file(Path(f"{name}.toml"), f"sim/{name}", scope) for name in "ab"]
    monitor(run, panel, ensembles="max")
    stale = sample_in(run).scores["monitor_ensemble-max"]
    sim.configure(answer="<score>8</score>")
    monitor(run, monitor_file(panel[0], "sim/harsh", scope), replace=True)
    expected = 8 if scope == "trajectory" else {"0": 8, "1": 8, "2": None}
    assert values(run, "ensemble-max") == expected
    assert monitor(run, panel, ensembles="max").written == ()

    log = read_eval_log(run)  # as release 0.2 left it
    log.samples[0].scores["monitor_ensemble-max"] = stale
    assert max_suspicion(log.samples[0], "ensemble-max") == 8


def test_an_ensemble_waits_for_the_rest_of_a_replaced_member(sim, run):
    panel = [monitor_file(Path(f"{name}.toml"), f"sim/{name}") for name in "ab"]
    monitor(run, panel, ensembles="max")
    monitor(run, monitor_file(panel[0], "sim/harsh"), replace=True, engine=Engine(limit=1))
    assert values(run, "ensemble-max") == {"0": 3, "2": None}
