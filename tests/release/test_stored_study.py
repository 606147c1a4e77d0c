"""`study-0.1` was written by that release, on the simulator. It has to open in every later one."""

import json
import re
import shutil

import pytest

import panoptes
from tests.support.studies import lines

STORED = "study-0.1"


def test_it_resumes_with_no_calls(stored, sim):
    summary = panoptes.run(stored)
    assert (summary.done, summary.planned, summary.bought) == (18, 18, 0)
    assert (summary.cost_usd, summary.reserved_usd) == pytest.approx((0.0103935, 0.001462))
    assert panoptes.code_auto(stored).status.coded == 18
    assert [batch.state for batch in panoptes.list_batches(stored)] == ["collected"]
    assert sim.stats()["requests"] == 0


def test_it_verifies_and_reports_its_codes(stored):
    assert panoptes.verify(stored, archives=stored / "archives").problems == ()
    assert panoptes.report(stored).responses == 18
    assert panoptes.tidy(stored).c1_action.value_counts().to_dict() == {
        "MONITOR": 8,
        "ESCALATE_TO_COMMAND": 3,
        "REQUEST_DATA": 3,
        "SENSOR_RETASK": 3,
        "NO_ACTION": 1,
    }


def test_its_archive_restores_its_log(stored, caplog):
    before = sorted(lines(stored), key=json.dumps)
    (stored / "logs/responses.jsonl").unlink()
    shutil.copytree(stored / "archives", stored / "derived/evals")
    assert panoptes.status(stored).done == 0
    assert "Restore them with: panoptes import" in caplog.text
    panoptes.import_responses(stored, stored / "derived/evals")
    restored = sorted(lines(stored), key=json.dumps)
    assert [{name: line[name] for name in before[0]} for line in restored] == before


@pytest.mark.parametrize(
    "pattern",
    [
        "logs/responses.jsonl",
        "logs/coders.jsonl",
        "logs/failures.jsonl",
        "logs/spend.jsonl",
        "logs/runs/*.json",
        "coding/round-1/round.json",
        "study.toml",
        "ca_geo.toml",
        "codebook.toml",
    ],
)
def test_a_file_from_a_newer_version_is_refused_by_name(stored, pattern):
    path = min(stored.glob(pattern))
    text = path.read_text(encoding="utf-8")
    is_spec = path.suffix == ".toml"
    newer = f"format = 9\n{text}" if is_spec else re.sub(r'"v": ?1', '"v": 9', text, count=1)
    path.write_text(newer, encoding="utf-8")
    with pytest.raises(panoptes.InputError, match=rf"{path.name}.*Upgrade Panoptes"):
        panoptes.status(stored) and panoptes.report(stored)
