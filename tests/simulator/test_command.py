import subprocess
import sys

import pytest
from click.testing import CliRunner

from panoptes.cli.main import main
from panoptes.simulator.control import Simulator
from tests.simulator.sdks import post


def test_the_command_serves_its_flags_and_file_until_it_is_stopped(tmp_path):
    file = tmp_path / "settings.toml"
    file.write_text('answer = "file"\n[models.odd]\nanswer = "odd"\n', encoding="utf-8")
    flags = [
        "--port",
        "0",
        "--set",
        "answer=42",
        "--price",
        "1e6",
        "0",
        "--fault",
        "overloaded,count=1,marker=404",
    ]
    command = [sys.executable, "-m", "panoptes", "simulate", "--settings", file, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            sim = Simulator(process.stdout.readline().strip())
            replies = [post(sim, "messages", "404", model=model) for model in ("m", "m", "odd")]
        finally:
            process.terminate()
        closing = process.stderr.read()
    assert sim.url.startswith("http://127.0.0.1:")
    assert replies[0].status_code == 529
    assert [reply.json()["content"][0]["text"] for reply in replies[1:]] == ["42", "odd"]
    assert "3 requests, 0 refused, 2 answered, for a simulated bill of $2.00." in closing
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--fault overloded", "The kinds are"),
        ("--fault drop,0.5", "NAME=VALUE"),
        ("--fault drop,rate=5", "faults[0].rate"),
        ("--latency nan", "latency"),
        ("--set latencies=1", 'Did you mean "latency"'),
        ("--settings nowhere.toml", "nowhere.toml"),
    ],
)
def test_a_wrong_flag_is_named(flags, words):
    result = CliRunner().invoke(main, ["simulate", "--port", "0", *flags.split()])
    assert (result.exit_code, words in result.output) == (2, True), result.output


def test_a_port_in_use_is_named(simulator):
    port = simulator().url.rpartition(":")[2]
    result = CliRunner().invoke(main, ["simulate", "--port", port])
    assert result.exit_code == 2
    assert f"127.0.0.1:{port}: the simulator cannot listen here" in result.output
