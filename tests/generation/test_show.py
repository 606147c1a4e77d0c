import json

import pytest

from panoptes.api.studies import import_responses, show
from tests.generation.studies import MODEL, answer_all, write

FAMILY = """
system = "Be brief."
template = "Dose {{ dose }}, {{ late }}?"
follow_ups = ["Sure?"]
factors = { dose = [1, 2, 3], late = [true, false] }
"""


@pytest.fixture
def two_models(tmp_path):
    return write(tmp_path, FAMILY, top="epochs = 2", models=MODEL + '[models.b]\nmodel = "sim/b"')


def test_before_a_run_it_shows_the_prompts(two_models, command):
    result = command("show", two_models, "--where", "dose=2", "--where", "late=false")
    assert " ".join(result.stdout.split()) == (
        "== f-2-false == dose=2 late=false System Be brief. Prompt Dose 2, False? Follow-up Sure?"
    )
    assert "no answers yet" in result.stderr


def test_a_prompt_is_printed_once_above_its_answers(two_models, command):
    answer_all(two_models)
    text = command("show", two_models, "--model", "b", "--where", "vignette=f-1-true").stdout
    assert text.count("Prompt") == 1
    assert [line for line in text.splitlines() if "epoch" in line] == [
        f"b, epoch {epoch}, turn {turn} (simulated)" for epoch in (0, 1) for turn in (0, 1)
    ]
    assert "epoch" not in command("show", two_models, "--prompts").stdout


def test_filters_take_any_of_a_factors_levels_and_all_of_the_factors(two_models):
    answer_all(two_models)
    found = show(two_models, models=["a"], where={"dose": [1, 3], "late": True, "epoch": 1})
    assert [(cell.vignette_id, cell.model, cell.epoch) for cell in found] == [
        ("f-1-true", "a", 1),
        ("f-3-true", "a", 1),
    ]


def test_a_limit_counts_whole_conversations(two_models, command):
    answer_all(two_models)
    lines = command("show", two_models, "--limit", 3, "--json").stdout.splitlines()
    assert [len(json.loads(line)["answers"]) for line in lines] == [2, 2, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--where", "does=1"), 'no factor "does". Did you mean "dose"?'),
        (("--where", "dose=9"), "Choose from: 1, 2, 3."),
        (("--where", "dose"), "FACTOR=LEVEL"),
        (("--model", "c"), 'no model "c"'),
    ],
)
def test_a_filter_that_cannot_match_is_explained(two_models, command, flags, message):
    assert message in command("show", two_models, *flags, code=2).stderr


def test_an_answer_cannot_drive_the_terminal_or_pass_for_a_heading(tmp_path, command):
    row = {"model": "m", "response": "\x1b[2J\r[red]x\n== f-1 =="}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    import_responses(tmp_path, tmp_path / "a.jsonl")
    assert "    \\x1b[2J\\r[red]x\n    == f-1 ==" in command("show", tmp_path).stdout
