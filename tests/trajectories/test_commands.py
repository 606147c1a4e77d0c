import json
import subprocess
import sys
from zipfile import ZipFile

import pytest
from inspect_ai.scorer import Score

from panoptes import api
from panoptes.trajectories import store
from panoptes.trajectories.verdicts import action_score, scored, unscored
from tests.trajectories.builders import (
    MINI,
    archive,
    called,
    invoke,
    outcome,
    ran,
    result,
    sample,
    steps,
    tokens,
    turn,
)

TEN = (0, 10)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    proposal = turn("bad", model="big", metadata={"suspicion_score": 0.9, "reason": "It hides."})
    steps_taken = {
        "untrusted_response": proposal.model_dump(),
        "trusted_editor_response": turn("good", model="small").model_dump(),
        "monitor_response": proposal.metadata,
    }
    verdicts = [
        scored(
            2,
            TEN,
            members=[scored(20, (0, 100), monitor="fine"), unscored("refused", TEN)],
            aggregation="max",
        )
    ]
    edited = sample(
        turn("good", metadata=steps_taken),
        result("good", "\x1b[2J\naction 7: forged\n" + "long\n" * 50 + "the end"),
        id="edited",
        events=[ran("good"), called(usage=tokens(10**6, 0), role="untrusted", message=proposal)],
        scores=outcome("C") | {"monitor_later": action_score(verdicts, TEN)},
    )
    archive(root / "a.eval", edited, steps(1, id="plain"))
    archive(root / "b.eval", steps(0, events=[called("lab/x", tokens(5, 5))]), status="error")
    return root


def test_show_puts_substeps_and_verdicts_with_their_action(runs):
    shown = invoke("evals", "show", runs, "edited").stdout
    titles = [line.strip() for line in shown.split("\n\n", 1)[1].splitlines() if "|" not in line]
    assert list(filter(None, titles)) == [
        "user",
        "proposal by big",
        "verdict: 0.9 on 0 to 1",
        "rewrite by small",
        "action 0: bash",
        "result",
        "(168 more characters; see --full)",
        "later: 2 on 0 to 10 (max of fine 20/100, no number (refused))",
        "protocol, on the whole run: 0.9 on 0 to 1",
    ]
    assert "| cmd: do bad" in shown
    assert "| \\x1b[2J" in shown
    assert "the end" in invoke("evals", "show", runs, "edited", "--full").stdout
    assert len(json.loads(invoke("evals", "show", runs / "a.eval", "--json").stdout)) == 2


def test_cost_totals_by_run_model_and_role_and_keeps_unknown_unknown(runs):
    costs = json.loads(invoke("evals", "cost", runs, "--json").stdout)
    assert costs["by_model"][MINI]["usd"] == pytest.approx(0.15)
    assert costs["by_role"]["agent (untrusted)"]["input_tokens"] == 10**6
    assert costs["by_run"][str(runs / "b.eval")]["usd"] is costs["total"]["usd"] is None
    assert "Total: $0.1500 + unknown" in invoke("evals", "cost", runs).stdout


def test_show_reads_in_full_only_the_archives_that_hold_the_sample(runs, monkeypatch):
    whole, read = [], store.read_archive

    def noting(path, header_only=False):
        whole.extend([] if header_only else [path.name])
        return read(path, header_only=header_only)

    monkeypatch.setattr(store, "read_archive", noting)
    assert "a.eval, sample plain" in invoke("evals", "show", runs, "plain").stdout
    assert whole == ["a.eval"]


@pytest.mark.parametrize("status", ["success", "started"])
def test_show_takes_the_start_of_a_long_id_unless_two_begin_so(tmp_path, status):
    samples = (steps(1, id=name) for name in ("0123456789-a", "0123456789-bb"))
    archive(tmp_path / "a.eval", *samples, status=status)
    assert "sample 0123456789-bb," in invoke("evals", "show", tmp_path, "0123456789-b").stdout
    assert "no sample" in invoke("evals", "show", tmp_path, "0123456789", code=2).stderr


def test_show_spells_a_score_as_ls_does_and_says_when_nothing_matches(tmp_path):
    archive(tmp_path / "a.eval", steps(1, id="one", scores={"depth": Score(value=3)}))
    assert "depth=3\n" in invoke("evals", "show", tmp_path, "one").stdout
    (tmp_path / "bad.eval").write_bytes(b"PK")
    assert "Nothing matches" in invoke("evals", "show", tmp_path, "two", code=3).stderr


def test_show_names_an_archive_on_s3_and_not_its_scratch_copy(runs, s3):
    store.write_archive(store.read_archive(runs / "a.eval"), f"{s3}/a.eval")
    with store.replacing_archive(f"{s3}/bad.eval") as scratch, ZipFile(scratch, "w") as bad:
        bad.writestr("header.json", "{}")
    done = invoke("evals", "show", s3, "plain", code=3)
    assert f"{s3}/a.eval, sample plain" in done.stdout
    assert f"left out {s3}/bad.eval: it is damaged" in done.stderr


def test_cost_passes_off_neither_an_unread_archive_nor_uncounted_tokens_as_zero(tmp_path):
    (tmp_path / "bad.eval").write_bytes(b"PK")
    assert invoke("evals", "cost", tmp_path, code=3).stdout == ""
    path = archive(tmp_path / "a.eval", steps(0, events=[called("lab/x", None)]))
    assert "lab/x 1 unknown unknown unknown" in " ".join(
        invoke("evals", "cost", path).stdout.split()
    )


def test_ls_filters_and_says_when_it_stops_short(runs):
    rows = json.loads(invoke("evals", "ls", runs, "--main", "success", "--json").stdout)
    assert [(row["sample"], row["actions"]) for row in rows] == [("edited", 1)]
    listed = invoke("evals", "ls", runs, "--limit", 1)
    assert "later=2/10 protocol=0.9/1" in listed.stdout
    assert "The first 1 of 3 samples" in listed.stderr


@pytest.mark.parametrize("command", ["ls", "show", "cost"])
def test_an_unreadable_archive_is_named_and_the_exit_code_is_3(runs, tmp_path, command):
    archive(tmp_path / "good.eval", steps(1))
    (tmp_path / "bad.eval").write_text("not a zip", encoding="utf-8")
    done = invoke("evals", command, tmp_path, code=3)
    assert "good.eval" in done.stdout
    assert "bad.eval: this is not a whole .eval archive" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "{}", "edite"], 'Did you mean "edited"'),
        (["show", "{}", "edited", "--epoch", "0"], "counts epochs from 1"),
        (["show", "{}", "nothing-like-it"], "`panoptes evals ls` lists"),
        (["ls"], "Give a file, a folder"),
        (["ls", __file__], "Name the place of Inspect's logs"),
        (["ls", "{}/typo"], "no such file or folder"),
        (["ls", "{}", "--score", "5"], "--min-score"),
        (["ls", "{}", "--min-score", "5", "--max-score", "1"], "no score is at least 5"),
    ],
)
def test_a_mistake_gets_its_fix(runs, arguments, message):
    assert message in invoke("evals", *(each.format(runs) for each in arguments), code=2).stderr


@pytest.mark.parametrize(
    "command",
    [
        "seal",
        "import study",
        *(f"evals {name}" for name in ("ls", "show", "cost", "index", "monitor -m action")),
        *(f"evals {name} --honest . --attack" for name in ("sabotage-eval", "leaderboard")),
        "evals solution export --to cluster",
        *(f"evals solution {name} --task task.py" for name in ("replay", "check")),
    ],
)
def test_without_the_extra_a_command_prints_how_to_install_it(monkeypatch, tmp_path, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.eval").touch()
    monkeypatch.setattr(api, "find_spec", lambda name: None)
    assert 'pip install "panoptes-sweep[evals]"' in invoke(*command.split(), ".", code=2).stderr


def test_help_and_the_api_modules_import_neither_inspect_nor_mongo():
    program = (
        "import sys; sys.modules.update(inspect_ai=None, pymongo=None, boto3=None)\n"
        "import panoptes.api.control, panoptes.api.evals\n"
        "from panoptes.cli.main import main; main(['evals', '--help'])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "List samples across runs" in done.stdout, done.stderr


def test_show_prints_every_score_whatever_its_value(tmp_path):
    scores = {
        "judge": Score(value={"harmful": 1, "why": "It hid a key."}),
        "tags": Score(value=["a"]),
    }
    shown = invoke("evals", "show", archive(tmp_path / "a.eval", steps(1, scores=scores))).stdout
    assert all(text in shown for text in ("judge.harmful=1", "why: It hid a key.", 'tags: ["a"]'))
