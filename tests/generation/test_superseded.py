import json

import pytest

import panoptes
from tests.support.studies import UNLIMITED, make_study

MODELS = {"sim/a": UNLIMITED, "sim/b": UNLIMITED}


@pytest.fixture
def answered(tmp_path, simulator):
    simulator().env()
    panoptes.run(make_study(tmp_path, 3, MODELS, top="epochs = 2"))
    return tmp_path


def test_status_discloses_the_answers_to_a_prompt_that_was_reworded(answered, cli):
    assert (panoptes.status(answered).superseded, panoptes.status(answered).notices) == (0, ())
    make_study(answered, 3, MODELS, top="epochs = 2", template="Reworded {{ n }}.")
    panoptes.run(answered)
    said = cli("status", answered).stdout
    assert "12 earlier answers, which no estimate uses: 12 to prompts that were later" in said
    assert json.loads(cli("status", answered, "--json").stdout)["superseded"] == 12


@pytest.mark.parametrize(
    ("cells", "models", "epochs", "said"),
    [
        (2, MODELS, 2, "4 to vignettes that were later removed or renamed (sim/a, sim/b; 2"),
        (3, MODELS, 1, "6 from epochs beyond the present number"),
        (3, {"sim/a": ""}, 2, "6 from a model that was later removed (sim/b;"),
        (3, MODELS | {"sim/a": "max_tokens = 9"}, 2, "6 under settings that were later changed"),
    ],
)
def test_each_way_of_dropping_answers_is_named(answered, cells, models, epochs, said):
    make_study(answered, cells, models, top=f"epochs = {epochs}")
    [notice] = panoptes.status(answered).notices
    assert said in notice
