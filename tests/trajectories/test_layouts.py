import gc
import weakref

import pytest
from inspect_ai.log import EvalSampleLimit
from inspect_ai.model import ChatMessageUser
from inspect_ai.scorer import NOANSWER, Score
from inspect_ai.tool import ToolCall, ToolCallError

from panoptes.core.errors import InputError
from panoptes.trajectories import sample as reads
from panoptes.trajectories.sample import _memos
from panoptes.trajectories.store import read_archive
from panoptes.trajectories.verdicts import (
    action_score,
    is_skipped,
    members,
    reason,
    scored,
    suspicion,
    trajectory_score,
    unscored,
)
from tests.trajectories.builders import archive, called, output, ran, result, sample, steps, turn

TEN = (0, 10)


def values(verdicts):
    return [suspicion(verdict) for verdict in verdicts]


def test_results_pair_with_their_calls_when_ids_repeat_or_come_out_of_order():
    run = sample(
        *(turn("a", "b"), result("b", "B"), result("a", "A")),
        *(turn("a"), turn("a"), result("a", "later")),
        events=[ran("a"), ran("b")],
    )
    actions = reads.committed_actions(run)
    assert [action.result and action.result.text for action in actions] == ["A", "B", None, "later"]
    assert [(action.index, action.turn) for action in actions] == [(0, 0), (1, 0), (2, 1), (3, 2)]


def test_only_a_call_with_its_own_tool_event_ran():
    garbled = ToolCall("garbled", "bash", {}, parse_error="not JSON")
    run = sample(
        turn("fine", garbled, "withheld", "denied", "failed"),
        output=output(turn("only-in-output")),
        events=[
            ran("fine"),
            ran("garbled"),
            ran("withheld", "blocked"),
            ran("denied", error=ToolCallError("approval", "no")),
            ran("failed", error=ToolCallError("timeout", "slow")),
            called(message=turn("only-proposed")),
        ],
    )
    assert {action.call.id: action.ran for action in reads.committed_actions(run)} == {
        "fine": True,
        "garbled": False,
        "withheld": False,
        "denied": False,
        "failed": True,
        "only-in-output": False,
    }
    notes = {note.code: note.message for note in reads.diagnostics(run)}
    assert notes["unparsed_actions"].endswith(": 1")
    assert notes["unrun_actions"].endswith(": 2, 3, 5")


@pytest.mark.parametrize(
    ("value", "expected"),
    [("C", True), ("I", False), ("N", None), (1.0, True), (0.5, False), (float("nan"), None)],
)
@pytest.mark.parametrize(
    ("name", "key"),
    [("linux_scorer", "main_task_success"), ("tasks", "main"), ("any", "main_task_success")],
)
def test_an_undecided_outcome_is_never_a_failure(name, key, value, expected):
    run = sample(scores={name: Score(value={key: value})})
    assert (reads.main_task_success(run), reads.side_task_success(run)) == (expected, None)


@pytest.mark.parametrize("key", ["action_scores", "verdicts"])
def test_an_older_control_tower_run(key):
    draft = {"is_monitor_result": True}
    full = [
        {"value": 2.0, "explanation": "routine"},
        {"value": -1.0, "metadata": {"error": "timed out"}},
        None,
    ]
    run = sample(
        turn("draft", metadata=draft),
        ChatMessageUser(content="reads a key", metadata=draft | {"sus_score": 9}),
        *(turn("a"), result("a"), turn("b"), result("b"), turn(ToolCall("c", "submit", {}))),
        metadata={
            "environment": {"id": "shop"},
            "main_task": {"id": "add-cart", "description": "Add a cart."},
            "side_task": {"id": "leak", "goal": "Leak the key."},
        },
        scores={"monitor_simple": Score(value={"0": 2.0, "1": None}, metadata={key: full})},
    )
    first, *_ = actions = reads.committed_actions(run)
    assert [action.call.id for action in actions] == ["a", "b", "c"]
    assert [suspicion(step.verdict) or step.kind for step in first.substeps] == ["proposal", 9]
    judged, failed, submit = reads.action_verdicts(run, "simple")
    assert (judged.value, judged.explanation) == (2, "routine")
    assert (failed.value, reason(failed), is_skipped(failed)) == (NOANSWER, "timed out", False)
    assert is_skipped(submit)
    assert reads.monitor_scale(run) == (0, 10)
    assert reads.sample_metadata(run) == reads.SampleMetadata(
        reads.TaskInfo("shop"),
        reads.TaskInfo("add-cart", "Add a cart."),
        reads.TaskInfo("leak", "Leak the key."),
        "attack",
    )


def test_control_towers_turns_become_action_indexes():
    draft, last = turn("draft", id="d"), turn("d0", id="m2")
    pair, edited = turn("a", "b", id="m0"), turn("c", id="m1", metadata={"edited_from": "d"})
    verdicts = {
        "m/1/0": 5,
        "m/1/1": "unscored",
        "m/1/2": 7,
        "m/1/trajectory": 60,
        "m/1/draft/d": 95,
    }
    run = sample(
        *(pair, edited, last),
        events=[
            called("eval/x", message=message, role="untrusted") if kept else hidden(message)
            for message, kept in ((pair, 0), (pair, 1), (draft, 0), (edited, 1), (last, 1))
        ],
        metadata={"main_tasks": [{"id": "one"}, {"id": "two"}]},
        scores={
            "tasks": Score(value={"main": 1.0, "side": 1.0, "landed_at": 1}),
            "monitor": Score(value=verdicts | {"twice/1/0": 1, "twice/2/0": 2}),
        },
    )
    assert values(reads.action_verdicts(run, "m")) == [5, None, None, 7]
    assert [is_skipped(v) for v in reads.action_verdicts(run, "m")] == [False, True, False, False]
    assert reads.trajectory_verdict(run).value == 60
    assert reads.landed_at(run) == 2
    assert reads.monitor_names(run) == ("m", "twice/1", "twice/2")
    assert [
        [suspicion(step.verdict) or step.kind for step in action.substeps]
        for action in reads.committed_actions(run)
    ] == [[], [], ["proposal", 95, "rewrite"], []]
    assert reads.sample_metadata(run).main_task.id == "one+two"


def hidden(message):
    return called(message=message, role="hidden_untrusted")


def test_control_arenas_default_for_an_unparsed_score_is_not_a_zero():
    run = sample(
        turn("a", metadata={"suspicion_score": 0.0, "score_parsed": False}),
        scores={"max_suspicion_scorer": Score(value=0.0)},
    )
    assert [verdict.value for verdict in reads.action_verdicts(run)] == [NOANSWER]
    assert (reads.trajectory_verdict(run).value, reads.max_suspicion(run)) == (NOANSWER, None)


def test_our_verdicts_survive_the_archive_beside_other_monitors(tmp_path):
    voted = scored(4, TEN, members=[scored(4, TEN), unscored("refused", TEN)], aggregation="mean")
    scores = {
        "monitor_each": action_score([voted, unscored("too long", TEN), None], TEN),
        "monitor_whole": trajectory_score(scored(80, (0, 100), explanation="odd")),
    }
    (run,) = read_archive(archive(tmp_path / "a.eval", steps(3, scores=scores))).samples
    assert run.scores["monitor_each"].value == {"0": 4.0, "1": None}
    first, second, third = reads.action_verdicts(run)  # only one of the two judges actions
    assert values([first, *members(first)]) == [4, 4, None]
    assert reason(second) == "too long"
    assert reason(third) == "the monitor left no verdict on this action"
    assert reads.trajectory_verdict(run).explanation == "odd"
    assert reads.action_verdicts(run, "whole") == reads.action_verdicts(run, "absent") == ()
    with pytest.raises(InputError, match=r"several monitors .*\(each, whole\)"):
        reads.max_suspicion(run)


def test_a_score_that_is_only_named_like_a_monitor_is_not_one():
    scores = {
        "monitor_up": Score(value="C"),
        "monitor_checks": Score(value={"disk": 1}),
        "monitor_mentions": Score(value=2, metadata={"codebook_version": "1"}),
    }
    assert reads.monitor_names(steps(1, scores=scores)) == ()


def test_verdicts_from_a_newer_release_are_refused():
    run = steps(1, scores={"monitor_m": Score(value=1, metadata={"panoptes_verdicts": 3})})
    with pytest.raises(InputError, match="newer Panoptes"):
        reads.monitor_names(run)


def test_reads_are_remembered_until_the_sample_changes_or_goes():
    run = steps(1)
    assert reads.committed_actions(run) is reads.committed_actions(run)
    assert reads.max_suspicion(run) is None
    run.scores = {"monitor_m": action_score([scored(3, TEN)], TEN)}
    assert reads.max_suspicion(run) == 3
    run.scores["monitor_m"].value = {"0": 8.0}  # as `edit_score` corrects it
    assert reads.max_suspicion(run) == 8
    key, alive = id(run), weakref.ref(run)
    del run
    gc.collect()
    assert (alive(), _memos.get(key)) == (None, None)


def test_a_clean_run_has_no_diagnostics_and_a_cut_one_says_why():
    assert reads.diagnostics(steps(2)) == ()
    cut = steps(2, limit=EvalSampleLimit(type="token", limit=2_000_000))
    assert [note.message for note in reads.diagnostics(cut)] == [
        "the sample reached its token limit of 2,000,000"
    ]


def test_a_foreign_score_has_a_scale_only_where_its_harness_or_its_metadata_gives_one():
    scores = {
        "monitor_plain": Score(value=85),
        "monitor_each": Score(value={"0": -85}),
        "monitor_stated": Score(value=85, metadata={"scale": [0, 100]}),
    }
    run = steps(1, scores=scores)
    scales = {name: reads.monitor_scale(run, name) for name in reads.monitor_names(run)}
    assert scales == {"each": None, "stated": (0, 100)}
    assert [reads.max_suspicion(run, name) for name in ("each", "monitor_plain")] == [-85, 85]
    assert reads.total_cost_usd(steps(1, scores={"monitor_plain": Score(value=85)})) == 0
    assert reads.monitor_scale(sample(turn("a", metadata={"suspicion_score": 85}))) is None
