"""What a person sees of run, status and verify."""

import json
import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.request import urlopen

import pytest
from click.testing import CliRunner

from panoptes.api.runs import run
from panoptes.cli.main import main
from panoptes.dispatch.engine import Engine
from tests.support.needs import free_port, wait_for
from tests.support.studies import PRICED, UNLIMITED, assert_each_once, lines, make_study


def panoptes(*args, code=0):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def test_the_summary_groups_failures_by_cause_and_says_what_to_do(sim, tmp_path):
    sim.configure(
        faults=[{"kind": "context_overflow", "marker": "Question 1", "message": "\x1b[2J"}]
    )
    study = make_study(tmp_path, 12, {"sim/a": UNLIMITED, "sim/b": UNLIMITED})
    shown = panoptes("run", study, code=3).stdout
    assert "18 of 24 cells are done" in shown
    assert shown.count("6 failed for a, b") == 1
    assert "Run again" in shown
    assert "\x1b" not in shown

    figures = json.loads(panoptes("status", study, "--json").stdout)
    assert [figures[key] for key in ("planned", "done", "failed", "cost_usd")] == [24, 18, 6, 0]
    assert figures["models"]["a"]["failed"] == 3


@pytest.mark.parametrize(("reply", "code", "paid"), [(b"n\n", 3, 0), (b"y\n", 0, 30)])
def test_on_a_terminal_run_asks_first_and_draws_bars(sim, tmp_path, reply, code, paid):
    sim.configure(latency=1)
    study = make_study(tmp_path, 30, {"sim/a": f"{UNLIMITED}\n{PRICED}"})
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "panoptes", "run", study]
    ends = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = subprocess.Popen(
        command, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}, **ends
    )
    os.close(theirs)
    os.write(ours, reply)
    screen = b""
    with suppress(OSError):  # how a terminal ends
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert (process.wait(), sim.stats()["paid"]) == (code, paid)
    assert b"worst case" in screen
    assert b"Buy these?" in screen
    assert ("━".encode() in screen) == bool(paid)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--workers=2", "--broker=redis://127.0.0.1:1"], "one engine"),
        (["--flower"], "needs a private fleet"),
        (["--broker=localhost:6379"], "not a Redis URL"),
        (["--broker=redis://:hunter2@127.0.0.1:{port}"], "cannot use the broker"),
        (["--broker=redis://:hunter2/x@127.0.0.1:{port}"], "percent-encoded"),
    ],
)
def test_a_wrong_engine_is_refused_with_no_password_shown(tmp_path, flags, message):
    study = make_study(tmp_path, 1)
    error = panoptes("run", study, *(f.format(port=free_port()) for f in flags), code=2).stderr
    assert message in error
    assert "hunter2" not in error
    assert not (study / "logs").exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'{"v"', b'["v"', "damaged"),
        (b'"prompt":', b'"pr0mpt":', "damaged"),
        (b'"prompt":"Q', b'"prompt":"q', "prompt_sha256"),
        (b'"epoch":0', b'"epoch":5', "response_id"),
    ],
)
def test_a_damaged_line_is_named_and_can_be_set_aside(sim, tmp_path, old, new, cause):
    study = make_study(tmp_path, 4)
    run(study)
    log = study / "logs/responses.jsonl"
    rows = log.read_bytes().splitlines(keepends=True)
    rows[1] = rows[1].replace(old, new)
    log.write_bytes(b"".join(rows))
    found = panoptes("verify", study, code=1).stdout
    assert "responses.jsonl, line 2: " in found
    assert cause in found
    if new.startswith(b"["):
        assert "line 2: this line is damaged" in panoptes("run", study, code=2).stderr

    assert "Cells still to do: 1" in panoptes("verify", study, "--set-aside").stdout
    assert run(study).bought == 1
    assert log.read_bytes().startswith(b"".join(rows))
    assert "Nothing is wrong" in panoptes("verify", study).stdout


def test_run_refuses_a_slip_in_the_design_before_it_spends(tmp_path):
    study = make_study(tmp_path, 2, family="exclude = [{ n = 5 }]")
    assert "[unknown-level]" in panoptes("run", study, "--dry-run", code=2).stderr


def test_an_estimate_says_how_to_give_an_unknown_price(sim, tmp_path):
    sim.env("lab")
    searches = (
        f'{PRICED}\noptions.tools = [{{ type = "web_search" }}]'  # priced, with no worst case
    )
    study = make_study(tmp_path, 2, {"lab/a": "", "sim/b": PRICED, "lab/c": searches})
    assert "No price is known for a. " in panoptes("run", study, "--dry-run").stdout


def test_verify_follows_conversations_through_an_edit(sim, tmp_path):
    for wording in ("Why?", "Sure?"):
        study = make_study(tmp_path, 3, family=f'follow_ups = ["{wording}"]')
        run(study)
    assert_each_once(study, 9)
    assert (
        "no longer asked for by the specs: 3\nNothing is wrong" in panoptes("verify", study).stdout
    )


@pytest.mark.parametrize("command", ["run", "status", "verify"])
def test_a_log_from_a_newer_version_is_refused(sim, tmp_path, command):
    study = make_study(tmp_path, 1)
    run(study)
    with (study / "logs/responses.jsonl").open("a") as log:
        log.write(json.dumps(lines(study)[0] | {"v": 2}) + "\n")
    assert "line 2: this line has format 2" in panoptes(command, study, code=2).stderr


def test_prometheus_gets_each_models_figures(sim, tmp_path):
    sim.configure(models={"b": {"hold": True}})
    sim.configure(faults=[{"kind": "rate_limit", "model": "a", "count": 1, "wait": 0.01}])
    study, port = make_study(tmp_path, 5, {"sim/a": UNLIMITED, "sim/b": UNLIMITED}), free_port()
    wanted = [
        'panoptes_calls_total{model="a"} 5.0',
        'panoptes_tokens_total{kind="output",model="a"} 250.0',
        'panoptes_retries_total{model="a"} 1.0',
        'panoptes_refused_total{model="a"} 1.0',
        'panoptes_latency_seconds_count{model="a"} 5.0',
        'panoptes_backlog{model="b"} 5.0',
    ]

    def exported():
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            return set(wanted) <= set(reply.read().decode().splitlines())

    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, study, engine=Engine(metrics_port=port))
        try:
            wait_for(exported, "the metrics")
        finally:
            sim.configure(models={"b": {"hold": False}})
    assert running.result().complete
