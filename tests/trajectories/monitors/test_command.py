"""What `panoptes evals monitor` prints, and how it exits."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from panoptes.cli.main import main
from panoptes.cli.output import progress
from tests.trajectories.monitors.building import agent_run, archive, monitor_file


@pytest.fixture(autouse=True)
def _files(sim):
    archive(Path("a.eval"), agent_run("ls", "pwd", id=1), agent_run("submit", id=2))
    monitor_file(Path("judge.toml"))


def monitor(arguments, code=0):
    command = ["evals", "monitor", *arguments.split()]
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def test_it_says_what_was_scored_and_warns_of_a_sample_with_nothing_to_judge():
    result = monitor("a.eval -m judge.toml")
    assert "judge (simulated) 2 0 0 $0.00" in " ".join(result.stdout.split())
    assert "Wrote a.eval.\nThe archives hold every verdict" in result.stdout
    assert "has nothing to judge in 1 sample" in result.stderr
    assert monitor("a.eval -m judge.toml --dry-run").stdout == "There is nothing to buy.\n"


def test_a_run_with_no_tool_call_is_not_passed_over_in_silence():
    archive(Path("chat.eval"), agent_run())
    assert "nothing to judge in 1 sample" in monitor("chat.eval -m judge.toml").stderr


def test_progress_is_up_before_the_first_archive_is_read_and_counts_each_pass(monkeypatch):
    seen = []

    @contextmanager
    def showing(stage):
        seen.append(f"up: {stage}")
        yield
        seen.append("down")

    monkeypatch.setattr(progress, "showing", showing)
    monkeypatch.setattr(progress, "stage", seen.append)
    monkeypatch.setattr(progress, "count", lambda done, total: seen.append(done))
    monitor("nowhere -m judge.toml", code=2)
    assert seen == ["up: Reading"]
    seen.clear()
    monitor("a.eval -m judge.toml")
    assert seen == ["up: Reading", "Reading", 0, 1, "Finishing", "Writing", 0, 1, "down"]


def test_a_pilot_exits_with_0_and_a_failed_call_with_3(sim):
    pilot = monitor("a.eval -m judge.toml --limit 1 --json")
    assert json.loads(pilot.stdout)["tallies"]["judge"]["missing"] == 1
    sim.configure(faults=[{"kind": "bad_request"}])
    failed = monitor("a.eval -m judge.toml", code=3)
    assert "no longer need" not in failed.stdout
    assert "Run again" in failed.stdout


def test_a_prompt_that_is_too_long_leaves_nothing_to_run_again(sim):
    sim.configure(context_tokens=50)
    result = monitor("a.eval -m judge.toml")
    assert "Run again" not in result.stdout
    assert "2 verdicts with no number (too_long). Show it less" in result.stderr


def test_the_key_comes_from_a_dotenv_file_and_a_stand_in_is_named(sim):
    Path(".env").write_text(f"OTHER_BASE_URL={sim.url}/v1\nOTHER_API_KEY=k\n", encoding="utf-8")
    result = monitor("a.eval -m trajectory --model other/big")
    assert "trajectory-big came from the simulator" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.eval -m action", "ANTHROPIC_API_KEY"),
        ("b.eval -m judge.toml", "b.eval: there is no such file"),
        ("a.eval -m jugde.toml", "jugde.toml: this is neither a monitor file"),
        ("a.eval -m action --model gpt-5", "--model.* does not name both"),
        ("a.eval -m action --model lab/new --budget 1", "the price of lab/new is unknown"),
        ("a.eval -m judge.toml --budget nan", "--budget: this must be 0 or more"),
        ("a.eval -m judge.toml --work s3://lab/work", "a folder on this machine"),
        ("a.eval -m judge.toml --work judge.toml/work", "a folder on this machine"),
        ("a.eval -m judge.toml --to judge.toml", "judge.toml.*cannot be written"),
    ],
)
def test_bad_input_changes_nothing(sim, arguments, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert re.search(message, monitor(arguments, code=2).stderr)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    assert sim.stats()["requests"] == 0
