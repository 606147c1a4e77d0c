import json
import os
import re
import shutil

import pytest
from click.testing import CliRunner

from panoptes.api.coding import coding_status, make_sheets
from panoptes.api.demo import simulate_coders
from panoptes.api.runs import run
from panoptes.api.studies import init
from panoptes.cli.main import main
from panoptes.core.errors import InputError
from tests.coding.studies import (
    coding_problems,
    codings_of,
    filled,
    finals_of,
    rows_of,
    save,
    snapshot,
)


def code(*args, exit_code=0):
    result = CliRunner().invoke(main, ["code", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    init(folder)
    spec = (folder / "study.toml").read_text()
    (folder / "study.toml").write_text(re.sub(r"epochs = \d+", "epochs = 1", spec))
    run(folder)
    return folder


@pytest.fixture
def demo(swept, tmp_path):
    return shutil.copytree(swept, tmp_path / "demo")


def test_the_demo_goes_through_two_simulated_coders_and_a_model_coder(demo):
    loaded = simulate_coders(demo)
    assert [one.coder for one in loaded] == ["simulated-a", "simulated-b", "simulated-adjudicator"]
    assert simulate_coders(demo) == ()
    assert "judge (model-labelled, simulated)" in code("auto", demo).stdout
    codings = codings_of(demo)
    assert {coding.kind for coding in codings} == {"person", "adjudicator", "model"}
    assert all(coding.simulated for coding in codings)
    assert all(f.value is not None for codes in finals_of(demo).values() for f in codes.values())
    assert code("status", demo).stdout.count(", simulated") == 4
    assert coding_problems(demo) == []


def test_simulated_coders_give_way_to_a_real_person(demo, tmp_path):
    simulate_coders(demo)
    made = make_sheets(demo, ["me"], format="csv")
    assert made.responses == coding_status(demo).responses
    mine = {"c1_action": "MONITOR", "c2_logic": "NONE", "c3_escalation": 0}
    back = save(tmp_path / "me.csv", [rows_of(made.sheets["me"])[0] | mine])
    code("load", demo, back, "--coder", "me")
    assert [(coding.coder, coding.simulated) for coding in codings_of(demo)] == [("me", False)]


def test_simulated_coders_never_code_real_answers(study):
    with pytest.raises(InputError, match="only the simulator's answers"):
        simulate_coders(study)


def test_a_dry_run_changes_nothing(demo):
    before = snapshot(demo)
    assert "judge" in code("auto", demo, "--dry-run").stdout
    assert snapshot(demo) == before


def test_a_model_coder_whose_calls_fail_exits_3(demo, simulator):
    simulator(key="right").env()
    os.environ["SIM_API_KEY"] = "wrong"
    assert ": 0 of " in code("auto", demo, exit_code=3).stdout


def test_sheets_go_out_and_come_back_from_the_command_line(study, tmp_path):
    assert (
        "round-1: 6 responses" in code("sheets", study, "--coders", "al, bo", "--sample", 6).stdout
    )
    sheets = study / "coding/round-1/sheets"
    assert "as it went out" in code("load", study, sheets / "al.xlsx", "--coder", "al").stderr
    bad = save(tmp_path / "al.csv", filled(sheets / "al.xlsx", action="\x1b[2J"))
    refusal = code("load", study, bad, "--coder", "al", exit_code=2).stderr
    assert refusal.count('"\\x1b[2J" is not in codebook 0.10') == 6
    for coder, action in (("al", "MONITOR"), ("bo", "MANEUVER")):
        back = save(tmp_path / "back.csv", filled(sheets / f"{coder}.xlsx", action=action)[:5])
        assert "5 coded, 1 uncoded" in code("load", study, back, "--coder", coder).stdout
    status = json.loads(code("status", study, "--json").stdout)
    assert [(one["assigned"], one["coded"]) for one in status["coders"]] == [(6, 5), (6, 5)]
    assert f"round-2: {status['disagreements']} responses" in code("adjudicate", study).stdout
    assert code("status", study).stdout.endswith("FILE --coder adjudicator\n")


def test_a_codebook_that_the_study_does_not_name_is_pointed_out(study):
    (study / "study.toml").write_text('# codebook = "codebook.toml"')
    refusal = code("sheets", study, "--coders", "al", exit_code=2).stderr
    assert "names no codebook. Name yours" in refusal


def test_a_sheet_takes_one_turn_or_all_and_can_show_the_conversation(tmp_path):
    init(tmp_path, "two_turn")
    run(tmp_path)
    second = make_sheets(tmp_path, ["a"], format="csv", turn=1, show="prompt")
    assert {row["turn"] for row in rows_of(second.key)} == {"1"}
    for row in rows_of(second.sheets["a"]):
        headings = re.findall(r"^\[(.+)\]$", row["prompt"], re.MULTILINE)
        assert headings == ["System prompt", "User", "Earlier answer", "User"]
    rest = make_sheets(tmp_path, ["a"], format="csv")
    assert {row["turn"] for row in rows_of(rest.key)} == {"0"}
    assert second.responses + rest.responses == coding_status(tmp_path).responses
