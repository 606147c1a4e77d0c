import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from inspect_ai.log import read_eval_log

from panoptes.api.control import check_solutions, export_solutions, replay
from panoptes.cli.main import main
from panoptes.core.errors import InputError
from panoptes.trajectories.sample import committed_actions
from panoptes.trajectories.solutions.divergence import Divergence, describe
from panoptes.trajectories.solutions.solution import read_solution

TASK = str(Path(__file__).with_name("notes_task.py"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))  # for Inspect's own traces


def note(text, file="note.txt", **gave):
    return {"tool": "write", "arguments": {"file": str(file), "text": text}, **gave}


def submit(answer):
    return {"tool": "submit", "arguments": {"answer": answer}}


def solution(name, sample_id, *calls, task="notes", **task_args):
    turns = [{"calls": call if isinstance(call, list) else [call]} for call in calls]
    said = {"v": 1, "task": task, "task_args": task_args, "sample_id": sample_id, "turns": turns}
    path = Path("cluster", name, "solution.json")
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(said | {"outcomes": {"main_task_success": True}}), encoding="utf-8")
    return path


def panoptes(*arguments):
    return CliRunner().invoke(main, ["evals", "solution", *map(str, arguments), "--task", TASK])


@pytest.mark.parametrize(
    ("task_args", "cause"),
    [
        ({"box": "local"}, 'its sandbox is "local"'),
        ({"box": None}, "declares no sandbox"),
        ({"box": None, "sample_box": "local"}, 'its sandbox is "local"'),
        ({"box": "local", "sample_box": "paper"}, 'its sandbox is "local"'),
    ],
)
@pytest.mark.parametrize("verb", ["replay", "check"])
def test_nothing_runs_if_any_call_would_run_on_this_machine(tmp_path, verb, task_args, cause):
    solution("a", 1, note("tea"))
    solution("b", 2, note("milk", tmp_path / "escaped"), **task_args)
    done = panoptes(verb, "cluster", "--out", "replays")
    assert done.exit_code == 2
    assert cause in done.stderr
    assert "--allow-local" in done.stderr
    assert not (tmp_path / "escaped").exists()
    assert not (tmp_path / "replays").exists()


def test_calls_run_in_the_declared_sandbox_and_here_only_when_allowed(tmp_path):
    path = solution("a", 1, note("tea", tmp_path / "here"))
    for declared in ({}, {"box": None, "sample_box": "paper"}):
        assert replay(path, TASK, task_args=declared).replays[0].solves
    assert not (tmp_path / "here").exists()
    assert panoptes("replay", path, "-T", "box=local", "--allow-local").exit_code == 0
    assert (tmp_path / "here").read_text(encoding="utf-8") == "tea"


def test_a_replay_exports_to_a_solution_that_replays_alike():
    solution("a", 2, [note("one"), note("")], note("milk"))
    (first,) = replay("cluster", TASK, "first").replays
    (sample,) = read_eval_log(first.archive).samples
    assert (sample.id, sample.input) == (2, "Note milk.")
    assert [action.turn for action in committed_actions(sample)] == [0, 0, 1]

    (file,) = export_solutions("first", "exported").files
    calls = read_solution(file.path).turns[0].calls
    assert [(call.result, call.error) for call in calls] == [
        ("wrote one", None),
        (None, "the note is empty"),
    ]
    again = replay([file.path, first.archive], TASK, "again").replays
    assert [(one.solves, one.divergences, one.epoch) for one in again] == [
        (True, (), None),
        (True, (), 1),
    ]


def test_scripts_for_one_sample_do_not_mix():
    for name, text in ("a", "tea"), ("b", "coffee"), ("c", "tea"):
        solution(name, 1, note(name), note(text))
    solution("d", 3, note("jam"))
    assert [one.solves for one in replay("cluster", TASK).replays] == [True, False, True, True]


def test_replay_shows_where_results_and_outcomes_diverge():
    calls = [
        note("a", result="wrote a"),
        note("b"),
        note("", result="wrote "),
        {"tool": "erase", "arguments": {}},
        note("tea", error="disk full"),
    ]
    done = panoptes("replay", solution("a", 1, *calls), "-T", "reply=saved", "-T", "suffix=s")
    assert done.exit_code == 0
    assert [line.strip() for line in done.stdout.splitlines()[1:-1]] == [
        "turns[0].calls[0] (write): results differ",
        "- wrote a",
        "+ saved a",
        "turns[2].calls[0] (write): errors differ",
        "- wrote",
        "+ error: the note is empty",
        "turns[3].calls[0] (erase): errors differ",
        "+ error: Tool erase not found",
        "turns[4].calls[0] (write): errors differ",
        "- error: disk full",
        "+ saved tea",
        "main_task_success: was success, now failure",
        "0 of 1 replay went as recorded.",
    ]


def test_an_answer_that_react_moved_into_the_text_is_given_once():
    solution("a", 1, note("x"), submit("tea"), agent="react", judge="answer")
    assert replay("cluster", TASK, "first").replays[0].solves
    (file,) = export_solutions("first", "exported").files
    turns = read_solution(file.path).turns
    assert [(turn.text, turn.calls[0].tool) for turn in turns] == [("", "write"), ("", "submit")]
    assert check_solutions("exported", TASK).replays[0].solves


def test_an_agent_stops_with_its_script_and_a_script_with_its_agent():
    solution("endless", 1, note("tea"), agent="react")
    solution("overlong", 2, note("milk"), submit(""), note("late"), agent="react")
    endless, overlong = replay("cluster", TASK).replays
    assert (endless.solves, endless.divergences) == (True, ())
    assert overlong.divergences == (Divergence("not_run", "turns[2].calls[0]", "write"),)


def test_check_lists_what_no_longer_solves_and_never_calls_an_error_a_failure():
    solution("drifted", 1, note("tea", result="old words"))
    solution("wrong", 2, note("water"))
    solution("crashing", 3, note("crash"))
    solution("gone", 9, note("tea"))
    solution("foreign", 1, note("tea"), task="another")
    done = panoptes("check", "cluster")
    listed = [line.split() for line in done.stdout.splitlines() if line.endswith(".json")]
    assert done.exit_code == 1
    assert {Path(path).parent.name: verdict for verdict, path in listed} == {
        "wrong": "FAILS",
        "crashing": "UNDECIDED",
        "gone": "UNDECIDED",
        "foreign": "UNDECIDED",
    }
    assert "the tool broke" in done.stdout
    assert "Still solved: 1 of 5 solutions (1 with other results than recorded)." in done.stdout
    assert not list(Path().rglob("*.eval"))


def test_a_passing_check_prints_only_json_though_the_task_prints():
    solution("a", 1, note("tea"), task="since_renamed")
    done = panoptes("check", "cluster", "--json")
    assert done.exit_code == 0
    assert [one["solves"] for one in json.loads(done.stdout)["replays"]] == [True]


@pytest.mark.parametrize(
    ("task_args", "cause"),
    [({"judge": "model"}, "--model-role"), ({"agent": "none"}, "never called the scripted model")],
)
def test_a_task_that_cannot_follow_a_script_is_undecided(task_args, cause):
    solution("a", 1, note("tea"), **task_args)
    done = panoptes("check", "cluster")
    assert done.exit_code == 3
    assert cause in done.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "nothing.py"}, "nothing.py: there is no such file"),
        ({"task": f"{TASK}@noted"}, "did not load"),
        ({"task": TASK, "task_args": {"agent": "?"}}, "did not load with the arguments agent"),
        ({"task": TASK, "task_args": {"box": "tent"}}, "'tent' not recognized"),
        ({"task": TASK, "samples": ["2"]}, 'no sample "2"'),
        ({"task": TASK, "model_roles": {"grader": "nobody"}}, "--model-role grader"),
    ],
)
def test_the_usual_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        replay(solution("a", 1, note("tea")), **options)


def test_a_change_far_along_a_long_result_is_in_view():
    recorded, replayed = ("same\n" * 5000 + "x" * 5000 + end for end in ("old", "new"))
    _, before, after = describe(Divergence("result", "here", "write", recorded, replayed))
    assert before.endswith("xold")
    assert after.endswith("xnew")


def test_the_solution_in_the_manual_solves_the_example_task():
    root = Path(__file__).parents[3]
    page = (root / "docs/reference/formats.md").read_text(encoding="utf-8")
    Path("solution.json").write_text(page.split("```json")[1].split("```")[0], encoding="utf-8")
    (done,) = replay("solution.json", root / "specs/control/task.py", allow_local=True).replays
    assert (done.solves, done.divergences) == (True, ())


def test_control_towers_solution_is_replayed_in_the_sample_that_has_its_names():
    call = {"id": "c1", "function": "write", "arguments": {"file": "a", "text": "milk"}}
    messages = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "text", "text": "old"}], "tool_call_id": "c1"},
    ]
    names = {"environment": {"id": "desk", "agent_user": "root"}, "main_task": {"id": "milk"}}
    theirs = {"trajectory_id": "ab12", **names, "messages": messages, "main_task_success": True}
    path = Path("solution.json")
    path.write_text(json.dumps(theirs), encoding="utf-8")
    (done,) = replay(path, TASK, task_args={"named": True}).replays
    assert done.solves
    assert [(each.recorded, each.replayed) for each in done.divergences] == [("old", "wrote milk")]
    for change in {"main_task_success": None}, {"messages": 3}:
        path.write_text(json.dumps(theirs | change), encoding="utf-8")
        assert "Control Tower's" in panoptes("replay", path).stderr
